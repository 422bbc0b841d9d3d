"""Where a problem's samples come from. `TrainingData`, a third source, is in `problem.py`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
lazy from sgdsweep.problem.sources import Rows


class Iterates(NamedTuple):
    """One run at each recorded time, along the eigenvectors of the population."""

    errors: Floats  # w − w*, as (time, direction)
    signal: Floats  # w*, as (direction,) or (time, direction)
    values: Floats  # each direction's eigenvalue; 0 for the null space and for padding
    training_errors: Floats | None = None  # the whitened error of the problem on a training set
    # Each direction's rank, with inf for the whole null space. None if they are 0, 1, …, d − 1.
    ranks: Floats | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class DataSource:
    """Fresh samples from the problem's own distribution. The subclasses have rows."""

    is_training_set: ClassVar[bool] = False
    rows: Floats | None = None  # whitened, as (row_count, rank)
    residuals: Floats | None = None  # of the least-squares fit, for each row
    fitted_sigma: float | None = None  # their root mean square
    free_intercept_index: int | None = None  # in the eigenbasis, if weight decay spares it

    def unwhiten_errors(self, whitened: Iterates, null_signal: float) -> Iterates:
        """Convert iterates whose errors and signal are multiplied by √λ.

        The null space becomes a last direction, in which w* has the squared norm `null_signal`.
        """
        errors, signal, values, training_errors, ranks = whitened
        scales = np.where(values > 0, values, np.inf) ** -0.5
        errors = np.insert(errors * scales, values.size, -np.sqrt(null_signal), axis=-1)
        signal = np.insert(signal * scales, values.size, np.sqrt(null_signal), axis=-1)
        ranks = np.append(np.arange(values.size) if ranks is None else ranks, np.inf)
        return Iterates(errors, signal, np.append(values, 0.0), training_errors, ranks)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableData(DataSource):
    """The rows of a dataset, along the problem's components."""

    training: Rows  # `rows`, with their targets and classes
    held_out: Rows | None
    labels: Floats | None = None  # of `training`; None if the signal generates the labels
    held_out_labels: Floats | None = None
