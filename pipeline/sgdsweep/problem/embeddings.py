"""The kinds of embedding: the data lie in V dimensions, of which the model sees d features.

The part of the signal that the features cannot express adds a constant to the risk, and enters the
gradient as label noise does. So each embedding is an ordinary Gaussian problem plus that constant.
"""

from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from sgdsweep.problem.ambient import AmbientSpace
from sgdsweep.problem.equivalent import compute_equivalent_modes
from sgdsweep.problem.levels import EmbeddedModes, Levels
from sgdsweep.problem.random_features import SVD_RANGE, compute_random_feature_modes
from sgdsweep.spec.base import AcceptsWholeFloat, Choice

_DEFAULT_RATIO = 4.0
_DRAW_SECONDS, _GRAM_SECONDS, _EIGH_SECONDS, _EQUIVALENT_SECONDS = 2.5e-8, 2.5e-11, 1.5e-10, 0.06
MAX_MATRIX_ENTRIES = 3 * 10**8  # of a random-feature matrix, which then takes 2.4 GB


class Embedding(Choice):
    """A map from the ambient space to the d features. Add a subclass to `EMBEDDINGS`.

    Example:
        >>> Truncated(ratio=3.0).get_ambient_size(d=100)
        300
    """

    is_costly: ClassVar[bool] = False  # whether it is built once, in a task of its own

    def get_ambient_size(self, d: int) -> int:
        """Return V, the dimension of the data."""
        return d

    def compute_modes(self, ambient: AmbientSpace, d: int, seed: int) -> list[EmbeddedModes]:
        """Return the modes of the `d` features for each signal of `ambient`."""
        raise NotImplementedError

    def validate_spectrum(self, spectrum: Levels, d: int) -> None:
        """Raise ValueError if a costly embedding does not exist for the ambient `spectrum`."""
        if (rank := spectrum.counts.sum()) <= d:
            raise ValueError(
                f"the embedding needs more than d positive eigenvalues, and has {rank:,.0f}; "
                "raise ratio"
            )

    def estimate_seconds(self, d: int) -> float:
        """Return the approximate time that `compute_modes` takes, if it is costly."""
        return 0.0

    def estimate_peak_bytes(self, d: int) -> float:
        return 0.0


class NoEmbedding(Embedding):
    kind = "none"


class _AmbientEmbedding(Embedding):
    ratio: Annotated[float, Field(gt=1, le=1e9)] | None = None
    ambient: Annotated[int, Field(ge=2, le=10**12), AcceptsWholeFloat] | None = None

    @model_validator(mode="after")
    def _check_size_keys(self) -> Self:
        if self.ratio and self.ambient:
            raise ValueError("ratio and ambient are both given; keep one")
        if not self.ambient and not self.ratio:
            vars(self)["ratio"] = _DEFAULT_RATIO
        return self

    def get_ambient_size(self, d: int) -> int:
        return self.ambient or round((self.ratio or _DEFAULT_RATIO) * d)


class Truncated(_AmbientEmbedding):
    """The features are the top d coordinates."""

    kind = "truncated"

    def compute_modes(self, ambient: AmbientSpace, d: int, seed: int) -> list[EmbeddedModes]:
        modes = []
        for values, coordinates in ambient.expand_levels():
            targets, counts = values * coordinates**2, np.ones(values[:d].size)
            modes.append(EmbeddedModes(values[:d], counts, targets[:d], targets[d:].sum() / 2))
        return modes


class RandomFeatures(_AmbientEmbedding):
    """The features are Wᵀx, for one V × d matrix of independent N(0, 1/d) entries."""

    kind = "random_features"
    is_costly = True
    draw: Annotated[int, Field(ge=0, lt=2**63), AcceptsWholeFloat] = 0

    def compute_modes(self, ambient: AmbientSpace, d: int, seed: int) -> list[EmbeddedModes]:
        expanded = ambient.expand_levels()
        values, targets = expanded[0][0], [np.sqrt(values) * c for values, c in expanded]
        return compute_random_feature_modes(values, targets, d, [seed, ambient.size, self.draw])

    def validate_spectrum(self, spectrum: Levels, d: int) -> None:
        super().validate_spectrum(spectrum, d)
        smallest = spectrum.values[np.searchsorted(np.cumsum(spectrum.counts), d + 1)]
        if spectrum.values[0] > SVD_RANGE * smallest:
            raise ValueError(
                'the top d eigenvalues span over 20 decades; use the embedding "equivalent"'
            )

    def estimate_seconds(self, d: int) -> float:
        entries = self.get_ambient_size(d) * d
        return entries * (_DRAW_SECONDS + _GRAM_SECONDS * d) + _EIGH_SECONDS * d**3

    def estimate_peak_bytes(self, d: int) -> float:
        return 8 * d * (self.get_ambient_size(d) + 5 * d)


class Equivalent(_AmbientEmbedding):
    """The deterministic equivalent of random features, which needs no matrix."""

    kind = "equivalent"
    is_costly = True

    def compute_modes(self, ambient: AmbientSpace, d: int, seed: int) -> list[EmbeddedModes]:
        levels = ambient.build_levels()
        return compute_equivalent_modes(levels, d, lists_every_mode=not ambient.spectrum.levels)

    def estimate_seconds(self, d: int) -> float:
        return _EQUIVALENT_SECONDS


EMBEDDINGS = (NoEmbedding, Truncated, RandomFeatures, Equivalent)
