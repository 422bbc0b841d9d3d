"""A paragraph on how a store's results were made, for a paper to quote."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.grid.axes import AXES, find_dim
from sgdsweep.reduce.declaration import Spec
from sgdsweep.results.labels import list_kinds
from sgdsweep.results.reasons import EXACT, PENDING, TITLES, describe_prediction
from sgdsweep.results.text import format_number, format_values
from sgdsweep.spec.base import to_list
from sgdsweep.spec.processes import PROCESSES
from sgdsweep.spec.time import CLOCKS, Time
from sgdsweep.store.metadata import get_labels, get_risk_name, get_spec
from sgdsweep.store.status import Status

_STEP_SIZE_UNITS = {
    "stability_fraction": "the limit of mean-square stability at a constant step",
    "rule_fraction": "min(2B/λ̄, 2d/λ_max)",
    "tuned_fraction": "its best value",
}
_TUNING_GOALS = {
    "steps": "the updates to the least target",
    "final_risk": "the final risk",
    "final_median": "the median of the final risk",
}


def describe_settings(spec: Spec) -> dict[str, str]:
    """Return the values of the grid's main axes and of all that are not the default, by name."""
    settings = {}
    for key, axis in spec["grid"].items():
        labels = get_labels(axis)
        default = Time(**spec["time"]).end if key == "horizon" else AXES[key].default
        if key in _STEP_SIZE_UNITS:
            settings["step size γ"] = f"{format_values(labels)} times {_STEP_SIZE_UNITS[key]}"
        elif key == "sigma" and list_kinds(spec, "features") == {"mixture"}:
            continue  # a mixture's labels have no noise
        elif labels != [default] or key in ("batch", "sigma", "signal"):
            settings[AXES[key].long_name] = format_values(labels)
    return settings


def _iter_unnamed_parameters(spec: Spec) -> Iterator[str]:
    """Yield the parameters of each kind that its label leaves out, such as its defaults."""
    for entry in iter_entries(spec):
        texts = [
            f"{key} = {value}"
            for key, value in entry.items()
            if isinstance(value, int | float | str)
            and key not in ("name", "source", "digest", "path")
            and (value if key == "kind" else f"{key}=") not in entry["name"]
        ]
        if texts:
            yield f"for {format_number(entry['name'])}, {format_values(texts)}"


def iter_entries(spec: Spec) -> Iterator[dict[str, Any]]:
    """Yield every value of the grid that is a kind with its parameters."""
    return (e for axis in spec["grid"].values() for e in to_list(axis) if isinstance(e, dict))


def _iter_setup_sentences(tree: xr.DataTree, spec: Spec) -> Iterator[str]:
    grid, time, risk = spec["grid"], Time(**spec["time"]), get_risk_name(tree.attrs)
    if list_kinds(spec, "model") - {"vector"} or "mixture" in list_kinds(spec, "features"):
        models = format_values(sorted(list_kinds(spec, "model")) or ["vector"]).replace("_", "-")
        subject, definition = f"{models} models", "(the mean loss less that of the teacher)"
    elif list_kinds(spec, "loss") == {"squared"}:
        subject, definition = "least-squares regression", "½E(ŷ − y)² − σ²/2"
    else:
        subject, definition = "generalized linear models", "(the mean loss less that of w*)"
    yield (
        f"We used sgdsweep {json.loads(tree.attrs['versions'])['sgdsweep']} to study {subject} on "
        f"{'a fixed training set' if find_dim('samples', grid) else 'fresh samples'}"
        f"{', from w = 0' * (list_kinds(spec, 'init') == {'zero'})}, with "
        "gradients averaged over each batch and the learning rate η = γ/d."
    )
    settings = (f"{name} {text}" for name, text in describe_settings(spec).items())
    yield f"The settings were: {'; '.join(settings)}."
    if parameters := dict.fromkeys(_iter_unnamed_parameters(spec)):
        yield f"Further parameters were: {'; '.join(parameters)}."
    risk = f"excess population risk {definition}" if risk == "excess risk" else risk
    unit, _, formula = CLOCKS[time.clock].long_name.rpartition(" ")
    yield (
        f"We report the {risk} "
        f"at {time.count:,} times, up to {format_number(time.end, 6)} {unit}"
        f"{f', counted as {formula} after k updates' * (time.clock != 'step')}."
    )


def _iter_detail_sentences(tree: xr.DataTree, spec: Spec, codes: Collection[int]) -> Iterator[str]:
    grid = spec["grid"]
    if "tuned_fraction" in grid:
        # The store does not record which of the two decided where a prediction is approximate.
        by = ", by the predicted mean or by separate pilot trials"
        if spec["tune"] == "final_median" or not {*codes} & {*TITLES, PENDING}:
            by = ", by separate pilot trials"
        elif {*codes} == {EXACT}:
            by = ", by the exact mean"
        yield f"The best γ of each setting minimises {_TUNING_GOALS[spec['tune']]}{by}."
    if "stability_fraction" in grid and "dana" in list_kinds(spec, "optimizer"):
        yield "For DANA, the limit of stability is that of plain SGD."
    for kind, entry in find_user_functions(tree).items():
        yield f"The function {kind} is our own; the store has its source (hash {entry['digest']})."
    if list_kinds(spec, "test_spectrum") - {"same"}:
        yield "The risk is taken on the test spectrum, along the training spectrum's eigenvectors."
    if spec["fresh_problems"]:
        yield "Each trial had its own random features, rotation, training set and split."
        yield "Where the mean is exact, a relative step size referred to that trial's problem."
    if any(spectrum.get("levels") for spectrum in to_list(grid["spectrum"])):
        yield "Eigenvalues were merged in logarithmic bins, keeping the trace."
    if EXACT in codes:
        yield "Exact means solve the recursion of the second moments, to a relative error of 10⁻⁶."
    if others := [describe_prediction(code) for code in codes if code in TITLES and code != EXACT]:
        yield f"Where there is no exact mean, a predicted curve is {', or '.join(others)}."


def find_user_functions(tree: xr.DataTree) -> dict[str, dict[str, Any]]:
    """Return the `source` and `digest` of each of the user's own functions, by its name."""
    functions = {e["kind"]: e for e in iter_entries(get_spec(tree)) if "digest" in e}
    observables = json.loads(tree.attrs.get("observables", "{}"))
    return functions | {name: entry for name, entry in observables.items() if entry["digest"]}


def write_methods(tree: xr.DataTree, status: Status) -> str:
    """Return the paragraph. It claims only the trials and predictions that the store holds."""
    spec, codes = get_spec(tree), np.unique(tree["prediction"]).tolist()
    sentences = [*_iter_setup_sentences(tree, spec), *_iter_detail_sentences(tree, spec, codes)]
    if spec["trials"]:
        processes = format_values([PROCESSES[name].long_name for name in spec["processes"]])
        if list_kinds(spec, "optimizer") - {"sgd"}:
            processes = f"each optimizer, by the process {format_values(spec['processes'])}"
        unfinished = status.missing + status.failed
        sentences.append(
            f"For each setting we {'planned' if unfinished else 'ran'} {spec['trials']:,} "
            f"independent trials of {processes} (seed {spec['seed']}); settings that differ only "
            "in the step size, the schedule or the optimizer may share their random draws."
        )
        if unfinished:
            sentences.append(f"Only {status.done:,} of all {status.done + unfinished:,} have run.")
        sentences.append("Intervals are at 95%, by the bootstrap over trials or Student's t.")
    return " ".join(sentences)
