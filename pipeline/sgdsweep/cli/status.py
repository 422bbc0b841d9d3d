"""`sgdsweep status`."""

import json
from pathlib import Path
from typing import Any

from sgdsweep.cli.terminal import print_lines
from sgdsweep.results.text import format_cell
from sgdsweep.store.metadata import resolve_store_path
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store
lazy from sgdsweep.results.findings import findings


def show_failures(failures: list[dict[str, Any]], max_count: int) -> None:
    """Print the first `max_count` records of failures."""
    for failure in failures[:max_count]:
        cell = format_cell(failure["cell"])
        print_lines(f"Failed: {failure['work']} [{cell}]: {failure['error']}")
    if (hidden_count := len(failures) - max_count) > 0:
        print_lines(f"… and {hidden_count} more, which `sgdsweep status --json` lists.")


def show_status(path: Path, *, as_json: bool) -> None:
    """Print the counts, the failures and the findings of the store at `path`."""
    status = get_status(Store(resolve_store_path(path)))
    if as_json:
        print_lines(json.dumps(status._asdict(), indent=2))
        return
    print_lines(
        f"Trials: {status.done:,} done, {status.missing:,} missing, {status.failed:,} failed.",
        f"Predictions: {status.predicted:,} of {status.cells:,} cells.",
    )
    show_failures(status.failures, max_count=10)
    if status.complete:
        print_lines(status.summary)
    print_lines(findings(path))
