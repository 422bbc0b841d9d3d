"""The decimal and thousands marks of a text file, which are the same in all of its cells."""

import re
from typing import NamedTuple

import numpy as np

from sgdsweep.problem.tables.remedies import Remedy, TableError

_CELL_START, _CELL_END = r"""(?<![^\s;|"])[-+]?""", r"""(?![^\s;|"])"""


class NumberFormat(NamedTuple):
    decimal: str = "."
    thousands: str | None = None

    def parse_number(self, text: str) -> complex:
        """Return the value of `text`, or NaN. NumPy's (1+0j) is a number, and (0.5) is not."""
        if self.thousands and re.fullmatch(_build_grouped_pattern(*self), text.lstrip("+-")):
            text = text.replace(self.thousands, "")
        text = text.translate({ord(self.decimal): ".", ord("."): self.decimal, ord("_"): "?"})
        try:
            return complex(text) if text.endswith("j)") else float(text)
        except ValueError:
            return {"true": 1.0, "false": 0.0}.get(text.lower(), np.nan)


def _build_grouped_pattern(decimal: str, thousands: str | None) -> str:
    return rf"[1-9]\d{{0,2}}(?:[{re.escape(thousands or '')}]\d{{3}})+(?:[{decimal}]\d*)?"


def _find_cell(pattern: str, mark: str, text: str) -> str:
    match = re.search(_CELL_START + pattern + _CELL_END, text) if mark in text else None
    return match[0] if match else ""


def detect_number_format(body: str, separator: str) -> NumberFormat:
    """Return the marks that `body` uses. Raises TableError if they are ambiguous."""
    if separator == ",":  # only a quoted number can contain a comma
        has_point = re.search(r"(?m)(?:^|,) *[-+]?\d*\.\d", body)
        body = " ".join(re.findall(r'"([-+\d.,eE]+)"', body)) + (" 0.5" if has_point else "")
    for mark, other in ".,", ",.":
        not_grouped = rf"(?![1-9]\d{{0,2}}[{mark}]\d{{3}}{_CELL_END})"
        if _find_cell(
            rf"{not_grouped}(?:\d+[{other}])*\d*[{mark}]\d+(?:[eE][-+]?\d+)?", mark, body
        ):
            has_groups = _find_cell(_build_grouped_pattern(mark, other), other, body)
            return NumberFormat(mark, other if has_groups else None)
    for mark, other in ".,", ",.":
        if cell := _find_cell(_build_grouped_pattern(other, mark), mark, body):
            raise TableError(
                f"in {cell}, {mark!r} may separate thousands or decimals",
                Remedy("thousands", mark, "means the first"),
                Remedy("decimal", mark, "means the second"),
            )
    return NumberFormat()
