"""A loss's means over fresh Gaussian samples, for one iterate.

With the whitened error v and target t, they depend on |v|², v·t and |t|² alone. Two normals X and Y
give r* = s·X and r − r* = a·X + b·Y. A loss bends where r or r* is 0, which are rays of that plane,
so the quadrature is polar, with a Gauss rule for each wedge between them. A user's loss may have
other kinks: each ray is then split at them, and the quadrature is refined until it converges.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.errors import InputError
from sgdsweep.jit import constant, helper, kernel, routine
from sgdsweep.methods.compiled_losses import (
    LABEL,
    SLOPE,
    VALUE,
    CompiledLoss,
    apply_loss,
    compile_loss,
    evaluate_loss,
    evaluate_loss_unchecked,
    verify_last_call,
)
from sgdsweep.methods.functions.snapshot import format_location
from sgdsweep.methods.kinks import depends_only_on_residual, find_kinks
from sgdsweep.methods.losses import Loss
from sgdsweep.problem.noises import Noise

FINENESS = 1.0  # of every quadrature here; the tests raise it to see that the risks stay
_MAX_SCORE = 7.0  # standard deviations
_SMALL_DISTANCE = 1e-4  # below this r − r*, a difference of two losses would lose precision
_MIN_ORTHOGONAL_SHARE = 1e-3  # b over |r − r*|, for the slope along Y
_MIN_RESIDUAL, _MAX_RESIDUAL, _LOG_STEP = 1e-11, 1e12, 0.08
_TINY = 1e-300
_TOLERANCE = 1e-3  # the relative change of a user's risk at which its quadrature has converged
_REFINEMENT = 1.5
_PROBE_DISTANCES = np.array([[1.0], [0.1], [0.01]])  # |w − w*| over |w*|
_PROBE_COSINES = np.array([-1.0, 0.0, 0.6])  # of the angle between w − w* and w*
# Below this share of the noise's scale, the risk of a loss with kinks is taken as a quadratic.
_QUADRATIC_RESIDUAL = 0.03
X, Y, WEIGHT, R_STAR, R, PROBABILITY, LABELS, FIRST, SECOND = range(9)  # the rows of `buffer`


class LossQuadrature(NamedTuple):
    loss: CompiledLoss
    hidden: float  # the variance of the part of r* that no w expresses
    noises: Floats  # each quadrature has its nodes in one row, and their weights in another
    angles: Floats  # as shares of a wedge
    radii: Floats  # of a whole ray, or as shares of a segment if there are kinks
    kinks: Floats | None  # values of r and r*
    edges: Floats  # signed radii at which a line with kinks is split as well
    residual_table: Floats  # for a loss of r − y alone: r − r*, and the gap, slope and its square
    buffer: Floats


class GradientMoments(NamedTuple):
    """The mean gradient E ℓ′x = λ ∘ (curvature·v + pull·t), and square = E ℓ′²."""

    curvature: float
    pull: float
    square: float


def create_quadrature(
    loss: Loss, noise: Noise, sigma: float, hidden: float, scale: float
) -> LossQuadrature:
    """Return the quadrature for a loss. `scale` is about |t|, with which a loss bends more sharply.

    Raises:
        InputError: The risk of a user's loss does not converge as the quadrature is refined.
    """
    fineness = FINENESS
    if not loss.function.is_built_in:
        rounded_scale = 2.0 ** round(math.log2(scale)) if scale else 1.0
        fineness *= _find_fineness(loss, noise, sigma, rounded_scale)
    return _build_quadrature(loss, noise, sigma, scale, fineness)._replace(hidden=float(hidden))


@functools.lru_cache(maxsize=256)
def _find_fineness(loss: Loss, noise: Noise, sigma: float, scale: float) -> float:
    """Return the least fineness whose risks at some probe points agree with the next one's."""
    distances = scale * _PROBE_DISTANCES * np.ones(_PROBE_COSINES.size)
    sums = (distances**2).ravel(), (scale * distances * _PROBE_COSINES).ravel(), np.array(scale**2)

    def compute_risks(level: int) -> Floats:
        quadrature = _build_quadrature(loss, noise, sigma, scale, _REFINEMENT**level)
        return np.nan_to_num(compute_means(quadrature, "risk", *sums), posinf=0).reshape(
            distances.shape
        )

    finer = compute_risks(0)
    for level in range(6 if _has_two_labels(loss) or not sigma else 3):
        coarser, finer = finer, compute_risks(level + 1)
        # A risk may cross 0, since w* need not minimise it.
        sizes = np.maximum(abs(finer), 0.01 * abs(finer).max(axis=1, keepdims=True)) + 1e-12
        if (change := np.max(abs(finer - coarser) / sizes)) < _TOLERANCE:
            return float(_REFINEMENT**level)
    code = loss.function.code.function.__code__
    raise InputError(
        f"the risk of loss {loss.label!r} does not converge: it changes by {change:.1%} at the "
        "finest quadrature. Smooth its kinks, or write it as a function of `residual`\n"
        + format_location(code.co_filename, code.co_firstlineno)
    )


