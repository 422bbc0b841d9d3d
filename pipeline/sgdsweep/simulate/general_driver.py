"""Set up the general kernel: any rule on any source of gradients, coordinate by coordinate."""

import functools
from typing import Any, override

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell, Method
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.rules import CoordinateRule
from sgdsweep.problem.bases import EigenBasis
from sgdsweep.problem.data_sources import Iterates
from sgdsweep.problem.frames import get_frame
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import allocate_aligned, pad_to_lanes
from sgdsweep.simulate import driver
from sgdsweep.simulate.kernels import general, row_pairs
from sgdsweep.simulate.kernels.call_traces import create_traces, is_traced, verify_traces
from sgdsweep.simulate.kernels.products import create_product
from sgdsweep.simulate.kernels.recorder import RecordedVectors
from sgdsweep.simulate.kernels.rule_steps import RuleStep, compile_step
from sgdsweep.simulate.kernels.runs import RunGroup
from sgdsweep.simulate.packing import draw_signals, draw_starts, pack_lanes
from sgdsweep.simulate.sources.selection import SourceFactory, pack_whitening

_PLAIN_STEP = RuleStep(rule=None, is_plain=True, clips=False, decays=False, averages=False)


def select_rule_step(method: Method, problem: Problem, config: TrialConfig) -> RuleStep:
    """Return the update of the general kernel. Cells with an equal one can share its calls."""
    has_free_intercept = problem.population_problem.data.free_intercept_index is not None
    return RuleStep(
        rule=type(method.optimizer) if isinstance(method.optimizer, CoordinateRule) else None,
        is_plain=method.is_heavy_ball and not method.vectors.velocity,
        clips=method.clips,
        decays=method.weight_decay > 0,
        averages=method.vectors.average,
        masks_decay=method.weight_decay > 0 and has_free_intercept,
        preconditions=not (config.preconditioner.is_identity or method.is_linear),
    )


