import numpy as np
import pytest
from scipy.stats import ks_2samp

import sgdsweep
from helpers import FROZEN, ROOT, make_sweep, predict, simulate
from sgdsweep.problem.draws import create_generator
from sgdsweep.simulate import driver, trials

VALUES, SIGNAL = np.arange(6, 0, -1) / 6, np.full(6, 6**-0.5)
KEY = [0, {"kind": "ramp"}, None, 6]
SMALL = {"d": 6, "sigma": 0.5, "learning_rate": 0.15, "clock": "step", "stop": 9, "points": 2}


def draw_training_rows(n):
    x = create_generator(["samples", KEY]).standard_normal((n, 6)) * np.sqrt(VALUES)
    return x, x @ SIGNAL + 0.5 * create_generator(["labels", KEY]).standard_normal(n)


@pytest.mark.parametrize(
    ("n", "batch", "order", "momentum", "decay"),
    [
        (4, 1, "replacement", 0, 0),
        (10, 1, "reshuffle", 0, 0),
        (10, 4, "reshuffle", 0.5, 0.2),
        (6, 2, "replacement", 0.5, 0),
    ],
)
@pytest.mark.long
def test_training_set_trials_match_literal_loop(n, batch, order, momentum, decay):
    (x, y), rng, count = draw_training_rows(n), np.random.default_rng(0), 5000
    picks = rng.integers(n, size=(count, 9 * batch))
    if order == "reshuffle":
        picks = rng.random((count, 9, n)).argsort().reshape(count, -1)
    w, velocity = np.zeros((2, count, 6))
    for k in range(9):
        rows = picks[:, k * batch : (k + 1) * batch]
        errors = np.einsum("tbd,td->tb", x[rows], w) - y[rows]
        velocity = (
            momentum * velocity + np.einsum("tb,tbd->td", errors, x[rows]) / batch + decay * w
        )
        w -= 0.15 * velocity
    literal = {
        "risk": (w - SIGNAL) ** 2 @ VALUES / 2,
        "distance": np.sum((w - SIGNAL) ** 2, axis=1),
        "train_loss": np.mean((w @ x.T - y) ** 2, axis=1) / 2,
    }
    keys = SMALL | {
        "samples": n,
        "batch": batch,
        "momentum": momentum,
        "weight_decay": decay,
        "trials": count,
    }
    result = simulate(order=order, observables=["distance"], **keys)
    for name, values in literal.items():
        assert ks_2samp(result[name][:, -1], values).pvalue > 1e-4
    if order == "reshuffle":
        assert ks_2samp(simulate(**keys)["train_loss"][:, -1], literal["train_loss"]).pvalue < 1e-4


@pytest.mark.parametrize("process", ["homogenized", "gd"])
@pytest.mark.parametrize(
    "keys",
    [
        {"samples": 10},
        {
            "sample_ratio": 3,
            "optimizer": {"kind": "nesterov", "momentum": 0.5},
            "average": "tail",
            "weight_decay": 0.05,
        },
        {"samples": 40, "embedding": "random_features", "schedule": "cosine", "batch": 3},
        {
            "samples": 20,
            "d": 4,
            "signal": "fitted",
            "spectrum": {"kind": "dataset", "path": FROZEN / "table.csv", "target": "y"},
        },
    ],
)
def test_exact_means_match_trial_means(process, keys):
    keys = keys | {
        "processes": [process],
        "rule_fraction": 0.1,
        "clock": "step",
        "stop": 600,
        "points": 5,
    }
    keys |= {"observables": ["gradient_norm"]}
    result, theory = simulate(process, trials=3000, **keys), predict(**keys)
    for name in "risk", "train_loss", "gradient_norm":
        error = result[name].std(axis=0) / 3000**0.5 + 1e-6 * result[name].mean(axis=0)
        assert (np.abs(result[name].mean(axis=0) - theory[f"expected_{name}"]) < 4.5 * error).all()


