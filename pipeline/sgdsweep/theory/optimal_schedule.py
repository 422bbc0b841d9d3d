"""The step-size curve with the least final risk, for a linear optimizer.

The curve is linear between its knots. It is optimized on a model of the exact mean that takes a
fixed sequence of jumps, and so is smooth in the knots' values. The model is accurate to about 1%,
which changes the least risk by the square of that. The caller checks the result on the exact mean.

A jump is affine in the modes' first and second moments, and so is the final risk. An *adjoint*
holds the coefficients of that function, in the layout of a state. With it, the effect of one knot
on the final risk takes only the jumps beside that knot.
"""

import math
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from sgdsweep.arrays import Floats, Ints
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.jit import helper, kernel, routine
from sgdsweep.methods.cell import Cell
from sgdsweep.problem.levels import Levels, bin_levels, compress_with_weights
from sgdsweep.simd import (
    LANES,
    Vec,
    allocate_aligned,
    fma,
    load,
    pad_to_lanes,
    splat,
    store,
    sum_lanes,
)
from sgdsweep.theory import jumps
from sgdsweep.theory.coefficients import NOISE_FACTOR, compute_coefficients
from sgdsweep.theory.jumps import JUMP_ENTRY_COUNT, MOMENT_COUNT, copy_array, load_square

_BIN_WIDTH, _MAX_LEVELS = 0.2, 96  # the width is in log λ
_JUMPS_PER_INTERVAL = 3  # between two knots
_DIFFERENCE_STEP = 0.01  # in log η, for central differences
_MIN_RELATIVE_STEP = 1e-12  # the lower bound of η, relative to its upper bound
_MAX_RESTARTS, _MAX_ITERATIONS, _TOLERANCE = 8, 40, 2e-5
_MIN_CURVATURE = 1e-7
_END_WEIGHT = JUMP_ENTRY_COUNT  # the row that follows a stored jump


class JumpModel(NamedTuple):
    """A binned problem, and the fixed jumps that cover its horizon."""

    values: Floats
    counts: Floats
    targets: Floats  # √(Σt²) of each level
    weights: Floats  # each level's coefficient of v² in twice the risk
    variance: float  # σ²
    inverse_batch: float
    kappa: float
    weight_decay: float
    max_norm: float  # the Σ E v² above which the loss is penalized
    irreducible_norm: float  # twice the constant part of the risk
    lengths: Ints  # of each jump, in updates
    positions: Floats  # jump × (start, end), from 0 at the knot before to 1 at the knot after
    coefficients: Floats  # jump × lane
    first_jumps: Ints  # the first jump after each knot; the last entry is the jump count
    # Buffers. The last entry of each is scratch space for a perturbed knot.
    entries: Floats  # jump × entry × level
    states: Floats  # before each jump and after the last, as moment × level
    adjoints: Floats  # of `states`


@routine
def _store_jump(model: JumpModel, index: int, before: float, after: float, out: Floats) -> None:
    """Write jump `index`, given the step sizes at the knots `before` and `after` it."""
    coefficients, length = model.coefficients[index], model.lengths[index]
    first = before + (after - before) * model.positions[index, 0]
    last = before + (after - before) * model.positions[index, 1]
    for i in range(0, model.values.size, LANES):
        curvature, target = load(model.values, i) + model.weight_decay, load(model.targets, i)
        rate = jumps.estimate_decay_rate(curvature, splat((first + last) / 2), coefficients)
        end = jumps.compute_end_weight(rate, length)
        step, pull = fma(end, last - first, first), model.weight_decay * target
        jump = jumps.make_jump(curvature, pull, step, splat(0.0), target, coefficients, length)
        jumps.store_jump(jump, out, i)
        store(out[_END_WEIGHT], i, end)


@helper
def _load_noise_scale(model: JumpModel, index: int, column: int) -> Vec:
    """Return λ²/B in jump `index`."""
    value = load(model.values, column)
    return value * value * (model.inverse_batch * model.coefficients[index, NOISE_FACTOR])


