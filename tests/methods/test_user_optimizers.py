"""Optimizers that a user defines, with no edit to the package."""

import json
import subprocess
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sgdsweep
import sgdsweep_dashboards as views
from helpers import assert_stores_equal, make_sweep, predict, run_cli, simulate
from oracles import compute_family_mean
from sgdsweep import InputError
from sgdsweep.methods.optimizers import HeavyBall
from sgdsweep.theory.predictor import Predictor
from sgdsweep.theory.predictors import PREDICTORS
from sgdsweep.theory.stability import thresholds
from user_rules import momentum_ramp, schedule_free, signum

POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.5},
    "signal": {"kind": "power_law", "beta": 0.25},
    "clock": "step",
    "processes": ["sgd"],
}
SETTINGS = types.SimpleNamespace(floor=0.1)
SCALES = np.array([1.0, 2.0])


def get_prediction_kinds(tree):
    words = tree["prediction"].flag_meanings.split()
    return [words[code] for code in tree["prediction"].values.ravel()]


def compute_soft_sign(x):
    return x / (abs(x) + SETTINGS.floor * SCALES[1])


@sgdsweep.optimizer
def soft_sign(w, g, eta):
    return w - eta * compute_soft_sign(g)


@pytest.mark.long
def test_a_rule_is_stored_grows_and_is_read_without_its_function(run, tmp_path, simulated):
    keys = {"gamma": 0.1, "processes": ["sgd"]}
    run(optimizer=[signum(beta=0.5)], **keys)
    everything = ["sgd", signum(beta=[0.5, 0.9]), schedule_free, momentum_ramp()]
    tree = run(optimizer=everything, **keys)
    assert sum(simulated) == 5 * 8
    run("fresh.zarr", optimizer=everything, **keys)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    assert tree.optimizer.values.tolist()[1:3] == ["signum(beta=0.5)", "signum(beta=0.9)"]
    assert_allclose(tree.optimizer_beta, [np.nan, 0.5, 0.9, 0.9, np.nan])
    assert get_prediction_kinds(tree) == [
        "exact",
        *["measured_mean_field"] * 2,
        "none_own_rule",
        "exact",
    ]
    assert tree.predicted_risk.notnull().all("t").values.ravel().tolist() == [1, 1, 1, 0, 1]
    assert "np.sign(m)" in json.loads(tree.attrs["spec"])["grid"]["optimizer"][1]["source"]
    assert "The function signum is our own" in sgdsweep.findings(tree).methods
    views.export(views.risk(tree), tmp_path / "risk.png")
    printed = run_cli("reduce", "a.zarr", cwd=tmp_path).stdout
    assert "1 of 5 cells: none, as there is no theory of this update rule" in printed
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    with pytest.raises(InputError, match="a spec never runs code"):
        sgdsweep.Sweep(**json.loads(tree.attrs["spec"]))


def define_rule(body, **names):
    scope = {"np": np} | names
    exec(f"def mine(w, g, eta):\n    {body}", scope)
    return sgdsweep.optimizer(scope["mine"])


@pytest.mark.long
def test_other_code_or_constants_are_refused_by_name(run, monkeypatch):
    run(optimizer=define_rule("return w - eta * g * C", C=1))
    run(
        optimizer=define_rule(
            "'''A docstring.'''  # and a comment\n    return w - eta * g * C", C=1
        )
    )
    for other in (
        define_rule("return w - eta * g * C", C=2),
        define_rule("return w + eta * g * C", C=1),
    ):
        with pytest.raises(InputError, match="optimizer 'mine' has other code, or reads other"):
            run(optimizer=other)
    run("b.zarr", optimizer=soft_sign)
    for where, name, value in (
        (SETTINGS, "floor", 0.2),
        (sys.modules[__name__], "SCALES", SCALES + 1),
    ):
        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match="'soft_sign' has other"),
        ):
            patch.setattr(where, name, value)
            run("b.zarr", optimizer=soft_sign)


def test_a_sweep_keeps_the_constants_that_it_was_made_with(client, tmp_path, monkeypatch):
    before, made = simulate(optimizer=soft_sign)["risk"], make_sweep(optimizer=soft_sign)
    monkeypatch.setattr(SETTINGS, "floor", 5.0)
    assert np.array_equal(sgdsweep.run(made, tmp_path, client).risk.squeeze()[0], before)


