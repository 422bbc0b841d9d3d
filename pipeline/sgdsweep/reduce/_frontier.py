"""The compute-optimal frontier: the best d, and its risk, for each budget of flops."""

import functools
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.arrays import Bools, Floats
from sgdsweep.reduce.bootstrap import (
    REPLICATE_COUNT,
    compute_interval,
    resample_means,
    resample_slopes,
)
from sgdsweep.reduce.declaration import (
    Fit,
    Requirement,
    Results,
    count_values,
    reduce_along,
    reduction,
    require_clock,
    spans_horizons,
)
from sgdsweep.reduce.estimates import pack_estimate, select_reason
from sgdsweep.reduce.masks import depends_on_horizon, is_in_fit_window
from sgdsweep.reduce.phases import compute_published_exponents
from sgdsweep.reduce.power_law import BendTolerance, fit_power_law
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import MIN_FIT_POINTS, has_nan

_TOLERANCE = BendTolerance(0.2, 0.01)
_MAX_D_RATIO = 4.01  # between neighbouring d, up to which a parabola finds the best


@reduction(
    inputs=("risk", "predicted_risk", "step"),
    requirements=(
        require_clock("flops"),
        Requirement("four values of d", lambda spec: count_values(spec, "d") >= 4),
    ),
    get_reduced_dims=reduce_along("d", horizons=True),
    required_dims=("d", "t"),
    fits=(
        Fit(
            "Best risk ∝ flops^x",
            "risk_exponent",
            "predicted_risk_exponent",
            reports_prefactor=True,
        ),
        Fit("Best d ∝ flops^x", "d_exponent", "predicted_d_exponent", reports_prefactor=True),
    ),
    title="The compute-optimal frontier: the exponent x in flops^x",
    columns={
        "phase": "phase",
        "Best risk\npublished": "asymptotic_risk_exponent",
        "Best d\npublished": "asymptotic_d_exponent",
    },
)
def frontier(data: xr.Dataset) -> Results:
    """Find the best d for each budget, and fit power laws over the budgets where it is interior.

    With three horizons, each budget takes the shortest run that reaches it.

    Args:
        data: A store's root, or a selection of it that keeps `d`, `t` and `trial`.

    Returns:
        The variables of the group `frontier`, from the trial means and from `predicted_risk`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> data = xr.Dataset(coords={"d": 2.0 ** np.arange(12), "t": 4.0 ** np.arange(2, 9)})
    >>> risk = data.d / data.t + 1 / data.d  # least at d = √t
    >>> round(frontier(data.assign(predicted_risk=risk, step=1)).predicted_d_exponent.item(), 6)
    0.5
    """
    runs, flops = data[["risk", "predicted_risk", "step"]].compute(), data.t.values
    runs["end"] = data.get("horizon", flops[-1]) + 0 * data.t
    if spans_horizons(data.sizes):
        shortest = np.searchsorted(data.horizon.values, flops).clip(0, data.horizon.size - 1)
        runs = runs.isel(horizon=xr.Variable("t", shortest), t=xr.Variable("t", range(flops.size)))
    d, is_in_window = data.d.values.astype(float), is_in_fit_window(data, flops)
    results = map_rows(
        functools.partial(_compute_frontier, d, flops, is_in_window),
        runs,
        ["t", "d", "trial"],
        values_per_cell=REPLICATE_COUNT * flops.size,
        is_tied=depends_on_horizon(data),
    )
    return results | compute_published_exponents(data, results["predicted_risk_exponent"].sizes)


class _Optimum(NamedTuple):
    risk: Floats
    d: Floats
    is_interior: Bools
    is_largest_d: Bools
    is_coarse: Bools  # whether a neighbouring d is over `_MAX_D_RATIO` away


