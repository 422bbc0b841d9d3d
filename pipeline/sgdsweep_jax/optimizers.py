"""Adapters that give Optax transformations and update functions one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.pytrees import pytree_dataclass, static_field


class UpdateContext(NamedTuple):
    """What an optimizer may read beside the parameters and their gradient."""

    inputs: UpdateInputs
    weight_decay: Any  # μ, or None
    loss: Array  # the batch's
    eigenvalues: Array
    compute_risk: Callable[[], Array]  # at the current parameters


class Optimizer(ABC):
    """An update rule. `parameters` is an array, or a pytree if the model has further arrays."""

    @abstractmethod
    def initialize(self, parameters: Any) -> Any:
        """Return the state before the first update."""

    @abstractmethod
    def update(
        self, parameters: Any, gradient: Any, state: Any, context: UpdateContext
    ) -> tuple[Any, Any]:
        """Return the next parameters and the next state."""

    def get_observed_point(self, parameters: Any, state: Any) -> Any:
        """Return the point at which observables are taken."""
        return parameters


def _apply_decoupled_decay(updated: Any, parameters: Any, context: UpdateContext) -> Any:
    """Subtract η·μ·w from `updated`, as AdamW does."""
    if context.weight_decay is None:
        return updated
    step_size = context.inputs.step_size
    return jax.tree.map(
        lambda new, old: new - step_size * _get_decay(context, old) * old, updated, parameters
    )


def _get_decay(context: UpdateContext, leaf: Array) -> Any:
    """Return μ for the trained array `leaf`. A μ for each row is for the weights alone."""
    decay = 0.0 if context.weight_decay is None else context.weight_decay
    return jnp.max(decay) if jnp.ndim(decay) > leaf.ndim else decay


@pytree_dataclass
class LinearOptimizer(Optimizer):
    """g ← g + μw, p ← βp + g, w ← w − η(a·g + b·p), with (β, a, b) from `UpdateInputs`.

    Without `has_velocity` it is w ← w − η(g + μw), and reads no coefficients.
    """

    has_velocity: bool = static_field(False)

    def initialize(self, parameters: Any) -> Any:
        return optax.tree.zeros_like(parameters) if self.has_velocity else None

    def update(
        self, parameters: Any, gradient: Any, state: Any, context: UpdateContext
    ) -> tuple[Any, Any]:
        if context.weight_decay is not None:
            gradient = jax.tree.map(
                lambda g, w: g + _get_decay(context, w) * w, gradient, parameters
            )
        if self.has_velocity:
            beta, a, b = context.inputs.coefficients
            state = jax.tree.map(lambda p, g: beta * p + g, state, gradient)
            gradient = jax.tree.map(lambda g, p: a * g + b * p, gradient, state)
        return optax.tree.add_scale(parameters, -context.inputs.step_size, gradient), state


@pytree_dataclass
class OptaxOptimizer(Optimizer):
    """Any Optax transformation.

    Attributes:
        factory: Returns the transformation, given the learning rate and `keywords`. It is called
            inside the compiled loop, with a traced learning rate.
        keywords: Pairs of a name and a hashable value.
        observe: Returns the observed point, given the state and the parameters. By default that is
            the parameters, or the evaluation point of a schedule-free optimizer.
        initial_learning_rate: That with which the state is initialised. Rprop keeps it there.
    """

    factory: Callable[..., optax.GradientTransformation] = static_field()
    keywords: tuple[tuple[str, Any], ...] = static_field(())
    observe: Callable[[Any, Any], Any] | None = static_field(None)
    initial_learning_rate: Any = 1.0

    def _build(self, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(self.factory(learning_rate, **dict(self.keywords)))

    def initialize(self, parameters: Any) -> Any:
        return self._build(jnp.asarray(self.initial_learning_rate, float)).init(parameters)

    def update(
        self, parameters: Any, gradient: Any, state: Any, context: UpdateContext
    ) -> tuple[Any, Any]:
        transformation = self._build(context.inputs.step_size)
        updates, new_state = transformation.update(gradient, state, parameters, value=context.loss)
        updated = optax.apply_updates(parameters, updates)
        return _apply_decoupled_decay(updated, parameters, context), optax.tree.cast_like(
            new_state, state
        )

    def get_observed_point(self, parameters: Any, state: Any) -> Any:
        if self.observe is not None:
            return self.observe(state, parameters)

        def is_schedule_free(node: Any) -> bool:
            return isinstance(node, optax.contrib.ScheduleFreeState)

        for node in filter(is_schedule_free, jax.tree.leaves(state, is_schedule_free)):
            return optax.contrib.schedule_free_eval_params(node, parameters)
        return parameters


@pytree_dataclass
class FunctionOptimizer(Optimizer):
    """A function of whole arrays that returns the new `w`, and then each new state.

    It is applied to each trained array in turn.

    Attributes:
        function: Takes `argument_names` by position, and `values` and `constants` by keyword.
        argument_names: Among `w`, `g`, `eta`, `k`, `d`, `weight_decay`, `norm`, `loss`, `risk`,
            `eigenvalues` and `state_names`. Weight decay is decoupled, unless it is named here.
        state_names: States, which start at 0 and have the shape of `w`.
        scalar_state_names: Those of `state_names` that are one number.
        observed_state: The name of the state at which observables are taken, if it is not `w`.
        values: Parameters by name, which may differ between cells.
        constants: Pairs of a name and a parameter that is compiled in, such as a loop's length.
    """

    function: Callable[..., Any] = static_field()
    argument_names: tuple[str, ...] = static_field()
    state_names: tuple[str, ...] = static_field(())
    scalar_state_names: tuple[str, ...] = static_field(())
    observed_state: str | None = static_field(None)
    values: dict[str, Any] | None = None
    constants: tuple[tuple[str, Any], ...] = static_field(())

    def initialize(self, parameters: Any) -> Any:
        states = [
            {
                name: jnp.zeros(() if name in self.scalar_state_names else w.shape)
                for name in self.state_names
            }
            for w in jax.tree.leaves(parameters)
        ]
        return states, jnp.zeros((), bool)

    def update(
        self, parameters: Any, gradient: Any, state: Any, context: UpdateContext
    ) -> tuple[Any, Any]:
        shared = {
            "eta": context.inputs.step_size,
            "k": context.inputs.update_index,
            "d": float(context.eigenvalues.size),
            "norm": optax.tree.norm(gradient),
            "loss": context.loss,
            "risk": context.compute_risk() if "risk" in self.argument_names else None,
            "eigenvalues": context.eigenvalues,
        }
        leaves, structure = jax.tree.flatten(parameters)
        new_leaves, new_states = [], []
        for w, g, leaf_state in zip(leaves, jax.tree.leaves(gradient), state[0], strict=True):
            arguments = {
                **shared,
                "w": w,
                "g": g,
                "weight_decay": _get_decay(context, w),
                **leaf_state,
            }
            results = self.function(
                *(arguments[name] for name in self.argument_names),
                **dict(self.constants),
                **self.values or {},
            )
            new_w, *new_state = results if isinstance(results, tuple) else (results,)
            if len(new_state) != len(self.state_names):
                raise ValueError(
                    f"it returns {1 + len(new_state)} values, and has to return "
                    f"{1 + len(self.state_names)}: {', '.join(['w', *self.state_names])}"
                )
            new_leaves.append(_conform("w", new_w, w))
            pairs = zip(self.state_names, new_state, strict=True)
            new_states.append({name: _conform(name, new, leaf_state[name]) for name, new in pairs})
        updated = jax.tree.unflatten(structure, new_leaves)
        if "weight_decay" not in self.argument_names:
            updated = _apply_decoupled_decay(updated, parameters, context)
        return updated, (new_states, jnp.ones((), bool))

    def get_observed_point(self, parameters: Any, state: Any) -> Any:
        if self.observed_state is None:
            return parameters
        states, has_updated = state
        leaves, structure = jax.tree.flatten(parameters)
        # A state is 0 before the first update, when the initial parameters are observed instead.
        points = [
            jnp.where(has_updated, leaf_state[self.observed_state], w)
            for leaf_state, w in zip(states, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, points)


def _conform(name: str, new: Any, old: Array) -> Array:
    """Return `new` with the shape and type of `old`. A state may be returned as one number."""
    if jnp.shape(new) != old.shape and (name == "w" or jnp.ndim(new)):
        raise ValueError(f"it returns {name} with shape {jnp.shape(new)}, and not {old.shape}")
    return jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)
