"""Optimizers and averages, on one core: an update, and an exact mean."""

from benchmarks import timing

timing.pin_to_one_core()

import importlib.util

import numpy as np

from benchmarks import baselines, workloads

DANA = {"kind": "dana", "decay": 1 / 1.5}
CONSTANT_DANA = {"kind": "dana", "decay": 0, "d_exponent": 1}
POWER_LAW = workloads.POWER_LAW | {"d": 1600, "spacing": "log", "points": 201}

plain = workloads.prepare_trials(10_000, d=1024, gamma=0.1)
more = {"average": "tail", "weight_decay": 1e-3}
for work, keys, target in (
    ("Nesterov", {"optimizer": {"kind": "nesterov", "momentum": 0.5}}, 1.3),
    ("DANA", {"optimizer": DANA}, 1.3),
    ("DANA, averaged, with weight decay", {"optimizer": DANA} | more, 1.8),
):
    variant, base = timing.time_calls(
        workloads.prepare_trials(10_000, d=1024, gamma=0.1, **keys), plain, rounds=15
    )
    timing.report_time_ratio(
        f"an update of {work}, d = 1,024", variant / 80_000, "plain", base / 80_000, target
    )

for work, keys in (
    ("DANA", {"optimizer": DANA, "learning_rate": 0.2}),
    ("constant DANA", {"optimizer": CONSTANT_DANA, "learning_rate": 0.2}),
    ("cosine with momentum", {"schedule": "cosine", "momentum": 0.9, "learning_rate": 0.02}),
):
    short, long = timing.time_calls(
        *(workloads.prepare_exact_mean(stop, **POWER_LAW, **keys) for stop in (1e5, 1e12))
    )
    timing.report_time_ratio(f"a mean over 10¹² updates, {work}", long, "10⁵ updates", short, 4)

if importlib.util.find_spec("jax"):
    ours = workloads.prepare_exact_mean(1e9, **POWER_LAW, optimizer=DANA, learning_rate=0.2)
    theirs = baselines.prepare_jax_dana_mean(np.arange(1.0, 1601), 1.5, 0.25, 0.2, 1e9)
    fast, slow = timing.time_calls(ours, theirs)
    timing.report_speedup("DANA to 10⁹ updates, d = 1,600", fast, "JAX implicit Euler", slow, 2)
