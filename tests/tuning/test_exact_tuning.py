import random

import numpy as np
import pytest

import sgdsweep
from helpers import assert_stores_equal, make_sweep, predict, simulate
from oracles import compute_family_mean
from sgdsweep.grid.cells import Cells
from sgdsweep.tuning import references
from sgdsweep.tuning.goals import MIN_SCORE
from sgdsweep.tuning.search import StepSizeSearch

POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.5},
    "signal": {"kind": "power_law", "beta": 0.25},
}
AROUND = np.concatenate([np.geomspace(1e-3, 30, 46), np.linspace(0.9, 1.1, 21)])


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"sigma": 0, "batch": 1000},
        {"sigma": 1, "stop": 1e8},
        {"schedule": "cosine", "sigma": 0.5},
        {"schedule": "linear", "sigma": 0, "stop": 300},
        {"schedule": {"kind": "power", "exponent": 0.5}},
        {"momentum": 0.9, "batch": 16},
        {"optimizer": {"kind": "dana", "decay": 0.667}, "sigma": 0},
        {"optimizer": {"kind": "dana", "decay": 0}, "sigma": 0},
        {"average": "tail", "batch": 64, "weight_decay": 1e-4},
        {"embedding": "equivalent", "sigma": 0},
        {"spectrum": "isotropic", "signal": "flat", "sigma": 0, "stop": 4000},
    ],
    ids=str,
)
@pytest.mark.long
def test_no_step_size_is_better_by_a_thousandth(keys):
    keys = (
        POWER_LAW
        | {"d": 200, "clock": "step", "stop": 10_000, "points": 2, "processes": ["sgd"]}
        | keys
    )
    theory = predict(**keys, tuned_fraction=AROUND)
    final = theory.expected_risk.isel(t=-1).where(~theory.expected_unstable)
    assert final.sel(tuned_fraction=1) < 1.001 * final.min()
    assert float(f"{final.gamma_unit:.5g}") == final.gamma_unit


def test_tuning_for_the_fewest_steps():
    keys = POWER_LAW | {"d": 200, "clock": "step", "stop": 1e5, "processes": ["sgd"], "sigma": 0.3}
    theory = predict(
        **keys, tune="steps", targets=[0.004, 0.1], batch=[1, 30], tuned_fraction=AROUND
    )
    steps = theory.expected_settled_steps.isel(target=0)
    assert (steps.sel(tuned_fraction=1) <= 1.002 * steps.min("tuned_fraction") + 1).all()


@pytest.mark.long
def test_tuned_step_sizes_are_stored_and_never_found_again(run, tmp_path, monkeypatch):
    tuned, original = [], references.tune_gammas
    monkeypatch.setattr(
        references,
        "tune_gammas",
        lambda *arguments: tuned.append(arguments[0].d) or original(*arguments),
    )
    first = run(tuned_fraction=1, d=[16, 32], schedule="cosine").load()
    grown = run(tuned_fraction=[0.5, 1], d=[8, 16, 32], schedule="cosine")
    assert sorted(tuned) == [8, 16, 32]
    assert grown.gamma.sel(d=[16, 32], tuned_fraction=[1]).variable.equals(first.gamma.variable)
    run("fresh.zarr", tuned_fraction=[0.5, 1], d=[8, 16, 32], schedule="cosine")
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    next((tmp_path / "a.zarr/gamma").glob("c*")).unlink()
    run(tuned_fraction=[0.5, 1], d=[8, 16, 32], schedule="cosine")
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    graph = sgdsweep.graph(make_sweep(tuned_fraction=1))
    (grid,) = next(task for key, task in graph.items() if key.startswith("trials")).dependencies
    assert any(key.startswith("step_sizes") for key in graph[grid].dependencies)


def test_another_goal_is_refused_by_a_store(run):
    run(tuned_fraction=1, targets=[0.1])
    with pytest.raises(sgdsweep.InputError, match="tune is final_risk in the store and steps here"):
        run(tuned_fraction=1, targets=[0.1], tune="steps")


