"""The exact means of the multi-output and bilinear models, against recursions and literal loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import predict, simulate
from oracles import compute_family_mean
from sgdsweep.store.schema import PREDICTIONS

KEYS = {"clock": "step", "processes": ["sgd"]}


def make_power_law(alpha):
    return {"kind": "power_law", "alpha": alpha}


def make_signal(teacher):
    return {"kind": "array", "values": teacher.tolist()}


def get_prediction_kind(theory):
    return list(PREDICTIONS)[theory.prediction.item()]


def assert_mean_matches(risks, expected):
    """Compare the mean over the first axis with `expected`, within four standard errors."""
    errors = risks.std(axis=0) / np.sqrt(len(risks))
    assert (abs(risks.mean(axis=0) - expected) <= 4 * errors + 1e-6 * expected).all()
    assert (errors < 0.02 * expected).all()


@pytest.mark.long
def test_multi_output_mean_is_sum_of_column_recursions():
    d, updates, eta, sigma, decay = 6, 200, 0.02, 0.3, 0.05
    teacher, values = np.random.default_rng(0).standard_normal((d, 3)), np.arange(d, 0, -1) / d
    theory = predict(
        model="multi_output",
        signal=make_signal(teacher),
        **{"d": d, "batch": 2, "sigma": sigma, "momentum": 0.7, "weight_decay": decay},
        **KEYS | {"learning_rate": eta, "stop": updates},
    )
    rule = [np.full(updates, x) for x in (eta, 0.7, 0.0, 1.0, 1.0)]
    columns = [
        compute_family_mean(values, values * c**2, 2.0, 1.0, sigma, decay, *rule) for c in teacher.T
    ]
    assert get_prediction_kind(theory) == "exact"
    assert_allclose(theory.expected_risk, sum(columns)[theory.step], 1e-6)
    assert theory.predicted_std.isnull().all()


def test_multi_output_has_stability_limit_of_vector():
    keys = KEYS | {"stability_fraction": [0.99, 1.01], "stop": 1e5}
    theory = predict(model={"kind": "multi_output", "outputs": 3}, **keys)
    assert theory.gamma_max == predict(**keys).gamma_max
    assert (theory.expected_risk.isel(t=-1) > 1e3).values.tolist() == [False, True]


def compute_bilinear_recursion(rows, columns, teacher, etas, batches, sigma):
    h = np.outer(rows, columns)
    rho = h * teacher**2
    risks = [rho.sum() / 2]
    for eta, batch in zip(etas, batches, strict=True):
        noise = rho.sum() + sigma**2 + 2 * rho.sum(1)[:, None] + 2 * rho.sum(0) + 3 * rho
        rho = (1 - eta * h) ** 2 * rho + (eta * h) ** 2 / batch * noise
        risks.append(rho.sum() / 2)
    return np.array(risks)


def test_bilinear_mean_matches_literal_loop():
    rng, trials, batch, eta, sigma = np.random.default_rng(1), 100_000, 2, 0.15, 0.5
    rows, columns, teacher = (
        np.array([1, 2 / 3, 1 / 3]),
        np.array([1, 0.5]),
        rng.normal(size=(3, 2)),
    )
    errors, risks = np.tile(-teacher, (trials, 1, 1)), []
    for _ in range(4):
        x = rng.standard_normal((trials, batch, 3)) * np.sqrt(rows)
        u = rng.standard_normal((trials, batch, 2)) * np.sqrt(columns)
        residuals = np.sum(x @ errors * u, axis=2) - sigma * rng.standard_normal((trials, batch))
        errors -= eta / batch * x.mT @ (u * residuals[..., None])
        risks.append(errors**2 @ columns @ rows / 2)
    theory = predict(
        model={"kind": "bilinear", "output_spectrum": make_power_law(1)},
        signal=make_signal(teacher),
        **KEYS | {"d": 3, "batch": batch, "sigma": sigma, "learning_rate": eta},
        **{"stop": 4, "points": 5},
    )
    assert_mean_matches(np.transpose(risks), theory.expected_risk.values[1:])


@pytest.mark.parametrize(
    ("alpha", "eta", "batch", "sigma"),
    [(1.5, 0.1, 4, 0.0), (0.1, 1.98, 500_000, 0.0), (0.5, 2e-3, 1, 0.1), (4, 0.5, 64, 1e-3)],
)
def test_bilinear_interpolation_matches_full_recursion(alpha, eta, batch, sigma):
    (d, width), updates = (150, 70), 2000
    rows, columns = np.arange(1.0, d + 1) ** -alpha, np.arange(1.0, width + 1) ** -0.3
    teacher = np.random.default_rng(2).standard_t(3, (d, width))
    risks = compute_bilinear_recursion(
        rows, columns, teacher, [eta] * updates, [batch] * updates, sigma
    )
    target = float(np.sqrt(risks[776] * risks[777]))
    theory = predict(
        model={"kind": "bilinear", "output_spectrum": make_power_law(0.3)},
        **{"spectrum": make_power_law(alpha), "signal": make_signal(teacher), "targets": [target]},
        **KEYS | {"d": d, "batch": batch, "sigma": sigma, "learning_rate": eta, "stop": updates},
    )
    assert_allclose(theory.expected_risk, risks[theory.step], 1e-6, 1e-240)
    assert theory.expected_steps == np.argmax(risks <= target)


def test_bilinear_mean_follows_schedules_and_divergence():
    teacher, k = np.random.default_rng(3).standard_normal((4, 4)), np.arange(100)
    keys = KEYS | {"model": "bilinear", "signal": make_signal(teacher), "d": 4, "stop": 100}
    doubling = {"kind": "step", "at": [0.5]}
    theory = predict(**keys, learning_rate=0.05, schedule="linear", batch_schedule=doubling)
    etas, batches = 0.05 * (1 - k / 100), 1 + (k >= 50)
    risks = compute_bilinear_recursion(
        [1, 0.75, 0.5, 0.25], np.ones(4), teacher, etas, batches, 0.1
    )
    assert_allclose(theory.expected_risk, risks[theory.step], 1e-12)
    unstable = predict(**keys, learning_rate=100)
    assert unstable.expected_unstable
    assert unstable.expected_risk[-1] == np.inf


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"kind": "multi_output", "outputs": 3}, "momentum": 0.5, "signal": "random"},
        {"model": {"kind": "bilinear", "outputs": 12}, "noise": {"kind": "student_t", "df": 9}},
    ],
    ids=["multi_output", "bilinear"],
)
def test_mean_matches_trials_with_seeded_teacher_and_random_start(keys):
    keys = KEYS | keys | {"d": 8, "batch": 4, "learning_rate": 0.03, "stop": 100, "init": "random"}
    assert_mean_matches(simulate(trials=2000, **keys)["risk"], predict(**keys).expected_risk.values)


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "bilinear", "momentum": 0.5},
        {"model": "bilinear", "features": "rademacher"},
        {"model": {"kind": "multi_output", "outputs": 2}, "samples": 40},
    ],
    ids=str,
)
def test_unsupported_matrix_cell_has_reason_and_nan_curve(keys):
    theory = predict(**KEYS, **keys)
    assert get_prediction_kind(theory) == "none_unknown_parameter"
    assert theory.predicted_risk.isnull().all()