class GeneralDriver(driver.KernelDriver):
    """A state holds the blocks of `kernels/rule_steps.py`.

    With targets and a dense covariance, a last block holds the whitened observed error. With
    `finds_failure`, every call of a user's rule is checked until one fails.
    """

    def __init__(
        self, problem: Problem, config: TrialConfig, step: RuleStep, *, finds_failure: bool = False
    ) -> None:
        # A linear optimizer needs a frame only to make the intercept one of its coordinates.
        basis = config.basis if step.rule else EigenBasis()
        frame = get_frame(problem, basis, config.seed) if step.rule or step.masks_decay else None
        super().__init__(problem, config, is_dense=frame is not None)
        self._step, self._frame, self._finds_failure = step, frame, finds_failure
        self._packing = pack_lanes(problem, 1, every_coordinate=True)
        values = np.ones(problem.d) if frame else problem.expand_levels()[0]
        # A linear method runs on w/√P with the eigenvalues λP, where it needs no preconditioner.
        factors = config.preconditioner.compute_factors(values)
        self._scales = np.ones(values.size) if step.preconditions else np.sqrt(factors)
        roots = np.sqrt(values) * self._scales
        self._coordinate_count, self._roots = roots.size, pad_to_lanes(roots)
        self._is_monitored = bool(frame and config.get_recorded_targets(problem))
        self._takes_row_pairs = (
            step == _PLAIN_STEP
            and problem.data.is_training_set
            and not config.get_recorded_targets(problem)  # which need |v|² at every update
        )
        width = self._roots.size
        self.state_size = (step.block_count + self._is_monitored) * width
        weights = self.get_level_weights()[:, [0] if frame else self._packing.level_indices]
        observed_offset = (step.block_count - 1) * width if step.has_observed else 0
        self.recorded = RecordedVectors(
            weights=pad_to_lanes(weights * roots**2),
            observed_offset=self.state_size - width if self._is_monitored else observed_offset,
            snapshot_offset=observed_offset,
            snapshot_size=width if self.takes_snapshots else 0,
        )

    @override
    def set_up(self, runs: driver.RunBatch) -> driver.KernelSetup:
        problem, frame, cells, roots = self.problem, self._frame, runs.cells, self._roots
        signals = draw_signals(problem, self.config.seed, runs.trials)
        in_range, in_null_space = np.hsplit(signals, [self._packing.lanes.size])
        null_signals, group = np.sum(in_null_space**2, axis=1), self._create_group(runs, in_range)
        sources = SourceFactory(problem, self.config, self._packing, frame, runs, group)
        traces = create_traces(cells, finds_failure=self._finds_failure)

        def advance_by_pairs(start: int, stop: int) -> None:
            source = sources.create_pair_source(stop - start)
            step_sizes = driver.tabulate_step_sizes(cells, start, stop)
            row_pairs.advance_runs(source, sources.row_loss, group, step_sizes, start, stop)

        def create_stepper(batch: int) -> driver.Stepper:
            if batch == 1 and self._takes_row_pairs:
                return driver.Stepper(advance_by_pairs, 2, roots.size)
            source, monitor = sources.create_source(batch), None
            address = compile_step(self._step, source.direction, source.terms)
            if frame and self._is_monitored:
                whitening = frame.get_derived(pack_whitening)
                monitor = create_product(whitening, source.group_size * len(cells), roots.size)

            def advance(start: int, stop: int) -> None:
                step_sizes = driver.tabulate_step_sizes(cells, start, stop)
                arguments = driver.tabulate_by_update(cells, start, stop, _compute_arguments)
                rule = general.RuleArguments(address, step_sizes, arguments, traces)
                gradients = source.get_arguments(stop - start)
                general.advance_runs(
                    gradients, rule, group, monitor, source.group_size, start, stop
                )

            return driver.Stepper(advance, source.block, source.work)

        def to_iterates(trial: int, errors: Floats) -> Iterates:
            if frame:
                return frame.to_iterates(problem, errors[:, : problem.d], signals[trial])
            v, t = roots * errors, roots * group.origins[trial]
            values = pad_to_lanes(roots[: self._scales.size] / self._scales) ** 2
            return problem.data.unwhiten_errors(Iterates(v, t, values), null_signals[trial])

        def verify() -> None:
            verify_traces(cells, traces)
            if is_traced(cells[0]) and not self._finds_failure:
                self._verify_divergence(runs, group.states)

        return driver.KernelSetup(null_signals, create_stepper, to_iterates, verify)

    def _create_group(self, runs: driver.RunBatch, signals: Floats) -> RunGroup:
        """Initialize each run, given each trial's w* in the eigenbasis. A rule's states are 0."""
        problem, frame, width, errors = self.problem, self._frame, self._roots.size, -signals
        if not self.config.starts_at_zero:
            counts = np.ones(signals.shape[1])
            errors += draw_starts(problem, self.config, runs.trials, signals, counts)[0]
        if frame:
            # Most trials have the same vectors, and each product reads the whole matrix.
            rotate = functools.cache(lambda vector: frame.eigenvectors @ np.frombuffer(vector))
            signals, errors = np.apply_along_axis(
                lambda w: rotate(w.tobytes()), 2, [signals, errors]
            )
        signals, errors = signals / self._scales, errors / self._scales
        states = allocate_aligned(len(runs.trials), len(runs.cells), self.state_size)
        for start in 0, self.recorded.snapshot_offset:
            states[..., start : start + width] = pad_to_lanes(errors)[:, None]
        if frame and self._step.masks_decay:
            start = (1 + len(self._step.signature.state)) * width
            states[..., start : start + problem.d] = frame.decay_mask
        if self._step.preconditions:
            factors = self.config.preconditioner.compute_factors(problem.expand_levels()[0])
            states[..., self._step.factor_block * width :][..., : factors.size] = factors
        states, origins = states.reshape(-1, self.state_size), pad_to_lanes(signals)
        return RunGroup(
            states, self._roots, origins, self._coordinate_count, runs.streams, runs.recorder
        )

    def _verify_divergence(self, runs: driver.RunBatch, states: Floats) -> None:
        """Repeat one diverged run of each cell, and raise InputError if its rule was at fault."""
        has_diverged = runs.recorder.curves[:, 0, -1] == np.inf
        priorities = has_diverged * (1 + ~np.isfinite(states).all(axis=1))
        for cell, by_trial in zip(
            runs.cells, priorities.reshape(-1, len(runs.cells)).T, strict=True
        ):
            if by_trial.any():
                checker = GeneralDriver(self.problem, self.config, self._step, finds_failure=True)
                checker.run_trials([cell], runs.trials[by_trial.argmax() :][:1])


def _compute_arguments(cell: Cell, k: Floats) -> list[Any]:
    """Return the `CELL_ARGUMENTS` at the updates `k`, and then the rule's parameters."""
    method = cell.method
    arguments = [cell.compute_average_weights(k), method.d, method.weight_decay, method.clip]
    if isinstance(method.optimizer, CoordinateRule):
        return [*arguments, *method.optimizer.values]
    beta, _, a, b = method.compute_coefficients(k)
    return [*arguments, beta, a, b]
