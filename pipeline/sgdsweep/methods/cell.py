"""`Method` and `Cell`: how the iterate is updated in one cell of the grid."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.averages import Average, LastIterate
from sgdsweep.methods.batch_schedules import get_timeline
from sgdsweep.methods.optimizers import Coefficients, HeavyBall, Optimizer
from sgdsweep.methods.schedules import Schedule

_SGD, _NO_AVERAGE = HeavyBall(), LastIterate()


class StateVectors(NamedTuple):
    """Which vectors a method keeps besides the error v."""

    target: bool  # t = √λ ∘ w*, as weight decay pulls on w = w* + error
    velocity: bool
    average: bool


class Method(NamedTuple):
    """The optimizer and what wraps it. Each field is the grid parameter of that name."""

    optimizer: Optimizer = _SGD
    average: Average = _NO_AVERAGE
    weight_decay: float = 0.0
    momentum: float = 0.0
    d: int = 1
    clip: float = math.inf

    def compute_coefficients(self, k: Any = 0.0) -> Coefficients:
        """Return the coefficients of a linear optimizer at the updates `k`."""
        return self.optimizer.compute_coefficients(k, self.momentum, self.d)

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019, as each cell needs it several times
    def vectors(self) -> StateVectors:
        velocity = not self.optimizer.is_constant or bool(self.compute_coefficients().beta > 0)
        has_average = not isinstance(self.average, LastIterate)
        return StateVectors(self.weight_decay > 0, velocity, has_average)

    @property
    def clips(self) -> bool:
        return self.clip < math.inf

    @property
    def is_linear(self) -> bool:
        """Whether the iterate is linear in the gradients."""
        return self.optimizer.is_linear and not self.clips

    @property
    def is_heavy_ball(self) -> bool:
        """Whether the optimizer moves by w ← w − η·p alone, as plain SGD does."""
        if not self.optimizer.is_constant or self.weight_decay:
            return False
        beta, _, a, b = self.compute_coefficients()
        return bool(a + b == 1 and a * beta == 0)

    @property
    def varies(self) -> bool:
        """Whether its coefficients change from update to update."""
        optimizer = self.optimizer
        return (optimizer.is_linear and not optimizer.is_constant) or self.average.stretches

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019
    def is_plain(self) -> bool:
        """Whether it is plain SGD, without momentum, weight decay or an average."""
        return self.is_heavy_ball and not any(self.vectors)

    def to_limit_method(self) -> Method:
        """Return the method whose stability limit `stability_fraction` refers to."""
        optimizer = self.optimizer if self.optimizer.is_constant else _SGD
        return self._replace(optimizer=optimizer, clip=math.inf)


class Cell(NamedTuple):
    """The parameters that may differ among cells that share their random draws."""

    eta: float
    sigma: float
    method: Method
    schedule: Schedule
    horizon: int  # in updates; the iterate is constant after it
    steps: Ints  # the update k of each recorded time
    custom_parameters: frozenset[str] = frozenset()  # grid parameters not at their default

    @property
    def stops_early(self) -> bool:
        return self.horizon < self.steps.item(-1)

    @property
    def moving_steps(self) -> Ints:
        """The recorded updates, capped at the horizon."""
        return np.minimum(self.steps, self.horizon) if self.stops_early else self.steps

    @property
    def has_limit(self) -> bool:
        """Whether the iterate's coefficients are constant, so that `gamma_max` applies."""
        method = self.method
        return self.schedule.is_constant and method.optimizer.is_constant and method.is_linear

    @property
    def steady(self) -> bool:
        """Whether it `has_limit`, and the average's coefficient is constant too."""
        return self.has_limit and not self.method.varies

    @property
    def stationary(self) -> bool:
        """Whether it is `steady` up to the last recorded time, so that floors apply."""
        return self.steady and not self.stops_early

    @property
    def has_modes(self) -> bool:
        """Whether the mean has a closed form."""
        return self.schedule.is_constant and self.method.is_plain

    def with_sigma(self, sigma: float) -> Cell:
        return self if sigma == self.sigma else self._replace(sigma=sigma)

    def get_batch_segments(self, batch: int) -> list[tuple[int, int, int]]:
        """Return the start, stop and batch size of each segment, given the grid's `batch`."""
        timeline = get_timeline(self.schedule)
        starts, sizes = (timeline.starts, timeline.sizes) if timeline else ((0,), (batch,))
        segments = zip(starts, (*starts[1:], self.horizon), sizes, strict=True)
        reached = (segment for segment in segments if segment[0] < max(self.horizon, 1))
        return [(start, min(stop, self.horizon), size) for start, stop, size in reached]

    def get_max_batch(self, batch: int) -> int:
        """Return the largest batch size of the run, given the grid's `batch`."""
        return max(size for _, _, size in self.get_batch_segments(batch))

    def compute_step_sizes(self, k: Floats) -> Floats:
        """Return η at the updates `k`, which are below the horizon."""
        return self.eta * self.schedule.compute_factors(k, self.horizon)

    def compute_average_weights(self, k: Floats) -> Any:
        """Return the average's weight m at the updates `k`."""
        return self.method.average.compute_weight(k, self.horizon)
