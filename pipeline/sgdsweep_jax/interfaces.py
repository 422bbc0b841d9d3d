"""The base classes of models, gradient sources and dynamics.

Subclasses are `pytree_dataclass`es. Their methods are traced by JAX with 64-bit types enabled, and
describe one run. B is the batch size, K the student's width and M the teacher's.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.random import Stream, create_stream


class Model(ABC):
    """A loss of the fields r = Wᵀx, with labels that depend on the teacher's fields r* = W*ᵀx.

    The traced fields of a model, such as σ, may differ between the cells that share draws.
    """

    # Whether the loss depends on r − r* alone. Sources then pass the fields of W − W*, and r* = 0.
    depends_on_error_only: ClassVar[bool] = False
    # Whether `project` scales each column to norm 1, and the nodes of a quadrature over the fields.
    unit_norm = False
    node_count = 4096

    @abstractmethod
    def draw_noise(self, stream: Stream, batch_size: int) -> Any:
        """Return the randomness of `batch_size` labels. All cells share the first cell's."""

    @abstractmethod
    def compute_labels(self, teacher_fields: Array, noise: Any) -> Any:
        """Return the labels, for `teacher_fields` of shape `(B, M)`."""

    @abstractmethod
    def compute_losses(self, fields: Array, labels: Any, extra: Any) -> Array:
        """Return each sample's loss, with shape `(B,)`, for `fields` of shape `(B, K)`.

        Sources differentiate it in `fields` and in `extra`, which is `Parameters.extra`.
        """

    @abstractmethod
    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        """Return the population's mean loss less the teacher's. See `Problem.whiten`."""

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Any, Array]:
        """Return a quadrature over each sample's label, for the order-parameter solver.

        The labels and their probabilities have the leading axes `(node_count, B)`.
        """
        raise NotImplementedError

    def attach_offsets(self, problem: Problem, parameters: Parameters) -> Parameters:
        """Return `parameters` with the `extra` that `compute_losses` takes. See `Mixture`."""
        return parameters

    def detach_offsets(self, problem: Problem, gradient: Parameters) -> Parameters:
        """Convert a `gradient` in the result of `attach_offsets` to one in its `parameters`."""
        return gradient

    def project(self, parameters: Parameters) -> Parameters:
        """Return `parameters` projected on the model's constraints. It follows each update."""
        return parameters

    def compute_errors(self, fields: Array, labels: Any, extra: Any) -> Array:
        """Return the probability that each sample is misclassified, if the labels are classes."""
        raise NotImplementedError

    def compute_error_rate(self, problem: Problem, parameters: Parameters) -> Array:
        """Return the probability of misclassification in the population."""
        raise NotImplementedError

    def differentiate_loss(
        self, fields: Array, labels: Any, extra: Any
    ) -> tuple[Array, tuple[Array, Any]]:
        """Return the batch's mean loss, and its gradients in `fields` (δ/B) and in `extra`."""

        def compute_mean_loss(fields: Array, extra: Any) -> Array:
            return jnp.mean(self.compute_losses(fields, labels, extra))

        return jax.value_and_grad(compute_mean_loss, (0, 1))(fields, extra)


class GradientSource(ABC):
    """A way to draw the batch gradient, at one batch size."""

    @abstractmethod
    def draw(self, stream: Stream, problem: Problem, model: Model) -> Any:
        """Return the random arrays of one update, which all cells of a trial share.

        They are drawn outside the loop. `problem.teacher` is None here.
        """

    @abstractmethod
    def compute_gradient(
        self, draws: Any, problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        """Return the batch's mean loss and its gradient, given the `draws` of one update."""

    def draw_block(
        self, keys: Array, start: int, count: int, problem: Problem, model: Model
    ) -> Any:
        """Return the draws of `count` updates from `start`. Override it to draw on the host."""
        return draw_block(self, keys, start, count, problem, model)


class UpdateInputs(NamedTuple):
    """The values of one cell that change from update to update."""

    update_index: Any  # k, from 0, as a float
    step_size: Any  # η times the schedule's factor
    average_weight: Any  # m in w̄ ← (1 − m)·w̄ + m·w
    coefficients: Any = ()  # (β, a, b), for a linear optimizer


class Dynamics(ABC):
    """A Markov chain that `driver.run_trials` advances.

    Its own fields are shared by all runs. `trial` and `cell` are pytrees of the subclass's choice,
    with the values of one trial and of one cell.
    """

    @abstractmethod
    def draw_block(self, keys: Any, start: int, count: int, cell: Any) -> Any:
        """Return draws with leading axes `(count, len(keys))`; see the function `draw_block`."""

    @abstractmethod
    def initialize(self, trial: Any, cell: Any) -> Any:
        """Return the state before the first update."""

    @abstractmethod
    def update(
        self, state: Any, draws: Any, inputs: UpdateInputs, trial: Any, cell: Any
    ) -> tuple[Any, Array]:
        """Return the next state, and the batch's loss, by which divergence is detected."""

    @abstractmethod
    def compute_risk(self, state: Any, trial: Any, cell: Any) -> Array:
        """Return the risk at the observed point. With targets, it is evaluated at every update."""

    @property
    def period(self) -> int:
        """The number of updates between calls of `compress`, or 0 for no calls."""
        return 0

    def compress(self, state: Any, trial: Any, cell: Any) -> Any:
        """Return an equivalent state. It follows every `period` updates, counted from 0."""
        return state

    def observe(self, state: Any, trial: Any, cell: Any) -> dict[str, Array]:
        """Return the observables other than the risk, by name."""
        return {}


@functools.partial(jax.jit, static_argnums=3)
def draw_block(sampler: Any, keys: Array, start: int, count: int, *arguments: Any) -> Any:
    """Return `sampler.draw(stream, *arguments)` for `count` updates from `start`, and each key.

    Every array of the result has the leading axes `(count, len(keys))`.
    """

    def draw(update_index: Array, key: Array) -> Any:
        return sampler.draw(create_stream(key, update_index), *arguments)

    update_indices = (start + jnp.arange(count)).astype(jnp.uint32)
    return jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(update_indices, keys)
