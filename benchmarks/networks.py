"""Two-layer erf networks against literal loops. Times of trials are for each update and run."""

from benchmarks import timing

timing.pin_to_one_core()

import math

import jax
import jax.numpy as jnp
import numba
import numpy as np

from sgdsweep.theory.order_parameters.curves import group_rows, solve_order_parameters
from sgdsweep_jax.devices import get_single_threaded_cpu
from sgdsweep_jax.driver import Cell, Stage, Trial, run_trials, use_device
from sgdsweep_jax.dynamics import CellValues, TrialValues, WeightDynamics
from sgdsweep_jax.gram import GramDynamics, create_gram_source, plan_layout, reduce_trial
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.laws import select_gaussian_source
from sgdsweep_jax.models import Regression
from sgdsweep_jax.optimizers import LinearOptimizer
from sgdsweep_jax.order_parameters import build_start
from sgdsweep_jax.problem import Parameters, Problem
from sgdsweep_jax.two_layer import TwoLayer

SIGMA, GAMMA, RUN_COUNT = 0.1, 0.5, 8


def create_network(d, width):
    teacher, rest = np.hsplit(
        np.linalg.qr(np.random.default_rng(0).normal(size=(d, 2 * width)))[0], 2
    )
    model = TwoLayer(Regression(SIGMA), np.ones(width), np.ones(width))
    return model, TrialValues(teacher, Parameters(0.03 * teacher + rest))


def create_kernel_workload(eigenvalues, width, batch_size, update_count):
    d = eigenvalues.size
    model, values = create_network(d, width)
    if np.ptp(eigenvalues):
        source = select_gaussian_source(model, d, 2 * width, batch_size)
        dynamics = WeightDynamics(Problem(eigenvalues), source)
    else:
        layout = plan_layout(width, width, 1, batch_size)
        values = reduce_trial(values, layout.row_count)
        source = create_gram_source(d, layout, width, batch_size)
        dynamics = GramDynamics(Problem(np.ones(layout.row_count)), source, layout=layout)
    trials = [Trial(np.array([0, index], np.uint32), values) for index in range(RUN_COUNT)]
    cell = Cell(
        CellValues(model, LinearOptimizer()),
        lambda k: UpdateInputs(k, GAMMA / d, 1.0),
        np.array([0, update_count]),
    )
    return lambda: run_trials([Stage(0, dynamics)], [cell], trials), update_count * RUN_COUNT


@numba.njit(fastmath=True)
def run_numba_loop(weights, teacher, update_count, generator):
    width, d = weights.shape
    x, slopes = np.empty(d), np.empty(width)
    for _ in range(update_count):
        for i in range(d):
            x[i] = generator.standard_normal()
        residual = SIGMA * generator.standard_normal()
        for k in range(width):
            field = teacher_field = 0.0
            for i in range(d):
                field += weights[k, i] * x[i]
                teacher_field += teacher[k, i] * x[i]
            residual += math.erf(field / 2**0.5) - math.erf(teacher_field / 2**0.5)
            slopes[k] = (2 / math.pi) ** 0.5 * math.exp(-(field**2) / 2)
        for k in range(width):
            factor = GAMMA / d * residual * slopes[k]
            for i in range(d):
                weights[k, i] -= factor * x[i]


def create_numba_workload(d, width, update_count):
    teacher, (weights, _), _ = create_network(d, width)[1]
    arguments = weights.T.copy(), teacher.T.copy(), update_count, np.random.default_rng(0)
    return lambda: run_numba_loop(*arguments), update_count


def create_jax_workload(eigenvalues, width, batch_size, update_count, run_count):
    """Return a float32 scan over updates, mapped over runs."""
    d = eigenvalues.size
    teacher, (start, _), _ = jax.tree.map(jnp.float32, create_network(d, width)[1])

    def compute_loss(weights, key):
        sample_key, noise_key = jax.random.split(key)
        x = jnp.sqrt(eigenvalues) * jax.random.normal(sample_key, (batch_size, d))
        gaps = jax.lax.erf(x @ weights / 2**0.5) - jax.lax.erf(x @ teacher / 2**0.5)
        residuals = gaps.sum(1) - SIGMA * jax.random.normal(noise_key, (batch_size,))
        return jnp.mean(residuals**2) / 2

    def update(weights, key):
        return weights - GAMMA / d * jax.grad(compute_loss)(weights, key), None

    run = jax.jit(jax.vmap(lambda keys: jax.lax.scan(update, start, keys)[0]))
    keys = jax.random.split(jax.random.key(0), (run_count, update_count))
    return lambda: run(keys).block_until_ready(), update_count * run_count


def compare_workloads(label, target, workload, **baselines):
    for run, _ in workload, *baselines.values():
        run()
    seconds, *others = timing.time_workloads(workload, *baselines.values(), rounds=3)
    baseline_seconds, name = min(zip(others, baselines, strict=True))
    timing.report_speedup(label, seconds, name, baseline_seconds, target)


def time_curve():
    d = 1000
    (model, values), eigenvalues = create_network(d, 4), np.ones(d)

    def solve():
        start = build_start(model, eigenvalues, group_rows(eigenvalues), values)
        updates = range(0, 1000 * d + 1, 5 * d)
        solve_order_parameters([start], lambda k: np.full((k.size, 3), [GAMMA / d, 1, 0]), updates)

    with use_device(get_single_threaded_cpu()):  # as in the predictor
        (seconds,) = timing.time_calls(solve)
    label = "a curve of 1,000 epochs, K = M = 4, isotropic"
    timing.report_value(label, timing.format_duration(seconds), "≤ 0.2 s", seconds <= 0.2)


if __name__ == "__main__":
    for label, target, d, width in (
        ("erf, K = M = 4, d = 1,000, B = 1", 25, 1000, 4),
        ("the same at d = 10⁶", 20_000, 10**6, 4),
        ("K = M = 16, d = 1,000", 4, 1000, 16),
    ):
        compare_workloads(
            label,
            target,
            create_kernel_workload(np.ones(d), width, 1, 200_000 // width),
            Numba=create_numba_workload(d, width, 10**7 // d),
            JAX=create_jax_workload(np.ones(d), width, 1, 2 * 10**6 // d, RUN_COUNT),
        )
    ramp = np.arange(1000, 0, -1) / 1000
    compare_workloads(
        "a ramp spectrum, K = M = 4, B = 1,024",
        50,
        create_kernel_workload(ramp, 4, 1024, 200),
        JAX=create_jax_workload(ramp, 4, 1024, 10, 2),
    )
    time_curve()
