import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import predict, simulate
from oracles import compute_mode_moments


@pytest.mark.parametrize("process", ["sgd", "homogenized", "diffusion"])
@pytest.mark.parametrize(
    "keys",
    [
        {"spectrum": "isotropic", "d": 400, "gamma": 1.2, "stop": 6},
        {"d": 200, "signal": "random", "stop": 2},
        {"d": 256, "batch": 512, "gamma": 200, "stop": 0.25},
        {
            "spectrum": {"kind": "marchenko_pastur", "ratio": 2},
            "d": 300,
            "batch": 64,
            "gamma": 30,
            "signal": "random",
            "stop": 0.3,
        },
    ],
)
@pytest.mark.long
def test_predicted_std_matches_trials(process, keys):
    """The spread of 6,000 trials is known to about 1%."""
    keys = keys | {"trials": 6000, "processes": [process], "points": 6}
    spread = simulate(process, **keys)["risk"].std(axis=0)
    assert_allclose(predict(**keys).predicted_std, spread, 0.05, 1e-12)


def test_gradient_descent_varies_only_with_its_signal():
    keys = {"d": 50, "processes": ["gd"], "trials": 6000}
    assert (predict(**keys).predicted_std == 0).all()
    spread = simulate("gd", signal="random", **keys)["risk"].std(axis=0)
    assert_allclose(predict(signal="random", **keys).predicted_std, spread, 0.05)


def test_homogenized_has_a_wider_band_than_sgd():
    std = predict(spectrum="isotropic", d=10**7, gamma=1.5, stop=60).predicted_std.isel(t=-1)
    assert (std[1] / std[0]) ** 2 == pytest.approx(2 / (2 - 1.5), rel=1e-3)


@pytest.mark.parametrize(
    ("low", "sigma", "batch"), [(0, 0.1, 1), (0.5, 1e-7, 1), (0.5, 0, 1), (0.5, 1e-3, 10**4)]
)
def test_interpolated_sum_matches_full_sum(low, sigma, batch):
    d, last = 60, 3000
    values = low + (1 - low) * np.arange(1, d + 1) / d
    h, rho = values / d, compute_mode_moments(values, 1 / d, 1 / d, batch, sigma, 0, range(last))
    f = np.ones((last, d))
    for n in range(1, last):
        f[n] = (1 - h) ** 2 * f[n - 1] + f[n - 1] @ h**2 / batch
    keys = {"spectrum": {"kind": "ramp", "low": low}, "d": d, "sigma": sigma, "clock": "step"}
    theory = predict(**keys, batch=batch, stop=last, processes=["homogenized"])
    for k, std in zip(theory.step.values[1:], theory.predicted_std.values[1:], strict=True):
        weights, s2 = f[k - 1 :: -1] ** 2, rho[:k].sum(axis=1) + sigma**2
        added = 4 * s2 * ((weights * rho[:k]) @ (h * (1 - h)) ** 2) / batch
        added += 2 * s2**2 * (weights @ h**4) / batch**2
        assert std == pytest.approx(np.sqrt(added.sum()) / 2, rel=0.01, abs=0)
