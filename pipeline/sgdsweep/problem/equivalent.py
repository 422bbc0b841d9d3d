"""The deterministic equivalent of random features.

Follow ζ = u + iy along real u, where y solves Σ λ²/|λ − ζ|² = d if it can, and is 0 in a gap. Then

    x = Re ζ·(1 + Σ λ/(ζ − λ)/d)

is an eigenvalue of the features, the number N of larger ones has a closed form, and the target's
square along one of them is Σ λt²/|λ − ζ|² over Σ λ/|λ − ζ|². These are tabulated, and
integrated between integer values of N.

Both Newton iterations are written out. With a power law at d = 10⁴, a whole problem takes 0.03 s.
SciPy's elementwise `find_root` takes 0.12 s for the roots y alone, where the loop takes 0.007 s,
and importing `scipy.optimize` takes 0.4 s.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.levels import EmbeddedModes, Levels, bin_levels

# Bins of the ambient spectrum, whose width in log λ enters the curves only squared.
_MIN_BIN_COUNT, _MAX_BIN_WIDTH = 300, 0.05
TABLE_ERROR = 0.005  # bounds what those bins and the table's steps change in a mean risk
_RESOLUTION = 1e-3  # of a step of the table: its relative change of N times that of x
_MAX_GROUP_COUNT = 20_000  # where the caller bins them anyway
# To estimate the error of cutting at integer N, the modes at each end are also subdivided.
_REFINED_MODE_COUNT, _REFINEMENT = 100, 16
_BLOCK_POINTS = 128  # points of the table at a time, whose arrays fit the cache


def _solve_kappa(levels: Levels, d: int) -> float:
    """Return κ₀ with Σ λ/(λ + κ₀) = d. The sum is convex, so Newton's method converges from 0."""
    kappa = 0.0
    while True:
        shares = levels.values / (levels.values + kappa)
        step = (levels.counts @ shares - d) / (levels.counts @ (shares * shares / levels.values))
        kappa += float(step)
        if step <= 1e-13 * kappa:
            return kappa


def _evaluate_curve(u: Floats, spectrum: Levels, targets: Floats, d: int) -> Floats:
    """Return the rows y, N, x and each target's square, with one column for each of `u`."""
    values, counts = spectrum.values, spectrum.counts
    offsets = u[:, None] - values
    squares, weights = offsets * offsets, counts * values * values / d
    # 1/Σ is concave in y², so Newton's method converges upwards from the root of any single term.
    y_squared = np.maximum((weights - squares).max(axis=1), 0.0)
    active = np.arange(u.size)
    while active.size:
        inverse = 1 / (squares[active] + y_squared[active, None])
        total = inverse @ weights
        step = np.maximum(total * (total - 1) / ((inverse * inverse) @ weights), 0.0)
        y_squared[active] += step
        active = active[step > 1e-7 * y_squared[active]]
    y, inverse = np.sqrt(y_squared), 1 / (squares + y_squared[:, None])
    density = inverse @ (counts * values)
    # The angles are those of 1 − λ/ζ.
    angles = np.arctan2(y[:, None] * values, u[:, None] * offsets + y_squared[:, None])
    larger = (angles @ counts - y * density + d * np.arctan2(y, u)) / np.pi
    x = (u * u + y_squared) * density / d + u * (1 - inverse @ weights)
    return np.vstack([y, larger, x, [inverse @ (values * row) / density for row in targets]])


