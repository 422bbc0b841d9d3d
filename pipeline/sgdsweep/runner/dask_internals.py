"""Every use of Dask's undocumented names. pyproject.toml bounds Dask's version for this module."""

from typing import Any

from distributed import Reschedule, Scheduler, Status, Worker, get_worker
from distributed.comm import inproc

_THREAD_JOIN_SECONDS = 0.3


class _WithoutHttpServer:
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Do nothing. Dask would listen on a port even without a dashboard."""


class InProcessScheduler(_WithoutHttpServer, Scheduler):
    """A scheduler that opens no port."""

    def __init__(self, **options: Any) -> None:
        # Dask would find the host part of its address from the route to a public server.
        inproc.global_manager._ip = inproc.global_manager._ip or "127.0.0.1"
        super().__init__(protocol="inproc://", dashboard=False, **options)


class InProcessWorker(_WithoutHttpServer, Worker):
    """A worker that opens no port."""

    async def close(self, timeout: float = 30, *arguments: Any, **options: Any) -> str | None:  # type: ignore[override]
        """Close without waiting long for a thread inside one library call, such as a large QR.

        That thread ends by itself at its next `raise_if_cancelled`.
        """
        return await super().close(_THREAD_JOIN_SECONDS, *arguments, **options)


def has_dashboard(dask_scheduler: Any) -> bool:
    """Return whether the scheduler serves Dask's dashboard. It has a web server in any case."""
    return bool(dask_scheduler.http_application.applications)


def raise_if_task_cancelled() -> None:
    """Raise Reschedule if the current task's result is no longer needed. Dask cannot stop it."""
    try:
        worker = get_worker()
    except ValueError:  # the graph is being computed without a cluster
        return
    task = worker.state.tasks.get(worker.get_current_task())
    if not task or task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
        raise Reschedule
