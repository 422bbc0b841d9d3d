"""What the cost estimates charge for, and that work is done whatever they say."""

import numpy as np
import pytest

from helpers import make_sweep, simulate
from sgdsweep.methods.cost import Cost
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.simulate.numba_engine import NumbaEngine
from sgdsweep.theory.exact.predictor import ExactMeanPredictor


@pytest.mark.parametrize(
    ("keys", "needs_pilots"),
    [({}, False), ({"optimizer": "adam"}, False), ({"optimizer": "lion"}, True)],
)
def test_targets_add_pilot_cost_only_without_a_prediction(tmp_path, keys, needs_pilots):
    without_target, with_target = (
        PreparedSweep(
            make_sweep(**keys, gamma=0.1, stop=1e4, targets=targets), tmp_path
        ).costs.prediction[0]
        for targets in ([], [0.1])
    )
    assert (with_target > without_target) == needs_pilots


def test_covariance_is_factored_once_for_each_problem(tmp_path):
    def sum_setup_seconds(**keys):
        sweep = make_sweep(optimizer="adam", basis="random", d=500, **keys)
        return PreparedSweep(sweep, tmp_path).costs.setup.sum()

    once = sum_setup_seconds()
    assert once > 0
    assert sum_setup_seconds(batch=[1, 4], schedule=["linear", "cosine"]) == once
    assert sum_setup_seconds(spectrum=["ramp", "isotropic"]) == pytest.approx(2 * once)


@pytest.mark.long
def test_work_that_is_estimated_to_cost_nothing_is_done(run, monkeypatch):
    for solver in NumbaEngine, ExactMeanPredictor:
        monkeypatch.setattr(solver, "estimate_cost", lambda *_: Cost(0.0))
    tree = run()
    assert np.isfinite(tree.risk).all()
    assert np.isfinite(tree.expected_risk).all()


@pytest.mark.parametrize(
    ("keys", "simulated_count"), [({}, 1), ({"init": "random"}, 5), ({"signal": "random"}, 5)]
)
def test_gradient_descent_runs_one_trial_unless_its_start_is_random(
    monkeypatch, keys, simulated_count
):
    counts, run_trials = [], NumbaEngine.run_trials
    monkeypatch.setattr(
        NumbaEngine, "run_trials", lambda *x: counts.append(len(x[-1])) or run_trials(*x)
    )
    risks = simulate("gd", trials=5, **keys)["risk"]
    assert counts == [simulated_count]
    assert len(risks) == 5
    assert len(np.unique(risks[:, -1])) == simulated_count


def test_dense_products_are_planned_for_whole_passes(tmp_path):
    """A task with fewer than four runs would pad each product, and take twice the time."""
    keys = {"optimizer": "adam", "basis": ["eigen", "random"], "batch": [1, 8], "gamma": 0.1}
    job = PreparedSweep(make_sweep(**keys), tmp_path)
    for index, group_size in enumerate(job.costs.trial_group_size):
        config = job.cells.get_config(index)
        assert group_size == (4 if config.has_dense_covariance and config.batch > 1 else 1)
