"""Real driver, scheduler and worker processes, on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client

import sgdsweep
from helpers import COMMAND, assert_stores_equal, run_cli, wait_until
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store

SPEC = """
trials = 48
processes = ["sgd"]
[grid]
spectrum = { kind = "file", path = "../values.npy" }
d = [400, 700, 1000]
gamma = [0.5, 1.0]
[time]
stop = 40
points = 11
"""
pytestmark = pytest.mark.long
TRIALS = 288
SLOWED = Path(__file__).with_name("slowed.py")


@pytest.fixture(scope="module")
def reference(client, tmp_path_factory):
    """A directory with a spec that takes several seconds, and its undisturbed store."""
    directory = tmp_path_factory.mktemp("reference")
    np.save(directory / "values.npy", np.linspace(0.1, 1, 1000))
    (directory / "specs").mkdir()
    (directory / "specs/long.toml").write_text(SPEC)
    sgdsweep.run(
        sgdsweep.Sweep.from_toml(directory / "specs/long.toml"), directory / "a.zarr", client
    )
    return directory


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("HURRY", str(tmp_path / "hurry"))
    started = []

    def start(*command, cwd=tmp_path, **options):
        log = (tmp_path / f"{len(started)}.log").open("w")
        with log:
            started.append(
                subprocess.Popen(
                    list(map(str, command)),
                    cwd=cwd,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    # A background job, such as pytest may be, starts with Ctrl-C ignored.
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                    **options,
                )
            )
        started[-1].log = Path(log.name)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def count_done_trials(path):
    return get_status(Store(path)).done if (path / "zarr.json").exists() else 0


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_driver_loses_and_repeats_nothing(reference, start, tmp_path, stop):
    spec, store = reference / "specs/long.toml", tmp_path / "data/long.zarr"
    driver = start(sys.executable, SLOWED, "run", spec, "--workers", 1)
    # Bands appear as cells finish, long before the store does.
    wait_until(
        lambda: (
            count_done_trials(store) and sgdsweep.open(store)["bands/risk_median"].notnull().any()
        )
    )
    driver.send_signal(stop)
    assert driver.wait(20) == (130 if stop == signal.SIGINT else -stop)
    kept = json.loads(run_cli("status", store, "--json", cwd=tmp_path).stdout)["done"]
    assert 0 < kept < TRIALS
    assert f"Simulated {TRIALS - kept} trials" in run_cli("run", spec, cwd=tmp_path).stdout
    assert_stores_equal(store, reference / "a.zarr")


def test_ctrl_c_stops_a_long_trial_and_leaves_no_process(start, tmp_path):
    spec = "trials = 2\n[grid]\nspectrum = 'ramp'\nd = 100000\ngamma = 1\n[time]\nstop = 1000\n"
    (tmp_path / "endless.toml").write_text(spec)  # hours for each trial
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}  # so that a helper compiles
    driver = start(*COMMAND, "run", "endless.toml", env=cold)
    children = wait_until(lambda: psutil.Process(driver.pid).children(recursive=True))
    wait_until(lambda: list((tmp_path / "cache").rglob("fast*.nbc")))
    wait_until((tmp_path / "data/endless.zarr/zarr.json").exists)
    time.sleep(1)
    driver.send_signal(signal.SIGINT)
    assert driver.wait(20) == 130
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in driver.log.read_text()


def test_ctrl_c_does_not_wait_for_a_library_call(start, tmp_path):
    """The call never returns, and Dask by default waits 30 s for each thread."""
    spec = "trials = 2\n[grid]\nspectrum = 'ramp'\nd = 16\ngamma = 1\n[time]\nstop = 2\n"
    (tmp_path / "a.toml").write_text(spec)
    script = """
import time
from pathlib import Path
from sgdsweep.cli import main
from sgdsweep.runner.tasks import compute
compute.compute_trials = lambda *_: (Path("entered").touch(), time.sleep(1000))
main()
"""
    driver = start(sys.executable, "-c", script, "run", "a.toml")
    wait_until((tmp_path / "entered").exists)
    driver.send_signal(signal.SIGINT)
    assert driver.wait(20) == 130
    assert "Traceback" not in driver.log.read_text()


def test_default_run_opens_no_port_and_survives_suspension(reference, start, tmp_path):
    impatient = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "1s"}
    driver = start(sys.executable, SLOWED, "run", reference / "specs/long.toml", env=impatient)
    wait_until(lambda: count_done_trials(tmp_path / "data/long.zarr"))
    assert psutil.Process(driver.pid).net_connections("inet") == []
    driver.send_signal(signal.SIGSTOP)
    time.sleep(6)  # Dask also waits for ten heartbeats
    (tmp_path / "hurry").touch()
    driver.send_signal(signal.SIGCONT)
    assert driver.wait(30) == 0


def test_moving_store_stops_the_run(reference, start, tmp_path):
    spec, store = reference / "specs/long.toml", tmp_path / "data/long.zarr"
    driver = start(sys.executable, SLOWED, "run", spec)
    kept = wait_until(lambda: count_done_trials(store))
    store.rename(tmp_path / "moved.zarr")
    assert driver.wait(30) == 1
    assert "was moved or deleted" in driver.log.read_text().splitlines()[-1]
    assert not store.exists() and count_done_trials(tmp_path / "moved.zarr") >= kept


@pytest.fixture
def cluster(start, tmp_path):
    """A scheduler's file, a client to watch it with, and a way to add workers."""
    file, elsewhere = tmp_path / "scheduler.json", tmp_path / "elsewhere"
    elsewhere.mkdir()
    loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    dask = sys.executable, "-m", "dask"
    start(*dask, "scheduler", *loopback, "--port", 0, "--scheduler-file", file, cwd=elsewhere)

    def start_worker(name, *more, **options):
        flags = "--scheduler-file", file, "--nthreads", 1, "--no-nanny", "--name", name
        return start(*dask, "worker", *loopback, *flags, *more, cwd=elsewhere, **options)

    with Client(scheduler_file=str(file), set_as_default=False) as client:
        yield file, client, start_worker
    assert list(elsewhere.iterdir()) == []


