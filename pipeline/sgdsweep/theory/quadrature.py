"""Replace a spectrum by a few levels that give the same curves.

Every curve is a sum over eigenvalues of functions like e^(−τλ). On panels that shrink fourfold
towards the ends of the spectrum, a Gauss quadrature integrates these to 1e-11 for every τ at once.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from sgdsweep.arrays import Floats
from sgdsweep.problem.levels import Levels, compress_with_weights

_MIN_NODE_COUNT = 12  # in a panel; up to three times as many where the signal is not uniform
_MAX_PANEL_EXPONENT = 8.0  # the largest τ × width that one panel resolves
_INTERPOLATION_NODE_COUNT = 16  # in a panel
_SMALL_STEP = 0.25  # ηλ
_COARSEST_RATIO = 64.0
_MIN_REFINED_LEVELS = 256  # fewer levels are solved directly
_MIN_COMPRESSED_LEVELS = 4096  # a spectrum with fewer levels is its own general quadrature

_quadratures: weakref.WeakKeyDictionary[Levels, dict[object, Levels]] = weakref.WeakKeyDictionary()


def get_general_quadrature(levels: Levels) -> Levels:
    """Return a quadrature for any time and step size. It is the only pass over a large spectrum."""
    is_small = levels.values.size <= _MIN_COMPRESSED_LEVELS
    return levels if is_small else _get_cached_quadrature(levels, None)


def get_quadrature(levels: Levels, eta: float, updates: int, *, is_flow: bool = False) -> Levels:
    """Return a quadrature for `updates` updates of a step size up to `eta`.

    Short runs need few panels. In continuous time (`is_flow`) the top of the spectrum decays
    fastest, but under large discrete steps it may be the slowest.
    """
    if levels.values.size <= _MIN_NODE_COUNT:
        return levels
    depth = _choose_depth(levels.values, eta, updates, is_flow)
    return _get_cached_quadrature(get_general_quadrature(levels), depth)


def _choose_depth(values: Floats, eta: float, updates: int, is_flow: bool) -> int | None:
    if not is_flow and eta * values[0] >= _SMALL_STEP:
        return None
    panel_count = 2 * eta * updates * (values[0] - values[-1]) / _MAX_PANEL_EXPONENT
    return math.ceil(math.log(max(panel_count, 1.0), 4))


def interpolate_masses(
    values: Floats, masses: Floats, eta: float, updates: int
) -> tuple[Floats, Floats]:
    """Return fewer nodes and masses, with the same Σ f(λ)·mass for every curve f of such a run.

    Unlike a quadrature, the nodes do not depend on the masses, so that they serve many at once.

    Args:
        values: Positive eigenvalues, descending.
        masses: An array with a row for each of `values`.
        eta: The run's largest step size.
        updates: The run's update count.
    """
    starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    values, masses, nodes, parts = values[starts], np.add.reduceat(masses, starts), [], []
    points = chebpts1(_INTERPOLATION_NODE_COUNT)[::-1]
    for panel in _split_panels(values, _choose_depth(values, eta, updates, False), 4.0):
        x, part = values[panel], masses[panel]
        if x.size > points.size:
            middle, radius = (x[0] + x[-1]) / 2, (x[0] - x[-1]) / 2
            moments = chebvander((x - middle) / radius, points.size - 1).T @ part
            x = middle + radius * points
            part = np.linalg.solve(chebvander(points, points.size - 1).T, moments)
        nodes.append(x)
        parts.append(part)
    return np.concatenate(nodes), np.concatenate(parts)


def iter_refined_quadratures(levels: Levels) -> Iterator[Levels]:
    """Yield quadratures with successively narrower panels, and finally `levels` itself."""
    ratio, nodes = _COARSEST_RATIO, 0
    while levels.values.size > _MIN_REFINED_LEVELS:
        quadrature = _get_cached_quadrature(levels, None, ratio)
        if 3 * quadrature.values.size > levels.values.size or quadrature.values.size <= nodes:
            break
        yield quadrature
        ratio, nodes = math.sqrt(ratio), quadrature.values.size
    yield levels


def _get_cached_quadrature(levels: Levels, depth: int | None, ratio: float = 4.0) -> Levels:
    quadratures = _quadratures.setdefault(levels, {})
    if (depth, ratio) not in quadratures:
        compress = functools.partial(_compress_levels, depth=depth, ratio=ratio)
        quadratures[depth, ratio] = compress_with_weights(levels, compress)
    return quadratures[depth, ratio]


def _split_panels(values: Floats, depth: int | None, ratio: float) -> list[slice]:
    """Return `depth` panels that shrink by `ratio` towards the lower end; for None, both ends."""
    top, bottom = values[0], values[-1]
    if depth is None:
        distances = (top - bottom) / 2 * (1 / ratio) ** np.arange(round(200 / math.log(ratio, 4)))
        edges = np.append(bottom + distances, top - distances)
    else:
        edges = bottom + (top - bottom) * (1 / ratio) ** np.arange(1, depth + 1)
    cuts = np.unique(np.append(np.searchsorted(-values, -edges), [0, values.size]))
    return [slice(*ends) for ends in itertools.pairwise(cuts)]


def _compress_levels(levels: Levels, depth: int | None, ratio: float) -> Levels:
    rows = np.array([levels.values, levels.counts, levels.signal])
    panels = _split_panels(levels.values, depth, ratio)
    quadrature = np.hstack([_compress_panel(rows[:, panel]) for panel in panels])
    nodes, counts, signal = quadrature[:, np.argsort(-quadrature[0], kind="stable")].copy(order="C")
    return Levels(nodes, counts, signal, levels.null_signal)


def _sum_products(x: Floats, y: Floats) -> float:
    return float(np.einsum("i,i", x, y))  # not BLAS, whose rounding depends on its thread count


def _compress_panel(rows: Floats) -> Floats:
    """Return fewer columns that replace one panel's `rows` of values, counts and signal."""
    values, counts, signal = rows
    if values.size <= _MIN_NODE_COUNT:
        return rows
    share, scale = counts / counts.sum(), np.abs(signal).sum()
    # A level with much of the signal and almost no weight is invisible to the Gauss quadrature.
    is_outlier = np.abs(signal) > scale * np.maximum(0.01, 1e4 * share)
    if is_outlier.any():
        return np.hstack([rows[:, is_outlier], _compress_panel(rows.compress(~is_outlier, axis=1))])
    is_uniform = np.abs(signal - share * signal.sum()).sum() <= 1e-13 * scale
    ratios = np.abs(signal / share)
    nodes = _MIN_NODE_COUNT * (1 if is_uniform else 2 if ratios.max() < 100 * ratios.min() else 3)
    if values.size <= nodes or values[0] == values[-1]:
        return rows

    # Lanczos from the root of the counts. The signal's moments then interpolate it to the nodes.
    x = (values - values[-1]) / (values[0] - values[-1])
    vector, previous = np.sqrt(share), np.zeros_like(x)
    density = signal / vector
    jacobi, moments, length = np.zeros((nodes + 1, nodes + 1)), np.zeros(nodes), 0.0
    for j in range(nodes):
        moments[j] = _sum_products(density, vector)
        residual = x * vector - length * previous
        jacobi[j, j] = _sum_products(residual, vector)
        residual -= jacobi[j, j] * vector
        jacobi[j + 1, j] = length = math.sqrt(_sum_products(residual, residual))
        if length < 1e-13:  # the panel holds fewer distinct values than nodes
            nodes = j + 1
            break
        previous, vector = vector, residual / length
    points, basis = np.linalg.eigh(jacobi[:nodes, :nodes])
    weights = np.maximum(basis[0] ** 2, 1e-200)
    points = values[-1] + (values[0] - values[-1]) * np.clip(points, 0, 1)
    signal = signal.sum() * weights if is_uniform else basis[0] * (moments[:nodes] @ basis)
    return np.array([points, counts.sum() * weights, signal])
