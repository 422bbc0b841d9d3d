"""Gradient sources that draw the batch gradient of Gaussian features by its exact law.

A sample's loss depends only on its components in the span of the whitened weights. Its other
components enter the gradient linearly, so their sum over the batch is one Gaussian matrix.
"""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from sgdsweep_jax.interfaces import GradientSource, Model
from sgdsweep_jax.models import Regression
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import Stream, draw_chi_squares, draw_normals, draw_wishart_factor
from sgdsweep_jax.sources import FreshSamples, differentiate_fields, get_field_columns, multiply

type Process = Literal["sgd", "diffusion", "homogenized", "gd"]


def select_gaussian_source(
    model: Model, d: int, field_count: int, batch_size: int
) -> GradientSource:
    """Return the cheapest source for Gaussian features. All of them have the same law.

    `field_count` is n = M + K, or K if the model depends on the error only.
    """
    if isinstance(model, Regression) and model.noise_degrees is None:
        if field_count == 1:
            return VectorLaw(batch_size)
        if batch_size >= d and d <= 8 * field_count:
            return WishartLaw(batch_size)
        if batch_size > 4 * field_count:
            return NarrowWishartLaw(batch_size)
    elif min(batch_size, d) > 4 * field_count:
        return FieldLaw(field_count, batch_size)
    return FreshSamples(batch_size)


def factor_columns(columns: Array) -> tuple[Array, Array]:
    """Return E with orthonormal columns, and triangular T, such that E·T = `columns`.

    The diagonal of T is not negative, so that nearby weights get nearby gradients from one draw.
    """
    basis, factor = jnp.linalg.qr(columns)
    signs = jnp.where(jnp.diag(factor) < 0, -1.0, 1.0)
    return basis * signs, factor * signs[:, None]


def _combine_components(basis: Array, inside: Array, normals: Array, factor: Array) -> Array:
    """Return E·inside + (I − EEᵀ)·Ξ·S, for E = `basis`, Ξ = `normals` and S = `factor`."""
    outside = multiply(normals, factor, allow_single=False)
    projection = multiply(basis.T, outside, allow_single=False)
    return outside + multiply(basis, inside - projection, allow_single=False)


@pytree_dataclass
class FieldLaw(GradientSource):
    """The law for any model, at a cost of (B + d)·n² for n = `field_count` ≤ d."""

    field_count: int = static_field()
    batch_size: int = static_field()

    def draw(self, stream: Stream, problem: Problem, model: Model) -> tuple[Array, Array, Any]:
        inside_stream, outside_stream, noise_stream = stream.split(3)
        rank = min(self.batch_size, self.field_count)
        return (
            draw_normals(inside_stream, (self.batch_size, self.field_count)),
            draw_normals(outside_stream, (problem.eigenvalues.size, rank)),
            model.draw_noise(noise_stream, self.batch_size),
        )

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        inside, outside, noise = draws
        basis, factor = factor_columns(get_field_columns(problem, model, parameters))
        fields = multiply(inside, factor, allow_single=False)
        loss, (slopes, extra) = differentiate_fields(model, fields, noise, parameters)
        slope_factor = jnp.linalg.qr(slopes, mode="r")
        slope_factor *= jnp.where(jnp.diag(slope_factor) < 0, -1.0, 1.0)[:, None]
        inside_sum = multiply(inside.T, slopes, allow_single=False)
        gradient = _combine_components(
            basis, inside_sum, outside[:, : len(slope_factor)], slope_factor
        )
        return loss, Parameters(problem.unwhiten(gradient), extra)