def _has_two_labels(loss: Loss) -> bool:
    """Return whether two labels for each r* give the exact mean over the noise."""
    return loss.label_model.is_binary or loss.label_model.linear_in_y


def _build_quadrature(
    loss: Loss, noise: Noise, sigma: float, scale: float, fineness: float
) -> LossQuadrature:
    sharpness, kinks, edges = math.log2(1 + scale), find_kinks(loss), np.zeros(1)
    nodes, weights = np.polynomial.legendre.leggauss(round(fineness * (8 + 4 * sharpness)))
    angles = np.array([(1 + np.sin(np.pi / 2 * nodes)) / 2, weights * np.cos(np.pi / 2 * nodes)])
    nodes, weights = np.polynomial.legendre.leggauss(round(fineness * (18 + 2 * sharpness)))
    radius = (_MAX_SCORE + 1) * ((1 + nodes) / 2) ** 1.5
    radii = np.array([radius, weights * radius ** (4 / 3) * np.exp(-(radius**2) / 2)])
    if kinks.size and not depends_only_on_residual(loss):
        nodes, weights = np.polynomial.legendre.leggauss(2 * round(fineness * 3))
        radii = np.array([(1 + nodes) / 2, weights])
        edges = np.append(2.0 ** np.arange(-round(sharpness) + 1, 2), [3.5, 5.0])
        edges = np.concatenate([-edges, [0.0], edges])
    noises = np.array([[-sigma, sigma], [0.5, 0.5]])
    if not _has_two_labels(loss):
        noises = _build_noise_rule(noise, sigma, round(32 * fineness))
    for rule in angles, radii:
        rule[1] /= rule[1].sum()
    table = np.empty((4, 0))
    if depends_only_on_residual(loss):
        table = _tabulate_residual_means(loss, noise, sigma, fineness)
    node_count = 2 * angles.shape[1] * radii.shape[1] * (edges.size + 1 + 2 * kinks.size)
    buffer = np.empty((SECOND + 1, node_count))
    splits = kinks if kinks.size and not table.size else None
    return LossQuadrature(
        compile_loss(loss), 0.0, noises, angles, radii, splits, edges, table, buffer
    )


def _build_noise_rule(noise: Noise, sigma: float, half: int) -> Floats:
    scores = np.linspace(-_MAX_SCORE, _MAX_SCORE, 2 * half + 1) if sigma else np.zeros(1)
    weights = np.exp(-(scores**2) / 2)
    return np.array([sigma * noise.transform_normals(scores), weights / weights.sum()])


@functools.lru_cache(maxsize=64)
def _tabulate_residual_means(loss: Loss, noise: Noise, sigma: float, fineness: float) -> Floats:
    """Return the `residual_table`: means over the noise and the sign of r − r*, on a log grid."""
    has_kinks, step = find_kinks(loss).size > 0, _LOG_STEP / fineness
    step /= 4 if has_kinks and not sigma else 1  # no noise smooths the kinks
    sizes = np.exp(np.arange(math.log(_MIN_RESIDUAL), math.log(_MAX_RESIDUAL), step))
    # A kink needs nodes much closer than r − r*. The noise makes the means smooth on its own scale.
    min_size = (
        _QUADRATIC_RESIDUAL * sigma * noise.transform_normals(np.ones(1)).item() if has_kinks else 0
    )
    function, first = compile_loss(loss), int(np.searchsorted(sizes[:-1], min_size))

    @functools.cache
    def get_rule(half_count: int) -> tuple[Floats, Floats, Floats]:
        noises, weights = _build_noise_rule(noise, sigma, round(half_count * fineness))
        return noises, weights, evaluate_loss(function, VALUE, 0.0, noises)

    def compute_row(size: float) -> Any:
        noises, weights, at_best = get_rule(16384 if size < 30 * min_size else 2048)
        # The loss may overflow far beyond any run.
        compute = functools.partial(
            evaluate_loss if size < 10 else evaluate_loss_unchecked, function
        )
        both = np.array([[size], [-size]])
        slopes = compute(SLOPE, both, noises)
        if size < _SMALL_DISTANCE:
            gaps = compute(SLOPE, both / 2, noises) * both
        else:
            gaps = compute(VALUE, both, noises) - at_best
        sums = np.array([gaps.sum(axis=0), slopes[0] - slopes[1], (slopes**2).sum(axis=0)])
        return sums @ weights / 2

    with np.errstate(all="ignore"):
        gaps, slopes, squares = np.transpose([compute_row(size) for size in sizes[first:]])
    ratios = sizes[:first] / sizes[first]
    return np.array(
        [
            sizes,
            np.append(gaps[0] * ratios**2, gaps),
            np.append(2 * gaps[0] / sizes[first] * ratios, slopes),
            np.append(np.full(first, squares[0]), squares),
        ]
    )


