"""How fast the trials concentrate on the prediction as d grows."""

import functools
from statistics import NormalDist
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats
from sgdsweep.reduce import bootstrap, statistics
from sgdsweep.reduce.declaration import (
    Fit,
    Requirement,
    Results,
    count_values,
    reduce_along,
    reduction,
)
from sgdsweep.reduce.estimates import REASON_CODES, pack_estimate
from sgdsweep.reduce.masks import count_updates, is_new_update
from sgdsweep.reduce.power_law import fit_power_law
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import flatten_rows
lazy from sgdsweep.reduce import kernels

_BAND_LEVEL = 0.9  # the width is measured between this quantile and that of 1 − _BAND_LEVEL
_MIN_TRIALS_FOR_WIDTH = 40  # with fewer, the band is too narrow by more than its interval
_CORE_DIMS = ("d", "t", "trial")


@reduction(
    inputs=("risk", "volterra", "predicted_risk", "predicted_std", "step", "last_update"),
    requirements=(Requirement("three values of d", lambda spec: count_values(spec, "d") >= 3),),
    get_reduced_dims=reduce_along("d"),
    required_dims=("d", "t"),
    fits=(Fit("Band width ∝ d^x", "band_width_exponent", "predicted_width_exponent"),),
    prediction_title="leading order",
)
def concentration(data: xr.Dataset) -> Results:
    """Measure deviations, band widths and gaps at each d, and fit a power law in d to each.

    Args:
        data: A store's root, or a selection of it that keeps `d`, `t` and `trial`.

    Returns:
        The variables of the group `concentration`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> import sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": [100, 400, 1600], "gamma": 1}
    >>> theory = sgdsweep.predict(sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 4}))
    >>> round(concentration(theory).predicted_width_exponent.mean().item(), 1)
    -0.5
    """
    risk, steps = data.risk.load(), count_updates(data)
    reference = data.volterra.fillna(data.get("predicted_risk", np.nan))
    results = map_rows(_measure_spread, data, _CORE_DIMS, risk=risk, volterra=reference, step=steps)
    by_process = risk if "process" in risk.dims else risk.expand_dims("process")
    no_trials = by_process.isel(process=0, trial=slice(0), drop=True)
    sgd, homogenized = (
        by_process.sel(process=name, drop=True) if name in by_process.process else no_trials
        for name in ("sgd", "homogenized")
    )
    half = sgd.sizes["trial"] // 2
    shared = slice(min(sgd.sizes["trial"], homogenized.sizes["trial"]))
    for name, first, second in (
        ("homogenization_gap", sgd.isel(trial=shared), homogenized.isel(trial=shared)),
        ("sampling_gap", sgd.isel(trial=slice(half)), sgd.isel(trial=slice(half, 2 * half))),
    ):
        measure = functools.partial(_measure_gap, name)
        results |= map_rows(measure, data, _CORE_DIMS, risk=first, other=second, step=steps)
    return results


def _fit_measurement(
    name: str, d: Floats, values: Floats, replicates: Floats, trial_count: int = 0
) -> dict[str, Any]:
    """Return `values` with their intervals, and their power law in `d`."""
    fit = fit_power_law(d, values)
    reason = fit.get_reason(fit.is_bent(fit.estimate_bend_error(replicates)))
    slopes = bootstrap.resample_slopes(fit.weights, replicates)
    return {
        **pack_estimate(name, values, bootstrap.compute_interval(replicates, trial_count)),
        **fit.pack(f"{name}_", reason, bootstrap.compute_interval(slopes, trial_count)),
        f"{name}_points": fit.point_count,
    }


def _measure_gap(name: str, rows: Rows, reference: Floats | None = None) -> dict[str, Any]:
    """Fit the median over trials of max_t |risk − other|, or of the gap to a `reference` curve."""
    first, second = rows.risk, rows.other if reference is None else reference[..., None]
    is_new = is_new_update(rows.step)
    assert first.shape[:-1] == second.shape[:-1] == is_new.shape
    mask = is_new.reshape(-1, is_new.shape[-1])
    gaps = np.zeros((len(mask), first.shape[-1]))
    kernels.compute_max_gaps(flatten_rows(first, 2), flatten_rows(second, 2), mask, gaps)
    gaps = np.where(is_new.any(-1, keepdims=True), gaps.reshape(*rows.d.shape, -1), np.nan)
    medians = statistics.compute_median(gaps)
    return _fit_measurement(name, rows.d, medians, bootstrap.resample_medians(gaps))


def _compute_normal_width(trial_count: int) -> float:
    """Return the mean band width of `trial_count` standard normals, by Blom's formula."""
    quantile, level = NormalDist().inv_cdf, _BAND_LEVEL
    if trial_count < 2:
        return 2 * quantile(level)
    index, weight = statistics.split_rank(level * (trial_count - 1))
    below, above = (quantile((rank + 5 / 8) / (trial_count + 1 / 4)) for rank in (index, index + 1))
    return 2 * (below + weight * (above - below))


def _measure_spread(rows: Rows) -> dict[str, Any]:
    d, is_new, trial_count = rows.d, is_new_update(rows.step), rows.risk.shape[-1]
    weights = is_new / is_new.sum(axis=-1, keepdims=True)
    width, replicates = bootstrap.estimate_width(rows.risk, weights, _BAND_LEVEL)
    mean_std = statistics.compute_masked_mean(rows.predicted_std, is_new)
    predicted = _compute_normal_width(trial_count) * mean_std
    fit = fit_power_law(d, predicted)
    results = {
        **_measure_gap("deviation", rows, rows.volterra),
        **_fit_measurement("band_width", d, width, replicates, trial_count),
        **fit.pack("predicted_width_", fit.get_reason(fit.is_bent())),
        "predicted_width": predicted,
        "predicted_width_points": fit.point_count,
    }
    # A prediction has no sampling error, so its interval is the value itself.
    exponent = results["predicted_width_exponent"]
    results |= pack_estimate("predicted_width_exponent", exponent, (exponent, exponent))
    lacks_reference = np.isnan(rows.volterra).any(axis=(1, 2)) & ~statistics.has_nan(width)
    results["deviation_exponent_reason"][lacks_reference] = REASON_CODES["no_prediction"]
    if trial_count < _MIN_TRIALS_FOR_WIDTH:  # the bias is the same at every d: the slope has none
        results["band_width_low"] = results["band_width_high"] = np.full(width.shape, np.nan)
    return results
