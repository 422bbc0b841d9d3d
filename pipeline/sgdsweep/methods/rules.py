"""Optimizers that are written as a function: any rule for one coordinate, or a linear one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, overload

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.errors import InputError
from sgdsweep.methods.closures import Closure
from sgdsweep.methods.definitions import Definition, FunctionKind, parse_signature
from sgdsweep.methods.optimizers import MAX_MOMENTUM, Coefficients, Optimizer
lazy from sgdsweep.jit import compile_template

RULE_INPUTS = ("w", "g", "eta", "k", "d", "weight_decay", "norm")

_VERIFIED_UPDATES = 8  # of each call of a linear rule, which are compared with Python
_TABULATE = """
def tabulate(updates, d, values, out):
    for i in range(updates.size):
        k = updates[i]
        out[0, i], out[1, i], out[2, i] = rule({arguments})
"""


class UpdateRule(FunctionKind, Optimizer):
    """A function that returns the next weights and states."""

    is_linear: ClassVar[bool] = False

    @property
    def accepts_weight_decay(self) -> bool:
        return not self.signature.observe or "weight_decay" in self.signature.inputs


class CoordinateRule(UpdateRule):
    """Any function from a coordinate, its gradient and its state to their next values."""

    @classmethod
    def check_function(cls) -> None:
        cls.code.refuse_reductions()
        super().check_function()

    @property
    def closure(self) -> Closure | None:
        declare = self.signature.declare_closure
        return declare(**self.parameters) if declare else None


class LinearRule(FunctionKind, Optimizer):
    """A member of the linear family, whose coefficients a function gives."""

    is_smooth: ClassVar[bool] = False

    @property
    def is_constant(self) -> bool:
        return "k" not in self.signature.inputs

    def compute_coefficients(self, k: Any, momentum: float, d: int) -> Coefficients:
        updates = np.array(k, float).ravel()
        table: Floats = np.empty((3, updates.size))
        _compile_tabulator(type(self))(updates, float(d), self.values, table)
        self._check_coefficients(updates, float(d), table)
        beta, a, b = table.reshape(3, *np.shape(k)) if np.ndim(k) else table[:, 0].tolist()
        return Coefficients(beta, 1 - beta, a, b)

    def _check_coefficients(self, updates: Floats, d: float, table: Floats) -> None:
        """Raise InputError if a column of `table` is out of range, or differs from Python's."""
        max_beta = MAX_MOMENTUM if self.is_constant else 1.0
        is_valid = np.isfinite(table).all(axis=0) & (table[0] >= 0) & (table[0] <= max_beta)
        if self.is_constant:
            is_valid &= (table[1:] >= 0).all(axis=0) & table[1:].any(axis=0)
        indices = np.flatnonzero(updates % 1 == 0)  # the theory also evaluates between updates
        invalid = indices[~is_valid[indices]][:1]
        sampled = indices[:: -max(1, indices.size // _VERIFIED_UPDATES)]
        for index in *invalid, *sampled:
            inputs = {"k": float(updates[index]), "d": d}
            arguments = [*(inputs[name] for name in self.signature.inputs), *self.values]
            self.code.verify(arguments, table[:, index].tolist())
        for index in invalid:
            raise InputError(
                f"optimizer {self.label!r} gives β, a, b = {', '.join(map(str, table[:, index]))} "
                f"at k = {updates[index]:.0f}; β has to be from 0 to below 1, and a and b finite "
                "and, if they are constant, not negative and not both 0"
            )


@functools.cache
def _compile_tabulator(kind: type[LinearRule]) -> Callable[..., None]:
    values = (f"values[{index}]" for index in range(len(kind.signature.parameters)))
    source = _TABULATE.format(arguments=", ".join([*kind.signature.inputs, *values]))
    return compile_template(source, rule=kind.code.compile(kind.signature.result_count))


@overload
def optimizer(function: Callable[..., Any], /) -> Definition: ...
@overload
def optimizer(
    *, state: Sequence[str] = (), observe: str | None = None
) -> Callable[[Callable[..., Any]], Definition]: ...
def optimizer(
    function: Callable[..., Any] | None = None,
    /,
    *,
    state: Sequence[str] = (),
    observe: str | None = None,
) -> Any:
    """Define an optimizer by a function that updates one coordinate.

    The function names the inputs that it needs among `w`, `g`, `eta`, `k` (from 0), `d`,
    `weight_decay`, `norm` (of the whole gradient) and its states. Arguments with defaults are its
    parameters. Unless it names `weight_decay`, that is applied afterwards, as in AdamW.

    Args:
        function: It returns the new w, and then each new state.
        state: The names of its states, which start at 0.
        observe: The state at which the observables are evaluated, in place of w.

    Returns:
        A value for the axis `optimizer`. Call it with keywords to set its parameters.

    Raises:
        InputError: An argument is neither an input nor a parameter.

    Example:
        >>> @optimizer(state=["m"])
        ... def heavy_ball(w, g, eta, m, beta=0.9):
        ...     m = beta * m + g
        ...     return w - eta * m, m
        >>> heavy_ball(beta=[0.5, 0.9])
        heavy_ball(beta=[0.5, 0.9])
    """
    names = [state] if isinstance(state, str) else list(state)

    def define_rule(function: Callable[..., Any]) -> Definition:
        signature = parse_signature(function, RULE_INPUTS, 1 + len(names), names, observe)
        return Definition(function, CoordinateRule, signature)

    return define_rule if function is None else define_rule(function)


def linear_optimizer(function: Callable[..., Any]) -> Definition:
    """Define a linear optimizer, p ← βp + g and w ← w − η(a·g + b·p), by its coefficients.

    Such an optimizer has an exact mean, and the fastest trials.

    Args:
        function: It returns β, a and b. It may name `k` (from 0) and `d`, and arguments with
            defaults are its parameters.

    Returns:
        A value for the axis `optimizer`. Call it with keywords to set its parameters.

    Raises:
        InputError: An argument is neither an input nor a parameter.

    Example:
        >>> @linear_optimizer
        ... def momentum_ramp(k, scale=100.0):
        ...     return k / (k + scale), 0.0, 1.0
        >>> momentum_ramp(scale=10)
        momentum_ramp(scale=10)
    """
    return Definition(function, LinearRule, parse_signature(function, ("k", "d"), 3))
