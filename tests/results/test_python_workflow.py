"""A first day in Python: tables, findings, arrays and plain xarray."""

import json
import re

import hvplot.xarray  # noqa: F401
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import sgdsweep
from helpers import FROZEN, assert_stores_equal, extract_frozen_store, make_sweep, predict, run_cli
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.runner.planning.plan import make_plan
from sgdsweep.runner.tasks import compute
from sgdsweep.store import lifecycle

SHORT = {"clock": "step", "stop": 100, "points": 11, "gamma": [0.5, 1]}


@pytest.mark.parametrize(
    "more",
    [
        {"stop": 200, "points": 21},
        {"points": 21},
        {"targets": [0.1]},
        {"observables": ["distance"], "trials": 9},
    ],
)
@pytest.mark.long
def test_recording_more_keeps_every_stored_value(run, tmp_path, more):
    old = run(**SHORT).load()
    plan = make_plan(PreparedSweep(make_sweep(**SHORT | more), tmp_path / "a.zarr"), 1, 0)
    assert (plan.stored_trial_count, plan.repeated_trial_count) == (0, 32)
    new = run(**SHORT | more)
    assert np.array_equal(new.risk.sel(t=old.t, trial=old.trial), old.risk)
    run("fresh.zarr", **SHORT | more)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")


@pytest.mark.long
def test_old_store_is_intact_until_rerun_completes(run, tmp_path, monkeypatch, simulated):
    old, longer, trials = (
        run(**SHORT).load(),
        SHORT | {"stop": 200, "points": 21},
        compute.compute_trials,
    )
    with monkeypatch.context() as patch, pytest.raises(sgdsweep.RunError):
        patch.setattr(
            compute,
            "compute_trials",
            lambda c, n, p, *rest: trials(c, n, p, *rest) if p == "sgd" else 1 / 0,
        )
        run(**longer)
    xr.testing.assert_identical(sgdsweep.open(tmp_path / "a.zarr").load(), old)
    simulated.clear()
    assert "asks for more times" in str(sgdsweep.findings(tmp_path / "a.zarr"))
    assert (
        make_plan(PreparedSweep(make_sweep(**longer), tmp_path / "a.zarr"), 1, 0).stored_trial_count
        == 16
    )
    assert run(**longer, trials=9).sizes["t"] == 21
    assert sum(simulated) == 20


@pytest.mark.parametrize("tied", [{"schedule": "cosine"}, {"average": "tail"}])
@pytest.mark.long
def test_horizon_dependent_sweep_rejects_longer_stop(run, tied):
    old, longer = run(**SHORT, **tied).load(), SHORT | tied | {"stop": 200}
    with pytest.raises(
        sgdsweep.InputError, match=r"(?s)time.points = 21.*fix it with horizon = 100"
    ):
        run(**longer)
    new = run(**longer | {"points": 21}, horizon=[100, 200])
    assert np.array_equal(new.risk.sel(horizon=100, t=old.t), old.risk)


@pytest.mark.long
def test_log_time_sweep_can_be_extended(run):
    keys = {"clock": "step", "spacing": "log", "points": 10}
    run(stop=1e4, **keys)
    with pytest.raises(sgdsweep.InputError, match="points = 12 and start = 1"):
        run(stop=1e5, **keys)
    assert run(stop=1e5, **keys | {"points": 12, "start": 1}).done.all()


def test_listed_times_match_even_times(run):
    listed, even = run(times=[50, 10, 100], clock="step"), run("b.zarr", **SHORT)
    assert np.array_equal(listed.risk, even.risk.sel(t=[10, 50, 100], gamma=[1]))


@pytest.mark.long
def test_parameters_are_coordinates_and_int_equals_float(run, simulated):
    run(spectrum=["ramp", {"kind": "power_law", "alpha": [1.5, 2]}])
    simulated.clear()
    tree = run(spectrum=["ramp", {"kind": "power_law", "alpha": [1.5, 2.0]}])
    assert not simulated
    np.testing.assert_array_equal(tree["bands"].spectrum_alpha, [np.nan, 1.5, 2])


def test_arrays_are_inputs_and_the_store_keeps_them(run, tmp_path):
    values, signal = np.linspace(0.01, 1, 300), np.linspace(1, 0, 300)
    tree = run(spectrum=values, signal=signal, schedule=np.array([1, 0.0]), d="all")
    assert tree.expected_risk[..., 0].values == pytest.approx(values @ signal**2 / 2)
    np.save(tmp_path / "s.npy", np.c_[values, signal])
    same = predict(
        spectrum={"kind": "file", "path": tmp_path / "s.npy"},
        signal="file",
        schedule="linear",
        d=300,
    )
    np.testing.assert_allclose(tree.expected_risk.squeeze(), same.expected_risk, 1e-9)
    assert (
        sgdsweep.Sweep(**json.loads(tree.attrs["spec"])).axes["spectrum"][0].values
        == values.tolist()
    )


def test_dataframe_matches_file_and_spec_round_trips(client, run, tmp_path):
    on_disk = sgdsweep.run(
        sgdsweep.Sweep.from_toml(FROZEN / "dataset.toml"), tmp_path / "b.zarr", client
    )
    spec = json.loads(on_disk.attrs["spec"])
    assert sgdsweep.Sweep(**spec).to_dict() == spec
    spec["grid"]["spectrum"] = {
        "kind": "dataset",
        "data": pd.read_csv(FROZEN / "table.csv"),
        "target": "y",
    }
    assert np.array_equal(
        sgdsweep.run(sgdsweep.Sweep(**spec), tmp_path / "a.zarr", client).risk, on_disk.risk
    )


