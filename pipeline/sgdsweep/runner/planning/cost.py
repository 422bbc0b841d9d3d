"""Add up what engines, predictors and tuning say that a grid will cost, in seconds on one core."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.errors import InputError
from sgdsweep.grid.cells import Cells
from sgdsweep.grid.combinations import MAX_COPIED_VALUES
from sgdsweep.methods.cost import Workload
from sgdsweep.methods.schedules import Optimal
from sgdsweep.problem.bases import MAX_DENSE_D
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.simulate.engines import select_engine
from sgdsweep.store.layout import StoreLayout
from sgdsweep.theory.predictors import is_curve_likely, select_predictor
from sgdsweep.tuning.pilots import count_settling_trials, estimate_pilot_seconds
from sgdsweep.tuning.references import is_reference_per_problem
from sgdsweep.tuning.step_size import TuningCost, estimate_tuning_cost

CALL_SECONDS = 4e-4  # for each set of cells that share draws, and each process
MAX_CORE_YEARS, MAX_TRIAL_DAYS = 10, 30
_MIN_SECONDS = 1e-9  # work that costs nothing would not count as missing
_DAY_SECONDS = 86_400.0
_COST_NEUTRAL_PARAMETERS = ("gamma", "sigma", "horizon")  # they change only the update count
_LIMIT_SHARE = 0.1  # of a cell's predictions, for its limit of stability
_BUILD_SECONDS = 4e-3  # of Python, for each fresh problem
_REDUCE_CELL_SECONDS, _REDUCE_VALUE_SECONDS = 3e-5, 5e-8  # for each reduction
_MIN_TASK_SECONDS, _MAX_TASK_SECONDS = 0.05, 2.0
_TASKS_PER_SECOND = 40  # that a large cluster is given; the driver manages a few times that
_MIN_TASKS_PER_THREAD = 32  # so that all threads end together


class Costs(NamedTuple):
    """Estimates for each cell, in seconds unless named otherwise."""

    trial: Floats  # with shape (cell, process)
    prediction: Floats
    reference: Floats  # finding its reference γ
    curves: Floats  # the part of `reference` that is predicted curves,
    pilots: Floats  # and the part that is pilot trials
    setup: Floats  # work that cells share, which counts in the first cell that needs it
    longest_trial: Floats  # of those that it stores, and of its pilots
    rebuilding: Floats  # what each task of its predictions spends on `fresh_problems`
    memory_bytes: Floats  # in one thread
    trial_group_size: Floats  # trials that its engine runs together
    level_count: Floats  # in its state, if `levels` could reduce that; otherwise 0


def estimate_costs(cells: Cells, update_counts: Ints) -> Costs:
    """Return the costs for `update_counts` updates in each cell. No costly problem is built.

    Raises:
        InputError: If no engine can run a cell, or a cell lacks the theory that it needs.
    """
    arrays, seen_keys = np.zeros((len(Costs._fields) - 1, cells.count)), set[Hashable]()
    costs = Costs(np.zeros((cells.count, len(cells.sweep.processes))), *arrays)
    for indices, values, workload in _iter_workloads(cells, update_counts):
        if workload.dense_d > min(MAX_DENSE_D, MAX_COPIED_VALUES // cells.times.size):
            raise InputError(
                f"grid: optimizer {values['optimizer'].label!r} sees a dense covariance in a "
                "random basis, in the native one of random features or a dataset, and on a "
                f"training set; that allows d up to {MAX_DENSE_D:,}, and times × d up to "
                f"{MAX_COPIED_VALUES:.0e}"
            )
        estimates, setups = _estimate_workload(cells, values, workload)
        for name, value in estimates.items():
            getattr(costs, name)[indices] = value
        costs.setup[indices[0]] = sum(setups[key] for key in setups if key not in seen_keys)
        seen_keys.update(setups)
    for seconds in costs.trial, costs.prediction:
        seconds.clip(_MIN_SECONDS, out=seconds)
    return costs


def _iter_workloads(
    cells: Cells, update_counts: Ints
) -> Iterator[tuple[Ints, dict[str, Any], Workload]]:
    """Yield each workload, after the flat indices of its cells and the parameters of one."""
    dims = cells.filter_dims(lambda axis: axis.parameter in _COST_NEUTRAL_PARAMETERS)
    axes = list(map(cells.dims.index, dims))
    table = np.moveaxis(cells.get_flat_indices({}), axes, range(-len(axes), 0))
    table = table.reshape(-1, math.prod(cells.shape[axis] for axis in axes))
    counts, shared_count = update_counts[table].astype(float), cells.group_by_draws({}).shape[1]
    longest = table[np.arange(len(table)), counts.argmax(axis=1)]
    get_size = functools.cache(cells.problems.estimate_size)
    for indices, row, cell in zip(table, counts, cells.build_cells(longest), strict=True):
        values, config = cells.get_parameters(indices[0]), cells.get_config(indices[0])
        size = get_size(ProblemKey.from_parameters(values), config.test_spectrum)
        yield indices, values, Workload(config.with_process("sgd"), cell, size, row, shared_count)


def _estimate_workload(
    cells: Cells, values: Mapping[str, Any], workload: Workload
) -> tuple[dict[str, Any], dict[Hashable, float]]:
    """Return fields of `Costs` by name, and the seconds of each piece of setup work by its key."""
    sweep, (config, cell, size, update_counts, shared_count) = cells.sweep, workload
    predictor, key = select_predictor(config, cell), ProblemKey.from_parameters(values)
    parts = [predictor.estimate_cost(workload)]
    # The prediction of each process, and the Volterra equation or other curves beside them.
    prediction = (len(sweep.processes) + 1) * parts[0].seconds
    trial, longest_trial = np.empty((update_counts.size, len(sweep.processes))), np.zeros(1)
    for column, process in zip(trial.T, sweep.processes, strict=True):
        single = config.with_process(process)
        parts.append(select_engine(single, cell).estimate_cost(workload._replace(config=single)))
        column[:] = parts[-1].seconds
        needs_pilots = sweep.targets and not is_curve_likely(predictor, single, cell)
        if needs_pilots:  # to place the probes
            prediction = prediction + count_settling_trials(update_counts) * column * shared_count
        if needs_pilots or sweep.trials:
            longest_trial = np.maximum(longest_trial, column)
        if single.has_equal_trials and not sweep.fresh_problems:
            column /= max(1, sweep.trials)
    tuning, rebuilding = TuningCost(other=_LIMIT_SHARE * prediction), 0.0
    if cells.reference_name == "gamma_best":
        is_optimal = isinstance(values["schedule"], Optimal)
        tuning = estimate_tuning_cost(workload, optimizes_schedule=is_optimal)
        if np.any(tuning.pilots):
            longest_trial = np.maximum(longest_trial, estimate_pilot_seconds(workload, 1))
    factoring = parts[0].factoring_seconds + parts[-1].factoring_seconds
    setups = dict(item for part in parts for item in part.setup_seconds.items())
    if sweep.fresh_problems:  # each trial builds its own problem, and so does its prediction
        steps = map(cells.problems.estimate_build_cost, cells.problems.list_build_steps(key))
        building = _BUILD_SECONDS + sum(seconds for seconds, _, _ in steps) + factoring
        # The first task that needs the problem's own reference finds it for all others.
        own = sum(tuning) * is_reference_per_problem(cells, config, cell) / cells.shape[-1]
        own = building / shared_count + own / (len(sweep.processes) + 1)
        trial += np.reshape(own, (-1, 1))
        problem_count = max(sweep.trials, 1)
        prediction, rebuilding = (prediction + own) * problem_count, building * problem_count
    elif factoring:
        setups[key, config.basis, parts[0].factoring_seconds] = factoring
    can_bin = cell.method.optimizer.is_linear and config.features.kind == "gaussian"
    return {
        "trial": trial,
        "prediction": prediction,
        "reference": sum(tuning),
        "curves": tuning.curves,
        "pilots": tuning.pilots,
        "longest_trial": longest_trial,
        "rebuilding": rebuilding,
        "memory_bytes": max(part.memory_bytes for part in parts),
        "trial_group_size": max(part.trial_group_size for part in parts),
        "level_count": size.levels * (can_bin and not sweep.has_training_set),
    }, setups


def list_build_costs(cells: Cells) -> list[tuple[float, float, float]]:
    """Return the seconds, peak bytes and retained bytes of each task that builds a problem."""
    dims = cells.filter_dims(lambda axis: axis.affects_problem and axis.affects_stability_limit)
    values = map(cells.get_parameters, cells.get_flat_indices({}, dims).flat)
    keys = map(ProblemKey.from_parameters, values)
    steps = {step for key in keys for step in cells.problems.list_build_steps(key)}
    return list(map(cells.problems.estimate_build_cost, steps))


def estimate_reduction_seconds(layout: StoreLayout, parts: Iterable[str]) -> float:
    """Return the time that the reductions named in `parts` take for one cell."""
    root = {v.name: v for part in ("trials", "predictions") for v in layout.parts.get(part, ())}
    inputs = [root[name] for part in parts for name in REDUCTIONS[part].get_input_names(root)]
    value_count = sum(math.prod(layout.sizes[dim] for dim in variable.extra) for variable in inputs)
    return _REDUCE_CELL_SECONDS * len(list(parts)) + _REDUCE_VALUE_SECONDS * value_count


def choose_task_seconds(total_seconds: float, thread_count: int) -> float:
    """Return a task length at which the driver keeps the threads busy, and a lost task is cheap."""
    max_seconds = max(_MAX_TASK_SECONDS, thread_count / _TASKS_PER_SECOND)
    seconds = total_seconds / (_MIN_TASKS_PER_THREAD * max(thread_count, 2))
    return min(max(seconds, _MIN_TASK_SECONDS), max_seconds)


def check_work_limits(cells: Cells, costs: Costs) -> None:
    """Raise InputError if the sweep, or one of its trials, would take beyond the stated limits."""
    tuning = costs.reference.sum() / len(cells.sweep.axes[cells.dims[-1]])
    seconds = costs.trial.sum() * cells.sweep.trials + costs.prediction.sum() + tuning
    years = seconds / (365 * _DAY_SECONDS)
    days = max(costs.longest_trial.max(), costs.prediction.max()) / _DAY_SECONDS
    remedy = "lower time.stop, grid.d or trials, or give the spectrum `levels`"
    if costs.pilots.any():
        remedy += "; tuned_fraction runs pilot trials here, even with trials = 0"
    if years > MAX_CORE_YEARS:
        raise InputError(f"grid: about {years:.3g} core-years, over {MAX_CORE_YEARS}; {remedy}")
    if days > MAX_TRIAL_DAYS:
        raise InputError(f"grid: one trial takes {days:.3g} days, over {MAX_TRIAL_DAYS}; {remedy}")
