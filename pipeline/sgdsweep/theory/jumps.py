"""Advance a mode by many updates at once, while its coefficients are held constant.

A mode has an error v, a velocity p and an average. Its state holds their means and covariances. One
update is an affine map of them plus noise, and a *jump* is a power of that map. The mean field and
the search for an optimal schedule both step by jumps. Every function acts on `LANES` modes at once.
"""

from typing import Final, NamedTuple

from sgdsweep.arrays import Floats
from sgdsweep.jit import helper, routine
from sgdsweep.simd import LANES, Vec, fma, load, select_positive, splat, store, sum_lanes
from sgdsweep.simd_math import compute_exp_and_expm1
from sgdsweep.theory.coefficients import GAP, A, B, M

# Row indices of a state, which has shape `(MOMENT_COUNT, mode_count)`.
MEAN_V: Final = 0
MEAN_AVERAGE: Final = 2
VARIANCE_V: Final = 3
COVARIANCE_V_AVERAGE: Final = 6
VARIANCE_AVERAGE: Final = 8
MOMENT_COUNT: Final = 9
JUMP_ENTRY_COUNT: Final = 16

type Triple = tuple[Vec, Vec, Vec]
type Symmetric = tuple[Vec, Vec, Vec, Vec, Vec, Vec]  # the entries 11, 12, 22, 13, 23 and 33
type Matrix = tuple[Vec, Vec, Vec, Vec, Vec, Vec, Vec]  # 11, 12, 21, 22, 31, 32, 33; the rest is 0


class Jump(NamedTuple):
    """The map x ← matrix·x + shift + noise, on x = (v, p, average)."""

    matrix: Matrix
    shift: Triple
    covariance: Symmetric  # added by gradient noise of variance 1


@helper
def _multiply(m: Matrix, x: Triple) -> Triple:
    return (
        fma(m[0], x[0], m[1] * x[1]),
        fma(m[2], x[0], m[3] * x[1]),
        fma(m[4], x[0], fma(m[5], x[1], m[6] * x[2])),
    )


@helper
def _square(x: Triple) -> Symmetric:
    """Return x·xᵀ."""
    return x[0] * x[0], x[0] * x[1], x[1] * x[1], x[0] * x[2], x[1] * x[2], x[2] * x[2]


@helper
def _map_mean(jump: Jump, mean: Triple) -> Triple:
    x = _multiply(jump.matrix, mean)
    return x[0] + jump.shift[0], x[1] + jump.shift[1], x[2] + jump.shift[2]


@helper
def _map_covariance(jump: Jump, c: Symmetric, noise: Vec) -> Symmetric:
    """Return M·C·Mᵀ, plus the covariance that gradient noise of variance `noise` adds."""
    m, q = jump.matrix, jump.covariance
    x = _multiply(m, (c[0], c[1], c[3]))
    y = _multiply(m, (c[1], c[2], c[4]))
    z = _multiply(m, (c[3], c[4], c[5]))
    first, second = _multiply(m, (x[0], y[0], z[0])), _multiply(m, (x[1], y[1], z[1]))
    third = _multiply(m, (x[2], y[2], z[2]))
    return (
        fma(noise, q[0], first[0]),
        fma(noise, q[1], first[1]),
        fma(noise, q[2], second[1]),
        fma(noise, q[3], first[2]),
        fma(noise, q[4], second[2]),
        fma(noise, q[5], third[2]),
    )


@routine
def _compose(later: Jump, earlier: Jump) -> Jump:
    m = earlier.matrix
    x, y = _multiply(later.matrix, (m[0], m[2], m[4])), _multiply(later.matrix, (m[1], m[3], m[5]))
    matrix = x[0], y[0], x[1], y[1], x[2], y[2], later.matrix[6] * m[6]
    covariance = _map_covariance(later, earlier.covariance, splat(1.0))
    return Jump(matrix, _map_mean(later, earlier.shift), covariance)


@helper
def make_jump(
    curvature: Vec,
    offset: Vec,
    step: Vec,
    decay: Vec,
    target: Vec,
    coefficients: Floats,
    update_count: int,
) -> Jump:
    """Return the linear map of `update_count` equal updates on one mode's mean and covariance.

    The mean gradient is curvature·v + offset, and the learning rate is `step`. Each update also
    multiplies the iterate v + target by 1 − decay. `coefficients` is a row of a
    `CoefficientTable`: 1 − β, a, b and the average's weight. Below, `vv` and `vp` are the factors
    on v and on the velocity p in the new v.
    """
    beta, b, average_weight = 1 - coefficients[GAP], coefficients[B], coefficients[M]
    gain = step * -(coefficients[A] + b)  # of the gradient, in the change of v
    vv, vp = fma(gain, curvature, 1.0 - decay), step * (-b * beta)
    shift = fma(gain, offset, -1.0 * decay * target)
    averaged = average_weight * vv, average_weight * vp, splat(1 - average_weight)
    update = Jump(
        (vv, vp, curvature, splat(beta)) + averaged,  # noqa: RUF005
        (shift, offset, average_weight * shift),
        _square((gain, splat(1.0), average_weight * gain)),
    )
    jump, bit = update, 1
    while 2 * bit <= update_count:
        bit *= 2
    while bit > 1:  # exponentiation by squaring, from the highest bit of `update_count` down
        jump, bit = _compose(jump, jump), bit // 2
        if update_count & bit:
            jump = _compose(update, jump)
    return jump


