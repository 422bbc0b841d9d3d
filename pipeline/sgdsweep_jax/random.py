"""A counter-based random generator that XLA compiles to short vectorised loops.

Threefry, from `jax.random`, derives a 64-bit key for each update of each trial. The words of an
array are then a keyed hash of their indices, by Wellons's mixers `lowbias32` and `triple32`, which
takes a fifth of Threefry's time on a CPU. So draws depend on neither the device nor the other runs.
Normals come from Box–Muller in single precision, and end at 6.76 standard deviations.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

type Shape = tuple[int, ...]

# Each mixer is a first shift, and then pairs of a multiplier and a shift.
_LOWBIAS32 = 16, ((0x7FEB352D, 15), (0x846CA68B, 16))
_TRIPLE32 = 17, ((0xED5AD4BB, 11), (0xAC4C1B51, 15), (0x31848BAB, 14))
_MAX_SPLIT_COUNT = 15
# Marsaglia and Tsang's method rejects under 4.9% of its proposals, and 0.049⁸ is 3e-11. From
# `MANY_DEGREES` of freedom on, it rejects under 0.03%, and three proposals do as well.
MANY_DEGREES = 200


class Stream(NamedTuple):
    """The random numbers of one update of one trial. Draw from each stream only once."""

    key: Array  # uint32, (2,)
    update_index: ArrayLike  # of the update that `key` is for
    path: int = 0  # identifies a descendant of `split`, with one hexadecimal digit for each level

    def split(self, count: int) -> list["Stream"]:
        """Return `count` independent streams. `count` is at most 15, and the depth at most 7."""
        assert count <= _MAX_SPLIT_COUNT
        return [self._replace(path=16 * self.path + index + 1) for index in range(count)]


def create_stream(trial_key: ArrayLike, update_index: ArrayLike) -> Stream:
    """Return the stream of one update, for a `trial_key` of two uint32 words."""
    key = jax.random.wrap_key_data(jnp.asarray(trial_key, jnp.uint32), impl="threefry2x32")
    return Stream(jax.random.key_data(jax.random.fold_in(key, update_index)), update_index)


def _mix(words: Array, mixer: tuple[int, tuple[tuple[int, int], ...]]) -> Array:
    first_shift, rounds = mixer
    # Here and in `_to_cosine`, the functions of `lax` trace many times faster than operators.
    words = lax.bitwise_xor(words, lax.shift_right_logical(words, np.uint32(first_shift)))
    for multiplier, shift in rounds:
        words = lax.mul(words, np.uint32(multiplier))
        words = lax.bitwise_xor(words, lax.shift_right_logical(words, np.uint32(shift)))
    return words


@functools.partial(jax.jit, static_argnums=2)
def _hash_indices(key: Array, path: ArrayLike, count: int) -> Array:
    key = lax.optimization_barrier(_mix(_mix(jnp.uint32(path), _TRIPLE32) + key, _TRIPLE32))
    indices = jnp.arange(count, dtype=jnp.uint32)
    return _mix(_mix(indices + key[0], _LOWBIAS32) ^ key[1], _TRIPLE32)


def draw_words(stream: Stream, shape: Shape) -> Array:
    """Return random uint32 words."""
    return _hash_indices(stream.key, np.uint32(stream.path), math.prod(shape)).reshape(shape)  # type: ignore[no-any-return]


def _to_uniform(words: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Map uint32 `words` to (0, 1], keeping the precision of values near 0."""
    return (words.astype(dtype) + 0.5) * 2.0**-32


def _to_cosine(words: Array) -> Array:
    """Return cos(2π·words/2³²), as the Taylor polynomial of a sine within ±π/2."""
    signed = lax.bitcast_convert_type(words, jnp.int32)
    angle = (2**30 - jnp.abs(signed)).astype(jnp.float32) * (math.pi * 2.0**-31)
    square, series = lax.mul(angle, angle), np.float32(1 / math.factorial(11))
    for order in range(9, 0, -2):
        series = lax.sub(np.float32(1 / math.factorial(order)), lax.mul(square, series))  # type: ignore[assignment]
    return lax.mul(angle, series)


