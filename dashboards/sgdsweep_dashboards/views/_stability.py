"""Stability: the phase diagram over batch and step size, then floors and rates against γ."""

from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.results.answers import get_limit_path
from sgdsweep.results.text import format_number
from sgdsweep_dashboards.plot import Layer, Note, Page, Plot, make_note
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.style import SHARED_COLOUR, Mark
from sgdsweep_dashboards.view import Option, View, draw_along
from sgdsweep_dashboards.views.layers import XAxis

_DIVERGED_RISK = 1e12  # a prediction beyond it counts as diverged
_NO_FLOOR_NOTE = "No floor is measured: no mean risk is seen to settle by the last time."


def _make_line(x: XAxis, name: str, mark: Mark, y: Labelled, **fields: Any) -> Layer:
    """Return a curve along `x`, or a horizontal line if that has only one value."""
    if x.values.sizes[x.dim] > 1:
        return x.make_layer(name, mark, y, **fields)
    return Layer(name, mark, (), None, y.isel({x.dim: 0}, missing_dims="ignore"), **fields)


def _read_limits(data: Selection, whole: Collection[str] = ()) -> tuple[Labelled, Labelled]:
    """Return the exact stability limit and the rule of thumb, in the cells that have a limit."""
    exact = data.read(get_limit_path(data.tree), whole, **{data.get_dim("gamma"): 0})
    return exact, data.read("gamma_rule", whole).where(exact.notnull())


def _make_phase_diagram(data: Selection) -> Plot:
    dims = batch, step = data.get_dim("batch"), data.get_dim("gamma")
    x, y = XAxis.read(data, batch), data.read(step, dims)
    is_risk = data.options["colour"] == "final_risk"
    name, values = "diverged fraction", data.read(f"stability/{data.options['colour']}", dims)
    if is_risk:
        name = f"{'median' if data.has_trials else 'predicted'} final risk (grey: diverged)"
        values = values if data.has_trials else data.read("predicted_risk", dims, t=-1)
        values = values.where(~(values > _DIVERGED_RISK), np.inf)
    unit = (data.read("gamma", dims) / y).isel({step: 0})  # γ for each unit of the step-size axis
    exact, rule = (limit / unit for limit in _read_limits(data, dims))
    # One row or column of cells says little, so there the axes make room for the limits.
    fields = {"sets_limits": min(x.values.size, y.size) == 1, "colour": SHARED_COLOUR}
    layers = [
        Layer(name, "mesh", dims, x.values, y, values),
        _make_line(x, "exact limit", "line", exact, **fields),
        _make_line(x, "rule min(2B/λ̄, 2d/λ_max)", "long_dashes", rule, **fields),
    ]
    reason = "nothing is predicted" if is_risk else "only trials can diverge"
    title, label = f"Phase diagram: {name}", data.get_long_name(step)
    return x.make_plot(title, label, layers, log_z=is_risk, empty_reason=reason)


def _make_notes(data: Selection) -> list[Note]:
    step, (exact, rule) = data.get_dim("gamma"), _read_limits(data)

    def describe_limit(exact: float, rule: float) -> str:
        if np.isnan(exact):
            return "No limit of stability is known for this method."
        suffix = f"; the rule gives {format_number(rule, 4)}" * (not np.isnan(rule))
        return f"The stability limit is γ = {format_number(exact, 4)}{suffix}."

    def is_missing(path: str) -> Any:
        return data.read(path).isnull().all(step)

    is_predicted = data.read("predicted").all(step)
    notes = [make_note(is_predicted, describe_limit, exact, rule)]
    if data.has_trials:
        is_finished = data.read("stability/final_risk").notnull().all(step) & is_predicted
        no_floor = is_finished & is_missing("stability/floor_measured")
        no_rate = is_finished & is_missing("stability/decay_rate_fit")
        notes.append(make_note(no_floor, _NO_FLOOR_NOTE))
        notes.append(make_note(no_rate, _explain_missing_rate, is_missing("expected_floor")))
    return notes


def _explain_missing_rate(lacks_floor: bool) -> str:
    if lacks_floor:
        return "No rate is measured: that needs a predicted floor."
    return "No rate is measured: no run shows a steady one clear of its noise."


def _make_floor_plot(data: Selection, x: XAxis) -> Plot:
    floor = data.read("expected_floor")
    # A curve with one finite value would be invisible, so that value gets a short dash.
    lone = floor.where((floor < np.inf).sum(x.dim) == 1)
    ends = x.values * xr.Variable("end", [0.8, 1.25])
    layers = [
        *x.make_estimates("measured", "stability/floor_measured"),
        _make_line(x, "predicted", data.theory_mark, floor),
        _make_line(x, "Volterra", "dashed", data.read("noise_floor")),
        Layer("predicted", data.theory_mark, (x.dim, "end"), ends, lone, is_data=False),
    ]
    reason = "no finite, positive floor is predicted or measured"
    return x.make_plot("Floor", data.risk_name, layers, empty_reason=reason)


def _make_rate_plot(data: Selection, x: XAxis) -> Plot:
    layers = [
        *x.make_estimates("measured", "stability/decay_rate_fit"),
        _make_line(x, "predicted", data.theory_mark, data.read("stability/decay_rate_predicted")),
        _make_line(x, "Volterra", "dashed", data.read("decay_rate")),
        _make_line(x, "limit d → ∞", "dashdot", data.read("decay_rate_limit")),
    ]
    bounds = -2 * abs(data.read("decay_rate").max(x.dim)), np.inf  # rates of growth dwarf the rest
    plot = x.make_plot("Decay rate", "rate per epoch", layers, log_y=False, y_bounds=bounds)
    return plot._replace(empty_reason="no rate is predicted or measured")


def _build_page(data: Selection) -> Page:
    x = XAxis.read(data, "gamma")
    plots = [_make_phase_diagram(data), _make_floor_plot(data, x), _make_rate_plot(data, x)]
    return Page(plots, _make_notes(data))


_OPTIONS = {"colour": Option("colour", "final_risk", ("final_risk", "diverged"))}
stability = View("stability", _build_page, draw_along("gamma"), _OPTIONS, overlay="batch")
