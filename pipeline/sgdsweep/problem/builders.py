"""Build a `Problem` on fresh samples from a spectrum and a signal."""

import functools
from dataclasses import replace

import numpy as np
lazy from scipy.special import zeta

from sgdsweep.arrays import Floats
from sgdsweep.problem.data_sources import DataSource, TableData
from sgdsweep.problem.laws import Law
from sgdsweep.problem.levels import (
    Eigenvectors,
    EmbeddedModes,
    Levels,
    bin_levels,
    merge_equal_eigenvalues,
)
from sgdsweep.problem.problem import Problem
from sgdsweep.problem.signals import ArraySignal, PowerLawSignal, RandomSignal, Signal
from sgdsweep.problem.sources import InputData, Rows, add_intercept
from sgdsweep.problem.spectra import Dataset, Spectrum


def build_problem(spectrum: Spectrum, signal: Signal, d: int, source: InputData | None) -> Problem:
    """Build the problem without an embedding. Raises ValueError if it does not exist at `d`.

    `source` holds the numbers of a spectrum that comes from a file or an array.
    """
    values, counts = get_sorted_eigenvalues(spectrum, d, source)
    scale = float(np.sum(values * counts)) / d if spectrum.normalize else 1.0
    array, data = signal.compute_coordinates(d, source), DataSource()
    coordinates = teacher = eigenvectors = None
    if source:
        data = _build_data_source(source, values, array if signal.sets_sigma else None)
        if source.vectors is not None and d == len(source.vectors):
            eigenvectors = Eigenvectors(source.vectors)
    if array is None:
        squares = counts / d
    else:
        if signal.sets_sigma:  # so that scaling the features leaves the fitted labels as they are
            array = array * np.sqrt(scale)
        coordinates, teacher = _reduce_rows(array), array if array.ndim == 2 else None
        squares = np.add.reduceat(coordinates**2, (np.cumsum(counts) - counts).astype(np.int64))
    exact = merge_equal_eigenvalues(values / scale, counts, squares)
    is_random = isinstance(signal, RandomSignal)
    levels = bin_levels(exact, spectrum.levels, keep_risk=not is_random)
    unbinned, limit = None if levels is exact else exact, _build_limit(spectrum, signal)
    return Problem(
        d, levels, unbinned, limit, eigenvectors, coordinates, is_random, data=data, teacher=teacher
    )


def _reduce_rows(signal: Floats) -> Floats:
    """Return the one column of `signal`, or else the norm of each row."""
    return signal.ravel() if signal.size == len(signal) else np.linalg.norm(signal, axis=1)


def get_sorted_eigenvalues(
    spectrum: Spectrum, d: int, source: InputData | None
) -> tuple[Floats, Floats]:
    """Return the eigenvalues, largest first, and their multiplicities."""
    if source:
        if d > source.eigenvalues.size:
            raise ValueError(f"the file allows d up to {source.eigenvalues.size}; lower grid.d")
        values, counts = source.eigenvalues[:d], np.ones(d)
    else:
        values, multiplicities = spectrum.compute_eigenvalues(d), spectrum.get_multiplicities(d)
        order = np.argsort(-values, kind="stable")
        order = order[multiplicities[order] > 0]
        values, counts = values[order], multiplicities[order].astype(np.float64)
    if not values[0] > 0:
        raise ValueError("every eigenvalue is zero; raise d or choose another spectrum")
    if values[0] > 1e40 or values[values > 0][-1] < 1e-100:
        raise ValueError("positive eigenvalues must lie between 1e-100 and 1e40; rescale them")
    return values, counts


def _build_data_source(source: InputData, values: Floats, fit: Floats | None) -> DataSource:
    """Keep the components with positive `values`, which come first. A `fit` keeps the labels."""

    def select_components(rows: Rows) -> Rows:
        return rows._replace(features=rows.features[:, : np.count_nonzero(values > 0)])

    sigma = None
    if fit is not None:
        fit, target_count = np.sqrt(values) * _reduce_rows(fit), fit[0].size
        sigma = float(np.sqrt(max(0.0, source.target_variance - np.sum(fit**2) / target_count)))
    if not source.rows:
        return DataSource(fitted_sigma=sigma)
    training = select_components(source.rows)
    held_out = source.held_out and select_components(source.held_out)
    data = TableData(
        rows=training.features, fitted_sigma=sigma, training=training, held_out=held_out
    )
    if fit is None or training.targets is None or training.targets.ndim > 1:
        return data
    return replace(
        data,
        residuals=training.targets - training.features @ fit[values > 0],
        labels=training.targets,
        held_out_labels=held_out.targets if held_out else None,
    )


