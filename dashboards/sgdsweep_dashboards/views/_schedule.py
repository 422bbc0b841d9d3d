"""Schedule: the step size, and the batch size if it changes, above the risk."""

import xarray as xr

from sgdsweep_dashboards.plot import Page, Plot
from sgdsweep_dashboards.selection import Selection, Settings
from sgdsweep_dashboards.view import Option, View
from sgdsweep_dashboards.views.curves import get_axis_options, make_curve_plot, make_outcome_notes
from sgdsweep_dashboards.views.layers import XAxis


def _get_options(tree: xr.DataTree, settings: Settings) -> dict[str, Option]:
    return get_axis_options(tree, settings) | {"log_step": Option("log step size", False)}


def _build_page(data: Selection) -> Page:
    x, plots = XAxis.read(data, "t"), list[Plot]()
    variables = [("step_size", "step size", data.options["log_step"])]
    if (data.tree["batch_schedule"] != "constant").any():
        variables.append(("batch_size", "batch size", True))
    for path, label, is_log in variables:
        values = data.read(path).where(~(x.values > data.read("horizon")))
        plot = x.make_plot("", label, [x.make_layer(label, "line", values)], log_y=is_log)
        plots.append(plot._replace(is_stacked=bool(plots), is_minor=True))
    plots.append(make_curve_plot(data, "risk")._replace(title="", is_stacked=True))
    return Page(plots, make_outcome_notes(data))


schedule = View("schedule", _build_page, options=_get_options)