@routine
def _apply_jump(model: JumpModel, index: int, entries: Floats, state: Floats) -> float:
    """Advance `state` in place by a stored jump, and return the new Σ E v²; +inf if unstable.

    The jump's noise depends linearly on its own end state. The first loop applies the rest of the
    noise, and the second adds that part, once its equation is solved.
    """
    kappa = model.kappa
    loss, constant, feedback = jumps.sum_squares(state)[0] + model.variance, splat(0.0), splat(0.0)
    for i in range(0, model.values.size, LANES):
        jump, end = jumps.load_jump(entries, i), load(entries[_END_WEIGHT], i)
        scale, counts = _load_noise_scale(model, index, i), load(model.counts, i)
        start_noise = (1.0 - end) * fma(kappa, load_square(state, i), loss * counts)
        noise = scale * fma(end, model.variance * counts, start_noise)
        jumps.apply_jump(jump, noise, state, i, state)
        # At the end, ρ = (its value so far) + gain·(κρ + count·Σρ).
        gain = jump.covariance[0] * scale * end
        amplification = 1.0 / (1.0 - kappa * gain)
        constant = fma(load_square(state, i), amplification, constant)
        feedback = fma(gain * counts, amplification, feedback)
    norm = sum_lanes(constant) / (1 - sum_lanes(feedback))
    for i in range(0, model.values.size, LANES):
        covariance, shared = jumps.load_jump(entries, i).covariance, load(model.counts, i) * norm
        scale = _load_noise_scale(model, index, i) * load(entries[_END_WEIGHT], i)
        gain = covariance[0] * scale
        square = fma(gain, shared, load_square(state, i)) / (1.0 - kappa * gain)
        noise = scale * fma(kappa, square, shared)
        for offset, entry in enumerate(covariance):
            row = state[jumps.VARIANCE_V + offset]
            store(row, i, fma(noise, entry, load(row, i)))
    return float(norm) if norm >= 0 else math.inf


@helper
def _reverse_jump(model: JumpModel, index: int) -> None:
    """Compute the adjoint before jump `index` from the one after it: `_apply_jump`, transposed."""
    entries, adjoint, kappa = model.entries[index], model.adjoints[index], model.kappa
    copy_array(model.adjoints[index + 1], adjoint)
    squares, constant, feedback, shared = adjoint[jumps.VARIANCE_V], splat(0.0), splat(0.0), 0.0
    for is_second_pass in range(2):  # the first finds `shared`, the adjoint of the final Σ E v²
        total = splat(0.0)
        for i in range(0, model.values.size, LANES):
            jump, end = jumps.load_jump(entries, i), load(entries[_END_WEIGHT], i)
            scale, counts = _load_noise_scale(model, index, i), load(model.counts, i)
            effect, gain = jumps.weigh_covariance(adjoint, i, jump.covariance), jump.covariance[0]
            amplification = 1.0 / (1.0 - kappa * gain * scale * end)
            if not is_second_pass:
                constant = fma(effect * scale * end * counts, amplification, constant)
                feedback = fma(gain * scale * end * counts, amplification, feedback)
                continue
            through_end = amplification * fma(effect * scale * end, kappa, shared)
            through_start = fma(through_end, gain, effect) * scale * (1.0 - end)
            store(squares, i, load(squares, i) + through_end)
            jumps.apply_transposed_jump(jump, adjoint, i)
            store(squares, i, fma(through_start, kappa, load(squares, i)))
            total = fma(through_start, counts, total)
        shared = sum_lanes(total if is_second_pass else constant / (1 - sum_lanes(feedback)))
    for i in range(0, model.values.size, LANES):
        store(squares, i, load(squares, i) + shared)


