"""The logarithm of the predicted variance of 2R over trials.

Var(2R_K) = Σₖ V(f_(K−1−k), ρₖ) + Var(f_K·v₀²). V is tabulated on one sparse grid of updates for
both arguments. docs/theory.md derives it, under "The width of the band", with these symbols.
"""

import math
from typing import NamedTuple

import numpy as np

from sgdsweep import simd
from sgdsweep.arrays import Floats, Ints
from sgdsweep.jit import constant, helper, kernel
from sgdsweep.methods.config import TrialConfig
from sgdsweep.problem.features import Gaussian, Resample
from sgdsweep.simd import LANES, Vec, fma, load, pad_to_lanes, splat, store, sum_lanes
from sgdsweep.simd_math import compute_exp_and_expm1, log_abs
from sgdsweep.spec.processes import PROCESSES, Process
from sgdsweep.theory.exact.antidiagonals import sum_antidiagonal
from sgdsweep.theory.exact.cell_groups import CellGroup
from sgdsweep.theory.exact.closed_form import Eigenmodes

_DENSE_UPDATES, _GRID_RATIO = 4, 1.25  # of the grid
_MAX_BEND = 0.01  # the largest error of a logarithm that is interpolated between grid points
# A geometric grid reaches the largest update count in 160 points. The rest are for refinement.
_MAX_POINTS, _MAX_REFINED_POINTS = 256, 96
_TINY = 1e-290
_NO_POINTS = constant(0)


class _CellModes(NamedTuple):
    """The fields of `Eigenmodes`, padded to whole vectors, and the other inputs of V."""

    logs: Floats
    initial: Floats
    stationary: Floats
    sums: Floats  # cell × mode: of its right eigenvector over the levels
    left: Floats
    right: Floats
    h: Floats  # cell × level: ηλ
    sigma: Floats
    counts: Floats
    batch: float
    c: float  # the extra noise along v
    q_variance: float  # 2/B for sgd; other processes have q = 1


class _UpdateGrid(NamedTuple):
    """One cell's grid of updates. f is divided by Σf, and ρ by s², so that neither overflows."""

    k: Floats
    log_f: Floats  # log Σf
    log_s2: Floats
    log_noise: Floats  # log s²Σρ
    f_modes: Floats  # point × mode
    rho_modes: Floats
    f: Floats  # point × level
    rho: Floats
    rho_by_level: Floats  # level × point
    log_v: Floats  # point of f × point of ρ
    scratch: Floats


def _allocate_grid(levels: int) -> _UpdateGrid:
    # `_choose_grid` uses one extra point to test a step.
    scales = np.zeros((4, _MAX_POINTS + 1))
    by_point = np.empty((4, _MAX_POINTS + 1, simd.round_up_to_lanes(levels)))
    rho_by_level, log_v = np.zeros((levels, _MAX_POINTS)), np.empty((_MAX_POINTS, _MAX_POINTS))
    scratch = np.empty((2, 2 * _MAX_POINTS + LANES))
    return _UpdateGrid._make([*scales, *by_point, rho_by_level, log_v, scratch])


@helper
def _set_point(cells: _CellModes, cell: int, grid: _UpdateGrid, point: int, k: float) -> None:
    """Write to `point` the modes' amplitudes in f and ρ after `k` updates, and their scales."""
    f_sum = rho_sum = splat(0.0)
    for mode in range(0, cells.logs.shape[1], LANES):
        decay, change = compute_exp_and_expm1(k * load(cells.logs[cell], mode))
        sums = load(cells.sums[cell], mode)
        rho = decay * load(cells.initial[cell], mode) - change * load(cells.stationary[cell], mode)
        store(grid.f_modes[point], mode, decay * sums)
        store(grid.rho_modes[point], mode, rho)
        f_sum, rho_sum = fma(decay * sums, sums, f_sum), fma(rho, sums, rho_sum)
    norm = abs(sum_lanes(rho_sum) + _TINY)
    grid.k[point], grid.log_f[point] = k, math.log(abs(sum_lanes(f_sum) + _TINY))
    grid.log_s2[point] = math.log(norm + cells.sigma[cell] * cells.sigma[cell])
    grid.log_noise[point] = grid.log_s2[point] + math.log(norm)


