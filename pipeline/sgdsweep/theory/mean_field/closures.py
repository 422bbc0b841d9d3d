"""The compiled closures: a method's average coefficients, as functions of the current moments.

docs/theory.md has the formulas, under "Mean field". Each mode has the mean gradient
CURVATURE·v + PULL and gradient noise of variance NOISE, and its step size is multiplied by STEP.

To add a closure, declare it in `methods/closures.py`, write its parameters and its function here,
and add it to `make_closure_parameters` and `evaluate_closure`.
"""

import math
from typing import Final, NamedTuple

from sgdsweep.arrays import Floats
from sgdsweep.jit import dispatch_on_first_argument, helper, routine
from sgdsweep.methods.cell import Method
from sgdsweep.methods.closures import NormClosure, SecondMomentClosure, SignClosure
from sgdsweep.methods.quadrature import LossQuadrature, compute_gradient_moments, project_to_plane
from sgdsweep.theory.jumps import MEAN_V, MOMENT_COUNT, VARIANCE_V
from sgdsweep.theory.mean_field import gains
from sgdsweep.theory.mean_field.bins import Bins

# Row indices of the coefficients. SQUARE is the squared gradient that a second moment receives.
# SIGNAL is the squared mean of a measured rule's direction over its variance.
CURVATURE, PULL, NOISE, STEP, SQUARE, SIGNAL = range(COEFFICIENT_COUNT := 6)
SECOND_MOMENT: Final = MOMENT_COUNT  # its row index in a state
_TINY = 1e-300


class GradientNoise(NamedTuple):
    """What the variance of a batch gradient depends on, beside the error."""

    batch: float
    kappa: float
    variance: float  # of the part of the label that no weights explain


class AdamParameters(NamedTuple):
    """Adam, RMSprop and AdaGrad. See `get_second_moment_weights` for `retention` and `weight`."""

    beta1: float
    retention: float
    weight: float
    corrects_bias: bool
    eps: float
    mu: float  # the gain on the drift
    nu: float  # the gain on the noise


class SignParameters(NamedTuple):
    """Sign descent."""

    slopes: Floats  # see `gains.tabulate_sign_slopes`


class NormParameters(NamedTuple):
    """Clipping or, if `initial` is positive, AdaGrad-Norm."""

    clip: float
    initial: float
    q: Floats  # the nodes of a quadrature for the batch's χ²/B
    q_weights: Floats
    sizes: Floats  # the nodes of one for |x|² over its mean
    size_weights: Floats
    top_size_weights: Floats  # the same, weighted by the top mode's noise


class MeasuredParameters(NamedTuple):
    """A rule's measured response. The arrays are row × column; a row's modes saturate together."""

    drifts: Floats  # D
    diffusions: Floats  # the mode's count times h·V
    saturations: Floats  # D²/(h·P), over the row's count
    step: float


def get_second_moment_weights(method: Method) -> tuple[float, float]:
    """Return the weights of a second moment's old value, and of SQUARE, in its new value."""
    match method.optimizer.closure:
        case SecondMomentClosure(beta2=beta2):
            return beta2, 1 - beta2 if beta2 < 1 else 1.0
    return 1.0, float(isinstance(method.optimizer.closure, NormClosure))


def make_closure_parameters(
    method: Method, bins: Bins, noise: GradientNoise, degrees: float
) -> AdamParameters | SignParameters | NormParameters:
    """Return the parameters of the method's closure under the squared loss.

    The batch's mean squared residual is a χ² with `degrees` degrees of freedom, which may be +inf.
    """
    match closure := method.optimizer.closure:
        case SignClosure():
            return SignParameters(gains.tabulate_sign_slopes(noise.batch, noise.kappa, degrees))
        case SecondMomentClosure(beta1, _, eps, corrects_bias):
            mu, nu, _ = gains.compute_gains(closure, degrees)
            retention, weight = get_second_moment_weights(method)
            return AdamParameters(beta1, retention, weight, corrects_bias, eps, mu, nu)
    # |x|² is taken as a χ² with the same mean and variance. It grows with the top mode's noise.
    trace, top = bins.values @ bins.counts, bins.values[0]
    size_degrees = float(trace**2 / (bins.values**2 @ bins.counts))
    sizes, weights = gains.make_chi_square_quadrature(size_degrees)
    top_weights = weights * (1 + (sizes - 1) * min(1.0, size_degrees * top / trace))
    quadratures = *gains.make_chi_square_quadrature(degrees), sizes, weights, top_weights
    initial = float(closure.initial) if isinstance(closure, NormClosure) else 0.0
    return NormParameters(float(method.clip), initial, *quadratures)


