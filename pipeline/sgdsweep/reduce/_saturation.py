"""The number of updates to reach a target against the batch size, and the knee of that curve."""

from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats
from sgdsweep.crossings import find_crossing_indices, interpolate_crossing
from sgdsweep.grid.axes import find_dim
from sgdsweep.reduce import bootstrap
from sgdsweep.reduce.declaration import (
    THREE_BATCH_SIZES,
    Fit,
    Requirement,
    Results,
    reduce_along,
    reduction,
)
from sgdsweep.reduce.estimates import (
    mask_invalid,
    pack_estimate,
    pack_fit,
    pack_prediction,
    select_reason,
)
from sgdsweep.reduce.knee import fit_knee
from sgdsweep.reduce.masks import MAX_FEEDBACK, compute_feedback
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_mean_and_std, compute_quantile, has_nan

# The largest factor between a knee and the nearest batch size: outside the grid, and inside it.
_MAX_RATIO_OUTSIDE, _MAX_RATIO_INSIDE = 2.0, 4.0


@reduction(
    inputs=(
        *("steps_to_target", "expected_steps", "gd_steps"),
        *("probe_risk", "probe_step", "expected_settled_steps"),
        *("predicted_risk", "predicted_std", "settled_spread"),
    ),
    requirements=(Requirement("a target", lambda spec: bool(spec["targets"])), THREE_BATCH_SIZES),
    get_reduced_dims=reduce_along("batch", "gamma"),
    required_dims=("batch", "t"),
    fits=(Fit("Batch knee", "batch_critical_fit", "batch_critical_predicted"),),
    caveats={
        "knee_outside": "knees lie outside the batch sizes fitted; widen the grid",
        "best_at_edge": "best step sizes lie at the edge of the grid; widen the grid",
    },
)
def saturation(data: xr.Dataset) -> Results:
    """Count the updates to each target, and fit steps = S_min (1 + B_fit/B) at the best step sizes.

    A trial that never arrives counts as +inf. The prediction selects the best step size wherever
    there is one, since the least of several noisy counts is too low.

    Args:
        data: A store's root, or a selection of it that keeps `batch`, `t` and `trial`.

    Returns:
        The variables of the group `saturation`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> import sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": 64, "batch": [1, 2, 4], "stability_fraction": 0.5}
    >>> sweep = sgdsweep.Sweep(trials=0, targets=[0.1], grid=grid, time={"stop": 20})
    >>> steps = saturation(sgdsweep.predict(sweep)).best_predicted_steps
    >>> bool((steps.diff("batch") < 0).all())
    True
    """
    batch, step = str(find_dim("batch", data.dims)), find_dim("gamma", data.dims) or "gamma"
    dims = [batch, step, "probe", "trial"]  # a step-size dimension that is absent gets size 1
    final_spread = (data.predicted_std / data.predicted_risk).isel(t=-1)
    spread = xr.DataArray(np.fmax(final_spread, data.settled_spread))
    results = map_rows(_summarize_passages, data, dims, like="steps_to_target")
    results |= map_rows(_measure_settling, data, dims, like="probe_risk", settled_spread=spread)
    dropped = {} if step in data.dims else {step: 0}
    return {name: values.isel(dropped, missing_dims="ignore") for name, values in results.items()}


def _summarize_passages(rows: Rows) -> dict[str, Floats]:
    passages = rows.steps_to_target
    ordered, replicates = np.sort(passages), bootstrap.resample_medians(passages)
    median = compute_quantile(ordered, 0.5)
    return pack_estimate("steps", median, bootstrap.compute_interval(replicates)) | {
        "steps_q10": compute_quantile(ordered, 0.1),
        "steps_q90": compute_quantile(ordered, 0.9),
        "samples": median * rows.batch,
        "reached": np.where(np.isnan(passages), np.nan, np.isfinite(passages)).mean(axis=-1),
        "predicted_steps": rows.expected_steps,
    }


def _find_settling_step(curve: Floats, steps: Floats, target: Floats) -> Floats:
    """Return the update from which `curve` stays at or below `target`; NaN if it is unfinished."""
    _, index = find_crossing_indices(curve, target)
    return np.where(has_nan(curve), np.nan, interpolate_crossing(curve, steps, target, index))


