"""Optimizers on whole arrays: Muon, Optax's, and users' functions. They run on the JAX engine."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, overload, override

from pydantic import ConfigDict, Field, model_validator
lazy import optax

from sgdsweep.errors import InputError
from sgdsweep.methods.definitions import CallSignature, Definition, get_kind_class, parse_signature
from sgdsweep.methods.functions.code import Code
from sgdsweep.methods.optimizers import Momentum, Optimizer
from sgdsweep.methods.rules import RULE_INPUTS, UpdateRule
from sgdsweep.spec.base import (
    AcceptsWholeFloat,
    Choice,
    Entry,
    make_word_validator,
    normalize_keys,
    suggest_option,
)

ARRAY_RULE_INPUTS = (*RULE_INPUTS, "loss", "risk", "eigenvalues")
# The functions of Optax that a spec file may name.
OPTAX_FUNCTIONS = (
    *("adabelief", "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamaxw", "adamw"),
    *("adan", "amsgrad", "fromage", "lamb", "lars", "lion", "nadam", "nadamw", "novograd"),
    *("optimistic_gradient_descent", "polyak_sgd", "radam", "rmsprop", "rprop", "sgd", "sign_sgd"),
    *("sm3", "yogi", "contrib.acprop", "contrib.ademamix", "contrib.adopt", "contrib.cocob"),
    *("contrib.dadapt_adamw", "contrib.dog", "contrib.dowg", "contrib.momo", "contrib.momo_adam"),
    *("contrib.muon", "contrib.prodigy", "contrib.schedule_free_adamw"),
    "contrib.schedule_free_sgd",
)

type Keyword = bool | int | float | str | None


class ArrayOptimizer(Optimizer):
    """An optimizer that needs the whole weight array."""

    is_linear: ClassVar[bool] = False


class Muon(ArrayOptimizer):
    """`optax.contrib.muon` on W. With `exact`, the polar factor replaces Newton–Schulz steps."""

    kind = "muon"
    momentum: Momentum = 0.95
    nesterov: bool = True
    ns_steps: Annotated[int, Field(ge=0, le=100), AcceptsWholeFloat] = 5
    exact: bool = False


class ListedOptax(ArrayOptimizer):
    """One of `OPTAX_FUNCTIONS`. Every key but `function` and `name` is a keyword of it."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Keyword]
    kind = "optax"
    function: Annotated[str, make_word_validator(OPTAX_FUNCTIONS)]

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        return normalize_keys(table) if isinstance(table, Mapping) else table

    @model_validator(mode="after")
    def _check_extra_keys(self) -> Self:
        if self.keywords:
            _check_keywords(self.factory, self.keywords)
        return self

    @property
    def factory(self) -> Callable[..., Any]:
        """The function of Optax."""
        return operator.attrgetter(self.function)(optax)  # type: ignore[no-any-return]

    @property
    def keywords(self) -> dict[str, Keyword]:
        """The arguments of `factory` that follow the learning rate."""
        return dict(self.model_extra or {})


class ArrayRule(UpdateRule, ArrayOptimizer):
    """A user's function from whole arrays to their next values."""

    @override
    @classmethod
    def check_function(cls) -> None:
        """The JAX engine traces the function, once the shapes are known."""


class WrappedOptax(ArrayRule):
    """A function that returns an Optax transformation. Its `code` returns it, and `observe`."""


@overload
def array_optimizer(function: Callable[..., Any], /) -> Definition: ...
@overload
def array_optimizer(
    *, state: Sequence[str] = (), scalar_state: Sequence[str] = (), observe: str | None = None
) -> Callable[[Callable[..., Any]], Definition]: ...
def array_optimizer(
    function: Callable[..., Any] | None = None,
    /,
    *,
    state: Sequence[str] = (),
    scalar_state: Sequence[str] = (),
    observe: str | None = None,
) -> Any:
    """Make an optimizer of a function that updates the whole weight array, written with JAX.

    The function names what it needs of `w`, `g`, `eta`, `k`, `d`, `weight_decay`, `norm`, `loss`
    (the batch's), `risk`, `eigenvalues` and its states. It returns the new `w`, then each `state`,
    then each `scalar_state`. Arguments with defaults are its parameters.

    Args:
        function: The function, if the decorator is used without arguments.
        state: The names of states that have the shape of `w`. They start at 0.
        scalar_state: The names of states that are one number. They start at 0.
        observe: The name of a `state` at which observables are taken, in place of `w`.

    Returns:
        A value for the grid's `optimizer`, which can be called to set parameters.

    Raises:
        InputError: If an argument of the function is neither offered nor has a default.

    Example:
        >>> @array_optimizer
        ... def polyak(w, g, eta, loss, floor=0.0):
        ...     return w - eta * (loss - floor) / (g * g).sum() * g
        >>> polyak(floor=0.005)
        polyak(floor=0.005)
    """
    arrays, scalars = ([x] if isinstance(x, str) else list(x) for x in (state, scalar_state))
    names = list(dict.fromkeys([*arrays, *scalars]))
    if observe in scalars:
        raise InputError(f"observe = {observe!r} is one number; name a state with the shape of w")

    def define_rule(function: Callable[..., Any]) -> Definition:
        signature = parse_signature(function, ARRAY_RULE_INPUTS, 1 + len(names), names, observe)
        # An integer stays one, so that it can be the length of a loop.
        defaults = zip(signature.parameters, function.__defaults__ or (), strict=True)
        parameters = tuple(
            (name, int | float, default) if type(default) is int else (name, kind, value)
            for (name, kind, value), default in defaults
        )
        signature = signature._replace(parameters=parameters, scalar_state=tuple(scalars))
        return Definition(function, ArrayRule, signature)

    return define_rule if function is None else define_rule(function)


