"""The engine for any model and any optimizer. JAX is imported only once a cell needs it."""

from collections.abc import Sequence
from typing import override

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.cost import Cost, Workload
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.engine import TrialEngine
lazy from sgdsweep.simulate.jax_engine.cost import estimate_trial_cost
lazy from sgdsweep.simulate.jax_engine.limits import iter_unsupported_reasons
lazy from sgdsweep.simulate.jax_engine.trials import run_jax_trials


class JaxEngine(TrialEngine):
    """Runs the kernels of `sgdsweep_jax`, on one core or on a GPU."""

    name = "jax"
    supported_parameters = COMMON_PARAMETERS | {
        "model",
        "init.values",
        "features.layout",
        "preconditioner",
        "test_spectrum",
    }

    @override
    def get_unsupported_reason(self, config: TrialConfig, cell: Cell) -> str | None:
        return next(iter_unsupported_reasons(config, cell), None)

    @override
    def estimate_cost(self, workload: Workload) -> Cost:
        return estimate_trial_cost(workload)

    @override
    def run_trials(
        self, problem: Problem, config: TrialConfig, cells: Sequence[Cell], trial_indices: range
    ) -> dict[str, Floats]:
        return run_jax_trials(problem, config, cells, trial_indices)
