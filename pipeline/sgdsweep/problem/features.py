"""The kinds of feature law: x = √λ ∘ z for z with unit covariance, plus a mixture's mean."""

import math
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sgdsweep.arrays import Floats, Ints
from sgdsweep.spec.base import AcceptsWholeFloat, Choice, Lowercased, Positive

MAX_MIXTURE_CLASSES = 256


class Features(Choice):
    draw_nanoseconds: ClassVar[float] = 0.0  # for each coordinate of a sample; 0 if none is drawn
    # What an engine or a predictor has to list in `supported_parameters`, beside "features".
    custom_parameters: ClassVar[frozenset[str]] = frozenset()

    @property
    def kappa(self) -> float:
        """m₄ − 2, for the fourth moment m₄ of z, or NaN if that is infinite."""
        return 1.0


class Gaussian(Features):
    kind = "gaussian"


class Rademacher(Features):
    kind = "rademacher"
    draw_nanoseconds = 0.1

    @property
    def kappa(self) -> float:
        return -1.0


class StudentT(Features):
    kind = "student_t"
    draw_nanoseconds = 5.0
    df: Annotated[float, Field(gt=2, le=1e9)]

    @property
    def kappa(self) -> float:
        return 1 + 6 / (self.df - 4) if self.df > 4 else math.nan


class Resample(Features):
    """A dataset's own rows. Their prediction is that of Gaussian features."""

    kind = "resample"
    draw_nanoseconds = 0.2


class Mixture(Features):
    """Gaussian clusters, each with a class. Their means are the teacher's columns, or minus those.

    The clusters are (μ, −μ) for "opposite", (μ₁, −μ₁, μ₂, −μ₂) for "xor", and (μ₁, μ₂, ...) for
    "orthogonal". `weights` are proportional to their probabilities, in that order.
    """

    kind = "mixture"
    custom_parameters = frozenset({"features.layout"})
    layout: Annotated[Literal["opposite", "xor", "orthogonal"], Lowercased] = "opposite"
    classes: Annotated[int, Field(ge=2, le=MAX_MIXTURE_CLASSES), AcceptsWholeFloat] = 2
    weights: list[Positive] | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.classes != 2 and self.layout != "orthogonal":
            raise ValueError(f'layout "{self.layout}" has 2 classes; set layout = "orthogonal"')
        if self.weights is not None and len(self.weights) != (count := len(self.labels)):
            raise ValueError(f"weights needs {count} values, one for each cluster")
        return self

    @property
    def combinations(self) -> Floats:
        """Each cluster's mean in terms of the teacher's columns, with shape `(C, M)`."""
        if self.layout == "orthogonal":
            return np.eye(self.classes)
        return np.kron(np.eye(2 if self.layout == "xor" else 1), [[1], [-1]]).astype(np.float64)

    @property
    def labels(self) -> Ints:
        """Each cluster's class."""
        layouts = {"opposite": [1, 0], "xor": [1, 1, 0, 0], "orthogonal": range(self.classes)}
        return np.array(layouts[self.layout])

    @property
    def probabilities(self) -> Floats:
        weights: Floats = np.array(self.weights or np.ones(len(self.labels)))
        return weights / float(weights.sum())


FEATURES = (Gaussian, Rademacher, StudentT, Resample, Mixture)
