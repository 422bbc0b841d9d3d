"""Read a table, and put a key in an error message only if reading with that key succeeds."""

import itertools
from collections.abc import Callable, Iterator

from sgdsweep.problem.spectra import TableSpectrum
from sgdsweep.problem.tables.columns import Columns
from sgdsweep.problem.tables.formats import parse_table
from sgdsweep.problem.tables.remedies import Remedy, TableError
from sgdsweep.spec.base import format_toml

_MAX_ATTEMPTS = 12  # for one remedy, including the further remedies that it leads to
_SHOWN_LINE_COUNT = 8


def read_table[S: TableSpectrum, T](spec: S, extract: Callable[[Columns, S], T]) -> T:
    """Parse the table of `spec`, and return `extract` of it. Raises ValueError or OSError."""
    parsed: dict[str, Columns] = {}  # the last table, as most remedies do not change the parsing

    def read_with(spec: S) -> T:
        nonlocal parsed
        key = spec.model_dump_json(include=set(TableSpectrum.model_fields))
        parsed = {key: parsed.get(key) or parse_table(spec)}
        return extract(parsed[key], spec)

    def is_usable(spec: S, remedy: Remedy, attempts: Iterator[int]) -> bool:
        if not next(attempts, 0) or getattr(spec, remedy.key) == remedy.value:
            return False
        spec = spec.model_copy(update={remedy.key: remedy.value})
        try:
            read_with(spec)
        except ValueError as error:
            return any(is_usable(spec, each, attempts) for each in getattr(error, "remedies", ()))
        return True

    try:
        return read_with(spec)
    except TableError as error:
        offers = [
            f"{remedy.key} = {format_toml(remedy.value)} {remedy.effect}"
            for remedy in error.remedies
            if is_usable(spec, remedy, itertools.repeat(1, _MAX_ATTEMPTS))
        ]
        message = f"{error}; {', and '.join(offers)}" if offers else str(error)
        if error.lines and not offers:
            lines = itertools.islice(error.lines.texts.items(), _SHOWN_LINE_COUNT)
            message += ". These lines were taken as the first rows:"
            message += "".join(f"\n{number:>6}: {text!r:.80}" for number, text in lines)
        raise ValueError(message) from None
