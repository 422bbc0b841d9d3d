"""The report, and the server's share of a selector's redraw."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

from bokeh.document import Document

from benchmarks import timing
from sgdsweep_dashboards.app import Dashboard


def prepare_redraw(store):
    dashboard = Dashboard({"store": store}, {"view": "risk", "overlay": "spectrum"})
    dashboard.page.get_root(Document())
    batches = itertools.cycle(["4", "1"])
    return lambda: dashboard.apply_setting("batch", next(batches))


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    command = partial(timing.run_command, cwd=directory)
    command("run", timing.SWEEPS / "quickstart.toml", "--store", "quick.zarr")
    imports, libraries, report, figure = timing.time_calls(
        partial(timing.run_python, timing.IMPORTS),
        partial(timing.run_python, "import zarr, hvplot.xarray, holoviews.plotting.bokeh"),
        partial(command, "report", "quick.zarr", "--out", "r.html"),
        partial(command, "figure", "quick.zarr", "--out", "r.png"),
        rounds=4,
    )
    timing.report_time_ratio("`report` of the quickstart", report, "imports", imports, 5)
    timing.report_time_ratio("its libraries alone", libraries, "imports", imports)
    timing.report_time_ratio("`figure` of it", figure, "imports", imports)

    grid = "spectrum = ['isotropic', 'ramp', {kind = 'power_law', alpha = 1}, "
    grid += "{kind = 'marchenko_pastur', ratio = 0.5}]; d = [16, 20, 24, 28, 32]"
    grid += "; batch = [1, 2, 3, 4, 5]; gamma = {start = 0.05, stop = 1.5, num = 100}"
    timing.write_spec(directory / "many.toml", "trials = 16", grid, "stop = 4; points = 51")
    command("run", "many.toml", "--store", "many.zarr")
    many, few = timing.time_calls(
        prepare_redraw(directory / "many.zarr"), prepare_redraw(directory / "quick.zarr")
    )
    timing.report_time_ratio("a selector's redraw, 10,000 cells", many, "quickstart", few, 2)
