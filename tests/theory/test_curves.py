import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from helpers import predict
from oracles import compute_mode_moments, compute_precise_risk

REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())
LOG = {"clock": "step", "spacing": "log", "start": 1}


@pytest.mark.parametrize("case", REFERENCE)
def test_curves_match_reference_values(case):
    keys = {key: case[key] for key in ("spectrum", "signal", "d", "batch", "gamma", "sigma")}
    last = case["step"][-1]
    theory = predict(**keys, clock="step", stop=last, points=last + 1).isel(t=case["step"])
    assert theory.step.values.tolist() == case["step"]
    for process in "sgd", "homogenized":
        assert_allclose(
            theory.expected_risk.sel(process=process), case[f"expected_risk_{process}"], 1e-8
        )
    for name in "volterra", "gamma_max", "decay_rate":
        assert_allclose(theory[name], case[name], 1e-8)


@pytest.mark.parametrize("gamma", [0.3, 1.0, 2 - 2e-6, 2.0, 2.5])
def test_isotropic_curves_match_formulas(gamma):
    theory = predict(spectrum="isotropic", d=1000, gamma=gamma, stop=50)
    t, rate = theory.t.values, gamma * (2 - gamma)
    gained = -np.expm1(-rate * t) / rate if rate else t
    expected = 0.5 * np.exp(-rate * t) + gamma**2 * 0.005 * gained
    assert_allclose(theory.volterra, expected, 1e-10)
    assert_allclose(theory.volterra_limit, expected, 1e-10)
    assert_allclose(theory.gradient_flow, 0.5 * np.exp(-2 * gamma * t), 1e-12)
    assert_allclose(theory.memory_kernel, gamma**2 * np.exp(-2 * gamma * t), 1e-12)


def test_memory_kernel_and_mass_scale_with_batch_size():
    theory = predict(d=50, batch=8, gamma=3, stop=20)
    values = np.arange(1, 51) / 50
    kernel = 9 / 8 * np.mean(values**2 * np.exp(-6 * values * theory.t.values[:, None]), axis=1)
    assert_allclose(theory.memory_kernel, kernel, 1e-9)
    assert theory.kernel_mass == pytest.approx(3 * values.mean() / 16)


def write_spectrum_file(tmp_path, values, signal):
    np.save(tmp_path / "s.npy", np.c_[values, signal])
    return {
        "spectrum": {"kind": "file", "path": tmp_path / "s.npy"},
        "signal": "file",
        "d": len(values),
    }


RNG = np.random.default_rng(3)
HARD_SPECTRA = {
    "twelve decades": np.geomspace(1, 1e-12, 900),
    "zeros": np.append(np.linspace(2, 0.5, 700), np.zeros(100)),
    "clusters": np.append(1 + 1e-13 * RNG.random(300), RNG.exponential(0.2, 300)),
    "narrow": np.linspace(1.1, 0.9, 500),
    "large": RNG.random(6000) ** 3,
}


@pytest.mark.parametrize("name", HARD_SPECTRA)
@pytest.mark.parametrize(
    ("batch", "fraction", "sigma"),
    [(1, 0.5, 0), (1, 1 - 1e-6, 0.1), (4, 1.05, 0.1), (10**6, 0.5, 0), (10**6, 0.995, 1e-3)],
)
@pytest.mark.long
def test_exact_mean_matches_recursion_on_ill_conditioned_spectra(
    tmp_path, name, batch, fraction, sigma
):
    values = HARD_SPECTRA[name]
    signal = np.random.default_rng(4).standard_cauchy(values.size)
    theory = predict(
        **write_spectrum_file(tmp_path, values, signal),
        **LOG,
        batch=batch,
        stability_fraction=fraction,
        sigma=sigma,
        stop=2000,
        observables=["distance", "gradient_norm"],
        processes=["sgd", "gd"],
    )
    eta, steps = theory.gamma.item() / values.size, theory.step.values.tolist()
    for process, size in ("sgd", batch), ("gd", np.inf):
        rho = compute_mode_moments(values, signal**2, eta, size, sigma, 1, steps)
        distance = rho[:, values > 0] @ (1 / values[values > 0]) + np.sum(signal[values == 0] ** 2)
        predicted = theory.sel(process=process)
        assert_allclose(predicted.expected_risk, rho.sum(axis=1) / 2, 1e-8, 1e-280)
        assert_allclose(predicted.expected_distance, distance, 1e-8, 1e-280)
        assert_allclose(predicted.expected_gradient_norm, rho @ values, 1e-8, 1e-280)


