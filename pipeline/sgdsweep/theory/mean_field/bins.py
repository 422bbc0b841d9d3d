"""The modes that a mean field is solved on, merged into bins of nearly equal properties."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.problem.frames import Frame
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import pad_to_lanes
from sgdsweep.theory.mean_field.gains import compute_arcsine_part

# The widths of a bin, in the logarithm of the eigenvalue and in that of each other property.
_VALUE_WIDTH, _PROPERTY_WIDTH = 0.05, 0.3
# `eigh` is three times as fast as an SVD, but loses as many digits as the condition number has.
_MAX_GRAM_CONDITION = 1e10
_EMPTY = np.empty(0)


class Bins(NamedTuple):
    """Each bin's properties in whitened units, padded to whole vectors with bins of count 0."""

    values: Floats
    counts: Floats
    targets: Floats  # √(Σt²)
    # The rest is for optimizers that scale each coordinate.
    noises: Floats  # the variance of the scaled gradient's noise
    signal_weights: Floats  # of each mode in the signal that all coordinates share; or empty
    scales: Floats  # the standard deviation of a coordinate's feature


def assign_bins(
    values: Floats,
    properties: Sequence[Floats] = (),
    value_width: float = _VALUE_WIDTH,
    width: float = _PROPERTY_WIDTH,
) -> Ints:
    """Return each mode's bin index. Bins are in descending order of `values`."""
    keys = [np.log(array + 1e-300) // width for array in properties]
    indices: Ints = np.unique([-np.log(values) // value_width, *keys], False, True, axis=1)[1]
    return indices.ravel()


def _merge_modes(modes: Bins, *properties: Floats) -> Bins:
    """Merge the modes that agree in their value and in `properties`. `targets` holds Σt² here."""
    indices = assign_bins(modes.values, properties)
    counts = np.bincount(indices, modes.counts)
    means = (np.bincount(indices, modes.counts * x) / counts if x.size else x for x in modes)
    targets = np.sqrt(np.bincount(indices, modes.targets))
    return Bins(*map(pad_to_lanes, Bins(*means)._replace(counts=counts, targets=targets)))


@functools.lru_cache(maxsize=8)
def bin_levels(problem: Problem) -> Bins:
    """Return the bins for a method that is invariant under rotations."""
    values, counts, signal = problem.levels.values, problem.levels.counts, problem.levels.signal
    return _merge_modes(Bins(values, counts, values * signal, values, _EMPTY, _EMPTY))


@functools.lru_cache(maxsize=8)
def bin_coordinates(problem: Problem) -> Bins:
    """Return the bins for an optimizer that scales each coordinate of the eigenbasis.

    It divides a coordinate's gradient by √λ, which leaves the curvature √λ.
    """
    values, signal = problem.expand_levels()
    roots, ones = np.sqrt(values), np.ones(values.size)
    return _merge_modes(Bins(roots, ones, values * signal**2, roots, _EMPTY, roots), signal**2)


def _decompose_gram_matrix(factor: Floats) -> tuple[Floats, Floats]:
    """Return the nonzero eigenvalues of `factor`ᵀ·`factor`, and their eigenvectors as rows."""
    if factor.shape[0] == factor.shape[1]:
        values, vectors = np.linalg.eigh(factor.T @ factor)
        if values[-1] < _MAX_GRAM_CONDITION * values[0]:
            return values, vectors.T
    _, singular, vectors = np.linalg.svd(factor, full_matrices=False)
    return singular**2, vectors


def _decompose_scaled_covariance(frame: Frame) -> tuple[Floats, Floats, Floats, Floats, float]:
    """Decompose D^−¼ K D^−¼, where D is the diagonal of the covariance K.

    Returns:
        The eigenvalues, the eigenvectors times D^¼, each mode's noise under the arcsine law, its
        signal weight, and the median standard deviation of a feature.
    """
    factor = frame.factor
    diagonal = np.einsum("ij,ij->j", factor, factor)
    is_used = diagonal > 1e-20 * diagonal.max()  # a constant column of a table has no gradient
    scaling = np.where(is_used, diagonal, np.inf) ** -0.25
    values, vectors = _decompose_gram_matrix(factor * scaling)
    normalized, rescaled = factor * scaling**2, vectors * diagonal**0.25
    correlations = compute_arcsine_part((normalized.T @ normalized).clip(-1, 1))
    noises = np.einsum("ji,ji->j", rescaled @ correlations, rescaled)
    weights = values * (vectors**2 @ scaling**2) / is_used.sum()
    return values, rescaled, noises, weights, float(np.sqrt(np.median(diagonal[is_used])))


@functools.lru_cache(maxsize=8)
def bin_dense_covariance(problem: Problem, frame: Frame, omega: float) -> Bins:
    """Return the bins for an optimizer that scales each coordinate of a dense covariance.

    The share `omega` of the noise keeps its correlations, and the rest follows the arcsine law.
    """
    decomposition = frame.get_derived(_decompose_scaled_covariance)
    values, vectors, arcsine_noises, weights, scale = decomposition
    if problem.has_random_signal:
        squares = values * np.sum((vectors @ frame.eigenvectors) ** 2, axis=1) / problem.d
        squares *= problem.signal_scale**2
    else:
        squares = values * (vectors @ (frame.eigenvectors @ problem.expand_levels()[1])) ** 2
    noises, ones = omega * values + (1 - omega) * arcsine_noises, np.ones(values.size)
    return _merge_modes(Bins(values, ones, squares, noises, weights, scale * ones), noises, weights)
