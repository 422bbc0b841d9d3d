"""Cut the missing trials and predictions of a chunk into tasks of similar cost."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Bools, Floats, Ints
from sgdsweep.runner.planning.cost import CALL_SECONDS, Costs
from sgdsweep.store.store import Values

_MIN_SHARED_CELLS = 4  # splitting a smaller set of cells repeats too many draws,
_MAX_TASK_OVERRUN = 20  # unless they would take this many times a task's length
_MIN_WORK_PER_REBUILD = 2  # an item's least time, over what it spends on building problems


class WorkItem(NamedTuple):
    """Some trials of one process, or the predictions, for cells that share draws."""

    cell_indices: Ints
    rows: Ints  # where those cells lie in their chunk
    process: int | None  # None for predictions
    trials: range
    seconds: float = 0.0

    @property
    def part(self) -> str:
        return "predictions" if self.process is None else "trials"

    @property
    def trial_count(self) -> int:
        return 0 if self.process is None else len(self.cell_indices) * len(self.trials)

    def select_cell(self, cell: int) -> WorkItem:
        """Return the same work for only the cell at that position in `cell_indices`."""
        return self._replace(cell_indices=self.cell_indices[[cell]], rows=self.rows[[cell]])

    def write_values(self, values: Values, chunk: Values) -> None:
        """Write this item's `values` into the arrays of its `chunk`."""
        index: tuple[Any, ...] = np.unravel_index(self.rows, chunk["predicted"].shape)
        if self.process is not None:
            index += (self.process, slice(self.trials.start, self.trials.stop))
        for name in values.keys() & chunk.keys():
            chunk[name][index] = values[name]


def iter_missing_tasks(
    sets: Ints, chunk: Values, costs: Costs, seconds: float
) -> Iterator[list[WorkItem]]:
    """Yield the missing work of a chunk, as tasks of about `seconds` each.

    Predictions come before trials, and within each the most expensive cells come first.

    Args:
        sets: The chunk's flat cell indices, with a row for each set that shares draws.
        chunk: The chunk's flags "predicted" and, if it has trials, "done".
        costs: The estimates for the whole grid.
        seconds: The intended length of a task.
    """
    rows = np.arange(sets.size).reshape(sets.shape)
    missing = ~chunk["predicted"].reshape(sets.shape)

    def iter_predictions() -> Iterator[WorkItem]:
        for i in np.argsort(-(costs.prediction[sets] * missing).sum(axis=1), kind="stable"):
            whole = WorkItem(sets[i, missing[i]], rows[i, missing[i]], None, range(1))
            min_seconds = _MIN_WORK_PER_REBUILD * costs.rebuilding[sets[i]].max()
            yield from _split_item(whole, costs.prediction, max(seconds, min_seconds))

    def iter_trials() -> Iterator[WorkItem]:
        done = chunk["done"].reshape(*sets.shape, *chunk["done"].shape[-2:])
        for i in np.argsort(-costs.trial[sets].sum(axis=(1, 2)), kind="stable"):
            group_size = int(costs.trial_group_size[sets[i]].max())
            for whole in _iter_missing_trials(sets[i], rows[i], done[i]):
                yield from _split_item(whole, costs.trial[:, whole.process], seconds, group_size)

    yield from _pack_items(iter_predictions(), seconds)
    if "done" in chunk:
        yield from _pack_items(iter_trials(), seconds)


def _pack_items(items: Iterator[WorkItem], seconds: float) -> Iterator[list[WorkItem]]:
    """Yield consecutive `items` in lists that take at most `seconds`, or hold a single item."""
    task: list[WorkItem] = []
    cost = 0.0
    for item in items:
        if task and cost + item.seconds > seconds:
            yield task
            task, cost = [], 0.0
        task.append(item)
        cost += item.seconds
    if task:
        yield task


def _iter_missing_trials(cell_indices: Ints, rows: Ints, done: Bools) -> Iterator[WorkItem]:
    """Yield an item for each run of consecutive trials that the same cells lack."""
    for process in range(done.shape[1]):
        # After growth, old cells lack a few trials and new cells lack all.
        patterns: dict[bytes, list[int]] = {}
        for index, flags in enumerate(done[:, process]):
            patterns.setdefault(flags.tobytes(), []).append(index)
        for members in patterns.values():
            edges = np.diff(done[members[0], process], prepend=True, append=True)
            for start, stop in np.flatnonzero(edges).reshape(-1, 2).tolist():
                yield WorkItem(cell_indices[members], rows[members], process, range(start, stop))


def _split_item(
    whole: WorkItem, cost: Floats, seconds: float, group_size: int = 1
) -> Iterator[WorkItem]:
    """Yield parts of about `seconds`. Trials are split first, as split cells repeat their draws."""
    cell_indices, rows, process, trials, _ = whole
    if not cell_indices.size:
        return
    trial_seconds = float(cost[cell_indices].sum())
    cuts = math.ceil(trial_seconds * min(group_size, len(trials)) / seconds)
    if process is not None:
        max_cuts = max(cell_indices.size / _MIN_SHARED_CELLS, cuts / _MAX_TASK_OVERRUN)
        cuts = math.ceil(min(max_cuts, cuts / 2))
    cuts = min(cuts, cell_indices.size)
    length = math.ceil(len(trials) / math.ceil(trial_seconds * len(trials) / (cuts * seconds)))
    length = math.ceil(length / group_size) * group_size
    for cut in range(cuts):
        part = whole._replace(cell_indices=cell_indices[cut::cuts], rows=rows[cut::cuts])
        trial_seconds = float(cost[part.cell_indices].sum())
        for start in range(0, len(trials), length):
            indices = trials[start : start + length]
            yield part._replace(trials=indices, seconds=trial_seconds * len(indices) + CALL_SECONDS)
