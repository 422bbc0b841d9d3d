"""How a run is scored. Trials and predictions take every observable from an `Evaluator`.

To score runs on other data, add an evaluator, and return it from `select_evaluator`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.data_sources import Iterates, TableData
from sgdsweep.problem.levels import Levels
from sgdsweep.problem.problem import Problem, RankedEigenvalues, TrainingData
from sgdsweep.spec.processes import OBSERVABLES

_PREDICTION_ROUNDING = 1e-9  # relative; a prediction is the sum of those of w* and of w − w*
_BLOCK_VALUES = 2**16  # predictions in one matrix product, so that they stay in the cache


class LossFunctions(NamedTuple):
    """What an evaluator needs of a loss other than the squared one."""

    evaluate: Callable[[Floats, Floats], Floats]  # the loss of each prediction and label
    integrate: Callable[[str, Floats, Floats, Floats], Floats]  # a mean, from |v|², v·t and |t|²
    training_rows: tuple[Floats, Floats] | None  # each row's prediction at v = 0, and its label


class Evaluator(Protocol):
    """The observables of one problem. v is its whitened error, √λ ∘ (w − w*)."""

    is_diagonal: bool
    """Whether a quadratic observable equals `weights @ v**2 + constant`, so a kernel can sum it."""

    def evaluate(self, name: str, iterates: Iterates, loss: LossFunctions | None = None) -> Floats:
        """Return the observable `name` at each time. `loss` is None for the squared loss."""

    def get_mode_weights(self, name: str, levels: Levels) -> Floats:
        """Return the coefficient of v² for each of `levels`, the problem's or their quadrature."""

    def get_constant(self, name: str, null_signal: Floats | float) -> Floats | float:
        """Return the constant term, given the squared norm of w* in the null space."""


# An evaluator must not refer to its own problem, which would then never be freed.
_held_out_evaluators = weakref.WeakKeyDictionary[Problem, Evaluator]()


def select_evaluator(problem: Problem) -> Evaluator:
    """Return the evaluator of `problem`."""
    data = problem.data
    if problem.test_eigenvalues:
        return ShiftedEvaluator(problem.test_eigenvalues)
    if not isinstance(data, TrainingData):
        return PopulationEvaluator(problem.approximation_error)
    table = data.population.data
    if not isinstance(table, TableData) or not table.held_out:
        return TrainingSetEvaluator(data)
    evaluator = HeldOutEvaluator(data, table.held_out.features, table.held_out_labels)
    return _held_out_evaluators.setdefault(problem, evaluator)  # which keeps its factorization


class PopulationEvaluator:
    """Scores a run on the distribution that its samples come from."""

    is_diagonal = True

    def __init__(self, approximation_error: float) -> None:
        self._approximation_error = approximation_error

    def evaluate(self, name: str, iterates: Iterates, loss: LossFunctions | None = None) -> Floats:
        errors, signal, values = iterates[:3]
        name = "risk" if name == "source_risk" else name
        if name == "overlap":
            w = errors + signal
            norms = np.linalg.norm(w, axis=-1) * np.linalg.norm(signal, axis=-1)
            return np.where(norms > 0, np.sum(w * signal, axis=-1) / norms, 0.0)
        if loss and name in ("risk", "error_rate"):
            sums = errors**2 @ values, errors * signal @ values, signal**2 @ values
            return loss.integrate(name, *sums)
        weights = OBSERVABLES[name].factor * values ** (OBSERVABLES[name].power + 1)
        return errors**2 @ weights + self.get_constant(name, 0.0)

    def get_mode_weights(self, name: str, levels: Levels) -> Floats:
        if name in levels.weights:
            return levels.weights[name]
        return OBSERVABLES[name].factor * levels.values ** OBSERVABLES[name].power

    def get_constant(self, name: str, null_signal: Floats | float) -> Floats | float:
        return {"risk": self._approximation_error, "distance": null_signal}.get(name, 0.0)


class ShiftedEvaluator(PopulationEvaluator):
    """Takes the risk and the error rate on a distribution with other eigenvalues."""

    def __init__(self, test_eigenvalues: RankedEigenvalues) -> None:
        super().__init__(0.0)
        self._test = test_eigenvalues

    def evaluate(self, name: str, iterates: Iterates, loss: LossFunctions | None = None) -> Floats:
        if name in ("risk", "error_rate"):
            ranks = np.arange(iterates.values.size) if iterates.ranks is None else iterates.ranks
            iterates = iterates._replace(values=self._test.get_values(ranks))
        return super().evaluate(name, iterates, loss)

    def get_constant(self, name: str, null_signal: Floats | float) -> Floats | float:
        if name == "risk":
            return self._test.null_value * null_signal / 2
        return super().get_constant(name, null_signal)