@kernel
def _solve_model(model: JumpModel, etas: Floats, norms: Floats) -> None:
    """Store every jump and state, and write to `norms` the Σ E v² after each jump."""
    for knot in range(etas.size - 1):
        for index in range(model.first_jumps[knot], model.first_jumps[knot + 1]):
            _store_jump(model, index, etas[knot], etas[knot + 1], model.entries[index])
            copy_array(model.states[index], model.states[index + 1])
            norms[index] = _apply_jump(model, index, model.entries[index], model.states[index + 1])


@kernel
def _perturb_knots(model: JumpModel, etas: Floats, stop: int, out: Floats) -> None:
    """Write the change in the function `adjoints[stop]` of `states[stop]`, after `_solve_model`.

    Row i of `out` is for `etas[i]` decreased and increased by `_DIFFERENCE_STEP`.
    """
    for index in range(stop - 1, -1, -1):
        _reverse_jump(model, index)
    entries, state = model.entries[-1], model.states[-1]
    for knot, side in np.ndindex(out.shape):
        eta, first = etas[knot], max(knot - 1, 0)
        etas[knot] *= math.exp(_DIFFERENCE_STEP * (2 * side - 1))
        index, peak = min(model.first_jumps[first], stop), 0.0
        copy_array(model.states[index], state)
        for interval in range(first, min(knot + 1, etas.size - 1)):
            while index < min(model.first_jumps[interval + 1], stop):
                _store_jump(model, index, etas[interval], etas[interval + 1], entries)
                peak, index = max(peak, _apply_jump(model, index, entries, state)), index + 1
        adjoint, etas[knot] = model.adjoints[index], eta
        change = jumps.weigh_state(adjoint, state) - jumps.weigh_state(adjoint, model.states[index])
        out[knot, side] = change if peak < math.inf else math.inf


def make_jump_model(
    levels: Levels,
    cell: Cell,
    knots: Floats,
    noise: tuple[float, float],
    max_risk: float,
    constant_risk: float,
) -> JumpModel:
    """Return the model of a cell's mean for `optimize_schedule`.

    Args:
        levels: The spectrum and the signal.
        cell: Its `sigma` includes all noise that does not depend on the error.
        knots: The update index of each knot, increasing.
        noise: The batch size and κ.
        max_risk: The mean risk above which a schedule is penalized.
        constant_risk: The part of the risk that no update changes.
    """
    width = math.log(levels.values[0] / levels.values[-1])
    bin_count = min(_MAX_LEVELS, 32 + int(width / _BIN_WIDTH))
    levels = compress_with_weights(levels, lambda part: bin_levels(part, bin_count, keep_risk=True))
    regular = np.linspace(knots[:-1], knots[1:], _JUMPS_PER_INTERVAL, endpoint=False).round()
    changes = [
        cell.method.average.get_start_update(cell.horizon),
        *(k for k, _, _ in cell.get_batch_segments(1)),
    ]
    edges = np.unique([*regular.ravel(), *changes, cell.horizon])
    spans = np.column_stack([edges[:-1], edges[1:]])
    intervals = np.searchsorted(knots, spans[:, :1], side="right") - 1
    middles = spans.mean(axis=1) - 0.5
    values = pad_to_lanes(levels.values)
    targets = pad_to_lanes(np.sqrt(levels.values * levels.signal))
    states, adjoints = allocate_aligned(2, edges.size + 1, MOMENT_COUNT, values.size)
    states[0, [jumps.MEAN_V, jumps.MEAN_AVERAGE]] = -targets
    return JumpModel(
        values=values,
        counts=pad_to_lanes(levels.counts),
        targets=targets,
        weights=pad_to_lanes(2 * levels.risk_weights),
        variance=float(cell.sigma) ** 2,
        inverse_batch=1 / noise[0],
        kappa=noise[1],
        weight_decay=float(cell.method.weight_decay),
        max_norm=2 * max_risk,
        irreducible_norm=2 * constant_risk,
        lengths=np.diff(edges).astype(np.int64),
        positions=(spans - knots[intervals]) / np.diff(knots)[intervals],
        coefficients=compute_coefficients(cell.method, cell.schedule, cell.horizon, middles),
        first_jumps=np.searchsorted(edges[:-1], knots),
        entries=allocate_aligned(edges.size, JUMP_ENTRY_COUNT + 1, values.size),
        states=states,
        adjoints=adjoints,
    )


