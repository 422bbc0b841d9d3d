"""What was run, its state and its findings, as HTML. All text from the store is escaped."""

import json
from collections.abc import Callable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import tomli_w
import xarray as xr

from sgdsweep.results.answer import get_main_title
from sgdsweep.results.findings import Findings
from sgdsweep.results.labels import format_label
from sgdsweep.results.markup import render_answers, render_list, render_table
from sgdsweep.results.methods import describe_settings, find_user_functions, iter_entries
from sgdsweep.results.text import format_cell, format_count, format_estimate, format_number
from sgdsweep.store.metadata import get_spec
from sgdsweep_dashboards.view import View
from sgdsweep_dashboards.views import VIEWS

STYLESHEET = Path(__file__).with_name("page.css").read_text("utf-8")
_MAX_FITS, _MAX_FAILURES = 1000, 3
type Query = list[tuple[str, str]]


def _find_view(tree: xr.DataTree, group: str) -> View:
    """Return the view that shows `group`, or else that of the risk curves."""
    view = VIEWS.get({"stopping": "training"}.get(group, group))
    return view if view and not view.explain_unavailable(tree) else VIEWS["risk"]


def find_lead_view(findings: Findings) -> View:
    """Return the view that shows the first answer, or the curves of an unfinished run."""
    return _find_view(findings.tree, findings.answers[0].group if findings.status.complete else "")


def make_query(
    tree: xr.DataTree, group: str, cell: Mapping[str, Any], fixed: Mapping[str, str] = frozendict()
) -> Query:
    """Return the settings of the plot of `cell`; none if that conflicts with a report's `fixed`."""
    view = _find_view(tree, group)
    options = {key: cell[key] for key in view.get_options(tree) if key in cell}
    axes = view.list_axes(tree, view.parse_options(tree, options, strict=True))
    dims = [key for key in axes if key in tree.sizes]
    labels = {dim: format_label(value) for dim, value in cell.items() if dim in dims}
    if any(fixed.get(dim, label) != label for dim, label in labels.items()):
        return []
    labels |= {dim: label for dim, label in fixed.items() if dim in dims}
    overlays = view.rank_overlays(tree, [dim for dim in dims if dim not in labels])
    return [("view", view.name), *(labels | options).items(), ("overlay", [*overlays, "none"][0])]


def render_state(findings: Findings) -> str:
    state, name = findings.state, escape(findings.store.name)
    badges = f'<span class="state {state}">{state}</span>'
    badges += '<span class="state failed">check failed</span>' * (findings.check_passed is False)
    summary = "" if state == "complete" else escape(findings.status.summary)
    return f'<p class="status"><b>{name}</b> {badges} {summary}</p>'


def _render_fits(findings: Findings) -> str:
    """Return the table of fits, for every cell, of the groups that the answers come from."""
    fits = findings.fits[findings.fits.group.isin([answer.group for answer in findings.answers])]
    if fits.empty:
        return ""
    rows = []
    for fit in fits.head(_MAX_FITS).itertuples():
        values = format_estimate(fit.measured, fit.low, fit.high), format_number(fit.predicted)
        texts = fit.title, format_cell(fit.cell), *values, fit.reason or fit.predicted_reason
        rows.append(map(escape, texts))
    title = f"Table of {format_count(len(fits), 'fit')}"
    if len(fits) > _MAX_FITS:
        title = f"{_MAX_FITS:,} of {len(fits):,} fits; `sgdsweep table STORE fits` has all"
    headings = ["fit", "cell", "trials", get_main_title(findings.tree), "why no value"]
    return f"<details><summary>{title}</summary>{render_table(headings, rows)}</details>"


def _render_settings(findings: Findings) -> str:
    tree, spec = findings.tree, get_spec(findings.tree)
    trials = f"{spec['trials']:,} of {', '.join(spec['processes'])}"
    rows = {"trials": f"{format_count(findings.status.cells, 'cell')} × {trials}"}
    rows |= describe_settings(spec)
    rows["time"] = f"{tree.sizes['t']:,} times up to {spec['time']['stop']:g} {tree['t'].long_name}"
    cells = (f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in rows.items())
    return f"<table>{''.join(cells)}</table>"


def _render_spec(tree: xr.DataTree) -> str:
    """Return the source of each of the user's functions, the spec without those, and versions."""
    spec = json.loads(tree.attrs["spec"])
    sources = "".join(
        f"<h2>The function {escape(name)}</h2><pre><code>{escape(entry['source'])}</code></pre>"
        for name, entry in find_user_functions(tree).items()
    )
    for entry in iter_entries(spec):
        entry.pop("source", None)
    versions = json.loads(tree.attrs["versions"]) | {"sampler": tree.attrs["sampler_version"]}
    lines = [", ".join(f"{name} {version}" for name, version in versions.items())]
    lines += [f"Input of {k}: sha256 {v}" for k, v in json.loads(tree.attrs["inputs"]).items()]
    text = escape(tomli_w.dumps(spec))
    return f"{sources}<h2>Spec</h2><pre>{text}</pre>{render_list(map(escape, lines))}"


def render_overview(
    findings: Findings, make_url: Callable[[Query], str], fixed: Mapping[str, str] = frozendict()
) -> str:
    """Return the text beneath the overview's figure. A report holds only its `fixed` labels."""

    def render_link(text: str, group: str, cell: Mapping[str, Any]) -> str:
        if query := make_query(findings.tree, group, cell, fixed):
            return f'<a href="{escape(make_url(query))}">{escape(text)}</a>'
        return f"{escape(text)} (not in this report)"

    failures = (f"Failed: {escape(f['error'])}" for f in findings.status.failures[:_MAX_FAILURES])
    return f"""<div class="overview">
<h2>Findings</h2>{render_answers(findings.answers, findings.remarks, render_link)}
{render_list(failures, "findings")}{_render_fits(findings)}
<h2>What was run</h2>{_render_settings(findings)}
<h2>Methods</h2><p>{escape(findings.methods)}</p>
{_render_spec(findings.tree)}</div>"""
