"""When to stop training on a fixed training set."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats, Ints
from sgdsweep.reduce.bootstrap import REPLICATE_COUNT, compute_interval, resample_means
from sgdsweep.reduce.declaration import Fit, Requirement, Results, Spec, count_values, reduction
from sgdsweep.reduce.estimates import pack_estimate, pack_fit, pack_prediction, select_reason
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import has_nan
from sgdsweep.spec.time import CLOCKS


def _list_notes(spec: Spec) -> list[str]:
    notes = [f"The time is in {CLOCKS[spec['time']['clock']].long_name}."]
    if not spec.get("fresh_problems"):
        notes.append(
            "This holds for one training set and split. Others may give a very different time; "
            "fresh_problems = true averages over them."
        )
    return notes


@reduction(
    inputs=("risk", "predicted_risk"),
    requirements=(Requirement("a training set", lambda spec: count_values(spec, "samples") > 0),),
    fits=(Fit("Best time to stop", "best_t", "predicted_best_t"),),
    columns={
        "risk then,\ntrials": "best_risk",
        "risk then,\n{theory}": "predicted_best_risk",
        "at the end,\ntrials": "last_risk",
        "at the end,\n{theory}": "predicted_last_risk",
    },
    list_notes=_list_notes,
)
def stopping(data: xr.Dataset) -> Results:
    """Find the first recorded time at which the mean risk is least, and that risk.

    Args:
        data: A store's root, or a selection of it that keeps `t` and `trial`.

    Returns:
        The variables of the group `stopping`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> data = xr.Dataset({"predicted_risk": ("t", [3.0, 1.0, 2.0])}, {"t": [0, 10, 20]})
    >>> stopping(data).predicted_best_t.item()
    10.0
    """
    compute = functools.partial(_compute_stopping, data.t.values)
    return map_rows(compute, data, ["t", "trial"], values_per_cell=REPLICATE_COUNT * data.t.size)


def _find_best_time(times: Floats, curve: Floats) -> tuple[Floats, Ints]:
    """Return the time of the minimum of `curve`, and the code of why it is no stopping time."""
    index = curve.argmin(axis=-1)
    return times[index], select_reason(
        unfinished=has_nan(curve),
        diverged=np.isinf(curve[:, 1:]).all(axis=-1),
        still_falling=index == times.size - 1,
    )


def _compute_stopping(times: Floats, rows: Rows) -> dict[str, Any]:
    risk, predicted = rows.risk, rows.predicted_risk
    trial_count, mean, replicates = risk.shape[-1], risk.mean(axis=-1), resample_means(risk)
    minima = replicates.min(axis=1)
    best_times = np.where(np.isnan(minima), np.nan, times[replicates.argmin(axis=1)])
    bounds = compute_interval(best_times, trial_count)
    return {
        **pack_fit("best_t", *_find_best_time(times, mean), bounds),
        **pack_estimate("best_risk", mean.min(axis=-1), compute_interval(minima, trial_count)),
        "last_risk": mean[:, -1],
        **pack_prediction("predicted_best_t", *_find_best_time(times, predicted)),
        "predicted_best_risk": predicted.min(axis=-1),
        "predicted_last_risk": predicted[:, -1],
    }
