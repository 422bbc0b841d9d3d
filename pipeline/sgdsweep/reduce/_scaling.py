"""Power laws of the risk in the number of updates."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Floats
from sgdsweep.reduce.bootstrap import compute_interval, resample_medians
from sgdsweep.reduce.declaration import (
    Fit,
    Requirement,
    Results,
    Spec,
    count_values,
    reduce_along,
    reduction,
    spans_horizons,
)
from sgdsweep.reduce.masks import count_updates, is_in_fit_window, is_new_update
from sgdsweep.reduce.power_law import LOCAL_HALF_WIDTH, BendTolerance, fit_power_law
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_median
from sgdsweep.spec.time import Time
from sgdsweep.store.metadata import get_spec

_TOLERANCE = BendTolerance(0.07, 0.0)
_MAX_FLOOR_FRACTION = 0.1  # of the risk; a floor flattens the slope by about half that fraction
_MIN_SLOPE = 0.01  # in magnitude; a flatter curve is on its floor


def _spans_decades(spec: Spec) -> bool:
    return Time(**spec["time"]).is_logarithmic or count_values(spec, "horizon") >= 3


@reduction(
    inputs=("risk", "predicted_risk", "step", "last_update", "expected_unstable", "expected_floor"),
    requirements=(Requirement("log time or three horizons", _spans_decades),),
    get_reduced_dims=reduce_along(horizons=True),
    fits=(Fit("Risk ∝ k^x", "exponent", "predicted_exponent"),),
)
def scaling(data: xr.Dataset, decades: float | None = None) -> Results:
    """Compute local slopes of the median risk, and fit its exponent beside the predicted one.

    Args:
        data: A store's root, or a selection of it that keeps `t` and `trial`.
        decades: How many of the last decades of updates the fit covers. The default is the spec's
            `fit_window`, or else one. With three horizons, the fit covers their final risks.

    Returns:
        The variables of the group `scaling`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> k = xr.DataArray(2 ** np.arange(10), dims="t")
    >>> data = xr.Dataset({"predicted_risk": k**-0.5, "step": k, "last_update": 512})
    >>> round(scaling(data.assign(expected_unstable=False)).predicted_exponent.item(), 6)
    -0.5
    """
    curves = data[["risk", "predicted_risk", "expected_unstable"]].compute()
    curves = curves.assign(step=count_updates(data), floor=data.get("expected_floor", np.nan))
    dim, results = "t", map_rows(_compute_local_slopes, curves, ["t", "trial"])
    if spans_horizons(data.sizes):  # each has its own floor
        dim, decades, curves = "horizon", np.inf, curves.isel(t=-1).assign(floor=np.nan)
    is_in_window = is_in_fit_window(data, data[dim].values) | (dim == "t" and decades is not None)
    if decades is None:
        decades = np.inf if get_spec(data).get("fit_window") else 1.0
    fit = functools.partial(_fit_exponent, decades, is_in_window)
    return results | map_rows(fit, curves, [dim, "trial"])


def _compute_local_slope(steps: Floats, curves: Floats) -> Floats:
    """Fit each point's window of `LOCAL_HALF_WIDTH`, which includes at least its neighbours."""
    logs, slopes = np.log(curves), np.full(curves.shape, np.nan)
    for row, is_usable in enumerate(is_new_update(steps) & np.isfinite(logs)):
        x, y = np.log(steps[row, is_usable]), logs[row, is_usable]
        index = np.arange(x.size)
        start = np.minimum(np.searchsorted(x, x - LOCAL_HALF_WIDTH), index - 1).clip(0, None)
        stop = np.maximum(np.searchsorted(x, x + LOCAL_HALF_WIDTH), index + 2).clip(None, x.size)
        sums = np.zeros((4, x.size + 1))
        np.cumsum([x, y, x * x, x * y], axis=1, out=sums[:, 1:])
        mean_x, mean_y, mean_xx, mean_xy = (sums[:, stop] - sums[:, start]) / (stop - start)
        if x.size > 1:
            slopes[row, is_usable] = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x**2)
    return slopes


def _compute_local_slopes(rows: Rows) -> dict[str, Floats]:
    return {
        "local_slope": _compute_local_slope(rows.step, compute_median(rows.risk)),
        "predicted_slope": _compute_local_slope(rows.step, rows.predicted_risk),
    }


def _fit_exponent(decades: float, is_in_window: Bools, rows: Rows) -> dict[str, Any]:
    steps, predicted = rows.step, rows.predicted_risk
    medians, logs = compute_median(rows.risk), np.log(rows.risk)
    is_late = steps >= steps[:, -1:] * 10.0**-decades * (1 - 1e-9)
    window = is_in_window & is_new_update(steps) & is_late
    # These two have an axis only for horizons.
    floor, is_unstable = (x.reshape(len(steps), -1) for x in (rows.floor, rows.expected_unstable))
    fit, theory = fit_power_law(steps, medians, window), fit_power_law(steps, predicted, window)
    # The prediction shows a bend best. Without one, the trials must show it through their noise.
    error = resample_medians(logs, fit.bend_weights).std(axis=-1)
    is_bent = np.where(
        theory.has_nan, fit.is_bent(error, _TOLERANCE), theory.is_bent(0, _TOLERANCE)
    )
    on_floor = np.abs(np.where(theory.has_nan, fit.slope, theory.slope)) < _MIN_SLOPE
    on_floor |= (window & (floor > _MAX_FLOOR_FRACTION * predicted)).any(axis=-1)
    diverges = (is_unstable | (window & (predicted == np.inf))).any(axis=-1)
    diverged = diverges | (window & (medians == np.inf)).any(axis=-1)
    replicates = resample_medians(logs, fit.weights)
    bounds = compute_interval(np.where(np.isfinite(replicates), replicates, np.nan))
    return {
        **fit.pack("", fit.get_reason(is_bent, diverged, on_floor=on_floor), bounds),
        **theory.pack("predicted_", theory.get_reason(is_bent, diverges, on_floor=on_floor)),
        "fit_start": np.fmin.reduce(np.where(window, steps, np.nan), axis=-1),
        "exponent_points": fit.point_count,
    }
