"""The command line. Its lazy imports keep `--help` and spec errors from waiting for Dask."""

import atexit
import contextlib
import gc
import io
import os
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from sgdsweep import __version__
from sgdsweep.errors import InputError, RunError
lazy from sgdsweep.cli.planning import describe_plan
lazy from sgdsweep.cli.running import reduce_store, run_jobs
lazy from sgdsweep.cli.specs import prepare_jobs
lazy from sgdsweep.cli.status import show_status
lazy from sgdsweep.cli.table import show_table
lazy from sgdsweep.results.labels import parse_settings
lazy from sgdsweep.store.metadata import resolve_store_path
lazy from sgdsweep_dashboards.images import export
lazy from sgdsweep_dashboards.report import write_report
lazy from sgdsweep_dashboards.server import serve
lazy from sgdsweep_dashboards.views import get_view

_STARTED = time.perf_counter()
_INTERRUPTED_STATUS = 130  # Typer's exit status on Ctrl-C

app = Typer(
    help="Sweep SGD in high dimension, beside its exact predictions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

StoreArgument = Annotated[Path, Argument(help="A store that `sgdsweep run` wrote.")]
StoreOption = Annotated[
    str | None, Option(metavar="PATH", help="Where results go. [default: data/SPEC.zarr]")
]
Workers = Annotated[int | None, Option(min=1, help="Local threads. [default: one for each core]")]
Device = Annotated[
    str, Option(metavar="auto|cpu|gpu", help="Where the JAX engine runs; auto prefers a GPU.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A selection or option, as in the dashboard's URL."),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="A Dask scheduler's address, or its scheduler file.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sgdsweep {__version__}")
        raise Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print it.")
    ] = False,
) -> None:
    pass


@app.command()
def init(file: Annotated[Path, Argument()] = Path("sweep.toml")) -> None:
    """Write a commented starter spec."""
    starter = Path(__file__).with_name("starter.toml").read_bytes()
    try:
        with file.open("xb") as out:
            out.write(starter)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; give another name") from None
    print(f"Wrote {file}. Edit it, then: sgdsweep run {file}")


@app.command()
def plan(
    spec: Path, store: StoreOption = None, workers: Workers = None, device: Device = "auto"
) -> None:
    """Show what a run would take, and write nothing."""
    (job,) = prepare_jobs([spec], store, device, overwrite=False)

    # A run also starts a cluster and makes the store, which takes about as long as importing.
    print(describe_plan(job, workers, 2 * (time.perf_counter() - _STARTED)))


@app.command()
def run(
    specs: list[Path],
    store: StoreOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the stored results.")] = False,
) -> None:
    """Simulate, predict and reduce whatever the store lacks."""
    jobs = prepare_jobs(specs, store, device, overwrite=overwrite)

    run_jobs(jobs, scheduler, workers)


@app.command()
def status(
    store: StoreArgument,
    json: Annotated[bool, Option("--json", help="Print JSON; counts are of trials.")] = False,
) -> None:
    """Show what is done, missing and failed, and the findings so far."""
    show_status(store, as_json=json)


@app.command()
def table(
    store: StoreArgument,
    name: Annotated[
        str, Argument(help='"final", "curves", "fits", or the name of a group.')
    ] = "final",
    out: Annotated[Path | None, Option(help="A .csv or .parquet file to write instead.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Keep only these rows.")
    ] = None,
) -> None:
    """Print a tidy table: a column for each parameter, and measured beside predicted."""
    show_table(store, name, out, _parse_settings(settings))


@app.command()
def reduce(store: StoreArgument, workers: Workers = None, scheduler: Scheduler = None) -> None:
    """Redo the reductions without simulating."""
    reduce_store(store, scheduler, workers)


@app.command()
def dashboard(
    stores: list[Path],
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 5006,
    address: Annotated[str, Option(metavar="HOST", help="Where to listen.")] = "127.0.0.1",
    proxy: Annotated[
        str | None, Option(metavar="URL", help="Its address behind JupyterHub or another proxy.")
    ] = None,
) -> None:
    """Browse stores, also while they are being written."""
    serve(stores, address, port, proxy)


@app.command()
def report(
    store: StoreArgument,
    out: Annotated[Path | None, Option(help="The file to write. [default: STORE.html]")] = None,
    settings: Settings = None,
) -> None:
    """Write one HTML file that needs no server and no network."""
    out = out or resolve_store_path(store).with_suffix(".html")
    print(f"Wrote {write_report(store, out, _parse_settings(settings))}")


@app.command()
def figure(
    store: StoreArgument,
    out: Annotated[Path, Option(help="The .png, .svg or .pdf file to write.")],
    view: Annotated[str, Option(help="The name of a dashboard view.")] = "risk",
    settings: Settings = None,
    heading: Annotated[bool, Option(help="Print the selection and the fits above.")] = True,
    size: Annotated[str | None, Option(help='"column", "page", or inches, as 3.4x2.5.')] = None,
) -> None:
    """Draw one view into an image file, with no browser."""
    export(get_view(view).render(store, _parse_settings(settings)), out, heading=heading, size=size)
    print(f"Wrote {out}")


def _parse_settings(settings: list[str] | None) -> dict[str, object]:
    return parse_settings(text.partition("=")[::2] for text in settings or [])


def main() -> None:
    # Searching the imported libraries for garbage, again and again and once more at exit, would
    # take a fifth of a small run.
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)
    exit_hooks = contextlib.ExitStack()
    atexit.register(exit_hooks.close)  # after the hooks of everything that is imported later
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers are our threads
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # finding them reads every package
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows has no γ
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="sgdsweep")
    except SystemExit as request:
        if request.code == _INTERRUPTED_STATUS:
            # A worker thread may still be inside a library, which a normal exit would unload.
            exit_hooks.callback(os._exit, _INTERRUPTED_STATUS)
            sys.stdout.flush()
        raise
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
