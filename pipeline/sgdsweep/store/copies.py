"""Read a copy of a store that xarray wrote, as `tree.to_zarr` does.

A copy has the same values in another encoding. It is read through xarray, and is converted to the
native encoding before anything is written to it.
"""

import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.errors import InputError
from sgdsweep.store.array import ChunkedArray
from sgdsweep.store.chunks import Region
from sgdsweep.store.coordinates import build_coordinates, get_grid_dims
from sgdsweep.store.metadata import is_managed_node, parse_spec
from sgdsweep.store.schema import DECLARED_NODES

# These attributes describe xarray's encoding, so they are dropped when a copy is converted.
ENCODING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "dtype", "coordinates")


def open_groups(source: Any, *, consolidated: bool) -> dict[str, xr.Dataset]:
    """Return each group of a store or a copy by its path, without reading the values."""
    with warnings.catch_warnings():
        # Without consolidated metadata Zarr lists each directory, and warns about the lock file.
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        return xr.open_groups(
            source, engine="zarr", chunks=None, cache=False, consolidated=consolidated
        )


def reject_selection(path: Path, group: str, data: xr.Dataset, spec: Mapping[str, Any]) -> None:
    """Raise InputError if `data` is a selection, which `spec` no longer describes."""
    expected, grid_dims = build_coordinates(spec, {}), get_grid_dims(spec)
    changed = [
        dim
        for dim in map(str, data.indexes)
        if dim in expected and data[dim].values.tolist() != expected[dim].values.tolist()
    ]
    for name, values in () if group else data.data_vars.items():
        if name in DECLARED_NODES and values.dims != DECLARED_NODES[name].get_dims(grid_dims):
            changed.append(str(name))
    if changed:
        raise InputError(
            f"{path} holds a selection of a store, as its {changed[0]!r} differs from its spec; "
            "read it with xarray.open_datatree"
        )


class StoreCopy:
    """The copy at `path`, whose root has the attributes `attrs`."""

    def __init__(self, path: Path, attrs: Mapping[str, Any]) -> None:
        self.path, self._spec = path, parse_spec(attrs["spec"])
        counts = attrs.get("fill_counts", "{}") if attrs["complete"] else "{}"
        self.fill_counts: dict[str, int] = json.loads(counts)

    @functools.cached_property
    def groups(self) -> dict[str, xr.Dataset]:
        groups = open_groups(self.path, consolidated=False)
        for name, data in groups.items():
            if is_managed_node(name[1:], {}):
                reject_selection(self.path, name[1:], data, self._spec)
        return groups


class CopiedArray(ChunkedArray):
    """The array at the path `node` of a copy. It is read-only."""

    def __init__(self, copy: StoreCopy, node: str, metadata: Mapping[str, Any]) -> None:
        self._copy, self._node = copy, node
        declared = DECLARED_NODES.get(node)
        dtype, fill = (declared.dtype, declared.fill) if declared else ("float64", np.nan)
        super().__init__(copy.path / node, {**metadata, "data_type": dtype, "fill_value": fill})

    @functools.cached_property
    def _is_intact(self) -> bool:
        """Whether no chunk is lost.

        Zarr omits a chunk that holds only fill values, and reads a lost one as such a chunk. Only
        the original store's count of fill values distinguishes the two.
        """
        paths = *self.directory.glob("c*"), *self.directory.glob("c/**")
        if len({path for path in paths if path.is_file()}) >= len(list(self.iter_regions())):
            return True
        return self.count_fill_values() == self._copy.fill_counts.get(self._node)

    def read_checksum(self, region: Region) -> bytes | None:
        return b"copy" if self._is_intact else None

    def read_bytes(self, region: Region) -> Any:
        return self.read(region) if self._is_intact else None

    def read(self, region: Region) -> Any:
        group, _, name = self._node.rpartition("/")
        variable = self._copy.groups[f"/{group}"].variables[name]
        try:
            return np.array(variable.isel(region, missing_dims="ignore").values)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.directory} is damaged ({error}); copy it again") from None
