"""The kinds of preconditioner, and the problem without one that a linear optimizer then solves.

The update w ← w − ηPg, for P diagonal in the eigenbasis, is plain SGD on the features √P·x and the
weights w/√P. The whitened error √λ ∘ (w − w*) is the same in both, so only λ changes, to λP.
"""

import functools
import weakref
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from sgdsweep.arrays import Floats
from sgdsweep.errors import InputError
from sgdsweep.problem.components import get_canonical_signs
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem, TrainingData, TrainingSet
from sgdsweep.spec.base import Choice, NonNegative
from sgdsweep.spec.processes import OBSERVABLES

_MIN_CURVATURE, _MAX_CURVATURE = 1e-100, 1e40  # the range that eigenvalues have, too
_training_sets = weakref.WeakKeyDictionary[TrainingSet, dict[object, tuple[TrainingSet, Floats]]]()


class Preconditioner(Choice):
    """A function P of the population's covariance, which multiplies each gradient.

    A subclass sets `kind`, declares the keys of the spec as fields, and defines `compute_factors`.

    Examples:
        >>> PowerPreconditioner(power=0.5).compute_factors(np.array([4.0, 0.0])).tolist()
        [0.5, 0.0]
    """

    is_identity: ClassVar[bool] = False

    def compute_factors(self, values: Floats) -> Floats:
        """Return P for each of the eigenvalues `values`, which may be 0."""
        raise NotImplementedError

    def compute_curvatures(self, values: Floats) -> Floats:
        """Return λP for each of the eigenvalues `values`."""
        return values * self.compute_factors(values)

    def validate_problem(self, problem: Problem) -> None:
        """Raise InputError if λP leaves the range in which the kernels are accurate."""
        with np.errstate(all="ignore"):
            curvatures = self.compute_curvatures((problem.unbinned or problem.levels).values)
        is_valid = (curvatures >= _MIN_CURVATURE) & (curvatures <= _MAX_CURVATURE)
        if not (self.is_identity or is_valid.all()):
            raise InputError(
                f"grid.preconditioner {self.label!r} at d = {problem.d} moves the eigenvalues out "
                "of the range from 1e-100 to 1e40; choose a power nearer to 0, or another damping"
            )


class NoPreconditioner(Preconditioner):
    kind = "none"
    is_identity = True

    def compute_factors(self, values: Floats) -> Floats:
        return np.ones_like(values)


class PowerPreconditioner(Preconditioner):
    """(H + damping)^−power. Without damping it is 0 on the null space, as a pseudoinverse is."""

    kind = "power"
    power: Annotated[float, Field(ge=-4, le=4)] = 1.0
    damping: NonNegative = 0.0

    def compute_factors(self, values: Floats) -> Floats:
        return self._divide_by_power(np.ones_like(values), values)

    def compute_curvatures(self, values: Floats) -> Floats:
        """One division makes H⁻¹H exactly 1, so that its levels can be merged."""
        return self._divide_by_power(values, values)

    def _divide_by_power(self, numerators: Floats, values: Floats) -> Floats:
        damped = values + self.damping
        quotients = numerators / np.where(damped > 0, damped, 1.0) ** self.power
        return np.where((damped > 0) | (self.power == 0), quotients, 0.0)


PRECONDITIONERS = (NoPreconditioner, PowerPreconditioner)


def precondition_problem(
    problem: Problem, preconditioner: Preconditioner, observables: tuple[str, ...] = ()
) -> Problem:
    """Return the problem on which a linear optimizer without `preconditioner` has the same errors.

    Args:
        problem: The problem, for a start at w = 0.
        preconditioner: What multiplies the gradient.
        observables: The quadratic observables that have to keep their values, beside the risk.
    """
    if preconditioner.is_identity:
        return problem
    if isinstance(problem.data, TrainingData):
        return _precondition_training_problem(problem, problem.data, preconditioner)
    names = tuple(name for name in observables if OBSERVABLES[name].power)
    return _precondition_population(problem, preconditioner, names)


@functools.lru_cache(maxsize=4)  # quadratures and limits are cached for each problem object
def _precondition_population(
    problem: Problem, preconditioner: Preconditioner, names: tuple[str, ...]
) -> Problem:
    def precondition_levels(levels: Levels) -> Levels:
        values = preconditioner.compute_curvatures(levels.values)
        weights = {n: OBSERVABLES[n].factor * levels.values ** OBSERVABLES[n].power for n in names}
        signal, weights = levels.signal * levels.values / values, weights | dict(levels.weights)
        return replace(levels, values=values, signal=signal, weights=weights).sort_descending()

    data = problem.data
    if data.rows is not None:  # its columns follow the order of the levels
        curvatures = preconditioner.compute_curvatures(problem.expand_levels()[0])
        data = replace(data, rows=data.rows[:, np.argsort(-curvatures, kind="stable")])
    in_old_basis = dict.fromkeys(["limit", "eigenvectors", "coordinates", "teacher"])
    return problem.map_levels(precondition_levels, data=data, **in_old_basis)


def _precondition_training_problem(
    problem: Problem, data: TrainingData, preconditioner: Preconditioner
) -> Problem:
    """P is not diagonal in the eigenbasis of the samples, so √P·Ĥ·√P is decomposed again."""
    values, signal = data.population.expand_levels()
    cached = _training_sets.get(data.training_set, {}).get(preconditioner)
    training_set, rotation = cached or _precondition_samples(
        data.training_set, values, preconditioner
    )
    # An entry is as large as the training set, so only the latest is kept.
    _training_sets[data.training_set] = {preconditioner: (training_set, rotation)}
    old_values, old_fit = problem.expand_levels()
    whitened_fit = (np.sqrt(old_values) * old_fit) @ rotation
    fit = whitened_fit / np.sqrt(training_set.eigenvalues)
    offset = training_set.mixing @ whitened_fit - np.sqrt(values) * signal
    data = replace(data, rows=training_set.rows, training_set=training_set, offset=offset)
    return data.to_problem(fit)


def _precondition_samples(
    samples: TrainingSet, values: Floats, preconditioner: Preconditioner
) -> tuple[TrainingSet, Floats]:
    """Return the training set √P·x, and the rotation from the old whitened rows to its own."""
    factors = preconditioner.compute_factors(values)
    root = samples.eigenvalues[:, None] * samples.mixing.T * np.sqrt(factors / values)
    left, singular, right = np.linalg.svd(root, full_matrices=False)
    signs = get_canonical_signs(right.T)
    rotation, mixing = left * signs, np.sqrt(values * factors)[:, None] * right.T * signs / singular
    rows = samples.rows @ rotation
    return replace(samples, eigenvalues=singular**2, rows=rows, mixing=mixing), rotation
