"""A problem's covariance in the optimizer's coordinates, where it is not diagonal."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.bases import Basis
from sgdsweep.problem.data_sources import Iterates
from sgdsweep.problem.problem import Problem, TrainingData

_frames = weakref.WeakKeyDictionary[Problem, dict[object, "Frame | None"]]()
_build_lock = threading.Lock()  # a frame takes O(d³) time, so only one thread builds it


class Frame:
    """For the error u = w − w* in the optimizer's coordinates, the whitened error is `factor @ u`.

    On a training set, w* is the least-squares fit and the covariance is that of the rows.
    `rotation` has the population's eigenvectors as columns, or is None if they are the coordinates.
    """

    def __init__(self, problem: Problem, rotation: Floats | None) -> None:
        self.rotation, self.values = rotation, problem.expand_levels()[0]
        basis = np.eye(problem.d, self.values.size) if rotation is None else rotation
        self.eigenvectors = basis[:, : self.values.size]  # of the problem, as (d, rank)
        if isinstance(data := problem.data, TrainingData):
            values = data.population.expand_levels()[0]
            overlaps = data.training_set.mixing * np.sqrt(self.values / values[:, None])
            padded = np.pad(overlaps, [(0, problem.d - values.size), (0, 0)])
            self.eigenvectors = (
                padded if rotation is None else rotation[:, : values.size] @ overlaps
            )
        self.decay_mask = np.ones(problem.d)  # 0 for an intercept that weight decay spares
        if (index := problem.population_problem.data.free_intercept_index) is not None:
            row = index if rotation is None else np.abs(rotation[:, index]).argmax()
            self.decay_mask[row] = 0.0
        self._derived: dict[object, Any] = {}
        self._lock = threading.RLock()  # for `_derived`; other frames are decomposed meanwhile

    @property
    def factor(self) -> Floats:
        """F with FᵀF equal to the covariance, with shape `(rank, d)`."""
        return np.transpose(self.eigenvectors * np.sqrt(self.values))

    @property
    def triangular_factor(self) -> Floats:
        """An upper triangular factor, which gives Gaussian features at half the cost."""
        return self.get_derived(Frame._compute_triangular_factor)

    def _compute_triangular_factor(self) -> Floats:
        triangle = np.linalg.qr(self.factor, mode="r")
        return np.where(triangle.diagonal()[:, None] < 0, -triangle, triangle)

    def get_derived[T](self, compute: Callable[[Frame], T]) -> T:
        """Return `compute(self)`, which is computed only once."""
        with self._lock:
            if compute not in self._derived:
                self._derived[compute] = compute(self)
        derived: T = self._derived[compute]
        return derived

    def to_iterates(self, problem: Problem, errors: Floats, signal: Floats) -> Iterates:
        """Convert `errors` in this frame, as `(time, d)`, for the evaluator of `problem`.

        `signal` is the trial's w* in the problem's eigenbasis, with shape `(d,)`.
        """

        def rotate_back(vectors: Floats) -> Floats:
            return vectors if self.rotation is None else vectors @ self.rotation

        population = problem.population_problem
        values = population.expand_levels()[0]
        values = np.pad(values, (0, problem.d - values.size))
        if population is problem:  # the run's w* lacks the part in the null space
            return Iterates(rotate_back(errors) - np.where(values > 0, 0.0, signal), signal, values)
        true_signal = population.get_signal()
        offset = rotate_back(self.eigenvectors @ signal[: self.values.size]) - true_signal
        return Iterates(rotate_back(errors) + offset, true_signal, values, errors @ self.factor.T)


def get_frame(problem: Problem, basis: Basis, seed: int) -> Frame | None:
    """Return the cached frame of `problem`, or None if its covariance is diagonal in `basis`."""
    population = problem.population_problem
    owner = None if population is problem else problem.covariance_owner  # of a training set
    with _build_lock:
        frames, key = _frames.setdefault(population, {}), (basis.kind, seed, owner)
        if key not in frames:
            rotation = basis.build_rotation(population, seed)
            frames[key] = Frame(problem, rotation) if owner or rotation is not None else None
        return frames[key]
