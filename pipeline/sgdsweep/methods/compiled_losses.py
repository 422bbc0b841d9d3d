"""A loss as a C function of arrays. Kernels call it by its address, so they serve every loss."""

import functools
import math
import threading
from typing import Any, Final, NamedTuple

import numpy as np
from numba import types

from sgdsweep.arrays import Floats
from sgdsweep.jit import compile_template_to_c, helper, kernel
from sgdsweep.methods.losses import FunctionLoss, Loss
from sgdsweep.simd import call_address

# The quantities: VALUE and SLOPE are functions of (r, y), and LABEL of (r*, noise).
VALUE: Final = 0
SLOPE: Final = 1
LABEL: Final = 2

_APPLY = """
def apply(quantity, first, second, out, count, parameters):
    {parameters}
    if quantity == VALUE:
        for i in range(count):
            out[i] = loss({arguments})[0]
    elif quantity == SLOPE:
        for i in range(count):
            out[i] = loss({arguments})[1]
    else:
        for i in range(count):
            out[i] = label({label_arguments})[0]
    if {is_traced} and count and math.isfinite(parameters[3]):
        traced = count // 2
        for i in range(count):
            if not math.isfinite(out[i]) and math.isfinite(first[i] + second[i]):
                traced = i
                break
        parameters[0], parameters[1] = quantity, first[traced]
        parameters[2], parameters[3] = second[traced], out[traced]
"""
_INPUTS = {"r": "first[i]", "y": "second[i]", "residual": "first[i] - second[i]"}
_INPUTS |= {"r_star": "first[i]", "noise": "second[i]"}
_NO_CALL = (-1.0, 0.0, 0.0, 0.0)
_compile_lock = threading.Lock()
_kinds: dict[int, type[FunctionLoss]] = {}  # by address


class CompiledLoss(NamedTuple):
    address: int
    # The trace of one call of a user's loss (quantity, two inputs, result), then the parameters.
    # A call whose result is not finite stays in the trace until it has been verified.
    parameters: Floats
    is_binary: bool


def compile_loss(loss: Loss) -> CompiledLoss:
    """Return the loss for kernels to call. Each thread has one trace of its calls."""
    return _compile_for_thread(loss, threading.get_ident())


@functools.cache
def _compile_for_thread(loss: Loss, thread_id: int) -> CompiledLoss:
    function = loss.function
    with _compile_lock:
        address = int(_compile_c_function(type(function)).address)
    _kinds[address] = type(function)
    return CompiledLoss(
        address, np.array([*_NO_CALL, *function.values]), loss.label_model.is_binary
    )


def verify_last_call(loss: CompiledLoss) -> None:
    """Clear the trace, and raise InputError if Python disagrees with the call that it held."""
    quantity, first, second, result, *values = loss.parameters.tolist()
    loss.parameters[: len(_NO_CALL)] = _NO_CALL
    kind = _kinds[loss.address]
    parameters = dict(zip((name for name, _, _ in kind.signature.parameters), values, strict=True))
    if quantity == LABEL:
        label_model = kind.signature.companion
        inputs = {"r_star": first, "noise": second} | parameters
        label_model.code.verify([inputs[name] for name in label_model.arguments], [result])
    elif quantity in (VALUE, SLOPE):
        inputs = {"r": first, "y": second, "residual": first - second}
        results = [result, None] if quantity == VALUE else [None, result]
        kind.code.verify([*(inputs[name] for name in kind.signature.inputs), *values], results)


@functools.cache
def _compile_c_function(kind: type[FunctionLoss]) -> Any:
    signature, label_model = kind.signature, kind.signature.companion
    names = {name: f"parameter{index}" for index, (name, _, _) in enumerate(signature.parameters)}
    expressions = _INPUTS | names
    source = _APPLY.format(
        parameters="; ".join(
            f"{n} = parameters[{i}]" for i, n in enumerate(names.values(), len(_NO_CALL))
        ),
        arguments=", ".join(expressions[name] for name in (*signature.inputs, *names)),
        is_traced=not kind.is_built_in,
        label_arguments=", ".join(expressions[name] for name in label_model.arguments),
    )
    doubles = types.CPointer(types.float64)
    return compile_template_to_c(
        source,
        types.void(types.int64, doubles, doubles, doubles, types.int64, doubles),
        kind.code.key + label_model.code.key if kind.is_built_in else None,
        loss=kind.code.get_dispatcher(2),
        label=label_model.code.get_dispatcher(1),
        math=math,
        VALUE=VALUE,
        SLOPE=SLOPE,
    )


@helper
def apply_loss(
    loss: CompiledLoss, quantity: int, first: Floats, second: Floats, out: Floats, count: int
) -> None:
    """Write `quantity` for the first `count` entries of `first` and `second` to `out`."""
    call_address(
        loss.address, (np.int64(quantity), first, second, out, np.int64(count), loss.parameters)
    )


@kernel
def _apply_kernel(
    loss: CompiledLoss, quantity: int, first: Floats, second: Floats, out: Floats
) -> None:
    apply_loss(loss, quantity, first, second, out, out.size)


def evaluate_loss(loss: CompiledLoss, quantity: int, first: Any, second: Any) -> Floats:
    """Return the `VALUE`, `SLOPE` or `LABEL` for arrays that broadcast.

    Raises:
        InputError: A user's function fails on these inputs.
    """
    out = _apply_to_arrays(loss, quantity, first, second)
    verify_last_call(loss)
    return out


def evaluate_loss_unchecked(loss: CompiledLoss, quantity: int, first: Any, second: Any) -> Floats:
    """Like `evaluate_loss`, for inputs that a run may never reach. A failure gives NaN."""
    return _apply_to_arrays(
        loss._replace(parameters=loss.parameters.copy()), quantity, first, second
    )


def _apply_to_arrays(loss: CompiledLoss, quantity: int, first: Any, second: Any) -> Floats:
    first, second = (
        np.array(each, float, order="C") for each in np.broadcast_arrays(first, second)
    )
    out = np.empty(first.shape)
    _apply_kernel(loss, quantity, first.ravel(), second.ravel(), out.ravel())
    return out
