"""The JAX engine against the Numba engine, on the vector model."""

import numpy as np
import pytest
from scipy import stats

from helpers import ROOT, simulate

pytestmark = pytest.mark.long
DIGITS = {"kind": "dataset", "path": str(ROOT / "data/digits.csv"), "target": -1}
ODD_DIGITS = DIGITS | {"positive": [1, 3, 5, 7, 9], "intercept_decay": False}
CASES = {
    "dense_adam": {
        "optimizer": "adam",
        "basis": "random",
        "schedule": {"kind": "cosine", "warmup": 0.1},
        "clip": 0.5,
        "average": "tail",
        "weight_decay": 0.1,
        "targets": [0.1],
    },
    "batch_ramp": {
        "optimizer": {"kind": "dana", "decay": 0.5},
        "batch_schedule": {"kind": "step", "at": [0.5], "factor": 8},
        "signal": "random",
        "init": "random",
        "horizon": 3,
        "observables": ["distance", "overlap", "gradient_norm"],
    },
    "training_set": {"samples": 9, "order": "reshuffle", "batch": 2, "sigma": 0.5},
    "homogenized": {"process": "homogenized", "samples": 30, "sigma": 0.5, "optimizer": "lion"},
    "diffusion": {"process": "diffusion", "embedding": "random_features", "momentum": 0.5},
    "student_features": {"features": {"kind": "student_t", "df": 3}, "batch": 2},
    "logistic": {
        "loss": "logistic",
        "batch": 16,
        "gamma": 10,
        "signal_scale": 3,
        "embedding": "truncated",
        "observables": ["error_rate"],
        "targets": [0.1],
    },
    "huber": {"loss": {"kind": "huber", "delta": 0.3}, "noise": {"kind": "student_t", "df": 3}},
    "relu": {"loss": {"kind": "single_index", "link": "relu"}, "init": "random", "samples": 40},
    "resampled_table": {
        "spectrum": DIGITS,
        "signal": "fitted",
        "features": "resample",
        "gamma": 0.01,
    },
    "classified_table": {
        "spectrum": ODD_DIGITS,
        "d": "all",
        "signal": "fitted",
        "loss": "logistic",
        "samples": 300,
        "optimizer": "rmsprop",
        "weight_decay": 3.0,
        "gamma": 0.3,
        "observables": ["error_rate"],
    },
}


@pytest.mark.parametrize("case", CASES)
def test_trials_have_law_of_numba_engine(case):
    keys = {"trials": 400, "d": 12, "stop": 4, "points": 3} | CASES[case]
    actual, expected = (simulate(**keys, engine=engine) for engine in ("jax", "numba"))
    assert actual.keys() == expected.keys()
    assert not np.array_equal(actual["risk"], expected["risk"])
    for name in actual.keys() - {"probe_risk"}:
        for columns in zip(actual[name].T, expected[name].T, strict=True):
            if np.std(np.minimum(columns[1], 1e9)) < 1e-9:
                np.testing.assert_allclose(*columns, rtol=1e-5, atol=1e-12)
            else:
                assert stats.ks_2samp(*np.float32(columns)).pvalue > 1e-4, name


@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "nesterov", "momentum": 0.8},
        {"kind": "sign", "momentum": 0.5},
        *("adam", "rmsprop", "adagrad", "adagrad_norm", "lion"),
    ],
    ids=str,
)
def test_built_in_rule_gives_same_descent_on_both_engines(optimizer):
    keys = {"optimizer": optimizer, "weight_decay": 0.1, "gamma": 0.1, "schedule": "linear"}
    actual, expected = (simulate("gd", **keys, engine=name)["risk"] for name in ("jax", "numba"))
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
