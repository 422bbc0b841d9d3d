"""The layout of a problem's levels in a kernel's vectors, and each trial's initial error."""

import functools
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.problem import Problem, TrainingData
from sgdsweep.simd import allocate_aligned, round_up_to_lanes
from sgdsweep.simulate.generators.distributions import create_streams, draw_normals

# A level costs about as much as this many coordinates, so smaller ones are written out.
_MIN_REPEATED = 4


class LanePacking(NamedTuple):
    """Single coordinates first, then repeated levels, each padded with λ = 0 to whole vectors."""

    values: Floats
    singles: int  # where the repeated levels start
    multiplicities: Floats  # of the repeated levels
    # For each slot, in the order of the eigenvalues:
    lanes: Ints  # its lane
    starts: Ints  # its first coordinate, and one more entry for the null space
    signal: Floats  # its Σ E cᵢ²
    level_indices: Ints


@functools.lru_cache(maxsize=4)
def pack_lanes(problem: Problem, vectors: int, *, every_coordinate: bool) -> LanePacking:
    """Return the layout for a method that keeps that many `vectors`.

    A level stays packed only if it has two dimensions more than they span, and never with
    `every_coordinate`.
    """
    levels = problem.levels
    counts = levels.counts.astype(np.int64)
    slots = np.where(every_coordinate | (counts < max(_MIN_REPEATED, vectors + 2)), counts, 1)
    sizes = np.repeat(counts // slots, slots)
    single = sizes == 1
    singles = round_up_to_lanes(int(single.sum()))
    lanes = np.where(single, np.cumsum(single), singles + np.cumsum(~single)) - 1
    values = allocate_aligned(round_up_to_lanes(int(lanes.max()) + 1))
    values[lanes] = np.repeat(levels.values, slots)
    starts = np.append(0, np.cumsum(sizes))
    signal = np.repeat(levels.signal / slots, slots)
    multiplicities = sizes[~single].astype(np.float64)
    indices = np.repeat(np.arange(slots.size), slots)
    return LanePacking(values, singles, multiplicities, lanes, starts, signal, indices)


def compute_initial_errors(
    problem: Problem, packing: LanePacking, seed: int, trials: range
) -> tuple[Floats, Floats]:
    """Return each trial's v = −√λ ∘ c as `(trial, lane)`, and its |w*|² in the null space."""
    rank, null = packing.starts[-1], np.full(len(trials), problem.levels.null_signal)
    signal = np.zeros((len(trials), packing.values.size))
    if problem.has_random_signal and (packing.lanes.size > 1 or rank < problem.d):
        trials_per_draw = max(1, 2**18 // problem.d)
        for first in range(0, len(trials), trials_per_draw):
            rows = slice(first, first + trials_per_draw)
            draws = _draw_signal_normals(problem, seed, trials[rows])
            squares = draws * draws
            norms = np.add.reduceat(squares, [0], axis=1) / problem.signal_scale**2
            shares = np.add.reduceat(squares[:, :rank], packing.starts[:-1], axis=1) / norms
            signal[rows, packing.lanes] = np.copysign(
                np.sqrt(shares), draws[:, packing.starts[:-1]]
            )
            if rank < problem.d:
                null[rows] = (np.add.reduceat(squares, [rank], axis=1) / norms)[:, 0]
    elif problem.data.is_training_set and problem.coordinates is not None:  # its signs matter
        signal[:, packing.lanes] = problem.coordinates[:rank]
    else:
        signal[:, packing.lanes] = np.sqrt(packing.signal)
    signal *= -np.sqrt(packing.values)
    return signal, null


def draw_starts(
    problem: Problem, config: TrialConfig, trials: range, signals: Floats, counts: Floats
) -> tuple[Floats, Floats]:
    """Return each trial's initial w along `signals` and orthogonal to them, as `(trial, space)`.

    `counts` has the dimension of each eigenspace.
    """
    start, key = config.init, [config.seed, "init", problem.d]
    if isinstance(problem.data, TrainingData):
        signals = np.broadcast_to(problem.data.true_signal, signals.shape)
    drawn = [
        start.draw_weights(create_generator([*key, j]), signals[i], counts)
        for i, j in enumerate(trials)
    ]
    along, across = np.swapaxes(drawn, 0, 1)
    return along, across


def _draw_signal_normals(problem: Problem, seed: int, trials: range) -> Floats:
    return draw_normals(create_streams([seed, "signal", problem.d], trials), problem.d)


def draw_signals(problem: Problem, seed: int, trials: range) -> Floats:
    """Return each trial's w* in the eigenbasis, as `(trial, coordinate)`."""
    if not problem.has_random_signal:
        return np.tile(problem.get_signal(), (len(trials), 1))
    draws = _draw_signal_normals(problem, seed, trials)
    signals: Floats = draws / np.sqrt(np.add.reduceat(draws * draws, [0], axis=1))
    return problem.signal_scale * signals
