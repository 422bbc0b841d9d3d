"""Stores of earlier releases open as they are, and the next run brings them up to date."""

import re
import runpy
import shutil
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import sgdsweep
from helpers import FROZEN, assert_stores_equal, extract_frozen_store
from sgdsweep import reduce
from sgdsweep.runner.api import open_session
from sgdsweep.store import schema, swap
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store
from sgdsweep.tuning import references

SPECS = {"plain": "plain", "dataset": "dataset", "methods": "methods", "interrupted": "methods"}


def load_frozen_sweep(name, directory=None, old="", new=""):
    if not directory:
        return sgdsweep.Sweep.from_toml(FROZEN / f"{name}.toml")
    (directory / "changed.toml").write_text((FROZEN / f"{name}.toml").read_text().replace(old, new))
    return sgdsweep.Sweep.from_toml(directory / "changed.toml")


def get_modification_times(store):
    return {path: path.stat().st_mtime_ns for path in store.rglob("*")}


def assert_close(one, other):
    """Another processor than the one that froze a store may round differently."""
    assert one.groups == other.groups
    for group in one.groups:
        xr.testing.assert_allclose(
            *(tree[group].to_dataset().load() for tree in (one, other)), 1e-7
        )


GROWING = [("format1", name) for name in SPECS]
GROWING += [("format2", name) for name in (*SPECS, "optimizers", "passes")]
GROWING += [
    ("format3", name)
    for name in ("plain", "dataset", "methods", "optimizers", "passes", "table_passes", "warmup")
]
GROWING += [("format3", name) for name in ("equivalent", "tuned", "losses", "fresh")]
OTHERS = [("format1", "gaussian_limit"), ("format1_knee", "knee")]
OTHERS += [("format2", name) for name in ("warmup", "equivalent", "tuned", "table_passes")]
OTHERS += [("format3", name) for name in ("adaptive", "user_rule", "user_loss", "ramps")]


@pytest.mark.parametrize(("archive", "name"), GROWING + OTHERS)
@pytest.mark.long
def test_reading_legacy_store_modifies_no_file(tmp_path, archive, name):
    store = extract_frozen_store(name, tmp_path, archive)
    before, tree = get_modification_times(store), sgdsweep.open(store).load()
    for group in tree.groups:
        for variable, values in xr.open_zarr(store, group=group).items():
            assert not values.size or np.array_equal(values, tree[group][variable], equal_nan=True)
    assert get_status(Store(store)).complete == (name != "interrupted")
    for group in tree.children.keys() & reduce.REDUCTIONS.keys():
        assert set(getattr(reduce, group)(tree)) >= set(tree[group].data_vars)
    assert (sgdsweep.findings(store).state == "complete") == (name != "interrupted")
    assert get_modification_times(store) == before


@pytest.mark.long
@pytest.mark.parametrize(("archive", "name"), GROWING)
def test_run_converts_legacy_store(client, tmp_path, archive, name):
    store, sweep = (
        extract_frozen_store(name, tmp_path, archive),
        load_frozen_sweep(SPECS.get(name, name)),
    )
    old = sgdsweep.open(store).load()
    tree = sgdsweep.run(sweep, store, client)
    assert_close(tree, sgdsweep.run(sweep, tmp_path / "fresh.zarr", client))
    np.testing.assert_allclose(tree.risk.where(old.done), old.risk, 1e-9)


@pytest.mark.long
def test_run_keeps_the_optimal_schedules_of_a_legacy_store(client, tmp_path):
    """A new search ends at slightly different schedules, which the stored trials did not use."""
    store, sweep = extract_frozen_store("ramps", tmp_path, "format3"), load_frozen_sweep("ramps")
    old, fresh = sgdsweep.open(store).load(), sgdsweep.predict(sweep)
    tree = sgdsweep.run(sweep, store, client)
    for name in "gamma", "optimal_factor", "risk", "expected_risk":
        np.testing.assert_allclose(tree[name].squeeze(), old[name].squeeze(), 1e-7, err_msg=name)
    ratios = (fresh.expected_risk.values / tree.expected_risk.values)[..., -1]
    assert (ratios < 1.001).all()


