"""The shipped sweeps show what they say, and the frontier and budget are right on known curves."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import sgdsweep
from helpers import make_sweep
from sgdsweep import reduce


def get_reason(result, name):
    codes = result[f"{name}_reason"]
    return codes.flag_meanings.split()[codes.item()]


@pytest.mark.long
def test_heavy_ball_keeps_the_exponent_and_dana_steepens_it(shipped):
    result = shipped("optimizers")["scaling"].dataset.squeeze()
    assert_allclose(result.predicted_exponent[:2], -2 / 3, atol=0.005)
    assert_allclose(result.exponent[:2], -2 / 3, atol=0.04)
    assert result.predicted_exponent[2] < -0.73 and result.exponent_high[2] < -0.7


@pytest.mark.long
def test_averaging_removes_the_floor(shipped):
    tree = shipped("averaging")
    final = tree["bands/risk_mean"].isel(t=-1).squeeze()
    assert final.sel(average="none") == pytest.approx(
        tree.exact_floor.sel(average="none").item(), rel=0.1
    )
    assert final.sel(average="tail") < final.sel(average="none") / 100
    assert tree["scaling/predicted_exponent"].sel(average="polyak") == pytest.approx(-1, abs=0.05)


@pytest.mark.long
def test_the_frontier_has_the_exponents_of_theory(shipped):
    tree = shipped("frontier")
    result, first_fit = tree["frontier"], sgdsweep.findings(tree).answers[0]
    assert first_fit.group == "frontier"
    for prefix in "", "predicted_":
        assert result[f"{prefix}risk_exponent"] == pytest.approx(-0.375, abs=0.02)
        assert result[f"{prefix}d_exponent"] == pytest.approx(1 / 2.4, abs=0.02)


@pytest.mark.long
def test_frontier_uses_the_run_tuned_for_each_budget():
    """Early times of a run that is tuned, or annealed, for a far later one are no frontier."""
    budgets = [1e4, 1e5, 1e6, 1e7]
    keys = {
        "spectrum": {"kind": "power_law", "alpha": 1.6, "levels": 32},
        "embedding": "equivalent",
    }
    keys |= {
        "signal": {"kind": "power_law", "beta": 0.2},
        "d": [25, 100, 400, 1600, 6400],
        "sigma": 0,
    }
    keys |= {"clock": "flops", "times": [*budgets, 3e5], "processes": "sgd"}

    def predict_frontier(**more):
        return reduce.frontier(sgdsweep.predict(make_sweep(**keys, **more))).squeeze()

    tuned = predict_frontier(tuned_fraction=1, horizon=budgets)
    assert tuned.t.where(tuned.predicted_interior, drop=True).values.tolist() == budgets
    assert tuned.predicted_risk_exponent == pytest.approx(-1 / 2.6, abs=0.02)
    assert (
        get_reason(predict_frontier(tuned_fraction=1), "predicted_risk_exponent")
        == "set_for_one_budget"
    )
    both = predict_frontier(stability_fraction=0.5, schedule=["constant", "cosine"])
    assert get_reason(both.sel(schedule="constant"), "predicted_d_exponent") == "fitted"
    assert get_reason(both.sel(schedule="cosine"), "predicted_d_exponent") == "set_for_one_budget"
    # After its horizon a run stands still.
    assert not predict_frontier(stability_fraction=0.5, horizon=1e6).predicted_interior[-1]


@pytest.mark.long
def test_phases_match_published_exponents(shipped):
    """The exponents of Paquette, Paquette, Xiao and Pennington (2024), whose α is half of ours."""
    result = shipped("phases")["frontier"].dataset.squeeze()
    result = result.swap_dims(spectrum="spectrum_alpha", signal="signal_beta")
    for alpha, beta, risk, d in [
        (2.0, 0.25, -1.5 / 3, 1 / 3),  # Ia
        (0.8, 0.25, 0.5 - 0.4 - 0.25, 0.5),  # Ib
        (2.0, 0.6, -2.2 / 3.2, 0.6 / 1.6),  # II
        (1.4, 1.2, -1.8 / 2.8, 0.5),  # III
        (2.0, 1.2, -0.75, 0.5),  # III
    ]:
        one = result.sel(spectrum_alpha=alpha, signal_beta=beta)
        assert [one.predicted_risk_exponent, one.predicted_d_exponent] == pytest.approx(
            [risk, d], abs=0.02
        )


@pytest.mark.long
def test_the_critical_batch_size_grows_with_the_samples(shipped):
    result = shipped("critical_batch")["budget"].dataset.squeeze()
    assert (result.predicted_batch_critical.diff("horizon") > 0).all()
    assert_allclose(result.batch_critical, result.predicted_batch_critical, 0.2)
    assert (
        result.batch_critical_exponent_low
        < result.predicted_batch_critical_exponent
        < result.batch_critical_exponent_high
    )


@pytest.mark.long
def test_early_stopping_and_double_descent(shipped):
    risk = shipped("passes")["bands/risk_median"].sel(process="sgd").squeeze()
    assert risk.isel(t=-1).idxmax("sample_ratio") == 1
    assert risk.sel(sample_ratio=1).min() < risk.sel(sample_ratio=1)[-1] / 5
    assert (risk.min("t").diff("sample_ratio") < 0).all()


@pytest.mark.long
def test_tuned_schedules_have_expected_exponents(shipped):
    result = shipped("schedules")["scaling"].dataset.squeeze()
    assert_allclose(result.predicted_exponent[:3], [-0.42, -0.51, -0.52], atol=0.01)


def make_noisy_data(mean, sweeps=200, trials=12):
    noise = np.random.default_rng(0).lognormal(-0.005, 0.1, (sweeps, trials, *mean.shape))
    risk = mean * xr.DataArray(noise, dims=("sigma", "trial", *mean.dims))
    return xr.Dataset({"risk": risk, "expected_risk": mean, "step": 1 + 0 * mean})


def measure_coverage(result, name):
    truth = result[f"predicted_{name}"]
    return ((result[f"{name}_low"] <= truth) & (truth <= result[f"{name}_high"])).mean()


def test_frontier_recovers_known_exponents():
    """A parabola in logarithms, which is least at d = √t, where it is 2/√t."""
    d, t = (
        xr.DataArray(v, {n: v}, n)
        for n, v in (("d", 3.0 ** np.arange(8)), ("t", np.geomspace(1, 1e8, 17)))
    )
    data = make_noisy_data(2 / t**0.5 * np.exp(np.log(d / t**0.5) ** 2 / 2))
    result = reduce.frontier(data)
    inside = result.isel(sigma=0).where(result.predicted_interior[0], drop=True)
    assert inside.t.min() > 1 and inside.t.max() < 3.0**14
    assert_allclose(inside.predicted_best_d, inside.t**0.5, 1e-9)
    assert_allclose(inside.predicted_best_risk, 2 / inside.t**0.5, 1e-9)
    assert_allclose(result.predicted_d_exponent, 0.5, atol=0.005)
    assert (
        measure_coverage(result, "risk_exponent") > 0.9
        and measure_coverage(result, "d_exponent") > 0.9
    )
    for times, why in (slice(1e7, None), "best_d_too_large"), (slice(None, 2), "best_d_too_small"):
        edge = reduce.frontier(data.isel(sigma=0).sel(t=times))
        assert np.isnan(edge.risk_exponent) and get_reason(edge, "risk_exponent") == why


def test_budget_recovers_known_critical_batch():
    """1 + B/√n is within 20% of its least up to B = 0.2·√n + 1.2."""
    values = {
        "batch": 2 ** np.arange(0, 14, 0.5),
        "horizon": np.array([1e6, 1e7, 1e8]),
        "t": np.array([1e8]),
    }
    batch, horizon, t = (xr.DataArray(v, {n: v}, n) for n, v in values.items())
    data = make_noisy_data(1 + batch / horizon**0.5 + 0 * t, sweeps=2)
    result = reduce.budget(data).isel(sigma=0)
    assert_allclose(result.predicted_batch_critical, 0.2 * horizon**0.5 + 1.2, 0.02)
    assert result.predicted_batch_critical_exponent == pytest.approx(0.5, abs=0.01)
    small = reduce.budget(data.isel(sigma=0, horizon=0, batch=slice(6)))
    assert get_reason(small, "predicted_batch_critical") == "no_critical_batch"


@pytest.mark.parametrize("clock", ["flops", "sample"])
@pytest.mark.long
def test_predictions_alone_keep_every_predicted_variable(run, clock):
    keys = {"d": [8, 16, 32, 64], "batch": [1, 2, 4], "targets": [0.1], "spacing": "log"}
    keys |= {"clock": clock, "stop": 3000, "embedding": "truncated"}
    alone, full, theory = (
        run(trials=0, **keys),
        run("full.zarr", **keys),
        sgdsweep.predict(make_sweep(**keys)),
    )
    assert set(full.children) - set(alone.children) == {"bands", "check"}
    for name in alone.children.keys() - {"spectra"}:
        assert {v for v in full[name].data_vars if "predicted" in v} <= set(alone[name].data_vars)
        for variable, values in getattr(reduce, name)(theory).items():
            assert values.variable.equals(alone[name][variable].variable), variable


def reduce_predictions(reduction, **keys):
    theory = sgdsweep.predict(make_sweep(**keys, processes=["sgd"]))
    return getattr(reduce, reduction)(theory).squeeze()


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        (2 ** np.arange(10), "fitted"),
        ([1, 2, 5, 12, 30, 70], "fitted"),
        (4 ** np.arange(5), "grid_too_coarse"),
        (2 ** np.arange(1, 10), "fitted"),
        (2 ** np.arange(6, 11), "batches_too_large"),
        (2 ** np.arange(3, 11), "batches_too_large"),
        ([1, 64, 1024], "grid_too_coarse"),
    ],
    ids=str,
)
def test_critical_batch_requires_a_resolving_grid(batch, why):
    keys = {"spectrum": {"kind": "power_law", "alpha": 1.5}, "d": 50, "average": "tail"}
    result = reduce_predictions(
        "budget", **keys, batch=batch, tuned_fraction=1, clock="sample", stop=4096
    )
    assert get_reason(result, "predicted_batch_critical") == why
    truth = 8.7 if why == "fitted" else np.nan
    assert result.predicted_batch_critical.item() == pytest.approx(truth, rel=0.25, nan_ok=True)


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        (4 ** np.arange(7), "fitted"),
        ([1, 2, 4], "batches_too_small"),
        ([1024, 2048, 4096], "batches_too_large"),
        ([1, 2, 10_000], "grid_too_coarse"),
    ],
    ids=str,
)
def test_knee_requires_a_resolving_grid(batch, why):
    keys = {"spectrum": {"kind": "ramp", "low": 0.05}, "d": 100, "sigma": 0, "targets": [1e-6]}
    result = reduce_predictions(
        "saturation", **keys, batch=batch, stability_fraction=0.5, stop=1000
    )
    assert get_reason(result, "batch_critical_predicted") == why
    assert result.batch_critical_predicted.isnull() == (why != "fitted")


POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.5, "levels": 64},
    "signal": {"kind": "power_law", "beta": 0.25},
    "spacing": "log",
}


@pytest.mark.parametrize("schedule", ["constant", {"kind": "constant", "warmup": 0.001}])
def test_a_floor_is_no_power_law(schedule):
    """Under a warmup no floor is predicted, so the curve itself has to show it."""
    keys = {"d": 100_000, "learning_rate": 0.2, "clock": "step", "stop": 1e4, "schedule": schedule}
    result = reduce_predictions("scaling", **POWER_LAW, **keys, sigma=[0, 0.03, 0.06, 0.1, 0.3, 10])
    assert result.predicted_exponent[0] == pytest.approx(-2 / 3, abs=0.01)
    assert result.predicted_exponent[1] == pytest.approx(-2 / 3, rel=0.05)
    assert result.predicted_exponent[2:].isnull().all()


def test_a_frontier_needs_close_sizes_and_no_floor():
    keys = POWER_LAW | {"embedding": "equivalent", "stability_fraction": 0.5, "clock": "flops"}
    result = reduce_predictions(
        "frontier", **keys, d=50 * 2 ** np.arange(8), stop=1e9, points=40, sigma=[0, 0.2]
    )
    assert result.predicted_risk_exponent[0] == pytest.approx(-0.4, abs=0.02)
    assert get_reason(result.isel(sigma=1), "predicted_risk_exponent") == "not_a_power_law"
    result = reduce_predictions(
        "frontier", **keys, d=10 ** np.arange(1, 5), stop=1e9, points=40, sigma=0
    )
    assert get_reason(result, "predicted_d_exponent") == "grid_too_coarse"


@pytest.mark.long
def test_transient_dana_bend_is_not_fitted():
    keys = {
        "spectrum": {"kind": "power_law", "alpha": 1.6, "levels": 64},
        "signal": {"kind": "power_law", "beta": 0.3},
        "optimizer": {"kind": "dana", "decay": 0.625},
    }
    keys |= {"embedding": "equivalent", "d": 10**7, "stability_fraction": 0.4, "sigma": 0}
    result = reduce_predictions(
        "scaling", **keys, clock="step", stop=1e9, spacing="log", start=1, points=73
    )
    assert result.predicted_exponent.isnull()


def test_critical_batch_is_unbiased_when_small_batches_tie():
    """The smallest sample mean on a plateau is too low, which made the estimate 10% low."""
    batch = xr.DataArray(2.0 ** np.arange(8), dims="batch").assign_coords(batch=lambda b: b)
    mean = (1 + batch / 80 + (batch / 50) ** 2).expand_dims(t=[1.0])
    result = reduce.budget(make_noisy_data(mean, sweeps=1000, trials=8))
    ratio = result.batch_critical / result.predicted_batch_critical
    assert ratio.median() == pytest.approx(1, abs=0.025)
    assert measure_coverage(result, "batch_critical") > 0.92


def test_stopping_has_no_best_time_while_the_risk_still_falls():
    t = xr.DataArray(np.arange(1.0, 9), dims="t").assign_coords(t=lambda t: t)
    data = make_noisy_data(np.exp((t - 6) ** 2), sweeps=1).squeeze("sigma")
    whole, early = reduce.stopping(data), reduce.stopping(data.sel(t=slice(5)))
    for name in "best_t", "predicted_best_t":
        assert whole[name] == 6 and get_reason(whole, name) == "fitted"
        assert early[name].isnull() and get_reason(early, name) == "still_falling"


def test_bootstrap_interval_of_few_trials_is_as_wide_as_students():
    """Plain percentiles of eight trials give 78% of Student's width, and cover 87%."""
    risk = np.random.default_rng(0).normal(10, 1, (2000, 8, 1))
    data = xr.Dataset({"risk": (("sigma", "trial", "t"), risk), "expected_risk": ("t", [10.0])})
    result = reduce.stopping(data)
    low, high = stats.ttest_1samp(risk[..., 0], 10, axis=1).confidence_interval()
    widths = (result.best_risk_high - result.best_risk_low) / (high - low)
    assert widths.mean() == pytest.approx(1, abs=0.1)
    assert measure_coverage(result, "best_risk") > 0.92
