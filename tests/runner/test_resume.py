import errno
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import sgdsweep
from helpers import assert_stores_equal, make_sweep
from sgdsweep import InputError, RunError
from sgdsweep.runner.api import open_session
from sgdsweep.runner.planning import layout
from sgdsweep.store import files, lifecycle, swap
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store

GRID = {"d": [8, 16, 32], "gamma": [0.5, 1.0], "targets": [0.1]}


@pytest.fixture(scope="module")
def complete_store(client, tmp_path_factory):
    """An undisturbed store of GRID, in three chunks."""
    path = tmp_path_factory.mktemp("whole") / "whole.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "CHUNK_BYTES", 12_000)
        sgdsweep.run(make_sweep(**GRID), path, client)
    return path


@pytest.fixture
def stored(complete_store, tmp_path):
    """A copy of it, where `run` will find it."""
    return shutil.copytree(complete_store, tmp_path / "a.zarr")


@pytest.mark.long
def test_added_trials_are_written_to_edge_chunk(run, tmp_path, small_chunks):
    """Its values are a view with gaps, into which a reshaped array does not write."""
    small_chunks(24_000)
    keys = {"d": [8, 16], "batch": [1, 2, 3], "gamma": [0.1, 0.2, 0.3]}
    run(trials=2, **keys)
    run(trials=3, **keys), run("fresh.zarr", trials=3, **keys)
    assert (
        Store(tmp_path / "a.zarr").get_chunk_shape("trials").items() >= {"d": 2, "batch": 2}.items()
    )
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")


def test_finished_store_is_not_modified(run, stored, simulated):
    written = {path: path.stat().st_mtime_ns for path in stored.rglob("*")}
    run(**GRID)
    assert not simulated
    assert written == {path: path.stat().st_mtime_ns for path in written}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:9])


@pytest.mark.parametrize(
    ("variables", "trials"),
    [
        ("risk", 32),
        ("done", 0),
        ("volterra gamma_max spectrum", 0),
        ("bands/risk_median concentration/d", 0),
    ],
)
@pytest.mark.parametrize("corrupt", [Path.unlink, truncate_file])
@pytest.mark.long
def test_a_lost_or_truncated_chunk_is_recomputed(
    run, complete_store, stored, simulated, variables, trials, corrupt
):
    for variable in variables.split():
        corrupt(min((stored / variable).glob("c*")))
    assert get_status(Store(stored)).missing == trials
    run(**GRID)
    assert sum(simulated) == trials
    assert_stores_equal(stored, complete_store)


def corrupt_chunk(variable):
    chunk = next(variable.glob("c*"))
    chunk.write_bytes(b"\x01" * 8 + chunk.read_bytes()[8:])


@pytest.mark.parametrize("variable", ["risk", "memory_kernel", "spectra/eigenvalue"])
@pytest.mark.long
def test_reduce_finds_a_chunk_of_the_right_size_and_wrong_content(
    run, client, complete_store, stored, variable
):
    corrupt_chunk(stored / variable)
    with open_session([], client) as active:
        active.reduce_store(stored)
    assert not get_status(Store(stored)).complete
    run(**GRID)
    assert_stores_equal(stored, complete_store)


def test_corrupt_chunk_is_recomputed_by_next_run(run, complete_store, stored):
    corrupt_chunk(stored / "risk")
    next((stored / "bands/risk_median").glob("c*")).unlink()
    next((stored / "concentration/band_width").glob("c*")).unlink()
    with pytest.raises(RunError, match="damaged chunks"):
        run(**GRID)
    run(**GRID)
    assert_stores_equal(stored, complete_store)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.long
def test_a_store_survives_a_variable_added_with_xarray(run, complete_store, stored, simulated):
    xr.Dataset({"mine": ("k", [1.0, 2.0])}).to_zarr(stored, mode="a")
    for tree in sgdsweep.open(stored), run(**GRID):
        assert tree.attrs["spec"] == sgdsweep.open(complete_store).attrs["spec"]
        xr.testing.assert_equal(tree.risk, sgdsweep.open(complete_store).risk)
        assert tree.mine.values.tolist() == [1, 2]
    assert not simulated
    assert "spec" in xr.open_zarr(stored).attrs


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("group", ["bands", "mine"])
def test_growth_refuses_to_lose_variables_of_the_user(run, stored, group):
    xr.Dataset({"mine": ("k", [1.0])}).to_zarr(stored, group=group, mode="a")
    with pytest.raises(InputError, match="mine is Zarr data of your own"):
        run(**GRID, trials=9)
    assert sgdsweep.open(stored)[group].mine.item() == 1


def test_tree_opened_before_growth_raises(run, stored):
    old = sgdsweep.open(stored)
    run(**GRID | {"d": [4, 8, 16, 32]})
    with pytest.raises(InputError, match="open it again"):
        old.risk.sel(d=8).load()


def test_a_store_opens_without_the_file_that_identifies_it(stored):
    (stored / "predicted/zarr.json").unlink()
    assert sgdsweep.open(stored).done.all()


def fail_after_calls(patch, owner, name, count, error):
    """Let `count` calls through, then raise."""
    original, calls = getattr(owner, name), itertools.count()

    def call_or_fail(*arguments, **options):
        if next(calls) >= count:
            raise error
        return original(*arguments, **options)

    patch.setattr(owner, name, call_or_fail)


