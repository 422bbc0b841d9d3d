"""The data distribution, and the parameters that are trained on it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

type ArrayInput = Any  # an array of NumPy on the host, and of JAX in a kernel


class Parameters(NamedTuple):
    """What an optimizer trains."""

    weights: ArrayInput  # (d, K); K is 1 for a vector model
    extra: Any = None  # a pytree of further trained arrays, such as a readout


class Table(NamedTuple):
    """A finite set of labelled samples."""

    rows: ArrayInput  # (row_count, d), in the coordinates of the weights
    labels: Any  # a pytree with a leading axis of row_count, as `Model.compute_losses` takes it


class Problem(NamedTuple):
    """Samples x of covariance H = Q·diag(eigenvalues)·Qᵀ, and a teacher that labels them.

    Weights are in the optimizer's coordinates. `eigenvectors` is Q, or None in the eigenbasis.
    """

    eigenvalues: ArrayInput  # (d,)
    teacher: Any = None  # (d, M); `WeightDynamics` sets it for each trial
    eigenvectors: ArrayInput = None  # (d, d)
    preconditioner: ArrayInput = None  # (d,): the factor on each mode of the gradient
    test_eigenvalues: ArrayInput = None  # (d,): those of the distribution that defines the risk
    training_set: Table | None = None
    test_set: Table | None = None  # if given, the risk is the mean loss on it
    risk_offset: Any = 0.0  # the part of the risk that no weights change

    def to_eigenbasis(self, matrix: Array) -> Array:
        """Return Qᵀ·matrix, for a `matrix` of shape `(d, n)`."""
        return matrix if self.eigenvectors is None else jnp.matmul(self.eigenvectors.T, matrix)

    def from_eigenbasis(self, matrix: Array) -> Array:
        """Return Q·matrix, for a `matrix` of shape `(d, n)`."""
        return matrix if self.eigenvectors is None else jnp.matmul(self.eigenvectors, matrix)

    def whiten(self, weights: Array) -> Array:
        """Return Lᵀ·weights, where L = Q·√Λ. The fields of x = L·z are zᵀ times the result."""
        return jnp.sqrt(self.eigenvalues)[:, None] * self.to_eigenbasis(weights)

    def unwhiten(self, gradient: Array) -> Array:
        """Return L·gradient, which converts a gradient in the whitened weights to one in W."""
        return self.from_eigenbasis(jnp.sqrt(self.eigenvalues)[:, None] * gradient)
