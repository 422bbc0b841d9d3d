"""Curves of the order parameters of a matrix model, on any spectrum and under any schedule."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.theory.order_parameters import chebyshev
from sgdsweep_jax.driver import DIVERGENCE_FACTOR
from sgdsweep_jax.observables import Observable
from sgdsweep_jax.order_parameters import OrderParameterSystem, Start

BINS_PER_DECADE = 16
_MAX_STEP_COUNT = 30_000
_MAX_EXACT_LEVELS, _MAX_BINS = 32, 256


class Curves(NamedTuple):
    """A solution. It is +inf from the update at which the risk diverges."""

    updates: Ints  # the end of each of the solver's steps, which include the requested updates
    risks: Floats  # at `updates`: the mean over the starts
    observables: dict[str, Floats]  # by name, with shape (start, requested update, ...)


def group_rows(eigenvalues: Floats, bins_per_decade: int = BINS_PER_DECADE) -> list[Ints]:
    """Return the indices in each level of equal `eigenvalues` or, if they are many, in each bin."""
    labels = eigenvalues
    if np.unique(eigenvalues).size > _MAX_EXACT_LEVELS:
        is_positive = eigenvalues > 0
        depths = np.log10(eigenvalues.max() / eigenvalues[is_positive])
        labels = np.full(eigenvalues.size, -1.0)
        labels[is_positive] = np.floor(depths * min(bins_per_decade, _MAX_BINS / depths.max()))
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def solve_order_parameters(
    starts: Sequence[Start],
    compute_coefficients: Callable[[Floats], Floats],
    updates: Sequence[int],
    *,
    kinks: Sequence[int] = (),
    observables: Mapping[str, Observable] | None = None,
    tolerance: float = chebyshev.TOLERANCE,
) -> Curves | None:
    """Solve the mean field of SGD from each of `starts`, up to the last of `updates`.

    Args:
        starts: The initial conditions.
        compute_coefficients: Returns a row of the step size, the batch size and the weight decay,
            for each of an array of updates.
        updates: Nondecreasing update counts, at which `observables` are taken.
        kinks: The updates at which the coefficients stop being smooth.
        observables: Functions of the overlaps, by name.
        tolerance: See `solve_recursion`.

    Returns:
        The solution, or None if it oscillates so that it takes too many steps.
    """
    with jax.enable_x64(), np.errstate(all="ignore"):
        system = OrderParameterSystem(starts)
        observed = {}
        for name, observable in (observables or {}).items():
            start_count, *shape = system.observe(system.initial_state, observable).shape
            observed[name] = np.full((start_count, len(updates), *shape), np.inf)

        def evaluate(state: Floats, coefficients: Floats) -> chebyshev.Evaluation:
            raise_if_cancelled()
            return chebyshev.Evaluation(*system.evaluate(state, coefficients))

        recursion = chebyshev.Recursion(evaluate, compute_coefficients, kinks)
        solution = chebyshev.solve_recursion(recursion, system.initial_state, updates, tolerance)
        risks, requested = dict[int, float](), np.asarray(updates)
        for update, state, risk in solution:
            if not risk <= DIVERGENCE_FACTOR * max(risks.get(0, risk), 1e-6):
                risks |= dict.fromkeys([update, *requested[requested > update].tolist()], math.inf)
                break
            risks[update] = risk
            if len(risks) > _MAX_STEP_COUNT + len(updates) + 10 * len(kinks):
                return None
            if observables and (is_requested := requested == update).any():
                for name, observable in observables.items():
                    observed[name][:, is_requested] = system.observe(state, observable)[:, None]
    return Curves(np.array(list(risks)), np.array(list(risks.values())), observed)
