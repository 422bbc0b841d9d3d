"""The piecewise linear schedule in which an optimal schedule is expressed."""

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.batch_schedules import ScheduleWithTimeline, get_timeline
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.schedules import Schedule

MAX_KNOTS = 96
_UNIFORM_SHARE = 0.3  # of the knots; the others are denser near both ends, as the curve is steepest
_MAX_BATCH_CHANGES = 8  # of the batch size, at which the curve may jump


def choose_knots(cell: Cell) -> Floats:
    """Return up to `MAX_KNOTS` updates from 0 to the horizon; in a short run, every update."""
    last = cell.horizon
    if last < MAX_KNOTS:
        return np.arange(last + 1.0)
    changes = [start for start, _, _ in cell.get_batch_segments(1)[1 : 1 + _MAX_BATCH_CHANGES]]
    changes.append(cell.method.average.get_start_update(last))
    fixed = np.clip([k + side for k in changes for side in (-1, 0)], 0, last)
    half = np.geomspace(1, last / 2 + 1, 1000) - 1
    k = np.append(half, last - half[-2::-1])
    logarithmic = (np.log1p(k / 2) - np.log1p((last - k) / 2)) / np.log1p(last / 2) / 2 + 0.5
    shares = _UNIFORM_SHARE * k / last + (1 - _UNIFORM_SHARE) * logarithmic
    return np.unique(
        np.append(np.interp(np.linspace(0, 1, MAX_KNOTS - fixed.size), shares, k).round(), fixed)
    )


class PiecewiseLinearSchedule(ScheduleWithTimeline):
    """It interpolates linearly between the factors `values` at the updates `knots`."""

    kind = "designed"
    knots: tuple[float, ...]
    values: tuple[float, ...]

    def __hash__(self) -> int:
        return hash(self.values)

    def get_kinks(self, horizon: int) -> list[int]:
        return [*map(int, self.knots), *(self.timeline.starts if self.timeline else ())]

    def compute_factors(self, k: Floats, horizon: int) -> Floats:
        return np.interp(k, self.knots, self.values)


def interpolate_schedule(
    schedule: Schedule, knots: Floats, factors: Floats
) -> PiecewiseLinearSchedule:
    """Return the schedule through `factors` at `knots`, with the batch sizes of `schedule`."""
    values = tuple(factors[: knots.size].tolist())
    timeline = get_timeline(schedule)
    return PiecewiseLinearSchedule.model_construct(
        knots=tuple(knots.tolist()), values=values, timeline=timeline
    )
