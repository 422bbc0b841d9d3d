"""Set up the fast kernel: the linear family on Gaussian features, with eigenvalues as levels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell, StateVectors
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.data_sources import Iterates
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import allocate_aligned, pad_to_lanes
from sgdsweep.simulate import driver
from sgdsweep.simulate.kernels import fast, fast_steps, plane
from sgdsweep.simulate.kernels.fast_steps import get_block_start
from sgdsweep.simulate.kernels.recorder import RecordedVectors
from sgdsweep.simulate.packing import compute_initial_errors, draw_starts, pack_lanes
from sgdsweep.simulate.sources import gaussian

_SPECIAL_UPDATES = {
    StateVectors(target=False, velocity=False, average=False): fast_steps.PlainUpdate,
    StateVectors(target=False, velocity=True, average=False): fast_steps.HeavyBallUpdate,
    StateVectors(target=True, velocity=False, average=False): fast_steps.TargetUpdate,
}


class FastStep(NamedTuple):
    """The update of the fast kernel. Cells with an equal one can share its calls."""

    vectors: StateVectors
    is_heavy_ball: bool  # or plain SGD, apart from weight decay; `_SPECIAL_UPDATES` are for these


class FastDriver(driver.KernelDriver):
    """A state holds whitened vectors, as `kernels/fast_steps.py` describes."""

    def __init__(self, problem: Problem, config: TrialConfig, step: FastStep) -> None:
        super().__init__(problem, config)
        every_coordinate = problem.data.is_training_set
        packing = pack_lanes(problem, 1 + sum(step.vectors), every_coordinate=every_coordinate)
        layout = fast_steps.make_layout(step.vectors, packing.singles, packing.values.size)
        self._packing, self._layout = packing, layout
        self._special_update = _SPECIAL_UPDATES.get(step.vectors) if step.is_heavy_ball else None
        self._is_planar = (
            self._special_update is fast_steps.TargetUpdate
            and packing.lanes.size == packing.multiplicities.size == 1
            and problem.test_eigenvalues is None  # whose risk is read from the state
        )
        self._curvatures = pad_to_lanes(config.preconditioner.compute_curvatures(packing.values))
        self.state_size = get_block_start(layout, layout.vectors)
        level_weights = self.get_level_weights()
        weights = np.zeros((len(level_weights), layout.width))
        weights[:, packing.lanes] = level_weights[:, packing.level_indices]
        self.recorded = RecordedVectors(
            weights=np.hstack([weights, *[weights[:, layout.singles :]] * layout.average]),
            observed_offset=get_block_start(layout, layout.average),
            snapshot_offset=0,
            snapshot_size=self.state_size if self.takes_snapshots else 0,
        )

    @override
    def set_up(self, runs: driver.RunBatch) -> driver.KernelSetup:
        cells, trials, recorder, streams, slope_samplers = runs
        packing, config, layout = self._packing, self.config, self._layout
        errors, null_signals = compute_initial_errors(self.problem, packing, config.seed, trials)
        states = self._initialize_states(errors, trials, len(cells))
        records = recorder.runs.reshape(len(trials), len(cells))
        records["signal_norm"] = np.sum(errors**2, axis=1, keepdims=True)
        records["momentum"] = [cell.method.compute_coefficients().beta for cell in cells]
        is_planar = self._is_planar and records["signal_norm"].all()

        def create_stepper(batch: int) -> driver.Stepper:
            sampler = gaussian.make_sampler(packing, config.process, batch, layout.vectors)
            sampler = sampler._replace(values=self._curvatures)
            slopes, slope_work = slope_samplers.create_sampler(batch, len(sampler.xi))

            def advance(start: int, stop: int) -> None:
                step_sizes = driver.tabulate_step_sizes(cells, start, stop)
                arguments = states, streams, recorder, step_sizes, start, stop
                if slopes and is_planar:
                    plane.advance_runs(sampler, slopes, *arguments)
                else:
                    update = self._create_update(cells, start, stop)
                    fast.advance_runs(sampler, slopes, update, *arguments)

            return driver.Stepper(advance, gaussian.BLOCK, layout.width + slope_work)

        def to_iterates(trial: int, snapshots: Floats) -> Iterates:
            further_lanes = np.tile(np.arange(layout.singles, layout.width), layout.vectors - 1)
            lanes, ranks = np.append(np.arange(layout.width), further_lanes), np.zeros(layout.width)
            ranks[packing.lanes] = packing.starts[:-1]
            v, t = (self._extract_vector(snapshots, i) for i in (layout.average, layout.target))
            whitened = Iterates(v, t, packing.values[lanes], ranks=ranks[lanes])
            return self.problem.data.unwhiten_errors(whitened, null_signals[trial])

        return driver.KernelSetup(null_signals, create_stepper, to_iterates)

    def _initialize_states(self, errors: Floats, trials: range, cell_count: int) -> Floats:
        """Return the states as `(run, value)`, given each trial's whitened error at w = 0."""
        layout, packing = self._layout, self._packing
        v, t = errors, np.hstack([-errors, np.zeros((len(trials), layout.width - layout.singles))])
        if not self.config.starts_at_zero:
            lanes, roots = packing.lanes, np.sqrt(packing.values[packing.lanes])
            counts, v, orthogonal = np.diff(packing.starts) * 1.0, errors.copy(), 0 * errors
            signals = t[:, lanes] / roots
            along, across = draw_starts(self.problem, self.config, trials, signals, counts)
            v[:, lanes], orthogonal[:, lanes] = errors[:, lanes] + roots * along, roots * across
            # A repeated level is rotated so that v is its first axis.
            repeated = slice(layout.singles, layout.width)
            angles = np.arctan2(orthogonal[:, repeated], v[:, repeated])
            t[:, layout.width :] = t[:, repeated] * np.sin(angles)
            t[:, repeated] *= np.cos(angles)
            v[:, repeated] = np.hypot(orthogonal[:, repeated], v[:, repeated])
        states: Floats = allocate_aligned(len(trials), cell_count, self.state_size)
        vectors = {0: v, layout.average: v} | ({layout.target: t} if layout.target else {})
        for index, vector in vectors.items():
            states[..., get_block_start(layout, index) :][..., : vector.shape[1]] = vector[:, None]
        return states.reshape(-1, self.state_size)

    def _extract_vector(self, snapshots: Floats, index: int) -> Floats:
        """Return the vector `index` of each snapshot, padded with zeros to the longest vector."""
        layout = self._layout
        block = snapshots[:, get_block_start(layout, index) : get_block_start(layout, index + 1)]
        missing = (layout.vectors - 1 - index) * (layout.width - layout.singles)
        return np.pad(block, [(0, 0), (0, missing)])

    def _create_update(self, cells: Sequence[Cell], start: int, stop: int) -> Any:
        if self._special_update:
            return self._special_update(self._layout.singles)
        coefficients = driver.tabulate_by_update(cells, start, stop, _compute_coefficients)
        return fast_steps.GeneralUpdate(self._layout, coefficients)


def _compute_coefficients(cell: Cell, k: Floats) -> list[Any]:
    beta, _, a, b = cell.method.compute_coefficients(k)
    return [beta, a, b, cell.compute_average_weights(k)]