@pytest.mark.parametrize("n", [3, 6, 12])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_gradient_descent_ends_at_least_squares_or_ridge(n, decay):
    x, y = draw_training_rows(n)
    w = np.linalg.pinv(x.T @ x / n + decay * np.eye(6), 1e-12) @ x.T @ y / n
    theory = predict(
        **SMALL | {"stop": 1e10}, samples=n, weight_decay=decay, processes=["gd"]
    ).isel(t=-1)
    assert theory.expected_risk == pytest.approx((w - SIGNAL) ** 2 @ VALUES / 2, rel=1e-6)
    assert theory.expected_train_loss == pytest.approx(
        np.mean((x @ w - y) ** 2) / 2, rel=1e-6, abs=1e-20
    )


@pytest.mark.parametrize("ratio", [0.5, 2])
@pytest.mark.long
def test_least_squares_risk_matches_the_published_formula(ratio):
    """Hastie, Montanari, Rosset and Tibshirani, for isotropic features."""
    keys = {
        "spectrum": "isotropic",
        "d": 150,
        "sigma": 1,
        "sample_ratio": ratio,
        "learning_rate": 0.1,
    }
    keys |= {"clock": "step", "stop": 1e6, "points": 2, "processes": ["gd"]}
    risks = [2 * predict(seed=seed, **keys).expected_risk[-1] for seed in range(12)]
    expected = 1 / (ratio - 1) if ratio > 1 else 1 - ratio + ratio / (1 - ratio)
    assert abs(np.mean(risks) - expected) < 4 * np.std(risks) / 12**0.5


def test_training_set_run_stores_consistent_results(run):
    tree = run(
        d=100,
        sample_ratio=[0.5, 4],
        sigma=[0, 0.5],
        stability_fraction=[0.2, 3],
        clock="pass",
        stop=6,
        trials=64,
    )
    sgd = tree.dataset.sel(process="sgd", stability_fraction=0.2)
    assert sgd.step.isel(t=-1).squeeze().values.tolist() == [[300, 300], [2400, 2400]]
    assert sgd.expected_risk.isnull().all()
    assert abs(sgd.risk.mean("trial") / sgd.volterra - 1).max() < 0.1
    assert (tree["stability/diverged"].sel(process="sgd") == (tree.stability_fraction > 1)).all()
    assert (
        tree["check/mean_p_value"].sel(process="homogenized", stability_fraction=0.2) > 1e-4
    ).all()
    assert (tree.gamma_max < predict(d=100).gamma_max * 1.2).all()


@pytest.mark.parametrize("order", ["replacement", "reshuffle"])
def test_results_do_not_depend_on_how_work_is_sliced(monkeypatch, order):
    whole = simulate(samples=30, stop=30, order=order)["risk"]
    monkeypatch.setattr(driver, "_SLICE_WORK", 1000)
    monkeypatch.setattr(trials, "_STATE_VALUES", 1)
    assert np.array_equal(simulate(samples=30, stop=30, order=order)["risk"], whole)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clock": "pass"}, "needs a training set"),
        ({"order": "reshuffle"}, "needs a training set"),
        ({"observables": ["train_loss"]}, "needs a training set"),
        ({"samples": 10**7}, "n·d"),
        ({"samples": 9, "targets": [1]}, "targets cannot"),
        ({"samples": 9, "signal": "random"}, "fixed signal"),
        ({"samples": 9, "sample_ratio": 1}, "keep one"),
    ],
)
def test_invalid_training_set_combinations_are_refused(keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        make_sweep(**keys)


def test_training_on_a_table_refuses_two_feature_laws():
    table = {"kind": "dataset", "path": str(ROOT / "data" / "digits.csv")}
    with pytest.raises(sgdsweep.InputError, match="drawn from its rows"):
        make_sweep(spectrum=table, samples=50, features=["gaussian", "resample"])


def test_findings_note_that_predictions_assume_replacement(run):
    tree = run(samples=50, order=["replacement", "reshuffle"])
    assert "drawn with replacement; reshuffling" in repr(sgdsweep.findings(tree))
