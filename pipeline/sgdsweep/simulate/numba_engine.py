"""The engine for a weight vector: its limits and its cost model. The kernels use Numba."""

import math
from collections.abc import Sequence
from typing import override

from sgdsweep.arrays import Floats
from sgdsweep.methods.array_rules import ArrayOptimizer
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import NANOSECOND, QR_SECONDS, Cost, Workload
from sgdsweep.problem.features import Gaussian
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.engine import TrialEngine
from sgdsweep.spec.processes import OBSERVABLES, PROCESSES
lazy from sgdsweep.simulate.trials import simulate

MAX_SAMPLED_BATCH = 10**7

# Nanoseconds, fitted to timings. The fast kernel's update and its draws each have a fixed part, a
# part for each level, and a further part for each level of repeated eigenvalues.
_UPDATE, _UPDATE_LEVEL, _UPDATE_REPEATED = 18, 0.25, 1.2
_DRAW, _DRAW_LEVEL, _DRAW_REPEATED = 10, 0.5, 2.0
_EXTRA_VECTOR_SHARE = 0.6  # of an update, for a velocity or an average
_CACHED_LEVEL_COUNT, _UNCACHED_FACTOR = 3e4, 4.0  # an update slows over the next 1.5 decades
_SAMPLE, _SAMPLE_COORDINATE, _ROW_COORDINATE = 20, 0.4, 0.3  # of explicit samples and rows
_RULE, _RULE_COORDINATE, _PRODUCT_ENTRY = 40, 0.25, 0.03  # of the general kernel
_LOSS_UPDATE, _LOSS_SAMPLE, _LOSS_RISK = 150, 15, 40_000  # where each sample's slope is drawn
_PAIR_UPDATE, _PAIR_COORDINATE, _PLANE_UPDATE = 10, 0.15, 50  # of `row_pairs` and `plane`
_START, _START_LEVEL, _RANDOM_SIGNAL_COORDINATE = 3000, 4, 5
_RECORD, _RECORD_MIXING_ENTRY = 25, 0.05
# A dense product takes its runs four at a time, and needs several such passes to be efficient.
_PASS_RUN_COUNT, _PRODUCT_RUN_COUNT = 4, 16
_HELD_OUT_SHARE = 0.25  # of the training rows, by default
# Bytes for each level, each entry of a dense covariance, and each sample of a batch.
_LEVEL_BYTES, _DENSE_ENTRY_BYTES, _SAMPLE_BYTES = 150, 36, 70


class NumbaEngine(TrialEngine):
    """Runs linear optimizers and coordinate rules on a weight vector."""

    name = "numba"
    supported_parameters = COMMON_PARAMETERS | {"preconditioner", "test_spectrum"}

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        for name in config.observables:
            if name not in OBSERVABLES or not OBSERVABLES[name].is_basic:
                return f"it does not record the observable {name!r}"
        if isinstance(cell.method.optimizer, ArrayOptimizer):
            return f"optimizer {cell.method.optimizer.label!r} works on whole arrays"
        if reason := _get_eigenbasis_reason(config, cell):
            return reason
        if config.has_normal_slopes:
            return None
        loss, optimizer = f"loss {config.loss.label!r}", cell.method.optimizer
        cause = f"noise {config.noise.label!r}" if config.loss.is_squared else loss
        if not isinstance(config.features, Gaussian):
            return f"{cause} needs Gaussian features, not {config.features.label!r}"
        if cell.get_max_batch(config.batch) > MAX_SAMPLED_BATCH:
            return f"{cause} draws every sample, so the batch size is at most {MAX_SAMPLED_BATCH:,}"
        observes_state = not optimizer.is_linear and optimizer.signature.observe  # type: ignore[attr-defined]
        observes_average = observes_state or cell.method.average.kind != "none"
        if config.targets and observes_average and not config.loss.is_squared:
            return f"with {loss}, targets are watched only for the iterate, and not for an average"
        return None

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        config, cell, size, update_counts, shared_count = workload
        update, draw = _estimate_update_nanoseconds(workload)
        if not PROCESSES[config.process].noisy:
            draw = 0.0
        nanoseconds = update_counts * (update + draw) + _estimate_start_nanoseconds(workload)
        memory_bytes = _LEVEL_BYTES * size.levels
        memory_bytes += _DENSE_ENTRY_BYTES * workload.dense_d**2
        if config.draws_slopes:
            memory_bytes += _SAMPLE_BYTES * cell.get_max_batch(config.batch)
        group_size = 1
        if workload.dense_d and config.batch > 1 and not config.takes_samples:
            group_size = min(_PASS_RUN_COUNT, math.ceil(_PRODUCT_RUN_COUNT / shared_count))
        factoring_seconds = QR_SECONDS * workload.dense_d**3
        return Cost(NANOSECOND * nanoseconds, memory_bytes, group_size, factoring_seconds)

    @override
    def run_trials(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell], trial_indices: range
    ) -> dict[str, Floats]:
        curves, passages = simulate(problem, config, cells, trial_indices)
        values = {name: curves[:, :, index] for index, name in enumerate(config.observables)}
        return values | {"steps_to_target": passages} if config.targets else values


