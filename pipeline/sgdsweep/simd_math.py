"""Logarithms and exponentials of float64 vectors, which LLVM would compute lane by lane.

Their error is a few units in the last place. Denormal numbers count as 0.
"""

import math
import sys

from sgdsweep.jit import helper
from sgdsweep.simd import (
    Vec,
    as_float64,
    as_uint64,
    compute_abs,
    evaluate_polynomial,
    fma,
    select_positive,
)

_MIN_NORMAL = sys.float_info.min
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_MANTISSA = 2**_MANTISSA_BITS - 1
ONE_BITS, _ROOT_HALF = 0x3FF0000000000000, 0x3FE6A09E667F3BCD  # the bits of 1 and of √½
# The mantissa of 2⁵² + n is the whole number n, which converts it either way.
_INTEGER_OFFSET, _INTEGER_OFFSET_BITS = 2.0**_MANTISSA_BITS, 0x4330000000000000
_LOG_2 = math.log(2)
_LOG_2_HEAD, _LOG_2_TAIL = 0.6931471803691238, 1.9082149292705877e-10  # n·head is exact
_MIN_EXPONENT, _MAX_EXPONENT = -708.0, 709.0  # whose exponentials are normal numbers
# Taylor's series, highest power first: of 2·artanh(s)/s in s², and of (eʳ − 1)/r in r.
_ARTANH = tuple(2 / n for n in range(19, 0, -2))
_EXPM1 = tuple(1 / math.factorial(n) for n in range(13, 0, -1))


@helper
def log_abs(x: Vec) -> Vec:
    """Return log|x|. With |x| = 2ⁿ·m for √½ ≤ m < √2, log m = 2·artanh((m − 1)/(m + 1))."""
    x = compute_abs(x)
    bits = as_uint64(x) + (ONE_BITS - _ROOT_HALF)
    m = as_float64((bits & _MANTISSA) + _ROOT_HALF)
    n = as_float64((bits >> _MANTISSA_BITS) | _INTEGER_OFFSET_BITS) - (
        _INTEGER_OFFSET + _EXPONENT_BIAS
    )
    s = (m - 1.0) / (m + 1.0)
    result = select_positive(
        _MIN_NORMAL - x, -math.inf, fma(n, _LOG_2, s * evaluate_polynomial(s * s, _ARTANH))
    )
    return select_positive(math.inf - x, result, x)  # +inf and NaN stay


@helper
def compute_exp_and_expm1(x: Vec) -> tuple[Vec, Vec]:
    """Return eˣ and eˣ − 1. With x = n·log 2 + r, both follow from 2ⁿ and eʳ − 1."""
    shifted = fma(x, 1 / _LOG_2, _INTEGER_OFFSET + _EXPONENT_BIAS)
    n = shifted - (_INTEGER_OFFSET + _EXPONENT_BIAS)
    r = fma(n, -_LOG_2_TAIL, fma(n, -_LOG_2_HEAD, x))
    power = as_float64(as_uint64(shifted) << _MANTISSA_BITS)
    growth = power * r * evaluate_polynomial(r, _EXPM1)
    under, over = _MIN_EXPONENT - x, x - _MAX_EXPONENT
    return (
        select_positive(under, 0.0, select_positive(over, math.inf, power + growth)),
        select_positive(under, -1.0, select_positive(over, math.inf, (power - 1.0) + growth)),
    )
