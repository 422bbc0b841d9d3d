"""How well `sgdsweep run` uses two cores."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import timing, workloads


def time_bare_kernel():
    """Seconds for each trial of the one-minute sweep, with both cores busy."""
    call = workloads.prepare_trials(8, 24, d=4000, clock="epoch", gamma=[0.5, 1.0, 1.5])
    with ThreadPoolExecutor(2) as pool:
        return (
            timing.time_call(
                lambda: [job.result() for job in [pool.submit(call), pool.submit(call)]]
            )
            / 48
        )


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)

    def run(trials, grid, workers):
        top = f"trials = {trials}; processes = ['sgd']"
        spec = timing.write_spec(
            directory / "a.toml", top, f"spectrum = 'ramp'; {grid}", "stop = 8"
        )
        return partial(
            timing.run_command, "run", spec, "--overwrite", "--workers", workers, cwd=directory
        )

    run(1, "d = 8; gamma = 1", 2)()  # compiles
    for work, trials, grid in (
        ("d = 50 and 5,000, two workers", 128, "d = [50, 5000]; gamma = [0.5, 1, 1.5]"),
        ("one cell of 6,000 trials, two workers", 6000, "d = 1000; gamma = 1"),
    ):
        one, two = timing.time_calls(run(trials, grid, 1), run(trials, grid, 2), rounds=1)
        timing.report_speedup(work, two, "one worker", one, 1.8)

    before = time_bare_kernel()
    trials = round(60 / before)
    seconds = timing.time_call(run(trials, "d = 4000; gamma = [0.5, 1, 1.5]", 2))
    timing.report_time_ratio(
        "a one-minute sweep",
        seconds,
        "bare kernel",
        trials * (before + time_bare_kernel()) / 2,
        1 / 0.85,
    )
