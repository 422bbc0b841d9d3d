"""The winners' table: which optimizer or schedule is best, by how much, and how surely."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats
from sgdsweep.grid.axes import find_dim, get_symbol
from sgdsweep.reduce import REDUCTIONS, competitors
from sgdsweep.reduce.bootstrap import MIN_TRIALS_FOR_INTERVAL
from sgdsweep.reduce.declaration import Spec
from sgdsweep.results.answer import (
    Answer,
    Index,
    Row,
    get_main_title,
    make_row,
    read_value,
    sample_indices,
    select_main_process,
)
from sgdsweep.results.labels import get_coordinate
from sgdsweep.results.reasons import EXACT, PENDING
from sgdsweep.results.text import (
    MISSING,
    format_cell,
    format_distinct,
    format_interval,
    format_number,
)
from sgdsweep.spec.base import to_list
from sgdsweep.store.metadata import get_risk_name, get_spec

_SIGNIFICANCE_LEVEL = 0.05
_TIE_TOLERANCE = 5e-4  # a ratio this near 1 would need over four digits
_NOTES = {
    "unfinished": "No winner and no test yet where a method is unfinished; numbers are risks.",
    "ranked_by_theory": "No test yet where trials are unfinished; exact means rank the methods.",
    "unpredicted": "No winner where a method has no prediction; numbers are risks.",
    "untested": f"No interval and no test, which need {MIN_TRIALS_FOR_INTERVAL} trials.",
    "interval": "Beneath each ratio is its 95% interval.",
    "exact": "Where every method has an exact mean, those select the best.",
    "insignificant": "? The difference from the best is not significant ({test}, p ≥ 0.05).",
    "significant": "Each difference is significant ({test}, p < 0.05).",
    "step_at_edge": "* The method's best step size is at the edge of the grid; widen the grid.",
}


def list_methods(tree: xr.DataTree) -> dict[tuple[str, ...], Index]:
    """Return each method's index, by its labels along the compared dimensions."""
    dims, methods = competitors.find_method_dims(get_spec(tree)), {}
    labels = [[format_cell({dim: x}) for x in get_coordinate(tree, dim).values] for dim in dims]
    for entries in itertools.product(*map(enumerate, labels)):
        indices, texts = zip(*entries, strict=True)
        methods[texts] = dict(zip(dims, indices, strict=True))
    return methods


def _iter_families(tree: xr.DataTree, spec: Spec) -> Iterator[tuple[str, Floats]]:
    """Yield each family of methods that differ in one number, such as adam(beta2=...).

    Each is a heading, and that number for each method, which is NaN outside the family.
    """
    methods = list_methods(tree).values()
    for dim in competitors.find_method_dims(spec):
        indices, labels = [index[dim] for index in methods], get_coordinate(tree, dim).values
        if labels.dtype.kind in "if":
            if labels.size >= 3:
                yield f"best {get_symbol(dim)}", labels[indices] * 1.0
            continue
        kinds = np.array([entry["kind"] for entry in to_list(spec["grid"][dim])])
        parameters = {
            str(name).removeprefix(f"{dim}_"): coordinate.values
            for name, coordinate in tree.coords.variables.items()
            if coordinate.dims == (dim,) and coordinate.dtype.kind in "if"
        }
        for kind in dict.fromkeys(kinds):
            is_kind = kinds == kind
            varied = [name for name, v in parameters.items() if np.unique(v[is_kind]).size > 1]
            # Two methods with names of their own, such as sgd and heavy ball, are no scan.
            if len(varied) == 1 and (is_kind.sum() > 2 or f"{varied[0]}=" in labels[is_kind][0]):
                values = np.where(is_kind, parameters[varied[0]], np.nan)[indices]
                yield f"best {varied[0]}\nof {format_number(str(kind))}", values


def _format_best(values: Floats, ratios: Floats) -> str:
    """Return the family's value that has the least of `ratios`, and whether the grid ends there."""
    values, ratios = values[~np.isnan(values)], ratios[~np.isnan(values)]
    best = values[ratios.argmin()]
    can_extend = best in (values.min(), values.max()) and best not in (0, np.inf)
    text = format_number(best, 6) + " (at the edge)" * bool(can_extend)
    return text if np.isfinite(ratios.min()) else MISSING


