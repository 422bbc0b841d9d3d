"""Record calls of a user's rule during a run, so that Python can check them afterwards.

Each cell has a trace: a header, then one row for each recorded call, with its arguments and its
results. A traced update records its first call that fails, or else the call for one coordinate.
"""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.jit import scalar_function
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.rules import CoordinateRule

# The header. Its first three entries are the step function's |v|² and v·z, and the gradient's c.
NEXT_UPDATE: Final = 3  # the next update to trace
_GROWTH: Final = 4  # the ratio of consecutive traced updates; 0 records failures only, in all
_LAST_UPDATE: Final = 5
_CALL_COUNT: Final = 6
_HEADER_SIZE: Final = 7
_SAMPLING_GROWTH = 1.5
_MAX_JUMP = 1e6  # a call fails if the new w is this many times its arguments, or a result is NaN
_MAX_CALLS = 96  # enough for 10¹⁵ updates at that growth


def create_traces(cells: Sequence[Cell], *, finds_failure: bool) -> Floats:
    """Return a trace for each cell. Only the header is allocated for a built-in optimizer.

    With `finds_failure`, every update is traced until a call fails.
    """
    traces = np.zeros((len(cells), _HEADER_SIZE + _MAX_CALLS * _get_call_size(cells[0])))
    traces[:, _GROWTH] = 0 if finds_failure else _SAMPLING_GROWTH
    traces[:, _LAST_UPDATE] = [cell.moving_steps[-1] - 1 for cell in cells]
    return traces


def verify_traces(cells: Sequence[Cell], traces: Floats) -> None:
    """Raise InputError if Python disagrees with a recorded call, or the call is undefined."""
    size = _get_call_size(cells[0])
    for cell, trace in zip(cells, traces, strict=True) if size else ():
        rule: Any = cell.method.optimizer
        for call in trace[_HEADER_SIZE:].reshape(-1, size)[: int(trace[_CALL_COUNT])].tolist():
            rule.code.verify(
                call[: -rule.signature.result_count], call[-rule.signature.result_count :]
            )


def is_traced(cell: Cell) -> bool:
    """Return whether the cell's optimizer is a user's coordinate rule."""
    rule = cell.method.optimizer
    return isinstance(rule, CoordinateRule) and not rule.is_built_in


def _get_call_size(cell: Cell) -> int:
    rule: Any = cell.method.optimizer
    return (
        rule.code.function.__code__.co_argcount + rule.signature.result_count
        if is_traced(cell)
        else 0
    )


@scalar_function
def trace_call(
    trace: Floats, k: float, arguments: Any, results: Any, is_sampled: bool, is_last: bool
) -> bool:
    """Handle one coordinate's call at the traced update `k`, and return whether it failed."""
    size = 1.0
    for argument in arguments:
        size += abs(argument)
    has_failed = not abs(results[0]) < _MAX_JUMP * size
    for result in results:
        has_failed |= math.isnan(result)
    if has_failed or is_sampled:
        call = arguments + results
        for i, value in enumerate(call):
            trace[_HEADER_SIZE + int(trace[_CALL_COUNT]) * len(call) + i] = value
    if has_failed or (is_last and trace[_GROWTH]):
        trace[_CALL_COUNT] += 1
        next_update = max(k + 1, min(trace[_GROWTH] * k, trace[_LAST_UPDATE]))
        trace[NEXT_UPDATE] = math.inf if has_failed else next_update
    return has_failed
