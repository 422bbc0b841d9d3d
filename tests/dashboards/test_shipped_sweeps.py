"""Every view of every shipped sweep says only what is true of its store, in every state.

The sweeps are shrunk. Each note must match one of `NOTE_CHECKS`, which read the store directly.
"""

import math
import re
import tomllib
from urllib.parse import urlencode

import numpy as np
import pytest

import sgdsweep
from helpers import ROOT
from sgdsweep.runner.planning import layout
from sgdsweep.store import schema
from sgdsweep.store.store import Store
from sgdsweep_dashboards.app import Dashboard
from sgdsweep_dashboards.csv_export import tabulate_page
from sgdsweep_dashboards.overview import render_overview
from sgdsweep_dashboards.views import VIEWS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::RuntimeWarning")]

SWEEPS = sorted((ROOT / "sweeps").glob("*.toml"))
SMALL_D, MAX_UPDATES, TRIAL_COUNT = [24, 32, 48, 64], 120, 8
SIGNATURES = {"csv": b"\xef\xbb\xbfstore,", "png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}
DESCRIPTIONS = dict(enumerate(schema.PREDICTIONS.values())) | {
    -1: "none yet, as the run is unfinished"
}
FIT_TITLES = [fit.title for each in sgdsweep.reduce.REDUCTIONS.values() for fit in each.fits]
# An image costs as much as ten pages. So a view's four buttons are pressed once, and CSV and PNG
# again for each pattern of empty plots. The table behind the CSV is checked for every page.
downloaded_patterns = set()


def thin_values(values, count):
    return [values[i] for i in sorted(set(np.linspace(0, len(values) - 1, count).astype(int)))]


def shrink_sweep(path, **overrides):
    """Return the sweep at `path` with the same axes and views, but few cells and short runs."""
    spec = sgdsweep.Sweep.from_toml(path).to_dict()
    grid, clock, raw_spec = (
        spec["grid"],
        spec["time"]["clock"],
        tomllib.loads(path.read_text("utf-8")),
    )
    for key, values in grid.items():
        if isinstance(values, list) and not isinstance(values[0], dict):
            count = {"d": 4 if clock == "flops" else 3, "batch": 3, "horizon": 3}.get(key, 2)
            grid[key] = thin_values(values, count)
    if not any("path" in entry for entry in np.atleast_1d(grid["spectrum"])):
        grid["d"] = SMALL_D[: len(grid["d"])]
    if "batch" in grid:
        grid["batch"] = (
            grid["batch"][:1] if len(grid["batch"]) == 1 else [1, 2, 4][: len(grid["batch"])]
        )
    if "tuned_fraction" in grid and raw_spec["grid"].keys() & {
        "optimizer",
        "clip",
        "loss",
        "model",
    }:
        # Tuning them would run pilot trials, which cost more than all the pages.
        grid["learning_rate"] = [0.02 * fraction for fraction in grid.pop("tuned_fraction")]
    stop = {"step": MAX_UPDATES, "sample": 4 * MAX_UPDATES, "flops": 64 * MAX_UPDATES}.get(clock, 3)
    del grid["horizon"]
    spec["time"] = {"clock": clock, "stop": stop, "points": 9}
    if "horizon" in raw_spec["grid"]:
        grid["horizon"] = [stop / 4, stop / 2, stop]
    elif raw_spec["time"].get("spacing") == "log":
        spec["time"] |= {"spacing": "log", "start": stop / 100}
    return sgdsweep.Sweep(
        **spec | {"trials": min(spec["trials"], TRIAL_COUNT), "fit_window": []} | overrides
    )


def interrupt_run(sweep, path, client, monkeypatch):
    """Run `sweep` until it has written about half of its cells, and then press Ctrl-C."""
    write, regions = Store.write, []

    def write_first_region(store, part, region, *arguments, **keywords):
        if part in schema.FLAGS:
            regions.append({dim: region[dim] for dim in region if dim != "trial"})
        if part == "stability" or (part in schema.FLAGS and regions[-1] != regions[0]):
            raise KeyboardInterrupt
        write(store, part, region, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "write", write_first_region)
        sgdsweep.run(sweep, path, client)


class CellReader:
    """Reads the cells behind one series of a page, without the views' code."""

    def __init__(self, tree, view, index):
        self.tree, self.view, self.index = tree, view, index

    def read(self, path):
        group, _, name = path.rpartition("/")
        if group not in ("", *self.tree.children) or name not in self.tree[f"/{group}"].variables:
            return np.array(np.nan)
        return self.tree[path].isel(self.index, missing_dims="ignore").values

    def matches(self, text, path):
        """Return whether `text` is a value of the variable at `path`, to the digits printed."""
        return np.isclose(float(text.replace(",", "")), self.read(path), 6e-3, 1e-9).any()


def check_prediction(cells, scope, text):
    is_described = np.vectorize(DESCRIPTIONS.get)(cells.read("prediction")) == text
    return is_described.any() and is_described.all() != bool(scope)


def check_fit(cells, title, text):
    group = {"training": "stopping", "overlaps": "escape"}.get(cells.view, cells.view)
    names = {
        fit.title: (fit.measured, fit.predicted) for fit in sgdsweep.reduce.REDUCTIONS[group].fits
    }
    measured, predicted = names.get(title, ("deviation_exponent", ""))
    own = f"{group}/{measured if 'risk' in cells.tree else predicted}"
    if "unfinished" in text or "not computed" in text:
        return not cells.tree.attrs["complete"]
    if not text.startswith("no value"):
        return cells.matches(re.search(r"-?\d[\d,.]*(e-?\d+)?", text)[0].rstrip(".,"), own)
    reason = list(schema.REASONS.values())[cells.read(f"{own}_reason").item()]
    reasons = [reason, "the theory does not predict"]
    if reason == schema.REASONS["no_prediction"]:
        reasons += [
            DESCRIPTIONS[code].partition(", as ")[2] for code in cells.read("prediction").flat
        ]
    return np.isnan(cells.read(own)) and any(each and each in text for each in reasons)


def check_reference(cells, title):
    has_volterra = not np.isnan(cells.read("volterra")).any()
    return (
        has_volterra
        if title == "Volterra curve"
        else not np.isnan(cells.read("predicted_risk")).any() and not has_volterra
    )


def check_empty(cells, reason):
    is_complete, has_trials = cells.tree.attrs["complete"], "risk" in cells.tree
    return (reason == "the run is unfinished") != bool(is_complete) and not (
        has_trials and "no trials" in reason
    )


def read_final_risks(cells):
    return cells.read("risk")[..., -1]


def is_missing(cells, path):
    return np.isnan(cells.read(path)).all()


NOTE_CHECKS = {
    r"Prediction( in some cells)?: (.*)\.": check_prediction,
    r"No trial has run yet\.": lambda cells: not cells.read("done").any(),
    r"Some trials are unfinished\.": lambda cells: 0 < cells.read("done").mean() < 1,
    r"“.*” has no values: (.*)\.": check_empty,
    r"Unstable at γ = (\S+?)(?:; the limit is (\S+))?\.": lambda cells, gamma, limit: (
        cells.read("expected_unstable")
        and cells.matches(gamma, "gamma")
        and (not limit or cells.matches(limit, "process_gamma_max"))
    ),
    r"(\d+)% of the trials diverged.*": lambda cells, percent: (
        abs(100 * np.isinf(read_final_risks(cells)).mean() - int(percent)) < 1
    ),
    r"One trial makes up (\d+)% of the final mean risk\.": lambda cells, percent: (
        abs(100 * read_final_risks(cells).max() / read_final_risks(cells).sum() - int(percent)) < 1
    ),
    r"The stability limit is γ = (\S+?)(?:; the rule gives (\S+))?\.": lambda cells, limit, rule: (
        cells.matches(limit, "process_gamma_max")
        and (not rule or cells.matches(rule, "gamma_rule"))
    ),
    r"No limit of stability is known.*": lambda cells: (
        is_missing(cells, "process_gamma_max") and cells.read("predicted").all()
    ),
    r"No floor is measured.*": lambda cells: (
        is_missing(cells, "stability/floor_measured") and cells.read("done").all()
    ),
    r"No rate is measured: (.*)": lambda cells, reason: (
        is_missing(cells, "stability/decay_rate_fit")
        and is_missing(cells, "expected_floor") == ("predicted floor" in reason)
    ),
    r"The deviation is from the (.*)\.": check_reference,
    r"The knee lies outside.*": lambda cells: cells.read("saturation/knee_outside"),
    r"At (\d+) of the batch sizes the target.*": lambda cells, count: (
        np.isinf(
            cells.read(
                "saturation/best_steps"
                if "risk" in cells.tree
                else "saturation/best_predicted_steps"
            )
        ).sum()
        == int(count)
    ),
    r"At (\d+) of the batch sizes the best step.*": lambda cells, count: (
        cells.read("saturation/best_at_edge").sum() == int(count)
    ),
    r"Points at which the .* is ∞ are left out\.": lambda cells: np.isinf(
        cells.read("bands/risk_median" if "risk" in cells.tree else "predicted_risk")
    ).any(),
    r"(\S+) has no value in these cells\.": is_missing,
    r"The overlaps are those of the first trial.*": lambda cells: "risk" in cells.tree,
    rf"(.* ∝ d\^x|{'|'.join(map(re.escape, FIT_TITLES))}): (.*)\.": check_fit,
}


def check_notes(tree, view, page):
    """Check each note against each cell that it is about, and that no needed note is missing."""
    selection, overlay = page.selection, page.selection.overlay
    members = {selection.dimensions[overlay].names[i]: {overlay: i} for i in selection.members} or {
        "": {}
    }
    for name, member in members.items():
        cells, texts = CellReader(tree, view, selection.index | member), []
        for note in page.notes:
            head, _, rest = note.partition(": ")
            named = [each for each in members if each and f", {each}, " in f", {head}, "]
            if ", ".join(named) != head or name in named:
                texts.append(rest if ", ".join(named) == head else note)
        for text in texts:
            matches = [
                (check, m)
                for pattern, check in NOTE_CHECKS.items()
                if (m := re.fullmatch(pattern, text))
            ]
            assert matches, f"add a check for {text!r} of the view {view}"
            assert matches[0][0](cells, *matches[0][1].groups()), (view, cells.index, text)
        if VIEWS[view].shows_runs:
            for code in set(cells.read("prediction").flat) - {0}:
                assert any(DESCRIPTIONS[code] in text for text in texts)
            assert cells.read("done").all() or any("trial" in text for text in texts)
    for plot in (plot for plot in page.plots if not plot.plot.is_minor):
        if not any(layer.sets_limits for layer, _ in plot.iter_series()):
            assert any(
                f"{plot.plot.title or plot.plot.y_label}” has no values" in note
                for note in page.notes
            )


def check_downloads(path, view, page):
    frame = tabulate_page(page, "a")
    assert not frame.duplicated().any()
    assert frame["note"].dropna().tolist() == list(dict.fromkeys(page.notes))
    pattern = view, *(any(plot.series) for plot in page.plots)
    if pattern not in downloaded_patterns:
        formats = ["csv", "png"] if view in downloaded_patterns else list(SIGNATURES)
        downloaded_patterns.update([view, pattern])
        dashboard = Dashboard({"a": path}, {"view": view})
        for file_format in formats:
            assert dashboard.download(file_format).read().startswith(SIGNATURES[file_format])


def check_findings(findings, state):
    tree, text = findings.tree, str(findings)
    done = tree.get("done", np.array(True))
    assert findings.state == state
    assert ("we ran" in findings.methods) == ("done" in tree and bool(done.all()))
    assert state != "complete" or "unfinished" not in text
    assert "Each difference is significant" not in text or done.any()
    for answer in findings.answers:
        lines = str(answer._replace(title="", notes=())).splitlines()
        assert all(len(line) <= 120 for line in lines)


def check_store(path, state):
    findings = sgdsweep.findings(path)
    tree = findings.tree
    check_findings(findings, state)
    assert "<h2>Findings</h2>" in render_overview(findings, urlencode)
    for name, view in VIEWS.items():
        if not view.explain_unavailable(tree):
            page = view.render(tree, {})
            check_notes(tree, name, page)
            check_downloads(path, name, page)


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_view_is_true_in_every_state(path, client, tmp_path, monkeypatch):
    sweep, store = shrink_sweep(path), tmp_path / "a.zarr"
    monkeypatch.setattr(
        layout, "_CHUNK_CELLS", max(1, math.prod(map(len, sweep.axes.values())) // 2)
    )
    interrupt_run(sweep, store, client, monkeypatch)
    check_store(store, "interrupted")
    sgdsweep.run(sweep, store, client)
    check_store(store, "complete")
    if sweep.trials:
        sgdsweep.run(shrink_sweep(path, trials=0), tmp_path / "theory.zarr", client)
        check_store(tmp_path / "theory.zarr", "complete")
