"""Grids of 10,000 and 100,000 small cells: running them, and then using them."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import sgdsweep
from benchmarks import timing

SPECTRA = "['isotropic', 'ramp', {kind = 'power_law', alpha = 1}, "
SPECTRA += "{kind = 'marchenko_pastur', ratio = 0.5}]"


def run_instrumented(spec, **env):
    line = [
        sys.executable,
        "-m",
        "benchmarks.instrumented",
        "run",
        spec,
        "--store",
        spec.with_suffix(".zarr"),
    ]
    done = subprocess.run(line, capture_output=True, text=True, check=True, env=os.environ | env)
    return json.loads(done.stdout.splitlines()[-1])


def read_one_cell(store):
    return sgdsweep.open(store)["risk"].isel(spectrum=1, d=1, batch=1, gamma=1).values


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    command = partial(timing.run_command, cwd=directory)
    quick = timing.SWEEPS / "quickstart.toml"
    command("run", quick, "--store", "quick.zarr")
    runs = {}
    for cells in 10_000, 100_000:
        grid = f"spectrum = {SPECTRA}; d = [16, 20, 24, 28, 32]"
        grid += f"; batch = {list(range(1, cells // 2000 + 1))}"
        grid += "; gamma = {start = 0.05, stop = 1.5, num = 100}"
        runs[cells] = run_instrumented(
            timing.write_spec(
                directory / f"{cells}.toml", "trials = 16", grid, "stop = 4; points = 51"
            )
        )
    large, store = runs[100_000], directory / "100000.zarr"
    timing.report_time_ratio(
        "100,000 cells", large["wall"], "10,000 cells", runs[10_000]["wall"], 11
    )
    timing.report_value(
        "its peak memory", f"{large['memory'] / 1e9:.2f} GB", "< 2 GB", large["memory"] < 2e9
    )
    timing.report_value(
        "its first task starts after",
        timing.format_duration(large["first"]),
        "< 10 s",
        large["first"] < 10,
    )
    files = sum(path.is_file() for path in store.rglob("*"))
    timing.report_value("its files", f"{files:,}", "< 20,000", files < 20_000)
    overhead = large["overhead"] / 1e5
    timing.report_value(
        "its scheduling and storage, a cell",
        timing.format_duration(overhead),
        "< 500 µs",
        overhead < 5e-4,
    )
    spec = timing.write_spec(
        directory / "tasks.toml",
        "trials = 1500",
        "spectrum = 'ramp'; d = 4; gamma = 1",
        "stop = 1; points = 2",
    )
    timing.report_value(
        "tasks a second, at most", f"{run_instrumented(spec, SHORTEST_TASKS='1')['rate']:.0f}"
    )

    many, few = timing.time_calls(
        partial(read_one_cell, store), partial(read_one_cell, directory / "quick.zarr")
    )
    timing.report_time_ratio("open and select a cell, 100,000 cells", many, "quickstart", few)
    targets = (directory / "100000.toml", store), (quick, "quick.zarr")
    for work, arguments in {
        "`status`": lambda spec, store: ("status", store),
        "`plan`": lambda spec, store: ("plan", spec),
        "`run` when finished": lambda spec, store: ("run", spec, "--store", store),
        "`reduce`": lambda spec, store: ("reduce", store),
    }.items():
        many, few = (timing.time_call(partial(command, *arguments(*target))) for target in targets)
        timing.report_time_ratio(f"{work}, 100,000 cells", many, "quickstart", few)
