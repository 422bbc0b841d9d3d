"""An interprocess lock that a killed holder cannot leave behind.

A holder takes both an flock and a lease. The flock stays held while its process is suspended. The
lease excludes a process for which flock fails, as it may on a network file system. Another process
can take over the lease of a suspended holder, so a writer calls `require_lease` before each write.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from sgdsweep.errors import RunError

# The holder refreshes its lease. Another process takes it over at once if the holder has died on
# the same machine, and otherwise after it has not been refreshed for this long.
LEASE_SECONDS = 10.0

_lease_contents: dict[Path, bytes] = {}  # by lock file, for each lock that this process holds


class LockBusyError(Exception):
    """Another holder has the lock."""


@contextlib.contextmanager
def locked(file: Path, *, wait: bool) -> Iterator[None]:
    """Hold the lock `file`, which exists only while it is held.

    Raises:
        LockBusyError: if the lock is held and `wait` is false.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, _acquire_flock(file, wait))
        lease = filelock.SoftFileLease(_get_lease_file(file), lease_duration=LEASE_SECONDS)
        try:
            stack.enter_context(lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS))
        except filelock.Timeout:
            raise LockBusyError from None
        _lease_contents[file] = _get_lease_file(file).read_bytes()  # has a random token
        try:
            yield
        finally:
            # Windows does not delete an open file, and the directory may have moved.
            with contextlib.suppress(OSError):
                if _get_lease_file(file).read_bytes() == _lease_contents[file]:
                    file.unlink()
            del _lease_contents[file]


def require_lease(path: Path) -> None:
    """Raise RunError if this process has lost the lease on a directory that contains `path`.

    This reads the lease file, since a resumed process may write before its heartbeat thread runs.
    """
    for file, content in list(_lease_contents.items()):
        if path.is_relative_to(file.parent):
            with contextlib.suppress(FileNotFoundError):
                if _get_lease_file(file).read_bytes() == content:
                    continue
            cause = "taken over by another run" if file.parent.exists() else "moved or deleted"
            raise RunError(f"{file.parent} was {cause}, so this run stopped writing to it")


def is_held(file: Path) -> bool:
    """Return whether another process holds the lock. Works in a read-only directory too."""
    if file in _lease_contents:
        return False
    with contextlib.suppress(OSError), os.fdopen(_open_lock_file(file), "rb") as opened:
        return not filelock.lock_descriptor(opened.fileno(), blocking=False)
    with contextlib.suppress(OSError):
        return time.time() - _get_lease_file(file).stat().st_mtime < LEASE_SECONDS
    return False


def _open_lock_file(file: Path, flags: int = 0) -> int:
    """Open `file` for writing if permitted, since NFS locks only such files."""
    try:
        return os.open(file, os.O_RDWR | flags, 0o666)
    except PermissionError as error:
        try:
            return os.open(file, os.O_RDONLY)  # another user owns it
        except FileNotFoundError:
            raise error from None


def _acquire_flock(file: Path, wait: bool) -> int:
    """Return a descriptor of `file`, which is locked unless flock is unavailable."""
    while True:
        descriptor = _open_lock_file(file, os.O_CREAT)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # then only the lease excludes other processes
                if not filelock.lock_descriptor(descriptor, blocking=wait):
                    raise LockBusyError
            # The previous holder may have deleted the file since it was opened.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(file.stat(), os.fstat(descriptor)):
                    cleanup.pop_all()
                    return descriptor


def _get_lease_file(file: Path) -> Path:
    return file.with_name(f"{file.name}-lease")