def test_run_survives_worker_replacement(reference, cluster, start, tmp_path):
    file, _, start_worker = cluster
    first, store = start_worker("first", "--preload", SLOWED), tmp_path / "data/long.zarr"
    driver = start(*COMMAND, "run", reference / "specs/long.toml", "--scheduler", file)
    wait_until(lambda: count_done_trials(store))
    first.kill()
    kept = count_done_trials(store)
    assert kept < TRIALS
    (tmp_path / "hurry").touch()
    second = start_worker("second", "--preload", SLOWED)
    assert driver.wait(100) == 0
    assert sum(map(int, re.findall(r"simulating (\d+)", second.log.read_text()))) <= TRIALS - kept
    assert_stores_equal(store, reference / "a.zarr")


def test_lost_scheduler_gives_one_line_error_and_keeps_results(reference, cluster, start, tmp_path):
    file, client, start_worker = cluster
    spec, store = reference / "specs/long.toml", tmp_path / "data/long.zarr"
    scheduler = psutil.Process(client.run_on_scheduler(os.getpid))
    client.close()
    start_worker("only", "--preload", SLOWED)
    driver = start(*COMMAND, "run", spec, "--scheduler", file)
    kept = wait_until(lambda: count_done_trials(store))
    scheduler.kill()
    assert driver.wait(100) == 1
    log = driver.log.read_text()
    assert "error: lost the connection to the scheduler" in log and "Traceback" not in log
    assert kept <= count_done_trials(store) < TRIALS
    run_cli("run", spec, cwd=tmp_path)
    assert_stores_equal(store, reference / "a.zarr")


@pytest.fixture
def other_version(tmp_path):
    """The environment of an sgdsweep whose trials come out differently."""
    package = tmp_path / "other/sgdsweep"
    shutil.copytree(
        Path(sgdsweep.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    source = package / "simulate/generators/distributions.py"
    source.write_text(source.read_text().replace("shake_128", "shake_256"))
    return os.environ | {"PYTHONPATH": str(package.parent)}


def test_a_late_worker_of_another_version_contributes_nothing(
    reference, cluster, start, tmp_path, other_version
):
    file, client, start_worker = cluster
    start_worker("ours", "--preload", SLOWED)
    address = json.loads(file.read_text())["address"]
    driver = start(*COMMAND, "run", reference / "specs/long.toml", "--scheduler", address)
    wait_until(lambda: any(client.processing().values()))
    theirs = start_worker("theirs", env=other_version)
    wait_until(lambda: "this worker has sgdsweep" in theirs.log.read_text())
    (tmp_path / "hurry").touch()
    assert driver.wait(100) == 0
    assert re.search("Left out the worker .* another version", driver.log.read_text())
    assert_stores_equal(tmp_path / "data/long.zarr", reference / "a.zarr")


def test_a_cluster_of_another_version_is_an_error(reference, cluster, tmp_path, other_version):
    file, _, start_worker = cluster
    start_worker("theirs", env=other_version)
    result = run_cli("run", reference / "specs/long.toml", "--scheduler", file, cwd=tmp_path)
    assert (result.returncode, count_done_trials(tmp_path / "data/long.zarr")) == (1, 0)
    assert "no worker has this sgdsweep" in result.stderr


def test_a_scheduler_of_another_version_is_refused_before_anything_is_lost(
    reference, start, tmp_path, other_version
):
    file, store = tmp_path / "s.json", shutil.copytree(reference / "a.zarr", tmp_path / "a.zarr")
    flags = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--port",
        0,
    )
    start(
        sys.executable,
        "-m",
        "dask",
        "scheduler",
        *flags,
        "--scheduler-file",
        file,
        env=other_version,
    )
    wait_until(lambda: file.exists() and file.read_text().endswith("}"))
    spec = reference / "specs/long.toml"
    result = run_cli(
        "run", spec, "--scheduler", file, "--store", store, "--overwrite", cwd=tmp_path
    )
    assert (result.returncode, count_done_trials(store)) == (2, TRIALS)
    assert "the scheduler has to have this sgdsweep" in result.stderr
