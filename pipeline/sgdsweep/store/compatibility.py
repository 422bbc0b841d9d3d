"""Check that a spec keeps every result of a store."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sgdsweep.grid.axes import AXES, HORIZON_AXES, find_dim
from sgdsweep.problem.spectra import READING_KEYS
from sgdsweep.spec.base import round_significant, to_list
from sgdsweep.spec.time import Time
from sgdsweep.store import legacy_formats
from sgdsweep.store.metadata import get_horizon_dependent_labels, get_labels, parse_spec
from sgdsweep.store.schema import get_observables

Spec = Mapping[str, Any]
_IGNORED = {"source", "legacy_digest", "name"}  # code is compared by its digest


def iter_conflicts(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> Iterator[str]:
    """Yield each way in which the attributes `requested` drop or contradict `stored` results."""
    old, new = parse_spec(stored["spec"]), parse_spec(requested["spec"])
    fixed = [("sampler version", stored["sampler_version"], requested["sampler_version"])]
    fixed += [(key, old[key], new[key]) for key in ("seed", "tune", "fresh_problems", "engine")]
    fixed.append(("time.clock", old["time"]["clock"], new["time"]["clock"]))
    if old["fresh_problems"]:
        fixed.append(("trials, over whose problems it predicts,", old["trials"], new["trials"]))
    if old["tune"] == "steps":
        fixed.append(("the target that γ is tuned for", old["targets"][:1], new["targets"][:1]))
    for parameter in dict.fromkeys(axis.parameter for axis in AXES.values()):
        old_key, new_key = (find_dim(parameter, spec["grid"]) or "absent" for spec in (old, new))
        fixed.append((f"the key for {parameter}", old_key, new_key))
    for name, old_value, new_value in fixed:
        if old_value != new_value:
            yield f"{name} is {old_value} in the store and {new_value} here"
    if new["trials"] < old["trials"]:
        yield f"trials is {old['trials']} in the store and only {new['trials']} here"
    for key in "processes", "targets", "observables":
        if dropped := [value for value in old[key] if value not in new[key]]:
            yield f"{key} lacks the stored {', '.join(map(repr, dropped[:5]))}"
    yield from _iter_observable_conflicts(stored, requested)
    yield from _iter_time_conflicts(old, new)
    for key in old["grid"].keys() & new["grid"].keys():
        yield from _iter_axis_conflicts(key, old, new)
    if stored["theory_version"] < requested["theory_version"]:
        for incompatibility in legacy_formats.iter_incompatibilities(stored, old):
            if old["trials"] or not incompatibility.in_trials_only:
                yield f"{incompatibility.message}; the store can still be read, but not continued"
    yield from _iter_input_conflicts(json.loads(stored["inputs"]), json.loads(requested["inputs"]))


def _iter_observable_conflicts(stored: Spec, requested: Spec) -> Iterator[str]:
    old_spec, old = parse_spec(stored["spec"]), get_observables(stored)
    for name in parse_spec(requested["spec"])["observables"]:
        new = get_observables(requested)[name]
        if name in old_spec["observables"]:
            if (new.digest, new.dims) != (old[name].digest, old[name].dims):
                yield f"observable {name!r} has other code or dimensions than the one in the store"
        elif old_spec["trials"] and (name == "overlap" or not new.is_basic):
            yield f"observables gains {name!r}, which can change the draws of the stored trials"


def _iter_input_conflicts(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    new = {_normalize_label(label): digest for label, digest in new.items()}
    for label, digest in ((_normalize_label(label), digest) for label, digest in old.items()):
        new_digest = new.get(label, digest)
        if reason := legacy_formats.get_input_incompatibility(label, digest, new_digest):
            yield reason
        elif new_digest != digest:
            yield f"the input file of spectrum {label!r} has changed, or is now read differently"


def get_new_indices(dim: str, old: Spec, new: Spec) -> list[int | None]:
    """Return the index in `new` of each value of `dim` in `old`, or None if it is dropped."""
    old_labels, new_labels = (
        get_labels(spec["processes"] if dim == "process" else spec["grid"][dim])
        for spec in (old, new)
    )
    exact = {label: index for index, label in enumerate(new_labels)}
    normalized = {_normalize_label(label): index for label, index in exact.items()}
    indices = [exact.get(label, normalized.get(_normalize_label(label))) for label in old_labels]
    is_extended = dim == "horizon" and new_labels[-1] > old_labels[-1] == _get_end_time(old)
    if is_extended and indices[-1] is None:
        indices[-1] = len(exact) - 1  # the horizon was the last time, and moves with it
    return indices


def _normalize_label(label: Any) -> Any:
    """Return `label` in a form in which alpha=2 and alpha=2.0 are equal."""
    return re.sub(r"(?<=\d)\.0(?=[,)\]])", "", label) if isinstance(label, str) else label


def _get_end_time(spec: Spec) -> float:
    return round_significant(Time(**spec["time"]).end)


def has_same_times(old: Spec, new: Spec) -> bool:
    """Return whether both specs record the same times."""
    return np.array_equal(Time(**old["time"]).values(), Time(**new["time"]).values())


def _iter_time_conflicts(old: Spec, new: Spec) -> Iterator[str]:
    end = _get_end_time(new)
    old_times, new_times = (Time(**spec["time"]).values() for spec in (old, new))
    if (dropped := np.setdiff1d(old_times, new_times)).size:
        remedy = _suggest_time_keys(old["time"], end)
        yield f"time lacks {dropped.size:,} stored times, such as {dropped[0]:g}; {remedy}"
    horizon = get_labels(old["grid"]["horizon"])[-1]
    is_moved = horizon not in get_labels(new["grid"]["horizon"])
    if is_moved and get_new_indices("horizon", old, new)[-1] is not None:
        dependents = ["tuned step size"] if "tuned_fraction" in old["grid"] else []
        for key in HORIZON_AXES:
            dependents += [f"{key} {label!r}" for label in get_horizon_dependent_labels(old, key)]
        if dependents:
            yield (
                f"the {dependents[0]} depends on the horizon, which would move; fix it with "
                f"horizon = {horizon:g}, or run both with horizon = [{horizon:g}, {end:g}]"
            )


def _iter_axis_conflicts(key: str, old: Spec, new: Spec) -> Iterator[str]:
    stored, indices = old["grid"][key], get_new_indices(key, old, new)
    dropped = [label for label, at in zip(get_labels(stored), indices, strict=True) if at is None]
    if dropped:
        yield f"grid.{key} lacks the stored {', '.join(map(repr, dropped[:5]))}"
    for entry, index in zip(to_list(stored), indices, strict=True) if AXES[key].kinds else ():
        entries = to_list(new["grid"][key])
        changed = [] if index is None else _diff_entries(key, entry, entries[index])
        if "digest" in changed:
            yield (
                f"grid.{key} {entry['name']!r} has other code, or reads other constants, than "
                "the function of that name in the store"
            )
        elif changed:
            yield f"grid.{key} {entry['name']!r} has another {', '.join(changed)} in the store"


def _diff_entries(key: str, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the keys in which two entries of the axis `key` differ."""
    # An input file is compared by the digest of its contents, however it was read.
    ignored = _IGNORED | READING_KEYS if key == "spectrum" else _IGNORED
    if "digest" in old and old["digest"] == new.get("legacy_digest"):  # as in format 3
        ignored = ignored | {"digest"}
    return [name for name in old | new if old.get(name) != new.get(name) and name not in ignored]


def _suggest_time_keys(stored: Mapping[str, Any], stop: float) -> str:
    """Return the keys of [time] that reach `stop` at the stored spacing, as advice."""
    time = Time(**stored)
    logarithmic = time.spacing == "log"
    length_ratio = stop / time.end
    if logarithmic:
        length_ratio = math.log(stop / time.first) / math.log(time.end / time.first)
    intervals = round(length_ratio * (time.points - 1 - logarithmic), 6)
    if time.times or length_ratio < 1 or intervals % 1:
        return "list all the times that you want in time.times"
    points = f"set time.points = {intervals + 1 + logarithmic:.0f}"
    return f"{points} and start = {time.first:g}" if logarithmic else points
