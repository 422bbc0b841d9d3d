"""Clicks, links and the state of a page, with no browser."""

import csv
import io
import random
import shutil
import subprocess
import sys
from subprocess import PIPE

import panel as pn
import pytest

import sgdsweep
from pages import (
    CELL,
    choose_click,
    complete_state,
    get_page_html,
    omit_dims,
    render_view,
    select_cells,
)
from sgdsweep.spec.base import to_list
from sgdsweep.store.metadata import RERUN
from sgdsweep_dashboards import app
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.views import VIEWS

HOLD = """import pathlib, sys; from sgdsweep import locks; from sgdsweep.store.metadata import LOCK
with locks.locked(pathlib.Path(sys.argv[1], LOCK), wait=False):
    print(flush=True); sys.stdin.read()"""


@pytest.fixture(scope="module")
def tree(full_store):
    return sgdsweep.open(full_store)


@pytest.mark.long
@pytest.mark.parametrize(("seed", "start"), [(0, "risk"), (1, "saturation"), (2, "explore")])
def test_click_changes_only_its_setting_and_dependents(full_store, tree, seed, start):
    generator, dashboard = random.Random(seed), Dashboard({"a": full_store}, {"view": start})
    views = [name for name, view in VIEWS.items() if not view.explain_unavailable(tree)]
    dependents = {"overlay": {"show"}, "best": {"overlay", "show"}}
    dependents |= dict.fromkeys(["variable", "x", "y"], frozenset({"x", "y", "overlay", "show"}))
    for _ in range(40):
        before = dashboard.state
        key, value = choose_click(tree, before, views, generator)
        dashboard.apply_setting(key, value)
        after = dashboard.state
        assert dashboard.rendered
        expected = [text.replace("0.001,1", "0.001,1.0").lower() for text in to_list(value)]
        assert [str(each).lower() for each in to_list(after[key])] == expected
        changed = {name for name in before.keys() & after.keys() if before[name] != after[name]}
        if key == "view":
            assert not changed & tree.sizes.keys()
        else:
            assert changed <= {key, *dependents.get(key, ())}
        if key in (*tree.sizes, "show"):
            assert before.keys() == after.keys()


def test_a_value_keeps_its_colour_when_another_is_removed(tree):
    every, fewer = (
        render_view(tree, "risk", overlay="d", show=show)[0][0] for show in ([], [32, 64])
    )
    assert [one.colour for one in every["Volterra"][1:]] == [o.colour for o in fewer["Volterra"]]


@pytest.mark.long
def test_explore_keeps_parameter_when_variable_changes(run, tmp_path):
    run(spectrum=[{"kind": "power_law", "alpha": alpha} for alpha in (1.2, 2)], d=[8, 16], trials=0)
    dashboard = Dashboard({"a": tmp_path / "a.zarr"}, {"view": "explore"})
    for click in ("x", "spectrum_alpha"), ("variable", "gamma_max"), ("log_y", "true"):
        dashboard.apply_setting(*click)
    assert (dashboard.state["x"], dashboard.state["variable"]) == ("spectrum_alpha", "gamma_max")


@pytest.mark.long
def test_each_store_keeps_its_selection(run, tmp_path):
    run("both.zarr", momentum=[0, 0.5], trials=0)
    run("one.zarr", momentum=[0], d=[8, 16], trials=0)
    stores = {name: tmp_path / f"{name}.zarr" for name in ("both", "one")}
    dashboard = Dashboard(stores, {"view": "risk"})
    before = dashboard.state
    assert before["show"] == ["0", "0.5"]
    dashboard.apply_setting("store", "one")
    assert dashboard.rendered.selection.tree.sizes["d"] == 2
    dashboard.apply_setting("store", "both")
    assert dashboard.state == before


@pytest.mark.long
def test_page_and_link_survive_a_longer_run(run, tmp_path):
    run(stop=2, points=3, trials=0)
    stores = {"a": tmp_path / "a.zarr"}
    dashboard = Dashboard(stores, {"view": "risk"})
    link = dashboard.state
    run(stop=4, points=5, trials=0)
    dashboard.refresh()
    for page in dashboard, Dashboard(stores, link):
        assert page.figures[0].x_range.end > 4


