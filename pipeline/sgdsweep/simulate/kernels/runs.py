"""The arrays that the general kernel shares with its sources of gradients."""

from typing import NamedTuple

from sgdsweep.arrays import Floats, Singles, Words
from sgdsweep.jit import helper, unsigned
from sgdsweep.simd import LANES, load, load_widened
from sgdsweep.simulate.kernels.recorder import Recorder
from sgdsweep.simulate.kernels.sums import accumulate_sums, create_sums, finish_sums


class RunGroup(NamedTuple):
    """The runs of one call. The cell varies fastest, and then the trial."""

    states: Floats  # (run, value), in the blocks of rule_steps.py
    roots: Floats  # √λ, or 1 where the covariance is dense; 0 in the lanes of padding
    origins: Floats  # w*, as (trial, coordinate)
    coordinates: int
    streams: Words  # of each trial
    recorder: Recorder


class Span(NamedTuple):
    """The range of trials that advance together, and the range of updates of the call."""

    first: int
    last: int
    start: int
    stop: int


@helper
def get_run_indices(runs: RunGroup, trial: int) -> range:
    cells = unsigned(len(runs.recorder.steps))
    return range(unsigned(trial) * cells, unsigned(trial) * cells + cells)


@helper
def compute_whitened_sums(runs: RunGroup, index: int, z: Floats | Singles) -> tuple[float, float]:
    """Return |v|² and v·z of the run `index`."""
    sums, state = create_sums(), runs.states[index]
    for i in range(0, runs.roots.size, LANES):
        sums = accumulate_sums(sums, load(runs.roots, i) * load(state, i), load_widened(z, i))
    return finish_sums(sums)


@helper
def recompute_sums(runs: RunGroup, trial: int, z: Floats | Singles) -> None:
    """Set |v|² and v·z in each run of `trial`."""
    for index in get_run_indices(runs, trial):
        run = runs.recorder.runs[index]
        run.norm, run.dot = compute_whitened_sums(runs, index, z)
