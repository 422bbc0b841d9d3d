"""Compare the results of a compiled function with those of the same function in Python."""

import math
import traceback
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from sgdsweep.errors import InputError
from sgdsweep.methods.functions.snapshot import format_location

_RELATIVE_TOLERANCE = 1e-6
_CANCELLATION = 1e-12  # the absolute tolerance, as a fraction of the largest argument


def verify_call(
    function: FunctionType, arguments: Sequence[float], results: Sequence[float | None]
) -> None:
    """Check one call of a compiled function against Python.

    An overflow is no error, since that is how a run diverges.

    Args:
        function: The Python function.
        arguments: The arguments of the call.
        results: What the compiled function returned, with None for a result that was not kept.

    Raises:
        InputError: Python raises or returns other numbers, or a result is undefined, as 0/0 is.
    """
    if not all(map(math.isfinite, arguments)):
        return
    is_finite = all(result is None or math.isfinite(result) for result in results)
    try:
        with np.errstate(all="ignore") if is_finite else np.errstate(all="raise", under="ignore"):
            returned = function(*arguments)
    except Exception as error:
        if isinstance(error, OverflowError) or str(error).startswith("overflow"):
            return
        own_file = function.__code__.co_filename
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame.lineno for frame in frames if frame.filename == own_file][-1]
        raise _build_error(function, arguments, f"raises {error!r}", line) from None
    expected = returned if isinstance(returned, tuple) else (returned,)
    tolerance = _CANCELLATION * max(map(abs, arguments), default=0.0)
    for value, result in zip(expected, results, strict=True):
        # Python's floats overflow to infinity without an exception, and ∞ − ∞ is NaN.
        if result is None or (not is_finite and _can_overflow(arguments)):
            continue
        if np.iscomplexobj(value) or math.isnan(value):
            raise _build_error(function, arguments, f"returns {value}")
        if not math.isclose(value, result, rel_tol=_RELATIVE_TOLERANCE, abs_tol=tolerance):
            fault = f"returns {value} in Python but {result} when compiled with 64-bit integers"
            raise _build_error(function, arguments, fault)


def to_double_precision(value: Any) -> Any:
    """Return a float array in double precision, in which compiled code reads its entries."""
    is_float_array = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(float) if is_float_array else value


def _can_overflow(arguments: Sequence[float]) -> bool:
    return max(map(abs, arguments), default=0.0) > 1e30


def _build_error(
    function: FunctionType, arguments: Sequence[float], fault: str, line: int | None = None
) -> InputError:
    code = function.__code__
    call = ", ".join(f"{n}={x:.6g}" for n, x in zip(code.co_varnames, arguments, strict=False))
    location = format_location(code.co_filename, line or code.co_firstlineno)
    return InputError(f"{function.__name__}({call}) {fault}\n{location}")