@pytest.mark.parametrize("writes", [1, 5, 22, 40, 70, 120])
@pytest.mark.long
def test_run_resumes_after_full_disk(
    run, tmp_path, complete_store, monkeypatch, simulated, small_chunks, writes
):
    small_chunks(8000)
    with monkeypatch.context() as patch:
        fail_after_calls(patch, files, "write", writes, OSError(errno.ENOSPC, "No space left"))
        with pytest.raises(RunError, match="No space left"):
            run(**GRID)
    kept = (
        get_status(Store(tmp_path / "a.zarr")).done
        if (tmp_path / "a.zarr/zarr.json").exists()
        else 0
    )
    simulated.clear()
    run(**GRID)
    assert sum(simulated) == 96 - kept
    assert_stores_equal(tmp_path / "a.zarr", complete_store)


@pytest.mark.parametrize(
    ("more", "trials", "chunk_bytes"),
    [
        ({"gamma": [0.25, 0.5, 0.75, 1.0]}, 96, 12_000),
        ({"trials": 11}, 36, 1500),
        ({"processes": ["diffusion", "homogenized", "sgd"]}, 48, 10**7),
        ({"sigma": [0.0, 0.1], "spectrum": ["isotropic", "ramp"], "trials": 9}, 336, 40_000),
        ({"horizon": [1, 2], "batch": [1, 2]}, 288, 10**7),
        ({"quantiles": [0.25, 0.75]}, 0, 10**7),
    ],
)
@pytest.mark.long
def test_growth_simulates_only_new_trials(
    run, stored, tmp_path, simulated, small_chunks, more, trials, chunk_bytes
):
    run("fresh.zarr", **GRID | more)
    simulated.clear()
    small_chunks(chunk_bytes)
    notes = stored / "notes.txt", stored / "bands/notes.txt"
    for note in notes:
        note.write_text("mine")
    run(**GRID | more)
    assert [note.read_text() for note in notes] == ["mine", "mine"]
    assert sum(simulated) == trials
    assert_stores_equal(stored, tmp_path / "fresh.zarr")


def test_store_without_trials_grows(run, tmp_path, complete_store):
    run(**GRID, trials=0, sigma=[0.1])
    run(**GRID)
    assert_stores_equal(tmp_path / "a.zarr", complete_store)


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("changes", [0, 1, 2, 200, 460, 10**6])
@pytest.mark.long
def test_kill_during_swap_loses_nothing(run, stored, tmp_path, monkeypatch, simulated, changes):
    run("fresh.zarr", **GRID, trials=9)
    simulated.clear()
    original = swap.swap_store

    def swap_in(*paths):
        with monkeypatch.context() as patch:
            fail_after_calls(patch, files, "modify", changes, SimulatedKill)
            original(*paths)
            raise SimulatedKill

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(swap, "swap_store", swap_in)
        run(**GRID, trials=9)
    assert sgdsweep.open(stored).done.sum() == 96
    run(**GRID, trials=9)
    assert sum(simulated) == 12
    assert_stores_equal(stored, tmp_path / "fresh.zarr")
    assert not list(stored.glob(".*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 0 in the store and 1 here"),
        ({"points": 12}, "time lacks 9 stored times"),
        ({"targets": [0.2]}, "targets lacks the stored 0.1"),
        ({"trials": 4}, "only 4 here"),
        ({"gamma": [0.5, 2]}, "grid.gamma lacks the stored 1.0"),
        ({"sigma": 0.2}, "grid.sigma lacks the stored 0.1"),
        ({"processes": ["sgd"]}, "lacks the stored 'homogenized'"),
        ({"spectrum": {"kind": "ramp", "low": 0.5, "name": "ramp"}}, "has another low"),
    ],
)
def test_a_spec_that_would_lose_results_is_refused(run, stored, change, message):
    with pytest.raises(InputError, match=message):
        run(**GRID | change)
    assert get_status(Store(stored)).complete


@pytest.mark.long
def test_overwrite_discards_stored_results(stored, client):
    tree = sgdsweep.run(make_sweep(seed=1), stored, client, overwrite=True)
    assert (tree.sizes["d"], tree["done"].all()) == (1, True)


def test_another_sampler_or_input_file_is_refused(run, tmp_path, monkeypatch):
    keys = {"spectrum": {"kind": "file", "path": tmp_path / "s.npy"}}
    np.save(tmp_path / "s.npy", np.arange(1.0, 17))
    run(**keys)
    np.save(tmp_path / "s.npy", np.arange(2.0, 18))
    monkeypatch.setattr(layout, "SAMPLER_VERSION", 99)
    with pytest.raises(
        InputError, match=r"(?s)sampler version.*input file of spectrum .* has changed"
    ):
        run(**keys)


def test_overwrite_refuses_directory_that_is_not_a_store(tmp_path):
    zarr.create_group(tmp_path / "theirs.zarr")
    with pytest.raises(InputError, match="not an sgdsweep store"):
        sgdsweep.run(make_sweep(), tmp_path / "theirs.zarr", overwrite=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["theirs.zarr", "zarr.json"]


@pytest.mark.long
def test_fresh_problems_are_the_same_after_resuming(run, tmp_path):
    keys = {"fresh_problems": True, "signal": "random", "processes": ["sgd"], "trials": 4}
    run("fresh.zarr", **keys), run(**keys)
    store = Store(tmp_path / "a.zarr")
    (region,) = store.iter_regions("trials")
    values = store.read("trials", region)
    values["risk"][..., 2:, :], values["done"][..., 2:] = np.nan, False
    store.write("trials", region, values)
    assert get_status(Store(store.path)).missing == 2
    risk = run(**keys).risk
    assert np.unique(risk.isel(t=0)).size == 4  # each trial has its own problem
    assert_stores_equal(store.path, tmp_path / "fresh.zarr")
    with pytest.raises(InputError, match="fresh_problems is True in the store and False here"):
        run(**keys | {"fresh_problems": False})


def test_a_store_in_use_is_refused(run, tmp_path):
    with lifecycle.lock_store(tmp_path / "a.zarr"), pytest.raises(InputError, match="in use"):
        run()