@helper
def _get_square(state: Floats, mode: int) -> float:
    return max(float(state[MEAN_V, mode] ** 2 + state[VARIANCE_V, mode]), 0.0)


@helper
def _sum_squares(state: Floats, weights: Floats) -> tuple[float, float]:
    """Return Σρ and Σ weights·ρ, which is 0 if `weights` is empty."""
    plain = weighted = 0.0
    for mode in range(state.shape[1]):
        plain += _get_square(state, mode)
        weighted += weights[mode] * _get_square(state, mode) if weights.size else 0.0
    return plain, weighted


@helper
def _get_signal(bins: Bins, state: Floats, mode: int, shared: float) -> float:
    """Return G, the mean square of a coordinate's mean gradient over its feature's variance."""
    if bins.signal_weights.size:
        return shared
    return float(_get_square(state, mode) / (bins.counts[mode] + _TINY))


@routine
def _evaluate_adam(
    p: AdamParameters, bins: Bins, noise: GradientNoise, state: Floats, k: float, out: Floats
) -> None:
    norm, shared = _sum_squares(state, bins.signal_weights)
    loss, correction, step = norm + noise.variance, 1.0, 1.0
    mu = p.mu if p.retention < 1 else 1 - (1 - p.mu) / (k + 1)  # a sum's fluctuation vanishes
    if p.corrects_bias:
        correction = 1 / (1 - p.retention ** (k + 1))
        step = (1 - p.beta1) / (1 - p.beta1 ** (k + 1))
    for mode, value in enumerate(bins.values):
        signal, rho = _get_signal(bins, state, mode, shared), _get_square(state, mode)
        square = signal + (loss + noise.kappa * signal) / noise.batch + _TINY
        second_moment = p.retention * state[SECOND_MOMENT, mode] + p.weight * square
        variance = loss * bins.noises[mode] * bins.counts[mode] + noise.kappa * value * rho
        eps = p.eps / (bins.scales[mode] + _TINY)
        out[CURVATURE, mode] = value * (mu + (1 - mu) * signal / square)
        out[NOISE, mode] = p.nu * value * variance / noise.batch
        out[STEP, mode] = step / (math.sqrt(correction * abs(second_moment)) + eps)
        out[SQUARE, mode] = square


@routine
def _evaluate_sign(
    p: SignParameters, bins: Bins, noise: GradientNoise, state: Floats, k: float, out: Floats
) -> None:
    norm, shared = _sum_squares(state, bins.signal_weights)
    loss, slopes = norm + noise.variance + _TINY, p.slopes
    for mode, value in enumerate(bins.values):
        c = math.sqrt(_get_signal(bins, state, mode, shared) / loss)
        c = c if c < 1 else 1.0  # also if it is NaN
        position = (slopes.size - 1) * (1 - 1 / (1 + math.sqrt(noise.batch) * c))
        index = min(int(position), slopes.size - 2)
        slope = slopes[index] + (position - index) * (slopes[index + 1] - slopes[index])
        mean = min(slope * c, 1.0)
        out[CURVATURE, mode] = value * slope / math.sqrt(loss)
        out[NOISE, mode] = value * bins.noises[mode] * bins.counts[mode] * (1 - mean * mean)
        out[STEP, mode] = 1.0


