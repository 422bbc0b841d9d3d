"""Show a run's progress: as a bar on a terminal or in a notebook, and otherwise as lines."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

lazy from IPython import display as ipython_display  # a notebook has it
lazy from rich import progress as bars
lazy from rich.console import Console

from sgdsweep.numba_internals import COMPILER

_LOG_INTERVAL_SECONDS = 10.0


class Progress(NamedTuple):
    fraction: float
    threads: int

    @property
    def activity(self) -> str:
        if not self.threads:
            return "waiting for workers"
        return "compiling, once" if COMPILER.is_running else "running"


type ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    pass


@contextlib.contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    console = Console()
    if console.is_jupyter:  # where Rich's own bar needs ipywidgets, and warns without them
        handle = ipython_display.display({"text/plain": "starting"}, raw=True, display_id=True)
        try:
            yield _make_notebook_reporter(handle)
        finally:
            handle.update({"text/plain": ""}, raw=True)
        return
    if not console.is_terminal:
        yield _make_line_reporter()
        return
    columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
    with bars.Progress("{task.description}", *columns, console=console, transient=True) as bar:
        task = bar.add_task("starting", total=1.0)
        yield lambda progress: bar.update(
            task, completed=progress.fraction, description=progress.activity
        )


def _make_notebook_reporter(handle: Any) -> ProgressCallback:
    shown = ""

    def update_display(progress: Progress) -> None:
        nonlocal shown
        if (text := f"{progress.activity}: {progress.fraction:.0%}") != shown:
            shown, bar = text, f'<progress value="{progress.fraction:.2f}"></progress> {text}'
            handle.update({"text/plain": text, "text/html": bar}, raw=True)

    return update_display


def _make_line_reporter() -> ProgressCallback:
    started = logged = time.monotonic()
    start_fraction = 0.0

    def log_progress(progress: Progress) -> None:
        nonlocal logged, started, start_fraction
        if COMPILER.is_running:  # its time would distort the estimate
            started, start_fraction = time.monotonic(), progress.fraction
        if time.monotonic() - logged > _LOG_INTERVAL_SECONDS:
            logged = time.monotonic()
            line = f"{progress.activity}: {progress.fraction:.0%}"
            if gained := progress.fraction - start_fraction:
                line += (
                    f", about {(logged - started) * (1 - progress.fraction) / gained:,.0f} s left"
                )
            print(line, flush=True)

    return log_progress
