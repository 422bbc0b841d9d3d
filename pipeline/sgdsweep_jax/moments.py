"""The Gaussian expectations that close the equations of the order parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.laws import factor_columns
from sgdsweep_jax.models import Softmax, get_normal_nodes


class Moments(NamedTuple):
    """Expectations over one sample, whose gradient in its fields r is δ."""

    drift: Array  # E ∂δ/∂(r*, r), with shape (M + K, K)
    noise: Array  # E δδᵀ, with shape (K, K)
    extra_gradient: Any  # the mean gradient in `Parameters.extra`


def build_field_nodes(columns: Array, node_count: int) -> Array:
    """Return quasi-random fields of the whitened `columns`, with shape `(node_count, n)`."""
    factor = factor_columns(columns)[1]
    return jnp.matmul(get_normal_nodes(node_count, len(factor)), factor)


def average_over_labels(
    model: Model, teacher_fields: Array, function: Callable[..., Array], fields: Array, extra: Any
) -> Array:
    """Return each sample's mean of `function(fields, labels, extra)` over the labels of `model`."""
    labels, probabilities = model.enumerate_labels(teacher_fields)
    values = jax.vmap(lambda each: function(fields, each, extra))(labels)
    return jnp.sum(probabilities * values, axis=0)


def integrate_moments(model: Model, columns: Array, width: int, extra: Any) -> Moments:
    """Return the moments by quasi-random quadrature, for a `model` whose δ is continuous.

    `columns` has the Gram matrix of the whitened [W*, W], and `width` is K.
    """
    nodes = build_field_nodes(columns, model.node_count)

    def integrate(shift: Array) -> tuple[Array, tuple[Array, Any]]:
        teacher_fields, fields = jnp.split(nodes + shift, [len(shift) - width], axis=1)
        labels, probabilities = model.enumerate_labels(teacher_fields)

        def compute_slopes(labels: Any) -> Array:
            slopes: Array = model.differentiate_loss(fields, labels, extra)[1][0]
            return len(nodes) * slopes

        def compute_mean_loss(extra: Any) -> Array:
            return jnp.mean(
                average_over_labels(model, teacher_fields, model.compute_losses, fields, extra)
            )

        slopes = jax.vmap(compute_slopes)(labels)
        weighted = probabilities[..., None] * slopes / len(nodes)
        noise = jnp.einsum("jbk,jbl->kl", weighted, slopes)
        return jnp.sum(weighted, axis=(0, 1)), (noise, jax.grad(compute_mean_loss)(extra))

    jacobian, rest = jax.jacfwd(integrate, has_aux=True)(jnp.zeros(columns.shape[1]))
    return Moments(jacobian.T, *rest)


@functools.singledispatch
def compute_moments(model: Model, columns: Array, width: int, extra: Any) -> Moments:
    """Return `integrate_moments`, unless the class of `model` has registered a better method."""
    return integrate_moments(model, columns, width, extra)


@functools.singledispatch
def smooth_kinks(model: Model, deviations: Array) -> Model:
    """Return `model` with a continuous δ, given the standard deviation of each field."""
    return model


@compute_moments.register
def _compute_softmax_moments(model: Softmax, columns: Array, width: int, extra: None) -> Moments:
    """With p = softmax r, δ is p − y, and ∂p/∂r is the covariance of a label drawn from p."""
    nodes = build_field_nodes(columns, model.node_count)
    teacher, student = (jax.nn.softmax(fields) for fields in jnp.hsplit(nodes, 2))
    teacher_covariance, covariance = (
        jnp.diag(p.mean(axis=0)) - p.T @ p / len(nodes) for p in (teacher, student)
    )
    noise = (student - teacher).T @ (student - teacher) / len(nodes) + teacher_covariance
    return Moments(jnp.vstack([-teacher_covariance, covariance]), noise, None)
