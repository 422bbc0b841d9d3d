"""The risk of a user's loss with kinks, against closed forms and fine one-dimensional integrals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import sgdsweep
from helpers import make_sweep
from sgdsweep import InputError
from sgdsweep.methods import quadrature
from sgdsweep.problem.noises import GaussianNoise

pytestmark = pytest.mark.long
X = np.linspace(-9, 9, 400_000)
WEIGHTS = stats.norm.pdf(X) / stats.norm.pdf(X).sum()


def compute_risk(definition, sigma, s, a, b):
    (loss,) = make_sweep(loss=definition).axes["loss"]
    rule = quadrature.create_quadrature(loss, GaussianNoise(), sigma, 0.0, s)
    return quadrature.compute_means(rule, "risk", np.array([a * a + b * b]), a * s, s * s).item()


def compute_positive_moment(mean, deviation, power):
    """Return E max(N(mean, deviation²), 0)^power, for the powers 1 and 2."""
    chance, density = special.ndtr(mean / deviation), stats.norm.pdf(mean / deviation)
    first = mean * chance + deviation * density
    return first if power == 1 else mean * first + deviation**2 * chance


@sgdsweep.loss(chance=lambda r_star: 1 / (1 + np.exp(-r_star)))
def hinge(r, y, margin=1.0, power=1.0):
    sign = 2 * y - 1
    gap = max(margin - sign * r, 0.0)
    return gap**power, -sign * (gap > 0) * power * gap ** (power - 1)


@pytest.mark.parametrize(("margin", "power", "s"), [(1, 1, 1), (0.3, 1, 20), (1, 2, 0.5)])
def test_hinge_risk_matches_fine_integral(margin, power, s):
    def compute_mean_loss(a, b):
        ones, zeros = (
            compute_positive_moment(margin - sign * (s + a) * X, b, power) for sign in (1, -1)
        )
        return WEIGHTS @ (zeros + special.expit(s * X) * (ones - zeros))

    for a, b in s * np.array([(0, 0.1), (0.1, 0.03), (-0.9, 0.5), (0, 0.003), (0.002, 0.001)]):
        expected = compute_mean_loss(a, b) - compute_mean_loss(0, 1e-12)
        assert_allclose(compute_risk(hinge(margin=margin, power=power), 0, s, a, b), expected, 1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda residual: (abs(residual), np.sign(residual)),
        lambda r, y: (abs(r - y), np.sign(r - y)),
    ],
)
def test_absolute_loss_matches_closed_form(function):
    for sigma, b in (1, 3), (1, 0.1), (1, 0.03), (1, 1e-3), (1, 1e-5), (0, 0.1):
        expected = np.sqrt(2 / np.pi) * (np.hypot(b, sigma) - sigma)
        assert_allclose(compute_risk(sgdsweep.loss(function), sigma, 1, 0, b), expected, 1e-3)


def test_loss_whose_quadrature_does_not_converge_is_refused():
    @sgdsweep.loss
    def bent(r, y):
        return abs(2 * r - y * abs(y)), 2 * np.sign(2 * r - y * abs(y))

    with pytest.raises(InputError, match=r"'bent' does not converge.*\n.*test_kinks.py"):
        compute_risk(bent, 1, 1, 0, 0.1)
