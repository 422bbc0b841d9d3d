"""sgdsweep's side of a comparison, below Dask and Zarr."""

import numpy as np

from sgdsweep import Sweep
from sgdsweep.grid.cells import Cells
from sgdsweep.runner.tasks import compute
from sgdsweep.theory import coefficients
from sgdsweep.theory.exact.cell_groups import iter_cell_groups
from sgdsweep.theory.exact.means import compute_exact_mean

POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.5},
    "signal": {"kind": "power_law", "beta": 0.25},
}


def build_cells(
    stop, trials=8, points=51, clock="step", spacing="linear", processes=("sgd",), **grid
):
    step = {} if grid.keys() & {"learning_rate", "tuned_fraction"} else {"gamma": 1.0}
    time = {"stop": stop, "clock": clock, "points": points, "spacing": spacing}
    grid = {"spectrum": "ramp"} | step | grid
    top = {key: grid.pop(key) for key in ("engine", "targets") if key in grid}
    return Cells(Sweep(trials=trials, processes=processes, **top, grid=grid, time=time))


def prepare_trials(stop, count=8, **keys):
    """A call that simulates `count` trials of every cell and process."""
    cells = build_cells(stop, count, **keys)
    return lambda: [
        compute.compute_trials(cells, np.arange(cells.count), process, range(count))
        for process in cells.sweep.processes
    ]


def prepare_exact_mean(stop, **keys):
    """A call that works out the exact mean of sgd in one cell."""
    cells = build_cells(stop, 0, **keys)
    _, group = next(iter_cell_groups(cells.get_problem(0), cells.build_cells([0])))

    def call():
        coefficients.tabulate_coefficients.cache_clear()
        return compute_exact_mean(group, cells.get_config(0), "sgd")

    return call
