"""Bootstrap over trial indices. Every cell gets the same resamples, since cells share draws.

Each `resample_` function replaces the last axis, of trials, with one of `REPLICATE_COUNT`.
"""

import functools
import math
from statistics import NormalDist

import numpy as np
lazy from scipy.special import stdtrit

from sgdsweep.arrays import Floats
from sgdsweep.reduce.statistics import (
    compute_median,
    compute_quantile,
    compute_weighted_sum,
    flatten_rows,
)
lazy from sgdsweep.reduce import kernels

REPLICATE_COUNT = 400  # a multiple of the kernels' vector width
MIN_TRIALS_FOR_INTERVAL = 6  # even the range of five trials misses their median 6% of the time
# Of more trials only this many are resampled, and the spread is scaled by the root of the ratio.
_MAX_RESAMPLED_TRIALS = 2000
_TAIL_PROBABILITY = 0.025
_MIN_DENSITY = 0.01  # of its peak; the cut keeps a few diverged trials from voiding an interval


@functools.lru_cache(maxsize=4)
def _draw_counts(trial_count: int) -> Floats:
    """Return how often each replicate draws each trial, in the kernels' layout."""
    generator = np.random.RandomState([trial_count, 0])  # frozen across NumPy versions
    draws = generator.randint(trial_count, size=(REPLICATE_COUNT, trial_count))
    return kernels.group_counts(np.array([np.bincount(x, minlength=trial_count) for x in draws]))


def _rescale(values: Floats, old_centre: Floats, new_centre: Floats, trial_count: int) -> Floats:
    """Move `values` that scatter around a subset's estimate to that of all the trials."""
    offsets = np.where(values == old_centre[..., None], 0.0, values - old_centre[..., None])
    return new_centre[..., None] + offsets * math.sqrt(_MAX_RESAMPLED_TRIALS / trial_count)


def _subsample(values: Floats) -> Floats:
    """Return few enough values to resample, whose mean has the same centre and spread."""
    if (trial_count := values.shape[-1]) <= _MAX_RESAMPLED_TRIALS:
        return values
    subset = values[..., :_MAX_RESAMPLED_TRIALS]
    return _rescale(subset, subset.mean(axis=-1), values.mean(axis=-1), trial_count)


