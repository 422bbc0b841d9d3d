"""Index a traced page at the selected cells, and combine the overlaid series.

A report has no Python, so report.js repeats these steps; tests hold the two equal.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.results.answer import Index
from sgdsweep_dashboards.plot import Layer, Limits, Note, Plot
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.style import COLOURS, LEGEND_COLOUR, SHARED_COLOUR, Mark
from sgdsweep_dashboards.traces import Trace, TracedPage

MARGIN = 0.04  # of an axis, on either side of the values
_MAX_HEADING_NOTES = 8


class Series(NamedTuple):
    """One curve, or one set of points."""

    name: str  # of its overlaid value; "" if it is the same for all
    colour: str
    indexers: Index  # among the overlaid values, by the overlaid dimension
    arrays: dict[str, Any]  # those of `Trace`, along their last dimension

    @property
    def label(self) -> str:
        return str(self.arrays["label"][0])


class LegendEntry(NamedTuple):
    mark: Mark
    colour: str
    text: str


class RenderedPlot(NamedTuple):
    plot: Plot
    series: list[list[Series]]  # of each layer; only those that are switched on and have values
    xlim: Limits | None
    ylim: Limits | None

    def iter_series(self) -> Iterator[tuple[Layer, Series]]:
        for layer, series in zip(self.plot.layers, self.series, strict=True):
            yield from ((layer, each) for each in series)

    def list_legend_entries(self) -> list[LegendEntry]:
        """Return an entry for each overlaid value, then for each layer, slope and mesh."""
        members, layers = [], []
        for layer, series in self.iter_series() if not self.plot.is_minor else ():
            if series.name and layer.mark != "mesh":
                members.append(LegendEntry("line", series.colour, series.name))
            if layer.legend_mode == "series":
                text = ": ".join(filter(None, [series.name, series.label]))
                layers.append(LegendEntry(layer.mark, series.colour, text))
            elif layer.legend_mode:
                colour = LEGEND_COLOUR if series.name else series.colour
                layers.append(LegendEntry(layer.mark, colour, layer.name))
        return list(dict.fromkeys([*members, *layers]))


class RenderedPage(NamedTuple):
    selection: Selection
    plots: list[RenderedPlot]
    notes: list[str]
    empty_switches: set[str]  # those whose layers have no value in the selected cells

    @property
    def heading_lines(self) -> list[str]:
        """The text above a static figure: the selection, and the first few notes."""
        return [self.selection.caption, *self.notes[:_MAX_HEADING_NOTES]]


def _iter_members(selection: Selection, dims: Sequence[Any]) -> Iterator[tuple[str, str, Index]]:
    """Yield the name, colour and index of each overlaid value; one blank if `dims` lacks it."""
    if selection.overlay and selection.overlay in dims:
        dimension = selection.dimensions[selection.overlay]
        for position, index in enumerate(selection.members):
            yield dimension.names[index], dimension.colours[index], {selection.overlay: position}
    else:
        yield "", SHARED_COLOUR if selection.overlay else COLOURS[0], {}


def _index_array(array: Labelled, index: Index) -> Any:
    return array.values[tuple(index.get(str(dim), slice(None)) for dim in array.dims)]


def _list_series(trace: Trace, selection: Selection) -> list[Series]:
    """Return a layer's series, with or without values. A mesh shows only the first member."""
    result = []
    for name, colour, index in _iter_members(selection, trace.cell_dims):
        arrays = {key: _index_array(array, index) for key, array in trace.arrays.items()}
        if trace.layer.mark == "band":  # a polygon has no gaps
            is_drawn = ~np.isnan(arrays["x"] + arrays["y"])
            arrays |= {key: arrays[key][is_drawn] for key in "xy"}
        result.append(Series(name, colour if name else trace.layer.colour or colour, index, arrays))
    return result[:1] if trace.layer.mark == "mesh" else result


def _combine_extents(extents: Sequence[Any], is_log: bool) -> Limits | None:
    """Return the limits that hold all the `extents`, with a margin."""
    if not (ends := [end for extent in extents for end in extent if not np.isnan(end)]):
        return None
    low, high = (np.log10 if is_log else np.asarray)([min(ends), max(ends)]).tolist()
    is_range = high - low > 1e-6 * (abs(high) + (not is_log))
    margin = MARGIN * (high - low) if is_range else 0.5
    low, high = low - margin, high + margin
    return (10**low, 10**high) if is_log else (low, high)


def _iter_note_texts(note: Note, selection: Selection) -> Iterator[str]:
    """Yield each distinct text, after the overlaid values that it holds for unless that is all."""
    names_by_text: dict[str, list[str]] = {}
    for name, _, index in _iter_members(selection, note.texts.dims):
        names_by_text.setdefault(str(_index_array(note.texts, index)), []).append(name)
    for text, names in names_by_text.items():
        if text and not selection.options.get(note.hidden_by):
            yield text if len(names_by_text) == 1 else f"{', '.join(names)}: {text}"


def render_page(page: TracedPage, selection: Selection) -> RenderedPage:
    plots, switches, filled = list[RenderedPlot](), set[str](), set[str]()
    for plot, limit_keys, traces in page.plots:
        layers = []
        for trace in traces:
            series, switch = _list_series(trace, selection), trace.layer.switch
            switches.add(switch)
            filled.update(switch for each in series if each.label)
            layers.append(series if selection.options.get(switch, True) else [])
        arrays = [series.arrays for layer in layers for series in layer]
        given_limits = {key: selection.limits.get(key) for key in limit_keys}
        xlim = given_limits.get("xlim") or _combine_extents(
            [a["x_extent"] for a in arrays], plot.log_x
        )
        ylim = (
            given_limits.get("ylim")
            or _combine_extents([a["y_extent"] for a in arrays if a["is_bounded"][0]], plot.log_y)
            or _combine_extents([a["y_extent"] for a in arrays], plot.log_y)
        )
        for key, limits, is_log in ("xlim", xlim, plot.log_x), ("ylim", ylim, plot.log_y):
            if is_log and limits and limits[0] <= 0:
                raise InputError(f"{key}: the axis is logarithmic, so give limits above 0")
        shown = [[series for series in layer if series.label] for layer in layers]
        plots.append(RenderedPlot(plot, shown, plots[-1].xlim if plot.is_stacked else xlim, ylim))
    notes = [text for note in page.notes for text in _iter_note_texts(note, selection)]
    return RenderedPage(selection, plots, notes, switches - filled)
