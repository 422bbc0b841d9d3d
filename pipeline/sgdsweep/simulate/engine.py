"""The interface of a trial engine. `engines.py` lists the engines and selects among them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import Cost, Workload
from sgdsweep.problem.problem import Problem


class TrialEngine(ABC):
    """Simulates trials. Every `config` that it gets has a single process.

    Attributes:
        name: Its name in messages and in the spec.
        supported_parameters: The grid parameters that it implements. It is never given a cell in
            which any other parameter differs from its default.

    Example:
        >>> from sgdsweep.simulate.engines import ENGINES
        >>> "numba" in [engine.name for engine in ENGINES]
        True
    """

    name: ClassVar[str]
    supported_parameters: ClassVar[frozenset[str]] = COMMON_PARAMETERS

    @abstractmethod
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        """Return a message that says why this engine cannot run `cell`, or None if it can.

        The answer must not depend on the step size, and must not build the problem.
        """

    @abstractmethod
    def estimate_cost(self, workload: Workload) -> Cost:
        """Return the cost of one trial in each cell, with its share of the common draws."""

    @abstractmethod
    def run_trials(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell], trial_indices: range
    ) -> dict[str, Floats]:
        """Simulate the trials `trial_indices` in each of `cells`, which share their draws.

        A trial's result must not depend on the other trials and cells of the call, except in its
        rounding if `config.is_pilot`. Long work has to call `raise_if_cancelled` several times a
        second.

        Returns:
            For each of `config.observables`, its values at `cell.steps`, with shape
            `(cell, trial, time)`, and +inf after divergence. With `config.targets`, also
            "steps_to_target", the first update at or below each, with shape
            `(cell, trial, target)`.
        """

    def compute_trials(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell], trial_indices: range
    ) -> dict[str, Floats]:
        """Return the result of `run_trials`, which runs only one trial if all would be equal."""
        if not config.has_equal_trials:
            return self.run_trials(problem, config, cells, trial_indices)
        first = self.run_trials(problem, config, cells, trial_indices[:1])
        return {name: np.repeat(array, len(trial_indices), 1) for name, array in first.items()}
