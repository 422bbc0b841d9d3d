"""The fast kernel: the linear family on Gaussian features. A level costs as much as one mode."""

from typing import Any

from sgdsweep.arrays import Floats, Words
from sgdsweep.jit import helper, kernel, unsigned
from sgdsweep.simulate.kernels.fast_steps import BatchGradient, Update, apply_update
from sgdsweep.simulate.kernels.recorder import (
    FINISHED,
    Recorder,
    can_skip_record,
    compute_monitored_norm,
    record_runs,
)
from sgdsweep.simulate.kernels.sums import compute_dot, compute_norm_and_dot, compute_two_dots
from sgdsweep.simulate.sources import gaussian, glm_gradient
from sgdsweep.simulate.sources.gaussian import GaussianSampler, get_draw_offset
from sgdsweep.simulate.sources.glm_gradient import SlopeSampler


@helper
def _is_running(recorder: Recorder, trial: int) -> bool:
    cells = unsigned(len(recorder.steps))
    for index in range(trial * cells, trial * cells + cells):
        if recorder.runs[index].due != FINISHED:
            return True
    return False


@helper
def _initialize_sums(
    sampler: GaussianSampler, states: Floats, recorder: Recorder, trials: tuple[int, int]
) -> None:
    """Compute |v|² and v·ξ before the first update. Afterwards each update returns them."""
    cells = unsigned(len(recorder.steps))
    for index in range(trials[0] * cells, trials[1] * cells):
        run, xi = recorder.runs[index], sampler.xi[index // cells - trials[0]]
        run.norm, run.dot = compute_norm_and_dot(states[index], xi, sampler.values.size)


@helper
def _set_gradient(
    sampler: GaussianSampler,
    slopes: SlopeSampler | None,
    run: Any,
    state: Floats,
    indices: tuple[int, int],
    k: int,
    update: int,
) -> None:
    """Set a run's a, b and c. `indices` holds the run's index and its trial's slot."""
    if slopes is None:
        gaussian.set_gradient(sampler, run, indices[1], update)
    else:
        width = sampler.values.size
        xi = sampler.xi[indices[1], gaussian.get_xi_offset(sampler, update) :]
        t = state[width:]  # the second vector, whose repeated levels have a second component
        run.along, run.signal_dot = compute_two_dots(t, state, xi, width)
        run.signal_dot += compute_dot(t[width:], xi[width:], width - sampler.singles)
        glm_gradient.set_gradient(slopes, run, indices[0], indices[1], update, k)


@helper
def _set_gradients(
    sampler: GaussianSampler,
    slopes: SlopeSampler | None,
    streams: Words,
    states: Floats,
    recorder: Recorder,
    trials: tuple[int, int],
    k: int,
    update: int,
) -> tuple[bool, bool]:
    """Return whether any run is unfinished, and whether any has something to record.

    The loop is short, so that the square roots and divisions of several runs overlap.
    """
    cells = unsigned(len(recorder.steps))
    running = to_record = False
    for trial in range(trials[0], trials[1]):
        first_run = recorder.runs[trial * cells]
        glm_gradient.draw_samples(slopes, streams[trial], first_run, trial - trials[0], update)
        for index in range(trial * cells, trial * cells + cells):
            run = recorder.runs[index]
            if run.due != FINISHED:
                indices = index, trial - trials[0]
                _set_gradient(sampler, slopes, run, states[index], indices, k, update)
                monitored_norm = compute_monitored_norm(recorder, run, states[index], run.norm)
                running, to_record = (
                    True,
                    to_record | (not can_skip_record(run, k, run.norm, monitored_norm)),
                )
    return running, to_record


@helper
def _update_runs(
    sampler: GaussianSampler,
    kind: Update,
    states: Floats,
    recorder: Recorder,
    step_sizes: Floats,
    trials: tuple[int, int],
    update: int,
) -> None:
    xi_offset = gaussian.get_xi_offset(sampler, update)
    next_offset = gaussian.get_xi_offset(sampler, update + 1)
    chi_offset = get_draw_offset(sampler, update, sampler.chi, sampler.repeated)
    cells, column = unsigned(len(step_sizes)), unsigned(min(update, step_sizes.shape[1] - 1))
    for trial in range(trials[0], trials[1]):
        xi, chi = sampler.xi[trial - trials[0]], sampler.chi[trial - trials[0]]
        for cell in range(cells):
            run, v = recorder.runs[trial * cells + cell], states[trial * cells + cell]
            if run.due != FINISHED:
                eta = step_sizes[cell, column]
                gradient = BatchGradient(
                    sampler.values, run.a, run.b, xi, chi, xi_offset, chi_offset, next_offset, run.c
                )
                run.norm, run.dot = apply_update(kind, run, v, gradient, eta, update)


@kernel
def advance_runs(
    sampler: GaussianSampler,
    slopes: SlopeSampler | None,
    kind: Update,
    states: Floats,
    streams: Words,
    recorder: Recorder,
    step_sizes: Floats,
    start: int,
    stop: int,
) -> None:
    """Advance each run from update `start` to `stop`. The runs of a trial share its draws.

    `step_sizes` has a row for each cell, whose last entry holds for all later updates.
    """
    group_size, cells = len(sampler.xi), unsigned(len(recorder.steps))
    for first in range(0, len(streams), group_size):
        trials = unsigned(first), unsigned(min(first + group_size, len(streams)))
        # Each iteration draws for the next update, so the first one only draws.
        for update in range(-1, stop - start):
            k = start + update
            if update >= 0:
                running, to_record = _set_gradients(
                    sampler, slopes, streams, states, recorder, trials, k, update
                )
                if not running:
                    break
                if to_record:
                    record_runs(recorder, states, trials[0] * cells, trials[1] * cells, k)
            if (update + 1) & (sampler.lookahead - 1) == 0 and k + 1 < stop:
                for trial in range(trials[0], trials[1]):
                    if _is_running(recorder, trial):
                        gaussian.draw_noise(sampler, streams[trial], trial - trials[0], update + 1)
            if update >= 0:
                _update_runs(sampler, kind, states, recorder, step_sizes, trials, update)
            else:
                _initialize_sums(sampler, states, recorder, trials)
