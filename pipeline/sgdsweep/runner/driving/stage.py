"""The interface between the driver and a stage of a run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sgdsweep.runner.tasks.graph import Key


class PendingTask(NamedTuple):
    """A task whose result the driver waits for."""

    on_success: Callable[[Any], None]
    on_failure: Callable[[BaseException], None]
    seconds: float = 0.0  # its estimated cost
    nbytes: int = 0  # the size of the stored data that it carries


class Stage:
    """Tasks that all end before the next stage starts. By default the methods do nothing."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # the estimated cost of all its tasks
        self.pending: dict[Key, PendingTask] = {}
        self.obsolete: list[Key] = []  # results that the cluster need no longer hold

    def add_tasks(self, threads: int, max_tasks: float, max_bytes: float) -> None:
        """Add tasks to the graph until `max_tasks` are pending, or `max_bytes` are in use."""

    def save(self) -> None:
        """Write the results that have arrived to the store."""

    def add_preview(self) -> None:
        """Add a task that reduces unfinished results, for a dashboard that follows the run."""

    def handle_worker_loss(self) -> None:
        """React to the loss of a worker and of the results that it held."""
