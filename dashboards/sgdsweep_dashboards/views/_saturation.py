"""Saturation: the updates and the samples to reach a target, against the batch size."""

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep_dashboards.plot import Note, Page, make_note
from sgdsweep_dashboards.selection import Selection, Settings, list_grid_dims
from sgdsweep_dashboards.style import Mark
from sgdsweep_dashboards.view import Option, View
from sgdsweep_dashboards.views.layers import XAxis, make_fit_notes, make_vertical_line

_DESCENT_NAME = "gradient descent at the same γ"
_KNEES: dict[str, tuple[Mark, str]] = {
    "fitted knee": ("dashdot", "saturation/batch_critical_fit"),
    "predicted knee": ("dashed", "saturation/batch_critical_predicted"),
}


def _make_notes(data: Selection, dim: str, updates: Labelled) -> list[Note]:
    masks, notes = {"the target is not reached by the last time": updates == np.inf}, []
    if data.options["best"]:
        is_at_edge = data.read("saturation/best_at_edge") == 1
        masks["the best step size is the grid's first or last"] = is_at_edge
        is_outside = data.read("saturation/knee_outside") == 1
        notes += make_fit_notes(data, "saturation")
        notes.append(make_note(is_outside, "The knee lies outside the batch sizes fitted."))
    for text, mask in masks.items():
        notes.append(make_note(mask.any(dim), f"At {{}} of the batch sizes {text}.", mask.sum(dim)))
    return notes


def _build_page(data: Selection) -> Page:
    x, is_best, plots = XAxis.read(data, "batch"), data.options["best"], []
    # A store of release 0.1 has only the first passage.
    is_settled = not is_best and data.has("saturation/predicted_settled_steps")
    prefix, name = "saturation/" + "best_" * is_best, "settled_steps" if is_settled else "steps"
    predicted, descent = data.read(f"{prefix}predicted_{name}"), data.read(f"{prefix}gd_steps")
    reason = "no number of updates is finite and positive"
    for label, formula, scale in ("updates", "", 1), ("samples", " (updates × B)", x.values):
        layers = [
            *x.make_estimates("trial mean", prefix + name, scale),
            *x.make_predictions(predicted * scale),
            x.make_layer(_DESCENT_NAME, "faint", descent * scale, sets_limits=False),
        ]
        for text, (mark, path) in _KNEES.items() if is_best else ():
            layers.append(make_vertical_line(text, mark, data.read(path)))
        title = f"{label.capitalize()} until the risk stays at the target"
        plots.append(x.make_plot(title, label + formula, layers, empty_reason=reason))
    return Page(plots, _make_notes(data, x.dim, data.read(prefix + name).fillna(predicted)))


def _list_axes(tree: xr.DataTree, options: Settings) -> list[str]:
    return [*list_grid_dims(tree, "batch", *["gamma"] * options["best"]), "target"]


_OPTIONS = {"best": Option("at the best step size", True)}
saturation = View("saturation", _build_page, _list_axes, _OPTIONS, group="saturation")
