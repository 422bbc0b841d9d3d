"""The recipes of docs/architecture.md, taken from the page and applied to a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sgdsweep
from helpers import ROOT, make_sweep, predict
from sgdsweep.grid.cells import Cells

pytestmark = pytest.mark.long

GRID = {"d": [8, 16], "gamma": [0.5, 1.0]}
SMALL = {"d": [4, 8], "sigma": 0.5, "clock": "step", "stop": 40, "processes": ["sgd"]}
SCRIPT = """
import json, sys
from distributed import Client
import sgdsweep

with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
    for name, spec in json.loads(sys.argv[1]).items():
        sgdsweep.run(sgdsweep.Sweep(**spec), name, client)
from sgdsweep.runner.api import PreparedSweep

costs = PreparedSweep(sgdsweep.Sweep(**json.loads(sys.argv[1])["interfaces.zarr"]), "new").costs
with open("costs.json", "w") as file:
    json.dump({name: values.tolist() for name, values in costs._asdict().items()}, file)
selection = sgdsweep.open("axis.zarr").to_dataset().sel(d=16, gamma=1.0, process="sgd")
print(json.dumps(sgdsweep.reduce.lowest(selection).lowest_risk.values.tolist()))
"""


def read_recipe(heading):
    """The blocks of code under a heading of the page."""
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    section = page.split(f"\n### {heading}\n")[1].split("\n#")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.S)


def replace_once(file, old, new):
    source = file.read_text("utf-8")
    assert source.count(old) == 1
    file.write_text(source.replace(old, new), "utf-8")


def apply_recipes(package):
    (axis,) = read_recipe("An axis")
    replace_once(package / "grid/axes.py", "\n    _SIGMA,\n", f"\n    _SIGMA,\n{axis},\n")

    for heading, module, registry in (
        ("An engine", "simulate/literal_engine.py", "simulate/engines.py"),
        ("A predictor", "theory/noiseless_predictor.py", "theory/predictors.py"),
    ):
        source, line = read_recipe(heading)
        (package / module).write_text(source, "utf-8")
        replace_once(package / registry, "\n_REGISTERED = [\n", f"\n_REGISTERED = [\n{line}")

    function, variables = read_recipe("A reduction")
    (package / "reduce/_lowest.py").write_text(function, "utf-8")
    with (package / "store/variables.toml").open("a", encoding="utf-8") as file:
        file.write(f"\n{variables}")

    (observable,) = read_recipe("An observable")
    before, end, after = (package / "spec/processes.py").read_text("utf-8").rpartition("    )\n}")
    (package / "spec/processes.py").write_text(f"{before}{observable},\n{end}{after}", "utf-8")

    (spectrum,) = read_recipe("A spectrum, or another kind")
    registry = "\nSYNTHETIC_SPECTRA = ("
    replace_once(package / "problem/spectra.py", registry, f"\n{spectrum}{registry}Exponential,")


@pytest.fixture(scope="module")
def package_directory(client, tmp_path_factory):
    """Holds plain.zarr from the package as it is, and four stores from the extended copy."""
    package_directory = tmp_path_factory.mktemp("extending")
    plain = make_sweep(sigma=[0.25, 0.5], **GRID)
    sgdsweep.run(plain, package_directory / "plain.zarr", client)
    shutil.copytree(package_directory / "plain.zarr", package_directory / "older.zarr")
    # The copy keeps __pycache__ and the files' times, so the kernels just compiled serve it too.
    apply_recipes(shutil.copytree(Path(sgdsweep.__file__).parent, package_directory / "sgdsweep"))

    older = plain.to_dict()
    grid = {key: values for key, values in older["grid"].items() if key != "sigma"}
    specs = {
        "older.zarr": older,
        "axis.zarr": older | {"grid": grid | {"noise_variance": [0.0625, 0.25]}},
        "interfaces.zarr": make_sweep(**SMALL, tuned_fraction=1).to_dict(),
        "kinds.zarr": older
        | {
            "processes": ["gd"],
            "observables": ["curvature"],
            "grid": {"spectrum": {"kind": "exponential", "rate": 2}, "d": 8, "gamma": 1.0},
        },
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(specs)],
        cwd=package_directory,
        env=os.environ | {"PYTHONPATH": str(package_directory)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    (package_directory / "selection.json").write_text(done.stdout)
    return package_directory


def load_group(store, group=None):
    return xr.open_zarr(store, group=group, consolidated=False).load()


def test_the_new_axis_gives_the_cells_of_the_one_it_replaces(package_directory):
    new, plain = (
        load_group(package_directory / "axis.zarr"),
        load_group(package_directory / "plain.zarr"),
    )
    assert new.sigma.dims == ("noise_variance",)
    assert new.sigma.values.tolist() == [0.25, 0.5]
    assert np.isfinite(new.risk).all()
    for name in "risk", "expected_risk":
        np.testing.assert_array_equal(new[name], plain[name])


@pytest.mark.parametrize("store", ["axis.zarr", "older.zarr"])
def test_the_new_reduction_is_stored(package_directory, store):
    lowest = load_group(package_directory / "plain.zarr").risk.values.mean(axis=-2).min(axis=-1)
    lowest_risk = load_group(package_directory / store, "lowest").lowest_risk
    np.testing.assert_allclose(lowest_risk, lowest, rtol=1e-12, equal_nan=False)
    assert lowest_risk.long_name == "lowest risk"


def test_the_new_reduction_takes_a_selection(package_directory):
    risk = load_group(package_directory / "plain.zarr").risk.sel(d=16, gamma=1.0, process="sgd")
    lowest_risk = json.loads((package_directory / "selection.json").read_text())
    np.testing.assert_allclose(lowest_risk, risk.mean("trial").min("t"), rtol=1e-12)


def test_the_new_observable_on_the_new_spectrum(package_directory):
    data = load_group(package_directory / "kinds.zarr").squeeze()
    values = np.exp(-2 * np.arange(8) / 8)
    by_hand = (1 - values / 8) ** (2 * data.step.values[:, None]) @ values**3 / 8
    np.testing.assert_allclose(data.expected_curvature, by_hand, rtol=1e-8)
    np.testing.assert_allclose(data.curvature.isel(trial=0), by_hand, rtol=1e-8)


def test_the_new_view(package_directory):
    (code,), module = read_recipe("A view"), {}
    exec(code, module)
    view, tree = module["final"], sgdsweep.open(package_directory / "plain.zarr")
    cell = {"gamma": 1.0, "sigma": 0.5, "process": "sgd"}
    ((layer,),) = (plot.layers for plot in view.build_page(view.select(tree, cell)).plots)
    assert layer.x.values.tolist() == GRID["d"]
    np.testing.assert_array_equal(layer.y, tree["expected_risk"].sel(cell).isel(t=-1).squeeze())


def test_new_engine_runs_the_cells_that_it_accepts(package_directory):
    (source, _), module = read_recipe("An engine"), {}
    exec(source, module)
    data = load_group(package_directory / "interfaces.zarr").squeeze()
    is_literal = []
    for d in SMALL["d"]:
        cells = Cells(make_sweep(**SMALL | {"d": d}, gamma=data.gamma.sel(d=d).item()))
        risks = module["run_trial"](
            cells.get_problem(0), cells.get_config(0), *cells.build_cells([0]), 3
        )
        is_literal.append(np.allclose(data.risk.sel(d=d, trial=3), risks, rtol=1e-9, atol=0))
    assert is_literal == [True, False]


def test_new_predictor_gives_the_curve_and_the_findings(package_directory):
    data = load_group(package_directory / "interfaces.zarr").squeeze().sel(d=4)
    values = np.arange(1, 5) / 4
    expected = (1 - data.gamma.item() / 4 * values) ** (2 * data.step.values[:, None]) @ values / 8
    np.testing.assert_allclose(data.predicted_risk, expected, rtol=1e-9)
    assert re.search("mean.field", str(sgdsweep.findings(package_directory / "interfaces.zarr")))


def test_tuning_corrects_the_new_predictor_with_pilots(package_directory):
    """Without noise the best γ would be above 4, where SGD diverges."""
    gamma = load_group(package_directory / "interfaces.zarr").gamma.sel(d=4).item()
    exact = predict(**SMALL | {"d": 4}, tuned_fraction=1).gamma.item()
    assert gamma != exact
    assert 0.7 < gamma / exact < 1.4


def test_plan_uses_the_costs_of_the_new_engine_and_predictor(package_directory):
    costs = json.loads((package_directory / "costs.json").read_text())
    assert costs["trial"][0] == [pytest.approx(40e-5)]
    assert costs["prediction"][0] == pytest.approx(2 * 40e-7)
    confirmation_runs, search_runs = 7 * 4, 8 * 4 + (7 + 4) * 16
    assert costs["pilots"] == [pytest.approx((confirmation_runs + search_runs / 10) * 40e-5), 0]
