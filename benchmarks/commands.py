"""Whole commands, start-up included."""

import compileall
import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import sgdsweep
from benchmarks import baselines, timing

# xarray imports dask.array on first use, and Numba sets up its compiler even for cached code.
LIBRARIES = f"""import gc; gc.disable()
{timing.IMPORTS}, dask.array, pydantic, rich.progress, typer, numpy
from sgdsweep.theory.secular import find_lowest_root
find_lowest_root(numpy.ones((1, 1)), numpy.ones((1, 1)))
gc.freeze()"""


def time_numpy_scripts():
    """Minutes in full, so each curve is timed for a stretch of its updates and scaled up."""
    total = 0.0
    for d, batch, updates, trials, repeats in baselines.iter_classic_panels():
        timed_updates = min(updates, max(1, 2 * 10**7 // (d * batch * trials)))
        stretch = partial(
            baselines.run_numpy_sgd, baselines.build_ramp(d), 0.1 / d, timed_updates, trials, batch
        )
        total += timing.time_call(stretch) * updates / timed_updates * repeats
    return total


# An installed package has its bytecode, as the baseline's libraries do. A checkout may not.
compileall.compile_dir(Path(sgdsweep.__file__).parent, quiet=1)

with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    command = partial(timing.run_command, cwd=directory)
    timing.write_spec(
        directory / "tiny.toml",
        "trials = 4",
        "spectrum = 'ramp'; d = 32; gamma = [0.5, 1]",
        "stop = 2",
    )
    (directory / "bad.toml").write_text((directory / "tiny.toml").read_text().replace("32", "0"))
    tiny = partial(command, "run", "tiny.toml", "--overwrite")

    def run_without_cache():
        tiny(env=os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=directory)})

    def init():
        command("init")
        (directory / "sweep.toml").unlink()

    imports, libraries, warm, first, *quick = timing.time_calls(
        partial(timing.run_python, timing.IMPORTS),
        partial(timing.run_python, LIBRARIES),
        tiny,
        run_without_cache,
        partial(command, "--help"),
        init,
        partial(command, "run", "bad.toml", check=False),
        rounds=5,
    )
    timing.report_time_ratio("a tiny sweep", warm, "imports", imports, 2)
    timing.report_time_ratio(
        "its libraries alone, and one compiled call", libraries, "imports", imports
    )
    timing.report_time_ratio("compiling, on the first run", first - warm, "imports", imports, 3)
    for work, seconds in zip(("`--help`", "`init`", "a spec error"), quick, strict=True):
        timing.report_time_ratio(work, seconds, "imports", imports, 0.25)

    def run_frontier():
        command("run", "frontier.toml", "--overwrite")

    grid = "spectrum = {kind = 'power_law', alpha = 1.4, levels = 256}; embedding = 'equivalent'"
    grid += "; signal = {kind = 'power_law', beta = 0.25}; stability_fraction = 0.5; sigma = 0"
    grid += "; d = {start = 1000, stop = 1e6, num = 13, spacing = 'log'}"
    timing.write_spec(
        directory / "frontier.toml",
        "trials = 0",
        grid,
        "stop = 1e15; clock = 'flops'; spacing = 'log'; start = 1e6",
    )
    seconds, warm = timing.time_calls(run_frontier, tiny, rounds=3)
    timing.report_time_ratio(
        "a predicted frontier, 13 values of d", seconds, "a tiny sweep", warm, 3
    )

    grid = "spectrum = ['isotropic', 'ramp']; d = [16, 24, 32, 40, 48]"
    grid += f"; batch = {list(range(1, 31))}; gamma = {{start = 0.05, stop = 1.5, num = 100}}"
    timing.write_spec(directory / "small.toml", "trials = 16", grid, "stop = 4; points = 51")
    stores = (f"{number}.zarr" for number in itertools.count())

    def prepare_small_cells(*options, **how):
        return lambda: command("run", "small.toml", "--store", next(stores), *options, **how)

    imports, two, reduced, one, pinned = timing.time_calls(
        partial(timing.run_python, timing.IMPORTS),
        prepare_small_cells(),
        partial(command, "reduce", "0.zarr"),
        prepare_small_cells("--workers", 1),
        prepare_small_cells("--workers", 1, preexec_fn=timing.pin_to_one_core),
        rounds=3,
    )
    timing.report_time_ratio("`run`, 30,000 small cells", two, "imports", imports, 13)
    timing.report_time_ratio("`reduce` of them", reduced, "imports", imports, 6)
    timing.report_speedup("those cells on two threads", two, "one thread", one, 1.7)
    timing.report_speedup("the same on two cores", two, "one core", pinned, 1.7)
    timing.report_speedup(
        "the same, less a tiny sweep's time", two - warm, "one core", pinned - warm, 1.7
    )

    classics = [
        timing.SWEEPS / f"{n}.toml" for n in ("isotropic", "diffusion", "volterra", "saturation")
    ]
    (seconds,) = timing.time_calls(partial(command, "run", *classics, "--overwrite"), rounds=2)
    timing.report_speedup(
        "the four classic sweeps, two cores", seconds, "NumPy scripts", time_numpy_scripts(), 60
    )
