"""Which cells of a sweep compete as methods, and on what terms."""

import math

from sgdsweep.grid.axes import METHOD_PARAMETERS, find_dim
from sgdsweep.reduce.declaration import Spec
from sgdsweep.spec.base import to_list

MAX_METHODS = 8  # a further axis joins the comparison only if the product stays within this


def find_method_dims(spec: Spec) -> list[str]:
    """Return the dimensions whose values are compared; each combination is one method.

    Each loss has its own risk, so losses are compared only if the sweep records `distance`.
    """
    sizes = {key: len(to_list(axis)) for key, axis in spec.get("grid", {}).items()}
    dims: list[str] = []
    for key in (find_dim(parameter, sizes) for parameter in METHOD_PARAMETERS):
        if not key or sizes[key] == 1:
            continue
        fits = not dims or math.prod(sizes[dim] for dim in (key, *dims)) <= MAX_METHODS
        if fits and (key != "loss" or "distance" in spec["observables"]):
            dims.insert(0, key)
    return dims


def get_compared_observable(spec: Spec) -> str:
    return "distance" if "loss" in find_method_dims(spec) else "risk"


def get_compared_statistic(spec: Spec) -> str:
    """Return the statistic of the trials that ranks the methods: the one they are tuned for."""
    return "median" if spec["tune"] == "final_median" and spec["trials"] else "mean"


def stops_early(spec: Spec) -> bool:
    """Return whether each method is compared at its best time, as on a training set."""
    return find_dim("samples", spec["grid"]) is not None


def selects_best_d(spec: Spec) -> bool:
    """Return whether each method is compared at its best d, as on a frontier."""
    return spec["time"]["clock"] == "flops" and len(to_list(spec["grid"].get("d"))) >= 4