def draw_normals(stream: Stream, shape: Shape) -> Array:
    """Return standard normals, as float32."""
    count = math.prod(shape)
    radius_words, angle_words = (draw_words(part, ((count + 1) // 2,)) for part in stream.split(2))
    radii = jnp.sqrt(-2 * jnp.log(_to_uniform(radius_words)))
    # Without the barriers, XLA computes each radius twice, and does not vectorise the last loop.
    radii, angle_words = lax.optimization_barrier((radii, angle_words))
    quarter_turns = jnp.arange(2, dtype=jnp.uint32)[:, None] << 30
    pairs: Array = lax.optimization_barrier(radii * _to_cosine(angle_words + quarter_turns))
    return pairs.ravel()[:count].reshape(shape)


def draw_uniforms(stream: Stream, shape: Shape) -> Array:
    """Return uniform numbers in (0, 1) with 32 random bits, as float64."""
    return _to_uniform(draw_words(stream, shape), jnp.float64)


def draw_signs(stream: Stream, shape: Shape) -> Array:
    """Return ±1 with equal probability, as float32."""
    return 1 - 2 * (draw_words(stream, shape) >> 31).astype(jnp.float32)


def draw_student_t(stream: Stream, shape: Shape, degrees: ArrayLike) -> Array:
    """Return Student's t with `degrees` > 2 of freedom, scaled to variance 1, as float32.

    This is Bailey's polar formula, which needs no rejection.
    """
    radius_words, angle_words = (draw_words(part, shape) for part in stream.split(2))
    degrees = jnp.asarray(degrees, jnp.float32)
    squared_radii = (degrees - 2) * jnp.expm1(-2 / degrees * jnp.log(_to_uniform(radius_words)))
    return jnp.sqrt(squared_radii) * _to_cosine(angle_words)


def draw_chi_squares(
    stream: Stream, degrees: ArrayLike, *, has_many_degrees: bool = False
) -> Array:
    """Return one χ² variable for each entry of `degrees`, as float64. It is 0 for `degrees` ≤ 0.

    `has_many_degrees` promises that all are at least `MANY_DEGREES`, which triples the speed.
    """
    proposal_count = 3 if has_many_degrees else 8
    degrees = jnp.asarray(degrees, jnp.float64)
    normal_stream, uniform_stream = stream.split(2)
    normals = draw_normals(normal_stream, (proposal_count, *degrees.shape)).astype(float)
    logs = jnp.log(draw_uniforms(uniform_stream, (proposal_count + 1, *degrees.shape)))
    # The method needs a shape a ≥ 1. Below that, Gamma(a) is Gamma(a + 1)·U^(1/a).
    is_boosted = degrees < 2
    offset = jnp.maximum(degrees, 0) / 2 + is_boosted - 1 / 3
    steps = normals / jnp.sqrt(9 * offset)
    growths = steps * (3 + steps * (3 + steps))
    is_accepted = logs[1:] < normals**2 / 2 + offset * (3 * jnp.log1p(steps) - growths)
    growth = jnp.zeros_like(degrees)
    for index in range(proposal_count):
        growth = jnp.where(is_accepted[index], growths[index], growth)
    boost = jnp.where(is_boosted, jnp.exp(2 * logs[0] / degrees), 1.0)
    return jnp.where(degrees > 0, 2 * offset * (1 + growth) * boost, 0.0)


def draw_wishart_factor(
    stream: Stream, size: int, degrees: ArrayLike, *, has_many_degrees: bool = False
) -> Array:
    """Return Bartlett's lower triangular C, of shape `(size, size)`, as float64.

    C·Cᵀ has the law of AᵀA for a `(degrees, size)` matrix A of standard normals. Columns from
    `degrees` on are 0. `has_many_degrees` promises that `degrees` − `size` ≥ `MANY_DEGREES`.
    """
    normal_stream, diagonal_stream = stream.split(2)
    remaining_degrees = jnp.asarray(degrees) - jnp.arange(size)
    diagonal = jnp.sqrt(
        draw_chi_squares(diagonal_stream, remaining_degrees, has_many_degrees=has_many_degrees)
    )
    normals = jnp.tril(draw_normals(normal_stream, (size, size)), -1)
    return jnp.where(remaining_degrees > 0, normals + jnp.diag(diagonal), 0.0)
