"""The critical batch size at a fixed number of samples."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.grid.axes import find_dim
from sgdsweep.reduce import bootstrap
from sgdsweep.reduce.declaration import (
    THREE_BATCH_SIZES,
    Fit,
    Results,
    reduce_along,
    reduction,
    require_clock,
    spans_horizons,
)
from sgdsweep.reduce.estimates import pack_estimate, pack_fit, pack_prediction, select_reason
from sgdsweep.reduce.power_law import PowerFit, fit_power_law
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import has_nan

_RISK_FACTOR = 1.2  # a batch size is subcritical while its risk is within this factor of the best
# Each of these limits keeps the error of the critical batch size below a quarter:
_MAX_GAIN_BELOW_GRID = 0.04  # the fraction by which B = 1 may beat the grid's best risk
_MAX_SPACING, _MAX_STEEP_SPACING = 3.2, 2.5  # the ratio of the batch sizes on either side,
_STEEP_RISE = 1.6  # where the second applies from this ratio of their risks on


@reduction(
    inputs=("risk", "predicted_risk"),
    requirements=(require_clock("sample"), THREE_BATCH_SIZES),
    get_reduced_dims=reduce_along("batch", horizons=True),
    required_dims=("batch", "t"),
    fits=(
        Fit("Critical batch size", "batch_critical", "predicted_batch_critical"),
        Fit(
            "Critical batch ∝ samples^x",
            "batch_critical_exponent",
            "predicted_batch_critical_exponent",
            reports_prefactor=True,
        ),
    ),
)
def budget(data: xr.Dataset) -> Results:
    """Find the largest batch size whose final mean risk is within 20% of the best one's.

    Args:
        data: A store's root, or a selection of it that keeps `batch`, `t` and `trial`.

    Returns:
        The variables of the group `budget`, for each value of the step-size axis. With three
        horizons they include a power law in the number of samples.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> risk = (("batch", "t"), [[1.0], [1.0], [1.2], [2.0]])
    >>> data = xr.Dataset({"predicted_risk": risk}, {"batch": [1, 2, 4, 8]})
    >>> round(budget(data).predicted_batch_critical.item(), 6)
    4.0
    """
    horizons = data.horizon.values if spans_horizons(data.sizes) else None
    dims = ["horizon"] * (horizons is not None) + [str(find_dim("batch", data.dims))]
    compute = functools.partial(_compute_budget, horizons)
    return map_rows(compute, data.isel(t=-1), [*dims, "trial"])


def _find_critical_batch(batch: Floats, risk: Floats, best_risk: Floats) -> tuple[Floats, Bools]:
    """Return the critical batch size, and whether the grid is too coarse around it.

    It is interpolated in logarithms, and is +inf if the largest `batch` is still subcritical.
    """
    last, threshold = risk.shape[-1] - 1, _RISK_FACTOR * best_risk
    index = last - (risk <= threshold[..., None])[..., ::-1].argmax(axis=-1)
    neighbours = np.stack([index, np.minimum(index + 1, last)], axis=-1)
    x, y = (
        np.log(np.take_along_axis(np.broadcast_to(values, risk.shape), neighbours, -1))
        for values in (batch, risk)
    )
    spacing, rise = x[..., 1] - x[..., 0], y[..., 1] - y[..., 0]
    fraction = np.nan_to_num((np.log(threshold) - y[..., 0]) / rise)
    critical = np.where(index == last, np.inf, np.exp(x[..., 0] + fraction * spacing))
    max_spacing = np.where(rise < np.log(_STEEP_RISE), _MAX_SPACING, _MAX_STEEP_SPACING)
    return np.where(np.isfinite(threshold), critical, np.nan), spacing > np.log(max_spacing)


def _is_best_below_grid(batch: Floats, risk: Floats) -> Bools:
    """Return whether B = 1 would clearly beat the grid's best, if the risk is linear in B."""
    slope = (risk[..., 1] - risk[..., 0]) / (batch[..., 1] - batch[..., 0])
    at_one = risk[..., 0] - np.where(batch[..., 0] > 1, slope * (batch[..., 0] - 1), 0.0)
    is_better: Bools = at_one < (1 - _MAX_GAIN_BELOW_GRID) * risk.min(axis=-1)
    return is_better


def _fit_across_horizons(horizons: Floats, critical: Floats, reason: Ints) -> PowerFit:
    """Fit `critical`, skipping the horizons at which the grid does not resolve it."""
    return fit_power_law(horizons, np.where((reason == 0) | np.isnan(critical), critical, np.inf))


def _compute_budget(horizons: Floats | None, rows: Rows) -> dict[str, Any]:
    risk, predicted, batch = rows.risk, rows.predicted_risk, rows.batch
    trial_count, mean, means = risk.shape[-1], risk.mean(axis=-1), bootstrap.resample_means(risk)
    # The prediction has no noise, so it judges the grid wherever there is one.
    reference = np.where(has_nan(predicted)[..., None], mean, predicted)
    grid_faults = {
        "batches_too_large": _is_best_below_grid(batch, reference),
        "grid_too_coarse": _find_critical_batch(batch, reference, reference.min(axis=-1))[1],
    }

    def find_critical(curve: Floats, best_risk: Floats) -> tuple[Floats, Ints]:
        value, _ = _find_critical_batch(batch, curve, best_risk)
        faults = {"diverged": np.isnan(value), "no_critical_batch": np.isinf(value)}
        return value, select_reason(unfinished=has_nan(curve), **faults, **grid_faults)

    best, best_replicates = bootstrap.estimate_minimum(mean, means.mT)
    replicates, _ = _find_critical_batch(batch[..., None, :], means.mT, best_replicates)
    measured, theory = find_critical(mean, best), find_critical(predicted, predicted.min(axis=-1))
    results = {
        **pack_estimate("final_risk", mean, bootstrap.compute_interval(means, trial_count)),
        "predicted_final_risk": predicted,
        **pack_fit(
            "batch_critical", *measured, bootstrap.compute_interval(replicates, trial_count)
        ),
        **pack_prediction("predicted_batch_critical", *theory),
    }
    if horizons is not None:
        fit, exact = (_fit_across_horizons(horizons, *each) for each in (measured, theory))
        slopes = bootstrap.resample_slopes(fit.weights, replicates)
        reason = fit.get_reason(fit.is_bent(fit.estimate_bend_error(replicates)))
        results |= fit.pack(
            "batch_critical_", reason, bootstrap.compute_interval(slopes, trial_count)
        )
        results |= exact.pack("predicted_batch_critical_", exact.get_reason(exact.is_bent()))
    return results
