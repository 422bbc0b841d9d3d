"""The question and the answer when an engine or a predictor is asked what a cell will cost."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.problems import ProblemSize

NANOSECOND = 1e-9
QR_SECONDS, SVD_SECONDS = 0.2 * NANOSECOND, 0.8 * NANOSECOND  # of a d × d matrix, for each d³


class Workload(NamedTuple):
    """Cells that differ at most in step size, σ and horizon, before their problem is built."""

    config: TrialConfig
    cell: Cell  # the one with the most updates; its step size may be a placeholder
    size: ProblemSize  # of their problem
    update_counts: Floats  # of each cell
    shared_cell_count: float  # cells that run together on the same random draws

    @property
    def dense_d(self) -> int:
        """The side of the dense covariance that the optimizer sees; 0 if it sees none."""
        method = self.cell.method
        return method.d * (self.config.has_dense_covariance and not method.optimizer.is_linear)


class Cost(NamedTuple):
    """An estimate for one core. `plan` scales the time to the machine by a short measurement.

    Attributes:
        seconds: The time for each cell of the workload, or one number for all.
        memory_bytes: The peak memory of one thread.
        trial_group_size: The number of trials that an engine runs together. Fewer take as long.
        factoring_seconds: The time to factor a dense covariance, once for each problem and basis.
        setup_seconds: The time of other work that is done once for all cells that give the same
            key, such as tracing a JAX program.

    Example:
        >>> Cost(seconds=0.5, setup_seconds={"tracing": 2.0}).trial_group_size
        1
    """

    seconds: Any
    memory_bytes: float = 0.0
    trial_group_size: int = 1
    factoring_seconds: float = 0.0
    setup_seconds: Mapping[Hashable, float] = frozendict()
