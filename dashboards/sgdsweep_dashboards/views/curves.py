"""An observable over time, as the views `risk`, `training` and `schedule` draw it."""

from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.results.answers import get_limit_path
from sgdsweep.results.caveats import is_dominated
from sgdsweep.results.text import format_number
from sgdsweep.spec.time import Time
from sgdsweep.store.metadata import get_spec
from sgdsweep_dashboards.plot import Note, Plot, make_note
from sgdsweep_dashboards.selection import Selection, Settings
from sgdsweep_dashboards.view import Option
from sgdsweep_dashboards.views.layers import XAxis, get_curve_bounds

# The start of these sets their scale, so that growth far beyond it means divergence.
_ERROR_OBSERVABLES = ("risk", "source_risk", "train_loss", "distance")


def get_axis_options(tree: xr.DataTree, settings: Settings) -> dict[str, Option]:
    return {
        "log_x": Option("log time", Time(**get_spec(tree)["time"]).is_logarithmic),
        "log_y": Option("log risk", True),
    }


def get_prediction_path(name: str) -> str:
    """Return the variable that predicts the mean of the observable `name`."""
    return "predicted_risk" if name == "risk" else f"expected_{name}"


def make_curve_plot(data: Selection, name: str, **prediction_fields: Any) -> Plot:
    """Return the median and the band of the observable `name`, beside its predicted mean."""
    x, levels = XAxis.read(data, "t"), data.spec["quantiles"]
    median, mean = data.read(f"bands/{name}_median"), data.read(get_prediction_path(name))
    low, high = (data.read(f"bands/{name}_quantile", q=index) for index in (0, -1))
    band = f"{100 * levels[0]:g}% to {100 * levels[-1]:g}% of trials"
    layers = [
        x.make_layer(band, "band", low, high, sets_limits=False),
        x.make_layer(f"median of {data.spec['trials']:,} trials", "line", median),
        *x.make_predictions(mean, **prediction_fields),
    ]
    label = data.get_observable_label(name)
    plot = x.make_plot(label[0].upper() + label[1:], label, layers, log_y=data.options["log_y"])
    if name in _ERROR_OBSERVABLES:
        plot = plot._replace(y_bounds=get_curve_bounds(mean.fillna(median).isel(t=0)))
    reason = f"no {label} is predicted or measured that these axes can show"
    return plot._replace(empty_reason=reason)


def make_outcome_notes(data: Selection) -> list[Note]:
    """Return notes on cells that are unstable, diverged, or dominated by one trial."""

    def describe_instability(gamma: float, limit: float) -> str:
        suffix = f"; the limit is {format_number(limit, 4)}" * (not np.isnan(limit))
        return f"Unstable at γ = {format_number(gamma, 4)}{suffix}."

    def describe_divergence(fraction: float, time: float) -> str:
        suffix = f", the median by t = {format_number(time)}" * bool(time < np.inf)
        return f"{fraction:.0%} of the trials diverged{suffix}."

    is_unstable, limit = data.read("stability/unstable") == 1, data.read(get_limit_path(data.tree))
    diverged, share = data.read("stability/diverged"), data.read("stability/largest_trial_share")
    times = data.read("t").where(data.read("bands/risk_median") == np.inf, np.inf).min("t")
    has_outlier = is_dominated(share, data.spec["trials"]) & ~is_unstable
    return [
        make_note(is_unstable, describe_instability, data.read("gamma"), limit),
        make_note(diverged > 0, describe_divergence, diverged, times),
        make_note(has_outlier, "One trial makes up {:.0%} of the final mean risk.", share),
    ]
