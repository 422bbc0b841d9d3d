"""Observables with dimensions of their own, from an engine whose values are known."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import sgdsweep
from helpers import assert_stores_equal, make_sweep
from sgdsweep.grid.cells import Cells
from sgdsweep.methods.cost import Cost
from sgdsweep.runner.api import open_session
from sgdsweep.simulate.engine import TrialEngine
from sgdsweep.simulate.engines import ENGINES
from sgdsweep.spec.processes import OBSERVABLES, Observable, WeightShape
from sgdsweep.store.status import get_status
from sgdsweep.store.store import Store


def get_row_shape(shape, is_vector):
    return (shape.d,)


ROW = Observable("row", "row", "My first row", digest="1", get_shape=get_row_shape)
NUMBER = Observable("number", "number", "My number", digest="2")
DEFINITIONS = OBSERVABLES | {"row": ROW, "number": NUMBER}
KEYS = {"trials": 3, "processes": ["sgd"], "points": 3, "d": [2, 4]}
KEYS["observables"] = ["teacher_overlap", "weights", ROW, NUMBER]


def get_weight_shape(d):
    return WeightShape(d, d // 2, 3)


def compute_values(name, d, trial):
    """Return distinct values for each trial, time and element, with shape `(time, ...)`."""
    shape = 3, *DEFINITIONS[name].get_sizes(get_weight_shape(d)).values()
    return 1000.0 * d + trial / 4 + np.arange(np.prod(shape)).reshape(shape)


class KnownEngine(TrialEngine):
    name = ENGINES[0].name

    def get_unsupported_reason(self, config, cell):
        return None

    def estimate_cost(self, workload):
        return Cost(1e-6 * workload.update_counts)

    def run_trials(self, problem, config, cells, trial_indices):
        return {
            name: np.array(
                [[compute_values(name, problem.d, j) for j in trial_indices]] * len(cells)
            )
            for name in config.observables
        }


@pytest.fixture(autouse=True)
def known_engine(monkeypatch):
    monkeypatch.setattr(
        Cells, "get_weight_shape", lambda cells, i: get_weight_shape(cells.get_parameters(i)["d"])
    )
    ENGINES.insert(0, KnownEngine())
    yield
    del ENGINES[0]


def assert_known_values(tree):
    for name in "teacher_overlap", "weights", "row", "number":
        for d in tree.d.values:
            cell = {"spectrum": "ramp", "d": d, "batch": 1, "gamma": 1, "process": "sgd"}
            trials = np.array([compute_values(name, d, j) for j in tree.trial.values])
            for path, expected in (name, trials), (f"bands/{name}_mean", trials.mean(axis=0)):
                stored = tree[path].sel(cell).values
                np.testing.assert_allclose(stored[*map(slice, expected.shape)], expected)
                assert np.isnan(stored).sum() == stored.size - expected.size


def test_array_observables_are_padded_and_described(run):
    tree = run(**KEYS)
    assert_known_values(tree)
    assert tree.weights.dims[-4:] == ("trial", "t", "feature", "unit")
    assert tree["bands/row_quantile"].dims[-3:] == ("q", "t", "row_0")
    assert tree.teacher_overlap.shape[-2:] == tree.expected_teacher_overlap.shape[-2:] == (2, 3)
    assert tree.row.description.startswith("My first row")
    final = sgdsweep.table(tree)
    assert final.number_mean.tolist() == [2002.25, 4002.25]  # one row for each cell
    rows = sgdsweep.table(tree.isel(t=[0]), "row").dropna(subset="row_mean")
    assert rows.row_mean.tolist() == [1000 * d + 0.25 + i for d in (2, 4) for i in range(d)]


@pytest.mark.long
def test_array_observables_grow_with_the_grid(run, client, tmp_path, small_chunks, simulated):
    small_chunks(1000)
    run(**KEYS)
    grown = KEYS | {"d": [2, 3, 4, 6], "trials": 4}
    assert_known_values(run(**grown))
    assert sum(simulated) == 16
    with open_session([tmp_path / "a.zarr"], client) as session:
        session.reduce_store(tmp_path / "a.zarr")  # which does not have the functions
    run("fresh.zarr", **grown)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.long
def test_padding_is_distinguished_from_a_lost_chunk(run, tmp_path):
    copy = tmp_path / "copy.zarr"
    encoding = {"/": {"row": {"chunks": (1, 1, 1, 1, 1, 3, 3, 2)}}}
    run(**KEYS).to_zarr(copy, encoding=encoding)
    assert get_status(Store(copy)).complete
    max(file for file in (copy / "row/c").rglob("*") if file.is_file()).unlink()
    assert get_status(Store(copy)).missing
    assert_known_values(run("copy.zarr", **KEYS))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.long
def test_overwrite_deletes_observables_but_not_a_users_array(run, client, tmp_path):
    store, plain = tmp_path / "a.zarr", make_sweep(**KEYS | {"observables": ["risk"]})
    run(**KEYS)
    tree = sgdsweep.run(plain, store, client, overwrite=True)
    assert not [*store.rglob("*row*"), *store.rglob("*weights*")]
    assert tree.attrs["observables"] == "{}"
    xr.Dataset({"weights": ((), 1.0)}).to_zarr(store, mode="a")
    with pytest.raises(sgdsweep.InputError, match="weights is Zarr data of your own"):
        sgdsweep.run(plain, store, client, overwrite=True)


@pytest.mark.long
def test_changed_or_added_observable_is_refused(run):
    run(**KEYS | {"observables": [ROW]})
    for observables, message in (
        ([replace(ROW, digest="other")], "'row' has other code"),
        ([ROW, "weights"], "gains 'weights'"),
        (["risk"], "lacks the stored 'row'"),
    ):
        with pytest.raises(sgdsweep.InputError, match=message):
            run(**KEYS | {"observables": observables})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"observables": [replace(ROW, name="Step")]}, "needs the name 'Step'"),
        ({"observables": [replace(ROW, name="../row")]}, "needs the name '../row'"),
        ({"observables": [replace(ROW, name="risk")]}, "the name 'risk' is taken"),
        ({"observables": [ROW, replace(NUMBER, name="row")]}, "the name 'row' is taken"),
        ({"observables": [ROW, replace(NUMBER, name="row_mean")]}, "needs the name 'row_mean'"),
        ({"observables": [replace(ROW, get_shape=lambda s, _: [1] * s.d)]}, "number of dimensions"),
        ({"observables": ["weights"], "d": 1416}, "from 1 to 1,000,000 values"),
        ({"observables": ["weights"], "d": 1000, "trials": 200}, "one cell would take 2.5 GB"),
    ],
)
def test_unusable_observable_is_refused_before_writing(run, tmp_path, keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        run(**KEYS | keys)
    assert not list(tmp_path.iterdir())
