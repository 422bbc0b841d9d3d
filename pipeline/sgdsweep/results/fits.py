"""Each fit of a store beside its prediction, as a record, as text and as a table."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.bootstrap import MIN_TRIALS_FOR_INTERVAL
from sgdsweep.reduce.declaration import Fit, Spec
from sgdsweep.reduce.estimates import REASON_CODES
from sgdsweep.results.labels import list_kinds
from sgdsweep.results.reasons import combine_codes, explain_missing_fit
from sgdsweep.results.text import format_estimate, format_number

ABSENT = xr.Variable((), np.nan)  # in place of a variable that a store does not have
_DECIMALS = 9  # beyond them a predicted exponent is rounding error, as on a flat curve
_explain = np.vectorize(
    lambda is_missing, *codes: explain_missing_fit(*codes) if is_missing else "", otypes=[object]
)


class FitResult(NamedTuple):
    """One cell's fit. Whatever it lacks is NaN, and each reason is "" beside a value."""

    measured: float
    low: float
    high: float
    predicted: float
    reason: str  # why there is no measured value or, without trials, no predicted one
    predicted_reason: str
    prefactor: float  # of a power law
    predicted_prefactor: float
    end_slope: float  # of a curve that bends, and so has no exponent
    predicted_end_slope: float


def read_variable(tree: xr.DataTree, path: str) -> Labelled:
    """Return the variable at `path` without reading it; `ABSENT` if the store has none."""
    group, _, name = path.rpartition("/")
    node = tree.children.get(group) if group else tree
    return ABSENT if node is None else node.variables.get(name, ABSENT)


def read_fit(
    read: Callable[[str], Labelled], group: str, fit: Fit, has_trials: bool
) -> dict[str, Labelled]:
    """Return the fields of `FitResult` as arrays, given a function that reads a path."""
    names = {"": fit.measured if has_trials else "", "predicted_": fit.predicted}
    arrays = {key: read(f"{group}/{names['']}_{key}") for key in ("low", "high")}
    for prefix, name in names.items():
        value, reason = (read(f"{group}/{name}{suffix}").compute() for suffix in ("", "_reason"))
        codes = combine_codes(read("prediction").compute(), value.dims)
        stem = f"{group}/{name.removesuffix('exponent')}"
        intercept, slope = (read(stem + suffix).compute() for suffix in ("intercept", "end_slope"))
        arrays |= {
            "predicted" if prefix else "measured": value,
            f"{prefix}reason": xr.apply_ufunc(_explain, value.isnull() & bool(name), reason, codes),
            f"{prefix}prefactor": xr.apply_ufunc(np.exp, intercept),
            f"{prefix}end_slope": slope.where(reason == REASON_CODES["not_a_power_law"]),
        }
    arrays["predicted"] = arrays["predicted"].round(_DECIMALS) + 0.0  # the sum turns −0 into 0
    if not has_trials:
        arrays["reason"] = arrays["predicted_reason"]
    return {field: arrays[field].compute() for field in FitResult._fields}


def explain_missing_interval(spec: Spec, group: str, fit: Fit) -> str:
    """Return why a measured fit of `group` has no interval."""
    trial_count = spec["trials"] // (2 if fit.measured.startswith("sampling_gap") else 1)
    if trial_count < MIN_TRIALS_FOR_INTERVAL:
        return "too few trials"
    is_shared = "random_features" in list_kinds(spec, "embedding") and not spec["fresh_problems"]
    if is_shared and "d" in REDUCTIONS[group].get_reduced_dims(spec, {"d": 1}):
        return "the trials share one random matrix; set fresh_problems = true"
    return "the risk has heavy tails, or trials diverged"


def _format_pair(measured: float, predicted: float, theory: str) -> str:
    """Return "3.1 (exact mean 3)", or whichever of the two is not NaN."""
    prediction = "" if np.isnan(predicted) else f"{theory} {format_number(predicted)}"
    if np.isnan(measured):
        return prediction
    return format_number(measured) + (prediction and f" ({prediction})")


def format_fit(result: FitResult, fit: Fit, theory: str, interval_reason: str) -> str:
    """Return a fit as one sentence. `theory` is the title of its prediction."""
    parts = [f"no value, as {result.reason}"] * bool(result.reason)
    if not np.isnan(result.measured):
        parts.append(format_estimate(result.measured, result.low, result.high))
        parts[-1] += f" (no interval: {interval_reason})" * math.isnan(result.low)
    if not np.isnan(result.predicted):
        parts.append(f"{theory} {format_number(result.predicted)}")
    elif result.predicted_reason not in ("", result.reason):
        parts.append(f"no prediction, as {result.predicted_reason}")
    prefactor = _format_pair(result.prefactor, result.predicted_prefactor, theory)
    if prefactor and fit.reports_prefactor:
        parts.append(f"prefactor {prefactor}")
    if slope := _format_pair(result.end_slope, result.predicted_end_slope, theory):
        parts.append(f"local slope at the end {slope}")
    return f"{fit.title}: {'; '.join(parts)}."


def tabulate_fits(tree: xr.DataTree) -> pd.DataFrame:
    """Return a row for each fit and cell, with the fields of `FitResult`."""
    frames = [
        _tabulate_fit(tree, group, fit)
        for group, reduction in REDUCTIONS.items()
        for fit in reduction.fits
        if group in tree.children and fit.predicted in tree[group]
    ]
    columns = ["group", "title", "variable", "cell", *FitResult._fields]
    return pd.concat(frames or [pd.DataFrame()], ignore_index=True).reindex(columns=columns)


def _tabulate_fit(tree: xr.DataTree, group: str, fit: Fit) -> pd.DataFrame:
    read = functools.partial(read_variable, tree)
    arrays = read_fit(read, group, fit, fit.measured in tree[group])
    sizes = dict(arrays["predicted"].transpose("process", ..., missing_dims="ignore").sizes)
    dims = [str(dim) for dim, size in sizes.items() if size > 1]
    labels = pd.MultiIndex.from_product([tree[dim].values for dim in dims]) if dims else [()]
    columns = {field: array.set_dims(sizes).values.ravel() for field, array in arrays.items()}
    cells = [dict(zip(dims, cell, strict=True)) for cell in labels]
    names = {"group": group, "title": fit.title, "variable": fit.measured, "cell": cells}
    return pd.DataFrame(columns | names)
