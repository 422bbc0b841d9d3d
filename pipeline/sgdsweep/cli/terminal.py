"""Print and format text for the terminal."""

import shlex
from pathlib import Path

from sgdsweep.results.text import format_number


def print_lines(*lines: object) -> None:
    """Print each of `lines` at once, also into a pipe."""
    for line in lines:
        print(line, flush=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it has at least two."""
    for unit, size in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{seconds:.1f} s"


def format_path(path: Path) -> str:
    """Return `path` as it would be typed in a shell in the working directory."""
    cwd = Path.cwd()
    return shlex.quote(str(path.relative_to(cwd) if path.is_relative_to(cwd) else path))
