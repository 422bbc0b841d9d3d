"""Convert a problem to its form in `sgdsweep_jax`: its arrays, its trials and its sources."""

from typing import Any

import jax
import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import COMMON_PARAMETERS, TrialConfig
from sgdsweep.methods.jax_adapters.models import create_kernel_model, draw_trial_values
from sgdsweep.methods.jax_adapters.optimizers import create_kernel_optimizer
from sgdsweep.methods.orders import Replacement
from sgdsweep.problem.data_sources import TableData
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.features import Gaussian, Mixture, Resample, StudentT
from sgdsweep.problem.frames import get_frame
from sgdsweep.problem.problem import Problem, TrainingData
from sgdsweep.problem.sources import Rows
from sgdsweep.problem.teachers import get_teacher
from sgdsweep_jax import gram, laws, sources
from sgdsweep_jax import problem as kernel
from sgdsweep_jax.driver import Trial
from sgdsweep_jax.interfaces import GradientSource
from sgdsweep_jax.models import Regression
lazy from sgdsweep.simulate.packing import draw_signals

_INVARIANT_OBSERVABLES = {
    *("risk", "source_risk", "gradient_norm", "distance", "overlap", "error_rate"),
    *("teacher_overlap", "student_overlap", "singular_values"),
}


def select_fresh_source(config: TrialConfig, batch_size: int) -> GradientSource:
    """Return the source of gradients for samples that are not rows of a table."""
    (d, width, teacher_width), features = config.weight_shape, config.features
    if config.process != "sgd":
        return laws.VectorLaw(batch_size, config.process)  # type: ignore[arg-type]
    if not isinstance(features, Gaussian | Mixture):
        degrees = features.df if isinstance(features, StudentT) else 0.0
        return sources.FreshSamples(batch_size, features.kind, degrees)  # type: ignore[arg-type]
    model = create_kernel_model(config, 0.0)
    field_count = width if model.depends_on_error_only else width + teacher_width
    return laws.select_gaussian_source(model, d, field_count, batch_size)


def select_gram_layout(
    config: TrialConfig, cell: Cell, is_isotropic: bool
) -> gram.GramLayout | None:
    """Return the layout of a run on a few rows, if such a run is exact and cheaper."""
    (d, width, teacher_width), method = config.weight_shape, cell.method
    commutes_with_rotations = (
        is_isotropic
        and isinstance(config.features, Gaussian | Mixture)
        and config.process == "sgd"
        and method.optimizer.is_linear
        and not config.has_training_set
        and cell.custom_parameters <= COMMON_PARAMETERS | {"model"}
        and set(config.observables) <= _INVARIANT_OBSERVABLES
    )
    if not commutes_with_rotations:
        return None
    batch_size = cell.get_max_batch(config.batch)
    matrix_count = 1 + create_kernel_optimizer(method).has_velocity + method.vectors.average  # type: ignore[attr-defined]
    layout = gram.plan_layout(teacher_width, width, matrix_count, batch_size)
    # The laws of regression have no cost in B, which the few rows have.
    has_law = isinstance(create_kernel_model(config, 0.0), Regression)
    is_cheaper = layout.is_cheaper(d) and not (
        has_law and batch_size * layout.row_count > d * width
    )
    return layout if is_cheaper else None