@pytest.mark.parametrize(
    ("batch", "fraction", "sigma"),
    [(1, 0.5, 0), (1, 1 - 1e-6, 0.1), (1, 1 + 1e-6, 0), (10**4, 0.9, 0.1), (10**4, 1e-6, 0)],
)
@pytest.mark.parametrize("values", [[1, 1e-4, 1e-8, 1e-12, 0], [1, 0.7, 0.3, 2e-5, 1e-5]])
def test_billion_updates_match_high_precision_risk(values, batch, fraction, sigma):
    spectrum = {"kind": "atoms", "values": values}
    keys = {"batch": batch, "sigma": sigma, "stability_fraction": fraction, "processes": ["sgd"]}
    theory = predict(spectrum=spectrum, d=5000, stop=1e9, points=8, **keys, **LOG)
    arguments = values, [1000] * 5, theory.gamma.item() / 5000, batch, sigma, theory.step.values
    assert_allclose(theory.expected_risk, compute_precise_risk(*arguments, kappa=1), 1e-8, 1e-280)
    assert_allclose(theory.volterra, compute_precise_risk(*arguments), 1e-8, 1e-280)


def test_quadrature_holds_for_a_billion_updates():
    """Gradient descent's curve is a plain sum, at any d."""
    d, spectrum = 200_000, {"kind": "power_law", "alpha": 2}
    signal = {"kind": "power_law", "beta": 0.75}
    theory = predict(
        spectrum=spectrum, signal=signal, d=d, learning_rate=0.9, stop=1e9, processes=["gd"], **LOG
    )
    i = np.arange(1.0, d + 1)
    decay = np.exp(2 * theory.step.values[:, None] * np.log1p(-0.9 * i**-2))
    assert_allclose(theory.expected_risk, decay @ i**-3.5 / 2, 1e-9)


@given(
    st.integers(1, 300),
    st.floats(0, 0.9),
    st.sampled_from([1, 2, 50]),
    st.floats(0.01, 1.3),
    st.sampled_from(["gaussian", "rademacher"]),
)
@pytest.mark.long
def test_closed_form_matches_recursion(d, low, batch, fraction, features):
    keys = {"spectrum": {"kind": "ramp", "low": low}, "d": d, "batch": batch, "features": features}
    theory = predict(**keys, stability_fraction=fraction, stop=150, clock="step", processes=["sgd"])
    values, kappa = low + (1 - low) * np.arange(1, d + 1) / d, 1 if features == "gaussian" else -1
    rho = compute_mode_moments(
        values, 1 / d, theory.gamma.item() / d, batch, 0.1, kappa, theory.step.values.tolist()
    )
    assert_allclose(theory.expected_risk, rho.sum(axis=1) / 2, 1e-8)


def test_expected_steps_are_first_crossings():
    keys = {"d": 64, "batch": 8, "gamma": 3, "targets": [1e-5, 0.01, 0.1, 1], "clock": "step"}
    for more in {}, {"momentum": 0.5}:
        theory = predict(**keys, **more, stop=1500, points=1501, processes=["sgd", "gd"])
        below = theory.expected_risk <= theory.target
        first = below.argmax("t").where(below.any("t"), np.inf).transpose("process", "target")
        assert theory.expected_steps.values.tolist() == first.values.tolist()
        assert theory.gd_steps.values.tolist() == first.sel(process="gd").values.tolist()


