"""Findings and notes that once were false, and the group `comparison`."""

import io
import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgdsweep
from helpers import make_sweep
from pages import get_page_html, render_view
from sgdsweep import reduce
from sgdsweep.results.methods import write_methods
from sgdsweep.results.text import format_estimate
from sgdsweep.store.store import Store
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.overview import make_query
from sgdsweep_dashboards.views import VIEWS

SCHEDULES = {"schedule": ["constant", "linear"], "processes": "sgd", "sigma": 1, "stop": 20}


def interrupt_trials(monkeypatch, run, **keys):
    """Run until the first trials would be written, and press Ctrl-C there."""
    write = Store.write

    def write_until_trials(store, part, *arguments, **keywords):
        if part == "trials" and store.path.suffix == ".zarr":  # and not while it grows
            raise KeyboardInterrupt
        write(store, part, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "write", write_until_trials)
        run(**keys)


def make_comparison_data(means, trial_count, sweep_count, tune="final_risk"):
    """Return lognormal trials around `means`, by schedule, whose noise is half shared."""
    generator = np.random.default_rng(0)
    noise = sum(generator.normal(0, 0.2, (sweep_count, n, 1, trial_count, 1)) for n in (1, 2))
    risk = np.exp(noise) * np.reshape(means, (2, 1, 1, 1))
    attrs = sgdsweep.predict(make_sweep(**SCHEDULES)).attrs
    attrs["spec"] = json.dumps(json.loads(attrs["spec"]) | {"tune": tune, "trials": trial_count})
    data = xr.Dataset({"risk": (("sweep", "schedule", "gamma", "trial", "t"), risk)}, attrs=attrs)
    return data.assign(predicted_risk=np.nan * data.risk[0, :, :, 0], prediction=4)


def test_ratio_interval_covers_the_true_ratio():
    result = reduce.comparison(make_comparison_data([3, 1], 12, 1000)).isel(schedule=0)
    assert 0.93 < ((result.risk_ratio_low < 3) & (result.risk_ratio_high > 3)).mean() < 0.975
    assert (result.risk_ratio_p_value < 0.05).all()


def test_ratio_of_medians_is_calibrated_and_ignores_a_diverged_trial():
    data = make_comparison_data([3, 1], 16, 1000, "final_median")
    result = reduce.comparison(data).isel(schedule=0)
    assert 0.93 < ((result.risk_ratio_low < 3) & (result.risk_ratio_high > 3)).mean() < 0.99
    data.risk[:, 1, 0, 0] = np.inf
    result = reduce.comparison(data.assign(prediction=0, predicted_risk=data.risk[0, :, :, 0]))
    medians = data.risk.median("trial").squeeze()
    np.testing.assert_allclose(result.risk_ratio.squeeze(), medians / medians[:, 1])
    assert (result.risk_ratio_p_value[:, 0] < 0.05).all()
    equal = reduce.comparison(make_comparison_data([1, 1], 16, 1000, "final_median"))
    assert 0.01 < (equal.risk_ratio_p_value.min("schedule") < 0.05).mean() < 0.06


@pytest.mark.long
def test_findings_and_view_compare_medians_when_tuned_for_them(run):
    tree = run(**SCHEDULES, tuned_fraction=1, tune="final_median")
    medians = tree.risk.isel(t=-1).median("trial").squeeze().values
    answer = sgdsweep.findings(tree).answers[0]
    assert "(trial median)" in answer.title and "paired bootstrap" in str(answer)
    assert "exact" not in str(answer)
    assert answer.rows[0].texts["least"] == f"{medians.min():.3g}"
    assert answer.rows[0].texts["constant"].startswith(f"{medians[0] / medians[1]:.3g}×")
    (curves, _), _ = render_view(tree, "comparison")
    assert curves["constant"][0].y[-1] == pytest.approx(medians[0])


def test_near_tie_prints_no_rounding_error(run):
    tree = run(momentum=[0, 1e-11], processes="sgd", trials=0)
    assert {"best", "≈1×"} < set(sgdsweep.findings(tree).answers[0].rows[0].texts.values())
    assert format_estimate(0.5, 0.5 - 1e-13, 0.5 + 1e-13) == "0.5 (95%: 0.5 to 0.5)"


def test_one_unfinished_method_voids_every_ratio():
    data = make_comparison_data([3, 1], 8, 2)
    data.risk[0, 0, 0, 3] = np.nan
    data.risk[1, 0, 0, 3] = np.inf
    result = reduce.comparison(data).squeeze()
    assert result.risk_ratio[0].isnull().all() and result.mean_risk[0, 1] > 0
    assert result.risk_ratio[1].values.tolist() == [np.inf, 1]
    assert result.risk_ratio_p_value[1].values.tolist() == [0, 1]