def test_stored_trials_are_not_simulated_again(client, tmp_path, simulated):
    sweep = load_frozen_sweep(
        "plain", tmp_path, "gamma = [0.5, 1.0]", "gamma = [0.5, 1.0]\nmomentum = [0, 0.1]"
    )
    tree = sgdsweep.run(sweep, extract_frozen_store("plain", tmp_path), client)
    assert sum(simulated) == tree.done.size / 2


@pytest.mark.parametrize("name", ["methods", "gaussian_limit"])
def test_reduce_converts_legacy_store_after_interruption(client, tmp_path, monkeypatch, name):
    store = extract_frozen_store(name, tmp_path)
    old = sgdsweep.open(store).load()
    with open_session([store], client) as active:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(swap, "_move_entries", lambda *_: 1 / 0)
            active.reduce_store(store)
        active.reduce_store(store)
    tree = sgdsweep.open(store)
    assert get_status(Store(store)).complete
    assert "process" in tree["stability/unstable"].dims
    for variable in "risk", "expected_risk", "gamma", "gamma_max":
        assert tree[variable].variable.equals(old[variable].variable)
    if name == "methods":
        assert tree["saturation/batch_critical_fit"].notnull().any()


@pytest.mark.parametrize("step", ["_delete_managed_files", "_move_entries"])
@pytest.mark.long
def test_open_finishes_an_interrupted_conversion(client, tmp_path, monkeypatch, step):
    store = extract_frozen_store("plain", tmp_path)
    expected = sgdsweep.open(store).risk.values
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(swap, step, mock.Mock(side_effect=KeyboardInterrupt))
        sgdsweep.run(load_frozen_sweep("plain"), store, client)
    np.testing.assert_array_equal(sgdsweep.open(store).risk.values, expected)
    assert not list(store.glob(".*"))


def test_a_step_size_from_the_gaussian_limit_is_not_mixed_with_new_trials(client, tmp_path):
    store = extract_frozen_store("gaussian_limit", tmp_path)
    for _ in "before", "after":
        with pytest.raises(sgdsweep.InputError, match=r"(?s)Gaussian limit.*another --store"):
            sgdsweep.run(load_frozen_sweep("gaussian_limit"), store, client)
        with open_session([store], client) as active:
            active.reduce_store(store)


@pytest.mark.long
def test_missing_spec_key_has_its_default(client, tmp_path):
    store = extract_frozen_store("plain", tmp_path)
    text = (store / "zarr.json").read_text()
    for lost in r"\"momentum\": 0.0, ", r"\"normalize\": false, ":
        assert lost in text
        text = text.replace(lost, "")
    (store / "zarr.json").write_text(text)
    with pytest.raises(sgdsweep.InputError, match=r"grid.momentum lacks the stored 0.0"):
        sgdsweep.run(
            load_frozen_sweep("plain", tmp_path, "[grid]", "[grid]\nmomentum = 0.9"), store, client
        )
    assert sgdsweep.run(load_frozen_sweep("plain"), store, client).done.all()


def test_backup_directory_of_format_1_is_recovered(client, tmp_path, simulated):
    shutil.move(extract_frozen_store("plain", tmp_path), tmp_path / ".a.zarr.sgdsweep-old")
    assert sgdsweep.run(load_frozen_sweep("plain"), tmp_path / "a.zarr", client).done.all()
    assert not simulated


