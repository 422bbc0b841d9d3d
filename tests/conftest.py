import pytest
from hypothesis import settings

import sgdsweep
from helpers import ROOT, make_sweep
from sgdsweep.runner.driving.cluster import start_local_client
from sgdsweep.runner.planning import layout
from sgdsweep.runner.tasks import compute

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def client():
    with start_local_client(2) as connected:
        yield connected


@pytest.fixture
def run(client, tmp_path):
    """Run `make_sweep(**keys)` into a store in the test's directory."""
    return lambda name="a.zarr", **keys: sgdsweep.run(make_sweep(**keys), tmp_path / name, client)


@pytest.fixture(scope="session")
def full_store(client, tmp_path_factory):
    """A store with every group. Tests only read it."""
    path = tmp_path_factory.mktemp("stores") / "full.zarr"
    spec = make_sweep(
        trials=12,
        spectrum=[
            "ramp",
            {"kind": "isotropic", "name": "<b>x</b>"},
            {"kind": "ramp", "name": "=1+1"},
        ],
        d=[16, 32, 64],
        batch=[1, 4, 16],
        gamma=[0.5, 1.0],
        targets=[0.05],
        observables=["distance"],
        stop=8,
        spacing="log",
        points=25,
    )
    sgdsweep.run(spec, path, client)
    return path


@pytest.fixture
def simulated(monkeypatch):
    """The number of trials in each call that a worker of this process has made."""
    counts, original = [], compute.compute_trials

    def count_trials(cells, cell_indices, process, indices):
        counts.append(len(cell_indices) * len(indices))
        return original(cells, cell_indices, process, indices)

    monkeypatch.setattr(compute, "compute_trials", count_trials)
    return counts


@pytest.fixture
def small_chunks(monkeypatch):
    """Set the chunk size in bytes, so that a small sweep has several chunks."""
    return lambda size: monkeypatch.setattr(layout, "CHUNK_BYTES", size)


@pytest.fixture
def shipped(client, tmp_path):
    def run(name):
        spec = sgdsweep.Sweep.from_toml(ROOT / "sweeps" / f"{name}.toml")
        return sgdsweep.run(spec, tmp_path / "a.zarr", client)

    return run
