import asyncio
import subprocess
import sys
import time
import tracemalloc

import dask
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

import sgdsweep
from helpers import assert_stores_equal, make_sweep, wait_until
from sgdsweep.runner.api import open_session
from sgdsweep.runner.driving import driver, failures, results, workers
from sgdsweep.runner.driving.cluster import start_local_client
from sgdsweep.runner.tasks import compute
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store

GRID = {"d": [9, 40, 130], "gamma": [0.5, 1.0], "batch": [1, 3], "targets": [0.1]}


@pytest.mark.long
def test_results_do_not_depend_on_workers_or_chunks(tmp_path, small_chunks):
    spec = make_sweep(**GRID, spectrum=["ramp", "isotropic"], signal="random", trials=21)
    sgdsweep.run(spec, tmp_path / "one.zarr", workers=1)
    small_chunks(2000)
    sgdsweep.run(spec, tmp_path / "two.zarr", workers=2)
    assert_stores_equal(tmp_path / "one.zarr", tmp_path / "two.zarr")


@pytest.mark.parametrize("features", ["gaussian", "rademacher"])
@pytest.mark.long
def test_a_cell_does_not_depend_on_the_rest_of_the_grid(run, features):
    cell = {"spectrum": "ramp", "d": 40, "batch": 2, "stability_fraction": 0.4, "signal": "random"}
    cell |= {"features": features, "sigma": 0.1, "momentum": 0.0, "schedule": "constant"}
    others = {
        "spectrum": "isotropic",
        "d": 7,
        "batch": 1,
        "stability_fraction": 1.5,
        "signal": "flat",
    }
    others |= {"sigma": 0.0, "momentum": 0.5, "schedule": "cosine"}
    alone = run("alone.zarr", clock="flow", trials=3, **cell).dataset.squeeze()
    grid = cell | {key: [value, cell[key]] for key, value in others.items()}
    among = run("among.zarr", clock="flow", trials=9, **grid).dataset.isel(trial=slice(3))
    among = among.sel({key: cell[key] for key in others})
    for name, values in alone.data_vars.items():
        assert np.array_equal(values, among[name], equal_nan=True), name


@pytest.mark.long
def test_a_failing_cell_is_recorded_while_the_rest_finish(run, tmp_path, monkeypatch):
    original, attempts = compute.compute_trials, []

    def compute_or_fail(cells, cell_indices, process, indices):
        bad = [
            n
            for n in cell_indices
            if cells.get_labels(n) == {"spectrum": "ramp", "d": 40, "batch": 3, "gamma": 1}
        ]
        if bad and process == "sgd":
            attempts.append(len(cell_indices))
            raise FloatingPointError("planted")
        return original(cells, cell_indices, process, indices)

    with monkeypatch.context() as patch:
        patch.setattr(compute, "compute_trials", compute_or_fail)
        with pytest.raises(sgdsweep.RunError, match="planted"):
            run(**GRID)
    assert attempts.count(1) == 1
    status = get_status(Store(tmp_path / "a.zarr"))
    assert (status.done, status.missing, status.failed, status.complete) == (184, 0, 8, False)
    assert status.failures[0]["cell"] == {
        "spectrum": "ramp",
        "d": 40,
        "batch": 3,
        "gamma": 1,
        "process": "sgd",
    }
    assert sgdsweep.open(tmp_path / "a.zarr")["bands/risk_median"].isel(t=-1).isnull().sum() == 1
    run(**GRID)
    run("fresh.zarr", **GRID)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    assert get_status(Store(tmp_path / "a.zarr"))[:3] == (192, 0, 0)


def test_transient_error_is_retried(run, monkeypatch):
    original, faults = compute.compute_trials, [OSError("once"), OSError("twice")]

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return original(*arguments)

    monkeypatch.setattr(compute, "compute_trials", fail_once)
    assert run(processes=["sgd"])["done"].all()
    assert not faults


@pytest.mark.long
def test_a_failure_of_every_task_stops_the_run_early(run, monkeypatch):
    calls = []
    monkeypatch.setattr(compute, "compute_trials", lambda *_: calls.append(1) or 1 / 0)
    monkeypatch.setattr(
        results, "choose_task_seconds", lambda total, get_thread_counts: 1e-9
    )  # 1,600 tasks
    with pytest.raises(sgdsweep.RunError, match="every task of trials fails: ZeroDivisionError"):
        run(d=list(range(10, 110)))
    assert len(calls) < 200 and len(calls) > failures.MAX_FAILED_TASKS


def test_cluster_restart_records_no_cell_failure(tmp_path, monkeypatch):
    def restart_cluster(*_):
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.report({"op": "restart"}))
        time.sleep(0.5)
        raise RuntimeError

    monkeypatch.setattr(compute, "compute_trials", restart_cluster)
    with start_local_client(1) as client, pytest.raises(sgdsweep.RunError, match="restarted"):
        sgdsweep.run(make_sweep(), tmp_path / "a.zarr", client)
    assert get_status(Store(tmp_path / "a.zarr")).failed == 0


