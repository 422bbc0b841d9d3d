"""Losses of a prediction r = ⟨w, x⟩. The built-in ones are written as a user's are."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, overload

import numpy as np

from sgdsweep.errors import InputError
from sgdsweep.methods.definitions import Definition, FunctionKind, parse_signature
from sgdsweep.methods.functions.code import Code
from sgdsweep.spec.base import Choice, Lowercased, Positive, suggest_option

_INPUTS, _LABEL_INPUTS = ("r", "y", "residual"), ("r_star", "noise")


class LabelModel(NamedTuple):
    """How a loss's labels are made."""

    code: Code
    arguments: tuple[str, ...]
    is_binary: bool  # then the function gives the chance of y = 1
    linear_in_y: bool

    def describe(self, digest: str) -> str:
        """Return the text that goes into a stored digest, which therefore must not change."""
        return (
            f"Labelling(code=Code({digest}), arguments={self.arguments}, "
            f"is_binary={self.is_binary}, linear_in_y={self.linear_in_y})"
        )

    @property
    def is_additive(self) -> bool:
        """Whether y = r* + noise."""
        return self.code == _ADDITIVE


class Loss(Choice):
    """The base class of losses. Users define theirs with the decorator `loss`."""

    @property
    def function(self) -> FunctionLoss:
        """The compiled kind, which is the loss itself unless it selects among several."""
        raise NotImplementedError

    @property
    def is_squared(self) -> bool:
        return self.kind == "squared" and self.function.is_built_in

    @property
    def label_model(self) -> LabelModel:
        model: LabelModel = self.function.signature.companion
        return model


class FunctionLoss(FunctionKind, Loss):
    @property
    def function(self) -> FunctionLoss:
        return self

    @property
    def is_residual_loss(self) -> bool:
        """Whether it depends on r − r* and the noise alone."""
        return self.signature.inputs == ("residual",) and self.label_model.is_additive


def _add_noise(r_star: float, noise: float) -> float:
    return r_star + noise


_ADDITIVE = Code(_add_noise)


@overload
def loss(function: Callable[..., Any], /) -> Definition: ...
@overload
def loss(
    *,
    label: Callable[..., Any] = ...,
    chance: Callable[..., Any] | None = None,
    linear_in_y: bool = False,
) -> Callable[[Callable[..., Any]], Definition]: ...
def loss(
    function: Callable[..., Any] | None = None,
    /,
    *,
    label: Callable[..., Any] = _add_noise,
    chance: Callable[..., Any] | None = None,
    linear_in_y: bool = False,
) -> Any:
    """Define a loss by a function that returns one sample's loss and its derivative in r.

    Args:
        function: It names the prediction `r` and the label `y`, or their difference `residual`.
            Arguments with defaults are its parameters.
        label: It returns y from `r_star` = ⟨w*, x⟩, `noise` = σε and any of the parameters. By
            default y is their sum.
        chance: For labels 0 and 1, it returns the probability of 1 from `r_star` and any of the
            parameters.
        linear_in_y: Whether the derivative is linear in y. The risk then depends only on the
            variance of the noise, and is many times faster to compute.

    Returns:
        A value for the axis `loss`. Call it with keywords to set its parameters.

    Raises:
        InputError: An argument is neither an input nor a parameter.

    Example:
        >>> @loss
        ... def pinball(residual, level=0.5):
        ...     slope = (residual > 0) - level
        ...     return slope * residual, slope
        >>> pinball(level=0.9)
        pinball(level=0.9)
    """
    label_function = chance or label

    def define_loss(function: Callable[..., Any]) -> Definition:
        signature = parse_signature(function, _INPUTS, 2)
        known = [*_LABEL_INPUTS[: 1 if chance else 2], *(each[0] for each in signature.parameters)]

        def create_label_model() -> LabelModel:
            arguments = tuple(inspect.signature(label_function).parameters)
            for name in arguments:
                if known.count(name) > 1:
                    raise InputError(f"{name!r} is an input of the labels; rename that parameter")
                if name not in known:
                    remedy = suggest_option(name, known)
                    raise InputError(f"{label_function.__name__}: {name!r} is unknown; {remedy}")
            return LabelModel(Code(label_function), arguments, bool(chance), linear_in_y)

        return Definition(function, FunctionLoss, signature, create_label_model)

    return define_loss if function is None else define_loss(function)


@loss(linear_in_y=True)
def squared(residual: float) -> tuple[float, float]:
    return residual * residual / 2, residual


@loss
def huber(residual: float, delta: Positive = 1.0) -> tuple[float, float]:
    slope = min(max(residual, -delta), delta)
    return slope * (residual - slope / 2), slope


def _sigmoid(r_star: float) -> Any:
    return 1 / (1 + np.exp(-r_star))


@loss(chance=_sigmoid)
def logistic(r: float, y: float) -> tuple[float, float]:
    return max(r, 0.0) - y * r + np.log1p(np.exp(-abs(r))), _sigmoid(r) - y


def _create_link_kind(link: Callable[[float], Any], slope: Callable[[float], Any]) -> Any:
    @loss(label=lambda r_star, noise: link(r_star) + noise, linear_in_y=True)
    def single_index(r: float, y: float) -> tuple[float, float]:
        return (link(r) - y) ** 2 / 2, (link(r) - y) * slope(r)

    return single_index.create_built_in_kind()


_LINKS = {
    "relu": _create_link_kind(lambda r: max(r, 0.0), lambda r: 1.0 * (r > 0)),
    "tanh": _create_link_kind(lambda r: np.tanh(r), lambda r: 1 - np.tanh(r) ** 2),
    "erf": _create_link_kind(
        lambda r: math.erf(r * 0.5**0.5), lambda r: (2 / math.pi) ** 0.5 * np.exp(-r * r / 2)
    ),
    "abs": _create_link_kind(lambda r: abs(r), lambda r: np.sign(r)),
    "square": _create_link_kind(lambda r: r * r, lambda r: 2 * r),
}


class SingleIndex(Loss):
    kind = "single_index"
    link: Annotated[Literal["relu", "tanh", "erf", "abs", "square"], Lowercased]

    @property
    def function(self) -> FunctionLoss:
        function: FunctionLoss = _LINKS[self.link].model_construct()
        return function


Squared = squared.create_built_in_kind()
LOSSES = (Squared, huber.create_built_in_kind(), logistic.create_built_in_kind(), SingleIndex)
SQUARED: Loss = Squared.model_construct()
