"""Draws out the last trials, at d = 400, so that the fastest machine leaves time to interfere.

Run it in place of `sgdsweep`, or preload it in a Dask worker. Creating the file $HURRY ends it.
"""

import os
import time
from pathlib import Path

from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.cli import main
from sgdsweep.runner.tasks import compute


def dask_setup(worker=None):
    trials = compute.compute_trials

    def compute_slowly(cells, cell_indices, process, indices):
        print("simulating", len(cell_indices) * len(indices), flush=True)
        for _ in indices if cells.get_parameters(cell_indices[0])["d"] == 400 else ():
            if not Path(os.environ["HURRY"]).exists():
                raise_if_cancelled()
                time.sleep(0.4)
        return trials(cells, cell_indices, process, indices)

    compute.compute_trials = compute_slowly


if __name__ == "__main__":
    dask_setup()
    main()
