"""One update of a run's state, given its batch gradient λ ∘ (a·v + b·ξ).

The state holds the method's vectors in the order v, t, p, v̄, as far as it has them.
A repeated level keeps only their triangular factor, in a basis that rotates with them: the j-th
vector has j + 1 components there. So its block has a lane for every level, then j more for each
repeated one.

Each step returns the new |v|², and v·ξ for the ξ of the next update.
"""

from typing import Any, NamedTuple

from sgdsweep.arrays import Floats, Singles
from sgdsweep.jit import dispatch_on_first_argument, helper, routine
from sgdsweep.methods.cell import StateVectors
from sgdsweep.simd import (
    LANES,
    Vec,
    allocate_aligned,
    fma,
    load,
    load_widened,
    select_positive,
    splat,
    sqrt,
    store,
)
from sgdsweep.simulate.kernels.sums import Sums, accumulate_sums, create_sums, finish_sums

_COLUMNS = 5  # four vectors, and the direction that an update's noise adds
ETA, BETA, A, B, M = range(5)  # the coefficients of an update


class StateLayout(NamedTuple):
    """The position of each vector in a run's state."""

    vectors: int
    singles: int  # the offset of the repeated levels in a block
    width: int  # the offset of their further components
    target: int  # each vector's index in the state; 0 if it is absent
    velocity: int
    average: int
    scratch: Floats


def make_layout(vectors: StateVectors, singles: int, width: int) -> StateLayout:
    indices = [sum(vectors[: i + 1]) * present for i, present in enumerate(vectors)]
    scratch = allocate_aligned(_COLUMNS * _COLUMNS * LANES)
    return StateLayout(
        1 + sum(vectors), singles, width, indices[0], indices[1], indices[2], scratch
    )


def get_block_start(layout: StateLayout, vector: int) -> int:
    """Return the offset in a state of the vector with the index `vector`."""
    return vector * layout.width + vector * (vector - 1) // 2 * (layout.width - layout.singles)


_get_block_start = helper(get_block_start)


class BatchGradient(NamedTuple):
    """λ ∘ (a·v + b·ξ + c·t), with the offsets of its draws. Only the general update has a c."""

    values: Floats  # λ
    a: float
    b: float
    xi: Singles
    chi: Floats  # χ² for the rest of each repeated level
    xi_offset: int  # of this update's draws
    chi_offset: int
    next_xi_offset: int
    c: float


# The four kinds of update. The kernel is compiled for each one that is used.
class PlainUpdate(NamedTuple):
    singles: int


class HeavyBallUpdate(NamedTuple):
    singles: int


class TargetUpdate(NamedTuple):
    singles: int


class GeneralUpdate(NamedTuple):
    layout: StateLayout
    coefficients: Floats  # (cell, update, [β, a, b, m]); the last update holds for all later ones


type Update = PlainUpdate | HeavyBallUpdate | TargetUpdate | GeneralUpdate


@helper
def _apply_plain(
    kind: PlainUpdate, run: Any, v: Floats, gradient: BatchGradient, eta: float, update: int
) -> tuple[float, float]:
    """Apply v ← v − ηg."""
    singles = kind.singles
    values, a, b, xi, chi, xi_offset, chi_offset, next_xi_offset, _ = gradient
    a, b, sums, i = -eta * a, -eta * b, create_sums(), 0
    while i < singles:
        x = _apply_gradient(load(v, i), load(values, i), load_widened(xi, xi_offset + i), a, b)
        store(v, i, x)
        sums = accumulate_sums(sums, x, load_widened(xi, next_xi_offset + i))
        i += LANES
    while i < values.size:
        # A repeated level keeps its norm, to which all its other directions add a χ².
        x = _apply_gradient(load(v, i), load(values, i), load_widened(xi, xi_offset + i), a, b)
        noise = b * load(values, i)
        x = sqrt(fma(x, x, noise * noise * load(chi, chi_offset + i - singles)))
        store(v, i, x)
        sums = accumulate_sums(sums, x, load_widened(xi, next_xi_offset + i))
        i += LANES
    return finish_sums(sums)


@helper
def _apply_gradient(v: Vec, value: Vec, xi: Vec, a: float, b: float) -> Vec:
    return fma(value, fma(a, v, b * xi), v)


