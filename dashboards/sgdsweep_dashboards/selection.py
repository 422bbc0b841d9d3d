"""Which cells a page shows: one value along most dimensions, and a few along the overlaid one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xarray as xr

from sgdsweep.arrays import Labelled, subsample_indices
from sgdsweep.grid.axes import AXES, find_dim, get_symbol
from sgdsweep.results.fits import ABSENT, read_variable
from sgdsweep.results.labels import get_coordinate, list_labels
from sgdsweep.results.text import format_distinct
from sgdsweep.store.metadata import get_labels, get_risk_name, get_spec
from sgdsweep.store.schema import get_observables
from sgdsweep_dashboards.plot import Limits
from sgdsweep_dashboards.style import Mark, assign_colours, typeset_numbers

MAX_OVERLAID = 24
type Settings = Mapping[str, Any]  # values along dimensions, options, `overlay`, `show` and limits


class Dimension(NamedTuple):
    """How a dimension appears in selectors and legends. Each list has an entry for each value."""

    title: str
    labels: list[str]  # in a URL
    short_names: list[str]  # in a selector
    names: list[str]  # in a legend
    colours: list[str]  # a value keeps its colour, whichever others are shown
    default_index: int
    default_members: list[int]  # the indices that are shown if it is overlaid


def describe_dimension(tree: xr.DataTree, dim: str) -> Dimension:
    coordinate = get_coordinate(tree, dim)
    values, is_numeric = coordinate.values.tolist(), coordinate.dtype.kind in "if"
    short_names = typeset_numbers(values) if is_numeric else format_distinct(values)
    names = [f"{get_symbol(dim)} = " * is_numeric + name for name in short_names]
    title, labels = coordinate.attrs.get("long_name", dim), list_labels(tree, dim)
    defaults = _find_default(dim, values), subsample_indices(len(values), MAX_OVERLAID).tolist()
    return Dimension(title, labels, short_names, names, assign_colours(values), *defaults)


def _find_default(dim: str, values: list[Any]) -> int:
    """Return the index of the largest d, the last time, a middle step size, or the default."""
    if dim in ("d", "horizon", "t"):
        return len(values) - 1
    if find_dim("gamma", [dim]):
        return (len(values) - 1) // 2
    return values.index(AXES[dim].default) if dim in AXES and AXES[dim].default in values else 0


def list_grid_dims(tree: xr.DataTree, *drawn: str) -> list[str]:
    """Return the grid's axes and `process`, except for the `drawn` parameters."""
    grid = get_spec(tree)["grid"]
    return [*(key for key in AXES if key in grid and AXES[key].parameter not in drawn), "process"]


@dataclass
class Selection:
    """The cells and options of a page, through which its view reads the store.

    One of `dimensions` that is neither in `index` nor the `overlay` is read whole, for a report.
    """

    tree: xr.DataTree
    options: dict[str, Any]
    dimensions: dict[str, Dimension]  # those that can be selected
    index: dict[str, int]
    overlay: str | None = None
    members: list[int] = field(default_factory=list)  # the indices shown along `overlay`
    limits: dict[str, Limits] = field(default_factory=dict)  # xlim and ylim of the main plot
    scalar_axes: list[str] = field(default_factory=list)  # they may grow into dimensions
    cache: dict[str, Labelled] = field(default_factory=dict)

    def read(self, path: str, whole: Collection[str] = (), **indexers: Any) -> Labelled:
        """Read the selected cells of a variable or coordinate; NaN if the store has none.

        Args:
            path: Its path in the store, such as "bands/risk_median".
            whole: Dimensions to read whole, whatever is selected along them.
            **indexers: Further indices by dimension, such as `t=-1`.
        """
        index = self.index | ({self.overlay: self.members} if self.overlay else {})
        index = {dim: at for dim, at in index.items() if dim not in whole} | indexers
        if (key := f"{path} {index}") not in self.cache:
            variable = read_variable(self.tree, path).to_base_variable()
            self.cache[key] = variable.isel(index, missing_dims="ignore").compute()
        return self.cache[key]

    def has(self, path: str) -> bool:
        return read_variable(self.tree, path) is not ABSENT

    def get_long_name(self, path: str) -> str:
        return str(read_variable(self.tree, path).attrs.get("long_name", path))

    def get_dim(self, parameter: str) -> str:
        """Return the dimension that sets `parameter`, such as `tuned_fraction` for "gamma"."""
        return find_dim(parameter, self.tree.sizes) or parameter

    def get_observable_label(self, name: str) -> str:
        long_name = get_observables(self.tree.attrs)[name].long_name
        return self.risk_name if name == "risk" else long_name

    @property
    def has_trials(self) -> bool:
        return "risk" in self.tree

    @property
    def theory_mark(self) -> Mark:
        """The mark of a prediction, which without trials is the main curve."""
        return "dotted" if self.has_trials else "line"

    @property
    def risk_name(self) -> str:
        return get_risk_name(self.tree.attrs)

    @property
    def spec(self) -> dict[str, Any]:
        return get_spec(self.tree)

    @property
    def caption(self) -> str:
        """The selected values. It names the process as such, since an optimizer is sgd too."""
        return ", ".join(
            "process " * (dim == "process") + self.dimensions[dim].names[index]
            for dim, index in self.index.items()
        )

    def get_settings(self) -> dict[str, Any]:
        """Return every setting as text, so that a link keeps its cells when the sweep grows."""
        settings: dict[str, Any] = {d: self.dimensions[d].labels[i] for d, i in self.index.items()}
        for key in self.scalar_axes:
            if get_labels(self.spec["grid"][key]) != [AXES[key].default]:
                settings[key] = list_labels(self.tree, key)[0]
        settings["overlay"] = self.overlay or "none"
        settings["show"] = [self.dimensions[settings["overlay"]].labels[i] for i in self.members]
        for key, value in self.options.items():
            settings[key] = str(value).lower() if isinstance(value, bool) else value
        return settings | {key: f"{low!r},{high!r}" for key, (low, high) in self.limits.items()}
