"""Devices, imports and worker processes."""

import subprocess
import sys

import optax
import pytest
from distributed import Client

import sgdsweep
from helpers import assert_stores_equal, make_sweep
from sgdsweep import InputError
from sgdsweep_jax.devices import find_gpu


@pytest.mark.skipif(find_gpu() is not None, reason="this machine has a GPU")
@pytest.mark.parametrize("uses_client", [False, True])
def test_missing_gpu_is_refused_before_store_exists(uses_client, client, tmp_path):
    sweep, path = make_sweep(optimizer="muon"), tmp_path / "a.zarr"
    with pytest.raises(InputError, match=r"no GPU; install sgdsweep\[cuda\]"):
        sgdsweep.run(sweep, path, client if uses_client else None, device="gpu")
    with pytest.raises(InputError, match="use one of auto, cpu, gpu"):
        sgdsweep.run(sweep, path, device="tensor")
    assert not path.exists()


@pytest.mark.long
def test_numba_sweep_does_not_import_jax(tmp_path):
    script = (
        "import sys, sgdsweep\n"
        "grid = {'spectrum': 'ramp', 'd': 8, 'gamma': 1}\n"
        "sgdsweep.run(sgdsweep.Sweep(trials=2, grid=grid, time={'stop': 1}), 'a.zarr')\n"
        "assert not {'jax', 'optax'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.long
def test_worker_process_gives_same_bits_as_local_threads(client, tmp_path):
    @sgdsweep.array_optimizer(scalar_state=["total"])
    def normalized(w, g, eta, total, offset=1.0):
        total += (g * g).sum()
        return w - eta * g / (offset + total) ** 0.5, total

    listed = {"kind": "optax", "function": "sgd", "momentum": 0.5}
    optimizers = [normalized(offset=2.0), sgdsweep.wrap_optax(optax.adamw, b2=0.9), listed]
    sweep = make_sweep(model={"kind": "softmax", "classes": 2}, optimizer=optimizers, points=3)
    sgdsweep.run(sweep, tmp_path / "a.zarr", client, device="cpu")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=1, threads_per_worker=1, **options) as processes:
        sgdsweep.run(sweep, tmp_path / "b.zarr", processes, device="cpu")
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "b.zarr")
