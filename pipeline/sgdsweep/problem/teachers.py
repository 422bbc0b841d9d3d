"""The teacher W* of a model with a weight matrix."""

import functools
import math

from sgdsweep.arrays import Floats
from sgdsweep.problem.draws import draw_orthonormal_columns
from sgdsweep.problem.problem import Problem


def get_teacher(problem: Problem, width: int, seed: int, signal: Floats | None = None) -> Floats:
    """Return W* in the eigenbasis of the population, with shape `(d, width)`.

    It is the matrix that the signal or the table gives. Otherwise W*ᵢₘ = √d·cᵢ·Oᵢₘ, for orthonormal
    columns O that depend on `seed`.

    Args:
        problem: The problem, with or without a training set.
        width: The number of columns M.
        seed: The sweep's seed.
        signal: One trial's coordinates c, with shape `(d,)`, if the signal is random.
    """
    population = problem.population_problem
    if population.teacher is not None:
        return population.teacher
    signal = population.get_signal() if signal is None else signal
    return signal[:, None] * _draw_directions(problem.d, width, seed)


@functools.lru_cache(maxsize=4)
def _draw_directions(d: int, width: int, seed: int) -> Floats:
    """Return √d·O, whose entries have mean square 1. For `width` > d, its rows are orthogonal."""
    short, long = sorted((d, width))
    vectors = math.sqrt(long) * draw_orthonormal_columns(["teacher", seed, d, width], long, short)
    return vectors if d >= width else vectors.T
