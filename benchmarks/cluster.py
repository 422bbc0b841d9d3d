"""How busy one driver keeps 2,000 threads, whose trials sleep for their estimated cost."""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import sgdsweep
from benchmarks import timing
from sgdsweep.runner.api import PreparedSweep, open_session
from sgdsweep.runner.planning import cost
from sgdsweep.runner.tasks import compute

WORKERS, THREADS, WARM_UP, SECONDS = 4, 500, 30, 130
SWEEP = sgdsweep.Sweep(
    trials=400,
    processes="sgd",
    grid={"spectrum": "ramp", "d": list(range(8000, 12_000, 20)), "gamma": [0.5, 1, 1.5, 2]},
    time={"stop": 100, "points": 51},
)


def sleep_instead(dask_worker, seconds):
    def trials(cells, numbers, process, indices):
        dask_worker.asleep.append(None)
        time.sleep(seconds[numbers].sum() * len(indices))
        dask_worker.asleep.pop()
        return {"risk": np.ones((len(numbers), len(indices), cells.times.size)), "done": True}

    dask_worker.asleep, compute.compute_trials = [], trials


def main():
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    loopback |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "silence_logs": 60}
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(
            n_workers=WORKERS, threads_per_worker=THREADS, memory_limit=0, **loopback
        ) as cluster,
        Client(cluster) as client,
    ):
        job, busy = PreparedSweep(SWEEP, Path(directory) / "a.zarr"), {}
        client.run(sleep_instead, seconds=job.costs.trial[:, 0])
        started = time.monotonic()

        def sample(progress):
            if (now := int(time.monotonic() - started)) > SECONDS:
                raise KeyboardInterrupt
            if now >= WARM_UP and now not in busy:
                busy[now] = sum(client.run(lambda dask_worker: len(dask_worker.asleep)).values())

        with contextlib.suppress(KeyboardInterrupt), open_session([job.path], client) as active:
            active.run_sweep(job, sample)
    share, threads = np.mean(list(busy.values())) / (WORKERS * THREADS), WORKERS * THREADS
    length = timing.format_duration(
        cost.choose_task_seconds(job.costs.trial.sum() * SWEEP.trials, threads)
    )
    timing.report_value(
        f"{threads:,} threads, tasks of {length}", f"{share:.1%} busy", "≥ 90%", share >= 0.9
    )


if __name__ == "__main__":
    main()
