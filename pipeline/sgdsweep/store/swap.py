"""Replace a store by a new one, so that a kill at any moment loses nothing.

The new store is built in a hidden directory of the old one, and then moved up file by file. So the
store may be a mount point or the working directory, and the user's own files in it are untouched.
"""

import contextlib
import json
import shutil
from pathlib import Path

from sgdsweep import locks
from sgdsweep.store import checksums, files, metadata
from sgdsweep.store.metadata import LOCK, MOVING, READY
from sgdsweep.store.schema import BOOKKEEPING

CHUNK_HISTORY = "earlier_chunks.json"
_NODE_FILES = ("zarr.json", files.PARTIAL)
_BOOKKEEPING_FILES = (*_NODE_FILES, checksums.FILE_NAME, CHUNK_HISTORY)


def read_chunk_history(path: Path) -> dict[str, list[int]]:
    """Return, for each array, the element counts of its chunks in the store's previous layouts."""
    try:
        return dict(json.loads((path / BOOKKEEPING / CHUNK_HISTORY).read_bytes()))
    except FileNotFoundError, ValueError:
        return {}


def swap_store(path: Path, new: Path) -> None:
    """Replace any store at `path` by the complete store in its subdirectory `new`."""
    if metadata.read_store_attrs(path):  # the new files reach the disk before the old are deleted
        for entry in new.rglob("*"):
            files.sync(entry)
    files.modify(new, Path.replace, path / READY)
    files.sync(path)
    finish_swap(path)


def finish_swap(path: Path) -> None:
    """Finish replacing the store at `path` by the one staged in its directory READY or MOVING.

    It continues from the step that an interrupt left, and does nothing if no store is staged.
    """
    if files.exists(path / READY):
        _delete_managed_files(path)
        files.modify(path / READY, Path.replace, path / MOVING)
    if files.exists(path / MOVING):
        _move_entries(path / MOVING, path)
        files.modify(path / MOVING, shutil.rmtree)


def finish_interrupted_swap(path: Path) -> None:
    """Let a reader finish the swap of a run that has ended, if it may write to the store."""
    if metadata.is_being_replaced(path) and not locks.is_held(lock := path / LOCK):
        with contextlib.suppress(locks.LockBusyError, OSError), locks.locked(lock, wait=False):
            finish_swap(path)


def _delete_managed_files(path: Path) -> None:
    files.delete(path / "zarr.json")  # first, so that no reader opens a mixture of both stores
    for node in sorted(metadata.list_managed_nodes(path), reverse=True):
        names = _BOOKKEEPING_FILES if node == BOOKKEEPING else _NODE_FILES
        # The metadata is deleted last, since it may be all that marks the node as managed.
        for file in sorted((path / node).iterdir(), key=lambda file: file.name == "zarr.json"):
            if file.is_file() and (file.name in names or metadata.is_chunk(file.name)):
                files.delete(file)
            elif file.name == "c":  # the directory of a copy's chunks
                files.modify(file, shutil.rmtree)
        files.delete_if_empty(path / node)


def _move_entries(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == "zarr.json"):
        if (target / entry.name).is_dir():
            _move_entries(entry, target / entry.name)
        else:
            files.modify(entry, Path.replace, target / entry.name)
