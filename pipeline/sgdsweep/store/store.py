"""Read and write a store's chunks, and determine which of them are valid."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Labelled
from sgdsweep.errors import RunError
from sgdsweep.grid.axes import AXES
from sgdsweep.store import checksums, chunks, files, legacy_formats, metadata, schema, swap
from sgdsweep.store.array import ChunkedArray, has_native_encoding
from sgdsweep.store.chunks import Region
from sgdsweep.store.copies import CopiedArray, StoreCopy

Values = dict[str, Any]  # arrays by variable name
type Names = Collection[str]


class Store:
    """The store at `path`. Only the holder of its lock may call the methods that write.

    A method's `part` is one of `schema.PARTS`, and `names` selects some of the part's variables, by
    default all. Except in `read`, `region` is that of one chunk of the part.
    """

    def __init__(self, path: Path) -> None:
        swap.finish_interrupted_swap(path)
        self.path, self._root = path, metadata.read_node(path)
        self.attrs = metadata.require_store(path, self._root)
        self.spec = metadata.parse_spec(self.attrs["spec"])
        self.nodes = metadata.get_consolidated_nodes(self._root)
        unlisted = set(metadata.list_managed_nodes(path)) - set(self.nodes)
        self.nodes |= {node: meta for node in unlisted if (meta := metadata.read_node(path / node))}
        self._has_unlisted_nodes = not unlisted.isdisjoint(self.nodes)
        managed = {n: meta for n, meta in self.nodes.items() if metadata.is_managed_node(n, meta)}
        self.managed_nodes = set(managed)
        # Format 1 has arrays with a dimension of length 0, which later formats omit.
        arrays = {node: meta for node, meta in managed.items() if all(meta.get("shape", [0]))}
        self.is_copy = not all(map(has_native_encoding, arrays.values()))
        copy = StoreCopy(path, self.attrs)
        self.arrays = {
            node: CopiedArray(copy, node, meta) if self.is_copy else ChunkedArray(path / node, meta)
            for node, meta in arrays.items()
        }
        self._coordinates = dict(self.arrays)
        self.parts: dict[str, dict[str, ChunkedArray]] = {}
        self.sizes: dict[str, int] = {}
        observables = schema.get_observables(self.attrs).values()
        for part in schema.PARTS:
            for name in schema.get_variables(part, observables):
                if array := self._coordinates.pop(schema.get_node_path(part, name), None):
                    self.parts.setdefault(part, {})[name] = array
                    self.sizes |= array.sizes
        self._log = checksums.DigestLog(path)

    def get_chunk_shape(self, part: str) -> dict[str, int]:
        """Return the length of the part's chunks along each dimension that they may divide."""
        shape = {dim: n for a in self.parts[part].values() for dim, n in a.chunk_shape.items()}
        return {dim: min(shape[dim], self.sizes[dim]) for dim in (*AXES, "trial") if dim in shape}

    def iter_regions(self, part: str, within: Region | None = None) -> Iterator[Region]:
        """Yield the region of each chunk of the part, or only of those that overlap `within`."""
        if part in self.parts:
            yield from chunks.iter_regions(self.sizes, self.get_chunk_shape(part), within)

    def _read_digest(self, part: str, region: Region) -> str | None:
        """Return the digest of the region's chunks, or None if one is missing or truncated."""
        stored = [array.read_checksum(region) for array in self.parts[part].values()]
        return checksums.compute_digest(part, region, filter(None, stored)) if all(stored) else None

    def is_consistent(self, part: str, region: Region) -> bool:
        """Return whether all the region's chunks exist, and were written together."""
        if self.is_copy or not legacy_formats.has_digests(self.attrs):
            # Trials are always salvaged, since their values show which of them are complete.
            return part != "trials" and self._read_digest(part, region) is not None
        return self._read_digest(part, region) in self._log.digests

    def has_chunks(self, part: str, within: Region) -> bool:
        """Return whether any chunk of the part that overlaps `within` exists."""
        arrays = self.parts[part].values()
        return any(a.read_checksum(r) for r in self.iter_regions(part, within) for a in arrays)

    def allocate(self, part: str, region: Region, names: Names = ()) -> Values:
        """Return arrays of fill values in the shape of `region`."""
        return {
            name: np.full(chunks.get_region_shape(region, array.dims, self.sizes), array.fill)
            for name, array in self.parts[part].items()
            if name in names or not names
        }

    def read_verified(self, part: str, region: Region, names: Names = ()) -> Values | None:
        """Return the region's values, or None unless they are consistent and undamaged."""
        if not self.is_consistent(part, region):
            return None
        values = {name: self.parts[part][name].read(region) for name in names or self.parts[part]}
        return None if any(array is None for array in values.values()) else values

    def read_chunk(self, part: str, region: Region, names: Names = ()) -> Values | None:
        """Return all readable values of the region, with corrected flags; None if there is none."""
        values = self.read_verified(part, region, names) or self._salvage(part, region)
        return values and {name: values[name] for name in names or values}

    def _salvage(self, part: str, region: Region) -> Values | None:
        """Read chunks that are damaged or inconsistent, and correct their flags."""
        values = {name: array.read(region) for name, array in self.parts[part].items()}
        if all(array is None for array in values.values()):
            return None
        if lost := [n for n in values if values[n] is None or n == schema.FLAGS.get(part)]:
            values |= self.allocate(part, region, lost)
        if part == "trials":
            done = values["done"] = np.ones_like(values["done"])
            for name, array in self.parts[part].items():
                is_nan = np.isnan(values[name]).reshape(*done.shape, -1)
                if name in schema.DECLARED_NODES:  # a finished trial has no NaN
                    done &= ~is_nan.any(axis=-1)
                else:  # it may have NaN as padding, or from the user's function
                    done &= ~is_nan.all(axis=-1) & bool(array.read_checksum(region))
        return values

    def read_flags(self, part: str, region: Region) -> Bools:
        """Return which of the region's trials or predictions are finished."""
        names = [schema.FLAGS[part]]
        values = self.read_chunk(part, region, names) or self.allocate(part, region, names)
        return np.asarray(values[names[0]])

    def read(self, part: str, region: Region, names: Names = ()) -> Values:
        """Return the values of any region, with fill values where nothing is stored.

        Raises:
            RunError: if a chunk fails its checksum. It is repaired first, for the next run.
        """
        values = None
        for chunk_region in self.iter_regions(part, region):
            chunk = self.read_verified(part, chunk_region, names)
            if chunk is None and self.is_consistent(part, chunk_region):
                self._repair_region(part, chunk_region)
                raise RunError(f"{self.path} had damaged chunks; running its spec recomputes them")
            chunk = chunk or self.read_chunk(part, chunk_region, names) or {}
            spans = chunk_region.items()
            if chunk and all(region.get(dim, slice(0, self.sizes[dim])) == s for dim, s in spans):
                return chunk
            values = values or self.allocate(part, region, names)
            for name, array in chunk.items():
                dims = self.parts[part][name].dims
                chunks.copy_overlap(array, chunk_region, values[name], region, dims)
        return values or self.allocate(part, region, names)

    def write(self, part: str, region: Region, values: Values, *, final: bool = True) -> None:
        """Write the region's chunks. Unless `final`, they can be read but count as missing."""
        flag, arrays = schema.FLAGS.get(part), self.parts[part]
        # The data reaches the disk before the flag that marks it as finished is written.
        written = {
            name: arrays[name].write(region, values[name], durable=flag not in (None, name))
            for name in sorted(arrays, key=lambda name: name == flag)
        }
        if final:
            self._log.add(checksums.compute_digest(part, region, (written[n] for n in arrays)))

    def _repair_region(self, part: str, region: Region) -> None:
        """Reset what cannot be read to the fill value, and correct the flags."""
        if values := self._salvage(part, region):
            self.write(part, region, values, final=part == "trials")
        else:
            for array in self.parts[part].values():
                files.delete(array.get_chunk_file(region))

    def repair(self, *, read_everything: bool) -> None:
        """Repair all but the reductions. Only `read_everything` finds a chunk's wrong content."""
        is_valid = self.read_verified if read_everything else self.is_consistent
        for part in (*schema.ROOT_PARTS, schema.BACKUP_GROUP):
            for region in self.iter_regions(part):
                if not is_valid(part, region):
                    self._repair_region(part, region)

    def finalize(self) -> None:
        """Drop outdated digests, and record the counts of fill values that `CopiedArray` checks."""
        self._log.retain(self._read_digest(p, r) for p in self.parts for r in self.iter_regions(p))
        skipped = self.parts.get("trials", {}).keys() & schema.DECLARED_NODES  # see `_salvage`
        counts = {
            node: count
            for node, array in self.arrays.items()
            if not array.is_text and node not in skipped and (count := array.count_fill_values())
        }
        self.update_attrs(fill_counts=json.dumps(counts))

    def is_structure_intact(self) -> bool:
        """Return whether no metadata and no coordinate is missing or damaged."""
        return (
            "spec" in self._root.get("attributes", {})
            and (self.is_copy or not self._has_unlisted_nodes)
            and all(metadata.read_node(self.path / node) for node in self.managed_nodes)
            and all(array.read_bytes({}) is not None for array in self._coordinates.values())
        )

    def read_coordinate(self, name: str) -> Labelled | None:
        """Return a numeric coordinate from any group in which it is intact, or else None."""
        for array in self._coordinates.values():
            if array.directory.name == name and array.read_bytes({}) is not None:
                return xr.Variable(array.dims, array.read({}))
        return None

    def write_coordinate(self, name: str, values: Any) -> None:
        """Write a numeric coordinate in every group that has it."""
        for array in self._coordinates.values():
            if array.directory.name == name and not np.array_equal(array.read({}), values, True):
                array.write({}, values, durable=True)

    def update_attrs(self, **attrs: Any) -> None:
        """Set attributes of the root, which record the state of the run."""
        if any(self.attrs.get(key) != value for key, value in attrs.items()):
            self.attrs |= attrs
            root = metadata.read_node(self.path) or self._root  # the user may have added to it
            self._root = root | {"attributes": root["attributes"] | self.attrs}
            files.write(self.path / "zarr.json", json.dumps(self._root).encode(), durable=True)
