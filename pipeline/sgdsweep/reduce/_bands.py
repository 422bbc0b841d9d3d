"""Quantiles and moments over trials."""

import functools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats, Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.sweep import TOP_LEVEL_DEFAULTS
from sgdsweep.reduce.bootstrap import MIN_TRIALS_FOR_INTERVAL
from sgdsweep.reduce.declaration import ALL_OBSERVABLES, TRIALS, Results, reduction
from sgdsweep.reduce.estimates import pack_estimate
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_mean_and_std, compute_quantile, interpolate_rank
from sgdsweep.spec.base import round_significant
from sgdsweep.store.metadata import get_spec
from sgdsweep.store.schema import COORDINATES, filter_observables


@reduction(inputs=(ALL_OBSERVABLES,), requirements=(TRIALS,), required_dims=())
def bands(data: xr.Dataset, quantiles: Sequence[float] | None = None) -> Results:
    """Compute the quantiles, median, mean and standard deviation of each observable over trials.

    Args:
        data: A store's root, or a selection of it that keeps `trial`.
        quantiles: Levels from 0 to 1. The default is the spec's `quantiles`.

    Returns:
        The variables of the group `bands`, such as `risk_median`.

    Raises:
        InputError: If `quantiles` is empty or out of range, or `data` has no `trial`.

    >>> data = xr.Dataset({"risk": ("trial", [1.0, 2.0, np.inf])})
    >>> bands(data, quantiles=[0.25]).risk_quantile.item()
    1.5
    """
    if quantiles is None:
        quantiles = get_spec(data).get("quantiles", TOP_LEVEL_DEFAULTS["quantiles"])
    levels = sorted({round_significant(level) for level in np.ravel(quantiles)})
    if not levels or not all(0 <= level <= 1 for level in levels):
        raise InputError(f"quantiles = {levels}: give some numbers from 0 to 1")
    results: dict[str, Labelled] = {}
    for name in filter_observables(data, data.attrs):
        compute = functools.partial(_compute_bands, name, levels)
        results |= map_rows(
            compute, data, ["trial"], output_dims=["q"], values_per_cell=0, risk=data[name]
        )
    return results | {"q": xr.Variable("q", levels, COORDINATES["q"])}


def _compute_bands(name: str, levels: Sequence[float], rows: Rows) -> dict[str, Floats]:
    ordered = np.sort(rows.risk)
    trial_count, (mean, std) = ordered.shape[-1], compute_mean_and_std(ordered)
    # A resampled median has a binomial rank, so its interval needs no resampling.
    middle = (trial_count - 1) / 2
    half_width = min(0.98 * trial_count**0.5, middle)
    bounds = [interpolate_rank(ordered, middle + sign * half_width) for sign in (-1, 1)]
    if trial_count < MIN_TRIALS_FOR_INTERVAL:
        bounds = [bound * np.nan for bound in bounds]
    return pack_estimate(f"{name}_median", compute_quantile(ordered, 0.5), bounds) | {
        f"{name}_quantile": np.stack([compute_quantile(ordered, q) for q in levels], axis=-1),
        f"{name}_mean": mean,
        f"{name}_std": std,
    }