@pytest.mark.long
def test_unfinished_method_has_a_column_and_there_is_no_winner(run, monkeypatch, tmp_path):
    keys = {
        "processes": "sgd",
        "gamma": 0.1,
        "optimizer": ["sgd", {"kind": "sgd", "momentum": 0.9}],
    }
    run(**keys)
    interrupt_trials(monkeypatch, run, **keys | {"optimizer": [*keys["optimizer"], "adam"]})
    answer = sgdsweep.findings(tmp_path / "a.zarr").answers[0]
    assert answer.rows[0].texts["adam"] == "unfinished"
    assert "best" not in answer.rows[0].texts.values() and "significant" not in str(answer)


def test_interrupted_run_claims_no_test_and_no_trials(run, monkeypatch, tmp_path):
    interrupt_trials(monkeypatch, run, **SCHEDULES)
    findings = sgdsweep.findings(tmp_path / "a.zarr")
    assert "test yet" in str(findings) and "significant" not in str(findings)
    assert "we planned 8" in findings.methods and "Only 0 of all 16" in findings.methods
    assert findings.check.text.endswith("none tested, as trials or predictions are unfinished.")


def test_methods_name_the_model_and_the_default_parameters():
    sweep = make_sweep(model="bilinear", optimizer={"kind": "adam", "beta2": 0.9}, processes="sgd")
    attrs = {"spec": json.dumps(sweep.to_dict()), "versions": '{"sgdsweep": "1"}'}
    tree = xr.DataTree(xr.Dataset({"prediction": 4}, attrs=attrs))
    text = write_methods(tree, SimpleNamespace(missing=0, failed=0))
    assert "to study bilinear models" in text and "SGD" not in text
    assert "for adam(beta2=0.9), beta1 = 0.9 and eps = 1e-08" in text


def test_spectrum_view_is_not_labelled_by_test_spectra(run):
    tree = run(test_spectrum=["same", "isotropic"], trials=0, processes="sgd")
    page = VIEWS["spectrum"].render(tree, {})
    assert page.plots[0].plot.title == "Eigenvalues of the training data"
    assert [series.name for _, series in page.plots[0].iter_series()] == [""]


def test_long_labels_stay_whole_within_the_width(run):
    spectrum = {"kind": "power_law", "levels": 32, "normalize": True, "alpha": [1.25, 1.5]}
    text = str(sgdsweep.findings(run(spectrum=spectrum, d=128, trials=4, processes="sgd")))
    assert "alpha=1.25" in text and "alpha=1.5" in text
    assert "none tested, as each cell has fewer than eight trials" in text


def test_best_value_of_a_parameter_is_named_with_the_grids_edge(run):
    keys = {"trials": 0, "processes": "sgd", "sigma": 1, "stop": 30, "gamma": 0.5}
    for name, momenta, expected in (
        ("a", [0.2, 0.5, 0.7], "0.2 (at the edge)"),
        ("b", [0, 0.5, 0.7], "0"),
    ):
        tree = run(f"{name}.zarr", optimizer={"kind": "sgd", "momentum": momenta}, **keys)
        assert tree.expected_risk.isel(t=-1).squeeze().argmin("optimizer") == 0
        assert sgdsweep.findings(tree).answers[0].rows[0].texts["best momentum\nof sgd"] == expected


def test_each_link_of_the_winners_table_shows_all_its_methods(run):
    tree = run(**SCHEDULES, momentum=[0, 0.5], gamma=[0.1, 0.3, 0.9])
    answer = sgdsweep.findings(tree).answers[0]
    for row in answer.rows:
        settings = dict(make_query(tree, answer.group, row.cell))
        page = VIEWS[settings.pop("view")].render(tree, settings)
        shown = [
            s.arrays["x"].item()
            for layer, s in page.plots[1].iter_series()
            if layer.name == "ratio"
        ]
        texts = [text.split("\n")[0] for name, text in row.texts.items() if "\n" in name]
        expected = [float(re.sub(r"[×?*]", "", text).replace("best", "1")) for text in texts]
        assert shown[::-1] == pytest.approx(expected, rel=6e-3) and len(shown) == 4


@pytest.mark.long
def test_dominant_trial_is_reported(run):
    tree = run(
        noise={"kind": "student_t", "df": 2.1},
        sigma=1,
        gamma=[0.5, 1],
        d=[4, 8, 16],
        points=3,
        processes="sgd",
    )
    final = tree.risk.isel(t=-1)
    shares = final.max("trial") / final.sum("trial")
    text = f"in {int((shares > 0.5).sum())} of 6 cells, with up to {shares.max().item():.0%}"
    assert text in str(sgdsweep.findings(tree))


