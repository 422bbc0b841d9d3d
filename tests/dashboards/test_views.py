import csv
import io
import re

import holoviews as hv
import numpy as np
import pytest
import zarr.storage
from bokeh.models import Plot
from panel.pane import HTML
from scipy.stats import sem

import sgdsweep
import sgdsweep_dashboards as views
from pages import CELL, omit_dims, render_view
from sgdsweep.runner.planning import layout
from sgdsweep_dashboards import images
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.style import assign_colours, typeset_numbers
from sgdsweep_dashboards.views import VIEWS

EVERY_GROUP = {"d": [8, 16, 32], "batch": [1, 2, 4], "targets": [0.1], "spacing": "log"}


def test_risk_shows_the_stored_values(full_store):
    tree = sgdsweep.open(full_store)
    (main, residual), _ = render_view(tree, "risk", overlay="d", log_x=False, **omit_dims("d"))
    bands = tree["bands"].dataset.sel(omit_dims("d"))
    band, median, mean, volterra = list(main.values())[:4]
    for index, d in enumerate(tree.d.values):
        assert np.array_equal(band[index].y, bands.risk_quantile.sel(d=d).isel(q=0))
        assert np.array_equal(band[index].z, bands.risk_quantile.sel(d=d).isel(q=-1))
        assert np.array_equal(median[index].y, bands.risk_median.sel(d=d))
        assert np.array_equal(mean[index].y, tree.expected_risk.sel(CELL | {"d": d}))
        assert np.array_equal(volterra[index].y, tree.volterra.sel(omit_dims("process") | {"d": d}))
        assert volterra[index].colour == median[index].colour
    trials = tree.risk.sel(CELL | {"d": 64}).values
    error = np.fmax(sem(trials), tree.predicted_std.sel(CELL | {"d": 64}) / 12**0.5)
    line, errors = residual["trial mean / prediction − 1"][2], residual["± 2 standard errors"][2]
    np.testing.assert_allclose(line.y, trials.mean(axis=0) / mean[2].y - 1, atol=1e-12)
    np.testing.assert_allclose((errors.z - errors.y)[1:] / 4, (error / mean[2].y)[1:], atol=1e-4)


def test_a_notebook_figure_holds_the_stored_values(full_store):
    tree = sgdsweep.open(full_store)
    stored = tree["bands/risk_median"].sel(CELL).values
    curves = [c.dimension_values(1) for c in views.risk(tree, **CELL).traverse(specs=[hv.Curve])]
    assert any(np.array_equal(curve, stored) for curve in curves)


def test_concentration_shows_the_stored_slope(full_store):
    tree = sgdsweep.open(full_store)
    (_, width), notes = render_view(tree, "concentration", **omit_dims("d"))
    stored = tree["concentration"].dataset.sel(omit_dims("d"))
    assert np.array_equal(width["measured"][0].y, stored.band_width)
    fit = width["fit of the band width"][0]
    slope = np.polyfit(np.log(fit.x), np.log(fit.y), 1)[0]
    assert slope == pytest.approx(float(stored.band_width_exponent))
    assert f"{slope:.3g}" in notes


def test_saturation_shows_the_stored_steps(full_store):
    tree, cell = sgdsweep.open(full_store), omit_dims("batch", "gamma")
    (updates, samples), _ = render_view(tree, "saturation", **cell)
    stored = tree["saturation"].dataset.sel(cell).squeeze()
    assert np.array_equal(updates["trial mean"][0].y, stored.best_steps)
    assert np.array_equal(updates["exact mean"][0].y, stored.best_predicted_steps)
    assert np.array_equal(samples["trial mean"][0].y, stored.best_steps * tree.batch)


def test_a_gap_that_has_no_process_is_one_series(full_store):
    settings = omit_dims("d", "process") | {"overlay": "process", "measure": "sampling_gap"}
    (gap, _), _ = render_view(sgdsweep.open(full_store), "concentration", **settings)
    assert len(gap["measured"]) == 1