def _find_optimum(d: Floats, risk: Floats, is_comparable: Bools) -> _Optimum:
    """Return the vertex of the parabola through the least risk and its neighbours, in logarithms.

    The optimum is interior only if all three are `is_comparable`.
    """
    index = risk.argmin(axis=-1)  # a NaN wins
    triple = index.clip(1, d.size - 2)[..., None] + np.arange(-1, 2)
    x0, x1, x2 = np.moveaxis(np.log(d)[triple], -1, 0)
    y0, y1, y2 = np.moveaxis(np.log(np.take_along_axis(risk, triple, -1)), -1, 0)
    left, right = (y1 - y0) / (x1 - x0), (y2 - y1) / (x2 - x1)
    curvature = (right - left) / (x2 - x0)
    x = (x0 + x1) / 2 - left / (2 * curvature)
    y = y0 + (x - x0) * (left + curvature * (x - x1))
    is_interior = np.take_along_axis(np.broadcast_to(is_comparable, risk.shape), triple, -1).all(-1)
    is_interior &= (index > 0) & (index < d.size - 1) & np.isfinite(y)
    lowest = risk.min(axis=-1)
    grid_d = np.where(np.isfinite(lowest) & is_comparable.any(axis=-1), d[index], np.nan)
    return _Optimum(
        risk=np.where(is_interior, np.exp(y), lowest),
        d=np.where(is_interior, np.exp(x), grid_d),
        is_interior=is_interior,
        is_largest_d=index == d.size - 1,
        is_coarse=np.maximum(x1 - x0, x2 - x1) > np.log(_MAX_D_RATIO),
    )


def _compute_frontier(d: Floats, flops: Floats, is_in_window: Bools, rows: Rows) -> dict[str, Any]:
    risk, predicted = rows.risk, rows.predicted_risk
    end, is_tied = rows.end[..., 0], rows.is_tied[..., 0]  # neither depends on d
    # A run that is tied to its horizon counts only there. Models without an update are all alike.
    is_budget = np.where(is_tied[:, None], flops == end, flops <= end)
    trial_count, is_comparable = risk.shape[-1], (rows.step > 0) & is_budget[..., None]
    measured, theory = (_find_optimum(d, r, is_comparable) for r in (risk.mean(-1), predicted))
    resampled = _find_optimum(d, resample_means(risk).mT, is_comparable[..., None, :])
    is_unfinished, lacks_theory = has_nan(measured.risk), has_nan(theory.risk)
    # Both fits use the same budgets. The prediction has no noise, so it judges the grid.
    window = is_in_window & (measured.is_interior | is_unfinished[:, None])
    window &= theory.is_interior | lacks_theory[:, None]
    judge = _Optimum._make(
        np.where(lacks_theory[:, None], *pair) for pair in zip(measured, theory, strict=True)
    )
    has_enough, window = window.sum(axis=-1) >= MIN_FIT_POINTS, window & ~judge.is_coarse
    is_short = window.sum(axis=-1) < MIN_FIT_POINTS
    last_budget = flops.size - 1 - (is_budget & is_in_window)[:, ::-1].argmax(axis=-1)
    faults = {
        "set_for_one_budget": is_tied & (is_budget.sum(axis=-1) < MIN_FIT_POINTS),
        "too_few_points": is_short & (is_in_window.sum() < min(MIN_FIT_POINTS, flops.size)),
        "grid_too_coarse": is_short & has_enough,
        "best_d_too_large": is_short & judge.is_largest_d[np.arange(len(window)), last_budget],
        "best_d_too_small": is_short,
    }
    results = {"interior": measured.is_interior, "predicted_interior": theory.is_interior}
    for name in "risk", "d":
        values, exact_values, replicates = (getattr(x, name) for x in (measured, theory, resampled))
        fit, exact = (fit_power_law(flops, each, window) for each in (values, exact_values))
        is_bent = fit.is_bent(fit.estimate_bend_error(replicates), _TOLERANCE)
        faults["not_a_power_law"] = np.where(lacks_theory, is_bent, exact.is_bent(0, _TOLERANCE))
        bounds = compute_interval(resample_slopes(fit.weights, replicates), trial_count)
        results |= {
            **pack_estimate(f"best_{name}", values, compute_interval(replicates, trial_count)),
            f"predicted_best_{name}": exact_values,
            **fit.pack(f"{name}_", select_reason(unfinished=is_unfinished, **faults), bounds),
            **exact.pack(f"predicted_{name}_", select_reason(unfinished=lacks_theory, **faults)),
        }
    return results