def _get_eigenbasis_reason(config: TrialConfig, cell: Cell) -> str | None:
    """Return why the preconditioner or the test spectrum is not diagonal in the kernel's state."""
    method = cell.method
    is_dense = config.has_dense_covariance and not method.optimizer.is_linear
    if (
        config.targets
        and not config.test_spectrum.is_identity
        and (is_dense or not config.loss.is_squared)
    ):
        return (
            f"with test_spectrum {config.test_spectrum.label!r}, targets need the squared loss, "
            "and a linear optimizer or a diagonal covariance"
        )
    if config.preconditioner.is_identity:
        return None
    name = f"preconditioner {config.preconditioner.label!r}"
    if is_dense:
        return f"with optimizer {method.optimizer.label!r}, {name} needs a diagonal covariance"
    # A training set is simulated in the coordinates w/√P, and each of these refers to w itself.
    may_spare_intercept = method.weight_decay and config.loss.label_model.is_binary
    if config.has_training_set and (
        method.clips or may_spare_intercept or not config.starts_at_zero
    ):
        return (
            f"on a training set, {name} cannot go with clip, a random init, or weight_decay "
            "under a loss with classes"
        )
    return None


def _estimate_update_nanoseconds(workload: Workload) -> tuple[float, float]:
    """Return the time of one cell's update, and its share of the time of that update's draws."""
    config, cell, size, _, shared_count = workload
    method, batch, d = cell.method, config.batch, cell.method.d
    vector_count, draws_samples = sum(method.vectors), PROCESSES[config.process].draws_samples
    # Student's t draws a χ² beside each normal, which takes as long as the rest of a sample.
    slopes = _LOSS_SAMPLE * batch * (2 if config.noise_degrees else 1)
    is_memoryless = method.is_linear and not (method.vectors.velocity or method.vectors.average)
    takes_single_rows = draws_samples and config.has_training_set and batch == 1
    if is_memoryless and takes_single_rows and not config.targets:
        update = _PAIR_UPDATE + _PAIR_COORDINATE * size.rank  # and as much to load the shared row
        return update + _LOSS_SAMPLE * config.draws_slopes, update / shared_count
    if is_memoryless and config.draws_slopes and size.levels == 1:
        return _PLANE_UPDATE + slopes, _DRAW / shared_count
    if method.is_linear:
        uncached_share = min(max(math.log10(size.levels / _CACHED_LEVEL_COUNT) / 1.5, 0), 1)
        update = _UPDATE_LEVEL * size.levels + _UPDATE_REPEATED * size.repeated
        update *= 1 + (_UNCACHED_FACTOR - 1) * uncached_share
        update = _UPDATE + update * (1 + _EXTRA_VECTOR_SHARE * vector_count)
        draw = (_DRAW + _DRAW_LEVEL * size.levels + _DRAW_REPEATED * size.repeated) / shared_count
    else:
        update, draw = _RULE + _RULE_COORDINATE * d * 2.5, _DRAW_LEVEL * d / shared_count
        if config.has_dense_covariance:
            draw += _PRODUCT_ENTRY * d**2 * (1 if batch > 1 else 0.5 / shared_count)
    if config.draws_slopes:
        update += _LOSS_UPDATE + slopes + _UPDATE_LEVEL * size.levels
    if draws_samples and config.has_training_set:
        draw = (batch + vector_count) * (_SAMPLE + _ROW_COORDINATE * size.rank)
    elif draws_samples and not isinstance(config.features, Gaussian):
        coordinate = _SAMPLE_COORDINATE + config.features.draw_nanoseconds / shared_count
        draw = batch * (_SAMPLE + coordinate * size.rank)
    else:
        return update, draw
    return 0.0 if method.is_linear and config.has_normal_slopes else update, draw


def _estimate_start_nanoseconds(workload: Workload) -> float:
    """Return the time that a trial takes besides its updates: its start and its records."""
    config, cell, size, _, shared_count = workload
    has_random_signal = config.signal.kind == "random" and size.levels > 1
    shared = _START + _RANDOM_SIGNAL_COORDINATE * cell.method.d * has_random_signal
    record = _RECORD * len(config.observables) + _LOSS_RISK * (not config.loss.is_squared)
    record += _RECORD_MIXING_ENTRY * size.rank * cell.method.d * config.has_training_set
    record += _RECORD_MIXING_ENTRY * workload.dense_d**2  # the rotation back to the eigenbasis
    if not config.loss.is_squared:  # which scores the rows of a training set one by one
        row_count = size.samples * (_HELD_OUT_SHARE + ("train_loss" in config.observables))
        record += row_count * (_LOSS_SAMPLE + _RECORD_MIXING_ENTRY * size.rank)
    return float(shared / shared_count + _START_LEVEL * size.levels + record * cell.steps.size)
