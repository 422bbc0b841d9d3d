"""The predictor for adaptive optimizers, clipping and other losses, on a weight vector."""

import math
from typing import override

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.closures import NormClosure, SecondMomentClosure, SignClosure
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import SVD_SECONDS, Cost, Workload
from sgdsweep.methods.loss_probes import has_even_labels
from sgdsweep.problem.features import Gaussian
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory.coefficients import is_tabulable
from sgdsweep.theory.predictor import OUT_OF_SCOPE, CurvePredictor, RiskCurve
lazy from sgdsweep.theory.mean_field.curves import solve_mean_field

_FAR_OFF = "none_far_off"
# Beyond these batch sizes the mean field was measured to be over a third off.
_MAX_DENSE_BATCH, _MAX_SIGN_BATCH = 32, 1024
_CURVE_SECONDS, _E_FOLD_SECONDS, _LOSS_FACTOR = 1e-3, 7e-4, 5.0
_DENSE_BYTES = 64  # for each entry of a dense covariance: the frame, and the arrays of its SVD


class MeanFieldPredictor(CurvePredictor):
    """Solves a linear method whose coefficients follow the current second moments."""

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        method, closure = cell.method, cell.method.optimizer.closure
        if not method.optimizer.is_linear and (closure is None or method.clips):
            return OUT_OF_SCOPE
        if not is_tabulable(method, cell.horizon):
            return "none_rough_coefficients"
        if not method.is_linear and not (config.has_normal_slopes and config.starts_at_zero):
            return "none_no_closure"
        if _has_random_escape(config):
            return "none_random_escape"
        if config.has_training_set or not isinstance(config.features, Gaussian):
            return "none_not_gaussian"
        if closure is None or isinstance(closure, NormClosure):
            return None
        if isinstance(closure, SecondMomentClosure) and closure.beta1 > closure.beta2:
            return "none_short_second_moment"
        max_batch = _MAX_SIGN_BATCH if isinstance(closure, SignClosure) else math.inf
        max_batch = _MAX_DENSE_BATCH if config.has_dense_covariance else max_batch
        return _FAR_OFF if cell.get_max_batch(config.batch) > max_batch else None

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        return "mean_field" if PROCESSES[config.process].noisy else _FAR_OFF

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        seconds = _CURVE_SECONDS + _E_FOLD_SECONDS * np.log1p(workload.update_counts / 1000)
        seconds *= 1.0 if workload.config.loss.is_squared else _LOSS_FACTOR
        d = workload.dense_d
        return Cost(seconds, _DENSE_BYTES * d**2, factoring_seconds=SVD_SECONDS * d**3)

    @override
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> RiskCurve | str:
        if self.get_kind(config, cell) == _FAR_OFF:
            return _FAR_OFF
        return solve_mean_field(problem, cell, config)


def _has_random_escape(config: TrialConfig) -> bool:
    """Return whether the start has no fixed overlap, and the loss cannot tell w* from −w*."""
    if config.starts_at_zero or config.loss.is_squared or getattr(config.init, "overlap", None):
        return False
    return has_even_labels(config.loss)
