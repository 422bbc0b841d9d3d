"""Everything that can be computed for a series by itself, for all cells at once.

That is its vertices, its extent and its text in the legend. The dashboard, images and the report
then only index these arrays, so that report.js needs no rule of its own for any mark.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdsweep.arrays import Floats, Labelled
from sgdsweep.results.text import format_number
from sgdsweep_dashboards.plot import Layer, Note, Plot
from sgdsweep_dashboards.style import typeset_signs

VERTEX = "vertex"
MESH_ARRAYS = "left", "bottom", "right", "top", "shade", "opacity", "text"  # beside x and y
_MIN_POSITIVE, _MAX_MAGNITUDE = 1e-300, 1e100  # beyond them, axes overflow
_OFF_AXIS_FACTOR = 1e3  # how far beyond its finite values an edge at 0 or +inf is drawn


class Trace(NamedTuple):
    """A layer's arrays. Each has some of `cell_dims`, and then the dimension `VERTEX`.

    All have `label`, which is "" without values; `x_extent` and `y_extent`, as [low, high]; and
    `is_bounded`. The other arrays are the columns of the glyph, in which a vertex is NaN
    if the axes cannot show it.
    """

    layer: Layer
    cell_dims: tuple[Any, ...]
    arrays: Mapping[str, Labelled]


class TracedPlot(NamedTuple):
    plot: Plot
    limit_keys: tuple[str, ...]  # which of the user's limits apply to it
    traces: list[Trace]


class TracedPage(NamedTuple):
    plots: list[TracedPlot]
    notes: list[Note]


def _mask_undrawable(values: Floats, is_log: bool) -> Floats:
    """Return `values` with NaN for those that have no position on an axis."""
    is_drawable = (np.abs(values) < _MAX_MAGNITUDE) & ((values > _MIN_POSITIVE) | (not is_log))
    return np.where(is_drawable, values, np.nan)


def _compute_extent(values: Floats, is_log: bool) -> Floats:
    values = _mask_undrawable(values, is_log)
    return np.stack([np.fmin.reduce(values, axis=-1), np.fmax.reduce(values, axis=-1)], axis=-1)


def _compute_edges(centres: Floats, is_log: bool) -> tuple[Floats, Floats]:
    """Return the edges of a mesh's cells, halfway to the neighbouring `centres`."""
    centres = _mask_undrawable(centres, is_log)
    scaled = np.log(centres) if is_log else centres
    grid = np.unique(scaled[~np.isnan(scaled)])
    if not grid.size:
        return centres, centres
    gaps = np.diff(grid) / 2 if grid.size > 1 else np.array([0.35])
    edges = grid - [gaps[0], *gaps][: grid.size], grid + [*gaps, gaps[-1]][: grid.size]
    low, high = (np.interp(scaled, grid, edge) + 0 * scaled for edge in edges)  # NaN stays NaN
    return (np.exp(low), np.exp(high)) if is_log else (low, high)


def _outline_interval(mark: str, x: Floats, ends: Floats, limit: Floats) -> tuple[Floats, Floats]:
    """Return the vertices of a band or of bars, from `ends`: all the lower, then all the upper.

    An end at 0 or +inf is drawn far beyond the axis.
    """
    smallest, largest = np.split(_compute_extent(np.abs(ends), True), 2, -1)
    largest = _OFF_AXIS_FACTOR * np.fmin(largest, np.abs(limit))
    low, high = np.split(ends, 2, -1)
    is_drawn = np.tile((low < np.inf) & ~np.isnan(high), 2)
    ends = np.where(ends == 0, smallest / _OFF_AXIS_FACTOR, ends).clip(-largest, largest)
    low, high = np.split(np.where(is_drawn, ends, np.nan), 2, -1)
    if mark == "band":
        return np.concatenate([x, x[..., ::-1]], -1), np.concatenate([low, high[..., ::-1]], -1)
    return np.repeat(x, 3, -1), np.stack([low, high, low * np.nan], -1).reshape(*low.shape[:-1], -1)


def _format_values(values: Floats, plot: Plot) -> Any:
    """Return the tooltip of each value: its category, or the number."""
    names = dict(enumerate(plot.categories))
    return np.vectorize(lambda v: names.get(v) or format_number(v, 4), otypes=[object])(values)


