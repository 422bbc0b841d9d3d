"""Copy a function together with every value that it reads, as they are at one moment.

The snapshot is what gets hashed, sent to workers and compiled. So a constant that changes later
in a notebook can neither affect a run nor go unnoticed by a store.
"""

import builtins
import dis
import inspect
import linecache
import random
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numpy as np

from sgdsweep.errors import InputError

_LIBRARIES = ("numpy", "scipy", "numba", "jax", "optax")  # their callables are identified by name
_NAMESPACE = "<snapshot>"  # the name of a module that holds the attributes read from one object

type Attributes = dict[str, Attributes]


def take_snapshot(function: Any) -> FunctionType:
    """Return a copy of `function` whose globals are copies of the values that it reads.

    Raises:
        InputError: It is recursive, draws random numbers or reads an unsupported type.
    """
    return _copy_function(getattr(function, "py_func", function), ())


def is_namespace(value: object) -> bool:
    """Return whether `value` is the snapshot of an object's attributes."""
    return isinstance(value, ModuleType) and value.__name__ == _NAMESPACE


def is_snapshot(value: object) -> bool:
    """Return whether `value` is the snapshot of a function."""
    return isinstance(value, FunctionType) and value.__globals__.get("__name__") == __name__


def get_members(value: Any) -> dict[str, Any]:
    """Return what a function's snapshot reads, or a namespace holds, in the order of first use."""
    members = value.__globals__ if is_snapshot(value) else vars(value)
    return {name: member for name, member in members.items() if not name.startswith("__")}


def iter_values(value: Any) -> Iterator[Any]:
    """Yield a snapshot and everything that it reads, depth first."""
    yield value
    if is_snapshot(value) or is_namespace(value):
        for member in get_members(value).values():
            yield from iter_values(member)


def map_values(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a snapshot with `transform` applied to each value in it, innermost first."""
    if is_snapshot(value) or is_namespace(value):
        members = {name: map_values(each, transform) for name, each in get_members(value).items()}
        if is_namespace(value):
            return _build_namespace(members)
        keyword_defaults = value.__kwdefaults__
        value = _build_function(value.__code__, members, value.__defaults__)
        value.__kwdefaults__ = keyword_defaults
    return transform(value)


def iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions nested in it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from iter_instructions(instruction.argval)


def format_location(filename: str, line: int) -> str:
    """Return a source location for an error message, with the line's text if it is available."""
    return f"  {filename}, line {line}: {linecache.getline(filename, line).strip()}".rstrip(": ")


def locate_name(function: FunctionType, name: str) -> str:
    """Return the location at which `function` first reads a global or an attribute `name`."""
    code = function.__code__
    lines = (each.line_number for each in iter_instructions(code) if each.argval == name)
    return format_location(code.co_filename, next(lines, None) or code.co_firstlineno)


def _build_namespace(members: dict[str, Any]) -> ModuleType:
    namespace = ModuleType(_NAMESPACE)
    vars(namespace).update(members)
    return namespace


def _build_function(code: CodeType, members: dict[str, Any], defaults: Any) -> FunctionType:
    closure = tuple(CellType(members.get(name)) for name in code.co_freevars)
    # A compiled extension that imports a module, as JAX's do, reads its caller's `__builtins__`.
    scope = members | {"__name__": __name__, "__builtins__": builtins}
    return FunctionType(code, scope, None, defaults, closure)


def _copy_function(function: FunctionType, callers: tuple[FunctionType, ...]) -> FunctionType:
    if function in callers:
        raise InputError(f"{function.__name__} calls itself, which cannot be compiled")
    code, callers = function.__code__, (*callers, function)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    members = {
        name: _copy_value(scope[name], name, attributes, callers)
        for name, attributes in _find_outer_names(code, {}).items()
        if name in scope
    }
    # The defaults of the outermost function are parameters, which are stored by value.
    defaults = _copy_value(function.__defaults__, "", {}, callers) if len(callers) > 1 else None
    copy = _build_function(code, members, defaults)
    keywords = (function.__kwdefaults__ or {}).items()
    copy.__kwdefaults__ = {key: _copy_value(value, key, {}, callers) for key, value in keywords}
    return copy


def _copy_value(
    value: Any, name: str, attributes: Attributes, callers: tuple[FunctionType, ...]
) -> Any:
    """Copy `value`, which the last of `callers` reads as `name`, with those `attributes`."""
    if isinstance(value, LazyImportType):
        value = value.resolve()
    if hasattr(type(value), "__dlpack__"):  # an array of NumPy or JAX
        return np.array(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if attributes:
        return _build_namespace(
            {
                key: _copy_value(getattr(value, key), key, nested, callers)
                for key, nested in attributes.items()
                if hasattr(value, key)
            }
        )
    if isinstance(value, tuple | list):
        return tuple(_copy_value(item, name, {}, callers) for item in value)
    module = str(getattr(value, "__module__", None))
    if type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
        helper = _copy_value(value.__wrapped__, name, {}, callers)  # under @njit or @vectorize
        helper.is_vectorized = not hasattr(value, "py_func")
        return helper
    if type(value).__name__ == "PjitFunction" and not _is_library(module):  # under @jax.jit
        return _copy_value(value.__wrapped__, name, {}, callers)
    if isinstance(value, FunctionType) and not _is_library(module):
        return _copy_function(value, callers)
    if module.startswith("numpy.random") or isinstance(
        getattr(value, "__self__", None), random.Random | np.random.Generator
    ):
        fault = "draws random numbers, so its trials would not be reproducible"
    elif inspect.isroutine(value) or isinstance(value, np.ufunc | type) or _is_library(module):
        return value
    else:
        fault = (
            f"reads a {type(value).__name__}, which cannot be compiled; use numbers, tuples, "
            "arrays, plain functions or an object's attributes"
        )
    raise InputError(f"{callers[0].__name__} {fault}\n{locate_name(callers[-1], name)}")


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _find_outer_names(code: CodeType, names: Attributes) -> Attributes:
    """Add each global or free variable that `code` reads to `names`, with its attributes."""
    chain = None
    for each in dis.get_instructions(code):
        is_free = each.opname == "LOAD_DEREF" and each.argval in code.co_freevars
        if each.opname == "LOAD_GLOBAL" or is_free:
            chain = names.setdefault(each.argval, {})
        elif each.opname == "LOAD_ATTR" and chain is not None:
            chain = chain.setdefault(each.argval, {})
        elif each.opname != "EXTENDED_ARG":
            chain = None
        if isinstance(each.argval, CodeType):
            _find_outer_names(each.argval, names)
    return names
