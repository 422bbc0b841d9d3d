"""Divergence, floors and decay rates, each measured beside its prediction."""

from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Floats
from sgdsweep.reduce import bootstrap, masks
from sgdsweep.reduce.declaration import Results, reduction
from sgdsweep.reduce.estimates import pack_estimate
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import (
    compute_masked_mean,
    compute_mean_and_std,
    compute_median,
    compute_slope_weights,
    compute_weighted_sum,
)

_FLOOR_TOLERANCE = 0.03  # the relative distance from its floor at which the exact mean has settled
# Without a predicted floor, the relative drift of the trial mean over the last half of the run must
# be compatible with the first bound, and surely below the second.
_NEGLIGIBLE_DRIFT, _MAX_DRIFT = 0.01, 0.1
# A run that barely moves is level too. So the mean must have left its start by a factor, or else
# averaging over time must shrink the trials' variance to a fraction, which shows that they mix.
_MIN_CHANGE, _MAX_VARIANCE_FRACTION = 1.5, 0.5
_MAX_RELATIVE_ERROR = 0.15  # the standard error of a point in a fit
_RATE_TOLERANCE = 0.1  # how far the rates in the two halves of a window may differ


@reduction(
    inputs=(
        *("risk", "predicted_risk", "predicted_std", "step", "last_update"),
        *("expected_floor", "expected_unstable"),
    )
)
def stability(data: xr.Dataset) -> Results:
    """Measure how many trials diverge, the floor of the mean risk, and its rate of decay.

    A prediction decides only which times are late enough; the values come from the trials.

    Args:
        data: A store's root, or a selection of it that keeps `t` and `trial`.

    Returns:
        The variables of the group `stability`. Floors and rates are NaN where the run is too short
        or too noisy to show them.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> import sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": 100, "gamma": [1, 3]}
    >>> theory = sgdsweep.predict(sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 4}))
    >>> stability(theory).unstable.sel(process="sgd").values.ravel().tolist()
    [False, True]
    """
    steps, is_heavy = masks.count_updates(data), masks.has_heavy_tails(data)
    return map_rows(_measure_stability, data, ["t", "trial"], step=steps, is_heavy=is_heavy)


def _measure_stability(rows: Rows) -> dict[str, Any]:
    final, predicted = rows.risk[:, -1], rows.predicted_risk
    mean, std = compute_mean_and_std(rows.risk)
    spread = np.fmax(std / mean, rows.predicted_std / predicted)
    level = np.where(np.isnan(predicted), mean, predicted)
    feedback = masks.compute_feedback(spread, level, rows.sigma[:, None])
    feedback[rows.is_heavy] = np.inf
    return {
        "unstable": rows.expected_unstable,
        "diverged": np.where(np.isnan(final), np.nan, final == np.inf).mean(axis=-1),
        "final_risk": compute_median(final),
        "largest_trial_share": final.max(axis=-1) / final.sum(axis=-1),
        **_measure_floor(rows, mean, std, feedback),
        **_measure_decay(rows, mean, std, feedback),
    }


def _average_over_times(risk: Floats, mask: Bools) -> Floats:
    """Return each trial's mean over the times in `mask`. Rows without any are not read."""
    means, rows = np.full((len(risk), risk.shape[-1]), np.nan), mask.any(axis=-1)
    means[rows] = compute_masked_mean(risk[rows].mT, mask[rows, None])
    return means


def _is_stationary(risk: Floats, mean: Floats, std: Floats, window: Bools, steps: Floats) -> Bools:
    """Return whether the trial mean is level throughout `window`, in a run that is not stuck."""
    is_second, trial_count = steps >= 0.75 * steps[:, -1:], risk.shape[-1]
    first, second = (_average_over_times(risk, window & half) for half in (~is_second, is_second))
    level, level_std = compute_mean_and_std((first + second) / 2)
    drift, drift_std = compute_mean_and_std((second - first) / level[:, None])
    margin = bootstrap.compute_student_factor(trial_count) * drift_std / np.sqrt(trial_count)
    is_level = np.abs(drift) <= np.minimum(_NEGLIGIBLE_DRIFT + margin, _MAX_DRIFT - margin)
    has_moved = np.abs(np.log(level / mean[:, 0])) > np.log(_MIN_CHANGE)
    has_mixed = level_std**2 < _MAX_VARIANCE_FRACTION * compute_masked_mean(std**2, window)
    is_stationary: Bools = is_level & (has_moved | has_mixed)
    return is_stationary


