"""One browser session of the dashboard. The URL's query is its whole state."""

import contextlib
import functools
import html
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import panel as pn

from sgdsweep import locks
from sgdsweep.errors import InputError
from sgdsweep.results.findings import findings
from sgdsweep.results.markup import render_list
from sgdsweep.results.tables import encode_csv
from sgdsweep.spec.base import suggest_option
from sgdsweep.store import reading
from sgdsweep.store.metadata import LOCK, require_store
from sgdsweep_dashboards.bokeh_plot import build_cards, fill_figure, render_legend
from sgdsweep_dashboards.controls import Controls, set_objects
from sgdsweep_dashboards.csv_export import tabulate_page
from sgdsweep_dashboards.overview import STYLESHEET, find_lead_view, render_overview, render_state
from sgdsweep_dashboards.rendering import RenderedPage
from sgdsweep_dashboards.view import DEPENDENT_KEYS, LIMIT_KEYS, View
from sgdsweep_dashboards.views import VIEWS, get_view
lazy from sgdsweep_dashboards.images import encode_image

OVERVIEW = "overview"
_DOWNLOAD_FORMATS = ("csv", "png", "svg", "pdf")
_FAILED_POLLS_TO_REPORT = 2  # a store that grows is replaced, and so is absent for a moment


def _make_html(**options: Any) -> Any:
    options = {"sizing_mode": "stretch_width"} | options
    return pn.pane.HTML("", stylesheets=[STYLESHEET], disable_math=True, **options)


def _make_card(figures: list[Any]) -> Any:
    """Return a stack of `figures` and an empty legend. They wrap where the page is narrow."""

    def get_styles(growth: int, min_width: int) -> dict[str, str]:
        return {"flex": f"{growth} 1 {min_width}px", "min-width": "0"}

    panes = (pn.pane.Bokeh(figure, sizing_mode="stretch_width", margin=0) for figure in figures)
    stack = pn.Column(*panes, styles=get_styles(1000, 440))
    legend = _make_html(margin=0, styles=get_styles(1, 210))
    return pn.FlexBox(stack, legend, styles=get_styles(1, 440))


