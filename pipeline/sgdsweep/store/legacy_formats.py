"""How the stores of earlier releases differ. Other modules treat them as current stores.

| release | format | theory | how its stores differ                                            |
|---------|--------|--------|------------------------------------------------------------------|
| 0.1     | 1      | 1      | no digests or probes; dimensions of length 0; Zarr wrote them    |
| 0.2     | 2      | 2, 3   | no `predicted_risk` or `prediction`                              |

`sgdsweep reduce` raises a store's format, but keeps its predictions and so its theory version.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import xarray as xr

from sgdsweep.spec.base import to_list
from sgdsweep.spec.time import PROBES
from sgdsweep.store.schema import DECLARED_NODES, PREDICTIONS
lazy from sgdsweep.problem.sources import UNEVENLY_SCALED

type Attrs = Mapping[str, Any]
type Spec = Mapping[str, Any]
# An alias is evaluated lazily, where a field's annotation would import xarray.
type _ComputeVariable = Callable[[xr.Dataset], xr.DataArray]

DEFAULT_ATTRS = frozendict(observables="{}", theory_version=1)


def has_digests(attrs: Attrs) -> bool:
    """Return whether the store logs which chunks were written together."""
    return bool(attrs["sgdsweep_format"] > 1)


def has_held_out_risk(attrs: Attrs) -> bool:
    """Return whether the risk on a table is that of held-out rows, and not of all its rows."""
    return bool(attrs.get("theory_version", 1) >= 4)


def is_partial_chunk(name: str) -> bool:
    """Return whether `name` is that of a temporary file that Zarr's writer leaves after a kill."""
    return bool(re.fullmatch(r"c(\.\d+)*\.[0-9a-f]{32}\.partial", name))


def get_backup_path(path: Path) -> Path:
    """Return where 0.1 moved the store at `path` during a swap. A kill could leave it there."""
    return path.with_name(f".{path.name}.sgdsweep-old") if path.name else path


def get_unrecorded_variables(arrays: Collection[str]) -> list[str]:
    """Return the variables that trials record now, and that a store with `arrays` lacks."""
    return ["probe_risk"] if "steps_to_target" in arrays and "probe_risk" not in arrays else []


def get_frozen_groups(arrays: Collection[str]) -> list[str]:
    """Return the reductions that cannot be recomputed without new trials, and so are kept."""
    uses_first_passage = "saturation/steps" in arrays and "saturation/settled_steps" not in arrays
    return ["saturation"] if uses_first_passage and "probe_step" not in arrays else []


class Fallback(NamedTuple):
    """How to compute a variable of the root that an older store lacks."""

    sources: tuple[str, ...]
    compute: _ComputeVariable


def _make_nan_fallback(like: str, **sizes: int) -> Fallback:
    return Fallback(
        (like,), lambda data: xr.full_like(data[like], np.nan, float).expand_dims(sizes)
    )


def _compute_predicted_risk(root: xr.Dataset) -> xr.DataArray:
    """On a training set, `volterra` held the approximation for processes with no exact mean."""
    exact: xr.DataArray = root.expected_risk
    return exact.fillna(root.volterra) if "samples" in root.coords else exact


def _compute_prediction_codes(root: xr.Dataset) -> xr.DataArray:
    laws = to_list(json.loads(root.attrs["spec"])["grid"]["features"])
    resampled = [law["name"] for law in laws if law["kind"] == "resample"]
    heavy = [law["name"] for law in laws if law.get("df", np.inf) <= 4]
    is_sgd = root.process == "sgd"
    kinds = {
        "approximate_gaussian": root.features.isin(resampled) & is_sgd,
        "none_heavy_tails": root.features.isin(heavy) & is_sgd,
        "approximate_homogenized": root.process.isin(["sgd", "diffusion"])
        & ("samples" in root.coords),
    }
    codes = xr.DataArray(list(PREDICTIONS).index("exact"))
    for kind, applies in kinds.items():
        codes = codes.where(~applies, list(PREDICTIONS).index(kind))
    sizes = {dim: size for dim, size in root.expected_risk.sizes.items() if dim != "t"}
    return xr.DataArray(codes.variable.set_dims(sizes))