@routine
def _integrate_residual_table(table: Floats, variance: float) -> tuple[float, float, float]:
    """Return the risk, the curvature and E ℓ′², by the trapezoid rule in the logarithm."""
    inside = min(max(variance, (1e3 * _MIN_RESIDUAL) ** 2), (_MAX_RESIDUAL / 10) ** 2)
    risk = curvature = square = 0.0
    step = math.log(table[0, 1] / table[0, 0]) * math.sqrt(2 / math.pi)
    for i in range(table.shape[1]):
        score = table[0, i] / math.sqrt(inside)
        if 1e-4 < score < _MAX_SCORE + 2:
            weight = step * score * math.exp(-score * score / 2)
            risk += weight * table[1, i]
            curvature += weight * table[2, i] * table[0, i]
            square += weight * (table[3, i] - table[3, 0])
    return risk * variance / inside, curvature / inside, table[3, 0] + square * variance / inside


@helper
def project_to_plane(
    quadrature: LossQuadrature, norm: float, along: float, target: float
) -> tuple[float, float, float]:
    """Return s, a and b from `norm` = |v|², `along` = v·t and `target` = |t|²."""
    s = math.sqrt(target + quadrature.hidden)
    a = (along - quadrature.hidden) / (s + _TINY)
    return s, a, math.sqrt(max(norm + quadrature.hidden - a * a, 0.0))


@helper
def _add_node(buffer: Floats, index: int, x: float, y: float, weight: float, plane: Any) -> int:
    """Write the node at `index`, for `plane` = (s, a, b), and return the next index."""
    s, a, b = plane
    buffer[X, index], buffer[Y, index], buffer[WEIGHT, index] = x, y, weight
    buffer[R_STAR, index], buffer[R, index] = s * x, s * x + (a * x + b * y)
    return index + 1


@helper
def _add_line(
    quadrature: LossQuadrature, kinks: Floats | None, ray: Any, plane: Any, count: int
) -> int:
    """Append the nodes of `ray` = (cosine, sine, weight) and of its opposite; return the count."""
    (x, y, share), (s, a, b), radii, buffer = ray, plane, quadrature.radii, quadrature.buffer
    if kinks is None:  # Numba compiles only one branch, and the other takes seconds
        for j in range(radii.shape[1]):
            for radius in radii[0, j], -radii[0, j]:
                count = _add_node(buffer, count, radius * x, radius * y, share * radii[1, j], plane)
    else:
        low = -_MAX_SCORE - 1
        while low < _MAX_SCORE + 1:
            high = _MAX_SCORE + 1
            for edge in quadrature.edges:
                high = edge if low < edge < high else high
            for kink in kinks:
                for edge in kink / (s * x), kink / ((s + a) * x + b * y):
                    high = edge if low < edge < high else high
            for j in range(radii.shape[1]):
                radius = low + (high - low) * radii[0, j]
                weight = (
                    share * radii[1, j] * (high - low) * abs(radius) * math.exp(-(radius**2) / 2)
                )
                count = _add_node(buffer, count, radius * x, radius * y, weight, plane)
            low = high
    return count


@routine
def _set_nodes(quadrature: LossQuadrature, s: float, a: float, b: float) -> int:
    """Fill in the nodes of the plane, and return their number."""
    buffer, count, cut = quadrature.buffer, constant(0), math.atan2(-(s + a), b)
    for start, stop in (-math.pi / 2, cut), (cut, math.pi / 2):
        for i in range(quadrature.angles.shape[1]):
            angle = start + (stop - start) * quadrature.angles[0, i]
            share = (stop - start) / (2 * math.pi) * quadrature.angles[1, i]
            ray = math.cos(angle), math.sin(angle), share
            count = _add_line(quadrature, quadrature.kinks, ray, (s, a, b), count)
    if quadrature.loss.is_binary:
        apply_loss(
            quadrature.loss, LABEL, buffer[R_STAR], buffer[R_STAR], buffer[PROBABILITY], count
        )
    return count


