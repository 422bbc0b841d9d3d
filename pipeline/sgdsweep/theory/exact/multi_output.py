"""The exact mean of multi-output regression, by reduction to a weight vector.

The columns of W follow the same linear recursion for their second moments, so their sum does too.
It is the vector model's, with cᵢ² = Σ_m W*ᵢₘ², and Kσ² in place of σ².
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.models import MultiOutput
from sgdsweep.problem.levels import merge_equal_eigenvalues
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.shifts import fix_signal
from sgdsweep.problem.starts import ZeroStart
from sgdsweep.theory.exact.predictor import SPREAD_VARIABLES, ExactMeanPredictor
from sgdsweep.theory.matrix_errors import get_matrix_errors, has_centered_start
from sgdsweep.theory.predictor import OUT_OF_SCOPE, UNSUPPORTED


class MultiOutputPredictor(ExactMeanPredictor):
    """Solves the equivalent vector problem."""

    supported_parameters = ExactMeanPredictor.supported_parameters - {"embedding"} | {"model"}

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        if not isinstance(config.model, MultiOutput):
            return OUT_OF_SCOPE
        if config.has_training_set or not has_centered_start(config):
            return UNSUPPORTED
        return super().get_unsupported_reason(config, cell)

    @override
    def predict_variables(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> dict[str, Any]:
        values = super().predict_variables(problem, config, cells)
        unknown = SPREAD_VARIABLES | ({"binning_error"} if problem.unbinned else set())
        return {name: values[name] for name in values.keys() - unknown}

    @override
    def reduce_to_vector(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> tuple[Problem, TrialConfig, Sequence[Cell]]:
        factor = math.sqrt(config.weight_shape.width)
        cells = [cell.with_sigma(factor * cell.sigma) for cell in cells]
        problem = _sum_columns(problem, config.with_weights_only())
        return problem, config._replace(init=ZeroStart()), cells


@functools.lru_cache(maxsize=8)  # quadratures and limits are cached for each problem object
def _sum_columns(problem: Problem, config: TrialConfig) -> Problem:
    values, _, squares, start_variance = get_matrix_errors(problem, config)
    signal = (squares + start_variance).sum(axis=1)
    if problem.test_eigenvalues:
        return fix_signal(problem, np.sqrt(signal))
    levels = merge_equal_eigenvalues(values, np.ones(problem.d), signal)
    unknown: dict[str, Any] = dict.fromkeys(["unbinned", "limit", "coordinates"])
    return replace(problem, levels=levels, has_random_signal=False, **unknown)