def _format_ratios(ratios: Floats, means: Floats, missing: Any) -> list[str]:
    """Return each ratio, or the mean where there is no winner, or `missing` without a mean."""

    def format_one(ratio: float, mean: float, missing: str) -> str:
        if not np.isfinite(mean):
            return "diverged" if mean > 0 else missing
        if np.isnan(ratio):
            return format_number(mean)
        if abs(ratio - 1) < _TIE_TOLERANCE:
            return "best" if ratio == 1 else "≈1×"
        return f"{format_distinct([ratio, 1.0], 3)[0]}×"

    return [format_one(*each) for each in np.broadcast(ratios, means, missing)]


class _TableBuilder:
    """Formats rows from the group `comparison`, and collects the keys of the notes they need."""

    def __init__(self, tree: xr.DataTree, is_complete: bool) -> None:
        self._tree, self._spec = tree, get_spec(tree)
        self._dims = competitors.find_method_dims(self._spec)
        self.step = str(find_dim("gamma", tree.sizes))
        self._root = select_main_process(tree, "/")
        # A run writes the group last, and an older store lacks it. Each row is then reduced here.
        is_stored = is_complete and "median_risk" in tree.children.get("comparison", ())
        self._stored = select_main_process(tree, "comparison/").compute() if is_stored else None
        self._headings = ["\n".join(labels) for labels in list_methods(tree)]
        self._families = list(_iter_families(tree, self._spec))
        reduced = REDUCTIONS["comparison"].get_reduced_dims(self._spec, tree.sizes)
        self.sizes = {d: n for d, n in self._root.prediction.sizes.items() if d not in reduced}
        self.note_keys: set[str] = set()
        self.best_ranks = dict.fromkeys(self._headings, math.inf)

    def build_row(self, index: Index) -> Row:
        """Return the row at `index`. If that has no step size, each method takes its best."""
        setting = {dim: at for dim, at in index.items() if dim != self.step}
        if self._stored is None:
            data = REDUCTIONS["comparison"](self._root.isel(setting))
        else:
            data = self._stored.isel(setting)
        prefix = "" if self.step in index else "best_"

        def read(name: str) -> Any:
            array = data[name.format(prefix)].transpose(*self._dims, ...)
            return read_value(array, index).ravel()

        codes = self._root.prediction.transpose(*self._dims, ...)
        texts, ranking, means = self._format_methods(read, read_value(codes, index))
        columns = {}
        if prefix and self._tree.sizes[self.step] > 1:
            columns[get_symbol(self.step)] = "best"
            at_edge = read("best_at_edge" if self._spec["trials"] else "predicted_best_at_edge")
            for method in np.flatnonzero(at_edge & np.isfinite(means)):
                texts[method][0] += "*"
                self.note_keys.add("step_at_edge")
        for heading, rank in zip(self._headings, np.argsort(np.argsort(ranking)), strict=True):
            self.best_ranks[heading] = min(self.best_ranks[heading], rank)
        min_mean = np.nan if np.isnan(ranking).all() else means[np.nanargmin(ranking)]
        columns["least"] = format_number(min_mean)
        columns |= dict(zip(self._headings, map("\n".join, texts), strict=True))
        columns |= {name: _format_best(values, ranking) for name, values in self._families}
        row = make_row(self._tree, index, columns)
        return row._replace(cell={**row.cell, "best": str(bool(prefix)).lower()})

    def _format_methods(self, read: Any, codes: Any) -> tuple[list[list[str]], Floats, Floats]:
        """Return each method's lines of text, the ratios that rank the methods, and their means."""
        is_pending = (codes == PENDING).reshape(len(self._headings), -1).any(axis=-1)
        exact_ratios, exact_means = read("predicted_{}risk_ratio"), read("predicted_{}mean_risk")
        missing = np.where(is_pending, "unfinished", "no prediction")
        predictions = _format_ratios(exact_ratios, exact_means, missing)
        if not self._spec["trials"]:
            if np.isnan(exact_means).any():
                self.note_keys.add("unfinished" if is_pending.any() else "unpredicted")
            return [[text] for text in predictions], exact_ratios, exact_means
        statistic = competitors.get_compared_statistic(self._spec)
        ratios, means = read("{}risk_ratio"), read(f"{{}}{statistic}_risk")
        is_exact = statistic == "mean" and (codes == EXACT).all()
        texts = [[text] for text in _format_ratios(ratios, means, "unfinished")]
        is_finished = not np.isnan(means).any()
        if not is_finished:
            self.note_keys.add("ranked_by_theory" if is_exact else "unfinished")
        elif self._spec["trials"] < MIN_TRIALS_FOR_INTERVAL:
            self.note_keys.add("untested")
        else:
            tests = (read(f"{{}}risk_ratio_{suffix}") for suffix in ("low", "high", "p_value"))
            for lines, low, high, p_value in zip(texts, *tests, strict=True):
                if lines[0].endswith("×"):
                    is_significant = bool(p_value < _SIGNIFICANCE_LEVEL)
                    lines[0] += "?" * (not is_significant)
                    self.note_keys.add("significant" if is_significant else "insignificant")
                    if not np.isnan(low + high):
                        lines.append(format_interval(low, high).replace(" to ", "–"))
                        self.note_keys.add("interval")
        if is_exact:
            self.note_keys |= {"exact"} if is_finished else set()
            for lines, text in zip(texts, predictions, strict=True):
                lines += [f"exact {text}"] * (text != lines[0] or text.endswith("×"))
        return texts, exact_ratios if is_exact else ratios, means


