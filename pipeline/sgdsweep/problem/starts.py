"""The kinds of initial weights, for the axis `init`."""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from sgdsweep.arrays import Floats
from sgdsweep.errors import InputError
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.sources import InputData
from sgdsweep.spec.base import Choice, Positive, VectorOrMatrix


class Start(Choice):
    """The distribution of w at the first update. The defaults describe w = 0."""

    # What an engine or a predictor has to list in `supported_parameters`, beside "init".
    custom_parameters: ClassVar[frozenset[str]] = frozenset()

    def draw_matrix(self, random: np.random.RandomState, teacher: Floats, width: int) -> Floats:
        """Return W with shape `(d, width)`. Column j refers to column j mod M of `teacher`."""
        signals = (teacher[:, index % teacher.shape[1]] for index in range(width))
        counts = np.ones(len(teacher))
        return np.column_stack([self.draw_weights(random, signal, counts)[0] for signal in signals])

    def sort_rows(self, source: InputData | None) -> Start:
        """Return the start with the largest eigenvalue of the spectrum `source` first."""
        return self

    def validate_shape(self, d: int, width: int) -> None:
        """Raise InputError unless it can give weights of shape `(d, width)`."""

    def validate_problem(self, problem: Problem, rank: float) -> None:
        """Raise InputError if `problem`, whose covariance has `rank`, does not allow this start."""

    def draw_weights(
        self, generator: np.random.RandomState, signal: Floats, counts: Floats
    ) -> tuple[Floats, Floats]:
        """Draw w in eigenspaces with the dimensions `counts`, where w* has the norms `signal`.

        Returns its component along w* in each, and the norm of its orthogonal part.
        """
        return 0 * signal, 0 * signal

    def compute_moments(self, problem: Problem) -> tuple[float, Floats]:
        """Return a with E w = a·w*, and the total variance of w in each level."""
        return 0.0, 0 * problem.levels.counts


class ZeroStart(Start):
    kind = "zero"


class RandomStart(Start):
    """Uniform on the sphere of radius `norm`, or on its points with the cosine `overlap` to w*."""

    kind = "random"
    norm: Positive = 1.0
    overlap: Annotated[float, Field(ge=-1, le=1)] | None = None

    def validate_problem(self, problem: Problem, rank: float) -> None:
        name = f"grid.init {self.label!r} at d = {problem.d}"
        if rank < problem.d:
            raise InputError(f"{name} needs d positive eigenvalues, and at least d samples")
        if self.overlap is not None and not (problem.d > 1 and problem.initial_risk):
            raise InputError(f"{name} has an overlap, which needs a signal and d above 1")

    def draw_weights(
        self, generator: np.random.RandomState, signal: Floats, counts: Floats
    ) -> tuple[Floats, Floats]:
        along = generator.standard_normal(signal.size)
        across = np.sqrt(generator.gamma((counts - 1) / 2, 2))
        overlap, unit = self.overlap or 0.0, 0 * signal
        if self.overlap is not None:
            unit = signal / np.linalg.norm(signal)
            along -= unit * (unit @ along)
        scale = self.norm * np.sqrt((1 - overlap**2) / (along @ along + across @ across))
        return self.norm * overlap * unit + scale * along, scale * across

    def compute_moments(self, problem: Problem) -> tuple[float, Floats]:
        levels, square = problem.levels, problem.levels.signal.sum()
        if self.overlap is None:
            return 0.0, self.norm**2 * levels.counts / problem.d
        shares = (levels.counts - levels.signal / square) / (problem.d - 1)
        return self.norm * self.overlap / square**0.5, self.norm**2 * (1 - self.overlap**2) * shares


class ArrayStart(Start):
    """The given weights in the eigenbasis, ordered as the values of an `ArraySignal` are."""

    kind = "array"
    accepts_bare_array = True
    custom_parameters = frozenset({"init.values"})
    values: VectorOrMatrix

    def draw_matrix(self, random: np.random.RandomState, teacher: Floats, width: int) -> Floats:
        return np.reshape(self.values, (len(teacher), width))

    def sort_rows(self, source: InputData | None) -> Start:
        values = source.sort_rows(np.array(self.values)).tolist() if source else self.values
        return self.model_copy(update={"values": values})

    def validate_shape(self, d: int, width: int) -> None:
        if (shape := np.reshape(self.values, (len(self.values), -1)).shape) != (d, width):
            raise InputError(
                f"grid.init {self.label!r} has {shape[0]} × {shape[1]} values, and the weights "
                f"have {d} × {width}"
            )


STARTS = (ZeroStart, RandomStart, ArrayStart)


def fold_start_into_signal(problem: Problem, start: Start) -> Problem:
    """Return the problem whose error at w = 0 has the mean squares that it has at `start`.

    Without weight decay, both have the same mean risk at all times.
    """
    if isinstance(start, ZeroStart):
        return problem

    def shift_levels(levels: Levels) -> Levels:
        share, variances = start.compute_moments(replace(problem, levels=levels))
        return replace(levels, signal=(1 - share) ** 2 * levels.signal + variances)

    return problem.map_levels(shift_levels, coordinates=None, limit=None)
