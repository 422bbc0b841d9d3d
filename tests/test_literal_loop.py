"""Random combinations of rules, losses, starts and designs, against one loop on real samples."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from helpers import make_sweep, predict, simulate
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.bases import RandomBasis

CASES, D, UPDATES, TRIALS, ETA, SIGMA = 24, 5, 8, 10_000, 0.06, 0.4
MIN_P_VALUE = 1e-5  # for each of about sixty p-values
RAMP = np.arange(D, 0, -1) / D
ROTATION = RandomBasis().build_rotation(Cells(make_sweep(d=D)).get_problem(0), 0)
HEAVY, START = {"kind": "student_t", "df": 5}, {"kind": "random", "norm": 0.7}
CHOICES = {
    "optimizer": ["sgd", {"kind": "nesterov", "momentum": 0.5}, "adam", "rmsprop", "lion", "sign"],
    "loss": ["squared", "huber", "logistic", {"kind": "single_index", "link": "tanh"}],
    "noise": ["gaussian", HEAVY],
    "signal": ["flat", "random"],
    "signal_scale": [1, 2.5],
    "init": ["zero", START],
    "basis": ["eigen", "random"],
    "clip": [np.inf, np.inf, 0.8],
    "weight_decay": [0, 0.3],
    "batch": [1, 3],
    "batch_schedule": ["constant", {"kind": "step", "at": [0.5]}],
    "schedule": ["constant", "linear"],
    "average": ["none", {"kind": "ema", "decay": 0.6}],
    "preconditioner": ["none", {"kind": "power", "power": 0.7, "damping": 0.1}],
    "test_spectrum": ["same", {"kind": "power_law", "alpha": 1, "reverse": True}],
}


def get_kind(choice):
    return choice["kind"] if isinstance(choice, dict) else choice


def draw_unit_vectors(rng):
    z = rng.standard_normal((TRIALS, D))
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def draw_slopes(keys, r, r_star, rng):
    if keys["loss"] == "logistic":
        return special.expit(r) - (rng.random(r.shape) < special.expit(r_star))
    is_heavy = keys["noise"] == HEAVY
    noise = SIGMA * (
        rng.standard_t(5, r.shape) * 0.6**0.5 if is_heavy else rng.normal(size=r.shape)
    )
    if get_kind(keys["loss"]) == "single_index":
        return (np.tanh(r) - np.tanh(r_star) - noise) / np.cosh(r) ** 2
    residual = r - r_star - noise
    return np.clip(residual, -1, 1) if keys["loss"] == "huber" else residual


def compute_direction(optimizer, g, decay, state, k):
    m, v = state
    match optimizer:
        case "sgd":
            return g + decay, state
        case "nesterov":
            m = 0.5 * m + g + decay
            return g + decay + 0.5 * m, (m, v)
        case "adam":
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            root = np.sqrt(v / (1 - 0.999 ** (k + 1)))
            return m / (1 - 0.9 ** (k + 1)) / (root + 1e-8) + decay, (m, v)
        case "rmsprop":
            v = 0.99 * v + 0.01 * g * g
            return g / (np.sqrt(v) + 1e-8) + decay, (m, v)
        case "lion":
            return np.sign(0.9 * m + 0.1 * g) + decay, (0.99 * m + 0.01 * g, v)
    return np.sign(g) + decay, state


def run_literal_loop(keys, rng):
    """Return the point that is observed and w*, in the eigenbasis."""
    rotation = ROTATION if keys["basis"] == "random" else np.eye(D)
    signal = draw_unit_vectors(rng) if keys["signal"] == "random" else np.full((TRIALS, D), D**-0.5)
    w_star = keys["signal_scale"] * signal @ rotation.T
    observed = w = draw_unit_vectors(rng) * (0.7 if keys["init"] == START else 0.0)
    state, retained = (0, 0), 0.0 if keys["average"] == "none" else 0.6
    for k in range(UPDATES):
        is_doubled = keys["batch_schedule"] != "constant" and k >= UPDATES / 2
        z = rng.standard_normal((TRIALS, keys["batch"] * (2 if is_doubled else 1), D))
        x = z * RAMP**0.5 @ rotation.T
        r, r_star = (np.einsum("tbi,ti->tb", x, each) for each in (w, w_star))
        g = np.mean(draw_slopes(keys, r, r_star, rng)[..., None] * x, axis=1)
        g /= np.maximum(1, np.linalg.norm(g, axis=1, keepdims=True) / keys["clip"])
        if keys["preconditioner"] != "none":
            g = g @ rotation * (RAMP + 0.1) ** -0.7 @ rotation.T
        step, state = compute_direction(
            get_kind(keys["optimizer"]), g, keys["weight_decay"] * w, state, k
        )
        w = w - ETA * (1 - k / UPDATES if keys["schedule"] == "linear" else 1) * step
        observed = retained * observed + (1 - retained) * w
    return observed @ rotation, w_star @ rotation


@pytest.mark.long
@pytest.mark.parametrize("case", range(CASES))
def test_trials_match_literal_loop_and_initial_prediction(case):
    generator = random.Random(case)
    keys = {key: generator.choice(choices) for key, choices in CHOICES.items()}
    if keys["preconditioner"] != "none" and get_kind(keys["optimizer"]) not in ("sgd", "nesterov"):
        keys["basis"] = "eigen"  # any other needs the JAX engine; see test_model_combinations.py
    if keys["loss"] == "logistic":
        del keys["noise"]
    else:
        keys["sigma"] = SIGMA
    keys |= {"d": D, "learning_rate": ETA, "clock": "step", "stop": UPDATES, "points": 2}
    keys |= {"processes": ["sgd"], "observables": ["distance", "overlap"]}
    curves = simulate(trials=TRIALS, **keys)
    w, w_star = run_literal_loop(keys, np.random.default_rng(case))
    sizes = np.linalg.norm(w, axis=1) * np.linalg.norm(w_star, axis=1)
    cosines = np.sum(w * w_star, axis=1) / np.where(sizes > 1e-9, sizes, np.inf)
    expected = {"distance": np.sum((w - w_star) ** 2, axis=1), "overlap": cosines}
    if keys["loss"] == "squared":
        test_values = RAMP if keys["test_spectrum"] == "same" else 1 / np.arange(D, 0, -1)
        expected["risk"] = (w - w_star) ** 2 @ test_values / 2
    for name, values in expected.items():
        assert stats.ks_2samp(curves[name][:, -1].round(5), values.round(5)).pvalue > MIN_P_VALUE, (
            keys
        )
    predicted = predict(**keys).predicted_risk.values.ravel()[0]
    if keys["loss"] == "squared" and np.isfinite(predicted):
        assert_allclose(curves["risk"][:, 0].mean(), predicted, 0.03)
