"""The built-in optimizers outside the linear family, written with the decorator that users have.

None of them branches on a value, so the JAX engine can trace the same functions.
"""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from sgdsweep.methods.array_rules import ListedOptax, Muon
from sgdsweep.methods.closures import Closure, NormClosure, SecondMomentClosure, SignClosure
from sgdsweep.methods.optimizers import LINEAR_OPTIMIZERS, Momentum, Optimizer
from sgdsweep.methods.rules import optimizer
from sgdsweep.spec.base import NonNegative

Initial = Annotated[float, Field(ge=1e-100, le=1e100)]


@optimizer(state=["m"])
def sign(w: float, g: float, eta: float, m: float, momentum: Momentum = 0.0) -> tuple[float, ...]:
    m = momentum * m + (1 - momentum) * g
    return w - eta * np.sign(m), m


@optimizer(state=["m", "v"])
def adam(
    w: float,
    g: float,
    eta: float,
    k: float,
    m: float,
    v: float,
    beta1: Momentum = 0.9,
    beta2: Momentum = 0.999,
    eps: NonNegative = 1e-8,
) -> tuple[float, ...]:
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    # As factors, the bias corrections are computed once for all coordinates.
    unbias_m, unbias_v = 1 / (1 - beta1 ** (k + 1)), 1 / (1 - beta2 ** (k + 1))
    return w - eta * unbias_m * m / (np.sqrt(unbias_v * v) + eps), m, v


@optimizer(state=["v"])
def rmsprop(
    w: float, g: float, eta: float, v: float, beta2: Momentum = 0.99, eps: NonNegative = 1e-8
) -> tuple[float, ...]:
    v = beta2 * v + (1 - beta2) * g * g
    return w - eta * g / (np.sqrt(v) + eps), v


@optimizer(state=["v"])
def adagrad(
    w: float, g: float, eta: float, v: float, eps: NonNegative = 1e-10
) -> tuple[float, ...]:
    v += g * g
    return w - eta * g / (np.sqrt(v) + eps), v


@optimizer(state=["m"])
def lion(
    w: float, g: float, eta: float, m: float, beta1: Momentum = 0.9, beta2: Momentum = 0.99
) -> tuple[float, ...]:
    return w - eta * np.sign(beta1 * m + (1 - beta1) * g), beta2 * m + (1 - beta2) * g


@optimizer(state=["total"])
def adagrad_norm(
    w: float, g: float, eta: float, norm: float, total: float, initial: Initial = 1.0
) -> tuple[float, ...]:
    total += norm * norm
    return w - eta * g / np.sqrt(initial * initial + total), total


def _get_sign_closure(momentum: float) -> Closure | None:
    return None if momentum else SignClosure()


OPTIMIZERS: tuple[type[Optimizer], ...] = (
    *LINEAR_OPTIMIZERS,
    sign.create_built_in_kind(_get_sign_closure),
    adam.create_built_in_kind(partial(SecondMomentClosure, corrects_bias=True)),
    rmsprop.create_built_in_kind(partial(SecondMomentClosure, beta1=0.0, corrects_bias=False)),
    adagrad.create_built_in_kind(
        partial(SecondMomentClosure, beta1=0.0, beta2=1.0, corrects_bias=False)
    ),
    lion.create_built_in_kind(),
    adagrad_norm.create_built_in_kind(NormClosure),
    Muon,
    ListedOptax,
)
