"""Training on a table is scored on other rows, and each trial may have a problem of its own."""

import gc
import json
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sgdsweep
from helpers import make_sweep, predict, simulate
from sgdsweep import InputError
from sgdsweep.grid.cells import Cells
from sgdsweep.problem import sources
from sgdsweep.problem.sources import split_indices
from sgdsweep.store.metadata import parse_spec

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(60, 4)) @ np.triu(np.ones((4, 4))) + 5
Y = X @ [1, -1, 0.5, 0] + _RNG.normal(size=60)
TRAINING_ROWS, TEST_ROWS = split_indices(60, 0.2, 0)
KEYS = {"d": 4, "samples": 30, "learning_rate": 0.1, "clock": "step", "stop": 25, "points": 2}
KEYS |= {"processes": ["sgd"], "batch": 2, "signal": "fitted"}
LOSSES = {
    "squared": (Y, lambda r, y: (r - y) ** 2 / 2, lambda r, y: r - y),
    "huber": (Y, lambda r, y: special.huber(1, r - y), lambda r, y: np.clip(r - y, -1, 1)),
    "logistic": (
        1.0 * (Y > 2),
        lambda r, y: np.logaddexp(0, r) - y * r,
        lambda r, y: special.expit(r) - y,
    ),
}


def make_dataset(y=Y, x=X, **more):
    return {"kind": "dataset", "data": np.c_[x, y], "target": -1, "standardize": True} | more


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.long
def test_the_risk_is_that_of_a_literal_loop_on_the_same_split(loss, optimizer):
    (y, value, slope), rng, trials = LOSSES[loss], np.random.default_rng(1), 4000
    x = (X - X[TRAINING_ROWS].mean(axis=0)) / X[TRAINING_ROWS].std(axis=0)
    keys = KEYS | {"spectrum": make_dataset(y), "loss": loss, "optimizer": optimizer}
    if loss == "logistic":
        x, keys["observables"] = np.c_[x, np.ones(60)], ["error_rate"]
    else:
        y = y - y[TRAINING_ROWS].mean()
    w, total = np.zeros((trials, x.shape[1])), 0
    for _ in range(25):
        rows = rng.choice(TRAINING_ROWS[:30], (trials, 2))
        g = np.mean(slope(np.einsum("tbi,ti->tb", x[rows], w), y[rows])[..., None] * x[rows], 1)
        total = total + g * g
        w -= 0.1 * g / (np.sqrt(total) + 1e-10 if optimizer == "adagrad" else 1)
    result = simulate(trials=trials, **keys)
    for name, rows in ("risk", TEST_ROWS), ("train_loss", TRAINING_ROWS[:30]):
        literal = value(w @ x[rows].T, y[rows]).mean(axis=1)
        assert stats.ks_2samp(result[name][:, -1], literal).pvalue > 1e-4, name
    if loss == "logistic":
        wrong = np.mean((w @ x[TEST_ROWS].T > 0) != y[TEST_ROWS])
        assert_allclose(result["error_rate"].mean(axis=0), [0.5, wrong], atol=0.01)


