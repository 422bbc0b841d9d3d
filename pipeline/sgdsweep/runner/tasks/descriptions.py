"""The parts of a store that describe a problem, and so need no step size: limits and spectra."""

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.store.coordinates import MAX_STORED_MODES
from sgdsweep.store.schema import get_variables
from sgdsweep.store.store import Values
from sgdsweep.theory.stability.thresholds import compute_thresholds
from sgdsweep.tuning.references import get_limit_arguments, has_stability_limit


def compute_limits(cells: Cells, indices: Ints) -> Values:
    """Return the stability thresholds of the cells at `indices`; NaN where they do not apply."""
    missing = dict.fromkeys(get_variables("limits"), np.nan)
    return _stack_rows(
        [
            compute_thresholds(*get_limit_arguments(cells, index))
            if has_stability_limit(cells, index)
            else missing
            for index in indices
        ]
    )


def compute_spectra(cells: Cells, indices: Ints) -> Values:
    """Return at most `MAX_STORED_MODES` eigenvalues of each problem, with their signal weights."""
    size = min(MAX_STORED_MODES, cells.sweep.axes["d"][-1])
    problems = (
        cells.problems.get_problem(ProblemKey.from_parameters(at), at["signal"])
        for at in map(cells.get_parameters, indices)
    )
    return _stack_rows([_sample_spectrum(problem, size) for problem in problems])


def _stack_rows(rows: list[Values]) -> Values:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _sample_spectrum(problem: Problem, size: int) -> dict[str, Floats]:
    levels, d = problem.levels, problem.d
    ranks = np.arange(1, min(d, size) + 1)  # a table's intercept makes `problem.d` one larger
    if d > MAX_STORED_MODES:  # readable on linear and logarithmic axes alike
        spaced = np.append(
            np.geomspace(1, d, MAX_STORED_MODES // 2), np.linspace(1, d, MAX_STORED_MODES // 2)
        )
        ranks = np.unique(spaced.round()).astype(np.int64)
    level = np.searchsorted(np.cumsum(levels.counts), ranks)
    null_weight = levels.null_signal / max(1.0, d - levels.counts.sum())
    weights = np.append(levels.signal / levels.counts, null_weight)[level]
    if problem.coordinates is not None and problem.unbinned is None:
        weights = problem.coordinates[ranks - 1] ** 2
    eigenvalues = np.append(levels.values, 0.0)[level]
    columns = {"eigenvalue": eigenvalues, "signal_weight": weights, "position": ranks}
    padding = np.full(size - ranks.size, np.nan)
    return {name: np.append(values, padding) for name, values in columns.items()}


DESCRIPTIONS = {"limits": compute_limits, "spectra": compute_spectra}
