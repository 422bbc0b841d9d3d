"""The risk of each method, such as an optimizer or a schedule, relative to the best one's."""

import math
from typing import Any

import numpy as np
import xarray as xr
lazy from scipy.stats import ttest_rel

from sgdsweep.arrays import Bools, Floats
from sgdsweep.grid.axes import find_dim
from sgdsweep.reduce import bootstrap
from sgdsweep.reduce.competitors import (
    find_method_dims,
    get_compared_observable,
    get_compared_statistic,
    selects_best_d,
    stops_early,
)
from sgdsweep.reduce.declaration import Requirement, Results, Sizes, Spec, reduction
from sgdsweep.reduce.estimates import pack_estimate
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_median
from sgdsweep.store.metadata import get_spec


def _get_reduced_dims(spec: Spec, sizes: Sizes) -> list[str]:
    dims = [*find_method_dims(spec), find_dim("gamma", spec["grid"]), *["d"] * selects_best_d(spec)]
    return [dim for dim in dims if dim and dim in sizes]


@reduction(
    inputs=("risk", "predicted_risk", "distance", "expected_distance", "prediction"),
    requirements=(
        Requirement(
            "two optimizers, schedules or other methods", lambda s: bool(find_method_dims(s))
        ),
    ),
    get_reduced_dims=_get_reduced_dims,
    required_dims=("gamma", "t"),
)
def comparison(data: xr.Dataset) -> Results:
    """Divide each method's final mean risk by that of the best method.

    Exact means have no noise, so they select the best method, step size, time and d wherever every
    method has one. Otherwise the trial means do. If one method is unfinished, all ratios are NaN.
    Under `tune = "final_median"`, the trials' medians take the place of both kinds of mean.

    Args:
        data: A store's root, or a selection of it that keeps the step size, `t` and `trial`.

    Returns:
        The variables of the group `comparison`: at each value of the step-size axis and, with the
        prefix `best_`, with each method at its own best one.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> import sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": 8, "gamma": 1, "schedule": ["constant", "linear"]}
    >>> theory = sgdsweep.predict(sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 20}))
    >>> comparison(theory).predicted_risk_ratio.sel(schedule="linear", process="sgd").item()
    1.0
    """
    spec = get_spec(data)
    name, by_median = get_compared_observable(spec), get_compared_statistic(spec) == "median"
    methods = [dim for dim in find_method_dims(spec) if dim in data.dims]
    dims = [*methods, str(find_dim("gamma", data.dims))]
    # The best d and time are selected within each method and step size.
    inner = ["d"] * ("d" in _get_reduced_dims(spec, data.sizes)) + ["t"]
    times = {"t": slice(None) if stops_early(spec) else slice(-1, None)}
    predicted = data["predicted_risk" if name == "risk" else f"expected_{name}"]

    def compare(rows: Rows) -> dict[str, Any]:
        trials, predicted, codes = rows.risk, rows.predicted_risk, rows.prediction
        row_count, *method_shape, step_count = predicted.shape[: 1 + len(dims)]
        is_exact = (codes == 0).reshape(row_count, -1).all(axis=-1)[:, None, None, None]
        results = {}
        for prefix, steps in ("", [step_count]), ("best_", []):
            shape = row_count, math.prod(method_shape), math.prod(steps), -1
            candidates = trials.reshape(*shape, trials.shape[-1])
            variables = _compare_methods(candidates, predicted.reshape(shape), is_exact, by_median)
            for key, values in variables.items():
                family = "predicted_" * key.startswith("predicted_")
                key = family + prefix + key.removeprefix(family)
                results[key] = values.reshape(row_count, *method_shape, *steps)
        inner_count = math.prod(predicted.shape[1 + len(dims) :])
        for family in "", "predicted_":
            step = results.pop(f"{family}best_index") // inner_count
            results[f"{family}best_at_edge"] = (step_count > 1) & np.isin(step, [0, step_count - 1])
        return results

    curves = {"risk": data[name], "predicted_risk": predicted, "prediction": data.prediction}
    return map_rows(compare, xr.Dataset(curves).isel(times), [*dims, *inner, "trial"])


