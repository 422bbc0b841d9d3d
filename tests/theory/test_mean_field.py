"""Mean-field curves: against trials, against exact means in their limits, and refined."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sgdsweep
from helpers import predict, simulate
from sgdsweep.store.schema import PREDICTIONS
from sgdsweep.theory.mean_field import bins, curves, gains, solver
from sgdsweep.theory.predictor import RiskCurve

KEYS = {"d": 1000, "clock": "step", "times": [0, 300, 2000, 8000], "stop": 8000}
KEYS |= {"processes": ["sgd"]}
POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 0.7},
    "signal": {"kind": "power_law", "beta": 0.5},
}
RAMP = {"kind": "table", "values": [1, 4]}
SHORT_MEMORY = {"kind": "adam", "beta1": 0.9, "beta2": 0.5}
METHODS = {
    "adam": {"optimizer": "adam", "learning_rate": 5e-4},
    "adamw": {"optimizer": "adam", "learning_rate": 5e-4, "weight_decay": 0.5, "average": "tail"},
    "sign": {"optimizer": "sign", "learning_rate": 2e-4, "schedule": "cosine"},
    "rmsprop": {"optimizer": "rmsprop", "learning_rate": 5e-4},
    "adagrad": {"optimizer": "adagrad", "learning_rate": 0.01},
    "adagrad_norm": {"optimizer": "adagrad_norm", "learning_rate": 0.2},
    "clipped": {"clip": 0.5, "learning_rate": 0.01},
    "ramp of batches": {"optimizer": "adam", "learning_rate": 5e-4, "batch_schedule": RAMP},
}


def get_prediction_kind(theory):
    return list(PREDICTIONS)[theory.prediction.item()]


def assert_curve_matches_trials(keys, trials):
    theory = predict(**keys)
    assert get_prediction_kind(theory) == "mean_field"
    assert theory.expected_risk.isnull().all()
    assert_allclose(theory.predicted_risk, simulate(trials=trials, **keys)["risk"].mean(0), 0.1)


@pytest.mark.long
@pytest.mark.parametrize("problem", [{}, POWER_LAW], ids=["ramp", "power law"])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("method", METHODS)
def test_curve_matches_trial_mean(method, batch, problem):
    assert_curve_matches_trials(KEYS | METHODS[method] | problem | {"batch": batch}, 64)


@pytest.mark.long
@pytest.mark.parametrize("method", ["adam", "sign"])
@pytest.mark.parametrize("dense", [{"basis": "random"}, {"embedding": "random_features"}], ids=str)
def test_dense_covariance_curve_matches_trial_mean(method, dense):
    assert_curve_matches_trials(KEYS | METHODS[method] | dense | {"d": 300}, 32)


@pytest.mark.parametrize("more", [{}, {"momentum": 0.8, "schedule": "linear", "average": "tail"}])
def test_inactive_clip_gives_exact_mean(more):
    keys = KEYS | POWER_LAW | {"gamma": 4, "batch": 2, "weight_decay": 1e-3} | more
    assert_allclose(predict(clip=1e9, **keys).predicted_risk, predict(**keys).expected_risk, 0.01)


@pytest.mark.parametrize("method", ["adam", "sign", "clipped"])
@pytest.mark.long
def test_curve_converges_with_shorter_jumps(method, monkeypatch):
    keys = KEYS | METHODS[method] | POWER_LAW
    usual = predict(**keys).predicted_risk
    monkeypatch.setattr(solver, "MAX_LOG_CHANGE", solver.MAX_LOG_CHANGE / 8)
    refined = predict(**keys).predicted_risk
    assert (usual != refined).any()
    assert_allclose(usual, refined, 0.01)


@pytest.mark.parametrize(("rank", "decades"), [(30, 2), (30, 20), (10, 2)])
def test_gram_eigenvalues_keep_relative_accuracy(rank, decades):
    expected = np.logspace(-decades, 0, rank)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((30, 30)))[0]
    factor = np.sqrt(expected)[:, None] * rotation[:rank]
    values, vectors = bins._decompose_gram_matrix(factor)
    assert_allclose(np.sort(values), expected, 1e-5)
    assert_allclose(vectors.T * values @ vectors, factor.T @ factor, atol=1e-14)


def test_curve_that_overflows_to_nan_is_unstable(monkeypatch):
    def return_nan_curve(problem, cell, config):
        return RiskCurve(np.array([0, 1, cell.horizon]), np.array([1, 2, np.nan]), 100.0)

    monkeypatch.setattr("sgdsweep.theory.mean_field.predictor.solve_mean_field", return_nan_curve)
    theory = predict(optimizer="adam", processes=["sgd"])
    assert theory.predicted_risk[-1] == np.inf
    assert theory.expected_unstable


def test_sign_descent_gains_match_formulas():
    assert_allclose(gains.measure_gains(1, 0.0, 0.0), [2 / np.pi, 1, 2 / np.pi], 0.01)


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"optimizer": "adam", "basis": "random", "batch": 512}, "none_far_off"),
        ({"optimizer": "adam", "features": "rademacher"}, "none_not_gaussian"),
        ({"optimizer": "adam", "samples": 10}, "none_not_gaussian"),
        ({"optimizer": SHORT_MEMORY}, "none_short_second_moment"),
        ({"optimizer": "lion", "clip": 1}, "none_own_rule"),
    ],
)
def test_unsupported_cell_has_reason_and_nan_curve(keys, kind):
    theory = predict(processes=["sgd"], **keys)
    assert get_prediction_kind(theory) == kind
    assert theory.predicted_risk.isnull().all()


STEEP = {
    "spectrum": {"kind": "power_law", "alpha": 2},
    "signal": {"kind": "power_law", "beta": 1},
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"optimizer": "rmsprop", "batch": 256, "learning_rate": 0.1}, "none_large_updates"),
        (
            {"optimizer": "adagrad", "batch": 16, "learning_rate": 0.5, "sigma": 0} | STEEP,
            "none_stale_second_moment",
        ),
        (
            {"loss": "logistic", "signal_scale": 3, "learning_rate": 1.25} | STEEP,
            "none_few_modes",
        ),
    ],
)
def test_withheld_curve_would_be_off_by_twofold(keys, reason, monkeypatch):
    keys = {"d": 128, "clock": "step", "stop": 1000, "points": 101, "processes": ["sgd"]} | keys
    theory = predict(**keys)
    assert get_prediction_kind(theory) == reason
    assert theory.predicted_risk.isnull().all()
    for limit in "MAX_RELAXATION", "MAX_STALENESS", "MAX_ALIGNMENT":
        monkeypatch.setattr(curves, limit, np.inf)
    ratios = predict(**keys).predicted_risk / simulate(trials=256, **keys)["risk"].mean(0)
    assert np.abs(np.log(ratios)).max() > np.log(2)


@pytest.mark.long
@pytest.mark.parametrize("signal_scale", [100, 10_000])
def test_logistic_curve_matches_trials_under_large_signal(signal_scale):
    keys = KEYS | {"d": 500, "loss": "logistic", "signal_scale": signal_scale, "gamma": 10}
    assert_allclose(
        predict(**keys).predicted_risk, simulate(trials=32, **keys)["risk"].mean(0), 0.04
    )


@pytest.mark.long
def test_tuned_step_size_is_near_optimal_for_trials():
    keys = KEYS | {"d": 200, "optimizer": "adam", "schedule": "linear", "trials": 64}
    best = predict(tuned_fraction=1, **keys).gamma.item()
    finals = [simulate(gamma=best * f, **keys)["risk"][:, -1].mean() for f in (1, 0.5, 0.7, 1.4, 2)]
    assert finals[0] < 1.05 * min(finals)


def test_findings_report_mean_field_and_gap(run, tmp_path):
    tree = run("adam.zarr", optimizer="adam", gamma=0.1, d=64, processes=["sgd"], trials=32)
    gap = abs(tree["predicted_risk"] / tree["risk"].mean("trial") - 1).max().item()
    assert tree["check/prediction_gap"].item() == pytest.approx(gap, rel=0.2)
    (line,) = (x for x in repr(sgdsweep.findings(tree)).splitlines() if "trial mean" in x)
    assert "mean field" in line.replace("-", " ")
