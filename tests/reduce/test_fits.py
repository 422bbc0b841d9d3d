"""Coverage is counted over 300 synthetic sweeps, so it is known to about 1.3 points."""

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import least_squares

from sgdsweep import reduce

SWEEPS, TRIALS = 300, 40
RNG = np.random.default_rng


def measure_coverage(result, name, truth):
    return ((result[f"{name}_low"] <= truth) & (truth <= result[f"{name}_high"])).mean().item()


def make_concentration_data(exponent, sweeps=SWEEPS):
    """Noise that shrinks like d^exponent; half of it is shared by a trial's cells."""
    d, steps = xr.DataArray([10, 100, 1000, 10_000], dims="d"), xr.DataArray(range(5), dims="t")
    noise = RNG(0).normal(size=(sweeps, 4, 1, TRIALS, 5)) + RNG(1).normal(
        size=(sweeps, 1, 1, TRIALS, 5)
    )
    noise = xr.DataArray(noise, dims=("gamma", "d", "process", "trial", "t"))
    scale = 0.1 * d**exponent
    return xr.Dataset(
        {
            "risk": 1 + noise * scale,
            "volterra": 1 + 0 * steps,
            "predicted_std": scale,
            "step": steps,
            "last_update": 4,
        },
        {"d": d, "process": ["sgd"]},
    )


def test_concentration_intervals_cover_a_known_exponent():
    result = reduce.concentration(make_concentration_data(-0.3))
    for name in "band_width", "deviation", "sampling_gap":
        assert measure_coverage(result, f"{name}_exponent", -0.3) > 0.91
        # Resampling 40 trials overstates the variance of their quantiles, by up to a third.
        width = (result[f"{name}_exponent_high"] - result[f"{name}_exponent_low"]).mean()
        assert width < 1.25 * 3.92 * result[f"{name}_exponent"].std()
        assert measure_coverage(result, f"{name}_exponent", -0.5) < 0.05
    assert result.predicted_width_exponent.values == pytest.approx(-0.3)
    assert result.homogenization_gap.isnull().all()


def test_times_after_horizon_are_ignored():
    data = make_concentration_data(-0.5, sweeps=2)
    frozen = data.isel(t=[0, 1, 2, 3, 4, 4, 4]).assign(step=("t", np.arange(7)))
    xr.testing.assert_allclose(reduce.concentration(frozen), reduce.concentration(data))


def test_too_few_trials_give_no_interval():
    data = make_concentration_data(-0.5, sweeps=2).isel(trial=slice(5))
    result = reduce.concentration(data).merge(reduce.bands(data))
    for name in "risk_median", "band_width_exponent":
        assert result[name].notnull().all() and result[f"{name}_low"].isnull().all()


def test_a_fit_needs_three_finite_points_and_no_unfinished_trial():
    data = make_concentration_data(-0.5, sweeps=3)
    data.risk[0, :1] = data.risk[1, :2] = np.inf
    data.risk[2, 0, 0, 7] = np.nan
    result = reduce.concentration(data).squeeze()
    assert result.band_width[0, 0] == result.deviation[0, 0] == np.inf
    assert result.band_width_points.values.tolist() == [3, 2, 3]
    assert result.band_width_exponent.isnull().values.tolist() == [False, True, True]


def make_saturation_data(knee, sweeps=SWEEPS):
    batch = xr.DataArray(4.0 ** np.arange(6), dims="batch")
    curve = 2000 * (1 + knee / batch) * xr.DataArray([2, 1, 3], dims="gamma")
    noise = RNG(2).lognormal(-0.02, 0.2, size=(sweeps, 6, 3, TRIALS))  # of mean 1
    noise = xr.DataArray(noise, dims=("sigma", "batch", "gamma", "trial"))
    steps = curve * xr.DataArray([0, 0.5, 0.75, 0.9, 1, 1.1, 1.35, 2], dims="probe")
    return xr.Dataset(
        {
            "steps_to_target": noise * curve,
            "expected_steps": curve,
            "gd_steps": 20 + 0 * curve,
            "expected_settled_steps": curve,
            "expected_risk": ("t", [1.0]),
            "predicted_std": ("t", [0.2]),
            "probe_step": steps,
            "probe_risk": noise * np.exp(1 - steps / curve),  # whose mean is 1 at `curve`
        },
        {"batch": batch, "gamma": [1.0, 2.0, 3.0], "target": 1.0, "sigma": np.zeros(sweeps)},
    )


