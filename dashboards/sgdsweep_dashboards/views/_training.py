"""Training: the training loss beside the test risk, and the best time to stop."""

import xarray as xr

from sgdsweep_dashboards.plot import Page
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.view import View
from sgdsweep_dashboards.views.curves import get_axis_options, make_curve_plot, make_outcome_notes
from sgdsweep_dashboards.views.layers import make_fit_notes, make_vertical_line

_MAX_RANGE = 1e9  # of the y-axis; a loss that falls to zero should not flatten the others


def _build_page(data: Selection) -> Page:
    best = data.read(f"stopping/{'' if data.has_trials else 'predicted_'}best_t")
    plots = []
    for name, title in ("train_loss", "Training loss"), ("risk", "Test risk"):
        plot = make_curve_plot(data, name)
        layers = [*plot.layers, make_vertical_line("best time to stop", "long_dashes", best)]
        bounds = plot.y_bounds[1] / _MAX_RANGE, plot.y_bounds[1]
        plots.append(plot._replace(title=title, layers=layers, y_bounds=bounds))
    return Page(plots, [*make_fit_notes(data, "stopping"), *make_outcome_notes(data)])


def _find_missing(tree: xr.DataTree) -> str | None:
    return None if "expected_train_loss" in tree else "samples or sample_ratio"


training = View("training", _build_page, options=get_axis_options, find_missing=_find_missing)