FALLBACKS = frozendict(
    predicted_risk=Fallback(("expected_risk", "volterra"), _compute_predicted_risk),
    prediction=Fallback(("expected_risk",), _compute_prediction_codes),
    engine=Fallback(
        ("expected_risk",), lambda data: xr.zeros_like(data.expected_risk.isel(t=0, drop=True), int)
    ),
    expected_unstable=Fallback(("gamma_max",), lambda data: data.gamma >= data.gamma_max),
    # Recorded times cannot replace probes: the mean may settle well inside the first interval.
    probe_risk=_make_nan_fallback("steps_to_target", probe=PROBES),
    probe_step=_make_nan_fallback("expected_steps", probe=PROBES),
    expected_settled_steps=_make_nan_fallback("expected_steps"),
    settled_spread=_make_nan_fallback("expected_steps"),
)


def add_fallbacks(root: xr.Dataset, names: Collection[str]) -> xr.Dataset:
    """Return `root` with a fallback for each of the variables `names` that it lacks."""
    added = {}
    for name, fallback in FALLBACKS.items():
        if name in names and name not in root and fallback.sources[0] in root:
            added[name] = values = fallback.compute(root).copy(deep=False)
            values.attrs, values.encoding = DECLARED_NODES[name].attrs, {}
    return root.assign(added) if added else root


class Incompatibility(NamedTuple):
    """A difference between the stored cells and what their spec means in this release."""

    message: str
    in_trials_only: bool = True  # if so, a store without trials can be recomputed


def iter_incompatibilities(attrs: Attrs, spec: Spec) -> Iterator[Incompatibility]:
    """Yield each reason for which a store of an earlier release cannot be continued."""
    grid, version = spec["grid"], attrs["theory_version"]

    def filter_labels(key: str, test: Callable[[Attrs], bool]) -> list[str]:
        return [entry["name"] for entry in to_list(grid[key]) if test(entry)]

    resampled = filter_labels("features", lambda law: law["kind"] == "resample")
    for label in resampled if version < 2 and "stability_fraction" in grid else ():
        yield Incompatibility(f"sgdsweep 0.1 took γ from the Gaussian limit for features {label!r}")
    if version >= 4:
        return
    for label in filter_labels("embedding", lambda embedding: embedding["kind"] == "equivalent"):
        yield Incompatibility(
            f"sgdsweep 0.2 resolved embedding {label!r} too coarsely, most for β > ½"
        )
    tables = filter_labels("spectrum", lambda spectrum: spectrum["kind"] == "dataset")
    for label in tables if grid.keys() & {"samples", "sample_ratio"} else ():
        text = f"before sgdsweep 0.3 the risk on {label!r} was not held out, but of all its rows"
        yield Incompatibility(text, in_trials_only=False)
    for label in filter_labels("schedule", _decays_during_warmup):
        text = f"schedule {label!r} decayed during its warmup before sgdsweep 0.3"
        yield Incompatibility(text, in_trials_only=False)


def add_intercept_decay(grid: Spec) -> None:
    """Set `intercept_decay` in a stored grid from before 0.4, where it affected the trials."""
    classifies = any(
        loss["kind"] == "logistic" or "digest" in loss for loss in to_list(grid.get("loss", []))
    )
    if classifies and any(to_list(grid.get("weight_decay", 0))):
        for spectrum in (each for each in to_list(grid["spectrum"]) if each["kind"] == "dataset"):
            spectrum.setdefault("intercept_decay", True)


def _decays_during_warmup(schedule: Attrs) -> bool:
    starts = {
        "constant": 1.0,
        "wsd": 1 - schedule.get("decay", 0.0),
        "step": min(schedule.get("at", [0.0])),
    }
    return bool(schedule["warmup"] > starts.get(schedule["kind"], 0.0) + 1e-12)


def get_input_incompatibility(label: str, stored_digest: str, digest: str) -> str | None:
    """Return why an unchanged input file now gives another spectrum, or None."""
    if digest != stored_digest + UNEVENLY_SCALED:
        return None
    return (
        f"sgdsweep 0.1 lost the small eigenvalues of spectrum {label!r}, whose columns differ "
        "widely in scale"
    )