def test_a_rule_named_like_a_built_in_one_is_not_mixed_with_it(run):
    def sgd(w, g, eta):
        return w - 0.2 * eta * g

    assert (
        get_prediction_kinds(run(optimizer=sgdsweep.optimizer(sgd))) == ["none_scale_dependent"] * 2
    )
    with pytest.raises(InputError, match="'sgd' has other code"):
        run(trials=9)


def test_a_subclass_is_refused():
    class Mine(HeavyBall):
        pass

    with pytest.raises(InputError, match=r"Mine is not one of .*@sgdsweep.optimizer"):
        make_sweep(optimizer=Mine())


def test_a_rule_that_cannot_be_compiled_names_its_line():
    @sgdsweep.optimizer
    def broken(w, g, eta):
        step = eta * g
        return w - step.mean_of_it()

    with pytest.raises(InputError) as refusal:
        make_sweep(optimizer=broken)
    cause, location, _ = str(refusal.value).splitlines()
    assert "broken cannot be compiled" in cause and "mean_of_it" in cause
    line = broken.function.__code__.co_firstlineno + 3
    assert location.endswith(f"optimizers.py, line {line}: return w - step.mean_of_it()")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: define_rule("return w, g"), "has to return 1 number"),
        (lambda: define_rule("return w - np.random.normal()"), "draws random numbers"),
        (lambda: define_rule("return w - absent"), "absent"),
        (lambda: define_rule("return w - TABLE['a']", TABLE={"a": 1}), "reads a dict"),
        (lambda: sgdsweep.optimizer(lambda w, grad: w), "'grad' is unknown"),
        (lambda: sgdsweep.optimizer(lambda w, eta=1.0: w), "'eta' cannot have a default"),
        (lambda: sgdsweep.optimizer(observe="x")(lambda w: w), "is not a state"),
        (lambda: signum(betta=0.5), "did you mean 'beta'"),
        (lambda: signum.function, "needs a decorator"),
    ],
)
def test_a_faulty_definition_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make_sweep(optimizer=make())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stability_fraction": 0.5}, "use tuned_fraction"),
        ({"momentum": 0.5}, "sets its own momentum"),
        ({"embedding": "equivalent"}, "needs coordinates"),
        ({"spectrum": {"kind": "ramp", "levels": 4}}, "needs coordinates"),
        ({"basis": "random", "d": 9000}, "d up to 8,192"),
        ({"weight_decay": 0.1}, "apply weight_decay itself"),
        ({"schedule": schedule_free}, "is for another axis"),
    ],
)
def test_invalid_rule_combination_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        predict(optimizer=schedule_free, **keys)


def test_where_and_clip_compile():
    fancy = define_rule("return w - eta * np.where(g > 0, np.clip(g, -9, 9), np.maximum(g, -9))")
    assert_allclose(simulate(optimizer=fancy)["risk"], simulate()["risk"], 1e-10)


@sgdsweep.linear_optimizer
def restarts(k, period=700.0):
    return min(0.9, k % period / 300), 0.3, 0.7


@sgdsweep.linear_optimizer
def quasi_hyperbolic(beta=0.8):
    return beta, 0.3, 0.7 * (1 - beta)


@pytest.mark.parametrize("rule", [momentum_ramp, restarts, quasi_hyperbolic])
@pytest.mark.long
def test_a_linear_rule_has_its_exact_mean(rule):
    keys = POWER_LAW | {"d": 30, "stop": 20_000, "learning_rate": 0.001, "optimizer": rule}
    theory, k, ranks = predict(**keys), np.arange(20_000.0), np.arange(1.0, 31)
    beta, a, b = np.array(
        [rule.function(*[each][: rule is not quasi_hyperbolic]) for each in k]
    ).T.copy()
    literal = compute_family_mean(
        ranks**-1.5, ranks**-2, 1.0, 1.0, 0.1, 0.0, 0.001 + 0 * k, beta, a, b, 1 + 0 * k
    )
    assert_allclose(theory.expected_risk, literal[theory.step], 1e-6)
    assert theory.gamma_max.notnull() == (rule is quasi_hyperbolic)
    final = simulate(trials=200, **keys)["risk"][:, -1]
    assert abs(final.mean() - literal[-1]) < 4 * final.std() / 200**0.5


