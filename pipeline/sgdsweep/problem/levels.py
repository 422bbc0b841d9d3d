"""A spectrum as distinct eigenvalues, each with its multiplicity and its share of the signal."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Levels:
    """The positive eigenvalues, largest first. Quadratures have the same form.

    Modes form one level if they have the same eigenvalue and the same `weights`.
    """

    values: Floats
    counts: Floats  # the multiplicities
    signal: Floats  # Σ E cᵢ² over each level, for the coordinates cᵢ of w*
    null_signal: float  # the same sum over the null space, which no update changes
    # Each level's coefficient of v² in the observables for which `values` does not determine it.
    weights: Mapping[str, Floats] = frozendict()

    @property
    def risk_weights(self) -> Floats:
        """Each level's coefficient of v² in the risk."""
        return self.weights["risk"] if "risk" in self.weights else np.full(self.values.size, 0.5)

    def sort_descending(self) -> Levels:
        """Return the same levels with the largest value first."""
        order = np.argsort(-self.values, kind="stable")
        weights = {name: each[order] for name, each in self.weights.items()}
        columns = self.values[order], self.counts[order], self.signal[order]
        return Levels(*columns, self.null_signal, weights)

    @functools.cached_property
    def trace(self) -> float:
        return float(np.sum(self.values * self.counts))


class Eigenvectors(NamedTuple):
    """Eigenvectors in the native coordinates. Signals share `vectors`, but not `signs`."""

    vectors: Floats  # as columns
    signs: Floats | float = 1.0


class EmbeddedModes(NamedTuple):
    """The spectrum of an embedding's features, and one signal along its eigenvectors."""

    values: Floats  # largest first
    counts: Floats
    targets: Floats  # Σ λc² of each value
    approximation_error: float  # ½ Σ λc² of what the features cannot express
    eigenvectors: Eigenvectors | None = None  # signed so that the signal is positive along them
    refined: EmbeddedModes | None = None  # a finer version, if the values discretize a density
    error_bound: float = 0.0  # the relative error of a mean risk, even with `refined`

    def to_levels(self) -> Levels:
        return merge_equal_eigenvalues(self.values, self.counts, self.targets / self.values)


def _find_run_starts(keys: Floats | Ints) -> Ints:
    return np.flatnonzero(np.diff(keys, prepend=np.nan))


def merge_equal_eigenvalues(values: Floats, counts: Floats, signal: Floats) -> Levels:
    """Return the levels of `values`, which are sorted with the largest first."""
    rank = int(np.count_nonzero(values))
    starts = _find_run_starts(values[:rank])
    counts, squares = (np.add.reduceat(each[:rank], starts) for each in (counts, signal))
    return Levels(values[starts], counts, squares, float(signal[rank:].sum()))


def bin_levels(levels: Levels, bin_count: int | None, *, keep_risk: bool) -> Levels:
    """Merge the levels in each logarithmic bin into their mean, or return `levels` if they fit.

    With `keep_risk`, each bin keeps its Σλc². Otherwise it keeps Σc², as a random signal needs.
    """
    if bin_count and bin_count > 1 and levels.null_signal > 0:
        bin_count -= 1  # the null space is a level too
    if not bin_count or levels.values.size <= bin_count:
        return levels
    logs = np.log(levels.values[0] / levels.values)
    bins = np.minimum((logs * (bin_count / logs[-1])).astype(np.int64), bin_count - 1)
    starts = _find_run_starts(bins)
    counts = np.add.reduceat(levels.counts, starts)
    values = np.add.reduceat(levels.counts * levels.values, starts) / counts
    if keep_risk:
        signal = np.add.reduceat(levels.signal * levels.values, starts) / values
    else:
        signal = np.add.reduceat(levels.signal, starts)
    return Levels(values, counts, signal, levels.null_signal)


def compress_with_weights(levels: Levels, compress: Callable[[Levels], Levels]) -> Levels:
    """Apply `compress`, which ignores `Levels.weights`, so that the weighted sums are kept too.

    Each level is divided into fractions: one for each weight, in proportion to it, and the rest.
    All fractions for one weight then have the same coefficient, so they are compressed together.
    """
    if not levels.weights:
        return compress(levels)
    # The rest keeps a share of each level, so that it does not cancel.
    scales = {n: (len(levels.weights) + 1) * (w.max() or 1.0) for n, w in levels.weights.items()}
    shares = [levels.weights[name] / scale for name, scale in scales.items()]
    parts = []
    for name, share in zip([*scales, None], [*shares, 1 - np.sum(shares, axis=0)], strict=True):
        if (is_kept := share > 0).any():
            columns = levels.values, share * levels.counts, share * levels.signal
            part = compress(merge_equal_eigenvalues(*(column[is_kept] for column in columns)))
            weights = [np.full(part.values.size, scales[n] * (n == name)) for n in scales]
            parts.append([part.values, part.counts, part.signal, *weights])
    values, counts, signal, *weights = np.hstack(parts)
    named = dict(zip(scales, weights, strict=True))
    compressed = Levels(values, counts, signal, levels.null_signal, named).sort_descending()
    return compressed if values.size < levels.values.size else levels


def merge_repeated_values(levels: Levels) -> Levels:
    """Return fewer levels with the same mean curves, if many of `levels` have equal values."""
    merged = compress_with_weights(
        levels, lambda part: merge_equal_eigenvalues(part.values, part.counts, part.signal)
    )
    is_smaller = merged.values.size < levels.values.size
    return replace(merged, null_signal=levels.null_signal) if is_smaller else levels