@helper
def _apply_heavy_ball(
    kind: HeavyBallUpdate, run: Any, v: Floats, gradient: BatchGradient, eta: float, update: int
) -> tuple[float, float]:
    """Apply p ← βp + g and v ← v − ηp, at a third of the general update's cost for each level."""
    singles, momentum = kind.singles, run.momentum
    values, a, b, xi, chi, xi_offset, chi_offset, next_xi_offset, _ = gradient
    width, sums, i = values.size, create_sums(), 0
    while i < width:
        x, value = load(v, i), load(values, i)
        p = fma(
            value, fma(a, x, b * load_widened(xi, xi_offset + i)), momentum * load(v, width + i)
        )
        moved = fma(-eta, p, x)
        if i >= singles:
            # A repeated level keeps the plane of v and p, rotated so that v is its first axis.
            j, noise = width + i - singles, b * value
            across = fma(noise, load_widened(xi, xi_offset + j), momentum * load(v, width + j))
            squared = fma(across, across, noise * noise * load(chi, chi_offset + i - singles))
            norm = sqrt(fma(moved, moved, eta * eta * squared))
            inverse = select_positive(norm, 1.0 / norm, 0.0)
            p = select_positive(norm, fma(moved, p, -eta * squared) * inverse, p)
            store(v, width + j, sqrt(squared) * select_positive(norm, x * inverse, 1.0))
            moved = norm
        store(v, i, moved)
        store(v, width + i, p)
        sums = accumulate_sums(sums, moved, load_widened(xi, next_xi_offset + i))
        i += LANES
    return finish_sums(sums)


@helper
def _apply_with_target(
    kind: TargetUpdate, run: Any, state: Floats, gradient: BatchGradient, eta: float, update: int
) -> tuple[float, float]:
    """Apply v ← v − ηg, with weight decay, to a state that holds v and t."""
    singles, decay = kind.singles, -eta * run.weight_decay
    values, a, b, xi, chi, xi_offset, chi_offset, next_xi_offset, c = gradient
    a, b, c, width, sums, i = -eta * a, -eta * b, -eta * c, values.size, create_sums(), 0
    while i < width:
        x, t, value = load(state, i), load(state, width + i), load(values, i)
        step = fma(c, t, fma(a, x, b * load_widened(xi, xi_offset + i)))
        x = fma(value, step, fma(decay, x + t, x))
        if i >= singles:
            # A repeated level keeps the plane of v and t, rotated so that v is its first axis.
            j = width + i - singles
            t_across, noise = load(state, width + j), b * value
            across = fma(noise, load_widened(xi, xi_offset + j), fma(c, value, decay) * t_across)
            rest = noise * noise * load(chi, chi_offset + i - singles)
            norm, minor = sqrt(fma(x, x, fma(across, across, rest))), x * t_across - across * t
            square = fma(t, t, t_across * t_across)
            inverse = select_positive(norm, 1.0 / norm, 0.0)
            area = sqrt(select_positive(norm, fma(minor, minor, rest * square), square))
            store(state, width + i, fma(x, t, across * t_across) * inverse)
            store(state, width + j, area * select_positive(norm, inverse, 1.0))
            x = norm
        store(state, i, x)
        sums = accumulate_sums(sums, x, load_widened(xi, next_xi_offset + i))
        i += LANES
    return finish_sums(sums)


@helper
def _update_vectors(
    v: Vec, p: Vec, mean: Vec, gradient: Vec, factors: tuple[float, ...]
) -> tuple[Vec, Vec, Vec]:
    p = fma(factors[BETA], p, gradient)
    v = fma(-factors[ETA] * factors[A], gradient, fma(-factors[ETA] * factors[B], p, v))
    return v, p, fma(factors[M], v, (1 - factors[M]) * mean)


@helper
def _apply_general(
    kind: GeneralUpdate, run: Any, state: Floats, gradient: BatchGradient, eta: float, update: int
) -> tuple[float, float]:
    """Apply any method of the family in methods/optimizers.py."""
    row = kind.coefficients[run.cell, min(update, kind.coefficients.shape[1] - 1)]
    layout, decay, factors = kind.layout, run.weight_decay, (eta, row[0], row[1], row[2], row[3])
    sums = _update_singles(state, layout, gradient, decay, factors)
    if layout.singles < layout.width:
        _update_repeated(state, layout, gradient, decay, factors)
        for i in range(layout.singles, layout.width, LANES):
            sums = accumulate_sums(
                sums, load(state, i), load_widened(gradient.xi, gradient.next_xi_offset + i)
            )
    return finish_sums(sums)


apply_update = dispatch_on_first_argument(
    _apply_plain, _apply_heavy_ball, _apply_with_target, _apply_general
)