@helper
def _measure_bend(k: Floats, logs: Floats, point: int) -> float:
    """Return the distance of `point` + 1 from the line through `point` − 1 and `point`."""
    along = (k[point + 1] - k[point - 1]) / (k[point] - k[point - 1])
    return float(abs(logs[point + 1] - (1 - along) * logs[point - 1] - along * logs[point]))


@helper
def _choose_grid(cells: _CellModes, cell: int, grid: _UpdateGrid, last: float) -> int:
    """Halve each step until the log scales of V are linear across it; return the point count."""
    points, k, previous = _NO_POINTS, 0.0, 0.0
    while previous < last:
        _set_point(cells, cell, grid, points, k)
        middle = np.floor((previous + k) / 2)
        may_halve = middle > previous and points < _MAX_REFINED_POINTS
        if may_halve and grid.log_noise[points - 1] < math.inf:
            _set_point(cells, cell, grid, points + 1, middle)
            bend = _measure_bend(grid.k, grid.log_f, points)
            if not bend + _measure_bend(grid.k, grid.log_noise, points) < _MAX_BEND:
                k = middle
                continue
        previous, points = k, points + 1
        k = min(k + 1 if k < _DENSE_UPDATES else np.floor(k * _GRID_RATIO), last)
    return points


@helper
def _sum_modes(amplitudes: Floats, vectors: Floats, scale: float, out: Floats) -> None:
    for level in range(0, out.size, LANES):
        sums = splat(0.0)
        for mode in range(vectors.shape[0]):
            sums = fma(amplitudes[mode], load(vectors, mode * out.size + level), sums)
        store(out, level, sums * scale)


@helper
def _evaluate_variance(
    cells: _CellModes, h: Floats, f: Floats, rho_by_level: Floats, point: int
) -> Vec:
    """Return V for one `f`, and for ρ at LANES points from `point` on. `h` is ηλ."""
    a1 = a2 = d2 = d3 = d4 = splat(0.0)  # Aₚ = Σ f hᵖ ρ and Dₚ = Σ f² hᵖ ρ
    c1 = c2 = 0.0  # Σ f h² and Σ f² h⁴
    for level in range(cells.counts.size):
        rho, fh = load(rho_by_level, level * _MAX_POINTS + point), f[level] * h[level]
        fh2 = fh * h[level]
        a1, a2, c1 = fma(fh, rho, a1), fma(fh2, rho, a2), c1 + fh2 * cells.counts[level]
        d2, d3, d4 = fma(fh * fh, rho, d2), fma(fh * fh2, rho, d3), fma(fh2 * fh2, rho, d4)
        c2 += fh2 * fh2 * cells.counts[level]
    batch, c, spread = cells.batch, cells.c, cells.q_variance
    q2 = 1 + spread  # E q², and E q³
    q3 = q2 * (1 + 2 * spread)
    # E W(q), to which the last line adds Var M(q).
    w = 4 / batch * (d2 - 2 * q2 * d3 + q3 * d4 + c * (a1 * (a1 - 2 * q2 * a2) + q3 * a2 * a2))
    w = w + 2 * q2 / (batch * batch) * (c2 + c * (2.0 * d4 + c * a2 * a2))
    linear = (c1 + c * a2) * (1 / batch) - 2.0 * a1  # M(q) = linear·q + a2·q²
    return w + spread * (linear * (linear + 4 * q2 * a2) + q2 * (4 + 6 * spread) * a2 * a2)


@helper
def _tabulate_variances(cells: _CellModes, cell: int, grid: _UpdateGrid, points: int) -> None:
    for n in range(points):
        _sum_modes(grid.f_modes[n], cells.left[cell], math.exp(-grid.log_f[n]), grid.f[n])
        _sum_modes(grid.rho_modes[n], cells.right[cell], math.exp(-grid.log_s2[n]), grid.rho[n])
        for level in range(cells.counts.size):
            grid.rho_by_level[level, n] = grid.rho[n, level]
    for n in range(points):
        for k in range(0, points, LANES):
            v = _evaluate_variance(cells, cells.h[cell], grid.f[n], grid.rho_by_level, k)
            scales = grid.log_f[n] + load(grid.log_s2, k)
            store(grid.log_v[n], k, fma(2.0, scales, log_abs(simd.compute_abs(v) + _TINY)))


