"""The initial error of each entry of W, for the predictors of matrix models."""

from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.models import Bilinear
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.starts import RandomStart
from sgdsweep.problem.teachers import get_teacher


class MatrixErrors(NamedTuple):
    """A problem whose risk is ½·Σ λᵢμⱼ·(W − W*)ᵢⱼ², in the eigenbasis."""

    row_values: Floats  # λ, with shape (d,), descending
    column_values: Floats  # μ, with shape (K,), descending; all 1 unless the model is bilinear
    squares: Floats  # E W*ᵢⱼ², with shape (d, K)
    start_variance: float  # of each entry of the initial W, whose mean is 0


def has_centered_start(config: TrialConfig) -> bool:
    """Return whether the initial W has mean 0, as `get_matrix_errors` requires."""
    is_random = isinstance(config.init, RandomStart) and config.init.overlap is None
    return config.starts_at_zero or is_random


def get_matrix_errors(problem: Problem, config: TrialConfig) -> MatrixErrors:
    """Return the spectra and the teacher of a vector, multi-output or bilinear model."""
    model, width, values = config.model, config.weight_shape.width, problem.expand_levels()[0]
    signal = problem.get_signal()[:, None]
    teacher = signal if model.is_vector else get_teacher(problem, width, config.seed)
    outputs = model.get_output_eigenvalues(width) if isinstance(model, Bilinear) else np.ones(width)
    variance = config.init.norm**2 / problem.d if isinstance(config.init, RandomStart) else 0.0
    return MatrixErrors(np.pad(values, (0, problem.d - values.size)), outputs, teacher**2, variance)
