"""The stationary state of a method with constant coefficients, in closed form.

Each mode is a linear filter of its gradient noise. With z = (1 + s)/(1 − s), its transfer function
is η(n₁s + n₀)(1 − s)/(q₂s² + q₁s + q₀), and the variance is a tabulated integral, in which
nothing cancels however small ηλ is.
"""

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Method
from sgdsweep.problem.levels import Levels
from sgdsweep.theory.quadrature import get_general_quadrature

# At the limit itself, the share that is fed back may round to just below 1.
STABILITY_MARGIN = 1 - 1e-12


def _make_filter(
    values: Floats, eta: Floats | float, method: Method
) -> tuple[float, float, Floats, Floats, Floats]:
    """Return n₀, n₁, q₀, q₁ and q₂ for each of the eigenvalues `values`."""
    beta, _, a, b = method.compute_coefficients()
    h = eta * (values + method.weight_decay)
    n0, n1 = a * (1 - beta) + b, a * (1 + beta) + b
    return n0, n1, h * n0, 2 * (1 - beta + h * a * beta), 2 * (1 + beta) - h * n1


def compute_noiseless_limit(largest: float, method: Method) -> float:
    """Return the η at which gradient descent stops converging on the eigenvalue `largest`."""
    beta, _, a, b = method.compute_coefficients()
    return float(2 * (1 + beta) / ((a * (1 + beta) + b) * (largest + method.weight_decay)))


def compute_cross_gains(values: Floats, eta: float, method: Method) -> Floats:
    """Return E vᵢvⱼ for each pair of modes, if their gradients share one noise of variance λ."""
    n0, n1, q0, q1, q2 = _make_filter(values, eta, method)
    damping, stiffness, scale = q1 / q2, q0 / q2, eta * values / q2
    damping_sums, mixed = np.add.outer(damping, damping), np.outer(damping, stiffness)
    mixed = mixed + mixed.T
    differences = np.subtract.outer(stiffness, stiffness)
    gains: Floats = 2 * np.outer(scale, scale) * (n0**2 * damping_sums + n1**2 * mixed)
    gains /= differences**2 + damping_sums * mixed
    return gains


def _compute_gains(
    values: Floats, eta: Floats | float, method: Method, weight: float = 1.0
) -> Floats:
    """Return the diagonal of the cross gains, for an average with `weight` on the new iterate."""
    n0, n1, q0, q1, q2 = _make_filter(values, eta, method)
    # The average multiplies the filter by weight·(1 + s)/(complement·s + weight).
    complement = 2 - weight
    a3, a2 = q2 * complement, q1 * complement + q2 * weight
    a1, a0 = q0 * complement + q1 * weight, q0 * weight
    integral = (n1**2 * a1 / a3 + n0**2 + n1**2 + n0**2 * a2 / a0) / (a1 * a2 - a0 * a3)
    gains: Floats = (eta * values * weight) ** 2 * integral
    return gains


def compute_feedback(
    levels: Levels, eta: Floats, noise: tuple[float, float], method: Method
) -> Floats:
    """Return the share m of s² that a stationary state feeds back, for each row of `eta`.

    It is +inf where one mode is unstable by itself. `noise` is the batch size and κ.
    """
    (batch, kappa), quadrature, largest = noise, get_general_quadrature(levels), levels.values[0]
    gains = _compute_gains(np.append(quadrature.values, largest), eta, method) / batch
    shares = quadrature.counts * gains[:, :-1] / (1 - kappa * gains[:, :-1])
    is_stable = eta < STABILITY_MARGIN * compute_noiseless_limit(largest, method)
    is_stable &= kappa * gains[:, -1:] < 1
    return np.where(is_stable, shares.sum(axis=1, keepdims=True), np.inf)


def compute_floor(
    levels: Levels, eta: Floats, sigma: Floats, noise: tuple[float, float], method: Method
) -> Floats:
    """Return the limit of the mean risk for each row of `eta` and `sigma`; +inf if unstable."""
    (batch, kappa), decay = noise, method.weight_decay
    if np.isnan(kappa):
        return np.full(len(eta), np.nan)
    share, quadrature = compute_feedback(levels, eta, noise, method), get_general_quadrature(levels)
    bias = quadrature.values * quadrature.signal * (decay / (quadrature.values + decay)) ** 2
    gains = _compute_gains(quadrature.values, eta, method) / batch
    amplification = 1 / (1 - kappa * gains)  # of a mode's mean square, by its own noise
    variance = (sigma**2 + (bias * amplification).sum(axis=1, keepdims=True)) / (1 - share)
    inflow = amplification * (kappa * bias + quadrature.counts * variance) / batch
    weight = method.average.compute_weight(0, 0)
    average_gains = _compute_gains(quadrature.values, eta, method, weight)
    floors = ((bias + average_gains * inflow) * quadrature.risk_weights).sum(axis=1)
    return np.where(share[:, 0] < STABILITY_MARGIN, floors, np.inf)
