"""The models that are linear in their weights: regression, bilinear regression and softmax."""

import functools
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import Stream, draw_normals, draw_student_t, draw_uniforms

_SOFTMAX_NODE_COUNT = 4096


def draw_label_noise(stream: Stream, shape: tuple[int, ...], degrees: float | None) -> Array:
    """Return noise of variance 1: Student's t with `degrees` of freedom, or normal for None."""
    if degrees is None:
        return draw_normals(stream, shape)
    return draw_student_t(stream, shape, degrees)


@pytree_dataclass
class Regression(Model):
    """y = W*ᵀx + σε, under the loss ½‖Wᵀx − y‖². One output is the vector model."""

    depends_on_error_only = True

    sigma: Any
    output_count: int = static_field(1)
    noise_degrees: float | None = static_field(None)

    def draw_noise(self, stream: Stream, batch_size: int) -> Array:
        return draw_label_noise(stream, (batch_size, self.output_count), self.noise_degrees)

    def compute_labels(self, teacher_fields: Array, noise: Array) -> Array:
        return teacher_fields + self.sigma * noise.astype(float)  # type: ignore[no-any-return]

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Array, Array]:
        """The loss is quadratic in the noise, so nodes with its first two moments are exact."""
        axes = np.sqrt(self.output_count) * np.eye(self.output_count)
        labels = teacher_fields + self.sigma * np.vstack([axes, -axes])[:, None]
        return labels, jnp.full(labels.shape[:2], 1 / len(labels))

    def compute_losses(self, fields: Array, labels: Array, extra: None) -> Array:
        return jnp.sum((fields - labels) ** 2, axis=1) / 2

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        return jnp.sum(problem.whiten(parameters.weights - problem.teacher) ** 2) / 2


@pytree_dataclass
class Bilinear(Model):
    """y = xᵀW*u + σε, under the loss ½(xᵀWu − y)², where u ~ N(0, diag `output_eigenvalues`)."""

    depends_on_error_only = True

    sigma: Any
    output_eigenvalues: Any  # (K,)
    noise_degrees: float | None = static_field(None)

    def draw_noise(self, stream: Stream, batch_size: int) -> tuple[Array, Array]:
        input_stream, noise_stream = stream.split(2)
        return (
            draw_normals(input_stream, (batch_size, self.output_eigenvalues.size)),
            draw_label_noise(noise_stream, (batch_size,), self.noise_degrees),
        )

    def compute_labels(
        self, teacher_fields: Array, noise: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """Return the pair (u, y)."""
        inputs = jnp.sqrt(self.output_eigenvalues) * noise[0]
        return inputs, jnp.sum(teacher_fields * inputs, 1) + self.sigma * noise[1].astype(float)

    def compute_losses(self, fields: Array, labels: tuple[Array, Array], extra: None) -> Array:
        return (jnp.sum(fields * labels[0], axis=1) - labels[1]) ** 2 / 2

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        error = problem.whiten(parameters.weights - problem.teacher)
        return jnp.sum(error**2 * self.output_eigenvalues) / 2


@pytree_dataclass
class Softmax(Model):
    """y ~ softmax(W*ᵀx), under the cross-entropy. Labels are class indices."""

    def draw_noise(self, stream: Stream, batch_size: int) -> Array:
        return draw_uniforms(stream, (batch_size,))

    def compute_labels(self, teacher_fields: Array, noise: Array) -> Array:
        class_count = teacher_fields.shape[1]
        cumulative = jax.nn.softmax(teacher_fields) @ np.triu(np.ones((class_count, class_count)))
        return jnp.sum(cumulative[:, :-1] < noise[:, None], axis=1)

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Array, Array]:
        probabilities = jax.nn.softmax(teacher_fields).T
        return jnp.indices(probabilities.shape)[0], probabilities

    def compute_losses(self, fields: Array, labels: Array, extra: None) -> Array:
        is_label = jax.nn.one_hot(labels, fields.shape[1], dtype=fields.dtype)
        return -jnp.sum(is_label * jax.nn.log_softmax(fields), axis=1)

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        """Return the mean Kullback–Leibler divergence, over fixed quasi-random fields."""
        fields = _get_node_fields(problem, parameters.weights - problem.teacher)
        return jnp.mean(compute_softmax_gaps(*fields))

    def compute_errors(self, fields: Array, labels: Array, extra: None) -> Array:
        return 1 - jnp.sum(jax.nn.one_hot(labels, fields.shape[1]) * _predict_class(fields, 1), 1)

    def compute_error_rate(self, problem: Problem, parameters: Parameters) -> Array:
        teacher_fields, fields = _get_node_fields(problem, parameters.weights)
        predicted = _predict_class(fields, 0)
        return 1 - jnp.mean(jnp.sum(jax.nn.softmax(teacher_fields, 0) * predicted, 0))


def _predict_class(fields: Array, axis: int) -> Array:
    """Return the probability of predicting each class. A tie is a guess among the tied classes."""
    is_largest = fields == jnp.max(fields, axis, keepdims=True)
    return is_largest / jnp.sum(is_largest, axis, keepdims=True)


def _get_node_fields(problem: Problem, weights: Array) -> list[Array]:
    """Return the fields of W* and `weights` at quasi-random samples, as `(K, node_count)`."""
    columns = jnp.hstack([problem.teacher, weights])
    factor = jnp.linalg.qr(problem.whiten(columns), mode="r")
    factor *= jnp.where(jnp.diag(factor) < 0, -1, 1)[:, None]
    return jnp.split(factor.T @ get_normal_nodes(_SOFTMAX_NODE_COUNT, len(factor)).T, 2)


def compute_softmax_gaps(teacher_fields: Array, field_errors: Array) -> Array:
    """Return KL(softmax r* ‖ softmax r), given r* and r − r* with the classes as axis 0.

    With e = r − r* centred under p* = softmax r*, that is log Σ p*·exp(e). For small e, the form
    log1p Σ p*·(expm1(e) − e) keeps its digits.
    """
    log_probabilities = jax.nn.log_softmax(teacher_fields, axis=0)
    probabilities = jnp.exp(log_probabilities)
    errors = field_errors - jnp.sum(probabilities * field_errors, axis=0)
    series = errors**2 * (1 / 2 + errors * (1 / 6 + errors * (1 / 24 + errors / 120)))
    is_small = jnp.max(jnp.abs(errors), axis=0) < 0.01
    small_gaps = jnp.log1p(jnp.sum(probabilities * jnp.where(is_small, series, 0), axis=0))
    return jnp.where(is_small, small_gaps, jax.nn.logsumexp(log_probabilities + errors, axis=0))


@functools.cache
def get_normal_nodes(count: int, dimension: int) -> NDArray[np.float64]:
    """Return `count` fixed quasi-random normal points, of exactly zero mean and unit covariance.

    They are a Halton sequence with permuted digits, and its mirror image.
    """
    generator, half_count = np.random.default_rng(0), max(count // 2, 2 * dimension)
    primes = (n for n in range(2, 2**31) if all(n % divisor for divisor in range(2, n)))
    uniforms = np.zeros((half_count, dimension))
    for column, base in zip(uniforms.T, primes, strict=False):
        scale = 1
        while scale < half_count:
            digits = np.arange(half_count) // scale % base
            scale *= base
            column += generator.permutation(base)[digits] / scale
        column += 0.5 / scale
    normals = np.vectorize(NormalDist().inv_cdf)(uniforms)
    factor = np.linalg.cholesky(normals.T @ normals / half_count)
    normals = np.linalg.solve(factor, normals.T).T
    return np.vstack([normals, -normals])