def test_coefficients_out_of_range_are_refused_before_anything_is_written(run, tmp_path):
    @sgdsweep.linear_optimizer
    def late(k):
        return (1.1 if k > 500 else 0.5), 0.0, 1.0

    with pytest.raises(InputError, match=r"'late' gives β, a, b = 1\.1"):
        run(optimizer=late, stop=100)
    assert not list(tmp_path.iterdir())


def test_a_parameter_that_the_theory_does_not_know_gives_nan(run, monkeypatch):
    parameters = Predictor.supported_parameters - {"weight_decay"}
    for predictor in PREDICTORS:
        monkeypatch.setattr(type(predictor), "supported_parameters", parameters)
    monkeypatch.setattr(thresholds, "LIMIT_PARAMETERS", parameters)
    tree = run(weight_decay=[0, 0.1], processes=["sgd"], targets=[0.1])
    assert get_prediction_kinds(tree) == ["exact", "none_unknown_parameter"]
    unknown = tree.to_dataset().sel(weight_decay=0.1)
    for name in "predicted_risk", "expected_risk", "exact_floor", "gamma_max", "expected_steps":
        assert unknown[name].isnull().all() and tree[name].notnull().any()
    with pytest.raises(InputError, match="the theory has none"):
        predict(weight_decay=0.1, stability_fraction=0.5)


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": signum},
        pytest.param({"optimizer": schedule_free, "sigma": 0, "batch": 8}, marks=pytest.mark.long),
        pytest.param({"optimizer": "lion", "schedule": "cosine"}, marks=pytest.mark.long),
        pytest.param(
            {"optimizer": soft_sign, "basis": "random", "sigma": 1}, marks=pytest.mark.long
        ),
    ],
)
@pytest.mark.long
def test_pilot_tuning_is_within_five_percent(run, keys):
    fractions = [0.3, 0.5, 0.7, 0.85, 1, 1.2, 1.4, 2, 3]
    tree = run(
        **POWER_LAW, **keys, d=30, stop=1000, tuned_fraction=fractions, trials=1500, points=2
    )
    final = tree["bands/risk_mean"].isel(t=-1).squeeze()
    assert final.sel(tuned_fraction=1) < 1.05 * final.min()
    assert "by separate pilot trials" in sgdsweep.findings(tree).methods


def test_pilot_trials_place_the_probes(run):
    keys = POWER_LAW | {"optimizer": signum, "d": 30, "batch": [1, 4, 16], "stop": 3000}
    tree = run(**keys, gamma=[0.03, 0.1], targets=[0.05], points=3001, trials=64)
    mean = tree["bands/risk_mean"]
    truth = mean.t.where(mean > 0.05).max("t") + 1
    assert_allclose(tree["saturation/settled_steps"].squeeze(), truth.squeeze(), 0.05)
    assert tree["saturation/best_steps"].notnull().all()


NOTEBOOK = """
import numpy as np, sgdsweep
from distributed import Client
FLOOR = 0.1
@sgdsweep.optimizer(state=["v"])
def mine(w, g, eta, v, beta=0.9):
    v = beta * v + (1 - beta) * g * g
    return w - eta * g / (np.sqrt(v) + FLOOR), v
@sgdsweep.linear_optimizer
def ramp(k):
    return k / (k + 50), 0.0, 1.0
@sgdsweep.loss
def absolute(residual):
    return abs(residual), np.sign(residual)
@sgdsweep.loss(label=lambda r_star, noise: np.tanh(r_star) + FLOOR * noise, linear_in_y=True)
def labelled(r, y):
    return (r - y) ** 2 / 2, r - y
grid = {"spectrum": "ramp", "d": 16, "gamma": 0.2, "optimizer": [mine, ramp]}
grid["loss"] = [absolute, labelled]
sweep = sgdsweep.Sweep(trials=4, grid=grid, time={"stop": 2})
quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", **quiet) as client:
    sgdsweep.run(sweep, "remote.zarr", client)
sgdsweep.run(sweep, "local.zarr")
"""


@pytest.mark.long
def test_user_code_gives_equal_results_on_worker_processes(tmp_path):
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, check=True, timeout=200)
    assert_stores_equal(tmp_path / "remote.zarr", tmp_path / "local.zarr")
