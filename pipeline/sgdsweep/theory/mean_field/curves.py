"""Solve the mean field of one cell, and check that its assumptions hold along the solution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.closures import SecondMomentClosure, SignClosure
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.optimizers import HeavyBall
from sgdsweep.methods.quadrature import compute_means
from sgdsweep.problem.frames import get_frame
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import allocate_aligned
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory import jumps
from sgdsweep.theory.coefficients import tabulate_coefficients
from sgdsweep.theory.mean_field import bins, closures, gains, solver
from sgdsweep.theory.mean_field.solver import NORM, OVERLAP, UPDATE
from sgdsweep.theory.predictor import RiskCurve
from sgdsweep.theory.stability.thresholds import MAX_LOSS_GROWTH, compute_risk_ceiling

_JUMPS_PER_CALL, _MAX_JUMPS, _JUMPS_PER_KINK = 2048, 20_000, 100
# docs/validation.md gives the measurements behind these limits, under "Withheld curves".
MAX_RELAXATION, MAX_STALENESS, MAX_ALIGNMENT = 0.5, 1e4, 1 / 3


def solve_mean_field(problem: Problem, cell: Cell, config: TrialConfig) -> RiskCurve | str:
    """Return the mean-field curve or, where its assumptions fail, the `prediction` code of why."""
    method, closure = cell.method, cell.method.optimizer.closure

    def get_degrees(batch: float) -> float:
        return batch if PROCESSES[config.process].draws_samples else math.inf

    if not isinstance(closure, SecondMomentClosure | SignClosure):
        modes = bins.bin_levels(problem)
    elif frame := get_frame(problem, config.basis, config.seed):
        omega = gains.compute_gains(closure, get_degrees(config.batch))[2]
        modes = bins.bin_dense_covariance(problem, frame, omega)
    else:
        modes = bins.bin_coordinates(problem)
    integrator = None if config.loss.is_squared else config.create_quadrature(problem, cell.sigma)
    target_norm = float(modes.targets @ modes.targets)

    def make_parameters(noise: closures.GradientNoise) -> Any:
        degrees = get_degrees(noise.batch)
        return integrator or closures.make_closure_parameters(method, modes, noise, degrees)

    def get_failure_reason(peaks: Floats) -> str | None:
        if cell.eta * peaks[solver.RELAXATION] > MAX_RELAXATION:
            return "none_large_updates"
        if peaks[solver.STALENESS] > MAX_STALENESS:
            return "none_stale_second_moment"
        # A loss of the residual alone treats the direction of the target like any other.
        is_aligned = peaks[solver.ALIGNMENT] > MAX_ALIGNMENT * target_norm
        is_residual = config.loss.function.is_residual_loss
        return "none_few_modes" if is_aligned and not is_residual else None

    share, variances = 0.0, np.zeros(0)
    if not config.starts_at_zero:
        share, variances = config.init.compute_moments(problem)
        values = problem.levels.values
        variances = np.bincount(bins.assign_bins(values), values * variances)
    state = make_initial_state(modes.targets, share, variances)
    if method.optimizer.is_linear:
        rule = make_update_rule(cell, method.weight_decay, 0.0)
    else:
        momentum = closure.beta1 if isinstance(closure, SecondMomentClosure) else 0.0
        linear = method._replace(optimizer=HeavyBall(momentum=momentum))
        rule = make_update_rule(cell._replace(method=linear), 0.0, method.weight_decay)
    retention, weight = closures.get_second_moment_weights(method)
    rule = rule._replace(retention=retention, weight=weight)
    trajectory = solve_trajectory(
        problem, cell, config, modes, state, rule, make_parameters, get_failure_reason
    )
    if isinstance(trajectory, str):
        return trajectory
    updates, norms, overlaps = trajectory.T[[UPDATE, NORM, OVERLAP]]
    risks = norms / 2 + problem.approximation_error
    if integrator:
        risks = compute_means(integrator, "risk", norms, overlaps, np.array(target_norm))
        risks = np.maximum(risks, 1e-300)
    ceiling = max(compute_risk_ceiling(problem, cell.sigma), MAX_LOSS_GROWTH * risks[0])
    return RiskCurve(updates, risks, ceiling)


def solve_trajectory(
    problem: Problem,
    cell: Cell,
    config: TrialConfig,
    modes: bins.Bins,
    state: Floats,
    rule: solver.UpdateRule,
    make_parameters: Callable[[closures.GradientNoise], Any],
    get_failure_reason: Callable[[Floats], str | None],
) -> Floats | str:
    """Return a row of the solver's columns for each jump, or a `prediction` code if it fails.

    `make_parameters` gives the closure for each batch size. `get_failure_reason` gets the largest
    value so far of each column.
    """
    buffers, parts = solver.allocate_buffers(state), list[Floats]()
    kappa = config.get_gradient_noise(config.process)[1]
    variance = problem.compute_noise_std(cell.sigma) ** 2
    for k, stop, batch in cell.get_batch_segments(config.batch):
        noise = closures.GradientNoise(float(batch), kappa, float(variance))
        field = solver.MeanField(make_parameters(noise), modes, noise, rule)
        while not parts or (k < stop and parts[-1][-1, NORM] < math.inf):
            raise_if_cancelled()
            rows = np.zeros((_JUMPS_PER_CALL, solver.COLUMN_COUNT))
            parts.append(rows[: solver.advance_state(field, buffers, float(k), float(stop), rows)])
            k = int(parts[-1][-1, UPDATE])
            if reason := get_failure_reason(np.fmax.reduce(parts[-1])):
                return reason
            if sum(map(len, parts)) > _MAX_JUMPS + _JUMPS_PER_KINK * rule.table.kinks.size:
                return "none_oscillating"
    return np.concatenate(parts)


def make_initial_state(targets: Floats, share: float, variances: Floats) -> Floats:
    """Return the state in which w has the mean `share`·w*, and these whitened `variances`."""
    state: Floats = allocate_aligned(closures.SECOND_MOMENT + 1, targets.size)
    state[[jumps.MEAN_V, jumps.MEAN_AVERAGE]] = (share - 1) * targets
    rows = [jumps.VARIANCE_V, jumps.COVARIANCE_V_AVERAGE, jumps.VARIANCE_AVERAGE]
    state[rows, : variances.size] = variances
    return state


def make_update_rule(cell: Cell, coupled_decay: float, decoupled_decay: float) -> solver.UpdateRule:
    """Return the step sizes, momentum and average of a cell whose optimizer is linear."""
    table = tabulate_coefficients(cell.method._replace(clip=math.inf), cell.schedule, cell.horizon)
    rates = float(cell.eta), float(coupled_decay), float(decoupled_decay)
    return solver.UpdateRule(*rates, table, cell.method.average.stretches, solver.MAX_LOG_CHANGE)
