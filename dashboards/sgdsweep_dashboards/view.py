"""A view: a function from selected cells to plots, with its dimensions and options."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, METHOD_PARAMETERS
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.declaration import spans_horizons
from sgdsweep.results.findings import Findings
from sgdsweep.results.labels import find_index, get_coordinate
from sgdsweep.spec.base import suggest_option, to_list, to_plain_value
from sgdsweep.store.metadata import get_spec
from sgdsweep.store.reading import StoreLike, ensure_tree
from sgdsweep_dashboards.notes import list_empty_notes, list_state_notes
from sgdsweep_dashboards.plot import Limits, Page
from sgdsweep_dashboards.rendering import RenderedPage, render_page
from sgdsweep_dashboards.selection import (
    MAX_OVERLAID,
    Selection,
    Settings,
    describe_dimension,
    list_grid_dims,
)
from sgdsweep_dashboards.traces import TracedPage, trace_plots
lazy from sgdsweep_dashboards.notebook import build_layout

LIMIT_KEYS: tuple[str, ...] = ("xlim", "ylim")
# The settings that a click on a control resets, by the key of that control.
DEPENDENT_KEYS = dict.fromkeys(["view", "variable", "x", "y", "observable"], LIMIT_KEYS)
DEPENDENT_KEYS["overlay"] = ("show",)
# By default, the first of these parameters that has several values is overlaid.
_OVERLAY_ORDER = (
    *("optimizer", "average", "features", "schedule", "batch_schedule", *METHOD_PARAMETERS),
    *("samples", "gamma", "process", "d", "batch"),
)


class Option(NamedTuple):
    """A setting of a view: one of `choices`, or else a switch."""

    label: str
    default: bool | str
    choices: tuple[str, ...] = ()
    toggles_layers: bool = False  # whether it is a switch that acts only through `Layer.switch`

    @property
    def values(self) -> dict[str, bool | str]:
        """Its values, by their lower-case text."""
        return {word.lower(): word for word in self.choices} or {"true": True, "false": False}


type Options = Mapping[str, Option]


def _parse_limits(key: str, value: Any) -> Limits:
    try:
        low, high = map(float, value.split(",") if isinstance(value, str) else value)
    except ValueError, TypeError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{key} = {value}: give a low and a high number, such as 1e-4,1")
    return low, high


def draw_along(*parameters: str) -> Callable[[xr.DataTree, Settings], list[str]]:
    """Return the `list_axes` of a view whose plots run along `parameters`."""
    return lambda tree, options: list_grid_dims(tree, *parameters)


def list_axes_but_horizon(tree: xr.DataTree, options: Settings) -> list[str]:
    """Return the axes of a view that runs along the horizons, if there are enough for a fit."""
    return list_grid_dims(tree, *["horizon"] * spans_horizons(tree.sizes))


@dataclass(frozen=True)
class View:
    """A tab of the dashboard and the report, and a function of `sgdsweep_dashboards`."""

    name: str
    build_page: Callable[[Selection], Page]
    # The axes that a reader selects, given the options: all but those that the view draws along.
    list_axes: Callable[[xr.DataTree, Settings], list[str]] = field(default=draw_along())
    # As a function, the choices of one option may depend on the settings of those before it.
    options: Options | Callable[[xr.DataTree, Settings], Options] = frozendict()
    group: str = ""  # the store's group that it shows
    overlay: str = ""  # the parameter that it overlays by default, or "none"
    find_missing: Callable[[xr.DataTree], str | None] = lambda tree: None  # in the sweep, for it
    shows_runs: bool = True  # whether it notes the state of its cells' trials and predictions

    @property
    def title(self) -> str:
        return self.name.capitalize()

    def get_options(self, tree: xr.DataTree, settings: Settings = frozendict()) -> Options:
        return self.options(tree, settings) if callable(self.options) else self.options

    def parse_options(self, tree: xr.DataTree, settings: Settings, strict: bool) -> dict[str, Any]:
        """Return the value of each option. Without `strict`, an unknown value gives the default."""
        values = {}
        for key, option in self.get_options(tree, settings).items():
            text = str(settings.get(key, option.default)).lower()
            if strict and text not in option.values:
                hint = suggest_option(settings[key], option.values)
                raise InputError(f"{key} = {settings[key]}: {hint:.300}")
            values[key] = option.values.get(text, option.default)
        return values

    def explain_unavailable(self, tree: xr.DataTree) -> str | None:
        """Return why this view does not apply to `tree`, or None if it does."""
        missing = self.group and REDUCTIONS[self.group].get_missing_requirement(get_spec(tree))
        if missing := missing or self.find_missing(tree):
            return f"The {self.name} view needs a sweep with {missing}."
        if self.group not in ("", *tree.children):
            return f"This store has no {self.group} yet; `sgdsweep reduce` adds it."
        return None

    def list_caveats(self, findings: Findings) -> list[str]:
        """Return the caveats of this view's group. Those without one are about the risk curves."""
        group = self.group or self.name
        return [caveat.text for caveat in findings.caveats if (caveat.group or "risk") == group]

    def list_stale_keys(self, tree: xr.DataTree, previous: View | None) -> list[str]:
        """Return the settings that do not carry over from the tab of `previous` to this view."""
        options, old = self.get_options(tree), previous.get_options(tree) if previous else {}
        is_reset = previous is not self and (self.overlay or (previous and previous.overlay))
        keys = [key for key, option in old.items() if option != options.get(key)]
        return [*keys, "overlay", "show"] if is_reset else keys

    def rank_overlays(self, tree: xr.DataTree, dims: list[str]) -> list[str]:
        """Return those of `dims` that may be overlaid by default, the most informative first."""
        order = [self.overlay, *_OVERLAY_ORDER]

        def get_rank(dim: str) -> int:
            parameter = AXES[dim].parameter if dim in AXES else dim
            return order.index(parameter) if parameter in order else len(order)

        varied = (dim for dim in dims if get_coordinate(tree, dim).size > 1)
        return [] if self.overlay == "none" else sorted(varied, key=get_rank)

    def select(self, tree: xr.DataTree, settings: Settings, *, strict: bool = True) -> Selection:
        """Resolve `settings`, and fill in defaults.

        A key or value that the view or the store does not have raises InputError. Without
        `strict`, as after a click that leads to another view or store, it is ignored.
        """
        if reason := self.explain_unavailable(tree):
            raise InputError(reason)
        given = {key: to_plain_value(value) for key, value in settings.items()}
        checked = contextlib.suppress(*() if strict else [InputError])
        options = self.parse_options(tree, given, strict)
        axes = self.list_axes(tree, options)
        scalars = [key for key in axes if not get_coordinate(tree, key).ndim]
        dims = {key: describe_dimension(tree, key) for key in axes if key not in scalars}
        known = [*dims, *options, "overlay", "show", *LIMIT_KEYS]
        for key in given.keys() - known if strict else ():
            if key not in scalars:
                hint = suggest_option(key, known)
                raise InputError(f"the {self.name} view has no {key!r}; {hint}")
            if key != "horizon":  # a single horizon grows with time.stop, and keeps its cells
                find_index(tree, key, given[key])
        overlay, shown = self._choose_overlay(tree, list(dims), given, strict)
        index, members = {dim: dims[dim].default_index for dim in dims if dim != overlay}, set()
        for dim in index.keys() & given.keys():
            with checked:
                index[dim] = find_index(tree, dim, given[dim])
        if overlay:
            for value in [] if shown is None else to_list(shown):
                with checked:
                    members.add(find_index(tree, overlay, value))
            members = members or set(dims[overlay].default_members)
        if len(members) > MAX_OVERLAID:
            raise InputError(f"at most {MAX_OVERLAID} values can be overlaid; show fewer")
        limits = {key: _parse_limits(key, given[key]) for key in LIMIT_KEYS if given.get(key)}
        return Selection(tree, options, dims, index, overlay, sorted(members), limits, scalars)

    def _choose_overlay(
        self, tree: xr.DataTree, dims: list[str], given: Settings, strict: bool
    ) -> tuple[str | None, Any]:
        """Return the overlaid dimension, and the values given for it; None where there is none."""
        defaults = self.rank_overlays(tree, [dim for dim in dims if dim not in given or not strict])
        listed = [dim for dim in dims if isinstance(given.get(dim), list)]
        default = next(iter([*listed, *defaults]), None)
        overlay, shown = given.get("overlay", default), given.get("show")
        for dim in listed:
            if dim != overlay:
                raise InputError(f"only the overlaid dimension takes several values, not {dim}")
            shown = given[dim]
        if overlay in (*dims, "none", None):
            return (overlay if overlay in dims else None), shown
        if strict:
            raise InputError(f"overlay = {overlay}: {suggest_option(overlay, [*dims, 'none'])}")
        return default, None

    def trace(self, selection: Selection) -> TracedPage:
        """Return the geometry and the notes of every cell that `selection` reads."""
        with np.errstate(all="ignore"):  # +inf and NaN are values here
            page = self.build_page(selection)
            plots = list(trace_plots(page.plots))
        state_notes = list_state_notes(selection) if self.shows_runs else []
        return TracedPage(plots, [*page.notes, *state_notes, *list_empty_notes(selection, plots)])

    def render(self, store: StoreLike, settings: Settings, *, strict: bool = True) -> RenderedPage:
        """Return the page for `settings`, ready to be drawn."""
        selection = self.select(ensure_tree(store), settings, strict=strict)
        return render_page(self.trace(selection), selection)

    def __call__(self, store: StoreLike, **settings: Any) -> Any:
        """Draw this view of a store.

        Args:
            store: A store's path, or what `sgdsweep.open` returned.
            **settings: A value or a list of values along a dimension, one of the view's options,
                `overlay`, `show`, `xlim` or `ylim`.

        Returns:
            A HoloViews layout, which a notebook displays and `export` and `draw_panel` take.

        Raises:
            InputError: If the view does not apply to the store, or a setting is unknown.

        >>> import sgdsweep, sgdsweep_dashboards as views
        >>> grid = {"spectrum": "isotropic", "d": [8, 16], "gamma": 1}
        >>> tree = sgdsweep.run(sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 2}), "a.zarr")
        >>> type(views.risk(tree, d=[8, 16], log_y=False)).__name__
        'Layout'
        """
        return build_layout(self.render(store, settings))
