"""The [time] table: when results are recorded."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from sgdsweep.arrays import Floats, Ints
from sgdsweep.spec.base import (
    AcceptsWholeFloat,
    Lowercased,
    NonEmptyList,
    NonNegative,
    Positive,
    SpecTable,
    make_word_validator,
    round_significant,
)

MAX_POINTS = 100_000
# Around the update at which the exact mean settles at a target, trials are recorded at these
# multiples of it, at the update before it, and at their last update.
_PROBE_FACTORS = (0, 0.5, 0.75, 0.9, 1, 1.1, 1.35, 2)
PROBES = len(_PROBE_FACTORS) + 2


class Clock(NamedTuple):
    """A unit of time."""

    long_name: str
    updates_per_unit: Callable[[Mapping[Any, Any]], Any]  # of the cells' parameters
    counts_samples: bool = False  # whether a larger batch moves it further


CLOCKS = {
    "epoch": Clock("epochs k/d", lambda cells: cells["d"]),
    "step": Clock("updates k", lambda cells: cells["d"] ** 0),  # 1, in the shape of d
    "sample": Clock("samples kB", lambda cells: 1 / cells["batch"], counts_samples=True),
    "flow": Clock("flow time γk/d", lambda cells: cells["d"] / cells["gamma"]),
    "flops": Clock("flops kBd", lambda cells: 1 / cells["batch"] / cells["d"], counts_samples=True),
    "pass": Clock(
        "passes kB/n", lambda cells: cells["samples"] / cells["batch"], counts_samples=True
    ),
}


class Time(SpecTable):
    """The validated [time] table."""

    stop: Positive | None = None
    clock: Annotated[str, make_word_validator(CLOCKS)] = "epoch"
    points: Annotated[int, Field(ge=2, le=MAX_POINTS), AcceptsWholeFloat] = 201
    spacing: Annotated[Literal["linear", "log"], Lowercased] = "linear"
    start: Positive | None = None
    times: Annotated[NonEmptyList[NonNegative], Field(max_length=MAX_POINTS)] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.times and (others := self.model_fields_set & {"points", "spacing", "start"}):
            raise ValueError(f"times lists every recorded time; remove {', '.join(sorted(others))}")
        if not self.end:
            raise ValueError("stop is missing; add it, or list times")
        if self.times and round_significant(max(self.times)) > round_significant(self.end):
            raise ValueError(f"times go beyond stop = {self.stop}; remove stop")
        if self.start is not None and self.spacing == "linear":
            raise ValueError('linear time starts at 0; remove start or set spacing = "log"')
        if self.start is not None and self.start >= self.end * (1 - 1e-6):
            raise ValueError(f"start = {self.start} is not below stop = {self.stop}; lower it")
        return self

    @property
    def end(self) -> float:
        """The last recorded time."""
        return self.stop or max(self.times or [0.0])

    @property
    def count(self) -> int:
        """The number of recorded times."""
        return self.values().size if self.times else self.points

    @property
    def is_logarithmic(self) -> bool:
        """Whether the spacing is "log", or most listed times are in the run's first quarter."""
        return self.spacing == "log" or bool(self.times and np.median(self.times) < self.end / 4)

    @property
    def first(self) -> float:
        """The first time after 0, under log spacing."""
        return self.start or round_significant(self.end / 1e4)

    def values(self) -> Floats:
        """Return the coordinate t, in the clock's unit."""
        if self.times:
            return np.array(sorted(set(map(round_significant, [*self.times, self.end]))))
        if self.spacing == "linear":
            times = np.linspace(0, self.end, self.points)
        else:
            times = np.append(0, np.geomspace(self.end, self.first, self.points - 1)[::-1])
        return np.array([round_significant(t) for t in times])

    def to_table(self) -> dict[str, Any]:
        """Return the table that a store keeps."""
        if self.times:
            return {"stop": self.end, "clock": self.clock, "times": self.values().tolist()}
        start = {"start": self.first} if self.spacing == "log" else {}
        return self.model_dump(exclude={"start", "times"}) | start


def to_last_update(updates: Floats | float) -> Ints:
    """Return the last update at or before `updates`, allowing for its rounding to 12 digits."""
    return np.floor(updates + np.minimum(np.multiply(updates, 1e-11), 0.25)).astype(np.int64)


def compute_probe_steps(settled: Floats, last: Ints) -> Ints:
    """Return `PROBES` ascending updates around each of `settled`, along a new last axis.

    `last` is each run's last update, which replaces a `settled` that is not finite.
    """
    centre = np.fmin(settled, last)[..., None]
    last = np.broadcast_to(last[..., None], centre.shape)
    steps = np.concatenate([np.round(centre * _PROBE_FACTORS), centre - 1, last], axis=-1)
    return np.sort(steps.clip(0, last)).astype(np.int64)
