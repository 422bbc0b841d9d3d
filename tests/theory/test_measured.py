"""The measured mean field: its response against formulas, and its curves against literal loops."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sgdsweep
from helpers import ROOT, make_sweep, predict, simulate
from sgdsweep.grid.cells import Cells
from sgdsweep.store.schema import PREDICTIONS
from sgdsweep.theory.measured import curves
from sgdsweep.theory.measured.experiment import NoiseExperiment

KEYS = {"clock": "step", "processes": ["sgd"]}
VECTOR = KEYS | {"d": 500, "stop": 6000, "learning_rate": 5e-5}
SIGNUM = {"kind": "sign", "momentum": 0.9}
STEEP = {"kind": "power_law", "alpha": 1.2}


@sgdsweep.optimizer(state=["m"])
def branching_signum(w, g, eta, m):
    m = 0.9 * m + g
    return (w - eta if m > 0 else w + eta), m


@sgdsweep.optimizer
def normalized(w, g, eta, norm):
    return w - eta * g / norm


@sgdsweep.optimizer
def soft_sign(w, g, eta, eps=1.0):
    return w - eta * g / (abs(g) + eps)


@sgdsweep.optimizer
def relative_sign(w, g, eta):
    return w - eta * np.sign(g) * (1 + abs(w))


@sgdsweep.optimizer(state=["v"])
def summed_squares(w, g, eta, v):
    return w - eta * g / np.sqrt(v + g * g), v + g * g


@sgdsweep.optimizer
def late_drop(w, g, eta, k):
    return w - eta * np.sign(g) * (1.0 if k < 5000 else 0.1)


def get_prediction_kind(theory):
    return list(PREDICTIONS)[theory.prediction.item()]


def measure_response(optimizer, batch, factor_count, size=0):
    cells = Cells(make_sweep(optimizer=optimizer, model="bilinear", processes=["sgd"]))
    rule, spectra = cells.build_cells([0])[0].method.optimizer, ((1.0,) * size,) * 2
    experiment = NoiseExperiment(rule, 0.0, size, batch, factor_count, spectra if size else None)
    return experiment.measure_response((0,) * size, (0,) * size)


@pytest.mark.parametrize("factor_count", [1, 2, 3])
def test_sign_response_matches_formula(factor_count):
    response = measure_response("sign", 1, factor_count)
    assert_allclose(response.gains, (2 / np.pi) ** (factor_count / 2), 0.015)
    assert_allclose(response.diffusions, 1, 0.01)
    assert response.mean_lag == 0


@pytest.mark.parametrize(("beta1", "beta2"), [(0.9, 0.9), (0.9, 0.99)])
def test_lion_response_matches_arcsine_law(beta1, beta2):
    kernel = np.append(1 - beta1, beta1 * (1 - beta2) * beta2 ** np.arange(3000))
    correlations = np.correlate(kernel, kernel, "full") / (kernel @ kernel)
    response = measure_response({"kind": "lion", "beta1": beta1, "beta2": beta2}, 1, 1)
    assert_allclose(response.gains, np.sqrt(2 / np.pi / (kernel @ kernel)), 0.02)
    assert_allclose(response.diffusions, np.arcsin(correlations.clip(0, 1)).sum() * 2 / np.pi, 0.04)
    assert_allclose(response.mean_lag, kernel @ np.arange(kernel.size), 0.1)


@pytest.mark.long
@pytest.mark.parametrize("batch", [4, 64])
def test_polar_factor_response_matches_nuclear_norm(batch):
    d, rng = 24, np.random.default_rng(0)
    x, u = rng.standard_normal((2, 2000, batch, d))
    gradients = x.mT @ (u * rng.standard_normal((2000, batch, 1))) / batch
    drift = batch / d**2 * np.linalg.svdvals(gradients).sum(axis=1).mean()
    response = measure_response({"kind": "muon", "momentum": 0, "exact": True}, batch, 3, d)
    assert_allclose(response.gains * np.sqrt(batch), drift, 0.02)
    assert_allclose(response.diffusions, min(batch, d) / d**2, 0.02)


def run_literal_muon(rows, columns, teacher, batch, eta, steps, trials):
    rng, errors = np.random.default_rng(0), np.tile(-teacher, (trials, 1, 1))
    momentum, risks = np.zeros(errors.shape), []
    for k in range(1, steps[-1] + 2):
        risks.append(np.mean(errors**2 @ columns @ rows) / 2)
        x = rng.standard_normal((trials, batch, rows.size)) * np.sqrt(rows)
        u = rng.standard_normal((trials, batch, columns.size)) * np.sqrt(columns)
        residuals = np.sum(x @ errors * u, axis=2) - 0.1 * rng.standard_normal((trials, batch))
        gradient = x.mT @ (u * residuals[..., None]) / batch
        momentum = 0.95 * momentum + 0.05 * gradient
        m = 0.95 * momentum / (1 - 0.95 ** (k + 1)) + 0.05 * gradient / (1 - 0.95**k)
        m = (m / np.linalg.norm(m, axis=(1, 2), keepdims=True)).astype(np.float32)
        for _ in range(5):
            gram = m @ m.mT
            m = 3.4445 * m + (-4.775 * gram + 2.0315 * gram @ gram) @ m
        errors -= eta * m
    return np.array(risks)[steps]


@pytest.mark.long
@pytest.mark.parametrize(
    ("d", "batch", "alphas", "eta", "trials"),
    [(128, 16, (0, 0), 0.004, 1), (48, 2, (1, 0.5), 0.003, 4)],
)
def test_muon_curve_matches_literal_loop(d, batch, alphas, eta, trials):
    rows, columns = (np.arange(1.0, d + 1) ** -alpha for alpha in alphas)
    teacher = np.random.default_rng(1).standard_normal((d, d)) / np.sqrt(d)
    spectrum, outputs = ({"kind": "power_law", "alpha": a} if a else "isotropic" for a in alphas)
    theory = predict(
        model={"kind": "bilinear", "output_spectrum": outputs},
        signal={"kind": "array", "values": teacher.tolist()},
        **KEYS | {"spectrum": spectrum, "d": d, "batch": batch, "stop": 2500},
        **{"optimizer": "muon", "learning_rate": eta},
    )
    risks = run_literal_muon(rows, columns, teacher, batch, eta, theory.step.values, trials)
    assert get_prediction_kind(theory) == "measured_mean_field"
    assert risks[-1] < risks[0] / 3
    assert_allclose(theory.predicted_risk, risks, 0.1)


@pytest.mark.long
def test_lion_curve_matches_literal_loop():
    """The closure is exact as the saturation tends to 0. For Lion at B = 1, that is about 100/d."""
    d, eta, decay, updates = 2000, 1.5e-5, 5, 10_000
    keys = KEYS | {"d": d, "learning_rate": eta, "weight_decay": decay, "stop": updates}
    theory = predict(optimizer="lion", **keys)
    rng, roots, signal = np.random.default_rng(0), np.sqrt(np.arange(d, 0, -1) / d), d**-0.5
    (w, m), risks = np.zeros((2, 2, d)), []
    for _ in range(updates + 1):
        risks.append(np.mean((w - signal) ** 2 @ roots**2) / 2)
        x = rng.standard_normal(w.shape) * roots
        g = x * (np.sum(x * (w - signal), 1, keepdims=True) - 0.1 * rng.standard_normal((2, 1)))
        w, m = w - eta * (np.sign(0.9 * m + 0.1 * g) + decay * w), 0.99 * m + 0.01 * g
    assert risks[-1] < risks[0] / 3
    assert get_prediction_kind(theory) == "measured_mean_field"
    assert_allclose(theory.predicted_risk, np.array(risks)[theory.step], 0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {
            "optimizer": SIGNUM,
            "schedule": "cosine",
            "average": "tail",
            "init": "random",
            "learning_rate": 2e-4,
        },
        {"optimizer": SIGNUM, "batch_schedule": {"kind": "step", "at": [0.5]}},
        {"optimizer": SIGNUM, "processes": ["homogenized"], "batch": 2},
        {"optimizer": normalized, "learning_rate": 0.004, "sigma": 0.3},
        {"optimizer": "sign", "model": "bilinear", "d": 24, "learning_rate": 1e-3, "batch": 4},
    ],
    ids=["schedule", "batch_schedule", "homogenized", "norm", "bilinear"],
)
def test_curve_matches_trial_mean(keys):
    keys = VECTOR | keys
    risks = simulate(keys["processes"][0], trials=16, **keys)["risk"].mean(axis=0)
    assert risks[-1] < risks[0] / 3
    assert_allclose(predict(**keys).predicted_risk, risks, 0.1)


@pytest.mark.long
def test_user_rule_has_curve_of_equal_built_in_rule():
    theory = predict(optimizer=[SIGNUM, branching_signum], **VECTOR)
    assert_allclose(*theory.predicted_risk, 1e-6, equal_nan=False)


@pytest.mark.long
def test_weight_decay_inside_optax_is_measured():
    inside = {"kind": "optax", "function": "lion", "weight_decay": 5}
    expected = predict(optimizer="lion", weight_decay=5, **VECTOR).predicted_risk
    assert_allclose(predict(optimizer=inside, **VECTOR).predicted_risk, expected, 0.05)


@pytest.mark.long
def test_finer_bins_change_curve_little(monkeypatch):
    model = {"kind": "bilinear", "output_spectrum": STEEP}
    keys = KEYS | {"model": model, "spectrum": STEEP, "d": 200, "optimizer": "sign"}
    keys |= {"learning_rate": 1e-4, "stop": 1e6}
    coarse = predict(**keys).predicted_risk
    monkeypatch.setattr(curves, "MAX_BIN_COUNT", 4 * curves.MAX_BIN_COUNT)
    curves._get_layout.cache_clear()
    fine = predict(**keys).predicted_risk
    curves._get_layout.cache_clear()
    assert (coarse != fine).any()
    assert_allclose(coarse, fine, 0.01, equal_nan=False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"optimizer": soft_sign}, "none_scale_dependent"),
        (
            {
                "optimizer": soft_sign(eps=1e-9),
                "signal_scale": 1e-6,
                "sigma": 0,
                "learning_rate": 1e-10,
            },
            "none_scale_dependent",
        ),
        ({"optimizer": soft_sign(eps=1e-9)}, "measured_mean_field"),
        ({"optimizer": relative_sign}, "none_reads_weights"),
        ({"optimizer": {"kind": "optax", "function": "contrib.prodigy"}}, "none_reads_weights"),
        (
            {"optimizer": {"kind": "optax", "function": "contrib.dadapt_adamw"}},
            "none_reads_weights",
        ),
        ({"optimizer": summed_squares}, "none_not_stationary"),
        ({"optimizer": late_drop}, "none_not_stationary"),
        ({"optimizer": "lion", "batch": 256}, "none_saturated"),
        ({"optimizer": "lion", "learning_rate": 1e-3}, "none_within_memory"),
        (
            {"optimizer": "adam", "model": "bilinear", "d": 32, "batch": 4, "learning_rate": 1e-3},
            "none_within_memory",
        ),
        ({"optimizer": SIGNUM, "signal": {"kind": "power_law", "beta": 1}}, "none_few_rows"),
        ({"optimizer": "lion", "basis": "random"}, "none_unknown_parameter"),
        ({"optimizer": "muon", "model": "bilinear", "d": 2000}, "none_too_large_to_measure"),
    ],
)
def test_curve_is_withheld_with_true_reason(keys, reason):
    theory = predict(**VECTOR | keys)
    assert get_prediction_kind(theory) == reason
    assert theory.predicted_risk.isnull().all() == reason.startswith("none")


@pytest.mark.long
def test_coordinate_rule_needs_no_jax():
    code = (
        f"import sys, helpers; theory = helpers.predict(optimizer='lion', **{VECTOR}); "
        "assert theory.predicted_risk.notnull().all() and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True)
