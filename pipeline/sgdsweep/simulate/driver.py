"""The driver of both kernels: it sets up a group of runs, advances them in slices, and observes.

A run is one trial in one cell. Within a group the cell varies fastest.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Words
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.data_sources import Iterates
from sgdsweep.problem.evaluators import LossFunctions, select_evaluator
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.generators.distributions import create_streams
from sgdsweep.simulate.kernels.recorder import FINISHED, RecordedVectors, Recorder, create_recorder
from sgdsweep.simulate.sources.glm_gradient import SlopeSamplers
lazy from sgdsweep.methods.compiled_losses import (
    VALUE,
    compile_loss,
    evaluate_loss,
    verify_last_call,
)
lazy from sgdsweep.methods.quadrature import compute_means

CACHE_VALUES = 2**17  # the states of one trial's cells should fit a 1 MB L2 cache
_SLICE_WORK = 2**27  # coordinate updates between two checks for cancellation: about 50 ms
_UPDATE_OVERHEAD = 32  # coordinates whose work equals the scalar part of an update


class RunBatch(NamedTuple):
    """The runs that advance together, with what the driver allocates for them."""

    cells: Sequence[Cell]
    trials: range
    recorder: Recorder
    streams: Words  # the generator state of each trial
    slopes: SlopeSamplers


class Stepper(NamedTuple):
    """A kernel that is set up for one batch size."""

    advance: Callable[[int, int], None]  # takes every run from a start to a stop update
    block: int  # it starts only at multiples of this number of updates
    work: int  # of one update of one run, in coordinates


class KernelSetup(NamedTuple):
    """What a subclass of `KernelDriver` provides for one `RunBatch`."""

    null_signals: Floats  # each trial's squared norm of w* in the null space
    create_stepper: Callable[[int], Stepper]  # for a batch size
    to_iterates: Callable[[int, Floats], Iterates]  # of a trial's position and a run's snapshots
    verify: Callable[[], None] = lambda: None  # is called after the last update


class KernelDriver(ABC):
    """Runs trials in cells that can share the calls of one kernel.

    A subclass lays out the state of a run, and sets `state_size` and `recorded`.

    Attributes:
        takes_snapshots: Whether the observables are evaluated afterwards, from copies of the
            error. Otherwise the kernel records each as a weighted sum of squares.
    """

    state_size: int
    recorded: RecordedVectors

    def __init__(self, problem: Problem, config: TrialConfig, *, is_dense: bool = False) -> None:
        self.problem, self.config, self._evaluator = problem, config, select_evaluator(problem)
        self.takes_snapshots = is_dense or not self._evaluator.is_diagonal or config.observes_signal

    @abstractmethod
    def set_up(self, runs: RunBatch) -> KernelSetup:
        """Initialize the states of `runs`."""

    def get_level_weights(self) -> Floats:
        """Return the weights of v² in the sums that the kernel records, as `(sum, level)`."""
        levels, names = self.problem.levels, self.config.observables
        if self.takes_snapshots:  # only targets and divergence need a sum
            return levels.risk_weights[None]
        return np.array([self._evaluator.get_mode_weights(name, levels) for name in names])

    def run_trials(self, cells: Sequence[Cell], trials: range) -> tuple[Floats, Floats]:
        """Return the curves `(run, observable, time)` and the first passages `(run, target)`."""
        problem, config, sigma = self.problem, self.config, cells[0].sigma
        targets = config.get_recorded_targets(problem)
        is_shifted = problem.test_eigenvalues is not None
        recorder = create_recorder(
            cells, len(trials), self.recorded, targets, is_shifted=is_shifted
        )
        slopes = SlopeSamplers(problem, config, sigma, recorder.runs.size)
        streams = create_streams(config.stream_key, trials)
        setup = self.set_up(RunBatch(cells, trials, recorder, streams, slopes))
        self._advance_to_end(setup, cells[0], recorder)
        setup.verify()
        return self._evaluate_curves(setup, recorder, sigma), slopes.get_passages(recorder)

    def _advance_to_end(self, setup: KernelSetup, cell: Cell, recorder: Recorder) -> None:
        """All runs have the batch sizes of `cell`. The draws restart at each change of size."""
        segments = cell.get_batch_segments(self.config.batch)
        stops = [*(start for start, _, _ in segments[1:]), int(recorder.steps.max()) + 1]
        for (first, _, batch), stop in zip(segments, stops, strict=True):
            advance, block, work = setup.create_stepper(batch)
            length = _SLICE_WORK // (recorder.runs.size * (work + _UPDATE_OVERHEAD))
            length = max(1, min(length, CACHE_VALUES // len(recorder.steps)) // block) * block
            for start in range(first, stop, length):
                raise_if_cancelled()
                advance(start, min(stop, start + length))
                if not self.config.loss.function.is_built_in:
                    verify_last_call(compile_loss(self.config.loss))
                if recorder.runs["due"].max() == FINISHED:
                    return

    def _evaluate_curves(self, setup: KernelSetup, recorder: Recorder, sigma: float) -> Floats:
        """Return the curves as `(run, observable, time)`.

        Each run has matrix products of its own, so its rounding does not depend on the rest. The
        cells of a pilot trial share theirs, since reading a large matrix takes most of their time.
        """
        names, evaluator = self.config.observables, self._evaluator
        trial_positions = np.arange(recorder.runs.size) // len(recorder.steps)
        if not self.takes_snapshots:
            null_signals = setup.null_signals[trial_positions, None]
            for index, name in enumerate(names):
                recorder.curves[:, index] += evaluator.get_constant(name, null_signals)
            return recorder.curves
        loss = _build_loss_functions(self.problem, self.config, sigma)
        is_distinct = np.diff(recorder.steps, prepend=-1)[recorder.runs["cell"]] > 0
        group_size = len(recorder.steps) if self.config.is_pilot else 1
        parts = []
        with np.errstate(all="ignore"):
            for first in range(0, recorder.runs.size, group_size):
                group = slice(first, first + group_size)
                snapshots = recorder.snapshots[group][is_distinct[group]]
                iterates = setup.to_iterates(trial_positions[first], snapshots)
                parts.append([evaluator.evaluate(name, iterates, loss) for name in names])
        curves = np.hstack(parts)[:, is_distinct.cumsum().reshape(is_distinct.shape) - 1]
        return np.where(recorder.curves[:, :1] < np.inf, curves.swapaxes(0, 1), np.inf)


def _build_loss_functions(
    problem: Problem, config: TrialConfig, sigma: float
) -> LossFunctions | None:
    """Return what an evaluator needs of the loss of `config`, or None for the squared loss."""
    if config.loss.is_squared:
        return None
    return LossFunctions(
        functools.partial(evaluate_loss, compile_loss(config.loss), VALUE),
        functools.partial(compute_means, config.create_quadrature(problem, sigma)),
        config.compute_row_labels(problem) if problem.data.is_training_set else None,
    )


def tabulate_step_sizes(cells: Sequence[Cell], start: int, stop: int) -> Floats:
    """Return η as `(cell, update)`, with a single column if every schedule is constant."""
    if all(cell.schedule.is_constant for cell in cells):
        return np.array([[cell.eta] for cell in cells])
    step_sizes = np.zeros((len(cells), stop - start))
    for row, cell in zip(step_sizes, cells, strict=True):
        k = np.arange(start, min(stop, cell.horizon), dtype=np.float64)
        row[: k.size] = cell.compute_step_sizes(k)
    return step_sizes


def tabulate_by_update(
    cells: Sequence[Cell], start: int, stop: int, compute: Callable[[Cell, Floats], Sequence[Any]]
) -> Floats:
    """Return `compute(cell, k)` as `(cell, update, value)`, with one update if no method varies."""
    varies = any(cell.method.varies for cell in cells)
    k = np.arange(start, stop if varies else start + 1, dtype=np.float64)
    rows = [compute(cell, np.minimum(k, max(cell.horizon - 1, 0))) for cell in cells]
    table = np.empty((len(cells), k.size, len(rows[0])))
    for out, row in zip(table, rows, strict=True):
        for column, value in enumerate(row):
            out[:, column] = value
    return table
