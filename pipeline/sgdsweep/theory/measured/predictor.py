"""The predictor for rules that declare no closure, on the vector and bilinear models."""

from collections.abc import Hashable
from typing import override

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import NANOSECOND, Cost, Workload
from sgdsweep.methods.models import Bilinear
from sgdsweep.methods.rules import CoordinateRule, UpdateRule
from sgdsweep.problem.features import Gaussian
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.theory.matrix_errors import has_centered_start
from sgdsweep.theory.measured.drivers import is_separable
from sgdsweep.theory.predictor import OUT_OF_SCOPE, UNSUPPORTED, CurvePredictor, RiskCurve
lazy from sgdsweep.theory.measured.curves import solve_measured_mean_field
lazy from sgdsweep.theory.measured.experiment import count_first_updates

_KIND = "measured_mean_field"
MAX_ENTRY_COUNT = 2**20  # d·K, for a rule that is not separable
MAX_BATCH_SIZE_COUNT = 16  # in a batch schedule; each size takes a measurement
# Seconds, fitted to timings: of a curve, of a measurement, and of its parts for each entry.
_CURVE_SECONDS, _FIT_SECONDS, _COMPILE_SECONDS = 5e-3, 0.3, 1.0
_ENTRY_SECONDS, _PRODUCT_SECONDS = 30 * NANOSECOND, 0.5 * NANOSECOND


class MeasuredResponsePredictor(CurvePredictor):
    """Measures how a rule responds to pure noise, and solves the mean field with that response."""

    supported_parameters = COMMON_PARAMETERS - {"embedding"} | {"model"}
    often_withholds = True

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        method, optimizer, (d, width, _) = cell.method, cell.method.optimizer, config.weight_shape
        has_closure = optimizer.is_linear or (config.model.is_vector and optimizer.closure)
        is_observed_elsewhere = isinstance(optimizer, UpdateRule) and optimizer.signature.observe
        if has_closure or method.clips or is_observed_elsewhere:
            return OUT_OF_SCOPE
        if not (config.model.is_vector or isinstance(config.model, Bilinear)):
            return OUT_OF_SCOPE
        if not config.has_normal_slopes:
            return "none_no_closure"
        if config.has_training_set or not isinstance(config.features, Gaussian):
            return "none_not_gaussian"
        if config.has_dense_covariance or not has_centered_start(config):
            return UNSUPPORTED
        is_large = d * width > MAX_ENTRY_COUNT and not is_separable(optimizer)
        if is_large or len(_get_batch_sizes(config, cell)) > MAX_BATCH_SIZE_COUNT:
            return "none_too_large_to_measure"
        return None

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        return _KIND if PROCESSES[config.process].noisy else "none_far_off"

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        config, cell, _, update_counts, _ = workload
        (d, width, _), optimizer, seconds = config.weight_shape, cell.method.optimizer, _FIT_SECONDS
        if not is_separable(optimizer):
            is_array_rule = not isinstance(optimizer, CoordinateRule)
            entry_seconds = _ENTRY_SECONDS + is_array_rule * _PRODUCT_SECONDS * min(d, width)
            seconds += count_first_updates(d * width) * d * width * entry_seconds
            seconds += is_array_rule * _COMPILE_SECONDS
        # Each measurement is cached. That of a separable rule holds for every spectrum.
        spectrum = is_separable(optimizer) or str(config.draw_key)
        key = optimizer, cell.method.weight_decay, d, spectrum
        setups: dict[Hashable, float] = {(key, b): seconds for b in _get_batch_sizes(config, cell)}
        solving = _CURVE_SECONDS * (1 + np.log1p(update_counts / 1000))
        return Cost(solving, 1e8 + 400.0 * d * width, setup_seconds=setups)

    @override
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> RiskCurve | str:
        if (kind := self.get_kind(config, cell)) != _KIND:
            return kind
        with np.errstate(all="ignore"):  # a rule may give NaN, which then fails its tests
            return solve_measured_mean_field(problem, cell, config)


def _get_batch_sizes(config: TrialConfig, cell: Cell) -> set[int]:
    return {size for _, _, size in cell.get_batch_segments(config.batch)}
