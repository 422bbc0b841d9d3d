"""Quantiles, moments and line fits that keep +inf and NaN apart. All reduce the last axis."""

import math

import numpy as np

from sgdsweep.arrays import Bools, Floats
lazy from sgdsweep.reduce import kernels

MIN_FIT_POINTS = 3


def flatten_rows(values: Floats, core_ndim: int = 1) -> Floats:
    """Merge all but the last `core_ndim` axes, as the writable C array that a kernel takes."""
    row_count = math.prod(values.shape[:-core_ndim])
    return np.require(values.reshape(row_count, *values.shape[-core_ndim:]), np.float64, ["C", "W"])


def split_rank(rank: float) -> tuple[int, float]:
    """Return the whole and fractional part of `rank`, ignoring rounding: 0.1 × 30 gives (3, 0)."""
    index = int(rank + 1e-9)
    return index, rank - index if rank - index > 1e-9 else 0.0


def interpolate_rank(ordered: Floats, rank: float) -> Floats:
    """Interpolate sorted values. The result is infinite beside an infinity, and NaN if any is."""
    if not ordered.shape[-1]:
        return np.full(ordered.shape[:-1], np.nan)
    index, weight = split_rank(rank)
    value = below = ordered[..., index]
    if weight:
        above = ordered[..., index + 1]
        value = below + weight * (above - below)
        if not np.isfinite(value).all():
            value = np.where(below == -np.inf, -np.inf, np.where(above == np.inf, np.inf, value))
    return np.where(np.isnan(ordered[..., -1]), np.nan, value)  # NaN sorts last


def compute_quantile(ordered: Floats, level: float) -> Floats:
    """Return the quantile `level` of sorted values."""
    return interpolate_rank(ordered, level * (ordered.shape[-1] - 1))


def compute_median(values: Floats) -> Floats:
    return compute_quantile(np.sort(values), 0.5)


def compute_mean_and_std(values: Floats) -> tuple[Floats, Floats]:
    """Return both; they are +inf if a value is. The deviation of a single value is NaN."""
    rows = flatten_rows(values)
    moments = np.empty((2, len(rows)))
    kernels.compute_moments(rows, *moments)
    mean, std = moments.reshape(2, *values.shape[:-1])
    return mean, std


def compute_masked_mean(values: Floats, mask: Bools) -> Floats:
    """Return the mean of the `values` in `mask`; NaN where it is empty."""
    mean: Floats = np.where(mask, values, 0.0).sum(axis=-1) / mask.sum(axis=-1)
    return mean


def compute_weighted_sum(weights: Floats, values: Floats) -> Floats:
    """Return Σ weights·values, in which a weight of 0 cancels even +inf and NaN."""
    total: Floats = np.where(weights != 0, weights * values, 0.0).sum(axis=-1)
    return total


def compute_slope_weights(x: Floats, mask: Bools) -> Floats:
    """Return the w for which Σ w·y is the least-squares slope through the points in `mask`."""
    centred = np.where(mask, x - compute_masked_mean(x, mask)[..., None], 0.0)
    weights: Floats = centred / (centred**2).sum(axis=-1, keepdims=True)
    return weights


def find_worst_ratio(ratios: Floats) -> Floats:
    """Return the ratio that is farthest from 1 in logarithms, skipping NaN."""
    high, low = np.fmax.reduce(ratios, axis=-1), np.fmin.reduce(ratios, axis=-1)
    worst: Floats = np.where(high * low >= 1, high, low)
    return worst


def has_nan(values: Floats) -> Bools:
    return np.asarray(np.isnan(values).any(axis=-1))
