"""Copy a store's finished results into another layout."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Bools, Labelled
from sgdsweep.store import chunks, legacy_formats
from sgdsweep.store.chunks import Region
from sgdsweep.store.compatibility import get_new_indices, has_same_times
from sgdsweep.store.layout import StoreLayout
from sgdsweep.store.schema import FLAGS, REDUCED_PARTS
from sgdsweep.store.store import Store


class Migration:
    """Maps the values of the store `old` into `layout`. A scalar axis counts as length 1."""

    def __init__(self, old: Store, layout: StoreLayout) -> None:
        self._old, self._layout = old, layout
        # The new index of each old index, by dimension.
        self._indices = {dim: np.arange(size) for dim, size in (layout.sizes | old.sizes).items()}
        for dim in (*layout.grid_dims, "process"):
            self._indices[dim] = np.array(get_new_indices(dim, old.spec, layout.spec))

    def can_reuse(self, part: str) -> bool:
        """Return whether the old values of `part` are all that the layout needs for those cells."""
        old, new = self._old, self._layout
        names = {variable.name for variable in new.parts.get(part, ())}
        if not names or not names <= old.parts.get(part, {}).keys():
            return False
        if old.spec["targets"] != new.spec["targets"] or not has_same_times(old.spec, new.spec):
            return False
        if part == "bands":
            return all(old.spec[key] == new.spec[key] for key in ("trials", "quantiles"))
        if part in REDUCED_PARTS:
            return part in legacy_formats.get_frozen_groups(old.arrays)
        if part == "trials" or old.attrs["theory_version"] != new.attrs["theory_version"]:
            return part == "trials"
        if part == "predictions":  # which are computed for all of a cell's processes at once
            return len(old.spec["processes"]) == len(new.spec["processes"])
        return old.spec == new.spec

    def can_reuse_step_sizes(self) -> bool:
        """Return whether the stored step sizes stay. A new theory replaces those without trials."""
        old, new = self._old, self._layout
        is_same_theory = old.attrs["theory_version"] == new.attrs["theory_version"]
        return "gamma_unit" in new.coords and (is_same_theory or old.spec["trials"] > 0)

    def read_coordinate(self, name: str, blank: Labelled) -> Labelled:
        """Return a copy of `blank` with the old store's values of the coordinate `name`."""
        coordinate = blank.copy()
        if (stored := self._old.read_coordinate(name)) is not None:
            self._scatter(stored.values, {}, coordinate.values, {}, coordinate.dims)
        return coordinate

    def read_flags(self, part: str, dims: tuple[str, ...]) -> Bools:
        """Return the flags of `part` that the new store starts with, along `dims`."""
        flags = np.zeros([self._layout.sizes[dim] for dim in dims], dtype=bool)
        for region in self._old.iter_regions(part) if self.can_reuse(part) else ():
            self._scatter(self._old.read_flags(part, region), region, flags, {}, dims)
        return flags

    def copy_results(self, new: Store) -> None:
        """Copy each reusable part into `new`, one chunk at a time so that memory stays bounded."""
        for part in filter(self.can_reuse, new.parts):
            for region in new.iter_regions(part):
                self._copy_chunk(new, part, region)

    def _copy_chunk(self, new: Store, part: str, region: Region) -> None:
        # Bands are recomputed. They are copied only so that a dashboard has curves meanwhile.
        old, values, final = self._old, None, part != "bands"
        for source in self._iter_source_regions(region):
            for chunk in old.iter_regions(part, source):
                final &= part in FLAGS or old.read_verified(part, chunk) is not None
                shared = source | {
                    dim: slice(max(source[dim].start, span.start), min(source[dim].stop, span.stop))
                    for dim, span in chunk.items()
                    if dim in source
                }
                for name, array in (old.read_chunk(part, chunk, new.parts[part]) or {}).items():
                    values = values or new.allocate(part, region)
                    dims, new_dims = old.parts[part][name].dims, new.parts[part][name].dims
                    overlap = array[chunks.get_overlap_index(chunk, source, dims)]
                    self._scatter(overlap, shared, values[name], region, new_dims)
        if values:
            new.write(part, region, values, final=final)

    def _scatter(
        self, source: Any, old_region: Region, target: Any, new_region: Region, dims: Sequence[Any]
    ) -> None:
        """Write `source`, which holds `old_region`, into `target`, which holds `new_region`."""
        indices = [
            self._indices[dim][old_region.get(dim, slice(None))]
            - (new_region[dim].start if dim in new_region else 0)
            for dim in dims
        ]
        target[np.ix_(*indices)] = np.reshape(source, [index.size for index in indices])

    def _iter_source_regions(self, region: Region) -> Iterator[Region]:
        """Yield the old regions that map into `region`; several if labels were reordered."""
        slices_by_dim = []
        for dim, span in region.items():
            is_inside = (span.start <= self._indices[dim]) & (self._indices[dim] < span.stop)
            slices_by_dim.append(np.ma.clump_masked(np.ma.array(is_inside, mask=is_inside)))
        return (dict(zip(region, s, strict=True)) for s in itertools.product(*slices_by_dim))
