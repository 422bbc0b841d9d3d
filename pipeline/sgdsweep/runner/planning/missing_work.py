"""What a store still lacks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgdsweep.grid.cells import Cells
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.runner.planning.cost import Costs
from sgdsweep.runner.tasks.descriptions import DESCRIPTIONS
from sgdsweep.store import legacy_formats
from sgdsweep.store.chunks import Region, RegionKey, get_region_key
from sgdsweep.store.store import Store


@dataclass(eq=False)
class PendingReduction:
    """The reductions that share a region, and with it a task."""

    parts: list[str]
    region: Region
    chunks: list[RegionKey]  # of cells, which it reads
    unsubmitted_chunk_count: int  # how many of them still have tasks to submit,
    unfinished_chunk_count: int  # or results to store
    waits_for_store: bool = False  # rather than depending on the chunks' tasks


class MissingWork(NamedTuple):
    """The work that would complete a store. It is false if there is none."""

    chunks: list[Region]  # with trials or predictions to compute, the costliest first
    seconds: float  # that those take
    descriptions: list[tuple[str, Region]]
    reductions: list[PendingReduction]

    def __bool__(self) -> bool:
        return bool(self.chunks or self.descriptions or self.reductions)


def find_missing_work(store: Store, cells: Cells | None, costs: Costs | None) -> MissingWork:
    """Return what `store` lacks. Without `cells`, return every reduction and nothing else."""
    if cells is None or costs is None:
        return MissingWork([], 0.0, [], _find_pending_reductions(store, set(), redo=True))

    def estimate_seconds(region: Region) -> float:
        indices = cells.get_flat_indices(region)
        seconds = costs.prediction[indices][~store.read_flags("predictions", region)].sum()
        for trials in store.iter_regions("trials", region):
            seconds += np.sum(costs.trial[indices] * (~store.read_flags("trials", trials)).sum(-1))
        return float(seconds)

    regions = list(store.iter_regions("predictions"))
    seconds = np.array(list(map(estimate_seconds, regions)))
    chunks = [regions[i] for i in np.argsort(-seconds, kind="stable") if seconds[i]]
    described = ((part, region) for part in DESCRIPTIONS for region in store.iter_regions(part))
    descriptions = [each for each in described if not store.is_consistent(*each)]
    reductions = _find_pending_reductions(store, set(map(get_region_key, chunks)), redo=False)
    return MissingWork(chunks, seconds.sum(), descriptions, reductions)


def _find_pending_reductions(
    store: Store, unfinished: set[RegionKey], *, redo: bool
) -> list[PendingReduction]:
    """Return the reductions that are missing or damaged, or all of them if `redo`."""
    whole = {dim: slice(0, store.sizes[dim]) for dim in store.get_chunk_shape("predictions")}
    pending: dict[RegionKey, PendingReduction] = {}
    frozen_groups = legacy_formats.get_frozen_groups(store.arrays)
    for part in (part for part in REDUCTIONS if part not in frozen_groups):
        for stored in store.iter_regions(part):
            if redo or not store.is_consistent(part, stored):
                if (key := get_region_key(region := whole | stored)) not in pending:
                    chunks = list(map(get_region_key, store.iter_regions("predictions", region)))
                    count = len(unfinished.intersection(chunks))
                    pending[key] = PendingReduction([], region, chunks, count, count)
                pending[key].parts.append(part)
    return list(pending.values())
