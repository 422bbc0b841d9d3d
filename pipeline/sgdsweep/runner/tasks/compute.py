"""Compute the trials or the predictions of cells that share draws, as variables of the store.

The first axis of every array is the cell. `indices` are flat indices into the grid.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Ints
from sgdsweep.grid.cells import Cells
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.problem import Problem
from sgdsweep.runner.tasks.probes import choose_probe_steps, run_with_probes
from sgdsweep.simulate.engine import TrialEngine
from sgdsweep.simulate.engines import select_engine
from sgdsweep.store.schema import DECLARED_NODES, ENGINE_NAMES, PREDICTIONS
from sgdsweep.store.store import Values
from sgdsweep.theory.exact.predictor import SPREAD_VARIABLES
from sgdsweep.theory.predictor import Predictor
from sgdsweep.theory.predictors import select_predictor
from sgdsweep.tuning.references import resolve_for_trial
from sgdsweep.tuning.step_size import is_capped_by_rows

_REASON_CODES = [code for code, kind in enumerate(PREDICTIONS) if kind.startswith("none")]
_encode_kinds = np.vectorize(list(PREDICTIONS).index, [np.int64])


def compute_trials(cells: Cells, indices: Ints, process: str, trial_indices: range) -> Values:
    """Return the variables of those trials of `process`, with shape `(cell, trial, ...)`."""
    if cells.sweep.fresh_problems:
        owners = ((resolve_for_trial(cells, j, indices), range(j, j + 1)) for j in trial_indices)
        results = [compute_trials(own, indices, process, trial) for own, trial in owners]
        names = results[0].keys() - {"done"}
        return {"done": True} | {n: np.hstack([each[n] for each in results]) for n in names}
    config = cells.get_config(indices[0]).with_process(process)

    def run_group(engine: TrialEngine, problem: Problem, group: list[Cell]) -> Values:
        if config.targets:
            return run_with_probes(engine, problem, config, group, trial_indices)
        return engine.compute_trials(problem, config, group, trial_indices)

    return _map_groups(cells, indices, config, select_engine, run_group) | {"done": True}


def compute_predictions(cells: Cells, indices: Ints) -> Values:
    """Return the variables that do not depend on trials. One that no cell has is left out."""
    if cells.sweep.fresh_problems:
        owners = (resolve_for_trial(cells, j, indices) for j in range(max(cells.sweep.trials, 1)))
        return _average_over_problems([compute_predictions(own, indices) for own in owners])
    config = cells.get_config(indices[0])

    def predict_group(predictor: Predictor, problem: Problem, group: list[Cell]) -> Values:
        values = predictor.predict_variables(problem, config, group)
        values["prediction"] = _encode_kinds(values["prediction"])
        singles = [config.with_process(process) for process in config.processes]
        values["engine"] = np.array(
            [[_encode_engine(select_engine(c, cell).name) for c in singles] for cell in group]
        )
        error = problem.population_problem.approximation_error if config.loss.is_squared else np.nan
        values["approximation_error"] = np.full(len(group), error)
        if config.targets:
            values["probe_step"] = np.stack(
                [choose_probe_steps(problem, c, group) for c in singles], 1
            )
        return values | _describe_schedules(group, config.batch)

    values = _map_groups(cells, indices, config, select_predictor, predict_group)
    if cells.reference_name == "gamma_best":
        gammas = cells.broadcast(cells.get_reference()).flat[indices]
        values["tuning_capped"] = capped = np.zeros(len(indices), bool)
        for row, cell in enumerate(cells.build_cells(indices)):
            tuned = cell._replace(eta=gammas[row] / cells.get_parameters(indices[0])["d"])
            capped[row] = is_capped_by_rows(cells.get_problem(indices[row]), config, tuned)
    return values | {"predicted": True}


def _map_groups[Solver: Hashable](
    cells: Cells,
    indices: Ints,
    config: TrialConfig,
    select: Callable[[TrialConfig, Cell], Solver],
    compute: Callable[[Solver, Problem, list[Cell]], Values],
) -> Values:
    """Call `compute` for each group of cells with one problem and one engine or predictor."""
    merged: Values = {}
    for rows, problem, problem_cells in cells.group_by_problem(indices):
        groups: dict[Solver, list[int]] = defaultdict(list)
        for member, cell in enumerate(problem_cells):
            groups[select(config, cell)].append(member)
        for solver, members in groups.items():
            values = compute(solver, problem, [problem_cells[member] for member in members])
            for name, array in cells.pad_observables(values).items():
                if name not in merged:
                    merged[name] = _allocate_variable(name, array, len(indices))
                merged[name][rows[members]] = array
    return merged


def _encode_engine(name: str) -> int:
    return ENGINE_NAMES.index(name if name in ENGINE_NAMES else "other")


def _allocate_variable(name: str, like: Any, cell_count: int) -> Any:
    """Return an array for `cell_count` cells, filled as the store fills what is missing."""
    variable = DECLARED_NODES.get(name)
    fill, dtype = (variable.fill, variable.dtype) if variable else (np.nan, "float64")
    return np.full((cell_count, *like.shape[1:]), fill, dtype)


def _average_over_problems(results: Sequence[Values]) -> Values:
    """Return the mean of each problem's predictions. A flag is set if it is set for any."""
    names = set.intersection(*map(set, results)) - SPREAD_VARIABLES
    stacked = {name: np.array([values[name] for values in results]) for name in names}
    means = {
        name: array.mean(axis=0) if array.dtype.kind == "f" else array.max(axis=0)
        for name, array in stacked.items()
    }
    # If one problem has no curve, neither has the mean, and the kind has to give that reason.
    reasons = np.where(np.isin(stacked["prediction"], _REASON_CODES), stacked["prediction"], 0)
    kinds = np.where(reasons.any(axis=0), reasons.max(axis=0), means["prediction"])
    return means | {"prediction": kinds}


def _describe_schedules(cells: list[Cell], batch: int) -> Values:
    """Return the update at each recorded time, and the step size and batch size that follow it."""
    shape = len(cells), cells[0].steps.size
    step_sizes, batch_sizes = np.empty(shape), np.full(shape, float(batch))
    for cell, step_size, batch_size in zip(cells, step_sizes, batch_sizes, strict=True):
        step_size[:] = cell.eta * cell.method.d
        if not cell.schedule.is_constant:
            k = np.minimum(cell.steps, max(cell.horizon - 1, 0)).astype(float)
            step_size *= cell.schedule.compute_factors(k, cell.horizon)
            batch_size[:] = (batch * cell.schedule.compute_batch_factors(k)).round()
        if cell.stops_early:
            step_size[cell.steps > cell.horizon] = batch_size[cell.steps > cell.horizon] = np.nan
    return {
        "step": np.array([cell.steps for cell in cells]),
        "last_update": np.array([cell.horizon for cell in cells]),
        "step_size": step_sizes,
        "batch_size": batch_sizes,
    }
