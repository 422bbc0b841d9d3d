"""Lock, create, repair, grow or replace a store."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sgdsweep import locks
from sgdsweep.errors import InputError
from sgdsweep.store import copies, files, legacy_formats, metadata, schema, swap
from sgdsweep.store.compatibility import iter_conflicts
from sgdsweep.store.growth import Migration
from sgdsweep.store.layout import StoreLayout
from sgdsweep.store.metadata import NEW, RERUN, Metadata, is_being_replaced, read_store_attrs
from sgdsweep.store.store import Store
from sgdsweep.store.structure import write_structure

# A store is rebuilt unless it agrees with the layout on these attributes.
_LAYOUT_ATTRS = ("sgdsweep_format", "theory_version", "sampler_version", "inputs", "observables")


def find_store(path: Path) -> Store | None:
    """Return the store at `path`, or None if there is none or it is being replaced."""
    path = _find_backup(path) or path
    return Store(path) if read_store_attrs(path) and not is_being_replaced(path) else None


def _find_backup(path: Path) -> Path | None:
    """Return the directory in which a killed sgdsweep 0.1 left the store of `path`, if any."""
    backup = legacy_formats.get_backup_path(path)
    return backup if not read_store_attrs(path) and read_store_attrs(backup) else None


def _is_vacant(path: Path) -> bool:
    """Return whether `path` has nothing of the user's. A mount point may have a lost+found."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    return not path.is_file() and all(
        name.startswith((".sgdsweep-", "lost+found")) for name in names
    )


def check_store(path: Path, layout: StoreLayout, *, overwrite: bool) -> Store | None:
    """Return the store at `path`, if any. Writes nothing.

    Raises:
        InputError: if a run with `layout` would lose the user's files, or results without
            `overwrite`.
    """
    old = find_store(path)
    if old is None:
        if is_being_replaced(path) or _is_vacant(path):
            return None
        raise InputError(
            f"{path} exists and is not an sgdsweep store, so it is never replaced; "
            "choose another --store"
        )
    if not overwrite and (conflicts := list(iter_conflicts(old.attrs, layout.attrs))):
        raise InputError(
            f"{path} holds results that this spec would drop or contradict:\n  "
            + "\n  ".join(conflicts[:10])
            + "\nUndo that, choose another --store, or pass --overwrite to start again."
        )
    user_nodes = [n for n in old.nodes.keys() - old.managed_nodes if files.exists(path / n)]
    if user_nodes and (overwrite or not _has_same_spec(old, layout)):
        raise InputError(
            f"{path / min(user_nodes)} is Zarr data of your own, which cannot change with the "
            "store; move that directory out of it first"
        )
    return old


def _has_same_spec(store: Store, layout: StoreLayout) -> bool:
    """Compare the specs, ignoring the paths of input files and the source text of functions."""
    ignored = dict.fromkeys(["path", "source"])
    old, new = (
        json.loads(json.dumps(spec), object_hook=lambda table: table | ignored)
        for spec in (store.spec, layout.spec)
    )
    return bool(old == new)


@contextlib.contextmanager
def lock_store(path: Path) -> Iterator[None]:
    """Hold the store's lock. Creates its directory, and removes it again if nothing was stored."""
    with contextlib.ExitStack() as stack:
        try:
            for directory in [each for each in (path, *path.parents) if not each.exists()][::-1]:
                directory.mkdir(exist_ok=True)
                stack.callback(files.delete_if_empty, directory)
            stack.enter_context(locks.locked(path / metadata.LOCK, wait=False))
        except locks.LockBusyError:
            raise InputError(f"{path} is in use by another run; wait for it or stop it") from None
        except OSError as error:
            message = f"cannot write to {path}: {error.strerror}; choose another --store"
            raise InputError(message) from None
        yield


def recover_store(path: Path) -> None:
    """Finish a swap that a killed run started. The caller holds the lock."""
    if (backup := _find_backup(path)) and _is_vacant(path):
        backup.replace(path / metadata.MOVING)
    swap.finish_swap(path)