@routine
def _set_labels(quadrature: LossQuadrature, node: int, count: int) -> None:
    """Fill in the labels and their probabilities for one `node` of the noise.

    Binary labels have the nodes 0 and 1, which have to be set in that order.
    """
    buffer = quadrature.buffer
    for i in range(count):
        if quadrature.loss.is_binary:
            buffer[LABELS, i], buffer[PROBABILITY, i] = node, 1 - buffer[PROBABILITY, i]
        else:
            buffer[FIRST, i] = quadrature.noises[0, node]
            buffer[PROBABILITY, i] = quadrature.noises[1, node]
    if not quadrature.loss.is_binary:
        apply_loss(quadrature.loss, LABEL, buffer[R_STAR], buffer[FIRST], buffer[LABELS], count)


@routine
def compute_risk(quadrature: LossQuadrature, s: float, a: float, b: float) -> float:
    """Return the mean loss less that of w*."""
    if quadrature.residual_table.size:
        return _integrate_residual_table(quadrature.residual_table, a * a + b * b)[0]
    buffer, risk, is_near = quadrature.buffer, 0.0, a * a + b * b < _SMALL_DISTANCE**2
    count = _set_nodes(quadrature, s, a, b)
    for i in range(count if is_near else 0):
        buffer[R, i] = (buffer[R, i] + buffer[R_STAR, i]) / 2
    for node in range(quadrature.noises.shape[1]):
        _set_labels(quadrature, node, count)
        apply_loss(
            quadrature.loss,
            SLOPE if is_near else VALUE,
            buffer[R],
            buffer[LABELS],
            buffer[FIRST],
            count,
        )
        if not is_near:
            apply_loss(
                quadrature.loss, VALUE, buffer[R_STAR], buffer[LABELS], buffer[SECOND], count
            )
        for i in range(count):
            distance = a * buffer[X, i] + b * buffer[Y, i]
            gap = buffer[FIRST, i] * distance if is_near else buffer[FIRST, i] - buffer[SECOND, i]
            risk += buffer[WEIGHT, i] * buffer[PROBABILITY, i] * gap
    return risk


@routine
def compute_gradient_moments(
    quadrature: LossQuadrature, s: float, a: float, b: float
) -> GradientMoments:
    if quadrature.residual_table.size:
        _, curvature, square = _integrate_residual_table(quadrature.residual_table, a * a + b * b)
        return GradientMoments(curvature, 0.0, square)
    # The floor is small beside r too, which under a large signal is far smaller than r − r*.
    min_b = _MIN_ORTHOGONAL_SHARE * min(abs(a), max(abs(s + a), 1.0))
    buffer, b = quadrature.buffer, max(b, min_b, 1e-9 * s, _TINY)
    count = _set_nodes(quadrature, s, a, b)
    along = across = square = 0.0
    for node in range(quadrature.noises.shape[1]):
        _set_labels(quadrature, node, count)
        apply_loss(quadrature.loss, SLOPE, buffer[R], buffer[LABELS], buffer[FIRST], count)
        for i in range(count):
            slope = buffer[WEIGHT, i] * buffer[PROBABILITY, i] * buffer[FIRST, i]
            along, across = along + slope * buffer[X, i], across + slope * buffer[Y, i]
            square += slope * buffer[FIRST, i]
    return GradientMoments(across / b, (along - across / b * a) / (s + _TINY), square)


@helper
def _compute_error_rate(quadrature: LossQuadrature, s: float, a: float, b: float) -> float:
    """Return the probability of a wrong sign. A prediction of 0 counts as half an error."""
    buffer, rate = quadrature.buffer, 0.0
    count = _set_nodes(quadrature, s, a, b)
    for i in range(count):
        rate += buffer[WEIGHT, i] * np.sign(buffer[R, i]) * (0.5 - buffer[PROBABILITY, i])
    return 0.5 + rate


@kernel
def _fill_means(quadrature: LossQuadrature, sums: Floats, of_errors: bool, out: Floats) -> None:
    for i in range(out.size):
        s, a, b = project_to_plane(quadrature, sums[0, i], sums[1, i], sums[2, i])
        out[i] = (
            _compute_error_rate(quadrature, s, a, b)
            if of_errors
            else compute_risk(quadrature, s, a, b)
        )


def compute_means(
    quadrature: LossQuadrature, name: str, norms: Floats, along: Floats, target: Floats
) -> Floats:
    """Return the "risk" or the "error_rate" of each iterate, from its |v|², v·t and |t|²."""
    sums, out = np.array(np.broadcast_arrays(norms, along, target)), np.empty(norms.size)
    _fill_means(quadrature, sums, name == "error_rate", out)
    verify_last_call(quadrature.loss)
    return np.where(np.isfinite(out), out, np.inf)