@pytest.mark.long
def test_reduce_keeps_saturation_that_needs_new_trials(client, tmp_path):
    """The mean settles within the first recorded interval at large B, so the times cannot tell."""
    store = extract_frozen_store("knee", tmp_path, "format1_knee")
    before = sgdsweep.open(store)["saturation"].to_dataset().load()
    assert reduce.saturation(sgdsweep.open(store)).batch_critical_fit.isnull().all()
    for _ in "converts", "finds it converted":
        with open_session([store], client) as active:
            active.reduce_store(store)
        xr.testing.assert_equal(sgdsweep.open(store)["saturation"].to_dataset(), before)
    assert before.batch_critical_fit.item() == pytest.approx(88.1, abs=0.05)
    assert get_status(Store(store)).complete
    assert (
        sgdsweep.run(load_frozen_sweep("knee"), store, client)["saturation/settled_steps"]
        .notnull()
        .all()
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("warmup", r"schedule 'cosine\(warmup=0.2\)' decayed"),
        ("equivalent", "'equivalent' too coarsely"),
    ],
)
@pytest.mark.long
def test_incompatible_legacy_cells_are_refused_by_name(client, tmp_path, name, cause):
    store = extract_frozen_store(name, tmp_path, "format2")
    for _ in "before", "after":
        with pytest.raises(sgdsweep.InputError, match=cause) as refusal:
            sgdsweep.run(load_frozen_sweep(name), store, client)
        assert "constant" not in str(refusal.value)
        assert re.search(f"Out of date: .*{cause}", str(sgdsweep.findings(store)))
        with open_session([store], client) as active:
            active.reduce_store(store)


@pytest.mark.long
def test_stored_trials_keep_their_tuned_step_sizes(client, tmp_path, simulated):
    store = extract_frozen_store("tuned", tmp_path, "format2")
    old = sgdsweep.open(store).load()
    tree = sgdsweep.run(
        load_frozen_sweep("tuned", tmp_path, "trials = 8", "trials = 9"), store, client
    )
    assert tree.gamma.variable.equals(old.gamma.variable) and sum(simulated) == old.gamma.size


@pytest.mark.long
def test_predictions_of_older_theory_are_recomputed(run, tmp_path, monkeypatch):
    keys = {"trials": 0, "tuned_fraction": 1}
    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "THEORY_VERSION", schema.THEORY_VERSION - 1)
        earlier.setattr(references, "tune_gammas", lambda *_: 0.1)
        assert run(**keys).gamma.item() == 0.1
    run(**keys), run("fresh.zarr", **keys)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")


def test_a_risk_that_was_not_held_out_is_labelled_and_cannot_grow(client, tmp_path):
    store = extract_frozen_store("table_passes", tmp_path, "format2")
    assert "was not held out" in repr(sgdsweep.findings(store))
    assert "training rows included" in sgdsweep.findings(store).methods
    with pytest.raises(sgdsweep.InputError, match="was not held out"):
        sgdsweep.run(load_frozen_sweep("table_passes"), store, client)


@pytest.mark.long
@pytest.mark.parametrize("name", ["user_rule", "user_loss"])
def test_store_with_user_code_grows(client, tmp_path, simulated, name):
    store = extract_frozen_store(name, tmp_path, "format3")
    old = sgdsweep.open(store).load()
    build_sweep = runpy.run_path(str(FROZEN / "user_code.py"))["build_sweep"]
    tree = sgdsweep.run(build_sweep(name, trials=9), store, client)
    assert sum(simulated) == old.done.size / 8
    np.testing.assert_array_equal(tree.risk.isel(trial=slice(8)), old.risk)


@pytest.mark.long
def test_store_tuned_by_pilots_grows_with_its_step_sizes(client, tmp_path):
    store = extract_frozen_store("adaptive", tmp_path, "format3")
    old = sgdsweep.open(store).load()
    tree = sgdsweep.run(
        load_frozen_sweep("adaptive", tmp_path, "trials = 8", "trials = 9"), store, client
    )
    np.testing.assert_array_equal(tree.gamma, old.gamma)
    np.testing.assert_array_equal(tree.risk.isel(trial=slice(8)), old.risk)