class Dashboard:
    """The widgets and plots of one session, over some `stores` by name, starting at `query`."""

    def __init__(self, stores: Mapping[str, Path], query: Mapping[str, Any]) -> None:
        self._stores = stores
        self.state: dict[str, Any] = {"store": next(iter(stores)), "view": OVERVIEW, **query}
        self.rendered: RenderedPage | None = None
        self.figures: list[Any] = []
        self._states_by_store: dict[str, dict[str, Any]] = {}
        self._store_version: object = None
        self._structure: object = None  # of the figures, which are rebuilt when it changes
        self._failed_polls = 0
        self._controls = Controls(self.apply_setting)
        self._status, self._notes, self._text, self._failure = (_make_html() for _ in range(4))
        self._script = _make_html(height=0, margin=0)
        self._cards: Any = pn.FlexBox(sizing_mode="stretch_width")
        self._downloads: Any = pn.FlexBox()
        for file_format in _DOWNLOAD_FORMATS:
            button = pn.widgets.FileDownload(label=file_format.upper(), width=62, margin=4)
            button.callback = functools.partial(self.download, file_format)
            self._downloads.append(button)
        self.page = pn.Column(
            *(self._controls.tabs, self._status, self._controls.selectors, self._notes),
            *(self._cards, self._text, self._downloads, self._failure, self._script),
            sizing_mode="stretch_width",
        )
        self._show_page("replaceState")

    def apply_setting(self, key: str, value: Any) -> None:
        """Change one setting, as a click does. `View.select` ignores whatever no longer applies."""
        state, view = dict(self.state), VIEWS.get(str(self.state["view"]))
        if view and (page := self.rendered) and (dim := page.selection.overlay):
            # Should the overlay move to another dimension, this one keeps a value that was shown.
            dimension, shown = page.selection.dimensions[dim], page.selection.members
            index = dimension.default_index if dimension.default_index in shown else shown[0]
            state[dim] = dimension.labels[index]
        stale = list(DEPENDENT_KEYS.get(key, ()))
        if key == "store":  # each store keeps its own selection
            self._states_by_store[state["store"]] = state
            stale = [*LIMIT_KEYS, *([] if value in self._states_by_store else ["overlay", "show"])]
            state = self._states_by_store.get(value, state)
        self.state = state | {"view": self.state["view"], key: value}
        with contextlib.suppress(InputError, OSError):  # `_show_page` reports it
            if key in ("store", "view") and (next_view := VIEWS.get(str(self.state["view"]))):
                self._open_store()
                stale += next_view.list_stale_keys(self._tree, VIEWS.get(str(state["view"])))
        self.state = {name: each for name, each in self.state.items() if name not in stale}
        if key in LIMIT_KEYS:
            self._structure = None  # which resets the zoom
        self._show_page("pushState", keep_controls=key != "view")

    def refresh(self) -> None:
        """Show what a run has written since the last call, or that the store is gone."""
        try:
            has_changed, self._failed_polls = self._open_store(), 0
        except OSError, InputError, KeyError:
            self._failed_polls += 1
            has_changed, self._store_version = self._failed_polls == _FAILED_POLLS_TO_REPORT, None
        if has_changed:
            self._show_page("replaceState", keep_controls=True)

    def _open_store(self) -> bool:
        """Open the selected store unless it is open and unchanged. Return whether it was opened."""
        if (name := str(self.state["store"])) not in self._stores:
            hint = suggest_option(name, self._stores)
            raise InputError(f"this dashboard has no store {name!r}; {hint}")
        require_store(path := self._stores[name])
        version = path, reading.get_modification_stamp(path), locks.is_held(path / LOCK)
        if version == self._store_version:
            return False
        self._tree = reading.open(path)
        self._findings, self._store_version = findings(self._tree), version
        return True

    def _show_page(self, history_method: str, *, keep_controls: bool = False) -> None:
        """Draw the page of `state`, and pass its URL to `history_method` of the browser."""
        name, strict = str(self.state["view"]), history_method != "pushState"  # which is a click
        with pn.io.hold():
            self._controls.update_tabs(name, self.state["store"], list(self._stores))
            self._status.object = self._failure.object = ""
            try:
                self._open_store()
                self._status.object = render_state(self._findings)
                if name == OVERVIEW:
                    self._show_overview()
                else:
                    self._show_view(get_view(name), strict)
            except (InputError, OSError) as error:
                self._show_error(error, keep_controls)
            self._downloads.visible = bool(self.rendered) and name != OVERVIEW
            url = json.dumps(f"?{urlencode(self.state, doseq=True)}")
            self._script.object = f"<script>history.{history_method}(null, '', {url})</script>"

    def _show_error(self, error: Exception, keep_controls: bool) -> None:
        store, view = str(self.state["store"]), str(self.state["view"])
        query = {"store": store} if store in self._stores else {}
        url = "?" + urlencode(query | {"view": view if view in VIEWS else OVERVIEW})
        link = f'<a href="{html.escape(url)}">Start afresh</a>'
        self._text.object = f'<p class="message">{html.escape(str(error))} {link}</p>'
        self.rendered, self.figures, self._structure = None, [], None
        self._cards.objects, self._notes.object = [], ""
        if not keep_controls:
            self._controls.selectors.objects = []

    def _show_overview(self) -> None:
        def make_url(query: list[tuple[str, str]]) -> str:
            return "?" + urlencode([("store", self.state["store"]), *query])

        self._draw_plots(find_lead_view(self._findings).render(self._tree, {}))
        self._controls.selectors.objects, self._notes.object = [], ""
        self._text.object = render_overview(self._findings, make_url)

    def _show_view(self, view: View, strict: bool) -> None:
        location = {key: self.state[key] for key in ("store", "view")}
        settings = {key: value for key, value in self.state.items() if key not in location}
        self._draw_plots(page := view.render(self._tree, settings, strict=strict))
        self.state = location | page.selection.get_settings()
        self._controls.update_selectors(view, page.selection, page.empty_switches)
        self._notes.object = render_list(map(html.escape, page.notes), "notes above")
        self._text.object = render_list(map(html.escape, view.list_caveats(self._findings)))
        stem = f"{Path(location['store']).stem} {view.name} {page.selection.caption}"
        stem = re.sub(r"[^\w.=-]+", "_", stem.replace(" = ", "="))[:120]
        for file_format, button in zip(_DOWNLOAD_FORMATS, self._downloads, strict=True):
            button.filename = f"{stem}.{file_format}"

    def _draw_plots(self, page: RenderedPage) -> None:
        self.rendered, plots, cards = page, [each.plot for each in page.plots], self._cards.objects
        structure = [self.state["store"], self.state["view"]]
        for plot in plots:
            structure.append(plot._replace(layers=[], y_bounds=(0, 0)))
            structure += [(layer.name, layer.mark) for layer in plot.layers]
        if structure != self._structure:
            stacks = build_cards(plots)
            self._structure, cards = structure, list(map(_make_card, stacks))
            self.figures = [figure for stack in stacks for figure in stack]
        for figure, rendered in zip(self.figures, page.plots, strict=True):
            fill_figure(figure, rendered)
        main_plots = [rendered for rendered in page.plots if not rendered.plot.is_minor]
        for (_, legend), rendered in zip(cards, main_plots, strict=True):
            legend.object = render_legend(rendered)
        set_objects(self._cards, cards)

    def download(self, file_format: str) -> io.BytesIO:
        """Return the page as CSV, or as an image with the current zoom. A failure is shown."""
        assert self.rendered
        try:
            if file_format == "csv":
                return io.BytesIO(encode_csv(tabulate_page(self.rendered, self.state["store"])))
            plots = []
            for plot, figure in zip(self.rendered.plots, self.figures, strict=True):
                xlim, ylim = ((each.start, each.end) for each in (figure.x_range, figure.y_range))
                plots.append(plot._replace(xlim=xlim, ylim=ylim))
            return io.BytesIO(encode_image(self.rendered._replace(plots=plots), file_format))
        except Exception as error:
            text = f"The {file_format.upper()} file could not be made: {error}"
            self._failure.object = f'<p class="message">{html.escape(text)}</p>'
            raise
