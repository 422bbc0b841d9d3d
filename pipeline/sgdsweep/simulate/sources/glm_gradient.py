"""The batch gradient of any loss and noise on Gaussian features, λ ∘ (a·v + c·t + b·ξ).

Each sample takes two normals in the plane of v and t, which decide its slope ℓ′. Across that plane
the gradient is one normal vector. So an update costs B + d.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Words
from sgdsweep.jit import helper, routine, unsigned
from sgdsweep.methods.compiled_losses import LABEL, SLOPE, apply_loss
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.quadrature import LossQuadrature, compute_risk, project_to_plane
from sgdsweep.problem.problem import Problem
from sgdsweep.simd import LANES, allocate_aligned, fma, load, select_positive, store
from sgdsweep.simulate.generators.distributions import (
    NORMALS,
    StudentSampler,
    create_student_sampler,
    draw_uniform,
    fill_normals,
    fill_student,
)
from sgdsweep.simulate.kernels.recorder import FINISHED, Recorder
from sgdsweep.simulate.sources.gaussian import BLOCK

ALONG, ACROSS, LABELS = range(3)  # the draws of a sample
R, SLOPES, NOISE = range(3)  # the rows of the buffer
_SLOPE_WORK = 64  # coordinates whose update takes as long as one slope
_PARALLEL = 1e-13  # the share of |v|² across t, below which it is rounding
_TINY = 1e-300
# Within this share of the distance to w* and to 0, the slope of √risk is assumed to be at most this
# multiple of its last computed value.
_MAX_SLOPE_RATIO, _TRUST_RADIUS_SHARE = 2.0, 0.05


class SlopeSampler(NamedTuple):
    quadrature: LossQuadrature
    batch: int
    lookahead: int  # updates whose samples are drawn together; a power of two
    noise: StudentSampler
    draws: Floats  # (slot, kind of draw, sample)
    buffer: Floats
    # For a risk that is not ½|v|², whose targets the recorder cannot monitor:
    targets: Floats
    passages: Floats  # (run, target)
    safe_circles: Floats  # (run, [a, b, radius²]); no further target is reached inside


class SlopeSamplers:
    """Creates the samplers of a group of runs with one σ, and keeps their first passages."""

    def __init__(self, problem: Problem, config: TrialConfig, sigma: float, run_count: int) -> None:
        self._config, self._targets = config, np.array(config.get_unrecorded_targets(), float)
        self._quadrature = config.create_quadrature(problem, sigma) if config.draws_slopes else None
        self._passages = np.full((run_count, self._targets.size), np.inf)
        self._safe_circles = np.zeros((run_count, 3))

    def create_sampler(self, batch: int, slots: int) -> tuple[SlopeSampler | None, int]:
        """Return the sampler for `slots` trials, if slopes are drawn, and an update's work."""
        if self._quadrature is None:
            return None, 0
        lookahead = BLOCK >> min(int(math.log2(batch)), int(math.log2(BLOCK)))
        count = math.ceil(lookahead * batch / NORMALS) * NORMALS
        noise = create_student_sampler(self._config.noise.degrees_of_freedom, count)
        draws = allocate_aligned(slots, LABELS + 1, count + NORMALS)
        buffer = allocate_aligned(NOISE + 1, count + NORMALS)
        monitoring = self._targets, self._passages, self._safe_circles
        sampler = SlopeSampler(
            self._quadrature, batch, lookahead, noise, draws, buffer, *monitoring
        )
        return sampler, _SLOPE_WORK * batch

    def get_passages(self, recorder: Recorder) -> Floats:
        """Return the first passages as `(run, target)`, from wherever they were recorded."""
        return self._passages if self._targets.size else recorder.passages


@routine
def _fill_samples(sampler: SlopeSampler, stream: Words, draws: Floats, run: Any) -> None:
    """Draw samples for the trial of `run`. Their labels are the same in all its cells."""
    count, loss = sampler.lookahead * sampler.batch, sampler.quadrature.loss
    size, hidden = math.sqrt(run.signal_norm), math.sqrt(sampler.quadrature.hidden)
    r_star, noise, labels = sampler.buffer[R], sampler.buffer[NOISE], draws[LABELS]
    fill_normals(stream, draws[ALONG], count)
    fill_normals(stream, draws[ACROSS], count)
    if hidden:
        fill_normals(stream, r_star, count)
    if not loss.is_binary:
        fill_student(stream, noise, count, sampler.noise)
    for i in range(0, count, LANES):
        visible = size * load(draws[ALONG], i)
        store(r_star, i, visible + hidden * load(r_star, i) if hidden else visible)
        store(noise, i, draw_uniform(stream) if loss.is_binary else run.sigma * load(noise, i))
    apply_loss(loss, LABEL, r_star, noise, labels, count)
    for i in range(0, count if loss.is_binary else 0, LANES):
        store(labels, i, select_positive(load(labels, i) - load(noise, i), 1.0, 0.0))


