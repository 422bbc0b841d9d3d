"""The driver and `WeightDynamics`, against literal loops over the same draws."""

import ast
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import sgdsweep_jax
from sgdsweep_jax import observables
from sgdsweep_jax.driver import Cell, Stage, Trial, run_trials
from sgdsweep_jax.dynamics import CellValues, TrialValues, WeightDynamics
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.laws import VectorLaw, WishartLaw
from sgdsweep_jax.models import Regression
from sgdsweep_jax.muon import create_muon
from sgdsweep_jax.optimizers import LinearOptimizer, OptaxOptimizer
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.sources import FreshSamples

EIGENVALUES = 1 / np.arange(1, 7)


def create_trials(indices, width=1):
    teachers = [np.random.default_rng(index).standard_normal((6, width)) for index in indices]
    return [
        Trial(np.array([7, index], np.uint32), TrialValues(teacher, Parameters(0 * teacher)))
        for index, teacher in zip(indices, teachers, strict=True)
    ]


def create_cell(step_size, steps, sigma=0.1, width=1):
    values = CellValues(Regression(sigma, width), LinearOptimizer())
    return Cell(values, lambda k: UpdateInputs(k, step_size, 1.0), np.array(steps), sigma**2)


def run_vector_trials(cells, indices, **options):
    stage = Stage(0, WeightDynamics(Problem(EIGENVALUES), VectorLaw(2)))
    return run_trials([stage], cells, create_trials(indices), **options)


