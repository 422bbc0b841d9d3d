"""The best step size of a cell by its predicted mean."""

import math

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.preconditioners import precondition_problem
from sgdsweep.problem.problem import Problem
from sgdsweep.theory.predictor import Predictor
from sgdsweep.theory.predictors import has_curve, select_predictor
from sgdsweep.tuning.goals import get_goal_targets, score_final_state
from sgdsweep.tuning.search import StepSizeSearch

_COARSE_TOLERANCE, _COARSE_MAX_POINTS = 2e-3, 80
_MIN_LOG_DISTANCE = 1.2  # from the best γ to the nearest γ at which the curve is withheld
_SHORT_RUN_UPDATES = 1000  # such a run is cheap enough to scan finely in any case
_DECAYED_E_FOLDS = 20.0  # below the final risk, at which an oscillation no longer shows


class PredictedScore:
    """The logarithm of what tuning minimises, as a function of γ; +inf where γ is not allowed.

    Attributes:
        withheld_gammas: The values tried so far at which the predictor gave no curve.
    """

    def __init__(
        self, predictor: Predictor, problem: Problem, config: TrialConfig, cell: Cell
    ) -> None:
        self._predictor, self._problem, self._cell = predictor, problem, cell
        self._config = config._replace(targets=get_goal_targets(config))
        self.withheld_gammas: list[float] = []

    def __call__(self, gamma: float) -> float:
        cell = self._cell._replace(eta=gamma / self._problem.d)
        state = self._predictor.predict_final_state(self._problem, self._config, cell)
        if state is None:
            self.withheld_gammas.append(gamma)
            return math.inf
        return float(score_final_state(*state, self._config.targets, cell.horizon))


def tune_by_prediction(
    problem: Problem, config: TrialConfig, cell: Cell, guess: float
) -> float | None:
    """Return the γ with the best predicted score, or None if there is no curve near it.

    The search starts from the predictor's stability limit or, without one, from the γ `guess`.
    """
    predictor = select_predictor(config, cell)
    if not has_curve(predictor, config, cell):
        return None
    score = PredictedScore(predictor, problem, config, cell)
    limit = predictor.get_gamma_limit(problem, config, cell)
    if math.isnan(limit):
        search = StepSizeSearch(
            score, guess, tolerance=_COARSE_TOLERANCE, max_points=_COARSE_MAX_POINTS
        )
        search.scan_range(guess / max(cell.horizon, 1) ** 2)
    else:
        search = StepSizeSearch(score, limit, is_bounded=cell.has_limit)
        _scan_linear_method(search, precondition_problem(problem, config.preconditioner), cell)
    search.refine_minimum()
    best = search.get_best_gamma()
    if any(abs(math.log(gamma / best)) <= _MIN_LOG_DISTANCE for gamma in score.withheld_gammas):
        return None
    return best if search.min_score < math.inf or not predictor.needs_confirmation else None


def _scan_linear_method(search: StepSizeSearch, problem: Problem, cell: Cell) -> None:
    """Scan all useful γ, and finely where momentum makes the final risk oscillate with γ."""
    method, horizon = cell.method, cell.horizon
    k = np.append(0.0, np.geomspace(1, max(horizon, 1), 50))
    curvature = (problem.levels.values[0] + method.weight_decay) * cell.schedule.peak
    # Even with no damping, the top mode takes the whole run to move at this γ.
    min_gamma = float(problem.d / (k[-1] ** 2 * curvature))
    search.scan_range(min_gamma)
    damping_e_folds = np.trapezoid(method.compute_coefficients(k).gap + 0 * k, k)
    risk_e_folds = max(0.0, math.log(problem.initial_test_risk + 1e-300) - search.min_score)
    oscillates = damping_e_folds < _DECAYED_E_FOLDS + risk_e_folds or horizon <= _SHORT_RUN_UPDATES
    if method.vectors.velocity and oscillates:
        # Each update turns the top mode by about √(ηλ) radians.
        factors = cell.schedule.compute_factors(k - (k >= 1), horizon) / cell.schedule.peak
        phase = np.trapezoid(np.sqrt(factors * curvature / problem.d), k)
        search.scan_oscillation(min_gamma, max(float(phase), 1e-100))
