"""Name an estimate's companions as `variables.toml` does: its interval, and why it has no value."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.store.schema import REASONS

REASON_CODES = {name: code for code, name in enumerate(REASONS)}


def select_reason(**conditions: Any) -> Ints:
    """Return the code of the first of these `REASONS` whose condition holds; 0 where none does."""
    codes = [REASON_CODES[name] for name in conditions]
    reason: Ints = np.select(np.broadcast_arrays(*conditions.values()), codes, 0)
    return reason


def mask_invalid(reason: Ints, values: Floats) -> Floats:
    """Return `values`, with NaN wherever `reason` is not 0."""
    return np.where(reason == 0, values, np.nan)


def pack_estimate(name: str, estimate: Floats, bounds: Sequence[Floats]) -> dict[str, Any]:
    """Return `name`, `name_low` and `name_high`. An estimate that is NaN has no bounds."""
    low, high = (np.where(np.isnan(estimate), np.nan, bound) for bound in bounds)
    return {name: estimate, f"{name}_low": low, f"{name}_high": high}


def pack_fit(name: str, value: Floats, reason: Ints, bounds: Sequence[Floats]) -> dict[str, Any]:
    """Return a measured fit with its bounds and `name_reason`. It is NaN where it has a reason."""
    return pack_estimate(name, mask_invalid(reason, value), bounds) | {f"{name}_reason": reason}


def pack_prediction(name: str, value: Floats, reason: Ints) -> dict[str, Any]:
    """Return a predicted fit and `name_reason`. NaN among its inputs means `no_prediction`."""
    reason = np.where(reason == REASON_CODES["unfinished"], REASON_CODES["no_prediction"], reason)
    return {name: mask_invalid(reason, value), f"{name}_reason": reason}
