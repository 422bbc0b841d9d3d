"""The sums |v|² and v·ξ that every update needs. A step accumulates them for the next one."""

from sgdsweep.arrays import Floats, Singles
from sgdsweep.jit import helper
from sgdsweep.simd import LANES, Vec, fma, load, load_widened, splat, sum_lanes

# Each sum has two accumulators, which alternate so that the additions overlap.
Sums = tuple[Vec, Vec, Vec, Vec]


@helper
def create_sums() -> Sums:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0)


@helper
def accumulate_sums(sums: Sums, v: Vec, xi: Vec) -> Sums:
    norm, other_norm, dot, other_dot = sums
    return other_norm, fma(v, v, norm), other_dot, fma(v, xi, dot)


@helper
def finish_sums(sums: Sums) -> tuple[float, float]:
    return sum_lanes(sums[0] + sums[1]), sum_lanes(sums[2] + sums[3])


@helper
def compute_norm_and_dot(
    v: Floats | Singles, xi: Singles | Floats, width: int
) -> tuple[float, float]:
    sums, i = create_sums(), 0
    while i < width:
        sums = accumulate_sums(sums, load_widened(v, i), load_widened(xi, i))
        i += LANES
    return finish_sums(sums)


@helper
def compute_dot(x: Floats | Singles, y: Floats | Singles, width: int) -> float:
    sums = create_sums()
    for i in range(0, width, LANES):
        sums = accumulate_sums(sums, load_widened(x, i), load_widened(y, i))
    return finish_sums(sums)[1]


@helper
def compute_two_dots(x: Floats, y: Floats, z: Singles, width: int) -> tuple[float, float]:
    """Return x·y and x·z, in one pass."""
    sums, i = create_sums(), 0
    while i < width:
        with_y, other_y, with_z, other_z = sums
        one = load(x, i)
        sums = other_y, fma(one, load(y, i), with_y), other_z, fma(one, load_widened(z, i), with_z)
        i += LANES
    return finish_sums(sums)
