"""How often each 95% interval covers what it estimates, and how often the check cries wolf.

One large run is cut into many small sweeps. The truth is the same estimate from all its trials.
"""

import tempfile

import numpy as np

import sgdsweep
from benchmarks import timing
from sgdsweep import reduce

TRIALS, SIZES = 12_000, (8, 40)
STEEP = {
    "spectrum": {"kind": "power_law", "alpha": 2},
    "signal": {"kind": "power_law", "beta": 0.5},
}
FRACTIONS = {"stability_fraction": [0.2, 0.5, 0.8, 0.95]}
EXACT = {"floor_measured": "floor_predicted", "decay_rate_fit": "decay_rate_predicted"}
# The reductions and variables to count, then the grid and the time.
CASES = [
    ("bands stability", STEEP | FRACTIONS | {"d": 10}, {"stop": 600, "points": 31}),
    (
        "stability",
        FRACTIONS | {"spectrum": "isotropic", "d": [30, 300]},
        {"stop": 60, "points": 41},
    ),
    (
        "concentration",
        FRACTIONS | {"spectrum": "isotropic", "d": [40, 120, 360]},
        {"stop": 6, "points": 11},
    ),
    (
        "scaling",
        STEEP | FRACTIONS | {"d": 200, "sigma": 0},
        {"stop": 5, "spacing": "log", "points": 21},
    ),
    (
        "saturation",
        STEEP | FRACTIONS | {"d": 30, "sigma": 0, "batch": [1, 4, 16, 64]},
        {"stop": 30, "points": 2},
    ),
    (
        "saturation",  # far enough from the limit for the knee to have an interval
        STEEP
        | {"stability_fraction": [0.1, 0.2, 0.35], "d": 30, "sigma": 0, "batch": [1, 4, 16, 64]},
        {"stop": 30, "points": 2},
    ),
    (
        "frontier",
        {
            "spectrum": {"kind": "power_law", "alpha": 1.8},
            "signal": {"kind": "power_law", "beta": [0.4, 1.2]},
            "embedding": "random_features",
            "d": [10, 20, 40, 80, 160],
            "stability_fraction": 0.4,
            "sigma": 0,
        },
        {"stop": 3e4, "clock": "flops", "spacing": "log", "start": 1e3, "points": 13},
    ),
]
TOP_KEYS = {"saturation": {"targets": [0.02]}, "frontier": {"fresh_problems": True, "trials": 1600}}
ALARMS = {
    "momentum": (
        FRACTIONS
        | {"spectrum": "isotropic", "d": [2, 8, 64], "momentum": [0, 0.5, 0.9], "sigma": [0, 0.1]},
        {"stop": 1000, "clock": "step", "points": 21},
    ),
    "a power law in log time": (
        STEEP
        | FRACTIONS
        | {"d": [8, 64], "sigma": [0, 0.3], "average": ["none", "tail"]}
        | {
            "optimizer": ["sgd", {"kind": "dana", "decay": 0.5}],
            "schedule": ["constant", "cosine"],
        },
        {"stop": 1000, "clock": "step", "points": 21, "spacing": "log", "start": 1},
    ),
}


def run_sweep(grid, time, **top):
    sweep = sgdsweep.Sweep(**{"trials": TRIALS} | top, processes="sgd", grid=grid, time=time)
    with tempfile.TemporaryDirectory() as directory:
        return sgdsweep.run(sweep, directory).to_dataset().load()


def split_into_sweeps(data, size):
    parted = data.drop_vars("trial").coarsen(trial=size).construct(trial=("sweep", "trial"))
    return parted.assign_attrs(data.attrs)


def describe_coverage(reduced, truth, name):
    """Over all the intervals given, and in the worst cell that has at least 100."""
    low, high = reduced[f"{name}_low"], reduced[f"{name}_high"]
    true = reduced[EXACT[name]] if name in EXACT else truth[name]
    has_interval = low.notnull() & np.isfinite(true)
    slack = 1e-12 * abs(true)
    covered = has_interval & (low <= true + slack) & (true - slack <= high)
    by_cell = (covered.sum("sweep") / has_interval.sum("sweep")).where(
        has_interval.sum("sweep") >= 100
    )
    if not has_interval.any():
        return "none given"
    return (
        f"{float(covered.sum() / has_interval.sum()):.0%} (worst cell {float(by_cell.min()):.0%})"
    )


for parts, grid, time in CASES:
    data = run_sweep(grid, time, **TOP_KEYS.get(parts, {}))
    for part in parts.split():
        reduction = getattr(reduce, part)
        truth, small = reduction(data), [reduction(split_into_sweeps(data, size)) for size in SIZES]
        for name in truth.data_vars:
            if f"{name}_low" in truth and "predicted" not in name and truth[name].notnull().any():
                shares = (
                    f"{n} trials: {describe_coverage(f, truth, name)}"
                    for n, f in zip(SIZES, small, strict=True)
                )
                timing.report_value(f"`{name}`", "; ".join(shares), "95%")

for name, (grid, time) in ALARMS.items():
    data = run_sweep(grid, time)
    for size in 8, 16, 24, 40:
        chances = reduce.check(split_into_sweeps(data, size)).mean_p_value
        share = float((chances < 1e-3).sum() / chances.count())
        text = f"{share:.3%} of {int(chances.count()):,} cells tested"
        timing.report_value(f"false alarms, {name}, {size} trials", text, "≤ 0.1%", share <= 1e-3)
