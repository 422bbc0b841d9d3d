"""Identify the installed sgdsweep by its version and its source."""

import functools
import hashlib
from pathlib import Path

from sgdsweep import __version__

PACKAGE_DIRECTORY = Path(__file__).parent


@functools.cache
def hash_source_files(*patterns: str) -> str:
    """Return a short hash of the package's files that match the glob `patterns`."""
    files = sorted(
        {file for pattern in patterns for file in PACKAGE_DIRECTORY.glob(pattern)},
        key=Path.as_posix,
    )
    digest = hashlib.sha256()
    for file in files:
        # Editors and file systems leave hidden files beside the source.
        if not any(part.startswith(".") for part in file.relative_to(PACKAGE_DIRECTORY).parts):
            digest.update(file.read_text("utf-8").encode())
    return digest.hexdigest()[:10]


def get_fingerprint() -> str:
    """Return the version with a hash of the source, since two checkouts can share a version."""
    return f"{__version__}+{hash_source_files('**/*.py', '**/variables.toml')}"
