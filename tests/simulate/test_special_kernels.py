"""The kernels for plain SGD take the same draws as the general ones, so they agree to rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from helpers import make_sweep
from sgdsweep.grid.cells import Cells
from sgdsweep.runner.tasks.compute import compute_trials
from sgdsweep.simulate import driver, fast_driver, general_driver, trials
from sgdsweep.simulate.kernels import plane, row_pairs
from sgdsweep.simulate.sources import selection

pytestmark = pytest.mark.long

SQUARE = {"loss": {"kind": "single_index", "link": "square"}, "init": "random"}
BATCH_STEP = {"kind": "step", "at": [0.33], "factor": 3}
TIME = {"clock": "step", "stop": 613, "points": 24, "trials": 3}  # which records odd and even k


def simulate_grid(keys):
    cells = Cells(make_sweep(**TIME | keys))
    values = compute_trials(cells, np.arange(cells.count), "sgd", range(cells.sweep.trials))
    return {name: array for name, array in values.items() if name != "done"}


def check_kernel(monkeypatch, keys, kernel, disable_kernel):
    """Compare the results of `kernel` in whole calls, in small slices, and after `disable`."""
    calls, advance_runs = [], kernel.advance_runs
    monkeypatch.setattr(kernel, "advance_runs", lambda *args: calls.append(advance_runs(*args)))
    special = simulate_grid(keys)
    assert calls
    monkeypatch.setattr(driver, "_SLICE_WORK", 1)
    monkeypatch.setattr(trials, "_STATE_VALUES", 1)  # which leaves one cell in each call
    monkeypatch.setattr(selection, "_MAX_CACHED_ENTRIES", 0)
    sliced = simulate_grid(keys)
    disable_kernel()
    calls.clear()
    for name, expected in simulate_grid(keys).items():
        assert_allclose(special[name], expected, 1e-9, 1e-13, err_msg=name)
        assert_array_equal(sliced[name], special[name], name)
    assert not calls


@pytest.mark.parametrize(
    "keys",
    [
        {"d": 5, "samples": 3, "gamma": [0.1, 0.5, 40]},
        {"d": 300, "samples": 320, "order": "reshuffle", "schedule": ["constant", "cosine"]},
        {"d": 9, "samples": 40, "loss": "logistic", "observables": ["error_rate"]},
        {"d": 9, "samples": 40, "batch_schedule": BATCH_STEP, "init": "random"},
        {"d": 9, "samples": 40, "preconditioner": {"kind": "power", "power": 0.5}, "gamma": 0.1},
    ],
)
def test_row_pairs_match_general_kernel(keys, monkeypatch):
    def disable_kernel():
        monkeypatch.setattr(general_driver, "_PLAIN_STEP", None)

    check_kernel(monkeypatch, keys, row_pairs, disable_kernel)


@pytest.mark.parametrize(
    "keys",
    [
        SQUARE | {"gamma": [0.02, 0.05, 5], "targets": [0.5], "observables": ["overlap"]},
        {"loss": "logistic", "weight_decay": 0.05, "batch": 11, "schedule": "cosine"},
        {"loss": "huber", "sigma": 0, "d": 4, "batch_schedule": BATCH_STEP, "gamma": 0.1},
        {"noise": {"kind": "student_t", "df": 3}, "targets": [0.1], "observables": ["distance"]},
    ],
)
def test_plane_matches_fast_kernel(keys, monkeypatch):
    def disable_kernel():
        monkeypatch.setattr(fast_driver, "_SPECIAL_UPDATES", {})

    check_kernel(monkeypatch, {"spectrum": "isotropic", "d": 30} | keys, plane, disable_kernel)


@pytest.mark.parametrize("keys", [SQUARE | {"gamma": 0.01}, {"weight_decay": 0.05, "batch": 2}])
def test_target_update_matches_general_update(keys, monkeypatch):
    keys = {"spectrum": [np.array([2, 1.5, *[1] * 9, *[0.5] * 5])]} | keys
    special = simulate_grid(keys)["risk"]
    monkeypatch.setattr(fast_driver, "_SPECIAL_UPDATES", {})
    expected = simulate_grid(keys)["risk"]
    assert_allclose(special, expected, 1e-9)
    assert not np.array_equal(special, expected)
