"""The tables that answer what a sweep varies, the most informative first."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.grid.axes import find_dim
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.declaration import Fit, spans_horizons
from sgdsweep.results.answer import (
    Answer,
    Index,
    find_main_process,
    get_main_title,
    read_value,
    sample_rows,
    select_main_process,
)
from sgdsweep.results.comparison import build_comparison
from sgdsweep.results.fits import FitResult, explain_missing_interval, read_fit, read_variable
from sgdsweep.results.labels import get_coordinate, list_kinds
from sgdsweep.results.text import MISSING, format_interval, format_number
from sgdsweep.store.metadata import get_risk_name, get_spec
from sgdsweep.store.schema import PHASES

_FIRST_ROW_COUNT, _LATER_ROW_COUNT = 12, 4  # at most, in the first answer and in each later one
_MIN_STEP_SIZES_FOR_LIMIT = 4
_MAX_LOADED_CELLS = 1000  # up to which one read of a variable is cheaper than one for each row
_FINITE_SPECTRA = {"dataset", "file", "array"}  # each d is another problem, with no limit in d
_REQUESTED_GROUPS = ("frontier", "saturation", "budget", "stopping")  # no sweep has one by accident


def list_answers(tree: xr.DataTree, is_complete: bool) -> list[Answer]:
    """Return the answers of a store. Unless it `is_complete`, its reductions may be missing."""
    groups, spec = set(tree.children), get_spec(tree)
    answers: list[Answer] = []

    def add_answer(build: Callable[..., Answer | None], *arguments: Any) -> None:
        if answer := build(tree, *arguments, _LATER_ROW_COUNT if answers else _FIRST_ROW_COUNT):
            answers.append(answer)

    compares = "saturation" not in groups  # whose fit is the fair comparison
    fits_come_first = bool(groups & {"frontier", "stopping"})
    if compares and not fits_come_first:
        add_answer(build_comparison, is_complete)
    for group in (group for group in _REQUESTED_GROUPS if group in groups):
        fits_by_dims: dict[Any, list[Fit]] = {}
        for fit in (fit for fit in REDUCTIONS[group].fits if fit.predicted in tree[group]):
            fits_by_dims.setdefault(tree[group].variables[fit.predicted].dims, []).append(fit)
        for fits in fits_by_dims.values():
            add_answer(_build_fit_table, group, fits)
    if compares and fits_come_first:
        add_answer(build_comparison, is_complete)
    if compares and spec["targets"] and not groups & {"budget", "frontier"}:
        add_answer(_build_passage_table)
    if not answers:
        add_answer(_build_limit_table)
    # At equal flops each d is at another stage, and on a training set the risk is no power law.
    if spec["time"]["clock"] != "flops" and not groups & set(_REQUESTED_GROUPS):
        if "scaling" in groups and (not answers or spans_horizons(tree.sizes)):
            add_answer(_build_fit_table, "scaling", REDUCTIONS["scaling"].fits)
        has_limit = not list_kinds(spec, "spectrum") <= _FINITE_SPECTRA
        if "concentration" in groups and not answers and has_limit:
            add_answer(_build_fit_table, "concentration", REDUCTIONS["concentration"].fits)
    if not answers or answers[0].group == "concentration":
        is_small = tree.variables["volterra"].size <= _FIRST_ROW_COUNT * tree.sizes["t"]
        row_count = _FIRST_ROW_COUNT if is_small or not answers else _LATER_ROW_COUNT
        answers.append(_build_final_risk_table(tree, row_count))
    if "escape" in groups:
        add_answer(_build_fit_table, "escape", REDUCTIONS["escape"].fits)
    return answers


def _build_fit_table(
    tree: xr.DataTree, group: str, fits: Sequence[Fit], max_rows: int
) -> Answer | None:
    """Tabulate `fits`. Unless the sweep asks for them, they need a value to be shown."""
    reduction, spec = REDUCTIONS[group], get_spec(tree)
    theory = reduction.prediction_title or get_main_title(tree)

    def read(path: str) -> Any:
        return read_variable(tree, path).isel(find_main_process(tree), missing_dims="ignore")

    arrays = {fit: read_fit(read, group, fit, fit.measured in tree[group]) for fit in fits}
    values = (each[key] for each in arrays.values() for key in ("measured", "predicted"))
    is_requested = group in _REQUESTED_GROUPS and max_rows == _FIRST_ROW_COUNT
    if not is_requested and not any(array.notnull().any() for array in values):
        return None
    columns = {heading: read(f"{group}/{name}") for heading, name in reduction.columns.items()}
    notes = Counter[str]()

    def get_texts(index: Index) -> dict[str, str]:
        texts, row_notes = dict[str, str](), set[str]()
        for fit in fits:
            result = FitResult(*(read_value(array, index) for array in arrays[fit].values()))
            name = fit.title.partition(" ∝")[0] if len(fits) > 1 else ""
            fields = _format_fit_columns(result, fit, theory)
            texts |= {f"{name}\n{heading}".lstrip(): text for heading, text in fields.items()}
            lines = [f"No value: {result.reason}"] * bool(result.reason)
            # A column without any prediction is not shown, and needs no explanation.
            is_shown = arrays[fit]["predicted"].notnull().any()
            if is_shown and result.predicted_reason not in ("", result.reason):
                lines.append(f"No prediction: {result.predicted_reason}")
            if np.isnan(result.low) and not np.isnan(result.measured):
                lines.append(f"No interval: {explain_missing_interval(spec, group, fit)}")
            row_notes |= {(name and f"{name}. ") + line for line in lines}
        for heading, array in columns.items():
            value = read_value(array, index)
            if heading == "phase":
                value = PHASES[value] if value > 0 else np.nan
            texts[heading.format(theory=theory)] = format_number(value)
        notes.update(sorted(row_notes))
        return texts

    cells = arrays[fits[0]]["predicted"]
    rows = sample_rows(tree, cells, max_rows, get_texts)
    lines = [f"{text} ({count} of these rows)." for text, count in notes.items()]
    title = reduction.title if len(fits) > 1 else fits[0].title
    return Answer(title, group, rows, cells.size, [*lines, *reduction.list_notes(spec)])


def _format_fit_columns(result: FitResult, fit: Fit, theory: str) -> dict[str, str]:
    def format_either(measured: float, predicted: float) -> str:
        return format_number(predicted if np.isnan(measured) else measured)

    prefactor = format_either(result.prefactor, result.predicted_prefactor)
    return {
        "trials": format_number(result.measured),
        "95% interval": format_interval(result.low, result.high),
        theory: format_number(result.predicted),
        "prefactor": prefactor if fit.reports_prefactor else MISSING,
        "end slope": format_either(result.end_slope, result.predicted_end_slope),
    }


def _build_passage_table(tree: xr.DataTree, max_rows: int) -> Answer:
    predicted, theory = select_main_process(tree, "expected_steps"), get_main_title(tree)
    trials = select_main_process(tree, "steps_to_target") if "steps_to_target" in tree else None

    def get_texts(index: Index) -> dict[str, str]:
        median = np.nan if trials is None else np.median(read_value(trials, index))
        updates = {"median": median, theory: read_value(predicted, index)}
        texts = {name: "never" if k == np.inf else format_number(k) for name, k in updates.items()}
        if trials is not None and np.isnan(median):
            texts["median"] = "unfinished"
        if tree.sizes["d"] > 1 and np.isfinite(median):
            texts["median / d"] = format_number(median / read_value(tree["d"], index))
        return texts

    rows = sample_rows(tree, predicted, max_rows, get_texts)
    return Answer("Updates to reach the target", "", rows, predicted.size)


def get_limit_path(tree: xr.DataTree) -> str:
    """Return the variable that holds each cell's stability limit, which is NaN if it has none."""
    return "process_gamma_max" if "process_gamma_max" in tree else "gamma_max"


