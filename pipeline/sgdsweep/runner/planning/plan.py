"""What a run would do and how long it would take, before it starts."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Bools, Floats, subsample_indices
from sgdsweep.grid.axes import Axis
from sgdsweep.grid.cells import Cells
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.runner.planning import cost
from sgdsweep.runner.planning.calibration import measure_prediction_factor, measure_trial_factor
from sgdsweep.runner.planning.layout import CHUNK_BYTES, REDUCTION_BYTES
from sgdsweep.simulate.kernels.recorder import DIVERGENCE
from sgdsweep.theory.predictors import select_predictor
from sgdsweep.theory.stability.thresholds import get_gamma_max
from sgdsweep.tuning.references import (
    get_limit_arguments,
    get_reference_indices,
    has_stability_limit,
)

SUGGESTED_LEVELS = 256
_MIN_BINNING_SAVING_SECONDS = 3600.0
# Of the cells that may be unstable: how many have their mean computed, and the time for each.
_MAX_EXAMINED_CELLS, _MAX_EXAMINED_SECONDS = 200, 0.2
_MAX_PYTHON_SECONDS = 2e-3  # of one cell's predictions; the rest is compiled code
_MAX_SETUP_SECONDS = 2.0  # a sweep that has to do more before it can be timed is not timed
_STORE_BYTE_SECONDS = 4e-9
_TABLE_COPIES = 4  # the driver's, its pickle, the workers', and that of a problem's components
_LIBRARY_BYTES, _MAX_IN_FLIGHT_BYTES = 300e6, 600e6


class Plan(NamedTuple):
    """An estimate of the work that a store lacks."""

    cell_count: int
    trial_count: int  # to simulate, over all cells and processes
    stored_trial_count: int
    repeated_trial_count: int  # that are stored, but have to be simulated again
    task_count: int
    store_bytes: int
    memory_bytes: int
    core_seconds: float
    seconds: float
    unstable: dict[int, list[str]] | None  # processes by flat cell index; None until tasks have run
    binning_savings: dict[str, float]  # core-seconds that `levels` would save, by spectrum


def make_plan(job: PreparedSweep, thread_count: int, startup_seconds: float) -> Plan:
    """Return the plan of `job` on `thread_count` threads. It times short parts of the work."""
    cells, sweep, costs, stored = job.approximate_cells, job.cells.sweep, job.costs, job.migration
    missing = np.full(costs.trial.shape, sweep.trials)
    prediction_seconds = costs.prediction.copy()
    if stored:
        is_done = stored.read_flags("trials", (*cells.dims, "process", "trial"))
        missing -= is_done.sum(-1).reshape(missing.shape)
        prediction_seconds *= ~stored.read_flags("predictions", cells.dims).ravel()
    starts_quickly = costs.setup.max() < _MAX_SETUP_SECONDS
    is_cheap = (costs.prediction < _MAX_EXAMINED_SECONDS) & starts_quickly
    is_unstable, run_shares = _predict_instability(cells, is_cheap)
    group_sizes = costs.trial_group_size[:, None]
    trial_seconds = np.ceil(missing / group_sizes) * group_sizes * costs.trial * run_shares
    is_untuned = np.zeros(cells.count, bool)  # in one cell for each missing reference γ
    if job.cells.reference_is_costly:
        references = job.cells.get_reference().values
        is_untuned[get_reference_indices(job.cells)] = np.isnan(references).flat
    trial_factor = curve_factor = 1.0
    # A stand-in has other kernels than a training set, and is not built anew for each trial.
    if starts_quickly and not (sweep.has_training_set or sweep.fresh_problems):
        weights = trial_seconds + (costs.pilots * is_untuned)[:, None] / len(sweep.processes)
        trial_factor = measure_trial_factor(cells, weights, run_shares)
        curve_factor = measure_prediction_factor(cells, prediction_seconds)
    trial_seconds *= trial_factor
    prediction_seconds *= curve_factor
    corrections = (curve_factor - 1) * costs.curves + (trial_factor - 1) * costs.pilots
    tuning_seconds = (costs.reference + corrections) * is_untuned
    call_seconds = cost.CALL_SECONDS * np.sum(missing > 0) / cells.group_by_draws({}).shape[1]
    work_seconds = float(trial_seconds.sum() + prediction_seconds.sum() + tuning_seconds.sum())
    build_costs = cost.list_build_costs(job.cells)
    shared_seconds = costs.setup.sum() + sum(seconds for seconds, _, _ in build_costs)
    work_seconds += call_seconds + shared_seconds * bool(work_seconds)
    store_bytes = cells.count * cells.cell_bytes
    reductions = job.layout.parts.keys() & REDUCTIONS
    finish_seconds = cells.count * cost.estimate_reduction_seconds(job.layout, reductions)
    finish_seconds = (finish_seconds + _STORE_BYTE_SECONDS * store_bytes) * bool(work_seconds)
    # One thread at a time runs Python code, the last reduction, one trial, or one cell's tuning.
    python_seconds = np.minimum(prediction_seconds, _MAX_PYTHON_SECONDS).sum() + call_seconds
    reduction_bytes = cells.cell_bytes * len(sweep.axes["d"])
    tail_seconds = finish_seconds * min(1.0, max(REDUCTION_BYTES, reduction_bytes) / store_bytes)
    seconds = max(
        (work_seconds + finish_seconds - tail_seconds) / thread_count + tail_seconds,
        python_seconds + finish_seconds / 2,
        (trial_seconds / np.maximum(missing, 1)).max() + tuning_seconds.max(),
    )
    # The chunks in flight, or a reduction's copies.
    result_bytes = max(min(5 * store_bytes, _MAX_IN_FLIGHT_BYTES), 6 * reduction_bytes)
    task_count = math.ceil(work_seconds / cost.choose_task_seconds(work_seconds, thread_count))
    unstable = {
        index: np.array(sweep.processes)[is_unstable[index]].tolist()
        for index in np.flatnonzero(is_unstable.any(axis=1)).tolist()
    }
    is_approximate = job.cells.problems.has_costly_problems or job.cells.reference_is_costly
    saved_shares = 1 - 1 / np.maximum(costs.level_count / (5 * SUGGESTED_LEVELS), 1)
    return Plan(
        cell_count=cells.count,
        trial_count=int(missing.sum()),
        stored_trial_count=int(missing.size * sweep.trials - missing.sum()),
        repeated_trial_count=min(job.repeated_trial_count, int(missing.sum())),
        task_count=task_count + 4 * bool(work_seconds) * (1 + store_bytes // CHUNK_BYTES),
        store_bytes=store_bytes,
        memory_bytes=int(result_bytes + _estimate_working_bytes(job, build_costs, thread_count)),
        core_seconds=float(work_seconds + finish_seconds),
        seconds=float(startup_seconds + seconds),
        unstable=None if is_approximate else unstable,
        binning_savings=_estimate_binning_savings(cells, trial_seconds.sum(axis=1) * saved_shares),
    )


def _estimate_working_bytes(
    job: PreparedSweep, build_costs: list[tuple[float, float, float]], thread_count: int
) -> float:
    """Return the peak memory of the libraries, the input tables, the problems and the threads."""
    sources = job.cells.problems.sources.values()
    table_bytes = sum(x.features.nbytes for s in sources for x in (s.rows, s.held_out) if x)
    shared_bytes = _TABLE_COPIES * table_bytes + sum(kept for _, _, kept in build_costs)
    peaks = sorted(peak for _, peak, _ in build_costs)[-thread_count:]
    if job.cells.sweep.fresh_problems:  # every thread splits the table, and builds a problem
        peaks = [shared_bytes + max(peaks, default=0.0)] * thread_count
    thread_bytes = float(job.costs.memory_bytes.max())
    return _LIBRARY_BYTES + shared_bytes + sum(peaks) + thread_count * thread_bytes


def _estimate_binning_savings(cells: Cells, savings: Floats) -> dict[str, float]:
    """Return the sum of the cells' `savings` for each spectrum where `levels` would save much."""
    spectra = cells.sweep.axes["spectrum"]
    totals = savings.reshape(len(spectra), -1).sum(axis=1).tolist()
    return {
        spectrum.label: total
        for spectrum, total in zip(spectra, totals, strict=True)
        if total > _MIN_BINNING_SAVING_SECONDS and not spectrum.levels
    }