@np.errstate(all="ignore")
def compute_losses(model: JumpModel, etas: Floats, *, perturbs: bool = False) -> tuple[float, Any]:
    """Return the penalized log of the final risk for the η at each knot; +inf if unstable.

    If `perturbs`, the second result has shape `(knot, 2)`, and holds the loss with that knot's η
    decreased and increased. Its penalty takes the peak of the risk at the same jump as before.
    """
    norms = np.empty(model.lengths.size)
    _solve_model(model, etas, norms)
    final = model.states[norms.size]
    peak: Any = norms.max()
    norm = (final[jumps.MEAN_AVERAGE] ** 2 + final[jumps.VARIANCE_AVERAGE]) @ model.weights

    def compute_changes(stop: int, moment: int, weights: Floats | float) -> Floats:
        model.adjoints[stop], changes = 0.0, np.empty((etas.size, 2))
        model.adjoints[stop, moment] = weights
        _perturb_knots(model, etas, stop, changes)
        return changes

    def penalize(norm: Any, peak: Any) -> Any:
        penalty = 100 * np.log(np.maximum(peak / model.max_norm, 1.0)) ** 2
        return np.log(np.abs(norm) + model.irreducible_norm + 1e-250) + penalty

    loss = float(np.fmin(penalize(norm, peak), np.inf))
    if perturbs and loss < math.inf:
        norm = norm + compute_changes(norms.size, jumps.VARIANCE_AVERAGE, model.weights)
        if peak > model.max_norm / 2:
            peak = peak + compute_changes(int(norms.argmax()) + 1, jumps.VARIANCE_V, 1.0)
    return loss, penalize(norm, peak)


def optimize_schedule(model: JumpModel, initial: Floats, limits: Floats) -> Floats:
    """Return the best η at each knot, by L-BFGS-B from `initial` with the upper bounds `limits`."""
    bounds = np.log([limits * _MIN_RELATIVE_STEP, limits])

    def evaluate(scaled_logs: Floats, scales: Floats) -> tuple[float, Floats]:
        raise_if_cancelled()
        loss, perturbed = compute_losses(model, np.exp(scaled_logs / scales), perturbs=True)
        if loss == math.inf:
            return 1e3, 0 * scales
        return loss, _estimate_gradient(perturbed) / scales

    options = {"maxiter": _MAX_ITERATIONS, "maxfun": 2 * _MAX_ITERATIONS, "ftol": 1e-8}
    logs, previous_loss = np.log(initial.clip(*np.exp(bounds))), math.inf
    for _ in range(_MAX_RESTARTS):
        loss, perturbed = compute_losses(model, np.exp(logs), perturbs=True)
        if not previous_loss - loss >= _TOLERANCE * max(1.0, abs(loss) / 10):
            break
        # Each restart scales the knots by their curvatures, which differ by orders of magnitude.
        curvatures = np.abs(perturbed.sum(axis=1) - 2 * loss) / _DIFFERENCE_STEP**2
        slopes = np.abs(_estimate_gradient(perturbed))
        curvatures = np.maximum(np.nan_to_num(curvatures, posinf=1.0), slopes)
        scales, previous_loss = np.sqrt(curvatures + _MIN_CURVATURE), loss
        start, box = logs * scales, (bounds * scales).T
        result = minimize(evaluate, start, (scales,), "L-BFGS-B", True, bounds=box, options=options)
        logs = result.x / scales
    etas: Floats = np.exp(logs)
    return etas


def _estimate_gradient(perturbed: Floats) -> Floats:
    """Return the derivative in each log η, or 0 beside an unstable value."""
    return np.nan_to_num(np.diff(perturbed)[:, 0] / (2 * _DIFFERENCE_STEP), posinf=0, neginf=0)