@pytree_dataclass
class VectorLaw(GradientSource):
    """The law for `Regression` with one output and normal noise, at a cost of d for any B.

    The whitened gradient is a·v + b·ξ, for the whitened error v and normals ξ. The `process`
    decides a and b.
    """

    batch_size: Any
    process: Process = static_field("sgd")

    def draw(self, stream: Stream, problem: Problem, model: Model) -> tuple[Array, Array, Array]:
        direction_stream, noise_stream, chi_stream = stream.split(3)
        return (
            draw_normals(direction_stream, (problem.eigenvalues.size, 1)),
            draw_normals(noise_stream, ()).astype(float),
            draw_chi_squares(chi_stream, self.batch_size) / self.batch_size,
        )

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Any, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        direction, noise, q = draws
        error = get_field_columns(problem, model, parameters)
        variance = jnp.sum(error**2) + model.sigma**2
        q = q if self.process == "sgd" else 1.0
        deviation, scale = jnp.sqrt(variance), jnp.sqrt(q / self.batch_size)
        a, b = q, 0.0 if self.process == "gd" else deviation * scale
        if self.process == "sgd":
            projection = jnp.sum(error * direction) - model.sigma * noise
            a -= scale * projection / jnp.where(deviation > 0, deviation, 1)
        elif self.process == "diffusion":
            a += scale * noise
        gradient = a * error + b * direction.astype(float)
        return variance * q / 2, Parameters(problem.unwhiten(gradient))


@pytree_dataclass
class EmpiricalLaw(GradientSource):
    """A `VectorLaw` on a training set, which is least squares on its own covariance and fit."""

    law: VectorLaw
    problem: Problem  # with the set's eigenvectors, and the least-squares fit as its teacher
    model: Regression  # with the deviation of the fit's residuals

    def draw(self, stream: Stream, problem: Problem, model: Model) -> Any:
        return self.law.draw(stream, self.problem, self.model)

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Model, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        return self.law.compute_gradient(draws, self.problem, self.model, parameters)


@pytree_dataclass
class WishartLaw(GradientSource):
    """The law for `Regression` with normal noise and B ≥ d, at a cost of d²·K for any B.

    The batch's d whitened features span d of its B dimensions. In those, the features are Cᵀ for
    Bartlett's factor C. The noise in the other B − d dimensions adds a χ² to the loss alone.
    """

    batch_size: Any

    def draw(self, stream: Stream, problem: Problem, model: Any) -> tuple[Array, Array, Array]:
        factor_stream, noise_stream, chi_stream = stream.split(3)
        d = problem.eigenvalues.size
        return (
            draw_wishart_factor(factor_stream, d, self.batch_size).astype(jnp.float32),
            model.draw_noise(noise_stream, d),
            draw_chi_squares(chi_stream, model.output_count * (self.batch_size - d)),
        )

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Any, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        factor, noise, chi_square = draws
        fields = multiply(factor.T, get_field_columns(problem, model, parameters))
        residuals = fields - model.sigma * noise.astype(float)
        loss = (jnp.sum(residuals**2) + model.sigma**2 * chi_square) / (2 * self.batch_size)
        return loss, Parameters(problem.unwhiten(multiply(factor, residuals) / self.batch_size))


@pytree_dataclass
class NarrowWishartLaw(GradientSource):
    """The law for `Regression` with normal noise, at a cost of d·K² for any B.

    The noise counts as K more features, so the residuals are the fields of V = [Lᵀ(W − W*); −σI].
    Their sums of products are a Wishart matrix of size K.
    """

    batch_size: Any

    def draw(self, stream: Stream, problem: Problem, model: Any) -> tuple[Array, Array]:
        factor_stream, outside_stream = stream.split(2)
        width = model.output_count
        return (
            draw_wishart_factor(factor_stream, width, self.batch_size),
            draw_normals(outside_stream, (problem.eigenvalues.size + width, width)),
        )

    def compute_gradient(
        self, draws: Any, problem: Problem, model: Any, parameters: Parameters
    ) -> tuple[Array, Parameters]:
        wishart_factor, outside = draws
        error = get_field_columns(problem, model, parameters)
        basis, factor = factor_columns(jnp.vstack([error, -model.sigma * jnp.eye(error.shape[1])]))
        residuals = wishart_factor.T @ factor
        gradient = _combine_components(basis, wishart_factor @ residuals, outside, residuals)
        loss = jnp.sum(residuals**2) / (2 * self.batch_size)
        return loss, Parameters(problem.unwhiten(gradient[: len(error)] / self.batch_size))
