"""Layers and notes that several views share."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sgdsweep.arrays import Labelled
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.declaration import Fit
from sgdsweep.results.fits import FitResult, explain_missing_interval, format_fit, read_fit
from sgdsweep.results.reasons import EXACT, TITLES, combine_codes
from sgdsweep_dashboards.plot import Layer, Note, Plot, make_note
from sgdsweep_dashboards.selection import Selection
from sgdsweep_dashboards.style import Mark

# Relative to its start, a curve beyond these factors has diverged or is about to underflow.
_MAX_GROWTH, _MAX_DECAY = 1e3, 1e-60


class XAxis(NamedTuple):
    """The horizontal axis of a plot. It makes the layers that run along it, and the plot."""

    data: Selection
    dim: str
    values: Labelled
    label: str
    is_log: bool = True

    @classmethod
    def read(cls, data: Selection, parameter: str) -> Self:
        """Return the axis of `parameter`, such as "gamma" or "t", with all of its values."""
        dim, label = data.get_dim(parameter), data.get_long_name(parameter)
        return cls(data, dim, data.read(parameter, [dim]), label, data.options.get("log_x", True))

    def make_layer(self, name: str, mark: Mark, *y: Any, **fields: Any) -> Layer:
        """Return a layer of `y`, or between two `y`. `fields` are further fields of `Layer`."""
        return Layer(name, mark, (self.dim,), self.values, *y, **fields)

    def make_estimates(self, name: str, path: str, scale: Any = 1) -> list[Layer]:
        """Return the variable at `path`, times `scale`, as points with bars for its interval."""
        y, *ends = (self.data.read(path + end, [self.dim]) * scale for end in ("", "_low", "_high"))
        bars = self.make_layer("95% interval", "bars", *ends, in_legend=False)
        return [self.make_layer(name, "points", y), bars]

    def make_predictions(self, y: Labelled, **fields: Any) -> list[Layer]:
        """Return `y`, which comes from `predicted_risk`, as a layer for each kind of prediction."""
        codes, layers = (
            combine_codes(self.data.read("prediction", [self.dim]), y.dims),
            list[Layer](),
        )
        approximate: Mark = "dashdotdot" if self.data.has_trials else "thin"
        for title in dict.fromkeys(TITLES.values()):
            is_kind = np.isin(codes.values, [code for code in TITLES if TITLES[code] == title])
            mark = self.data.theory_mark if title == TITLES[EXACT] else approximate
            if is_kind.any() or not layers:
                values = y.where(codes.copy(data=is_kind))
                layers.append(self.make_layer(title, mark, values, **fields))
        return layers

    def make_plot(self, title: str, y_label: str, layers: Sequence[Layer], **fields: Any) -> Plot:
        """Return a plot of `layers`. `fields` are further fields of `Plot`."""
        return Plot(title, self.label, y_label, layers, self.is_log, **fields)


def make_vertical_line(name: str, mark: Mark, x: Labelled) -> Layer:
    return Layer(name, mark, (), x, None, sets_limits=False)


def make_fit_note(data: Selection, group: str, fit: Fit, whole: Collection[str] = ()) -> Note:
    """Return a fit's measured value, interval and prediction, or why it has none."""
    has_trials = data.has(f"{group}/{fit.measured}")
    arrays = read_fit(functools.partial(data.read, whole=whole), group, fit, has_trials)
    codes = combine_codes(data.read("prediction", whole), arrays["reason"].dims)
    interval_reason = explain_missing_interval(data.spec, group, fit)

    def format_note(code: int, *fields: Any) -> str:
        title = REDUCTIONS[group].prediction_title or TITLES.get(code, "theory")
        return format_fit(FitResult(*fields), fit, title, interval_reason)

    is_stored = has_trials or data.has(f"{group}/{fit.predicted}")
    return make_note(is_stored, format_note, codes, *arrays.values())


def make_fit_notes(data: Selection, group: str) -> list[Note]:
    """Return a note for each fit that the store has of `group`."""
    notes = []
    for fit in (fit for fit in REDUCTIONS[group].fits if data.has(f"{group}/{fit.predicted}")):
        # A fit across a dimension depends on all of its cells, whichever are selected.
        dims = data.tree[group].variables[fit.predicted].dims
        notes.append(make_fit_note(data, group, fit, [d for d in data.dimensions if d not in dims]))
    return notes


def get_curve_bounds(start: Labelled) -> tuple[Labelled, Labelled]:
    """Return the `y_bounds` of a plot of curves that begin at `start`."""
    start = start.where(start > 0)
    return start * _MAX_DECAY, start * _MAX_GROWTH
