"""Run cells on the kernels of `sgdsweep_jax`."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.cancellation import raise_if_cancelled
from sgdsweep.methods.cell import Cell
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.jax_adapters.models import create_kernel_model
from sgdsweep.methods.jax_adapters.optimizers import create_kernel_optimizer
from sgdsweep.methods.jax_adapters.runtime import select_device
from sgdsweep.problem.bases import EigenBasis
from sgdsweep.problem.problem import Problem
from sgdsweep.simulate.jax_engine.problems import ProblemConverter, select_gram_layout
from sgdsweep_jax import driver, observables
from sgdsweep_jax.dynamics import CellValues, WeightDynamics
from sgdsweep_jax.gram import GramDynamics, GramLayout
from sgdsweep_jax.interfaces import UpdateInputs

KERNEL_OBSERVABLES: dict[str, observables.Observable] = {
    "source_risk": observables.compute_source_risk,
    "gradient_norm": observables.compute_gradient_norm,
    "distance": observables.compute_distance,
    "train_loss": observables.compute_train_loss,
    "overlap": observables.compute_overlap,
    "error_rate": observables.compute_error_rate,
    "teacher_overlap": observables.compute_teacher_overlap,
    "student_overlap": observables.compute_student_overlap,
    "singular_values": observables.compute_singular_values,
    "weights": observables.get_weights,
}
_MAX_TRIAL_VALUES = 2**24  # entries of the teachers and initial weights that are held at once


def run_jax_trials(
    problem: Problem, config: TrialConfig, cells: Sequence[Cell], trial_indices: range
) -> dict[str, Floats]:
    """Return the variables of `TrialEngine.run_trials`."""
    # Cells share a compiled program if their values have one structure.
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, cell in enumerate(cells):
        structure = jax.tree.structure(_convert_cell(problem, config, cell, 1.0).values)
        stages = tuple((start, size) for start, _, size in cell.get_batch_segments(config.batch))
        layout = select_gram_layout(config, cell, problem.levels.counts[0] == problem.d)
        groups[layout, structure, stages, cell.method.vectors.average].append(index)
    d, width, teacher_width = config.weight_shape
    results: dict[str, Floats] = {}
    device = select_device(config.device)
    with driver.use_device(device):
        for (layout, *_), indices in groups.items():
            row_count = layout.row_count if layout else d
            part_size = max(1, _MAX_TRIAL_VALUES // (row_count * (width + teacher_width)))
            for start in range(0, len(trial_indices), part_size):
                part, group = slice(start, start + part_size), [cells[i] for i in indices]
                values = _run_group(problem, config, group, trial_indices[part], layout, device)
                for name, array in values.items():
                    shape = len(cells), len(trial_indices), *array.shape[2:]
                    results.setdefault(name, np.empty(shape))[indices, part] = array
    return results


def _run_group(
    problem: Problem,
    config: TrialConfig,
    cells: list[Cell],
    trial_indices: range,
    layout: GramLayout | None,
    device: Any,
) -> dict[str, Floats]:
    method = cells[0].method
    if method.optimizer.is_linear:  # it has the same law in every basis, and this one is cheapest
        config = config._replace(basis=EigenBasis())
    converter = ProblemConverter(problem, config, cells[0].sigma, layout)
    create_dynamics = functools.partial(GramDynamics, layout=layout) if layout else WeightDynamics
    recorded = tuple(
        (name, _get_kernel_observable(config, name)) for name in config.observables[1:]
    )
    stages, sample_count = [], 0
    for start, stop, batch_size in cells[0].get_batch_segments(config.batch):
        source = converter.create_source(batch_size, sample_count - start * batch_size)
        dynamics = create_dynamics(
            converter.kernel_problem,
            source,
            recorded,
            method.vectors.average,
            config.model.is_vector,
        )
        stages.append(driver.Stage(start, dynamics))
        sample_count += (stop - start) * batch_size
    mask = converter.decay_mask if config.model.is_vector else converter.decay_mask[:, None]
    curves, passages = driver.run_trials(
        stages,
        [_convert_cell(problem, config, cell, 1.0 if mask.all() else mask) for cell in cells],
        converter.create_trials(trial_indices),
        config.targets,
        device=device,
        raise_if_cancelled=raise_if_cancelled,
    )
    return curves | {"steps_to_target": passages} if config.targets else curves


def _get_kernel_observable(config: TrialConfig, name: str) -> observables.Observable:
    if function := config.observable_definitions[name].function:
        return observables.FunctionObservable(function, function.inputs)
    return KERNEL_OBSERVABLES[name]


def _convert_cell(
    problem: Problem, config: TrialConfig, cell: Cell, decay_mask: Any
) -> driver.Cell:
    method, population = cell.method, problem.population_problem

    def get_inputs(update_indices: Floats) -> UpdateInputs:
        k = np.minimum(update_indices, max(cell.horizon - 1, 0))  # later ones are never recorded
        inputs = UpdateInputs(
            update_indices, cell.compute_step_sizes(k), cell.compute_average_weights(k)
        )
        if not method.optimizer.is_linear:
            return inputs
        beta, _, a, b = method.compute_coefficients(k)
        return inputs._replace(coefficients=(beta, a, b))

    values = CellValues(
        create_kernel_model(config, cell.sigma, population.approximation_error),
        create_kernel_optimizer(method, cell.eta),
        method.weight_decay * decay_mask if method.weight_decay else None,
        method.clip if method.clip < math.inf else None,
    )
    noise_variance = 1.0 if config.has_class_labels else config.weight_shape.width * cell.sigma**2
    return driver.Cell(values, get_inputs, cell.moving_steps, noise_variance)
