"""Helpers that several test modules use."""

import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

import sgdsweep
from sgdsweep.grid.cells import Cells
from sgdsweep.grid.sweep import TOP_LEVEL_DEFAULTS
from sgdsweep.runner.tasks import compute
from sgdsweep.spec.time import Time
from sgdsweep.tuning.references import resolve_step_sizes

ROOT = Path(__file__).parent.parent
FROZEN = ROOT / "tests/frozen"
COMMAND = [sys.executable, "-m", "sgdsweep"]


def make_sweep(**keys):
    """Return a small sweep. `keys` mixes the top-level keys with those of [grid] and [time]."""
    times = {} if "times" in keys else {"stop": 2, "points": 11}
    keys = {"trials": 8, "spectrum": "ramp", "d": 16} | times | keys
    if not keys.keys() & {"learning_rate", "stability_fraction", "rule_fraction", "tuned_fraction"}:
        keys.setdefault("gamma", 1.0)
    top = {key: keys.pop(key) for key in ("trials", *TOP_LEVEL_DEFAULTS) if key in keys}
    clock = {key: keys.pop(key) for key in Time.model_fields if key in keys}
    return sgdsweep.Sweep(**top, grid=keys, time=clock)


def predict(**keys):
    return sgdsweep.predict(make_sweep(**keys)).squeeze()


def simulate(process="sgd", **keys):
    """Return the trials of a sweep's first cell, by variable, without a cluster."""
    cells = resolve_step_sizes(Cells(make_sweep(**keys)))
    values = compute.compute_trials(cells, np.array([0]), process, range(cells.sweep.trials))
    return {name: array[0] for name, array in values.items() if name != "done"}


def run_cli(*args, cwd, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120, **options)


def extract_frozen_store(name, directory, archive="format1"):
    """Extract a store of an earlier release into `directory`, and return its path."""
    with tarfile.open(FROZEN / f"{archive}.tar.xz") as stores:
        members = [member for member in stores if member.name.startswith(f"{name}.zarr")]
        stores.extractall(directory, members, filter="data")
    return directory / f"{name}.zarr"


def assert_stores_equal(one, other):
    """Assert that two stores have bitwise equal values in every group."""
    one, other = sgdsweep.open(one), sgdsweep.open(other)
    assert set(one.groups) == set(other.groups)
    for group in one.groups:
        xr.testing.assert_equal(*(tree[group].to_dataset().load() for tree in (one, other)))


def wait_until(condition, timeout=60):
    """Return the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class ExitsWhenPickled:
    def __reduce__(self):
        os._exit(1)


def succeed_once(marker):
    """Succeed on the first call only. It is here since workers cannot import a test module."""
    if marker.exists():
        raise MemoryError("second time")
    marker.touch()
    return ExitsWhenPickled()
