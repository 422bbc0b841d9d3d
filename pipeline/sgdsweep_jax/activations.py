"""The activations of a two-layer network, and their Gaussian kernels in closed form."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# tanh(r) = Σ weight·erf(scale·r/√2) to 3e-7, by a least-squares fit.
_TANH_SCALES = (0.5376257998, 0.7304765696, 0.9857156356, 1.328449913, 1.783982873, 2.410267061)
_TANH_WEIGHTS = (0.00877979, 0.10599922, 0.31233004, 0.37541447, 0.17787074, 0.01960574)
_MIN_VARIANCE = 1e-100


def _compute_arcsine(value: Array) -> Array:
    """XLA vectorises the arctangent on a CPU, which makes this 8 times faster than `arcsin`."""
    return jnp.arctan(value / jnp.sqrt((1 - value) * (1 + value)))


@dataclass(frozen=True)
class Activation:
    """A function g of one field. Instances are hashable, so they can be static arguments."""

    def evaluate(self, fields: Array) -> Array:
        """Return g at each of `fields`."""
        raise NotImplementedError

    def compute_kernel(self, covariance: Array, left: Array, right: Array) -> Array:
        """Return E g(x)g(y) for centred Gaussians with the variances `left` and `right`."""
        raise NotImplementedError

    @property
    def parity(self) -> int:
        """The s in g(−r) = s·g(r), or 0 if g is neither odd nor even."""
        return -1


@dataclass(frozen=True)
class Erf(Activation):
    """g(r) = erf(r/√2)."""

    def evaluate(self, fields: Array) -> Array:
        return jax.lax.erf(fields * math.sqrt(0.5))

    def compute_kernel(self, covariance: Array, left: Array, right: Array) -> Array:
        return 2 / math.pi * _compute_arcsine(covariance / jnp.sqrt((1 + left) * (1 + right)))


@dataclass(frozen=True)
class Tanh(Activation):
    """g(r) = tanh(r)."""

    def evaluate(self, fields: Array) -> Array:
        return jnp.tanh(fields)

    def compute_kernel(self, covariance: Array, left: Array, right: Array) -> Array:
        scales, weights = np.array(_TANH_SCALES), np.array(_TANH_WEIGHTS)
        terms = Erf().compute_kernel(
            covariance[..., None, None] * np.outer(scales, scales),
            left[..., None, None] * scales[:, None] ** 2,
            right[..., None, None] * scales**2,
        )
        return jnp.sum(terms * np.outer(weights, weights), axis=(-2, -1))


@dataclass(frozen=True)
class Relu(Activation):
    """g(r) = max(r, 0), with g′(0) = 0."""

    def evaluate(self, fields: Array) -> Array:
        return jnp.where(fields > 0, fields, 0.0)

    def compute_kernel(self, covariance: Array, left: Array, right: Array) -> Array:
        scale = jnp.sqrt((left + _MIN_VARIANCE) * (right + _MIN_VARIANCE))
        # The kernel is stationary in the angle, whose own derivative is infinite at 0 and π.
        cosine = jnp.clip(jax.lax.stop_gradient(covariance / scale), -1, 1)
        sine = jnp.sqrt((1 - cosine) * (1 + cosine))
        return (scale * sine + covariance * (math.pi / 2 + _compute_arcsine(cosine))) / math.tau

    @property
    def parity(self) -> int:
        return 0


@dataclass(frozen=True)
class Hermite(Activation):
    """The probabilists' Hermite polynomial of `degree`, scaled to variance 1."""

    degree: int

    def evaluate(self, fields: Array) -> Array:
        previous, current = jnp.ones_like(fields), fields
        for order in range(1, self.degree):
            previous, current = current, fields * current - order * previous
        return current / math.sqrt(math.factorial(self.degree))

    def compute_kernel(self, covariance: Array, left: Array, right: Array) -> Array:
        excess, kernel = (left - 1) * (right - 1) / 4, jnp.zeros_like(covariance)
        for pair_count in range(self.degree // 2 + 1):
            power = self.degree - 2 * pair_count
            ways = math.comb(self.degree, power) * math.comb(2 * pair_count, pair_count)
            kernel += ways * covariance**power * excess**pair_count
        return kernel

    @property
    def parity(self) -> int:
        return -1 if self.degree % 2 else 1
