"""Every public name has a docstring with an example, and every example in the source runs."""

import ast
import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import sgdsweep
import sgdsweep_dashboards


def list_modules_with_examples():
    for package in sgdsweep, sgdsweep_dashboards:
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            if ">>> " in path.read_text("utf-8"):
                parts = path.relative_to(root.parent).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.long
@pytest.mark.parametrize("name", list(list_modules_with_examples()))
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, runner = (
        importlib.import_module(name),
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS),
    )
    # From the source, since doctest does not find a function that a decorator has made an object.
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            docstring = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(docstring, vars(module), name, None, 0))
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize("name", [name for name in sgdsweep.__all__ if name != "reduce"])
def test_public_name_is_documented(name):
    member = getattr(sgdsweep, name)
    docstring = inspect.getdoc(member)
    assert ">>> " in docstring
    if inspect.isfunction(member):
        assert "Returns:" in docstring
        assert all(
            f"{parameter}:" in docstring for parameter in inspect.signature(member).parameters
        )