def test_scheduled_volterra_curve_matches_ode_solution():
    d, updates, values = 40, 60, np.arange(1, 41) / 40
    theory = predict(
        d=d, batch=4, gamma=14, schedule="cosine", stop=updates, points=61, clock="step"
    )
    rho, expected = values / d, []
    etas = 14 / d * (1 + np.cos(np.pi * np.arange(updates + 1) / updates)) / 2
    for h in etas[:, None] * values:
        expected.append(rho.sum() / 2)
        step = solve_ivp(
            lambda _, r, h=h: -2 * h * r + h * h / 4 * (r.sum() + 0.01),
            (0, 1),
            rho,
            rtol=1e-11,
            atol=1e-16,
        )
        rho = step.y[:, -1]
    assert_allclose(theory.volterra, expected, 1e-8)
    elapsed = np.cumsum(etas) - etas
    assert_allclose(theory.gradient_flow, np.exp(-2 * np.outer(elapsed, values)) @ values / (2 * d))


def test_adaptive_solver_matches_closed_form():
    keys = {"d": 500, "batch": 2, "gamma": 3, "stop": 150, "observables": ["distance"]}
    flat = predict(schedule={"kind": "power", "exponent": 0}, **keys)
    constant = predict(**keys)
    for name in "expected_risk", "expected_distance", "volterra", "volterra_limit", "gradient_flow":
        assert_allclose(flat[name], constant[name], 1e-9)


def test_inapplicable_predictions_are_nan():
    constant_only = ["predicted_std", "memory_kernel", "noise_floor", "decay_rate", "kernel_mass"]
    for keys, names in (
        ({"schedule": "linear"}, [*constant_only, "exact_floor"]),
        ({"momentum": 0.5}, [*constant_only, "volterra", "volterra_limit", "gradient_flow"]),
        ({"features": "rademacher"}, ["predicted_std"]),
        (
            {"features": {"kind": "student_t", "df": 4}},
            ["expected_risk", "gamma_max", "exact_floor"],
        ),
        ({"spectrum": {"kind": "power_law", "alpha": 1}}, ["volterra_limit", "gamma_transition"]),
    ):
        theory = predict(processes=["sgd"], **keys)
        assert [name for name in names if theory[name].notnull().any()] == []


@pytest.mark.long
def test_binning_error_is_gap_to_unbinned_mean():
    keys = {"d": 10**6, "learning_rate": 0.2, "sigma": 0, "stop": 1e7, "processes": ["sgd"], **LOG}
    keys |= {"signal": {"kind": "power_law", "beta": 0.5}, "points": 50}
    true = predict(spectrum={"kind": "power_law", "alpha": 1.5}, **keys)
    assert true.binning_error == 0
    for levels, about in (64, 6e-3), (256, 4e-4):
        binned = predict(spectrum={"kind": "power_law", "alpha": 1.5, "levels": levels}, **keys)
        gap = np.abs(binned.expected_risk / true.expected_risk - 1).max().item()
        assert binned.binning_error == pytest.approx(gap, rel=1e-6)
        assert gap == pytest.approx(about, rel=0.25)


@pytest.mark.parametrize("fraction", [1 - 1e-12, 1, 1 + 1e-12])
@pytest.mark.parametrize(
    ("spectrum", "values"),
    [
        ({"kind": "power_law", "alpha": 8}, np.arange(1.0, 301) ** -8),
        pytest.param(
            {"kind": "power_law", "alpha": 4}, np.arange(1.0, 100_001) ** -4, marks=pytest.mark.long
        ),
        ({"kind": "atoms", "values": [1, 1e-20]}, np.repeat([1, 1e-20], 50)),
        ({"kind": "atoms", "values": [1, 1e-17, 1e-90]}, np.repeat([1, 1e-17, 1e-90], 50)),
    ],
)
def test_mean_at_stability_limit_matches_recursion_on_wide_spectrum(spectrum, values, fraction):
    d, keys = values.size, {"stop": 100, "clock": "step", "points": 3, "processes": ["sgd"]}
    theory = predict(spectrum=spectrum, d=d, stability_fraction=fraction, **keys)
    rho = compute_mode_moments(values, 1 / d, theory.gamma.item() / d, 1, 0.1, 1, [0, 50, 100])
    assert_allclose(theory.expected_risk, rho.sum(axis=1) / 2, 1e-8)
    at_critical = predict(spectrum=spectrum, d=d, rule_fraction=fraction, **keys)
    assert at_critical.volterra[0] == pytest.approx(values.mean() / 2, rel=1e-8)
