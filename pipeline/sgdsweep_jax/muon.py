"""Muon, with its Newton–Schulz iteration in single precision or with the exact polar factor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Gradients are single-precision products, so smaller singular values than this are rounding errors.
_RANK_TOLERANCE = 1e-6


def create_muon(
    learning_rate: Any,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    exact: bool = False,
) -> optax.GradientTransformation:
    """Return `optax.contrib.muon`, for weights that are a matrix or a vector.

    Vector weights count as a matrix of one column. Further arrays, such as a readout, go to Optax's
    AdamW as they do there. With `exact`, the direction is the polar factor of the momentum.
    """

    def orthogonalize(matrix: Array, _: Any) -> Array:
        direction = _compute_polar_factor(matrix) if exact else _iterate(matrix, ns_steps)
        return math.sqrt(max(1, matrix.shape[1] / matrix.shape[0])) * direction

    # With no steps, Optax's own transformation gives the momentum at Frobenius norm 1.
    on_matrix = optax.chain(
        optax.contrib.scale_by_muon(ns_steps=0, beta=momentum, nesterov=nesterov),
        optax.stateless_with_tree_map(orthogonalize),
        optax.scale_by_learning_rate(learning_rate),
    )

    def initialize(weights: Any) -> Any:
        return on_matrix.init(jax.tree.map(_to_matrix, weights))

    def update(gradient: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        updates, state = on_matrix.update(jax.tree.map(_to_matrix, gradient), state)
        return jax.tree.map(lambda u, g: u.reshape(g.shape), updates, gradient), state

    def label_leaves(parameters: Any) -> Any:
        structure = jax.tree.structure(parameters)
        return jax.tree.unflatten(
            structure, ["muon", *["adam"] * (len(jax.tree.leaves(parameters)) - 1)]
        )

    transformations = {
        "muon": optax.GradientTransformation(initialize, update),
        "adam": optax.adamw(learning_rate, weight_decay=0.0, nesterov=nesterov),
    }
    return optax.partition(transformations, label_leaves)


def _to_matrix(weights: Array) -> Array:
    return weights.reshape(len(weights), -1)


def _iterate(matrix: Array, step_count: int) -> Array:
    """Apply `step_count` Newton–Schulz steps to a `matrix` of norm at most 1."""
    is_wide = matrix.shape[0] < matrix.shape[1]
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    tall = (matrix.T if is_wide else matrix).astype(jnp.float32)
    identity = jnp.eye(tall.shape[1], dtype=jnp.float32)

    def apply_step(_: Array, tall: Array) -> Array:
        gram = tall.T @ tall
        return tall @ (a * identity + b * gram + c * (gram @ gram))

    tall = jax.lax.fori_loop(0, step_count, apply_step, tall, unroll=5)
    return jnp.asarray(tall.T if is_wide else tall, matrix.dtype)


def _compute_polar_factor(matrix: Array) -> Array:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return (left * (values > _RANK_TOLERANCE * values[0])) @ right
