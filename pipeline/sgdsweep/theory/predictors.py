"""The registered predictors, and the only code that chooses among them."""

import functools
from pkgutil import resolve_name
from typing import override

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import Cost, Workload
from sgdsweep.problem.problem import Problem
from sgdsweep.theory.predictor import OUT_OF_SCOPE, UNSUPPORTED, CurvePredictor, Predictor

# In order of preference.
_REGISTERED = [
    "sgdsweep.theory.order_parameters.predictor:OrderParameterPredictor",
    "sgdsweep.theory.exact.predictor:ExactMeanPredictor",
    "sgdsweep.theory.mean_field.predictor:MeanFieldPredictor",
    "sgdsweep.theory.exact.multi_output:MultiOutputPredictor",
    "sgdsweep.theory.exact.bilinear:BilinearPredictor",
    "sgdsweep.theory.measured.predictor:MeasuredResponsePredictor",
]
PREDICTORS: list[Predictor] = [resolve_name(name)() for name in _REGISTERED]


class NullPredictor(CurvePredictor):
    """Stands for the predictor of a cell that has none, and gives the reason as its kind."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str:
        return self._reason

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        return self._reason

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        return Cost(1e-5)

    @override
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> str:
        return self._reason


_get_null_predictor = functools.cache(NullPredictor)


def select_predictor(config: TrialConfig, cell: Cell) -> Predictor:
    """Return the first predictor that takes `cell`.

    If none does, return a `NullPredictor` with the reason of the first predictor whose family the
    cell belongs to.
    """
    reasons, parameters = [], cell.custom_parameters | config.custom_parameters
    for predictor in PREDICTORS:
        reason = predictor.get_unsupported_reason(config, cell)
        if reason != OUT_OF_SCOPE and not parameters <= predictor.supported_parameters:
            reason = UNSUPPORTED
        if reason is None:
            return predictor
        reasons.append(reason)
    return _get_null_predictor(next((r for r in reasons if r != OUT_OF_SCOPE), OUT_OF_SCOPE))


def has_curve(predictor: Predictor, config: TrialConfig, cell: Cell) -> bool:
    """Return whether `predictor` expects to give a curve for the single process of `config`."""
    return not predictor.get_kind(config, cell).startswith("none")


def is_curve_likely(predictor: Predictor, config: TrialConfig, cell: Cell) -> bool:
    """Return whether an estimate of the work may count on a curve, in place of pilot trials."""
    return has_curve(predictor, config, cell) and not predictor.often_withholds
