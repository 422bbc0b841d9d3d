"""What a store's codes mean in words. Every note on a missing value comes from here.

A cell's `prediction` code is its predictor's answer: a kind of prediction, or the reason for none,
whose name starts with `none`. The code −1 means that the cell has not been predicted yet.
"""

import math
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.reduce.estimates import REASON_CODES
from sgdsweep.store.schema import PREDICTION_TITLES, PREDICTIONS, REASONS

EXACT, PENDING = 0, -1
_DESCRIPTIONS, _REASONS = list(PREDICTIONS.values()), list(REASONS.values())
# The short name of each code that is a kind of prediction.
TITLES = {
    code: PREDICTION_TITLES.get(name, "approximation")
    for code, name in enumerate(PREDICTIONS)
    if not name.startswith("none")
}


def describe_prediction(code: int) -> str:
    """Return what `predicted_risk` is under `code`, as "the exact mean" or "none, as ..."."""
    return "none yet, as the run is unfinished" if code == PENDING else _DESCRIPTIONS[code]


def combine_codes(codes: Labelled, kept_dims: Any) -> Labelled:
    """Reduce `prediction` to `kept_dims`: pending wins, then no prediction, then approximations."""
    order = [*TITLES, *(code for code in range(len(PREDICTIONS)) if code not in TITLES), PENDING]
    ranks = codes.copy(data=np.argsort(np.mod(order, len(order)))[codes.values])
    worst = ranks.max([dim for dim in codes.dims if dim not in kept_dims])
    return xr.Variable(worst.dims, np.take(order, worst.values))


def explain_missing_fit(reason: float, prediction: int = EXACT) -> str:
    """Return why a fit is NaN, from its `_reason` code and the cell's `prediction` code."""
    if reason == REASON_CODES["no_prediction"]:
        if prediction in TITLES:
            return "the theory does not predict this quantity"
        return describe_prediction(prediction).split(", as ", 1)[-1]
    is_computed = not math.isnan(reason) and reason > 0
    return _REASONS[int(reason)] if is_computed else "it is not computed yet"
