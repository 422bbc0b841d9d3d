"""Pilot trials confirm approximate step sizes, on draws of their own and within the work limits."""

import numpy as np
import pytest

import sgdsweep
from helpers import make_sweep, predict, simulate
from sgdsweep.grid.cells import Cells
from sgdsweep.simulate.numba_engine import NumbaEngine
from sgdsweep.tuning import pilots, step_size
from sgdsweep.tuning.pilots import PilotTrials
from sgdsweep.tuning.references import resolve_step_sizes

ADAM = {"optimizer": "adam", "schedule": "linear", "d": 32, "clock": "step", "stop": 1000}


@pytest.mark.long
@pytest.mark.parametrize("error_factor", [1e-3, 0.3, 4])
def test_pilots_correct_a_wrong_mean_field(monkeypatch, error_factor):
    best = predict(**ADAM, tuned_fraction=1).gamma.item()
    monkeypatch.setattr(step_size, "tune_by_prediction", lambda *_: best * error_factor)
    corrected = predict(**ADAM, tuned_fraction=1).gamma.item()
    risks = [
        simulate(**ADAM, gamma=gamma, trials=400)["risk"][:, -1].mean()
        for gamma in (best, corrected, best * error_factor)
    ]
    assert risks[1] < 1.05 * risks[0] < risks[2]


def test_second_check_keeps_best_step_sizes_and_rejects_wrong_ones(monkeypatch):
    """SGD's exact mean gives the best step size, so each rejection of it is an error."""
    horizons = list(range(200, 600, 10))
    keys = {"schedule": "linear", "d": 32, "clock": "step", "stop": 600, "horizon": horizons}
    cells = resolve_step_sizes(Cells(make_sweep(**keys, tuned_fraction=1)))
    best = cells.build_cells(np.arange(cells.count))
    trials = PilotTrials(cells.get_problem(0), cells.get_config(0).with_process("sgd"), best[0])
    wrong = [cell._replace(eta=cell.eta / 3) for cell in best]
    assert not trials.confirm_step_sizes(wrong).any()
    rejected_count = np.sum(~trials.confirm_step_sizes(best))
    monkeypatch.setattr(pilots, "_CHECKS", pilots._CHECKS[:1])
    assert rejected_count < np.sum(~trials.confirm_step_sizes(best)) / 2


@pytest.mark.long
def test_logistic_regression_with_a_large_signal_is_tuned():
    keys = {"loss": "logistic", "signal_scale": 1000, "d": 500, "clock": "step", "stop": 5000}
    tuned, by_hand = (
        simulate(**keys, **step, points=2, trials=16)["risk"][:, -1].mean()
        for step in ({"tuned_fraction": 1}, {"gamma": 10})
    )
    assert tuned < 1.03 * by_hand


@pytest.mark.parametrize(
    ("keys", "time_index"), [({}, -1), ({"init": "random"}, 0), ({"signal": "random"}, 0)]
)
def test_pilots_do_not_reuse_the_draws_of_stored_trials(monkeypatch, keys, time_index):
    cells, results, run_trials = Cells(make_sweep(**keys)), [], NumbaEngine.run_trials
    problem, config, (cell,) = cells.get_problem(0), cells.get_config(0), cells.build_cells([0])
    config = config.with_process("sgd")

    def run_and_record(*arguments):
        results.append(run_trials(*arguments))
        return results[-1]

    monkeypatch.setattr(NumbaEngine, "run_trials", run_and_record)
    PilotTrials(problem, config, cell).estimate_settled_steps([0.1])
    NumbaEngine().run_trials(problem, config, [cell], range(8))
    pilot_risks, stored_risks = (result["risk"][0, :, time_index] for result in results)
    assert pilot_risks.size == stored_risks.size
    assert not np.isclose(pilot_risks[:, None], stored_risks, rtol=1e-9, atol=0).any()


