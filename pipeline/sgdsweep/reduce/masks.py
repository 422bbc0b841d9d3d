"""Which cells and times count. Several reductions have to agree on these."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Floats
from sgdsweep.grid.axes import HORIZON_AXES
from sgdsweep.spec.base import to_list
from sgdsweep.store.metadata import get_horizon_dependent_labels, get_spec

# Above this `compute_feedback`, the risk's tails are so heavy that trials understate the error of
# their mean. An average over many times tolerates half of it, since its interval is narrower.
MAX_FEEDBACK = 0.7


def count_updates(data: xr.Dataset) -> xr.DataArray:
    """Return the number of updates made by each time. It stops growing at the horizon."""
    return xr.DataArray(np.minimum(data.variables["step"], data.variables["last_update"]))


def is_new_update(steps: Floats) -> Bools:
    """Mark the first time of each update k > 0 along the last axis. Log spacing repeats some."""
    is_new: Bools = (np.diff(steps, axis=-1, prepend=0) != 0) & (steps > 0)
    return is_new


def is_in_fit_window(data: xr.Dataset, times: Floats) -> Bools:
    """Mark the `times` within the spec's `fit_window`; all of them if it has none."""
    low, high = get_spec(data).get("fit_window") or (0, np.inf)
    return (times >= low) & (times <= high)


def _match_entries(
    data: xr.Dataset, key: str, predicate: Callable[[Mapping[str, Any]], bool]
) -> xr.DataArray:
    entries = to_list(get_spec(data).get("grid", {}).get(key, []))
    labels = [entry["name"] for entry in entries if predicate(entry)]
    return data[key].isin(labels) if labels else xr.DataArray(False)


def has_kind(data: xr.Dataset, key: str, *kinds: str) -> xr.DataArray:
    """Mark the cells whose entry of the axis `key` has one of `kinds`, whatever its label."""
    return _match_entries(data, key, lambda entry: entry["kind"] in kinds)


def is_sgd(data: xr.Dataset) -> xr.DataArray:
    """Mark the process `sgd`, which alone draws features and noise from the grid's laws."""
    return data.get("process", xr.DataArray("sgd")) == "sgd"


def has_heavy_tails(data: xr.Dataset) -> xr.DataArray:
    """Mark where features or noise have no eighth moment, so that the risk has no fourth."""
    features, noise = (
        _match_entries(data, key, lambda law: law.get("df", np.inf) <= 8)
        for key in ("features", "noise")
    )
    return (features | noise) & is_sgd(data)


def shares_random_matrix(data: xr.Dataset) -> xr.DataArray:
    """Mark the cells whose trials all use one matrix of random features."""
    is_shared = not get_spec(data).get("fresh_problems")
    return has_kind(data, "embedding", "random_features") & is_shared


def depends_on_horizon(data: xr.Dataset) -> xr.DataArray:
    """Mark the cells whose step size, schedule or average suits their horizon alone."""
    spec = get_spec(data)
    mask = xr.DataArray("tuned_fraction" in spec.get("grid", {}))
    for key in (key for key in HORIZON_AXES if spec and key in data.coords):
        mask = mask | data[key].isin(get_horizon_dependent_labels(spec, key))
    return mask


def compute_feedback(relative_std: Floats, mean: Floats, sigma: Floats) -> Floats:
    """Return the risk's relative spread times its share of the loss, which sets the noise."""
    feedback: Floats = relative_std * mean / (mean + sigma**2 / 2)
    return feedback