@routine
def _update_singles(
    state: Floats,
    layout: StateLayout,
    gradient: BatchGradient,
    decay: float,
    factors: tuple[float, ...],
) -> Sums:
    target = _get_block_start(layout, layout.target)
    velocity = _get_block_start(layout, layout.velocity)
    average = _get_block_start(layout, layout.average)
    # The usual case gets a loop without branches.
    if velocity and not target and not average:
        return _update_single_blocks(
            state, layout.singles, (0, velocity, 0), gradient, decay, factors
        )
    return _update_single_blocks(
        state, layout.singles, (target, velocity, average), gradient, decay, factors
    )


@helper
def _update_single_blocks(
    state: Floats,
    singles: int,
    starts: tuple[int, int, int],
    gradient: BatchGradient,
    decay: float,
    factors: tuple[float, ...],
) -> Sums:
    (target, velocity, average) = starts
    (values, a, b, xi, _, xi_offset, _, next_xi_offset, c) = gradient
    zero, sums, i = splat(0.0), create_sums(), 0
    while i < singles:
        v = load(state, i)
        g = load(values, i) * fma(a, v, b * load_widened(xi, xi_offset + i))
        if target:
            t = load(state, target + i)
            g = fma(c * load(values, i), t, fma(decay, v + t, g))
        v, p, mean = _update_vectors(
            v,
            load(state, velocity + i) if velocity else zero,
            load(state, average + i) if average else zero,
            g,
            factors,
        )
        store(state, i, v)
        sums = accumulate_sums(sums, v, load_widened(xi, next_xi_offset + i))
        if velocity:
            store(state, velocity + i, p)
        if average:
            store(state, average + i, mean)
        i += LANES
    return sums


@routine
def _update_repeated(
    state: Floats,
    layout: StateLayout,
    gradient: BatchGradient,
    decay: float,
    factors: tuple[float, ...],
) -> None:
    values, a, b, xi, chi, xi_offset, chi_offset, _, c = gradient
    zero = splat(0.0)
    for i in range(layout.singles, layout.width, LANES):
        for column in range(layout.vectors + 1):
            if column < layout.vectors:
                draw = load_widened(xi, xi_offset + _get_component_index(layout, column, i))
            else:  # all the directions that the vectors do not span; lanes of padding hold no χ²
                square = load(chi, chi_offset + i - layout.singles)
                draw = select_positive(square, sqrt(square), 0.0)
            v = load(state, i) if column == 0 else zero
            t = _load_component(state, layout, layout.target, column, i)
            g = load(values, i) * fma(a, v, b * draw)
            v, p, mean = _update_vectors(
                v,
                _load_component(state, layout, layout.velocity, column, i),
                _load_component(state, layout, layout.average, column, i),
                fma(c * load(values, i), t, fma(decay, v + t, g)),
                factors,
            )
            # Vectors that the method lacks have the index 0, which v then overwrites.
            store(layout.scratch, _get_scratch_index(layout.target, column), t)
            store(layout.scratch, _get_scratch_index(layout.velocity, column), p)
            store(layout.scratch, _get_scratch_index(layout.average, column), mean)
            store(layout.scratch, _get_scratch_index(0, column), v)
        _factor_vectors(state, layout, i)


@helper
def _get_component_index(layout: StateLayout, column: int, lane: int) -> int:
    return lane + column * (layout.width - layout.singles)


@helper
def _load_component(state: Floats, layout: StateLayout, vector: int, column: int, lane: int) -> Vec:
    if vector == 0 or column > vector:
        return splat(0.0)
    return load(
        state, _get_block_start(layout, vector) + _get_component_index(layout, column, lane)
    )


@helper
def _get_scratch_index(vector: int, column: int) -> int:
    return (vector * _COLUMNS + column) * LANES


@helper
def _factor_vectors(state: Floats, layout: StateLayout, lane: int) -> None:
    """Write the triangular factor of the scratch vectors to the state, by modified Gram–Schmidt."""
    moved, columns = layout.scratch, layout.vectors + 1
    for axis in range(layout.vectors):
        inverse = splat(0.0)
        for vector in range(axis, layout.vectors):
            dot = splat(0.0)
            for c in range(columns):
                dot = fma(
                    load(moved, _get_scratch_index(axis, c)),
                    load(moved, _get_scratch_index(vector, c)),
                    dot,
                )
            if vector == axis:
                inverse = select_positive(dot, 1.0 / sqrt(dot), 0.0)
            along = dot * inverse
            store(
                state,
                _get_block_start(layout, vector) + _get_component_index(layout, axis, lane),
                along,
            )
            for c in range(columns if vector > axis else 0):
                part = load(moved, _get_scratch_index(axis, c)) * inverse * along
                store(
                    moved,
                    _get_scratch_index(vector, c),
                    load(moved, _get_scratch_index(vector, c)) - part,
                )
