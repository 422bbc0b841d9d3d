"""Take a *stride* of many updates of the second moments at once.

Over a stride the moments are a polynomial in k that satisfies their difference equation at the
Radau points. That solves the discrete recursion itself, and is stable however stiff the levels are.
Each level takes one small linear solve, and one more solve couples the levels through the risk.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from sgdsweep import simd
from sgdsweep.arrays import Floats, Ints
from sgdsweep.jit import constant, helper, routine
from sgdsweep.methods.cell import StateVectors
from sgdsweep.simd import LANES, Vec, allocate_aligned, fma, load, splat, store, sum_lanes
from sgdsweep.theory.coefficients import FACTOR, CoefficientTable, evaluate_coefficients
from sgdsweep.theory.exact import elimination, moments
from sgdsweep.theory.exact.elimination import FIRST_ENTRY, EliminationPlan, solve_dense
from sgdsweep.theory.exact.moments import BLOCK, MIN_NOISE, SHARE, VALUE, VV, Dynamics

DEGREE = 6
# The Radau points on [0, 1]; NumPy gives the real roots a complex type. A stride of H updates maps
# them to [−½, H − ½], since a sum over the updates is that integral up to terms in 1/H².
_POINTS = (1 + legendre.legroots([0] * (DEGREE - 1) + [-1, 1]).real) / 2
_TOP_CHEBYSHEV = 2.0 ** (1 - 2 * DEGREE)  # the highest coefficient of y^DEGREE on [0, 1]
_SIDE_COUNT = 1 + DEGREE  # right-hand sides: the initial values, and a unit of s² at each point
# Not inlined, since `_solve_block` would be slow to compile with three copies of it.
_compute_change = routine(lambda *arguments: moments.compute_change(*arguments))


class MomentSystem(NamedTuple):
    """The moments of all levels, their dynamics, and the scratch arrays of a stride."""

    state: Floats  # see `moments.make_initial_state`
    dynamics: Dynamics
    moments: Ints  # the offset in a block of each moment in use
    error_index: int  # in `moments`, of E v²
    observed_index: int  # of the square of the observed vector, which is v or its average
    mean_index: int  # of the observed vector times t
    plan: EliminationPlan
    matrix: Floats
    solutions: Floats  # block × unknown × side × lane; the first side ends as the increments
    coefficients: Floats  # point × lane
    basis: Floats  # point × (powers, then their inverse, from increments to coefficients of powers)
    slopes: Floats  # point × point, from increments to the change in one update
    coupling: Floats
    unit: Floats  # a block of moments, all 0 between uses
    change: Floats  # a block of their changes
    polynomials: Floats  # observable × power


@functools.cache
def _plan_stride(vectors: StateVectors) -> EliminationPlan:
    ranks = np.array([moments.RANKS[moment] for moment in moments.list_moments(vectors)])
    same_moment, same_point = np.eye(ranks.size, dtype=bool), np.eye(DEGREE, dtype=bool)
    pattern = np.kron(ranks[:, None] >= ranks, same_point)
    pattern |= np.kron(same_moment, np.ones_like(same_point))
    sides = np.tile(np.column_stack([np.ones(DEGREE, bool), same_point]), (ranks.size, 1))
    return elimination.plan_elimination(np.hstack([pattern, sides]))


def make_system(
    state: Floats, dynamics: Dynamics, vectors: StateVectors, observable_count: int
) -> MomentSystem:
    """Return a system that updates `state` in place."""
    used = moments.list_moments(vectors)
    size = len(used) * DEGREE
    observed, mean = (moments.AA, moments.AT) if vectors.average else (VV, moments.VT)
    return MomentSystem(
        state=state,
        dynamics=dynamics,
        moments=np.array(used),
        error_index=used.index(VV),
        observed_index=used.index(observed),
        mean_index=used.index(mean) if vectors.target else 0,
        plan=_plan_stride(vectors),
        matrix=allocate_aligned(FIRST_ENTRY + size * (size + _SIDE_COUNT) * LANES),
        solutions=allocate_aligned(state.size // BLOCK * size * _SIDE_COUNT * LANES),
        coefficients=allocate_aligned(DEGREE, LANES),
        basis=np.empty((DEGREE, 2 * DEGREE)),
        slopes=np.empty((DEGREE, DEGREE)),
        coupling=np.empty((DEGREE, DEGREE + 1)),
        unit=allocate_aligned(BLOCK),
        change=allocate_aligned(BLOCK),
        polynomials=np.empty((observable_count, DEGREE)),
    )


@routine
def _set_basis(system: MomentSystem, length: float) -> None:
    """Set `basis` and `slopes` for powers of y = (k − start)/length."""
    basis, differences, unit = system.basis, system.coupling, 1 / length
    midpoint = 0.5 if system.dynamics.is_flow else 0.0  # the flow is taken at an update's midpoint
    for point in range(DEGREE):
        y, power, difference = _POINTS[point] - unit / 2, 1.0, 0.0
        for n in range(DEGREE):
            difference = difference * (y + unit) + power * unit  # of y^(n + 1), over one update
            power *= y
            basis[point, n], basis[point, DEGREE + n] = power + midpoint * difference, point == n
            differences[point, n] = difference
    solve_dense(basis)
    for point in range(DEGREE):
        for other in range(DEGREE):
            slope = 0.0
            for n in range(DEGREE):
                slope += differences[point, n] * basis[n, DEGREE + other]
            system.slopes[point, other] = slope


@helper
def _locate_entry(system: MomentSystem, row: int, column: int) -> int:
    return FIRST_ENTRY + (row * (system.moments.size * DEGREE + _SIDE_COUNT) + column) * LANES


@helper
def _locate_solution(system: MomentSystem, offset: int, moment: int, point: int) -> int:
    unknown = (offset // BLOCK * system.moments.size + moment) * DEGREE + point
    return unknown * _SIDE_COUNT * LANES


@helper
def _store_change(system: MomentSystem, point: int, column: int) -> None:
    """Copy `change` to a column of the matrix, in the equations of one point."""
    for index, moment in enumerate(system.moments):
        entry = _locate_entry(system, index * DEGREE + point, column)
        store(system.matrix, entry, load(system.change, moment))


@routine
def _solve_block(system: MomentSystem, offset: int) -> None:
    """Solve for the increments of the block at `offset`, at each point and for each side."""
    state, unit, change, dynamics = system.state, system.unit, system.change, system.dynamics
    size, zero = system.moments.size * DEGREE, splat(0.0)
    value, share = load(state, offset + VALUE), load(state, offset + SHARE)
    for point, coefficients in enumerate(system.coefficients):
        _compute_change(state, offset, value, splat(MIN_NOISE), dynamics, coefficients, change)
        _store_change(system, point, size)
        _compute_change(unit, constant(0), value, share, dynamics, coefficients, change)
        _store_change(system, point, size + 1 + point)
        for index, moment in enumerate(system.moments):
            store(unit, moment, splat(-1.0))
            _compute_change(unit, constant(0), value, zero, dynamics, coefficients, change)
            store(unit, moment, zero)
            for other in range(DEGREE):
                entry = _locate_entry(system, index * DEGREE + point, index * DEGREE + other)
                store(system.matrix, entry, splat(system.slopes[point, other]))
            store(change, moment, load(change, moment) + system.slopes[point, point])
            _store_change(system, point, index * DEGREE + point)
    elimination.run_elimination(system.plan, system.matrix)
    first = _locate_solution(system, offset, 0, 0)
    for row in range(size):
        for side in range(_SIDE_COUNT):
            solution = load(system.matrix, _locate_entry(system, row, size + side))
            store(system.solutions, first + (row * _SIDE_COUNT + side) * LANES, solution)


@routine
def solve_stride(
    system: MomentSystem, table: CoefficientTable, panel: int, k: float, length: float, norm: float
) -> None:
    """Find the increments over `length` updates from `k`, where Σ E v² is `norm`.

    The state does not change until `apply_stride`.
    """
    _set_basis(system, length)
    for point, out in enumerate(system.coefficients):
        panel = evaluate_coefficients(table, panel, k + _POINTS[point] * length - 0.5, out)
    for offset in range(0, system.state.size, BLOCK):
        _solve_block(system, offset)
    # At each point, s² is σ² plus `norm` plus the increments, which are linear in s² themselves.
    coupling, solutions = system.coupling, system.solutions
    for point in range(DEGREE):
        for side in range(_SIDE_COUNT):
            sums = splat(0.0)
            for offset in range(0, system.state.size, BLOCK):
                first = _locate_solution(system, offset, system.error_index, point)
                sums = sums + load(solutions, first + side * LANES)
            if side:
                coupling[point, side - 1] = (point == side - 1) - sum_lanes(sums)
            else:
                coupling[point, DEGREE] = system.dynamics.variance + norm + sum_lanes(sums)
    solve_dense(coupling)
    for first in range(0, solutions.size, _SIDE_COUNT * LANES):
        increment = load(solutions, first)
        for point in range(DEGREE):
            response = load(solutions, first + (1 + point) * LANES)
            increment = fma(coupling[point, DEGREE], response, increment)
        store(solutions, first, increment)


@helper
def _combine_increments(system: MomentSystem, offset: int, moment: int, factors: Floats) -> Vec:
    """Return the sum over the points of `factors` times a moment's increments."""
    sums = splat(0.0)
    for point in range(DEGREE):
        increment = load(system.solutions, _locate_solution(system, offset, moment, point))
        sums = fma(factors[point], increment, sums)
    return sums