@pytest.mark.parametrize("optimizer", ["lion", "adam"])
def test_pilots_count_towards_the_work_limits(optimizer):
    keys = {"optimizer": optimizer, "trials": 0, "clock": "step", "stop": 1e14, "d": 8}
    with pytest.raises(sgdsweep.InputError, match="pilot trials"):
        sgdsweep.graph(make_sweep(**keys, tuned_fraction=1))
    assert sgdsweep.graph(make_sweep(**keys, gamma=0.1))


@pytest.mark.long
@pytest.mark.parametrize("clip", [np.inf, 10])
def test_median_goal_minimises_the_median_under_heavy_tails(clip):
    keys = {"noise": {"kind": "student_t", "df": 2.1}, "sigma": 1, "clip": clip, "d": 20}
    keys |= {"schedule": "linear", "clock": "step", "stop": 1000, "points": 2}
    median_gamma, mean_gamma = (
        predict(**keys, tuned_fraction=1, tune=goal).gamma.item()
        for goal in ("final_median", "final_risk")
    )
    gammas = median_gamma * np.geomspace(1 / 4, 4, 9)
    medians = [np.median(simulate(**keys, gamma=g, trials=1000)["risk"][:, -1]) for g in gammas]
    assert medians[4] < 1.05 * min(medians)
    if clip == np.inf:  # the mean pays for outliers that the median trial never meets
        assert median_gamma > 1.2 * mean_gamma


@pytest.mark.long
@pytest.mark.parametrize("goal", [{}, {"tune": "steps", "targets": [0.05]}], ids=str)
def test_horizons_share_pilots_without_changing_their_step_sizes(monkeypatch, goal):
    keys, horizons = ADAM | goal | {"tuned_fraction": 1}, [100, 300, 1000]
    alone = [predict(**keys, horizon=horizon).gamma.item() for horizon in horizons]
    cell_counts, run_trials = [], NumbaEngine.run_trials
    monkeypatch.setattr(
        NumbaEngine, "run_trials", lambda *x: cell_counts.append(len(x[3])) or run_trials(*x)
    )
    assert predict(**keys, horizon=horizons).gamma.values.ravel().tolist() == alone
    assert cell_counts[0] == 7 * len(horizons)


@pytest.mark.long
def test_pilot_search_simulates_no_run_twice(monkeypatch):
    runs, run_trials = [], NumbaEngine.run_trials

    def run_and_record(engine, problem, config, cells, trials):
        runs.extend((f"{cell.eta:.6e}", trial) for cell in cells for trial in trials)
        return run_trials(engine, problem, config, cells, trials)

    monkeypatch.setattr(NumbaEngine, "run_trials", run_and_record)
    predict(tuned_fraction=1, tune="final_median", sigma=0, stop=20)
    assert len(runs) == len(set(runs)) > 100


def test_search_replaces_a_predicted_step_size_only_for_a_gain(monkeypatch):
    predicted = predict(**ADAM, tuned_fraction=1).gamma.item()
    monkeypatch.setattr(PilotTrials, "confirm_step_sizes", lambda *_: np.array([False]))
    assert predict(**ADAM, tuned_fraction=1).gamma.item() == predicted


def test_pilot_runs_equal_other_runs_to_rounding():
    """A dense covariance takes snapshots, and short horizons repeat the last one."""
    keys = ADAM | {"basis": "random", "horizon": [3, 300, 1000], "gamma": [0.05, 0.2]}
    cells = Cells(make_sweep(**keys | {"schedule": "constant"}, observables=["distance"]))
    config, group = cells.get_config(0).with_process("sgd"), cells.build_cells(np.arange(6))
    stored, pilot = (
        NumbaEngine().run_trials(cells.get_problem(0), config._replace(is_pilot=x), group, range(3))
        for x in (False, True)
    )
    for name, values in stored.items():
        assert np.unique(values[..., -1]).size == 18
        np.testing.assert_allclose(pilot[name], values, 1e-12)