def test_package_imports_only_jax_optax_and_numpy_and_parses_on_python_3_12():
    allowed = {*sys.stdlib_module_names, "jax", "jaxlib", "optax", "numpy", "sgdsweep_jax"}
    for path in Path(sgdsweep_jax.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"), feature_version=(3, 12))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                assert module.split(".")[0] in allowed, path.name


@pytest.mark.long
def test_all_options_together_match_literal_loop():
    generator, sigma, decay, clip = np.random.default_rng(0), 0.3, 0.05, 1.5
    eigenvectors = np.linalg.qr(generator.standard_normal((6, 6)))[0]
    preconditioner, test_eigenvalues = generator.uniform(0.5, 2, (2, 6))
    problem = Problem(EIGENVALUES, None, eigenvectors, preconditioner, test_eigenvalues)
    function = observables.FunctionObservable(
        lambda w, w_star, eigenvalues: eigenvalues @ (w - w_star), ("w", "w_star", "eigenvalues")
    )
    recorded = ("weights", observables.get_weights), ("function", function)
    stages = [
        Stage(start, WeightDynamics(problem, FreshSamples(size), recorded, has_average=True))
        for start, size in ((0, 1), (13, 4))
    ]
    model, (trial,) = Regression(sigma, 2), create_trials([5], 2)
    values = CellValues(model, OptaxOptimizer(optax.adam, (("b2", 0.9),)), decay, clip)
    cell = Cell(values, lambda k: UpdateInputs(k, 0.2 / (1 + k / 9), 0.3), np.array([0, 7, 7, 40]))

    teacher = trial.values.teacher
    weights = average = 0 * teacher
    averages, adam = [average], optax.scale_by_adam(b2=0.9)
    with jax.enable_x64():
        state = adam.init(weights)
        for k in range(40):
            source = stages[k >= 13].dynamics.source
            normals, noise = source.draw_block(trial.key[None], k, 1, problem, model)
            samples = np.sqrt(EIGENVALUES) * np.array(normals[0, 0], float) @ eigenvectors.T
            residuals = samples @ (weights - teacher) - sigma * np.array(noise[0, 0], float)
            gradient = samples.T @ residuals / len(samples)
            gradient *= min(1, clip / np.linalg.norm(gradient))
            gradient = eigenvectors * preconditioner @ eigenvectors.T @ gradient
            direction, state = adam.update(gradient, state)
            weights = weights - 0.2 / (1 + k / 9) * (np.array(direction) + decay * weights)
            average = 0.7 * average + 0.3 * weights
            averages.append(average)
    errors = eigenvectors.T @ (np.array(averages) - teacher)
    risks = np.sum(test_eigenvalues[:, None] * errors**2, (1, 2)) / 2

    records = run_trials(stages, [cell], [trial], [risks[20] * (1 + 1e-5), 1e-9])
    curves = {name: values[0, 0] for name, values in records.curves.items()}
    steps = cell.record_steps
    np.testing.assert_allclose(
        curves["weights"], eigenvectors.T @ np.array(averages)[steps], atol=1e-6
    )
    np.testing.assert_allclose(curves["risk"], risks[steps], rtol=1e-6)
    np.testing.assert_allclose(curves["function"], EIGENVALUES @ errors[steps], atol=1e-6)
    assert records.passages[0, 0].tolist() == [np.argmax(risks <= risks[20]), np.inf]


@pytest.mark.long
def test_run_does_not_depend_on_other_runs_or_record_times():
    alone = run_vector_trials([create_cell(0.1, [0, 1500, 3000])], [10]).curves["risk"]
    cells = [create_cell(0.3, [0, 5, 9], sigma=1.0), create_cell(0.1, [11, 1500, 3000])]
    together = run_vector_trials(cells, range(12)).curves["risk"]
    tolerance = 0 if jax.default_backend() == "cpu" else 1e-9  # a GPU's tiles vary in shape
    np.testing.assert_allclose(together[1, 10, 1:], alone[0, 0, 1:], rtol=tolerance)
    assert len(set(together[1, :, 2])) == 12


@pytest.mark.long
def test_diverged_run_stays_infinite_even_if_it_recovers():
    recovering = create_cell(0, [0, 1, 3000])._replace(
        get_inputs=lambda k: UpdateInputs(k, np.where(k < 20, 30.0, 0.3), 1.0)
    )
    cells = [recovering, create_cell(0.3, [0, 1, 3000]), create_cell(50.0, [0, 1, 10**9])]
    risks = run_vector_trials(cells, range(8)).curves["risk"]
    assert np.isfinite(risks[:, :, :2]).all()
    assert np.isposinf(risks[[0, 2], :, 2]).all()
    assert (risks[1, :, 2] < 0.1).all()


@pytest.mark.long
def test_cancellation_interrupts_long_run():
    call_count = 0

    def raise_if_cancelled():
        nonlocal call_count
        call_count += 1
        if call_count == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_vector_trials(
            [create_cell(0.1, [0, 10**9])], [0], raise_if_cancelled=raise_if_cancelled
        )


@pytest.mark.long
def test_noiseless_run_converges_despite_single_precision_products():
    teacher = np.random.default_rng(0).standard_normal((16, 16))
    trial = Trial(np.array([0, 0], np.uint32), TrialValues(teacher, Parameters(0 * teacher)))
    stage = Stage(0, WeightDynamics(Problem(np.ones(16)), WishartLaw(32)))
    records = run_trials([stage], [create_cell(0.5, [0, 200], 0.0, 16)], [trial])
    assert records.curves["risk"][0, 0, -1] < 1e-25
    assert not jax.config.jax_enable_x64


@pytest.mark.long
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_muon_matches_optax_and_polar_factor(shape):
    gradients = np.random.default_rng(0).standard_normal((4, *shape))

    def compute_updates(transformation):
        def update(state, gradient):
            return transformation.update(gradient, state, 0 * gradient)[::-1]

        return np.asarray(jax.lax.scan(update, transformation.init(gradients[0]), gradients)[1])

    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        expected = compute_updates(optax.contrib.muon(0.5, beta=0.8))
        np.testing.assert_allclose(compute_updates(create_muon(0.5, 0.8)), expected, atol=1e-5)
        gradients = gradients[..., :2] @ gradients[:, :2]  # of rank 2
        exact = compute_updates(create_muon(1.0, 0.0, exact=True))
    left, _, right = np.linalg.svd(gradients)
    scale = max(1, shape[1] / shape[0]) ** 0.5
    np.testing.assert_allclose(exact, -scale * left[..., :2] @ right[:, :2], atol=1e-9)
