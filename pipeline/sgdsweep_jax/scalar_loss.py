"""A vector model under any loss of its one field."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.models import draw_label_noise
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import Stream, draw_normals, draw_uniforms

_NOISE_PAIR_COUNT = 4  # of opposite nodes, for each sample


@pytree_dataclass
class ScalarLoss(Model):
    """Labels and fields have shape `(B, 1)`.

    Attributes:
        sigma: The deviation of the label noise.
        loss_function: Maps arrays r and y to the loss and its derivative in r.
        label_function: Maps r* and σε to y or, if `is_binary`, to the probability that y = 1.
        is_binary: Whether the labels are 0 and 1.
        integrate: A function on the host, which returns the population's "risk" or "error_rate".
            It takes that name and rows of σ, |v|², v·t and |t|², for the whitened error v and
            teacher t. It is None for the squared loss.
        hidden_deviation: That of a normal part of r* which is independent of the features.
        noise_degrees: Those of Student's t noise, or None for normal noise.
    """

    sigma: Any
    loss_function: Callable[[Array, Array], tuple[Array, Array]] = static_field()
    label_function: Callable[[Array, Array], Array] = static_field()
    is_binary: bool = static_field(False)
    integrate: Callable[[str, Any], Any] | None = static_field(None)
    hidden_deviation: Any = None
    noise_degrees: float | None = static_field(None)

    def draw_noise(self, stream: Stream, batch_size: int) -> tuple[Array, Array | None]:
        (noise_stream, hidden_stream), shape = stream.split(2), (batch_size, 1)
        hidden = None if self.hidden_deviation is None else draw_normals(hidden_stream, shape)
        if self.is_binary:
            return draw_uniforms(noise_stream, shape), hidden
        return draw_label_noise(noise_stream, shape, self.noise_degrees), hidden

    def compute_labels(self, teacher_fields: Array, noise: tuple[Array, Array | None]) -> Array:
        if noise[1] is not None:
            teacher_fields = teacher_fields + self.hidden_deviation * noise[1].astype(float)
        values = self.label_function(teacher_fields, self.sigma * noise[0].astype(float))
        return (noise[0] < values).astype(float) if self.is_binary else values

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Array, Array]:
        """Return both labels, or quasi-random ones."""
        if self.is_binary:
            chances = self.label_function(teacher_fields, jnp.zeros(()))[:, 0]
            labels = jnp.indices((2, *teacher_fields.shape), float)[0]
            return labels, jnp.stack([1 - chances, chances])
        nodes = _get_noise_nodes(len(teacher_fields), self.noise_degrees)
        labels = self.label_function(teacher_fields, self.sigma * nodes[..., None])
        return labels, jnp.full(nodes.shape, 1 / len(nodes))

    def compute_losses(self, fields: Array, labels: Array, extra: None) -> Array:
        return _evaluate_loss(self.loss_function, fields, labels)[:, 0]

    def compute_errors(self, fields: Array, labels: Array, extra: None) -> Array:
        """A field of 0 is a guess."""
        return (0.5 + jnp.sign(fields) * (0.5 - labels))[:, 0]

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        if self.integrate is None:
            return jnp.sum(problem.whiten(parameters.weights - problem.teacher) ** 2) / 2
        return self._integrate_on_host("risk", problem, parameters)

    def compute_error_rate(self, problem: Problem, parameters: Parameters) -> Array:
        return self._integrate_on_host("error_rate", problem, parameters)

    def _integrate_on_host(self, name: str, problem: Problem, parameters: Parameters) -> Array:
        error = problem.whiten(parameters.weights - problem.teacher)
        teacher = problem.whiten(problem.teacher)
        sums = jnp.sum(error**2), jnp.sum(error * teacher), jnp.sum(teacher**2)
        # A callback may run in a thread without 64-bit types, so the numbers travel as words.
        words = jax.pure_callback(
            functools.partial(self._call_integrate, self.integrate, name),
            jax.ShapeDtypeStruct((2,), jnp.uint32),
            jax.lax.bitcast_convert_type(jnp.stack([self.sigma, *sums]), jnp.uint32),
            vmap_method="broadcast_all",
        )
        return jax.lax.bitcast_convert_type(words, jnp.float64)

    @staticmethod
    def _call_integrate(integrate: Any, name: str, words: Any) -> Any:
        moments = np.ascontiguousarray(words).view(np.float64).reshape(-1, 4)
        return integrate(name, moments).view(np.uint32).reshape(*words.shape[:-2], 2)


@functools.cache
def _get_noise_nodes(sample_count: int, degrees: float | None) -> NDArray[np.float64]:
    """Return stratified noise of variance 1, with shape `(node_count, sample_count)`.

    Each sample has nodes of its own. One Gauss rule for all would not resolve a kink of the loss.
    """
    count = _NOISE_PAIR_COUNT * sample_count
    indices = np.arange(count)
    exponents = -2 * np.log((indices + 0.5) / count)
    squared_radii = (degrees - 2) * np.expm1(exponents / degrees) if degrees else exponents
    magnitudes = np.sqrt(squared_radii) * np.abs(np.cos(indices * np.pi * (5**0.5 - 1) / 2))
    strata = np.sort(magnitudes).reshape(_NOISE_PAIR_COUNT, sample_count)
    nodes = np.random.default_rng(0).permuted(strata, axis=1)
    return np.vstack([nodes, -nodes])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_loss(function: Any, fields: Array, labels: Array) -> Array:
    return function(fields, labels)[0]  # type: ignore[no-any-return]


@_evaluate_loss.defjvp
def _differentiate_loss(function: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Use the derivative that `function` returns, and not that of its value."""
    value, slope = function(*primals)
    return value, slope * tangents[0]