@routine
def evaluate_mean_change(system: MomentSystem, offset: int, y: float) -> Vec:
    """Return the change of a block's E v̄·t over the share `y` of the stride."""
    change = splat(0.0)
    for power in range(DEGREE - 1, -1, -1):
        factors = system.basis[power, DEGREE:]
        change = y * (change + _combine_increments(system, offset, system.mean_index, factors))
    return change


@routine
def apply_stride(system: MomentSystem) -> None:
    """Add the solved stride's increments to the state."""
    factors = system.coupling[0]
    for point in range(DEGREE):
        factors[point] = 0.0
        for power in range(DEGREE):
            factors[point] += system.basis[power, DEGREE + point]
    for offset in range(0, system.state.size, BLOCK):
        for index, moment in enumerate(system.moments):
            increment = _combine_increments(system, offset, index, factors)
            store(system.state, offset + moment, load(system.state, offset + moment) + increment)


@routine
def estimate_error(system: MomentSystem, moment: int, weights: Floats) -> float:
    """Return Σ |weights · the highest Chebyshev term|, which exceeds the polynomial's error.

    A level that oscillates or jumps increases it too, so none is smoothed over.
    """
    sums = splat(0.0)
    for offset in range(0, system.state.size, BLOCK):
        term = _combine_increments(system, offset, moment, system.basis[DEGREE - 1, DEGREE:])
        sums = sums + simd.compute_abs(term * load(weights, offset // BLOCK * LANES))
    return float(sum_lanes(sums) * _TOP_CHEBYSHEV)


@routine
def estimate_midpoint_errors(
    system: MomentSystem, length: float, slow_rate: float
) -> tuple[float, float]:
    """Return the error from taking the flow at each update's midpoint, for slow and fast levels.

    The error of levels with a rate below `slow_rate` accumulates over strides. The rest decays.
    """
    slow_error = fast_error = 0.0
    for point in range(0, DEGREE, DEGREE - 1):
        slow = fast = splat(0.0)
        eta = system.dynamics.eta * system.coefficients[point, FACTOR]
        for offset in range(0, system.state.size, BLOCK):
            rate = load(system.state, offset + VALUE) * (2 * eta)
            slope = _combine_increments(system, offset, system.error_index, system.slopes[point])
            lag = simd.compute_abs(rate * slope)
            slow = slow + simd.select_positive(rate - slow_rate, 0.0, lag * rate * length)
            fast = fast + simd.select_positive(rate - slow_rate, lag, 0.0)
        slow_error, fast_error = max(slow_error, sum_lanes(slow)), max(fast_error, sum_lanes(fast))
    return slow_error / 12, fast_error / 12


@routine
def fit_curves(system: MomentSystem, weights: Floats) -> None:
    """Set `polynomials` to the change over the stride of each observable, a row of `weights`."""
    for power in range(DEGREE):
        factors = system.basis[power, DEGREE:]
        for row in range(len(weights)):
            sums = splat(0.0)
            for offset in range(0, system.state.size, BLOCK):
                term = _combine_increments(system, offset, system.observed_index, factors)
                sums = fma(term, load(weights[row], offset // BLOCK * LANES), sums)
            system.polynomials[row, power] = sum_lanes(sums)


@helper
def evaluate_curve_change(system: MomentSystem, row: int, y: float) -> float:
    """Return the change of observable `row` over the share `y` of the stride."""
    change = 0.0
    for power in range(DEGREE - 1, -1, -1):
        change = y * (change + system.polynomials[row, power])
    return change