def _measure_floor(rows: Rows, mean: Floats, std: Floats, feedback: Floats) -> dict[str, Floats]:
    risk, predicted, steps = rows.risk, rows.predicted_risk, rows.step
    floor = rows.expected_floor[:, None]
    is_late, trial_count = masks.is_new_update(steps) & (steps >= steps[:, -1:] / 2), risk.shape[-1]
    is_near = np.abs(predicted / floor - 1) <= _FLOOR_TOLERANCE
    is_settled = is_late & np.logical_and.accumulate(is_near[:, ::-1], axis=-1)[:, ::-1]
    is_stationary = _is_stationary(risk, mean, std, is_late & np.isnan(floor), steps)
    window = is_settled | (is_late & is_stationary[:, None])
    level, level_std = compute_mean_and_std(_average_over_times(risk, window))
    error = level_std / np.sqrt(trial_count) / level
    level[error > 2 * _MAX_RELATIVE_ERROR] = np.nan
    # Student's interval, in logarithms because a risk's distribution is skewed to the right.
    factor = np.exp(bootstrap.compute_student_factor(trial_count) * error)
    factor[~(compute_masked_mean(feedback, window) <= masks.MAX_FEEDBACK / 2)] = np.nan
    return pack_estimate("floor_measured", level, (level / factor, level * factor)) | {
        "floor_predicted": compute_masked_mean(predicted, is_settled)
    }


def _fit_rate(epochs: Floats, distance: Floats, window: Bools) -> Floats:
    return -compute_weighted_sum(compute_slope_weights(epochs, window), np.log(distance))


def _measure_decay(rows: Rows, mean: Floats, std: Floats, feedback: Floats) -> dict[str, Floats]:
    epochs, trial_count = rows.step / rows.d[:, None], rows.risk.shape[-1]
    floor = np.where(rows.expected_floor == np.inf, 0.0, rows.expected_floor)[:, None]
    distance, exact = np.abs(mean - floor), np.abs(rows.predicted_risk - floor)
    is_clear = std / np.sqrt(trial_count) < _MAX_RELATIVE_ERROR * np.minimum(distance, exact)
    is_clear = (is_clear & np.isfinite(distance)) | np.isnan(mean)  # a prediction has no noise
    is_clear &= np.isfinite(exact) & (exact > 1e-9 * floor + 1e-200)
    is_usable = np.logical_and.accumulate(is_clear | (epochs == 0), axis=-1)
    is_usable &= masks.is_new_update(epochs)
    end = np.where(is_usable, epochs, 0.0).max(axis=-1, keepdims=True)
    window = is_usable & (epochs >= end / 2)
    is_early = epochs <= compute_masked_mean(epochs, window)[:, None]
    rate, early, late = (_fit_rate(epochs, exact, window & w) for w in (True, is_early, ~is_early))
    # The window must show a clear change, at a rate that has stopped drifting.
    is_steady = np.abs(early - late) <= _RATE_TOLERANCE * np.abs(rate)
    is_steady &= np.abs(rate) * end[:, 0] >= 1
    is_light = is_steady & (compute_masked_mean(feedback, window) <= masks.MAX_FEEDBACK)
    weights = -compute_slope_weights(epochs[is_light], window[is_light])
    replicates = bootstrap.resample_log_means(rows.risk[is_light] - floor[is_light, None], weights)
    bounds = np.full((2, len(rate)), np.nan)
    bounds[:, is_light] = bootstrap.compute_interval(replicates, trial_count)
    measured = np.where(is_steady, _fit_rate(epochs, distance, window), np.nan)
    return pack_estimate("decay_rate_fit", measured, tuple(bounds)) | {
        "decay_rate_predicted": np.where(is_steady, rate, np.nan)
    }
