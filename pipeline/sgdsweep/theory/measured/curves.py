"""Solve the mean field whose coefficients come from a rule's measured response."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.optimizers import HeavyBall
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import pad_to_lanes
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory.matrix_errors import get_matrix_errors
from sgdsweep.theory.mean_field import solver
from sgdsweep.theory.mean_field.bins import Bins, assign_bins
from sgdsweep.theory.mean_field.closures import GradientNoise, MeasuredParameters
from sgdsweep.theory.mean_field.curves import make_initial_state, make_update_rule, solve_trajectory
from sgdsweep.theory.measured.drivers import is_separable
from sgdsweep.theory.measured.experiment import NoiseExperiment
from sgdsweep.theory.measured.response import Response
from sgdsweep.theory.predictor import RiskCurve
from sgdsweep.theory.stability.thresholds import MAX_LOSS_GROWTH

# docs/validation.md gives the measurements behind these limits, under "Measured mean fields".
MAX_SATURATION, MAX_MEMORY_RELAXATION, MAX_CONCENTRATION = 1.0, 0.3, 1 / 3
MAX_BIN_COUNT = 24  # of each spectrum of a matrix, before rows are divided by their signal
_MIN_BIN_WIDTH, _MATRIX_SIGNAL_WIDTH, _VECTOR_SIGNAL_WIDTH = 0.1, 1.0, 0.3  # in logarithms
_EXPONENT_STEP = 4  # between the scales that a rule is tested at, in powers of two
_SCALE_DEPENDENT, _NOT_STATIONARY = "none_scale_dependent", "none_not_stationary"
_get_experiment = functools.lru_cache(maxsize=16)(NoiseExperiment)  # which holds its results


class _Layout(NamedTuple):
    """The entries of W in bins: the pairs of a row bin and a column bin, in row-major order."""

    spectra: tuple[tuple[float, ...], tuple[float, ...]]
    measured_bins: tuple[tuple[int, ...], ...]  # of each row and column, by eigenvalue alone
    measured_indices: Ints  # row bin × column bin: its index among the measurement's bins
    bins: Bins
    start_variances: Floats
    line_norm: float  # at the start: the larger 2-norm of ρ's row sums and of its column sums


def solve_measured_mean_field(problem: Problem, cell: Cell, config: TrialConfig) -> RiskCurve | str:
    """Return the curve or, where its assumptions fail, the `prediction` code of why."""
    layout, method = _get_layout(problem, config.with_weights_only()), cell.method
    spectra = None if is_separable(method.optimizer) else layout.spectra
    factor_count = 1 + PROCESSES[config.process].draws_samples + (not config.model.is_vector)
    rule_values = method.optimizer, float(method.weight_decay), problem.d
    experiments = {
        batch: _get_experiment(*rule_values, batch, factor_count, spectra)
        for _, _, batch in cell.get_batch_segments(config.batch)
    }
    experiment, responses = next(iter(experiments.values())), {}
    if not experiment.ignores_scale(1):
        return _SCALE_DEPENDENT
    if (decay := experiment.total_weight_decay) is None:
        return "none_reads_weights"
    if experiment.scale_memory is None or not experiment.ignores_update_index(cell.horizon):
        return _NOT_STATIONARY
    initial_loss = np.sum(layout.bins.targets**2) + layout.start_variances.sum() + cell.sigma**2
    if (layout.line_norm / initial_loss) ** 2 > MAX_CONCENTRATION:
        return "none_few_rows"
    for batch, each in experiments.items():
        bins = layout.measured_bins if spectra else ((), ())
        if not (response := each.measure_response(*bins)):
            return _NOT_STATIONARY
        responses[batch] = response
    # The direction's lag behind the gradient is modelled by a velocity with the same mean lag.
    lag = max(response.mean_lag for response in responses.values())
    transient = max(response.transient for response in responses.values())
    memory = 1 + lag + max(experiment.scale_memory, transient)
    linear = method._replace(optimizer=HeavyBall(momentum=lag / (1 + lag)))

    def make_parameters(noise: GradientNoise) -> MeasuredParameters:
        return _make_parameters(layout, responses[int(noise.batch)], noise.batch, lag, not spectra)

    def get_failure_reason(peaks: Floats) -> str | None:
        if peaks[solver.SATURATION] > MAX_SATURATION:
            return "none_saturated"
        relaxation = cell.eta * peaks[solver.RELAXATION] * (1 + lag) * memory
        return "none_within_memory" if relaxation > MAX_MEMORY_RELAXATION else None

    rule = make_update_rule(cell._replace(method=linear), 0.0, decay)
    state = make_initial_state(layout.bins.targets, 0.0, layout.start_variances)
    trajectory = solve_trajectory(
        problem, cell, config, layout.bins, state, rule, make_parameters, get_failure_reason
    )
    if isinstance(trajectory, str):
        return trajectory
    updates, norms = trajectory.T[[solver.UPDATE, solver.NORM]]
    curvatures = layout.bins.values[layout.bins.counts > 0] if spectra is None else np.ones(1)
    variances = norms[np.isfinite(norms)] + cell.sigma**2
    if not _ignores_scales(experiment, variances, curvatures):
        return _SCALE_DEPENDENT
    return RiskCurve(updates, norms / 2, MAX_LOSS_GROWTH * (norms[0] + cell.sigma**2) / 2)


def _ignores_scales(experiment: NoiseExperiment, variances: Floats, curvatures: Floats) -> bool:
    """Return whether the rule ignores the scale at both ends of the run's range of gradients."""
    low, high = ((np.log2(f(variances)) + np.log2(f(curvatures))) / 2 for f in (np.min, np.max))
    steps = math.floor(low / _EXPONENT_STEP), math.ceil(high / _EXPONENT_STEP)
    return all(experiment.ignores_scale(step * _EXPONENT_STEP) for step in steps if step)