def test_an_unusable_client_is_refused_before_overwriting(run, client, tmp_path):
    run()

    def assert_refused(wrong):
        with pytest.raises(sgdsweep.InputError, match="client has to be"):
            sgdsweep.run(make_sweep(), tmp_path / "a.zarr", wrong, overwrite=True)

    async def run_asynchronously():
        async with Client(
            client.scheduler.address, asynchronous=True, set_as_default=False
        ) as other:
            assert_refused(other)

    assert_refused(client.cluster)
    asyncio.run(run_asynchronously())
    assert get_status(Store(tmp_path / "a.zarr")).complete


def test_tasks_use_one_blas_thread_and_restore_the_limit(run, monkeypatch):
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}

    original, seen = compute.compute_trials, set()
    monkeypatch.setattr(
        compute, "compute_trials", lambda *all: seen.update(get_thread_counts()) or original(*all)
    )
    with threadpool_limits(2):
        run()
        assert (seen, get_thread_counts()) == ({1}, {2})


def test_a_trial_longer_than_any_job_is_refused_at_once(tmp_path):
    with (
        start_local_client(1) as client,
        pytest.raises(sgdsweep.RunError, match="each job ends after"),
    ):
        client.cluster.workers[0].lifetime = 20
        sgdsweep.run(make_sweep(d=100_000, stop=1000, trials=1), tmp_path / "a.zarr", client)


def test_workers_that_never_finish_a_task_end_the_run():
    class Cluster:
        status, lives, cluster = "running", iter(range(100)), None

        def nthreads(self):
            return {f"worker {next(self.lives)}": 1}

    watch = workers.WorkerMonitor(Cluster())
    for _ in range(2 * workers.MAX_WORKER_RESTARTS):
        watch.record_task_success()
        assert watch.poll_workers()
    with pytest.raises(sgdsweep.RunError, match="wall time"):
        for _ in range(workers.MAX_WORKER_RESTARTS):
            watch.poll_workers()


@pytest.mark.long
def test_graph_has_dependencies_and_computes_stored_values(run, small_chunks):
    small_chunks(3000)
    graph, stored = sgdsweep.graph(make_sweep(**GRID)), run(**GRID)
    edges = {(key_split(a), key_split(b)) for b, task in graph.items() for a in task.dependencies}
    assert {edge for edge in edges if edge[0] != "grid"} == {
        ("trials", "chunk"),
        ("predictions", "chunk"),
        ("chunk", "reductions"),
    }
    reduced = dask.get(graph, [key for key in graph if key.startswith("reductions")])
    (across,) = (each.parts["concentration"] for each in reduced if "concentration" in each.parts)
    assert np.array_equal(across["band_width"], stored["concentration/band_width"])


@pytest.mark.long
def test_finished_cells_of_an_open_chunk_get_preliminary_bands(run, tmp_path, monkeypatch):
    original, previews = compute.compute_trials, []

    def read_finished_median():
        median = sgdsweep.open(tmp_path / "a.zarr")["bands"].risk_median
        return median.sel(d=16).notnull().all() and not median.sel(d=8).notnull().any()

    def wait_for_preview(cells, cell_indices, *arguments):
        if cells.get_parameters(cell_indices[0])["d"] == 8:
            previews.append(wait_until(read_finished_median, timeout=30))
        return original(cells, cell_indices, *arguments)

    monkeypatch.setattr(compute, "compute_trials", wait_for_preview)
    monkeypatch.setattr(results, "choose_task_seconds", lambda *_: 1e-9)
    monkeypatch.setattr(driver, "_SAVE_INTERVAL_SECONDS", 0)
    assert run(d=[8, 16], trials=1, processes="sgd")["bands"].risk_median.notnull().all()
    assert previews == [True]


@pytest.mark.long
def test_reduce_memory_is_bounded(run, tmp_path, small_chunks):
    small_chunks(2**20)
    tree = run(processes="gd", d=1, batch=range(1, 41), trials=1000, points=101)
    with open_session([tmp_path / "a.zarr"], workers=1) as active:
        tracemalloc.start()
        active.reduce_store(tmp_path / "a.zarr")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < tree.risk.nbytes / 2


@pytest.mark.long
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sgdsweep\n"
        "grid = dict(spectrum='ramp', d=8, gamma=1)\n"
        "sweep = sgdsweep.Sweep(trials=2, grid=grid, time=dict(stop=1))\n"
        "print(int(sgdsweep.run(sweep, 'a.zarr').done.sum()))\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("4\n", "")
