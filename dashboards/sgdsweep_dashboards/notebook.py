"""A page as one HoloViews layout, which a notebook displays."""

import html
from typing import Any

import holoviews as hv
import hvplot.pandas  # noqa: F401  (it loads HoloViews' Bokeh extension, also into a notebook)
import numpy as np

from sgdsweep_dashboards import style
from sgdsweep_dashboards.plot import Layer, Plot
from sgdsweep_dashboards.rendering import RenderedPage, RenderedPlot, Series
from sgdsweep_dashboards.style import STYLES, Mark
from sgdsweep_dashboards.traces import MESH_ARRAYS

_MAX_ELEMENTS = 1000  # HoloViews omits the legend of an overlay that has more than its limit


def _escape_braces(text: str) -> str:
    """HoloViews treats a title as a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def _make_marks(mark: Mark, colour: str, points: Any, plot: Plot, label: str = "") -> Any:
    """Return points or a line. Only one with a `label` appears in the legend."""
    (width, dashes, alpha), dims = STYLES[mark], (plot.x_label, plot.y_label)
    options = {"color": colour, "alpha": alpha, "show_legend": bool(label)}
    if mark == "points":
        return hv.Scatter(points, *dims, label=label).opts(size=width, tools=["hover"], **options)
    width = width or STYLES["points"].width  # for the legend's sample of a band
    options |= {"line_width": width, "line_dash": list(dashes)}
    return hv.Curve(points, *dims, label=label).opts(**options)


def _make_element(layer: Layer, series: Series, rendered: RenderedPlot) -> Any:
    plot, arrays, x, y = rendered.plot, series.arrays, series.arrays["x"], series.arrays["y"]
    area = {"line_alpha": 0, "show_legend": False}
    if layer.shape == "mesh":
        columns = tuple(arrays[key] for key in MESH_ARRAYS)
        log_z = plot.log_z and bool(np.any(arrays["shade"] > 0))  # an empty log scale has no range
        return hv.Rectangles(columns, vdims=["shade", "opacity", "value"]).opts(
            color="shade", cmap="viridis", logz=log_z, colorbar=True, clabel="",
            fill_alpha="opacity", clipping_colors={"NaN": style.INFINITY_COLOUR},
            hover_tooltips=["value"], **area,
        )  # fmt: skip
    if layer.shape == "band":
        band = hv.Polygons([np.column_stack([x, y])], [plot.x_label, plot.y_label])
        return band.opts(fill_color=series.colour, fill_alpha=STYLES["band"].alpha, **area)
    if layer.shape == "hline":
        x, y = np.array(rendered.xlim), y.repeat(2)
    elif layer.shape == "vline":
        x, y = x.repeat(2), np.array(rendered.ylim)
    return _make_marks(layer.mark, series.colour, (x, y), plot)


def _build_overlay(rendered: RenderedPlot) -> Any:
    rendered = rendered._replace(xlim=rendered.xlim or (1, 10), ylim=rendered.ylim or (1, 10))
    plot, blank = rendered.plot, ([np.nan], [np.nan])
    elements = [_make_element(layer, series, rendered) for layer, series in rendered.iter_series()]
    entries = rendered.list_legend_entries()
    keys = [_make_marks(mark, colour, blank, plot, text) for mark, colour, text in entries]
    return hv.Overlay([*elements, *keys] or [_make_marks("line", "black", blank, plot)]).opts(
        title=_escape_braces(plot.title),
        xlabel=plot.x_label,
        ylabel=plot.y_label,
        logx=plot.log_x,
        logy=plot.log_y,
        xlim=rendered.xlim,
        ylim=rendered.ylim,
        yticks=list(enumerate(plot.y_categories)) or None,
        height=style.MINOR_HEIGHT if plot.is_minor else style.HEIGHT,
        responsive=True,
        show_grid=True,
        show_legend=bool(keys),
        legend_limit=_MAX_ELEMENTS,
        legend_position="right",
    )


def build_layout(page: RenderedPage) -> Any:
    """Return a layout titled with the selection and notes. It keeps `page` as `rendered_page`."""
    lines = (html.escape(line).replace("$", "$\u200b") for line in page.heading_lines)  # as HTML
    current_backend = hv.Store.current_backend
    hv.Store.set_current_backend("bokeh")
    try:
        layout = hv.Layout(list(map(_build_overlay, page.plots))).opts(
            shared_axes=False, sizing_mode="stretch_width", title=_escape_braces("<br>".join(lines))
        )
    finally:
        hv.Store.set_current_backend(current_backend)
    layout = layout.cols(1 if page.plots[-1].plot.is_stacked else len(page.plots))
    layout.rendered_page = page
    return layout
