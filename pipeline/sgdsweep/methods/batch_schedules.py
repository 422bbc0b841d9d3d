"""The kinds of batch schedule, and the updates that a run makes under one."""

from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from sgdsweep.arrays import Floats, Ints
from sgdsweep.methods.schedules import Schedule, to_first_update
from sgdsweep.spec.base import Choice, Fraction, NonEmptyList, Positive
from sgdsweep.spec.time import Clock, to_last_update

MAX_BATCH_CHANGES = 1000


class BatchSchedule(Choice):
    """The base class of batch schedules. Add a subclass to `BATCH_SCHEDULES` to offer it.

    Example:
        >>> SteppedBatch(at=[0.5], factor=4.0).compute_sizes(batch=2)
        [2, 8]
    """

    stretches: ClassVar[bool] = True  # with the horizon

    def get_segments(self) -> tuple[list[float], list[float]]:
        """Return each segment's start, as a share of the horizon from 0, and its factor on B."""
        raise NotImplementedError

    def compute_sizes(self, batch: int) -> list[int]:
        """Return the batch size of each segment, given the grid's `batch`."""
        return [max(1, round(round(batch * factor, 6))) for factor in self.get_segments()[1]]


class ConstantBatch(BatchSchedule):
    kind = "constant"
    stretches = False

    def get_segments(self) -> tuple[list[float], list[float]]:
        return [0.0], [1.0]


class SteppedBatch(BatchSchedule):
    kind = "step"
    at: Annotated[NonEmptyList[Fraction], Field(max_length=MAX_BATCH_CHANGES)]
    factor: Positive = 2.0

    def get_segments(self) -> tuple[list[float], list[float]]:
        logs = np.arange(len(self.at) + 1) * np.log(self.factor)
        return [0.0, *sorted(self.at)], np.exp(logs.clip(None, 100)).tolist()


class TabulatedBatch(BatchSchedule):
    """Each value holds for an equal share of the horizon."""

    kind = "table"
    accepts_bare_array = True
    values: Annotated[NonEmptyList[Positive], Field(max_length=MAX_BATCH_CHANGES)]

    def get_segments(self) -> tuple[list[float], list[float]]:
        return [index / len(self.values) for index in range(len(self.values))], self.values


BATCH_SCHEDULES = (ConstantBatch, SteppedBatch, TabulatedBatch)


class BatchTimeline(NamedTuple):
    """The segments of a run, each with one batch size.

    A position is a reading of the clock, in units of updates with the unscheduled batch size.
    """

    batch: int  # unscheduled
    length: float  # the horizon's position
    starts: tuple[int, ...]  # the first update of each segment
    positions: tuple[float, ...]  # the position of that update
    sizes: tuple[int, ...]  # the batch size of each segment
    speeds: tuple[float, ...]  # the increase of the position in one update

    def _find_segment(self, k: Floats | Ints) -> Ints:
        return np.searchsorted(self.starts, k, side="right") - 1

    def get_sizes(self, k: Floats | Ints) -> Ints:
        """Return the batch size at the updates `k`."""
        return np.take(self.sizes, self._find_segment(k))

    def to_position(self, k: Floats) -> Floats:
        """Return the position before the updates `k`."""
        at = self._find_segment(k)
        moved: Floats = (k - np.take(self.starts, at)) * np.take(self.speeds, at)
        moved += np.take(self.positions, at)
        return moved

    def to_update(self, position: Floats | float) -> Floats:
        """Return the fractional update at `position`; the inverse of `to_position`."""
        at = np.searchsorted(self.positions, position, side="right") - 1
        moved = (position - np.take(self.positions, at)) / np.take(self.speeds, at)
        updates: Floats = np.take(self.starts, at) + moved
        return updates


def build_timeline(
    schedule: BatchSchedule, batch: int, length: float, clock: Clock
) -> BatchTimeline:
    """Return the timeline up to the position `length`.

    Each update has the batch size of the position before it. If `clock` counts samples, a larger
    batch advances the position further.
    """
    shares, segments = schedule.get_segments()[0], []
    k, position = 0, 0.0
    for size, end in zip(schedule.compute_sizes(batch), [*shares[1:], None], strict=True):
        speed = size / batch if clock.counts_samples else 1.0
        count = 1 if end is None else to_first_update((end * length - position) / speed - 1e-9)
        if count > 0:
            segments.append((k, position, size, speed))
            k, position = k + count, position + count * speed
    return BatchTimeline(batch, length, *zip(*segments, strict=True))


class ScheduleWithTimeline(Schedule):
    """A schedule of one cell, which also holds that cell's batch sizes."""

    timeline: BatchTimeline | None

    def compute_batch_factors(self, k: Floats) -> Floats:
        return (
            self.timeline.get_sizes(k) / self.timeline.batch if self.timeline else np.ones_like(k)
        )


def get_timeline(schedule: Schedule) -> BatchTimeline | None:
    """Return the batch sizes that `schedule` holds, or None if the batch size is constant."""
    return schedule.timeline if isinstance(schedule, ScheduleWithTimeline) else None


class ClockedSchedule(ScheduleWithTimeline):
    """The schedule `base` under a batch schedule, as a function of the position on the clock."""

    kind = "paced"
    base: Schedule
    timeline: BatchTimeline

    def __hash__(self) -> int:
        return hash((self.base, self.timeline))

    @property
    def peak(self) -> float:
        return self.base.peak

    @property
    def _length(self) -> int:
        return int(to_last_update(self.timeline.length))

    def _to_updates(self, positions: list[int]) -> list[int]:
        updates = self.timeline.to_update(np.maximum(positions, 0.0))
        return [to_first_update(k - 1e-9) for k in updates.tolist()]

    def get_warmup_end(self, horizon: int) -> int:
        return self._to_updates([self.base.get_warmup_end(self._length)])[0]

    def get_kinks(self, horizon: int) -> list[int]:
        return [*self.timeline.starts, *self._to_updates(self.base.get_kinks(self._length))]

    def compute_factors(self, k: Floats, horizon: int) -> Floats:
        positions = np.minimum(self.timeline.to_position(k), self._length)
        return self.base.compute_factors(positions, self._length)
