"""Fit steps = S_min (1 + B_fit/B) by least squares in logarithms."""

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.reduce.statistics import MIN_FIT_POINTS

_SEARCH_MARGIN = np.log(1e3)  # how far beyond the batch sizes the search goes, in log B
_SEARCH_SPACING = 0.1  # in log B


def fit_knee(batch: Floats, curves: Floats) -> tuple[Floats, Floats]:
    """Return B_fit and S_min for each of `curves`, which have shape `(curve_count, batch.size)`.

    Centring removes S_min, which leaves a search over log B_fit. It runs on all curves at once,
    since each bootstrap replicate is a curve.
    """
    if np.unique(batch).size < MIN_FIT_POINTS:
        return np.full(len(curves), np.nan), np.full(len(curves), np.nan)
    logs, x = np.log(curves), np.log(batch)
    candidates = np.arange(x.min() - _SEARCH_MARGIN, x.max() + _SEARCH_MARGIN, _SEARCH_SPACING)
    shapes = np.logaddexp(0, candidates[:, None] - x)
    shapes -= shapes.mean(axis=1, keepdims=True)
    knees = candidates[((shapes**2).sum(axis=1) - 2 * logs @ shapes.T).argmin(axis=1)]
    for _ in range(4):  # Gauss–Newton steps from the best candidate
        ratios = np.exp(knees[:, None] - x)
        residuals, slopes = logs - np.log1p(ratios), ratios / (1 + ratios)
        slopes -= slopes.mean(axis=1, keepdims=True)
        step = (slopes * residuals).sum(axis=1) / (slopes**2).sum(axis=1)
        knees = knees + np.clip(step, -_SEARCH_SPACING, _SEARCH_SPACING)
    knees = np.where(np.isfinite(logs).all(axis=1), knees, np.nan)
    return np.exp(knees), np.exp((logs - np.logaddexp(0, knees[:, None] - x)).mean(axis=1))
