import ast
import graphlib
import re
from pathlib import Path

import pytest

import sgdsweep
import sgdsweep_dashboards

MAY_IMPORT = {
    "spec": "",
    "problem": "spec",
    "methods": "spec problem",
    "grid": "spec problem methods",
    "simulate": "spec problem methods",
    "theory": "spec problem methods",
    "tuning": "spec problem methods grid simulate theory",
    "store": "spec problem grid",
    "reduce": "spec grid store",
    "results": "spec grid store reduce",
    "runner": "spec problem methods grid simulate theory tuning store reduce",
    "sgdsweep_dashboards": "spec grid store reduce results",
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    directory = Path(sgdsweep.__file__).with_name(package)
    if package == "sgdsweep_dashboards":
        directory = Path(sgdsweep_dashboards.__file__).parent
    assert (directory / "__init__.py").exists()
    source = "".join(path.read_text("utf-8") for path in directory.rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) sgdsweep(?:\.| import )(\w+)", source))
    assert imported & {*MAY_IMPORT, "cli"} <= {package, *MAY_IMPORT[package].split()}
    if package in ("problem", "methods", "simulate", "theory"):
        assert not re.search(r"(?:from|import) (dask|distributed|zarr|xarray|rich)\b", source)


def test_no_modules_import_each_other_in_a_circle():
    needs = {}
    for package in sgdsweep, sgdsweep_dashboards:
        directory = Path(package.__file__).parent
        for path in (path for path in directory.rglob("*.py") if path.stem != "__init__"):
            nodes = ast.walk(ast.parse(path.read_text("utf-8")))
            needs[".".join(path.relative_to(directory.parent).with_suffix("").parts)] = {
                name
                for node in nodes
                if isinstance(node, ast.ImportFrom)
                for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
            }
    assert "sgdsweep.problem.ambient" in needs["sgdsweep.problem.embeddings"]
    graphlib.TopologicalSorter(needs).prepare()  # raises CycleError
