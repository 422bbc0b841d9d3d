"""`sgdsweep run` and `sgdsweep reduce`."""

import sys
import time
from pathlib import Path

from sgdsweep.cli.status import show_failures
from sgdsweep.cli.terminal import format_duration, format_path, print_lines
from sgdsweep.errors import RunError
from sgdsweep.results.findings import findings
from sgdsweep.results.text import format_count
from sgdsweep.runner.api import PreparedSweep, RunSession, open_session
from sgdsweep.runner.driving.cluster import get_dashboard_address
from sgdsweep.runner.driving.driver import Driver
from sgdsweep.runner.driving.progress import show_progress
from sgdsweep.runner.planning.advice import describe_inputs, iter_warnings
from sgdsweep.store.metadata import is_being_replaced, require_store, resolve_store_path
from sgdsweep.store.status import get_status


def run_jobs(jobs: list[PreparedSweep], scheduler: str | None, workers: int | None) -> None:
    """Run each job in turn. Raises RunError at the end if any work failed."""
    with open_session([job.path for job in jobs], scheduler, workers) as session:
        if session.user_client and (address := get_dashboard_address(session.user_client)):
            print_lines(f"Dask's dashboard: {address}")
        failure_count = sum(_run_job(session, job) for job in jobs)
    if failure_count:
        failures = format_count(failure_count, "failure")
        raise RunError(f"{failures}; the rest is stored, so run again to retry")


def _run_job(session: RunSession, job: PreparedSweep) -> int:
    """Run `job` with a progress display, and return its number of failures."""
    sweep, started_at = job.cells.sweep, time.monotonic()
    size = f"{format_path(job.path)}: {format_count(job.cells.count, 'cell')}"
    trials = f" × {format_count(sweep.trials, 'trial')} of {', '.join(sweep.processes)}"
    size += trials if sweep.trials else ", no trials"
    print_lines(size, *describe_inputs(job), *iter_warnings(job))
    try:
        with show_progress() as report:
            driver = session.run_sweep(job, report)
    except KeyboardInterrupt:
        print("Interrupted. Run it again to continue.", file=sys.stderr)
        raise
    count, duration = driver.simulated_count, format_duration(time.monotonic() - started_at)
    work = f"Simulated {format_count(count, 'trial')}" if count else "Done"
    print_lines("Everything is stored already." if driver.is_idle else f"{work} in {duration}.")
    _print_summary(job.path, driver)
    return driver.failures.count


def reduce_store(path: Path, scheduler: str | None, workers: int | None) -> None:
    """Recompute the reductions of the store at `path`."""
    path = resolve_store_path(path)
    if not is_being_replaced(path):
        require_store(path)
    with open_session([path], scheduler, workers) as session, show_progress() as report:
        driver = session.reduce_store(path, report)
    status = get_status(driver.store)
    if count := status.missing + status.failed:
        print_lines(f"{count:,} trials are unfinished, so their cells are NaN; run the spec again.")
    _print_summary(path, driver)
    if driver.failures.records:
        raise RunError("some reductions failed")


def _print_summary(path: Path, driver: Driver) -> None:
    for worker, version in list(driver.mismatched_workers.items())[:3]:
        print_lines(f"Left out the worker {worker}, whose sgdsweep is another version ({version}).")
    print_lines(findings(path))
    show_failures(driver.failures.records, max_count=3)
    print_lines(f"Browse it: sgdsweep dashboard {format_path(path)}\n")
