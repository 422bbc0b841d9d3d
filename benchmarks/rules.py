"""Rules on the general kernel, on one core. Times are for each update, trial and step size."""

from benchmarks import timing

timing.pin_to_one_core()

import numpy as np

import sgdsweep
from benchmarks import baselines, workloads

D, UPDATES = 1000, 10_000
RAMP, RNG = baselines.build_ramp(D), np.random.Generator(np.random.SFC64(0))


@sgdsweep.optimizer(state=["p"])
def my_momentum(w, g, eta, p, beta=0.3):
    p = beta * p + g
    return w - eta * p, p


def prepare_trials(updates=UPDATES, count=8, **keys):
    keys = {"d": D, "learning_rate": 1e-4, "points": 11} | keys
    return workloads.prepare_trials(updates, count, **keys), count * updates * np.size(
        keys["learning_rate"]
    )


def prepare_numba_loop(adam):
    return lambda: baselines.run_numba_rule(RAMP, 1e-4, UPDATES, RNG, adam), UPDATES


prepare_trials(64, optimizer="sign")[0]()  # the kernel itself is compiled once, and kept on disk
compiling = timing.time_call(lambda: prepare_trials(64, optimizer=my_momentum)[0]())
timing.report_value(
    "compiling a user's rule", timing.format_duration(compiling), "≤ 5 s", compiling < 5
)
own, built_in, plain, batched = timing.time_workloads(
    prepare_trials(optimizer=my_momentum),
    prepare_trials(momentum=0.3),
    prepare_numba_loop(False),
    prepare_trials(optimizer=my_momentum, batch=1024),
)
timing.report_time_ratio("a user's momentum", own, "the built-in one", built_in, 2)
timing.report_speedup("a user's momentum", own, "Numba", plain, 4)
timing.report_time_ratio("the same at B = 1,024", batched, "B = 1", own, 1.2)

adam, plain, optax, batched, optax_batched = timing.time_workloads(
    prepare_trials(optimizer="adam"),
    prepare_numba_loop(True),
    (baselines.prepare_optax_adam(RAMP, 1e-4, 1, 1000, 8), 8000),
    prepare_trials(optimizer="adam", batch=256),
    (baselines.prepare_optax_adam(RAMP, 1e-4, 256, 8, 4), 32),
)
timing.report_speedup("Adam", adam, "Numba", plain, 4)
timing.report_speedup("Adam", adam, "Optax", optax, 7)
timing.report_speedup("Adam, B = 256", batched, "Optax", optax_batched, 2000)

ranks = np.arange(1.0, 6401)
features = workloads.POWER_LAW | {"d": 1600, "embedding": "random_features", "optimizer": "sign"}
one, eight, jax, batched, jax_batched = timing.time_workloads(
    prepare_trials(1024, **features),
    prepare_trials(1024, 2, **features, learning_rate=np.linspace(1e-4, 8e-4, 8)),
    (baselines.prepare_jax_sign_descent(ranks**-1.5, ranks**-0.25, 1600, 1e-4, 1, 20, 32), 640),
    prepare_trials(256, **features, batch=64),
    (baselines.prepare_jax_sign_descent(ranks**-1.5, ranks**-0.25, 1600, 1e-4, 64, 4, 8), 32),
    rounds=3,
)
timing.report_speedup("sign on random features, d = 1,600", one, "JAX", jax, 5)
timing.report_speedup("the same with eight step sizes", eight, "JAX", jax, 20)
timing.report_speedup("the same at B = 64", batched, "JAX", jax_batched, 80)

logistic, plain, jax, batched, jax_batched, isotropic, plain_isotropic = timing.time_workloads(
    prepare_trials(loss="logistic"),
    (lambda: baselines.run_numba_logistic(RAMP, 1e-4, UPDATES, RNG), UPDATES),
    (baselines.prepare_jax_logistic(RAMP, 1e-4, 1, 1000, 8), 8000),
    prepare_trials(2000, loss="logistic", batch=256),
    (baselines.prepare_jax_logistic(RAMP, 1e-4, 256, 8, 4), 32),
    prepare_trials(10**5, loss="logistic", spectrum="isotropic", d=10**6, learning_rate=1e-7),
    (lambda: baselines.run_numba_logistic(np.ones(10**6), 1e-7, 10, RNG), 10),
    rounds=3,
)
timing.report_speedup("logistic SGD", logistic, "Numba", plain, 5)
timing.report_speedup("logistic SGD", logistic, "JAX", jax, 10)
timing.report_speedup("the same at B = 256", batched, "JAX", jax_batched, 500)
timing.report_speedup("the same, isotropic at d = 10⁶", isotropic, "Numba", plain_isotropic, 20_000)


def prepare_prediction(updates, **keys):
    grid = workloads.POWER_LAW | {"d": D} | keys
    time = {"clock": "step", "stop": updates}
    sweep = sgdsweep.Sweep(trials=0, processes=["sgd"], grid=grid, time=time)
    return lambda: sgdsweep.predict(sweep), 1


for what, max_seconds, work in (
    ("Adam's curve, 20 epochs", 0.05, prepare_prediction(20 * D, optimizer="adam", gamma=1)),
    ("Adam's curve, 10⁹ updates", 1, prepare_prediction(1e9, optimizer="adam", gamma=1)),
    ("a logistic curve, 20 epochs", 0.05, prepare_prediction(20 * D, loss="logistic", gamma=100)),
    (
        "an optimal schedule, 10⁴ updates",
        1,
        prepare_prediction(1e4, schedule="optimal", tuned_fraction=1),
    ),
    (
        "an optimal schedule, 10⁹ updates",
        5,
        prepare_prediction(1e9, schedule="optimal", tuned_fraction=1),
    ),
):
    (seconds,) = timing.time_workloads(work, rounds=2)
    timing.report_value(
        what, timing.format_duration(seconds), f"≤ {max_seconds} s", seconds < max_seconds
    )
