"""The error for a table that needs a key, and the keys that would skip lines of a text file."""

from typing import Any, NamedTuple

from sgdsweep.problem.spectra import TableSpectrum


class Remedy(NamedTuple):
    """A spec key and value that may resolve an error, and a description of the effect."""

    key: str
    value: Any
    effect: str


class TableError(ValueError):
    """An error with untested `remedies`. `lines` are shown if none of them works."""

    def __init__(self, message: str, *remedies: Remedy, lines: TextLines | None = None) -> None:
        super().__init__(message)
        self.remedies, self.lines = remedies, lines


class AmbiguousHeaderError(TableError):
    def __init__(self, line: str) -> None:
        remedies = (
            Remedy("header", True, "means it is"),
            Remedy("header", False, "means it is data"),
        )
        super().__init__(f"its first row ({line:.40}) may be a header of numbers", *remedies)


class TextLines(NamedTuple):
    """The data lines of a text file, by their line numbers from 1."""

    texts: dict[int, str]
    last_number: int
    spec: TableSpectrum
    has_header: bool = False

    def propose_skipping(self, numbers: list[int], effect: str) -> list[Remedy]:
        """Return the keys that skip the lines `numbers`, or none if those are most of the data."""
        if all(self.texts[number].lstrip().startswith("#") for number in numbers):
            return [Remedy("comment", "#", effect)]
        if 2 * len(numbers) > len(self.texts):
            return []
        if sum(number >= numbers[0] for number in self.texts) == len(numbers):
            return [Remedy("skip_footer", self.last_number - numbers[0] + 1, effect)]
        indices = sorted({*self.spec.skipped_indices, *(number - 1 for number in numbers)})
        remedies = [Remedy("skip_rows", indices, effect)]
        top_count = sum(number <= numbers[-1] for number in self.texts)
        if not self.has_header and top_count < 2 * len(numbers) and indices[-1] < numbers[-1]:
            return [Remedy("skip_rows", numbers[-1], "starts the table below them"), *remedies]
        return remedies
