"""Count how much of a store is finished."""

import json
import math
from typing import Any, NamedTuple

from sgdsweep import locks
from sgdsweep.store.coordinates import get_grid_dims
from sgdsweep.store.metadata import LOCK, RERUN
from sgdsweep.store.schema import FLAGS
from sgdsweep.store.store import Store

_UNFINISHED_STATES = {
    "running": "A run is going on: {}.",
    "interrupted": "Not complete: {}. Run its spec again to continue.",
    "failed": "Some work failed: {}. Run its spec again to continue.",
}


class Status(NamedTuple):
    """What `sgdsweep status --json` prints. The first three fields count trials."""

    done: int
    missing: int
    failed: int
    cells: int
    predicted: int  # the number of cells with predictions
    complete: bool  # whether all trials, predictions and reductions are stored
    failures: list[dict[str, Any]]
    state: str  # complete, running, interrupted or failed

    @property
    def summary(self) -> str:
        """The state and the counts as a sentence."""
        if self.state == "complete":
            return "The store is complete."
        counts = f"{self.done:,} of {self.done + self.missing + self.failed:,} trials are done"
        counts += f", and {self.predicted:,} of {self.cells:,} cells predicted"
        if self.complete:
            counts = "the spec asks for more times or observables than these results have"
        return _UNFINISHED_STATES[self.state].format(counts)


def get_status(store: Store) -> Status:
    """Return the status of `store`. Lost and truncated chunks count as missing."""
    cells = math.prod(len(store.spec["grid"][dim]) for dim in get_grid_dims(store.spec))
    trials = cells * len(store.spec["processes"]) * store.spec["trials"]
    done, predicted = (
        sum(int(store.read_flags(part, region).sum()) for region in store.iter_regions(part))
        for part in FLAGS
    )
    failed = min(trials - done, store.attrs["failed_trials"])
    other_parts = store.parts.keys() - FLAGS.keys()
    complete = (
        bool(store.attrs["complete"])
        and (done, predicted) == (trials, cells)
        and all(store.is_consistent(p, r) for p in other_parts for r in store.iter_regions(p))
        and store.is_structure_intact()
    )
    failures = json.loads(store.attrs["failures"])
    if complete and not (store.path / RERUN).exists():
        state = "complete"
    elif locks.is_held(store.path / LOCK):
        state = "running"
    else:
        state = "failed" if failures else "interrupted"
    return Status(done, trials - done - failed, failed, cells, predicted, complete, failures, state)
