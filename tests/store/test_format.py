import json
import shutil
import subprocess
import sys

import pytest
import zarr

import sgdsweep
from sgdsweep.store import schema
from sgdsweep.store.store import Store

PLAIN_XARRAY = """
import sys, warnings, xarray as xr, zarr, dask.array
warnings.simplefilter("error")
tree = xr.open_datatree(sys.argv[1], engine="zarr").load()
for group in tree.children:
    data = xr.open_zarr(sys.argv[1], group=group).load()
    assert all(dim in data.coords for dim in data.dims)
print(xr.open_zarr(sys.argv[1]).risk.sel(spectrum="ramp", gamma=0.5).notnull().all().values)
assert "sgdsweep" not in sys.modules
"""


@pytest.mark.long
def test_plain_xarray_reads_store_without_warning(full_store):
    done = subprocess.run(
        [sys.executable, "-c", PLAIN_XARRAY, full_store], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
def test_metadata_equals_what_zarr_consolidates(full_store, tmp_path):
    path = shutil.copytree(full_store, tmp_path / "a.zarr", ignore=shutil.ignore_patterns("*.txt"))
    written = json.loads((path / "zarr.json").read_bytes())
    zarr.consolidate_metadata(path)
    expected = json.loads((path / "zarr.json").read_bytes())
    assert written == expected
    assert [*written["consolidated_metadata"]["metadata"]] == [
        *expected["consolidated_metadata"]["metadata"]
    ]


def test_fill_counts_from_writing_equal_those_of_the_files(full_store):
    store = Store(full_store)
    counts = json.loads(store.attrs["fill_counts"])
    assert counts["stability/decay_rate_fit"] > 0
    assert counts == {node: store.arrays[node].count_fill_values() for node in counts}


def test_every_variable_is_described_and_shadows_nothing(full_store):
    tree = sgdsweep.open(full_store)
    of_other_sweeps = {"budget", "comparison", "escape", "frontier", "stopping"}
    assert set(tree.children) == set(schema.PARTS) - set(schema.ROOT_PARTS) - of_other_sweeps
    for node in tree.subtree:
        for name, variable in node.variables.items():
            assert variable.attrs.keys() >= {"long_name", "description"}
            assert name == "clip" or not hasattr(type(node.dataset), name)  # as the manual says
    assert sgdsweep.Sweep(**json.loads(tree.attrs["spec"])).trials == 12


def test_predict_equals_stored_predictions(full_store):
    tree = sgdsweep.open(full_store)
    for name, values in sgdsweep.predict(sgdsweep.Sweep(**json.loads(tree.attrs["spec"]))).items():
        assert values.variable.equals(tree[name].variable), name


def test_store_has_derived_coordinates_and_only_applicable_groups(run):
    tree = run(trials=0, d=[10, 20], batch_fraction=[0.5, 1], learning_rate=0.1)
    assert tree["batch"].values.tolist() == [[5, 10], [10, 20]]
    assert tree["gamma"].values.tolist() == [[1], [2]]
    assert list(tree.children) == ["spectra", "stability"]
    assert tree["volterra"].notnull().all()


def test_a_newer_format_is_refused(run, tmp_path):
    run()
    zarr.open_group(tmp_path / "a.zarr").attrs["sgdsweep_format"] = schema.FORMAT_VERSION + 1
    with pytest.raises(sgdsweep.InputError, match="newer sgdsweep"):
        sgdsweep.open(tmp_path / "a.zarr")
