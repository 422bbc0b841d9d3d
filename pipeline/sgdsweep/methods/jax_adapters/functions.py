"""Make users' functions work on JAX arrays, and trace them before anything is written."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sgdsweep_jax
from sgdsweep.errors import InputError
from sgdsweep.methods.functions.code import Code
from sgdsweep.methods.functions.snapshot import format_location, is_snapshot, map_values
from sgdsweep.spec.processes import WeightShape


def _find_extreme(built_in: Any, combine: Any, reduce_array: Any, *values: Any) -> Any:
    """Return what the `built_in` max or min would, without branching on a traced value."""
    if len(values) == 1 and isinstance(values[0], jax.Array):
        return reduce_array(values[0])
    values = tuple(values[0]) if len(values) == 1 else values
    is_traced = any(isinstance(value, jax.Array) for value in values)
    return functools.reduce(combine, values) if is_traced else built_in(values)


_BUILT_INS = {
    "max": functools.partial(_find_extreme, max, jnp.maximum, jnp.max),
    "min": functools.partial(_find_extreme, min, jnp.minimum, jnp.min),
    "float": lambda value: value.astype(float) if isinstance(value, jax.Array) else float(value),
}
_LIBRARIES = (jnp, jax.scipy.special)
# The frames of a traceback that are not the user's.
_LIBRARY_DIRECTORIES = tuple(
    str(Path(file).parents[level])
    for file, level in ((jax.__file__, 1), (sgdsweep_jax.__file__, 0), (__file__, 2))
)


@functools.cache
def translate_function(code: Code) -> Callable[..., Any]:
    """Return the function of `code`, with JAX's functions in place of NumPy's and `math`'s.

    Equal code gives the same object, so that compiled programs are reused.
    """
    return map_values(code.function, _translate_value)  # type: ignore[no-any-return]


def _translate_value(value: Any) -> Any:
    if is_snapshot(value):
        value.__globals__.update(_BUILT_INS | value.__globals__)
    elif isinstance(value, np.ufunc) or getattr(value, "__module__", None) in ("math", "numpy"):
        name = getattr(value, "__name__", "")
        return next((getattr(each, name) for each in _LIBRARIES if hasattr(each, name)), value)
    return value


def find_trace_error(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Return what tracing `function` raises, with the line of the user's code; else None."""
    try:
        with jax.enable_x64():
            jax.eval_shape(function, *arguments)
    except Exception as error:
        message = str(error).partition("\n")[0]
        if isinstance(error, jax.errors.ConcretizationTypeError):
            message = "it branches on a value; use `where` in place of `if`"
        elif isinstance(error, jax.errors.TracerArrayConversionError):
            message = "it calls a function that needs NumPy arrays; use jax.numpy"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
        return "\n".join([message, *(format_location(f.filename, f.lineno or 0) for f in own[-1:])])
    return None


def trace_observable(function: Any, shape: WeightShape, is_vector: bool) -> tuple[int, ...]:
    """Return the shape of the value of an `ObservableFunction`. Raises InputError if it fails."""
    d, width, teacher_width = shape
    shapes = {"w": (d, width), "w_star": (d, teacher_width), "eigenvalues": (d,)}
    shapes = {key: each[:1] if is_vector else each for key, each in shapes.items()}
    results = []

    def evaluate(arguments: dict[str, jax.Array]) -> None:
        results.append(jnp.asarray(function(**arguments)))
        if jnp.iscomplexobj(results[0]):
            raise ValueError("its value is complex; return the real part or the absolute value")

    arguments = {key: jax.ShapeDtypeStruct(shapes[key], "f8") for key in function.inputs}
    if fault := find_trace_error(evaluate, arguments):
        name = function.code.function.__name__
        raise InputError(f"observables: {name!r} fails on weights of shape {shapes['w']}: {fault}")
    return results[0].shape
