"""Two-sample tests against literal SGD. Each has a false-alarm rate of 1e-4."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

from helpers import simulate
from oracles import run_literal_sgd

TRIALS, UPDATES, ALARM = 30_000, 6, 1e-4
OBSERVABLES = ["risk", "distance", "gradient_norm"]
RAMP = "ramp", np.arange(5, 0, -1) / 5
MIXED = (
    {"kind": "atoms", "values": [1.5, 0.9, 0.4, 0], "weights": [1, 2, 5, 2]},
    np.repeat([1.5, 0.9, 0.4, 0], [1, 2, 5, 2]),
)
ISOTROPIC = "isotropic", np.ones(4)
COSINE = (1 + np.cos(np.pi * np.arange(UPDATES) / UPDATES)) / 2


def compute_min_p_value(case, batch, process="sgd", signal="flat", literal=None, **keys):
    spectrum, values = case
    d = len(values)
    coordinates = {"flat": np.full(d, d**-0.5), "random": None}.get(
        str(signal), 1 / np.arange(1, d + 1)
    )
    momentum = keys.get("momentum", 0.0)
    expected = run_literal_sgd(
        values, coordinates, 0.3, batch, 0.4, UPDATES, TRIALS, momentum=momentum, **(literal or {})
    )
    keys |= {"spectrum": spectrum, "d": d, "batch": batch, "signal": signal, "sigma": 0.4}
    keys |= {"learning_rate": 0.3, "stop": UPDATES, "clock": "step", "points": 2}
    actual = simulate(process, trials=TRIALS, observables=OBSERVABLES, **keys)
    return 3 * min(ks_2samp(actual[name][:, -1], expected[name]).pvalue for name in OBSERVABLES)


@pytest.mark.parametrize("batch", [1, 2, 16])
@pytest.mark.parametrize("case", [RAMP, MIXED, ISOTROPIC], ids=["distinct", "mixed", "isotropic"])
def test_sgd_matches_literal_loop(case, batch):
    assert compute_min_p_value(case, batch) > ALARM


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("case", [RAMP, MIXED], ids=["distinct", "mixed"])
def test_law_comparison_rejects_homogenized(case, batch):
    assert compute_min_p_value(case, batch, "homogenized") < ALARM


@pytest.mark.parametrize("signal", ["random", {"kind": "power_law", "beta": 1}])
def test_signals_match_literal_loop(signal):
    assert compute_min_p_value(MIXED, 2, signal=signal) > ALARM


@pytest.mark.parametrize("case", [RAMP, MIXED, ISOTROPIC], ids=["distinct", "mixed", "isotropic"])
@pytest.mark.parametrize("scheduled", [False, True])
def test_momentum_matches_literal_loop(case, scheduled):
    keys = {"schedule": "cosine", "literal": {"factors": COSINE}} if scheduled else {}
    assert compute_min_p_value(case, 3 if scheduled else 1, momentum=0.7, **keys) > ALARM


def test_schedule_matches_literal_loop():
    assert compute_min_p_value(MIXED, 1, schedule="cosine", literal={"factors": COSINE}) > ALARM


def draw_signs(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


def draw_student_t(rng, shape):
    return rng.standard_t(5, shape) * np.sqrt(3 / 5)


@pytest.mark.parametrize(
    ("features", "draw"),
    [("rademacher", draw_signs), ({"kind": "student_t", "df": 5}, draw_student_t)],
)
def test_non_gaussian_features_match_literal_loop(features, draw):
    assert compute_min_p_value(MIXED, 1, features=features, literal={"draw": draw}) > ALARM
    everything = {"momentum": 0.5, "schedule": "cosine", "signal": "random"}
    literal = {"draw": draw, "factors": COSINE}
    assert compute_min_p_value(RAMP, 3, features=features, literal=literal, **everything) > ALARM
    assert (
        compute_min_p_value(RAMP, 1, literal={"draw": draw}) < ALARM
    )  # Gaussian ones would not do


@pytest.mark.parametrize("batch", [1, 3])
def test_resampling_matches_sgd_on_rows(tmp_path, batch):
    rng = np.random.default_rng(2)
    x = rng.exponential(size=(40, 4)) @ rng.normal(size=(4, 4)) / 2
    y = x[:, 0] ** 2 + x[:, 1]
    np.save(tmp_path / "table.npy", np.c_[x, y])
    x, y = x - x.mean(axis=0), y - y.mean()
    w = np.zeros((TRIALS, 4))
    for _ in range(UPDATES):
        rows = rng.integers(40, size=(TRIALS, batch))
        errors = np.einsum("tbd,td->tb", x[rows], w) - y[rows]
        w -= 0.1 * np.einsum("tb,tbd->td", errors, x[rows]) / batch
    expected = np.mean(((w - np.linalg.lstsq(x, y)[0]) @ x.T) ** 2, axis=1) / 2
    keys = {"spectrum": {"kind": "dataset", "path": tmp_path / "table.npy", "target": -1}, "d": 4}
    keys |= {"signal": "fitted", "batch": batch, "learning_rate": 0.1, "trials": TRIALS}
    keys |= {"stop": UPDATES, "clock": "step", "points": 2}
    assert ks_2samp(simulate(features="resample", **keys)["risk"][:, -1], expected).pvalue > ALARM
    assert ks_2samp(simulate(**keys)["risk"][:, -1], expected).pvalue < ALARM


NESTEROV = {"optimizer": {"kind": "nesterov", "momentum": 0.6}}, {"rule": lambda k: (0.6, 1, 0.6)}
DANA = (
    {"optimizer": {"kind": "dana", "decay": 0.5, "strength": 0.8, "delta": 2}},
    {"rule": lambda k: (1 - 2 / (2 + k), 1, 0.8 / (1 + k) ** 0.5)},
)
HEAVY_BALL = {"momentum": 0.5}, {}
TAIL = {"average": "tail"}, {"mix": lambda k: 1 / max(1, k - 2)}
EMA = {"average": {"kind": "ema", "decay": 0.6}}, {"mix": lambda k: 0.4}
DECAY = {"weight_decay": 0.3}, {"decay": 0.3}
SIGNS = {"features": "rademacher"}, {"draw": draw_signs}
ANNEALED = {"schedule": "cosine"}, {"factors": COSINE}
WIDE = (
    {"kind": "atoms", "values": [0.6, 0.3, 0.1], "weights": [1, 6, 7]},
    np.repeat([0.6, 0.3, 0.1], [1, 6, 7]),
)


@pytest.mark.parametrize(
    ("case", "batch", "parts"),
    [
        (RAMP, 1, [NESTEROV]),
        (RAMP, 2, [DANA, TAIL, DECAY]),
        (ISOTROPIC, 1, [DANA]),
        (MIXED, 3, [EMA]),
        (MIXED, 1, [DECAY, ANNEALED]),
        (MIXED, 2, [HEAVY_BALL, TAIL]),
        (WIDE, 1, [NESTEROV, EMA, DECAY]),
        (WIDE, 4, [DANA, TAIL, DECAY, ANNEALED]),
        (RAMP, 3, [SIGNS, NESTEROV, TAIL, DECAY]),
    ],
)
def test_linear_family_matches_literal_loop(case, batch, parts):
    keys, literal = ({k: v for part in parts for k, v in part[i].items()} for i in (0, 1))
    assert compute_min_p_value(case, batch, signal="random", literal=literal, **keys) > ALARM


def test_law_comparison_separates_nesterov_from_heavy_ball():
    assert (
        compute_min_p_value(RAMP, 1, literal={"rule": lambda k: (0.6, 0, 1)}, **NESTEROV[0]) < ALARM
    )
