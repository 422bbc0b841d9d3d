"""The first stage of a run, which computes and stores the costly reference step sizes."""

from functools import partial

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.errors import RunError
from sgdsweep.runner.driving.stage import PendingTask, Stage
from sgdsweep.runner.planning.cost import Costs, choose_task_seconds
from sgdsweep.runner.tasks import functions
from sgdsweep.runner.tasks.graph import GraphBuilder, Key
from sgdsweep.store.store import Store
from sgdsweep.tuning.references import get_reference_indices, label_tuning_groups, write_references


class StepSizeStage(Stage):
    """Adds a task to `graph` for each group of reference step sizes that `store` lacks."""

    def __init__(self, store: Store, graph: GraphBuilder, costs: Costs, threads: int) -> None:
        assert graph.context.cells
        self._store, self._graph, self._cells = store, graph, graph.context.cells
        self._coordinates = {
            name: blank.copy() for name, blank in self._cells.step_size_coordinates.items()
        }
        for name, coordinate in self._coordinates.items():
            if (stored := store.read_coordinate(name)) is not None:
                coordinate.values[...] = stored.values
        self._positions: dict[Key, Ints] = {}  # in `gamma_unit`, of each pending task's results
        cell_indices = get_reference_indices(self._cells)
        missing = np.flatnonzero(np.isnan(self._coordinates["gamma_unit"].values))
        seconds = costs.reference[cell_indices[missing]]
        super().__init__(float(seconds.sum()))
        groups = np.unique_inverse(label_tuning_groups(self._cells, cell_indices[missing]))[1]
        ends = np.cumsum(np.bincount(groups, seconds))[groups]
        task_indices = ends // choose_task_seconds(self.seconds, threads)
        order = np.argsort(task_indices, kind="stable")
        for positions in np.split(missing[order], np.flatnonzero(np.diff(task_indices[order])) + 1):
            if (indices := cell_indices[positions]).size:
                problems = graph.add_problem_tasks(indices)
                key = graph.add_task(
                    "step_sizes", functions.find_references, indices, after=problems
                )
                self._positions[key], cost = positions, float(costs.reference[indices].sum())
                self.pending[key] = PendingTask(partial(self._receive, key), _raise_failure, cost)

    def _receive(self, key: Key, values: Floats) -> None:
        write_references(self._coordinates, self._positions.pop(key), values)

    def save(self) -> None:
        gamma = (
            self._cells.with_step_size_coordinates(self._coordinates).parameters["gamma"].variable
        )
        # `gamma_unit` is written last, since it marks the others as finished.
        for name, values in reversed([*self._coordinates.items(), ("gamma", gamma)]):
            self._store.write_coordinate(name, values.values)

    def update_context(self) -> None:
        """Give later tasks a context with the step sizes. It depends on any tasks still pending."""
        positions, keys = list(self._positions.values()), list(self._positions)
        self._graph.replace_context(
            functions.apply_references, self._coordinates, positions, after=keys
        )


def _raise_failure(error: BaseException) -> None:
    raise RunError(f"finding the step sizes failed: {functions.describe_error(error)}")
