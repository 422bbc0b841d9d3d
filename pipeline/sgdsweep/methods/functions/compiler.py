"""Compile a snapshot with Numba, or explain why that is not possible."""

import math
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np

from sgdsweep.errors import InputError
from sgdsweep.jit import compile_user_function, define_function, scalar_function
from sgdsweep.methods.functions.snapshot import (
    format_location,
    is_snapshot,
    iter_instructions,
    iter_values,
    map_values,
)

# A C function cannot raise. It returns NaN, and `Code.verify` then finds the exception.
_GUARD = """
def guarded({arguments}):
    try:
        {results} = function({arguments})
        return ({floats},)
    except Exception:
        return ({nans},)
"""


def _where(condition: float, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


def _clip(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


def _build_dispatcher(function: FunctionType) -> Any:
    """Return `function` and its helpers as Numba dispatchers."""
    # A test for division by 0 keeps a loop from being vectorized, so only `try` asks for one.
    has_try = any(
        instruction.opname == "PUSH_EXC_INFO"
        for helper in filter(is_snapshot, iter_values(function))
        for instruction in iter_instructions(helper.__code__)
    )

    def compile_value(value: Any) -> Any:
        if value is np.where or value is np.clip:  # Numba has these for arrays only
            return scalar_function(_where if value is np.where else _clip)
        return compile_user_function(value, checks_divisor=has_try) if is_snapshot(value) else value

    return map_values(function, compile_value)


def compile_lazily(function: FunctionType, result_count: int) -> Callable[..., Any]:
    """Return `function` for kernels to call, with a tuple of floats as its result.

    Where it would raise, all its results are NaN.

    Nothing is compiled until a caller is, so a caller that is in the disk cache costs no time.
    """
    return _wrap_in_guard(_build_dispatcher(function), function, result_count)


def compile_and_check(function: FunctionType, result_count: int) -> Callable[..., Any]:
    """Like `compile_lazily`, but compile it at once for float arguments.

    Raises:
        InputError: Numba cannot compile it, or it does not return `result_count` numbers.
    """
    name, code = function.__name__, function.__code__
    dispatcher = _build_dispatcher(function)
    try:
        dispatcher.compile((numba.float64,) * code.co_argcount)
    except Exception as error:
        raise InputError(_explain_error(function, error)) from None
    returned = dispatcher.nopython_signatures[0].return_type
    results = list(returned) if isinstance(returned, numba.types.BaseTuple) else [returned]
    is_real = numba.types.Float | numba.types.Integer | numba.types.Boolean
    if len(results) != result_count or not all(isinstance(each, is_real) for each in results):
        raise InputError(
            f"{name} has to return {result_count} number{'s' * (result_count > 1)}, and returns "
            f"{returned}\n{format_location(code.co_filename, code.co_firstlineno)}"
        )
    return _wrap_in_guard(dispatcher, function, result_count)


def _wrap_in_guard(
    dispatcher: Any, function: FunctionType, result_count: int
) -> Callable[..., Any]:
    results = [f"result{index}" for index in range(result_count)]
    source = _GUARD.format(
        arguments=", ".join(f"x{index}" for index in range(function.__code__.co_argcount)),
        results=", ".join(results),
        floats=", ".join(f"1.0 * {result}" for result in results),
        nans=", ".join(["nan"] * result_count),
    )
    return scalar_function(define_function(source, function=dispatcher, nan=math.nan))


def _explain_error(function: FunctionType, error: Exception) -> str:
    """Return the first cause in Numba's message, and the first of the user's lines in it."""
    text, code = re.sub(r"\x1b\[[\d;]*m", "", str(error)), function.__code__
    lines = (line.strip() for line in text.splitlines())
    cause = next((line for line in lines if line and not line.startswith("Failed in")), "")
    locations = re.findall(r'File "(.*)", line (\d+)', text)
    filename, line = next(
        (location for location in locations if "numba" not in location[0].split("/")),
        (code.co_filename, code.co_firstlineno),
    )
    return (
        f"{function.__name__} cannot be compiled: {cause}\n{format_location(filename, int(line))}\n"
        "It may use arithmetic, `if`, and the functions of numpy and math on single numbers."
    )
