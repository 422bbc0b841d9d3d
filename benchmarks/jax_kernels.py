"""The JAX kernels against literal float32 scripts. Times are for each update and run.

This section needs only JAX, Optax and NumPy. It takes one core, or a GPU with the argument `gpu`:

    PYTHONPATH=pipeline python -m benchmarks.jax_kernels gpu
"""

import sys

from benchmarks import timing

USES_GPU = "gpu" in sys.argv[1:]
if not USES_GPU:
    timing.pin_to_one_core()

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdsweep_jax.devices import find_gpu, get_single_threaded_cpu
from sgdsweep_jax.driver import Cell, Stage, Trial, run_trials
from sgdsweep_jax.dynamics import CellValues, TrialValues, WeightDynamics
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.laws import select_gaussian_source
from sgdsweep_jax.models import Bilinear, Regression, Softmax
from sgdsweep_jax.muon import create_muon
from sgdsweep_jax.optimizers import OptaxOptimizer
from sgdsweep_jax.problem import Parameters, Problem

jax.config.update("jax_default_device", jax.devices("gpu" if USES_GPU else "cpu")[0])
SIGMA, STEP_SIZE = 0.1, 1e-4


def create_kernel_workload(name, factory, shape, batch_size, updates, trial_count, cell_count):
    d, width = shape
    model = {
        "regression": Regression(SIGMA, width),
        "bilinear": Bilinear(SIGMA, np.ones(width)),
        "softmax": Softmax(),
    }[name]
    field_count = width if model.depends_on_error_only else 2 * width
    source = select_gaussian_source(model, d, field_count, batch_size)
    dynamics = WeightDynamics(Problem(np.arange(d, 0, -1) / d), source, is_vector=width == 1)
    teacher = np.random.default_rng(0).standard_normal(shape) / np.sqrt(d)
    values = TrialValues(teacher, Parameters(np.zeros(shape)))
    trials = [Trial(np.array([0, index], np.uint32), values) for index in range(trial_count)]
    cells = [
        Cell(
            CellValues(model, OptaxOptimizer(factory)),
            lambda k, step_size=step_size: UpdateInputs(k, step_size, 1.0),
            np.array([0, updates]),
        )
        for step_size in STEP_SIZE * np.arange(1, cell_count + 1)
    ]
    device = find_gpu() if USES_GPU else get_single_threaded_cpu()
    return (
        lambda: run_trials([Stage(0, dynamics)], cells, trials, device=device),
        updates * trial_count * cell_count,
    )


def create_literal_workload(name, factory, shape, batch_size, updates, trial_count, cell_count):
    """Return a scan over updates, mapped over runs that each draw their own samples."""
    d = shape[0]
    roots = jnp.sqrt(jnp.arange(d, 0, -1) / d)
    teacher = jax.random.normal(jax.random.key(0), shape) / np.sqrt(d)

    def compute_loss(weights, key):
        sample_key, input_key, noise_key = jax.random.split(key, 3)
        samples = roots * jax.random.normal(sample_key, (batch_size, d))
        if name == "softmax":
            labels = jax.random.categorical(noise_key, samples @ teacher)
            return optax.softmax_cross_entropy_with_integer_labels(samples @ weights, labels).mean()
        residuals = samples @ (weights - teacher)
        if name == "bilinear":
            residuals = jnp.sum(residuals * jax.random.normal(input_key, residuals.shape), axis=1)
        residuals -= SIGMA * jax.random.normal(noise_key, residuals.shape)
        return jnp.sum(residuals**2) / (2 * batch_size)

    def run(key, step_size):
        optimizer = factory(step_size)

        def update(carry, key):
            weights, state = carry
            steps, state = optimizer.update(jax.grad(compute_loss)(weights, key), state, weights)
            return (optax.apply_updates(weights, steps), state), None

        weights = jnp.zeros(shape)
        carry = weights, optimizer.init(weights)
        return jax.lax.scan(update, carry, jax.random.split(key, updates))[0][0]

    run_count = trial_count * cell_count
    keys, run_all = jax.random.split(jax.random.key(1), run_count), jax.jit(jax.vmap(run))
    step_sizes = jnp.tile(STEP_SIZE * jnp.arange(1, cell_count + 1), trial_count)
    return lambda: run_all(keys, step_sizes).block_until_ready(), updates * run_count


def compare_kernels(label, target, setting, batch_size, kernel_counts, literal_counts):
    """The counts are those of updates, trials and step sizes."""
    name, kernel_factory, literal_factory, shape = setting
    workloads = (
        create_kernel_workload(name, kernel_factory, shape, batch_size, *kernel_counts),
        create_literal_workload(name, literal_factory, shape, batch_size, *literal_counts),
    )
    for run, _ in workloads:
        run()
    kernel_seconds, literal_seconds = timing.time_workloads(*workloads, rounds=3)
    timing.report_speedup(
        f"{label}, B = {batch_size:,}", kernel_seconds, "Optax", literal_seconds, target
    )


ADAM, MUON = (optax.adam, optax.adam), (create_muon, optax.contrib.muon)
VECTOR, SOFTMAX = ("regression", *ADAM, (1000, 1)), ("softmax", *ADAM, (1000, 10))
MULTI_OUTPUT, BILINEAR = ("regression", *MUON, (128, 128)), ("bilinear", *MUON, (200, 200))
CPU_ROWS = (
    ("wrapped Adam, d = 1,000", 3, VECTOR, 1, (4000, 8, 1), (1000, 8, 1)),
    ("the same with eight step sizes", 3, VECTOR, 1, (1000, 8, 8), (1000, 8, 1)),
    ("wrapped Adam, d = 1,000", 300, VECTOR, 256, (4000, 8, 1), (8, 4, 1)),
    ("Muon, multi-output, 128 × 128", 60, MULTI_OUTPUT, 16384, (100, 2, 1), (2, 1, 1)),
    ("Muon, bilinear, 200 × 200, eight step sizes", 1.5, BILINEAR, 200, (10, 1, 8), (10, 1, 8)),
)
GPU_ROWS = (
    ("Muon, multi-output, 128 × 128, 64 runs", 5, MULTI_OUTPUT, 16384, (200, 8, 8), (20, 8, 8)),
    *(
        (f"{label}, {trials} × {cells} runs", 1, setting, 1, *[(1000, trials, cells)] * 2)
        for label, setting in (
            ("Adam, vector, d = 1,000", VECTOR),
            ("Adam, softmax, 1,000 × 10", SOFTMAX),
            ("Muon, multi-output, 128 × 128", MULTI_OUTPUT),
            ("Muon, bilinear, 200 × 200", BILINEAR),
        )
        for trials, cells in ((8, 1), (16, 8))
    ),
)

if __name__ == "__main__":
    for row in GPU_ROWS if USES_GPU else CPU_ROWS:
        compare_kernels(*row)
