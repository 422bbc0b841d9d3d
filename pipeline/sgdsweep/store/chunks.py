"""Divide the grid into regions. Each variable of a part has one chunk for each region."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

Region = dict[str, slice]  # a dimension that it omits is included in full
RegionKey = tuple[tuple[str, int, int], ...]


def fit_chunk_shape(
    sizes: Mapping[str, int], max_size: int, whole_dims: Collection[str] = ()
) -> dict[str, int]:
    """Return a chunk shape of about `max_size` elements at most.

    The chunk spans all of `whole_dims`, and then as much as fits of the others, the last first.
    """
    shape = {dim: sizes[dim] if dim in whole_dims else 1 for dim in sizes}
    for dim in reversed([dim for dim in sizes if dim not in whole_dims]):
        max_length, size = max(1, max_size // math.prod(shape.values())), max(1, sizes[dim])
        # The lengths are equal, since a chunk at the edge takes the disk space of a full one.
        shape[dim] = math.ceil(size / math.ceil(size / max_length))
    return shape


def iter_regions(
    sizes: Mapping[str, int], chunk_shape: Mapping[str, int], within: Region | None = None
) -> Iterator[Region]:
    """Yield the region of each chunk, or only of those that overlap `within`."""
    slices_by_dim = []
    for dim, length in chunk_shape.items():
        span = (within or {}).get(dim, slice(0, sizes[dim]))
        starts = range(span.start - span.start % length, span.stop, length)
        slices_by_dim.append([slice(start, min(start + length, sizes[dim])) for start in starts])
    return (dict(zip(chunk_shape, s, strict=True)) for s in itertools.product(*slices_by_dim))


def get_region_key(region: Region) -> RegionKey:
    """Return `region` as a tuple. Stored digests include its repr, so it must not change."""
    return tuple(sorted((dim, span.start, span.stop) for dim, span in region.items()))


def get_region_shape(region: Region, dims: Sequence[str], sizes: Mapping[str, int]) -> list[int]:
    """Return the shape of an array with dimensions `dims` that holds `region`."""
    return [region[dim].stop - region[dim].start if dim in region else sizes[dim] for dim in dims]


def get_overlap_index(region: Region, other: Region, dims: Sequence[str]) -> tuple[slice, ...]:
    """Return the slices that select the region `other` in an array over `region`.

    The array has the dimensions `dims`. The two regions have to overlap.
    """
    index = []
    for dim in dims:
        start, span = region[dim].start if dim in region else 0, other.get(dim)
        index.append(slice(max(span.start - start, 0), span.stop - start) if span else slice(None))
    return tuple(index)


def copy_overlap(
    source: Any, source_region: Region, target: Any, target_region: Region, dims: Sequence[str]
) -> None:
    """Copy from the array `source` to the array `target` where their regions overlap."""
    overlap = source[get_overlap_index(source_region, target_region, dims)]
    target[get_overlap_index(target_region, source_region, dims)] = overlap