def _trace_layer(layer: Layer, plot: Plot) -> Trace:
    present_arrays = [array for array in (layer.x, layer.y, layer.z) if array is not None]
    sizes = {dim: size for array in present_arrays for dim, size in array.sizes.items()}
    along = {dim: sizes.pop(dim, 1) for dim in layer.along}

    # Each array has the axes of `sizes`, with length 1 where it is constant, and then the vertices.
    def flatten(variable: Labelled | None) -> Floats:
        array: Any = xr.Variable((), np.nan) if variable is None else variable
        shape = {dim: array.sizes.get(dim, 1) for dim in sizes}
        values: Floats = array.set_dims(shape | along).values.astype(float)
        if len(along) > 1 and layer.mark != "mesh":  # a NaN separates each curve from the next
            values = np.concatenate([values, values[..., :1] * np.nan], axis=-1)
        return values.reshape(*shape.values(), -1)

    def reduce_to_series(value: Any, reduce: Any) -> Floats:
        array = xr.as_variable(value)
        array = array.reduce(reduce, [dim for dim in array.dims if dim not in sizes])
        return np.asarray(array.set_dims([*sizes, VERTEX]), np.float64)

    x_span, y_span = x, y = flatten(layer.x), flatten(layer.y)
    low, high = map(reduce_to_series, plot.y_bounds, (np.fmin.reduce, np.fmax.reduce), strict=True)
    arrays: dict[str, Any] = {}
    if layer.mark == "mesh":
        z = flatten(layer.z)
        arrays["left"], arrays["right"] = x_edges = _compute_edges(x, plot.log_x)
        arrays["bottom"], arrays["top"] = y_edges = _compute_edges(y, plot.log_y)
        x_span, y_span = np.concatenate(x_edges, -1), np.concatenate(y_edges, -1)
        shade = np.fmax(z, _compute_extent(z, True)[..., :1]) if plot.log_z else z  # for zeros
        arrays["shade"] = _mask_undrawable(np.where(np.isnan(z), z, shade), plot.log_z)
        arrays |= {"opacity": 1.0 - np.isnan(z), "text": _format_values(z, plot)}
    elif layer.z is not None:
        y_span = np.concatenate(np.broadcast_arrays(y, flatten(layer.z)), -1)
        x, y = _outline_interval(layer.mark, x, y_span, high)
    elif plot.y_categories:
        y_span, arrays["text"] = np.concatenate([y - 0.5, y + 0.5], -1), _format_values(y, plot)
    elif not plot.log_y:  # a browser drops the dashes of a line that is millions of pixels long
        limit = _OFF_AXIS_FACTOR * np.fmax(*(_mask_undrawable(abs(b), True) for b in (low, high)))
        y = np.where(np.isfinite(y) & (abs(y) > limit), np.sign(y) * limit, y)
    x, y = _mask_undrawable(x, plot.log_x), _mask_undrawable(y, plot.log_y)
    drawn = z if layer.mark == "mesh" else y if layer.x is None else x if layer.y is None else x + y
    label = np.array(layer.name or " ", object)
    if layer.slope is not None:
        label = label + _format_slope(reduce_to_series(layer.slope, np.fmax.reduce))
    offset = 0.0 if layer.sets_limits else np.nan
    extent = _compute_extent(y_span, plot.log_y) + offset
    arrays |= {
        "x": x,
        "y": y,
        "label": np.where(np.isnan(drawn).all(axis=-1, keepdims=True), "", label),
        "x_extent": _compute_extent(x_span, plot.log_x) + offset,
        "y_extent": np.where(np.isnan(extent), np.nan, np.fmin(np.fmax(extent, low), high)),
        "is_bounded": 1.0 - ((extent < low) | (extent > high)).any(axis=-1, keepdims=True),
    }
    return Trace(layer, tuple(sizes), {key: _label_axes(a, sizes) for key, a in arrays.items()})


def _label_axes(array: Any, cell_dims: Iterable[Any]) -> Labelled:
    """Return `array` with named dimensions, omitting those of `cell_dims` that have length 1."""
    sizes = {dim: size for dim, size in zip(cell_dims, array.shape, strict=False) if size > 1}
    return xr.Variable((*sizes, VERTEX), array.reshape(*sizes.values(), -1))


_format_slope = np.vectorize(
    lambda slope: "" if np.isnan(slope) else typeset_signs(f", slope {slope:.2f}"), otypes=[object]
)


def trace_plots(plots: Sequence[Plot]) -> Iterator[TracedPlot]:
    """Yield the traces of each plot. The first main plot is the last to take the user's limits."""
    for index, plot in enumerate(plots):
        keys = ("xlim",) if plot.is_minor else ("xlim", "ylim")
        takes_limits = all(each.is_minor for each in plots[:index])
        yield TracedPlot(plot, keys * takes_limits, [_trace_layer(x, plot) for x in plot.layers])
