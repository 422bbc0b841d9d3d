"""Explore: any variable against one dimension or parameter, or as colours against two."""

from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.results.fits import read_variable
from sgdsweep.results.labels import get_coordinate
from sgdsweep_dashboards.plot import Layer, Page, Plot, make_note
from sgdsweep_dashboards.selection import Selection, Settings, list_grid_dims
from sgdsweep_dashboards.view import Option, View

_MIN_LOG_RATIO = 30  # of the largest to the smallest value, from which an axis is logarithmic
_SCALES = ("auto", "true", "false")
_SCALE_OPTIONS = {f"log_{n}": Option(f"log {n}", "auto", _SCALES) for n in ("x", "y", "colour")}


def _find_numeric_coordinates(tree: xr.DataTree, path: str) -> dict[str, Any]:
    """Return the coordinates that the variable at `path` can be drawn against."""
    dims, group = tree[path].dims, tree[path.rpartition("/")[0] or "/"].to_dataset()
    coordinates = {
        str(name): values
        for name, values in group.coords.items()
        if values.ndim and values.dtype.kind in "if" and values.dims[-1] in dims
    }
    return {name: values for name, values in coordinates.items() if values.size > 1} or coordinates


def _get_options(tree: xr.DataTree, settings: Settings) -> dict[str, Option]:
    """Return options that each offer only what goes with the one before."""

    def get_choice(key: str, option: Option) -> str:
        return str(option.values.get(str(settings.get(key)).lower(), option.default))

    paths = [
        f"{node.path}/{name}".lstrip("/")
        for node in tree.subtree
        for name, values in node.data_vars.variables.items()
        if any(node.coords.variables[d].dtype.kind in "if" for d in values.dims if d in node.coords)
    ]
    default = "bands/risk_median" if "bands" in tree.children else "predicted_risk"
    variable = Option("variable", default, tuple(paths))
    coordinates = _find_numeric_coordinates(tree, get_choice("variable", variable))
    default = next(name for name in ("d", "t", *coordinates) if name in coordinates)
    x = Option("against", default, tuple(coordinates))
    dims = coordinates[get_choice("x", x)].dims
    others = [n for n, c in coordinates.items() if len(dims) == c.ndim == 1 and c.dims != dims]
    y = Option("and against", "none", ("none", *others))
    return {"variable": variable, "x": x, "y": y, **_SCALE_OPTIONS}


def _list_drawn_dims(tree: xr.DataTree, options: Settings) -> tuple[str, ...]:
    """A parameter that varies along several dimensions is drawn along the last."""
    names = [options[key] for key in ("x", "y") if options[key] != "none"]
    return tuple(str(get_coordinate(tree, name).dims[-1]) for name in names)


def _list_axes(tree: xr.DataTree, options: Settings) -> list[str]:
    dims = *tree[options["variable"]].dims, *get_coordinate(tree, options["x"]).dims
    scalars = [key for key in list_grid_dims(tree) if key not in tree.sizes]
    labelled = {name for node in tree.subtree for name in node.coords}
    axes = dict.fromkeys(str(key) for key in (*dims, *scalars) if key in labelled)
    return [key for key in axes if key not in _list_drawn_dims(tree, options)]


def _is_log(scale: str, array: Labelled) -> bool:
    """Return whether `array` gets a logarithmic axis under `scale`, which is one of `_SCALES`."""
    finite = array.values[np.isfinite(array.values)]
    spans_decades = finite.size and finite.max() > _MIN_LOG_RATIO * finite.min() > 0
    return bool(spans_decades) if scale == "auto" else scale == "true"


def _build_page(data: Selection) -> Page:
    options, along = data.options, _list_drawn_dims(data.tree, data.options)
    path, names = options["variable"], [options[key] for key in "xy"[: len(along)]]
    paths = [name if data.has(name) else f"{path.rpartition('/')[0]}/{name}" for name in names]
    axes, labels = list(map(data.read, paths)), list(map(data.get_long_name, paths))
    values, label = data.read(path).astype(float), data.get_long_name(path)
    label += " (value)" * (label in labels)
    if categories := read_variable(data.tree, path).attrs.get("flag_meanings", "").split():
        values = values.where(values >= 0)  # −1 is unfinished
    arrays, labels = list[Any]([*axes, values]), [*labels, label]
    keys = zip(_SCALE_OPTIONS, arrays, strict=False)
    logs: list[Any] = [_is_log(options[key], array) for key, array in keys]
    logs[-1] &= not categories
    layers = [Layer(label, "points" if len(along) == 1 else "mesh", along, *arrays)]
    if len(along) == 1:
        layers.insert(0, layers[0]._replace(name="", mark="faint", is_data=False))
    notes = []
    for name, array in zip(labels, arrays, strict=True):
        is_infinite = (array == np.inf).any([dim for dim in along if dim in array.dims])
        outcome = "grey" if array is values and len(along) > 1 else "left out"
        notes.append(make_note(is_infinite, f"Points at which the {name} is ∞ are {outcome}."))
    is_undefined = values.isnull().all([dim for dim in along if dim in values.dims])
    notes.append(make_note(is_undefined, f"{path} has no value in these cells."))
    plot = Plot(path, labels[0], labels[1], layers, *logs)
    return Page([plot._replace(categories=categories)], notes)


explore = View("explore", _build_page, _list_axes, _get_options)