class ProblemConverter:
    """One problem in the coordinates of `config.basis`.

    Attributes:
        kernel_problem: Its spectrum, and its training and test sets.
        decay_mask: The factor on the weight decay of each row of W, with shape `(d,)`.
    """

    def __init__(
        self,
        problem: Problem,
        config: TrialConfig,
        sigma: float,
        layout: gram.GramLayout | None = None,
    ) -> None:
        """`sigma` matters only to a training set. With a `layout`, everything is on its rows."""
        self._problem, self._config, self._sigma, self._layout = problem, config, sigma, layout
        self._population = population = problem.population_problem
        self._frame = get_frame(problem, config.basis, config.seed)
        self._rotation = self._frame.rotation if self._frame else None
        self.decay_mask = self._frame.decay_mask if self._frame else np.ones(problem.d)
        values = population.expand_levels()[0]
        self._roots = np.sqrt(values)
        values = (
            values[: layout.row_count] if layout else np.pad(values, (0, problem.d - values.size))
        )
        preconditioner, test = config.preconditioner, population.test_eigenvalues
        self.kernel_problem = kernel.Problem(
            values,
            eigenvectors=self._rotation,
            preconditioner=None
            if preconditioner.is_identity
            else preconditioner.compute_factors(values),
            test_eigenvalues=test and test.get_values(np.arange(problem.d)),
            risk_offset=population.approximation_error * config.loss.is_squared,
        )
        if isinstance(problem.data, TrainingData) or self._resamples_labels:
            self.kernel_problem = self._add_tables(self.kernel_problem)

    @property
    def _resamples_labels(self) -> bool:
        return isinstance(self._config.features, Resample) and self._config.signal.sets_sigma

    @property
    def _is_plain_vector(self) -> bool:
        """Whether the teacher and the labels are those of the Numba engine."""
        return self._config.model.is_vector and not isinstance(self._config.features, Mixture)

    def create_trials(self, trial_indices: range) -> list[Trial]:
        """Return each trial's key, teacher and initial parameters."""
        config, trials = self._config, []
        stream_key = ["jax", config.seed, config.process, config.draw_key]
        teacher = self._get_teacher()
        for index in trial_indices:
            if self._population.has_random_signal:
                (signal,) = draw_signals(self._population, config.seed, range(index, index + 1))
                teacher = self._get_teacher(signal)
            values = draw_trial_values(config, teacher, index)
            if self._layout:
                values = gram.reduce_trial(values, self._layout.row_count)
            else:
                start = values.initial_parameters
                start = start._replace(weights=self._rotate(start.weights))
                values = values._replace(teacher=self._rotate(teacher), initial_parameters=start)
            key = create_generator([stream_key, index]).randint(2**32, size=2, dtype=np.uint32)
            trials.append(Trial(key, values))
        return trials

    def create_source(self, batch_size: int, sample_offset: int) -> GradientSource:
        """Return the source at one batch size, whose update k starts at `sample_offset` + k·B."""
        problem, config = self._problem, self._config
        if self._layout:
            width = config.weight_shape.width
            return gram.create_gram_source(problem.d, self._layout, width, batch_size)
        if config.process == "sgd" and self.kernel_problem.training_set:
            if isinstance(config.order, Replacement):
                return sources.TrainingRows(batch_size)
            return sources.ReshuffledRows(batch_size, sample_offset)
        if config.process == "sgd" and isinstance(config.features, Resample):
            assert problem.data.rows is not None
            rows = self._pad_columns(problem.data.rows)
            return sources.ResampledRows(batch_size, whitened_rows=rows)
        source = select_fresh_source(config, batch_size)
        if not problem.data.is_training_set:
            return source
        assert self._frame and isinstance(source, laws.VectorLaw)
        (values, fit), eigenvectors = problem.expand_levels(), self._frame.eigenvectors
        empirical = kernel.Problem(values, eigenvectors @ fit[:, None], eigenvectors)
        return laws.EmpiricalLaw(source, empirical, Regression(problem.data.fitted_sigma))

    def _get_teacher(self, signal: Floats | None = None) -> Floats:
        config = self._config
        if self._is_plain_vector:
            return (self._population.get_signal() if signal is None else signal)[:, None]
        return get_teacher(self._problem, config.weight_shape.teacher_width, config.seed, signal)

    def _rotate(self, matrix: Floats) -> Floats:
        return matrix if self._rotation is None else self._rotation @ matrix

    def _pad_columns(self, rows: Floats) -> Floats:
        return np.pad(rows, [(0, 0), (0, self._problem.d - rows.shape[1])])

    def _add_tables(self, base: kernel.Problem) -> kernel.Problem:
        data, table = self._problem.data, self._population.data
        if not isinstance(data, TrainingData):
            assert isinstance(table, TableData)
            return base._replace(training_set=self._convert_rows(table.training))
        assert self._frame
        rows, held_out = data.training_set.rows @ self._frame.factor, None
        if isinstance(table, TableData) and table.held_out:
            held_out = self._convert_rows(table.held_out)
        if self._config.signal.sets_sigma:
            assert isinstance(table, TableData)
            labels = self._get_table_labels(table.training)[: len(rows)]
            return base._replace(training_set=kernel.Table(rows, labels), test_set=held_out)
        if held_out:  # its labels have no noise, so the noise's part of the loss is added
            base = base._replace(risk_offset=self._config.weight_shape.width * self._sigma**2 / 2)
        labels = self._generate_labels(data, rows)
        return base._replace(training_set=kernel.Table(rows, labels), test_set=held_out)

    def _convert_rows(self, table_rows: Rows) -> kernel.Table:
        rows = self._rotate(self._pad_columns(table_rows.features * self._roots).T).T
        if self._config.signal.sets_sigma:
            return kernel.Table(rows, self._get_table_labels(table_rows))
        return kernel.Table(rows, rows @ self._rotate(self._get_teacher()))

    def _get_table_labels(self, rows: Rows) -> np.ndarray:
        config = self._config
        if config.model.has_classes:
            return np.asarray(rows.class_indices)
        labels = rows.class_indices if config.loss.label_model.is_binary else rows.targets
        return np.asarray(labels, float).reshape(len(rows.features), -1)

    def _generate_labels(self, data: TrainingData, rows: Floats) -> Any:
        """Return the teacher's labels of `rows`. A vector model has those of the Numba engine."""
        problem, config = self._problem, self._config
        if self._is_plain_vector:
            assert data.residuals is not None
            fits, labels = config.compute_row_labels(problem)
            return (fits + data.residuals if config.loss.is_squared else labels)[:, None]
        # Each row's own noise score is its key, so a smaller set is the start of a larger one.
        keys = np.ascontiguousarray(data.training_set.noise_scores).view(np.uint32).reshape(-1, 2)
        model = create_kernel_model(config, self._sigma)
        fields = rows @ self._rotate(self._get_teacher())
        return jax.device_get(sources.draw_labels(model, fields, keys))