@helper
def _load_six(rows: Floats, row: int, column: int) -> Symmetric:
    first = load(rows[row], column), load(rows[row + 1], column), load(rows[row + 2], column)
    last = load(rows[row + 3], column), load(rows[row + 4], column), load(rows[row + 5], column)
    return first + last


@helper
def apply_jump(jump: Jump, noise: Vec, state: Floats, column: int, out: Floats) -> None:
    """Write to `out` the state after `jump`, under gradient noise of variance `noise`."""
    means = _map_mean(jump, _load_six(state, MEAN_V, column)[:3])
    covariances = _map_covariance(jump, _load_six(state, VARIANCE_V, column), noise)
    for row, value in enumerate(means + covariances):
        store(out[row], column, value)


@helper
def _multiply_transposed(m: Matrix, x: Triple) -> Triple:
    return (
        fma(m[0], x[0], fma(m[2], x[1], m[4] * x[2])),
        fma(m[1], x[0], fma(m[3], x[1], m[5] * x[2])),
        m[6] * x[2],
    )


@helper
def apply_transposed_jump(jump: Jump, adjoint: Floats, column: int) -> None:
    """Replace the function l·E x + E xᵀQx of the state after `jump` by that of the state before.

    `adjoint` holds l in the rows of the means, and Q in those of the covariances.
    """
    m, s = jump.matrix, jump.shift
    linear, q = _load_six(adjoint, MEAN_V, column), _load_six(adjoint, VARIANCE_V, column)
    x = _multiply_transposed(m, (q[0], q[1], q[3]))
    y = _multiply_transposed(m, (q[1], q[2], q[4]))
    z = _multiply_transposed(m, (q[3], q[4], q[5]))
    means = _multiply_transposed(m, linear[:3])
    for row in range(3):
        shifted = fma(x[row], s[0], fma(y[row], s[1], z[row] * s[2]))
        store(adjoint[row], column, fma(shifted, 2.0, means[row]))
        for other, value in enumerate(_multiply_transposed(m, (x[row], y[row], z[row]))):
            if other <= row:
                store(adjoint[VARIANCE_V + row * (row + 1) // 2 + other], column, value)


@helper
def weigh_covariance(adjoint: Floats, column: int, c: Symmetric) -> Vec:
    """Return the trace of Q·C, for the Q of `adjoint`."""
    q = _load_six(adjoint, VARIANCE_V, column)
    diagonal = fma(q[0], c[0], fma(q[2], c[2], q[5] * c[5]))
    return fma(fma(q[1], c[1], fma(q[3], c[3], q[4] * c[4])), 2.0, diagonal)


@routine
def weigh_state(adjoint: Floats, state: Floats) -> float:
    """Return the function that `adjoint` stands for, summed over the modes of `state`."""
    total = splat(0.0)
    for i in range(0, state.shape[1], LANES):
        linear, mean = _load_six(adjoint, MEAN_V, i), _load_six(state, MEAN_V, i)[:3]
        total = total + fma(linear[0], mean[0], fma(linear[1], mean[1], linear[2] * mean[2]))
        total = total + weigh_covariance(adjoint, i, _square(mean))
        total = total + weigh_covariance(adjoint, i, _load_six(state, VARIANCE_V, i))
    return float(sum_lanes(total))


@helper
def store_jump(jump: Jump, rows: Floats, column: int) -> None:
    """Write `jump` to the first `JUMP_ENTRY_COUNT` rows."""
    for row, value in enumerate(jump.matrix + jump.shift + jump.covariance):
        store(rows[row], column, value)


@helper
def load_jump(rows: Floats, column: int) -> Jump:
    """Return the jump that `store_jump` wrote."""
    first, second = _load_six(rows, 0, column), _load_six(rows, 6, column)
    return Jump(first + second[:1], second[1:4], _load_six(rows, 10, column))


@helper
def load_square(state: Floats, column: int) -> Vec:
    """Return E v² of the modes from `column` on."""
    mean = load(state[MEAN_V], column)
    return fma(mean, mean, load(state[VARIANCE_V], column))


@routine
def sum_squares(state: Floats) -> tuple[float, float]:
    """Return Σ E v² of the iterate, and of the average."""
    iterate = average = splat(0.0)
    for column in range(0, state.shape[1], LANES):
        mean = load(state[MEAN_AVERAGE], column)
        iterate = iterate + load_square(state, column)
        average = average + fma(mean, mean, load(state[VARIANCE_AVERAGE], column))
    return sum_lanes(iterate), sum_lanes(average)


@helper
def copy_array(source: Floats, out: Floats) -> None:
    """Copy a contiguous array. Slice assignment would allocate, which kernels cannot do."""
    for index in range(0, out.size, LANES):
        store(out, index, load(source, index))


@helper
def compute_end_weight(rate: Vec, length: int) -> Vec:
    """Return the weight of a jump's end, against its start, in a coefficient that varies linearly.

    It is ½ for a slow mode, and tends to 1 as the mode's decay `rate` for each update grows.
    """
    x = rate * float(length)
    weight = select_positive(x - 1e-3, -1.0 / compute_exp_and_expm1(0.0 - x)[1] - 1.0 / x, 0.5)
    return weight * ((length - 1) / length)


@helper
def estimate_decay_rate(curvature: Vec, step: Vec, coefficients: Floats) -> Vec:
    """Return the approximate decay rate of v² for each update, at most that of the velocity."""
    gap = coefficients[GAP]
    rate = curvature * step * (2 * (coefficients[A] + coefficients[B] / (gap + 1e-15)))
    return select_positive(rate - gap, gap, rate)