def test_an_unstable_cell_says_so_and_does_not_set_the_axes(run):
    tree = run(gamma=[0.5, 500], stop=50)
    (main, _), notes = render_view(tree, "risk")
    assert "Unstable at γ = 500; the limit is" in notes
    assert "100% of the trials diverged" in notes
    assert [series.name for series in main["Volterra"]] == ["γ = 0.5"]
    assert views.risk(tree).values()[0].opts.get().kwargs["ylim"][1] < 10


def test_close_values_keep_distinct_names(run):
    (main, _), _ = render_view(run(gamma=[1.9995, 1.9999]), "risk")
    assert [series.name for series in main["exact mean"]] == ["γ = 1.9995", "γ = 1.9999"]


def test_explore_draws_any_variable(full_store):
    tree = sgdsweep.open(full_store)
    (plot,), _ = render_view(
        tree, "explore", variable="gamma_max", x="batch", spectrum="ramp", d=32
    )
    stored = tree.gamma_max.sel(spectrum="ramp", d=32).squeeze()
    assert np.array_equal(plot["exact stability limit"][0].y, stored)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"d": 17}, "d = 17 is not in the store"),
        ({"gama": 1}, "did you mean 'gamma'"),
        ({"overlay": "t"}, "overlay"),
        ({"ylim": "2,1"}, "give a low and a high number"),
    ],
)
def test_invalid_settings_are_rejected(full_store, settings, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        views.risk(full_store, **settings)


def test_a_view_that_does_not_apply_says_what_it_needs(run):
    with pytest.raises(
        sgdsweep.InputError, match="needs a sweep with a target and three batch sizes"
    ):
        views.saturation(run())


@pytest.mark.parametrize(
    "keys",
    [
        {"trials": 1},
        {"trials": 0, **EVERY_GROUP},
        {"gamma": 500, "stop": 50, **EVERY_GROUP},
        {"half_missing": True, "gamma": [0.5, 1], **EVERY_GROUP},
    ],
    ids=["one cell", "no trials", "all diverged", "half missing"],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.long
def test_degenerate_stores_render(run, tmp_path, monkeypatch, keys):
    keys = dict(keys)
    if half_missing := keys.pop("half_missing", False):
        monkeypatch.setattr(layout, "CHUNK_BYTES", 30_000)
    tree = run(**keys)
    if half_missing:
        for chunk in (tmp_path / "a.zarr").rglob("c.0.0.0.*"):
            chunk.unlink()
    for view in VIEWS.values():
        if not view.explain_unavailable(tree):
            for figure in hv.render(view(tree)).select({"type": Plot}):
                for span in figure.x_range, figure.y_range:
                    assert -np.inf < span.start < span.end < np.inf


def test_a_log_axis_reaches_the_smallest_risk(run):
    tree = run(spectrum="isotropic", d=100, sigma=0, stop=75)
    assert 0 < views.risk(tree).values()[0].opts.get().kwargs["ylim"][0] < 1e-30


def test_a_label_is_no_formula_in_the_csv(full_store):
    dashboard = Dashboard({"a": full_store}, {"view": "risk", "overlay": "spectrum"})
    rows = list(csv.DictReader(io.TextIOWrapper(dashboard.download("csv"), "utf-8-sig")))
    assert {row["spectrum"] for row in rows} == {"ramp", "<b>x</b>", "'=1+1"}
    assert {(row["store"], row["d"]) for row in rows} == {("a", "64")}


@pytest.mark.parametrize(
    ("name", "start"),
    [("risk.png", b"\x89PNG"), ("stability.pdf", b"%PDF"), ("saturation.svg", b"<?xml")],
)
@pytest.mark.long
def test_export_needs_no_browser(full_store, tmp_path, name, start):
    views.export(VIEWS[name.partition(".")[0]](full_store), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.long
def test_labels_stay_text_in_images(run, tmp_path):
    names = [r"$\nope{x}$ {0}", "b"]
    tree = run(spectrum=[{"kind": "ramp", "name": name} for name in names])
    for overlay in "spectrum", None:
        views.export(views.risk(tree, overlay=overlay), tmp_path / "a.svg")
        assert names[0] in (tmp_path / "a.svg").read_text().replace("\u200b", "")


@pytest.mark.long
def test_a_selector_reads_only_the_chunks_it_shows(run, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 8000)
    run(d=[8, 9], batch=[1, 2], gamma=[0.5, 1])
    dashboard = Dashboard({"a": tmp_path / "a.zarr"}, {"view": "risk"})
    keys, original = [], zarr.storage.LocalStore.get

    def get(store, key, *arguments, **options):
        keys.append(key)
        return original(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", get)
    dashboard.apply_setting("batch", "2")
    assert "bands/risk_median/c.0.1.1.0.0.0" in keys
    others = [key for key in keys if "/c." in key and "/c.0.1.1." not in key]
    assert not others
    assert not any(key.startswith("risk/") for key in keys)


@pytest.mark.parametrize(
    "query", [{"store": "gone"}, {"view": "nope"}, {"view": "risk", "d": "17"}]
)
def test_invalid_link_shows_no_plot(full_store, query):
    dashboard = Dashboard({"a": full_store}, query)
    assert not dashboard.figures
    assert any(list(query.values())[-1] in pane.object for pane in dashboard.page.select(HTML))


@pytest.mark.long
def test_a_band_has_its_curves_colour_in_an_image(full_store, tmp_path):
    views.export(views.risk(full_store, overlay="d"), tmp_path / "a.svg")
    fills = re.findall(r"fill: (#\w+); (?:fill-)?opacity: 0.2", (tmp_path / "a.svg").read_text())
    assert set(fills) == {colour.lower() for colour in assign_colours([16, 32, 64])}


@pytest.mark.long
def test_a_tuned_frontier_is_drawn_at_its_horizons_and_an_empty_one_says_so(run, tmp_path):
    budgets, keys = [1e3, 1e4, 1e5], {"clock": "flops", "tuned_fraction": 1, "trials": 0}
    keys |= {"spectrum": {"kind": "power_law", "alpha": 1.6}, "embedding": "truncated"}
    keys |= {"signal": {"kind": "power_law", "beta": 0.2}, "d": [2, 8, 32, 128, 512], "sigma": 0}
    keys |= {"times": [*budgets, 3e3, 3e4], "processes": "sgd"}
    tree = run(horizon=budgets, **keys)
    (risk, _), _ = render_view(tree, "frontier")
    (best,) = risk["best risk, predicted"]
    assert best.x.tolist() == budgets
    assert np.array_equal(best.y, tree["frontier"].predicted_best_risk.sel(t=budgets).squeeze())
    assert np.array_equal(risk["exact mean"][0].y, tree.expected_risk.isel(d=0, t=-1).squeeze())
    too_small = run("one.zarr", **keys | {"d": [2, 3, 4, 5]})
    views.export(views.frontier(too_small), tmp_path / "a.svg", heading=False)
    assert "no values" in (svg := (tmp_path / "a.svg").read_text()) and "flops^x" not in svg


@pytest.mark.parametrize("view", ["risk", "stability"])
@pytest.mark.long
def test_a_figure_for_one_column_holds_its_whole_legend(run, tmp_path, view):
    names = [
        f"a spectrum with a name that is far too long for any legend, number {i}" for i in "12"
    ]
    made = VIEWS[view](
        run(spectrum=[{"kind": "ramp", "name": n} for n in names]), overlay="spectrum"
    )
    page = images.build_figure(made.rendered_page, False, "column")
    page.draw_without_rendering()
    box, (legend,) = page.get_tightbbox(), page.legends
    assert page.get_figwidth() == 3.4
    assert 0 <= box.x0 < box.x1 <= 3.4 and box.y0 >= 0
    assert set(names) <= {text.get_text().replace("\n", " ") for text in legend.get_texts()}
    with pytest.raises(sgdsweep.InputError, match="column, page, or a width"):
        views.export(made, tmp_path / "a.pdf", size="wide")


def test_numbers_have_one_style():
    assert typeset_numbers([1e-5, 2.5e-3, 1.0]) == ["10⁻⁵", "2.5×10⁻³", "10⁰"]
    assert typeset_numbers([0.5, 2000, np.inf]) == ["0.5", "2,000", "∞"]