@pytest.mark.long
@pytest.mark.parametrize("intercept_decay", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_weight_decay_spares_the_intercept_as_in_a_literal_loop(optimizer, intercept_decay):
    labels, rows = 1.0 * (np.quantile(Y, 0.8) < Y), TRAINING_ROWS[:30]
    x = np.c_[(X - X[TRAINING_ROWS].mean(axis=0)) / X[TRAINING_ROWS].std(axis=0), np.ones(60)]
    w, squares, decay = np.zeros(5), 0, 0.5 * np.array([1, 1, 1, 1, intercept_decay])
    for _ in range(25):
        g = (special.expit(x[rows] @ w) - labels[rows]) @ x[rows] / 30
        squares = squares + g * g
        w -= 0.1 * (g / (np.sqrt(squares) + 1e-10 if optimizer == "adagrad" else 1) + decay * w)
    keys = KEYS | {"spectrum": make_dataset(labels, intercept_decay=intercept_decay), "batch": 30}
    keys |= {"order": "reshuffle", "loss": "logistic", "weight_decay": 0.5, "optimizer": optimizer}
    expected = LOSSES["logistic"][1](x[TEST_ROWS] @ w, labels[TEST_ROWS]).mean()
    assert_allclose(simulate(trials=1, **keys)["risk"][0, -1], expected, rtol=1e-5)


def test_nothing_is_fitted_on_the_held_out_rows():
    x, y = X.copy(), Y.copy()
    x[TEST_ROWS] *= 7
    y[TEST_ROWS] += 100
    usual, changed = (
        simulate(spectrum=each, **KEYS) for each in (make_dataset(), make_dataset(y, x))
    )
    assert_allclose(usual["train_loss"][:, 0], changed["train_loss"][:, 0])
    one, other = (
        Cells(make_sweep(spectrum=each, **KEYS)).get_problem(0)
        for each in (make_dataset(), make_dataset(y, x))
    )
    assert np.array_equal(one.data.rows, other.data.rows)
    assert len(np.unique(one.data.rows, axis=0)) == 30
    assert (changed["risk"] > 100 * usual["risk"]).all()


def test_descent_on_all_rows_ends_at_their_fit_and_is_scored_on_a_second_table():
    spectrum = make_dataset(Y[:40], X[:40], test_data=np.c_[X, Y][40:])
    keys = KEYS | {"spectrum": spectrum, "samples": "all", "processes": ["gd"], "stop": 5000}
    design = np.c_[X, np.ones(60)]
    errors = design[40:] @ np.linalg.lstsq(design[:40], Y[:40])[0] - Y[40:]
    assert_allclose(predict(**keys).expected_risk[-1], np.mean(errors**2) / 2, 1e-6)


def test_held_out_risk_of_synthetic_labels_includes_the_noise_variance():
    keys = KEYS | {
        "spectrum": make_dataset(),
        "signal": "flat",
        "processes": ["gd"],
        "sigma": [0, 0.5],
    }
    noiseless, noisy = predict(**keys).expected_risk.isel(t=0).to_numpy()  # at w = 0
    assert noisy - noiseless == pytest.approx(0.5**2 / 2)


@pytest.mark.long
def test_training_rows_of_one_class_match_a_literal_loop():
    labels = 1.0 * (np.arange(60) == TEST_ROWS[0])
    x, w = (
        np.c_[(X - X[TRAINING_ROWS].mean(axis=0)) / X[TRAINING_ROWS].std(axis=0), np.ones(60)],
        np.zeros(5),
    )
    for _ in range(25):
        w -= 0.1 * special.expit(x[TRAINING_ROWS] @ w) @ x[TRAINING_ROWS] / 48
    keys = KEYS | {
        "spectrum": make_dataset(labels),
        "samples": 48,
        "batch": 48,
        "order": "reshuffle",
    }
    risk = simulate(trials=1, loss="logistic", **keys)["risk"][0, -1]
    assert risk == pytest.approx(
        LOSSES["logistic"][1](x[TEST_ROWS] @ w, labels[TEST_ROWS]).mean(), 1e-5
    )


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_memory_of_fresh_splits_does_not_grow_with_the_trials(optimizer):
    data = np.random.default_rng(2).normal(size=(4000, 21))
    keys = KEYS | {"spectrum": make_dataset(data[:, 0], data[:, 1:]), "d": 20, "samples": "all"}

    def measure_peak_bytes(trials):
        gc.disable()  # so that only reference counts free the tables
        tracemalloc.start()
        try:
            simulate(trials=trials, fresh_problems=True, optimizer=optimizer, **keys)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    simulate(trials=1, optimizer=optimizer, **keys)  # compiles the kernel
    assert measure_peak_bytes(32) < measure_peak_bytes(8) + data.nbytes


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"samples": 49}, 'samples = "all"'),
        ({"loss": "logistic"}, "positive"),
        ({"loss": "huber", "signal": "flat"}, "fitted"),
        ({"spectrum": make_dataset(test=0.001)}, "test = 0.001"),
    ],
)
def test_error_messages_name_the_key(keys, named):
    with pytest.raises(InputError, match=named):
        predict(**KEYS | {"spectrum": make_dataset()} | keys)


