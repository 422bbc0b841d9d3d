"""Comparison: every method of one row of the winners' table, and its ratio to the best."""

import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.grid.axes import AXES
from sgdsweep.reduce import competitors
from sgdsweep.results.comparison import list_methods
from sgdsweep.spec.time import Time
from sgdsweep.store.metadata import get_spec
from sgdsweep_dashboards.plot import Layer, Page, Plot
from sgdsweep_dashboards.selection import Selection, Settings, list_grid_dims
from sgdsweep_dashboards.style import SHARED_COLOUR, assign_colours
from sgdsweep_dashboards.view import Option, View
from sgdsweep_dashboards.views.curves import get_prediction_path
from sgdsweep_dashboards.views.layers import XAxis, get_curve_bounds, make_vertical_line

type Methods = list[tuple[str, str, dict[str, int]]]  # the name, colour and index of each


def _list_axes(tree: xr.DataTree, options: Settings) -> list[str]:
    spec = get_spec(tree)
    drawn = [AXES[dim].parameter for dim in competitors.find_method_dims(spec)]
    drawn += ["gamma"] * options["best"] + ["d"] * competitors.selects_best_d(spec)
    return list_grid_dims(tree, *drawn)


def _read_curves(data: Selection, path: str, compared_path: str) -> tuple[str, Labelled]:
    """Return the dimension to draw along, and the means at `path` along it.

    That is d on a frontier, the step size if each method takes its best of several, or else time.
    """
    steps = [data.get_dim("gamma")] * data.options["best"]
    if competitors.selects_best_d(data.spec):
        return "d", data.read(path, t=-1).min(steps, skipna=False)
    if steps and data.tree.sizes[steps[0]] > 1:
        return steps[0], data.read(compared_path)
    return "t", data.read(path).squeeze(steps)


def _make_curve_plot(data: Selection, methods: Methods, when: str) -> Plot:
    name = competitors.get_compared_observable(data.spec)
    statistic, path = competitors.get_compared_statistic(data.spec), get_prediction_path(name)
    dim, predicted = _read_curves(data, path, "comparison/predicted_mean_risk")
    x, layers, suffix = XAxis.read(data, dim), [], "" if dim == "t" else f" {when}"
    title = f"Prediction{suffix}"
    if data.has_trials:
        path = f"bands/{name}_{statistic}"
        _, measured = _read_curves(data, path, f"comparison/{statistic}_risk")
        title = f"Trial {statistic}{suffix}, and any predicted mean (dotted)"
    for method, colour, index in methods:
        layer = x.make_layer(method, data.theory_mark, predicted.isel(index), colour=colour)
        if data.has_trials:
            layers.append(layer._replace(name=f"{method}, predicted", in_legend=False))
            layer = layer._replace(mark="line", y=measured.isel(index))
        layers.append(layer)
        if dim != "t":
            layers.append(layer._replace(mark="points", in_legend=False, is_data=False))
    x = x._replace(is_log=dim != "t" or Time(**data.spec["time"]).is_logarithmic)
    bounds = get_curve_bounds(data.read(path, t=0))
    return x.make_plot(title, data.get_observable_label(name), layers, y_bounds=bounds)


def _make_ratio_plot(data: Selection, methods: Methods, when: str) -> Plot:
    path = f"comparison/{'predicted_' * (not data.has_trials)}{'best_' * data.options['best']}"
    ratio, low, high = (data.read(f"{path}risk_ratio{end}") for end in ("", "_low", "_high"))
    interval = xr.Variable.concat([low, high], "end")  # type: ignore[no-untyped-call]
    guide = make_vertical_line("", "faint", xr.Variable((), 1.0))
    layers = [guide._replace(colour=SHARED_COLOUR, is_data=False)]
    for row, (_, colour, index) in enumerate(reversed(methods)):
        y, ends = xr.Variable((), row), interval.isel(index, missing_dims="ignore")
        bars = Layer("95% interval", "bars", ("end",), ends, y, colour=colour, in_legend=False)
        layers += [bars, bars._replace(name="ratio", mark="points", along=(), x=ratio.isel(index))]
    title = f"Ratio to the best {when}" + ", with 95% intervals" * data.has_trials
    names = [name for name, *_ in reversed(methods)]
    reason = "some method has no value, or all have diverged"
    return Plot(
        title, "ratio", "method", layers, log_y=False, categories=names, empty_reason=reason
    )


def _build_page(data: Selection) -> Page:
    indices = {", ".join(labels): index for labels, index in list_methods(data.tree).items()}
    methods = list(zip(indices, assign_colours(list(indices)), indices.values(), strict=True))
    when = "at the best time" if competitors.stops_early(data.spec) else "at the end"
    return Page([_make_curve_plot(data, methods, when), _make_ratio_plot(data, methods, when)])


_OPTIONS = {"best": Option("each at its best step size", True)}
comparison = View(
    "comparison", _build_page, _list_axes, _OPTIONS, group="comparison", overlay="none"
)
