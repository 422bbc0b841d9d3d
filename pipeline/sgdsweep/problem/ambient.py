"""The space of V dimensions in which the data of an embedding lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.builders import build_problem
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.signals import FlatSignal, PowerLawSignal, Signal
from sgdsweep.problem.sources import InputData
from sgdsweep.problem.spectra import PowerLaw, Spectrum

_SUMMED_TERM_COUNT = 10**4  # of a power law; the rest are an integral, accurate to 1e-8
_TAIL_PANEL_COUNT = 5000


class AmbientSpace(NamedTuple):
    """A spectrum in V dimensions, with the signals that an embedding of it is computed for."""

    spectrum: Spectrum
    source: InputData | None
    size: int  # V
    signals: Sequence[Signal]

    def build_problem(self, signal: Signal) -> Problem:
        """Return the problem in all V dimensions, without binning."""
        unbinned = self.spectrum.model_copy(update={"levels": None})
        return build_problem(unbinned, signal, self.size, self.source)

    def expand_levels(self) -> list[tuple[Floats, Floats]]:
        """Return the positive eigenvalues, largest first, with each signal's coordinates."""
        return [self.build_problem(signal).expand_levels() for signal in self.signals]

    def build_levels(self) -> list[Levels]:
        """Return each signal's levels. For a long power law they are a quadrature."""
        is_smooth = all(isinstance(signal, FlatSignal | PowerLawSignal) for signal in self.signals)
        alpha = self.spectrum.alpha if isinstance(self.spectrum, PowerLaw) else 0.0
        if is_smooth and alpha > 0 and self.size > 2 * _SUMMED_TERM_COUNT:
            return [self._integrate_power_law(alpha, signal) for signal in self.signals]
        return [self.build_problem(signal).levels for signal in self.signals]

    def _integrate_power_law(self, alpha: float, signal: Signal) -> Levels:
        """The tail takes two-point Gauss rules in the logarithm of the rank."""
        limits = np.log([_SUMMED_TERM_COUNT + 0.5, self.size + 0.5])
        edges = np.linspace(limits[0], limits[1], _TAIL_PANEL_COUNT + 1)
        half_width = (edges[1] - edges[0]) / 2
        tail = np.exp(edges[:-1, None] + half_width * (1 + np.array([-1, 1]) / np.sqrt(3))).ravel()
        ranks = np.append(np.arange(1.0, _SUMMED_TERM_COUNT + 1), tail)
        counts, values = np.append(np.ones(_SUMMED_TERM_COUNT), half_width * tail), ranks**-alpha
        if values[-1] < 1e-100:
            raise ValueError("positive eigenvalues must lie between 1e-100 and 1e40; lower alpha")
        values *= self.size / (values @ counts) if self.spectrum.normalize else 1.0
        beta = signal.beta if isinstance(signal, PowerLawSignal) else None
        squares = 1 / self.size if beta is None else ranks ** (-2 * beta)
        return Levels(values, counts, counts * squares, 0.0)
