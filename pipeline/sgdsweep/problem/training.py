"""Draw a fixed training set, and build the problem on it.

Training is least squares on Ĥ = XᵀX/n, with the fit ŵ as its signal and the fit's residuals as its
noise. That is an ordinary problem; only its evaluator refers to the population.
"""

from typing import Any

import numpy as np

from sgdsweep.problem.components import get_canonical_signs
from sgdsweep.problem.data_sources import TableData
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.noises import GaussianNoise, Noise
from sgdsweep.problem.problem import Problem, TrainingData, TrainingSet

MAX_ENTRIES = 10**8  # n·d of one training set
MAX_ALL_ENTRIES = 5 * 10**8  # of all training sets of a sweep, which a run holds together


def draw_training_set(population: Problem, sample_count: int, key: Any) -> TrainingSet:
    """Draw and decompose `sample_count` samples. For one `key`, a smaller set is a prefix."""
    values, rows = population.expand_levels()[0], population.data.rows
    if rows is None:
        table = create_generator(["samples", key]).standard_normal((sample_count, values.size))
    else:
        table = rows[:sample_count].copy()  # they are in a random order
    table *= np.sqrt(values / sample_count)
    left, singular, right = np.linalg.svd(table, full_matrices=False)
    signs = get_canonical_signs(right.T)
    left, right = left * signs, right * signs[:, None]
    is_positive = singular > singular[0] * np.finfo(float).eps * max(table.shape)
    return TrainingSet(
        eigenvalues=singular[is_positive] ** 2,
        rows=np.ascontiguousarray(left[:, is_positive]) * np.sqrt(sample_count),
        mixing=np.sqrt(values)[:, None] * right[is_positive].T / singular[is_positive],
        noise_scores=create_generator(["labels", key]).standard_normal(sample_count),
        hidden_scores=create_generator(["hidden", key]).standard_normal(sample_count),
    )


def build_training_problem(
    population: Problem, training_set: TrainingSet, sigma: float, noise_law: Noise
) -> Problem:
    """Label `training_set` by the signal of `population`, with noise of deviation `sigma`."""
    (values, signal), source = population.expand_levels(), population.data
    rows, roots, mixing = training_set.rows, np.sqrt(training_set.eigenvalues), training_set.mixing
    label_noise = sigma * noise_law.transform_normals(training_set.noise_scores)
    hidden = np.sqrt(2 * population.approximation_error) * training_set.hidden_scores
    noise = label_noise + hidden
    if source.residuals is not None:
        noise = source.residuals[: len(rows)]
    elif isinstance(noise_law, GaussianNoise):  # the sum of two normals is drawn as one
        noise = population.compute_noise_std(sigma) * training_set.noise_scores
    fitted_noise = noise @ rows / len(rows)
    # With no more samples than directions the fit is exact, which rounding must not hide.
    residuals = noise - rows @ fitted_noise if len(rows) > roots.size else np.zeros(len(rows))
    true_signal = roots * ((signal / np.sqrt(values)) @ mixing)
    fit = true_signal + fitted_noise / roots
    labels = source.labels if isinstance(source, TableData) else None
    data = TrainingData(
        rows=rows,
        residuals=residuals,
        fitted_sigma=float(np.sqrt(np.mean(residuals**2))),
        population=population,
        training_set=training_set,
        offset=mixing @ (roots * fit) - np.sqrt(values) * signal,
        true_signal=true_signal,
        sigma=sigma,
        true_predictions=rows @ (roots * true_signal) + hidden,
        label_noise=label_noise,
        labels=None if labels is None else labels[: len(rows)],
    )
    return data.to_problem(fit)