class OptaxEntry(Entry):
    """What `wrap_optax` returns. It goes into a grid as it is, or called with more keywords."""

    def __init__(self, factory: Any, observe: Any, keywords: dict[str, Any]) -> None:
        _check_keywords(factory, keywords.keys() - {"name"})
        self._factory, self._observe, self._keywords = factory, observe, keywords

    def __call__(self, **keywords: Any) -> OptaxEntry:
        """Return a copy with these keywords too. A list of values gives one entry for each."""
        return OptaxEntry(self._factory, self._observe, self._keywords | keywords)

    def __repr__(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in self._keywords.items())
        return f"wrap_optax({self._factory.__name__}{keywords})"

    @override
    def get_kind_and_table(self) -> tuple[type[Choice], dict[str, Any]]:
        factory, observe = self._factory, self._observe

        def wrap_optax() -> tuple[Any, Any]:
            return factory, observe

        # The snapshot of this function holds both, and its digest covers a user's code in either.
        code = Code(wrap_optax)
        code.source = "".join(_get_source(function) for function in wrap_optax() if function)
        parameters = tuple((name, Keyword, None) for name in self._keywords if name != "name")
        name = factory.__name__.strip("<>")
        kind = get_kind_class(WrappedOptax, name, code, CallSignature((), parameters, 2), False)
        kind.describe_code()  # now, while the source files are as they were imported
        return kind, dict(self._keywords)


def wrap_optax(
    factory: Callable[..., Any], observe: Callable[..., Any] | None = None, **parameters: Any
) -> OptaxEntry:
    """Make an optimizer of any function that returns an Optax transformation.

    Args:
        factory: A function whose first argument is a learning rate. At each update it gets η times
            the schedule's factor. Its transformation may ask for the batch's loss as `value`.
        observe: A function of the state and the parameters, which returns the point at which
            observables are taken. Schedule-free optimizers need none.
        **parameters: Keywords of `factory`, which become labels and coordinates. A list of values
            gives one entry for each. `name` sets the label.

    Returns:
        A value for the grid's `optimizer`.

    Raises:
        InputError: If `factory` is not such a function, or does not take one of `parameters`.

    Example:
        >>> import optax
        >>> wrap_optax(optax.adamw, b2=[0.95, 0.999])
        wrap_optax(adamw, b2=[0.95, 0.999])
    """
    if isinstance(factory, functools.partial) and not factory.args:
        parameters = factory.keywords | parameters
        factory = factory.func
    if not callable(factory) or not hasattr(factory, "__name__"):
        raise InputError(
            f"wrap_optax takes a function of the learning rate, not a {type(factory).__name__}; "
            "write sgdsweep.wrap_optax(optax.adam, b2=0.99), and give the step size in the grid"
        )
    return OptaxEntry(factory, observe, parameters)


def _check_keywords(factory: Callable[..., Any], keywords: Any) -> None:
    """Raise InputError unless `factory` takes each of `keywords` after its first argument."""
    parameters, name = inspect.signature(factory).parameters, factory.__name__
    if not parameters:
        raise InputError(f"{name} has to take the learning rate as its first argument")
    first, *others = parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for keyword in sorted(keywords):
        if keyword == first:
            raise InputError(f"{name} gets {first} from the grid; give the step size there")
        if keyword != keyword.lower():
            raise InputError(f"{name}: the keyword {keyword} has to be in lower case")
        if keyword not in others and not takes_any:
            raise InputError(
                f"{name} has no keyword {keyword!r}; {suggest_option(keyword, others)}"
            )


def _get_source(function: Any) -> str:
    """Return the text that a store keeps of `function`. For Optax's own, that is its name."""
    if function.__module__.partition(".")[0] == "optax":
        return f"optax: {function.__name__}\n"
    return Code(function).source
