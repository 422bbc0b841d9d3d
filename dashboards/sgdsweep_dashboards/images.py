"""Draw a page with Matplotlib: on the caller's axes, or into a PNG, SVG or PDF file."""

import io
import re
import textwrap
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from sgdsweep.errors import InputError
from sgdsweep.results.tables import write_file
from sgdsweep_dashboards import style
from sgdsweep_dashboards.plot import Plot
from sgdsweep_dashboards.rendering import RenderedPage, RenderedPlot
from sgdsweep_dashboards.style import STYLES, Mark

FORMATS = ("png", "svg", "pdf")
_NAMED_WIDTHS = {"column": 3.4, "page": 7.0}  # inches, in a paper with two columns
_MIN_INCHES, _MAX_INCHES = 2, 40
_MIN_PLOT_WIDTH, _MAX_PLOT_HEIGHT = 2.2, 4.2  # inches; narrower plots go beneath each other
_ASPECT_RATIO = 0.75
_PRINT_QUALITY, _SCREEN_QUALITY = (8, 300), (10, 150)  # the font size in points, and dots per inch
_LETTER_WIDTH, _LINE_HEIGHT = 0.56 / 72, 1.25 / 72  # inches for each point of the font size
_MAX_LEGEND_COLUMNS, _MIN_FONT_SIZE = 6, 5
_MAX_LEGEND_SHARES = np.array([0.75, 0.5])  # of the width and the height of a panel
_LEGEND_OPTIONS: dict[str, Any] = {"loc": "outside lower center", "frameon": False}
_LEGEND_OPTIONS |= {"columnspacing": 1.2, "handlelength": 2.4}


def _get_line_options(mark: Mark, colour: Any) -> dict[str, Any]:
    """Return the keywords of `Axes.plot` for `mark`, scaled by the current style's sizes."""
    width, dashes, alpha = STYLES[mark]
    options = {"color": colour, "alpha": alpha, "marker": "none", "markeredgewidth": 0}
    if mark == "points":
        size = 5 / 6 * mpl.rcParams["lines.markersize"]
        return options | {"linestyle": "none", "marker": "o", "markersize": size}
    if mark in ("band", "mesh"):  # the legend's sample
        return options | {"linewidth": 6.0 * (mark == "band"), "linestyle": "solid"}
    pattern = tuple(dash / width for dash in dashes)  # Matplotlib counts them in line widths
    scale = mpl.rcParams["lines.linewidth"] / 2
    return options | {"linewidth": scale * width, "linestyle": (0, pattern)}


def _draw_mesh(ax: Axes, plot: Plot, arrays: Mapping[str, Any]) -> None:
    corners = [("left", "bottom"), ("right", "bottom"), ("right", "top"), ("left", "top")]
    vertices = np.array([[arrays[x], arrays[y]] for x, y in corners]).transpose(2, 0, 1)
    is_drawn = (arrays["opacity"] > 0) & ~np.isnan(vertices).any(axis=(1, 2))
    shade = np.ma.masked_invalid(arrays["shade"][is_drawn])
    norm = Normalize(-0.5, len(plot.categories) - 0.5) if plot.categories else None
    norm = LogNorm() if plot.log_z and shade.count() else norm
    cmap = mpl.colormaps[mpl.rcParams["image.cmap"]].with_extremes(bad=style.INFINITY_COLOUR)
    mesh = PolyCollection(list(vertices[is_drawn]), array=shade, norm=norm, cmap=cmap, linewidths=0)
    bar = ax.figure.colorbar(ax.add_collection(mesh, autolim=False), ax=ax)
    if plot.categories:
        bar.set_ticks(range(len(plot.categories)), labels=plot.categories)


def _draw_plot(ax: Axes, rendered: RenderedPlot, colours: Mapping[str, Any]) -> dict[str, Any]:
    """Draw with `colours` in place of the page's own, and return the legend's handles by text."""
    plot = rendered.plot
    ax.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    if names := [textwrap.fill(name, 20, break_long_words=False) for name in plot.y_categories]:
        ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlim=rendered.xlim or (1, 10), ylim=rendered.ylim or (1, 10))
    ax.set_xlabel(plot.x_label, parse_math=False)
    ax.set_ylabel(plot.y_label, parse_math=False)
    title = _wrap_text(plot.title, 0.85 * ax.bbox.width / ax.figure.dpi)
    ax.set_title(title, parse_math=False)
    for layer, series in rendered.iter_series():
        x, y = series.arrays["x"], series.arrays["y"]
        options = _get_line_options(layer.mark, colours.get(series.colour, series.colour))
        if layer.shape == "mesh":
            _draw_mesh(ax, plot, series.arrays)
        elif layer.shape == "band":
            ax.fill(x, y, color=options["color"], alpha=options["alpha"], linewidth=0)
        elif layer.shape == "hline":
            ax.axhline(y[0], **options)
        elif layer.shape == "vline":
            ax.axvline(x[0], **options)
        else:
            ax.plot(x, y, **options)
    if not any(layer.sets_limits for layer, _ in rendered.iter_series()):
        ax.text(0.5, 0.5, "no values", transform=ax.transAxes, ha="center")
    return {
        text: ax.plot([], [], label=text, **_get_line_options(mark, colours.get(colour, colour)))[0]
        for mark, colour, text in rendered.list_legend_entries()
    }


