"""Kinds that are defined by a function, whether it is built in or a user's."""

import annotationlib
import copy
import functools
import hashlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic import ConfigDict, Field, create_model

from sgdsweep.errors import InputError
from sgdsweep.methods.closures import Closure
from sgdsweep.methods.functions.code import Code
from sgdsweep.spec.base import Choice, Entry, suggest_option

CODE_KEYS = ("source", "digest", "legacy_digest")  # what a stored spec has of a user's function
_FIELD_PREFIX = "parameter_"
_RESERVED = ("kind", "name", *CODE_KEYS)


class CallSignature(NamedTuple):
    """The arguments and results of a kind's function."""

    inputs: tuple[str, ...]  # the arguments without a default, in order
    parameters: tuple[tuple[str, Any, Any], ...]  # the name, type and default of each other one
    result_count: int
    state: tuple[str, ...] = ()
    observe: str | None = None
    scalar_state: tuple[str, ...] = ()  # those of `state` that are one number, in an array rule
    companion: Any = None  # a loss's LabelModel
    declare_closure: Callable[..., Closure | None] | None = None  # a function of the parameters


class FunctionKind(Choice):
    """A kind whose fields are the parameters of its function.

    A user's parameter is a field with a prefix, and with its own name as the alias. So no
    attribute of the class, and no code that reads attributes, can be confused with it.
    """

    model_config = ConfigDict(serialize_by_alias=True)
    code: ClassVar[Code]
    signature: ClassVar[CallSignature]
    is_built_in: ClassVar[bool]

    @classmethod
    def check_function(cls) -> None:
        """Compile the function. Raises InputError if it cannot be used."""
        cls.code.compile(cls.signature.result_count)
        if cls.signature.companion:
            cls.signature.companion.code.compile(1)

    @property
    def parameters(self) -> dict[str, float]:
        """The value of each parameter, in the order of the function's arguments."""
        prefix = "" if self.is_built_in else _FIELD_PREFIX
        return {
            name: float(getattr(self, prefix + name)) for name, _, _ in self.signature.parameters
        }

    @property
    def values(self) -> tuple[float, ...]:
        """The values of `parameters`."""
        return tuple(self.parameters.values())

    @classmethod
    def describe_code(cls) -> dict[str, str]:
        """Return the `CODE_KEYS` of a user's function, as a stored spec has them."""
        if cls.is_built_in:
            return {}
        source, signature, companion = cls.code.source, cls.signature, cls.signature.companion
        if companion and companion.code.source not in source:
            source += companion.code.source
        description = {"source": source}
        for key in CODE_KEYS[1:]:
            parts = [getattr(cls.code, key), *signature.state, signature.observe]
            parts += signature.scalar_state
            if companion:
                text = companion.describe(getattr(companion.code, key))
                parts.append(hashlib.sha256(text.encode()).hexdigest()[:8])
            description[key] = "-".join(filter(None, parts))
        return description

    def to_table(self) -> dict[str, Any]:
        return super().to_table() | self.describe_code()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the class by its parts, since it has no name that a worker could import."""
        (base,) = type(self).__bases__
        class_arguments = base, self.kind, self.code, self.signature, self.is_built_in
        return _unpickle_kind, (class_arguments, self.model_dump())


def _unpickle_kind(class_arguments: tuple[Any, ...], fields: dict[str, Any]) -> FunctionKind:
    return get_kind_class(*class_arguments).model_construct(**fields)


_kinds: dict[object, type[FunctionKind]] = {}


def get_kind_class(
    base: type[FunctionKind], name: str, code: Code, signature: CallSignature, is_built_in: bool
) -> type[FunctionKind]:
    """Return the subclass of `base` for a function. Equal arguments give the same class."""
    arguments = repr(signature._replace(declare_closure=None))
    key = base, name, code, code.source, arguments, is_built_in
    if key not in _kinds:
        prefix = "" if is_built_in else _FIELD_PREFIX
        fields: Any = {
            prefix + key: (annotation, Field(default, alias=key))
            for key, annotation, default in signature.parameters
        }
        kind = create_model(name, __base__=base, **fields)
        kind.kind, kind.code = name.lower(), code
        kind.signature, kind.is_built_in = signature, is_built_in
        _kinds[key] = kind
    return _kinds[key]


class Definition(Entry):
    """The result of a decorator: a value for a grid, as it is or called with parameters.

    Args:
        function: The decorated function.
        base: The class that its kind derives from.
        signature: Its arguments and results, from `parse_signature`.
        create_companion: Returns the signature's `companion` whenever a snapshot is taken.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        base: type[FunctionKind],
        signature: CallSignature,
        create_companion: Callable[[], Any] = lambda: None,
    ) -> None:
        self.function, self._base, self._parameters = function, base, frozendict[str, Any]()
        self._signature, self._create_companion = signature, create_companion
        functools.update_wrapper(self, function, updated=())

    def __call__(self, **parameters: Any) -> Definition:
        """Return a copy with these `parameters`. A list of values gives one choice for each."""
        called = copy.copy(self)
        called._parameters |= parameters
        return called

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._parameters.items())
        return f"{self.function.__name__}({arguments})"

    def create_built_in_kind(
        self, declare_closure: Callable[..., Closure | None] | None = None
    ) -> Any:
        """Return the class of a built-in kind.

        `declare_closure` takes the parameters as keywords, and returns an optimizer's closure.
        """
        self._signature = self._signature._replace(declare_closure=declare_closure)
        return self._take_kind_snapshot(built_in=True)

    def _take_kind_snapshot(self, *, built_in: bool) -> type[FunctionKind]:
        signature = self._signature._replace(companion=self._create_companion())
        name, code = self.function.__name__, Code(self.function)
        return get_kind_class(self._base, name, code, signature, built_in)

    def get_kind_and_table(self) -> tuple[type[Choice], dict[str, Any]]:
        kind = self._take_kind_snapshot(built_in=False)
        kind.check_function()
        kind.describe_code()  # now, while the source files are as they were imported
        return kind, dict(self._parameters)


