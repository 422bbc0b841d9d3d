"""Decompose Λ^½W = U·diag(√x)·Qᵀ. The x are the features' eigenvalues, and Uᵀt is their target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.levels import Eigenvectors, EmbeddedModes

# Limits on λ₁/λ_d. Up to the first, the Gram matrix gives six digits of each x, in a third of the
# time that an SVD takes. Beyond the second, not even an SVD gives six digits.
_GRAM_RANGE, SVD_RANGE = 1e8, 1e20


def draw_feature_matrix(rows: int, d: int, key: Any) -> Floats:
    """Draw W, with shape `(rows, d)` and independent N(0, 1/d) entries."""
    matrix: Floats = create_generator(["features", key, d]).standard_normal((rows, d))
    matrix /= np.sqrt(d)
    return matrix


def compute_random_feature_modes(
    values: Floats, targets: Sequence[Floats], d: int, key: Any
) -> list[EmbeddedModes]:
    """Return the modes of `d` features of the spectrum `values`, for each target t = √λ ∘ c."""
    matrix = draw_feature_matrix(values.size, d, key)
    matrix *= np.sqrt(values)[:, None]
    if values[0] < _GRAM_RANGE * values[d]:
        modes, right = np.linalg.eigh(matrix.T @ matrix)
        modes, right = modes[::-1].copy(), right[:, ::-1]
        vectors = np.ascontiguousarray(right / np.sqrt(modes))
    else:
        matrix, singular, right = np.linalg.svd(matrix, full_matrices=False)
        modes, right, vectors = singular**2, right.T, np.eye(d)
    embedded = []
    for target in targets:  # U is matrix @ vectors
        along, residual = np.zeros(d), target
        for _ in range(2):  # the second pass removes what rounding left of the first
            correction = (residual @ matrix) @ vectors
            along, residual = along + correction, residual - matrix @ (vectors @ correction)
        eigenvectors = Eigenvectors(right, np.where(along < 0, -1.0, 1.0))
        error = float(residual @ residual) / 2
        embedded.append(EmbeddedModes(modes, np.ones(d), along**2, error, eigenvectors))
    return embedded
