"""Find the table in a text file, and parse it with pandas.

Every line below the header is a row, unless a key of the spec skips it. A line above the header is
skipped only if it cannot be a row.
"""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from sgdsweep.problem.spectra import TableSpectrum
from sgdsweep.problem.tables.columns import MISSING_CATEGORY, MISSING_NUMBER, Columns
from sgdsweep.problem.tables.numbers import NumberFormat, detect_number_format
from sgdsweep.problem.tables.remedies import AmbiguousHeaderError, Remedy, TableError, TextLines

_NAME = re.compile(r"(?!#\S)\W*[^\W\d]")  # unlike 1.5x and #DIV/0!, which are damaged numbers
_NUMBER = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|inf|true|false|\(\S+j\))", re.I)
_MISSING_SPELLINGS = [case(x) for x in MISSING_CATEGORY for case in (str, str.upper, str.title)]
_LAYOUT_LINE_COUNT = 200
_is_number = _NUMBER.fullmatch


def _split_cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Yield the cells of each line, without trailing empty cells."""
    for line in lines:
        text = " ".join(line.split()) if separator == " " else line
        row = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _detect_separator(lines: list[str]) -> str:
    """Return the mark that leaves the fewest numbers unseparated, in the most numeric lines."""

    def score_separator(separator: str) -> tuple[int, int]:
        rows = list(_split_cells(lines, separator))
        words = (re.split(r"\s+|,\s+", cell.strip(",")) for row in rows for cell in row)
        unseparated = sum(len(parts) > 1 and all(map(_is_number, parts)) for parts in words)
        return sum(any(map(_is_number, cells)) for cells in rows), -unseparated

    lower_half = "".join(line.strip(" ") for line in lines[len(lines) // 2 :])
    return max((mark for mark in "\t;|, " if mark in lower_half), key=score_separator, default="\t")


def _join_quoted_lines(lines: dict[int, str], separator: str) -> dict[int, str]:
    """Join the lines that one quoted cell spans."""
    if not any(line.count('"') % 2 for line in lines.values()):
        return lines
    numbers, texts, joined, start = list(lines), list(lines.values()), {}, 0
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for _ in reader:
            joined[numbers[start]] = " ".join(texts[start : reader.line_num])
            start = reader.line_num
    except csv.Error:
        raise ValueError(f"a quote in line {numbers[start]} is not closed") from None
    return joined


def _find_first_row(rows: list[list[str]], width: int, name: str | None) -> int:
    """Return the index of the first data row. `name` is a column name that the header has."""
    lower_half = [cells + [""] * width for cells in rows[len(rows) // 2 :]]
    numeric = [i for i in range(width) if any(_is_number(cells[i]) for cells in lower_half)]
    has_floats, has_header = any("." in cell for cells in lower_half for cell in cells), False
    for index, cells in enumerate(rows):
        counted = [str(i) for i in range(len(cells))]
        if len(cells) > 1 and cells == ["", *counted[:-1]]:
            return index + 1  # pandas' default header, with its index
        if len(cells) > 2 and cells == counted and has_floats:
            return index + 1  # the same without the index
        if name and name.lower() in map(str.lower, cells) and len(cells) < 2 * width + 2:
            return index + 1
        filled = [
            c for i, c in enumerate(cells) if i in numeric and c.lower() not in MISSING_NUMBER
        ]
        number_count = sum(bool(_is_number(cell)) for cell in filled)
        is_damaged = len(cells) == width and numeric and not any(map(_NAME.match, filled))
        has_digits = len(cells) >= width and any(map(_is_number, " ".join(cells).split()))
        is_numeric = number_count and 2 * number_count >= len(filled)
        is_row = is_numeric or (is_damaged and (filled or not name))
        if is_row or (has_header and has_digits and not name):
            return index
        has_header = has_header or len(cells) == width
    raise ValueError("no row is mostly numbers; add the values")


class _Layout(NamedTuple):
    first_row: int
    margin: int  # unnamed leading columns: empty ones, or the row labels that pandas and R write
    width: int
    names: list[str]


def _detect_layout(lines: list[str], separator: str, spec: TableSpectrum) -> _Layout:
    rows, name = list(_split_cells(lines, separator)), next(iter(spec.get_column_names()), None)
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
    # numpy.savetxt writes its header as a comment.
    comments = next((i for i, line in enumerate(lines) if not line.startswith("# ")), 0)
    rows[:comments] = _split_cells((line[2:] for line in lines[:comments]), separator)
    first = comments + _find_first_row(rows[comments:], width, name)
    header = rows[first - 1] if first else []
    is_default = spec.header is None and not header and rows[first:][:1] in ([["0"]], [["0", "1"]])
    if is_default and rows[first + 1 :] and all("." in cell for cell in rows[first + 1]):
        raise AmbiguousHeaderError(lines[first])  # pandas' header of one or two columns
    if 0 < len(header) == width - 1 and rows[first:]:
        labels = [cells[0] for cells in rows[first:]]
        is_counter = labels == [str(i) for i in range(1, len(labels) + 1)]
        is_named = name and (is_counter or not any(map(_is_number, labels)))
        if is_named or lines[first].lstrip().startswith('"'):
            header = ["", *header]  # R's write.table has no name for its row labels
    if spec.header and len(header) < width:
        header, first = rows[first], first + 1
    fits = len(header) == width or (len(header) > width and (separator != " " or spec.header))
    names, body = header if fits and spec.header is not False else [], rows[first:]
    may_be_decimal = all(re.fullmatch(r"(?i)\d+(,\d+(e[-+]?\d+)?)?", ",".join(row)) for row in body)
    is_ambiguous = separator == "," and not spec.separator and len(header) < 2 and may_be_decimal
    if is_ambiguous and any(row[1:] for row in body):
        raise TableError(
            "a comma may be a decimal mark here, or separate two columns",
            Remedy("decimal", ",", "means the first"),
            Remedy("separator", ",", "means the second"),
        )
    margins = [next((i for i, c in enumerate(row) if c), 0) for row in ([names] if names else body)]
    width = len(names) or max([width, *map(len, body if separator != " " else [])])
    return _Layout(first, min(margins, default=0), width, names)


def _select_lines(text: str, spec: TableSpectrum) -> TextLines:
    """Return the lines that are neither empty nor skipped by a key of `spec`."""
    lines = text.replace("−", "-").rstrip(" \t,;|\n").split("\n")
    skipped = {index + 1 for index in spec.skipped_indices}
    stop = len(lines) - (spec.skip_footer or 0)
    selected = {
        number: line
        for number, line in enumerate(lines[: max(stop, 0)], 1)
        if line.lstrip(' \t,;|"')
        and number not in skipped
        and not line.lstrip().startswith(spec.comment or "\n")
    }
    if not selected:
        raise ValueError("the file holds no numbers")
    return TextLines(selected, len(lines), spec)


def _check_widths(lines: TextLines, separator: str, width: int) -> None:
    """Refuse long rows, and short rows between spaces, where a gap would shift later cells."""
    sizes = zip(lines.texts, map(len, _split_cells(lines.texts.values(), separator)), strict=True)
    if odd := {n: size for n, size in sizes if size > width or (size < width and separator == " ")}:
        number, size = next(iter(odd.items()))
        remedies = lines.propose_skipping(list(odd), "leaves out such rows")
        raise TableError(
            f"row {number} has {size} cells, the others {width}", *remedies, lines=lines
        )


def parse_text(text: str, spec: TableSpectrum, separator: str | None = None) -> Columns:
    """Parse delimited `text`. The `separator` is detected unless it is given here or in `spec`."""
    lines = _select_lines(text, spec)
    top = [line for line in lines.texts.values() if not line.startswith("# ")][:_LAYOUT_LINE_COUNT]
    separator = separator or spec.separator or _detect_separator(top)
    separator = "\t" if separator == spec.decimal else separator
    records = _join_quoted_lines(lines.texts, separator)
    top = list(records.values())[:_LAYOUT_LINE_COUNT]
    first_row, margin, width, names = _detect_layout(top, separator, spec)
    lines = lines._replace(texts=dict(list(records.items())[first_row:]), has_header=bool(names))
    if not lines.texts:
        raise ValueError("the file holds no numbers")
    body = "\n".join(line.strip(" ").rstrip(separator + " ") for line in lines.texts.values())
    marks = NumberFormat(spec.decimal or ("," if spec.thousands == "." else "."), spec.thousands)
    marks = marks if spec.decimal or spec.thousands else detect_number_format(body, separator)

    def read_frame(**options: Any) -> pd.DataFrame:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            return pd.read_csv(
                io.BytesIO(body.encode()),
                sep=r"\s+" if separator == " " else separator,
                names=range(width),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                decimal=marks.decimal if separator != marks.decimal else ".",
                keep_default_na=False,
                na_values=_MISSING_SPELLINGS,
                low_memory=False,
                **options,
            )

    def read_verbatim(column: int) -> Any:
        return read_frame(dtype=str, usecols=[margin + column]).iloc[:, 0]

    # pandas would drop thousands marks at any position, so such files are read as text.
    try:
        frame = read_frame(dtype=str if marks.thousands else None)
    except pd.errors.ParserWarning, pd.errors.ParserError:
        _check_widths(lines, separator, width)
        raise
    if separator == " " and frame[width - 1].isna().any():
        _check_widths(lines, separator, width)
    frame = frame.iloc[:, margin:].set_axis(range(width - margin), axis=1)
    frame.index = pd.Index(list(lines.texts))
    return Columns(frame, names[margin:], marks, lines, read_verbatim)
