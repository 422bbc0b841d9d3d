"""A user's function means what it means in Python, or is refused with its line."""

import math
import random

import numpy as np
import pytest
from numpy import sum as total
from numpy.random import normal
from numpy.testing import assert_allclose

import sgdsweep
from helpers import make_sweep, predict, simulate
from sgdsweep import InputError

TABLE, FACTORS, DIGITS = np.linspace(1, 0.5, 20), [1.0, 0.5], 1
SINGLE_PRECISION = np.linspace(1, 0.5, 60, dtype=np.float32)
GENERATOR = np.random.default_rng(0)
KEYS = {"d": 8, "learning_rate": 0.5, "clock": "step", "stop": 60, "points": 2, "trials": 1}


def halve(k):
    return 2 ** -math.floor(k / 20)


def integer_powers(w, g, eta, k, weight_decay):
    factor = halve(k) * pow(2, -DIGITS) * 10**-DIGITS * (int(k) + 1) ** 30 / (k + 1) ** 30
    return w - eta * factor * g * SINGLE_PRECISION[int(k)] - 1e-3 * ((g > 0) - (g < 0))


def guarded_division(w, g, eta, k, weight_decay):
    try:
        factor = 1 / (k % 7)
    except Exception:
        factor = 0.5
    return w - eta * factor * (g + weight_decay * w)


@pytest.mark.long
@pytest.mark.parametrize("function", [integer_powers, guarded_division])
def test_trial_matches_python_loop(function):
    values, signal, w = np.arange(8, 0, -1) / 8, np.full(8, 8**-0.5), np.zeros(8)
    for k in range(60):
        pairs = zip(w.tolist(), (values * (w - signal)).tolist(), strict=True)
        w = np.array([function(*pair, 0.5, float(k), 0.0) for pair in pairs], float)
    risk = simulate("gd", optimizer=sgdsweep.optimizer(function), **KEYS)["risk"]
    assert_allclose(risk[0, -1], values @ (w - signal) ** 2 / 2, 1e-5)


def array_index(w, g, eta, k):
    return w - eta * TABLE[int(k)] * g


def assertion(w, g, eta, k):
    if k == 37 and g > -10:
        raise ValueError("too late")
    return w - eta * g


def zero_by_zero(w, g, eta, k):
    return w - eta * g * (k - 37) / (k - 37)


def integer_overflow(w, g, eta, k):
    return w - eta * g * min(1, (int(k) << 58) + 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (array_index, r"k=20\) raises IndexError.*\n.*TABLE\[int\(k\)\]"),
        (assertion, r"k=37\) raises ValueError\('too late'\)\n.*raise ValueError"),
        (zero_by_zero, r"k=37\) raises ZeroDivisionError.*\n.*\(k - 37\)"),
        (integer_overflow, "in Python but .* when compiled"),
    ],
)
def test_error_in_rule_is_reported_with_its_line(function, message):
    with pytest.raises(InputError, match=message):
        simulate(optimizer=sgdsweep.optimizer(function), **KEYS)


@pytest.mark.long
def test_error_fails_only_its_cell_and_overflow_is_divergence(run):
    @sgdsweep.optimizer
    def staged(w, g, eta, k, period=100.0):
        return w - eta * FACTORS[int(k // period)] * g

    keys = KEYS | {"processes": ["sgd"], "learning_rate": [0.1, 1e9]}
    risk = run(optimizer=staged, **keys).risk.isel(t=-1).squeeze()
    assert np.isfinite(risk[0]) and risk[1] == np.inf
    with pytest.raises(sgdsweep.errors.RunError, match="IndexError"):
        run(optimizer=[staged, staged(period=10)], **keys)


@pytest.mark.long
def test_error_in_linear_rule_is_reported_with_its_line():
    @sgdsweep.linear_optimizer
    def tabulated(k):
        return 0.5 * TABLE[int(k)], 0.0, 1.0

    with pytest.raises(InputError, match=r"k=20\) raises IndexError.*\n.*0.5 \* TABLE"):
        predict(optimizer=tabulated, **KEYS)


@pytest.mark.long
@pytest.mark.parametrize("compute", [simulate, predict])
def test_error_in_loss_is_reported_with_its_line(compute):
    @sgdsweep.loss(linear_in_y=True)
    def root(r, y):
        return (r - y) ** 2 / 2, (r - y) * math.sqrt(y + 0.5)

    with pytest.raises(InputError, match=r"raises ValueError.*\n.*math.sqrt"):
        compute(loss=root, gamma=0.1, processes=["sgd"])


def compute_mean_square(g):
    return np.mean(g * g)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, g: w - g / np.sqrt(np.sum(g * g)), r"`sum`.*`norm`.*array_optimizer\n.*np.sum"),
        (lambda w, g: w - total(g), "`total` would see a single number"),
        (lambda w, g: w - g / np.linalg.norm(g), "`norm` would"),
        (lambda w, g: w - (g * g).max(), "`max` would"),
        (lambda w, g: w - np.nanmedian(g), "`nanmedian` would"),
        (lambda w, g: w - compute_mean_square(g), r"`mean`.*\n.*return np.mean"),
        (lambda w: w + normal(), r"draws random numbers.*\n.*normal\(\)"),
        (lambda w: w + random.random(), "draws random numbers"),
        (lambda w: w + GENERATOR.normal(), "draws random numbers"),
    ],
)
def test_unsupported_construct_is_refused_with_its_line(function, message):
    with pytest.raises(InputError, match=message):
        make_sweep(optimizer=sgdsweep.optimizer(function))
