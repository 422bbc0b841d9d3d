"""Compile a sweep's kernels in a second process, since Numba compiles one thing at a time."""

import atexit
import itertools
import subprocess
import sys
from pathlib import Path

from sgdsweep.arrays import subsample_indices
from sgdsweep.grid.sweep import Sweep
from sgdsweep.methods.schedules import Constant
from sgdsweep.simulate.engines import select_engine
from sgdsweep.simulate.kernels import fast
from sgdsweep.simulate.trials import simulate
lazy from sgdsweep.grid.cells import Cells

_MAX_SET_COUNT = 16  # of the sets of cells that share their draws
_MAX_DENSE_D = 1000  # beyond it, factoring a covariance twice would cost more than this saves


def start_precompiling(spec: Path) -> None:
    """Unless cached, compile the trials' kernels while the caller compiles the theory's."""
    if fast.advance_runs.needs_compilation():
        command = [sys.executable, "-P", "-m", __name__, str(spec.absolute())]
        helper = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        atexit.register(helper.wait)
        atexit.register(helper.kill)  # runs first


def compile_kernels(sweep: Sweep) -> None:
    """Simulate one update of cells from across the grid, which compiles only what `sweep` uses."""
    cells = Cells(sweep).with_placeholder_references()
    if cells.problems.has_costly_problems:
        return
    sets = cells.group_by_draws({})
    sets = sets[subsample_indices(len(sets), _MAX_SET_COUNT)]
    for indices, process in itertools.product(sets, sweep.processes):
        config = cells.get_config(indices[0]).with_process(process)
        group = [
            cell._replace(eta=0.0, schedule=Constant(), horizon=1)
            for cell in cells.build_cells(indices)
            if select_engine(config, cell).name == "numba"
        ]
        if group and not (config.has_dense_covariance and group[0].method.d > _MAX_DENSE_D):
            simulate(cells.get_problem(indices[0]), config, group, range(1))


if __name__ == "__main__":
    compile_kernels(Sweep.from_toml(sys.argv[1]))
