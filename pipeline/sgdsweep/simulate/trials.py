"""Run trials of one process with the Numba kernels, in cells that share their random draws."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.batch_schedules import get_timeline
from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.preconditioners import NoPreconditioner, precondition_problem
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.shifts import fix_signal
from sgdsweep.simulate.driver import CACHE_VALUES, KernelDriver
from sgdsweep.simulate.fast_driver import FastDriver, FastStep
from sgdsweep.simulate.packing import draw_signals
lazy from sgdsweep.simulate.general_driver import GeneralDriver, select_rule_step
lazy from sgdsweep.simulate.kernels.rule_steps import RuleStep

_STATE_VALUES = 2**22  # the states of one kernel call stay within 32 MB
_RUN_OVERHEAD = 256  # values that a run takes besides its state: its generator and its records


class TrialResults(NamedTuple):
    curves: Floats  # (cell, trial, observable, time)
    passages: Floats  # (cell, trial, target)


def simulate(
    problem: Problem, config: TrialConfig, cells: Sequence[Cell], trials: range
) -> TrialResults:
    """Simulate `trials` in each cell. A run's result does not depend on the other runs."""
    if problem.has_random_signal and problem.constant_risk:  # which then differs among trials
        singles = [trials[index : index + 1] for index in range(len(trials))]
        problems = (fix_signal(problem, *draw_signals(problem, config.seed, j)) for j in singles)
        parts = [simulate(own, config, cells, j) for own, j in zip(problems, singles, strict=True)]
        return TrialResults(*map(np.hstack, zip(*parts, strict=True)))
    if problem.data.is_training_set:  # in whose eigenbasis the preconditioner is not diagonal
        problem = precondition_problem(problem, config.preconditioner)
        config = config._replace(preconditioner=NoPreconditioner())
    if not config.draws_slopes:
        cells = [cell.with_sigma(problem.compute_noise_std(cell.sigma)) for cell in cells]
    steps = {method: _select_step(problem, config, method) for method in {c.method for c in cells}}
    shape, time_count = (len(cells), len(trials)), cells[0].steps.size
    curves = np.empty((*shape, len(config.observables), time_count))
    results = TrialResults(curves, np.empty((*shape, len(config.targets))))
    groups = defaultdict(list)
    for index, cell in enumerate(cells):
        sigma = config.draws_slopes and cell.sigma  # the risk of a general loss depends on it
        groups[steps[cell.method], get_timeline(cell.schedule), sigma].append(index)
    for (step, _, _), indices in groups.items():
        driver = (
            FastDriver(problem, config, step)
            if isinstance(step, FastStep)
            else GeneralDriver(problem, config, step)
        )
        max_cells, max_trials = _choose_call_shape(driver, time_count, len(indices))
        slices = _split_evenly(len(trials), max_trials), _split_evenly(len(indices), max_cells)
        for rows, columns in itertools.product(*slices):
            by_run = driver.run_trials([cells[index] for index in indices[columns]], trials[rows])
            for out, values in zip(results, by_run, strict=True):
                call_shape = len(trials[rows]), len(indices[columns]), *values.shape[1:]
                out[indices[columns], rows] = values.reshape(call_shape).swapaxes(0, 1)
    return results


def _select_step(problem: Problem, config: TrialConfig, method: Method) -> FastStep | RuleStep:
    """Return the update of the kernel that runs `method`."""
    if not method.is_linear or config.takes_samples:
        return select_rule_step(method, problem, config)
    vectors = method.vectors
    if config.draws_slopes or config.observes_signal:
        vectors = vectors._replace(target=True)
    return FastStep(vectors, method._replace(weight_decay=0.0).is_heavy_ball)


def _choose_call_shape(driver: KernelDriver, time_count: int, cell_count: int) -> tuple[int, int]:
    """Return the largest numbers of cells and of trials for one call of the kernel."""
    run_size = driver.state_size + driver.recorded.snapshot_size * time_count
    if driver.state_size <= CACHE_VALUES:  # otherwise not even one fits, so all share their draws
        cell_count = min(cell_count, CACHE_VALUES // driver.state_size)
    cell_count = max(1, min(cell_count, _STATE_VALUES // run_size))
    return cell_count, max(1, _STATE_VALUES // (cell_count * (run_size + _RUN_OVERHEAD)))


def _split_evenly(count: int, max_size: int) -> list[slice]:
    size = -(-count // -(-count // max_size))
    return [slice(first, first + size) for first in range(0, count, size)]
