"""Each cell's resolved parameters, as one xarray.Dataset."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats, Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, REFERENCES
from sgdsweep.grid.sweep import Sweep
from sgdsweep.spec.base import Choice
from sgdsweep.spec.time import CLOCKS

MAX_UPDATES = 10**15
MAX_LEARNING_RATE = 1e40


def get_label(value: Any) -> Any:
    """Return the label of a kind, or a number itself."""
    return value.label if isinstance(value, Choice) else value


def to_coordinate_array(values: Iterable[Any]) -> Any:
    """Return `values` as an array. Strings become objects, which Zarr and xarray both accept."""
    array = np.array(list(values))
    return array.astype(object) if array.dtype.kind == "U" else array


def map_axis(sweep: Sweep, key: str, function: Callable[[Any], Any] = get_label) -> Labelled:
    """Return `function` of each value of the axis `key`."""
    values = to_coordinate_array(map(function, sweep.axes[key]))
    return xr.Variable(key, values) if key in sweep.dims else xr.Variable((), values.reshape(()))


def get_reference_name(sweep: Sweep) -> str | None:
    """Return the element of REFERENCES that the step size is a fraction of, or None."""
    return next(
        (need for key in sweep.axes for need in AXES[key].needs if need in REFERENCES), None
    )


def resolve_parameters(sweep: Sweep, known: Mapping[str, Labelled]) -> xr.Dataset:
    """Return a coordinate for each axis and parameter, along only the dimensions that change it.

    `known` holds what no axis gives: a fitted σ, or the reference γ, which may be NaN.
    """
    variables = {key: map_axis(sweep, key) for key in sweep.axes} | dict(known)
    derived = {AXES[key].parameter: AXES[key] for key in sweep.axes if AXES[key].replaces}

    def resolve_parameter(name: str) -> Labelled:
        if name not in variables:
            axis = derived[name]
            assert axis.resolve
            result = axis.resolve(variables[axis.key], *map(resolve_parameter, axis.needs))
            result = result.transpose(*sweep.dims, missing_dims="ignore")
            variables[name] = result.astype(np.int64) if axis.is_integer else result
        return variables[name]

    for name in derived:
        resolve_parameter(name)
    return xr.Dataset(
        coords={name: variables[name] for name in variables if name not in REFERENCES}
    )


def compute_updates_per_unit(sweep: Sweep, values: Mapping[str, Any]) -> Floats:
    """Return the updates in one unit of the clock. Raises InputError beyond the limits."""
    per_unit: Floats = CLOCKS[sweep.time.clock].updates_per_unit(values).astype(float)
    if (update_count := float(np.fmax.reduce(per_unit, None)) * sweep.time.end) > MAX_UPDATES:
        raise InputError(
            f"time.stop needs {update_count:.2g} updates, over {MAX_UPDATES:.0e}; lower it"
        )
    if (values["gamma"] / values["d"] > MAX_LEARNING_RATE).any():
        raise InputError(f"grid.{sweep.dims[-1]} gives a learning rate over 1e40; lower it")
    return per_unit
