"""The kinds of step-size schedule. Simulation and theory both read their factors from here."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from sgdsweep.arrays import Floats
from sgdsweep.spec.base import (
    MAX_ARRAY_LENGTH,
    Choice,
    Fraction,
    NonEmptyList,
    NonNegative,
    Positive,
)


def to_first_update(position: float) -> int:
    """Return the first update at or after `position`, allowing for its rounding.

    Example:
        >>> to_first_update(0.07 * 100)
        7
    """
    return math.ceil(position * (1 - 1e-15))


class Schedule(Choice):
    """The base class of schedules. Define `compute_shape`, and add the class to `SCHEDULES`.

    Example:
        >>> LinearDecay().compute_factors(np.arange(4.0), horizon=4).tolist()
        [1.0, 0.75, 0.5, 0.25]
    """

    stretches: ClassVar[bool] = True  # whether its shape stretches with the horizon
    warmup: Fraction = 0.0

    @property
    def is_constant(self) -> bool:
        return isinstance(self, Constant) and not self.warmup

    @property
    def peak(self) -> float:
        """An upper bound on the factors."""
        return 1.0

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        """Return the factors without warmup at the updates `k` of a run of `horizon` updates."""
        raise NotImplementedError

    def get_corners(self, horizon: int) -> list[float]:
        """Return the positions k between which `compute_shape` is smooth."""
        return []

    def get_warmup_end(self, horizon: int) -> int:
        """Return the first update after the warmup."""
        return to_first_update(self.warmup * horizon)

    def get_kinks(self, horizon: int) -> list[int]:
        """Return the first update of each segment on which the factor is smooth."""
        start = self.get_warmup_end(horizon)
        return [start, *(start + to_first_update(k) for k in self.get_corners(horizon - start))]

    def compute_factors(self, k: Floats, horizon: int) -> Floats:
        """Return the factor on η at the updates `k`, which are below `horizon`.

        As in Optax, it rises from 0 during the warmup, and the shape spans the remaining updates.
        """
        start = self.get_warmup_end(horizon)
        factors = self.compute_shape(np.maximum(k - start, 0.0), max(horizon - start, 1))
        return factors * np.minimum(1.0, k / start) if start else factors

    def compute_batch_factors(self, k: Floats) -> Floats:
        """Return the batch size at the updates `k`, divided by the grid's."""
        return np.ones_like(k)


class Plateau(Schedule):
    """A schedule that starts constant. The warmup is part of that phase, and delays nothing."""

    def get_kinks(self, horizon: int) -> list[int]:
        return list(map(to_first_update, [self.warmup * horizon - 1, *self.get_corners(horizon)]))

    def compute_factors(self, k: Floats, horizon: int) -> Floats:
        factors = self.compute_shape(k, max(horizon, 1))
        if self.warmup and horizon:
            factors *= np.minimum(1.0, (k + 1) / (self.warmup * horizon))
        return factors


class Constant(Plateau):
    kind = "constant"
    stretches = False

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return np.ones_like(k)


class PowerDecay(Schedule):
    kind = "power"
    stretches = False
    exponent: NonNegative
    scale: Positive = 1.0

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return (1 + k / self.scale) ** -self.exponent


class Decay(Schedule):
    """A decay from 1 to `final`, which it would reach at the horizon."""

    final: Fraction = 0.0

    def compute_remaining_share(self, k: Floats, horizon: int) -> Floats:
        """Return the share of the decay that is left at the updates `k`, from 1 to 0."""
        raise NotImplementedError

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return self.final + (1 - self.final) * self.compute_remaining_share(k, horizon)


class LinearDecay(Decay):
    kind = "linear"

    def compute_remaining_share(self, k: Floats, horizon: int) -> Floats:
        return 1 - k / horizon


class CosineDecay(Decay):
    kind = "cosine"

    def compute_remaining_share(self, k: Floats, horizon: int) -> Floats:
        cosine: Floats = np.cos(np.pi / horizon * k)
        return (1 + cosine) / 2


class WarmupStableDecay(Decay, Plateau):
    kind = "wsd"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2

    @property
    def _decay_share(self) -> float:
        return min(self.decay, 1 - self.warmup)

    def compute_remaining_share(self, k: Floats, horizon: int) -> Floats:
        if not self._decay_share:
            return np.ones_like(k)
        return np.minimum(1.0, (1 - k / horizon) / self._decay_share)

    def get_corners(self, horizon: int) -> list[float]:
        return [(1 - self._decay_share) * horizon]


class ExponentialDecay(Schedule):
    kind = "exponential"
    final: Annotated[float, Field(ge=1e-12, le=1)]

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return np.exp(math.log(self.final) / horizon * k)


class StepDecay(Plateau):
    kind = "step"
    at: Annotated[NonEmptyList[Fraction], Field(max_length=1000)]
    factor: Fraction = 0.1

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        starts = sorted(map(to_first_update, self.get_corners(horizon)))
        return np.power(self.factor, np.searchsorted(starts, k, side="right"), dtype=np.float64)

    def get_corners(self, horizon: int) -> list[float]:
        return [max(fraction, self.warmup) * horizon for fraction in self.at]


class TabulatedSchedule(Schedule):
    """It interpolates linearly between `values`, spaced evenly from update 0 to the horizon."""

    kind = "table"
    accepts_bare_array = True
    values: Annotated[NonEmptyList[NonNegative], Field(max_length=MAX_ARRAY_LENGTH)]

    @property
    def peak(self) -> float:
        return max(self.values) or 1.0

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return np.interp(k, np.linspace(0, horizon, len(self.values)), self.values)

    def get_corners(self, horizon: int) -> list[float]:
        return np.linspace(0, horizon, len(self.values)).tolist()


class Optimal(Schedule):
    """A placeholder for each cell's optimal schedule. Until that is found, it is a linear decay."""

    kind = "optimal"
    warmup: Annotated[float, Field(ge=0, le=0)] = 0.0

    def compute_shape(self, k: Floats, horizon: int) -> Floats:
        return 1 - k / horizon


SCHEDULES = (
    Constant,
    LinearDecay,
    CosineDecay,
    PowerDecay,
    WarmupStableDecay,
    ExponentialDecay,
    StepDecay,
    TabulatedSchedule,
    Optimal,
)
