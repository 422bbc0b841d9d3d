"""The laws of the label noise ε, each of variance 1."""

import math
from typing import Annotated

from pydantic import Field
lazy from scipy import special

from sgdsweep.arrays import Floats
from sgdsweep.spec.base import Choice


class Noise(Choice):
    """The defaults describe the standard normal law."""

    @property
    def degrees_of_freedom(self) -> float:
        return math.inf

    def transform_normals(self, scores: Floats) -> Floats:
        """Map the standard normal `scores` to the values at the same quantiles of this law."""
        return scores


class GaussianNoise(Noise):
    kind = "gaussian"


class StudentNoise(Noise):
    kind = "student_t"
    df: Annotated[float, Field(gt=2, le=1e6)]

    @property
    def degrees_of_freedom(self) -> float:
        return self.df

    def transform_normals(self, scores: Floats) -> Floats:
        lower = special.stdtrit(self.df, special.ndtr(-abs(scores)))
        values: Floats = lower * math.sqrt(1 - 2 / self.df) * (1 - 2 * (scores > 0))
        return values


NOISES = (GaussianNoise, StudentNoise)