@routine
def _evaluate_norm(
    p: NormParameters, bins: Bins, noise: GradientNoise, state: Floats, k: float, out: Floats
) -> None:
    norm, signal = _sum_squares(state, bins.values)
    loss, trace = norm + noise.variance, 0.0
    for mode, value in enumerate(bins.values):
        trace += value * bins.counts[mode]
    # If q varies, it already includes a sample's component along the error.
    counted = 1.0 if p.q.size > 1 else -noise.kappa
    orthogonal = max(loss * trace - counted * signal, 0.0) / noise.batch
    mean = mean_square = spread = top_spread = 0.0  # E fq, E f²q², and E f²q in two weightings
    for i, q in enumerate(p.q):
        for j, size in enumerate(p.sizes):
            square = q * (q * signal + size * orthogonal) + _TINY
            f = min(1.0, p.clip / math.sqrt(square))
            if p.initial:
                f = 1 / math.sqrt(p.initial**2 + abs(state[SECOND_MOMENT, 0]) + square)
            weight = p.q_weights[i] * f * q
            mean += weight * p.size_weights[j]
            mean_square += weight * f * q * p.size_weights[j]
            spread += weight * f * p.size_weights[j]
            top_spread += weight * f * p.top_size_weights[j]
    excess = mean_square - mean * mean - counted * spread / noise.batch
    for mode, value in enumerate(bins.values):
        shared = (spread + (top_spread - spread) * value / bins.values[0]) * loss / noise.batch
        variance = shared * bins.counts[mode] + excess * _get_square(state, mode)
        out[CURVATURE, mode], out[NOISE, mode] = value * mean, value * value * variance
        out[STEP, mode] = 1.0
        out[SQUARE, mode] = signal + (loss * trace + noise.kappa * signal) / noise.batch


@routine
def _evaluate_loss(
    p: LossQuadrature, bins: Bins, noise: GradientNoise, state: Floats, k: float, out: Floats
) -> None:
    """The closure of a linear optimizer under a loss other than the squared one."""
    overlap = target_norm = 0.0
    for mode, t in enumerate(bins.targets):
        overlap, target_norm = overlap + state[MEAN_V, mode] * t, target_norm + t * t
    s, a, b = project_to_plane(p, _sum_squares(state, bins.values)[0], overlap, target_norm)
    curvature, pull, square = compute_gradient_moments(p, s, a, b)
    for mode, value in enumerate(bins.values):
        # As under the squared loss, the noise exceeds E ℓ′² by κ times the squared mean gradient.
        mean = curvature * state[MEAN_V, mode] + pull * bins.targets[mode]
        excess = noise.kappa * (mean**2 + curvature**2 * state[VARIANCE_V, mode])
        out[CURVATURE, mode], out[PULL, mode] = value * curvature, value * pull * bins.targets[mode]
        out[NOISE, mode] = value * value * (square * bins.counts[mode] + excess) / noise.batch
        out[STEP, mode] = 1.0


@routine
def _evaluate_measured(
    p: MeasuredParameters, bins: Bins, noise: GradientNoise, state: Floats, k: float, out: Floats
) -> None:
    loss = _sum_squares(state, bins.signal_weights)[0] + noise.variance + _TINY
    width = p.drifts.shape[1]
    for row in range(len(p.drifts)):
        s = 0.0
        for column in range(width):
            s += p.saturations[row, column] * _get_square(state, row * width + column) / loss
        drift_factor, noise_factor = 1 / math.sqrt(loss * (1 + s)), 1 / (1 + s)
        for column in range(width):
            mode = row * width + column
            out[CURVATURE, mode] = p.drifts[row, column] * drift_factor
            out[NOISE, mode] = p.diffusions[row, column] * noise_factor
            out[STEP, mode], out[SIGNAL, mode] = p.step, s


evaluate_closure = dispatch_on_first_argument(
    _evaluate_adam, _evaluate_sign, _evaluate_norm, _evaluate_loss, _evaluate_measured
)
