"""Solve many small linear systems with the same sparsity pattern, one in each SIMD lane.

The elimination is planned once, as a list of operations. It does not pivot: the systems have large
diagonals, and the caller's error estimate would reject an inaccurate solution.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdsweep.arrays import Bools, Floats
from sgdsweep.jit import routine
from sgdsweep.simd import LANES, fma, load, splat, store

# A matrix is stored by rows, after a vector of zeros and a vector of ones. An operation whose scale
# is _INVERT takes the reciprocal.
_ZERO, _ONE, _INVERT, FIRST_ENTRY = 0, LANES, 1, 2 * LANES


class EliminationPlan(NamedTuple):
    """Operations of the form  entry ← (source − Σ left·right) × scale,  on offsets in a matrix."""

    operations: NDArray[np.uint32]  # entry, source, scale, and the end index of its terms
    terms: NDArray[np.uint32]  # left, right


def plan_elimination(pattern: Bools) -> EliminationPlan:
    """Return the plan for a matrix that is nonzero where `pattern` is true.

    The columns beyond the square part are right-hand sides, which the solutions replace.
    """
    size, width = len(pattern), len(pattern.T)
    is_nonzero, operations, terms = pattern.copy(), [], list[tuple[int, int]]()
    offsets = (FIRST_ENTRY + LANES * np.arange(pattern.size).reshape(size, width)).tolist()

    def add_operation(row: int, column: int, inner: range, scale: int) -> None:
        indices = [k for k in inner if is_nonzero[row, k] and is_nonzero[k, column]]
        if indices or (is_nonzero[row, column] and scale != _ONE):
            terms.extend((offsets[row][k], offsets[k][column]) for k in indices)
            source = offsets[row][column] if is_nonzero[row, column] else _ZERO
            operations.append((offsets[row][column], source, scale, len(terms)))
            is_nonzero[row, column] = True

    for row, column in np.ndindex(size, width):  # Crout's method: U has a unit diagonal
        scale = _ONE if column < row else _INVERT if column == row else offsets[row][row]
        add_operation(row, column, range(min(row, column)), scale)
    for row in reversed(range(size)):
        for column in range(size, width):
            add_operation(row, column, range(row + 1, size), _ONE)
    return EliminationPlan(np.array(operations, "u4"), np.array(terms, "u4").reshape(-1, 2))


@routine
def run_elimination(plan: EliminationPlan, matrix: Floats) -> None:
    """Carry out `plan` on `matrix` in place."""
    operations, terms, term = plan.operations, plan.terms, np.uint64(0)
    store(matrix, _ONE, splat(1.0))
    for index in range(operations.shape[0]):
        products = splat(0.0)
        while term < operations[index, 3]:
            products = fma(load(matrix, terms[term, 0]), load(matrix, terms[term, 1]), products)
            term += np.uint64(1)
        value, scale = load(matrix, operations[index, 1]) - products, operations[index, 2]
        value = 1.0 / value if scale == _INVERT else value * load(matrix, scale)
        store(matrix, operations[index, 0], value)


@routine
def solve_dense(system: Floats) -> None:
    """Solve one small system in place by Gauss–Jordan. Solutions replace its right-hand sides."""
    size, width = system.shape
    for pivot in range(size):
        inverse = 1 / system[pivot, pivot]
        for column in range(pivot, width):
            system[pivot, column] *= inverse
        for row in range(size):
            factor = system[row, pivot] if row != pivot else 0.0
            for column in range(pivot, width):
                system[row, column] -= factor * system[pivot, column]
