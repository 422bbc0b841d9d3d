"""The kinds of signal w*, in the eigenbasis with the largest eigenvalue first."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from sgdsweep.arrays import Floats
from sgdsweep.spec.base import Choice, VectorOrMatrix
lazy from sgdsweep.problem.sources import InputData


class Signal(Choice):
    """The true weights w*. Add a subclass to `SIGNALS`.

    Example:
        >>> PowerLawSignal(beta=1.0).compute_coordinates(d=2, source=None).tolist()
        [1.0, 0.5]
    """

    sets_sigma: ClassVar[bool] = False  # whether the labels are a table's own, which fixes σ

    def compute_coordinates(self, d: int, source: InputData | None) -> Floats | None:
        """Return the coordinates cᵢ with shape `(d,)`, or None if each has mean square 1/d.

        A signal that gives the teacher W* of a matrix model returns that, with shape `(d, M)`.
        `source` holds the numbers of a spectrum from a file or an array. Raises ValueError if the
        signal does not exist for it.
        """
        return None

    def count_columns(self, source: InputData | None) -> int | None:
        """Return the M of `compute_coordinates` without building it, or None for a vector."""
        return None


class FlatSignal(Signal):
    kind = "flat"


class RandomSignal(Signal):
    kind = "random"


class PowerLawSignal(Signal):
    kind = "power_law"
    beta: Annotated[float, Field(ge=-6, le=12)]

    def compute_coordinates(self, d: int, source: InputData | None) -> Floats:
        return np.arange(1.0, d + 1) ** -self.beta


class FileSignal(Signal):
    kind = "file"

    def compute_coordinates(self, d: int, source: InputData | None) -> Floats:
        if source is None or source.signal is None:
            raise ValueError('signal "file" needs a second column in the file, or signal_column')
        return source.signal[:d]


class FittedSignal(FileSignal):
    kind = "fitted"
    sets_sigma = True

    def compute_coordinates(self, d: int, source: InputData | None) -> Floats:
        """Return the least-squares fit of each target; 0 for a target of text classes."""
        has_fit = source and source.signal is not None
        return super().compute_coordinates(d, source).reshape(d, -1) if has_fit else np.zeros(d)

    def count_columns(self, source: InputData | None) -> int | None:
        return source.signal[0].size if source and source.signal is not None else None


class ArraySignal(Signal):
    """Ordered by falling eigenvalue, or as an array spectrum of the same length is ordered."""

    kind = "array"
    accepts_bare_array = True
    values: VectorOrMatrix

    def count_columns(self, source: InputData | None) -> int | None:
        return len(self.values[0]) if isinstance(self.values[0], list) else None

    def compute_coordinates(self, d: int, source: InputData | None) -> Floats:
        values = np.array(self.values)
        if len(values) < d:
            raise ValueError(f"signal {self.label!r} has only {len(values):,} values; give more")
        return (source.sort_rows(values) if source else values)[:d]


SIGNALS = (FlatSignal, RandomSignal, PowerLawSignal, ArraySignal, FileSignal, FittedSignal)