def _flatten_terms(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return shapes `(row, term, trial)` and `(row, term)`. The kernels do not check them."""
    return flatten_rows(values, 2), flatten_rows(np.broadcast_to(weights, values.shape[:-1]))


def resample_means(values: Floats) -> Floats:
    """Return replicates of the mean. All are +inf if any trial is."""
    means = np.full((*values.shape[:-1], REPLICATE_COUNT), np.nan)
    if values.shape[-1] >= MIN_TRIALS_FOR_INTERVAL:
        rows = flatten_rows(_subsample(values))
        kernels.compute_means(rows, _draw_counts(rows.shape[-1]), flatten_rows(means))
        means[np.isinf(values).any(axis=-1)] = np.inf
    return means


def estimate_minimum(means: Floats, replicates: Floats) -> tuple[Floats, Floats]:
    """Estimate the smallest of several expectations, without the bias of selecting it.

    The smallest sample mean is too low wherever several are within noise of each other. The
    correction is the bootstrap's optimism: the amount by which a replicate's smallest mean lies
    below the same entry of `means`, averaged over the replicates.

    Args:
        means: Sample means, with shape `(..., candidate_count)`.
        replicates: Their replicates, with shape `(..., REPLICATE_COUNT, candidate_count)`.

    Returns:
        The estimate, with shape `(...)`, and its replicates, which are centred on it.
    """
    minima = replicates.min(axis=-1)
    selected = np.take_along_axis(means, replicates.argmin(axis=-1), axis=-1)
    estimate = means.min(axis=-1) + np.nan_to_num((selected - minima).mean(axis=-1))
    return estimate, minima + np.nan_to_num(estimate - minima.mean(axis=-1))[..., None]


def resample_log_means(values: Floats, weights: Floats) -> Floats:
    """Return replicates of Σ weights · log |mean|, for `values` of shape `(row, term, trial)`."""
    sums = np.zeros((len(values), REPLICATE_COUNT))
    if values.shape[-1] < MIN_TRIALS_FOR_INTERVAL:
        return sums * np.nan
    values, weights = _flatten_terms(_subsample(values), weights)
    kernels.sum_log_means(values, weights, _draw_counts(values.shape[-1]), sums)
    return sums


def resample_medians(values: Floats, weights: Floats | None = None) -> Floats:
    """Return replicates of the median, summed with any `weights` over the axis before."""
    if weights is None:
        values, weights = values[..., None, :], np.ones((*values.shape[:-1], 1))
    if (trial_count := values.shape[-1]) > _MAX_RESAMPLED_TRIALS:
        subset = values[..., :_MAX_RESAMPLED_TRIALS]
        old, new = (compute_weighted_sum(weights, compute_median(v)) for v in (subset, values))
        return _rescale(resample_medians(subset, weights), old, new, trial_count)
    sums = np.full((*values.shape[:-2], REPLICATE_COUNT), np.nan)
    if trial_count >= MIN_TRIALS_FOR_INTERVAL:
        values, weights = _flatten_terms(values, weights)
        counts = _draw_counts(trial_count)
        kernels.sum_medians(values, np.argsort(values), weights, counts, flatten_rows(sums))
    return sums


def estimate_width(values: Floats, weights: Floats, level: float) -> tuple[Floats, Floats]:
    """Return Σ weights · (the quantile `level` − the quantile 1 − `level`), and its replicates.

    Resampling each quantile of each term would be the slowest part of a run of small cells. So the
    sum's logarithm is linearized in the trials, by the infinitesimal jackknife of the quantiles'
    bootstrap means, and then resampled as a mean.

    Args:
        values: Trials, with shape `(..., term, trial)`.
        weights: The weight of each term, with shape `(..., term)`.
        level: The upper quantile's level, above 0.5.
    """
    *row_shape, _, trial_count = values.shape
    # A quantile is the least value plus a fraction of each spacing between sorted values.
    ranks = (np.array([[level], [1 - level]]) * (trial_count - 1)).round(9)
    fractions = (ranks - np.arange(trial_count - 1)).clip(0, 1)
    # A resampled quantile's level has a beta distribution, whose density is that fraction's slope.
    below = np.arange(1, trial_count) / trial_count
    logs = ranks * np.log(below) + (trial_count - 1 - ranks) * np.log1p(-below)
    densities = np.exp(logs - logs.max(axis=1, keepdims=True, initial=-np.inf))
    densities[densities < _MIN_DENSITY] = 0
    densities *= trial_count / densities.sum(axis=1, keepdims=True)
    values, weights = _flatten_terms(values, weights)
    widths, influences = np.zeros((len(values), 1)), np.zeros((len(values), trial_count))
    coefficients = np.subtract(*fractions), np.subtract(*densities)
    kernels.sum_spacings(values, np.argsort(values), weights, *coefficients, widths, influences)
    relative = (influences - influences.mean(axis=1, keepdims=True)) / widths
    relative[np.isin(widths[:, 0], [0, np.inf])] = 0
    replicates = widths * np.exp(resample_means(relative))
    return widths.reshape(row_shape), replicates.reshape(*row_shape, REPLICATE_COUNT)


def resample_slopes(weights: Floats, replicates: Floats) -> Floats:
    """Return replicates of Σ weights · log y, from those of each y: `(..., point, replicate)`."""
    slopes = np.zeros((*replicates.shape[:-2], REPLICATE_COUNT))
    kernels.sum_logs(*_flatten_terms(replicates, weights), flatten_rows(slopes))
    return np.where(np.isfinite(slopes), slopes, np.nan)


def compute_student_factor(trial_count: int) -> float:
    """Return the half-width of a mean's 95% interval in standard errors; NaN for too few trials."""
    if trial_count < MIN_TRIALS_FOR_INTERVAL:
        return math.nan
    return float(stdtrit(trial_count - 1, 1 - _TAIL_PROBABILITY))


def compute_interval(replicates: Floats, trial_count: int = 0) -> tuple[Floats, Floats]:
    """Return the central 95% of `replicates`. One that is NaN widens the interval at both ends.

    Resampled means spread too little. For a function of means, give their `trial_count`, and the
    interval widens as Student's does.
    """
    tail = _TAIL_PROBABILITY
    if trial_count >= MIN_TRIALS_FOR_INTERVAL:
        inflation = math.sqrt(trial_count / (trial_count - 1))
        tail = NormalDist().cdf(-compute_student_factor(trial_count) * inflation)
    ordered = np.sort(replicates)
    low, high = compute_quantile(ordered, tail), compute_quantile(ordered, 1 - tail)
    is_partial = np.isnan(ordered[..., -1]) & ~np.isnan(ordered[..., 0])  # NaN sorts last
    if is_partial.any():
        rows = ordered[is_partial]
        low[is_partial] = compute_quantile(np.sort(np.where(np.isnan(rows), -np.inf, rows)), tail)
        high[is_partial] = compute_quantile(np.where(np.isnan(rows), np.inf, rows), 1 - tail)
    return low, high