def _build_limit_table(tree: xr.DataTree, max_rows: int) -> Answer | None:
    """Tabulate the stability limits, if the step sizes reach past them."""
    step, select = str(find_dim("gamma", tree.sizes)), functools.partial(select_main_process, tree)
    is_unstable = select("stability/unstable").load() == 1
    if tree.sizes[step] < _MIN_STEP_SIZES_FOR_LIMIT or not is_unstable.any():
        return None
    exact = select(get_limit_path(tree)).isel({step: 0}, missing_dims="ignore")
    columns = {"rule of thumb": select("gamma_rule").where(exact.notnull()), "exact": exact}
    if "diverged" in tree["stability"]:
        gamma = is_unstable["gamma"].where(select("stability/diverged") > 0)
        columns["least γ at which\na trial diverged"] = gamma.min(step)
    cells = is_unstable.isel({step: 0})
    rows = sample_rows(tree, cells, max_rows, functools.partial(_format_values, columns))
    return Answer("The stability limit of γ", "stability", rows, cells.size)


def _build_final_risk_table(tree: xr.DataTree, max_rows: int) -> Answer:
    paths = {"median": "bands/risk_median", "mean": "bands/risk_mean"} if "bands" in tree else {}
    paths |= {get_main_title(tree): "predicted_risk", "Volterra": "volterra"}
    columns = {name: select_main_process(tree, path).isel(t=-1) for name, path in paths.items()}
    time = format_number(get_coordinate(tree, "t").values[-1])
    title = f"{get_risk_name(tree.attrs).capitalize()} at t = {time}"
    cells = columns["Volterra"]
    if cells.size <= _MAX_LOADED_CELLS:
        columns = {name: array.load() for name, array in columns.items()}
    rows = sample_rows(tree, cells, max_rows, functools.partial(_format_values, columns))
    return Answer(title, "", rows, cells.size)


def _format_values(columns: Mapping[str, Any], index: Index) -> dict[str, str]:
    return {name: format_number(read_value(array, index), 4) for name, array in columns.items()}
