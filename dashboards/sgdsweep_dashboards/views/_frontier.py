"""Frontier: the risk against flops for each d, their envelope, and the best d."""

import numpy as np

from sgdsweep.arrays import Labelled
from sgdsweep.reduce.declaration import spans_horizons
from sgdsweep.reduce.statistics import MIN_FIT_POINTS
from sgdsweep_dashboards.plot import Page, Plot
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.view import View, list_axes_but_horizon
from sgdsweep_dashboards.views.layers import XAxis, get_curve_bounds, make_fit_notes


def _make_optimum_plot(data: Selection, name: str) -> Plot:
    """Return `best_NAME` at the budgets that the fits use."""
    # Between horizons no budget may count, and the gaps would hide the line.
    at_horizons = np.flatnonzero(np.isin(data.read("t"), data.read("horizon", ["horizon"])))
    budgets = at_horizons if at_horizons.size >= MIN_FIT_POINTS else slice(None)
    x = XAxis.read(data, "t")._replace(values=data.read("t", t=budgets))

    def read(variable: str) -> Labelled:
        return data.read(f"frontier/{variable}", t=budgets)

    is_predicted, best = read("predicted_interior") == 1, f"best {name}"
    is_fitted = (read("interior") == 1) & (is_predicted | read("predicted_best_risk").isnull())
    value, low, high = (read(f"best_{name}{end}").where(is_fitted) for end in ("", "_low", "_high"))
    mean = read(f"predicted_best_{name}").where(is_predicted)
    slope, predicted_slope = read(f"{name}_exponent"), read(f"predicted_{name}_exponent")
    layers = [
        x.make_layer("95% interval", "bars", low, high, in_legend=False),
        x.make_layer(f"{best}, trials", "points", value, slope=slope),
        x.make_layer(f"{best}, predicted", "dashed", mean, slope=predicted_slope),
    ]
    reason = "at no budget does the best d lie between a smaller and a larger one"
    return x.make_plot(f"The {best}", data.get_long_name(name), layers, empty_reason=reason)


def _build_page(data: Selection) -> Page:
    dim, final = ("horizon", {"t": -1}) if spans_horizons(data.tree.sizes) else ("t", {})
    x = XAxis.read(data, dim)._replace(label=data.get_long_name("t"))
    layers = [
        x.make_layer("trial mean", "faint", data.read("bands/risk_mean", (), **final)),
        *x.make_predictions(data.read("predicted_risk", (), **final)),
        *_make_optimum_plot(data, "risk").layers,
    ]
    bounds = get_curve_bounds(data.read("predicted_risk", t=0))
    left = x.make_plot("Risk, and its envelope over d", data.risk_name, layers, y_bounds=bounds)
    return Page([left, _make_optimum_plot(data, "d")], make_fit_notes(data, "frontier"))


frontier = View("frontier", _build_page, list_axes_but_horizon, group="frontier", overlay="d")
