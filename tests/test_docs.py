"""The docs' code runs, and their tables are current. Run this file to rewrite the tables."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

import compatibility
import sgdsweep
from sgdsweep.grid.axes import AXES
from sgdsweep.methods.array_rules import OPTAX_FUNCTIONS
from sgdsweep.spec.processes import OBSERVABLES, PROCESSES
from sgdsweep.spec.time import CLOCKS
from sgdsweep.store import schema

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SPEC, RESULTS = ROOT / "docs/spec.md", ROOT / "docs/results.md"
COMPATIBILITY = ROOT / "docs/compatibility.md"
COMPANIONS = "_low", "_high", "_reason", "_intercept", "_points"
STARTER = Path(sgdsweep.__file__).parent / "cli/starter.toml"


def format_table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines).replace("w*", "w∗") + "\n"  # Markdown would take * for emphasis


def format_axis_row(axis):
    kinds = ", ".join(f"`{kind.kind}`" for kind in axis.kinds)
    default = "" if axis.default is None else f"`{axis.default}`"
    return (
        f"`{axis.key}`",
        f"in place of `{axis.replaces}`" if axis.replaces else default,
        f"One of {kinds}." if kinds else axis.description,
    )


def format_variable_tables():
    sections = []
    for part in schema.PARTS:
        declared, rows = schema.get_variables(part, [OBSERVABLES["risk"]]), []
        for name, variable in declared.items():
            is_twin = name.startswith("predicted_") and name.removeprefix("predicted_") in declared
            if not (name.endswith(COMPANIONS) or (is_twin and part not in schema.ROOT_PARTS)):
                beside = {"±": f"{name}_low", "†": f"{name}_reason", "‡": f"predicted_{name}"}
                marks = "".join(mark for mark, other in beside.items() if other in declared)
                without = ", ".join(dict.fromkeys(AXES[key].parameter for key in variable.without))
                rows.append(
                    (f"`{name}`{marks}", ", ".join(variable.extra), without, variable.description)
                )
        title = f"Root: {part}" if part in schema.ROOT_PARTS else f"`{part}`"
        text, header = f"### {title}\n\n", ("variable", "dimensions", "without", "meaning")
        if len({row[2] for row in rows}) == 1:  # said once, above the table
            text += f"All are without {rows[0][2]}.\n\n" * bool(rows[0][2])
            header, *rows = (row[:2] + row[3:] for row in (header, *rows))
        sections.append(text + format_table(header, rows))
    return "\n".join(sections)


def with_current_tables(page):
    """Each stands between <!-- generated: NAME --> and <!-- end -->."""
    tables = {
        "axes": format_table(("key", "default", "meaning"), map(format_axis_row, AXES.values())),
        "processes": format_table(
            ("process", "what it is"), ((f"`{p.name}`", p.description) for p in PROCESSES.values())
        ),
        "observables": format_table(
            ("observable", "name", "value"),
            ((f"`{x.name}`", x.long_name, x.formula) for x in OBSERVABLES.values()),
        ),
        "clocks": format_table(
            ("`clock`", "t after k updates"),
            ((f"`{name}`", clock.long_name) for name, clock in CLOCKS.items()),
        ),
        "reasons": format_table(
            ("code", "name", "meaning"),
            ((str(i), f"`{name}`", text) for i, (name, text) in enumerate(schema.REASONS.items())),
        ),
        "variables": format_variable_tables(),
        "prediction_codes": format_table(
            ("code", "name", "what `predicted_risk` is"),
            (
                (str(code), f"`{name}`", text)
                for code, (name, text) in enumerate(schema.PREDICTIONS.items())
            ),
        ),
        "optax": ", ".join(f"`{name}`" for name in OPTAX_FUNCTIONS) + "\n",
    }
    if page == COMPATIBILITY:  # these tables import JAX, and validate hundreds of specs
        tables |= {name: format_table(*rows) for name, rows in compatibility.build_tables().items()}
    return re.sub(
        r"(<!-- generated: (\w+) -->).*?(<!-- end -->)",
        lambda matches: f"{matches[1]}\n\n{tables[matches[2]]}\n{matches[3]}",
        page.read_text("utf-8"),
        flags=re.S,
    )


def list_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.parametrize(
    "page",
    [SPEC, RESULTS, pytest.param(COMPATIBILITY, marks=pytest.mark.long)],
    ids=lambda page: page.name,
)
def test_the_generated_tables_are_current(page):
    assert "<!-- generated: " in page.read_text("utf-8")
    assert page.read_text("utf-8") == with_current_tables(page)


def test_every_parameter_of_every_kind_is_described():
    text = SPEC.read_text("utf-8")
    kinds = [kind for axis in AXES.values() for kind in axis.kinds]
    assert not {key for kind in kinds for key in kind.model_fields if f"`{key}`" not in text}


def test_each_suggestion_of_the_starter_spec_is_valid():
    text = STARTER.read_text("utf-8")
    suggestions = re.findall(r"(?m)^# (\w+ = .*)", text)
    assert suggestions
    for line in suggestions:
        sgdsweep.Sweep(**tomllib.loads(text.replace(f"# {line}", line)))


@pytest.mark.long
def test_the_python_in_the_docs_runs(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quickstart = sgdsweep.Sweep.from_toml(ROOT / "sweeps/quickstart.toml")
    sgdsweep.run(quickstart, "data/quickstart.zarr", client)
    assert "widen the grid" not in repr(sgdsweep.findings("data/quickstart.zarr"))
    for page in PAGES:
        if page.name not in ("cluster.md", "architecture.md"):  # need SLURM, or edit the source
            script = tmp_path / f"{page.stem}.py"  # a rule's text has to be found
            script.write_text("\n".join(list_blocks(page, "python")), "utf-8")
            runpy.run_path(str(script))
    assert (tmp_path / "risk.pdf").exists()


def test_the_example_spec_is_valid():
    assert sgdsweep.Sweep(**tomllib.loads(list_blocks(SPEC, "toml")[0])).trials == 40


def test_the_readme_shows_the_first_sweep_and_the_gallery_shows_all():
    assert list_blocks(ROOT / "README.md", "toml")[0] == (ROOT / "sweeps/first.toml").read_text(
        "utf-8"
    )
    shown = re.findall(r"\(images/(\w+)\.png\)", (ROOT / "docs/gallery.md").read_text("utf-8"))
    assert sorted(shown) == sorted(path.stem for path in (ROOT / "sweeps").glob("*.toml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            # GitHub and Sphinx both drop a heading's punctuation from its anchor.
            titles = (re.sub(r"[^\w\- ]", "", heading.lower()) for heading in headings)
            assert anchor in [title.replace(" ", "-") for title in titles]


if __name__ == "__main__":
    for page in SPEC, RESULTS, COMPATIBILITY:
        page.write_text(with_current_tables(page), "utf-8")