def _predict_instability(cells: Cells, is_cheap: Bools) -> tuple[Bools, Floats]:
    """Return whether each `(cell, process)` is unstable, and the share of its updates that a trial
    makes before it diverges. Without a limit, only a cell whose mean `is_cheap` is examined."""

    def tabulate(predicate: Callable[[Axis], bool], value: Callable[[int], Any]) -> Any:
        return cells.broadcast(cells.tabulate(predicate, value)).ravel()

    getters = (partial(_get_limit, cells, process) for process in cells.sweep.processes)
    limit = np.transpose([tabulate(attrgetter("affects_stability_limit"), x) for x in getters])
    is_constant = tabulate(
        lambda axis: axis.parameter in ("optimizer", "clip", "schedule", "batch_schedule"),
        lambda index: cells.build_cells([index])[0].has_limit,
    )
    gamma = cells.get_flat_values("gamma")[:, None]
    # Where the coefficients vary, a cell that is not below a limit is judged by its predicted mean.
    is_unstable = np.where(is_constant[:, None], gamma >= limit, ~(gamma < limit))
    is_unstable &= cells.reference_name != "gamma_best"
    is_unstable &= (is_constant | is_cheap)[:, None]
    suspects, shares = np.flatnonzero(is_unstable.any(axis=1)), np.ones(limit.shape)
    examined = subsample_indices(len(suspects), _MAX_EXAMINED_CELLS)
    for index in suspects[examined]:
        config, (cell,) = cells.get_config(index).with_risk_only(), cells.build_cells([index])
        values = select_predictor(config, cell).predict_variables(
            cells.get_problem(index), config._replace(targets=()), [cell]
        )
        is_unstable[index] = values["expected_unstable"][0]
        mean, steps = values["predicted_risk"][0], cell.steps
        # A trial grows somewhat more slowly than the mean.
        has_diverged = mean > DIVERGENCE**1.3 * (mean[:, :1] + cell.sigma**2)
        end = np.where(has_diverged.any(axis=1), steps[has_diverged.argmax(axis=1)], np.inf)
        shares[index] = np.minimum(1.0, end / max(1, cell.horizon))
    nearest = suspects[examined[np.searchsorted(examined, np.arange(len(suspects)))]]
    is_unstable[suspects] &= is_constant[suspects, None] | is_unstable[nearest]
    shares[suspects] = np.where(is_unstable[suspects], shares[nearest], 1.0)
    return is_unstable, shares


def _get_limit(cells: Cells, process: str, index: int) -> float:
    if not has_stability_limit(cells, index):
        return math.nan
    return get_gamma_max(*get_limit_arguments(cells, index), process)
