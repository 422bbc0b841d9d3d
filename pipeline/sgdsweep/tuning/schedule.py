"""The optimal schedule of a cell that has an exact mean."""

import math

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.errors import InputError
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import Workload
from sgdsweep.methods.piecewise_schedule import MAX_KNOTS, choose_knots, interpolate_schedule
from sgdsweep.problem.problem import Problem
from sgdsweep.theory.exact.equivalence import get_equivalent_problem
from sgdsweep.theory.exact.predictor import ROW_MARGIN, ExactMeanPredictor
from sgdsweep.theory.predictor import Predictor
from sgdsweep.theory.predictors import has_curve, select_predictor
from sgdsweep.theory.stability import thresholds
from sgdsweep.tuning.predicted import PredictedScore
from sgdsweep.tuning.search import StepSizeSearch
lazy from sgdsweep.theory.optimal_schedule import make_jump_model, optimize_schedule

_LIMIT_MARGIN = 0.9999
EXACT_CURVE_COUNT = 24  # in the scans of both shapes, and in refining one that may be the best
# L-BFGS-B's gradients in all its restarts, and the time of one for each knot and binned level.
_GRADIENT_COUNT, _GRADIENT_SECONDS = 100, 0.7e-6


def require_exact_mean(predictor: Predictor, config: TrialConfig, cell: Cell) -> None:
    """Raise InputError unless `predictor` gives the exact mean that the optimizer works on."""
    has_moments = isinstance(predictor, ExactMeanPredictor) and not config.has_training_set
    if not (has_moments and config.model.is_vector and has_curve(predictor, config, cell)):
        raise InputError(
            'grid: schedule "optimal" needs an exact mean, which takes a linear optimizer without '
            "clip, the squared loss, features with a fourth moment, and no training set; a cell "
            f"has optimizer {cell.method.optimizer.label!r}, loss {config.loss.label!r} and the "
            f"prediction {predictor.get_kind(config, cell)!r}"
        )


def estimate_schedule_seconds(workload: Workload) -> float:
    """Return the time of `find_optimal_schedule`, without that of its exact means."""
    knot_count = min(workload.cell.horizon, MAX_KNOTS)
    return float(_GRADIENT_COUNT * _GRADIENT_SECONDS * knot_count * min(workload.size.levels, 80))


def find_optimal_schedule(
    problem: Problem, config: TrialConfig, cell: Cell
) -> tuple[float, Floats]:
    """Return the peak γ of the optimal schedule, and its factors at the schedule's knots.

    The result is never worse than the best linear decay or the best constant step.
    """
    knots, equivalent = choose_knots(cell), get_equivalent_problem(problem, config.with_risk_only())
    limits = _compute_knot_limits(equivalent, config, cell, knots)
    predictor = select_predictor(config, cell)

    def score_schedule(gammas: Floats) -> float:
        shaped = cell._replace(
            schedule=interpolate_schedule(cell.schedule, knots, gammas / gammas.max())
        )
        return PredictedScore(predictor, problem, config, shaped)(gammas.max())

    def scan_shape(shape: Floats) -> StepSizeSearch:
        search = StepSizeSearch(lambda g: score_schedule(g * shape), limits.min(), is_bounded=True)
        search.scan_range(limits.min() / max(cell.horizon, 1) ** 2)
        return search

    shapes = 1 - knots / max(cell.horizon, 1), np.ones(knots.size)
    searches = [(scan_shape(shape), shape) for shape in shapes]
    search, shape = min(searches, key=lambda pair: pair[0].min_score)
    best, min_score = search.get_best_gamma() * shape, math.inf
    if cell.horizon:
        model = make_jump_model(
            equivalent.levels,
            cell.with_sigma(equivalent.compute_noise_std(cell.sigma)),
            knots,
            config.get_gradient_noise("sgd"),
            thresholds.compute_risk_ceiling(equivalent, cell.sigma) / 2,
            equivalent.constant_risk,
        )
        start = np.maximum(best, best[0] / cell.horizon) / problem.d
        best = problem.d * optimize_schedule(model, start, limits / problem.d)
        min_score = score_schedule(best)
    for search, shape in sorted(searches, key=lambda pair: pair[0].min_score):
        search.refine_minimum(rival=min_score)
        if search.min_score < min_score:
            best, min_score = search.get_best_gamma() * shape, search.min_score
    factors = np.array([float(f"{factor:.5g}") for factor in best / best.max()])
    return float(f"{best.max():.5g}"), factors


def _compute_knot_limits(
    problem: Problem, config: TrialConfig, cell: Cell, knots: Floats
) -> Floats:
    """Return the largest γ at each knot: the least limit of the batch sizes next to it."""
    limits, method = np.full(knots.size, math.inf), cell.method.to_limit_method()
    previous, following = np.append(0, knots[:-1]), np.append(knots[1:], knots[-1])
    for start, stop, batch in cell.get_batch_segments(config.batch):
        limit = thresholds.get_gamma_max(problem, config._replace(batch=batch), method)
        overlaps = (following > start) & (previous < stop) | (knots.size == 1)
        limits[overlaps] = np.minimum(limits[overlaps], limit)
    on_rows = thresholds.samples_rows(problem, config, "sgd")
    limits *= ROW_MARGIN if on_rows else _LIMIT_MARGIN
    return limits