def _make_parameters(
    layout: _Layout, response: Response, batch: float, lag: float, is_shared: bool
) -> MeasuredParameters:
    """Return the closure. If `is_shared`, the response has one bin that holds for every entry."""
    indices = layout.measured_indices
    indices = np.zeros((indices.size, 1), np.int64) if is_shared else indices
    gains, diffusions, powers = (array[indices] for array in response[:3])
    values, counts = (array[: indices.size].reshape(indices.shape) for array in layout.bins[:2])
    saturations = gains**2 * batch / (powers * counts.sum(axis=1, keepdims=True))
    drifts = gains * np.sqrt(values * batch)
    return MeasuredParameters(drifts, diffusions * values * counts, saturations, 1 / (1 + lag))


@functools.lru_cache(maxsize=8)
def _get_layout(problem: Problem, config: TrialConfig) -> _Layout:
    rows, columns, squares, start_variance = get_matrix_errors(problem, config)
    spectra = tuple(rows.tolist()), tuple(columns.tolist())
    squares = squares[rows > 0][:, columns > 0]
    rows, columns = rows[rows > 0], columns[columns > 0]
    max_count = MAX_BIN_COUNT if columns[0] > columns[-1] else MAX_BIN_COUNT**2
    row_width = max(_MIN_BIN_WIDTH, math.log(rows[0] / rows[-1]) / max_count)
    column_width = max(_MIN_BIN_WIDTH, math.log(columns[0] / columns[-1]) / MAX_BIN_COUNT)
    row_bins, column_bins = assign_bins(rows, [], row_width), assign_bins(columns, [], column_width)
    signal_width = _VECTOR_SIGNAL_WIDTH if config.model.is_vector else _MATRIX_SIGNAL_WIDTH
    fine_bins = assign_bins(rows, [squares @ columns], row_width, signal_width)
    column_count, curvatures = column_bins[-1] + 1, np.outer(rows, columns)
    entry_bins = np.add.outer(fine_bins * column_count, column_bins).ravel()
    counts, sums, targets = (
        np.bincount(entry_bins, x.ravel())
        for x in (np.ones(squares.shape), curvatures, curvatures * squares)
    )
    rho = curvatures * (squares + start_variance)
    line_norm = max(
        np.linalg.norm(rho.sum(axis)) for axis in ([1] if config.model.is_vector else [0, 1])
    )
    parents = row_bins[np.unique(fine_bins, return_index=True)[1]]
    indices = np.add.outer(parents * column_count, np.arange(column_count))
    properties = sums / counts, counts, np.sqrt(targets), *np.empty((3, 0))
    bins = Bins._make(map(pad_to_lanes, properties))
    measured_bins = tuple(row_bins.tolist()), tuple(column_bins.tolist())
    return _Layout(spectra, measured_bins, indices, bins, sums * start_variance, float(line_norm))