def test_failed_download_shows_its_reason(full_store, monkeypatch):
    dashboard = Dashboard({"a": full_store}, {"view": "risk"})
    monkeypatch.setattr(app, "encode_image", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dashboard.download("png")
    assert "The PNG file could not be made: division by zero" in get_page_html(dashboard)


@pytest.mark.parametrize("grown", [{"sigma": [0, 0.3]}, {"momentum": [0.5, 0.0]}])
@pytest.mark.long
def test_a_link_keeps_its_cell_when_one_value_grows_into_a_list(run, grown):
    small = run(sigma=0.3, trials=0)
    link = select_cells(small, {"view": "risk"}).get_settings()
    settings = complete_state(small, {"view": "risk"})
    before = render_view(small, **settings)[0][0]["exact mean"][0].y
    after = render_view(run(**{"sigma": 0.3, "trials": 0} | grown), **settings)[0][0]["exact mean"][
        0
    ].y
    assert before == pytest.approx(after)
    assert len(link) < 20


@pytest.mark.long
def test_a_page_follows_the_true_state(full_store, tmp_path):
    store = shutil.copytree(full_store, tmp_path / "mine.zarr")
    dashboard = Dashboard({"mine.zarr": store}, {"view": "risk"})
    assert "mine.zarr</b>" in get_page_html(dashboard)
    (store / RERUN).mkdir()
    with subprocess.Popen([sys.executable, "-c", HOLD, store], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        dashboard.refresh()
        assert ">running<" in get_page_html(dashboard)
    dashboard.refresh()
    assert ">interrupted<" in get_page_html(dashboard)
    shutil.rmtree(store)
    dashboard.refresh()
    dashboard.refresh()
    assert not dashboard.figures and 'class="state' not in get_page_html(dashboard)


def test_limits_of_a_log_axis_have_to_be_positive(full_store):
    dashboard = Dashboard({"a": full_store}, {"view": "risk"})
    dashboard.apply_setting("ylim", "0,1")
    assert "the axis is logarithmic" in get_page_html(dashboard)
    dashboard.apply_setting("log_y", False)
    assert dashboard.figures[0].y_range.start == 0


def test_a_download_has_the_zoom(full_store, monkeypatch):
    dashboard = Dashboard({"a": full_store}, {"view": "risk"})
    dashboard.figures[0].y_range.update(start=0.02, end=0.03)
    monkeypatch.setattr(app, "encode_image", lambda page, _: repr(page.plots[0].ylim).encode())
    assert dashboard.download("png").read() == b"(0.02, 0.03)"


def test_a_heat_map_names_the_value_that_it_shows(full_store):
    query = {"view": "explore", "variable": "expected_floor", "x": "d", "y": "batch"}
    dashboard = Dashboard({"a": full_store}, query | {"overlay": "gamma"})
    assert "γ = 0.5: floor of each process" in get_page_html(dashboard)


def test_the_csv_has_numbers_and_tells_the_trials_apart(full_store, tree):
    query = {"view": "risk", "trials": True, "overlay": "d"} | omit_dims("d")
    content = Dashboard({"a": full_store}, query).download("csv")
    rows = list(csv.DictReader(io.TextIOWrapper(content, "utf-8-sig")))
    third = [float(r["excess risk"]) for r in rows if r["trial"] == "3" and float(r["d"]) == 32]
    assert third == tree.risk.sel(CELL).isel(trial=3).values.tolist()


@pytest.mark.long
def test_only_a_switch_with_nothing_to_show_is_disabled(run, tmp_path):
    run(optimizer="adam")
    dashboard = Dashboard({"a": tmp_path / "a.zarr"}, {"view": "risk"})
    switches = dashboard.page.select(pn.widgets.CheckBoxGroup)
    disabled = {switch.options[0]: switch.disabled for switch in switches}
    assert disabled["Volterra curve"] and not disabled["exact mean or mean field"]
