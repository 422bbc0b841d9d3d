import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.optimize import brentq

from helpers import predict


def make_marchenko_pastur(ratio):
    return {"kind": "marchenko_pastur", "ratio": ratio}


@pytest.mark.parametrize(
    ("spectrum", "signal"),
    [
        ("ramp", "flat"),
        ({"kind": "ramp", "low": 0.5, "high": 2, "normalize": True}, "random"),
        *((make_marchenko_pastur(ratio), "flat") for ratio in (0.25, 1, 2)),
        ({"kind": "atoms", "values": [0, 0.2, 3], "weights": [1, 2, 1]}, "flat"),
        ({"kind": "spiked", "values": [2.5, 0.2]}, "flat"),
        ({"kind": "spiked", "values": [2.5, 0.2]}, {"kind": "power_law", "beta": 1.5}),
        ("ramp", {"kind": "power_law", "beta": 2}),
    ],
)
def test_volterra_curve_converges_to_limit(spectrum, signal):
    theory = predict(spectrum=spectrum, signal=signal, d=[2000, 200_000], gamma=0.8, stop=6)
    gap = np.abs(theory.volterra / theory.volterra_limit - 1).max("t").values
    assert gap[1] < 1e-3
    assert gap[1] < gap[0] / 30 + 1e-10
    assert_allclose(*theory.volterra_limit, 1e-10)


def test_ramp_limit_matches_formula_at_late_times():
    """With no noise from the batch, R = ½∫λ e^(−2γλt) dλ."""
    theory = predict(d=10, batch=10**12, sigma=0, stop=1e8, spacing="log", start=1).isel(
        t=slice(1, None)
    )
    x = 2 * theory.step.values / 10
    assert_allclose(theory.volterra_limit, (1 - np.exp(-x) * (1 + x)) / (2 * x * x), 1e-9)


@pytest.mark.parametrize("ratio", [0.25, 2.0])
def test_marchenko_pastur_transition_matches_integral(ratio):
    low, high = (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2

    def integrate(function):
        def integrand(x):
            return function(x) * np.sqrt((high - x) * (x - low)) / (2 * np.pi * ratio * x)

        return quad(integrand, low, high, epsabs=1e-12)[0]

    transition = 2 / integrate(lambda x: x * x / (x - low))
    gammas = [0.9 * transition, (transition + 2) / 2, 2.5]
    theory = predict(spectrum=make_marchenko_pastur(ratio), d=100, gamma=gammas)
    assert theory.gamma_transition == pytest.approx(transition, rel=1e-8)
    rates = [2 * gammas[0] * low] + [
        brentq(
            lambda r, g=g: g * g * integrate(lambda x: x * x / (2 * g * x - r)) - 1,
            -50,
            2 * g * low - 1e-4,
        )
        for g in gammas[1:]
    ]
    assert_allclose(theory.decay_rate_limit, rates, 1e-8)


def test_ramp_scalars_match_formulas():
    theory = predict(d=1024, batch=512, gamma=[255, 1500, 3000])
    mean = 1025 / 2048
    assert theory.gamma_critical == pytest.approx(1024 / mean)
    assert theory.batch_critical == pytest.approx(512.5)
    mass = 255 * mean / 1024
    assert theory.kernel_mass[0] == pytest.approx(mass)
    assert theory.noise_floor[0] == pytest.approx(0.005 * mass / (1 - mass))
    assert np.isinf(theory.noise_floor).values.tolist() == [False, False, True]
    assert np.isinf(theory.exact_floor).values.tolist() == [False, True, True]
    assert np.sign(theory.decay_rate_limit).values.tolist() == [0, 0, -1]


@pytest.mark.parametrize("momentum", [0, 0.8])
@pytest.mark.parametrize(
    ("batch", "features"), [(1, "gaussian"), (500, "gaussian"), (1, "rademacher")]
)
def test_gamma_max_separates_convergence_from_divergence(momentum, batch, features):
    keys = {"d": 12, "batch": batch, "momentum": momentum, "features": features, "clock": "step"}
    theory = predict(**keys, stability_fraction=[0.98, 1, 1.02], stop=60_000, processes=["sgd"])
    settled, _, growing = theory.expected_risk.isel(t=-1).values
    assert settled == pytest.approx(theory.exact_floor[0].item(), rel=1e-6)
    assert growing > 1e6
    assert np.isinf(theory.exact_floor[1:]).all()


@pytest.mark.parametrize("momentum", [0, 0.7])
@pytest.mark.parametrize("batch", [1, 8, 200])
def test_row_limit_matches_dense_operator(tmp_path, batch, momentum):
    x = np.random.default_rng(0).standard_t(3, size=(60, 3)) * [2, 1, 0.3]
    np.save(tmp_path / "x.npy", x)
    keys = {"spectrum": {"kind": "dataset", "path": tmp_path / "x.npy"}, "d": 3, "batch": batch}
    theory = predict(**keys, momentum=momentum, features=["gaussian", "resample"])
    x -= x.mean(axis=0)

    def compute_spectral_radius(eta):
        """The spectral radius of E[A ⊗ A], for the update A of (w, p)."""
        eye = np.eye(3)
        updates = [
            np.block([[eye - eta * h, -eta * momentum * eye], [h, momentum * eye]])
            for h in np.einsum("ai,aj->aij", x, x)
        ]
        mean, square = np.mean(updates, axis=0), np.mean([np.kron(a, a) for a in updates], axis=0)
        return np.abs(
            np.linalg.eigvals(square / batch + (1 - 1 / batch) * np.kron(mean, mean))
        ).max()

    gaussian, rows = theory.gamma_max.values / 3
    assert (
        compute_spectral_radius(rows * (1 - 1e-7)) < 1 < compute_spectral_radius(rows * (1 + 1e-7))
    )
    assert rows != pytest.approx(gaussian, rel=1e-3)
