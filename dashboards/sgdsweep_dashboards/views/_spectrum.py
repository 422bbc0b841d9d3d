"""Spectrum: the eigenvalues and the signal, as simulated."""

import functools

import xarray as xr

from sgdsweep.grid.axes import AXES
from sgdsweep.results.labels import list_kinds
from sgdsweep_dashboards.plot import Page
from sgdsweep_dashboards.selection import Selection, Settings, list_grid_dims
from sgdsweep_dashboards.style import Mark
from sgdsweep_dashboards.view import Option, View
from sgdsweep_dashboards.views.layers import XAxis

_MAX_POINTS = 30  # more are drawn as a line


def _list_axes(tree: xr.DataTree, options: Settings) -> list[str]:
    axes = list_grid_dims(tree, "test_spectrum")  # which changes neither of the stored spectra
    return [key for key in axes if key in AXES and AXES[key].affects_problem]


def _build_page(data: Selection) -> Page:
    read, is_log, plots = functools.partial(data.read, test_spectrum=0), data.options["log"], []
    x = XAxis(data, "mode", read(path := "spectra/position"), data.get_long_name(path), is_log)
    mark: Mark = "line" if x.values.sizes["mode"] > _MAX_POINTS else "points"
    suffix = " of the training data" * bool(list_kinds(data.spec, "test_spectrum") - {"same"})
    for name, title in ("eigenvalue", f"Eigenvalues{suffix}"), ("signal_weight", "Signal"):
        layer = x.make_layer(data.get_long_name(path := f"spectra/{name}"), mark, read(path))
        plots.append(x.make_plot(title, layer.name, [layer], log_y=is_log))
    return Page(plots)


_OPTIONS = {"log": Option("log axes", True)}
spectrum = View("spectrum", _build_page, _list_axes, _OPTIONS, shows_runs=False)