def _get_page(figure: Any) -> RenderedPage:
    # HoloViews creates any attribute that is asked of a layout.
    page = getattr(figure, "__dict__", {}).get("rendered_page", figure)
    if not isinstance(page, RenderedPage):
        raise InputError("figure must be what a view returned, such as risk(store)")
    return page


def draw_panel(figure: Any, ax: Axes, index: int = 0, *, legend: bool = True) -> Axes:
    """Draw one plot of a view on Matplotlib axes, in the current Matplotlib style.

    Fonts, line widths, ticks and the grid follow `matplotlib.rcParams`. So do the colours, if its
    cycle has enough.

    Args:
        figure: What a view returned, such as `risk(store)`.
        ax: The axes to draw on.
        index: Which of the view's plots to draw, in reading order. In `risk`, 1 is the residual.
        legend: Whether to add a legend. Without it, `ax.get_legend_handles_labels` has the entries.

    Returns:
        `ax`.

    Raises:
        InputError: If `figure` is not from a view, or has no plot at `index`.

    >>> import tempfile, sgdsweep, sgdsweep_dashboards as views
    >>> grid = {"spectrum": "isotropic", "d": 8, "gamma": 1}
    >>> sweep = sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 2})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     figure = views.risk(sgdsweep.run(sweep, f"{directory}/a.zarr"))
    >>> draw_panel(figure, Figure().subplots()).get_ylabel()
    'excess risk'
    """
    plots = _get_page(figure).plots
    if not -len(plots) <= index < len(plots):
        raise InputError(f"index = {index}: this figure has the plots 0 to {len(plots) - 1}")
    # All of the figure's plots share one mapping, so that a series has one colour in each panel.
    own = dict.fromkeys(series.colour for plot in plots for _, series in plot.iter_series())
    own.pop(style.SHARED_COLOUR, None)
    cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    colours = dict(zip(own, cycle, strict=False)) if len(own) <= len(cycle) else {}
    colours[style.SHARED_COLOUR] = mpl.rcParams["text.color"]
    handles = _draw_plot(ax, plots[index], colours)
    if legend and handles:
        _add_inner_legend(ax, handles)
    return ax


