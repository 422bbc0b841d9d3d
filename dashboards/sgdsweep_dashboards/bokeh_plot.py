"""Plots for a browser: built once, and refilled for each selection, which keeps the zoom."""

import html
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from bokeh import models
from bokeh.plotting import figure

from sgdsweep_dashboards import style
from sgdsweep_dashboards.plot import Layer, Limits, Plot
from sgdsweep_dashboards.rendering import RenderedPlot, Series
from sgdsweep_dashboards.style import STYLES, Mark
from sgdsweep_dashboards.traces import MESH_ARRAYS

_TITLE_WIDTH = 52  # characters in a line
# Over less than two decades, Bokeh spaces the ticks of a log axis evenly, and their labels collide.
_LOG_TICKS_JS = """
const [low, high] = [cb_data.start, cb_data.end].map(Math.log10), decades = high - low, ticks = []
const even = 10 ** Math.floor(Math.log10((cb_data.end - cb_data.start) / 1.5))
if (!(decades > 0 && decades < 700)) return []
if (decades < 0.6)
  for (let i = 0; i < 16; i++) ticks.push((Math.ceil(cb_data.start / even) + i) * even)
else for (let power = Math.floor(low); power <= high; power++)
  if (power % Math.ceil(decades / 8) == 0)
    for (const times of decades < 2.2 ? [1, 2, 5] : [1]) ticks.push(times * 10 ** power)
return ticks.filter(tick => tick >= cb_data.start && tick <= cb_data.end)
"""
# Bokeh's stubs lack most keyword arguments.
_bokeh: Any = models
_create_figure: Any = figure


def _make_glyph(layer: Layer, plot: Plot) -> Any:
    width, dashes, alpha = STYLES[layer.mark]
    line = {"line_color": "colour", "line_width": width, "line_alpha": alpha, "line_dash": dashes}
    fill = {"fill_color": "colour", "fill_alpha": alpha, "line_color": None}
    if layer.shape == "mesh":
        mapper = _bokeh.LogColorMapper if plot.log_z else _bokeh.LinearColorMapper
        ends = {"low": -0.5, "high": len(plot.categories) - 0.5} if plot.categories else {}
        scale = mapper(palette="Viridis256", nan_color=style.INFINITY_COLOUR, **ends)
        fill |= {"fill_color": {"field": "shade", "transform": scale}, "fill_alpha": "opacity"}
        return _bokeh.Quad(left="left", right="right", bottom="bottom", top="top", **fill)
    if layer.shape == "band":
        return _bokeh.Patches(xs="x", ys="y", **fill)
    if layer.shape == "points":
        return _bokeh.Scatter(x="x", y="y", size=width, **fill)
    if layer.shape == "path":
        return _bokeh.MultiLine(xs="x", ys="y", **line)
    return _bokeh.VSpan(x="x", **line) if layer.shape == "vline" else _bokeh.HSpan(y="y", **line)


def _make_hover(layer: Layer, plot: Plot, renderer: Any) -> Any:
    x, y = ("$snap_x", "$snap_y") if layer.shape == "path" else ("@x", "@y")
    name, y = "@text" if layer.shape == "mesh" else "@name", "@text" if plot.y_categories else y
    rows = [(layer.name, name), (plot.x_label, x), (plot.y_label, y)]
    # A prediction's tooltip must not cover that of the measurement.
    measured = "points" if any(each.mark == "points" for each in plot.layers) else "line"
    side = "above" if layer.mark == measured else "below"
    return _bokeh.HoverTool(renderers=[renderer], tooltips=rows, visible=False, attachment=side)


def _get_tick_options(is_log: bool, categories: Any = ()) -> dict[str, Any]:
    """Return the properties of an axis or a colour bar."""
    if categories:
        names = {index: _wrap_text(name, 24) for index, name in enumerate(categories)}
        return {"ticker": _bokeh.FixedTicker(ticks=list(names)), "major_label_overrides": names}
    ticker = _bokeh.CustomJSTicker(major_code=_LOG_TICKS_JS) if is_log else _bokeh.BasicTicker()
    return {"ticker": ticker, "formatter": _bokeh.CustomJSTickFormatter(code=style.FORMAT_TICK_JS)}


def _wrap_text(text: str, width: int) -> str:
    """Return `text` in lines of about `width` letters, with no $$, which Bokeh would typeset."""
    return textwrap.fill(text, width, break_long_words=False).replace("$$", "$\u200b$")


