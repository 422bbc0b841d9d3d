"""The predictor for linear optimizers under the squared loss, whose mean risk is exact."""

import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import NANOSECOND, Cost, Workload
from sgdsweep.problem.features import Resample
from sgdsweep.problem.preconditioners import precondition_problem
from sgdsweep.problem.problem import Problem
from sgdsweep.spec.processes import OBSERVABLES, PROCESSES
from sgdsweep.theory.coefficients import is_tabulable
from sgdsweep.theory.exact.cell_groups import iter_cell_groups
from sgdsweep.theory.exact.equivalence import get_equivalent_problem
from sgdsweep.theory.exact.means import compute_exact_mean, get_inexact_kind
from sgdsweep.theory.exact.predictions import get_settled_steps, predict_cells
from sgdsweep.theory.predictor import CEILING_MARGIN, EXACT, OUT_OF_SCOPE, FinalState, Predictor
from sgdsweep.theory.stability import thresholds

# These hold only for normal noise, a start at w = 0, and a single problem.
SPREAD_VARIABLES = frozenset({"predicted_std", "settled_spread"})
# Tuning takes at most this share of the limit on a table's rows, which the mean does not show.
ROW_MARGIN = 0.9
_TUNING_TOLERANCE = 2e-5  # of each mean

# Seconds, fitted to timings. A closed form has parts for the cell, for the cells that share its
# draws, for each recorded time, and for each pair of quadrature nodes.
_CURVE, _CURVE_GROUP, _CURVE_TIME, _CURVE_NODE_PAIR = 3e-5, 2.5e-4, 1.5e-6, 80 * NANOSECOND
_SOLVE, _SOLVE_NODE = 3e-4, 6e-7  # the latter for each e-fold of the updates
_STEPPED_NODE = 2 * NANOSECOND  # for each update, while a velocity makes the modes oscillate
_OSCILLATING_MEMORIES = 20  # multiples of 1/(1 − β) updates, until the oscillation has decayed


class ExactMeanPredictor(Predictor):
    """Solves the closed recursion for the second moments of each eigendirection."""

    supported_parameters = COMMON_PARAMETERS | {"preconditioner", "test_spectrum"}
    needs_confirmation = False

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        # From a random start, the mean needs a method that sees w only through w − w*.
        sees_weights = cell.method.weight_decay or config.has_training_set
        is_linear = cell.method.is_linear and config.loss.is_squared
        if not is_linear or (sees_weights and not config.starts_at_zero):
            return OUT_OF_SCOPE
        return None if is_tabulable(cell.method, cell.horizon) else "none_rough_coefficients"

    @override
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        draws_samples = PROCESSES[config.process].draws_samples
        samples_rows = draws_samples and isinstance(config.features, Resample)
        default = "approximate_gaussian" if samples_rows else EXACT
        return get_inexact_kind(config, config.process) or default

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        config, cell, size, update_counts, shared_count = workload
        vector_count: float = sum(cell.method.vectors)
        node_count = min(size.levels, 12 + 6 * math.log2(size.levels))  # of the quadrature
        if not vector_count and cell.schedule.is_constant and not config.has_training_set:
            seconds = _CURVE + _CURVE_GROUP / shared_count + _CURVE_TIME * cell.steps.size
            return Cost(seconds + _CURVE_NODE_PAIR * node_count**2)
        gap = float(cell.method.compute_coefficients().gap)
        memory = cell.method.vectors.velocity / max(gap, 1e-9)
        node_count = min(size.levels, node_count * (6 if memory else 2))
        if config.has_training_set:
            node_count, vector_count = size.levels, vector_count + 0.5
        solved = _SOLVE_NODE * (1 + vector_count) ** 3 * np.log1p(update_counts / 1000)
        stepped = _STEPPED_NODE * np.minimum(update_counts, 1000 + _OSCILLATING_MEMORIES * memory)
        return Cost(_SOLVE + node_count * (solved + stepped))

    @override
    def predict_variables(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> dict[str, Any]:
        problem, config, cells = self.reduce_to_vector(problem, config, cells)
        names = [x.name for x in OBSERVABLES.values() if x.factor and x.name in config.observables]
        config = config._replace(observables=names)
        values = predict_cells(get_equivalent_problem(problem, config), cells, config)
        if not _has_known_spread(problem, config):
            values = {name: values[name] for name in values.keys() - SPREAD_VARIABLES}
        kinds = [self.get_kind(config.with_process(name), cells[0]) for name in config.processes]
        return values | {"prediction": np.tile(kinds, (len(cells), 1))}

    @override
    def predict_settled_steps(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> Sequence[Floats]:
        problem, config, cells = self.reduce_to_vector(problem, config.with_risk_only(), cells)
        return get_settled_steps(get_equivalent_problem(problem, config), cells, config)

    @override
    def predict_final_state(self, problem: Problem, config: TrialConfig, cell: Cell) -> FinalState:
        problem, config, (cell,) = self.reduce_to_vector(problem, config.with_risk_only(), [cell])
        if exceeds_row_limit(problem, config, cell):
            return FinalState(math.inf, np.full(len(config.targets), math.inf))
        problem = get_equivalent_problem(problem, config)
        ceiling = CEILING_MARGIN * thresholds.compute_risk_ceiling(problem, cell.sigma)
        ceiling = math.inf if cell.has_limit else ceiling
        with np.errstate(all="ignore"):
            cell = cell._replace(steps=np.array([cell.horizon]))
            ((_, group),) = iter_cell_groups(problem, [cell])
            process = "homogenized" if config.has_training_set else config.process
            mean = compute_exact_mean(group, config, process, _TUNING_TOLERANCE, ceiling)
        return FinalState(mean.curves.item(), mean.settled[0])

    @override
    def get_gamma_limit(self, problem: Problem, config: TrialConfig, cell: Cell) -> float:
        problem = precondition_problem(problem, config.preconditioner)
        limit = thresholds.get_gamma_max(problem, config, cell.method.to_limit_method())
        on_rows = cell.has_limit and thresholds.samples_rows(problem, config, "sgd")
        return limit / cell.schedule.peak * (ROW_MARGIN if on_rows else 1.0)

    def reduce_to_vector(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> tuple[Problem, TrialConfig, Sequence[Cell]]:
        """Return the arguments for a weight vector with the same mean. Other models override it."""
        return problem, config, cells


def _has_known_spread(problem: Problem, config: TrialConfig) -> bool:
    """Return whether the theory of the variance over trials applies."""
    # That theory takes the risk to be ½|v|², and a random signal to be isotropic.
    has_skewed_signal = problem.has_random_signal and not config.preconditioner.is_identity
    is_standard = config.test_spectrum.is_identity and not has_skewed_signal
    return is_standard and config.has_normal_slopes and config.starts_at_zero


def exceeds_row_limit(problem: Problem, config: TrialConfig, cell: Cell) -> bool:
    """Return whether sgd draws rows, and `cell.eta` is over `ROW_MARGIN` of what they allow."""
    problem = precondition_problem(problem, config.preconditioner)
    larger = cell._replace(eta=cell.eta / ROW_MARGIN)
    return thresholds.is_unstable_on_rows(problem, config, larger, "sgd")
