"""Build a store's coordinates from its resolved spec."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.grid.axes import AXES
from sgdsweep.grid.parameters import to_coordinate_array
from sgdsweep.spec.base import to_list
from sgdsweep.spec.time import CLOCKS, PROBES, Time
from sgdsweep.store.metadata import get_labels
from sgdsweep.store.schema import (
    COORDINATES,
    NAME_ATTR,
    OBSERVABLE_COORDINATES,
    get_parameter_attrs,
)

MAX_STORED_MODES = 1000  # eigenvalues of each spectrum
_COLUMN_KEYS = ("target", "column", "signal_column", "sheet")  # numbers that select input data
# These need the input files or the theory. All other coordinates need only the spec.
DERIVED_COORDINATES = (
    *dict.fromkeys(axis.parameter for axis in AXES.values()),
    "gamma_unit",
    "optimal_factor",
)


def get_grid_dims(spec: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the axes of a resolved spec that are dimensions."""
    return tuple(key for key, axis in spec["grid"].items() if isinstance(axis, list))


def build_axis_coordinates(spec: Mapping[str, Any]) -> dict[str, Labelled]:
    """Return a coordinate for each axis, and AXIS_PARAMETER for each number in its kinds."""
    coords = {}
    for key, axis in spec["grid"].items():
        columns = {key: (get_labels(axis), COORDINATES[key])}
        entries = to_list(axis) if AXES[key].kinds else []
        for name in (name for entry in entries for name in entry if _is_number(entry[name])):
            if f"{key}_{name}" not in columns and not (key == "spectrum" and name in _COLUMN_KEYS):
                values = [float(e[name]) if _is_number(e.get(name)) else np.nan for e in entries]
                columns[f"{key}_{name}"] = values, get_parameter_attrs(key, name)
        dims, index = ((key,), slice(None)) if isinstance(axis, list) else ((), 0)
        for name, (values, attrs) in columns.items():
            coords[name] = xr.Variable(dims, to_coordinate_array(values)[index, ...], attrs)
    return coords


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def build_coordinates(
    spec: Mapping[str, Any], derived: Mapping[str, Labelled]
) -> dict[str, Labelled]:
    """Return a store's coordinates. `derived` has those of DERIVED_COORDINATES."""
    coords = build_axis_coordinates(spec)
    for name in DERIVED_COORDINATES:
        if name in derived and name not in coords:
            coords[name] = xr.Variable(derived[name].dims, derived[name].values, COORDINATES[name])
    indices = {
        "process": to_coordinate_array(spec["processes"]),
        "trial": np.arange(spec["trials"]),
        "t": Time(**spec["time"]).values(),
        "target": np.array(spec["targets"], dtype=float),
        "probe": np.arange(PROBES),
        "q": np.array(spec["quantiles"]),
        "mode": np.arange(min(MAX_STORED_MODES, spec["grid"]["d"][-1])),
    }
    if "optimal_factor" in coords:
        indices["knot"] = np.arange(coords["optimal_factor"].shape[-1])
    coords |= {dim: xr.Variable(dim, values, COORDINATES[dim]) for dim, values in indices.items()}
    coords["t"].attrs["long_name"] = CLOCKS[spec["time"]["clock"]].long_name
    return coords


def build_observable_coordinates(attrs: Mapping[str, Any]) -> dict[str, Labelled]:
    """Return the index along each dimension of the observables of the store with `attrs`."""
    coords = {}
    for name, entry in json.loads(attrs["observables"]).items():
        for axis, (dim, size) in enumerate(entry["sizes"].items()):
            description = OBSERVABLE_COORDINATES.get(dim, f"The index along axis {axis} of {name}.")
            labels = {"long_name": dim.replace("_", " "), "description": description}
            coords[dim] = xr.Variable(dim, np.arange(size), labels | {NAME_ATTR: dim})
    return coords
