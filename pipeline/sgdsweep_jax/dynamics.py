"""The update of explicit weights: any model, with any gradient source and any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdsweep_jax.interfaces import Dynamics, GradientSource, Model, UpdateInputs
from sgdsweep_jax.observables import Observable, Snapshot, compute_risk
from sgdsweep_jax.optimizers import Optimizer, UpdateContext
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field


class TrialValues(NamedTuple):
    """The `trial` argument of `WeightDynamics`."""

    teacher: Any  # (d, M), or None without a teacher
    initial_parameters: Parameters
    fixed_extra: Any = None  # the model's `Parameters.extra`, if it is random and not trained

    def complete(self, parameters: Parameters) -> Parameters:
        """Return the trained `parameters` as the model takes them."""
        return (
            parameters if self.fixed_extra is None else parameters._replace(extra=self.fixed_extra)
        )


class CellValues(NamedTuple):
    """The `cell` argument of `WeightDynamics`. A value of None compiles to nothing."""

    model: Model
    optimizer: Optimizer
    weight_decay: Any = None  # μ: a number, or an array that broadcasts to the weights
    clip: Any = None  # the largest norm of the batch gradient


class WeightState(NamedTuple):
    """The state of one run."""

    parameters: Parameters
    optimizer_state: Any
    average: Parameters | None


@pytree_dataclass
class WeightDynamics(Dynamics):
    """Each update draws a gradient, clips it, preconditions it, and gives it to the optimizer.

    Attributes:
        problem: The data distribution, without its teacher.
        source: The source of batch gradients.
        observables: Pairs of a name and a function, to record beside the risk.
        has_average: Whether observables are taken at the average of `UpdateInputs.average_weight`.
        is_vector: Whether optimizers and observables get weights of shape `(d,)`, not `(d, 1)`.
    """

    problem: Problem
    source: GradientSource
    observables: tuple[tuple[str, Observable], ...] = static_field(())
    has_average: bool = static_field(False)
    is_vector: bool = static_field(False)

    def draw_block(self, keys: Any, start: int, count: int, cell: CellValues) -> Any:
        return self.source.draw_block(keys, start, count, self.problem, cell.model)

    def initialize(self, trial: TrialValues, cell: CellValues) -> WeightState:
        parameters = cell.model.project(trial.initial_parameters)
        state = cell.optimizer.initialize(self._to_optimizer_shape(parameters))
        # Weakly typed leaves would change type in the first update, and compile the loop again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return WeightState(parameters, state, parameters if self.has_average else None)

    def update(
        self,
        state: WeightState,
        draws: Any,
        inputs: UpdateInputs,
        trial: TrialValues,
        cell: CellValues,
    ) -> tuple[WeightState, Array]:
        problem, parameters = self.problem._replace(teacher=trial.teacher), state.parameters
        complete = trial.complete(parameters)
        loss, gradient = self.source.compute_gradient(
            draws, problem, cell.model, cell.model.attach_offsets(problem, complete)
        )
        gradient = cell.model.detach_offsets(problem, gradient)
        gradient = gradient if trial.fixed_extra is None else gradient._replace(extra=None)
        if cell.clip is not None:
            norm = optax.tree.norm(gradient)
            gradient = optax.tree.scale(jnp.where(norm > cell.clip, cell.clip / norm, 1), gradient)
        if problem.preconditioner is not None:
            modes = problem.preconditioner[:, None] * problem.to_eigenbasis(gradient.weights)
            gradient = gradient._replace(weights=problem.from_eigenbasis(modes))
        context = UpdateContext(
            inputs,
            cell.weight_decay,
            loss,
            problem.eigenvalues,
            lambda: compute_risk(Snapshot(problem, cell.model, complete, self.is_vector)),
        )
        updated, optimizer_state = cell.optimizer.update(
            self._to_optimizer_shape(parameters),
            self._to_optimizer_shape(gradient),
            state.optimizer_state,
            context,
        )
        updated = cell.model.project(self._from_optimizer_shape(updated))
        state = state._replace(parameters=updated, optimizer_state=optimizer_state)
        if self.has_average:
            point, weight = self._get_observed_point(state, cell), inputs.average_weight
            state = state._replace(average=optax.incremental_update(point, state.average, weight))
        return state, loss

    def compute_risk(self, state: WeightState, trial: TrialValues, cell: CellValues) -> Array:
        return compute_risk(self._get_snapshot(state, trial, cell))

    def observe(self, state: WeightState, trial: TrialValues, cell: CellValues) -> dict[str, Array]:
        snapshot = self._get_snapshot(state, trial, cell)
        return {name: jnp.asarray(function(snapshot)) for name, function in self.observables}

    def _get_snapshot(self, state: WeightState, trial: TrialValues, cell: CellValues) -> Snapshot:
        point = state.average or self._get_observed_point(state, cell)
        problem = self.problem._replace(teacher=trial.teacher)
        return Snapshot(problem, cell.model, trial.complete(point), self.is_vector)

    def _get_observed_point(self, state: WeightState, cell: CellValues) -> Parameters:
        parameters = self._to_optimizer_shape(state.parameters)
        point = cell.optimizer.get_observed_point(parameters, state.optimizer_state)
        return self._from_optimizer_shape(point)

    def _to_optimizer_shape(self, parameters: Parameters) -> Any:
        """Return the bare weights, unless `parameters` has further arrays."""
        if parameters.extra is not None:
            return parameters
        return parameters.weights[:, 0] if self.is_vector else parameters.weights

    def _from_optimizer_shape(self, parameters: Any) -> Parameters:
        if isinstance(parameters, Parameters):
            return parameters
        return Parameters(parameters[:, None] if self.is_vector else parameters)
