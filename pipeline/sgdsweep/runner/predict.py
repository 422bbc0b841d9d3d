"""Predictions alone, with no cluster and no store."""

import contextlib

import xarray as xr
from threadpoolctl import threadpool_limits

from sgdsweep.errors import InputError
from sgdsweep.grid.cells import Cells
from sgdsweep.grid.sweep import Sweep, require_sweep
from sgdsweep.runner.planning.checks import check_grid
from sgdsweep.runner.planning.layout import build_sweep_layout
from sgdsweep.runner.tasks import compute
from sgdsweep.runner.tasks.descriptions import compute_limits
from sgdsweep.tuning.references import resolve_step_sizes

MAX_BYTES = 8 * 10**9


def predict(sweep: Sweep) -> xr.Dataset:
    """Compute every prediction of a sweep in this process, with no cluster and no store.

    Args:
        sweep: The sweep. Its trials are not simulated, although tuning may run pilot trials.

    Returns:
        The predictions and the stability limits, under the names that a store gives them.

    Raises:
        InputError: If the sweep cannot be run, or its predictions would take over 8 GB.

    Example:
        >>> import sgdsweep
        >>> grid = {"spectrum": "isotropic", "d": 98, "gamma": 0.5}
        >>> theory = sgdsweep.predict(sgdsweep.Sweep(trials=0, grid=grid, time={"stop": 2}))
        >>> round(theory.gamma_max.item(), 6)  # 2d/(d + 2)
        1.96
    """
    sweep = require_sweep(sweep).without_trials()
    cells, _, _ = check_grid(sweep)
    if cells.count * cells.cell_bytes > MAX_BYTES:
        raise InputError("the predictions are too large for memory; run with trials = 0 instead")
    # As in a run, so that decompositions have the same last bits. Setting it takes milliseconds.
    with threadpool_limits(1) if cells.problems.has_costly_problems else contextlib.nullcontext():
        return _predict_grid(cells)


def _predict_grid(cells: Cells) -> xr.Dataset:
    cells = resolve_step_sizes(cells) if cells.reference_is_costly else cells
    layout = build_sweep_layout(cells)
    arrays = layout.allocate((v.name for v in layout.parts["predictions"]), {})
    for indices in cells.group_by_draws({}):
        for name, values in compute.compute_predictions(cells, indices).items():
            array = arrays[name]
            array.reshape(cells.count, *array.shape[len(cells.dims) :])[indices] = values
    del arrays["predicted"]
    dims = cells.filter_dims(lambda axis: axis.affects_stability_limit)
    limits = compute_limits(cells, cells.get_flat_indices({}, dims).ravel())
    for name, array in layout.allocate(limits, {}).items():
        arrays[name] = limits[name].reshape(array.shape)
    return layout.build_dataset(arrays, {})
