"""Track the cluster's workers: their versions, their exits and their time limits."""

import os
import subprocess
import time
from typing import Any

from dask.utils import format_time
from distributed import Client, SpecCluster

from sgdsweep.errors import RunError
from sgdsweep.version import get_fingerprint

SCHEDULER_LOST_MESSAGE = "lost the connection to the scheduler; what finished is kept, so run again"
VERSION_TIMEOUT_SECONDS = 10.0  # for a worker of this version, while all have another
# An adaptive cluster asks within this time for a job to replace one that has ended.
NO_WORKER_TIMEOUT_SECONDS = 60.0
MAX_WORKER_RESTARTS = 3  # in a row, without a completed task
_MIN_WALL_TIME_SECONDS = 30.0  # no batch system ends its jobs sooner
_COST_ERROR = 2.0  # the factor by which a task's estimated time may be off
_REMEDY = "raise the jobs' wall time, or shorten the trials; what finished is kept"


class WorkerMonitor:
    """Polls the workers of `client`, and raises RunError once the run cannot make progress."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.mismatched: dict[str, str] = {}  # the version of each worker that is left out
        self._checked: set[str] = set()  # versions are checked only once a task has failed
        self._joined_at: dict[str, float] = {}  # of each usable worker
        self._usable_at = self._progress_at = self._expected_at = time.monotonic()
        self._restart_count = 0
        self._has_checked_wall_time = False
        self._observed: set[Any] = set()  # the names of all workers so far
        self.poll_workers()

    def poll_workers(self, *, check_versions: bool = False) -> bool:
        """Update `usable` and `threads`. Return whether a usable worker has left."""
        if self._client.status != "running":
            raise RunError(SCHEDULER_LOST_MESSAGE)
        try:
            threads: dict[str, int] = self._client.nthreads()
            if (check_versions or self.mismatched) and (new := threads.keys() - self._checked):
                self._check_versions(list(new))
        except OSError as error:  # before the client has noticed
            raise RunError(SCHEDULER_LOST_MESSAGE) from error
        now = time.monotonic()
        self.usable = [address for address in threads if address not in self.mismatched]
        self.threads = sum(threads[address] for address in self.usable)
        if self.usable or not threads:
            self._usable_at = now
        elif now - self._usable_at > VERSION_TIMEOUT_SECONDS:
            raise RunError(
                f"no worker has this sgdsweep, {get_fingerprint()} (they have "
                f"{', '.join(sorted(set(self.mismatched.values())))}); install the same on all"
            )
        join_times = [self._joined_at[left] for left in self._joined_at.keys() - self.usable]
        self._joined_at = {address: self._joined_at.get(address, now) for address in self.usable}
        if join_times and max(join_times) >= self._progress_at:
            self._restart_count, self._progress_at = self._restart_count + 1, now
            if self._restart_count >= MAX_WORKER_RESTARTS:
                raise RunError(
                    f"workers exited {self._restart_count} times in a row without completing a "
                    f"task, the last after {format_time(now - max(join_times))}; {_REMEDY}"
                )
        self._require_queued_job(has_workers=bool(threads))
        return bool(join_times)

    def _check_versions(self, addresses: list[str]) -> None:
        self._checked.update(addresses)
        versions = self._client.run(get_fingerprint, workers=addresses, on_error="return")
        for address, version in versions.items():
            if version != get_fingerprint():
                self.mismatched[address] = version if isinstance(version, str) else "none"

    def _require_queued_job(self, *, has_workers: bool) -> None:
        cluster = self._client.cluster
        if not isinstance(cluster, SpecCluster):  # a bare scheduler may get workers at any time
            return
        self._observed |= cluster.observed
        if has_workers or not self._observed or cluster.requested - self._observed:
            self._expected_at = time.monotonic()
        elif time.monotonic() - self._expected_at > NO_WORKER_TIMEOUT_SECONDS:
            raise RunError(
                "every worker's job has ended, and no other is queued; what finished is kept, so "
                "run again, with processes=1 and cluster.adapt to have jobs replaced"
            )

    def record_task_success(self) -> None:
        self._restart_count, self._progress_at = 0, time.monotonic()

    def require_wall_time(self, seconds: float) -> None:
        """Raise RunError if a task estimated to take `seconds` cannot finish in a worker's job."""
        if seconds < _MIN_WALL_TIME_SECONDS or self._has_checked_wall_time or not self.usable:
            return
        self._has_checked_wall_time = True
        replies = self._client.run(_get_wall_time, workers=self.usable[:8], on_error="return")
        limit = max(
            (r if isinstance(r, int | float) else seconds for r in replies.values()),
            default=seconds,
        )
        if seconds > _COST_ERROR * limit:
            raise RunError(
                f"a trial takes about {format_time(seconds)}, but each job ends after "
                f"{format_time(limit)}; {_REMEDY}"
            )


def _get_wall_time(dask_worker: Any) -> float | None:
    """Return this worker's Dask lifetime, or else its SLURM job's time limit, in seconds."""
    if dask_worker.lifetime or "SLURM_JOB_ID" not in os.environ:
        return dask_worker.lifetime or None
    command = ["squeue", "--noheader", "--format=%l", "--jobs", os.environ["SLURM_JOB_ID"]]
    limit = subprocess.check_output(command, text=True, timeout=10)
    fields = reversed(limit.replace("-", ":").split(":"))  # [days-][hours:]minutes:seconds
    return sum(
        int(field) * unit for field, unit in zip(fields, (1, 60, 3600, 86_400), strict=False)
    )
