"""The manual's SLURM recipe, with a job that reaches its wall time. `run.sh` starts this."""

import contextlib
import http.client
import io
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import dask_jobqueue
import psutil
import xarray as xr

import sgdsweep
from sgdsweep.runner.tasks import compute

ROOT = Path(__file__).resolve().parents[2]
SLOWED_JOBS = 3
DELAY = 5  # seconds; the sweep has far too many tasks to finish in three minutes at this pace
NETWORK_ADDRESS = "127.0.0.2"
LONG_TRIAL = """
trials = 1
processes = ["sgd"]
grid = { spectrum = "ramp", d = 10_000, gamma = 0.5 }
time = { stop = 1e8, clock = "step", points = 2 }
"""


def dask_setup(worker):
    """Each worker preloads this. Some are slowed, so that they always end mid-run."""
    job, trials = os.environ["SLURM_JOB_ID"], compute.compute_trials

    def logged_trials(*arguments):
        time.sleep(DELAY if int(job) <= SLOWED_JOBS or Path("slow").exists() else 0)
        values = trials(*arguments)
        Path(f"job-{job}.worked").touch()
        return values

    compute.compute_trials = logged_trials


class SmallCluster(dask_jobqueue.SLURMCluster):
    """Whatever the recipe asks for, with jobs that fit the node and end after a minute."""

    def __init__(self, *, worker_extra_args, **options):
        assert "--lifetime" in worker_extra_args and options["processes"] == 1
        small = {"cores": 1, "memory": "2GB", "walltime": "00:01:00"}
        # The first job does not retire in time, so that SLURM has to end it.
        lifetime = ["--lifetime", "$((SLURM_JOB_ID == 1 ? 600 : 30))s"]
        preload = ["--preload", str(ROOT / "tests/slurm/wall_time.py")]
        arguments = [*worker_extra_args, *preload, *lifetime, "--lifetime-stagger", "0s"]
        # In the namespace, this address stands for the one that other machines can reach.
        options["scheduler_options"] = options["scheduler_options"] | {"host": NETWORK_ADDRESS}
        arguments += ["--host", NETWORK_ADDRESS]
        super().__init__(**options | small, worker_extra_args=arguments)

    def adapt(self, **jobs):
        """One job at a time, so that each later one has to be a replacement."""
        assert jobs.keys() == {"minimum_jobs", "maximum_jobs"}
        return (
            self.scale(jobs=1) if Path("slow").exists() else super().adapt(**dict.fromkeys(jobs, 1))
        )


def get_job_state(job):
    command = ["squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job]
    return subprocess.check_output(command, text=True).strip()


def run_recipe(spec):
    Path("sweep.toml").write_text(spec, "utf-8")
    section = (ROOT / "docs/cluster.md").read_text("utf-8").partition("\n## SLURM\n")[2]
    recipe = re.search(r"```python\n(.*?)```", section, re.S)[1]
    with mock.patch.object(dask_jobqueue, "SLURMCluster", SmallCluster):
        exec(recipe, {})


def get_listening_addresses(pid):
    connections = psutil.Process(pid).net_connections()
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def assert_requires_certificate(address):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        # The handshake fails unless the port speaks TLS. TLS 1.3 rejects the client after it.
        context.wrap_socket(socket.create_connection(address, 30)) as connection,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        assert not connection.recv(1), f"{address} accepts a client without a certificate"


def assert_serves_no_page(address):
    for page in "/status", "/health", "/metrics", "/info/main/workers.html", "/json/identity.json":
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
            connection.request("GET", page)
            assert connection.getresponse().status == 404, f"{address} serves {page}"


def check_ports(sweep, store, client, **options):
    """Stands in for `sgdsweep.run`, and checks the ports of the scheduler, worker and nanny."""
    client.wait_for_workers(1, timeout=120)
    (worker_pid,) = client.run(os.getpid).values()
    pids = os.getpid(), worker_pid, psutil.Process(worker_pid).ppid()
    addresses = [address for pid in pids for address in get_listening_addresses(pid)]
    reachable = [address for address in addresses if address.ip != "127.0.0.1"]
    assert len(reachable) >= len(pids), addresses
    for address in addresses:
        (assert_requires_certificate if address in reachable else assert_serves_no_page)(address)
    key_files = list(Path.home().glob(".dask-jobqueue.*"))
    assert key_files and all(file.stat().st_mode & 0o077 == 0 for file in key_files)
    print(f"{len(reachable)} ports require the certificate; the others serve no page, on loopback.")


def check_jobs_that_end_mid_run():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run_recipe((ROOT / "sweeps/quickstart.toml").read_text("utf-8"))
    for line in r"running: [1-9]\d?%", "waiting for workers":
        assert re.search(line, printed.getvalue()), printed.getvalue()
    local = sgdsweep.run(sgdsweep.Sweep.from_toml("sweep.toml"), "local.zarr", workers=1)
    worked = sorted(file.stem.removeprefix("job-") for file in Path().glob("job-*.worked"))
    assert get_job_state("1") == "TIMEOUT", get_job_state("1")
    assert len(worked) > SLOWED_JOBS, f"trials ran in the jobs {worked}"
    stored = sgdsweep.open("data/sweep.zarr")
    assert stored["done"].all() and stored.attrs["complete"]
    xr.testing.assert_equal(stored, local)
    print(f"The run outlasted {len(worked) - 1} jobs, and the store equals a local run's.")


def check_refusal(spec, cause):
    shutil.rmtree("data")
    try:
        run_recipe(spec)
    except sgdsweep.RunError as error:
        assert cause in str(error), error
        print(f"Stopped, as it should: {error}")
    else:
        raise AssertionError("the run did not stop")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    check_jobs_that_end_mid_run()
    with mock.patch.object(sgdsweep, "run", check_ports):
        run_recipe(LONG_TRIAL)
    check_refusal(LONG_TRIAL, "each job ends after 30")
    Path("slow").touch()
    check_refusal((ROOT / "sweeps/quickstart.toml").read_text("utf-8"), "no other is queued")
