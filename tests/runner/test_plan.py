"""`plan_sweep`, and the memory that a plan expects."""

import pytest

import sgdsweep
from helpers import make_sweep


def test_plan_counts_only_missing_trials_and_writes_nothing(run, tmp_path):
    run(trials=3)
    files = set(tmp_path.rglob("*"))
    fresh = sgdsweep.plan_sweep(make_sweep(trials=5))
    grown = sgdsweep.plan_sweep(make_sweep(trials=5), tmp_path / "a.zarr")
    assert (fresh.trial_count, grown.trial_count) == (10, 4)
    assert "4 to simulate, 6 stored" in repr(grown)
    assert " at " not in dict(fresh.rows)["Store"]
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize(("workers", "expected"), [(1, "on 1 worker ("), (2, "on 2 workers (")])
def test_plan_states_worker_count(workers, expected):
    assert expected in repr(sgdsweep.plan_sweep(make_sweep(), workers=workers))


def test_labels_stay_text_in_html():
    spectrum = {"kind": "ramp", "name": "<b>x</b>"}
    page = sgdsweep.plan_sweep(make_sweep(spectrum=spectrum, gamma=100))._repr_html_()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "array_bytes"),
    [
        ({"optimizer": "adam", "basis": "random", "d": 5000}, 10 * 8 * 5000**2),
        ({"loss": "huber", "batch": 10**7}, 8 * 8 * 10**7),
    ],
)
def test_plan_counts_large_arrays_without_allocating_them(keys, array_bytes):
    """A dense mean field holds ten d × d matrices, and a batch eight numbers for each sample."""
    plan = sgdsweep.plan_sweep(make_sweep(**keys, clock="step", stop=1000, gamma=1e-3), workers=1)
    assert plan.memory_bytes == pytest.approx(0.3e9 + array_bytes, rel=0.25)
