"""Timing and reporting."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

SWEEPS = Path(__file__).parent.parent / "sweeps"
IMPORTS = "import dask.distributed, xarray, zarr"  # the unit of a command's time


def pin_to_one_core():
    """Call before importing NumPy or JAX. Only Linux can pin a process."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def time_call(function, clock=time.perf_counter):
    started = clock()
    function()
    return clock() - started


def time_calls(*functions, rounds=7, clock=time.perf_counter):
    """The least time of each, taking turns, so that a noisy spell hits them all."""
    times = [[time_call(function, clock) for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def time_workloads(*workloads, rounds=15):
    """The time of one piece of work, for pairs of a call and how many pieces it does."""
    calls, counts = zip(*workloads, strict=True)
    return [
        min_seconds / count
        for min_seconds, count in zip(time_calls(*calls, rounds=rounds), counts, strict=True)
    ]


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def run_command(*arguments, cwd, **options):
    line = [sys.executable, "-m", "sgdsweep", *map(str, arguments)]
    options = {"check": True} | options
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, **options).stdout


def write_spec(path, top, grid, time):
    tables = {"": top, "[grid]": grid, "[time]": time}
    path.write_text(
        "".join(f"{name}\n{text.replace('; ', chr(10))}\n" for name, text in tables.items())
    )
    return path


def format_duration(value):
    unit, size = next(
        (pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if value >= pair[1]), ("ns", 1e-9)
    )
    return f"{value / size:.3g} {unit}"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def _print_result(work, ours, baseline, ratio, target, met):
    _heading_once("work", "sgdsweep", "baseline", "ratio", "target", "")
    print_row(work, ours, baseline, ratio, target, "" if met else "missed")


_heading_once = functools.cache(print_heading)


def _format_ratio(ratio):
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def report_speedup(work, ours, name, baseline, target):
    ratio = baseline / ours
    shown = f"{_format_ratio(ratio)} faster", f"≥ {_format_ratio(target)}"
    _print_result(
        work, format_duration(ours), f"{name} {format_duration(baseline)}", *shown, ratio >= target
    )


def report_time_ratio(work, ours, name, baseline, target=None):
    ratio, goal = ours / baseline, f"≤ {_format_ratio(target)}" if target else ""
    shown = f"{_format_ratio(ratio)} the time", goal
    _print_result(
        work,
        format_duration(ours),
        f"{name} {format_duration(baseline)}",
        *shown,
        not target or ratio <= target,
    )


def report_value(work, text, target="", met=True):
    _print_result(work, text, "", "", target, met)
