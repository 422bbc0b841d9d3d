"""The roots μ of Σ wᵢ/(δᵢ − μ) = 1: the eigenvalues of a diagonal matrix minus one of rank one."""

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.jit import helper, kernel

_MIN_WEIGHT = 1e-290
_NEAR_LIMIT = 1e-3  # of 1 − Σ w/δ
_MAX_ITERATIONS = 2000  # beside a double root each gains only one bit


@helper
def _guess_root(
    rates: Floats, weights: Floats, j: int, near_limit: bool, constant: float
) -> tuple[float, float]:
    """Return the pole nearest to root `j` of the sum = `constant`, and an offset past the root."""
    total = 0.0
    if j == 0:  # it lies below every pole, by at most the sum of the weights
        for i in range(rates.size):
            total += weights[i]
        return rates[0], total
    pole, half = rates[j], (rates[j] - rates[j - 1]) / 2
    for i in range(rates.size):  # the sum midway between its two poles
        term = weights[i] / (rates[i] - pole + half)
        total += term * ((pole - half) / rates[i]) if near_limit else term
    return (rates[j - 1], -half) if total > constant else (pole, half)


@helper
def _take_newton_step(
    rates: Floats, weights: Floats, pole: float, t: float, near_limit: bool, constant: float
) -> float:
    """Return the next offset. t·(Σ w/(δ − μ) − 1) is concave in t, so convergence is monotone."""
    above, below = 0.0, constant
    for i in range(rates.size):
        inverse = 1 / (rates[i] - pole + t)
        near, far = t * inverse, (rates[i] - pole) * inverse
        above += weights[i] * near * near
        if near_limit:
            below += weights[i] / rates[i] * (near * near - far * (pole - 2 * t) * inverse)
        else:
            below -= weights[i] * inverse * far
    return above / below


@helper
def _solve_row(rates: Floats, weights: Floats, poles: Floats, offsets: Floats) -> None:
    """Find each root as t = δ − μ from its nearer pole δ, which keeps t's relative accuracy."""
    for i in range(1, rates.size):
        # Separating equal rates by a rounding error gives every root an interval of its own.
        minimum = rates[i - 1] + abs(rates[i - 1]) * 5e-16 + 1e-300
        rates[i] = minimum if rates[i] < minimum else rates[i]
    # Near the stability limit Σ w/δ − 1 cancels. It is then computed only once, so that every
    # root belongs to the same rounded problem, and their eigenvectors stay independent.
    slack = 1.0
    for i in range(rates.size):
        slack -= weights[i] / rates[i]
    near_limit = rates[0] > 0 and abs(slack) < _NEAR_LIMIT
    constant = slack if near_limit else 1.0
    for j in range(offsets.size):
        pole, t = _guess_root(rates, weights, j, near_limit, constant)
        for _ in range(_MAX_ITERATIONS):
            next_t = _take_newton_step(rates, weights, pole, t, near_limit, constant)
            ratio = next_t / t
            if 0 < ratio < 2:
                t = next_t
            if not 0 < ratio < 1 - 1e-12:
                break
        poles[j], offsets[j] = pole, t


@kernel
def _solve_rows(rates: Floats, weights: Floats, poles: Floats, offsets: Floats) -> None:
    for row in range(rates.shape[0]):
        _solve_row(rates[row], weights[row], poles[row], offsets[row])


def find_roots(rates: Floats, weights: Floats, count: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Solve the equation for each row of `rates` (δ) and `weights` (w).

    Returns:
        For the `count` lowest roots, the nearest pole and the offset pole − root; then the rates
        and weights that were used, which differ from those given by rounding errors.
    """
    order = np.arange(len(rates))[:, None], np.argsort(rates, kind="stable")
    weights = np.maximum(weights, _MIN_WEIGHT)
    separated, (poles, offsets) = rates[order].copy(order="C"), np.empty((2, len(rates), count))
    _solve_rows(separated, weights[order].copy(order="C"), poles, offsets)
    rates = np.empty_like(separated)
    rates[order] = separated
    return poles, offsets, rates, weights


def find_lowest_root(rates: Floats, weights: Floats) -> Floats:
    """Return the lowest root for each row of `rates` and `weights`."""
    poles, offsets, _, _ = find_roots(rates, weights, 1)
    return poles[:, 0] - offsets[:, 0]