def prepare_store(path: Path, layout: StoreLayout, *, overwrite: bool = False) -> Store:
    """Return a store with `layout` and all reusable results. The caller holds the lock.

    If the stored trials have to be simulated again, the result is a *rerun store* inside the old
    one. The old one stays readable until `commit_store`.
    """
    recover_store(path)
    old = source = check_store(path, layout, overwrite=overwrite)
    if overwrite or not old:
        return _rebuild_store(path, layout, old, None)
    if "trials" in old.parts and not Migration(old, layout).can_reuse("trials"):
        swap.finish_swap(path / RERUN)
        path, source = path / RERUN, find_rerun_store(path, layout)
    if source and _has_layout(source, layout):
        return _repair_metadata(source, layout)
    return _rebuild_store(path, layout, old, source or old)


def find_rerun_store(path: Path, layout: StoreLayout) -> Store | None:
    """Return the unfinished rerun store in `path`, if its trials can be reused for `layout`."""
    rerun = find_store(path / RERUN)
    if not rerun or any(iter_conflicts(rerun.attrs, layout.attrs)):
        return None
    return rerun if Migration(rerun, layout).can_reuse("trials") else None


def delete_rerun_store(store: Store) -> None:
    """Delete any unfinished rerun store inside `store`."""
    files.delete_tree(store.path / RERUN)


def commit_store(store: Store) -> Store:
    """If `store` is a rerun store, swap it in for the old one. Return the store in its place."""
    if store.path.name != RERUN:
        return store
    swap.swap_store(store.path.parent, store.path)
    return Store(store.path.parent)


def _rebuild_store(
    path: Path, layout: StoreLayout, old: Store | None, source: Store | None
) -> Store:
    """Replace `old` by a new store at `path`, with the reusable results of `source`."""
    history = swap.read_chunk_history(old.path) if old else {}
    for node, array in old.arrays.items() if old else ():
        history.setdefault(node, []).append(math.prod(array.chunks))
    files.delete_tree(directory := path / NEW)
    try:
        chunk_shapes = layout.choose_chunk_shapes(history)
        write_structure(directory, layout, chunk_shapes, _read_metadata(old) if old else {})
        files.write(
            directory / schema.BOOKKEEPING / swap.CHUNK_HISTORY, json.dumps(history).encode()
        )
        if source:
            Migration(source, layout).copy_results(Store(directory))
    except BaseException:
        files.delete_tree(directory)
        raise
    swap.swap_store(path, directory)
    return Store(path)


def _has_layout(store: Store, layout: StoreLayout) -> bool:
    """Return whether `store` has exactly `layout`, so that it needs no rebuilding."""
    stored_dims = {node: array.dims for node, array in store.arrays.items()}
    return (
        not store.is_copy
        and _has_same_spec(store, layout)
        and all(store.attrs.get(key) == layout.attrs[key] for key in _LAYOUT_ATTRS)
        and stored_dims == {node: dims for node, _, dims in layout.iter_arrays()}
    )


def _repair_metadata(store: Store, layout: StoreLayout) -> Store:
    """Restore missing metadata and coordinates, and update the text of the spec."""
    if store.is_structure_intact() and store.attrs["spec"] == layout.attrs["spec"]:
        return store
    chunk_shapes = {node: array.chunks for node, array in store.arrays.items()}
    layout = replace(layout, attrs=store.attrs | {"spec": layout.attrs["spec"]})
    write_structure(store.path, layout, chunk_shapes, _read_metadata(store))
    return Store(store.path)


def _read_metadata(store: Store) -> dict[str, Metadata]:
    """Read each node's own zarr.json, which has any attributes that the user has set."""
    nodes = {node: meta for node in store.nodes if (meta := metadata.read_node(store.path / node))}
    for node in store.arrays.keys() & nodes if store.is_copy else ():
        for key in copies.ENCODING:
            nodes[node].get("attributes", {}).pop(key, None)
    return nodes | {"": {"attributes": store.attrs}}
