"""A table's columns as numbers or categories. Every error gives the row and the column."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sgdsweep.arrays import Bools, Floats
from sgdsweep.problem.tables.numbers import NumberFormat
from sgdsweep.problem.tables.remedies import AmbiguousHeaderError, Remedy, TableError, TextLines
from sgdsweep.spec.base import suggest_option

MISSING_CATEGORY = ("", "na", "n/a", "#n/a", "nan", "null")
MISSING_NUMBER = (*MISSING_CATEGORY, "none", "-", "?")
_DEFAULT_FORMAT = NumberFormat()
_IMAGINARY_TOLERANCE = 1e-6  # relative to the largest value, for single-precision eigensolvers
_MIN_COUNTER_ROWS, _MIN_OUTLIER_ROWS = 3, 6
_FORMATTED_NUMBER = r"[-+]?(?:[\d.]*\d,[\d,.]+|[$€£¥] ?[\d,.]+|[\d,.]+ ?[$€£¥%])"


@dataclass
class Columns:
    """A parsed table whose columns have no roles yet."""

    frame: pd.DataFrame  # labelled by column indices from 0, and by line or row numbers from 1
    names: list[str]  # empty without a header
    number_format: NumberFormat = _DEFAULT_FORMAT
    lines: TextLines | None = None
    read_verbatim: Callable[[int], Any] | None = None  # a column as text, before any conversion
    is_sparse: bool = False  # whether an absent column is zero

    def __post_init__(self) -> None:
        self.row_numbers = self.frame.index.to_numpy()  # line numbers, in a text file
        self.row_count, self.count = map(int, self.frame.shape)
        if not self.frame.size:
            raise ValueError("it holds no numbers")
        self._converted: dict[int, tuple[Floats, Bools]] = {}

    def find_index(self, key: str, choice: str | int) -> int:
        """Return the index of the column that the spec's `key` gives by name or by index."""
        if isinstance(choice, int):
            if not -self.count <= choice < self.count:
                raise ValueError(f"{key} = {choice} is not among the {self.count} columns, from 0")
            return choice % self.count
        if not self.names:
            message = f"no header names the {key} {choice!r}; add one, or give an index like -1"
            raise TableError(message, lines=self.lines)
        folded = [i for i, name in enumerate(self.names) if name.lower() == choice.lower()]
        indices = [i for i in folded if self.names[i] == choice] or folded
        if len(indices) > 1:
            raise ValueError(f"{len(indices)} columns are named {choice!r}; give the index of one")
        if not indices:
            suggestion = suggest_option(choice, self.names)
            raise ValueError(f"no column is named {choice!r}; {suggestion:.200}")
        return indices[0]

    def get_key(self, column: int) -> str | int:
        """Return the name of `column` if that is unique, and otherwise its index."""
        name = self.names[column] if self.names else ""
        return name if name and self.names.count(name) == 1 else column

    def get_keys(self, columns: Iterable[int]) -> list[str | int]:
        return list(map(self.get_key, sorted(columns)))

    def align_to(self, training: Columns, required: list[int]) -> Columns:
        """Return this test table with its `required` columns at their indices in `training`."""
        if (self.names, self.count) == (training.names, training.count):
            return self
        if not (self.names and training.names):
            raise ValueError("it needs the header of the training table, or the same columns")
        if self.is_sparse:
            frame = self.frame.set_axis(self.names, axis=1).reindex(columns=training.names)
            frame = frame.fillna(0.0).set_axis(range(training.count), axis=1)
        else:
            indices = {i: self.find_index("column", training.names[i]) for i in required}
            frame = self.frame.iloc[:, [indices.get(i, 0) for i in range(training.count)]]
        return replace(self, frame=frame, names=training.names)

    def get_categories(self, column: int) -> Any:
        """Return the cells as they are written, so that 1.1 and 1.10 differ."""
        frame, read = self.frame, self.read_verbatim
        cells = read(frame.columns[column]) if read else frame.iloc[:, column]
        texts = _strip_cells(cells, MISSING_CATEGORY).reset_index(drop=True)
        return texts if texts.str.isascii().all() else texts.str.normalize("NFC")  # which is slow

    def _parse_column(self, column: int) -> tuple[Floats, Bools]:
        """Return the values, with NaN where missing, and a mask of cells that are not numbers."""
        if column not in self._converted:
            cells, is_invalid = self.frame.iloc[:, column], np.zeros(self.row_count, bool)
            if cells.dtype.kind in "fiub":
                values = cells.to_numpy(float, na_value=np.nan)
            else:
                codes, texts = pd.factorize(_strip_cells(cells, MISSING_NUMBER))
                numbers = np.array([*map(self.number_format.parse_number, texts), np.nan], complex)[
                    codes
                ]
                tolerance = _IMAGINARY_TOLERANCE * np.fmax.reduce(np.abs(numbers))
                is_invalid = (np.isnan(numbers) & (codes >= 0)) | (np.abs(numbers.imag) > tolerance)
                values = numbers.real
            self._converted[column] = values, is_invalid | np.isinf(values)
        return self._converted[column]

    def get_values(self, column: int) -> Floats:
        return self._parse_column(column)[0]

    def get_text_example(self, column: int) -> str:
        """Return the first cell that is not a number, or else the first cell."""
        return str(self.frame.iloc[self._parse_column(column)[1].argmax(), column])

    def is_categorical(self, column: int) -> bool:
        """Return whether `column` holds categories, rather than numbers with some invalid cells."""
        (values, is_invalid), cells = self._parse_column(column), self.frame.iloc[:, column]
        if isinstance(cells.dtype, pd.CategoricalDtype):  # 0/1 and ±1 are numbers in either reading
            distinct = set(values[~np.isnan(values)])
            return bool(is_invalid.any()) or not (distinct <= {0, 1} or distinct <= {-1, 1})
        if is_invalid.sum() <= np.isfinite(values).sum():
            return False
        return not _strip_cells(cells, ()).str.fullmatch(_FORMATTED_NUMBER).any()

    def is_row_counter(self, column: int) -> bool:
        """Return whether `column` holds consecutive integers, or is first and holds rising ones."""
        values = self.get_values(column)
        is_integer = all((np.rint(part) == part).all() for part in (values[:8], values))
        if self.row_count < _MIN_COUNTER_ROWS or not is_integer:
            return False
        if column == 0 and (np.diff(values) > 0).all():
            return True
        return bool(np.ptp(values) + 1 == self.row_count == np.unique(values).size)

    def check_end_rows(self, columns: list[int]) -> None:
        """Refuse a first row that may be a header, or a row at either end that may be a total."""
        if not self.lines or len(columns) < 2:
            return
        spec, values = self.lines.spec, [self.get_values(column) for column in sorted(columns)]
        rows = np.flatnonzero(np.isfinite(values).any(axis=0))  # a footnote must not hide a total
        if rows.size < _MIN_OUTLIER_ROWS:
            return
        values, (first, last) = [v[rows] for v in values], self.row_numbers[rows[[0, -1]]].tolist()
        is_first_outlier = _is_outlier(values, 0)
        if not self.names and spec.header is None and (is_first_outlier or _may_be_header(values)):
            raise AmbiguousHeaderError(self.lines.texts[first])
        outliers = {first: is_first_outlier and self.names, last: _is_outlier(values, -1)}
        for number in (number for number in outliers if outliers[number] and not spec.keep_ends):
            raise TableError(
                f"row {number} is far outside the range of the others, as a total would be",
                *self.lines.propose_skipping([number], "leaves it out"),
                Remedy("keep_ends", True, "keeps it"),
            )

    def locate_cell(self, row: int | np.integer, column: int) -> str:
        name = f" ({self.names[column]!r})" if self.names else ""
        return f"row {self.row_numbers[row]}, column {self.frame.columns[column] + 1}{name}"

    def check_numbers(self, column: int, *remedies: Remedy) -> None:
        """Refuse a cell that is neither a finite number nor missing, with further `remedies`."""
        if not (rows := np.flatnonzero(self._parse_column(column)[1])).size:
            return
        text, numbers = self.get_text_example(column), self.row_numbers[rows].tolist()
        message = f"{self.locate_cell(rows[0], column)} holds {text!r:.40}, not a finite number"
        if (symbols := set(text) & set("$€£¥%")) and any(map(str.isdigit, text)):
            raise TableError(f"{message}; remove the {min(symbols)} signs in the file", *remedies)
        if set(text) <= set("+-.,0123456789"):
            message += " in the file's format (see the keys decimal and thousands)"
        skips = self.lines.propose_skipping(numbers, "leaves out such rows") if self.lines else []
        if self.lines and not self.names and rows.tolist() == [0]:
            skips.insert(0, Remedy("header", True, "takes that row as names"))
        raise TableError(message, *skips, *remedies, lines=self.lines)


