"""Mean curves of plain SGD at a constant step, in closed form at any update.

One update changes the mean squares ρ by −δ∘ρ + w·(Σρ + σ²). The Volterra equation is the same
system in continuous time. Either is diagonal plus rank one, and is solved by its eigenvectors.
The first axis of every array is the cell.
"""

from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.crossings import find_crossing_indices
from sgdsweep.problem.levels import Levels
from sgdsweep.theory.secular import find_roots


class Eigenmodes(NamedTuple):
    """ρ(k) = Σⱼ rightⱼ · (initialⱼ·φⱼ(k) + stationaryⱼ·(1 − φⱼ(k))), for φⱼ(k) = ±exp(k·logsⱼ)."""

    logs: Floats
    signs: Floats  # of φ(1); negative only for features with light tails
    right: Floats  # cell × mode × level: the right eigenvectors
    left: Floats  # the left eigenvectors
    initial: Floats
    stationary: Floats
    risk_weights: Floats  # of each level

    def compute_decays(self, steps: Ints) -> tuple[Floats, Floats]:
        """Return φ and 1 − φ, with shape cell × mode × step."""
        exponents = self.logs[:, :, None] * steps[:, None]
        decays, complements = np.exp(exponents), -np.expm1(exponents)
        if self.signs.min() < 0:
            negative = (self.signs < 0)[:, :, None] & (steps[:, None] % 2 == 1)
            return np.where(negative, -decays, decays), np.where(negative, 1 + decays, complements)
        return decays, complements

    def compute_curves(self, weights: Floats, steps: Ints) -> Floats:
        """Return Σᵢ weightsᵢ·ρᵢ, with shape cell × row of weights × step; +inf on overflow."""
        decays, complements = self.compute_decays(steps)
        projections = weights @ self.right.swapaxes(1, 2)
        curves = (projections * self.initial[:, None]) @ decays
        curves += (projections * self.stationary[:, None]) @ complements
        return np.where(np.isfinite(curves), np.maximum(curves, 0.0), np.inf)

    def compute_risks(self, steps: Ints) -> Floats:
        """Return the mean risk, with shape cell × step."""
        return self.compute_curves(self.risk_weights[None], steps)[:, 0]


def _log_abs_one_minus(x: Floats) -> Floats:
    return np.where(x < 0.5, np.log1p(-x), np.log(np.maximum(np.abs(1 - x), 1e-300)))


def _diagonalize(
    quadrature: Levels, rates: Floats, h: Floats, sigma: Floats, batch: float, is_discrete: bool
) -> Eigenmodes:
    """Return the modes for the diagonal decay `rates`, coupled by noise. `h` is ηλ."""
    weights = h * h * (quadrature.counts / batch)
    poles, offsets, rates, weights = find_roots(rates, weights, h.shape[1])
    left = offsets[..., None] / (rates[:, None] - poles[..., None] + offsets[..., None])
    right = left * weights[:, None]
    right /= (right * left).sum(axis=2, keepdims=True)
    roots = poles - offsets
    roots[roots == 0] = 1e-200  # exactly critical, where (1 − φ)/rate tends to k
    logs = _log_abs_one_minus(roots) if is_discrete else -roots
    signs = np.where((roots > 1) & is_discrete, -1.0, 1.0)
    initial = left @ (quadrature.values * quadrature.signal)
    stationary = sigma**2 * offsets / roots
    return Eigenmodes(logs, signs, right, left, initial, stationary, quadrature.risk_weights)


def compute_volterra_modes(
    quadrature: Levels, eta: Floats, sigma: Floats, batch: float
) -> Eigenmodes:
    """Return the modes of the Volterra equation. `eta` and `sigma` have shape cell × 1."""
    h = eta * quadrature.values
    return _diagonalize(quadrature, 2 * h, h, sigma, batch, is_discrete=False)


def compute_exact_modes(
    quadrature: Levels, eta: Floats, sigma: Floats, batch: float, kappa: float
) -> Eigenmodes:
    """Return the modes of the exact mean at finite d. An infinite `batch` is gradient descent."""
    h = eta * quadrature.values
    if batch < np.inf:
        rates = h * (2 - h * (1 + kappa / batch))
        return _diagonalize(quadrature, rates, h, sigma, batch, is_discrete=True)
    ones = np.ones_like(h)
    identity = ones[..., None] * np.eye(h.shape[1])
    initial = ones * quadrature.values * quadrature.signal
    logs = 2 * _log_abs_one_minus(h)
    return Eigenmodes(logs, ones, identity, identity, initial, 0 * ones, quadrature.risk_weights)


def find_crossings(modes: Eigenmodes, targets: Floats, last: Ints) -> tuple[Floats, Floats]:
    """Return the first update at each target, and the one from which the mean risk stays there.

    Each has the shape cell × target, and is +inf if there is none up to `last` (cell × 1).
    """
    # The mean need not be monotone, so it is sampled every 3% before the bisection.
    grid = np.exp(np.arange(0, np.log(last.max() + 1) + 0.03, 0.03)).astype(np.int64)
    grid = np.minimum(np.unique(np.append(0, grid)), last)

    def bisect(indices: Ints) -> Floats:
        ends = np.clip([indices - 1, indices], 0, grid.shape[1] - 1)
        low, high = np.take_along_axis(grid[None], ends, -1)
        while (is_open := high - low > 1).any():
            middle = (low + high) // 2
            is_below = modes.compute_risks(middle) <= targets
            low = np.where(is_open & ~is_below, middle, low)
            high = np.where(is_open & is_below, middle, high)
        return np.where(indices < grid.shape[1], high, np.inf)

    first, settled = find_crossing_indices(modes.compute_risks(grid)[:, None], targets)
    updates = bisect(first)
    return updates, updates if np.array_equal(first, settled) else bisect(settled)