@pytest.mark.parametrize(
    ("keys", "message"), [({"clock": "flow"}, "flow clock"), ({"tune": "steps"}, "needs a target")]
)
def test_what_cannot_be_tuned(keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        make_sweep(tuned_fraction=1, **keys)


def draw_edge_case(case):
    """Short runs with little noise, whose final risk swings with the step size."""
    pick = random.Random(case).choice
    momentum = pick([0, 0.5, 0.9, 0.99])
    return {
        "spectrum": pick(
            ["isotropic", "ramp", POWER_LAW["spectrum"], {"kind": "spiked", "values": [9]}]
        ),
        "signal": pick(["flat", {"kind": "power_law", "beta": 1.2}]),
        "d": pick([3, 12, 100]),
        "batch": pick([1, 16, 512, 4096]),
        "sigma": pick([0, 0.1, 1]),
        "optimizer": pick(
            [
                {"kind": "sgd", "momentum": momentum},
                {"kind": "nesterov", "momentum": momentum},
                {"kind": "dana", "decay": 0.5},
            ]
        ),
        "schedule": pick(
            ["constant", "constant", "linear", "cosine", {"kind": "power", "exponent": 1}]
        ),
        "average": pick(["none", "none", "tail"]),
        "stop": pick([5, 20, 100, 600]),
    }


@pytest.mark.parametrize(
    "case", [*range(6), *(pytest.param(case, marks=pytest.mark.long) for case in range(6, 60))]
)
@pytest.mark.long
def test_tuning_against_brute_force(case):
    keys = draw_edge_case(case) | {"clock": "step", "points": 2, "processes": ["sgd"]}
    cells = Cells(make_sweep(**keys))
    (cell,), levels = cells.build_cells([0]), cells.get_problem(0).levels
    k = np.arange(float(cell.horizon))
    beta, _, a, b = cell.method.compute_coefficients(k)
    rule = [x + 0 * k for x in (beta, a, b, cell.compute_average_weights(k))]
    values = np.repeat(levels.values, levels.counts.astype(int))
    squares = np.repeat(levels.values * levels.signal / levels.counts, levels.counts.astype(int))

    def compute_literal_mean(gamma, weights=rule[3]):
        steps = gamma / keys["d"] * cell.schedule.compute_factors(k, cell.horizon)
        noise = float(keys["batch"]), 1.0, cell.sigma
        return compute_family_mean(values, squares, *noise, 0.0, steps, *rule[:3], weights)

    def is_stable(gamma):
        if cell.has_limit:
            return gamma < 0.9998 * tuned.gamma_max
        return (
            compute_literal_mean(gamma, 1 + 0 * k).max() < 98 * (squares.sum() + cell.sigma**2) / 2
        )

    tuned = predict(**keys, tuned_fraction=1)
    best = compute_literal_mean(tuned.gamma.item())[-1]
    tried = tuned.gamma.item() * np.append(np.geomspace(1e-3, 300, 500), np.linspace(0.8, 1.2, 100))
    better = [
        g for g in tried if compute_literal_mean(g)[-1] < best / 1.001 - 1e-200 and is_stable(g)
    ]
    assert not better and not tuned.expected_unstable, keys


def test_no_tuned_trial_diverges_on_the_way():
    keys = {"spectrum": "isotropic", "d": 64, "batch": 256, "sigma": 0, "clock": "step"}
    for schedule in {"kind": "power", "exponent": 1}, {"kind": "exponential", "final": 0.001}:
        risk = simulate(**keys, schedule=schedule, tuned_fraction=1, stop=1000)["risk"]
        assert (risk[:, -1] < 1e-20).all()


@pytest.mark.long
def test_a_decaying_schedule_may_start_above_the_limit_of_the_rows(run):
    schedules = ["constant", {"kind": "power", "exponent": 0.5, "name": "decaying"}]
    keys = POWER_LAW | {"d": 50, "samples": 200, "clock": "pass", "stop": 10, "processes": ["sgd"]}
    tree = run(**keys, schedule=schedules, tuned_fraction=[0.5, 1, 1.5], trials=60, sigma=[0, 0.1])
    decaying = tree.to_dataset().sel(schedule="decaying", sigma=0.1).squeeze()
    assert decaying.gamma[1] > 2 * decaying.gamma_max and not decaying.expected_unstable[1]
    assert decaying.risk.isel(t=-1).mean("trial").idxmin() == 1
    capped = tree.tuning_capped.sel(schedule="constant", sigma=0)
    assert capped.all() == (tree.gamma_unit / tree.gamma_max > 0.895).sel(
        schedule="constant", sigma=0
    )
    assert tree.tuning_capped.any() and "tuning stopped at" in str(sgdsweep.findings(tree))


@pytest.mark.long
def test_fresh_problem_is_tuned_once_for_its_trial_and_prediction(run, monkeypatch):
    tuned, original = [], references.tune_gammas
    monkeypatch.setattr(
        references,
        "tune_gammas",
        lambda *arguments: tuned.append(arguments[0]) or original(*arguments),
    )
    run(embedding="random_features", fresh_problems=True, tuned_fraction=[0.5, 1], trials=3)
    assert len(tuned) == 1 + 3  # the reference problem, and that of each trial


def test_search_does_not_refine_an_underflowed_risk():
    gammas = []
    search = StepSizeSearch(
        lambda gamma: gammas.append(gamma) or max(-1000 * gamma, MIN_SCORE), 1.0, is_bounded=True
    )
    search.scan_range(1e-6)
    scan_count = len(gammas)
    search.refine_minimum()
    assert len(gammas) == scan_count
    assert -1000 * search.get_best_gamma() < MIN_SCORE