def parse_signature(
    function: Callable[..., Any],
    input_names: Collection[str],
    result_count: int = 1,
    state: Sequence[str] = (),
    observe: str | None = None,
) -> CallSignature:
    """Split the arguments into inputs and parameters. Raises InputError for any other."""
    if not inspect.isfunction(function):
        raise InputError(f"expected a plain function, not {function!r:.60}")
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    inputs, parameters, name = [], [], function.__name__
    known = [*input_names, *state]
    for key, argument in signature.parameters.items():
        if argument.kind is not argument.POSITIONAL_OR_KEYWORD:
            raise InputError(f"{name}: give {argument} as a plain argument")
        if argument.default is argument.empty:
            if key not in known:
                remedy = suggest_option(key, known)
                raise InputError(f"{name}: {key!r} is unknown; give it a default, or {remedy}")
            inputs.append(key)
        elif key in (*known, *_RESERVED):
            raise InputError(f"{name}: {key!r} cannot have a default; rename that parameter")
        elif not isinstance(argument.default, int | float) or key != key.lower():
            raise InputError(f"{name}: {key} has to be in lower case, and a number by default")
        else:
            # An annotation such as Annotated[float, Field(gt=0)] limits its values.
            plain = bool if isinstance(argument.default, bool) else float
            kind = argument.annotation if hasattr(argument.annotation, "__metadata__") else plain
            parameters.append((key, kind, plain(argument.default)))
    for state_name in set(state) & set(input_names):
        raise InputError(f"{name}: {state_name!r} cannot be the name of a state")
    if observe not in (None, *state):
        raise InputError(
            f"{name}: observe = {observe!r} is not a state; {suggest_option(observe, state)}"
        )
    return CallSignature(tuple(inputs), tuple(parameters), result_count, tuple(state), observe)
