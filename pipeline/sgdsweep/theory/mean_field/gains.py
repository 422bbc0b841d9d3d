"""Constants of the mean field that depend on the law of the gradient noise, and not on the run."""

import functools
import math

import numpy as np
lazy from scipy import special
lazy from scipy.signal import lfilter

from sgdsweep.arrays import Floats
from sgdsweep.methods.closures import SecondMomentClosure, SignClosure
from sgdsweep.problem.draws import create_generator

_SAMPLE_COUNT = 2**18  # the gains are then accurate to about 0.004
_SLOPE_COUNT = 513
_NODE_COUNT = 24


def compute_arcsine_part(c: Floats) -> Floats:
    """Return the nonlinear part of the correlation of two signs, for normals of correlation `c`.

    It is scaled to be 1 at c = 1.
    """
    part: Floats = (np.arcsin(c) - c) / (math.pi / 2 - 1)
    return part


def compute_gains(
    closure: SecondMomentClosure | SignClosure, degrees: float
) -> tuple[float, float, float]:
    """Return the gain μ on the drift, the gain ν on the noise, and the share ω of its correlations.

    They account for the fluctuation of the optimizer's second moment. The batch's mean squared
    residual is a χ² with `degrees` degrees of freedom.
    """
    if isinstance(closure, SecondMomentClosure) and closure.beta2 < 1:
        return measure_gains(degrees, closure.beta1, closure.beta2)
    # AdaGrad's first update is one of sign descent.
    omega = 2 / math.pi if isinstance(closure, SignClosure) else 1.0
    return *measure_gains(degrees, 0.0, 0.0)[:2], omega


@functools.lru_cache(maxsize=256)
def measure_gains(degrees: float, beta1: float, beta2: float) -> tuple[float, float, float]:
    """Return μ, ν and ω of Adam, estimated on a fixed sample of pure noise."""
    random = create_generator("gains")
    x, y = random.standard_normal((2, _SAMPLE_COUNT))
    # The last two rows have a correlation of ½ with the first, and errors that partly cancel.
    gradients = np.array([x, (x + math.sqrt(3) * y) / 2, (x - math.sqrt(3) * y) / 2])
    if degrees < math.inf:
        gradients *= np.sqrt(random.chisquare(degrees, _SAMPLE_COUNT))
    gradients /= np.sqrt(np.mean(gradients**2, axis=1, keepdims=True))
    squares = lfilter([1 - beta2], [1, -beta2], gradients**2, zi=np.full((3, 1), beta2))[0]
    # A gradient moves the iterate in every update in which the velocity retains it.
    steps = lfilter([1 - beta1], [1, -beta1], squares[:, ::-1] ** -0.5, zi=np.full((3, 1), beta1))
    moves = gradients * steps[0][:, ::-1]
    mu, nu = np.mean(moves * gradients), np.mean(moves**2)
    # The products of the gradients, whose mean is known to be ½, serve as a control variate.
    control = gradients[0] * gradients[1:].mean(axis=0)
    products = moves[0] * moves[1:].mean(axis=0) / nu
    correction = np.cov(control, products)[0, 1] / control.var() * (control.mean() - 0.5)
    part = compute_arcsine_part(np.array(0.5))
    omega = (products.mean() - correction - part) / (0.5 - part)
    return float(mu), float(nu), min(float(omega), 1.0)


def tabulate_sign_slopes(batch: float, kappa: float, degrees: float) -> Floats:
    """Return E sign g over the correlation c, at equal steps of √B·c/(1 + √B·c) from 0 to 1."""
    positions = np.linspace(0, 1, _SLOPE_COUNT).clip(1e-9, 1 - 1e-9)
    c = positions / (1 - positions) / math.sqrt(batch)
    if degrees < math.inf:
        means = special.betainc(0.5, degrees / 2, np.minimum(c * c, 1.0))  # Student's t
    else:
        means = special.erf(c * np.sqrt(batch / (2 + 2 * kappa * c * c)))
    slopes: Floats = means / c
    return slopes


def make_chi_square_quadrature(degrees: float) -> tuple[Floats, Floats]:
    """Return nodes and weights for a χ² over its degrees, by Gauss–Legendre in its normal score."""
    if degrees == math.inf:
        return np.ones(1), np.ones(1)
    scores, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    scores, weights = 6 * scores, weights * np.exp(-18 * scores**2)
    values = special.gammainccinv(degrees / 2, special.ndtr(-scores))
    return values / np.average(values, weights=weights), weights / weights.sum()
