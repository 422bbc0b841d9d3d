"""Mean curves with no closed form, at a cost that grows with the logarithm of the update count.

Updates are taken one at a time where that is cheaper, or where some level still oscillates.
Otherwise they are taken in strides (`collocation.py`), whose length follows an error estimate.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.jit import helper, kernel, routine
from sgdsweep.methods.cell import Cell
from sgdsweep.problem.levels import Levels
from sgdsweep.simd import LANES, fma, load, pad_to_lanes, round_up_to_lanes, splat, store, sum_lanes
from sgdsweep.theory import coefficients
from sgdsweep.theory.coefficients import CoefficientTable, evaluate_coefficients
from sgdsweep.theory.exact import collocation, moments
from sgdsweep.theory.exact.collocation import MomentSystem, estimate_error, evaluate_curve_change
from sgdsweep.theory.exact.moments import BLOCK, MIN_NOISE, SHARE, VALUE

TOLERANCE = 1e-7  # of a stride's highest term; the error of a whole curve stays below ten times it
_MIN_MEAN, _MAX_NORM = 1e-240, 1e280
_BLOCK_UPDATES_PER_CALL = 2**21  # the work between two checks for cancellation
# The number of single updates that cost as much as one stride.
_FLOW_STRIDE_COST, _STRIDE_COST, _STRIDE_COST_PER_MOMENT = 24.0, 16.0, 32.0
_SAFETY_FACTOR, _MIN_GROWTH, _MAX_GROWTH = 0.85, 0.2, 3.0  # of the next stride's length
_CROSSING_CHECKS = 8  # in each stride
_ACCUMULATED_E_FOLDS = 30.0  # over which the flow's midpoint error may add up
_SLOW_RATE_FACTOR = 10.0  # a level is slow up to this multiple of the whole curve's rate
# The fields of the solver's progress, beside the update `k`:
#   stride: the length to try next; no stride is tried before `next_stride_update`
#   peak: the largest Σ E v² so far
#   panel, kink, time: the indices of the current panel, the next kink, and the next time to record
#   target: the index of the lowest target that the risk is at or below
_PROGRESS = np.dtype(
    [(name, float) for name in ("k", "stride", "next_stride_update", "peak")]
    + [(name, int) for name in ("panel", "kink", "time", "target")]
)


class MomentSolution(NamedTuple):
    """The result of `solve_moments`."""

    curves: Floats  # observable × time; +inf once it overflows
    first: Floats  # the first update at each target
    settled: Floats  # the update from which the risk stays at each target
    means: Floats  # time × level: the mean of the observed error, over its initial value
    peak: float  # the largest risk of the iterate itself


class _Recorder(NamedTuple):
    progress: Any  # one _PROGRESS record
    tolerance: float
    max_norm: float  # the Σ E v² that counts as an overflow
    min_stride: float
    steps: Ints
    weights: Floats  # observable × level, with the risk first
    targets: Floats  # ascending
    ones: Floats  # 1 for each level, and 0 for the padding
    inverse_targets: Floats  # 1/|t| for each level
    current: Floats  # each observable at update k
    out: MomentSolution


@routine
def _sum_moment(state: Floats, moment: int, weights: Floats) -> float:
    sums = splat(0.0)
    for block in range(state.size // BLOCK):
        sums = fma(load(state, block * BLOCK + moment), load(weights, block * LANES), sums)
    return float(sum_lanes(sums))


@helper
def _has_crossed(recorder: _Recorder, system: MomentSystem, position: float) -> bool:
    """Return whether the risk at `position` in the stride is across a target from the last one."""
    risk = recorder.current[0] + evaluate_curve_change(system, 0, position)
    targets, index = recorder.targets, recorder.progress[0].target
    is_above_next = index == 0 or risk > targets[index - 1]
    return not (is_above_next and (index == targets.size or risk <= targets[index]))


@routine
def _record_risk(recorder: _Recorder, k: float, risk: float) -> None:
    """Update the crossing times, given the risk at update `k`."""
    progress, targets, out = recorder.progress[0], recorder.targets, recorder.out
    while progress.target > 0 and risk <= targets[progress.target - 1]:
        progress.target -= 1
        out.first[progress.target] = min(out.first[progress.target], k)
        out.settled[progress.target] = k
    while progress.target < targets.size and not risk <= targets[progress.target]:
        out.settled[progress.target] = math.inf
        progress.target += 1


@routine
def _record_curves(recorder: _Recorder, system: MomentSystem, length: float) -> None:
    """Record the times among the `length` updates from the current one."""
    progress, steps, out = recorder.progress[0], recorder.steps, recorder.out
    while progress.time < steps.size and steps[progress.time] < progress.k + length:
        y = (steps[progress.time] - progress.k) / length
        for row, value in enumerate(recorder.current):
            change = evaluate_curve_change(system, row, y) if y else 0.0
            out.curves[row, progress.time] = value + change
        for block in range(out.means.shape[1] // LANES):
            mean = load(system.state, block * BLOCK + system.moments[system.mean_index])
            if y:
                mean = mean + collocation.evaluate_mean_change(system, block * BLOCK, y)
            store(out.means[progress.time], block * LANES, mean)
        progress.time += 1


@routine
def _record_crossings(recorder: _Recorder, system: MomentSystem, length: float) -> None:
    """Find by bisection each update of a stride at which the risk crosses a target."""
    low = 0.0
    for check in range(1, _CROSSING_CHECKS + 1):
        end = np.floor((length - 1) * check / _CROSSING_CHECKS)
        while end > low and _has_crossed(recorder, system, end / length):
            high = end
            while high - low > 1:
                middle = np.floor((low + high) / 2)
                is_crossed = _has_crossed(recorder, system, middle / length)
                low, high = (low, middle) if is_crossed else (middle, high)
            risk = recorder.current[0] + evaluate_curve_change(system, 0, high / length)
            _record_risk(recorder, recorder.progress[0].k + high, risk)
            low = high
        low = end


@routine
def _estimate_relative_error(
    recorder: _Recorder, system: MomentSystem, length: float, norm: float
) -> float:
    """Return the largest relative error of the solved stride, among all that is recorded."""
    error = estimate_error(system, system.error_index, recorder.ones) / (norm + _MIN_MEAN)
    for row, value in enumerate(recorder.current):
        change = evaluate_curve_change(system, row, 1.0)
        scale = max(min(value, value + change), 0.0) + _MIN_MEAN
        absolute = estimate_error(system, system.observed_index, recorder.weights[row])
        error = max(error, absolute / scale)
        if system.dynamics.is_flow:
            e_folds = abs(change) / scale + length / (recorder.progress[0].k + length)
            slow_rate = _SLOW_RATE_FACTOR * e_folds / length
            slow, fast = collocation.estimate_midpoint_errors(system, length, slow_rate)
            error = max(error, (slow * _ACCUMULATED_E_FOLDS / e_folds + fast) / (2 * scale))
    if recorder.out.means.size:
        scale = math.sqrt((norm + system.dynamics.variance + _MIN_MEAN) * recorder.ones.size)
        absolute = estimate_error(system, system.mean_index, recorder.inverse_targets)
        error = max(error, absolute / scale)
    return error


@routine
def _try_stride(
    recorder: _Recorder, system: MomentSystem, table: CoefficientTable, length: float, norm: float
) -> None:
    """Take `length` updates if their error is within the tolerance, and choose the next length."""
    progress = recorder.progress[0]
    collocation.solve_stride(system, table, progress.panel, progress.k, length, norm)
    collocation.fit_curves(system, recorder.weights)
    error = _estimate_relative_error(recorder, system, length, norm) / recorder.tolerance
    growth = _SAFETY_FACTOR * error ** (-1 / collocation.DEGREE)  # NaN fails the next comparison
    progress.stride = length * (min(growth, _MAX_GROWTH) if growth > _MIN_GROWTH else _MIN_GROWTH)
    if error <= 1:
        _record_crossings(recorder, system, length)
        _record_curves(recorder, system, length)
        collocation.apply_stride(system)
        progress.k += length
    if progress.stride < recorder.min_stride:
        since_kink = progress.k - (table.kinks[progress.kink - 1] if progress.kink else 0.0)
        progress.next_stride_update = progress.k + max(2 * recorder.min_stride, since_kink / 8)
        progress.stride = recorder.min_stride


@routine
def _apply_update(system: MomentSystem, norm: float) -> None:
    state, dynamics, lanes = system.state, system.dynamics, system.coefficients[0]
    if dynamics.is_flow:
        moments.apply_flow_update(state, dynamics, lanes, norm, system.solutions)
        return
    for i in range(0, state.size, BLOCK):
        value, share = load(state, i + VALUE), load(state, i + SHARE)
        noise = fma(norm + dynamics.variance, share, MIN_NOISE)
        moments.compute_change(state, i, value, noise, dynamics, lanes, system.change)
        for moment in system.moments:
            store(state, i + moment, load(state, i + moment) + load(system.change, moment))


@kernel
def _advance_system(
    recorder: _Recorder, system: MomentSystem, table: CoefficientTable, budget: float
) -> bool:
    """Continue for the cost of about `budget` single updates, and return whether it has ended."""
    progress, last = recorder.progress[0], float(recorder.steps[-1])
    observed, error = system.moments[system.observed_index], system.moments[system.error_index]
    while budget > 0:
        for row in range(recorder.current.size):
            recorder.current[row] = _sum_moment(system.state, observed, recorder.weights[row])
        norm = _sum_moment(system.state, error, recorder.ones)
        if not abs(norm) < recorder.max_norm:
            progress.peak = math.inf
            _record_risk(recorder, progress.k, math.inf)
            return True
        progress.peak = max(progress.peak, norm)
        _record_risk(recorder, progress.k, recorder.current[0])
        _record_curves(recorder, system, 1.0)
        if progress.k >= last:
            return True
        while table.kinks[progress.kink] <= progress.k:
            progress.kink += 1
        lanes = system.coefficients[0]
        progress.panel = evaluate_coefficients(table, progress.panel, progress.k, lanes)
        # The strides to the next kink are equal, so that no short one is left over.
        remaining = table.kinks[progress.kink] - progress.k
        length = np.ceil(remaining / np.ceil(remaining / progress.stride))
        if progress.k >= progress.next_stride_update and 2 * length >= recorder.min_stride:
            _try_stride(recorder, system, table, length, norm)
            budget -= recorder.min_stride
        else:
            _apply_update(system, norm)
            progress.k += 1
            budget -= 1
    return False


def solve_moments(
    levels: Levels,
    cell: Cell,
    noise: tuple[float, float],
    weights: Floats,
    targets: Floats,
    with_means: bool = False,
    tolerance: float = TOLERANCE,
    ceiling: float = math.inf,
    is_flow: bool = False,
) -> MomentSolution:
    """Return the mean of Σ weights·v̄² at the cell's recorded times.

    Args:
        levels: The spectrum and the signal, or a quadrature of them.
        cell: Its `sigma` includes all noise that does not depend on the error.
        noise: The batch size and κ.
        weights: One row for each observable, with the risk first.
        targets: The risks whose crossing times to find, ascending.
        with_means: Whether to record each level's mean error too.
        tolerance: The relative error permitted in each stride.
        ceiling: The iterate's risk from which the curves count as +inf.
        is_flow: Whether to solve the Volterra equation instead, for plain SGD under a schedule.
    """
    (batch, kappa), method, steps = noise, cell.method, cell.moving_steps
    vectors = method.vectors._replace(target=method.vectors.target or with_means)
    scalars = map(float, (cell.eta, cell.sigma**2, kappa / batch, method.weight_decay))
    dynamics = moments.Dynamics._make([*scalars, *vectors, is_flow])
    state = moments.make_initial_state(levels, batch, vectors)
    system = collocation.make_system(state, dynamics, vectors, len(weights))
    stride = _STRIDE_COST + _STRIDE_COST_PER_MOMENT * system.moments.size
    stride = _FLOW_STRIDE_COST if is_flow else stride
    progress = np.zeros(1, _PROGRESS)
    progress[["stride", "next_stride_update", "target"]] = stride, 2 * stride, targets.size
    size, squares = levels.values.size, levels.values * levels.signal
    inverse = np.divide(1.0, squares, out=np.zeros(size), where=squares > 0)
    first, settled = np.full((2, targets.size), np.inf)
    curves = np.full((len(weights), steps.size), np.inf)
    means = np.full((steps.size, round_up_to_lanes(size) * with_means), np.inf)
    recorder = _Recorder(
        progress=progress,
        tolerance=tolerance,
        max_norm=min(2 * ceiling, _MAX_NORM),
        min_stride=stride,
        steps=np.ascontiguousarray(steps),
        weights=pad_to_lanes(weights),
        targets=np.array(targets, float),
        ones=pad_to_lanes(np.ones(size)),
        inverse_targets=pad_to_lanes(np.sqrt(inverse)),
        current=np.empty(len(weights)),
        out=MomentSolution(curves, first, settled, means, math.nan),
    )
    table = coefficients.tabulate_coefficients(method, cell.schedule, cell.horizon)
    budget = _BLOCK_UPDATES_PER_CALL * BLOCK / state.size + 1
    while not _advance_system(recorder, system, table, budget):
        raise_if_cancelled()
    curves = np.where(curves > _MIN_MEAN, curves, 0.0)
    means = -means[:, :size] * inverse if with_means else means
    return MomentSolution(curves, first, settled, means, float(progress["peak"][0]) / 2)
