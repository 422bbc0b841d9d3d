"""Every change to a store's files. Each is atomic, and is made only while the lease is held."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgdsweep.locks import require_lease

PARTIAL = ".sgdsweep-partial"
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 2)


def modify(path: Path, operation: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Call `operation(path, *arguments, **options)` after checking the store's lease.

    A PermissionError is retried, since Windows raises it while a reader has the file open.
    """
    for delay in _RETRY_SECONDS:
        require_lease(path)
        with contextlib.suppress(PermissionError):
            operation(path, *arguments, **options)
            return
        time.sleep(delay)
    require_lease(path)
    operation(path, *arguments, **options)


def exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this raises on an I/O error."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def delete(file: Path) -> None:
    """Delete `file` if it exists."""
    modify(file, Path.unlink, missing_ok=True)


def delete_tree(directory: Path) -> None:
    """Delete as much of `directory` as possible."""
    modify(directory, shutil.rmtree, ignore_errors=True)


def delete_if_empty(directory: Path) -> None:
    """Delete `directory` unless it has entries, which may be the user's."""
    with contextlib.suppress(OSError):
        directory.rmdir()


def append(file: Path, text: str) -> None:
    """Append `text` to `file`."""
    require_lease(file)
    with file.open("a") as stream:
        stream.write(text)


def write(file: Path, *buffers: Any, durable: bool = False) -> None:
    """Replace `file` atomically. With `durable`, it is on the disk when this returns."""
    partial = file.with_name(PARTIAL)
    delete(partial)  # a suspended run may still have it open
    with partial.open("xb") as stream:
        stream.writelines(buffers)
    if durable:
        sync(partial)
    modify(partial, Path.replace, file)
    if durable:
        sync(file.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a directory's entries, are on the disk."""
    is_directory = path.is_dir()
    # Windows and some network file systems cannot sync a directory.
    with contextlib.suppress(OSError) if is_directory else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
