"""The tasks of the graph. Each is a pure function of the context and of other tasks' results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import Reschedule

from sgdsweep.arrays import Floats, Ints, Labelled
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.problems import ProblemKey
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.runner.planning.work_items import WorkItem
from sgdsweep.runner.tasks import compute
from sgdsweep.runner.tasks.descriptions import DESCRIPTIONS
from sgdsweep.runner.tasks.transport import Packed, Payload, pack, unpack
from sgdsweep.store import chunks, schema
from sgdsweep.store.chunks import Region
from sgdsweep.store.layout import StoreLayout
from sgdsweep.store.store import Values
from sgdsweep.tuning.references import compute_references, write_references

# Failures without a success, after which the rest of a task is not tried.
_MAX_FAILURES_PER_CELL = 4

type BuiltProblem = tuple[ProblemKey, Any]


class TaskContext(NamedTuple):
    """The first argument of every task. `cells` is None when only reductions are redone."""

    layout: StoreLayout
    cells: Cells | None

    def get_cells(self, problems: Sequence[BuiltProblem]) -> Cells:
        """Return the cells, with the costly problems that earlier tasks have built."""
        assert self.cells
        return self.cells.with_built_problems(dict(problems))


def build_problem(
    context: TaskContext, problem_key: ProblemKey, *problems: BuiltProblem
) -> BuiltProblem:
    """Return `problem_key` with its problem, which is costly enough to be built only once."""
    return problem_key, context.get_cells(problems).problems.run_build_step(problem_key)


def find_references(context: TaskContext, indices: Ints, *problems: BuiltProblem) -> Floats:
    """Return the reference step sizes of the cells at `indices`, a row for each."""
    return compute_references(context.get_cells(problems), indices)


def apply_references(
    context: TaskContext, stored: Mapping[str, Labelled], task_positions: list[Ints], *rows: Floats
) -> Payload:
    """Return the context with all step sizes: those `stored`, and each task's `rows`."""
    assert context.cells
    coordinates = {name: values.copy() for name, values in stored.items()}
    for positions, task_rows in zip(task_positions, rows, strict=True):
        write_references(coordinates, positions, task_rows)
    cells = context.cells.with_step_size_coordinates(coordinates)
    values = {name: each.values for name, each in coordinates.items()}
    layout = context.layout.replace_coordinates(gamma=cells.parameters["gamma"].values, **values)
    return Payload(TaskContext(layout, cells))


def describe_problems(
    context: TaskContext, part: str, indices: Ints, *problems: BuiltProblem
) -> Values:
    """Return the variables of `part`, "limits" or "spectra", for the cells at `indices`."""
    return DESCRIPTIONS[part](context.get_cells(problems), indices)


class WorkResults(NamedTuple):
    """The items of a task that succeeded, with their values, and those that failed."""

    values: list[tuple[WorkItem, Values]]
    errors: list[tuple[WorkItem, str]]


def compute_items(context: TaskContext, items: list[WorkItem], *problems: BuiltProblem) -> Packed:
    """Return the packed `WorkResults` of `items`, or raise the last error if none succeeds.

    An item that fails is retried cell by cell, so that one cell cannot fail the others.
    """
    cells, computed = context.get_cells(problems), WorkResults([], [])
    queue, failure_count = items[::-1], 0
    max_failure_count = _MAX_FAILURES_PER_CELL * len(items[0].cell_indices)
    while queue:
        item = queue.pop()
        try:
            computed.values.append((item, _compute_item(cells, item)))
        except Reschedule:
            raise
        except Exception as error:
            failure_count += 1
            if len(item.cell_indices) > 1:
                queue += [item.select_cell(cell) for cell in range(len(item.cell_indices))]
            else:
                computed.errors.append((item, describe_error(error)))
            if not computed.values and (not queue or failure_count > max_failure_count):
                raise
    return pack(computed)


def _compute_item(cells: Cells, item: WorkItem) -> Values:
    if item.process is None:
        return compute.compute_predictions(cells, item.cell_indices)
    process = cells.sweep.processes[item.process]
    return compute.compute_trials(cells, item.cell_indices, process, item.trials)


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, cut to 500 characters."""
    return f"{type(error).__name__}: {error}"[:500]


def assemble_chunk(
    context: TaskContext, region: Region, stored: Values, *computed: Packed
) -> tuple[Region, Values]:
    """Return a chunk's trials and predictions: the `stored` values, with the `computed` added."""
    names = [v.name for part in schema.FLAGS for v in context.layout.parts.get(part, ())]
    chunk = context.layout.allocate(set(names) - stored.keys(), region) | stored
    for packed in computed:
        for item, values in unpack(packed).values:
            item.write_values(values, chunk)
    return region, chunk


class ReductionResult(NamedTuple):
    """The variables of some reductions over one region, by group."""

    parts: Mapping[str, Values]
    is_final: bool  # whether all that it read was finished


def list_reduction_inputs(layout: StoreLayout, parts: Sequence[str]) -> list[str]:
    """Return the root variables that the reductions `parts` read, with the completion flags."""
    available = layout.root_variables
    names = {name for part in parts for name in REDUCTIONS[part].get_input_names(available)}
    return [name for name in available if name in names or name in schema.FLAGS.values()]


def reduce_region(
    context: TaskContext,
    parts: Sequence[str],
    region: Region,
    stored: Values,
    *assembled: tuple[Region, Values],
) -> ReductionResult:
    """Reduce a region, from the stored values with the assembled chunks laid over them."""
    layout, names = context.layout, list_reduction_inputs(context.layout, parts)
    if len(assembled) == 1 and assembled[0][0] == region:
        stored, assembled = assembled[0][1] | stored, ()
    values = layout.allocate(set(names) - stored.keys(), region) | stored
    for source, chunk in assembled:
        for name in chunk.keys() & names:
            chunks.copy_overlap(chunk[name], source, values[name], region, layout.get_dims(name))
    data = layout.build_dataset({name: values[name] for name in names}, region)
    data = data.transpose(..., "trial", missing_dims="ignore")
    for variable in data.data_vars.variables.values():  # so that no reduction has to copy it
        variable.values = np.asarray(variable.values, order="C")
    results = {part: REDUCTIONS[part].compute_variables(data) for part in parts}
    return ReductionResult(
        {part: {name: v.values for name, v in results[part].items()} for part in parts},
        all(values[flag].all() for flag in schema.FLAGS.values() if flag in values),
    )