def test_knee_matches_least_squares_and_interval_covers():
    result = reduce.saturation(make_saturation_data(50))
    assert 0.91 < measure_coverage(result, "batch_critical_fit", 50) < 0.99
    assert 0.93 < measure_coverage(result, "settled_steps", result.predicted_settled_steps) < 0.97
    assert result.batch_critical_predicted.values == pytest.approx(50, rel=1e-6)
    assert (result.best_gamma == 2).all()
    assert not result.best_at_edge.any()
    assert not result.knee_outside.any()
    one = result.isel(sigma=0)
    best = least_squares(
        lambda p: p[0] + np.log1p(np.exp(p[1]) / one.batch) - np.log(one.best_steps),
        [1, 1],
        xtol=1e-14,
    )
    assert [one.steps_min_fit, one.batch_critical_fit] == pytest.approx(np.exp(best.x), rel=1e-5)


def test_edges_are_flagged():
    result = reduce.saturation(make_saturation_data(5000, sweeps=1).sel(gamma=[2, 3]))
    assert result.knee_outside.all()
    assert result.best_at_edge.all()


def test_trials_that_miss_the_target_count_as_infinite():
    data = make_saturation_data(50, sweeps=1).sel(gamma=2)
    data.steps_to_target[0, 0, :25] = data.steps_to_target[0, 1, :10] = np.inf
    data.probe_risk[0, 0, 0] = np.inf
    result = reduce.saturation(data).squeeze()
    assert result.reached[:3].values.tolist() == [15 / 40, 30 / 40, 1]
    assert result.steps[0] == result.steps_q90[1] == np.inf
    assert result.knee_points == 5


@pytest.mark.parametrize("across_horizons", [False, True])
def test_scaling_interval_covers_known_exponent(across_horizons):
    steps = xr.DataArray(np.geomspace(1, 1e4, 21).round(), dims="t")
    last = xr.DataArray([100, 1000, 10_000] if across_horizons else [10_000], dims="horizon")
    mean = np.minimum(steps, last) ** -0.7
    noise = RNG(3).lognormal(0, 0.3, size=(SWEEPS, last.size, TRIALS, 21))
    risk = xr.DataArray(noise, dims=("sigma", "horizon", "trial", "t")) * mean
    data = xr.Dataset({"risk": risk, "expected_risk": mean, "step": steps, "last_update": last})
    data["expected_unstable"] = False
    result = reduce.scaling(data)
    assert ("horizon" in result.exponent.dims) != across_horizons
    assert 0.91 < measure_coverage(result, "exponent", -0.7) < 0.99
    assert result.predicted_exponent.values == pytest.approx(-0.7)
    assert np.nanmax(np.abs(result.predicted_slope + 0.7)) < 1e-9


@pytest.mark.parametrize("trials", [8, 24, 100])
def test_predicted_width_accounts_for_trial_count(trials):
    risk = np.random.default_rng(0).normal(size=(3, 3000, trials))
    data = xr.Dataset({"risk": (("d", "t", "trial"), risk)}, {"d": [1, 2, 4], "t": range(3000)})
    data = data.assign(
        volterra=0 * data.t, predicted_std=1 + 0 * data.t, step=data.t, last_update=3000
    )
    result = reduce.concentration(data)
    assert float((result.band_width / result.predicted_width).mean()) == pytest.approx(1, abs=0.015)
