"""`sgdsweep run`, printing as JSON where its time and memory went."""

import time

STARTED = time.perf_counter()

import contextlib
import functools
import json
import os
import resource

from sgdsweep.cli import main
from sgdsweep.runner.driving import results
from sgdsweep.runner.tasks import functions

timings = []  # when each began and ended, and the processor time that it took


def timed(call):
    @functools.wraps(call)
    def wrapper(*arguments):
        began, used = time.perf_counter(), time.thread_time()
        try:
            return call(*arguments)
        finally:
            timings.append((began, time.perf_counter(), time.thread_time() - used))

    return wrapper


for name in "compute_items", "describe_problems", "reduce_region":
    setattr(functions, name, timed(getattr(functions, name)))
if os.environ.get("SHORTEST_TASKS"):
    results.choose_task_seconds = lambda total, threads: 1e-9
with contextlib.suppress(SystemExit):
    main()
began, ended, used = zip(*timings, strict=True)
report = {
    "wall": time.perf_counter() - STARTED,
    "first": min(began) - STARTED,
    "overhead": time.process_time() - sum(used),
    "rate": len(timings) / (max(ended) - min(began)),
    "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
}
print(json.dumps(report))
