"""Determine the reference step sizes of a grid, which have to be known before it has cells.

`stability_fraction`, `rule_fraction` and `tuned_fraction` give γ as a multiple of a *reference* γ.
References form an array over the axes that they depend on. A *position* is a flat index into it.
"""

import math
from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats, Ints, Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, REFERENCES
from sgdsweep.grid.cells import Cells
from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.piecewise_schedule import MAX_KNOTS
from sgdsweep.methods.schedules import Optimal
from sgdsweep.problem.preconditioners import precondition_problem
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.theory.stability import thresholds
from sgdsweep.tuning.schedule import find_optimal_schedule
from sgdsweep.tuning.step_size import is_tuned_by_theory, tune_gammas

_GUESS_SHARE = 0.1  # of a usual step size of SGD, since most other rules take smaller ones
_NEUTRAL_PARAMETERS = frozenset(
    axis.parameter for axis in AXES.values() if not axis.affects_stability_limit
)


def has_stability_limit(cells: Cells, index: int) -> bool:
    """Return whether the theory of limits covers every parameter that may move the cell's limit."""
    values, neutral = cells.get_parameters(index), _NEUTRAL_PARAMETERS | {"model"}
    parameters = cells.get_custom_parameters(index) | values["features"].custom_parameters
    is_covered = parameters - neutral <= thresholds.LIMIT_PARAMETERS
    return bool(values["model"].has_stability_limit and is_covered)


def get_limit_arguments(cells: Cells, index: int) -> tuple[Problem, TrialConfig, Method]:
    """Return the arguments of the functions in `thresholds`, for the cell at flat `index`."""
    at = cells.get_parameters(index)
    method = cells.get_method(at)._replace(clip=math.inf)  # a limit is that of the unclipped method
    problem = cells.problems.get_reference_problem(ProblemKey.from_parameters(at))
    return precondition_problem(problem, at["preconditioner"]), cells.get_config(index), method


def get_reference_indices(cells: Cells) -> Ints:
    """Return the flat index of one cell for each position."""
    return cells.get_flat_indices({}, tuple(map(str, cells.get_reference().dims))).ravel()


def compute_references(cells: Cells, indices: Ints) -> Floats:
    """Return a row for each cell of `indices`: its reference γ, then any optimal schedule."""
    rows = np.full((len(indices), 1 if cells.optimal_factors is None else 1 + MAX_KNOTS), np.nan)
    if cells.reference_name != "gamma_best":
        rows[:, 0] = [_compute_limit(cells, index) for index in indices.tolist()]
        return rows
    cells, groups = cells.with_placeholder_references(), label_tuning_groups(cells, indices)
    for label in np.unique(groups):
        members = np.flatnonzero(groups == label)
        index, group = indices[members[0]], cells.build_cells(indices[members])
        problem, config = cells.get_problem(index), cells.get_config(index).with_process("sgd")
        if isinstance(cells.get_parameters(index)["schedule"], Optimal):
            for member, cell in zip(members, group, strict=True):
                rows[member, 0], factors = find_optimal_schedule(problem, config, cell)
                rows[member, 1 : 1 + factors.size] = factors
        else:
            guess = _GUESS_SHARE * _guess_gamma(cells, index)
            rows[members, 0] = tune_gammas(problem, config, group, guess)
    return rows


def label_tuning_groups(cells: Cells, indices: Ints) -> Ints:
    """Return the same label for cells that differ only in their horizon, and so share pilots."""
    positions = zip(cells.dims, np.unravel_index(indices, cells.shape), strict=True)
    return np.ravel_multi_index([x * (dim != "horizon") for dim, x in positions], cells.shape)


def write_references(coordinates: Mapping[str, Labelled], positions: Any, rows: Floats) -> None:
    """Write `rows` from `compute_references` into `coordinates`, at `positions`."""
    coordinates["gamma_unit"].values.reshape(-1, 1)[positions] = rows[:, :1]
    if "optimal_factor" in coordinates:
        coordinates["optimal_factor"].values.reshape(-1, MAX_KNOTS)[positions] = rows[:, 1:]


def resolve_step_sizes(cells: Cells) -> Cells:
    """Return `cells` with all their references, computed in this thread."""
    if cells.reference is None:
        return cells
    coordinates = {"gamma_unit": cells.reference} | cells.step_size_coordinates
    coordinates = {name: values.copy() for name, values in coordinates.items()}
    indices = get_reference_indices(cells)
    write_references(coordinates, np.arange(indices.size), compute_references(cells, indices))
    return cells.with_step_size_coordinates(coordinates)


def is_reference_per_problem(cells: Cells, config: TrialConfig, cell: Cell) -> bool:
    """Return whether `fresh_problems` gives each problem its own reference γ in that cell."""
    if cells.reference is None or not cells.problems.has_costly_problems:
        return False
    return cells.reference_name != "gamma_best" or is_tuned_by_theory(config, cell)


def resolve_for_trial(cells: Cells, trial: int, indices: Ints) -> Cells:
    """Return `cells` with the problem of `trial` under `fresh_problems`.

    The cells at `indices` get that problem's own reference, wherever theory alone gives one.
    Another problem's limit may be far too high, and no interval would cover its randomness.
    """
    own = cells.with_trial_problems(trial)
    if cells.reference is None or not cells.problems.has_costly_problems:
        return own
    positions = np.arange(cells.reference.size).reshape(cells.reference.shape)
    positions = cells.broadcast(cells.reference.copy(data=positions)).flat[indices]
    positions = np.unique(positions)
    coordinates = {name: values.copy() for name, values in cells.step_size_coordinates.items()}
    # The tasks of this trial and those of the predictions need the same references.
    lock, rows = cells.trial_references.setdefault(trial, (Lock(), {}))
    for position, index in zip(positions, get_reference_indices(cells)[positions], strict=True):
        if is_reference_per_problem(cells, cells.get_config(index), *cells.build_cells([index])):
            with lock:
                if position not in rows:
                    rows[position] = compute_references(own, np.array([index]))
            write_references(coordinates, position, rows[position])
    return own.with_step_size_coordinates(coordinates)


def approximate_step_sizes(cells: Cells) -> Cells:
    """Return cells to plan with, whose costly problems and references are cheap approximations."""
    approximate = cells.with_approximate_problems()
    if not cells.reference_is_costly:
        return approximate
    return approximate.with_reference(
        approximate.tabulate(REFERENCES["gamma_max"], lambda i: _guess_gamma(approximate, i))
    )


def _compute_limit(cells: Cells, index: int) -> float:
    if not has_stability_limit(cells, index):
        raise InputError(
            f"grid.{cells.dims[-1]} needs a limit of stability, and the theory has none for "
            f"{cells.get_labels(index)}; use gamma or tuned_fraction"
        )
    problem, config, method = get_limit_arguments(cells, index)
    if cells.reference_name == "gamma_rule":
        return thresholds.compute_gamma_rule(problem, config.batch)
    return thresholds.get_gamma_max(problem, config, method.to_limit_method())


def _guess_gamma(cells: Cells, index: int) -> float:
    """Return a γ of the right order of magnitude for SGD with the cell's momentum."""
    problem, config, method = get_limit_arguments(cells, index)
    gap = float(method.to_limit_method().compute_coefficients().gap)
    return thresholds.compute_gamma_rule(problem, config.batch) * gap / 4
