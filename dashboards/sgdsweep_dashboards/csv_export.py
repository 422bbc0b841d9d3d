"""The stored values behind a page, as one table."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sgdsweep.results.labels import get_coordinate
from sgdsweep_dashboards.plot import Layer, Plot
from sgdsweep_dashboards.rendering import RenderedPage, Series
from sgdsweep_dashboards.selection import Selection


def tabulate_page(page: RenderedPage, store_name: str) -> pd.DataFrame:
    """Return a row for every value of `page`, also beyond its axes, and then one for each note."""
    selection = page.selection
    frames = [
        _tabulate_series(rendered.plot, layer, series, selection)
        for rendered in page.plots
        for layer, series in rendered.iter_series()
        if layer.is_data
    ]
    frame = pd.concat([*frames, pd.DataFrame({"note": page.notes})], ignore_index=True)
    fixed: dict[str, Any] = {"store": store_name}
    for dim, index in selection.index.items():
        value = get_coordinate(selection.tree, dim).values[index]
        # A plot may run along a dimension that the others select.
        fixed[dim] = frame.pop(dim).fillna(value) if dim in frame else value
    frame = pd.concat([pd.DataFrame(fixed, frame.index), frame], axis=1)
    return frame.drop_duplicates()


def _tabulate_series(plot: Plot, layer: Layer, series: Series, data: Selection) -> pd.DataFrame:
    value_label, z_label = ("value", "value") if layer.mark == "mesh" else (plot.y_label, "upper")
    arrays = {plot.x_label: layer.x, plot.y_label: layer.y, z_label: layer.z}
    columns = {
        key: array.isel(series.indexers, missing_dims="ignore")
        for key, array in arrays.items()
        if array is not None
    }
    if "trial" in layer.along:
        columns["trial"] = xr.Variable("trial", np.arange(columns[plot.y_label].sizes["trial"]))
    sizes = {dim: size for array in columns.values() for dim, size in array.sizes.items()}
    frame = pd.DataFrame({key: a.set_dims(sizes).values.ravel() for key, a in columns.items()})
    frame = frame.dropna(subset=value_label if value_label in frame else plot.x_label)
    if "trial" in frame:
        frame["trial"] = frame["trial"].astype("Int64")
    if plot.categories:
        frame[value_label] = frame[value_label].map(dict(enumerate(plot.categories)))
    labels = {"plot": plot.title or plot.y_label, "quantity": layer.name}
    for dim, index in series.indexers.items():
        labels[dim] = get_coordinate(data.tree, dim).values[data.members[index]]
    return pd.DataFrame(labels, frame.index).join(frame.drop(columns=labels, errors="ignore"))
