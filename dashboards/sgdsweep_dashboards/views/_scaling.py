"""Scaling: the risk against updates with its fitted power law, and the local slope."""

import functools

import numpy as np

from sgdsweep.reduce.declaration import spans_horizons
from sgdsweep_dashboards.plot import Page, Plot
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.view import View, list_axes_but_horizon
from sgdsweep_dashboards.views.layers import XAxis, get_curve_bounds, make_fit_notes

_SLOPE_BOUNDS = (-4.0, 2.0)


def _make_fit_plot(data: Selection, by_horizon: bool) -> Plot:
    x, last_update = XAxis(data, "t", data.read("step"), "updates k"), data.read("last_update")
    x = XAxis(data, "horizon", last_update, "horizon, in updates") if by_horizon else x
    read = functools.partial(data.read, t=-1) if by_horizon else data.read
    median, mean = read("bands/risk_median"), read("predicted_risk")
    start, slope = data.read("scaling/fit_start"), data.read("scaling/exponent")
    window = x.values.where((x.values >= start) & (x.values <= last_update))
    fit = np.exp(data.read("scaling/intercept")) * window**slope
    # The legend states the slope of the fit or, without trials, that of the prediction.
    predicted_slope = None if data.has_trials else data.read("scaling/predicted_exponent")
    layers = [
        x.make_layer("median", "points" if by_horizon else "faint", median),
        *x.make_predictions(mean, slope=predicted_slope),
        x.make_layer("fit to the median", "line", fit, slope=slope),
    ]
    title = "Final risk" if by_horizon else "Risk"
    bounds = get_curve_bounds(mean.fillna(median).isel({x.dim: 0}))
    return x.make_plot(title, data.risk_name, layers, y_bounds=bounds)


def _make_slope_plot(data: Selection, by_horizon: bool) -> Plot:
    read = functools.partial(data.read, horizon=-1) if by_horizon else data.read
    x = XAxis(data, "t", read("step"), "updates k")
    layers = [x.make_layer("of the median", "line", read("scaling/local_slope"))]
    layers += x.make_predictions(read("scaling/predicted_slope"))
    title = "Local slope" + " at the longest horizon" * by_horizon
    return x.make_plot(title, "d log risk / d log k", layers, log_y=False, y_bounds=_SLOPE_BOUNDS)


def _build_page(data: Selection) -> Page:
    by_horizon = spans_horizons(data.tree.sizes)
    plots = [_make_fit_plot(data, by_horizon), _make_slope_plot(data, by_horizon)]
    return Page(plots, make_fit_notes(data, "scaling"))


scaling = View("scaling", _build_page, list_axes_but_horizon, group="scaling")
