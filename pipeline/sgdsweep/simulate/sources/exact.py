"""Sources that draw the batch gradient of Gaussian features by its law, without the samples."""

from typing import Any, NamedTuple

from sgdsweep.arrays import Floats, Singles
from sgdsweep.jit import constant, helper, unsigned
from sgdsweep.simd import LANES, Pointer, fma, get_pointer, load, load_widened, store, to_float32
from sgdsweep.simulate.kernels.products import (
    Panels,
    Product,
    compute_product,
    multiply_panels,
    set_input,
)
from sgdsweep.simulate.kernels.runs import RunGroup, Span, get_run_indices, recompute_sums
from sgdsweep.simulate.kernels.sums import compute_dot, compute_norm_and_dot
from sgdsweep.simulate.sources import gaussian, glm_gradient
from sgdsweep.simulate.sources.gaussian import BLOCK, GaussianSampler
from sgdsweep.simulate.sources.glm_gradient import SlopeSampler


class DiagonalLaw(NamedTuple):
    """The law in the eigenbasis, with the same draws as the fast kernel."""

    sampler: GaussianSampler
    slopes: SlopeSampler | None
    targets: Floats  # t, as (trial, coordinate); used if slopes are drawn
    weights: Floats  # whose dot product with a state is v·t


@helper
def _set_gradient(
    source: Any,
    slopes: SlopeSampler | None,
    runs: RunGroup,
    position: tuple[int, ...],
    v: Any,
    xi: Singles,
    k: int,
    update: int,
) -> None:
    """Set a run's a, b and c. `position` holds its index, its trial and that trial's slot."""
    (index, trial, slot), width = position, source.sampler.values.size
    run = runs.recorder.runs[index]
    if slopes is None:
        gaussian.set_gradient(source.sampler, run, slot, update)
    else:
        run.along = compute_dot(v, source.weights[trial], width)
        run.signal_dot = compute_dot(source.targets[trial], xi, width)
        glm_gradient.set_gradient(slopes, run, index, slot, update, k)


@helper
def set_diagonal_gradients(source: DiagonalLaw, runs: RunGroup, span: Span, k: int) -> None:
    sampler, update = source.sampler, k - span.start
    for trial in range(span.first, span.last):
        slot = unsigned(trial - span.first)
        xi = sampler.xi[slot, gaussian.get_xi_offset(sampler, update) :]
        # A step accumulates the sums for the next. They are recomputed wherever a call might
        # start, so that no rounding depends on where one did.
        if update % BLOCK == 0:
            gaussian.draw_noise(sampler, runs.streams[trial], slot, update)
            recompute_sums(runs, trial, xi)
        first_run = runs.recorder.runs[trial * len(runs.recorder.steps)]
        glm_gradient.draw_samples(source.slopes, runs.streams[trial], first_run, slot, update)
        for index in get_run_indices(runs, trial):
            position = index, trial, slot
            _set_gradient(source, source.slopes, runs, position, runs.states[index], xi, k, update)
        if (update + 1) % BLOCK and (update + 1) & (sampler.lookahead - 1) == 0:
            gaussian.draw_noise(sampler, runs.streams[trial], slot, update + 1)


@helper
def get_diagonal_directions(
    source: DiagonalLaw, slot: int, position: int, update: int
) -> tuple[Pointer, ...]:
    sampler = source.sampler
    z = get_pointer(sampler.xi[slot, gaussian.get_xi_offset(sampler, update) :])
    return z, get_pointer(sampler.xi[slot, gaussian.get_xi_offset(sampler, update + 1) :]), z


class DenseLaw(NamedTuple):
    """The same law in whitened coordinates, with a matrix product before and after it."""

    sampler: GaussianSampler
    slopes: SlopeSampler | None
    targets: Floats
    weights: Floats
    whitening: Product  # with a row for each run; the input is its error, and then its gradient
    unwhitening: Panels


@helper
def set_dense_gradients(source: DenseLaw, runs: RunGroup, span: Span, k: int) -> None:
    sampler, product, cells = source.sampler, source.whitening, len(runs.recorder.steps)
    first, count, rank = span.first * cells, (span.last - span.first) * cells, sampler.values.size
    update = k - span.start
    for row in range(count):
        set_input(product, row, runs.states[first + row], constant(0), runs.roots.size)
    compute_product(product, count)
    for row in range(count):
        slot, trial = unsigned(row // cells), span.first + row // cells
        run, v = runs.recorder.runs[first + row], product.outputs[row]
        if row % cells == 0:
            if update & (sampler.lookahead - 1) == 0:
                gaussian.draw_noise(sampler, runs.streams[trial], slot, update)
            glm_gradient.draw_samples(source.slopes, runs.streams[trial], run, slot, update)
        xi = sampler.xi[slot, gaussian.get_xi_offset(sampler, update) :]
        run.norm, run.dot = compute_norm_and_dot(v, xi, rank)
        _set_gradient(source, source.slopes, runs, (first + row, trial, slot), v, xi, k, update)
        for i in range(0, rank, LANES):
            g = fma(run.a, load_widened(v, i), run.b * load_widened(xi, i))
            store(v, i, to_float32(fma(run.c, load(source.targets[trial], i), g)))
        run.a, run.b = 0.0, 1.0
    multiply_panels(product.outputs, count, source.unwhitening, product.inputs)


@helper
def get_dense_directions(
    source: DenseLaw, slot: int, position: int, update: int
) -> tuple[Pointer, ...]:
    z = get_pointer(source.whitening.inputs[position])
    return z, z, z
