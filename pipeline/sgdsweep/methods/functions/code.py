"""`Code`: a function's snapshot, with its source text and its digests."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

lazy import cloudpickle

from sgdsweep.errors import InputError
from sgdsweep.methods.functions import digests
from sgdsweep.methods.functions.snapshot import (
    get_members,
    is_namespace,
    is_snapshot,
    iter_instructions,
    iter_values,
    locate_name,
    map_values,
    take_snapshot,
)
from sgdsweep.methods.functions.verification import to_double_precision, verify_call
lazy from sgdsweep.methods.functions.compiler import compile_and_check, compile_lazily

# NumPy's functions and methods that combine the entries of an array.
# Most of them accept a single number as an array of one entry.
_REDUCTIONS = re.compile(
    "(nan)?(all|any|(a|arg)?(max|min|sort)|average|count_nonzero|(cum)?(prod|sum)|(v|vec)?dot"
    "|einsum|inner|mean|median|(vector_)?norm|percentile|ptp|quantile|reduce|size|std|trace|var)"
)
_compiled: dict[tuple[str, int], Any] = {}  # by key and number of results


class Code:
    """A function and everything that it reads, as they were when this object was created.

    Attributes:
        function: The snapshot, which can be called as the original can.
        source: The source text, or "" if there is none.
        key: A hash that identifies it among processes with the same version of Python.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = take_snapshot(function)
        self.key = digests.compute_bytecode_digest(self.function)
        try:
            self.source = textwrap.dedent(inspect.getsource(function))
        except OSError:  # as for a function that was made by exec
            self.source = ""

    @functools.cached_property
    def digest(self) -> str:
        """The hash that a store keeps."""
        return digests.compute_syntax_digest(self.function)

    @functools.cached_property
    def legacy_digest(self) -> str:
        """The hash that a store of sgdsweep 0.3 keeps."""
        return digests.compute_legacy_digest(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        """Use cloudpickle, since pickle sends only a name, which a worker cannot look up."""
        return _unpickle_code, (cloudpickle.dumps(vars(self)),)

    def __eq__(self, other: object) -> bool:
        """Snapshots with one `key` are equal, so they share compiled code in every cache."""
        return isinstance(other, Code) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Code({self.key})"

    def compile(self, result_count: int) -> Any:
        """Compile the function for float arguments, once. Raises InputError if Numba cannot."""
        if (self.key, result_count) not in _compiled:
            _compiled[self.key, result_count] = compile_and_check(self.function, result_count)
        return _compiled[self.key, result_count]

    def get_dispatcher(self, result_count: int) -> Any:
        """Return the function for a kernel to call, without compiling it yet."""
        compiled = _compiled.get((self.key, result_count))
        return compiled or compile_lazily(self.function, result_count)

    def verify(self, arguments: Sequence[float], results: Sequence[float | None]) -> None:
        """Raise InputError unless Python gives the compiled `results` for `arguments`."""
        verify_call(self._reference, arguments, results)

    @functools.cached_property
    def _reference(self) -> Any:
        return map_values(self.function, to_double_precision)

    def refuse_reductions(self) -> None:
        """Raise InputError if the function or a helper reduces an array, as `np.sum` does."""
        for helper in filter(is_snapshot, iter_values(self.function)):
            for name in _find_reductions(helper):
                raise InputError(
                    f"{self.function.__name__} updates one coordinate, so `{name}` would see a "
                    "single number. Take the argument `norm` for the norm of the whole gradient, "
                    f"or use @sgdsweep.array_optimizer\n{locate_name(helper, name)}"
                )


def _find_reductions(function: FunctionType) -> list[str]:
    """Return the names under which `function` itself reads a reduction, or such a method."""
    members: list[tuple[str, Any]] = []
    scopes = [function]
    while scopes:
        scope_members = get_members(scopes.pop())
        members += scope_members.items()
        scopes += filter(is_namespace, scope_members.values())
    names = {
        name: getattr(value, "__name__", "")
        for name, value in members
        if callable(value) and not is_snapshot(value) and value not in (min, max, sum, all, any)
    }
    for each in iter_instructions(function.__code__):
        if each.opname == "LOAD_ATTR" and each.argval not in dict(members):
            names[each.argval] = each.argval
    return [name for name, target in names.items() if _REDUCTIONS.fullmatch(target)]


def _unpickle_code(pickled: bytes) -> Code:
    code = object.__new__(Code)
    vars(code).update(cloudpickle.loads(pickled))
    return code
