"""Submit graphs to a Dask client, and collect the outcomes of their tasks."""

import contextlib
import itertools
import queue
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Self

import dask
from distributed import Client, Future

from sgdsweep.errors import RunError
from sgdsweep.runner.driving.workers import SCHEDULER_LOST_MESSAGE
from sgdsweep.runner.tasks.graph import Graph, Key

RETRIES = 2
_URGENT_TASKS = ("chunk", "reductions")  # they free memory


class Outcome(NamedTuple):
    key: Key
    result: Any = None
    error: BaseException | None = None


class Executor:
    """The cluster keeps a task's result until it has been collected or released."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: dict[Key, Future[Any]] = {}
        self._ended: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._priorities = itertools.count(0, -1)

    def submit(self, graph: Graph, awaited: Collection[Key], workers: list[str] | None) -> None:
        """Submit `graph` in order of priority. `collect` returns the outcomes of `awaited`."""
        priorities = {
            key: 1 if key.startswith(_URGENT_TASKS) else next(self._priorities) for key in graph
        }
        # Tasks carry their data on purpose.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            futures = self._client.get(
                graph,
                list(graph),
                sync=False,
                priority=priorities.get,
                retries=RETRIES,
                workers=workers,
            )
        self._futures |= zip(graph, futures, strict=True)
        loop: Any = self._client.loop
        for key in graph.keys() & awaited:
            loop.add_callback(self._fetch_result, self._futures[key])

    async def _fetch_result(self, future: Future[Any]) -> None:
        """Fetch a result on the client's event loop, which waits if it has to be recomputed."""
        key = str(future.key)
        try:
            self._ended.put(Outcome(key, await self._client.gather(future, asynchronous=True)))
        except BaseException as error:  # a task may raise any exception
            self._ended.put(Outcome(key, error=error))

    def collect(self, timeout: float) -> list[Outcome]:
        """Return the outcomes of the tasks that have ended, waiting up to `timeout` for one."""
        ended = []
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(timeout=timeout))
            while True:
                ended.append(self._ended.get_nowait())
        outcomes, fetch_failures = list[Outcome](), list[Outcome]()
        for outcome in (outcome for outcome in ended if outcome.key in self._futures):
            is_from_task = outcome.error is None or self._futures[outcome.key].status == "error"
            (outcomes if is_from_task else fetch_failures).append(outcome)
        for failure in fetch_failures:
            if outcomes:  # which are saved first
                self._ended.put(failure)
            elif self._futures[failure.key].cancelled() and self._client.status == "running":
                raise RunError("the cluster was restarted, or its tasks cancelled; run again")
            else:
                raise RunError(SCHEDULER_LOST_MESSAGE)
        return outcomes

    def release(self, keys: Iterable[Key]) -> None:
        """Let the cluster cancel these tasks, or drop their results."""
        for key in keys:
            if future := self._futures.pop(key, None):
                future.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # the scheduler may be gone
            self.release(list(self._futures))
