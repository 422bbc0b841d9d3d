"""Optimal schedules and batch schedules, against closed forms and literal loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ks_2samp

import user_rules
from helpers import assert_stores_equal, make_sweep, predict, simulate
from sgdsweep import InputError
from sgdsweep.grid.cells import Cells
from sgdsweep.methods.piecewise_schedule import choose_knots
from sgdsweep.theory import optimal_schedule

TUNED = {"clock": "step", "points": 2, "processes": ["sgd"], "tuned_fraction": 1}
STEPS = -0.01, 0.01  # in log η
DOUBLING = {"kind": "step", "at": [0.5, 0.75]}


def make_power_law(alpha, beta):
    return {
        "spectrum": {"kind": "power_law", "alpha": alpha},
        "signal": {"kind": "power_law", "beta": beta},
    }


@pytest.mark.parametrize(
    ("d", "batch", "sigma", "updates"),
    [(100, 1, 0.1, 2000), (100, 1, 0.1, 100_000), (1000, 8, 0.5, 50), (50, 4, 0, 500)],
)
@pytest.mark.long
def test_optimal_schedule_matches_greedy_step_on_isotropic_spectrum(d, batch, sigma, updates):
    square = 1.0
    for _ in range(updates):
        square *= 1 - square / ((1 + 1 / batch) * square + d * (square + sigma**2) / batch)
    keys = {"spectrum": "isotropic", "d": d, "batch": batch, "sigma": sigma, "stop": updates}
    assert_allclose(
        predict(schedule="optimal", **TUNED, **keys).expected_risk[-1], square / 2, 2e-3
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"momentum": 0.9, "batch": 8},
        {"average": "tail", "weight_decay": 1e-4},
        {"optimizer": {"kind": "dana", "decay": 0.7}, "sigma": 0},
        {"embedding": "equivalent", "batch_schedule": DOUBLING, "batch": 4},
    ],
    ids=str,
)
def test_optimal_schedule_beats_tuned_schedules(method):
    schedules = ["optimal", "constant", "linear", "cosine", "wsd"]
    theory = predict(
        schedule=schedules, d=500, stop=5000, **make_power_law(1.5, 0.25), **TUNED, **method
    )
    assert theory.expected_risk.isel(t=-1).idxmin("schedule") == "optimal"
    assert not theory.expected_unstable.any()


@pytest.mark.long
@pytest.mark.parametrize("max_risk", [100.0, 0.05], ids=["unpenalized", "penalized"])
@pytest.mark.parametrize(
    "method", [{}, {"momentum": 0.9, "average": "tail", "weight_decay": 0.01}], ids=str
)
def test_adjoint_gives_loss_of_each_perturbed_knot(method, max_risk):
    keys = {"d": 30, "sigma": 2, "clock": "step", "stop": 2000} | make_power_law(1, 0.5)
    cells = Cells(make_sweep(**keys, **method))
    (cell,), levels = cells.build_cells([0]), cells.get_problem(0).levels
    knots = choose_knots(cell)
    model = optimal_schedule.make_jump_model(levels, cell, knots, (2.0, 1.0), max_risk, 0.01)
    etas = np.random.default_rng(0).uniform(0.05, 0.1, knots.size)
    etas[40] = 0.15  # a single highest peak of the risk, which a perturbation does not move
    loss, perturbed = optimal_schedule.compute_losses(model, etas, perturbs=True)
    expected = [
        [optimal_schedule.compute_losses(model, etas * np.exp(step * unit))[0] for step in STEPS]
        for unit in np.eye(knots.size)
    ]
    assert_allclose(perturbed - loss, np.subtract(expected, loss), 1e-6, 1e-11)


@pytest.mark.long
def test_stored_schedule_matches_trials_and_survives_growth(run, tmp_path):
    keys = TUNED | {"schedule": ["linear", "optimal"], "stop": 300, "points": 301}
    keys |= make_power_law(1, 0.5)
    cell = run("grown.zarr", **keys, trials=400).to_dataset().sel(schedule="optimal").squeeze()
    values = np.arange(1.0, 17) ** -1
    squares = values**2
    for eta in cell.step_size.values[:-1] / 16:
        noise = (eta * values) ** 2 * (squares + squares.sum() + 0.01)
        squares = (1 - eta * values) ** 2 * squares + noise
    assert_allclose(cell.expected_risk[-1], squares.sum() / 2, 1e-5)
    final = cell.risk.isel(t=-1).values
    assert abs(final.mean() - squares.sum() / 2) < 4 * final.std() / 20
    for name in "grown.zarr", "fresh.zarr":
        run(name, **keys | {"d": [8, 16], "schedule": ["optimal", "wsd", "linear"]}, trials=400)
    assert_stores_equal(tmp_path / "grown.zarr", tmp_path / "fresh.zarr")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"gamma": 1}, "tuned_fraction"),
        ({"tuned_fraction": 1, "optimizer": "adam"}, "adam"),
        ({"tuned_fraction": 1, "samples": 10}, "training set"),
    ],
)
def test_unsupported_optimal_schedule_error_names_cause(keys, named):
    with pytest.raises(InputError, match=named):
        predict(schedule="optimal", **keys)


def iter_literal_schedule(batch, samples):
    """Each update's B and factor, for DOUBLING and a linear decay on the sample clock."""
    used = 0
    while used + (size := batch * 2 ** sum(used >= at * samples for at in (0.5, 0.75))) <= samples:
        yield size, 1 - used / samples
        used += size


RAMPED = {"batch": 2, "batch_schedule": DOUBLING, "schedule": "linear", "clock": "sample"}
RAMPED |= {"stop": 60, "times": [0, 30, 60], "d": 5, "learning_rate": 0.1, "processes": ["sgd"]}


def test_exact_mean_and_clock_follow_batch_schedule():
    values, plan = np.arange(5, 0, -1) / 5, list(iter_literal_schedule(2, 60))
    squares = values / 5
    for size, factor in plan:
        rates = 0.1 * factor * values
        squares = (1 - rates) ** 2 * squares + rates**2 * (squares + squares.sum() + 0.01) / size
    theory = predict(**RAMPED)
    assert_array_equal(theory.step, [0, 15, len(plan)])
    assert_array_equal(theory.batch_size, [2, 4, 8])
    assert_allclose(theory.step_size[1], 0.25)
    assert_allclose(theory.expected_risk[-1], squares.sum() / 2, 1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", user_rules.signum(beta=0.0)], ids=["sgd", "sign"])
@pytest.mark.parametrize("features", ["gaussian", "rademacher"])
def test_batch_schedule_trials_match_literal_loop(optimizer, features):
    rng, trials, roots = np.random.default_rng(0), 20_000, np.sqrt(np.arange(5, 0, -1) / 5)
    error = np.full((trials, 5), -(5**-0.5))
    for size, factor in iter_literal_schedule(2, 60):
        z = rng.standard_normal((trials, size, 5))
        x = roots * (z if features == "gaussian" else np.sign(z))
        residuals = np.einsum("tbi,ti->tb", x, error) - 0.1 * rng.standard_normal((trials, size))
        g = np.einsum("tbi,tb->ti", x, residuals) / size
        error -= 0.1 * factor * (g if optimizer == "sgd" else np.sign(g))
    risks = simulate(trials=trials, optimizer=optimizer, features=features, **RAMPED)["risk"]
    literal = np.sum((roots * error) ** 2, axis=1) / 2
    assert ks_2samp(risks[:, -1].round(9), literal.round(9)).pvalue > 1e-4
