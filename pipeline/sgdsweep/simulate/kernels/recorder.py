"""Record each run's curves, first passages and divergence.

A run is one trial in one cell. Both kernels record through `record_runs`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.jit import constant, helper, routine
from sgdsweep.methods.cell import Cell
from sgdsweep.simd import LANES, fma, load, select_positive, splat, store, sum_lanes

DIVERGENCE = 1e12  # times R₀ + σ²
FINISHED = -1
_RISK = constant(0)  # its row of the weights
_FLUSH_INTERVAL = 256

_RUN = np.dtype(
    [
        ("due", np.int64),  # the next update that needs the recorder, or FINISHED
        ("low", np.float64),  # 2R at the next target
        ("high", np.float64),  # 2R at divergence
        ("norm", np.float64),  # |v|², v·ξ and the gradient's factors, for a kernel's own use
        ("dot", np.float64),
        ("a", np.float64),
        ("b", np.float64),
        ("along", np.float64),  # v·t, t·ξ, |t|² and the factor on t, where slopes are drawn
        ("signal_dot", np.float64),
        ("signal_norm", np.float64),
        ("c", np.float64),
        ("across", np.float64),  # the norm of v's part orthogonal to t, in `plane.py`
        ("sigma", np.float64),
        ("momentum", np.float64),
        ("weight_decay", np.float64),
        ("point", np.int64),  # the next time to record
        ("target", np.int64),  # the next target to reach, counting down
        ("cell", np.int64),
    ]
)


class Recorder(NamedTuple):
    runs: Any  # one _RUN record for each trial and cell, the cell varying fastest
    steps: Ints  # (cell, time)
    thresholds: Floats  # 2R at each target, ascending, after a first one that is never reached
    weights: Floats  # of the squares of the observed vector, as (observable, lane)
    observed_offset: int  # of the average in a state; 0 if the iterate itself is observed
    snapshot_offset: int  # of the part of a state that is copied at each recorded time
    is_weighted: bool  # whether the risk is taken from `weights`, as it is not ½|v|²
    curves: Floats  # (run, observable, time)
    passages: Floats  # (run, target)
    snapshots: Floats  # (run, time, lane)


class RecordedVectors(NamedTuple):
    """Which parts of a state are recorded. `Recorder` describes the fields."""

    weights: Floats
    observed_offset: int
    snapshot_offset: int
    snapshot_size: int


def create_recorder(
    cells: Sequence[Cell],
    trial_count: int,
    recorded: RecordedVectors,
    targets: Sequence[float],
    *,
    is_shifted: bool,
) -> Recorder:
    """Return the recorder of `trial_count` trials in `cells`, before their first update.

    `is_shifted` is whether the risk is that of a test spectrum.
    """
    runs = np.zeros((trial_count, len(cells)), dtype=_RUN)
    runs["sigma"] = [cell.sigma for cell in cells]
    runs["weight_decay"] = [cell.method.weight_decay for cell in cells]
    runs["cell"] = np.arange(len(cells))
    runs["target"] = len(targets)
    steps = np.array([cell.moving_steps for cell in cells])
    # Both start as +inf, so a run that diverges only has to stop.
    curves = np.full((runs.size, len(recorded.weights), steps.shape[1]), np.inf)
    passages = np.full((runs.size, len(targets)), np.inf)
    thresholds = 2 * np.array([-1.0, *targets])
    snapshots = np.zeros((runs.size, steps.shape[1], recorded.snapshot_size))
    vectors = *recorded[:3], is_shifted or recorded.observed_offset > 0
    return Recorder(runs.ravel(), steps, thresholds, *vectors, curves, passages, snapshots)


@helper
def can_skip_record(run: Any, k: int, norm: float, monitored_norm: float) -> bool:
    """Return whether nothing is due at update `k`. `norm` is |v|², and `monitored_norm` |v̄|²."""
    return bool((k != run.due) & (run.low < monitored_norm) & (norm <= run.high))


@helper
def _compute_observable(recorder: Recorder, state: Floats, row: int) -> float:
    sums, width = splat(0.0), recorder.weights.shape[1]
    for i in range(0, width, LANES):
        v = load(state, recorder.observed_offset + i)
        sums = fma(v * v, load(recorder.weights, row * width + i), sums)
    return float(sum_lanes(sums))


@helper
def compute_monitored_norm(recorder: Recorder, run: Any, state: Floats, norm: float) -> float:
    """Return 2R while a target is left, which takes a pass over the state, or else `norm`."""
    return (
        2 * _compute_observable(recorder, state, 0) if recorder.is_weighted and run.target else norm
    )


@helper
def _record_run(recorder: Recorder, index: int, k: int, norm: float, state: Floats) -> None:
    """Record what is due for the run `index` after `k` updates. `norm` is its |v|²."""
    run, steps, weights = recorder.runs[index], recorder.steps, recorder.weights
    if k == 0:
        run.high = DIVERGENCE * (norm + 2 * run.sigma * run.sigma)
    if not norm <= run.high:
        run.due = FINISHED
        return
    if recorder.is_weighted:
        norm = 2 * _compute_observable(recorder, state, _RISK)
        if not norm < math.inf:  # as when a rule's own state has become NaN
            run.due = FINISHED
            return
    while norm <= recorder.thresholds[run.target]:
        run.target -= 1
        recorder.passages[index, run.target] = k
    run.low = recorder.thresholds[run.target]
    while run.point < steps.shape[1] and steps[run.cell, run.point] == k:
        recorder.curves[index, 0, run.point] = norm / 2
        for observable in range(1, weights.shape[0]):
            recorder.curves[index, observable, run.point] = _compute_observable(
                recorder, state, observable
            )
        for i in range(recorder.snapshots.shape[2]):
            recorder.snapshots[index, run.point, i] = state[recorder.snapshot_offset + i]
        run.point += 1
    if k % _FLUSH_INTERVAL == 0:
        # A noiseless run decays into denormal numbers, which are many times slower.
        for i in range(0, state.size, LANES):
            v = load(state, i)
            store(state, i, select_positive(fma(v, v, -1e-300), v, 0.0))
    run.due = FINISHED
    if run.point < steps.shape[1]:
        run.due = min(steps[run.cell, run.point], k - k % _FLUSH_INTERVAL + _FLUSH_INTERVAL)


@routine
def record_runs(recorder: Recorder, states: Floats, first: int, last: int, k: int) -> None:
    """Record what is due for the unfinished runs from `first` to `last`."""
    for index in range(first, last):
        run = recorder.runs[index]
        if run.due != FINISHED:
            _record_run(recorder, index, k, run.norm, states[index])
