"""A store as one HTML file that needs no server and no network.

It embeds each view's traces for every cell, and an empty figure for each variant of its options.
report.js indexes the traces and fills the figures.
"""

import base64
import datetime
import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import pandas as pd
import xarray as xr
from bokeh.embed import json_item
from bokeh.models import Column
from bokeh.resources import Resources

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.results.findings import Findings, findings
from sgdsweep.results.labels import find_index, list_labels
from sgdsweep.results.tables import write_file
from sgdsweep.spec.base import suggest_option
from sgdsweep.store import reading
from sgdsweep.store.metadata import get_spec
from sgdsweep_dashboards import style
from sgdsweep_dashboards.bokeh_plot import build_cards, render_swatch
from sgdsweep_dashboards.overview import STYLESHEET, find_lead_view, render_overview, render_state
from sgdsweep_dashboards.rendering import MARGIN
from sgdsweep_dashboards.selection import (
    MAX_OVERLAID,
    Selection,
    Settings,
    describe_dimension,
    list_grid_dims,
)
from sgdsweep_dashboards.traces import Trace, TracedPage
from sgdsweep_dashboards.view import DEPENDENT_KEYS, View
from sgdsweep_dashboards.views import VIEWS

MAX_POINTS = 300_000  # cells × processes × observables × times, which make a page of about 70 MB
# The attributes of each layer and plot that report.js reads.
_LAYER_FIELDS = "name", "mark", "shape", "colour", "switch", "legend_mode"
_PLOT_FIELDS = "log_x", "log_y", "is_stacked", "is_minor"
_TEMPLATE, _SCRIPT = Path(__file__).with_suffix(".html"), Path(__file__).with_suffix(".js")


def _fix_dimensions(tree: xr.DataTree, settings: Settings) -> dict[str, int]:
    """Return the index held along each dimension that is set, or is cut to `MAX_POINTS`."""
    dims = [dim for dim in list_grid_dims(tree) if dim in tree.sizes]
    for key in settings.keys() - set(dims):
        hint = suggest_option(key, dims)
        raise InputError(f"--set {key}: a report takes only dimensions; {hint}")
    fixed = {dim: find_index(tree, dim, value) for dim, value in settings.items()}
    curves = [tree.variables[f"expected_{name}"] for name in get_spec(tree)["observables"]]
    cell_size = sum(
        curve.isel(dict.fromkeys(dims, 0), missing_dims="ignore").size for curve in curves
    )
    for dim in (dim for dim in dims if tree.sizes[dim] > 1):
        if cell_size * math.prod(tree.sizes[d] for d in dims if d not in fixed) > MAX_POINTS:
            fixed.setdefault(dim, describe_dimension(tree, dim).default_index)
    return fixed


