"""Format numbers and labels for people."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sgdsweep.grid.axes import get_symbol

MISSING = "–"
_INTERVAL_DIGITS = 6  # at most; a narrower interval is rounding error


def format_number(value: Any, digits: int = 3) -> str:
    """Return `value` with `digits` significant digits. A label loses its control characters.

    >>> [format_number(value) for value in (0.00001234, 12345.6, float("nan"))]
    ['1.23e-5', '12,346', '–']
    """
    if isinstance(value, str):
        return "".join(letter if letter.isprintable() else "?" for letter in value)
    if np.isnan(value):
        return MISSING
    is_whole = isinstance(value, int | np.integer) or 1000 <= abs(value) < 1e7
    return f"{value:,.0f}" if is_whole else _format_general(value, digits)


def _format_general(value: float, digits: int) -> str:
    """Format as `g` does, with 1e-5 for 1e-05 and 1e8 for 1e+08."""
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def format_distinct(values: Sequence[Any], digits: int = 4, max_digits: int = 17) -> list[str]:
    """Format `values` with `digits` digits, or with up to `max_digits` to keep them distinct."""
    texts = [format_number(value, digits) for value in values]
    while len(set(texts)) < len(set(values)) and digits < max_digits:
        digits += 1
        texts = [v if isinstance(v, str) else _format_general(v, digits) for v in values]
    return texts


def format_interval(low: float, high: float) -> str:
    """Return "low to high", or `MISSING` if either is NaN."""
    if np.isnan(low) or np.isnan(high):
        return MISSING
    return " to ".join(format_distinct([low, high], 3, _INTERVAL_DIGITS))


def format_estimate(value: float, low: float = np.nan, high: float = np.nan) -> str:
    """Return `value` with its 95% interval, if it has one."""
    if np.isnan(low) or np.isnan(high):
        return format_number(value)
    return "{} (95%: {} to {})".format(*format_distinct([value, low, high], 3, _INTERVAL_DIGITS))


def format_ratio(ratio: float) -> str:
    """Return "9.65× below" for a `ratio` of 0.104, and "1.42× above" for 1.42."""
    if ratio >= 1:
        return f"{format_number(ratio)}× above"
    return f"{format_number(1 / ratio if ratio else np.inf)}× below"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_values(values: Sequence[Any], max_count: int = 6) -> str:
    """Return "1, 2 and 4", or the range of more than `max_count` numbers."""
    texts = format_distinct(values)
    if len(texts) > max_count and not isinstance(values[0], str):
        return f"{len(texts):,} values from {texts[0]} to {texts[-1]}"
    return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def format_cell(labels: Mapping[Any, Any]) -> str:
    """Return a cell's labels, by dimension, as "ramp, d=64"."""
    return ", ".join(
        ("" if isinstance(value, str) else f"{get_symbol(key)}=") + format_number(value, 6)
        for key, value in labels.items()
    )


def escape_formula(cell: Any) -> Any:
    """Quote text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
