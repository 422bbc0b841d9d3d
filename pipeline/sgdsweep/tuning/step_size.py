"""Tune one cell: by its predictor, by pilot trials, or by the first confirmed by the second."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.cost import Workload
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.engines import select_engine
from sgdsweep.theory.exact.predictor import exceeds_row_limit
from sgdsweep.theory.predictors import has_curve, select_predictor
from sgdsweep.tuning.goals import is_goal_a_mean
from sgdsweep.tuning.pilots import (
    PilotTrials,
    estimate_confirmation_seconds,
    estimate_search_seconds,
)
from sgdsweep.tuning.predicted import tune_by_prediction
from sgdsweep.tuning.schedule import (
    EXACT_CURVE_COUNT,
    estimate_schedule_seconds,
    require_exact_mean,
)

_CAP_FACTOR = 1.01
# The evaluations in a typical `StepSizeSearch`: a scan both ways, and then its bisections.
_BOUNDED_CURVE_COUNT, _UNBOUNDED_CURVE_COUNT = 11 + 8, 18 + 7
_SEARCH_STEP_SECONDS = 4e-4  # beside each evaluation
_REJECTED_SHARE = 0.1  # of the step sizes from a mean field, which pilots then search for


class TuningCost(NamedTuple):
    """The estimated seconds of tuning, for each cell of a workload."""

    curves: Any = 0.0
    pilots: Any = 0.0
    other: Any = 0.0


def tune_gammas(
    problem: Problem, config: TrialConfig, cells: Sequence[Cell], guess: float
) -> list[float]:
    """Return each cell's γ that is best for the process sgd, as `config.tune` defines it.

    A γ from an approximate prediction is kept only if pilot trials find no better one. A cell's
    result does not depend on the other cells.

    Args:
        problem: The cells' problem.
        config: The cells' settings.
        cells: Cells that differ only in their horizon. Their own step sizes are ignored.
        guess: A γ of a plausible order of magnitude.
    """
    config, d = config.with_process("sgd"), cells[0].method.d
    gammas = [tune_by_prediction(problem, config, cell, guess) for cell in cells]
    is_final, unconfirmed = np.zeros(len(cells), bool), defaultdict[object, dict[int, Cell]](dict)
    for index, (cell, gamma) in enumerate(zip(cells, gammas, strict=True)):
        is_final[index] = gamma and is_tuned_by_theory(config, cell)
        if gamma and not is_final[index] and is_goal_a_mean(config):
            unconfirmed[select_engine(config, cell)][index] = cell._replace(eta=gamma / d)
    for by_index in unconfirmed.values():
        group = list(by_index.values())
        is_final[list(by_index)] = PilotTrials(problem, config, group[0]).confirm_step_sizes(group)

    def search_by_pilots(cell: Cell, predicted: float | None) -> float:
        pilots = PilotTrials(problem, config, cell)
        eta = pilots.find_best_eta((predicted or guess) / d)
        # A search's own result is noisy, so it has to gain something to replace a predicted γ.
        if predicted and not pilots.is_clearly_better(eta, predicted / d):
            return predicted
        return float(f"{eta * d:.4g}")

    return [
        gamma if gamma and final else search_by_pilots(cell, gamma)
        for cell, gamma, final in zip(cells, gammas, is_final, strict=True)
    ]


def is_tuned_by_theory(config: TrialConfig, cell: Cell) -> bool:
    """Return whether `tune_gammas` needs no pilot trials for `cell`."""
    config = config.with_process("sgd")
    predictor = select_predictor(config, cell)
    is_trusted = is_goal_a_mean(config) and not predictor.needs_confirmation
    return is_trusted and has_curve(predictor, config, cell)


def is_capped_by_rows(problem: Problem, config: TrialConfig, cell: Cell) -> bool:
    """Return whether the limit on a table's rows allows the tuned `cell.eta`, but no larger one."""
    return (
        is_tuned_by_theory(config, cell)
        and not exceeds_row_limit(problem, config, cell)
        and exceeds_row_limit(problem, config, cell._replace(eta=cell.eta * _CAP_FACTOR))
    )


def estimate_tuning_cost(workload: Workload, *, optimizes_schedule: bool) -> TuningCost:
    """Return the cost of `tune_gammas`, or of finding an optimal schedule, for the process sgd.

    Raises:
        InputError: If `optimizes_schedule`, and the cell has no exact mean to optimize.
    """
    config, cell = workload.config, workload.cell
    predictor = select_predictor(config, cell)
    curve = predictor.estimate_cost(workload._replace(shared_cell_count=1)).seconds
    if optimizes_schedule:
        require_exact_mean(predictor, config, cell)
        return TuningCost(EXACT_CURVE_COUNT * curve, other=estimate_schedule_seconds(workload))
    if not has_curve(predictor, config, cell):
        return TuningCost(pilots=estimate_search_seconds(workload))
    count, pilots = _BOUNDED_CURVE_COUNT if cell.has_limit else _UNBOUNDED_CURVE_COUNT, 0.0
    if not is_tuned_by_theory(config, cell):
        pilots = estimate_search_seconds(workload)
        if is_goal_a_mean(config) and not predictor.often_withholds:
            pilots = estimate_confirmation_seconds(workload) + _REJECTED_SHARE * pilots
    return TuningCost(count * curve, pilots, count * _SEARCH_STEP_SECONDS)
