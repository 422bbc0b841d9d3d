"""The dashboard's tabs and selectors."""

import functools
import html
from collections.abc import Callable, Collection
from typing import Any

import panel as pn

from sgdsweep_dashboards.selection import MAX_OVERLAID, Selection
from sgdsweep_dashboards.view import LIMIT_KEYS, View
from sgdsweep_dashboards.views import VIEWS

_LETTER_WIDTH, _ARROW_WIDTH = 8, 50  # pixels
_WRAPPING_CSS = ".bk-btn-group { flex-wrap: wrap; } .bk-btn-group > .bk-btn { flex: 0 0 auto; }"
_FITS_PAGE = {"max-width": "95%"}


class Controls:
    """Widgets that report changes to `on_change`. Each is reused, so that it keeps the focus."""

    def __init__(self, on_change: Callable[[str, Any], None]) -> None:
        self._on_change, self._is_updating = on_change, False
        self._widgets: dict[tuple[str, type], Any] = {}
        self.tabs, self.selectors = (pn.FlexBox(align_items="flex-end") for _ in range(2))

    def _update_widget(self, key: str, widget_type: type, **state: Any) -> Any:
        if (key, widget_type) not in self._widgets:
            widget = self._widgets[key, widget_type] = widget_type(margin=(2, 8), **state)
            widget.param.watch(functools.partial(self._report_change, key), "value")
        self._is_updating = True
        try:
            self._widgets[key, widget_type].param.update(**state)
        finally:
            self._is_updating = False
        return self._widgets[key, widget_type]

    def _report_change(self, key: str, event: Any) -> None:
        if not self._is_updating:
            is_switch = isinstance(event.obj, pn.widgets.CheckBoxGroup)
            self._on_change(key, bool(event.new) if is_switch else event.new)

    def _update_select(self, key: str, label: str, value: Any, options: Any) -> Any:
        width = _LETTER_WIDTH * max(map(len, [label, *options])) + _ARROW_WIDTH
        state = {"label": label, "options": options, "value": value, "width": width}
        return self._update_widget(key, pn.widgets.Select, styles=_FITS_PAGE, **state)

    def update_tabs(self, view: str, store: str, stores: list[str]) -> None:
        titles = {"Overview": "overview"} | {each.title: name for name, each in VIEWS.items()}
        state = {"options": titles, "value": view if view in VIEWS else "overview"}
        styling = {"stylesheets": [_WRAPPING_CSS], "styles": _FITS_PAGE}
        widgets = [self._update_widget("view", pn.widgets.RadioButtonGroup, **state, **styling)]
        if len(stores) > 1 and store in stores:
            widgets.append(self._update_select("store", "store", store, stores))
        set_objects(self.tabs, widgets)

    def update_selectors(self, view: View, selection: Selection, disabled: Collection[str]) -> None:
        """Show the settings of `selection`. The `disabled` switches have nothing to show."""
        chosen, overlay = selection.options, selection.overlay or "none"
        options = view.get_options(selection.tree, chosen)
        dims = [
            dim for dim, x in selection.dimensions.items() if len(x.labels) > 1 or dim == overlay
        ]
        widgets, switches = [], []
        for key, (label, _, choices, _) in options.items():
            if len(choices) > 1:
                widgets.append(self._update_select(key, label, chosen[key], list(choices)))
            elif not choices:  # a group of one, since a lone Checkbox ignores its label's clicks
                value = [label] * (chosen[key] and key not in disabled)
                state = {"options": [label], "value": value, "disabled": key in disabled}
                switches.append(self._update_widget(key, pn.widgets.CheckBoxGroup, **state))
        widgets += [self._update_dimension(selection, dim) for dim in dims]
        if dims:
            widgets.append(self._update_select("overlay", "overlay", overlay, ["none", *dims]))
        for key in LIMIT_KEYS:
            text = ",".join(f"{end:g}" for end in selection.limits.get(key, ()))
            state = {"label": f"{key[0]} limits", "placeholder": "low,high", "width": 100}
            widgets.append(self._update_widget(key, pn.widgets.TextInput, value=text, **state))
        set_objects(self.selectors, widgets + switches)

    def _update_dimension(self, selection: Selection, dim: str) -> Any:
        title, labels, names, *_ = selection.dimensions[dim]
        if dim != selection.overlay:
            options = dict(zip(names, labels, strict=True))
            return self._update_select(dim, title, labels[selection.index[dim]], options)
        options = dict(zip(map(html.escape, names), labels, strict=True))  # shown as HTML
        state = {"label": title, "options": options, "max_items": MAX_OVERLAID, "width": 316}
        shown = [labels[index] for index in selection.members]
        return self._update_widget("show", pn.widgets.MultiChoice, value=shown, **state)


def set_objects(box: Any, widgets: list[Any]) -> None:
    """Make `widgets` the contents of `box`, unless they are, since the browser would redraw it."""
    if box.objects != widgets:
        box.objects = widgets
