"""The kernel for plain SGD with drawn slopes, on a spectrum with one repeated eigenvalue.

The components of v along and across t are then a Markov chain. Its law and its draws are those of
the fast kernel, whose state it writes for the recorder, and an update takes one square root.
"""

import math
from typing import Any

from sgdsweep.arrays import Floats, Words
from sgdsweep.jit import helper, kernel, unsigned
from sgdsweep.simd import LANES
from sgdsweep.simulate.kernels.recorder import FINISHED, Recorder, can_skip_record, record_runs
from sgdsweep.simulate.sources import gaussian, glm_gradient
from sgdsweep.simulate.sources.gaussian import GaussianSampler, get_draw_offset
from sgdsweep.simulate.sources.glm_gradient import SlopeSampler


@helper
def _write_state(run: Any, state: Floats, size: float) -> None:
    """Write |v|, and the components of t along and across v. `size` is |t|."""
    norm = math.sqrt(run.norm)
    state[0] = norm
    state[LANES] = run.along / norm if norm else 0.0
    state[2 * LANES] = size * run.across / norm if norm else size


@kernel
def advance_runs(
    sampler: GaussianSampler,
    slopes: SlopeSampler,
    states: Floats,
    streams: Words,
    recorder: Recorder,
    step_sizes: Floats,
    start: int,
    stop: int,
) -> None:
    """Advance each run from update `start` to `stop`. The signal t must not be 0."""
    cells, slot, share = unsigned(len(step_sizes)), unsigned(0), sampler.values[0] / sampler.batch
    for trial in range(unsigned(len(streams))):
        first_run = recorder.runs[trial * cells]
        size = math.sqrt(first_run.signal_norm)
        inverse = 1 / size
        for index in range(trial * cells, trial * cells + cells) if start == 0 else range(slot):
            run, state = recorder.runs[index], states[index]
            run.norm, run.along = state[0] * state[0], state[0] * state[LANES]
            run.across = glm_gradient.compute_across(run.norm, run.along * inverse)
        for update in range(stop - start):
            if update & (sampler.lookahead - 1) == 0:
                gaussian.draw_noise(sampler, streams[trial], slot, update)
            glm_gradient.draw_samples(slopes, streams[trial], first_run, slot, update)
            chi = sampler.chi[slot, get_draw_offset(sampler, update, sampler.chi, sampler.repeated)]
            k, is_running = start + update, False
            for cell in range(cells):
                index = trial * cells + cell
                run = recorder.runs[index]
                if run.due == FINISHED:
                    continue
                glm_gradient.check_targets(slopes, run, index, k)
                if not can_skip_record(run, k, run.norm, run.norm):
                    _write_state(run, states[index], size)
                    record_runs(recorder, states, index, index + unsigned(1), k)
                along, across, is_running = run.along * inverse, run.across, True
                sums = glm_gradient.sum_slopes(slopes, slot, update, size, along, across)
                on_target, off_target, squares = sums
                if across == 0:  # v then defines no second axis, and ξ gives that component
                    xi = sampler.xi[slot, gaussian.get_xi_offset(sampler, update) + LANES]
                    off_target = math.sqrt(squares) * xi
                eta = step_sizes[cell, unsigned(min(update, step_sizes.shape[1] - 1))]
                rate, decay = eta * share, eta * run.weight_decay
                along -= decay * (along + size) + rate * on_target
                across -= decay * across + rate * off_target
                square = across * across + rate * rate * chi * squares
                run.norm, run.along = along * along + square, along * size
                run.across = math.sqrt(square)
            if not is_running:
                break
