"""The built-in check: whether the trial means agree with the exact mean."""

from typing import Any

import numpy as np
import xarray as xr
lazy from scipy.special import stdtr

from sgdsweep.reduce import masks
from sgdsweep.reduce.declaration import TRIALS, Results, reduction
from sgdsweep.reduce.estimates import select_reason
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_mean_and_std, find_worst_ratio, has_nan

_MIN_TRIALS = 8
_MAX_RELATIVE_STD = 0.5  # up to which a sample mean is close to normal
# Without a predicted spread, the trials must show their own tails. They cannot over the first few
# samples, whose squares are too skewed. Tails only build up, so trials that have once been too wide
# are not tested again. Many trials would have shown the tails, so they may be wider.
_MIN_SAMPLES = 10
_MANY_TRIALS, _MAX_RELATIVE_STD_OF_MANY = 24, 1.5
_EXACT_MEAN_ERROR = 1e-6  # relative; it replaces any smaller standard error


@reduction(
    inputs=(
        *("risk", "expected_risk", "predicted_risk", "predicted_std"),
        *("step", "last_update", "expected_unstable"),
    ),
    requirements=(TRIALS,),
)
def check(data: xr.Dataset) -> Results:
    """Test each cell's mean risk against `expected_risk`, with Bonferroni's bound over time.

    Heavy tails make a sample look both low and tight. So only times at which the risk concentrates
    are tested, and the standard error is never less than the predicted one.

    Args:
        data: A store's root, or a selection of it that keeps `t` and `trial`.

    Returns:
        The variables of the group `check`. `mean_p_value_reason` says why a cell is not tested.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> data = xr.Dataset({"risk": (("trial", "t"), np.full((8, 1), 2.0))}, {"batch": 1})
    >>> data = data.assign(step=1, last_update=1, expected_unstable=False, predicted_std=np.nan)
    >>> check(data.assign(expected_risk=np.nan, predicted_risk=1.0)).prediction_ratio.item()
    0.5
    """
    return map_rows(
        _test_means,
        data,
        ["t", "trial"],
        values_per_cell=0,
        step=masks.count_updates(data),
        is_resampled=masks.has_kind(data, "features", "resample") & masks.is_sgd(data),
        is_heavy=masks.has_heavy_tails(data),
    )


def _test_means(rows: Rows) -> dict[str, Any]:
    expected, predicted, steps = rows.expected_risk, rows.predicted_risk, rows.step
    trial_count, (mean, std) = rows.risk.shape[-1], compute_mean_and_std(rows.risk)
    has_std, is_new = ~np.isnan(rows.predicted_std), masks.is_new_update(steps)
    # Without a predicted spread, twice the sample's allows for a tail that it has not seen.
    spread = np.where(has_std, rows.predicted_std, 2 * std)
    # Trials that all lie far below the mean are tight relative to it, but not to themselves.
    scale = np.where(has_std, expected, np.minimum(expected, mean))
    limit = _MAX_RELATIVE_STD_OF_MANY if trial_count >= _MANY_TRIALS else _MAX_RELATIVE_STD
    has_light_tails = has_std | np.logical_and.accumulate(spread <= limit * scale, axis=-1)
    has_samples = steps * rows.batch[:, None] >= _MIN_SAMPLES
    is_late = is_new & (has_std | has_samples) & ~(expected <= 1e-200)
    is_tested = is_late & has_light_tails & (spread <= _MAX_RELATIVE_STD * scale)
    reason = select_reason(
        unfinished=has_nan(mean) | (steps[:, 0] < 0),
        no_exact_mean=rows.is_resampled | np.isnan(expected).all(axis=-1),
        too_few_trials=trial_count < _MIN_TRIALS,
        unstable=rows.expected_unstable,
        heavy_tails=rows.is_heavy,
        too_few_updates=~is_late.any(axis=-1),
        not_concentrated=~is_tested.any(axis=-1),
    )
    error = np.maximum(spread, np.where(np.isfinite(std), std, 0.0)) / np.sqrt(trial_count)
    # Second moments under momentum carry rounding errors from the largest earlier risk.
    rounding = 1e-13 * np.maximum.accumulate(expected, axis=-1) * (std == 0)
    error = np.maximum(error, _EXACT_MEAN_ERROR * expected + rounding)
    scores = np.where(is_tested, (mean - expected) / error, 0.0)
    worst = np.take_along_axis(scores, np.abs(scores).argmax(axis=-1)[:, None], axis=-1)[:, 0]
    worst[reason != 0] = np.nan
    p_value = 2 * stdtr(trial_count - 1, -np.abs(worst)) * is_tested.sum(axis=-1)
    ratios = np.where(np.isnan(expected) & is_new & np.isfinite(mean), predicted / mean, np.nan)
    return {
        "mean_error": worst,
        "mean_p_value": np.minimum(p_value, 1.0),
        "mean_p_value_reason": reason,
        "prediction_gap": np.fmax.reduce(np.abs(ratios - 1), axis=-1),
        "prediction_ratio": find_worst_ratio(ratios),
    }