@kernel
def _sum_update_variances(cells: _CellModes, grid: _UpdateGrid, steps: Ints, out: Floats) -> None:
    ks, logs = grid.scratch[0], grid.scratch[1]
    for cell in range(out.shape[0]):
        points = _choose_grid(cells, cell, grid, float(steps[cell, -1]))
        _tabulate_variances(cells, cell, grid, points)
        for time in range(out.shape[1]):
            if time and steps[cell, time] == steps[cell, time - 1]:
                out[cell, time] = out[cell, time - 1]
            elif steps[cell, time]:
                end = steps[cell, time] - 1.0
                out[cell, time] = sum_antidiagonal(grid.k[:points], grid.log_v, end, ks, logs)


def _compute_update_variance(
    modes: Eigenmodes, group: CellGroup, batch: int, process: Process
) -> Floats:
    """Return the logarithm of the variance that the updates add, with shape cell × time."""
    quadrature, out = group.quadrature, np.full(group.steps.shape, -np.inf)
    cells = _CellModes(
        logs=pad_to_lanes(modes.logs),
        initial=pad_to_lanes(modes.initial),
        stationary=pad_to_lanes(modes.stationary),
        sums=pad_to_lanes(modes.right.sum(axis=2)),
        left=pad_to_lanes(modes.left),
        right=pad_to_lanes(modes.right),
        h=np.ascontiguousarray(group.eta * quadrature.values),
        sigma=group.sigma.flatten(),
        counts=np.array(quadrature.counts),
        batch=float(batch),
        c=-1.0 if process.draws_samples else process.kappa,
        q_variance=2 / batch if process.draws_samples else 0.0,
    )
    _sum_update_variances(cells, _allocate_grid(quadrature.values.size), group.steps, out)
    return np.where(np.isnan(out), np.inf, out)


def _compute_signal_variance(modes: Eigenmodes, group: CellGroup) -> Floats:
    """Return the logarithm of the variance that a signal uniform on the unit sphere adds."""
    quadrature, d = group.quadrature, group.problem.d
    amplitudes = modes.compute_decays(group.steps)[0] * modes.right.sum(axis=2, keepdims=True)
    weights = amplitudes.swapaxes(1, 2) @ modes.left * quadrature.values
    scale = np.maximum(np.abs(weights).max(axis=2), _TINY)
    weights /= scale[..., None]
    mean = weights @ quadrature.counts / d
    null = max(0, round(d - float(quadrature.counts.sum())))
    spread = ((weights - mean[..., None]) ** 2 @ quadrature.counts + null * mean**2) / d
    logs = np.log(2 / (d + 2) * spread) + 2 * np.log(scale)
    return np.where(np.isnan(logs), np.inf, logs)


def predict_std(
    group: CellGroup, config: TrialConfig, process_name: str, modes: Eigenmodes | None
) -> Floats:
    """Return the risk's standard deviation over trials as cell × time; NaN without `modes`."""
    problem, process = group.problem, PROCESSES[process_name]
    logs = np.full(group.steps.shape, -np.inf)
    if not process.noisy and not problem.has_random_signal:
        return np.zeros(logs.shape)
    is_gaussian = not process.draws_samples or isinstance(config.features, Gaussian | Resample)
    if modes is None or not is_gaussian:
        return np.full(logs.shape, np.nan)
    if process.noisy:
        logs = _compute_update_variance(modes, group, config.batch, process)
    if problem.has_random_signal:
        signal_logs = _compute_signal_variance(modes, group) + 4 * np.log(problem.signal_scale)
        logs = np.logaddexp(logs, signal_logs)
    return np.where(logs > -1200, np.exp(logs / 2) / 2, 0.0)
