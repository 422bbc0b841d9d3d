"""Overlaps: each entry of the order parameters over time, in the trials and in theory."""

import xarray as xr

from sgdsweep.spec.processes import OBSERVABLES
from sgdsweep.store.schema import PREDICTIONS
from sgdsweep_dashboards.plot import Layer, Page, Plot, make_note
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.style import COLOURS, SHARED_COLOUR
from sgdsweep_dashboards.view import View
from sgdsweep_dashboards.views.curves import get_axis_options, make_curve_plot, make_outcome_notes
from sgdsweep_dashboards.views.layers import make_fit_notes

_TITLES = {"teacher_overlap": "Student with teacher", "student_overlap": "Student with itself"}
_MEAN_CODE = list(PREDICTIONS).index("order_parameters")


def _find_missing(tree: xr.DataTree) -> str | None:
    is_recorded = any(f"expected_{name}" in tree for name in _TITLES)
    return None if is_recorded else f"the observable {' or '.join(_TITLES)}"


def _make_overlap_plot(data: Selection, name: str) -> Plot:
    """Draw one trial wherever chance may permute the units, which a mean would then mix."""
    t, along = data.read("t"), (*OBSERVABLES[name].dims, "t")
    is_mean = data.read("prediction") == _MEAN_CODE
    mean = data.read(f"bands/{name}_mean").where(is_mean)
    first = data.read(name, trial=0).where(~is_mean)
    theory = data.read(f"predicted_{name}")
    layers = [
        Layer(f"mean of {data.spec['trials']:,} trials", "line", along, t, mean, colour=COLOURS[1]),
        Layer("first trial", "line", along, t, first, colour=COLOURS[1]),
        Layer("predicted overlaps", "dashed", along, t, theory, colour=SHARED_COLOUR),
    ]
    label = f"entries of {OBSERVABLES[name].formula}"
    return Plot(_TITLES[name], data.get_long_name("t"), label, layers, data.options["log_x"], False)


def _build_page(data: Selection) -> Page:
    plots = [_make_overlap_plot(data, name) for name in _TITLES if data.has(f"expected_{name}")]
    is_single = (data.read("prediction") != _MEAN_CODE) & data.has_trials
    notes = [
        make_note(is_single, "The overlaps are those of the first trial, from its own start."),
        *make_fit_notes(data, "escape"),
        *make_outcome_notes(data),
    ]
    return Page([*plots, make_curve_plot(data, "risk")], notes)


overlaps = View(
    "overlaps", _build_page, options=get_axis_options, overlay="none", find_missing=_find_missing
)
