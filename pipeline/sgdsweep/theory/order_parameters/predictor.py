"""The predictor for two-layer networks, softmax and mixtures under plain SGD."""

import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import Cost, Workload
from sgdsweep.methods.models import Softmax, TwoLayer
from sgdsweep.problem.features import Gaussian, Mixture
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.starts import RandomStart
from sgdsweep.theory.predictor import OUT_OF_SCOPE, CurvePredictor, RiskCurve
lazy from sgdsweep.theory.order_parameters.cells import compute_solution_gamma_max, solve_cell

RANDOM_START_COUNT = 16
_MIN_OVERLAP = 4.0  # in units of √(M/d), the norm of a random unit's overlaps with the teacher
# The drift has a closed form under the squared loss and softmax. Elsewhere it costs K times more.
_MAX_WIDTH, _MAX_INTEGRATED_WIDTH = 64, 16
_TRACE_SECONDS, _EVALUATION_COUNT, _CALL_SECONDS, _NODE_FIELD_SECONDS = 1.0, 1500, 1e-4, 5e-5


class OrderParameterPredictor(CurvePredictor):
    """Solves the recursion of the Gram matrices, which is exact as λ_max/Tr H → 0."""

    supported_parameters = COMMON_PARAMETERS | {"model", "init.values", "features.layout"}

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        model, method = config.model, cell.method
        if not (isinstance(model, TwoLayer | Softmax) or isinstance(config.features, Mixture)):
            return OUT_OF_SCOPE
        if not (method.is_linear and method._replace(weight_decay=0.0).is_plain):
            return "none_plain_sgd_only"
        if config.has_training_set or not isinstance(config.features, Gaussian | Mixture):
            return "none_not_gaussian"
        max_width = _MAX_WIDTH if _has_closed_drift(config) else _MAX_INTEGRATED_WIDTH
        return "none_too_wide" if max(config.weight_shape[1:]) > max_width else None

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        return "random_escape" if _has_random_escape(config) else "order_parameters"

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        config = workload.config
        _, width, teacher_width = config.weight_shape
        seconds = _NODE_FIELD_SECONDS * (width + teacher_width)
        if not _has_closed_drift(config):
            seconds *= width + 2
        elif getattr(config.model, "activation", None) == "erf":
            seconds = min(seconds, 1e-7 * width**2 * (2 * width + teacher_width) ** 2 / 16)
        seconds *= 4 if _has_random_escape(config) else 1
        evaluation_count = _EVALUATION_COUNT * (3 if workload.size.levels > 1 else 1)
        seconds = evaluation_count * (_CALL_SECONDS + seconds)
        program = config.model, workload.size.levels, config.loss, config.features
        return Cost(seconds, 3e8, setup_seconds={program: _TRACE_SECONDS})

    @override
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> RiskCurve | str:
        return solve_cell(problem, config, cell, RANDOM_START_COUNT * _has_random_escape(config))

    @override
    def predict_variables(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> dict[str, Any]:
        values = super().predict_variables(problem, config, cells)
        if isinstance(config.model, TwoLayer):
            limit = compute_solution_gamma_max(problem, config)
            has_decay = [cell.method.weight_decay > 0 for cell in cells]
            values["solution_gamma_max"] = np.where(has_decay, math.nan, limit)
        return values


def _has_closed_drift(config: TrialConfig) -> bool:
    return config.loss.is_squared and not isinstance(config.features, Mixture)


def _has_random_escape(config: TrialConfig) -> bool:
    """Return whether chance decides when or how a network breaks a symmetry of its start."""
    model, start, (d, width, teacher_width) = config.model, config.init, config.weight_shape
    if not isinstance(model, TwoLayer):  # the loss is then convex
        return False
    if model.readout == "random":
        return True
    if not isinstance(start, RandomStart):
        return False
    if abs(start.overlap or 0.0) * math.sqrt(d / teacher_width) >= _MIN_OVERLAP:
        return width > teacher_width  # some units then start alike
    is_single_unit = width == teacher_width == 1
    return not is_single_unit or model.activation == "hermite" or not config.loss.is_squared
