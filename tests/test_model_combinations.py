"""Every model, mixture and array optimizer under the other axes, against one literal loop.

Each case compiles a program, so the cases are few, and each joins many axes.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sgdsweep
from helpers import make_sweep, predict, simulate
from model_oracle import (
    ADAMW,
    ETA,
    POWER_LAW,
    SINGULAR,
    TRIALS,
    UPDATES,
    D,
    LiteralModel,
    compute_exact_observables,
    draw_start,
    get_table,
    list_eigenvalues,
    run_literal_loop,
    score_parameters,
)
from sgdsweep.grid.axes import AXES
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.sources import split_indices
from sgdsweep.spec.processes import OBSERVABLES

# Of about 600 normal scores, one exceeds it less than once in 1,000 seeds.
MAX_STANDARD_ERRORS = 5.0
TEACHER, START = np.random.default_rng(0).normal(0, 0.6, (2, D, 3))
INVERSE_ROOT = {"kind": "power", "power": 0.5}
DAMPED_INVERSE = {"kind": "power", "power": 1, "damping": 0.3}
REVERSED, SPIKED = POWER_LAW | {"reverse": True}, {"kind": "spiked", "values": [3]}


@sgdsweep.observable
def teacher(w_star):
    return w_star


@sgdsweep.observable
def row_energy(w, eigenvalues):
    return eigenvalues * jnp.sum(w.reshape(len(w), -1) ** 2, axis=1)


@sgdsweep.array_optimizer(state=["m"], scalar_state=["total"])
def row_scaled(w, g, eta, loss, m, total, beta=0.5):
    m, total = beta * m + g, total + loss
    norms = jnp.sqrt(jnp.sum(m * m, axis=1, keepdims=True))
    return w - eta * m / (norms + 0.1) / (1 + 0.1 * total), m, total


ADAGRAD = {"kind": "optax", "function": "adagrad"}
EXACT_MUON = {"kind": "muon", "exact": True, "momentum": 0.5, "nesterov": False}


def make_array(matrix, column_count):
    return {"kind": "array", "values": matrix[:, :column_count].tolist()}


def make_network(width, **keys):
    return {"kind": "two_layer", "width": width} | keys


CASES = {
    "softmax-muon": {
        "model": "softmax",
        "signal": make_array(TEACHER, 3),
        "optimizer": "muon",
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": REVERSED,
        "basis": "random",
        "weight_decay": 0.5,
        "batch": 4,
        "observables": ["error_rate", "singular_values", "overlap"],
    },
    "softmax-momentum": {
        "model": {"kind": "softmax", "classes": 2},
        "signal_scale": 2,
        "momentum": 0.6,
        "preconditioner": INVERSE_ROOT,
        "test_spectrum": SPIKED,
        "batch": 64,
        "clip": 0.2,
        "init": {"kind": "random", "norm": 0.7, "overlap": -0.4},
        "observables": ["distance", "teacher_overlap"],
    },
    "softmax-mixture-adagrad": {
        "model": "softmax",
        "features": {"kind": "mixture", "layout": "orthogonal", "classes": 3, "weights": [3, 2, 1]},
        "signal": make_array(TEACHER, 3),
        "optimizer": ADAGRAD,
        "preconditioner": INVERSE_ROOT,
        "test_spectrum": REVERSED,
        "basis": "random",
        "batch": 32,
        "schedule": "linear",
        "observables": ["error_rate", "teacher_overlap"],
    },
    "vector-mixture-adam": {
        "features": {"kind": "mixture", "weights": [1, 3]},
        "spectrum": SINGULAR,
        "loss": "logistic",
        "optimizer": "adam",
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": SPIKED,
        "signal_scale": 1.5,
        "average": {"kind": "ema", "decay": 0.6},
        "batch": 2,
        "observables": ["error_rate"],
    },
    "network-xor-nesterov": {
        "model": make_network(3, activation="relu", readout="random", train_readout=True),
        "features": {"kind": "mixture", "layout": "xor"},
        "signal": make_array(TEACHER, 2),
        "init": make_array(START, 3),
        "optimizer": {"kind": "nesterov", "momentum": 0.5},
        "preconditioner": INVERSE_ROOT,
        "test_spectrum": REVERSED,
        "weight_decay": 0.3,
        "clip": 0.5,
        "batch": 3,
    },
    "network-adamw": {
        "model": make_network(3, teacher_width=2, teacher_decay=1, unit_norm=True, readout=0.7),
        "init": {"kind": "random", "overlap": 0.3},
        "optimizer": ADAMW,
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": SPIKED,
        "basis": "random",
        "sigma": 0.4,
        "batch": 2,
        "batch_schedule": {"kind": "step", "at": [0.5], "factor": 16},
        "observables": ["student_overlap", "teacher_overlap"],
    },
    "network-logistic": {
        "model": make_network(2, activation="tanh"),
        "signal": make_array(TEACHER, 2),
        "init": make_array(START, 2),
        "loss": "logistic",
        "signal_scale": 2,
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": REVERSED,
        "observables": ["error_rate", "distance"],
    },
    "network-hermite-huber": {
        "model": make_network(1, activation="hermite", degree=2, teacher_width=2),
        "init": make_array(START, 1),
        "loss": "huber",
        "sigma": 0.4,
        "optimizer": EXACT_MUON,
        "test_spectrum": SPIKED,
        "batch": 3,
    },
    "bilinear-exact-muon": {
        "model": {"kind": "bilinear", "outputs": 6, "output_spectrum": POWER_LAW},
        "optimizer": EXACT_MUON,
        "preconditioner": INVERSE_ROOT,
        "test_spectrum": REVERSED,
        "noise": {"kind": "student_t", "df": 6},
        "sigma": 0.4,
        "batch": 8,
        "observables": ["gradient_norm"],
    },
    "bilinear-sgd": {
        "model": {"kind": "bilinear", "output_spectrum": POWER_LAW},
        "signal": make_array(TEACHER, 3),
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": REVERSED,
        "sigma": 0.4,
        "batch": 2,
    },
    "outputs-momentum": {
        "model": "multi_output",
        "spectrum": SINGULAR,
        "signal": make_array(TEACHER, 2),
        "momentum": 0.5,
        "preconditioner": INVERSE_ROOT,
        "test_spectrum": SPIKED,
        "weight_decay": 0.3,
        "average": {"kind": "ema", "decay": 0.6},
        "sigma": 0.4,
        "batch": 16,
        "observables": ["gradient_norm", "distance"],
    },
    "outputs-array-function": {
        "model": {"kind": "multi_output", "outputs": 3},
        "features": "rademacher",
        "init": make_array(START, 3),
        "optimizer": row_scaled,
        "preconditioner": DAMPED_INVERSE,
        "test_spectrum": REVERSED,
        "basis": "random",
        "weight_decay": 0.5,
        "schedule": "linear",
        "sigma": 0.4,
        "batch": 2,
    },
}
COMMON = {"learning_rate": ETA, "clock": "step", "times": [UPDATES], "processes": ["sgd"]}


def assert_means_agree(first, second, name):
    """Both hold independent samples along their first axis. A `first` of one row is exact."""
    variances = (each.var(axis=0) / len(each) for each in (first, second))
    tolerance = MAX_STANDARD_ERRORS * np.sqrt(sum(variances)) + 1e-5
    gap = abs(first.mean(axis=0) - second.mean(axis=0))
    assert (gap <= tolerance).all(), f"{name} differs by {np.max(gap / tolerance):.1f} tolerances"


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_trials_observables_and_exact_means_match_literal_loop(name):
    keys, generator = {"spectrum": POWER_LAW} | CASES[name], np.random.default_rng(1)
    observables = [*keys.get("observables", ()), "weights", teacher, row_energy]
    results = simulate(trials=TRIALS, d=D, **keys | COMMON | {"observables": observables})
    results = {key: values[:, -1] for key, values in results.items() if values.ndim > 1}
    model = LiteralModel(keys, results["teacher"][0].reshape(D, -1))
    unscaled = model.true_weights / model.keys["signal_scale"]
    if "signal" in keys:
        assert_allclose(unscaled, keys["signal"]["values"], atol=1e-6)
    else:  # a flat signal has orthogonal columns or rows, and entries of mean square 1/d
        assert_allclose(np.linalg.svdvals(unscaled) ** 2, max(1, unscaled.shape[1] / D), 1e-6)

    weights, values = results["weights"], list_eigenvalues(keys["spectrum"])
    start = draw_start(model, weights.shape[2], generator)
    expected = run_literal_loop(
        model,
        start,
        lambda batch: model.draw_samples(generator, values, (TRIALS, batch)),
        np.diag(values),
    )
    assert_means_agree(weights, expected[:, :-1], "W")
    centred = (each - expected[:, :-1].mean(axis=0) for each in (weights, expected[:, :-1]))
    assert_means_agree(*(each @ each.mT for each in centred), "the covariance of W")
    scores = score_parameters(model, expected, generator, 50)
    for key, samples in scores.items():
        assert_means_agree(results[key], samples.mean(axis=1), key)

    for key, value in compute_exact_observables(model, weights[0], values).items():
        if key in results:
            assert_allclose(results[key][0], value, 1e-5, 1e-6, err_msg=key)
    if model.model.get("readout") != "random":  # which no observable gives
        first_trial = np.concatenate([weights[:1], start[:1, -1:]], axis=1)
        for key, (samples,) in score_parameters(model, first_trial, generator, 100_000).items():
            assert_means_agree(results[key][:1], samples, f"{key} of one trial")
    if name == "bilinear-sgd":  # whose exact mean has neither a preconditioner nor a shift
        assert predict(d=D, **keys | COMMON).predicted_risk.isnull().all()
    if name == "outputs-momentum":
        theory = predict(d=D, **keys | COMMON)
        for key, samples in scores.items():
            exact = theory[f"expected_{key}"].values.reshape(1)
            assert_means_agree(exact, samples.mean(axis=1), f"expected_{key}")


TABLE_CASES = {
    "softmax-muon": {"model": "softmax", "optimizer": "muon", "weight_decay": 0.5},
    "softmax-momentum": {"model": "softmax", "momentum": 0.5, "weight_decay": 0.5, "clip": 0.3},
    "outputs-adamw": {"model": "multi_output", "optimizer": ADAMW},
}


@pytest.mark.long
@pytest.mark.parametrize("name", TABLE_CASES)
def test_full_batches_of_a_table_match_literal_loop(name):
    """With each row in each batch, a trial is deterministic."""
    generator, (training, held_out) = np.random.default_rng(2), split_indices(40, 0.2, 0)
    x = generator.normal(1, 1, (40, D)) @ generator.normal(size=(D, D))
    y = x @ TEACHER + generator.normal(size=(40, 3))
    x_centred, labels = x - x[training].mean(axis=0), y - y[training].mean(axis=0)
    keys = TABLE_CASES[name] | {"preconditioner": DAMPED_INVERSE, "batch": len(training)}
    table, target, decay_mask = np.c_[x, y], [4, 5, 6], 1.0
    if keys["model"] == "softmax":  # which has an intercept that weight decay spares
        classes = labels.argmax(axis=1)
        table, target = pd.DataFrame(x).assign(y=np.array(list("abc"))[classes]), "y"
        x_centred, labels = np.c_[x_centred, np.ones(40)], np.eye(3)[classes]
        decay_mask, keys["observables"] = np.array([[1], [1], [1], [1], [0]]), ["error_rate"]
    spectrum = {"kind": "dataset", "data": table, "target": target}
    results = simulate(
        trials=1, spectrum=spectrum, d=D, samples="all", order="reshuffle", **keys | COMMON
    )
    model, start = LiteralModel(keys), np.zeros((1, x_centred.shape[1] + 1, 3))
    batch, test = ((x_centred[rows], None, labels[rows]) for rows in (training, held_out))
    covariance = batch[0].T @ batch[0] / len(training)
    expected = run_literal_loop(model, start, lambda _: batch, covariance, decay_mask)
    scores = {"train_loss": (model.compute_losses, batch), "risk": (model.compute_losses, test)}
    scores["error_rate"] = model.compute_errors, test
    for key in scores.keys() & results.keys():
        value = model.score_samples(scores[key][0], expected, scores[key][1]).mean()
        assert_allclose(results[key][0, -1], value, 1e-4, err_msg=key)


TRAINING_SET_CASES = {
    "outputs-fewer-rows-than-d": {"model": "multi_output", "momentum": 0.5, "samples": 3},
    "outputs-adamw": {"model": "multi_output", "optimizer": ADAMW, "basis": "random", "samples": 9},
    "network-muon": {"model": make_network(2), "optimizer": EXACT_MUON, "samples": 9},
}


@pytest.mark.long
@pytest.mark.parametrize("name", TRAINING_SET_CASES)
def test_full_batches_of_a_synthetic_training_set_match_literal_loop(name):
    """The preconditioner is that of the population, and not that of the rows."""
    keys = TRAINING_SET_CASES[name] | {"spectrum": POWER_LAW, "preconditioner": DAMPED_INVERSE}
    keys |= {"signal": make_array(TEACHER, 2), "init": make_array(START, 2), "sigma": 0}
    keys |= {"batch": keys["samples"], "order": "reshuffle", "observables": ["weights"]}
    results, values = simulate(trials=1, d=D, **keys | COMMON), list_eigenvalues(POWER_LAW)
    drawn = Cells(make_sweep(d=D, **keys | COMMON)).get_problem(0).data.training_set
    x = drawn.rows @ (drawn.eigenvalues[:, None] * drawn.mixing.T / values**0.5)
    model = LiteralModel(keys, TEACHER[:, :2])
    batch = x, None, model.compute_outputs(model.true_weights, 1.0, x, None)
    start = draw_start(model, 2, None)[:1]
    expected = run_literal_loop(model, start, lambda _: batch, np.diag(values))
    assert_allclose(results["weights"][0, -1], expected[0, :-1], atol=1e-5)
    loss = model.score_samples(model.compute_losses, expected, batch).mean()
    assert_allclose(results["train_loss"][0, -1], loss, 1e-4)


def test_cases_cover_every_model_start_array_optimizer_and_observable():
    for axis in "model", "init", "preconditioner":
        assert {get_table(keys, axis)["kind"] for keys in CASES.values()} == {
            kind.kind for kind in AXES[axis].kinds
        }
    optimizers = {get_table(keys, "optimizer")["kind"] for keys in CASES.values()}
    assert {"muon", "optax", "adamw", "row_scaled"} <= optimizers
    listed = {name for keys in CASES.values() for name in keys.get("observables", ())}
    assert OBSERVABLES.keys() - listed == {"risk", "source_risk", "train_loss", "weights"}
