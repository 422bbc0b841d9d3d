"""Build the Dask graph, in instalments that may refer to earlier ones."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from sgdsweep.arrays import Ints
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.runner.tasks import functions
from sgdsweep.runner.tasks.remote import RemoteCall
from sgdsweep.runner.tasks.transport import Payload

Key = str
Graph = dict[Key, Any]


class GraphBuilder:
    """Adds tasks that depend on the `TaskContext`, and on the costly problems of their cells."""

    def __init__(self, context: functions.TaskContext) -> None:
        self.context, self._context_key = context, _make_key("grid")
        node = DataNode(self._context_key, Payload(context))
        self._new_tasks: Graph = {self._context_key: node}
        self._problem_tasks: dict[ProblemKey, Key] = {}

    def add_task(
        self, name: str, function: Callable[..., Any], *arguments: Any, after: Iterable[Key] = ()
    ) -> Key:
        """Add `function(context, *arguments, *results of after)`, and return its key.

        The arguments are copied at once, so the caller may change them afterwards.
        """
        key, needs = _make_key(name), map(TaskRef, (self._context_key, *after))
        self._new_tasks[key] = Task(key, RemoteCall(function, *arguments), *needs)
        return key

    def replace_context(
        self, function: Callable[..., Payload], *arguments: Any, after: Sequence[Key]
    ) -> None:
        """Give later tasks the context that the task `function` returns."""
        self._context_key = self.add_task("grid", function, *arguments, after=after)

    def add_problem_tasks(self, indices: Iterable[int] | Ints) -> list[Key]:
        """Return the keys of the tasks that build these cells' problems, adding any new ones."""
        cells = self.context.cells
        if not cells or not cells.problems.has_costly_problems:
            return []
        keys: list[Key] = []
        parameters = map(cells.get_parameters, indices)
        for problem in dict.fromkeys(map(ProblemKey.from_parameters, parameters)):
            steps: list[Key] = []
            for step in cells.problems.list_build_steps(problem):
                if step not in self._problem_tasks:
                    key = self.add_task("problem", functions.build_problem, step, after=steps)
                    self._problem_tasks[step] = key
                steps.append(self._problem_tasks[step])
            keys += steps
        return list(dict.fromkeys(keys))

    def take_new_tasks(self) -> Graph:
        """Return the tasks added since the last call, in order of priority."""
        new, self._new_tasks = self._new_tasks, {}
        return new


def _make_key(name: str) -> Key:
    return f"{name}-{uuid.uuid4().hex}"
