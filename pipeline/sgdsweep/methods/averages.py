"""The kinds of average of the iterates: w̄ ← (1 − m_k)·w̄ + m_k·w. Observables are taken at w̄."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from sgdsweep.spec.base import Choice


class Average(Choice):
    """The base class of averages. Add a subclass to `AVERAGES` to offer it in specs.

    Example:
        >>> float(TailAverage(fraction=0.5).compute_weight(k=53, horizon=100))
        0.25
    """

    stretches: ClassVar[bool] = False  # with the horizon; if not, m is the same at every update

    def compute_weight(self, k: Any, horizon: int) -> Any:
        """Return m at the updates `k`. It has to be smooth before and after the start update."""
        return 1.0

    def get_start_update(self, horizon: int) -> int:
        """Return the first update that is averaged, in a run of `horizon` updates."""
        return 0


class LastIterate(Average):
    kind = "none"


class TailAverage(Average):
    """The mean of the last iterates. A `fraction` of 1 is Polyak–Ruppert averaging."""

    kind = "tail"
    stretches = True
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.5

    def compute_weight(self, k: Any, horizon: int) -> Any:
        return 1 / np.maximum(1.0, k - self.get_start_update(horizon) + 1)

    def get_start_update(self, horizon: int) -> int:
        return horizon - round(self.fraction * horizon)


class ExponentialAverage(Average):
    """An exponential moving average from the first iterate, without bias correction."""

    kind = "ema"
    decay: Annotated[float, Field(ge=0, le=1 - 1e-12)]

    def compute_weight(self, k: Any, horizon: int) -> Any:
        return 1 - self.decay


AVERAGES = (LastIterate, TailAverage, ExponentialAverage)
