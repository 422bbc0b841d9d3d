"""Drive an optimizer with given gradients at fixed weights, and return its directions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.optimizers import Optimizer
from sgdsweep.methods.rules import CoordinateRule
lazy from sgdsweep.jit import compile_template

_MAP_RULE = """
def map_rule(arguments, values, out):
    for i in range(out.shape[1]):
        {results}, = rule({arguments})
"""

type Driver = Callable[[Floats, Floats], Floats]
"""Takes the next gradients and batch losses, with the update as the first axis. Returns each
update's direction (w − new w)/η. The optimizer's state carries over, and w stays fixed."""


class DriverInputs(NamedTuple):
    """Everything beside the gradient that an optimizer may read."""

    weights: Floats  # of shape (d,) or (d, K)
    eta: float
    weight_decay: float
    first_index: int  # the k of the first update
    d: int
    eigenvalues: Floats


def create_coordinate_driver(rule: CoordinateRule, inputs: DriverInputs) -> Driver:
    """Return a driver that needs no JAX. A direction is NaN where the rule raises an exception."""
    form, weights = rule.signature, inputs.weights.ravel()
    arguments: dict[str, Any] = {name: np.zeros(weights.size) for name in form.state}
    arguments |= {"w": weights, "eta": inputs.eta, "d": float(inputs.d)}
    arguments |= {"k": float(inputs.first_index), "weight_decay": inputs.weight_decay}
    decay = 0.0 if "weight_decay" in form.inputs else inputs.weight_decay * weights
    # The built-in rules accept arrays. A user's may branch on a value, and so is compiled.
    update = rule.code.function if rule.is_built_in else _vectorize_rule(type(rule), weights.size)
    values = rule.values

    def drive(gradients: Floats, _: Floats) -> Floats:
        new_weights = np.empty((len(gradients), weights.size))
        for gradient, out in zip(gradients.reshape(len(gradients), -1), new_weights, strict=True):
            arguments["g"] = gradient
            if "norm" in form.inputs:
                arguments["norm"] = np.linalg.norm(gradient)
            out[:], *state = update(*(arguments[name] for name in form.inputs), *values)
            arguments.update(zip(form.state, state, strict=True), k=arguments["k"] + 1)
        return ((weights - new_weights) / inputs.eta + decay).reshape(gradients.shape)

    return drive


def _vectorize_rule(kind: type[CoordinateRule], size: int) -> Callable[..., Floats]:
    input_count = len(kind.signature.inputs)

    def update(*arguments: Any) -> Floats:
        inputs, out = np.empty((input_count, size)), np.empty((kind.signature.result_count, size))
        for row, argument in zip(inputs, arguments, strict=False):
            row[:] = argument
        _compile_map(kind)(inputs, np.array(arguments[input_count:], float), out)
        return out

    return update


@functools.cache
def _compile_map(kind: type[CoordinateRule]) -> Callable[..., None]:
    form = kind.signature
    results = [f"out[{index}, i]" for index in range(form.result_count)]
    arguments = [f"arguments[{index}, i]" for index in range(len(form.inputs))]
    arguments += [f"values[{index}]" for index in range(len(form.parameters))]
    source = _MAP_RULE.format(results=", ".join(results), arguments=", ".join(arguments))
    return compile_template(source, rule=kind.code.compile(form.result_count))


def is_separable(optimizer: Optimizer) -> bool:
    """Return whether each entry's direction depends on that entry's gradients alone."""
    return isinstance(optimizer, CoordinateRule) and "norm" not in optimizer.signature.inputs
