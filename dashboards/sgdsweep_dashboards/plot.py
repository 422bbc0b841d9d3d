"""What a view returns: layers of labelled arrays, which hold for any selection of cells."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep_dashboards.style import Mark

type Limits = tuple[float, float]


class Layer(NamedTuple):
    """One quantity of a plot. It has a series for each overlaid value that it depends on."""

    name: str
    mark: Mark
    along: tuple[str, ...]  # the dimensions that a series runs over; a line follows the last
    x: Labelled | None  # None for a horizontal line
    y: Labelled | None  # None for a vertical line
    z: Labelled | None = None  # the upper edge of a band or bar, or the value of a mesh
    slope: Labelled | None = None  # the exponent of a power law, which the legend states
    colour: str = ""  # of a layer that is not overlaid
    switch: str = ""  # the option that shows it; "" if it is always shown
    sets_limits: bool = True  # whether the axes make room for it
    in_legend: bool = True
    is_data: bool = True  # False for a guide to the eye, which the CSV leaves out

    @property
    def shape(self) -> str:
        """What draws it: "hline", "vline", "path", or one of "points", "band" and "mesh"."""
        if self.x is None or self.y is None:
            return "hline" if self.x is None else "vline"
        return self.mark if self.mark in ("points", "band", "mesh") else "path"

    @property
    def legend_mode(self) -> str:
        """What has an entry in the legend: each "series", the whole "layer", or "" for neither."""
        if self.slope is not None or self.mark == "mesh":
            return "series"
        return "layer" if self.name and self.in_legend else ""


class Plot(NamedTuple):
    """One pair of axes."""

    title: str
    x_label: str
    y_label: str
    layers: Sequence[Layer]
    log_x: bool = True
    log_y: bool = True
    log_z: bool = False
    # A series that leaves this range of y, as a diverging one does, leaves the limits to the
    # others. Each end is a number or an array over the cells.
    y_bounds: tuple[Any, Any] = (-np.inf, np.inf)
    categories: Sequence[str] = ()  # names for the values 0, 1, ... of a mesh, or else of y
    empty_reason: str = "no value can be drawn on these axes"
    is_stacked: bool = False  # beneath the previous plot, whose x-axis it shares
    is_minor: bool = False  # a low plot without a legend, which accompanies a main one

    @property
    def y_categories(self) -> Sequence[str]:
        return () if self.layers[0].mark == "mesh" else self.categories


class Note(NamedTuple):
    texts: Labelled  # for each cell; "" where there is nothing to say
    hidden_by: str = ""  # a switch that hides it while on


class Page(NamedTuple):
    plots: Sequence[Plot]
    notes: Sequence[Note] = ()


def make_note(mask: Any, text: str | Callable[..., str], *values: Labelled) -> Note:
    """Return a note for the cells in `mask`.

    With `values`, `text` is a format string or a function, which takes each cell's values.
    """
    format_text: Any = text if callable(text) else text.format if values else lambda: text

    def format_cell(applies: bool, *cell_values: Any) -> str:
        return format_text(*cell_values) if applies else ""

    format_cells = np.vectorize(format_cell, otypes=[object])
    return Note(xr.apply_ufunc(format_cells, xr.as_variable(mask), *values))
