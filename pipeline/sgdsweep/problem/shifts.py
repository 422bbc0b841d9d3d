"""Covariate shift: the kinds of `test_spectrum`, and the problem whose risk is taken on one."""

import functools
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import create_model, model_validator

from sgdsweep.arrays import Floats
from sgdsweep.problem.builders import get_sorted_eigenvalues
from sgdsweep.problem.levels import Levels, bin_levels, merge_equal_eigenvalues
from sgdsweep.problem.problem import Problem, RankedEigenvalues
from sgdsweep.problem.spectra import SYNTHETIC_SPECTRA, Spectrum
from sgdsweep.spec.base import Choice


class Shift(Choice):
    """The covariance of the test distribution. It has the eigenvectors of the training one."""

    is_identity: ClassVar[bool] = False
    is_compact: ClassVar[bool] = False  # whether it has a few distinct eigenvalues at any d


class NoShift(Shift):
    kind = "same"
    is_identity = True
    is_compact = True


class SpectrumShift(Shift, Spectrum):
    """The base of each synthetic spectrum as a test spectrum. It is matched by rank."""

    reverse: bool = False  # whether its largest eigenvalue goes with the smallest training one

    @model_validator(mode="after")
    def _refuse_levels(self) -> Self:
        if self.levels:
            raise ValueError("the levels of grid.spectrum bin both spectra; move the key there")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class has no name that a worker could import."""
        return _unpickle_shift, (self.kind, self.model_dump(exclude_none=True))


_SPECTRUM_SHIFTS: dict[str, Any] = {
    kind.kind: create_model(f"{kind.__name__}Shift", __base__=(kind, SpectrumShift))
    for kind in SYNTHETIC_SPECTRA
}
SHIFTS: tuple[type[Shift], ...] = (NoShift, *_SPECTRUM_SHIFTS.values())


def _unpickle_shift(kind: str, fields: dict[str, Any]) -> Shift:
    return _SPECTRUM_SHIFTS[kind].model_construct(**fields)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4)  # quadratures and frames are cached for each problem object
def shift_problem(problem: Problem, shift: Shift, bin_count: int | None) -> Problem:
    """Return `problem` with its risk taken on `shift`. Raises ValueError if that does not exist.

    `bin_count` is the `levels` of the training spectrum.
    """
    assert isinstance(shift, SpectrumShift)
    values, counts = get_sorted_eigenvalues(shift, problem.d, None)
    values = values / (values @ counts / problem.d if shift.normalize else 1.0)
    distinct = merge_equal_eigenvalues(values, counts, counts)

    def match_ranks(levels: Levels) -> RankedEigenvalues:
        nullity = problem.d - levels.counts.sum()
        size, step = levels.values.size + bool(nullity), -1 if shift.reverse else 1
        values, counts = np.append(levels.values, 0.0), np.append(levels.counts, nullity)
        return RankedEigenvalues(values[:size][::step], np.cumsum(counts[:size][::step]))

    binned = bin_levels(distinct, bin_count, keep_risk=False)
    shifted = apply_test_eigenvalues(problem, match_ranks(distinct))
    if binned is distinct and not problem.unbinned:
        return shifted
    return _bin_shifted_levels(shifted, problem.levels, match_ranks(binned).stops)


def apply_test_eigenvalues(problem: Problem, test: RankedEigenvalues) -> Problem:
    """Return `problem` without binning, with each level split where `test` changes."""
    levels = problem.unbinned or problem.levels
    training_stops = np.cumsum(levels.counts)
    stops = np.union1d(training_stops, test.stops)
    counts = np.diff(stops, prepend=0.0)
    starts, parents = stops - counts, np.searchsorted(training_stops, stops)
    if problem.coordinates is None:  # the signal is spread evenly over each level
        totals = np.append(levels.signal, levels.null_signal)
        signal = totals[parents] * counts / np.bincount(parents, counts)[parents]
    else:
        signal = np.add.reduceat(problem.coordinates**2, starts.astype(np.int64))
    test_values, is_null = test.get_values(starts), parents == levels.values.size
    null_signal, values = float(signal[is_null].sum()), levels.values[parents[~is_null]]
    weights = {"risk": test_values[~is_null] / values / 2}
    null_value = float(test_values[is_null] @ signal[is_null]) / (null_signal or 1.0)
    return replace(
        problem,
        levels=Levels(values, counts[~is_null], signal[~is_null], null_signal, weights),
        test_eigenvalues=RankedEigenvalues(test_values, stops, null_value),
        unbinned=None,
        limit=None,
    )


def _bin_shifted_levels(shifted: Problem, training_bins: Levels, test_stops: Floats) -> Problem:
    """Merge the levels of `shifted` that lie in one bin of each spectrum."""
    exact, test = shifted.levels, shifted.test_eigenvalues
    assert test is not None
    training_stops = np.cumsum(training_bins.counts)
    stops = np.union1d(training_stops, test_stops[test_stops < training_stops[-1]])
    firsts = np.searchsorted(test.stops, [0, *stops[:-1] + 1])
    parents = np.searchsorted(training_stops, stops)
    size = exact.values.size
    counts, signal, traces = (
        np.add.reduceat(each, firsts)
        for each in (exact.counts, exact.signal, exact.counts * test.values[:size])
    )
    totals = np.bincount(parents, signal)[parents]
    signal *= training_bins.signal[parents] / np.where(totals > 0, totals, 1.0)
    values, means = training_bins.values[parents], traces / counts
    return replace(
        shifted,
        levels=Levels(values, counts, signal, exact.null_signal, {"risk": means / values / 2}),
        unbinned=exact,
        test_eigenvalues=test._replace(
            values=np.append(means, test.values[size:]), stops=np.append(stops, test.stops[size:])
        ),
    )


def fix_signal(problem: Problem, coordinates: Floats) -> Problem:
    """Return the shifted `problem` with the fixed signal `coordinates`, of shape `(d,)`."""
    assert problem.test_eigenvalues is not None
    fixed = replace(problem, coordinates=coordinates, has_random_signal=False, unbinned=None)
    return apply_test_eigenvalues(fixed, problem.test_eigenvalues)