def build_classification_problem(
    spectrum: Spectrum, signal: Signal, d: int, source: InputData
) -> Problem:
    """Build the problem on a table's classes. Its intercept makes the dimension d + 1."""
    get_sorted_eigenvalues(spectrum, d, source)  # which refuses a d that the table does not have
    if not source.held_out or not source.rows or not source.class_count:
        raise ValueError("the target has no classes; list the labels that count as 1 in positive")
    labels = np.array(source.rows.class_indices, float)
    held_out_labels = np.array(source.held_out.class_indices, float)
    if not source.target_variance:  # with one class, the divergence threshold would be 0
        source = replace(source, rows=source.rows._replace(targets=labels - 0.5))
    source, index = add_intercept(source, d, normalize=spectrum.normalize)
    problem = build_problem(spectrum.model_copy(update={"normalize": False}), signal, d + 1, source)
    assert isinstance(problem.data, TableData) and isinstance(spectrum, Dataset)
    data = replace(problem.data, labels=labels, held_out_labels=held_out_labels)
    data = data if spectrum.intercept_decay else replace(data, free_intercept_index=index)
    return replace(problem, data=data, teacher=None)


def build_embedded_problem(
    spectrum: Spectrum, d: int, modes: EmbeddedModes, fitted_sigma: float | None
) -> Problem:
    """Build the problem that a model with an embedding sees."""
    exact = modes.to_levels()
    levels = bin_levels(exact, spectrum.levels, keep_risk=True)
    finest = modes.refined.to_levels() if modes.refined else exact
    return Problem(
        d,
        levels,
        unbinned=None if levels is finest else finest,
        eigenvectors=modes.eigenvectors,
        approximation_error=modes.approximation_error,
        error_bound=modes.error_bound,
        data=DataSource(fitted_sigma=fitted_sigma),
    )


@functools.lru_cache(maxsize=4)
def scale_signal(problem: Problem, scale: float) -> Problem:
    """Return `problem` with w* multiplied by `scale`."""

    def scale_levels(levels: Levels) -> Levels:
        signal, null_signal = scale**2 * levels.signal, scale**2 * levels.null_signal
        return replace(levels, signal=signal, null_signal=null_signal)

    return problem.map_levels(
        scale_levels,
        coordinates=None if problem.coordinates is None else scale * problem.coordinates,
        limit=problem.limit and (problem.limit[0], scale_levels(problem.limit[1])),
        approximation_error=scale**2 * problem.approximation_error,
        signal_scale=scale,
        teacher=None if problem.teacher is None else scale * problem.teacher,
    )


@functools.lru_cache(maxsize=64)
def _build_limit(spectrum: Spectrum, signal: Signal) -> tuple[Law, Levels] | None:
    """Return the law as d → ∞, and the same as levels whose counts are fractions of d."""
    law, is_power_law = spectrum.build_limiting_law(), isinstance(signal, PowerLawSignal)
    beta = signal.beta if isinstance(signal, PowerLawSignal) else np.inf
    if law is None or isinstance(signal, ArraySignal) or beta <= 0.5:
        return None
    law = law.normalize_mean() if spectrum.normalize else law
    values, masses, squares = law.nodes, law.masses, law.masses
    if is_power_law:  # a summable signal lies on the leading eigenvalues, which have no mass
        tails = zeta(2 * beta, np.arange(1, law.leading.size + 1))
        values = np.append(values, law.leading)
        squares = np.append(0 * masses, -np.diff(tails, append=0.0))
        masses = np.append(masses, np.full(law.leading.size, 1e-20))
    order = np.argsort(-values)
    return law, merge_equal_eigenvalues(values[order], masses[order], squares[order])
