"""The two-layer network f(x) = Σ a_k·g(W_k·x), with a teacher of the same form."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdsweep_jax.activations import Activation, Erf, Relu
from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.models import Regression
from sgdsweep_jax.moments import (
    Moments,
    average_over_labels,
    build_field_nodes,
    compute_moments,
    integrate_moments,
    smooth_kinks,
)
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.pytrees import pytree_dataclass, static_field
from sgdsweep_jax.random import Stream

# A unit's distance from its teacher's is raised to this, which balances rounding and truncation.
_MIN_DISTANCE = 2e-4
# In a quadrature, relu's slope is a logistic function whose width is the field's deviation times
# this over √node_count. Its bias and the quadrature's error are then of one size.
_KINK_WIDTH = 0.64
# Above this width, the K⁴ terms of erf's closed form for E δδᵀ cost more than the quadrature.
_MAX_CLOSED_FORM_WIDTH = 12


@pytree_dataclass
class TwoLayer(Model):
    """The loss `output` of f = Σ a_k·g(r_k), with labels made from f* = Σ a*_m·g(r*_m).

    Attributes:
        output: A model with one field, which gets f and f* in place of r and r*.
        readout: a, with shape `(K,)`. If it is None, a is `Parameters.extra`.
        teacher_readout: a*, with shape `(M,)`.
        activation: g.
        unit_norm: Whether each column of W is scaled to norm 1 after each update.
        node_count: The number of quasi-random samples, where there is no closed form.
        kink_widths: See `smooth_kinks`. Trials have None.
    """

    output: Model
    readout: Any
    teacher_readout: Any
    activation: Activation = static_field(Erf())
    unit_norm: bool = static_field(False)
    node_count: int = static_field(Model.node_count)
    kink_widths: Any = None

    def get_readout(self, extra: Any) -> Array:
        """Return a, given `Parameters.extra`."""
        return extra if self.readout is None else self.readout  # type: ignore[no-any-return]

    def compute_outputs(self, fields: Array, readout: Array) -> Array:
        """Return Σ readout·g(fields), with shape `(B, 1)`."""
        return jnp.sum(self.activation.evaluate(fields) * readout, axis=1, keepdims=True)

    def draw_noise(self, stream: Stream, batch_size: int) -> Any:
        return self.output.draw_noise(stream, batch_size)

    def compute_labels(self, teacher_fields: Array, noise: Any) -> Any:
        outputs = self.compute_outputs(teacher_fields, self.teacher_readout)
        return self.output.compute_labels(outputs, noise)

    def enumerate_labels(self, teacher_fields: Array) -> tuple[Any, Array]:
        outputs = self.compute_outputs(teacher_fields, self.teacher_readout)
        return self.output.enumerate_labels(outputs)

    def compute_losses(self, fields: Array, labels: Any, extra: Any) -> Array:
        if self.kink_widths is None:
            outputs = self.compute_outputs(fields, self.get_readout(extra))
        else:
            smooth = self.kink_widths * jax.nn.softplus(fields / self.kink_widths)
            units = jax.lax.stop_gradient(self.activation.evaluate(fields))
            units += smooth - jax.lax.stop_gradient(smooth)
            outputs = jnp.sum(units * self.get_readout(extra), axis=1, keepdims=True)
        return self.output.compute_losses(outputs, labels, None)

    def project(self, parameters: Parameters) -> Parameters:
        if not self.unit_norm:
            return parameters
        weights = parameters.weights
        return parameters._replace(weights=weights / jnp.sqrt(jnp.sum(weights**2, axis=0)))

    def compute_risk(self, problem: Problem, parameters: Parameters) -> Array:
        """Return the excess risk: in closed form under the squared loss, or else by quadrature."""
        if isinstance(self.output, Regression):
            teacher, student = problem.whiten(problem.teacher), problem.whiten(parameters.weights)
            readout = self.get_readout(parameters.extra)
            columns, coefficients = _expand_gap(self, teacher, student, readout)
            return _compute_half_square(self.activation, columns.T @ columns, coefficients)
        best, outputs = self._compute_node_outputs(problem, parameters)
        average = functools.partial(
            average_over_labels, self.output, best, self.output.compute_losses
        )
        return jnp.mean(average(outputs, None) - average(best, None))

    def compute_errors(self, fields: Array, labels: Any, extra: Any) -> Array:
        outputs = self.compute_outputs(fields, self.get_readout(extra))
        return self.output.compute_errors(outputs, labels, None)

    def compute_error_rate(self, problem: Problem, parameters: Parameters) -> Array:
        best, outputs = self._compute_node_outputs(problem, parameters)
        return jnp.mean(
            average_over_labels(self.output, best, self.output.compute_errors, outputs, None)
        )

    def _compute_node_outputs(
        self, problem: Problem, parameters: Parameters
    ) -> tuple[Array, Array]:
        """Return f* and f at quasi-random samples."""
        nodes = build_field_nodes(
            problem.whiten(jnp.hstack([problem.teacher, parameters.weights])), self.node_count
        )
        teacher_fields, fields = jnp.split(nodes, [problem.teacher.shape[1]], axis=1)
        return (
            self.compute_outputs(teacher_fields, self.teacher_readout),
            self.compute_outputs(fields, self.get_readout(parameters.extra)),
        )


def _expand_gap(
    model: TwoLayer, teacher: Array, student: Array, readout: Array
) -> tuple[Array, Array]:
    """Return whitened columns u_i and coefficients c_i such that f − f* = Σ c_i·g(u_i·z).

    The plain expansion has coefficients of order 1, whose terms in the risk cancel to 1e-16 at
    best. So each unit is paired with the nearest teacher unit, or with 0. Where their distance is
    under `_MIN_DISTANCE`, it is multiplied by some s and the pair's coefficient is divided by s.
    """
    teacher_readout, parity = model.teacher_readout, model.activation.parity
    if isinstance(model.activation, Relu):  # which is homogeneous, so only directions matter
        norms = [jnp.sqrt(jnp.sum(each**2, axis=0) + 1e-300) for each in (teacher, student)]
        teacher, teacher_readout = teacher / norms[0], teacher_readout * norms[0]
        student, readout = student / norms[1], readout * norms[1]
    identity = np.eye(teacher.shape[1])
    signs = [1, -1] if parity else [1]
    # For each candidate: its column in terms of the teacher's, and its g in terms of theirs.
    candidates = np.vstack([*(sign * identity for sign in signs), np.zeros((1, len(identity)))])
    activations = np.where(candidates < 0, parity, candidates)
    if parity > 0:  # g(0) is not 0
        candidates = candidates[:-1]
    references = teacher @ candidates.T
    nearest = jnp.argmax(student.T @ references - jnp.sum(references**2, axis=0) / 2, axis=1)
    offsets = student - references[:, nearest]
    distances = jnp.sqrt(jnp.sum(offsets**2, axis=0) + 1e-300)
    stretches = jax.lax.stop_gradient(jnp.maximum(1, _MIN_DISTANCE / distances))
    upper = student + (stretches - 1) / 2 * offsets
    remainder = readout @ jnp.asarray(activations)[nearest] - teacher_readout
    return (
        jnp.hstack([upper, upper - stretches * offsets, teacher]),
        jnp.concatenate([readout / stretches, -readout / stretches, remainder]),
    )


def _compute_half_square(activation: Activation, gram: Array, coefficients: Array) -> Array:
    """Return ½E(Σ coefficients·g(r))², for r ~ N(0, `gram`)."""
    rows, columns = np.triu_indices(len(gram))
    variances = jnp.diag(gram)
    kernel = activation.compute_kernel(gram[rows, columns], variances[rows], variances[columns])
    weights = np.where(rows == columns, 0.5, 1.0) * coefficients[rows] * coefficients[columns]
    return jnp.maximum(jnp.sum(weights * kernel), 0.0)


def _compute_erf_noise(model: TwoLayer, columns: Array, readout: Array, sigma: Array) -> Array:
    """Return E δδᵀ for erf, whose g′(r_i)·g′(r_j) is a Gaussian weight on the fields."""
    width = len(readout)
    student = columns[:, -width:]
    expanded, coefficients = _expand_gap(model, columns[:, :-width], student, readout)
    gram, cross, overlaps = expanded.T @ expanded, student.T @ expanded, student.T @ student

    def compute_entry(i: Any, j: Any) -> Array:
        # Condition on a noisy reading of r_i, and then on one of r_j.
        first_variance = 1 + overlaps[i, i]
        second_variance = 1 + overlaps[j, j] - overlaps[i, j] ** 2 / first_variance
        first, second = cross[i], cross[j] - overlaps[i, j] / first_variance * cross[i]
        tilted = gram - jnp.outer(first, first) / first_variance
        tilted -= jnp.outer(second, second) / second_variance
        square = 2 * _compute_half_square(Erf(), tilted, coefficients) + sigma**2
        return 2 / math.pi * square / jnp.sqrt(first_variance * second_variance)

    pairs = np.triu_indices(width)
    indices = np.zeros((width, width), int)
    indices[pairs] = indices[pairs[::-1]] = np.arange(len(pairs[0]))
    return jnp.outer(readout, readout) * jax.vmap(compute_entry)(*pairs)[indices]


@smooth_kinks.register
def _smooth_relu(model: TwoLayer, deviations: Array) -> Model:
    """Replace relu's slope, but not its value, by a steep logistic function."""
    if not isinstance(model.activation, Relu):
        return model
    widths = _KINK_WIDTH / math.sqrt(model.node_count) * deviations + 1e-100
    return dataclasses.replace(model, kink_widths=widths)


@compute_moments.register
def _compute_network_moments(model: TwoLayer, columns: Array, width: int, extra: Any) -> Moments:
    """Under the squared loss, the drift is 2·∂R/∂Ω for the Gram matrix Ω of `columns`."""
    smooth = smooth_kinks(model, jnp.linalg.norm(columns[:, -width:], axis=0))
    if not isinstance(model.output, Regression):
        return integrate_moments(smooth, columns, width, extra)

    def compute_risk(gram: Array, extra: Any) -> Array:
        coefficients = jnp.concatenate([-model.teacher_readout, model.get_readout(extra)])
        variances = jnp.diag(gram)
        kernel = model.activation.compute_kernel(gram, variances[:, None], variances[None])
        return coefficients @ kernel @ coefficients / 2

    gradient, extra_gradient = jax.grad(compute_risk, (0, 1))(columns.T @ columns, extra)
    if isinstance(model.activation, Erf) and width <= _MAX_CLOSED_FORM_WIDTH:
        noise = _compute_erf_noise(model, columns, model.get_readout(extra), model.output.sigma)
    else:
        noise = integrate_moments(smooth, columns, width, extra).noise
    return Moments((gradient + gradient.T)[:, -width:], noise, extra_gradient)
