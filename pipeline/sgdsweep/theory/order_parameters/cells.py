"""Set up the order parameters of one cell, and convert their solution to the store's variables."""

import dataclasses
import math
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.jax_adapters.models import create_kernel_model, draw_trial_values
from sgdsweep.methods.jax_adapters.runtime import select_device
from sgdsweep.methods.models import TwoLayer
from sgdsweep.problem.features import Mixture
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.starts import RandomStart, ZeroStart
from sgdsweep.problem.teachers import get_teacher
from sgdsweep.theory.order_parameters.chebyshev import TOLERANCE
from sgdsweep.theory.order_parameters.curves import group_rows, solve_order_parameters
from sgdsweep.theory.order_parameters.stability import compute_solution_limit
from sgdsweep.theory.predictor import RiskCurve
from sgdsweep.theory.stability.thresholds import MAX_LOSS_GROWTH
from sgdsweep_jax import mixture, observables
from sgdsweep_jax.driver import use_device
from sgdsweep_jax.order_parameters import Start, build_start

_OVERLAPS = {
    "teacher_overlap": observables.compute_teacher_overlap,
    "student_overlap": observables.compute_student_overlap,
}
# A mean over a few random starts has a sampling error, so it needs less numerical accuracy.
_RANDOM_NODE_COUNT, _RANDOM_TOLERANCE = 512, 5 * TOLERANCE


def solve_cell(
    problem: Problem, config: TrialConfig, cell: Cell, random_start_count: int
) -> RiskCurve | str:
    """Return the mean curve over the first trials' starts or, given none, from the mean start."""
    model = create_kernel_model(config, cell.sigma)
    if random_start_count:
        starts = _build_starts(problem, config, _coarsen_quadrature(model), random_start_count)
    else:
        starts = [_build_mean_start(problem, config, model)]
    first_updates, _, sizes = np.array(cell.get_batch_segments(config.batch)).T

    def compute_coefficients(updates: Floats) -> Floats:
        rows = np.full((updates.size, 3), cell.method.weight_decay)
        rows[:, 0] = cell.compute_step_sizes(updates)
        rows[:, 1] = sizes[np.searchsorted(first_updates, updates, "right") - 1]
        return rows

    with use_device(select_device("cpu")):
        curves = solve_order_parameters(
            starts,
            compute_coefficients,
            [*cell.moving_steps.tolist(), cell.horizon],
            kinks=cell.schedule.get_kinks(cell.horizon),
            observables={name: _OVERLAPS[name] for name in config.observables if name in _OVERLAPS},
            tolerance=_RANDOM_TOLERANCE if random_start_count else TOLERANCE,
        )
    if curves is None:
        return "none_oscillating"
    variables = {f"predicted_{name}": each[0, :-1] for name, each in curves.observables.items()}
    risks = np.maximum(curves.risks, 1e-300)
    ceiling = MAX_LOSS_GROWTH * (risks[0] + cell.sigma**2 / 2)
    return RiskCurve(curves.updates.astype(float), risks, ceiling, variables)


def compute_solution_gamma_max(problem: Problem, config: TrialConfig) -> float:
    """Return the largest γ at which W = W* is stable without noise; NaN if W* is no solution."""
    network, (_, width, teacher_width) = config.model, config.weight_shape
    assert isinstance(network, TwoLayer)
    is_teacher = width == teacher_width and network.readout == 1 and not network.teacher_decay
    has_constraints = network.train_readout or network.unit_norm or not config.loss.is_squared
    if not is_teacher or has_constraints or isinstance(config.features, Mixture):
        return math.nan
    config = config._replace(init=ZeroStart())
    (start,) = _build_starts(problem, config, create_kernel_model(config, 0.0), 1)
    start = start._replace(state=start.state._replace(along=start.spectrum.teacher))
    with use_device(select_device("cpu")), np.errstate(all="ignore"):
        return problem.d * compute_solution_limit(start, config.batch)


def _coarsen_quadrature(model: Any) -> Any:
    if isinstance(model, mixture.Mixture):
        return dataclasses.replace(model, classifier=_coarsen_quadrature(model.classifier))
    return dataclasses.replace(model, node_count=_RANDOM_NODE_COUNT)


def _build_starts(problem: Problem, config: TrialConfig, model: Any, count: int) -> list[Start]:
    """Return the starts of the first `count` trials. A flat signal stands for a random one."""
    values = problem.expand_levels()[0]
    eigenvalues = np.pad(values, (0, problem.d - values.size))
    teacher = get_teacher(problem, config.weight_shape.teacher_width, config.seed)
    groups = group_rows(eigenvalues)
    trials = (draw_trial_values(config, teacher, index) for index in range(count))
    return [build_start(model, eigenvalues, groups, trial) for trial in trials]


def _build_mean_start(problem: Problem, config: TrialConfig, model: Any) -> Start:
    """Return the start whose Gram matrices are the means of the trials' own."""
    init, (d, width, teacher_width) = config.init, config.weight_shape
    if not isinstance(init, RandomStart):
        return _build_starts(problem, config, model, 1)[0]
    (start,) = _build_starts(problem, config._replace(init=ZeroStart()), model, 1)
    along, overlap = start.state.along, init.overlap or 0.0
    shares = start.spectrum.counts[:, None] / d * np.ones(width)  # of each column's random part
    if init.overlap is not None:
        directions = start.spectrum.teacher[:, :, np.arange(width) % teacher_width]
        directions = directions / np.linalg.norm(directions, axis=(0, 1))
        along = init.norm * overlap * directions
        shares = (d * shares - np.sum(directions**2, axis=1)) / (d - 1)
    across = init.norm**2 * (1 - overlap**2) * shares[:, :, None] * np.eye(width)
    return start._replace(state=start.state._replace(along=along, across=across))
