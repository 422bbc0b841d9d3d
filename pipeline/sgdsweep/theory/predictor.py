"""The interface of a predictor. `predictors.py` lists the predictors and selects among them.

A *kind* is a name under [predictions_of] in store/variables.toml. It says either what sort of
prediction a cell has, such as "exact" or "mean_field", or, if it starts with "none", why it has
none. The store records it, and every note on a prediction is derived from it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.crossings import find_crossing_indices, interpolate_crossing
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import Cost, Workload
from sgdsweep.problem.problem import Problem

EXACT = "exact"
# The reason that a predictor gives for a cell of another family than its own.
OUT_OF_SCOPE = "none_own_rule"
# The reason for a cell of its own family, with a setting that its theory leaves out.
UNSUPPORTED = "none_unknown_parameter"
# Tuning stays this far under the largest stable mean, since two solvers' curves differ slightly.
CEILING_MARGIN = 0.99


class FinalState(NamedTuple):
    """What tuning scores a step size by."""

    risk: float  # the mean at the horizon; +inf if the step size is not stable
    settled_steps: Floats  # for each target, the update from which the mean stays at or below it


class RiskCurve(NamedTuple):
    """A predicted mean risk, whose logarithm is linear between the given updates.

    Example:
        >>> curve = RiskCurve(np.array([0.0, 10.0]), np.array([4.0, 1.0]), ceiling=100.0)
        >>> curve.interpolate(np.array([0, 5, 10])).round(6).tolist()
        [4.0, 2.0, 1.0]
    """

    updates: Floats
    risks: Floats
    ceiling: float  # the largest risk that counts as stable
    variables: Mapping[str, Floats] = frozendict()  # further variables of the store, for its cell

    def interpolate(self, steps: Ints) -> Floats:
        """Return the risk after each of `steps` updates; +inf once it has diverged."""
        risks: Floats = np.exp(np.interp(steps, self.updates, np.log(self.risks), right=np.inf))
        return np.where(np.isnan(risks), np.inf, risks)

    def find_crossings(self, targets: Floats) -> tuple[Floats, Floats]:
        """Return the first update at each target, and the one from which the risk stays there."""
        indices = np.array(find_crossing_indices(self.risks, targets))
        first, settled = interpolate_crossing(self.risks, self.updates, targets, indices)
        return first, settled


class Predictor(ABC):
    """Predicts the mean risk. A `config` has a single process, unless a method says otherwise.

    Most predictors subclass `CurvePredictor`, which needs only a curve for each cell.

    Attributes:
        supported_parameters: The grid parameters that its theory takes into account. A cell in
            which any other parameter differs from its default is never given to it.
        needs_confirmation: Whether pilot trials have to confirm a step size that it tunes.
        often_withholds: Whether its curve is so often withheld that `plan` expects pilot trials.

    Example:
        >>> from sgdsweep.theory.predictors import PREDICTORS
        >>> any(not predictor.needs_confirmation for predictor in PREDICTORS)
        True
    """

    supported_parameters: ClassVar[frozenset[str]] = COMMON_PARAMETERS
    needs_confirmation: ClassVar[bool] = True
    often_withholds: ClassVar[bool] = False

    @abstractmethod
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        """Return the kind that says why it cannot take `cell` for any process, or None if it can.

        The answer must not depend on the step size, and must not build the problem.
        """

    @abstractmethod
    def get_kind(self, config: TrialConfig, cell: Cell) -> str:
        """Return the kind of its prediction, as far as that is known without computing it."""

    @abstractmethod
    def estimate_cost(self, workload: Workload) -> Cost:
        """Return the cost of one curve in each cell."""

    @abstractmethod
    def predict_variables(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> dict[str, Any]:
        """Return variables of the store by name, for `cells` and all processes of `config`.

        The first axis of each array is the cell. "prediction" holds kinds, as strings with shape
        `(cell, process)`. A variable that is left out is stored as NaN.
        """

    def predict_settled_steps(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> Sequence[Floats | None]:
        """Return each cell's `FinalState.settled_steps`, or None for a cell without a curve."""
        states = (self.predict_final_state(problem, config, cell) for cell in cells)
        return [state and state.settled_steps for state in states]

    @abstractmethod
    def predict_final_state(
        self, problem: Problem, config: TrialConfig, cell: Cell
    ) -> FinalState | None:
        """Return the state at the horizon, or None if there is no curve at this step size."""

    def get_gamma_limit(self, problem: Problem, config: TrialConfig, cell: Cell) -> float:
        """Return the largest peak γ that is stable at a constant step, or NaN if it is unknown."""
        return math.nan


class CurvePredictor(Predictor):
    """A predictor that derives all its answers from `predict_curve`.

    A subclass also defines `get_unsupported_reason`, `get_kind` and `estimate_cost`.
    docs/architecture.md has a complete one, under "A predictor".
    """

    @abstractmethod
    def predict_curve(self, problem: Problem, config: TrialConfig, cell: Cell) -> RiskCurve | str:
        """Predict the mean risk of one cell.

        Args:
            problem: The spectrum, the signal and the data.
            config: The settings that the cell shares with others, with a single process.
            cell: The step size, the label noise, the method and the schedule.

        Returns:
            The curve from update 0 to `cell.horizon`, or the kind that says why there is none.
        """

    @override
    def predict_variables(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell]
    ) -> dict[str, Any]:
        shape, targets = (len(cells), len(config.processes)), np.array(config.targets)
        kinds, is_unstable = np.empty(shape, object), np.zeros(shape, bool)
        risks = np.full((*shape, cells[0].steps.size), np.nan)
        first_steps, settled_steps = np.full((2, *shape, targets.size), np.nan)
        further: dict[str, Floats] = {}
        for index in np.ndindex(shape):
            cell, single = cells[index[0]], config.with_process(config.processes[index[1]])
            curve = self.predict_curve(problem, single, cell)
            if isinstance(curve, str):
                kinds[index] = curve
                continue
            kinds[index] = self.get_kind(single, cell)
            risks[index] = curve.interpolate(cell.moving_steps)
            is_unstable[index] = not curve.risks.max() <= curve.ceiling  # NaN is an overflow
            first_steps[index], settled_steps[index] = curve.find_crossings(targets)
            for name, array in curve.variables.items():
                further.setdefault(name, np.full((*shape, *array.shape), np.nan))[index] = array
        values = {"prediction": kinds, "predicted_risk": risks, "expected_unstable": is_unstable}
        crossings = {"expected_steps": first_steps, "expected_settled_steps": settled_steps}
        return values | further | (crossings if targets.size else {})

    @override
    def predict_final_state(
        self, problem: Problem, config: TrialConfig, cell: Cell
    ) -> FinalState | None:
        curve = self.predict_curve(problem, config.with_risk_only(), cell)
        if isinstance(curve, str):
            return None
        is_stable = curve.risks.max() <= CEILING_MARGIN * curve.ceiling
        settled_steps = curve.find_crossings(np.array(config.targets))[1]
        return FinalState(curve.risks[-1] if is_stable else math.inf, settled_steps)
