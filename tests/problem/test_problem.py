import numpy as np
import pytest

from helpers import make_sweep, predict, simulate
from sgdsweep import InputError
from sgdsweep.grid.cells import Cells


def build_problem(**keys):
    return Cells(make_sweep(**keys)).get_problem(0)


@pytest.mark.parametrize(
    "text", ["1,0.5\n4,3.0\n-1e-18,7.0\n2,1.0\n", "Signal,Eigenvalue\n3,4\n1,2\n"]
)
def test_a_file_gives_its_largest_eigenvalues_with_their_signal(tmp_path, text):
    (tmp_path / "s.csv").write_text(text)
    result = build_problem(
        spectrum={"kind": "file", "path": tmp_path / "s.csv"}, d=2, signal="file"
    )
    assert result.levels.values.tolist() == [4, 2]
    assert result.levels.signal.tolist() == [9, 1]


def test_csv_and_npy_give_the_same_trials(tmp_path):
    values = np.linspace(0.1, 2, 16)
    np.save(tmp_path / "a.npy", values)
    np.savetxt(tmp_path / "b.csv", values)
    one, other = (
        simulate(spectrum={"kind": "file", "path": tmp_path / name})["risk"]
        for name in ("a.npy", "b.csv")
    )
    assert np.array_equal(one, other)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("1.0\n-0.01\n", {"d": 1}, "row 2 has the negative eigenvalue"),
        ("1.0\n0.5\n", {"d": 3}, "allows d up to 2"),
        ("1.0\n0.5\n", {"d": 2, "signal": "file"}, "needs a second column"),
        ("PC,variance\n1,4.5\n2,2.25\n3,1.5\n", {"d": 3}, "column 1 counts the rows"),
    ],
)
def test_invalid_eigenvalue_files_are_refused(tmp_path, text, keys, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        build_problem(spectrum={"kind": "file", "path": tmp_path / "s.csv"}, **keys)


@pytest.mark.parametrize("normalize", [False, True])
def test_fitted_signal_matches_least_squares(tmp_path, normalize):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(50, 4)) @ rng.normal(size=(4, 5))  # of rank 4
    y = x @ rng.normal(size=5) + rng.normal(size=50)
    np.savetxt(tmp_path / "t.csv", np.c_[y, x], delimiter=",", header="Y,a,b,c,d,e", comments="")
    spectrum = {
        "kind": "dataset",
        "path": tmp_path / "t.csv",
        "target": "y",
        "normalize": normalize,
    }
    theory = predict(spectrum=spectrum, d=5, signal="fitted", processes=["sgd"])
    x, y = x - x.mean(axis=0), y - y.mean()
    fit = x @ np.linalg.lstsq(x, y, rcond=1e-10)[0]
    assert theory.sigma == pytest.approx(np.std(y - fit))
    assert theory.expected_risk[0] == pytest.approx(np.var(fit) / 2)
    values = np.linalg.eigvalsh(x.T @ x / 50)[:0:-1]
    values *= 5 / values.sum() if normalize else 1
    assert build_problem(spectrum=spectrum, d=5).levels.values == pytest.approx(values)


def test_binning_keeps_the_count_the_trace_and_the_risk():
    keys = {"d": 5000, "signal": {"kind": "power_law", "beta": 0.5}}
    true = build_problem(spectrum={"kind": "power_law", "alpha": 1.5}, **keys).levels
    binned = build_problem(
        spectrum={"kind": "power_law", "alpha": 1.5, "levels": 32}, **keys
    ).levels
    assert (true.values.size, binned.counts.sum()) == (5000, 5000)
    assert binned.values.size <= 32
    assert binned.trace == pytest.approx(true.trace)
    assert binned.values @ binned.signal == pytest.approx(true.values @ true.signal)


def test_array_start_and_signal_follow_an_unsorted_array_spectrum():
    values = [3.0, 1.0, 2.0]
    cells = Cells(make_sweep(spectrum=[0.1, 1.0, 0.5], d=3, signal=values, init=values))
    assert (
        cells.get_config(0).init.values == cells.get_problem(0).get_signal().tolist() == [1, 2, 3]
    )
