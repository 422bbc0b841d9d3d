"""Run sweeps into stores."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import xarray as xr
from distributed import Client
from threadpoolctl import threadpool_limits

from sgdsweep.errors import InputError, RunError
from sgdsweep.grid.sweep import Sweep, require_sweep
from sgdsweep.runner.driving.cluster import (
    connect_remote_client,
    require_gpus,
    require_usable_client,
    start_local_client,
)
from sgdsweep.runner.driving.driver import Driver
from sgdsweep.runner.driving.failures import FailureLog
from sgdsweep.runner.driving.progress import ProgressCallback, ignore_progress, show_progress
from sgdsweep.runner.driving.results import ResultStage
from sgdsweep.runner.driving.step_sizes import StepSizeStage
from sgdsweep.runner.planning.checks import check_grid
from sgdsweep.runner.planning.layout import build_stored_layout, build_sweep_layout
from sgdsweep.runner.planning.missing_work import find_missing_work
from sgdsweep.runner.tasks.functions import TaskContext
from sgdsweep.runner.tasks.graph import Graph, GraphBuilder
from sgdsweep.store import lifecycle, reading
from sgdsweep.store.growth import Migration
from sgdsweep.store.metadata import RERUN, resolve_store_path
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store


class PreparedSweep:
    """A sweep that has been checked against its store. Making one writes nothing.

    Attributes:
        cells: The grid, with the step sizes that the store already holds.
        approximate_cells: The same with cheap stand-ins, for planning.
        costs: The estimated cost of each cell.
        layout: The variables and chunks that the store will have.
        migration: What carries over from the existing store, if there is one.
        repeated_trial_count: The stored trials that have to be simulated again.

    Raises:
        InputError: If the sweep cannot be run, or would drop or contradict stored results.
    """

    def __init__(
        self, sweep: Sweep, store: str | PathLike[str], *, overwrite: bool = False
    ) -> None:
        self.path, self.overwrite = resolve_store_path(store), overwrite
        self.cells, self.approximate_cells, self.costs = check_grid(sweep)
        with _convert_read_errors(self.path):
            stored = None if overwrite else lifecycle.find_store(self.path)
            self.layout = build_sweep_layout(self.cells, stored)
            lifecycle.check_store(self.path, self.layout, overwrite=overwrite)
            self.repeated_trial_count = (
                get_status(stored).done
                if stored and not Migration(stored, self.layout).can_reuse("trials")
                else 0
            )
            source = stored and (lifecycle.find_rerun_store(self.path, self.layout) or stored)
            self.discards_unfinished_rerun = source is stored and (self.path / RERUN).exists()
            self.migration = Migration(source, self.layout) if source else None
            if self.migration and self.migration.can_reuse_step_sizes():
                blank = self.cells.step_size_coordinates
                coordinates = {
                    name: self.migration.read_coordinate(name, blank[name]) for name in blank
                }
                self.cells = self.cells.with_step_size_coordinates(coordinates)
                self.layout = build_sweep_layout(self.cells, stored)


class RunSession:
    """Holds the stores' locks, and a cluster that starts only once there is work for it."""

    def __init__(
        self, stack: contextlib.ExitStack, client: Client | None, workers: int | None
    ) -> None:
        self.user_client = client
        self._connect = functools.cache(
            lambda: client or stack.enter_context(start_local_client(workers))
        )

    def run_sweep(self, job: PreparedSweep, report: ProgressCallback = ignore_progress) -> Driver:
        """Complete the store of `job`, and return the driver, which holds the counts of work."""
        if job.cells.sweep.device == "gpu":
            require_gpus(self.user_client)
        with _convert_write_errors(job.path):
            store = lifecycle.prepare_store(job.path, job.layout, overwrite=job.overwrite)
            lifecycle.delete_rerun_store(store)
            store.repair(read_everything=False)
            driver = Driver(store, job.layout, job.cells, job.costs)
            driver.run(self._connect, report)
            if not driver.failures.count:
                driver.store = lifecycle.commit_store(store)
            return driver

    def reduce_store(self, path: Path, report: ProgressCallback = ignore_progress) -> Driver:
        """Redo every reduction of the store at `path`, and return the driver."""
        with _convert_write_errors(path):
            lifecycle.recover_store(path)
        with _convert_read_errors(path):
            layout = build_stored_layout(Store(path))
        with _convert_write_errors(path):
            store = lifecycle.prepare_store(path, layout)
            store.repair(read_everything=True)
            driver = Driver(store, layout)
            driver.run(self._connect, report)
            return driver


