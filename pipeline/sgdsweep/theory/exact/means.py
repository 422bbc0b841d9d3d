"""The exact mean of one process: in closed form if the cells have one, and otherwise by strides."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.data_sources import Iterates
from sgdsweep.problem.evaluators import select_evaluator
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory.exact import closed_form
from sgdsweep.theory.exact.adaptive_solver import TOLERANCE, MomentSolution, solve_moments
from sgdsweep.theory.exact.cell_groups import CellGroup
from sgdsweep.theory.quadrature import iter_refined_quadratures

_QUADRATURE_TOLERANCE = 5.0  # between two successive quadratures, relative to the solver's
_COMPARED_TIME_COUNT = 32  # at which quadratures are compared, beside the recorded times
_MAX_FLOW_RATE = 1e4  # the Volterra solver takes about this many substeps for each update


class MeanCurves(NamedTuple):
    """The exact mean of a group of cells."""

    curves: Floats  # cell × observable × time
    first: Floats  # cell × target: the first update at the target
    settled: Floats  # cell × target: the update from which the mean stays there
    peak: float = math.nan  # the largest risk of the iterate, if there is no closed form
    modes: closed_form.Eigenmodes | None = None


def get_inexact_kind(config: TrialConfig, process: str) -> str | None:
    """Return the kind of prediction that `process` gets if it has no exact mean, or else None."""
    if math.isnan(config.get_gradient_noise(process)[1]):
        return "none_heavy_tails"
    # On a training set, any noise along the error would couple all pairs of modes.
    is_coupled = config.has_training_set and PROCESSES[process].kappa
    return "approximate_homogenized" if is_coupled else None


def compute_exact_mean(
    group: CellGroup,
    config: TrialConfig,
    process: str,
    tolerance: float = TOLERANCE,
    ceiling: float = math.inf,
) -> MeanCurves:
    """Return the mean of each observable of `config`, or NaN if `process` has no exact mean.

    `tolerance` and `ceiling` are those of `solve_moments`, and do not affect a closed form.
    """
    problem, cell, quadrature = group.problem, group.first_cell, group.quadrature
    noise, evaluator = config.get_gradient_noise(process), select_evaluator(problem)
    targets, names = np.array(config.targets) - problem.constant_risk, config.observables
    first = settled = np.full((len(group.steps), targets.size), np.nan)
    if get_inexact_kind(config, process):
        curves = np.full((len(group.steps), len(names), cell.steps.size), np.nan)
        return MeanCurves(curves, first, settled)

    def get_weights(levels: Levels) -> Floats:
        return np.array([evaluator.get_mode_weights(name, levels) for name in names])

    def solve(levels: Levels, cell: Cell) -> MomentSolution:
        weights, with_means = get_weights(levels), not evaluator.is_diagonal
        return solve_moments(levels, cell, noise, weights, targets, with_means, tolerance, ceiling)

    if not evaluator.is_diagonal:
        solution, weights = solve(problem.levels, cell), get_weights(problem.levels)
        curves = _evaluate_from_means(problem, config, solution, weights, noise[0] < math.inf)
        return MeanCurves(curves[None], first, settled, solution.peak)
    constants = np.array([[evaluator.get_constant(n, problem.levels.null_signal)] for n in names])
    if cell.has_modes:
        modes = closed_form.compute_exact_modes(quadrature, group.eta, group.sigma, *noise)
        if targets.size:
            first, settled = closed_form.find_crossings(modes, targets, group.steps[:, -1:])
        curves = modes.compute_curves(get_weights(quadrature), group.steps)
        return MeanCurves(curves + constants, first, settled, modes=modes)
    if cell.method.vectors.velocity:
        curves, first, settled, _, peak = _refine_quadrature(solve, quadrature, cell, tolerance)
    else:
        curves, first, settled, _, peak = solve(quadrature, cell)
    return MeanCurves(curves[None] + constants, first[None], settled[None], peak)


def _evaluate_from_means(
    problem: Problem, config: TrialConfig, solution: MomentSolution, weights: Floats, is_noisy: bool
) -> Floats:
    """Return each observable at the mean iterate, plus the modes' variances times `weights`."""
    assert problem.coordinates is not None
    values, evaluator = problem.levels.values, select_evaluator(problem)
    signal = np.sqrt(values) * problem.coordinates[: values.size]
    means = -solution.means * signal
    iterates = problem.data.unwhiten_errors(Iterates(means, signal, values), 0.0)
    curves = np.array([evaluator.evaluate(name, iterates) for name in config.observables])
    if is_noisy:
        curves += np.maximum(solution.curves - weights @ means.T**2, 0.0)
    return np.where(np.isfinite(solution.curves), curves, np.inf)


def _refine_quadrature(
    solve: Callable[[Levels, Cell], MomentSolution], levels: Levels, cell: Cell, tolerance: float
) -> MomentSolution:
    """Solve on finer quadratures until two agree, since a velocity makes modes oscillate in λ."""
    compared = np.geomspace(1, max(cell.horizon, 1), _COMPARED_TIME_COUNT).astype(np.int64)
    steps, indices = np.unique(np.append(cell.moving_steps, compared), return_inverse=True)
    previous: Floats | float = math.nan
    for quadrature in iter_refined_quadratures(levels):
        solution = solve(quadrature, cell._replace(steps=steps))
        if np.allclose(solution.curves, previous, _QUADRATURE_TOLERANCE * tolerance, 0):
            break
        previous = solution.curves
    return solution._replace(curves=solution.curves[:, indices[: cell.steps.size]])


def compute_volterra_curve(quadrature: Levels, group: CellGroup, batch: float) -> Floats:
    """Return the Volterra equation's risk as cell × time. An infinite `batch` is gradient flow.

    A schedule's factor is held constant over each update.
    """
    cell = group.first_cell
    if cell.has_modes:
        modes = closed_form.compute_volterra_modes(quadrature, group.eta, group.sigma, batch)
        return modes.compute_risks(group.steps)
    h = cell.eta * cell.schedule.peak * quadrature.values
    if 2 * h[0] + np.sum(h * h * quadrature.counts) / batch > _MAX_FLOW_RATE:
        return np.full(group.steps.shape, np.nan)
    weights = quadrature.risk_weights[None]
    return solve_moments(quadrature, cell, (batch, 0.0), weights, np.empty(0), is_flow=True).curves
