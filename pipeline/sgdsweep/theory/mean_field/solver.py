"""The solver of mean-field curves: a linear method whose coefficients depend on the moments.

Each jump holds the coefficients at a weighted mean of their values at its two ends. Fixed-point
iteration finds its end state, and the change in the risk limits its length. So the cost grows with
the logarithm of the update count, and with the number of e-folds by which the risk falls.
"""

import math
from typing import Any, NamedTuple

from sgdsweep import simd
from sgdsweep.arrays import Floats
from sgdsweep.jit import helper, kernel, routine
from sgdsweep.simd import LANES, Vec, fma, load, splat, store, sum_lanes
from sgdsweep.theory import jumps
from sgdsweep.theory.coefficients import FACTOR, CoefficientTable, M, evaluate_coefficients
from sgdsweep.theory.jumps import MEAN_AVERAGE, copy_array, load_square, sum_squares
from sgdsweep.theory.mean_field import closures
from sgdsweep.theory.mean_field.bins import Bins
from sgdsweep.theory.mean_field.closures import CURVATURE, NOISE, PULL, SECOND_MOMENT, SQUARE, STEP

MAX_LOG_CHANGE = 0.05  # of the risk and of the step size, in one jump
_ITERATION_TOLERANCE = 0.004  # relative to MAX_LOG_CHANGE
_MAX_ITERATIONS, _MAX_CONTRACTION = 8, 0.98
_MIN_NORM, _MAX_NORM = 1e-200, 1e200
# Column indices of a trajectory: k; Σ E v² and Σ E v·t of the average; see `_measure_validity`.
UPDATE, NORM, OVERLAP, RELAXATION, STALENESS, ALIGNMENT, SATURATION = range(COLUMN_COUNT := 7)


class UpdateRule(NamedTuple):
    """The part of a method that is linear, and so needs no closure."""

    eta: float
    coupled_decay: float  # weight decay that is added to the gradient
    decoupled_decay: float  # weight decay that is applied to the iterate
    table: CoefficientTable
    has_tail_average: bool  # whether the average's weights fall like 1/k
    max_log_change: float
    retention: float = 1.0  # see `closures.get_second_moment_weights`
    weight: float = 0.0


class MeanField(NamedTuple):
    """The equations of one cell, at one batch size."""

    closure: Any  # the first argument of `closures.evaluate_closure`
    bins: Bins
    noise: closures.GradientNoise
    rule: UpdateRule


class JumpBuffers(NamedTuple):
    """The solver's state, and its scratch arrays."""

    state: Floats  # moment × mode
    candidate: Floats  # the state at the end of the jump being tried
    previous: Floats  # `candidate` of the previous iteration
    start: Floats  # coefficient × mode, at the jump's start
    end: Floats
    schedule: Floats  # the table's coefficients at the jump's start, middle and end


def allocate_buffers(state: Floats) -> JumpBuffers:
    """Return buffers for a solution that starts from `state`, and updates it in place."""
    states = simd.allocate_aligned(2, *state.shape)
    coefficients = simd.allocate_aligned(2, closures.COEFFICIENT_COUNT, state.shape[1])
    return JumpBuffers._make([state, *states, *coefficients, simd.allocate_aligned(3, LANES)])


@helper
def _interpolate(buffers: JumpBuffers, row: int, column: int, end_weight: Vec) -> Vec:
    start = load(buffers.start[row], column)
    return fma(end_weight, load(buffers.end[row], column) - start, start)


@helper
def _sum_weights(retention: float, weight: float, length: float) -> float:
    """Return the total weight of the last `length` squared gradients in the second moment."""
    return float(weight * ((1 - retention**length) / (1 - retention) if retention < 1 else length))


