import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import sgdsweep
from sgdsweep import reduce
from sgdsweep.reduce import bootstrap


def compute_bands(values, quantiles):
    return reduce.bands(xr.Dataset({"risk": ("trial", np.array(values, float))}), quantiles)


@given(arrays(float, st.integers(2, 30), elements=st.floats(1e-9, 1e9)), st.floats(0, 1))
def test_bands_match_numpy_on_finite_trials(values, level):
    result = compute_bands(values, [level])
    assert_allclose(
        result.risk_quantile, np.quantile(values, result.q.values), 1e-9, 1e-8 * values.max()
    )
    assert_allclose(result.risk_median, np.median(values))
    assert_allclose(result.risk_std, values.std(ddof=1), 1e-9, 1e-14 * values.max())


def test_diverged_trials_stay_in_the_sample():
    result = compute_bands([1, 2, 3, np.inf, np.inf], [0.25, 0.5, 0.51, 1])
    assert result.risk_quantile.values.tolist() == [2, 3, np.inf, np.inf]
    assert result.risk_mean == result.risk_std == np.inf


def test_an_unfinished_trial_is_never_skipped():
    assert compute_bands([1, 2, 3, np.nan], [0.1]).to_dataarray().isnull().all()


@given(arrays(float, (2, 3, 9), elements=st.floats(0, 5) | st.just(1.0)))
def test_resampled_medians_match_explicit_resamples(values):
    expected = np.moveaxis(np.median(draw_resamples(values), axis=-1), 0, -1)
    assert_allclose(bootstrap.resample_medians(values), expected, atol=1e-12)


@pytest.mark.parametrize("trials", [1, 2, 6, 11, 16, 31, 2500])
def test_width_matches_numpy_quantiles(trials):
    rng = np.random.default_rng(trials)
    values, weights = rng.lognormal(0, 3, (4, 5, trials)), rng.random((4, 5))
    expected = np.subtract(*np.quantile(values, [0.9, 0.1], axis=-1))
    values[0, 0], weights[0, 0] = np.nan, 0  # which a weight of 0 passes over
    with np.errstate(all="ignore"):
        width, _ = bootstrap.estimate_width(values, weights, 0.9)
    assert_allclose(width, (expected * weights).sum(axis=-1), 1e-9)


def test_width_has_an_interval_despite_a_few_diverged_trials():
    values = np.tile(np.random.default_rng(0).normal(size=200), (4, 1, 1))
    values[0, 0, :2] = values[1, 0, :30] = np.inf
    values[2, 0, 0], values[3] = np.nan, 1.0
    with np.errstate(all="ignore"):
        width, replicates = bootstrap.estimate_width(values, np.ones((4, 1)), 0.9)
    assert np.isfinite(replicates[0]).all()
    assert_allclose(width[1:], [np.inf, np.nan, 0])
    assert_allclose(replicates[1:].mean(axis=-1), width[1:])


def test_width_replicates_have_the_asymptotic_spread():
    """Two quantiles of a uniform law enclose a fraction p with the variance p(1 − p)/n."""
    values = np.random.default_rng(0).random((50, 1, 1000))
    _, replicates = bootstrap.estimate_width(values, np.ones((50, 1)), 0.9)
    assert replicates.std(axis=-1).mean() == pytest.approx((0.8 * 0.2 / 1000) ** 0.5, rel=0.05)


def draw_resamples(values):
    trials = values.shape[-1]
    counts = (bootstrap.resample_means(np.eye(trials)) * trials).round().astype(int)
    assert (counts.sum(axis=0) == trials).all()
    return np.array([np.repeat(values, column, axis=-1) for column in counts.T])


@pytest.mark.parametrize("trials", [6, 16, 77])
def test_resampled_sums_match_explicit_resamples(trials):
    rng = np.random.default_rng(trials)
    values, weights = rng.lognormal(0, 3, (4, 5, trials)), rng.normal(size=(4, 5))
    values[0, 0], weights[0, 0] = np.inf, 0  # which a weight of 0 passes over
    drawn = draw_resamples(np.nan_to_num(values, posinf=1))
    means = bootstrap.resample_means(values)
    for result, each in (
        (bootstrap.resample_log_means(-values, weights), np.log(drawn.mean(axis=-1))),
        (bootstrap.resample_slopes(weights, means), np.log(drawn.mean(axis=-1))),
        (bootstrap.resample_medians(values, weights), np.median(drawn, axis=-1)),
    ):
        assert_allclose(result, np.einsum("rct,ct->cr", each, weights), 1e-9)


def test_replicates_without_a_value_widen_the_interval():
    replicates = np.tile(np.arange(400.0), (4, 1))
    replicates[1, 200:205] = replicates[2, :20] = replicates[3] = np.nan
    with np.errstate(invalid="ignore"):
        low, high = bootstrap.compute_interval(replicates)
    assert_allclose(low, [9.975, 4.975, -np.inf, np.nan])
    assert_allclose(high, [389.025, 394.025, np.inf, np.nan])


@pytest.mark.parametrize("trials", [3, 12, 1000])
def test_equal_trials_have_no_spread(trials):
    result = compute_bands([0.1] * trials, [0.5])
    assert result.risk_mean == 0.1 and result.risk_std == 0


def test_median_interval_has_nominal_coverage():
    values = np.random.default_rng(0).lognormal(size=(2000, 24))
    result = reduce.bands(xr.Dataset({"risk": (("t", "trial"), values)}))
    assert 0.92 < ((result.risk_median_low < 1) & (result.risk_median_high > 1)).mean() < 0.98


# The escape needs a network, whose kernels are slow to compile.
@pytest.mark.parametrize(
    "part", [pytest.param(p, marks=[pytest.mark.long] * (p == "escape")) for p in reduce.__all__]
)
def test_reduction_commutes_with_selection(full_store, run, part):
    grid = {"spectrum": ["ramp", "isotropic"], "d": [4, 8, 16, 32], "batch": [1, 2, 4]}
    keys = {"budget": {"clock": "sample"}, "frontier": {"clock": "flops"}}
    keys["comparison"] = {"clock": "step", "schedule": ["constant", "linear"], "gamma": [0.5, 1]}
    if part == "escape":
        grid = {"spectrum": ["ramp", "isotropic"], "d": 16, "processes": ["sgd"], "clock": "step"}
        keys[part] = {"model": {"kind": "two_layer", "width": 2}, "init": "random"}
    keys = (keys | {"stopping": {"clock": "step", "samples": 20}}).get(part)
    tree = run(**grid, **keys, stop=2000, points=6) if keys else sgdsweep.open(full_store)
    for at in {"spectrum": "ramp"}, {"spectrum": ["ramp"], "process": "sgd"}:
        result, stored = getattr(reduce, part)(tree.dataset.sel(at)), tree[part].dataset.sel(at)
        for name in stored.data_vars:
            if "process" not in at or not name.startswith("homogenization"):
                xr.testing.assert_equal(result[name].variable, stored[name].variable)


def test_selection_without_required_dimension_is_rejected(full_store):
    with pytest.raises(sgdsweep.InputError, match="needs 'd'"):
        reduce.concentration(sgdsweep.open(full_store).dataset.sel(d=16))


def test_subsampled_bootstrap_has_correct_spread():
    values = np.random.default_rng(0).normal(size=(20, 50_000))
    assert bootstrap.resample_means(values).std(axis=1).mean() == pytest.approx(
        50_000**-0.5, rel=0.05
    )
    medians = bootstrap.resample_medians(values)
    assert medians.std(axis=1).mean() == pytest.approx(1.253 * 50_000**-0.5, rel=0.15)
