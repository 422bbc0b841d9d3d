"""The batch gradient of Gaussian features, λ ∘ (a·v + b·ξ), for all four processes and any B."""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Singles, Words
from sgdsweep.jit import helper, unsigned
from sgdsweep.simd import LANES, allocate_aligned, allocate_aligned_float32, load, sqrt, store
from sgdsweep.simulate.generators.distributions import (
    NORMALS,
    build_chi_square_table,
    fill_chi_squares,
    fill_normals,
)
from sgdsweep.simulate.packing import LanePacking

BLOCK = 64  # updates whose scalars are drawn together; the kernel starts only at multiples of it
_MIN_RESIDUAL_SCALE = (
    1e-150  # below it |v|² underflows while v·ξ does not, and their ratio would explode
)
_SMALL_WIDTH = 128
_SGD, _HOMOGENIZED, _DIFFUSION, _GD = range(4)
_PROCESSES = {"sgd": _SGD, "homogenized": _HOMOGENIZED, "diffusion": _DIFFUSION, "gd": _GD}


class GaussianSampler(NamedTuple):
    process: int
    batch: float
    noise_scale: float  # 1/√B; 0 without noise
    lookahead: int  # updates whose ξ are drawn together; a power of two
    stride: int  # normals for one update
    singles: int  # the offset of the repeated levels
    repeated: int  # their number
    values: Floats
    batch_table: Floats
    level_table: Floats
    # Draws, with one row for each of the trials that advance together.
    scalars: Floats  # ε for BLOCK updates, then √(Q/B)
    # An update also reads the next one's ξ, so these rows have two halves, which are drawn in turn.
    xi: Singles  # float32 as generated, which halves the memory that an update reads
    chi: Floats  # χ² for the rest of each repeated level
    scratch: Floats


def choose_group_size(width: int) -> int:
    """Return how many trials to interleave, since a small update is a chain of dependent steps."""
    return 4 if width <= _SMALL_WIDTH else 1


def make_sampler(
    packing: LanePacking, process: str, batch: int, vectors: int, slots: int = 0
) -> GaussianSampler:
    """Return a sampler for `slots` trials at a time, by default `choose_group_size` of them."""
    width, repeated = packing.values.size, packing.multiplicities.size
    # Lanes of padding have λ = 0, so they may read the next update's normals.
    stride = packing.singles + repeated if width == LANES else width
    if vectors > 1 and repeated:  # each further vector spans a further direction
        stride = width + (vectors - 1) * (width - packing.singles)
    lookahead = min(BLOCK, 1 << max(0, int(math.log2(512 / stride))))
    slots = slots or choose_group_size(width)
    return GaussianSampler(
        _PROCESSES[process],
        float(batch),
        0.0 if process == "gd" else 1 / math.sqrt(batch),
        lookahead,
        stride,
        packing.singles,
        repeated,
        packing.values,
        build_chi_square_table(np.full(BLOCK, max(batch, 2.0))),
        build_chi_square_table(np.tile(packing.multiplicities - vectors, lookahead)),
        allocate_aligned(slots, 2 * BLOCK),
        allocate_aligned_float32(slots, 2 * _get_buffer_size(lookahead * stride)),
        allocate_aligned(slots, 2 * _get_buffer_size(lookahead * repeated)),
        allocate_aligned(NORMALS + LANES),
    )


def _get_buffer_size(draws: int) -> int:
    """Return `draws` in whole rounds of the generator, plus one for padding lanes to read."""
    return (math.ceil(draws / NORMALS) + 1) * NORMALS


@helper
def get_draw_offset(sampler: GaussianSampler, k: int, draws: Singles | Floats, stride: int) -> int:
    """Return the offset of the draws of update `k` in a row of `draws`."""
    half = draws.shape[1] // 2 if k & sampler.lookahead else 0
    return int(half + (k & (sampler.lookahead - 1)) * stride)


@helper
def draw_noise(sampler: GaussianSampler, stream: Words, slot: int, k: int) -> None:
    """Draw for `lookahead` updates from `k`, which is counted from the start of the call."""
    if sampler.process == _GD:
        return
    if k % BLOCK == 0 and sampler.process != _HOMOGENIZED:
        scalars = sampler.scalars[slot]
        count = scalars.size // 2  # BLOCK; as a literal, it would compile the samplers again
        if sampler.process == _SGD:
            if sampler.batch == 1:
                fill_normals(stream, scalars, count)
            else:
                fill_chi_squares(stream, scalars, count, sampler.batch_table, sampler.scratch)
            for i in range(0, count, LANES):
                x = load(scalars, i)
                q = x * x if sampler.batch == 1 else x * (1 / sampler.batch)
                store(scalars, count + i, sqrt(q))
        fill_normals(stream, scalars, count)
    xi = sampler.xi[slot, get_xi_offset(sampler, k) :]
    fill_normals(stream, xi, sampler.lookahead * sampler.stride)
    if sampler.repeated:
        chi = sampler.chi[slot, get_draw_offset(sampler, k, sampler.chi, sampler.repeated) :]
        count = sampler.lookahead * sampler.repeated
        fill_chi_squares(stream, chi, count, sampler.level_table, sampler.scratch)


@helper
def get_xi_offset(sampler: GaussianSampler, k: int) -> int:
    return get_draw_offset(sampler, k, sampler.xi, sampler.stride)


@helper
def set_gradient(sampler: GaussianSampler, run: Any, slot: int, k: int) -> None:
    """Set the a and b of a run's gradient from its |v|² and v·ξ."""
    i = unsigned(k & (BLOCK - 1))
    epsilon, q = sampler.scalars[slot, i], sampler.scalars[slot, i + unsigned(BLOCK)]  # √(Q/B)
    s = math.sqrt(run.norm + run.sigma * run.sigma)
    a, b = 1.0, s * sampler.noise_scale
    if sampler.process == _SGD:
        a = q * (
            q - sampler.noise_scale * (run.dot - run.sigma * epsilon) / (s + _MIN_RESIDUAL_SCALE)
        )
        b *= q
    elif sampler.process == _DIFFUSION:
        a += epsilon * sampler.noise_scale
    run.a, run.b = a, b