def _build_figure(plot: Plot, index: int, previous: Any) -> Any:
    """Return an empty figure with a renderer for each layer. `previous` is the figure before it."""
    result = _create_figure(
        name=f"plot {index}",
        title=_wrap_text(plot.title, _TITLE_WIDTH),
        x_axis_label=plot.x_label,
        y_axis_label=_wrap_text(plot.y_label, 24 if plot.is_minor else _TITLE_WIDTH),
        x_axis_type="log" if plot.log_x else "linear",
        y_axis_type="log" if plot.log_y else "linear",
        x_range=previous.x_range if plot.is_stacked else (1, 10),
        y_range=(1, 10),
        height=style.MINOR_HEIGHT if plot.is_minor else style.HEIGHT,
        sizing_mode="stretch_width",
        tools="pan,box_zoom,wheel_zoom,reset",
        active_drag=None,  # so that a finger scrolls the page
        toolbar_location=None if plot.is_stacked else "right",
        min_border_left=80,  # with these borders, stacked frames line up
        min_border_right=35,
    )
    result.xaxis[0].update(**_get_tick_options(plot.log_x))
    result.yaxis[0].update(**_get_tick_options(plot.log_y, plot.y_categories))
    result.toolbar.logo = result.grid.ticker = None  # the grid then follows its axis
    renderers, hovers = [], []
    for layer in plot.layers:
        source = _bokeh.ColumnDataSource({key: [] for key in _list_columns(layer, plot)})
        glyph = _make_glyph(layer, plot)
        renderers.append(_bokeh.GlyphRenderer(glyph=glyph, data_source=source, visible=False))
        if layer.mark not in ("band", "bars", "faint") and layer.sets_limits:
            hovers.append(_make_hover(layer, plot, renderers[-1]))
    result.renderers = renderers
    result.add_tools(*hovers)
    if plot.layers[0].shape == "mesh":
        scale = renderers[0].glyph.fill_color.transform
        scale.domain = [(renderers[0], "shade")]
        ticks = _get_tick_options(plot.log_z, plot.categories)
        result.add_layout(_bokeh.ColorBar(color_mapper=scale, width=12, **ticks), "right")
    return result


def build_cards(plots: Iterable[Plot]) -> list[list[Any]]:
    """Return an empty figure for each of `plots`, in stacks that each have one legend."""
    cards: list[list[Any]] = []
    for index, plot in enumerate(plots):
        stack = cards.pop() if plot.is_stacked else []
        cards.append([*stack, _build_figure(plot, index, stack[-1] if stack else None)])
    return cards


def _list_columns(layer: Layer, plot: Plot) -> list[str]:
    """Return the arrays of a series that its glyph and tooltip read."""
    extra = MESH_ARRAYS if layer.shape == "mesh" else ["text"] * bool(plot.y_categories)
    return ["name", "colour", "x", "y", *extra]


def _make_column(layer: Layer, series: list[Series], key: str) -> Any:
    """Return a row for each of `series` if they are paths or bands, and else for each vertex."""
    rows = [each.arrays[key] if key in each.arrays else getattr(each, key) for each in series]
    if layer.shape in ("path", "band") or not series:
        return rows
    return np.concatenate([np.broadcast_to(row, series[0].arrays["y"].shape) for row in rows])


def fill_figure(target: Any, rendered: RenderedPlot) -> None:
    """Show `rendered` in the figure that `build_cards` made for its plot, keeping any zoom."""
    plot = rendered.plot
    for layer, series, renderer in zip(plot.layers, rendered.series, target.renderers, strict=True):
        if series or renderer.visible:
            source = renderer.data_source
            source.data = {key: _make_column(layer, series, key) for key in source.data}
        renderer.visible = bool(series)
    _set_limits(target.x_range, None if plot.is_stacked else rendered.xlim)
    _set_limits(target.y_range, rendered.ylim)


def _set_limits(axis_range: Any, limits: Limits | None) -> None:
    if limits:
        default = axis_range.reset_start, axis_range.reset_end
        if None in default or np.allclose((axis_range.start, axis_range.end), default, 1e-9, 0):
            axis_range.start, axis_range.end = limits  # the user has not zoomed
        axis_range.reset_start, axis_range.reset_end = limits


def render_swatch(mark: Mark) -> str:
    """Return the legend's sample of `mark` as SVG, in the colour of the surrounding text."""
    width, dashes, alpha = STYLES[mark]
    pen = f'stroke-width="{width}" stroke-dasharray="{" ".join(map(str, dashes))}"'
    shapes = {
        "band": '<rect width="28" height="12"/>',
        "points": f'<circle cx="14" cy="6" r="{width / 2}"/>',
    }
    shape = shapes.get(mark, f'<path d="M0 6H28" stroke="currentColor" {pen}/>')
    return f'<svg width="28" height="12" fill="currentColor" opacity="{alpha}">{shape}</svg>'


def render_legend(rendered: RenderedPlot) -> str:
    entries = (
        f'<div class="entry"><span style="color:{colour}">{render_swatch(mark)}</span>'
        f"{html.escape(text)}</div>"
        for mark, colour, text in rendered.list_legend_entries()
    )
    return f'<div class="legend">{"".join(entries)}</div>'
