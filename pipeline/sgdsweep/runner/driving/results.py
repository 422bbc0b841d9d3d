"""The main stage of a run, which turns missing work into tasks and writes their results.

    problems → trials and predictions → assembled chunk → reductions

Values that are stored, or have reached the driver, enter the graph as data.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

from sgdsweep.runner.driving.buffer import ChunkBuffer
from sgdsweep.runner.driving.failures import FailureLog
from sgdsweep.runner.driving.stage import PendingTask, Stage
from sgdsweep.runner.planning.cost import Costs, choose_task_seconds, estimate_reduction_seconds
from sgdsweep.runner.planning.missing_work import MissingWork, PendingReduction
from sgdsweep.runner.planning.work_items import WorkItem, iter_missing_tasks
from sgdsweep.runner.tasks import functions
from sgdsweep.runner.tasks.graph import GraphBuilder, Key
from sgdsweep.runner.tasks.transport import Packed, unpack
from sgdsweep.store.chunks import Region, RegionKey, get_region_key
from sgdsweep.store.schema import FLAGS, ROOT_PARTS
from sgdsweep.store.store import Store, Values

_READ_AHEAD = 2  # pending reductions of stored data, beyond one for each thread

type _Tasks = Iterator[list[WorkItem]]


class ResultStage(Stage):
    """Adds the tasks for `missing` to `graph`, a few at a time, and writes results to `store`."""

    def __init__(
        self,
        store: Store,
        graph: GraphBuilder,
        missing: MissingWork,
        costs: Costs | None,
        failures: FailureLog,
    ) -> None:
        self._store, self._graph, self._costs, self._failures = store, graph, costs, failures
        self._missing, self._unopened = missing, deque(missing.chunks)
        super().__init__(missing.seconds + sum(map(self._estimate_seconds, missing.reductions)))
        self.simulated_count = 0  # trials
        self._buffers: dict[RegionKey, ChunkBuffer] = {}
        # The chunk whose tasks are being added, and its remaining tasks.
        self._current: tuple[ChunkBuffer, _Tasks] | None = None
        self._readers: dict[RegionKey, list[PendingReduction]] = defaultdict(list)  # of each chunk
        for reduction in missing.reductions:
            for chunk in reduction.chunks:
                self._readers[chunk].append(reduction)
        self._ready = deque(r for r in missing.reductions if not r.unsubmitted_chunk_count)
        self._linked: dict[Key, PendingReduction] = {}  # pending reductions that depend on tasks
        self._reduced: set[PendingReduction] = set()
        self._preview: Key | None = None
        self._reduced_count = 0  # when a preview was last considered
        for part, region in missing.descriptions:
            assert graph.context.cells
            indices = graph.context.cells.get_flat_indices(region, tuple(region)).ravel()
            after = graph.add_problem_tasks(indices)
            key = graph.add_task(part, functions.describe_problems, part, indices, after=after)
            on_failure = partial(failures.record_task_failure, part, [])
            self.pending[key] = PendingTask(partial(store.write, part, region), on_failure)

    def add_tasks(self, threads: int, max_tasks: float, max_bytes: float) -> None:
        while True:
            nbytes = sum(buffer.nbytes for buffer in self._buffers.values())
            nbytes += sum(task.nbytes for task in self.pending.values())
            has_memory = not self.pending or nbytes < max_bytes
            has_work = self._current or (has_memory and self._unopened)
            if self._ready and self._can_reduce(self._ready[0], threads, has_memory):
                self._add_reduction(self._ready.popleft())
            elif has_work and len(self.pending) < max_tasks:
                self._current = self._current or self._open_chunk(self._unopened.popleft(), threads)
                self._add_items(*self._current, max_tasks)
            else:
                return

    def _can_reduce(self, reduction: PendingReduction, threads: int, has_memory: bool) -> bool:
        if self._buffers.keys() >= set(reduction.chunks):  # it reads nothing from the store
            return True
        # Reading far ahead would only delay the first of the reductions.
        reading_count = sum(task.nbytes > 0 for task in self.pending.values())
        return has_memory and reading_count < threads + _READ_AHEAD

    def _open_chunk(self, region: Region, threads: int) -> tuple[ChunkBuffer, _Tasks]:
        assert self._graph.context.cells and self._costs
        buffer = self._buffers[get_region_key(region)] = ChunkBuffer(self._store, region)
        flags = {name: buffer.values[name].copy() for name in buffer.values.keys() & FLAGS.values()}
        seconds = choose_task_seconds(self._missing.seconds, threads)
        groups = self._graph.context.cells.group_by_draws(region)
        return buffer, iter_missing_tasks(groups, flags, self._costs, seconds)

    def _add_items(self, buffer: ChunkBuffer, tasks: _Tasks, limit: float) -> None:
        """Add the chunk's remaining `tasks`, until twice `limit` tasks are pending."""
        for items in tasks:
            problems = self._graph.add_problem_tasks(item.cell_indices[0] for item in items)
            key = self._graph.add_task(
                items[0].part, functions.compute_items, items, after=problems
            )
            buffer.running.add(key)
            on_end = partial(self._receive_items, buffer, key, items)
            self.pending[key] = PendingTask(on_end, on_end, sum(item.seconds for item in items))
            if len(self.pending) >= 2 * limit:
                return
        self._current = None
        for reduction in self._readers[get_region_key(buffer.region)]:
            reduction.unsubmitted_chunk_count -= 1
            if not reduction.unsubmitted_chunk_count:
                self._ready.append(reduction)
        self._close_if_finished(buffer)

    def _receive_items(
        self, buffer: ChunkBuffer, key: Key, items: list[WorkItem], outcome: Packed | BaseException
    ) -> None:
        if isinstance(outcome, BaseException):
            self._failures.record_task_failure(items[0].part, items, outcome)
        else:
            results, errors = unpack(outcome)
            buffer.put(results)
            self.simulated_count += sum(item.trial_count for item, _ in results)
            self._failures.record_success(items[0].part, errors)
        buffer.running.remove(key)
        self._close_if_finished(buffer)

    def _close_if_finished(self, buffer: ChunkBuffer) -> None:
        if buffer.running or (self._current and self._current[0] is buffer):
            return
        buffer.save()
        del self._buffers[get_region_key(buffer.region)]
        self.obsolete += filter(None, [buffer.assembled])
        for reduction in self._readers[get_region_key(buffer.region)]:
            reduction.unfinished_chunk_count -= 1
            if reduction.waits_for_store and not reduction.unfinished_chunk_count:
                self._ready.append(reduction)

    def _estimate_seconds(self, reduction: PendingReduction) -> float:
        cell_count: int = math.prod(span.stop - span.start for span in reduction.region.values())
        return cell_count * estimate_reduction_seconds(self._graph.context.layout, reduction.parts)

    def _add_reduction(self, reduction: PendingReduction) -> None:
        buffers = [self._buffers[chunk] for chunk in reduction.chunks if chunk in self._buffers]
        stored = {} if len(buffers) == len(reduction.chunks) else self._read_inputs(reduction)
        for buffer in (buffer for buffer in buffers if not buffer.assembled):
            arguments = buffer.region, buffer.get_started_values()
            buffer.assembled = self._graph.add_task(
                "chunk", functions.assemble_chunk, *arguments, after=buffer.running
            )
        key = self._add_reduce_task(reduction, stored, *(str(each.assembled) for each in buffers))
        if buffers:
            self._linked[key] = reduction
        self.pending[key] = PendingTask(
            partial(self._receive_reduction, reduction, key),
            partial(self._handle_reduction_failure, reduction, key),
            self._estimate_seconds(reduction),
            sum(array.nbytes for array in stored.values()),
        )

    def _add_reduce_task(self, reduction: PendingReduction, stored: Values, *after: Key) -> Key:
        arguments = reduction.parts, reduction.region, stored
        return self._graph.add_task("reductions", functions.reduce_region, *arguments, after=after)

    def _read_inputs(self, reduction: PendingReduction) -> Values:
        inputs = functions.list_reduction_inputs(self._graph.context.layout, reduction.parts)
        values = Values()
        for part in ROOT_PARTS:
            if names := [name for name in inputs if name in self._store.parts.get(part, ())]:
                values |= self._store.read(part, reduction.region, names)
        return values

    def _receive_reduction(
        self, reduction: PendingReduction, key: Key, reduced: functions.ReductionResult
    ) -> None:
        """Write a reduction's results. A preview's count as missing, and never replace others."""
        is_preview = key == self._preview
        if is_preview and reduction in self._reduced:
            return
        for part, values in reduced.parts.items():
            (region,) = self._store.iter_regions(part, reduction.region)
            self._store.write(part, region, values, final=reduced.is_final and not is_preview)
        if not is_preview:
            self._linked.pop(key, None)
            self._reduced.add(reduction)

    def _handle_reduction_failure(
        self, reduction: PendingReduction, key: Key, error: BaseException
    ) -> None:
        if key in self._linked:  # the error may be one trial's, which leaves the others to reduce
            self._unlink_reduction(key)
        else:
            self._failures.record_task_failure(reduction.parts[0], [], error)

    def _unlink_reduction(self, key: Key) -> None:
        """Make a reduction read its inputs from the store, once they are written."""
        reduction = self._linked.pop(key)
        reduction.waits_for_store = True
        if not reduction.unfinished_chunk_count:
            self._ready.append(reduction)

    def handle_worker_loss(self) -> None:
        """Unlink all reductions, for which Dask would recompute results that the driver has."""
        for key in list(self._linked):
            del self.pending[key]
            self.obsolete.append(key)
            self._unlink_reduction(key)
        for buffer in self._buffers.values():
            self.obsolete += filter(None, [buffer.assembled])
            buffer.assembled = None

    def save(self) -> None:
        for buffer in self._buffers.values():
            buffer.save()

    def add_preview(self) -> None:
        # While whole chunks keep finishing, a dashboard has new results without previews.
        has_progressed = len(self._reduced) > self._reduced_count
        self._reduced_count = len(self._reduced)
        if has_progressed or self._preview in self.pending:
            return
        for chunk, buffer in self._buffers.items():
            reduction = next((r for r in self._readers[chunk] if r.region == buffer.region), None)
            if reduction and (count := buffer.count_finished_cells()) > buffer.previewed_count:
                buffer.previewed_count = count
                key = self._preview = self._add_reduce_task(reduction, buffer.get_started_values())
                on_success = partial(self._receive_reduction, reduction, key)
                self.pending[key] = PendingTask(on_success, lambda error: None)
                return
