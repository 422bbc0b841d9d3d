"""Every layer of every view holds the stored values that its name promises."""

from statistics import NormalDist

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdsweep
from pages import CELL, list_legend_texts, omit_dims, render_view
from sgdsweep_dashboards.style import STYLES
from sgdsweep_dashboards.views import VIEWS

POWER_LAW = {"spectrum": {"kind": "power_law", "alpha": 1.4}, "processes": "sgd", "sigma": 0}
POWER_LAW |= {"signal": {"kind": "power_law", "beta": 0.25}, "spacing": "log"}


@pytest.fixture(scope="module")
def tree(full_store):
    return sgdsweep.open(full_store)


def assert_shows(plot, layers, tree, cell=frozendict(), axis="y"):
    for name, path in layers.items():
        stored = tree[path].sel({dim: cell[dim] for dim in cell if dim in tree[path].dims})
        assert stored.notnull().any(), path
        assert_array_equal(getattr(plot[name][0], axis), stored.squeeze(), name)


def format_slope(variable):
    return f"slope {variable.item():.2f}".replace("-", "−")


def test_risk_with_every_switch(tree):
    switches = dict.fromkeys(["limit", "floor", "predicted_band", "trials"], True)
    (main, _), _ = render_view(tree, "risk", **CELL, **switches)
    cell = tree.dataset.sel(CELL)
    assert_shows(main, {"limit d → ∞": "volterra_limit", "floor": "expected_floor"}, tree, CELL)
    upper = cell.expected_risk + NormalDist().inv_cdf(tree["bands"].q[-1]) * cell.predicted_std
    assert_allclose(main["predicted 90% quantile"][0].y, upper)
    singles = main["single trials"][0].y.reshape(10, -1)[:, :-1]
    assert_array_equal(singles, cell.risk.isel(trial=slice(10)).transpose("trial", "t"))
    layers = VIEWS["risk"].render(tree, CELL | switches).plots[0].plot.layers
    marks = {layer.name: layer.mark for layer in layers if layer.name != "predicted 10% quantile"}
    assert len({STYLES[mark] for mark in marks.values()}) == len(marks)


@pytest.mark.long
def test_training(run):
    tree = run(samples=12, sigma=1, stop=40, processes="homogenized")
    (training, test), _ = render_view(tree, "training")
    for plot, name in (training, "train_loss"), (test, "risk"):
        layers = {"median of 8 trials": f"bands/{name}_median", "exact mean": f"expected_{name}"}
        assert_shows(plot, layers, tree)
    assert set(test["best time to stop"][0].x) == {tree["stopping/best_t"].item()}


def test_schedule(run):
    tree = run(schedule="linear", batch_schedule={"kind": "step", "at": [0.5]}, processes="sgd")
    (step, batch, risk), _ = render_view(tree, "schedule")
    layers = {"step size": "step_size", "batch size": "batch_size", "exact mean": "expected_risk"}
    assert_shows(step | batch | risk, layers, tree)


def test_concentration_writes_its_fit(tree):
    cell = omit_dims("d") | {"batch": 1}
    (left, right), notes = render_view(tree, "concentration", **cell)
    assert_shows(left, {"measured": "concentration/deviation"}, tree, cell)
    assert_shows(right, {"predicted width": "concentration/predicted_width"}, tree, cell)
    slope = format_slope(tree["concentration/band_width_exponent"].sel(cell))
    assert f"fit of the band width, {slope}" in list_legend_texts(tree, "concentration", **cell)
    assert "not computed" not in notes


def test_budget(run):
    tree = run(batch=[1, 4, 16], gamma=[0.5, 2], clock="sample", stop=512, processes="sgd")
    (plot,), _ = render_view(tree, "budget")
    layers = {"trial mean": "budget/final_risk", "exact mean": "budget/predicted_final_risk"}
    assert_shows(plot, layers, tree, {"gamma": 0.5})


def test_stability(tree):
    cell = omit_dims("gamma", "batch")
    (diagram, floors, rates), notes = render_view(tree, "stability", batch=4, **cell)
    layers = {"exact limit": "gamma_max", "rule min(2B/λ̄, 2d/λ_max)": "gamma_rule"}
    assert_shows(diagram, layers, tree, cell)
    (mesh,) = next(iter(diagram.values()))
    stored = tree["stability/final_risk"].sel(cell).transpose("batch", "gamma")
    assert_allclose(mesh.shade, stored.values.ravel())
    cell |= {"batch": 4}
    assert_shows(floors, {"predicted": "expected_floor", "Volterra": "noise_floor"}, tree, cell)
    assert_shows(rates, {"Volterra": "decay_rate", "limit d → ∞": "decay_rate_limit"}, tree, cell)
    assert f"limit is γ = {tree.gamma_max.sel(omit_dims('gamma', 'process')).item():.4g}" in notes


def test_stability_of_one_cell_without_trials(run):
    tree = run(trials=0, processes="sgd")
    (diagram, floors, _), _ = render_view(tree, "stability", colour="diverged")
    assert "diverged fraction" not in diagram
    assert_allclose(diagram["exact limit"][0].y, tree.gamma_max.item())
    assert_allclose(floors["Volterra"][0].y, tree.noise_floor.item())


@pytest.mark.parametrize("trials", [0, 8])
def test_scaling(run, trials):
    tree = run(**POWER_LAW, d=1000, gamma=100, clock="step", stop=3000, points=31, trials=trials)
    (risk, slopes), _ = render_view(tree, "scaling")
    assert_shows(risk, {"exact mean": "expected_risk"}, tree)
    assert_shows(slopes, {"exact mean": "scaling/predicted_slope"}, tree)
    slope = format_slope(tree[f"scaling/{'' if trials else 'predicted_'}exponent"])
    owner = "fit to the median" if trials else "exact mean"
    assert f"{owner}, {slope}" in list_legend_texts(tree, "scaling")


@pytest.mark.long
def test_frontier_has_a_solid_curve_in_its_own_colour_for_each_d(run):
    sizes = [25 * 2**i for i in range(10)]
    keys = {"embedding": "equivalent", "stability_fraction": 0.5, "clock": "flops", "trials": 0}
    tree = run(**POWER_LAW, **keys, d=sizes, start=1e4, stop=1e10, points=25)
    (risk, _), _ = render_view(tree, "frontier")
    curves = risk["exact mean"]
    assert_array_equal([one.y for one in curves], tree.expected_risk.squeeze())
    lightness = [sum(bytes.fromhex(one.colour[1:])[:2]) for one in curves]
    assert len(set(lightness)) == len(sizes) and lightness[0] < lightness[4] < lightness[-1]
    for name in "risk", "d":
        slope = format_slope(tree[f"frontier/predicted_{name}_exponent"])
        assert f"best {name}, predicted, {slope}" in list_legend_texts(tree, "frontier")
    layers = VIEWS["frontier"].render(tree, {}).plots[0].plot.layers
    assert {layer.name: layer.mark for layer in layers}["exact mean"] == "line"


def test_spectrum(tree):
    cell = {"spectrum": "ramp", "d": 64}
    plots, _ = render_view(tree, "spectrum", **cell)
    for plot, name in zip(plots, ["eigenvalue", "signal_weight"], strict=True):
        assert_shows(plot, dict.fromkeys(plot, f"spectra/{name}"), tree, cell)