@routine
def _take_jump(bins: Bins, rule: UpdateRule, buffers: JumpBuffers, length: int) -> None:
    """Write to `buffers.candidate` the state after `length` updates."""
    first, middle, last = buffers.schedule[0], buffers.schedule[1], buffers.schedule[2]
    state, decay = buffers.state, rule.coupled_decay
    retained, weight = rule.retention**length, _sum_weights(rule.retention, rule.weight, length)
    square_end = jumps.compute_end_weight(splat(-math.log(rule.retention + 1e-300)), length)
    for i in range(0, bins.values.size, LANES):
        step = load(buffers.start[STEP], i) * (rule.eta * middle[FACTOR])
        rate = jumps.estimate_decay_rate(load(buffers.start[CURVATURE], i) + decay, step, middle)
        end, target = jumps.compute_end_weight(rate, length), load(bins.targets, i)
        eta = rule.eta * fma(end, last[FACTOR] - first[FACTOR], first[FACTOR])
        curvature = _interpolate(buffers, CURVATURE, i, end) + decay
        pull = fma(decay, target, _interpolate(buffers, PULL, i, end))
        step, shrinkage = _interpolate(buffers, STEP, i, end) * eta, eta * rule.decoupled_decay
        jump = jumps.make_jump(curvature, pull, step, shrinkage, target, middle, length)
        jumps.apply_jump(jump, _interpolate(buffers, NOISE, i, end), state, i, buffers.candidate)
        added = weight * _interpolate(buffers, SQUARE, i, square_end)
        second_moment = fma(retained, load(state[SECOND_MOMENT], i), added)
        store(buffers.candidate[SECOND_MOMENT], i, second_moment)


@routine
def _measure_iteration(buffers: JumpBuffers) -> tuple[float, float]:
    """Return the last iteration's change of Σ E v², and the sum of each mode's absolute change."""
    signed = absolute = splat(0.0)
    for i in range(0, buffers.state.shape[1], LANES):
        change = load_square(buffers.candidate, i) - load_square(buffers.previous, i)
        signed, absolute = signed + change, absolute + simd.compute_abs(change)
    return sum_lanes(signed), sum_lanes(absolute)


@routine
def _try_jump(field: MeanField, buffers: JumpBuffers, k: float, length: int) -> float:
    """Return the jump's change over the permitted change; +inf if the iteration fails."""
    (closure, bins, noise, rule), candidate, previous = field, buffers.candidate, buffers.previous
    copy_array(buffers.start, buffers.end)
    _take_jump(bins, rule, buffers, length)
    if length == 1:
        return 0.0
    last_change, contraction, (iterate, average) = 0.0, 0.0, sum_squares(buffers.state)
    permitted = rule.max_log_change * (iterate + _MIN_NORM)
    for iteration in range(_MAX_ITERATIONS):
        copy_array(candidate, previous)
        closures.evaluate_closure(closure, bins, noise, previous, k + length, buffers.end)
        _take_jump(bins, rule, buffers, length)
        change, distance = _measure_iteration(buffers)
        if not distance < 2 * permitted:
            break
        if iteration % 2:
            contraction = change / last_change if last_change else 0.0
            contraction = min(max(contraction, -1.0), _MAX_CONTRACTION)
        if iteration and distance < _ITERATION_TOLERANCE * permitted * (1 - max(contraction, 0.0)):
            norms = sum_squares(candidate)
            of_iterate = math.log((norms[0] + _MIN_NORM) / (iterate + _MIN_NORM))
            of_average = math.log((norms[1] + _MIN_NORM) / (average + _MIN_NORM))
            return max(abs(of_iterate), abs(of_average)) / rule.max_log_change
        if iteration % 2:  # Aitken's extrapolation, since the noise grows with the risk
            for i in range(0, candidate.size, LANES):
                step = load(candidate, i) - load(previous, i)
                store(candidate, i, fma(1 / (1 - contraction), step, load(previous, i)))
        last_change = change
    return math.inf