def _strip_cells(cells: Any, missing: tuple[str, ...]) -> Any:
    """Return the cells as stripped text, with NaN for those in `missing`."""
    text = cells.astype("str").str.strip()
    return text.mask(text.str.lower().isin(missing))


def _is_outlier(columns: list[Floats], row: int) -> bool:
    """Return whether, in most columns, `row` is far outside the other rows or is their sum."""
    votes = []
    for values in columns:
        value, low, high = values[row], np.fmin.reduce(values[1:-1]), np.fmax.reduce(values[1:-1])
        is_sum = value != 0 and np.isclose(2 * value, np.nansum(values), rtol=1e-3, atol=0)
        votes.append(is_sum or value > high + 2 * (high - low) or value < low - 2 * (high - low))
    return bool(np.mean(votes) > 0.6)


def _may_be_header(columns: list[Floats]) -> bool:
    """Return whether the first row counts the columns, or is sorted integers above fractions."""
    top = np.array([values[0] for values in columns])
    has_fractions = np.mean([(values[1:200] % 1 > 0).mean() > 0.5 for values in columns]) > 0.5
    is_sorted = (top % 1 == 0).all() and abs(np.sign(np.diff(top)).sum()) == top.size - 1
    return top.size > 2 and bool((is_sorted and has_fractions) or (np.diff(top) == 1).all())
