"""Fit a power law, and detect when a curve is not one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.reduce.bootstrap import resample_slopes
from sgdsweep.reduce.estimates import mask_invalid, pack_fit, pack_prediction, select_reason
from sgdsweep.reduce.statistics import (
    MIN_FIT_POINTS,
    compute_masked_mean,
    compute_slope_weights,
    compute_weighted_sum,
)

LOCAL_HALF_WIDTH = np.log(10) / 4  # a local slope spans a quarter of a decade on either side


class BendTolerance(NamedTuple):
    """How far the slopes of the two halves of a window may differ."""

    relative: float  # times the whole slope; over a decade, an exponential's differ by all of it
    absolute: float


_DEFAULT_TOLERANCE = BendTolerance(0.35, 0.05)


class PowerFit(NamedTuple):
    """A least-squares fit of log y against log x along the last axis."""

    slope: Floats
    intercept: Floats
    end_slope: Floats  # the local slope at the last point
    point_count: Ints
    has_nan: Bools
    bend: Floats  # the slope of the later half minus that of the earlier half
    weights: Floats  # slope = Σ weights · log y
    bend_weights: Floats  # bend = Σ bend_weights · log y

    def estimate_bend_error(self, replicates: Floats) -> Floats:
        """Return the standard error of `bend`, from the bootstrap replicates of each y."""
        error: Floats = resample_slopes(self.bend_weights, replicates).std(axis=-1)
        return error

    def is_bent(
        self, error: Floats | float = 0.0, tolerance: BendTolerance = _DEFAULT_TOLERANCE
    ) -> Bools:
        """Return whether `bend` exceeds `tolerance` by over three times its standard `error`."""
        limit = tolerance.relative * np.abs(self.slope) + tolerance.absolute
        is_bent: Bools = np.abs(self.bend) > limit + 3 * np.nan_to_num(error)
        return is_bent

    def get_reason(self, is_bent: Bools, diverged: Bools | bool = False, **others: Bools) -> Ints:
        """Return the code of why the fit does not apply. `others` are further reasons."""
        return select_reason(
            unfinished=self.has_nan,
            diverged=diverged,
            too_few_points=self.point_count < MIN_FIT_POINTS,
            **others,
            not_a_power_law=is_bent,
        )

    def pack(self, prefix: str, reason: Ints, bounds: Sequence[Floats] = ()) -> dict[str, Any]:
        """Return the variables of the fit. Without `bounds` it is a prediction."""
        results = {
            f"{prefix}intercept": mask_invalid(reason, self.intercept),
            f"{prefix}end_slope": np.where(self.has_nan, np.nan, self.end_slope),
        }
        if bounds:
            return results | pack_fit(f"{prefix}exponent", self.slope, reason, bounds)
        return results | pack_prediction(f"{prefix}exponent", self.slope, reason)


def fit_power_law(x: Floats, y: Floats, mask: Bools | bool = True) -> PowerFit:
    """Fit y = exp(intercept)·x^slope to the points in `mask`, skipping those at 0 or +inf."""
    x, y = np.broadcast_arrays(np.log(x), np.log(y))
    is_usable = mask & np.isfinite(x) & np.isfinite(y)
    count, rank = is_usable.sum(axis=-1, keepdims=True), np.cumsum(is_usable, axis=-1)
    last_x = np.where(is_usable, x, -np.inf).max(axis=-1, keepdims=True)
    windows = (
        True,
        rank <= np.ceil(count / 2),
        rank > count / 2,
        (x >= last_x - LOCAL_HALF_WIDTH) | (rank >= count - 1),
    )
    weights, early, late, end = (compute_slope_weights(x, is_usable & w) for w in windows)
    slope, bend_weights = compute_weighted_sum(weights, y), np.nan_to_num(late - early)
    return PowerFit(
        slope=slope,
        intercept=compute_masked_mean(y, is_usable) - slope * compute_masked_mean(x, is_usable),
        end_slope=compute_weighted_sum(end, y),
        point_count=count[..., 0],
        has_nan=np.asarray((mask & np.isnan(y)).any(axis=-1)),
        bend=compute_weighted_sum(bend_weights, y),
        weights=weights,
        bend_weights=bend_weights,
    )
