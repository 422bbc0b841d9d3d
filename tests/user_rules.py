"""Optimizers as a user would write them, and the same as literal NumPy on whole vectors."""

import numpy as np

import sgdsweep


@sgdsweep.optimizer(state=["m"])
def signum(w, g, eta, m, beta=0.9):
    m = beta * m + (1 - beta) * g
    return w - eta * np.sign(m), m


@sgdsweep.optimizer(state=["z", "x"], observe="x")
def schedule_free(g, eta, k, z, x, beta=0.9):
    z = z - eta * g
    x = x + (z - x) / (k + 1)
    return (1 - beta) * z + beta * x, z, x


@sgdsweep.linear_optimizer
def momentum_ramp(k, scale=100.0):
    return k / (k + scale), 0.0, 1.0


# Each takes the state as a dict, and returns the new w.
def apply_signum(w, g, eta, k, state):
    state["m"] = 0.5 * state.get("m", 0) + 0.5 * g
    return w - eta * np.sign(state["m"])


def apply_schedule_free(w, g, eta, k, state):
    state["z"] = state.get("z", 0) - eta * g
    state["seen"] = (k * state.get("seen", 0) + state["z"]) / (k + 1)
    return 0.1 * state["z"] + 0.9 * state["seen"]


def apply_ramp(w, g, eta, k, state):
    state["p"] = k / (k + 3) * state.get("p", 0) + g
    return w - eta * state["p"]


def apply_adam(w, g, eta, k, state):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    m, v = state["m"] / (1 - 0.9 ** (k + 1)), state["v"] / (1 - 0.999 ** (k + 1))
    return w - eta * m / (np.sqrt(v) + 1e-8)


def apply_sgd(w, g, eta, k, state):
    return w - eta * g
