"""The notebook workflow: panels in the user's Matplotlib style, and output in a real kernel."""

import os
import sys

import matplotlib as mpl
import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel
from matplotlib.figure import Figure

import sgdsweep
import sgdsweep_dashboards as views
from pages import CELL, omit_dims

NOTEBOOK = """
import sgdsweep, sgdsweep_dashboards as views
from IPython.display import display
grid = {"spectrum": {"kind": "ramp", "name": "<b>x</b>"}, "d": 16, "gamma": 1, "momentum": [0, 0.5]}
sweep = sgdsweep.Sweep(trials=8, processes=["sgd"], grid=grid, time={"stop": 2, "points": 5})
tree = sgdsweep.run(sweep, "a.zarr", progress=True, workers=1)
display(sgdsweep.findings(tree))
display(views.risk(tree))
"""


@pytest.mark.long
def test_panels_follow_the_callers_style(full_store):
    tree = sgdsweep.open(full_store)
    style = {"axes.prop_cycle": mpl.cycler(color=["red", "green", "blue"]), "lines.linewidth": 5}
    with mpl.rc_context(style | {"font.size": 21}):
        axes = Figure().subplots(1, 3)
        figure = views.risk(tree, overlay="d", **omit_dims("d"))
        assert views.draw_panel(figure, axes[0]) is axes[0]
        views.draw_panel(figure, axes[1], index=1)
        views.draw_panel(views.stability(tree), axes[2], legend=False)
    median = tree["bands/risk_median"].sel(CELL).values
    (line,) = (line for line in axes[0].lines if np.array_equal(line.get_ydata(), median))
    assert (line.get_color(), line.get_linewidth()) == ("green", 6)
    assert axes[0].xaxis.label.get_fontsize() == 21 and axes[0].get_yscale() == "log"
    assert "d = 32" in [text.get_text() for text in axes[0].get_legend().get_texts()]
    assert axes[1].get_yscale() == "linear" and axes[2].get_legend() is None


@pytest.mark.long
def test_legends_fit_into_small_panels(full_store):
    page, figure = Figure((7, 2.4), layout="constrained"), views.risk(full_store, overlay="d")
    axes = [views.draw_panel(figure, ax) for ax in page.subplots(1, 3)]
    page.draw_without_rendering()
    for ax in axes:
        assert ax.get_legend().get_window_extent().width < ax.bbox.width
        assert ax.get_position().width > 0.2


@pytest.mark.long
def test_draw_panel_rejects_bad_arguments(full_store):
    ax = Figure().subplots()
    with pytest.raises(sgdsweep.InputError, match="index = 2: this figure has the plots 0 to 1"):
        views.draw_panel(views.risk(full_store), ax, 2)
    with pytest.raises(sgdsweep.InputError, match="must be what a view returned"):
        views.draw_panel(full_store, ax)


@pytest.mark.long
def test_kernel_renders_html_without_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, kernel = start_new_kernel(startup_timeout=120, cwd=tmp_path)
    messages = []
    try:
        reply = kernel.execute_interactive(NOTEBOOK, output_hook=messages.append, timeout=400)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert [m["content"]["text"] for m in messages if m["msg_type"] == "stream"] == []
    outputs = [m["content"].get("data", {}).get("text/html", "") for m in messages]
    assert any("<progress" in html for html in outputs)
    assert any("<table" in html and "best" in html and "<b>x" not in html for html in outputs)
    assert any("median of 8 trials" in html for html in outputs)
