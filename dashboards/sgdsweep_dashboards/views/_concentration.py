"""Concentration: deviation and band width against d, with their fitted slopes."""

import numpy as np

from sgdsweep.reduce.declaration import Fit
from sgdsweep.results.reasons import TITLES, combine_codes
from sgdsweep_dashboards.plot import Layer, Page, Plot, make_note
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.view import Option, View, draw_along
from sgdsweep_dashboards.views.layers import XAxis, make_fit_note, make_fit_notes

_LABELS = {
    "deviation": "deviation from the prediction",
    "homogenization_gap": "homogenization gap",
    "sampling_gap": "sampling gap",
}
_REQUIRED_PROCESSES = {"homogenization_gap": {"sgd", "homogenized"}, "sampling_gap": {"sgd"}}


def _make_plot(x: XAxis, name: str, label: str, empty_reason: str, *extra: Layer) -> Plot:
    data, d, path = x.data, x.values, f"concentration/{name}"
    slope = data.read(f"{path}_exponent")
    fit = np.exp(data.read(f"{path}_intercept")) * d**slope
    guide = 0.7 * data.read(path, d=-1) * (d[-1] / d) ** 0.5
    layers = [
        *x.make_estimates("measured", path),
        x.make_layer(f"fit of the {label.partition(' from')[0]}", "line", fit, slope=slope),
        x.make_layer("slope −½", "faint", guide, sets_limits=False, is_data=False),
    ]
    return x.make_plot(label.capitalize(), label, [*layers, *extra], empty_reason=empty_reason)


def _build_page(data: Selection) -> Page:
    x, measure = XAxis.read(data, "d"), data.options["measure"]
    width = data.read("concentration/predicted_width")
    predicted = x.make_layer("predicted width", data.theory_mark, width)
    right = _make_plot(x, "band_width", "band width", "no width is finite and positive", predicted)
    notes = make_fit_notes(data, "concentration")
    if not data.has_trials:
        return Page([right._replace(empty_reason="no positive width is predicted")], notes)
    label, reason = _LABELS[measure], "no value is finite and positive"
    if missing := _REQUIRED_PROCESSES.get(measure, set()) - set(data.spec["processes"]):
        reason = f"it needs the process {' and '.join(sorted(missing))}"
    elif measure == "sampling_gap" and data.spec["trials"] < 2:
        reason = "it needs two trials"
    else:
        fit = Fit(f"{label.capitalize()} ∝ d^x", f"{measure}_exponent", "")
        notes.append(make_fit_note(data, "concentration", fit))
    if measure == "deviation":
        has_volterra = data.read("volterra", t=-1).notnull().all("d")
        codes = combine_codes(data.read("prediction"), data.dimensions)
        notes.append(make_note(True, _describe_reference, has_volterra, codes))
        reason = "it needs a prediction, and trials that do not diverge"
    return Page([_make_plot(x, measure, label, reason), right], notes)


def _describe_reference(has_volterra: bool, code: int) -> str:
    title = "Volterra curve" if has_volterra else TITLES.get(code)
    return f"The deviation is from the {title}." if title else ""


_OPTIONS = {"measure": Option("left plot", "deviation", tuple(_LABELS))}
concentration = View("concentration", _build_page, draw_along("d"), _OPTIONS, group="concentration")
