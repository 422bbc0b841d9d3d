"""The kernel for plain SGD at B = 1 on a training set. It takes the rows in pairs.

An update adds a multiple of its row x to the error u, so the next row's u·x′ changes by that
multiple of x·x′. One pass over u therefore applies the two updates of a pair, and finds the three
dot products that decide those of the next pair.
"""

from typing import Final, NamedTuple

from sgdsweep.arrays import Floats, Ints, Singles
from sgdsweep.jit import constant, helper, kernel, routine, unsigned
from sgdsweep.simd import (
    LANES,
    Pointer,
    Vec,
    fma,
    get_pointer,
    load,
    load_widened,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from sgdsweep.simulate.kernels.recorder import FINISHED, record_runs
from sgdsweep.simulate.kernels.runs import RunGroup, compute_whitened_sums
from sgdsweep.simulate.sources.sampled import RowLoss, compute_slope

INDEX_PADDING: Final = 6  # row indices that the kernel reads beyond its last update
_TILE: Final = 256  # coordinates whose rows stay in the L1 cache while all cells read them
Pair = tuple[Pointer, Pointer]


class PairSource(NamedTuple):
    """The rows of one call."""

    rows: Floats | Singles  # as (row, coordinate): x = √λ ∘ z, or z if there are `scales`
    scales: Floats | None  # √λ
    residuals: Floats
    row_indices: Ints  # (trial, update)
    dots: Floats  # a buffer for each cell's u·x, u·x′ and x·x′


@helper
def _get_pair(rows: Floats | Singles, indices: Ints, update: int) -> Pair:
    first, second = indices[unsigned(update)], indices[unsigned(update + 1)]
    return get_pointer(rows[unsigned(first)]), get_pointer(rows[unsigned(second)])


@helper
def _load_row(row: Pointer, scales: Floats | None, i: int) -> Vec:
    return load_widened(row, i) if scales is None else load(scales, i) * load_widened(row, i)


@helper
def _update_and_project(
    u: Floats,
    a: float,
    b: float,
    scales: Floats | None,
    pairs: tuple[Pair, Pair, Pair],
    i: int,
    stop: int,
) -> tuple[float, float, float]:
    """Update `u[i:stop]` by `a` and `b` times the first pair, and return the second pair's dots.

    The third pair is prefetched.
    """
    old, new, later = pairs
    first_dot = second_dot = cross_dot = splat(0.0)
    while i < stop:
        error = fma(a, _load_row(old[0], scales, i), load(u, i))
        error = fma(b, _load_row(old[1], scales, i), error)
        first, second = _load_row(new[0], scales, i), _load_row(new[1], scales, i)
        first_dot, second_dot = fma(error, first, first_dot), fma(error, second, second_dot)
        cross_dot = fma(first, second, cross_dot)
        store(u, i, error)
        prefetch(later[0], i)
        prefetch(later[1], i)
        i += LANES
    return sum_lanes(first_dot), sum_lanes(second_dot), sum_lanes(cross_dot)


@routine
def _record_run(
    runs: RunGroup, index: int, factor: float, scales: Floats | None, pair: Pair, k: int
) -> None:
    """Add `factor` times the first row of `pair`, which changes no rounding, and record the run."""
    state, width = runs.states[index], runs.roots.size
    _update_and_project(state, factor, 0.0, scales, (pair, pair, pair), constant(0), width)
    runs.recorder.runs[index].norm = compute_whitened_sums(runs, index, runs.roots)[0]
    record_runs(runs.recorder, runs.states, index, index + unsigned(1), k)


@kernel
def advance_runs(
    source: PairSource,
    loss: RowLoss | None,
    runs: RunGroup,
    step_sizes: Floats,
    start: int,
    stop: int,
) -> None:
    """Advance each run from update `start` to `stop`. No run may have a target.

    A run's `a` and `b` hold the multiples of the last pair's rows that u still lacks.
    """
    cells, width = unsigned(len(step_sizes)), runs.roots.size
    for trial in range(unsigned(len(runs.streams))):
        indices = source.row_indices[trial]
        pair = later = _get_pair(source.rows, indices, constant(0))
        # The last iteration only applies the updates of the one before it.
        for first in range(0, stop - start + 2, 2):
            pairs = _, pair, later = pair, later, _get_pair(source.rows, indices, first + 2)
            for i in range(0, width, _TILE):
                for cell in range(cells):
                    index, dots = trial * cells + cell, source.dots[cell]
                    run, u = runs.recorder.runs[index], runs.states[index]
                    end = min(i + _TILE, width)
                    sums = _update_and_project(u, run.a, run.b, source.scales, pairs, i, end)
                    for j in range(3):
                        dots[j] = dots[j] + sums[j] if i else sums[j]
            for cell in range(cells):
                index, dots = trial * cells + cell, source.dots[cell]
                run, a, b = runs.recorder.runs[index], 0.0, 0.0
                for update in range(first, first + 2):
                    if run.due == start + update < stop:
                        _record_run(runs, index, a, source.scales, pair, start + update)
                        # The row's product with u still has to change by the recorded update.
                        dots[1], a = dots[1] + a * dots[2], 0.0
                    if run.due == FINISHED or start + update >= stop:
                        break
                    row = indices[unsigned(update)]
                    dot = dots[0] if update == first else dots[1] + a * dots[2]
                    slope = compute_slope(loss, row, dot, dot - source.residuals[unsigned(row)])
                    eta = step_sizes[cell, unsigned(min(update, step_sizes.shape[1] - 1))]
                    a, b = (-eta * slope, b) if update == first else (a, -eta * slope)
                run.a, run.b = a, b