@helper
def draw_samples(
    sampler: SlopeSampler | None, stream: Words, run: Any, slot: int, update: int
) -> None:
    """Draw the samples of `lookahead` updates when they are due. Call it at every update."""
    if sampler is not None:  # noqa: SIM102, as Numba drops only such a plain test
        if update & (sampler.lookahead - 1) == 0:
            _fill_samples(sampler, stream, sampler.draws[slot], run)


@helper
def check_targets(sampler: SlopeSampler, run: Any, index: int, k: int) -> None:
    """Compute the risk, which takes a quadrature, only if the run has left its safe circle."""
    if sampler.targets.size and sampler.passages[index, 0] == math.inf and run.due != FINISHED:
        s, a, b = project_to_plane(sampler.quadrature, run.norm, run.along, run.signal_norm)
        safe = sampler.safe_circles
        if not (a - safe[index, 0]) ** 2 + (b - safe[index, 1]) ** 2 < safe[index, 2]:
            _update_passages(sampler, index, k, s, a, b)


@routine
def _update_passages(
    sampler: SlopeSampler, index: int, k: int, s: float, a: float, b: float
) -> None:
    """Record the targets that run `index` has reached, and find its next safe circle."""
    quadrature, passages = sampler.quadrature, sampler.passages[index]
    root, margin = math.sqrt(max(compute_risk(quadrature, s, a, b), 0.0)), math.inf
    for target, value in enumerate(sampler.targets):
        if passages[target] == math.inf and root * root <= value:
            passages[target] = k
        elif passages[target] == math.inf:
            margin = root - math.sqrt(value)
    distance = min(math.hypot(a, b), max(math.hypot(s + a, b), _TRUST_RADIUS_SHARE * s))
    radius, circle = _TRUST_RADIUS_SHARE * distance, sampler.safe_circles[index]
    rise = abs(math.sqrt(max(compute_risk(quadrature, s, a + radius, b), 0.0)) - root)
    rise += abs(math.sqrt(max(compute_risk(quadrature, s, a, b + radius), 0.0)) - root)
    radius *= min(1.0, margin / (_MAX_SLOPE_RATIO * rise + _TINY))
    circle[0], circle[1], circle[2] = a, b, radius**2


@helper
def compute_across(norm: float, along: float) -> float:
    """Return the norm of v's part orthogonal to t, from |v|² and its component `along` t."""
    square = norm - along * along
    return math.sqrt(square) if square > _PARALLEL * norm + _TINY else 0.0


@helper
def sum_slopes(
    sampler: SlopeSampler, slot: int, update: int, size: float, along: float, across: float
) -> tuple[float, float, float]:
    """Return the batch's sums of ℓ′·X, ℓ′·Y and ℓ′², for the normals X along t and Y across it.

    `size` is |t|, and `along` and `across` are the components of v.
    """
    batch, draws, buffer = unsigned(sampler.batch), sampler.draws[slot], sampler.buffer
    first, i = unsigned(update & (sampler.lookahead - 1)) * batch, unsigned(0)
    while i < batch:
        x, y = load(draws[ALONG], first + i), load(draws[ACROSS], first + i)
        store(buffer[R], i, fma(across, y, fma(along, x, size * x)))
        i += unsigned(LANES)
    loss = sampler.quadrature.loss
    apply_loss(loss, SLOPE, buffer[R], draws[LABELS, first:], buffer[SLOPES], batch)
    on_target = off_target = squares = 0.0
    for i in range(batch):
        slope = buffer[SLOPES, i]
        on_target += slope * draws[ALONG, first + i]
        off_target += slope * draws[ACROSS, first + i]
        squares += slope * slope
    return on_target, off_target, squares


@helper
def set_gradient(
    sampler: SlopeSampler, run: Any, index: int, slot: int, update: int, k: int
) -> None:
    """Set the a, b and c of a run's gradient from its |v|², v·t, |t|², v·ξ and t·ξ."""
    check_targets(sampler, run, index, k)
    size, share = math.sqrt(run.signal_norm), 1 / sampler.batch
    inverse = 1 / size if size else 0.0
    along = run.along * inverse
    across = compute_across(run.norm, along)
    inverse_across = 1 / across if across else 0.0
    on_target, off_target, squares = sum_slopes(sampler, slot, update, size, along, across)
    # The sums replace ξ's own parts along the plane's two axes.
    b, xi_along = math.sqrt(squares), run.signal_dot * inverse
    a = (off_target - b * ((run.dot - along * xi_along) * inverse_across)) * inverse_across
    run.a, run.b = a * share, b * share
    run.c = (on_target - b * xi_along - a * along) * (inverse * share)
