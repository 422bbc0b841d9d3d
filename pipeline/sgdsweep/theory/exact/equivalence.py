"""Reduce a cell's problem to the form that the exact solvers take."""

import functools
from dataclasses import replace

from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.levels import merge_repeated_values
from sgdsweep.problem.preconditioners import precondition_problem
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.starts import fold_start_into_signal


def get_equivalent_problem(problem: Problem, config: TrialConfig) -> Problem:
    """Return a problem with the same mean observables, from w = 0 and without a preconditioner."""
    problem = fold_start_into_signal(problem, config.init)
    problem = precondition_problem(problem, config.preconditioner, tuple(config.observables))
    has_distinct_values = config.preconditioner.is_identity and config.test_spectrum.is_identity
    # Rows have a column for each mode, so their levels stay as they are.
    keeps_levels = has_distinct_values or problem.data.rows is not None
    return problem if keeps_levels else _merge_levels(problem)


@functools.lru_cache(maxsize=4)  # quadratures and limits are cached for each problem object
def _merge_levels(problem: Problem) -> Problem:
    levels = merge_repeated_values(problem.levels)
    unbinned = problem.unbinned and merge_repeated_values(problem.unbinned)
    return replace(problem, levels=levels, unbinned=unbinned, coordinates=None)