@pytest.mark.parametrize("name", ["new", "plain", "methods"])
@pytest.mark.long
def test_common_xarray_calls_work_on_every_group(full_store, tmp_path, name):
    tree = sgdsweep.open(full_store if name == "new" else extract_frozen_store(name, tmp_path))
    for node in tree.subtree:
        data = node.to_dataset().isel(t=slice(2), missing_dims="ignore")
        used = {dim: size for v in data.data_vars.values() for dim, size in v.sizes.items()}
        assert len(data.to_dataframe()) == np.prod(list(used.values())) > 0
        assert set(node.dataset.dims) == set(used)
        first = data[min(n for n, v in data.items() if v.dtype.kind == "f" and v.notnull().any())]
        assert first.fillna(0).idxmin("spectrum").isin(data.spectrum).all()
        assert data.groupby("spectrum").mean().sizes["spectrum"] == data.sizes["spectrum"]
        assert data.sortby("spectrum").spectrum.values.tolist() == sorted(data.spectrum.values)
        assert (
            xr.concat([data, data], "spectrum", data_vars="minimal").sizes["spectrum"]
            == 2 * data.sizes["spectrum"]
        )
        data.to_netcdf(tmp_path / "a.nc", engine="scipy")
        with xr.open_dataset(tmp_path / "a.nc") as again:
            assert np.array_equal(again[first.name], first, equal_nan=True)
        line = first.isel(dict.fromkeys(set(first.dims) - {"d"}, 0))
        assert len(line.hvplot.line()) == len(line.plot(ax=Figure().subplots())[0].get_xdata()) == 3


@pytest.mark.long
def test_tables_hold_stored_values(full_store, tmp_path):
    tree, final = sgdsweep.open(full_store), sgdsweep.table(full_store)
    assert len(final) == 108 and len(sgdsweep.table(tree, "curves")) == 108 * 25
    row = final.iloc[77]
    cell = {key: row[key] for key in ("spectrum", "d", "batch", "gamma", "process", "t")}
    assert row.risk_median == tree["bands/risk_median"].sel(cell)
    assert row["risk_quantile_0.9"] == tree["bands/risk_quantile"].sel(cell | {"q": 0.9})
    assert row.expected_distance == tree.expected_distance.sel(cell)
    assert {"sigma", "schedule", "spectrum_low"} < set(final)
    assert set(sgdsweep.table(tree, "scaling").exponent_reason) <= {
        "",
        "not_a_power_law",
        "on_floor",
    }
    assert len(sgdsweep.table(sgdsweep.predict(make_sweep(d=[8, 16, 32])), "concentration")) == 6
    with pytest.raises(sgdsweep.InputError, match="needs a sweep with the flops clock"):
        sgdsweep.table(tree, "frontier")
    for out in "t.csv", "t.parquet":
        assert run_cli("table", full_store, "--out", out, cwd=tmp_path).returncode == 0
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), final, check_dtype=False)
    assert set(pd.read_csv(tmp_path / "t.csv").spectrum) == {"ramp", "<b>x</b>", "'=1+1"}
    assert "batch_critical_fit" in run_cli("table", full_store, "saturation", cwd=tmp_path).stdout


@pytest.mark.long
def test_findings_match_store_and_status_output(full_store, tmp_path):
    tree = sgdsweep.open(full_store)
    result = sgdsweep.findings(tree)
    assert (result.state, result.check_passed) == ("complete", True)
    for fit in result.fits.iloc[::7].itertuples():
        stored = tree[fit.group][fit.variable].sel(fit.cell).item()
        assert fit.measured == stored or (np.isnan(stored) and fit.reason)
    listed = sgdsweep.table(tree, "fits").query("variable == 'exponent' and d == 32")
    stored = tree["scaling"].exponent.sel(d=32).transpose("process", ...).values.ravel()
    np.testing.assert_array_equal(listed.measured, stored)
    assert "12 independent trials of SGD and homogenized SGD" in result.methods
    assert run_cli("status", full_store, cwd=tmp_path).stdout.endswith(f"{result}\n")


def test_a_fit_says_why_it_lacks_an_interval_or_a_prediction(run):
    keys = {"spectrum": "isotropic", "d": [40, 80, 160], "processes": "sgd", "trials": 5}
    text = str(sgdsweep.findings(run(**keys, features=["gaussian", "rademacher"])))
    assert "No interval: too few trials" in text
    assert "No prediction: the theory does not predict this quantity (1 of these rows)" in text


def test_state_distinguishes_interrupted_from_running(tmp_path):
    store = extract_frozen_store("interrupted", tmp_path)
    assert sgdsweep.findings(store).state == "interrupted"
    with lifecycle.lock_store(store):
        assert (
            json.loads(run_cli("status", store, "--json", cwd=tmp_path).stdout)["state"]
            == "running"
        )


def test_predictions_alone_have_findings(run):
    keys = {"spectrum": {"kind": "power_law", "alpha": 2}, "d": 1000, "sigma": 0, "spacing": "log"}
    text = str(sgdsweep.findings(run(trials=0, **keys | {"gamma": 100, "points": 41})))
    assert re.match(r"Risk ∝ k\^x\n +exact mean\n +-0.5", text)


@pytest.mark.parametrize("cell", [{"gamma": 1.0}, {"batch": [1, 4]}, {"process": "sgd", "d": 32}])
def test_the_whole_tree_takes_a_selection_that_some_groups_lack(full_store, cell):
    tree = sgdsweep.open(full_store)
    for path in "risk", "bands/risk_median":
        np.testing.assert_array_equal(tree.sel(cell)[path], tree[path].sel(cell))
