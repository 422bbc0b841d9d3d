"""Solve a nonlinear recursion x ← x + F(x, k), many updates at a time.

A step of h updates is a second-order Runge–Kutta–Chebyshev step (Sommeijer, Shampine and Verwer,
1997), whose s stages are stable up to h·ρ = 0.65·s² for the spectral radius ρ of ∂F/∂x. So a stiff
recursion needs no Jacobian. The step is mixed with Euler's in the ratio (h − 1) : 1, which makes it
second-order for the recursion and not for its limit in continuous time, and exact for h = 1.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats

TOLERANCE = 4e-3  # of a step's error, relative to the change that the step makes
_MIN_CHANGE = 1e-3  # a smaller change counts as this large, in units of `Evaluation.scales`
_DAMPING, _STABLE_LENGTH, _MAX_STAGES = 2 / 13, 0.65, 200
_ERROR_CONSTANT = 0.1  # the relative error of a step that changes F by its own size
_STEPS_PER_RADIUS, _MAX_POWER_ITERATIONS, _PERTURBATION = 25, 20, 1e-3


class Evaluation(NamedTuple):
    """The right-hand side at one state."""

    increment: Floats  # F, with the shape of the state
    scales: Floats  # for each entry, the change that would alter `value` by its own size
    value: float  # the quantity of interest; the solver stops when it is not finite


class Recursion(NamedTuple):
    """x ← x + F(x, k) for k = 0, 1, ..., where F depends on k through its coefficients."""

    evaluate: Callable[[Floats, Floats], Evaluation]  # of a state and one row of coefficients
    compute_coefficients: Callable[[Floats], Floats]  # a row for each (fractional) update
    kinks: Sequence[int] = ()  # the first update of each interval with smooth coefficients


class _Tableau(NamedTuple):
    """The weights of each stage on (x, the last two stages, h·F of the last stage, h·F(x))."""

    weights: Floats  # shape (stage_count, 5)
    times: Floats  # of each stage, as a fraction of the step


@functools.cache
def _build_tableau(stage_count: int) -> _Tableau:
    point = 1 + _DAMPING / stage_count**2
    values = np.zeros((stage_count + 1, 3))  # T_j, T_j′ and T_j″ at `point`
    values[0, 0], values[1, :2] = 1, (point, 1)
    for j in range(2, stage_count + 1):
        values[j] = 2 * point * values[j - 1] - values[j - 2]
        values[j, 1:] += (2, 4) * values[j - 1, :2]
    slope = values[-1, 1] / values[-1, 2]
    b = values[2:, 2] / values[2:, 1] ** 2
    b = np.concatenate([b[:1], b[:1], b])
    mu, nu = 2 * point * b[2:] / b[1:-1], -b[2:] / b[:-2]
    forcing = mu * slope / point
    rest = [1 - mu - nu, mu, nu, forcing, (b[1:-1] * values[1:-1, 0] - 1) * forcing]
    weights = np.vstack([[1, 0, 0, 0, b[1] * slope], np.transpose(rest)])
    return _Tableau(weights, slope * b[1:] * values[1:, 1])


def _take_step(
    recursion: Recursion, state: Floats, start: Evaluation, coefficients: Floats, length: int
) -> Floats:
    """Return the change of `state` over `length` updates, given each stage's `coefficients`."""
    weights = _build_tableau(len(coefficients)).weights
    euler = length * start.increment
    last, before = weights[0, 4] * euler, 0.0
    for (_, mu, nu, forcing, initial), row in zip(weights[1:].tolist(), coefficients, strict=False):
        increment = recursion.evaluate(state + last, row).increment
        stage = mu * last + nu * before + forcing * length * increment + initial * euler
        last, before = stage, last
    change: Floats = last + (euler - last) / length
    return change


def _compute_norm(vector: Floats, evaluation: Evaluation) -> float:
    scaled = vector / evaluation.scales
    return math.sqrt(np.einsum("i,i", scaled, scaled))


def _estimate_radius(
    recursion: Recursion, state: Floats, start: Evaluation, row: Floats, direction: Floats
) -> tuple[float, Floats]:
    """Return the spectral radius of ∂F/∂x and its eigenvector, iterating from `direction`."""
    radius = 0.0
    for _ in range(_MAX_POWER_ITERATIONS):
        shift = direction * (_PERTURBATION / _compute_norm(direction, start))
        response = recursion.evaluate(state + shift, row).increment - start.increment
        previous, radius = radius, _compute_norm(response, start) / _PERTURBATION
        if not 0 < radius < math.inf:
            return 0.0, direction
        direction = response
        if abs(radius - previous) < 0.02 * radius:
            break
    return 1.2 * radius, direction


def solve_recursion(
    recursion: Recursion, state: Floats, updates: Sequence[int], tolerance: float = TOLERANCE
) -> Iterator[tuple[int, Floats, float]]:
    """Yield the update count, the state and its value, at the start and after each step.

    Steps end at each of `updates`, and the last step at the largest of them, or else at the first
    state whose value is not finite.
    """
    last_update = max(updates)
    kinks = sorted({kink for kink in recursion.kinks if 0 < kink < last_update} | {last_update})
    stops = iter(sorted({*updates, *kinks}))
    update = stop = kink = age = 0
    proposal, radius = 1.0, 0.0
    row = recursion.compute_coefficients(np.zeros(1))[0]
    start = recursion.evaluate(state, row)
    direction = start.scales * np.random.default_rng(0).standard_normal(state.size)
    yield update, state, start.value
    while update < last_update and math.isfinite(start.value):
        while stop <= update:
            stop = next(stops)
        if update == kinks[kink]:
            kink, age = kink + 1, 0
            row = recursion.compute_coefficients(np.array([float(update)]))[0]
            start = recursion.evaluate(state, row)
        if proposal >= 2 and age <= 0:
            radius, direction = _estimate_radius(recursion, state, start, row, direction)
            age = _STEPS_PER_RADIUS
        proposal = max(1.0, min(proposal, _STABLE_LENGTH * _MAX_STAGES**2 / (radius + 1e-300)))
        length = math.ceil((stop - update) / math.ceil((stop - update) / int(proposal)))
        stage_count = max(2, math.ceil(math.sqrt(1 + length * radius / _STABLE_LENGTH)))
        times = update + length * _build_tableau(stage_count).times
        rows = recursion.compute_coefficients(np.minimum(times, kinks[kink] - 1))
        change = start.increment
        if length > 1:
            change = _take_step(recursion, state, start, rows, length)
        end = recursion.evaluate(state + change, rows[-1])

        size, bend = _compute_norm(change, start) + _MIN_CHANGE, end.increment - start.increment
        if length > 1:  # against the trapezoidal rule for a sum
            trapezoid = length * start.increment + (length - 1) / 2 * bend
            error = _compute_norm(change - trapezoid, start) / size
        else:
            error = _ERROR_CONSTANT * (_compute_norm(bend, start) / size) ** 2
        error = error if math.isfinite(error + end.value) else math.inf
        growth = max(0.2, 0.85 * math.sqrt(tolerance / (error + 1e-300)))
        proposal = min(growth * length, 4 * proposal)
        if length > 1 and error > tolerance:
            age = age if age == _STEPS_PER_RADIUS else 0
            continue
        update, state, start, row, age = update + length, state + change, end, rows[-1], age - 1
        yield update, state, start.value