def _measure_settling(rows: Rows) -> dict[str, Any]:
    risk, steps, predicted = rows.probe_risk, rows.probe_step, rows.expected_settled_steps
    trial_count, step_count, target = risk.shape[-1], predicted.shape[-1], rows.target[:, :1, :1]
    mean, std = compute_mean_and_std(risk)
    spread = np.where(np.isfinite(std) & (mean > 0), std / mean, 0.0)
    # The interval spans the crossings of the two edges of the mean's own interval.
    factor = np.exp(bootstrap.compute_student_factor(trial_count) * spread / np.sqrt(trial_count))
    settled, *bounds = (
        _find_settling_step(mean * f, steps, target) for f in (1, 1 / factor, factor)
    )
    spread = np.where(steps <= settled[..., None], spread, 0.0).max(axis=-1)
    feedback = compute_feedback(np.fmax(spread, rows.settled_spread), target, rows.sigma)
    bounds = [np.where(feedback > MAX_FEEDBACK, np.nan, bound) for bound in bounds]
    # Without a prediction the trials select the step size. A NaN wins, and so voids the fit.
    ranking = np.where(has_nan(predicted)[..., None], settled, predicted)
    index = ranking.argmin(axis=-1)
    best = (*np.indices(index.shape), index)
    # Where the target is never reached no step size is best, unless there is only one.
    has_best = np.isfinite(ranking[best]) | (step_count == 1)
    best_steps = np.where(has_best | np.isnan(settled[best]), settled[best], ranking[best])
    means = bootstrap.resample_means(risk[best]).mT
    replicates = _find_settling_step(means, steps[best][..., None, :], target)
    replicates[((feedback[best] > MAX_FEEDBACK) & np.isfinite(best_steps)).any(axis=-1)] = np.nan

    def take_best(values: Floats) -> Floats:
        return np.where(has_best, values[best], np.nan)

    return {
        **pack_estimate("settled_steps", settled, bounds),
        "predicted_settled_steps": predicted,
        "gd_steps": rows.gd_steps,
        "best_gamma": take_best(rows.gamma),
        **pack_estimate("best_steps", best_steps, list(map(take_best, bounds))),
        "best_predicted_steps": predicted[best],
        "best_gd_steps": take_best(rows.gd_steps),
        "best_at_edge": has_best & (step_count > 1) & np.isin(index, [0, step_count - 1]),
        **_fit_knees(rows.batch[..., 0], best_steps, replicates, predicted[best], trial_count),
    }


def _fit_knees(
    batch: Floats, steps: Floats, replicates: Floats, predicted: Floats, trial_count: int
) -> dict[str, Any]:
    measured_mask, theory_mask = np.isfinite(np.log(steps)), np.isfinite(np.log(predicted))
    is_unfinished, lacks_theory = has_nan(steps), has_nan(predicted)
    knees, min_steps = np.full((2, len(steps), 1 + bootstrap.REPLICATE_COUNT), np.nan)
    theory = np.full(len(steps), np.nan)
    for row, mask in enumerate(measured_mask):
        if not is_unfinished[row]:
            curves = np.column_stack([steps[row], replicates[row]])[mask].T
            knees[row], min_steps[row] = fit_knee(batch[row, mask], curves)
        # The prediction is fitted on the same batch sizes, if there is a measured fit.
        mask = theory_mask[row] = theory_mask[row] & (mask | np.isnan(knees[row, 0]))
        if not lacks_theory[row]:
            theory[row] = fit_knee(batch[row, mask], predicted[None, row, mask])[0][0]
    low, high = bootstrap.compute_interval(knees[:, 1:], trial_count)
    is_measured = ~np.isnan(knees[:, 0])
    knee = np.where(is_measured, knees[:, 0], theory)
    fitted = np.where(np.where(is_measured[:, None], measured_mask, theory_mask), batch, np.nan)
    smallest, largest = np.fmin.reduce(fitted, axis=-1), np.fmax.reduce(fitted, axis=-1)
    # The prediction has no noise, so it judges the grid wherever there is one.
    reference = np.where(np.isnan(theory), knee, theory)
    distance = np.fmin.reduce(np.abs(np.log(fitted.T / reference)))
    faults = {
        "batches_too_large": reference < smallest / _MAX_RATIO_OUTSIDE,
        "batches_too_small": reference > largest * _MAX_RATIO_OUTSIDE,
        "grid_too_coarse": distance > np.log(_MAX_RATIO_INSIDE),
    }
    reason = select_reason(unfinished=is_unfinished, too_few_points=~is_measured, **faults)
    theory_reason = select_reason(
        unfinished=lacks_theory, too_few_points=np.isnan(theory), **faults
    )
    return {
        **pack_fit("batch_critical_fit", knees[:, 0], reason, (np.maximum(low, 0.0), high)),
        "steps_min_fit": mask_invalid(reason, min_steps[:, 0]),
        **pack_prediction("batch_critical_predicted", theory, theory_reason),
        "knee_points": measured_mask.sum(axis=-1),
        "knee_outside": (knee < smallest) | (knee > largest),
    }