def _iter_update_notes(tree: xr.DataTree) -> Iterator[str]:
    """Say how many updates each batch schedule takes, relative to the first."""
    updates: Any = tree["last_update"].load()
    labels = list(map(format_number, updates.batch_schedule.values))
    for index in range(1, len(labels)) if (updates >= 0).all() else ():
        share = updates.isel(batch_schedule=index) / updates.isel(batch_schedule=0)
        if (share != 1).any():
            yield f"{labels[index]} takes {share.mean():.0%} of the updates of {labels[0]}."


def build_comparison(tree: xr.DataTree, is_complete: bool, max_rows: int) -> Answer | None:
    """Return the table of each method's risk relative to the best; None without two methods."""
    spec = get_spec(tree)
    if not (dims := competitors.find_method_dims(spec)):
        return None
    builder = _TableBuilder(tree, is_complete)
    # Each setting has a row for every step size if those fit, and one with the best of each method.
    setting_count, step_count = math.prod(builder.sizes.values()), tree.sizes[builder.step]
    lists_steps = step_count > 1 and setting_count * (step_count + 1) <= max_rows
    steps: list[Index] = [*({builder.step: i} for i in range(step_count * lists_steps)), {}]
    settings = sample_indices(builder.sizes, max_rows)
    rows = [builder.build_row(setting | step) for setting in settings for step in steps]
    keys = builder.note_keys
    if keys & {"insignificant", "unfinished", "ranked_by_theory"}:
        keys.discard("significant")
    statistic = competitors.get_compared_statistic(spec)
    test = "paired t-test" if statistic == "mean" else "paired bootstrap"
    notes = [text.format(test=test) for key, text in _NOTES.items() if key in keys]
    source = f"trial {statistic}" if spec["trials"] else get_main_title(tree)
    # Only the `MAX_METHODS` best are shown, and any other that wins some row.
    ordered = sorted(builder.best_ranks, key=builder.best_ranks.__getitem__)
    if hidden := [name for name in ordered[competitors.MAX_METHODS :] if builder.best_ranks[name]]:
        rows = [Row(cell, {k: texts[k] for k in texts if k not in hidden}) for cell, texts in rows]
        notes.append(f"{len(hidden)} further methods are in `sgdsweep table STORE comparison`.")
    notes += _iter_update_notes(tree) if "batch_schedule" in dims else ()
    is_risk = competitors.get_compared_observable(spec) == "risk"
    title = (
        f"{'Least' if competitors.stops_early(spec) else 'Final'} "
        f"{get_risk_name(tree.attrs) if is_risk else 'distance to w∗'} "
        f"({source}) of each {' and '.join(dims)}"
        f"{' at its best d' * competitors.selects_best_d(spec)}, as a multiple of the least"
    )
    return Answer(title, "comparison", rows, setting_count * len(steps), notes)
