"""Several kinds of sweep at a usual size, and at ten times that along one axis at a time.

`python -m benchmarks.tenfold KIND...` times only those kinds.
"""

import sys

from benchmarks import interfaces, timing

USUAL = {"d": 160, "trials": 32, "times": 101, "cells": 2, "updates": 10_000}
POWER_LAW = "spectrum = {kind = 'power_law', alpha = 1.3}; "
# The top keys, the grid, and the key of the step size.
KINDS = {
    "targets": ("targets = 0.01", "spectrum = 'ramp'; batch = [1, 4, 16]", "stability_fraction"),
    "optimizers": (
        "",
        POWER_LAW + "optimizer = ['sgd', {kind = 'dana', decay = 0.8}]; average = ['none', 'tail']",
        "stability_fraction",
    ),
    "tuned random features": (
        "",
        POWER_LAW + "embedding = 'random_features'; schedule = ['constant', 'cosine']",
        "tuned_fraction",
    ),
    "passes": ("", POWER_LAW + "sample_ratio = [0.8, 2]", "stability_fraction"),
    "Adam": ("", POWER_LAW + "optimizer = 'adam'; schedule = 'linear'", "tuned_fraction"),
    "logistic": ("", "spectrum = 'ramp'; loss = 'logistic'; batch = [1, 16]", "gamma"),
    "designed": ("", POWER_LAW + "schedule = ['cosine', 'optimal']", "tuned_fraction"),
    "shift": (
        "",
        POWER_LAW + "test_spectrum = 'ramp'; preconditioner = {kind = 'power', power = [0.2, 0.5]}",
        "stability_fraction",
    ),
    "two-layer": (
        "",
        "spectrum = 'isotropic'; model = {kind = 'two_layer', width = 3}; init = 'random'",
        "gamma",
    ),
    "Muon": (
        "",
        POWER_LAW + "model = {kind = 'multi_output', outputs = 6}; optimizer = 'muon'; batch = 16",
        "gamma",
    ),
}
SMALLER = {"Muon": {"trials": 8, "updates": 500}}

timing.print_heading(*interfaces.COLUMNS)
for kind in sys.argv[1:] or KINDS:
    (top, grid, step), usual = KINDS[kind], USUAL | SMALLER.get(kind, {})
    for axis in None, *usual:
        size = {key: value * (10 if key == axis else 1) for key, value in usual.items()}
        interfaces.measure_sweep(
            f"{kind}, {axis} × 10" if axis else kind,
            f"trials = {size['trials']}; {top}",
            f"{grid}; d = {[size['d'] // share for share in (4, 2, 1)]}; "
            f"{step} = {{start = 0.2, stop = 0.6, num = {size['cells']}}}",
            f"clock = 'step'; spacing = 'log'; stop = {size['updates']}; points = {size['times']}",
        )
