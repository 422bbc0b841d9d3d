"""Whole commands on the JAX engine: compiling, the number of cores in use, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import timing

MUON = 'model = "bilinear"; spectrum = "ramp"; optimizer = "muon"; batch = 64; gamma = 1'


def run_spec(spec):
    """Return the wall time and the processor time of a run on one worker."""
    before = os.times()
    timing.run_command(
        "run", spec, "--overwrite", "--workers", 1, "--device", "cpu", cwd=spec.parent
    )
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[2:4]) - sum(before[2:4])


def write_muon_spec(path, d, update_count):
    clock = f'clock = "step"; stop = {update_count}; points = 11'
    return timing.write_spec(path, "trials = 8", f"{MUON}; d = {d}", clock)


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    plain = timing.write_spec(
        directory / "plain.toml", "trials = 8", 'spectrum = "ramp"; d = 32; gamma = 1', "stop = 1"
    )
    startup_seconds = min(run_spec(plain)[0] for _ in range(3))
    short = write_muon_spec(directory / "short.toml", 32, 10)
    for label, limit in ("a first run", 10), ("a repeated run", 2):
        seconds = run_spec(short)[0] - startup_seconds
        work = f"importing JAX and compiling, in {label}"
        timing.report_value(work, timing.format_duration(seconds), f"≤ {limit} s", seconds < limit)

    wall_seconds, core_seconds = run_spec(write_muon_spec(directory / "long.toml", 200, 400))
    core_count = core_seconds / wall_seconds
    timing.report_value("cores that --workers 1 uses", f"{core_count:.2f}", "1", core_count < 1.1)

    endless = write_muon_spec(directory / "endless.toml", 200, 10**6)
    command = [sys.executable, "-m", "sgdsweep", "run", str(endless), "--device", "cpu"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        time.sleep(20)
        process.send_signal(signal.SIGINT)
        seconds = timing.time_call(process.wait)
    timing.report_value("stopping on Ctrl-C", timing.format_duration(seconds), "≤ 2 s", seconds < 2)
