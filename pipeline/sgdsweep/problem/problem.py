"""One least-squares problem: a spectrum, a signal and a source of samples, at one dimension."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints
from sgdsweep.problem.data_sources import DataSource, Iterates
from sgdsweep.problem.laws import Law
from sgdsweep.problem.levels import Eigenvectors, Levels


class RankedEigenvalues(NamedTuple):
    """The eigenvalues of a test distribution, along the eigenvectors of the training one."""

    values: Floats  # of each range of ranks
    stops: Floats  # the rank at which each range ends, counting from 0; the last is d
    null_value: float = 0.0  # their mean over the training null space, weighted by the signal's c²

    def get_values(self, ranks: Floats | Ints) -> Floats:
        """Return the eigenvalue at each of `ranks`. A rank of d or more gives `null_value`."""
        indices = np.searchsorted(self.stops, ranks, side="right")
        return np.append(self.values, self.null_value)[indices]


@dataclass(frozen=True, eq=False)
class Problem:
    """The quadratic that is minimized. `data` supplies its samples, and an `Evaluator` scores runs.

    On a training set, the spectrum is that of the samples and the signal is their least-squares
    fit. `population_problem` is then the problem that they were drawn from.
    """

    d: int
    levels: Levels  # the spectrum and signal that are simulated and predicted
    unbinned: Levels | None = None  # the exact levels, if `levels` is binned
    limit: tuple[Law, Levels] | None = None  # the spectral law as d → ∞, and its quadrature
    eigenvectors: Eigenvectors | None = None  # None if they are the native coordinates, or unused
    coordinates: Floats | None = None  # of the signal in the eigenbasis, unless flat or random
    has_random_signal: bool = False  # whether each trial draws its signal from a sphere
    signal_scale: float = 1.0  # the radius of that sphere
    approximation_error: float = 0.0  # the risk that an embedding cannot remove
    error_bound: float = 0.0  # the relative error of a mean risk, even with `unbinned`
    data: DataSource = field(default_factory=DataSource)
    teacher: Floats | None = None  # (d, M), if given; `coordinates` then has its rows' norms
    test_eigenvalues: RankedEigenvalues | None = None  # those that define the risk, under a shift

    @property
    def population_problem(self) -> Problem:
        """The problem that a training set was drawn from, or else this problem."""
        return self.data.population if isinstance(self.data, TrainingData) else self

    @property
    def covariance_owner(self) -> object:
        """A key for weak caches, shared by the problems that differ only in their labels."""
        return self.data.training_set if isinstance(self.data, TrainingData) else self

    @property
    def initial_risk(self) -> float:
        """The risk at w = 0, on the training distribution."""
        return float(np.sum(self.levels.values * self.levels.signal)) / 2 + self.approximation_error

    @property
    def initial_test_risk(self) -> float:
        """The risk at w = 0, on the test distribution."""
        squares = self.levels.risk_weights * self.levels.values * self.levels.signal
        return float(np.sum(squares)) + self.constant_risk

    @property
    def constant_risk(self) -> float:
        """The part of the risk that no update changes."""
        null_value = self.test_eigenvalues.null_value if self.test_eigenvalues else 0.0
        return self.approximation_error + null_value * self.levels.null_signal / 2

    def map_levels(self, transform: Callable[[Levels], Levels], **changes: Any) -> Problem:
        """Return a copy with `transform` of its binned and exact levels, and with `changes`."""
        unbinned = self.unbinned and transform(self.unbinned)
        return replace(self, levels=transform(self.levels), unbinned=unbinned, **changes)

    def expand_levels(self) -> tuple[Floats, Floats]:
        """Return each positive eigenvalue and the signal's coordinate along it, as `(rank,)`."""
        levels, counts = self.levels, self.levels.counts.astype(np.int64)
        values = np.repeat(levels.values, counts)
        if self.coordinates is not None and self.unbinned is None:
            return values, self.coordinates[: values.size]
        return values, np.repeat(np.sqrt(levels.signal / counts), counts)

    def get_signal(self) -> Floats:
        """Return a signal that is not random in the eigenbasis, with shape `(d,)`."""
        signal = self.expand_levels()[1]
        if self.coordinates is not None:
            return np.append(signal, self.coordinates[signal.size :])
        nullity = self.d - signal.size
        null_coordinate = math.sqrt(self.levels.null_signal / max(nullity, 1))
        return np.append(signal, np.full(nullity, null_coordinate))

    def compute_noise_std(self, sigma: float) -> float:
        """Return the standard deviation of the residual at the minimum, for label noise `sigma`."""
        if self.data.is_training_set:
            return self.data.fitted_sigma or 0.0
        error = self.approximation_error
        return math.sqrt(sigma**2 + 2 * error) if error else sigma


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The part of a training set that does not depend on its labels."""

    eigenvalues: Floats  # the positive ones of the sample covariance Ĥ, largest first
    rows: Floats  # whitened, in Ĥ's eigenbasis
    mixing: Floats  # maps an error whitened by Ĥ to one whitened by the population's H
    noise_scores: Floats  # the standard normal behind each sample's label noise
    hidden_scores: Floats  # the same for the part of the label that an embedding cannot express


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingData(DataSource):
    """A fixed training set with its labels.

    The problem's whitened error v is the error `training_set.mixing @ v + offset` of `population`.
    """

    is_training_set = True
    population: Problem
    training_set: TrainingSet
    offset: Floats
    true_signal: Floats  # the population's w*, in Ĥ's eigenbasis
    sigma: float
    true_predictions: Floats  # r* of each row
    label_noise: Floats  # σε of each row
    labels: Floats | None  # a table's own labels, which replace those two

    def to_problem(self, fit: Floats) -> Problem:
        """Return the problem on these rows, given their least-squares `fit` in Ĥ's eigenbasis."""
        levels = Levels(self.training_set.eigenvalues, np.ones(fit.size), fit**2, 0.0)
        d = self.population.d
        return Problem(d, levels, coordinates=np.pad(fit, (0, d - fit.size)), data=self)

    def unwhiten_errors(self, whitened: Iterates, null_signal: float) -> Iterates:
        """Only the errors are used, as the result has the population's signal and eigenvalues."""
        population, mixing = self.population, self.training_set.mixing
        (values, signal), errors = population.expand_levels(), whitened.errors[:, : mixing.shape[1]]
        whitened = Iterates(
            errors @ mixing.T + self.offset, np.sqrt(values) * signal, values, errors
        )
        return super().unwhiten_errors(whitened, population.levels.null_signal)
