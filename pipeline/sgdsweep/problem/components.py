"""The principal components of a table, and the least-squares fit along them."""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.lapack import dgejsv

from sgdsweep.arrays import Bools, Floats, Ints

_EPS = float(np.finfo(np.float64).eps)
_ROUNDING_ULPS = 32  # covers a sum of many shares, or a number printed with 15 digits
_MAX_VARIANCE_RATIO = 1e6  # between two columns; above it, `eigh` may lose small eigenvalues
_MIN_EIGENVALUE_RATIO = 1e-10  # at this fraction of the largest, `eigh` still gives six digits


class PrincipalComponents(NamedTuple):
    eigenvalues: Floats  # of the covariance with divisor n, largest first
    vectors: Floats  # the eigenvectors, as columns
    whitening: Floats  # `centred @ whitening` has unit variance along each eigenvector
    signal: Floats | None  # the fit along the eigenvectors, with one column for each of K targets
    is_unevenly_scaled: bool


def compute_principal_components(table: Floats, targets: Floats | None) -> PrincipalComponents:
    """Decompose the covariance of the columns of `table`, and fit the centred `targets`.

    An eigenvalue is 0 only if the columns are linearly dependent, whatever their units.
    """
    centred = table - table.mean(axis=0)
    covariance = centred.T @ centred / len(table)
    values, vectors = np.linalg.eigh(covariance)
    values, vectors = values[::-1].copy(), vectors[:, ::-1]
    if accurate := _decompose_uneven(covariance, values, find_varying_columns(table)):
        values, vectors, whitening = accurate
    else:
        vectors = vectors * get_canonical_signs(vectors)
        values[values < values.size * _EPS * values[0]] = 0.0
        whitening = vectors * _invert_roots(values)
    signal = None
    if targets is not None:
        signal = ((targets.T @ centred / len(table)) @ whitening * _invert_roots(values)).T
    return PrincipalComponents(values, vectors, whitening, signal, bool(accurate))


def _invert_roots(values: Floats) -> Floats:
    return 1 / np.sqrt(np.where(values > 0, values, np.inf))


def _decompose_uneven(
    covariance: Floats, values: Floats, varies: Bools
) -> tuple[Floats, Floats, Floats] | None:
    """Return eigenvalues, eigenvectors and whitening, or None if `values` are accurate enough."""
    deviations = np.sqrt(covariance.diagonal()[varies])[:, None]
    if not varies.any() or deviations.max() ** 2 <= _MAX_VARIANCE_RATIO * deviations.min() ** 2:
        return None
    shares, axes = np.linalg.eigh(covariance[np.ix_(varies, varies)] / (deviations * deviations.T))
    is_positive = shares > values.size * _EPS * shares[-1]
    axes, roots, rank = axes[:, is_positive], np.sqrt(shares[is_positive]), int(is_positive.sum())
    if values[rank - 1] >= _MIN_EIGENVALUE_RATIO * values[0]:
        return None
    # Jacobi's SVD with row pivoting (joba = 2) is accurate relative to each singular value.
    singular, left, right, scales, *_ = dgejsv(deviations * axes * roots, joba=2, jobp=1)
    vectors, whitening = np.zeros((2, *covariance.shape))
    vectors[varies, :rank] = left * get_canonical_signs(left)
    vectors[:, rank:] = np.linalg.qr(vectors[:, :rank], mode="complete")[0][:, rank:]
    whitening[varies, :rank] = axes / roots / deviations @ (right * get_canonical_signs(left))
    values = np.pad((singular * (scales[0] / scales[1])) ** 2, (0, values.size - rank))
    return values, vectors, whitening


def find_varying_columns(table: Floats) -> Bools:
    """Return a mask of the columns whose range exceeds the rounding error of their values."""
    low, high = table.min(axis=0), table.max(axis=0)
    return np.asarray(high - low > _ROUNDING_ULPS * _EPS * np.maximum(-low, high))


def get_canonical_signs(vectors: Floats) -> Floats:
    """Return the sign of each column's largest entry, as trials depend on eigenvectors' signs."""
    return np.sign(
        vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])], dtype=float
    )


def check_nonnegative(values: Floats, stored: Floats, row_numbers: Ints | None = None) -> None:
    """Refuse eigenvalues below an eigensolver's rounding error, at the precision of `stored`."""
    sample = stored.ravel()[:1000].clip(-1e38, 1e38)
    is_single = all(x == np.float32(x) or x == float(f"{x:.9g}") for x in sample)
    eps = float(np.finfo(np.float32).eps) if is_single else _EPS
    for row in np.flatnonzero(values < -max(min(values.size * eps, 1e-5) * values.max(), 0.0))[:1]:
        subject = "it" if row_numbers is None else f"row {row_numbers[row]}"
        raise ValueError(f"{subject} has the negative eigenvalue {values[row]:g}")
