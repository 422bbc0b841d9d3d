"""Limiting spectral laws, as quadratures."""

from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats


class Law(NamedTuple):
    """The eigenvalue distribution as d → ∞."""

    nodes: Floats
    masses: Floats
    edge: float  # the lower end of the positive support
    edge_integral: float  # ∫ λ²/(λ − edge) dμ
    leading: Floats  # limits of the largest eigenvalues; all later ones tend to the last

    def normalize_mean(self) -> Law:
        """Return the law scaled to the mean 1."""
        mean = float(self.nodes @ self.masses)
        edge, integral = self.edge / mean, self.edge_integral / mean
        return Law(self.nodes / mean, self.masses, edge, integral, self.leading / mean)


def build_atomic_law(values: Floats, masses: Floats) -> Law:
    return Law(values, masses, float(values[values > 0].min()), np.inf, values.max(keepdims=True))


def build_graded_quadrature(halvings: int) -> tuple[Floats, Floats]:
    """Return Gauss–Legendre nodes and weights on (0, 1), in panels that halve towards 0.

    Small eigenvalues determine the curves at late times, so they need the finest panels.
    """
    nodes, weights = np.polynomial.legendre.leggauss(28)
    edges = np.append(0.0, 0.5 ** np.arange(halvings, -1, -1))
    widths = np.diff(edges)[:, None]
    return (edges[:-1, None] + widths * (nodes + 1) / 2).ravel(), (widths * weights / 2).ravel()
