"""Risk: an observable's median and band beside its predictions, with the residual beneath."""

from statistics import NormalDist

import numpy as np
import xarray as xr

from sgdsweep.reduce.statistics import find_worst_ratio
from sgdsweep.results.text import format_ratio
from sgdsweep.store.metadata import get_spec
from sgdsweep_dashboards.plot import Layer, Note, Page, Plot, make_note
from sgdsweep_dashboards.selection import Selection, Settings, list_grid_dims
from sgdsweep_dashboards.view import Option, View
from sgdsweep_dashboards.views.curves import (
    get_axis_options,
    get_prediction_path,
    make_curve_plot,
    make_outcome_notes,
)
from sgdsweep_dashboards.views.layers import XAxis

_SINGLE_TRIALS = slice(10)
_MAX_VOLTERRA_GAP = 0.05  # relative to the exact mean, beyond which a note says so
_RESIDUAL_BOUNDS = (-2.0, 2.0)
_SWITCHES = {
    "volterra": ("Volterra curve", True),
    "exact_mean": ("exact mean or mean field", True),
    "mean": ("trial mean", False),
    "limit": ("limit d → ∞", False),
    "floor": ("floor", False),
    "predicted_band": ("predicted band", False),
    "trials": ("single trials", False),
}


def _get_options(tree: xr.DataTree, settings: Settings) -> dict[str, Option]:
    options = {"observable": Option("observable", "risk", tuple(get_spec(tree)["observables"]))}
    options |= {key: Option(*switch, toggles_layers=True) for key, switch in _SWITCHES.items()}
    return options | get_axis_options(tree, settings)


def _list_axes(tree: xr.DataTree, options: Settings) -> list[str]:
    """Return the grid's axes, and the further dimensions of an observable that is an array."""
    dims = list(tree[f"expected_{options['observable']}"].dims)
    return [*list_grid_dims(tree), *map(str, dims[dims.index("t") + 1 :])]


def _make_theory_layers(x: XAxis) -> list[Layer]:
    """Return the predictions that exist for the risk alone."""
    data, read = x.data, x.data.read
    volterra = read("volterra").where(read("stability/unstable") != 1)
    layers = [
        x.make_layer("Volterra", "dashed", volterra, switch="volterra"),
        x.make_layer("limit d → ∞", "dashdot", read("volterra_limit"), switch="limit"),
        x.make_layer("floor", "long_dashes", read("expected_floor"), switch="floor"),
    ]
    for level in data.spec["quantiles"][0], data.spec["quantiles"][-1]:
        offset = NormalDist().inv_cdf(min(max(level, 1e-3), 1 - 1e-3)) * read("predicted_std")
        name, edge = f"predicted {100 * level:g}% quantile", read("predicted_risk") + offset
        layer = x.make_layer(name, "faint_dashes", edge, switch="predicted_band", sets_limits=False)
        layers.append(layer)
    return layers


def _make_residual_plot(x: XAxis, name: str) -> Plot:
    """Compare the trial mean with its prediction, which estimates the same quantity."""
    data, predicted = x.data, x.data.read(get_prediction_path(name))
    residual = data.read(f"bands/{name}_mean") / predicted - 1
    # Few trials miss a heavy tail, so the spread is never taken below the predicted one.
    std = np.fmax(data.read(f"bands/{name}_std"), data.read("predicted_std") * (name == "risk"))
    error = 2 * std / data.spec["trials"] ** 0.5 / abs(predicted)
    layers = [
        x.make_layer("± 2 standard errors", "band", residual - error, residual + error),
        x.make_layer("trial mean / prediction − 1", "thin", residual),
        Layer("", "dashed", (), None, xr.Variable((), 0.0), is_data=False),
    ]
    plot = x.make_plot("", "mean / theory − 1 (±\u00a02\u00a0s.e.)", layers, log_y=False)
    return plot._replace(y_bounds=_RESIDUAL_BOUNDS, is_stacked=True, is_minor=True)


def _make_volterra_note(data: Selection) -> Note:
    """Say how far off the Volterra curve is, while the exact mean is hidden."""
    ratios = data.read("volterra") / data.read("expected_risk")
    ratio = xr.apply_ufunc(find_worst_ratio, ratios, input_core_dims=[["t"]])
    is_off = (abs(ratio - 1) > _MAX_VOLTERRA_GAP) & (data.read("stability/unstable") != 1)
    text = "The Volterra curve is up to {} the exact mean."
    note = make_note(is_off, lambda value: text.format(format_ratio(value)), ratio)
    return note._replace(hidden_by="exact_mean")


def _build_page(data: Selection) -> Page:
    name, x = data.options["observable"], XAxis.read(data, "t")
    plot, notes = make_curve_plot(data, name, switch="exact_mean"), make_outcome_notes(data)
    mean = x.make_layer("trial mean", "thin", data.read(f"bands/{name}_mean"), switch="mean")
    # The trials are read only while they are shown. Until then, their mean enables the switch.
    trials = mean._replace(name="single trials", mark="faint", switch="trials", sets_limits=False)
    if data.options["trials"]:
        trials = trials._replace(along=("trial", "t"), y=data.read(name, trial=_SINGLE_TRIALS))
    layers = [trials, *plot.layers, mean]
    if name == "risk":
        layers += _make_theory_layers(x)
        notes.append(_make_volterra_note(data))
    plots = [plot._replace(layers=layers)]
    if data.has_trials and data.read(get_prediction_path(name)).notnull().any():
        plots.append(_make_residual_plot(x, name))
    return Page(plots, notes)


risk = View("risk", _build_page, _list_axes, _get_options)
