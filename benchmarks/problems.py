"""Embeddings, tuning, training sets and tables, on one core."""

from benchmarks import timing

timing.pin_to_one_core()

import importlib.util
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import baselines, workloads
from sgdsweep.problem.sources import load_source
from sgdsweep.problem.spectra import Dataset
from sgdsweep.tuning.references import resolve_step_sizes

POWER_LAW = workloads.POWER_LAW | {"learning_rate": 0.1}

if importlib.util.find_spec("jax"):
    ranks = np.arange(1.0, 6401)
    ours, theirs = timing.time_calls(
        workloads.prepare_trials(10_000, **POWER_LAW, d=1600, embedding="random_features"),
        baselines.prepare_jax_random_features(ranks**-1.5, ranks**-0.25, 1600, 0.1, 100),
    )
    timing.report_speedup(
        "an update, d = 1,600, V = 6,400", ours / 80_000, "JAX float32", theirs / 100, 500
    )


def prepare_equivalent(d, **more):
    keys = POWER_LAW | {"spectrum": POWER_LAW["spectrum"] | more}
    return lambda: workloads.build_cells(1, **keys, d=d, embedding="equivalent").get_problem(0)


small, large = timing.time_calls(
    prepare_equivalent(1600), prepare_equivalent(10**8, levels=256), rounds=3
)
timing.report_value(
    "`equivalent`, d = 1,600", timing.format_duration(small), "≤ 0.25 s", small <= 0.25
)
timing.report_time_ratio("`equivalent`, d = 10⁸ with `levels`", large, "d = 1,600", small, 2)

for work, keys in (
    ("a constant step", {}),
    ("cosine", {"schedule": "cosine"}),
    ("DANA", {"optimizer": {"kind": "dana", "decay": 0.667}}),
):
    keys = keys | workloads.POWER_LAW | {"d": 1600, "points": 201}
    tune = partial(resolve_step_sizes, workloads.build_cells(1e6, **keys, tuned_fraction=1))
    gamma = tune().parameters["gamma"].item()
    tuning, mean = timing.time_calls(
        tune, workloads.prepare_exact_mean(1e6, **keys, gamma=gamma), rounds=3
    )
    timing.report_time_ratio(f"tuning one cell, {work}", tuning, "its exact mean", mean, 20)

rng = np.random.default_rng(0)
for d, n in (100, 400), (1000, 4000):
    x, updates = rng.normal(size=(n, d)), 10**8 // d
    loop = partial(baselines.run_numba_passes, x, x[:, 0].copy(), 0.1 / d, updates, rng)
    one, eight, plain = timing.time_calls(
        workloads.prepare_trials(updates, 1, d=d, samples=n, gamma=0.1),
        workloads.prepare_trials(updates, 1, d=d, samples=n, gamma=np.linspace(0.1, 0.8, 8)),
        loop,
    )
    timing.report_speedup(
        f"an update on {n:,} rows, d = {d:,}", one / updates, "Numba", plain / updates, 2
    )
    timing.report_speedup("the same with eight γ", eight / updates / 8, "Numba", plain / updates, 4)

with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "table.csv"
    rows = pd.DataFrame(rng.normal(size=(2000, 100)).round(6)).add_prefix("x").to_csv(index=False)
    header, body = rows.split("\n", 1)
    path.write_text(f"{header}\n{body * 100}")
    read = partial(load_source, Dataset(path=path, target="x0"), keep_rows=False)
    parsed = partial(load_source, Dataset(data=pd.read_csv(path), target="x0"), keep_rows=False)
    ours, rest, theirs = timing.time_calls(read, parsed, partial(pd.read_csv, path), rounds=3)
    timing.report_time_ratio(
        "a table of 200,000 × 100, read and decomposed", ours, "`read_csv`", theirs, 1.5
    )
    timing.report_time_ratio("its checks, hash and covariance alone", rest, "`read_csv`", theirs)