def compute_p_value(values: Floats, best: Floats) -> Floats:
    """Test whether `values` exceed `best`, by a paired t-test on logarithms along the last axis.

    The p-value is two-sided if they do on average, and otherwise 1. It is 0 if only `values` has a
    diverged trial, and NaN if `best` has one, or if there are too few trials.
    """
    if values.shape[-1] < bootstrap.MIN_TRIALS_FOR_INTERVAL:
        return np.full(values.shape[:-1], np.nan)
    logs = np.broadcast_arrays(*(np.log(each.clip(1e-300)) for each in (values, best)))
    is_finite, is_best_finite = (np.isfinite(each).all(axis=-1) for each in logs)
    # Trials that repeat one number, as those of gd do, differ for certain or not at all.
    gaps = logs[0] - logs[1]
    is_noisy = is_finite & is_best_finite & (np.ptp(gaps, axis=-1) > 1e-9)
    p_value = np.where(is_best_finite, 1.0 * ~(gaps > 1e-9).any(axis=-1), np.nan)
    if is_noisy.any():
        test = ttest_rel(*(each[is_noisy] for each in logs), axis=-1, alternative="greater")
        p_value[is_noisy] = np.minimum(2 * test.pvalue, 1.0)
    return p_value


def _divide(means: Floats, best: Floats) -> Floats:
    """Return `means / best` for shape `(row, method, ...)`; NaN for all methods if one is NaN."""
    ratios = np.where((means == best) & np.isfinite(best), 1.0, means / best)
    return np.where(np.isnan(means).any(axis=1, keepdims=True), np.nan, ratios)


def _compute_bootstrap_p_value(ratios: Floats) -> Floats:
    """Return the two-sided p-value of a ratio above 1, from its replicates along the last axis."""
    p_value = np.minimum(2 * np.mean(~(ratios > 1), axis=-1), 1.0)
    return np.where(np.isnan(ratios).all(axis=-1), np.nan, p_value)


def _compare_methods(
    trials: Floats, predicted: Floats, is_exact: Bools, by_median: bool
) -> dict[str, Any]:
    """Compare along axis 1 of `(row, method, step, candidate)`, each at its best candidate."""
    centres = compute_median(trials) if by_median else trials.mean(axis=-1)
    ranking = np.where(is_exact & (not by_median), predicted, centres)
    index = ranking.argmin(axis=-1)  # a NaN wins
    winner = ranking.min(axis=-1).argmin(axis=1)[:, None, :]
    trials = np.take_along_axis(trials, index[..., None, None], axis=3)[:, :, :, 0]
    centres = np.take_along_axis(centres, index[..., None], axis=3)[..., 0]
    replicates = (bootstrap.resample_medians if by_median else bootstrap.resample_means)(trials)
    ratio, lowest = _divide(centres, np.take_along_axis(centres, winner, 1)), predicted.min(axis=-1)
    ratios = _divide(replicates, np.take_along_axis(replicates, winner[..., None], 1))
    interval = bootstrap.compute_interval(ratios, 0 if by_median else trials.shape[-1])
    if by_median:  # one diverged trial decides a t-test, and hardly moves a median
        p_value = _compute_bootstrap_p_value(ratios)
    else:
        p_value = compute_p_value(trials, np.take_along_axis(trials, winner[..., None], 1))
    return pack_estimate("risk_ratio", ratio, interval) | {
        "risk_ratio_p_value": np.where(np.isnan(ratio), np.nan, p_value),
        "mean_risk": trials.mean(axis=-1),
        "median_risk": compute_median(trials),
        "index": index,
        "predicted_mean_risk": lowest,
        "predicted_risk_ratio": _divide(lowest, lowest.min(axis=1, keepdims=True)),
        "predicted_index": predicted.argmin(axis=-1),
    }