def _make_legend(owner: Any, handles: Mapping[str, Any], inches: float, **options: Any) -> Any:
    """Add a legend whose labels stay plain text, and wrap at a width of `inches`."""
    legend = owner.legend(
        handles.values(), [_wrap_text(text, inches) for text in handles], **options
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return legend


def _add_inner_legend(ax: Axes, handles: Mapping[str, Any]) -> None:
    """Add a legend within `ax`, in a smaller font if it would cover too much of the plot."""
    inches = ax.bbox.width / ax.figure.dpi
    legend = _make_legend(ax, handles, inches)
    scale = np.min(_MAX_LEGEND_SHARES * ax.bbox.size / legend.get_window_extent().size)
    if scale < 1:
        font_size = max(_MIN_FONT_SIZE, scale * legend.prop.get_size())
        legend = _make_legend(ax, handles, inches, fontsize=font_size)
    legend.set_in_layout(False)  # a constrained layout would shrink the axes to make room for it


def _parse_size(size: str) -> tuple[float, float | None]:
    """Return the width and any height, in inches."""
    if size.lower() in _NAMED_WIDTHS:
        return _NAMED_WIDTHS[size.lower()], None
    match = re.fullmatch(r"(\d+\.?\d*)\s*[x×,]\s*(\d+\.?\d*)", size.strip().lower())
    if not match or not all(_MIN_INCHES <= float(side) <= _MAX_INCHES for side in match.groups()):
        raise InputError(
            f"size = {size}: give column, page, or a width and a height of {_MIN_INCHES} to "
            f"{_MAX_INCHES} inches, as 3.4x2.5"
        )
    return float(match[1]), float(match[2])


def _wrap_text(text: str, inches: float) -> str:
    letter_count = int(inches / (_LETTER_WIDTH * mpl.rcParams["font.size"]))
    return textwrap.fill(text, max(letter_count, 8))


def _label_ticks(axis: Any) -> None:
    """Label the ticks of `axis` as the browser does."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 100 * low:  # it would show one power of ten, or none
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else "all"))
    ticks = [tick for tick in axis.get_majorticklocs() if low <= tick <= high]
    if len(ticks) < 2:
        ticks = [tick for tick in MaxNLocator(4).tick_values(low, high) if low <= tick <= high]
    axis.set_ticks(ticks, [style.format_tick(tick, ticks) for tick in ticks])
    axis.set_minor_formatter(NullFormatter())


def _add_legend(figure: Figure, handles: Mapping[str, Any]) -> float:
    """Add a legend beneath the plots, in as many columns as fit. Return its height in inches."""
    width = figure.get_figwidth()
    for column_count in range(min(len(handles), _MAX_LEGEND_COLUMNS), 0, -1):
        legend = _make_legend(figure, handles, 0.75 * width, ncols=column_count, **_LEGEND_OPTIONS)
        box = legend.get_window_extent()
        if box.width / figure.dpi < 0.98 * width or column_count == 1:
            return float(box.height / figure.dpi)
        legend.remove()
    return 0.0


def build_figure(page: RenderedPage, heading: bool, size: str | None) -> Figure:
    """Return a figure of all the plots of `page`, with one legend beneath them."""
    is_stacked = page.plots[-1].plot.is_stacked
    column_count = 1 if is_stacked else len(page.plots)
    width, height = _parse_size(size) if size else (max(7.0, 4.6 * column_count), None)
    column_count = column_count if width / column_count >= _MIN_PLOT_WIDTH else 1
    heights = [style.MINOR_HEIGHT / style.HEIGHT if p.plot.is_minor else 1 for p in page.plots]
    heights, plot_width = heights[: len(page.plots) // column_count], width / column_count
    figure, handles = Figure(figsize=(width, width), layout="constrained"), dict[str, Any]()
    axes = figure.subplots(len(heights), column_count, squeeze=False, height_ratios=heights)
    for rendered, ax in zip(page.plots, axes.flat, strict=True):
        handles |= _draw_plot(ax, rendered, {})
        ax.title.set(text=_wrap_text(rendered.plot.title, 0.85 * plot_width), fontsize="medium")
        label_length = (0.3 if rendered.plot.is_minor else 0.6) * plot_width
        ax.yaxis.label.set_text(_wrap_text(rendered.plot.y_label, label_length))
        ax.grid(alpha=0.35)
    title = "\n".join(_wrap_text(line, 0.95 * width) for line in page.heading_lines) * heading
    figure.suptitle(title, parse_math=False, fontsize="medium")
    margin = _add_legend(figure, handles)
    margin += len(title.splitlines()) * _LINE_HEIGHT * mpl.rcParams["font.size"]
    if height and height - margin < 1:
        raise InputError(f"size = {size}: the legend and heading alone take {margin:.1f} inches")
    plot_height = min(_ASPECT_RATIO * plot_width, _MAX_PLOT_HEIGHT)
    figure.set_figheight(height or margin + sum(heights) * plot_height)
    for rendered, ax in zip(page.plots, axes.flat, strict=True):
        _label_ticks(ax.xaxis)
        if not rendered.plot.y_categories:
            _label_ticks(ax.yaxis)
        if is_stacked:
            ax.label_outer()
    return figure


def encode_image(
    page: RenderedPage, file_format: str, heading: bool = True, size: str | None = None
) -> bytes:
    """Return the file of `page` in one of `FORMATS`. With a `size`, it is meant for print."""
    buffer = io.BytesIO()
    font_size, dpi = _PRINT_QUALITY if size else _SCREEN_QUALITY
    with mpl.rc_context({"font.size": font_size, "pdf.fonttype": 42}):  # journals refuse Type 3
        build_figure(page, heading, size).savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def export(
    figure: Any, path: str | PathLike[str], *, heading: bool = True, size: str | None = None
) -> None:
    """Write a view's figure as PNG, SVG or PDF. It needs no browser.

    Args:
        figure: What a view returned, such as `risk(store)`.
        path: The file to write, whose suffix gives the format.
        heading: Whether to print the selection and the fits above the plots.
        size: "column", "page", or a width and a height in inches, such as "3.4x2.5".

    Raises:
        InputError: If the suffix or `size` is unknown, or the file cannot be written.

    >>> import tempfile, sgdsweep, sgdsweep_dashboards as views
    >>> grid = {"spectrum": "isotropic", "d": 8, "gamma": 1}
    >>> sweep = sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 2})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     figure = views.risk(sgdsweep.run(sweep, f"{directory}/a.zarr"))
    ...     export(figure, f"{directory}/risk.pdf", size="column")
    """
    if (file_format := Path(path).suffix[1:].lower()) not in FORMATS:
        raise InputError(f"{path}: the name has to end in .png, .svg or .pdf")
    write_file(Path(path), encode_image(_get_page(figure), file_format, heading, size))