class TrainingSetEvaluator:
    """Scores a run on a training set by the population's evaluator, and adds `train_loss`."""

    is_diagonal = False

    def __init__(self, data: TrainingData) -> None:
        self._data, self._population = data, select_evaluator(data.population)

    def evaluate(self, name: str, iterates: Iterates, loss: LossFunctions | None = None) -> Floats:
        if name != "train_loss":
            return self._population.evaluate(name, iterates, loss)
        errors, rows = iterates.training_errors, self._data.training_set.rows
        assert errors is not None
        if not (loss and loss.training_rows):
            return np.sum(errors**2, axis=1) / 2 + self.get_constant(name, 0.0)
        return _average_over_rows(loss.evaluate, errors, rows, *loss.training_rows)

    def get_mode_weights(self, name: str, levels: Levels) -> Floats:
        if name == "train_loss":
            return np.full(levels.values.size, 0.5)
        population = self._data.population.levels
        weights = self._population.get_mode_weights(name, population)
        return np.repeat(weights, population.counts.astype(int)) @ self._data.training_set.mixing**2

    def get_constant(self, name: str, null_signal: Floats | float) -> Floats | float:
        if name == "train_loss":
            return (self._data.fitted_sigma or 0.0) ** 2 / 2
        return self._population.get_constant(name, null_signal)


class HeldOutEvaluator(TrainingSetEvaluator):
    """Takes the risk and the error rate on the whitened `rows` of a table that are held out.

    Without `labels`, they are those of w*, and the label noise adds its variance to the risk.
    """

    def __init__(self, data: TrainingData, rows: Floats, labels: Floats | None) -> None:
        super().__init__(data)
        values, signal = data.population.expand_levels()
        self._rows, self._fits = rows, rows @ (np.sqrt(values) * signal)
        self._labels = self._fits if labels is None else labels
        self._noise_variance = data.sigma**2 if labels is None else 0.0

    @functools.cached_property
    def _factor(self) -> Floats:
        """The mean squared residual is |factor @ (v, 1)|², for the population's error v."""
        table = np.column_stack([self._rows, self._fits - self._labels])
        return np.linalg.qr(table / np.sqrt(len(table)), mode="r")

    def evaluate(self, name: str, iterates: Iterates, loss: LossFunctions | None = None) -> Floats:
        if name not in ("risk", "error_rate"):
            return super().evaluate(name, iterates, loss)
        whitened = (iterates.errors * np.sqrt(iterates.values))[:, : self._rows.shape[1]]
        if loss is None:
            residuals = whitened @ self._factor[:, :-1].T + self._factor[:, -1]
            return np.asarray(np.sum(residuals**2, axis=-1) + self._noise_variance) / 2
        rounding = _PREDICTION_ROUNDING * (1 + np.abs(self._fits).max())

        def count_errors(predictions: Floats, labels: Floats) -> Floats:
            signs = np.where(np.abs(predictions) > rounding, np.sign(predictions), 0)
            return 0.5 + signs * (0.5 - labels)  # a prediction of 0 counts as half an error

        score = loss.evaluate if name == "risk" else count_errors
        return _average_over_rows(score, whitened, self._rows, self._fits, self._labels)

    def get_mode_weights(self, name: str, levels: Levels) -> Floats:
        if name != "risk":
            return super().get_mode_weights(name, levels)
        return np.sum((self._factor[:, :-1] @ self._data.training_set.mixing) ** 2, axis=0) / 2


def _average_over_rows(
    score: Callable[[Floats, Floats], Floats],
    errors: Floats,
    rows: Floats,
    fits: Floats,
    labels: Floats,
) -> Floats:
    """Return the mean of `score(rows @ v + fits, labels)` for each row v of `errors`.

    Each block of rows is read once for all times.
    """
    size = max(1, _BLOCK_VALUES // len(errors))
    blocks = (slice(start, start + size) for start in range(0, len(rows), size))
    sums = sum(score(errors @ rows[b].T + fits[b], labels[b]).sum(axis=1) for b in blocks)
    return np.asarray(sums / len(rows))
