"""Decorators that compile with Numba: their options, and the keys of the disk cache."""

import contextlib
import hashlib
import inspect
import pickle
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import overload

from sgdsweep import numba_internals as internals
from sgdsweep.version import hash_source_files

# There is no fastmath, which would remove the tests for divergence.
_OPTIONS = {"error_model": "numpy"} | internals.NO_REFERENCE_COUNTS | internals.NO_C_WRAPPER
_CALLEE_OPTIONS = internals.NO_WRAPPERS | {"pipeline_class": internals.CalleeCompiler}
_INLINED_OPTIONS = {"error_model": "numpy", "forceinline": True} | _CALLEE_OPTIONS
# Numba notices edits to a function's own file only, so these files are part of each cache key.
_SHARED_SOURCES = "jit.py", "numba_internals.py", "simd*.py"
_TEMPLATE_SOURCES = "simulate/kernels/*.py", "methods/**/*.py"
_LOSS_SOURCES = "methods/compiled_losses.py", "methods/quadrature.py"
_REASSOCIATION_FLAGS = {"reassoc", "contract"}  # what a sum needs to become a vector

# Numba checks every signed index for being negative, which shows in the innermost loops.
unsigned: Callable[[Any], int] = cast("Any", np.uint64)
# For a plain constant as an argument, Numba would compile the function again for that value.
constant: Callable[[int], int] = cast("Any", np.int64)


def helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only kernels call, to be inlined into them."""
    return cast("Callable[P, R]", numba.njit(**_OPTIONS | _INLINED_OPTIONS)(function))


def routine[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Like `helper`, for a large function that would be slower to compile or run if inlined."""
    return cast("Callable[P, R]", numba.njit(**_OPTIONS | _CALLEE_OPTIONS)(function))


def dispatch_on_first_argument(*helpers: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for kernels that calls one of `helpers`, selected at compile time.

    The first parameter of each helper is annotated with a NamedTuple class, and the class of the
    first argument selects the helper.
    """
    by_class = {next(iter(inspect.unwrap(each).__annotations__.values())): each for each in helpers}

    def dispatch(*arguments: Any) -> Any:
        raise NotImplementedError("only compiled code can call it")

    @overload(dispatch, jit_options=_OPTIONS | _INLINED_OPTIONS)
    def select_helper(*arguments):  # type: ignore[no-untyped-def]
        function = by_class[arguments[0].instance_class]
        return lambda *arguments: function(*arguments)

    return dispatch


def scalar_function[**P, R](function: Callable[P, R], *, reorder: bool = False) -> Callable[P, R]:
    """Compile a function of numbers, to be inlined into a generated loop."""
    fastmath = reorder and _REASSOCIATION_FLAGS
    return cast("Callable[P, R]", numba.njit(fastmath=fastmath, **_INLINED_OPTIONS)(function))


def compile_user_function(function: Callable[..., Any], *, checks_divisor: bool) -> Any:
    """Like `scalar_function`, with Python's powers of integers and its checks of indices."""
    options = _INLINED_OPTIONS | {"error_model": "python" if checks_divisor else "numpy"}
    options["pipeline_class"] = internals.PythonPowersCompiler
    return numba.njit(boundscheck=True, **options)(function)


def define_function(source: str, **names: Any) -> Any:
    """Return the one function in `source`, with `names` as its globals.

    `source` is always one of this package's templates, and never a user's text.
    """
    scope: dict[str, Any] = {}
    # Numba caches only functions that come from a file.
    exec(compile(source, __file__, "exec"), names | {"__name__": __name__}, scope)
    (function,) = scope.values()
    return function


def compile_template(source: str, **names: Any) -> Callable[..., None]:
    """Compile the function in `source` for Python to call."""
    compiled = numba.njit(nogil=True, error_model="numpy")(define_function(source, **names))
    return cast("Callable[..., None]", compiled)


def compile_template_to_c(source: str, signature: Any, cache_key: str | None, **names: Any) -> Any:
    """Compile the function in `source` as a C function, whose `address` kernels can call.

    With a `cache_key`, which has to identify the values of `names`, it is cached on disk.
    """
    function = define_function(source, **names)
    options = {"error_model": "numpy", "forceinline": True}  # into its wrapper for C
    if cache_key:
        sources_digest = hash_source_files(*_SHARED_SOURCES, *_TEMPLATE_SOURCES)
        identity = source, str(signature), cache_key, sources_digest
        function.__qualname__ += "_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        # The cache may be full, read-only or truncated.
        with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return numba.cfunc(signature, cache=True, **options)(function)
    return numba.cfunc(signature, **options)(function)


class kernel[**P, R]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""

    def __init__(self, function: Callable[P, R]) -> None:
        subpackage = function.__module__.removeprefix("sgdsweep.").partition(".")[0]
        sources = *_SHARED_SOURCES, *_LOSS_SOURCES, f"{subpackage}/**/*.py"
        function.__qualname__ += "_" + hash_source_files(*sources)
        self.__doc__ = function.__doc__
        decorate = numba.njit(nogil=True, pipeline_class=internals.KernelCompiler, **_OPTIONS)
        self._compiled, self._cache = decorate(function), None
        with contextlib.suppress(RuntimeError):  # each process then compiles for itself
            self._cache = internals.DiskCache(self._compiled)

    def needs_compilation(self) -> bool:
        """Return whether it has a disk cache, and that is still empty."""
        return self._cache is not None and self._cache.is_empty()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast("R", self._compiled(*args, **kwargs))
