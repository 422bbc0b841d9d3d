"""The sweeps of the stores that hold a user's functions. An edit to a function changes its hash."""

import numpy as np

import sgdsweep

DAMPING = 0.5


def blend(old, new, beta):
    return beta * old + (1 - beta) * new


@sgdsweep.optimizer(state=["m"])
def signum(w, g, eta, m, beta=0.9):
    m = blend(m, g, beta)
    return w - DAMPING * eta * np.sign(m), m


@sgdsweep.linear_optimizer
def momentum_ramp(k, scale=100.0):
    return k / (k + scale), 0.0, 1.0


@sgdsweep.loss
def log_cosh(residual, width=1.0):
    return width**2 * np.log(np.cosh(residual / width)), width * np.tanh(residual / width)


def build_sweep(name, trials=8):
    axes = {
        "user_rule": {"optimizer": ["sgd", signum(beta=[0.5, 0.9]), momentum_ramp]},
        "user_loss": {"loss": ["squared", log_cosh]},
    }
    grid = {"spectrum": "ramp", "d": 12, "gamma": 0.2} | axes[name]
    return sgdsweep.Sweep(
        trials=trials, processes=["sgd"], grid=grid, time={"stop": 5, "points": 5}
    )