@contextlib.contextmanager
def open_session(
    paths: Sequence[Path], client: Client | str | None = None, workers: int | None = None
) -> Iterator[RunSession]:
    """Lock the stores at `paths`, and yield a session on `client` or on `workers` threads."""
    if workers is not None and (client is not None or workers < 1):
        raise InputError("workers has to be at least 1, and cannot go with a scheduler or client")
    with contextlib.ExitStack() as stack:
        user_client = (
            stack.enter_context(connect_remote_client(client))
            if isinstance(client, str)
            else client
        )
        # Workers in this process share its BLAS, whose setting only this thread can restore.
        stack.enter_context(threadpool_limits(1))
        usable = None if user_client is None else require_usable_client(user_client)
        for path in paths:
            stack.enter_context(lifecycle.lock_store(path))
        yield RunSession(stack, usable, workers)


@contextlib.contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from None


@contextlib.contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    """Raise RunError in place of InputError, which would promise that nothing was written."""
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if path.exists() else "it was moved or deleted during the run"
        raise RunError(
            f"{path}: {cause}; what finished is kept, so fix that and run again"
        ) from error


def run(
    sweep: Sweep,
    store: str | PathLike[str],
    client: Client | None = None,
    *,
    workers: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> xr.DataTree:
    """Simulate, predict and reduce whatever `store` lacks of `sweep`, and open the result.

    Args:
        sweep: The sweep to run.
        store: The path of a Zarr store, which is created if it does not exist.
        client: A Dask client. Without one, a cluster of threads runs inside this process.
        workers: The number of those threads; by default one for each core.
        device: Where the JAX engine runs: "cpu", "gpu", or "auto" for a GPU if a worker has one.
        overwrite: Whether to discard what the store holds.
        progress: Whether to show a progress bar.

    Returns:
        The finished store, as `open` returns it.

    Raises:
        InputError: If the sweep would drop or contradict stored results. Nothing is written.
        RunError: If some work failed. The rest is finished and stored.

    Example:
        >>> import sgdsweep
        >>> grid = {"spectrum": "ramp", "d": 16, "gamma": [0.5, 1.0]}
        >>> sweep = sgdsweep.Sweep(trials=4, grid=grid, time={"stop": 2, "points": 5})
        >>> tree = sgdsweep.run(sweep, "example.zarr")
        >>> tree.risk.sel(gamma=0.5, process="sgd").squeeze().dims
        ('trial', 't')
    """
    job = PreparedSweep(require_sweep(sweep).with_device(device), store, overwrite=overwrite)
    shown = show_progress() if progress else contextlib.nullcontext(ignore_progress)
    with open_session([job.path], client, workers) as active, shown as report:
        failures = active.run_sweep(job, report).failures
    if failures.count:
        first = failures.records[0]
        raise RunError(f"{failures.count} failures, the first in {first['cell']}: {first['error']}")
    return reading.open(job.path)


def graph(sweep: Sweep, threads: int = 1) -> Graph:
    """Return the Dask graph of a run into an empty store, without computing it.

    Args:
        sweep: The sweep.
        threads: The number of threads that the tasks are sized for.

    Returns:
        The tasks by key. A key starts with the kind of its task.

    Raises:
        InputError: If the sweep cannot be run.

    Example:
        >>> import sgdsweep
        >>> grid = {"spectrum": "ramp", "d": 16, "gamma": 0.5}
        >>> tasks = sgdsweep.graph(sgdsweep.Sweep(trials=4, grid=grid, time={"stop": 2}))
        >>> any(key.startswith("trials") for key in tasks)
        True
    """
    with tempfile.TemporaryDirectory() as directory:
        job = PreparedSweep(require_sweep(sweep), directory)
        store = lifecycle.prepare_store(job.path, job.layout)
        builder = GraphBuilder(TaskContext(job.layout, job.cells))
        if "gamma_unit" in job.layout.coords:
            StepSizeStage(store, builder, job.costs, threads).update_context()
        missing = find_missing_work(store, job.cells, job.costs)
        stage = ResultStage(store, builder, missing, job.costs, FailureLog(job.cells))
        stage.add_tasks(threads, math.inf, math.inf)
        return builder.take_new_tasks()
