"""Random draws: eight interleaved SFC64 generators, and samplers that use all lanes at once.

Normals come from Box–Muller in single precision. They are good to about 3e-7, and their tail
ends at 6.66 standard deviations, beyond which the normal law has mass 3e-11.
"""

import hashlib
import json
import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Singles, Words
from sgdsweep.jit import helper, kernel, routine
from sgdsweep.simd import (
    LANES,
    Vec,
    allocate_aligned,
    are_all_positive,
    as_float32,
    as_float64,
    as_uint32,
    evaluate_polynomial,
    fma,
    load,
    select_positive,
    signed_to_float32,
    sqrt,
    store,
)
from sgdsweep.simd_math import ONE_BITS, log_abs

SAMPLER_VERSION = 1  # raise it whenever a trial's draws change
NORMALS = 4 * LANES  # drawn at a time; buffers need this much slack

# Chebyshev interpolants of −2 log(1 + f)/f for √½ ≤ 1 + f ≤ √2 and, in s = x² ≤ 1,
# of sin(πx/2)/x and cos(πx/2).
_LOG_ODD = (-0.17066626, -0.29954803, -0.39911866, -0.66668385, -2.0)
_LOG_EVEN = (0.28538516, 0.33155987, 0.50002706, 0.99999994)
_SIN = (0.0001516717, -0.0046741436, 0.07968992, -0.6459638, 1.5707964)
_COS = (0.0008581345, -0.020810515, 0.25365067, -1.2336982, 0.99999994)
# The layout of a float32, and the bits of 1 and of √½ in it.
_MANTISSA_BITS, _MANTISSA, _EXPONENT_BIAS = 23, 0x7FFFFF, 127
_SINGLE_ONE, _ROOT_HALF = 0x3F800000, 0x3F3504F3
_TWO_LOG_2, _TO_UNIT = 2 * math.log(2), 2.0**-31
_State = tuple[Vec, Vec, Vec, Vec]


def create_streams(key: Any, trials: range) -> Words:
    """Return the generator state of each trial: the words a, b, c and a counter, in eight lanes.

    The words are a cryptographic hash of `key` and the trial's index, so the streams are
    independent and need no warm-up.
    """
    prefix = json.dumps(key, sort_keys=True).encode()
    seeds = [hashlib.shake_128(b"%b %d" % (prefix, j)).digest(32 * LANES) for j in trials]
    states: Words = allocate_aligned(len(trials), 4 * LANES).view(np.uint64)
    states.ravel()[:] = np.frombuffer(b"".join(seeds), dtype=np.uint64)
    return states


@helper
def _load_state(stream: Words) -> _State:
    """Return the state as vectors, which a loop keeps in registers."""
    return load(stream, 0), load(stream, LANES), load(stream, 2 * LANES), load(stream, 3 * LANES)


@helper
def _store_state(stream: Words, state: _State) -> None:
    store(stream, 0, state[0])
    store(stream, LANES, state[1])
    store(stream, 2 * LANES, state[2])
    store(stream, 3 * LANES, state[3])


@helper
def _advance_state(state: _State) -> tuple[Vec, _State]:
    """Return the output of one SFC64 step in each lane, and the next state."""
    a, b, c, counter = state
    bits = a + b + counter
    return bits, (b ^ (b >> 11), c + (c << 3), ((c << 24) | (c >> 40)) + bits, counter + 1)


@helper
def draw_bits(stream: Words) -> Vec:
    bits, state = _advance_state(_load_state(stream))
    _store_state(stream, state)
    return bits


@helper
def _to_uniform(bits: Vec) -> Vec:
    """Return uniforms on [0, 1), with 52 random bits."""
    return as_float64((bits >> 12) | ONE_BITS) - 1.0


@helper
def draw_uniform(stream: Words) -> Vec:
    return _to_uniform(draw_bits(stream))


@helper
def fill_signs(stream: Words, out: Floats, count: int) -> None:
    """Write `count` draws of ±1 to `out`, from one bit each."""
    for first in range(0, count, 64 * LANES):
        bits = draw_bits(stream)
        for i in range(first, min(count, first + 64 * LANES), LANES):
            store(out, i, as_float64((bits << 63) | ONE_BITS))
            bits = bits >> 1


@helper
def _compute_signed_radius(bits: Vec) -> Vec:
    """Return ±√(−2 log u) from 32 bits in each lane: 31 for the uniform u, and one for the sign."""
    # 2³¹·u, split into an exponent and a mantissa near 1 for its logarithm.
    split = as_uint32(signed_to_float32(bits >> 1) + 0.5) + (_SINGLE_ONE - _ROOT_HALF)
    f = as_float32((split & _MANTISSA) + _ROOT_HALF) - 1.0
    halvings = signed_to_float32(_EXPONENT_BIAS + 31 - (split >> _MANTISSA_BITS))
    square = f * f  # even and odd powers side by side halve the chain of dependent steps
    log = fma(
        f, evaluate_polynomial(square, _LOG_ODD), square * evaluate_polynomial(square, _LOG_EVEN)
    )
    return as_float32(as_uint32(sqrt(fma(halvings, _TWO_LOG_2, log))) ^ (bits << 31))


