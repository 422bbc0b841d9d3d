"""A small table of text that answers one question, and how its rows are chosen."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
lazy from rich.console import Console
lazy from rich.table import Column, Table

from sgdsweep.arrays import subsample_indices
from sgdsweep.grid.axes import get_symbol
from sgdsweep.results.labels import get_coordinate, list_labels
from sgdsweep.results.reasons import TITLES
from sgdsweep.results.text import MISSING, format_distinct

type Index = dict[Any, int]  # by dimension
type GetTexts = Callable[[Index], Mapping[str, str]]  # the texts of one row, by column
_MAX_WIDTH = 120  # characters; wider tables wrap within their columns


class Row(NamedTuple):
    cell: Mapping[str, Any]  # its labels in the store, and any option of the view that shows it
    texts: Mapping[str, str]  # by column


class Answer(NamedTuple):
    """One of the tables that the findings lead with."""

    title: str
    group: str  # whose view shows it; "" for the risk curves
    rows: Sequence[Row]
    total: int  # the number of rows that there could be
    notes: Sequence[str] = ()

    @property
    def heading(self) -> str:
        count = len(self.rows)
        return self.title + f" ({count} of {self.total:,} rows)" * (count < self.total)

    @property
    def columns(self) -> list[str]:
        """The headings of the columns that have a value. A heading may have several lines."""
        names = dict.fromkeys(name for row in self.rows for name in row.texts)
        return [n for n in names if any(row.texts.get(n, MISSING) != MISSING for row in self.rows)]

    def list_texts(self, row: Row) -> list[str]:
        return [row.texts.get(name, MISSING) for name in self.columns]

    def __str__(self) -> str:
        columns = (Column(name, justify="right", overflow="fold") for name in self.columns)
        table, output = Table(*columns, box=None, padding=(0, 0, 0, 2)), io.StringIO()
        for row in self.rows:
            table.add_row(*self.list_texts(row))
        # Labels are the user's text, so nothing in them is markup.
        plain: dict[str, Any] = {"markup": False, "emoji": False, "color_system": None}
        Console(file=output, width=_MAX_WIDTH, force_jupyter=False, **plain).print(table)
        lines = [line.rstrip() for line in output.getvalue().splitlines() if line.strip()]
        return "\n".join([self.heading, *lines, *(f"  {note}" for note in self.notes)])


def find_main_process(tree: xr.DataTree) -> Index:
    """Return the index of the process that the findings are about: sgd, or else the first."""
    processes = list_labels(tree, "process")
    return {"process": processes.index("sgd") if "sgd" in processes else 0}


def select_main_process(tree: xr.DataTree, path: str) -> Any:
    """Return the variable at `path`, or the group before a final slash, for the main process."""
    # `tree[path]` would build a new tree for each variable.
    group, _, name = path.rpartition("/")
    data: Any = tree[f"/{group}"].to_dataset()
    data = data[name] if name else data
    return data.isel(find_main_process(tree), drop=True, missing_dims="ignore")


def get_main_title(tree: xr.DataTree) -> str:
    """Return the name of the main process's predictions, such as "exact mean"."""
    codes = np.unique(select_main_process(tree, "prediction")).tolist()
    return " or ".join(sorted({TITLES[code] for code in codes if code in TITLES})) or "theory"


def sample_indices(sizes: Mapping[Any, int], max_count: int) -> list[Index]:
    """Return at most `max_count` evenly spaced indices into an array of `sizes`.

    If not all fit, they keep to the longest horizon and the largest d, so that they are comparable.
    """
    free, fixed = dict(sizes), {}
    for dim in "horizon", "d":
        count = math.prod(free.values())
        if dim in free and count > max_count and count // free[dim] >= max_count // 2:
            fixed[dim] = free.pop(dim) - 1
    flat = subsample_indices(math.prod(free.values()), max_count)
    indices = (map(int, np.unravel_index(each, tuple(free.values()))) for each in flat)
    return [dict(zip(free, index, strict=True)) | fixed for index in indices]


def read_value(array: Any, index: Index) -> Any:
    """Read `array` at `index`, ignoring the dimensions that it does not have."""
    return xr.as_variable(array).isel(index, missing_dims="ignore").values[()]


def make_row(tree: xr.DataTree, index: Index, texts: Mapping[str, str]) -> Row:
    """Return a row of the labels at `index` along the dimensions that vary, and then `texts`."""
    dims = [dim for dim in tree.sizes if dim in index and (tree.sizes[dim] > 1 or dim == "target")]
    values = {str(dim): get_coordinate(tree, str(dim)).values.tolist() for dim in dims}
    labels = {get_symbol(dim): format_distinct(values[dim])[index[dim]] for dim in values}
    return Row({dim: values[dim][index[dim]] for dim in values}, labels | dict(texts))


def sample_rows(tree: xr.DataTree, array: Any, max_count: int, get_texts: GetTexts) -> list[Row]:
    """Return rows for at most `max_count` of the entries of `array`."""
    return [make_row(tree, at, get_texts(at)) for at in sample_indices(array.sizes, max_count)]
