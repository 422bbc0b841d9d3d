"""The chunk files of one Zarr array. Each holds raw little-endian values and their CRC-32C.

Zarr reads these files, but does not write them: its writer neither syncs a file nor checks the
store's lease, and takes several times as long for a small chunk (see docs/performance.md).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
lazy from numcodecs import VLenUTF8

from sgdsweep.store import chunks, files
from sgdsweep.store.chunks import Region

_CHECKSUM_BYTES = 4
_FILL_VALUES = {"float64": "NaN", "int64": -1, "bool": False, "string": ""}
_SERIALIZERS = {"bool": {"name": "bytes"}, "string": {"name": "vlen-utf8", "configuration": {}}}


def _compute_checksum(content: Any) -> bytes:
    return int(google_crc32c.value(content)).to_bytes(_CHECKSUM_BYTES, "little")


def build_metadata(
    sizes: Mapping[Any, int], chunk_shape: Sequence[int], dtype: str, attrs: Mapping[Any, Any]
) -> dict[str, Any]:
    """Return the zarr.json of an array with these `sizes`. `dtype` is a key of `_FILL_VALUES`."""
    serializer = _SERIALIZERS.get(dtype, {"name": "bytes", "configuration": {"endian": "little"}})
    return {
        "shape": list(sizes.values()),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk_shape)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL_VALUES[dtype],
        # Noisy floats hardly compress, and an uncompressed chunk's size reveals truncation.
        "codecs": [serializer, {"name": "crc32c"}],
        "attributes": attrs,
        **({"dimension_names": list(sizes)} if sizes else {}),
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


def has_native_encoding(metadata: Mapping[str, Any]) -> bool:
    """Return whether the array with this Zarr `metadata` is encoded as sgdsweep writes it."""
    separator = metadata["chunk_key_encoding"].get("configuration", {}).get("separator")
    return separator == "." and [codec["name"] for codec in metadata["codecs"]][1:] == ["crc32c"]


def has_valid_checksum(file_bytes: Any) -> bool:
    """Return whether `file_bytes`, a chunk file as a uint8 array, matches its checksum."""
    content, checksum = file_bytes[:-_CHECKSUM_BYTES], file_bytes[-_CHECKSUM_BYTES:]
    return bool(_compute_checksum(content) == checksum.tobytes())


class ChunkedArray:
    """A Zarr array in `directory`. Each method's `region` is that of one chunk."""

    def __init__(self, directory: Path, metadata: Mapping[str, Any]) -> None:
        self.directory = directory
        self.dims: tuple[str, ...] = tuple(metadata.get("dimension_names") or ())
        self.sizes: dict[str, int] = dict(zip(self.dims, metadata["shape"], strict=True))
        self.chunks: tuple[int, ...] = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        self.chunk_shape = dict(zip(self.dims, self.chunks, strict=True))
        self.is_text = metadata["data_type"] == "string"
        self.dtype = np.dtype(object if self.is_text else metadata["data_type"]).newbyteorder("<")
        self.fill = np.array(metadata["fill_value"]).astype(self.dtype)
        self._chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._fill_counts: dict[Path, int] = {}  # of the chunks written, to save reading them again

    def iter_regions(self) -> Iterator[Region]:
        return chunks.iter_regions(self.sizes, self.chunk_shape)

    def get_chunk_file(self, region: Region) -> Path:
        index = (region[d].start // n if d in region else 0 for d, n in self.chunk_shape.items())
        return self.directory / ".".join(["c", *map(str, index)])

    def read_checksum(self, region: Region) -> bytes | None:
        """Return the stored checksum without reading the values; None if missing or truncated."""
        try:
            with self.get_chunk_file(region).open("rb", buffering=0) as file:
                file.seek(self._chunk_bytes)
                checksum = file.read(_CHECKSUM_BYTES + 1)
        except FileNotFoundError:
            return None
        return checksum if len(checksum) == _CHECKSUM_BYTES else None

    def read_bytes(self, region: Region) -> Any:
        """Return the chunk's content as a uint8 array, or None if it is missing or damaged."""
        try:
            file_bytes = np.fromfile(self.get_chunk_file(region), np.uint8)
        except FileNotFoundError:
            return None
        return file_bytes[:-_CHECKSUM_BYTES] if has_valid_checksum(file_bytes) else None

    def read(self, region: Region) -> Any:
        """Return the chunk's values, or None if it is missing or damaged."""
        content = self.read_bytes(region)
        if content is None or content.size != self._chunk_bytes:
            return None
        return self._trim(content.view(self.dtype).reshape(self.chunks), region)

    def encode(self, region: Region, values: Any) -> tuple[Any, bytes]:
        """Return the chunk's content as a uint8 array, and its checksum."""
        if np.size(values) == math.prod(self.chunks):
            chunk = np.ascontiguousarray(values, self.dtype)
        else:
            chunk = np.full(self.chunks, self.fill)
            trimmed = self._trim(chunk, region)
            trimmed[...] = np.reshape(values, trimmed.shape)
        content = np.frombuffer(VLenUTF8().encode(chunk) if self.is_text else chunk, np.uint8)
        return content, _compute_checksum(content)

    def write(self, region: Region, values: Any, *, durable: bool = False) -> bytes:
        """Write the chunk and return its checksum. Unless `durable`, an equal file is kept."""
        content, checksum = self.encode(region, values)
        must_write = durable or self.read_checksum(region) != checksum
        if must_write or not np.array_equal(self.read_bytes(region), content):
            files.write(self.get_chunk_file(region), content, checksum, durable=durable)
        if "trial" not in self.dims:  # most arrays of trials are never counted
            chunk = self._trim(content.view(self.dtype).reshape(self.chunks), region)
            self._fill_counts[self.get_chunk_file(region)] = self._count_in_chunk(chunk)
        return checksum

    def count_fill_values(self) -> int:
        """Return how many stored values equal the fill value, which is NaN for floats."""
        total = 0
        for region in self.iter_regions():
            count = self._fill_counts.get(self.get_chunk_file(region))
            total += self._count_in_chunk(self.read(region)) if count is None else count
        return total

    def _count_in_chunk(self, chunk: Any) -> int:
        if chunk is None:
            return 0
        is_fill = np.isnan(chunk) if self.dtype.kind == "f" else chunk == self.fill
        return int(np.count_nonzero(is_fill))

    def _trim(self, chunk: Any, region: Region) -> Any:
        """Return a view of `chunk` without the padding that extends beyond the array."""
        return chunk[*map(slice, chunks.get_region_shape(region, self.dims, self.sizes)), ...]
