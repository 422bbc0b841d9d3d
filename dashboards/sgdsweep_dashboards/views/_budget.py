"""Budget: the final risk against the batch size at a fixed number of samples."""

from sgdsweep_dashboards.plot import Page
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.view import View, draw_along
from sgdsweep_dashboards.views.layers import XAxis, make_fit_notes, make_vertical_line


def _build_page(data: Selection) -> Page:
    x, critical = XAxis.read(data, "batch"), "budget/predicted_batch_critical"
    layers = [
        *x.make_estimates("trial mean", "budget/final_risk"),
        *x.make_predictions(data.read("budget/predicted_final_risk")),
        make_vertical_line("predicted critical batch size", "dashed", data.read(critical)),
    ]
    plots = [x.make_plot("Final risk", data.risk_name, layers)]
    if data.has(exponent := f"{critical}_exponent"):
        x = XAxis.read(data, "horizon")._replace(label="samples")
        layers = x.make_estimates("trial mean", "budget/batch_critical")
        layers += x.make_predictions(data.read(critical, ["horizon"]), slope=data.read(exponent))
        name, reason = "critical batch size", "no horizon has a critical batch size"
        plots.append(x.make_plot(name.capitalize(), name, layers, empty_reason=reason))
    return Page(plots, make_fit_notes(data, "budget"))


budget = View("budget", _build_page, draw_along("batch"), group="budget", overlay="horizon")
