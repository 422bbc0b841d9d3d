"""The driver's copy of a chunk while its tasks run."""

import math

from sgdsweep.runner.planning.work_items import WorkItem
from sgdsweep.runner.tasks.graph import Key
from sgdsweep.store.chunks import Region, RegionKey, get_region_key, get_region_shape
from sgdsweep.store.schema import FLAGS
from sgdsweep.store.store import Store, Values


class ChunkBuffer:
    """All the trials and predictions of the cells in `region`."""

    def __init__(self, store: Store, region: Region) -> None:
        self._store, self.region, self.values, self.nbytes = store, region, Values(), 0
        self._started_parts = {p for p in FLAGS if p in store.parts and store.has_chunks(p, region)}
        for part in FLAGS.keys() & store.parts:
            # Until a part has its first result, only its flags take memory.
            names = [] if part in self._started_parts else [FLAGS[part]]
            self.values |= store.read(part, region, names)
            for array in store.parts[part].values():
                shape = get_region_shape(region, array.dims, store.sizes)
                self.nbytes += math.prod(shape) * array.dtype.itemsize
        self.running: set[Key] = set()  # the tasks whose results have not arrived
        self.assembled: Key | None = None  # the task that joins those results on the cluster
        self.previewed_count = 0  # the number of finished cells in the last preview
        self._unsaved: dict[tuple[str, RegionKey], Region] = {}

    def get_started_values(self) -> Values:
        """Return the values of the parts that have any result."""
        return {n: self.values[n] for part in self._started_parts for n in self._store.parts[part]}

    def count_finished_cells(self) -> int:
        done = self.values.get("done")
        return 0 if done is None else int(done.all(axis=(-2, -1)).sum())

    def put(self, results: list[tuple[WorkItem, Values]]) -> None:
        """Copy the values of each item into the buffer."""
        for part in {item.part for item, _ in results} - self._started_parts:
            self._started_parts.add(part)
            self.values |= self._store.allocate(part, self.region)
        for item, values in results:
            item.write_values(values, self.values)
        for part, trials in {(item.part, item.trials) for item, _ in results}:
            within = self.region | {"trial": slice(trials.start, trials.stop)}
            for region in self._store.iter_regions(part, within):
                self._unsaved[part, get_region_key(region)] = region

    def save(self) -> None:
        """Write the chunks that have changed since the last call."""
        for (part, key), region in list(self._unsaved.items()):
            index = (slice(None),) * (len(self.region) + 1) + (region.get("trial"),)
            names = self._store.parts[part]
            values = {n: self.values[n][index if part == "trials" else ...] for n in names}
            self._store.write(part, region, values)
            del self._unsaved[part, key]
