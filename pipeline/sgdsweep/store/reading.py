"""Open a store as xarray objects."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.abc.buffer import Buffer
from zarr.storage import LocalStore

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.store import legacy_formats, metadata, swap
from sgdsweep.store.array import has_native_encoding, has_valid_checksum
from sgdsweep.store.coordinates import build_axis_coordinates
from sgdsweep.store.copies import open_groups, reject_selection
from sgdsweep.store.schema import BOOKKEEPING
from sgdsweep.store.tree import ResultTree

StoreLike = xr.DataTree | str | PathLike[str]


class _VerifyingStore(LocalStore):
    """A Zarr store that raises InputError for a damaged chunk, or once it has been replaced."""

    def __init__(self, root: Path, *, read_only: bool = True) -> None:
        super().__init__(root, read_only=read_only)
        self._opened_identity = self._read_identity()
        self.native_arrays: Collection[str] = ()  # whose chunks end in a checksum

    def _read_identity(self) -> tuple[int, int] | None:
        """Identify a file that is written only when the store is built."""
        try:
            stat = (self.root / BOOKKEEPING / "zarr.json").stat()
        except FileNotFoundError:  # during a swap; or it is lost, which a reader tolerates
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _verify(self, key: str, content: Buffer | None) -> Buffer | None:
        if self._read_identity() != self._opened_identity or metadata.is_being_replaced(self.root):
            raise InputError(f"{self.root} has grown, moved or been replaced; open it again")
        node, _, name = key.rpartition("/")
        is_chunk = node in self.native_arrays and metadata.is_chunk(name)
        if is_chunk and content is not None and not has_valid_checksum(content.as_numpy_array()):
            raise InputError(
                f"{self.root} has a damaged chunk of {node}; `sgdsweep reduce` repairs the store"
            )
        return content

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Buffer | None:
        return self._verify(key, await super().get(key, *args, **kwargs))

    def get_sync(self, key: str, *args: Any, **kwargs: Any) -> Buffer | None:
        return self._verify(key, super().get_sync(key, *args, **kwargs))


def open(path: str | PathLike[str]) -> xr.DataTree:
    """Open a store. Values are read when they are used, and only from the selected chunks.

    Args:
        path: The store's directory. A run may still be writing to it.

    Returns:
        A tree whose root has the trials and predictions, with a group for each reduction.

    Raises:
        InputError: if `path` is not a store, is damaged, or was written by a newer sgdsweep.

    Example:
        >>> import sgdsweep, tempfile
        >>> grid = {"spectrum": "ramp", "d": 8, "gamma": [0.5, 1.0]}
        >>> sweep = sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 1, "points": 3})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = sgdsweep.run(sweep, directory, workers=1)
        ...     print(sgdsweep.open(directory).gamma.values)
        [0.5 1. ]
    """
    path = metadata.resolve_store_path(path)
    swap.finish_interrupted_swap(path)
    root = metadata.read_node(path)
    attrs, nodes = metadata.require_store(path, root), metadata.get_consolidated_nodes(root)
    attrs.pop("coordinates", None)
    spec, source = metadata.parse_spec(attrs["spec"]), _VerifyingStore(path)
    source.native_arrays = {
        node
        for node, meta in nodes.items()
        if "shape" in meta and metadata.is_managed_node(node, meta) and has_native_encoding(meta)
    }
    try:
        # A copy may lack consolidated metadata.
        groups = open_groups(source, consolidated=bool(nodes) or not root)
        if not source.native_arrays:
            reject_selection(path, "", groups["/"], spec)
        if "spec" not in groups["/"].attrs:  # xarray replaces them when the user adds a variable
            coords = [n for n, v in groups["/"].items() if metadata.is_coordinate(str(n), v.attrs)]
            groups["/"] = groups["/"].set_coords(coords).assign_attrs(attrs)
        groups["/"] = legacy_formats.add_fallbacks(groups["/"], ["predicted_risk", "prediction"])
        axes = build_axis_coordinates(spec)
        for name in [name for name in groups if metadata.is_managed_node(name[1:], {})]:
            groups[name] = _assign_axes(groups[name], axes)
        tree = ResultTree.from_dict(groups)
    except InputError:
        raise
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged ({error}); `sgdsweep reduce` repairs it") from error
    tree.encoding["source"] = str(path)
    return tree


def _assign_axes(data: xr.Dataset, axes: dict[str, Labelled]) -> xr.Dataset:
    """Assign the coordinates of the spec, which include axes that are newer than the store.

    Labels become objects, since `idxmin` rejects the string dtype that Zarr returns.
    """
    data = data.drop_dims([dim for dim, size in data.sizes.items() if not size])  # of format 1
    coords = {name: axis for name, axis in axes.items() if set(axis.dims) <= set(data.dims)}
    if "process" in data.coords:
        coords["process"] = data["process"].variable.to_base_variable().astype(object)
    return data.assign_coords(coords)


def ensure_tree(store: StoreLike) -> xr.DataTree:
    """Return `store` if it is a tree, and otherwise open it."""
    return store if isinstance(store, xr.DataTree) else open(store)


def get_store_path(store: StoreLike) -> Path:
    """Return the directory of a path or of an opened store."""
    if not isinstance(store, xr.DataTree):
        return metadata.resolve_store_path(store)
    if "source" not in store.encoding:
        raise InputError("give a store's path, or the whole tree that `open` or `run` returned")
    return Path(store.encoding["source"])


def get_modification_stamp(path: Path) -> int:
    """Return a number that changes whenever a chunk is written, which touches its directory."""
    directories = [path, *path.glob("[!.]*/"), *path.glob("[!.]*/*/")]
    return sum(directory.stat().st_mtime_ns for directory in directories)
