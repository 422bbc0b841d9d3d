"""Sum a function of two updates, F(end − k, k) over k, given log F on a sparse grid.

log F is taken as linear between the grid's lines, so each segment of the sum is a geometric series.
"""

import math

from sgdsweep.arrays import Floats
from sgdsweep.jit import helper, routine
from sgdsweep.simd import LANES, Vec, compute_abs, load, select_positive, splat, sum_lanes
from sgdsweep.simd_math import compute_exp_and_expm1

_LOG_ZERO = -1e300  # the logarithm of a padding term
_MIN_SLOPE = 1e-100  # so that a constant segment does not give 0/0


@helper
def _interpolate(low: float, high: float, share: float) -> float:
    """Interpolate linearly. If `share` is 0, `high` is ignored, since it may have overflowed."""
    return low + share * (high - low) if share else low


@helper
def _intersect_grid(grid: Floats, table: Floats, end: float, ks: Floats, logs: Floats) -> int:
    """Write each k at which (end − k, k) is on a line of the grid, and log F there, from index 1.

    Returns the index of the last.
    """
    row, column, last = grid.size - 1, -1, 0
    while grid[row] > end:
        row -= 1
    while row >= 0:
        k_at_row, k_at_column = end - grid[row], grid[column + 1]
        if k_at_column <= k_at_row:
            column += 1
        last += 1
        if k_at_row <= k_at_column:
            share = (k_at_row - grid[column]) / (grid[column + 1] - grid[column])
            ks[last] = k_at_row
            logs[last] = _interpolate(table[row, column], table[row, column + 1], share)
            row -= 1
        else:
            share = (k_at_row - k_at_column) / (grid[row + 1] - grid[row])
            ks[last] = k_at_column
            logs[last] = _interpolate(table[row, column], table[row + 1, column], share)
    return last


@helper
def _sum_geometric_series(before: Vec, after: Vec, count: Vec, peak: float) -> Vec:
    """Return the sum of the `count` terms after exp(before) up to exp(after), over exp(peak)."""
    slope = (after - before) / count
    largest = compute_exp_and_expm1(select_positive(slope, after, before + slope) - peak)[0]
    decrement = -_MIN_SLOPE - compute_abs(slope)
    total = largest * compute_exp_and_expm1(decrement * count)[1]
    return total / compute_exp_and_expm1(decrement)[1]


@routine
def sum_antidiagonal(grid: Floats, table: Floats, end: float, ks: Floats, logs: Floats) -> float:
    """Return log Σₖ F(end − k, k), where `table` holds log F on `grid` × `grid`.

    `end` has to be below the grid's last point. `ks` and `logs` are scratch arrays.
    """
    last = _intersect_grid(grid, table, end, ks, logs)
    ks[0], logs[0], peak = -1.0, logs[1], logs[1]
    for i in range(2, last + 1):
        peak = max(peak, logs[i])
    for i in range(1, LANES):
        ks[last + i], logs[last + i] = end + i, _LOG_ZERO
    sums = splat(0.0)
    for i in range(0, last, LANES):
        count = load(ks, i + 1) - load(ks, i)
        sums = sums + _sum_geometric_series(load(logs, i), load(logs, i + 1), count, peak)
    return float(peak + math.log(sum_lanes(sums)))
