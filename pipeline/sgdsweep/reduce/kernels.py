"""The compiled loops of the reductions. Import them lazily: Numba is slow to import.

`counts` holds how often each replicate of the bootstrap draws each trial, as group × trial × lane.
No row's rounding depends on the other rows, as it would in BLAS.
"""

import math
import sys

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.jit import helper, kernel, unsigned
from sgdsweep.simd import (
    WIDE,
    Vec,
    allocate_aligned,
    are_all_positive,
    fma,
    load_wide,
    select_positive,
    splat_wide,
    store,
)
from sgdsweep.simd_math import log_abs

# Steps past the rank that a walk mostly needs. Testing sooner would cost more than it saves.
_USUAL_OVERSHOOT = 4
_MIN_NORMAL = sys.float_info.min
_BLOCK_LENGTH = 64  # values in each partial sum, so that a long sum loses few digits


def group_counts(counts: Ints) -> Floats:
    """Return the kernels' layout of `counts`, which have shape `(replicate, trial)`."""
    grouped: Floats = allocate_aligned(len(counts) // WIDE, counts.shape[1], WIDE)
    grouped[...] = counts.reshape(len(grouped), WIDE, -1).swapaxes(1, 2)
    return grouped


@helper
def _sum_deviations(values: Floats, centre: float, scale: float, is_squared: bool) -> float:
    """Sum (value − centre)·scale, or its square, in blocks that limit the rounding error."""
    total = 0.0
    for first in range(0, values.size, _BLOCK_LENGTH):
        part = 0.0
        for i in range(first, min(first + _BLOCK_LENGTH, values.size)):
            term = (values[i] - centre) * scale
            part += term * term if is_squared else term
        total += part
    return total


@kernel
def compute_moments(values: Floats, means: Floats, stds: Floats) -> None:
    """Write the mean and sample standard deviation of each row of `values`."""
    count = values.shape[1]
    for row in range(values.shape[0]):
        # Taken from the first value, so that equal values have no spread at all.
        first = values[row, 0] if math.isfinite(values[row, 0]) else 0.0
        mean = first + _sum_deviations(values[row], first, 1.0, False) / count
        unit = mean if mean > _MIN_NORMAL else 1.0  # squares of a tiny risk would underflow
        std = unit * math.sqrt(_sum_deviations(values[row], mean, 1 / unit, True) / (count - 1))
        means[row], stds[row] = mean, mean if mean == math.inf else std


@helper
def _subtract(x: float, y: float) -> float:
    """Return x − y, but +inf rather than NaN for two diverged trials."""
    return math.inf if (x == math.inf) & (y == math.inf) else x - y


@kernel
def sum_spacings(
    values: Floats,
    order: Ints,
    weights: Floats,
    fractions: Floats,
    densities: Floats,
    widths: Floats,
    influences: Floats,
) -> None:
    """Sum the spacings between the trials in their `order`, from row × term × trial.

    With each term's weight, `widths` (row × 1) gains Σ fractions · spacings, and each trial's entry
    of `influences` (row × trial) gains Σ densities · spacings over the spacings below that trial.
    """
    for row in range(values.shape[0]):
        for term in range(values.shape[1]):
            weight, trials, indices = weights[row, term], values[row, term], order[row, term]
            if weight == 0:
                continue
            lower, influence = trials[indices[0]], 0.0
            width = math.nan if math.isnan(trials[indices[-1]]) else _subtract(lower, lower)
            for rank in range(fractions.size):
                trial = unsigned(indices[rank + 1])
                spacing, lower = _subtract(trials[trial], lower), trials[trial]
                width += fractions[rank] * spacing if fractions[rank] else 0.0
                influence += densities[rank] * spacing if densities[rank] else 0.0
                influences[row, trial] += weight * influence
            widths[row, 0] += weight * width


@kernel
def compute_max_gaps(first: Floats, second: Floats, times: Bools, out: Floats) -> None:
    """Write max |first − second| over `times`, from row × time × trial to row × trial.

    `second` may have one trial.
    """
    paired = unsigned(second.shape[2] > 1)
    for row in range(first.shape[0]):
        for time in range(first.shape[1]):
            if not times[row, time]:
                continue
            for trial in range(first.shape[2]):
                x, y = first[row, time, trial], second[row, time, unsigned(trial) * paired]
                gap, largest = abs(_subtract(x, y)), out[row, trial]
                out[row, trial] = gap if (gap > largest) | math.isnan(gap) else largest


@helper
def _compute_means(values: Floats, counts: Floats, group: int) -> Vec:
    sums = splat_wide(0.0)
    for trial in range(values.size):
        sums = fma(values[trial], load_wide(counts, (group * values.size + trial) * WIDE), sums)
    return sums * (1 / values.size)


@kernel
def compute_means(values: Floats, counts: Floats, out: Floats) -> None:
    """Write each replicate's mean, from row × trial to row × replicate."""
    for row in range(values.shape[0]):
        for group in range(counts.shape[0]):
            store(out[row], group * WIDE, _compute_means(values[row], counts, group))


@kernel
def sum_log_means(values: Floats, weights: Floats, counts: Floats, out: Floats) -> None:
    """Σ weights · log |mean|, from row × term × trial to row × replicate."""
    for row in range(values.shape[0]):
        for term in range(values.shape[1]):
            if weights[row, term] == 0:
                continue
            for group in range(counts.shape[0]):
                logs = log_abs(_compute_means(values[row, term], counts, group))
                before = load_wide(out[row], group * WIDE)
                store(out[row], group * WIDE, fma(weights[row, term], logs, before))


@kernel
def sum_logs(replicates: Floats, weights: Floats, out: Floats) -> None:
    """Σ weights · log, from row × term × replicate to row × replicate."""
    for row in range(replicates.shape[0]):
        for term in range(replicates.shape[1]):
            if weights[row, term] == 0:
                continue
            for offset in range(0, out.shape[1], WIDE):
                values = load_wide(replicates[row, term], offset)
                logs = select_positive(values, log_abs(values), math.nan)
                store(out[row], offset, fma(weights[row, term], logs, load_wide(out[row], offset)))


@helper
def _compute_medians(values: Floats, order: Ints, counts: Floats) -> Vec:
    """Walk along the trials in their `order`, until every replicate has passed its middle draw."""
    rank, trial = (values.size - 1) // 2, unsigned(order[0])
    at_rank = after_rank = splat_wide(values[trial])
    # The draws beyond the one at `rank`, less a half, so that it is positive where there are any.
    surplus = load_wide(counts, trial * unsigned(WIDE)) - (rank + 1) - 0.5
    for step in range(1, values.size):
        trial = unsigned(order[unsigned(step)])
        at_rank = select_positive(surplus + 1.0, at_rank, values[trial])
        after_rank = select_positive(surplus, after_rank, values[trial])
        surplus = surplus + load_wide(counts, trial * unsigned(WIDE))
        if step >= rank + _USUAL_OVERSHOOT and are_all_positive(surplus):
            break
    return at_rank if values.size % 2 else fma(0.5, at_rank, 0.5 * after_rank)


@kernel
def sum_medians(values: Floats, order: Ints, weights: Floats, counts: Floats, out: Floats) -> None:
    """Σ weights · median, from row × term × trial to row × replicate."""
    for row in range(values.shape[0]):
        for group in range(counts.shape[0]):
            sums = splat_wide(0.0)
            for term in range(values.shape[1]):
                if weights[row, term] != 0:
                    medians = _compute_medians(values[row, term], order[row, term], counts[group])
                    sums = fma(weights[row, term], medians, sums)
            store(out[row], group * WIDE, sums)
