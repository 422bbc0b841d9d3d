"""A function's digest follows what it computes, and nothing else."""

import linecache
import runpy

import numba
import numpy as np
import pytest

import sgdsweep
from helpers import FROZEN, extract_frozen_store, make_sweep, predict
from sgdsweep import InputError
from sgdsweep.methods.functions.code import Code

RULE = "def rule(w, g):\n    return w - SCALE * np.sign(g) if g else w\n"
DIGEST = "4d4459e6c3055f12"
HEADER = "import numpy as np\nSCALE = 0.5\n"


def load_rule(path, source):
    path.write_text(source)
    return runpy.run_path(str(path))["rule"]


def test_digest_is_that_of_the_syntax_tree(tmp_path):
    """The value is fixed, so this fails if another version of Python changes it."""
    assert Code(load_rule(tmp_path / "a.py", HEADER + RULE)).digest == DIGEST
    formatted = RULE.replace("w, g):", "w: float, g):\n    'Text.'  # comment").replace("SC", "(SC")
    source = "lazy " + HEADER + formatted.replace("ALE", "ALE)")
    assert Code(load_rule(tmp_path / "b.py", source)).digest == DIGEST
    for index, (old, new) in enumerate([("0.5", "0.6"), ("w - ", "w + "), ("sign", "tanh")]):
        source = (HEADER + RULE).replace(old, new)
        assert Code(load_rule(tmp_path / f"{index}.py", source)).digest != DIGEST


def test_digest_without_source_ignores_cell_layout():
    digests = set()
    for cells in [HEADER, RULE], [HEADER + RULE]:
        scope = {}
        for cell in cells:
            exec(cell, scope)
        digests.add(Code(scope["rule"]).digest)
    assert len(digests) == 1


def test_digest_ignores_source_that_was_edited_after_import(tmp_path):
    old = load_rule(tmp_path / "a.py", HEADER + RULE.replace("w - ", "w * "))
    new = load_rule(tmp_path / "a.py", HEADER + RULE)
    linecache.clearcache()
    assert Code(old).digest != Code(new).digest


def test_lambdas_on_one_line_have_different_digests():
    first, second = lambda x: x + 1, lambda x: x + 2
    assert Code(first).digest != Code(second).digest


@pytest.mark.parametrize("decorate", [numba.vectorize, numba.njit])
def test_digest_covers_numba_helper(decorate):
    def build_code(helper):
        return Code(lambda g: helper(g))

    old, new = build_code(decorate(lambda g: g)), build_code(decorate(lambda g: 0 * g))
    assert old.digest != new.digest and old.key != new.key
    assert (old.function(2.0), new.function(2.0)) == (2, 0)


@pytest.mark.long
def test_format_3_store_refuses_changed_constant(client, tmp_path):
    (tmp_path / "edited.py").write_text(
        (FROZEN / "user_code.py").read_text().replace("DAMPING = 0.5", "DAMPING = 0.6")
    )
    sweep = runpy.run_path(str(tmp_path / "edited.py"))["build_sweep"]("user_rule")
    with pytest.raises(InputError, match=r"'signum\(beta=0.5\)' has other code"):
        sgdsweep.run(sweep, extract_frozen_store("user_rule", tmp_path, "format3"), client)


@pytest.mark.long
def test_parameter_names_have_no_hidden_meaning(run):
    @sgdsweep.linear_optimizer
    def named(keep=0.5, initial=0.5, target=1.0, data=1.0, values=1.0, closure=1.0, eps=0.0):
        return keep + eps, 0.0, initial * target * data * values * closure

    @sgdsweep.linear_optimizer
    def unnamed():
        return 0.5, 0.0, 0.5

    keys = {"gamma": 0.5, "processes": ["sgd"]}
    risks = predict(optimizer=[named, unnamed], clip=1, **keys).predicted_risk
    np.testing.assert_array_equal(*risks)
    tree = run(optimizer=named(keep=0.2, name="mine"), **keys)
    assert (tree.optimizer_keep, tree.optimizer_target) == (0.2, 1)
    with pytest.raises(InputError, match="has another keep"):
        run(optimizer=named(keep=0.3, name="mine"), **keys)
    labels = [
        each.label for each in make_sweep(optimizer=named(keep=0.1, data=(1, 2))).axes["optimizer"]
    ]
    assert labels == ["named(keep=0.1, data=1)", "named(keep=0.1, data=2)"]


def test_loss_parameter_cannot_hide_label_noise():
    with pytest.raises(InputError, match="'noise' is an input of the labels"):
        make_sweep(loss=sgdsweep.loss(lambda residual, noise=1.0: (residual, noise)))
