"""Stores that were copied, cut off or shared with the user's own files."""

import itertools
import json
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

import sgdsweep
from helpers import assert_stores_equal, make_sweep, run_cli
from sgdsweep import locks
from sgdsweep.runner.api import open_session
from sgdsweep.runner.planning import layout
from sgdsweep.runner.tasks import compute
from sgdsweep.store import files
from sgdsweep.store.array import ChunkedArray
from sgdsweep.store.metadata import LOCK, RERUN
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store

GRID = {"batch": [1, 2, 4], "stability_fraction": [0.2, 0.4], "targets": [0.1]}
SPEC = 'trials = 2\n[grid]\nspectrum = "ramp"\nd = 8\ngamma = 0.5\n[time]\nstop = 1\npoints = 3\n'


@pytest.fixture(scope="module")
def complete_store(client, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "whole.zarr"
    sgdsweep.run(make_sweep(**GRID), path, client)
    return path


@pytest.fixture
def stored(complete_store, tmp_path):
    return shutil.copytree(complete_store, tmp_path / "a.zarr")


@pytest.fixture
def reduce(client):
    def reduce(path):
        with open_session([path], client) as active:
            active.reduce_store(path)

    return reduce


def make_variable_stale(store, part, name, index):
    """Leave one variable as it was earlier in the run, which a slow copy does."""
    opened = Store(store)
    array, (region,) = opened.parts[part][name], opened.iter_regions(part)
    values = array.read(region)
    values[index] = np.nan
    array.write(region, values)


@pytest.mark.parametrize("reduced_first", [False, True])
@pytest.mark.long
def test_flags_newer_than_their_data_are_cleared(
    run, reduce, complete_store, stored, reduced_first
):
    make_variable_stale(stored, "trials", "risk", (..., slice(5, None), slice(None)))
    make_variable_stale(stored, "predictions", "volterra", ...)
    if reduced_first:
        reduce(stored)
        assert int(sgdsweep.open(stored).done.sum()) == 60
    assert get_status(Store(stored))[:6] == (60, 36, 0, 6, 0, False)
    run(**GRID)
    assert_stores_equal(stored, complete_store)


def test_stale_reduction_is_recomputed(run, complete_store, stored):
    make_variable_stale(stored, "bands", "risk_median", ...)
    assert not get_status(Store(stored)).complete
    run(**GRID)
    assert_stores_equal(stored, complete_store)


CORRUPTIONS = {
    "coordinate": lambda store: next((store / "gamma").glob("c*")).unlink(),
    "labels": lambda store: next((store / "bands/process").glob("c*")).write_bytes(b""),
    "root": lambda store: (store / "zarr.json").write_bytes(b""),
    "metadata": lambda store: (store / "risk/zarr.json").write_bytes(b""),
    "directory": lambda store: shutil.rmtree(store / "bands/risk_mean"),
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("command", ["run", "reduce"])
@pytest.mark.long
def test_lost_structure_is_repaired(run, reduce, complete_store, stored, corrupt, command):
    CORRUPTIONS[corrupt](stored)
    assert not get_status(Store(stored)).complete
    run(**GRID) if command == "run" else reduce(stored)
    assert get_status(Store(stored)).complete
    assert_stores_equal(stored, complete_store)


def test_store_with_empty_root_can_be_overwritten(client, stored):
    CORRUPTIONS["root"](stored)
    assert sgdsweep.run(make_sweep(seed=1), stored, client, overwrite=True).done.all()


def test_data_is_on_the_disk_before_its_flag_is_written(run, monkeypatch):
    events, write, sync = [], ChunkedArray.write, files.sync

    def record_write(array, *arguments, **options):
        events.append(("write", array.directory.name))
        return write(array, *arguments, **options)

    monkeypatch.setattr(
        files, "sync", lambda path: events.append(("sync", path.name)) or sync(path)
    )
    monkeypatch.setattr(ChunkedArray, "write", record_write)
    run()
    for data, flag in ("risk", "done"), ("volterra", "predicted"):
        assert events.index(("sync", data)) < events.index(("write", flag))


def test_permission_error_is_retried(tmp_path):
    refusals = [PermissionError(), PermissionError()]

    def rename(path):
        if refusals:
            raise refusals.pop()
        path.touch()

    files.modify(tmp_path / "renamed", rename)
    assert (tmp_path / "renamed").exists()


@pytest.mark.parametrize("chunk_bytes", [1, 10**7])
@pytest.mark.long
def test_stale_xarray_handle_never_returns_another_cell(run, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(layout, "CHUNK_BYTES", chunk_bytes)  # 1 gives each cell a chunk
    keys = {
        "spectrum": ["ramp", "isotropic"],
        "d": [4, 5],
        "batch": [1, 2],
        "trials": 1,
        "points": 2,
    }
    handles = []
    for gammas in [0.5, 1], [0.2, 0.5, 1], [0.1, 0.2, 0.5, 1]:
        run(gamma=gammas, **keys)
        for handle, before in handles:
            for name in "risk", "exact_floor", "step":
                try:
                    now = handle[name].values
                except ValueError:
                    continue
                assert ((now == before[name].values) | np.isnan(now)).all()
        handle = xr.open_zarr(tmp_path / "a.zarr")
        handles.append((handle, handle.compute()))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.long
def test_the_users_files_and_attributes_are_kept(client, complete_store, stored, overwrite):
    notes = [
        stored / name for name in ("notes.txt", "risk/notes.txt", "bands/a.partial", ".hidden")
    ]
    for note in notes:
        note.write_text("mine")
    nested = shutil.copytree(complete_store, stored / "second.zarr")
    for group in "", "bands":
        zarr.open_group(stored / group).attrs["author"] = "me"
    tree = sgdsweep.run(make_sweep(**GRID, trials=9), stored, client, overwrite=overwrite)
    assert {note.read_text() for note in notes} == {"mine"}
    assert (tree.attrs["author"], tree["bands"].attrs["author"]) == ("me", "me")
    assert json.loads(tree.attrs["spec"])["trials"] == tree.sizes["trial"] == 9
    assert_stores_equal(nested, complete_store)


@pytest.mark.long
def test_working_directory_can_be_a_store(tmp_path):
    (tmp_path / "out/lost+found").mkdir(parents=True)  # as an empty mount point has
    inode = (tmp_path / "out").stat().st_ino
    for trials in "2", "3":
        (tmp_path / "a.toml").write_text(SPEC.replace("2", trials))
        assert run_cli("run", "../a.toml", "--store", ".", cwd=tmp_path / "out").returncode == 0
    assert sgdsweep.open(tmp_path / "out").done.sum() == 6
    assert (tmp_path / "out").stat().st_ino == inode


@pytest.mark.parametrize("path", ["loop/a.zarr", "~nobody-at-all/a.zarr", "file/a.zarr"])
def test_unusable_path_gives_one_line_error(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    for use in sgdsweep.open, lambda path: sgdsweep.run(make_sweep(), path):
        with pytest.raises(sgdsweep.InputError, match=r"\Acannot use the path .*\Z"):
            use(path)
    assert {entry.name for entry in tmp_path.iterdir()} == {"loop", "file"}


COPY_OPTIONS = {
    "consolidated": {},
    "unconsolidated": {"consolidated": False},
    "rechunked": {
        "encoding": {"/": {"risk": {"chunks": (1, 1, 2, 1, 1, 3, 5), "compressors": None}}}
    },
}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("how", COPY_OPTIONS)
@pytest.mark.long
def test_a_copy_by_xarray_opens_reduces_and_grows(
    run, reduce, complete_store, tmp_path, simulated, how
):
    copy = tmp_path / "a.zarr"
    sgdsweep.open(complete_store).to_zarr(copy, **COPY_OPTIONS[how])
    assert_stores_equal(copy, complete_store)
    assert sgdsweep.findings(copy).state == "complete"
    if how != "rechunked":
        reduce(copy)
        assert get_status(Store(copy)).complete and not list(copy.rglob("c/*"))
        assert_stores_equal(copy, complete_store)
    assert run(**GRID, trials=9).done.all() and sum(simulated) == 12


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("selection", [{"batch": [0, 1]}, {"batch": [2, 1, 0]}, {"trial": 0}])
@pytest.mark.long
def test_copy_of_selection_is_refused_unchanged(reduce, complete_store, tmp_path, selection):
    copy = tmp_path / "a.zarr"
    sgdsweep.open(complete_store).to_dataset().isel(selection).to_zarr(copy)
    before = xr.open_zarr(copy).load()
    for use in reduce, sgdsweep.open:
        with pytest.raises(sgdsweep.InputError, match="holds a selection"):
            use(copy)
    xr.testing.assert_identical(xr.open_zarr(copy), before)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "node", ["risk", "expected_risk", "step", "gamma_max", "gamma", "bands/risk_median"]
)
@pytest.mark.long
def test_chunk_lost_from_a_copy_is_recomputed(run, complete_store, tmp_path, node):
    copy = tmp_path / "a.zarr"
    xr.open_datatree(complete_store, engine="zarr").to_zarr(copy)
    shutil.rmtree(copy / node / "c")
    assert not get_status(Store(copy)).complete
    run(**GRID)
    assert_stores_equal(copy, complete_store)


def list_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("write_count", [5, 100, 500, 900, 1200])
@pytest.mark.long
def test_run_writes_nothing_after_losing_its_lease(run, stored, monkeypatch, write_count):
    """The lease is lost while the store grows: in its creation, its swap or its trials."""
    calls, expected = itertools.count(), {}

    def take_over_then_check(path):
        if next(calls) == write_count:
            (stored / f"{LOCK}-lease").unlink()
            (stored / f"{LOCK}-lease").write_text("another run")
            expected.update(list_files(stored))
        locks.require_lease(path)

    monkeypatch.setattr(files, "require_lease", take_over_then_check)
    with pytest.raises(sgdsweep.RunError, match="taken over by another run"):
        run(**GRID, trials=9)
    assert list_files(stored) == expected


def flip_bit(directory):
    file = next(directory.glob("c.*"))
    content = bytearray(file.read_bytes())
    content[0] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("node", ["done", "steps_to_target", "volterra", "gamma_rule", "predicted"])
@pytest.mark.long
def test_a_repair_keeps_every_value_that_can_be_read(run, reduce, complete_store, stored, node):
    flip_bit(stored / node)
    reduce(stored)
    before, after = (sgdsweep.open(path).to_dataset() for path in (complete_store, stored))
    xr.testing.assert_equal(
        *(data.drop_vars([node, "done", "predicted"]) for data in (before, after))
    )
    assert after.done.all() == (node != "steps_to_target")
    run(**GRID)
    assert_stores_equal(stored, complete_store)


def test_predictions_survive_loss_of_digest_log(reduce, complete_store, stored):
    (stored / "predicted/checksums.txt").unlink()
    reduce(stored)
    xr.testing.assert_equal(
        *(sgdsweep.open(path).expected_risk for path in (complete_store, stored))
    )


@pytest.mark.parametrize("command", [["table"], ["figure", "--out", "a.png"]])
@pytest.mark.long
def test_damaged_chunk_gives_one_line_error(stored, command):
    flip_bit(stored / "bands/risk_median")
    result = run_cli(command[0], stored, *command[1:], cwd=stored.parent)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and "damaged chunk of bands/risk_median" in result.stderr


@pytest.mark.long
def test_abandoned_rerun_store_is_deleted(run, reduce, complete_store, stored, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(sgdsweep.RunError):
        patch.setattr(compute, "compute_trials", lambda *_: 1 / 0)
        run(**GRID, stop=4, points=21)
    reduce(stored)
    assert (stored / RERUN).exists()
    run(**GRID)
    assert not (stored / RERUN).exists()
    assert_stores_equal(stored, complete_store)