class _Encoder:
    """Encodes views for report.js. It holds each array once, however many variants use it."""

    def __init__(self, results: Findings, fixed: Mapping[str, int]) -> None:
        self._findings, self._tree, self._fixed = results, results.tree, fixed
        self._cache: dict[str, Labelled] = {}
        available = (view for view in VIEWS.values() if not view.explain_unavailable(self._tree))
        self.views = [view for view in available if view.name != "explore"]
        self.arrays: dict[str, Any] = {}
        self.dimensions: dict[str, Any] = {}

    def _encode_array(self, variable: Labelled) -> str:
        """Add `variable` to `arrays` and return its key. Texts are stored as indices."""
        entry: dict[str, Any] = {"dims": variable.dims, "shape": variable.shape}
        values = variable.values.ravel()
        if values.dtype == object:
            values, texts = pd.factorize(values)
            entry["texts"] = texts.tolist()
        content = values.astype("<f8").tobytes()
        key = hashlib.sha256(repr(entry).encode() + content).hexdigest()[:12]
        if key not in self.arrays:
            self.arrays[key] = entry | {"base64": base64.b64encode(content).decode()}
        return key

    def _encode_trace(self, trace: Trace) -> dict[str, Any]:
        arrays = {key: self._encode_array(array) for key, array in trace.arrays.items()}
        fields = {key: getattr(trace.layer, key) for key in _LAYER_FIELDS}
        return fields | {"cell_dims": trace.cell_dims, "arrays": arrays}

    def _encode_page(self, page: TracedPage) -> dict[str, Any]:
        plots = [
            {key: getattr(plot, key) for key in _PLOT_FIELDS}
            | {"limit_keys": limit_keys, "layers": list(map(self._encode_trace, traces))}
            for plot, limit_keys, traces in page.plots
        ]
        notes = [(self._encode_array(a), switch) for a, switch in page.notes if a.values.any()]
        stacks = build_cards(each.plot for each in page.plots)
        cards = [json_item(Column(children=each, sizing_mode="stretch_width")) for each in stacks]
        return {"plots": plots, "notes": notes, "cards": cards}

    def _encode_variant(self, view: View, settings: Settings) -> dict[str, Any]:
        """Return the page of `view` for all cells, under the options in `settings`."""
        tree, default = self._tree, view.select(self._tree, settings)
        index = {dim: at for dim, at in self._fixed.items() if dim in default.dimensions}
        free = [dim for dim in default.dimensions if dim not in index]
        self.dimensions |= {dim: default.dimensions[dim]._asdict() for dim in free}
        whole = Selection(tree, default.options, default.dimensions, index, cache=self._cache)
        pinned = {k: list_labels(tree, k)[index.get(k, 0)] for k in (*default.scalar_axes, *index)}
        axes = {"dims": free, "overlays": view.rank_overlays(tree, free), "pinned": pinned}
        return self._encode_page(view.trace(whole)) | axes

    def encode_view(self, view: View) -> dict[str, Any]:
        tree, options, variants = self._tree, view.get_options(self._tree), {}
        keys = [key for key, option in options.items() if not option.toggles_layers]
        for words in itertools.product(*(options[key].values for key in keys)):
            settings = dict.fromkeys(options, "true") | dict(zip(keys, words, strict=True))
            variants[",".join(words)] = self._encode_variant(view, settings)
        return {
            "title": view.title,
            "options": {key: option._asdict() for key, option in options.items()},
            "stale_keys": {each.name: view.list_stale_keys(tree, each) for each in self.views},
            "variants": variants,
            "caveats": view.list_caveats(self._findings),
        }


def write_report(store: Path, path: Path, settings: Settings) -> Path:
    """Write the report of `store` to `path`, with only the cells that `settings` select."""
    tree = reading.open(store)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the name has to end in .html; `sgdsweep figure` writes images")
    results, fixed = findings(tree), _fix_dimensions(tree, settings)
    encoder = _Encoder(results, fixed)
    content = {
        "views": {view.name: encoder.encode_view(view) for view in encoder.views},
        "lead_view": find_lead_view(results).name,
        "arrays": encoder.arrays,
        "dimensions": encoder.dimensions,
        "max_overlaid": MAX_OVERLAID,
        "margin": MARGIN,
        "dependent_keys": DEPENDENT_KEYS,
        "colours": [style.COLOURS[0], style.SHARED_COLOUR, style.LEGEND_COLOUR],
        "swatches": {mark: render_swatch(mark) for mark in style.STYLES},
    }
    labels = {dim: list_labels(tree, dim)[index] for dim, index in fixed.items()}
    names = ", ".join(describe_dimension(tree, dim).names[index] for dim, index in fixed.items())
    warning = f"This report holds only the cells with {names}. `--set` chooses others."
    # Bokeh's core alone; `Resources` adds every extension that happens to be imported.
    scripts = map(Path, Resources(mode="absolute", components=["bokeh"]).js_files)
    page = _TEMPLATE.read_text("utf-8").format(
        title=escape(results.store.name),
        date=datetime.date.today(),
        style=STYLESHEET,
        state=render_state(results) + f'<p class="message">{escape(warning)}</p>' * bool(fixed),
        overview=render_overview(results, lambda query: f"#{urlencode(query)}", labels),
        bokeh=next(file for file in scripts if file.name == "bokeh.min.js").read_text("utf-8"),
        content=json.dumps(content).replace("<", "\\u003c"),
        script=_SCRIPT.read_text("utf-8"),
    )
    write_file(path, page.encode())
    return path
