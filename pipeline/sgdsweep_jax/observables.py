"""Functions of a run's parameters that can be recorded. Each returns a number or an array."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.problem import Parameters, Problem, Table


class Snapshot(NamedTuple):
    """One run at one time. `parameters` is the observed point, such as the average."""

    problem: Problem
    model: Model
    parameters: Parameters
    is_vector: bool = False

    @property
    def error(self) -> Array:
        """W − W*."""
        return self.parameters.weights - self.problem.teacher  # type: ignore[no-any-return]

    def to_user_shape(self, weights: Array) -> Array:
        """Return `weights` of shape `(d, K)` as they are, or as `(d,)` for a vector model."""
        return weights[:, 0] if self.is_vector else weights


type Observable = Callable[[Snapshot], Array]


def compute_risk(snapshot: Snapshot) -> Array:
    """Return the mean loss on the test set, or else the excess risk on the test distribution."""
    problem, model, parameters, _ = snapshot
    if problem.test_set is not None:
        risk = _average_over_rows(model.compute_losses, parameters, problem.test_set)
    else:
        risk = model.compute_risk(_get_test_distribution(problem), parameters)
    return risk + problem.risk_offset  # type: ignore[no-any-return]


def compute_error_rate(snapshot: Snapshot) -> Array:
    """Return the probability of misclassification on the test set, or the test distribution."""
    problem, model, parameters, _ = snapshot
    if problem.test_set is not None:
        return _average_over_rows(model.compute_errors, parameters, problem.test_set)
    return model.compute_error_rate(_get_test_distribution(problem), parameters)


def _get_test_distribution(problem: Problem) -> Problem:
    if problem.test_eigenvalues is None:
        return problem
    return problem._replace(eigenvalues=problem.test_eigenvalues)


def compute_source_risk(snapshot: Snapshot) -> Array:
    """Return the excess risk on the training distribution."""
    return snapshot.model.compute_risk(snapshot.problem, snapshot.parameters)


def compute_train_loss(snapshot: Snapshot) -> Array:
    """Return the mean loss on the training set."""
    problem, model, parameters, _ = snapshot
    assert problem.training_set is not None
    parameters = model.attach_offsets(problem, parameters)
    return _average_over_rows(model.compute_losses, parameters, problem.training_set)


def _average_over_rows(
    function: Callable[..., Array], parameters: Parameters, table: Table
) -> Array:
    return jnp.mean(function(table.rows @ parameters.weights, table.labels, parameters.extra))


def compute_distance(snapshot: Snapshot) -> Array:
    """Return ‖W − W*‖²."""
    return jnp.sum(snapshot.error**2)


def compute_gradient_norm(snapshot: Snapshot) -> Array:
    """Return the squared norm of the population's gradient in W."""

    def compute_population_risk(weights: Array) -> Array:
        return compute_source_risk(
            snapshot._replace(parameters=snapshot.parameters._replace(weights=weights))
        )

    return jnp.sum(jax.grad(compute_population_risk)(snapshot.parameters.weights) ** 2)


def compute_overlap(snapshot: Snapshot) -> Array:
    """Return the cosine of W and W*, or 0 if either is 0."""
    weights, teacher = snapshot.parameters.weights, snapshot.problem.teacher
    norms = jnp.linalg.norm(weights) * jnp.linalg.norm(teacher)
    return jnp.where(norms > 0, jnp.sum(weights * teacher) / norms, 0.0)


def compute_teacher_overlap(snapshot: Snapshot) -> Array:
    """Return WᵀHW*, with shape `(K, M)`."""
    whiten = snapshot.problem.whiten
    return whiten(snapshot.parameters.weights).T @ whiten(snapshot.problem.teacher)


def compute_student_overlap(snapshot: Snapshot) -> Array:
    """Return WᵀHW, with shape `(K, K)`."""
    whitened = snapshot.problem.whiten(snapshot.parameters.weights)
    return whitened.T @ whitened


def compute_singular_values(snapshot: Snapshot) -> Array:
    """Return those of W − W*, largest first."""
    return jnp.linalg.svdvals(snapshot.error)


def get_weights(snapshot: Snapshot) -> Array:
    """Return W in the eigenbasis, with shape `(d, K)`."""
    return snapshot.problem.to_eigenbasis(snapshot.parameters.weights)


@dataclasses.dataclass(frozen=True)
class FunctionObservable:
    """A user's function of the `argument_names` among `w`, `w_star` and `eigenvalues`.

    The weights are in the eigenbasis, so that their rows match `eigenvalues`.
    """

    function: Callable[..., Any]
    argument_names: tuple[str, ...]

    def __call__(self, snapshot: Snapshot) -> Array:
        problem = snapshot.problem
        arguments = {"eigenvalues": problem.eigenvalues}
        for name, weights in ("w", snapshot.parameters.weights), ("w_star", problem.teacher):
            if name in self.argument_names:
                arguments[name] = snapshot.to_user_shape(problem.to_eigenbasis(weights))
        result = self.function(**{name: arguments[name] for name in self.argument_names})
        return jnp.asarray(result, float)
