"""A cell's coefficients as piecewise polynomials in k, for compiled code to evaluate."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebval

from sgdsweep.arrays import Floats
from sgdsweep.jit import routine
from sgdsweep.methods.cell import Method
from sgdsweep.methods.optimizers import Optimizer
from sgdsweep.methods.schedules import Schedule
from sgdsweep.simd import LANES, fma, load, splat, store

# The lanes of an update's coefficients: the schedule's factor, 1 − β, a, b and m as in
# docs/theory.md, and the cell's batch size over that of this update.
FACTOR, GAP, A, B, M, NOISE_FACTOR = range(6)
# Powers of k are then exact to rounding on every panel.
_TERM_COUNT, _PANEL_RATIO = 14, 1.3
# A user's coefficients are compared with their polynomials at this many updates of each panel.
_CHECKED_UPDATES, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 20_000, 1e-9, 4e-15
MAX_KINKS = 20_000
_MIN_PANEL_LENGTH = 16  # before a kink, since a stride reads half an update beyond its end


class CoefficientTable(NamedTuple):
    """Chebyshev series on consecutive panels of updates."""

    starts: Floats  # the first update of each panel
    spans: Floats  # the length over which its polynomials hold
    kinks: Floats  # the first update of each smooth segment after the first, then the horizon
    chebyshev: Floats  # panel × term × lane


def compute_coefficients(method: Method, schedule: Schedule, horizon: int, k: Floats) -> Floats:
    """Return the coefficients of the updates `k`, with shape `(*k.shape, LANES)`."""
    lanes, optimizer = np.zeros((*k.shape, LANES)), method.compute_coefficients(k)
    lanes[..., FACTOR] = schedule.compute_factors(k, horizon)
    lanes[..., NOISE_FACTOR] = 1 / schedule.compute_batch_factors(k)
    lanes[..., M] = method.average.compute_weight(k, horizon)
    lanes[..., GAP], lanes[..., A], lanes[..., B] = optimizer.gap, optimizer.a, optimizer.b
    return lanes


@functools.lru_cache(maxsize=8)
def tabulate_coefficients(method: Method, schedule: Schedule, horizon: int) -> CoefficientTable:
    """Return the table of `compute_coefficients` for all updates below `horizon`."""
    evaluate = functools.partial(compute_coefficients, method, schedule, horizon)
    averaging = method.average.get_start_update(horizon)
    kinks = [*schedule.get_kinks(horizon), averaging, horizon]
    kinks += _find_optimizer_kinks(method.optimizer, method.d, horizon) or []
    origins = 0, averaging, schedule.get_warmup_end(horizon)
    table = _make_panels(np.unique(np.clip(kinks, 0, horizon)), origins)
    is_constant = (schedule.is_constant and not method.varies) or not table.spans.any()
    terms = 1 if is_constant else _TERM_COUNT
    return table._replace(chebyshev=_fit_polynomials(table.starts, table.spans, terms, evaluate))


def _make_panels(kinks: Floats, origins: Sequence[int]) -> CoefficientTable:
    """Return panels that grow with the distance from `origins`, where a term like 1/k may start."""
    horizon = kinks[-1]
    offsets = np.floor(_PANEL_RATIO ** np.arange(np.log(horizon + 1) / np.log(_PANEL_RATIO)))
    edges = np.concatenate([[0], kinks, *(origin + offsets for origin in origins)])
    edges = np.unique(edges.clip(0, horizon))
    next_kink = kinks[np.searchsorted(kinks, edges)]
    min_lengths = np.minimum(edges / 20, _MIN_PANEL_LENGTH)
    edges = edges[(edges == next_kink) | (next_kink - edges > min_lengths)]
    starts, spans = edges[:-1], np.diff(edges) - np.isin(edges[1:], kinks)
    return CoefficientTable(starts, spans, kinks[kinks > 0].astype(float), np.empty(0))


def _fit_polynomials(
    starts: Floats, spans: Floats, terms: int, evaluate: Callable[[Floats], Floats]
) -> Floats:
    angles = np.pi * (np.arange(terms) + 0.5) / terms
    samples = evaluate(starts[:, None] + spans[:, None] * (1 + np.cos(angles)) / 2)
    transform = np.cos(np.outer(np.arange(terms), angles)) * (2 / terms)
    # Relative to one value, so that a constant comes out exactly.
    chebyshev = np.einsum("tn,pnl->ptl", transform, samples - samples[:, :1])
    chebyshev[:, 0] = chebyshev[:, 0] / 2 + samples[:, 0]
    return np.ascontiguousarray(chebyshev)


def is_tabulable(method: Method, horizon: int) -> bool:
    """Return whether the optimizer's coefficients have fewer than `MAX_KINKS` kinks."""
    return _find_optimizer_kinks(method.optimizer, method.d, horizon) is not None


@functools.lru_cache(maxsize=32)
def _find_optimizer_kinks(optimizer: Optimizer, d: int, horizon: int) -> list[int] | None:
    """Return the updates between which polynomials match the optimizer's coefficients.

    Inaccurate intervals are halved. Return None if that takes over `MAX_KINKS` kinks.
    """
    if optimizer.is_smooth or optimizer.is_constant:
        return []

    def evaluate(k: Floats) -> Floats:
        return np.stack(optimizer.compute_coefficients(k, 0.0, d)[1:], axis=-1)

    @functools.cache
    def is_accurate(start: float, span: float) -> bool:
        (series,) = _fit_polynomials(np.array([start]), np.array([span]), _TERM_COUNT, evaluate)
        spread = np.linspace(0, span, min(_CHECKED_UPDATES, int(span) + 1)).round()
        offsets = np.append(spread, np.arange(_CHECKED_UPDATES if span >= _CHECKED_UPDATES else 0))
        expected = evaluate(start + offsets.astype(float))
        error = np.abs(chebval(2 * offsets / max(span, 1) - 1, series).T - expected)
        permitted = _RELATIVE_TOLERANCE * np.abs(expected).max(axis=0) + _ABSOLUTE_TOLERANCE
        return bool((error <= permitted).all())

    kinks = {horizon}
    while len(kinks) < MAX_KINKS:
        table = _make_panels(np.array(sorted(kinks)), [0])
        panels = zip(table.starts.tolist(), table.spans.tolist(), strict=True)
        inaccurate = [(start, span) for start, span in panels if not is_accurate(start, span)]
        if not inaccurate:
            return sorted(kinks)
        for start, span in inaccurate:
            kinks |= {min(int(start + part), horizon) for part in (0, (span + 1) // 2, span + 1)}
    return None


@routine
def evaluate_coefficients(table: CoefficientTable, panel: int, k: float, out: Floats) -> int:
    """Write the coefficients at `k` to `out`, and return its panel, which is `panel` or later."""
    while panel + 1 < table.starts.size and table.starts[panel + 1] <= k:
        panel += 1
    x = 2 * (k - table.starts[panel]) / max(table.spans[panel], 1.0) - 1
    terms = table.chebyshev.shape[1]
    later = latest = splat(0.0)
    for term in range(terms - 1, 0, -1):  # Clenshaw's recurrence
        coefficient = load(table.chebyshev, (panel * terms + term) * LANES)
        later, latest = fma(2 * x, later, coefficient - latest), later
    store(out, 0, fma(x, later, load(table.chebyshev, panel * terms * LANES) - latest))
    return panel
