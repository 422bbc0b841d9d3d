"""`sgdsweep plan` and `sgdsweep.plan_sweep`: a plan, with its description for people."""

import html
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

from dask.system import CPU_COUNT
from dask.utils import format_bytes

from sgdsweep.cli.terminal import format_duration, format_path
from sgdsweep.errors import InputError
from sgdsweep.grid.sweep import Sweep, require_sweep
from sgdsweep.numba_internals import COMPILER
from sgdsweep.reduce import list_missing_requirements
from sgdsweep.results.text import format_cell, format_count
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.runner.planning.advice import describe_inputs, iter_warnings
from sgdsweep.runner.planning.plan import SUGGESTED_LEVELS, Plan, make_plan

_STARTUP_SECONDS = 1.0  # of a cluster and a new store, in a process that has its imports


@dataclass(frozen=True, repr=False)
class SweepPlan:
    """What a run would take. It prints as `sgdsweep plan` does, and is a table in Jupyter.

    Attributes:
        seconds: The estimated wall time, without compiling.
        memory_bytes: The estimated peak memory.
        store_bytes: The size of the finished store.
        trial_count: The trials still to simulate, over all cells and processes.
        rows: The description, as pairs of a heading, which may be empty, and a text.
    """

    seconds: float
    memory_bytes: int
    store_bytes: int
    trial_count: int
    rows: tuple[tuple[str, str], ...]

    def __repr__(self) -> str:
        return "\n".join(f"{heading:9} {text}" for heading, text in self.rows)

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align: left">{}</td></tr>'
        return (
            f"<table>{''.join(row.format(*map(html.escape, pair)) for pair in self.rows)}</table>"
        )


def plan_sweep(
    sweep: Sweep, store: str | PathLike[str] | None = None, *, workers: int | None = None
) -> SweepPlan:
    """Estimate what running a sweep would take. It times short parts, and stores nothing.

    Args:
        sweep: The sweep.
        store: The store that it would run into. Work that is stored there is not counted.
        workers: The number of threads; by default one for each core.

    Returns:
        The plan, with `seconds`, `memory_bytes`, `store_bytes` and `trial_count`.

    Raises:
        InputError: If `run` would refuse the sweep or the store.

    Example:
        >>> import sgdsweep
        >>> grid = {"spectrum": "ramp", "d": 16, "gamma": [0.5, 1.0]}
        >>> sweep = sgdsweep.Sweep(trials=4, processes=["sgd"], grid=grid, time={"stop": 2})
        >>> sgdsweep.plan_sweep(sweep).trial_count
        8
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers = {workers}, but it has to be at least 1")
    with tempfile.TemporaryDirectory() as directory:
        job = PreparedSweep(require_sweep(sweep), directory if store is None else store)
        return describe_plan(job, workers, _STARTUP_SECONDS, shows_path=store is not None)


def describe_plan(
    job: PreparedSweep, workers: int | None, startup_seconds: float, *, shows_path: bool = True
) -> SweepPlan:
    """Return the plan of `job`, whose run takes `startup_seconds` before its first task."""
    thread_count = workers or CPU_COUNT
    plan = make_plan(job, thread_count, startup_seconds)
    rows = tuple(_iter_rows(job, plan, thread_count, f" at {format_path(job.path)}" * shows_path))
    return SweepPlan(plan.seconds, plan.memory_bytes, plan.store_bytes, plan.trial_count, rows)


def _iter_rows(
    job: PreparedSweep, plan: Plan, thread_count: int, location: str
) -> Iterator[tuple[str, str]]:
    yield from (("Input", line) for line in describe_inputs(job))
    yield "Cells", f"{plan.cell_count:,}"
    yield "Trials", f"{plan.trial_count:,} to simulate, {plan.stored_trial_count:,} stored"
    if plan.repeated_trial_count:
        yield (
            "",
            f"{plan.repeated_trial_count:,} of them again, from the same draws, to record more",
        )
    yield "Tasks", f"about {plan.task_count:,}"
    yield "Store", format_bytes(plan.store_bytes) + location
    yield "Memory", f"about {format_bytes(plan.memory_bytes)}"
    wall_time, work = format_duration(plan.seconds), format_duration(plan.core_seconds)
    workers = format_count(thread_count, "worker")
    yield "Time", f"about {wall_time} on {workers} ({work} of work for one core)"
    if COMPILER.seconds:
        yield "", f"Compiling took {format_duration(COMPILER.seconds)} just now, and is cached."
    if plan.unstable is None:  # nor have all its kernels been called
        yield "", "A first run of this kind also compiles, for some seconds."
        yield "Unstable", "not known until the run has built the problems and step sizes"
    else:
        count = format_count(len(plan.unstable), "cell")
        yield "Unstable", f"{count} with γ at or above the exact limit"
        for index, processes in list(plan.unstable.items())[:5]:
            yield "", f"{format_cell(job.cells.get_labels(index))}: {', '.join(processes)}"
    for label, seconds in list(plan.binning_savings.items())[:3]:
        yield (
            "Hint",
            f"levels = {SUGGESTED_LEVELS} in spectrum {label!r} would save about "
            f"{format_duration(seconds)} of that work; the run then reports the binning error.",
        )
    for group, requirement in list_missing_requirements(job.layout.spec).items():
        yield "Left out", f"{group}, which needs {requirement}"
    yield from (("Warning", line) for line in iter_warnings(job))
