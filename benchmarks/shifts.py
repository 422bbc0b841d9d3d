"""The CPU time of an update with a test spectrum and a preconditioner, on one core."""

from benchmarks import timing

timing.pin_to_one_core()

import time

from benchmarks import workloads

TARGET, TRIAL_COUNT = 1.2, 8
AXES = {
    "test_spectrum": {"kind": "ramp", "reverse": True},
    "preconditioner": {"kind": "power", "power": 0.5},
}

for work, update_count, keys in (
    ("SGD", 10_000, {}),
    ("eight step sizes", 4_000, {"gamma": [0.01 * (1 + index) for index in range(8)]}),
    ("momentum with an average", 10_000, {"momentum": 0.5, "average": "tail"}),
    ("Rademacher features", 10_000, {"features": "rademacher"}),
    ("Adam", 3_000, {"optimizer": "adam"}),
    ("SGD on the JAX engine", 3_000, {"engine": "jax"}),
    ("SGD with a target", 10_000, {"targets": [1e-9]}),
):
    keys = {"d": 1024, "gamma": 0.1} | keys
    calls = [
        workloads.prepare_trials(update_count, TRIAL_COUNT, **keys | axes) for axes in (AXES, {})
    ]
    run_count = TRIAL_COUNT * workloads.build_cells(update_count, **keys).count
    both, neither = (
        seconds / (update_count * run_count)
        for seconds in timing.time_calls(*calls, rounds=15, clock=time.process_time)
    )
    timing.report_time_ratio(
        f"an update of {work}, with both axes", both, "without", neither, TARGET
    )
