"""Gradient sources that sum over explicit samples."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sgdsweep_jax.interfaces import GradientSource, Model
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import (
    Stream,
    create_stream,
    draw_normals,
    draw_signs,
    draw_student_t,
    draw_uniforms,
)

# With at least this many rows and columns, a product takes longer than a conversion of its factors.
_MIN_SINGLE_PRECISION_SIZE = 16


def multiply(samples: Array, matrix: Array, *, allow_single: bool = True) -> Array:
    """Return `samples @ matrix` as float64, for `samples` with entries of order 1.

    A large product is taken in single precision if `allow_single`. `matrix` is scaled first, so the
    result has a relative error of about 1e-7 however small it is.
    """
    if min(*samples.shape, matrix.shape[1]) == 1:  # XLA fuses this form with its neighbours
        return jnp.sum(samples[:, :, None] * matrix, axis=1)
    if not allow_single or min(*samples.shape, matrix.shape[1]) < _MIN_SINGLE_PRECISION_SIZE:
        return samples @ matrix
    scale = jnp.maximum(jnp.max(jnp.abs(matrix)), 1e-300)
    return scale * (samples.astype("f4") @ (matrix * (1 / scale)).astype("f4")).astype(float)


def get_field_columns(problem: Problem, model: Model, parameters: Parameters) -> Array:
    """Return the whitened columns whose fields the loss reads: Lᵀ[W*, W], or Lᵀ(W − W*)."""
    if model.depends_on_error_only:
        return problem.whiten(parameters.weights - problem.teacher)
    return problem.whiten(jnp.hstack([problem.teacher, parameters.weights]))


def differentiate_fields(
    model: Model, fields: Array, noise: Any, parameters: Parameters
) -> tuple[Array, tuple[Array, Any]]:
    """Return `Model.differentiate_loss`, given the `fields` of `get_field_columns`."""
    width = parameters.weights.shape[1]
    teacher_fields = jnp.zeros_like(fields) if model.depends_on_error_only else fields[:, :-width]
    labels = model.compute_labels(teacher_fields, noise)
    return model.differentiate_loss(fields[:, -width:], labels, parameters.extra)


@jax.jit
def draw_labels(model: Model, teacher_fields: Array, keys: Array) -> Any:
    """Return a label for each row of `teacher_fields`, from that row's key of two uint32 words."""
    noise = jax.vmap(lambda key: model.draw_noise(create_stream(key, 0), 1))(keys)
    return model.compute_labels(teacher_fields, jax.tree.map(lambda array: array[:, 0], noise))


@pytree_dataclass
class FreshSamples(GradientSource):
    """New samples x = L·z at each update, with independent coordinates z of variance 1."""

    batch_size: int = static_field()
    law: Literal["gaussian", "rademacher", "student_t"] = static_field("gaussian")
    degrees: float = static_field(0.0)  # of Student's t

    def draw(self, stream: Stream, problem: Problem, model: Model) -> tuple[Array, Any]:
        sample_stream, noise_stream = stream.split(2)
        draw_samples = {
            "gaussian": draw_normals,
            "rademacher": draw_signs,
            "student_t": functools.partial(draw_student_t, degrees=self.degrees),
        }[self.law]
        samples = draw_samples(sample_stream, (self.batch_size, problem.eigenvalues.size))  # type: ignore[operator]
        return samples, model.draw_noise(noise_stream, self.batch_size)

    def compute_gradient(
        self, draws: tuple[Array, Any], problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        samples, noise = draws
        columns = get_field_columns(problem, model, parameters)
        # Separate fields r* and r need double precision, or their difference loses its digits.
        fields = multiply(samples, columns, allow_single=model.depends_on_error_only)
        loss, (slopes, extra) = differentiate_fields(model, fields, noise, parameters)
        return loss, Parameters(problem.unwhiten(multiply(samples.T, slopes)), extra)


@pytree_dataclass
class ResampledRows(FreshSamples):
    """Samples x = L·z with new labels, whose z are `whitened_rows` drawn with replacement."""

    whitened_rows: Any = None  # (row_count, d)

    def draw(self, stream: Stream, problem: Problem, model: Model) -> tuple[Array, Any]:
        row_stream, noise_stream = stream.split(2)
        indices = _draw_indices(row_stream, self.batch_size, len(self.whitened_rows))
        return self.whitened_rows[indices], model.draw_noise(noise_stream, self.batch_size)


def _draw_indices(stream: Stream, count: int, row_count: int) -> Array:
    return (draw_uniforms(stream, (count,)) * row_count).astype(jnp.int32)


@pytree_dataclass
class TrainingRows(GradientSource):
    """Rows of `Problem.training_set`, drawn with replacement."""

    batch_size: int = static_field()

    def draw(self, stream: Stream, problem: Problem, model: Model) -> Array:
        assert problem.training_set is not None
        return _draw_indices(stream, self.batch_size, len(problem.training_set.rows))

    def compute_gradient(
        self, draws: Array, problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        rows, labels = jax.tree.map(
            lambda array: array.at[draws].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            ),
            problem.training_set,
        )
        fields = multiply(rows, parameters.weights, allow_single=False)
        loss, (slopes, extra) = model.differentiate_loss(fields, labels, parameters.extra)
        return loss, Parameters(multiply(rows.T, slopes, allow_single=False), extra)


@pytree_dataclass
class ReshuffledRows(TrainingRows):
    """Rows of `Problem.training_set`, in a new random order for each pass.

    Update k starts at position `sample_offset` + k·B of the concatenated passes.
    """

    sample_offset: Any = 0

    def draw_block(
        self, keys: Array, start: int, count: int, problem: Problem, model: Model
    ) -> Any:
        assert problem.training_set is not None
        row_count, sample_count = len(problem.training_set.rows), count * self.batch_size
        position = max(0, int(self.sample_offset) + start * self.batch_size)
        first_pass, skipped = divmod(position, row_count)
        passes = range(first_pass, -(-(position + sample_count) // row_count))
        indices = np.empty((count, len(keys), self.batch_size), np.int32)
        for trial, key in enumerate(np.asarray(keys).tolist()):
            orders = [_get_permutation(*key, index, row_count) for index in passes]
            order = orders[0] if len(orders) == 1 else np.concatenate(orders)
            indices[:, trial] = order[skipped : skipped + sample_count].reshape(count, -1)
        return jnp.asarray(indices)


@functools.lru_cache(maxsize=16)
def _get_permutation(key_high: int, key_low: int, index: int, size: int) -> NDArray[np.int32]:
    return np.random.default_rng([key_high, key_low, index]).permutation(size).astype(np.int32)
