"""One update of a level's second moments, which gives the exact mean of every linear optimizer.

The moments are products of the error v, the velocity p, the average a and the constant target t.
Only their changes are computed, never new values, so that nothing cancels even when ηλ is 1e-15.
"""

from typing import NamedTuple

from sgdsweep import simd
from sgdsweep.arrays import Floats
from sgdsweep.jit import helper, routine
from sgdsweep.methods.cell import StateVectors
from sgdsweep.problem.levels import Levels
from sgdsweep.simd import LANES, Vec, fma, load, splat, store, sum_lanes
from sgdsweep.theory.coefficients import FACTOR, GAP, NOISE_FACTOR, A, B, M

# A block holds LANES levels, as one vector at each of these offsets: the moments, the eigenvalue,
# and the level's count over B.
PT, VT, PP, VP, VV, AT, PA, VA, AA, TT, VALUE, SHARE = (i * LANES for i in range(12))
BLOCK = 12 * LANES
# A moment's change depends only on the moments of the same or a lower rank.
RANKS = {PT: 0, VT: 0, PP: 1, VP: 1, VV: 1, AT: 2, PA: 3, VA: 3, AA: 4}
MIN_NOISE = 1e-270  # added to the noise, so that a noiseless mean never becomes denormal


class Dynamics(NamedTuple):
    """The constants of the recursion."""

    eta: float
    variance: float  # σ²
    excess: float  # κ/B
    weight_decay: float
    has_target: bool
    has_velocity: bool
    has_average: bool
    is_flow: bool  # the Volterra equation instead, with the step size held over each update


def list_moments(vectors: StateVectors) -> list[int]:
    """Return the offsets of the moments that change under a method with these vectors."""
    target, velocity, average = vectors
    is_used = {PT: target and velocity, VT: target, PP: velocity, VP: velocity, VV: True}
    is_used |= {AT: average and target, PA: average and velocity, VA: average, AA: average}
    return [moment for moment in RANKS if is_used[moment]]


def make_initial_state(levels: Levels, batch: float, vectors: StateVectors) -> Floats:
    """Return the blocks of all levels at w = p = w̄ = 0, where v = v̄ = −t."""
    squares, signs = levels.values * levels.signal, {VV: 1, VA: 1, AA: 1, VT: -1, AT: -1}
    fields = {moment: signs.get(moment, 0) * squares for moment in list_moments(vectors)}
    fields |= {TT: squares, VALUE: levels.values, SHARE: levels.counts / batch}
    state: Floats = simd.allocate_aligned(simd.round_up_to_lanes(squares.size) // LANES, BLOCK)
    for offset, values in fields.items():
        state[:, offset : offset + LANES] = simd.pad_to_lanes(values).reshape(-1, LANES)
    return state.reshape(-1)


@helper
def compute_change(
    s: Floats, i: int, value: Vec, noise: Vec, dynamics: Dynamics, coefficients: Floats, out: Floats
) -> None:
    """Write to `out` the change in one update of the block at index `i` of the state `s`.

    `value` is each level's eigenvalue, and `noise` its count·s²/B. With g the gradient, the error
    moves by dv = −c·g − e·p. Under `is_flow` the result is a rate instead.
    """
    eta, gap, decay = dynamics.eta * coefficients[FACTOR], coefficients[GAP], dynamics.weight_decay
    beta, zero = 1 - gap, splat(0.0)
    c, e, h = eta * (coefficients[A] + coefficients[B]), eta * coefficients[B] * beta, value + decay
    vv, noise = load(s, i + VV), noise * coefficients[NOISE_FACTOR]
    excess = dynamics.excess * coefficients[NOISE_FACTOR]
    if dynamics.is_flow:
        store(out, VV, eta * value * fma(eta * value, noise, -2.0 * vv))
        return
    vp = load(s, i + VP) if dynamics.has_velocity else zero
    pp = load(s, i + PP) if dynamics.has_velocity else zero
    gv, gp, gt = h * vv, h * vp, zero
    if dynamics.has_target:
        vt, pt = load(s, i + VT), load(s, i + PT)
        gv, gp, gt = fma(decay, vt, gv), fma(decay, pt, gp), fma(decay, load(s, i + TT), h * vt)
        store(out, VT, fma(-c, gt, -e * pt))
        store(out, PT, fma(-gap, pt, gt))
    gg = fma(h, gv, fma(decay, gt, value * value * fma(excess, vv, noise)))
    dv_v, dv_g, dv_p = fma(-c, gv, -e * vp), fma(-c, gg, -e * gp), fma(-c, gp, -e * pp)
    d_vv, d_vp = fma(2.0, dv_v, fma(-c, dv_g, -e * dv_p)), zero
    store(out, VV, d_vv)
    if dynamics.has_velocity:
        d_vp = fma(-gap, vp, gv) + fma(beta, dv_p, dv_g)
        store(out, VP, d_vp)
        store(out, PP, fma(-gap * (2 - gap), pp, fma(2 * beta, gp, gg)))
    if dynamics.has_average:
        m, va, pa, at = coefficients[M], load(s, i + VA), load(s, i + PA), load(s, i + AT)
        ga, aa = fma(decay, at, h * va), load(s, i + AA)
        dv_a, dp_a = fma(-c, ga, -e * pa), fma(-gap, pa, ga)
        store(out, VA, fma(m, (vv - va) + (d_vv - dv_a), dv_a))
        store(out, PA, fma(m, (vp - pa) + (d_vp - dp_a), dp_a))
        store(out, AA, m * fma(2 * (1 - m), va + dv_a, fma(m, vv + d_vv, (m - 2) * aa)))
        if dynamics.has_target:
            store(out, AT, m * (load(s, i + VT) + load(out, VT) - at))


@routine
def apply_flow_update(
    state: Floats, dynamics: Dynamics, coefficients: Floats, norm: float, scratch: Floats
) -> None:
    """Advance the Volterra system by one update, by the Taylor series of its exponential.

    `norm` is Σ E v², and `scratch` holds the series' current term, one vector for each block.
    """
    eta, coupling = dynamics.eta * coefficients[FACTOR], splat(0.0)
    for i in range(0, state.size, BLOCK):
        value = load(state, i + VALUE)
        coupling = fma(value * value, load(state, i + SHARE), coupling)
    noise_factor = coefficients[NOISE_FACTOR]
    norm_bound = 2 * eta * state[VALUE] + eta * eta * sum_lanes(coupling) * noise_factor
    substeps = int(norm_bound) + 1
    for _ in range(substeps):
        for i in range(0, state.size, BLOCK):
            store(scratch, i // BLOCK * LANES, load(state, i + VV) + MIN_NOISE)
        forcing, order, term_bound = norm + dynamics.variance, 1, 1.0
        while term_bound > 1e-16:
            forcing *= noise_factor
            factor, sums = eta / (substeps * order), splat(0.0)
            for block, i in enumerate(range(0, state.size, BLOCK)):
                value, term = load(state, i + VALUE), load(scratch, block * LANES)
                term = fma(eta * forcing * value, load(state, i + SHARE), -2.0 * term)
                term = factor * value * term
                store(scratch, block * LANES, term)
                store(state, i + VV, load(state, i + VV) + term)
                sums = sums + term
            order, forcing = order + 1, sum_lanes(sums)
            norm, term_bound = norm + forcing, term_bound * norm_bound / (substeps * order)
