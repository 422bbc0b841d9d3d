"""The cost of one update, on one core. Times are for each update, trial and step size."""

from benchmarks import timing

timing.pin_to_one_core()

import importlib.util

import numba
import numpy as np

from benchmarks import baselines, workloads
from sgdsweep.simd import LANES, allocate_aligned
from sgdsweep.simulate.generators import distributions

GAMMAS = np.linspace(0.3, 1.7, 8)


def prepare_trials(updates, **keys):
    return workloads.prepare_trials(updates, **keys), 8 * updates * np.size(keys.get("gamma", 1))


def prepare_numba_loop(d, updates):
    values = baselines.build_ramp(d)
    return lambda: baselines.run_numba_sgd(values, 1 / d, updates), updates


def prepare_numpy_loop(d, updates, batch=1, trials=32):
    values = baselines.build_ramp(d)
    return lambda: baselines.run_numpy_sgd(values, 1 / d, updates, trials, batch), updates * trials


for d in 64, 1000, 1024, 30_000:
    updates = 10**7 // d
    one, loop, vectorised = timing.time_workloads(
        prepare_trials(updates, d=d),
        prepare_numba_loop(d, updates),
        prepare_numpy_loop(d, updates // 80),
    )
    timing.report_speedup(f"one γ, d = {d:,}", one, "Numba", loop, 6)
    timing.report_speedup(f"one γ, d = {d:,}", one, "NumPy", vectorised, 15)

plain, loop = prepare_trials(10_000, d=1024), prepare_numba_loop(1024, 10_000)
eight = prepare_trials(2500, d=1024, gamma=GAMMAS)
shared, single = timing.time_workloads(eight, loop)
timing.report_speedup("eight γ, d = 1,024", shared, "Numba", single, 7)
if importlib.util.find_spec("jax"):
    rivals = [
        (baselines.prepare_jax_sgd(baselines.build_ramp(1024), GAMMAS / 1024, 500, n), 4000 * n)
        for n in (1, 8)
    ]
    shared, *jax = timing.time_workloads(eight, *rivals)
    timing.report_speedup("eight γ, d = 1,024", shared, "JAX float32", min(jax), 6)

batched, literal = timing.time_workloads(
    prepare_trials(10_000, d=1024, batch=1024), prepare_numpy_loop(1024, 2, 1024, 2)
)
timing.report_speedup("B = 1,024, d = 1,024", batched, "NumPy", literal, 1000)
large, small, loop = timing.time_workloads(
    prepare_trials(200_000, spectrum="isotropic", d=10**6),
    prepare_trials(200_000, spectrum="isotropic", d=100),
    prepare_numba_loop(10**6, 12),
)
timing.report_speedup("isotropic, d = 10⁶", large, "Numba", loop, 1e5)
timing.report_time_ratio("isotropic, d = 10⁶", large, "d = 100", small, 2)

power_law = {"kind": "power_law", "alpha": 1.5}
binned, exact = timing.time_workloads(
    prepare_trials(10_000, spectrum=power_law | {"levels": 256}, d=10**6),
    prepare_trials(12, spectrum=power_law, d=10**6),
)
timing.report_speedup("power law, d = 10⁶, 256 levels", binned, "unbinned", exact, 100)

for work, keys, target in (
    ("B = 8,192", {"batch": 8192}, 1.2),
    ("cosine schedule", {"schedule": "cosine"}, 1.1),
    ("momentum", {"momentum": 0.3}, 1.6),
    ("rademacher", {"features": "rademacher"}, 1),
    ("student_t", {"features": {"kind": "student_t", "df": 6}}, 3),
):
    variant, base = timing.time_workloads(prepare_trials(10_000, d=1024, **keys), plain)
    timing.report_time_ratio(f"{work}, d = 1,024", variant, "plain", base, target)


@numba.njit
def draw_student_variates(stream, normals, squares, table, spare, updates):
    for _ in range(updates):
        distributions.fill_normals(stream, normals, normals.size - distributions.NORMALS)
        distributions.fill_chi_squares(
            stream, squares, normals.size - distributions.NORMALS, table, spare
        )


def prepare_student_draws(df):
    arguments = (
        distributions.create_streams(0, range(1))[0],
        *allocate_aligned(2, 1024 + distributions.NORMALS),
        distributions.build_chi_square_table(np.full(1024, df)),
        allocate_aligned(distributions.NORMALS + LANES),
    )
    return lambda: draw_student_variates(*arguments, 10_000), 10_000


usual, unrejected, base = timing.time_workloads(
    prepare_student_draws(6.0), prepare_student_draws(1e9), plain
)
timing.report_time_ratio("the random numbers of student_t alone", usual, "plain", base)
timing.report_time_ratio("the same, at a df with no rejections", unrejected, "plain", base)
