"""The general kernel: it combines any source of gradients with any rule."""

from typing import Any, NamedTuple

from sgdsweep.arrays import Floats
from sgdsweep.jit import dispatch_on_first_argument, helper, kernel, routine, unsigned
from sgdsweep.simd import LANES, call_address, load_widened, store
from sgdsweep.simulate.kernels.products import Product, compute_product, set_input
from sgdsweep.simulate.kernels.recorder import (
    FINISHED,
    Recorder,
    can_skip_record,
    compute_monitored_norm,
    record_runs,
)
from sgdsweep.simulate.kernels.runs import RunGroup, Span, get_run_indices
from sgdsweep.simulate.sources import exact, sampled

# A source sets each run's |v|², and the a, b and c of its gradient √λ ∘ (a·v + b·z + c·t).
_set_gradients = dispatch_on_first_argument(
    exact.set_diagonal_gradients,
    exact.set_dense_gradients,
    sampled.set_one_sample_gradients,
    sampled.set_summed_gradients,
)
# It returns that z, the next update's z (for which a step sums v·z), and one to prefetch.
_get_directions = dispatch_on_first_argument(
    exact.get_diagonal_directions,
    exact.get_dense_directions,
    sampled.get_one_sample_directions,
    sampled.get_summed_directions,
)


class RuleArguments(NamedTuple):
    """The rule of one call. The last update of either array holds for all later ones."""

    step: int  # the address of its loop
    step_sizes: Floats  # (cell, update)
    arguments: Floats  # (cell, update, argument)
    traces: Floats  # (cell, entry), as call_traces.py describes


@routine
def _whiten_observed(monitor: Product, runs: RunGroup, first: int, count: int) -> None:
    """With a dense covariance, the risk at every update takes a product of its own."""
    recorder, width = runs.recorder, runs.roots.size
    for row in range(count):
        set_input(monitor, row, runs.states[first + row], recorder.snapshot_offset, width)
    compute_product(monitor, count)
    for row in range(count):
        for i in range(0, width, LANES):
            whitened = load_widened(monitor.outputs[row], i)
            store(runs.states[first + row], recorder.observed_offset + i, whitened)


@helper
def _record_due_runs(recorder: Recorder, states: Floats, first: int, last: int, k: int) -> int:
    """Record the runs from `first` to `last`, and return the next update to check.

    That is k + 1 while a run has a target to reach. Otherwise records are due often enough to
    detect divergence.
    """
    due = FINISHED
    for index in range(unsigned(first), unsigned(last)):
        run = recorder.runs[index]
        if run.due == k or (run.target and run.due != FINISHED):
            monitored_norm = compute_monitored_norm(recorder, run, states[index], run.norm)
            if not can_skip_record(run, k, run.norm, monitored_norm):
                record_runs(recorder, states, index, index + unsigned(1), k)
        if run.due != FINISHED:
            run_due = k + 1 if run.target else run.due
            due = run_due if due == FINISHED else min(due, run_due)
    return due


@helper
def _update_runs(source: Any, rule: RuleArguments, runs: RunGroup, span: Span, k: int) -> None:
    update = k - span.start
    size_column = unsigned(min(update, rule.step_sizes.shape[1] - 1))
    argument_column = unsigned(min(update, rule.arguments.shape[1] - 1))
    position = unsigned(0)
    for trial in range(span.first, span.last):
        for index in get_run_indices(runs, trial):
            run = runs.recorder.runs[index]
            if run.due != FINISHED:
                cell = unsigned(run.cell)
                directions = _get_directions(source, unsigned(trial - span.first), position, update)
                arrays = runs.states[index], runs.roots, runs.origins[unsigned(trial)]
                eta = rule.step_sizes[cell, size_column]
                arguments = rule.arguments[cell, argument_column]
                numbers = runs.coordinates, runs.roots.size, run.a, run.b, eta, float(k)
                sums = rule.traces[cell]
                sums[2] = run.c
                call_address(rule.step, (*arrays, *directions, arguments, sums, *numbers))
                run.norm, run.dot = sums[0], sums[1]
            position += unsigned(1)


@kernel
def advance_runs(
    source: Any,
    rule: RuleArguments,
    runs: RunGroup,
    monitor: Product | None,
    group_size: int,
    start: int,
    stop: int,
) -> None:
    """Advance each run from update `start` to `stop`, `group_size` trials at a time."""
    recorder, cells = runs.recorder, len(runs.recorder.steps)
    for first in range(0, len(runs.streams), group_size):
        span = Span(first, min(first + group_size, len(runs.streams)), start, stop)
        due = start
        for k in range(start, stop):
            _set_gradients(source, runs, span, k)
            if monitor is not None:
                _whiten_observed(monitor, runs, first * cells, (span.last - first) * cells)
            if k >= due:
                due = _record_due_runs(recorder, runs.states, first * cells, span.last * cells, k)
                if due == FINISHED:
                    break
            _update_runs(source, rule, runs, span, k)