@pytest.mark.long
def test_store_labels_held_out_risk_and_reports_stopping_time(run):
    keys = KEYS | {
        "spectrum": make_dataset(),
        "samples": 5,
        "stop": 2000,
        "points": 41,
        "spacing": "log",
    }
    tree = run(trials=32, **keys)
    mean, stopping = tree["risk"].mean("trial").squeeze(), tree["stopping"].dataset.squeeze()
    assert "held-out loss" in tree["risk"].long_name
    assert stopping.best_t_low <= stopping.best_t == mean.idxmin("t") <= stopping.best_t_high
    assert stopping.best_risk == pytest.approx(mean.min().item())
    assert stopping.predicted_best_t == tree["predicted_risk"].squeeze().idxmin("t")


@pytest.mark.parametrize(
    "keys",
    [{"embedding": "random_features"}, {"samples": 20}, KEYS | {"spectrum": make_dataset()}],
    ids=["features", "training set", "split"],
)
def test_fresh_problems_prediction_averages_over_trial_problems(keys):
    keys = keys | {"processes": ["gd"], "trials": 5, "fresh_problems": True}
    risks = simulate("gd", **keys)["risk"]
    assert np.unique(risks[:, -1]).size == 5
    assert_allclose(predict(**keys).expected_risk, risks.mean(axis=0), 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("step", ["stability_fraction", "tuned_fraction"])
def test_fresh_problem_matches_a_separate_sweep_with_its_seed(run, step):
    keys = {"spectrum": {"kind": "power_law", "alpha": 2}, "embedding": "random_features"}
    keys |= {"d": [3, 6], step: [0.5, 0.95], "processes": "gd", "sigma": 0, "batch": 10_000}
    keys |= {"clock": "step", "stop": 50}
    fresh = run(fresh_problems=True, trials=6, **keys)
    cells = Cells(make_sweep(fresh_problems=True, **keys))
    for trial in range(6):
        alone = sgdsweep.predict(
            make_sweep(seed=cells.with_trial_problems(trial).sweep.seed, **keys)
        )
        np.testing.assert_allclose(fresh.risk.isel(trial=trial), alone.expected_risk, rtol=1e-5)
    assert not fresh.expected_unstable.any()


@pytest.mark.long
def test_an_interval_across_d_needs_fresh_problems(run):
    keys = {"embedding": "random_features", "d": [8, 16, 32], "processes": ["sgd"], "trials": 16}
    shared, fresh = run("shared.zarr", **keys), run("fresh.zarr", fresh_problems=True, **keys)
    assert shared["concentration/band_width_exponent_low"].isnull().all()
    assert "fresh_problems" in repr(sgdsweep.findings(shared))
    assert fresh["concentration/band_width_exponent_low"].notnull().all()


@pytest.mark.parametrize(("weight_decay", "expected"), [(0.0, False), (0.1, True)])
def test_earlier_stores_with_weight_decay_imply_intercept_decay(weight_decay, expected):
    grid = {"spectrum": {"kind": "dataset", "name": "table"}, "weight_decay": weight_decay}
    grid["loss"] = {"kind": "logistic", "name": "logistic"}
    stored = parse_spec(json.dumps({"grid": grid}))
    assert stored["grid"]["spectrum"]["intercept_decay"] is expected


@pytest.mark.long
def test_fresh_step_sizes_do_not_depend_on_a_clipped_neighbour():
    keys = {"embedding": "random_features", "d": 8, "stability_fraction": 0.5, "trials": 3}
    alone = predict(**keys, fresh_problems=True)
    beside = predict(**keys, fresh_problems=True, clip=[1, np.inf]).sel(clip=np.inf)
    np.testing.assert_array_equal(beside.step_size, alone.step_size)


@pytest.mark.parametrize(
    ("keys", "row_count"),
    [({}, 48), ({"test": 0.33}, 40), ({"test_data": np.c_[X, Y][:9]}, 60)],
    ids=["default", "fraction", "table"],
)
def test_all_is_resolved_by_one_reading_and_no_decomposition(monkeypatch, keys, row_count):
    readings, read_table = [], sources.read_table
    with monkeypatch.context() as patch:
        patch.setattr(sources, "read_table", lambda *x: readings.append(x) or read_table(*x))
        patch.delattr(sources, "compute_principal_components")
        sweep = make_sweep(
            **KEYS | {"spectrum": make_dataset(**keys), "d": "all", "samples": "all"}
        )
    assert (len(readings), sweep.axes["d"], sweep.axes["samples"]) == (1, [4], [row_count])
    (source,) = Cells(sweep).problems.sources.values()
    assert source.rows.features.shape == (row_count, 4)
