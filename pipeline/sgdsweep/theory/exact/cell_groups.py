"""Group the cells of one problem into arrays with a row for each cell.

A group shares the interpreter's overhead, which would otherwise exceed the cost of a small cell's
trials. A cell's results do not depend on the other cells in its group.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.cell import Cell
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem
from sgdsweep.theory.quadrature import get_quadrature

_MAX_ARRAY_SIZE = 2**16  # of a group's largest array, so that it stays in the CPU's cache


class CellGroup(NamedTuple):
    """Cells with the same quadratures. A cell without a closed form is a group by itself."""

    problem: Problem
    first_cell: Cell  # its schedule and method are those of every cell
    eta: Floats  # cell × 1
    sigma: Floats  # cell × 1, including all noise that does not depend on the error
    steps: Ints  # cell × time: the number of updates that have moved the iterate
    quadrature: Levels
    limit: Levels | None  # the quadrature for the limiting law
    unbinned: Levels | None  # the quadrature for the true spectrum, if the problem's is binned


def _get_quadratures(problem: Problem, cell: Cell) -> tuple[Levels, Levels | None, Levels | None]:
    # With a velocity the quadrature is found by refinement. A training set keeps all its modes.
    if cell.method.vectors.velocity or problem.data.is_training_set:
        return problem.levels, None, problem.unbinned
    eta = cell.eta * cell.schedule.peak * (1 + cell.method.weight_decay / problem.levels.values[0])
    return (
        get_quadrature(problem.levels, eta, cell.horizon),
        problem.limit and get_quadrature(problem.limit[1], eta, cell.horizon, is_flow=True),
        problem.unbinned and get_quadrature(problem.unbinned, eta, cell.horizon),
    )


def iter_cell_groups(
    problem: Problem, cells: Sequence[Cell]
) -> Iterator[tuple[list[int], CellGroup]]:
    """Yield each group's indices in `cells`, and the group."""
    cells = [cell.with_sigma(problem.compute_noise_std(cell.sigma)) for cell in cells]
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, cell in enumerate(cells):
        can_share = cell.has_modes and not problem.data.is_training_set
        key = _get_quadratures(problem, cell), cell.stationary, None if can_share else index
        groups.setdefault(key, []).append(index)
    for indices in groups.values():
        quadratures = _get_quadratures(problem, cells[indices[0]])
        node_count = max(quadrature.values.size for quadrature in quadratures if quadrature)
        size = _MAX_ARRAY_SIZE // (node_count * max(node_count, cells[0].steps.size, 64))
        for batch in itertools.batched(indices, max(1, size), strict=False):
            eta, sigma = np.array([[cells[i].eta, cells[i].sigma] for i in batch]).T[..., None]
            steps = np.array([cells[i].moving_steps for i in batch])
            yield list(batch), CellGroup(problem, cells[batch[0]], eta, sigma, steps, *quadratures)