@helper
def _set_schedule(rule: UpdateRule, schedule: Floats, panel: int, k: float, length: int) -> bool:
    """Write the coefficients of a jump, and return whether its step size changes little enough."""
    for point in range(3):
        evaluate_coefficients(rule.table, panel, k + point * (length - 1) / 2, schedule[point])
    first, last = schedule[0, FACTOR], schedule[2, FACTOR]
    schedule[2, FACTOR] = first + (last - first) * length / max(length - 1, 1)
    return bool(abs(last - first) <= rule.max_log_change * max(first, last) + 1e-12)


@routine
def _measure_validity(bins: Bins, buffers: JumpBuffers, weight: float, row: Floats) -> None:
    """Write the quantities that the mean field assumes to be small.

    RELAXATION is the share of its error that a mode loses in one update, for η = 1. STALENESS is
    the optimizer's second moment over the current squared gradient. SATURATION is a measured
    closure's SIGNAL. These three weight the modes by E v². ALIGNMENT is Var(v·t) over Σ E v².
    `weight` is the total weight of the squared gradients in the second moment.
    """
    norm = relaxation = remembered = current = aligned = signal = splat(0.0)
    for i in range(0, bins.values.size, LANES):
        square, target = load_square(buffers.state, i), load(bins.targets, i)
        rate = load(buffers.start[STEP], i) * load(buffers.start[CURVATURE], i)
        norm, relaxation = norm + square, fma(square, rate, relaxation)
        remembered = fma(square, load(buffers.state[SECOND_MOMENT], i), remembered)
        current = fma(square, load(buffers.start[SQUARE], i), current)
        variance = load(buffers.state[jumps.VARIANCE_V], i) / (load(bins.counts, i) + 1e-300)
        aligned = fma(target * target, variance, aligned)
        signal = fma(square, load(buffers.start[closures.SIGNAL], i), signal)
    row[RELAXATION] = buffers.schedule[0, FACTOR] * sum_lanes(relaxation) / sum_lanes(norm)
    row[STALENESS] = sum_lanes(remembered) / (sum_lanes(current) * weight)
    row[SATURATION] = sum_lanes(signal) / sum_lanes(norm)
    row[ALIGNMENT] = sum_lanes(aligned) / sum_lanes(norm)


@kernel
def advance_state(
    field: MeanField, buffers: JumpBuffers, k: float, stop: float, trajectory: Floats
) -> int:
    """Jump from update `k` towards `stop`, and return the number of `trajectory` rows written.

    It writes a row before each jump, and one for the final state.
    """
    closure, bins, noise, rule = field
    length, panel, kink, kinks, schedule = 1, 0, 0, rule.table.kinks, buffers.schedule
    for index, row in enumerate(trajectory):
        iterate, average = sum_squares(buffers.state)
        row[UPDATE], row[NORM] = k, average + _MIN_NORM if iterate < _MAX_NORM else math.inf
        for mode, target in enumerate(bins.targets):
            row[OVERLAP] += buffers.state[MEAN_AVERAGE, mode] * target
        if k >= stop or index == len(trajectory) - 1 or not iterate < _MAX_NORM:
            return index + 1
        while kinks[kink] <= k:
            kink += 1
        panel = evaluate_coefficients(rule.table, panel, k, schedule[0])
        closures.evaluate_closure(closure, bins, noise, buffers.state, k, buffers.start)
        _measure_validity(bins, buffers, _sum_weights(rule.retention, rule.weight, k), row)
        # After the start of the run, or of a tail average, coefficients change like 1/k.
        age = min(k, 1 / schedule[0, M]) if schedule[0, M] < 1 and rule.has_tail_average else k
        max_length = min(min(kinks[kink], stop) - k, max(1.0, 2 * rule.max_log_change * age))
        length, change = 2 * length, math.inf
        while not change <= 1:
            length //= 2
            if length <= max_length and _set_schedule(rule, schedule, panel, k, length):
                change = _try_jump(field, buffers, k, length)
        copy_array(buffers.candidate, buffers.state)
        k, length = k + length, 2 * length if change < 0.5 else length
    return len(trajectory)
