"""The decorator `observable`: a user's function of the weights, which trials record."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from sgdsweep.methods.definitions import parse_signature
from sgdsweep.methods.functions.code import Code
from sgdsweep.spec.processes import Observable, WeightShape
lazy from sgdsweep.methods.jax_adapters.functions import trace_observable

OBSERVABLE_INPUTS = ("w", "w_star", "eigenvalues")


@dataclasses.dataclass(frozen=True)
class ObservableFunction:
    """A snapshot of a user's function. Equal snapshots are equal, so they share compiled code."""

    code: Code
    inputs: tuple[str, ...]  # those of OBSERVABLE_INPUTS that it takes
    defaults: tuple[tuple[str, float], ...]  # the name and value of each other argument

    def __call__(self, **arguments: Any) -> Any:
        return self.code.function(**arguments, **dict(self.defaults))


@dataclasses.dataclass(frozen=True)
class _ShapeTracer:
    """The `get_shape` of an observable. Unlike a closure, it can be pickled and compared."""

    function: ObservableFunction

    def __call__(self, shape: WeightShape, is_vector: bool) -> tuple[int, ...]:
        return trace_observable(self.function, shape, is_vector)


class ObservableDefinition:
    """What `observable` returns. It goes into `observables`, and is callable as the function is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, parse_signature(function, OBSERVABLE_INPUTS)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the function's value, for use outside a sweep."""
        return self._function(*arguments, **keywords)

    def create_observable(self) -> Observable:
        """Return the observable, with the function and all that it reads as they are now."""
        name, code = self._function.__name__, Code(self._function)
        # A snapshot and its digests leave out the defaults of the function itself.
        names = (name for name, _, _ in self._signature.parameters)
        defaults = dict(zip(names, self._function.__defaults__ or (), strict=True))
        function = ObservableFunction(code, self._signature.inputs, tuple(defaults.items()))
        summary = (inspect.getdoc(self._function) or f"the function {name}").partition("\n")[0]
        return Observable(
            name,
            name.replace("_", " "),
            summary.removesuffix("."),
            function=function,
            digest="-".join([code.digest, *map(repr, defaults.values())]),
            source=code.source,
            get_shape=_ShapeTracer(function),
        )


def observable(function: Callable[..., Any]) -> ObservableDefinition:
    """Make an observable of a function of the weights, written with JAX.

    The function names what it needs of `w`, `w_star` and `eigenvalues`, which are in the
    eigenbasis, with the largest eigenvalue first. `w` has the shape `(d,)` for the vector model,
    and `(d, K)` for any other. The store's variable takes the function's name.

    Args:
        function: A function that returns a real number, or an array of up to 10⁶ of them.

    Returns:
        A value for the sweep's `observables`. Its cells run on the JAX engine.

    Raises:
        InputError: If an argument of the function is neither offered nor has a default.

    Example:
        >>> @observable
        ... def mode_risk(w, w_star, eigenvalues):
        ...     return eigenvalues * (w - w_star) ** 2 / 2
        >>> mode_risk(1.0, 3.0, 0.5)
        1.0
    """
    return ObservableDefinition(function)
