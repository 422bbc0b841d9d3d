"""When a two-layer network escapes from its plateau."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats, Ints
from sgdsweep.reduce.bootstrap import REPLICATE_COUNT, compute_interval, resample_means
from sgdsweep.reduce.declaration import Fit, Requirement, Results, Spec, reduction
from sgdsweep.reduce.estimates import pack_fit, pack_prediction, select_reason
from sgdsweep.reduce.rows import Rows, map_rows
from sgdsweep.reduce.statistics import compute_quantile, has_nan
from sgdsweep.spec.base import to_list
from sgdsweep.spec.time import CLOCKS

# On a plateau the risk takes over `_MIN_SLOWDOWN` times as long to fall by the factor `_DROP` as it
# does once it has halved. Noise at a floor does not pass for one, since the risk has to halve.
_DROP, _MIN_SLOWDOWN = 0.8, 2.0


def _has_network(spec: Spec) -> bool:
    return any(entry["kind"] == "two_layer" for entry in to_list(spec["grid"].get("model", [])))


def _list_notes(spec: Spec) -> list[str]:
    return [
        "The escape is when the mean risk first falls to half of its plateau. The time is in "
        f"{CLOCKS[spec['time']['clock']].long_name}."
    ]


@reduction(
    inputs=("risk", "predicted_risk"),
    requirements=(Requirement("a two-layer network", _has_network),),
    fits=(Fit("Escape from the plateau", "escape_t", "predicted_escape_t"),),
    columns={
        "10% of trials\nescaped by": "early_escape_t",
        "90% of trials\nescaped by": "late_escape_t",
        "plateau,\ntrials": "plateau_risk",
        "plateau,\n{theory}": "predicted_plateau_risk",
    },
    list_notes=_list_notes,
)
def escape(data: xr.Dataset) -> Results:
    """Find the longest plateau that the mean risk leaves, and when it falls to half of that risk.

    Args:
        data: A store's root, or a selection of it that keeps `t` and `trial`.

    Returns:
        The variables of the group `escape`.

    Raises:
        InputError: If `data` lacks one of those dimensions.

    >>> risks = ("t", [1.0, 0.25, 0.25, 0.25, 0.0625])
    >>> escape(xr.Dataset({"predicted_risk": risks}, {"t": range(5)})).predicted_escape_t.item()
    3.5
    """
    compute = functools.partial(_compute_escape, data.t.values.astype(float))
    return map_rows(compute, data, ["t", "trial"], values_per_cell=REPLICATE_COUNT * data.t.size)


def _compute_depths(curves: Floats) -> Floats:
    """Return −log of the least risk so far, which is finite and never falls."""
    depths: Floats = -np.log(np.fmin.accumulate(curves, axis=-1).clip(1e-300, 1e300))
    return depths


def _find_passages(times: Floats, curves: Floats, levels: Floats) -> Floats:
    """Return when each of `curves`, `(row, time, curve)`, first reaches its row's level."""
    depths = _compute_depths(curves.mT)
    passages = np.full(depths.shape[:2], np.nan)
    for row in np.flatnonzero(np.isfinite(levels) & ~np.isnan(curves).any(axis=(1, 2))):
        depth = -np.log(levels[row])
        passages[row] = [np.interp(depth, each, times, right=np.inf) for each in depths[row]]
    return passages


def _find_plateau(times: Floats, curve: Floats) -> float:
    """Return the risk in the middle of the longest plateau that `curve` leaves, or NaN."""
    depths = _compute_depths(curve)
    dropped, halved, beyond = (
        np.interp(depths - np.log(factor), depths, times, right=np.inf)
        for factor in (_DROP, 0.5, 0.5 * _DROP)
    )
    durations = np.where(dropped - times > _MIN_SLOWDOWN * (beyond - halved), dropped - times, 0)
    start = durations.argmax()
    middle = np.interp(times[start] + durations[start] / 2, times, depths)
    return float(np.exp(-middle)) if durations[start] else np.nan


def _measure_escape(times: Floats, curves: Floats) -> tuple[Floats, Floats, Ints]:
    """Return each row's plateau, its escape time, and the code of why it has none."""
    is_unfinished = has_nan(curves)
    plateaus = np.array([_find_plateau(times, curve) for curve in curves])
    plateaus[is_unfinished] = np.nan
    reason = select_reason(
        unfinished=is_unfinished,
        diverged=np.isnan(plateaus) & np.isinf(curves).any(axis=-1),
        no_escape=np.isnan(plateaus),
    )
    return plateaus, _find_passages(times, curves[..., None], plateaus / 2)[:, 0], reason


def _compute_escape(times: Floats, rows: Rows) -> dict[str, Any]:
    risk, predicted = rows.risk, rows.predicted_risk
    plateaus, escapes, reason = _measure_escape(times, risk.mean(axis=-1))
    replicates = _find_passages(times, resample_means(risk), plateaus / 2)
    passages = np.sort(_find_passages(times, risk, plateaus / 2))
    predicted_plateaus, predicted_escapes, predicted_reason = _measure_escape(times, predicted)
    return {
        **pack_fit("escape_t", escapes, reason, compute_interval(replicates, risk.shape[-1])),
        "early_escape_t": compute_quantile(passages, 0.1),
        "late_escape_t": compute_quantile(passages, 0.9),
        "plateau_risk": plateaus,
        **pack_prediction("predicted_escape_t", predicted_escapes, predicted_reason),
        "predicted_plateau_risk": predicted_plateaus,
    }