@routine
def fill_normals(stream: Words, out: Floats | Singles, count: int) -> None:
    """Write `count` standard normals to `out`, rounded up to a multiple of `NORMALS`."""
    state = _load_state(stream)
    for i in range(0, count, NORMALS):
        for_radius, state = _advance_state(state)
        for_angle, state = _advance_state(state)
        radius = _compute_signed_radius(as_uint32(for_radius))
        # The angle πx/2 covers half the circle, and the radius's sign picks which half.
        x = signed_to_float32(as_uint32(for_angle)) * _TO_UNIT
        store(out, i, radius * x * evaluate_polynomial(x * x, _SIN))
        store(out, i + NORMALS // 2, radius * evaluate_polynomial(x * x, _COS))
    _store_state(stream, state)


def build_chi_square_table(degrees: Floats) -> Floats:
    """Return the constants d and c of Marsaglia and Tsang's sampler, for `degrees` ≥ 2."""
    d = np.append(degrees, np.full(LANES, 2.0)) / 2 - 1 / 3
    return np.array([d, 1 / np.sqrt(9 * d)])


@helper
def _compute_squeeze_margin(x: Vec, y: Vec, d: Vec, u: Vec) -> Vec:
    """Return a value that is positive only if `x` is accepted. It avoids most logarithms.

    A draw is accepted with a probability above 1 − x⁴/(108·d·min(1, 1 + y)).
    """
    return 108.0 * d * select_positive(y, u, fma(u, y, u)) - (x * x) * (x * x)


@helper
def _compute_acceptance_margin(x: Vec, c: Vec, d: Vec, u: Vec) -> Vec:
    """Return a value that is positive in the lanes whose normal `x` the uniform `u` accepts."""
    y = x * c
    margin = 3.0 * d * (log_abs(1.0 + y) - y * (1.0 - y * (0.5 - y * (1 / 3)))) - log_abs(1.0 - u)
    return select_positive(
        _compute_squeeze_margin(x, y, d, u), 1.0, select_positive(1.0 + y, margin, 0.0)
    )


@routine
def _redraw_rejected(stream: Words, out: Floats, at: int, table: Floats, scratch: Floats) -> None:
    """Redraw each normal of the vector at `out[at]` until it is accepted.

    Their uniforms are in the last `LANES` of `scratch`. Each try uses the first lane of a new draw.
    """
    d, c, lane = load(table[0], at), load(table[1], at), 0
    while lane < LANES:
        store(scratch, 0, _compute_acceptance_margin(load(out, at), c, d, load(scratch, NORMALS)))
        while lane < LANES and scratch[lane] > 0:
            lane += 1
        if lane < LANES:
            fill_normals(stream, scratch, scratch.size - NORMALS)
            out[at + lane] = scratch[0]
            store(scratch, 0, draw_uniform(stream))
            scratch[NORMALS + lane] = scratch[0]


@routine
def fill_chi_squares(
    stream: Words, out: Floats, count: int, table: Floats, scratch: Floats
) -> None:
    """Write `count` χ² draws to `out`, by the method of Marsaglia and Tsang (2000).

    `table` is from `build_chi_square_table`, and `scratch` has exactly `NORMALS + LANES` values.
    """
    fill_normals(stream, out, count)
    state = _load_state(stream)
    for i in range(0, count, LANES):
        bits, state = _advance_state(state)
        x, u, d, c = load(out, i), _to_uniform(bits), load(table[0], i), load(table[1], i)
        if not are_all_positive(_compute_squeeze_margin(x, x * c, d, u)):
            _store_state(stream, state)
            store(scratch, NORMALS, u)
            _redraw_rejected(stream, out, i, table, scratch)
            x, d, c, state = load(out, i), load(table[0], i), load(table[1], i), _load_state(stream)
        v = x * c + 1.0
        store(out, i, 2.0 * d * v * v * v)
    _store_state(stream, state)


class StudentSampler(NamedTuple):
    """The constants and buffers of `fill_student`."""

    degrees: float  # of freedom; infinite for the normal law
    table: Floats
    chi_squares: Floats
    scratch: Floats


def create_student_sampler(degrees: float, max_count: int) -> StudentSampler:
    count = max_count if degrees < math.inf else 0
    buffers = allocate_aligned(count + NORMALS), allocate_aligned(NORMALS + LANES)
    return StudentSampler(float(degrees), build_chi_square_table(np.full(count, degrees)), *buffers)


@helper
def fill_student(stream: Words, out: Floats, count: int, sampler: StudentSampler) -> None:
    """Write `count` draws of Student's t, scaled to variance 1, to `out`."""
    fill_normals(stream, out, count)
    if sampler.degrees < math.inf:
        fill_chi_squares(stream, sampler.chi_squares, count, sampler.table, sampler.scratch)
        for i in range(0, count, LANES):
            store(out, i, load(out, i) * sqrt((sampler.degrees - 2) / load(sampler.chi_squares, i)))


@kernel
def _fill_rows(states: Words, out: Floats, count: int) -> None:
    for row in range(states.shape[0]):
        fill_normals(states[row], out[row], count)


def draw_normals(states: Words, count: int) -> Floats:
    """Return `count` standard normals from each stream, as `(stream, count)`."""
    out = np.empty((len(states), count + NORMALS))
    _fill_rows(states, out, count)
    return out[:, :count]
