"""Time one sweep through everything that users call, beside what `sgdsweep plan` says of it."""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from bokeh.document import Document
from dask.utils import parse_bytes

import sgdsweep
from benchmarks import timing
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.views import VIEWS

COLUMNS = "sweep", "`run`", "÷ `plan`", "memory", "÷ `plan`", "`reduce`", "`predict`"
COLUMNS += "slowest view", "`report`", ""
SECONDS = {"s": 1, "min": 60}
# A child of this process would start with this process's own peak.
PEAK_MEMORY = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def measure_command(*arguments, cwd):
    line = [sys.executable, "-c", PEAK_MEMORY, sys.executable, "-m", "sgdsweep", *arguments]
    return map(float, subprocess.check_output(line, cwd=cwd).split())


def time_slowest_view(store):
    """The server's share of opening each view in turn."""
    dashboard, tree = Dashboard({"store": store}, {}), sgdsweep.open(store)
    dashboard.page.get_root(Document())
    names = [name for name, view in VIEWS.items() if not view.explain_unavailable(tree)]
    seconds = timing.time_calls(
        *(partial(dashboard.apply_setting, "view", name) for name in names), rounds=2
    )
    return max(seconds)


def measure_sweep(name, top, grid, time):
    """Print a row of COLUMNS."""
    with tempfile.TemporaryDirectory() as directory:
        spec = timing.write_spec(Path(directory) / "a.toml", top, grid, time)
        command, store = partial(timing.run_command, cwd=directory), Path(directory) / "data/a.zarr"
        predict = partial(sgdsweep.predict, sgdsweep.Sweep.from_toml(spec))
        (predicted,) = timing.time_calls(predict, rounds=2)
        plan = command("plan", spec)
        value, unit = re.search(r"Time +about (\S+) (\w+)", plan).groups()
        seconds, peak = measure_command("run", spec, cwd=directory)
        ratios = seconds / float(value) / SECONDS[unit]
        ratios = ratios, peak / parse_bytes(re.search(r"Memory +about (.+)", plan)[1])
        reduced = timing.time_call(partial(command, "reduce", store))
        reported = timing.time_call(partial(command, "report", store))
        timing.print_row(
            name,
            timing.format_duration(seconds),
            f"{ratios[0]:.1f}",
            f"{peak / 1e9:.2f} GB",
            f"{ratios[1]:.1f}",
            *map(timing.format_duration, (reduced, predicted, time_slowest_view(store), reported)),
            "" if all(0.5 <= ratio <= 2 for ratio in ratios) else "missed",
        )
