"""Optax's optimizers and users' array functions, against literal loops, and in stores."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdsweep
from helpers import make_sweep, simulate
from sgdsweep import InputError
from sgdsweep.methods.array_rules import OPTAX_FUNCTIONS

D, UPDATE_COUNT, LEARNING_RATE, SIGMA = 6, 24, 0.05, 0.1
EIGENVALUES, TEACHER = np.arange(D, 0, -1) / D, np.full(D, D**-0.5)
STEP_SIZES = LEARNING_RATE * (1 - np.arange(UPDATE_COUNT) / UPDATE_COUNT)
START = np.linspace(-0.3, 0.6, D)


def compute_risk(weights):
    return EIGENVALUES @ (weights - TEACHER) ** 2 / 2


def simulate_descent(optimizer, **keys):
    time = {"clock": "step", "times": [0, UPDATE_COUNT]}
    grid = {"d": D, "learning_rate": LEARNING_RATE, "schedule": "linear", "init": START.tolist()}
    return simulate("gd", trials=1, optimizer=optimizer, **grid | time | keys)["risk"][0]


def run_literal_optax_loop(factory):

    with jax.enable_x64():

        def update(carry, step_size):
            weights, state = carry
            gradient, loss = EIGENVALUES * (weights - TEACHER), compute_risk(weights) + SIGMA**2 / 2
            optimizer = optax.with_extra_args_support(factory(step_size))
            updates, state = optimizer.update(gradient, state, weights, value=loss)
            return (optax.apply_updates(weights, updates), state), None

        start = jnp.asarray(START)
        carry = start, factory(LEARNING_RATE).init(start)
        return jax.device_get(jax.lax.scan(update, carry, STEP_SIZES)[0])


@pytest.mark.long
@pytest.mark.parametrize("name", OPTAX_FUNCTIONS)
def test_listed_optimizer_matches_literal_optax_loop(name):
    weights, state = run_literal_optax_loop(operator.attrgetter(name)(optax))
    if "schedule_free" in name:
        weights = (weights - (1 - state.b1) * state.z) / state.b1
    schedule = "constant" if name == "rprop" else "linear"  # which reads only the first step size
    start, end = simulate_descent({"kind": "optax", "function": name}, schedule=schedule)
    assert start == pytest.approx(compute_risk(START), rel=1e-12)
    assert end != start
    assert end - start == pytest.approx(compute_risk(weights) - start, rel=1e-6, abs=0)


def create_averaged_sgd(learning_rate, *, decay=0.5):
    return optax.chain(optax.sgd(learning_rate), optax.trace(decay), optax.ema(0.9, debias=False))


@pytest.mark.long
def test_wrapped_function_gets_keywords_and_is_observed_where_it_says():
    wrapped = sgdsweep.wrap_optax(create_averaged_sgd, lambda state, w: w + 3 * state[2].ema)
    weights, state = run_literal_optax_loop(functools.partial(create_averaged_sgd, decay=0.2))
    expected = compute_risk(weights + 3 * state[2].ema)
    assert simulate_descent(wrapped(decay=0.2))[1] == pytest.approx(expected, rel=1e-9)


@pytest.mark.long
def test_array_function_gets_every_input():
    @sgdsweep.array_optimizer(state=["m"], scalar_state=["total"], observe="m")
    def rule(w, g, eta, k, d, loss, risk, eigenvalues, norm, weight_decay, m, total, repeats=1):
        total += jnp.sum(g * g) + norm
        for _ in range(repeats):
            w = w - eta * ((loss + risk) * g / eigenvalues / jnp.sqrt(total) + weight_decay * w / d)
        return w, m + (w - m) / (k + 1), total

    weights, total, iterates = START, 0.0, []
    for step_size in STEP_SIZES:
        gradient, factor = EIGENVALUES * (weights - TEACHER), 2 * compute_risk(weights) + 0.005
        total += gradient @ gradient + np.linalg.norm(gradient)
        for _ in range(2):
            direction = factor * gradient / EIGENVALUES / total**0.5 + 0.3 * weights / D
            weights = weights - step_size * direction
        iterates.append(weights)
    expected = [compute_risk(START), compute_risk(np.mean(iterates, axis=0))]
    np.testing.assert_allclose(simulate_descent(rule(repeats=2), weight_decay=0.3), expected, 1e-9)


@pytest.mark.long
def test_store_labels_optimizers_and_refuses_changed_code(run):
    def create_optimizers(factor):
        @sgdsweep.array_optimizer
        def scaled(w, g, eta):
            return w - eta * factor * g

        def chained(learning_rate):
            return optax.sgd(factor * learning_rate)

        return scaled, sgdsweep.wrap_optax(chained)

    adamw, originals = sgdsweep.wrap_optax(optax.adamw, b2=[0.9, 0.99]), create_optimizers(2.0)
    keys = {"processes": ["sgd"], "points": 3}
    tree = run(optimizer=["sgd", adamw, *originals], **keys).to_dataset().squeeze().load()
    labels = ["sgd", "adamw(b2=0.9)", "adamw(b2=0.99)", "scaled", "chained"]
    assert tree.optimizer.values.tolist() == labels
    np.testing.assert_array_equal(tree.optimizer_b2, [np.nan, 0.9, 0.99, np.nan, np.nan])
    engines = np.array(tree.engine.flag_meanings.split())[tree.engine.values]
    assert engines.tolist() == ["numba", *["jax"] * 4]
    np.testing.assert_allclose(*tree.risk[3:], rtol=1e-12)  # they share their draws
    run(optimizer=["sgd", adamw, *create_optimizers(2.0)], **keys)
    for index, changed in enumerate(create_optimizers(3.0)):
        with pytest.raises(InputError, match=f"{labels[3 + index]}' has other code"):
            run(optimizer=["sgd", adamw, changed, originals[1 - index]], **keys)
    with pytest.raises(InputError, match="engine"):
        run(optimizer=["sgd", adamw, *originals], engine="jax", **keys)


@pytest.mark.parametrize(
    ("create_optimizer", "message"),
    [
        (lambda: optax.adamw, r"sgdsweep\.wrap_optax\(optax\.adamw\)"),
        (lambda: optax.contrib.prodigy, r"sgdsweep\.wrap_optax\(optax\.contrib\.prodigy\)"),
        (lambda: optax.adamw(0.1), r"sgdsweep\.wrap_optax\(optax\.adam, "),
        (lambda: [optax.adamw(0.1)], r"sgdsweep\.wrap_optax\(optax\.adam, "),
        (lambda: sgdsweep.wrap_optax(optax.adamw(0.1)), "a function of the learning rate"),
        (lambda: sgdsweep.wrap_optax(optax.adam, beta2=0.9), "no keyword 'beta2'"),
        (lambda: sgdsweep.wrap_optax(optax.adam, learning_rate=1), "from the grid"),
        (lambda: {"kind": "optax", "function": "prodigy"}, "did you mean 'contrib.prodigy'"),
        (lambda: {"kind": "optax", "function": "adam", "b3": 0.1}, "no keyword 'b3'"),
    ],
)
def test_misused_optax_gives_remedy(create_optimizer, message):
    with pytest.raises(InputError, match=message):
        make_sweep(optimizer=create_optimizer())


@pytest.mark.long
def test_built_in_max_has_its_python_meaning():
    @sgdsweep.array_optimizer
    def rule(w, g, eta):
        return w - eta * g / max(abs(g)) / max(g.shape) * min((2.0, max(g[0], 0.5)))

    weights = START
    for step_size in STEP_SIZES:
        weights = rule.function(weights, EIGENVALUES * (weights - TEACHER), step_size)
    assert simulate_descent(rule)[1] == pytest.approx(compute_risk(weights), rel=1e-9)


@sgdsweep.array_optimizer
def left_singular_vectors(w, g, eta):
    return w - eta * jnp.linalg.svd(g, full_matrices=False)[0]


NETWORK = {"kind": "two_layer", "width": 2, "train_readout": True}
SCHEDULE_FREE = sgdsweep.wrap_optax(optax.contrib.schedule_free_sgd)
INJECTED = sgdsweep.wrap_optax(optax.inject_hyperparams(optax.sgd))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": SCHEDULE_FREE, "weight_decay": 0.1}, "its own keyword"),
        ({"optimizer": sgdsweep.wrap_optax(optax.rprop), "schedule": "linear"}, "follow a sched"),
        ({"optimizer": INJECTED, "schedule": "linear"}, "cannot follow a schedule"),
        ({"optimizer": left_singular_vectors, "model": NETWORK, "init": "random"}, "readout"),
    ],
)
def test_setting_that_optimizer_cannot_follow_is_refused(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sgdsweep.run(make_sweep(**keys), tmp_path / "a.zarr")


@sgdsweep.array_optimizer
def branching(w, g, eta, loss):
    return w - eta * g if loss > 1 else w


@sgdsweep.array_optimizer(state=["m"])
def missing_state(w, g, m):
    return w - g


@sgdsweep.array_optimizer
def reduced(w, g):
    return jnp.sum(w - g)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (branching, "(?s)branches on a value.*if loss > 1"),
        (missing_state, "has to return 2: w, m"),
        (reduced, r"returns w with shape \(\)"),
        (sgdsweep.wrap_optax(optax.contrib.sophia), "obj_fn"),
    ],
)
def test_function_that_cannot_be_traced_is_refused_before_writing(optimizer, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sgdsweep.run(make_sweep(optimizer=optimizer), tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())
