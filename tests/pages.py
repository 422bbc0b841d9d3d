"""What the tests of views share."""

from types import SimpleNamespace

import numpy as np
from panel.pane import HTML

from sgdsweep_dashboards.views import VIEWS

CELL = {"spectrum": "ramp", "d": 32, "batch": 4, "gamma": 0.5, "process": "sgd"}


def omit_dims(*dims):
    return {dim: value for dim, value in CELL.items() if dim not in dims}


def render_view(tree, view, **settings):
    """Return each plot's series by the name of their layer, and the page's notes as one text."""
    page = VIEWS[view].render(tree, settings)
    plots = [{} for _ in page.plots]
    for layers, plot in zip(plots, page.plots, strict=True):
        for layer, series in plot.iter_series():
            values = SimpleNamespace(**series.arrays, name=series.name, colour=series.colour)
            if layer.mark == "band":
                values.y, upper = np.split(values.y, 2)
                values.z = upper[::-1]
            layers.setdefault(layer.name, []).append(values)
    return plots, " ".join(page.notes)


def list_legend_texts(tree, view, **settings):
    plots = VIEWS[view].render(tree, settings).plots
    return [entry.text for plot in plots for entry in plot.list_legend_entries()]


def select_cells(tree, state):
    settings = {key: value for key, value in state.items() if key not in ("view", "store")}
    return VIEWS[state["view"]].select(tree, settings)


def complete_state(tree, state):
    """Return `state` with every setting, as the page writes it into the URL."""
    return {"view": state["view"]} | select_cells(tree, state).get_settings()


def choose_click(tree, state, views, generator):
    """Return the key and the value of a random click on one of the page's controls."""
    view, selection = VIEWS[state["view"]], select_cells(tree, state)
    controls = {key: list(each.values) for key, each in view.get_options(tree, state).items()}
    controls |= {dim: selection.dimensions[dim].labels for dim in selection.index}
    controls |= {"overlay": ["none", *selection.dimensions], "view": views, "ylim": ["0.001,1"]}
    if selection.overlay:
        labels = selection.dimensions[selection.overlay].labels[:5]
        controls["show"] = [labels[:2], labels[-1:], labels]
    key = generator.choice(sorted(controls))
    return key, generator.choice(controls[key])


def get_page_html(dashboard):
    """Return the HTML that a dashboard shows, as one text."""
    return " ".join(pane.object for pane in dashboard.page.select(HTML))