def test_bent_curve_gives_its_local_slope_and_a_power_law_its_prefactor():
    k = xr.DataArray(np.geomspace(1, 1e4, 400), dims="t")
    data = xr.Dataset({"predicted_risk": k**-0.5 + 3000 * k**-1.5, "step": k, "last_update": 1e4})
    result = reduce.scaling(data.assign(expected_unstable=False))
    middle = 1e4 / 10**0.125  # of the last quarter of a decade
    assert result.predicted_exponent.isnull()
    assert result.predicted_end_slope == pytest.approx(-0.5 - 3000 / (3000 + middle), abs=0.005)
    data = xr.Dataset(coords={"d": 2.0 ** np.arange(14), "t": 4.0 ** np.arange(2, 9)})
    result = reduce.frontier(data.assign(predicted_risk=data.d / data.t + 16 / data.d, step=1))
    assert np.exp(result.predicted_risk_intercept) == pytest.approx(8)
    assert np.exp(result.predicted_d_intercept) == pytest.approx(4)


@pytest.mark.long
def test_concentration_names_its_reference_or_the_predictors_reason(run):
    keys = {"d": [16, 32, 64], "gamma": 0.1, "processes": "sgd"}
    _, notes = render_view(run(**keys, optimizer="lion"), "concentration")
    assert (
        "no value, as the gradient's signal exceeds its noise" in notes
        and "unfinished" not in notes
    )
    _, notes = render_view(run("b.zarr", **keys, loss="logistic"), "concentration")
    assert "from the mean field" in notes and "Volterra" not in notes


@pytest.mark.long
def test_clipped_sgd_has_no_limit_but_a_measured_floor(run):
    tree = run(
        spectrum="isotropic",
        d=50,
        clip=[np.inf, 1e6],
        gamma=[0.5, 1],
        sigma=1,
        stop=100,
        points=101,
        trials=32,
        processes="sgd",
    )
    (diagram, floors, _), notes = render_view(tree, "stability", clip=1e6)
    assert "exact limit" not in diagram and "No limit of stability" in notes
    exact = tree.expected_floor.sel(clip=np.inf).squeeze()  # this clip never acts
    np.testing.assert_allclose(floors["measured"][0].y, exact, rtol=0.04)


def test_no_floor_is_measured_while_the_mean_drifts():
    t = xr.DataArray(np.arange(101.0), dims="t")
    means = xr.concat([1 + 9 * np.exp(-t / 5), (1 + t) ** -0.2, 1 + 0 * t], "case")
    noise = np.random.default_rng(0).lognormal(0, 0.1, (3, 101, 32))
    noise[2] = np.exp(np.log(noise[2]).cumsum(axis=0) / 100)  # a run that barely moves
    data = xr.Dataset({"risk": means * xr.DataArray(noise, dims=("case", "t", "trial")), "step": t})
    blank = dict.fromkeys(["predicted_risk", "predicted_std", "expected_floor"], np.nan)
    data = data.assign(**blank, last_update=100, d=1, sigma=1, expected_unstable=False)
    np.testing.assert_allclose(reduce.stability(data).floor_measured, [1, np.nan, np.nan], 0.02)


def test_explore_gives_small_values_and_codes_as_text(run):
    tree = run(d=[8, 16], gamma=[0.01, 0.02], sigma=0.01, trials=0, processes="sgd")
    (plot,), _ = render_view(tree, "explore", variable="expected_floor", x="d", y="gamma")
    texts = next(iter(plot.values()))[0].text.astype(float)
    np.testing.assert_allclose(texts, tree.expected_floor.values.ravel(), 1e-3)
    (plot,), _ = render_view(tree, "explore", variable="prediction", x="d")
    assert set(plot["kind of prediction"][0].text) == {"exact"}


def test_csv_has_no_drawing_values(full_store):
    content = Dashboard({"a": full_store}, {"view": "saturation", "spectrum": "<b>x</b>"}).download(
        "csv"
    )
    frame = pd.read_csv(io.TextIOWrapper(content, "utf-8-sig"))
    knees = frame[frame.quantity == "predicted knee"]
    assert len(knees) and knees["updates"].isna().all()


@pytest.mark.long
def test_overview_has_a_figure_and_the_users_rule_as_code(run, tmp_path):
    @sgdsweep.optimizer
    def halved(w, g, eta):
        return w - eta * g / 2

    run(optimizer=["sgd", halved], processes="sgd")
    dashboard = Dashboard({"a": tmp_path / "a.zarr"}, {})
    assert dashboard.figures[1].title.text.startswith("Ratio to the best")
    assert re.search(
        r"<pre><code>[^<]*def halved\(w, g, eta\):\n +return", get_page_html(dashboard)
    )
