"""Connect a Dask client to a local cluster, or to the scheduler that the user names."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import dask
from dask.system import CPU_COUNT
from distributed import Client, SpecCluster

from sgdsweep.errors import InputError
from sgdsweep.runner.dask_internals import InProcessScheduler, InProcessWorker, has_dashboard
from sgdsweep.runner.tasks.tls import isolate_tls_errors
from sgdsweep.version import get_fingerprint
lazy from sgdsweep.methods.jax_adapters.runtime import select_device

_CONNECT_TIMEOUT_SECONDS = 10
_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    # Dask logs its last messages unless they are large, and inside one process none seems large.
    "distributed.admin.low-level-log-length": 0,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # A suspended process is silent, but its worker is not lost.
    "distributed.scheduler.worker-ttl": None,
}


@contextlib.contextmanager
def start_local_client(workers: int | None) -> Iterator[Client]:
    """Start a cluster of `workers` threads in this process. It opens no port.

    Threads suffice because the kernels release the GIL. They start at once, compile once,
    need no `__main__` guard, and cannot outlive the process.
    """
    options = {"nthreads": workers or CPU_COUNT, "memory_limit": 0}
    # The user's settings are for other clusters. A lifetime would end this one's only worker.
    defaults = dask.config.merge(*dask.config.defaults)["distributed"]
    with (
        dask.config.set({"distributed": defaults}),
        dask.config.set(_LOCAL_CONFIG),
        SpecCluster(
            scheduler={"cls": InProcessScheduler},
            workers={0: {"cls": InProcessWorker, "options": options}},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False, direct_to_workers=True) as client,
    ):
        yield client


def connect_remote_client(scheduler: str) -> Client:
    """Connect to `scheduler`, which is an address or the path of a scheduler file."""
    address = scheduler
    if Path(scheduler).is_file():
        try:
            address = str(json.loads(Path(scheduler).read_bytes())["address"])
        except OSError, ValueError, KeyError, TypeError:
            raise InputError(
                f"{scheduler} is not the file that `dask scheduler --scheduler-file` writes"
            ) from None
    elif ":" not in scheduler:
        raise InputError(f"--scheduler {scheduler} is neither a file nor an address like host:8786")
    # Its tracebacks from reconnecting would hide the one-line error for a lost scheduler.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach the scheduler {scheduler}: {error}") from None


def require_usable_client(client: object) -> Client:
    """Return `client`. Raises InputError if it would fail only after the store has changed."""
    if not isinstance(client, Client):
        raise InputError(
            f"client has to be a distributed.Client, not {client!r:.60}; use Client(cluster)"
        )
    if client.asynchronous or client.status != "running":
        raise InputError("client has to be running, and not asynchronous")
    try:
        version = client.run_on_scheduler(get_fingerprint)
    except Exception as error:
        version = f"none ({type(error).__name__}: {error})"
    if version != get_fingerprint():
        raise InputError(
            f"the scheduler has to have this sgdsweep, {get_fingerprint()}, and has {version}; "
            "install the same on it and on the workers"
        )
    if client.scheduler and str(client.scheduler.address).startswith("tls://"):
        isolate_tls_errors()
        client.run_on_scheduler(isolate_tls_errors)
    return client


def require_gpus(client: Client | None) -> None:
    """Raise InputError unless each present worker of `client`, or else this process, has a GPU."""
    if client is None:
        _select_gpu()
        return
    for address, error in client.run(_select_gpu, on_error="return").items():
        if error is not None:
            raise InputError(f"worker {address}: {error}")


def _select_gpu() -> None:
    select_device("gpu")


def get_dashboard_address(client: Client) -> str | None:
    """Return the URL of Dask's own dashboard, if the scheduler serves one."""
    return str(client.dashboard_link) if client.run_on_scheduler(has_dashboard) else None
