"""How marks, colours and numbers look, in the browser and in images alike."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from bokeh.palettes import Viridis256

from sgdsweep.results.text import format_distinct

type Mark = Literal[
    "line", "thin", "faint", "dashed", "dotted", "dashdot", "dashdotdot", "long_dashes",
    "faint_dashes", "points", "band", "bars", "mesh",
]  # fmt: skip


class Style(NamedTuple):
    width: float = 1.6  # of a line or a point, in pixels
    dashes: tuple[int, ...] = ()  # in pixels
    alpha: float = 1.0


STYLES: dict[Mark, Style] = {
    "line": Style(2.4),
    "thin": Style(1.3),
    "faint": Style(0.8, alpha=0.5),
    "dashed": Style(dashes=(6, 4)),
    "dotted": Style(dashes=(2, 3)),
    "dashdot": Style(dashes=(8, 3, 2, 3)),
    "dashdotdot": Style(dashes=(6, 2, 2, 2, 2, 2)),
    "long_dashes": Style(1.1, (16, 4)),
    "faint_dashes": Style(1.1, (4, 3), 0.7),
    "points": Style(6.7),
    "band": Style(0, alpha=0.2),
    "bars": Style(1.2),
    "mesh": Style(0),
}
# Okabe and Ito's colours, then two of Paul Tol's: all are safe for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#882255")
SHARED_COLOUR = "#222222"  # of a series that is the same for all the overlaid values
LEGEND_COLOUR = "#777777"  # of the legend's entry for a layer that has several colours
INFINITY_COLOUR = "#bbbbbb"  # in a mesh
HEIGHT, MINOR_HEIGHT = 430, 190  # of a plot, in pixels
_LIGHTEST_INDEX = 215  # of Viridis, whose yellow end is too pale on white
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_DECIMAL_RANGE = (1e-3, 1e4)  # an axis whose ticks all lie within has no powers of ten


def assign_colours(values: Sequence[Any]) -> list[str]:
    """Return a colour for each of `values`. Numbers go from dark to light."""
    is_ordered = not isinstance(values[0], str) and len(values) > 2
    if not is_ordered and len(values) <= len(COLOURS):
        return list(COLOURS[: len(values)])
    ranks = np.argsort(np.argsort(values)) if is_ordered else np.arange(len(values))
    return [Viridis256[rank * _LIGHTEST_INDEX // (len(values) - 1)] for rank in ranks]


def typeset_signs(text: str) -> str:
    return text.replace("-", "−").replace("inf", "∞")


def _format_power(value: float, digits: int = 10) -> str:
    """Return "10⁻⁵" or "2.5×10⁻⁵"."""
    if value == 0 or not np.isfinite(value):
        return typeset_signs(f"{value:g}")
    factor, power = f"{value:.{digits - 1}e}".split("e")
    text = f"{float(factor):.{digits}g}×10{str(int(power)).translate(_SUPERSCRIPTS)}"
    return typeset_signs(re.sub(r"^(-?)1×", r"\1", text))


def typeset_numbers(values: Sequence[float]) -> list[str]:
    """Return short but distinct texts: either all decimals, or all powers of ten."""
    texts = format_distinct(values)
    if not any("e" in text for text in texts):
        return list(map(typeset_signs, texts))
    candidates = ([_format_power(value, digits) for value in values] for digits in range(3, 18))
    return next(each for each in candidates if len(set(each)) == len(set(values)))


def format_tick(value: float, ticks: Sequence[float]) -> str:
    """Return the label of the tick at `value`, in a style that suits all the `ticks`."""
    low, high = _DECIMAL_RANGE
    if all(tick == 0 or low <= float(f"{abs(tick):.10g}") <= high for tick in ticks):
        return typeset_signs(f"{value:,.10g}")
    return _format_power(value)


# `format_tick` for Bokeh, which labels its ticks in the browser.
FORMAT_TICK_JS = f"""
const [low, high] = {list(_DECIMAL_RANGE)}, round = (value) => Number(value.toPrecision(10))
let text = round(tick).toLocaleString("en", {{maximumFractionDigits: 12}})
if (tick && ticks.some((t) => t && !(Math.abs(round(t)) >= low && Math.abs(round(t)) <= high))) {{
  const [factor, power] = round(tick).toExponential().replace("+", "").split("e")
  const raised = [...power].map((c) => "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"["-0123456789".indexOf(c)]).join("")
  text = `${{factor}}×10${{raised}}`.replace(/^(-?)1×/, "$1")
}}
return text.replace("-", "−")
"""
