"""Gaussian mixtures: x = μ_c + L·z in cluster c, whose label is that cluster's class.

The means μ are the columns of `Problem.teacher`. A sample's fields are those of L·z plus the
offsets Wᵀμ_c. The offsets travel beside the model's further parameters, so that every source of
Gaussian gradients serves a mixture too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.moments import (
    Moments,
    average_over_labels,
    build_field_nodes,
    compute_moments,
    integrate_moments,
    smooth_kinks,
)
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass
from sgdsweep_jax.random import Stream, draw_uniforms


@pytree_dataclass
class Mixture(Model):
    """A `classifier` on a mixture. Its labels are cluster indices, and its risk is the mean loss.

    `compute_losses` takes the `extra` of `attach_offsets`.

    Attributes:
        classifier: The model that is trained. Its own way to make labels is not used.
        combinations: Each cluster's mean in terms of the teacher's columns, with shape `(C, M)`.
        probabilities: Of each cluster, with shape `(C,)`.
        labels: Of each cluster, as `classifier.compute_losses` takes those of C samples.
    """

    classifier: Model
    combinations: Any
    probabilities: Any
    labels: Any

    @property
    def unit_norm(self) -> bool:  # type: ignore[override]
        return self.classifier.unit_norm

    @property
    def node_count(self) -> int:  # type: ignore[override]
        return self.classifier.node_count

    def attach_offsets(self, problem: Problem, parameters: Parameters) -> Parameters:
        """Return `parameters`, with the pair (offsets of shape `(C, K)`, extra) as its extra."""
        offsets = self.combinations @ (problem.teacher.T @ parameters.weights)
        return parameters._replace(extra=(offsets, parameters.extra))

    def detach_offsets(self, problem: Problem, gradient: Parameters) -> Parameters:
        offsets, extra = gradient.extra
        weights = gradient.weights + problem.teacher @ (self.combinations.T @ offsets)
        return Parameters(weights, extra)

    def draw_noise(self, stream: Stream, batch_size: int) -> Array:
        uniforms = draw_uniforms(stream, (batch_size, 1))
        return jnp.sum(jnp.cumsum(self.probabilities)[:-1] < uniforms, axis=1)

    def compute_labels(self, teacher_fields: Array, noise: Array) -> Array:
        return noise

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Array, Array]:
        shape = len(self.probabilities), len(teacher_fields)
        clusters = jnp.broadcast_to(jnp.arange(shape[0])[:, None], shape)
        return clusters, jnp.broadcast_to(self.probabilities[:, None], shape)

    def compute_losses(self, fields: Array, labels: Array, extra: Any) -> Array:
        return self.classifier.compute_losses(*self._resolve_clusters(fields, labels, extra))

    def compute_errors(self, fields: Array, labels: Array, extra: Any) -> Array:
        return self.classifier.compute_errors(*self._resolve_clusters(fields, labels, extra))

    def project(self, parameters: Parameters) -> Parameters:
        return self.classifier.project(parameters)

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        return self._integrate(self.compute_losses, problem, parameters)

    def compute_error_rate(self, problem: Problem, parameters: Parameters) -> Array:
        return self._integrate(self.compute_errors, problem, parameters)

    def _resolve_clusters(
        self, fields: Array, clusters: Array, extra: Any
    ) -> tuple[Array, Array, Any]:
        """Return the fields, the labels and the extra that the classifier takes."""
        offsets, extra = extra
        is_cluster = clusters[:, None, None] == jnp.arange(len(offsets))[:, None]
        fields += jnp.sum(jnp.where(is_cluster, offsets, 0), axis=1)
        return fields, jnp.asarray(self.labels)[clusters], extra

    def _integrate(
        self, function: Callable[..., Array], problem: Problem, parameters: Parameters
    ) -> Array:
        nodes = build_field_nodes(problem.whiten(parameters.weights), self.node_count)
        extra = self.attach_offsets(problem, parameters).extra
        return jnp.mean(average_over_labels(self, nodes[:, :0], function, nodes, extra))


@compute_moments.register
def _compute_mixture_moments(model: Mixture, columns: Array, width: int, extra: Any) -> Moments:
    """The loss does not read the fields of the means, so they are left out of the quadrature."""
    student = columns[:, -width:]
    classifier = smooth_kinks(model.classifier, jnp.linalg.norm(student, axis=0))
    smooth = dataclasses.replace(model, classifier=classifier)
    moments = integrate_moments(smooth, student, width, extra)
    padding = (columns.shape[1] - width, 0), (0, 0)
    return moments._replace(drift=jnp.pad(moments.drift, padding))
