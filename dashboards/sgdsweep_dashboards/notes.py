"""The notes that every view gets, from the state of the cells that it shows."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from sgdsweep.arrays import Labelled
from sgdsweep.results.reasons import EXACT, describe_prediction
from sgdsweep_dashboards.plot import Note, make_note
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.traces import VERTEX, TracedPlot


def _note_cells(data: Selection, mask: Labelled, everywhere: str, somewhere: str) -> Note:
    """Return a note on `mask`, which may hold for only some of the cells that one series draws."""
    drawn = [dim for dim in mask.dims if dim not in data.dimensions]
    return make_note(mask.any(drawn), lambda a: everywhere if a else somewhere, mask.all(drawn))


def list_state_notes(data: Selection) -> list[Note]:
    """Return notes on each prediction that is not an exact mean, and on unfinished trials."""
    codes, notes = data.read("prediction"), []
    for code in sorted(set(np.unique(codes).tolist()) - {EXACT}):
        suffix = f": {describe_prediction(code)}."
        texts = f"Prediction{suffix}", f"Prediction in some cells{suffix}"
        notes.append(_note_cells(data, codes == code, *texts))
    if data.has("done"):
        texts = "No trial has run yet.", "Some trials are unfinished."
        notes.append(_note_cells(data, ~data.read("done"), *texts))
    return notes


def list_empty_notes(data: Selection, plots: list[TracedPlot]) -> Iterator[Note]:
    """Yield a note for each main plot, which says why it is empty in the cells where it is."""
    for plot, _, traces in plots:
        labels = (t.arrays["label"].isel({VERTEX: 0}) for t in traces if t.layer.sets_limits)
        is_empty = functools.reduce(operator.and_, (label == "" for label in labels))
        reason = plot.empty_reason
        if not data.tree.attrs["complete"]:
            reason = "the run is unfinished"
        elif not data.spec["trials"]:
            reason = f"the sweep has no trials, and {reason}"
        if not plot.is_minor:
            yield make_note(is_empty, f"“{plot.title or plot.y_label}” has no values: {reason}.")
