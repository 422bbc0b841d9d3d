"""The limit of stability of SGD on a table's own rows, whose fourth moments are not Gaussian.

With gains Γᵢⱼ from noise to the stationary covariance of modes i and j, and whitened rows z, the
limit is where  y ↦ (zₐᵀ [Γ/(1 + Γ) ∘ Σ_b y_b z_b z_bᵀ/n] zₐ)ₐ  has the top eigenvalue 1.
"""

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.sparse.linalg import LinearOperator, eigsh

from sgdsweep.arrays import Floats, Singles
from sgdsweep.methods.cell import Method
from sgdsweep.theory.stability.stationary import compute_cross_gains, compute_noiseless_limit

_TOLERANCE = 1e-6  # it converges quadratically, so the error after that is its square
_LANCZOS_VECTORS = 5
_MIN_RELATIVE_WEIGHT = 1e-15  # of the largest weight; far smaller ones would be denormal, and slow


def _compute_moments(rows: Floats | Singles, y: Floats | Singles) -> Floats:
    """Return Σ y z zᵀ/n, as a difference of two Gram matrices, which take half the work."""
    scaled = rows * np.sqrt(np.abs(y) / len(rows))[:, None]
    plus, minus = scaled[y > 0], scaled[y < 0]
    moments: Floats = plus.T @ plus - minus.T @ minus
    return moments


def compute_row_limit(rows: Floats, values: Floats, batch: int, method: Method) -> float:
    """Return the largest stable η for whitened `rows`, whose columns have eigenvalues `values`."""

    row_count, ceiling = len(rows), compute_noiseless_limit(float(values[0]), method) * (1 - 1e-14)
    single_rows = rows.astype(np.float32)

    def compute_weights(eta: float) -> Floats:
        gains = compute_cross_gains(values, eta, method) / batch
        return gains / (1 + gains)

    def find_top_eigenvector(eta: float, start: Floats) -> Floats:
        """Use single precision, which is twice as fast. The bound has the square of its error."""
        weights = compute_weights(eta).astype(np.float32)
        weights[weights <= _MIN_RELATIVE_WEIGHT * weights.max()] = 0

        def apply(y: Floats) -> Floats:
            matrix = weights * _compute_moments(single_rows, y.ravel().astype(np.float32))
            forms: Floats = np.einsum("ai,ai->a", single_rows @ matrix, single_rows)
            return forms.astype(np.float64)

        operator = LinearOperator((row_count, row_count), apply, dtype=float)
        if row_count <= _LANCZOS_VECTORS:
            return np.linalg.eigh(operator @ np.eye(row_count))[1][:, -1]
        vector: Floats = eigsh(operator, 1, which="LA", v0=start, ncv=_LANCZOS_VECTORS, tol=1e-6)[1]
        return vector[:, 0]

    def find_upper_bound(y: Floats) -> float:
        """Return the η at which the Rayleigh quotient of `y` is 1, which is at least the limit."""
        squares = _compute_moments(rows, y) ** 2 * row_count / (y @ y)

        def compute_log_quotient(log_eta: float) -> float:
            return float(np.log(np.sum(compute_weights(np.exp(log_eta)) * squares)))

        top = np.log(ceiling)
        if compute_log_quotient(top) <= 0:
            return ceiling
        return float(np.exp(brentq(compute_log_quotient, top - 60, top, xtol=1e-13)))

    y = np.einsum("ai,ai->a", rows * values, rows)
    eta, previous_eta = find_upper_bound(y), np.inf
    while eta < previous_eta * (1 - _TOLERANCE):
        y = find_top_eigenvector(eta, y)
        eta, previous_eta = find_upper_bound(y), eta
    return float(f"{eta:.10g}")  # so that trials do not depend on the solver's last bits
