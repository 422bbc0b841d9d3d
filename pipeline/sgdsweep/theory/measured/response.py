"""Estimate a rule's drift and diffusion from its recorded response to white noise.

Summing raw correlations over all lags would need very long records. Instead each direction is
regressed on a filter of its own gradients. The filter's shape is shared by all entries, and only
its amplitude and the residual's variance are estimated in each bin.
"""

import math
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints

_MAX_POOLED_VALUES = 2**20  # from which the shared filter is estimated
_BLOCK_COUNT, _BURN_IN_BLOCKS = 16, 4
_MIN_GAIN_SHARE = 0.015  # a slower filter that changes the total gain by less is left out
_MAX_POWER_DRIFT = 0.03  # of the direction's mean square, after the burn-in
_SIGMAS = 3.5  # standard errors, for a significant difference


class Response(NamedTuple):
    """The response of the direction o to gradient noise z of variance 1, in each bin."""

    gains: Floats  # Σ over lags ≥ 0 of E o(k + lag)·z(k)
    diffusions: Floats  # Σ over all lags of E o(k + lag)·o(k)
    powers: Floats  # E o²
    mean_lag: float  # of the direction behind the gradient, in updates
    transient: float  # the updates' worth of power by which the start differs from stationarity


def fit_response(noise: Floats, directions: Floats, bins: Ints) -> Response | None:
    """Return the response, or None if the record is too short for it to be stationary.

    Args:
        noise: The gradients over their standard deviation, as update × entry, from update 0.
        directions: The rule's directions, with the same shape.
        bins: Each entry's bin index. The entries are in random order, and no bin is empty.
    """
    count, counts = len(noise), np.bincount(bins)
    start, pooled = count * _BURN_IN_BLOCKS // _BLOCK_COUNT, max(1, _MAX_POOLED_VALUES // count)

    def average_product(x: Floats, y: Floats) -> Floats:
        sums = np.einsum("ki,ki->i", x[start:], y[start:])
        return np.bincount(bins, sums) / counts / (count - start)

    powers = average_product(directions, directions)
    if not np.all((powers > 0) & (powers < math.inf)):
        return None
    scales = np.sqrt(powers[bins[:pooled]], dtype=np.float32)
    normalized = directions[:, :pooled] / scales
    transient = _measure_transient(normalized)
    lags = np.append(0, 2.0 ** np.arange(math.log2(start) + 1))
    weights = _fit_filter(noise[:, :pooled], normalized, lags, start)
    if transient is None or weights is None:
        return None
    lags = lags[: weights.size]
    filtered = _filter_noise(noise, lags, weights[None])[0]
    amplitudes = average_product(directions, filtered) / average_product(filtered, filtered)
    residuals = directions - amplitudes[bins].astype(np.float32) * filtered
    time = _measure_correlation_time(residuals[start:, :pooled] / scales, int(2 * lags[-1] + 2))
    gains = amplitudes * weights.sum()
    diffusions = gains**2 + time * average_product(residuals, residuals)
    return Response(gains, diffusions, powers, max(weights @ lags / weights.sum(), 0.0), transient)


def _filter_noise(noise: Floats, lags: Floats, weights: Floats) -> Floats:
    """Return sums of the exponential averages with the mean `lags`, as row × update × entry."""
    rates, mixing = np.float32(1 / (1 + lags[:, None])), weights.astype(np.float32)
    averages = np.zeros((lags.size, noise.shape[1]), np.float32)
    out = np.empty((len(weights), *noise.shape), np.float32)
    for k, row in enumerate(noise):
        averages += rates * (row - averages)
        out[:, k] = mixing @ averages
    return out  # type: ignore[return-value]


def _fit_filter(noise: Floats, directions: Floats, lags: Floats, start: int) -> Floats | None:
    """Return the weights of as many of `lags` as matter, or None if even the longest does."""
    # Differences of successive averages are nearly orthogonal, so single precision is enough.
    basis = np.eye(lags.size) - np.eye(lags.size, k=1)
    features = _filter_noise(noise, lags, basis)[:, start:].reshape(lags.size, -1)
    targets, to_averages = directions[start:].ravel(), np.linalg.inv(basis)
    gram = to_averages @ (features @ features.T) @ to_averages.T
    moments = to_averages @ (features @ targets)
    fits = [np.linalg.solve(gram[:n, :n], moments[:n]) for n in range(1, lags.size + 1)]
    residuals = targets - (fits[-1] @ to_averages).astype(np.float32) @ features
    time = _measure_correlation_time(residuals.reshape(-1, noise.shape[1]), start // 2)
    explained = np.diff([fit @ moments[: fit.size] for fit in fits])
    gains = np.array([fit.sum() for fit in fits])
    matters = explained > _SIGMAS**2 * time * residuals.var()
    matters &= abs(np.diff(gains)) > _MIN_GAIN_SHARE * abs(gains[1:])
    return None if matters[-1] else fits[max(np.flatnonzero(matters) + 1, default=0)]


def _measure_correlation_time(series: Floats, max_lag: int) -> float:
    """Return the sum of the columns' pooled autocorrelation over the lags within ±`max_lag`."""
    length = len(series)
    spectrum = np.sum(abs(np.fft.rfft(series.T, 2 * length)) ** 2, axis=0, dtype=float)
    covariances = np.fft.irfft(spectrum)[: max_lag + 1] / (length - np.arange(max_lag + 1))
    return max(2 * covariances.sum() / covariances[0] - 1, 0.0) if covariances[0] else 1.0


def _measure_transient(directions: Floats) -> float | None:
    """Return `Response.transient`, or None if the power still drifts after the burn-in."""
    blocks = np.mean(directions.reshape(_BLOCK_COUNT, -1) ** 2, axis=1, dtype=float)
    early, late = np.split(blocks / blocks[_BURN_IN_BLOCKS:].mean() - 1, [_BURN_IN_BLOCKS])
    error = np.diff(late).std() / math.sqrt(2)  # of one block, whatever the trend
    first, second = late.reshape(2, -1).mean(axis=1)
    if abs(first - second) > _MAX_POWER_DRIFT + _SIGMAS * error * math.sqrt(4 / late.size):
        return None
    excess = abs(early.sum()) - _SIGMAS * error * math.sqrt(early.size)
    return max(float(excess), 0.0) * len(directions) / _BLOCK_COUNT
