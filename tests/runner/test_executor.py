import time
import tracemalloc

import dask
import numpy as np
import pytest
from dask.task_spec import Task
from distributed import Client, LocalCluster
from distributed.comm import CommClosedError

from helpers import succeed_once, wait_until
from sgdsweep.errors import RunError
from sgdsweep.runner.driving import workers
from sgdsweep.runner.driving.cluster import start_local_client
from sgdsweep.runner.driving.executor import Executor
from sgdsweep.runner.tasks.graph import GraphBuilder


def test_closed_connection_during_fetch_raises(monkeypatch):
    async def raise_closed_error(*arguments, **options):
        raise CommClosedError

    with start_local_client(1) as client, Executor(client) as executor:
        monkeypatch.setattr(client, "_gather", raise_closed_error)
        executor.submit({"task": Task("task", int)}, ["task"], None)
        with pytest.raises(RunError, match="lost the connection"):
            for _ in range(50):
                assert not executor.collect(0.2)


@pytest.mark.long
def test_failed_retry_after_worker_exit_is_reported(tmp_path):
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
        Executor(client) as executor,
    ):
        executor.submit({"task": Task("task", succeed_once, tmp_path / "ran")}, ["task"], None)
        (outcome,) = wait_until(lambda: executor.collect(0.5))
    assert isinstance(outcome.error, MemoryError)


def test_the_local_cluster_ignores_the_users_dask_configuration():
    hasty = {"distributed.worker.lifetime.duration": "0.1s"}
    hasty |= {
        "distributed.scheduler.idle-timeout": "0.1s",
        "distributed.worker.preload": ["absent"],
    }
    with dask.config.set(hasty):
        with start_local_client(1) as client:
            time.sleep(1)
            assert client.submit(abs, -1).result(timeout=5) == 1
            assert client.scheduler.address.startswith("inproc://127.0.0.1/")
        assert dask.config.get("distributed.scheduler.idle-timeout") == "0.1s"


def test_monitor_raises_without_workers_or_queued_jobs(monkeypatch):
    monkeypatch.setattr(workers, "NO_WORKER_TIMEOUT_SECONDS", 0.2)
    with start_local_client(1) as client:
        watched = workers.WorkerMonitor(client)
        time.sleep(0.3)
        watched.poll_workers()
        client.retire_workers(list(client.nthreads()), close_workers=True)
        with pytest.raises(RunError, match="no other is queued"):
            wait_until(lambda: watched.poll_workers() is None, 5)


def test_submitting_a_large_context_copies_it_only_once():
    """Dask tokenizes each graph, which for plain bytes takes their `repr`."""
    table = np.random.default_rng(0).random(2**21)
    with start_local_client(1) as client, Executor(client) as executor:
        tracemalloc.start()
        graph = GraphBuilder(table)
        key = graph.add_task("sum", np.sum)
        executor.submit(graph.take_new_tasks(), [key], None)
        (outcome,) = wait_until(lambda: executor.collect(0.5))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert outcome.result == table.sum()
    assert peak_bytes < 2 * table.nbytes
