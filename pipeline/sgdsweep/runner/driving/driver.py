"""The driver keeps a bounded part of the graph on the cluster, and is the store's only writer."""

import contextlib
import time
from collections.abc import Callable

from distributed import Client

from sgdsweep.grid.cells import Cells
from sgdsweep.runner.driving.executor import Executor
from sgdsweep.runner.driving.failures import FailureLog
from sgdsweep.runner.driving.progress import Progress, ProgressCallback
from sgdsweep.runner.driving.results import ResultStage
from sgdsweep.runner.driving.stage import Stage
from sgdsweep.runner.driving.step_sizes import StepSizeStage
from sgdsweep.runner.driving.workers import WorkerMonitor
from sgdsweep.runner.planning.cost import Costs
from sgdsweep.runner.planning.missing_work import find_missing_work
from sgdsweep.runner.tasks.functions import TaskContext
from sgdsweep.runner.tasks.graph import GraphBuilder, Key
from sgdsweep.store.layout import StoreLayout
from sgdsweep.store.store import Store

_SAVE_INTERVAL_SECONDS, _POLL_INTERVAL_SECONDS = 2.0, 0.5
# The memory for open chunks and for data sent to reductions: a base, and more for each thread.
_BASE_BYTES, _THREAD_BYTES = 256 * 2**20, 2**20
_EXTRA_TASKS = 16  # pending tasks beyond two for each thread


class _RestartError(Exception):
    """Tasks went to workers that cannot run them, so the graph has to be rebuilt from the store."""


class Driver:
    """Completes `store`. Without `cells` and `costs`, it only recomputes the reductions."""

    def __init__(
        self,
        store: Store,
        layout: StoreLayout,
        cells: Cells | None = None,
        costs: Costs | None = None,
    ) -> None:
        self.store, self._context, self._costs = store, TaskContext(layout, cells), costs
        self._missing = find_missing_work(store, cells, costs)
        self._has_step_size_stage = cells is not None and "gamma_unit" in layout.coords
        self.is_idle = not self._missing
        self.failures = FailureLog(cells)
        self.simulated_count = 0  # trials
        self.mismatched_workers: dict[str, str] = {}

    def run(self, connect: Callable[[], Client], report: ProgressCallback) -> None:
        """Compute and store the missing work. `connect` is called only if there is some."""
        if self._missing or self._lacks_step_sizes():
            self._write_state(complete=False)
            client = connect()
            self._monitor, self._report = WorkerMonitor(client), report
            while not self._try_stages(client):
                self._missing = find_missing_work(self.store, self._context.cells, self._costs)
                self.failures = FailureLog(self._context.cells)
            self.mismatched_workers = self._monitor.mismatched
            self.store.finalize()
        self._write_state(complete=not self.failures.count)

    def _lacks_step_sizes(self) -> bool:
        names = ("gamma", "gamma_unit") if self._has_step_size_stage else ()
        return any(v is None or v.isnull().any() for v in map(self.store.read_coordinate, names))

    def _try_stages(self, client: Client) -> bool:
        """Run all stages on a new graph. Return False if they have to be restarted."""
        graph = self._graph = GraphBuilder(self._context)
        self._finished_seconds, costs = 0.0, self._costs
        self._restrictions: dict[Key, list[str]] = {}  # the workers that may run each task
        with contextlib.suppress(_RestartError), Executor(client) as self._executor:
            if self._has_step_size_stage and costs:
                step_sizes = StepSizeStage(self.store, graph, costs, self._monitor.threads)
                self._run_stage(step_sizes, step_sizes.seconds + self._missing.seconds)
                step_sizes.update_context()
            results = ResultStage(self.store, graph, self._missing, costs, self.failures)
            try:
                self._run_stage(results, self._finished_seconds + results.seconds)
            finally:
                self.simulated_count += results.simulated_count
            return True
        return False

    def _run_stage(self, stage: Stage, total_seconds: float) -> None:
        saved_at = polled_at = time.monotonic()
        try:
            while self._submit_tasks(stage):
                self._collect_results(stage)
                if time.monotonic() - polled_at > _POLL_INTERVAL_SECONDS:
                    self._poll_workers(stage)
                    polled_at = time.monotonic()
                if time.monotonic() - saved_at > _SAVE_INTERVAL_SECONDS:
                    stage.save()
                    self._write_state(complete=False)
                    stage.add_preview()
                    saved_at = time.monotonic()
                fraction = min(1.0, self._finished_seconds / (total_seconds or 1))
                self._report(Progress(fraction, self._monitor.threads))
        finally:
            stage.save()
            self._write_state(complete=False)

    def _submit_tasks(self, stage: Stage) -> bool:
        """Submit as many of the stage's tasks as fit. Return whether any is pending."""
        threads = self._monitor.threads
        self._executor.release(stage.obsolete)
        stage.obsolete.clear()
        self._restrictions = {k: v for k, v in self._restrictions.items() if k in stage.pending}
        stage.add_tasks(threads, 2 * threads + _EXTRA_TASKS, _BASE_BYTES + _THREAD_BYTES * threads)
        workers = self._monitor.usable if self._monitor.mismatched else None
        if workers != [] and (graph := self._graph.take_new_tasks()):
            self._executor.submit(graph, stage.pending, workers)
            if workers:
                self._restrictions |= dict.fromkeys(graph.keys() & stage.pending, workers)
        return bool(stage.pending)

    def _collect_results(self, stage: Stage) -> None:
        for key, result, error in self._executor.collect(_POLL_INTERVAL_SECONDS):
            if not self._restrictions.pop(key, None) and error:
                self._poll_workers(stage, check_versions=True)
                if self._monitor.mismatched:
                    raise _RestartError
            self._executor.release([key])
            if task := stage.pending.pop(key, None):
                self._finished_seconds += task.seconds
                if error:
                    task.on_failure(error)
                else:
                    self._monitor.record_task_success()
                    task.on_success(result)

    def _poll_workers(self, stage: Stage, *, check_versions: bool = False) -> None:
        if self._monitor.poll_workers(check_versions=check_versions):
            if any(map(set(self._monitor.usable).isdisjoint, self._restrictions.values())):
                raise _RestartError
            stage.handle_worker_loss()
        longest = max((task.seconds for task in stage.pending.values()), default=0.0)
        self._monitor.require_wall_time(longest)

    def _write_state(self, *, complete: bool) -> None:
        # Reducing alone keeps the failures of the last run.
        failures = self.failures.get_attrs() if self._context.cells else {}
        self.store.update_attrs(complete=int(complete), **failures)
