"""Record which chunks were written together.

A copy taken during a run may pair a new `done` with an older `risk`, although each passes its own
checksum. So once all of a part's chunks for a region are written, a digest of their checksums is
appended to a log.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from sgdsweep.store import files
from sgdsweep.store.chunks import Region, get_region_key
from sgdsweep.store.schema import BOOKKEEPING

FILE_NAME = "checksums.txt"


def compute_digest(part: str, region: Region, checksums: Iterable[bytes]) -> str:
    location = repr((part, get_region_key(region))).encode()
    return hashlib.sha256(location + b"".join(checksums)).hexdigest()[:20]


class DigestLog:
    """The digests of the store at `path`, in memory and in their file."""

    def __init__(self, path: Path) -> None:
        self._file = path / BOOKKEEPING / FILE_NAME
        text = self._file.read_text("ascii", "replace") if files.exists(self._file) else ""
        self.digests = set(text.split())

    def add(self, digest: str) -> None:
        self.digests.add(digest)
        files.append(self._file, f"\n{digest}")

    def retain(self, digests: Iterable[str | None]) -> None:
        """Remove every digest that is not in `digests`."""
        self.digests.intersection_update(digests)
        files.write(self._file, "\n".join(sorted(self.digests)).encode())
