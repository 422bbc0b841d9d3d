"""Convert each kind of optimizer to its form in `sgdsweep_jax`."""

from typing import Any

from sgdsweep.methods.array_rules import ListedOptax, Muon, WrappedOptax
from sgdsweep.methods.cell import Method
from sgdsweep.methods.jax_adapters.functions import translate_function
from sgdsweep.methods.rules import UpdateRule
from sgdsweep_jax.muon import create_muon
from sgdsweep_jax.optimizers import FunctionOptimizer, LinearOptimizer, OptaxOptimizer, Optimizer

_unwrapped: dict[str, tuple[Any, Any]] = {}  # by `Code.key`, so that compiled programs are reused


def create_kernel_optimizer(method: Method, eta: float = 1.0) -> Optimizer:
    """Return the update rule of `method`, without its weight decay, clipping and average.

    `eta` is the learning rate before any schedule, which an Optax function may keep in its state.
    """
    optimizer = method.optimizer
    keywords = optimizer.model_dump(exclude={"name"})
    match optimizer:
        case Muon():
            return OptaxOptimizer(create_muon, tuple(keywords.items()))
        case ListedOptax():
            return OptaxOptimizer(optimizer.factory, tuple(optimizer.keywords.items()), None, eta)
        case WrappedOptax(code=code):
            factory, observe = _unwrapped.setdefault(code.key, code.function())
            return OptaxOptimizer(factory, tuple(keywords.items()), observe, eta)
        case UpdateRule(code=code, signature=form):
            # Floats are traced. Flags and integers are compiled in, as they may steer Python code.
            values = {name: value for name, value in keywords.items() if type(value) is float}
            return FunctionOptimizer(
                translate_function(code),
                form.inputs,
                form.state,
                form.scalar_state,
                form.observe,
                values,
                tuple(item for item in keywords.items() if item[0] not in values),
            )
    is_plain = optimizer.is_constant and tuple(method.compute_coefficients()) == (0, 1, 0, 1)
    return LinearOptimizer(has_velocity=not is_plain)