def _tabulate_curve(spectrum: Levels, targets: Floats, d: int, kappa: float) -> Floats:
    """Tabulate from the largest x to the smallest, bisecting until every edge is resolved."""

    def evaluate_points(u: Floats) -> Floats:
        blocks = np.array_split(u, u.size // _BLOCK_POINTS + 1)
        return np.hstack([_evaluate_curve(block, spectrum, targets, d) for block in blocks])

    values = spectrum.values
    top = values[0] + 1.01 * np.sqrt(spectrum.counts @ values**2 / d)
    points = [-kappa * (1 - 1e-9), top], values, np.sqrt(values[1:] * values[:-1])
    u = np.unique(np.concatenate(points))[::-1]
    table = evaluate_points(u)
    while True:
        larger, x = table[1], np.maximum(table[2], 1e-300)
        end_distance = np.minimum(larger[:-1], d - larger[1:]).clip(min=1.0)
        change = (np.diff(larger) / end_distance).clip(max=1.0)
        change *= np.abs(np.diff(np.log(x))).clip(max=1.0)
        coarse = np.flatnonzero((change > _RESOLUTION) & (u[:-1] - u[1:] > 1e-12 * np.abs(u[1:])))
        if not coarse.size:
            return table
        middles = (u[coarse] + u[coarse + 1]) / 2
        u = np.insert(u, coarse + 1, middles)
        table = np.insert(table, coarse + 1, evaluate_points(middles), axis=1)


def _get_endpoint_values(table: Floats) -> tuple[Floats, Floats]:
    """Return rows 2 and later of `table`, at the left and the right end of each interval.

    Those rows hold the eigenvalue x and each signal's squared coordinate; row 0 is zero in a gap of
    the spectrum. There they describe no eigenvalue, and may be larger by many orders, so an
    interval that reaches into a gap takes the values of its other end.
    """
    in_gap, starts, ends = table[0] == 0, table[2:, :-1], table[2:, 1:]
    return np.where(in_gap[:-1], ends, starts), np.where(in_gap[1:], starts, ends)


def _integrate_rows(larger: Floats, steps: tuple[Floats, Floats], cuts: Floats) -> Floats:
    """Integrate each row over N between consecutive `cuts`. Rows are linear in each interval."""
    points = np.unique(np.append(larger, cuts))
    middles = (points[1:] + points[:-1]) / 2
    step = np.searchsorted(larger, points[:-1], side="right") - 1
    share = (middles - larger[step]) / np.diff(larger)[step]
    values = steps[0][:, step] * (1 - share) + steps[1][:, step] * share
    firsts = np.searchsorted(points, cuts[:-1])
    sums: Floats = np.add.reduceat(values * np.diff(points), firsts, axis=1)
    return sums


def _choose_boundaries(d: int, *, lists_every_mode: bool) -> Floats:
    if lists_every_mode or d <= _MAX_GROUP_COUNT:
        return np.arange(d + 1.0)
    ends = np.geomspace(1, d / 2, _MAX_GROUP_COUNT // 2).round()
    return np.unique(np.concatenate([[0, d], ends, d - ends]))


def compute_equivalent_modes(
    ambient: Sequence[Levels], d: int, *, lists_every_mode: bool
) -> list[EmbeddedModes]:
    """Return the modes of `d` features, for each signal's `ambient` levels.

    Without `lists_every_mode`, the interior eigenvalues of a large d come in narrow groups.
    """
    levels = ambient[0]
    log_range = math.log(levels.values[0] / levels.values[-1])
    count = max(_MIN_BIN_COUNT, math.ceil(log_range / _MAX_BIN_WIDTH))
    bins = [bin_levels(replace(each, null_signal=0.0), count, keep_risk=True) for each in ambient]
    targets = np.array([each.values * each.signal for each in bins])
    table = _tabulate_curve(bins[0], targets, d, _solve_kappa(bins[0], d))
    larger, steps = np.maximum.accumulate(table[1].clip(0, d)), _get_endpoint_values(table)
    larger[[0, -1]] = 0, d
    kappa = _solve_kappa(levels, d)
    learnable, lost = levels.values / (levels.values + kappa), kappa / (levels.values + kappa)

    def cut_modes(cuts: Floats) -> Iterator[EmbeddedModes]:
        """Rescale to the exact totals, which removes most of the table's error."""
        (values, *rows), counts = _integrate_rows(larger, steps, cuts), np.diff(cuts)
        values = np.minimum.accumulate(values * (levels.trace / values.sum()) / counts)
        for signal_levels, row in zip(ambient, rows, strict=True):
            squares = signal_levels.values * signal_levels.signal
            scale = squares @ learnable / row.sum() if squares.any() else 0.0
            yield EmbeddedModes(values, counts, row * scale, float(squares @ lost) / 2)

    cuts = _choose_boundaries(d, lists_every_mode=lists_every_mode)
    parts = np.arange(0, min(d, _REFINED_MODE_COUNT), 1 / _REFINEMENT)
    finer = np.unique(
        np.concatenate([_choose_boundaries(d, lists_every_mode=False), parts, d - parts])
    )
    return [
        modes._replace(refined=refined, error_bound=TABLE_ERROR)
        for modes, refined in zip(cut_modes(cuts), cut_modes(finer), strict=True)
    ]
