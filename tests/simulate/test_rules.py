"""Any rule on any source of gradients has the law of a literal loop on real samples."""

import numpy as np
import optax
import pytest
from jax import enable_x64
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

import user_rules
from helpers import make_sweep, simulate
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.bases import RandomBasis
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.random_features import draw_feature_matrix
from sgdsweep.runner.tasks import compute

D, UPDATES, TRIALS, ETA, SIGMA = 5, 8, 20_000, 0.07, 0.3
ALARM = 1e-5  # some hundred p-values are taken
RANKS = np.arange(1.0, 3 * D + 1)
VALUES, SIGNAL = RANKS**-1.5, RANKS**-0.25
KEYS = {
    "spectrum": {"kind": "power_law", "alpha": 1.5},
    "signal": {"kind": "power_law", "beta": 0.25},
    **{"d": D, "learning_rate": ETA, "sigma": SIGMA, "clock": "step", "stop": UPDATES, "points": 2},
    "observables": ["distance"],
}
RULES = {
    "signum": (user_rules.signum(beta=0.5), user_rules.apply_signum),
    "schedule-free": (user_rules.schedule_free, user_rules.apply_schedule_free),
    "ramp": (user_rules.momentum_ramp(scale=3), user_rules.apply_ramp),
    "adam": ("adam", user_rules.apply_adam),
}
ROTATION = RandomBasis().build_rotation(Cells(make_sweep(**KEYS)).get_problem(0), 0)
_MIXED = np.random.default_rng(0).normal(size=(40, D)) @ np.triu(np.ones((D, D))) / 2
TABLE = _MIXED - _MIXED.mean(axis=0)
LABELS = TABLE @ np.cos(range(D)) + np.sin(range(40)) - np.sin(range(40)).mean()


def make_independent_source(half, signal, draw=np.random.Generator.standard_normal):
    """Samples x = half @ z with the label signal·z, their covariance, and the best w."""

    def draw_samples(rng, shape):
        z = draw(rng, (*shape, len(signal)))
        return z @ half.T, z @ signal + SIGMA * rng.standard_normal(shape)

    best = np.linalg.lstsq(half.T, signal)[0]
    return draw_samples, half @ half.T, best, np.sum((half.T @ best - signal) ** 2) / 2


def make_row_sampler(x, y):
    return lambda rng, shape: (x[picks := rng.integers(len(x), size=shape)], y[picks])


def make_training_source(rotation):
    """The twelve rows that the seed gives."""
    key = [0, {"kind": "power_law", "alpha": 1.5}, None, D]
    z = create_generator(["samples", key]).standard_normal((12, D))
    noise = SIGMA * create_generator(["labels", key]).standard_normal(12)
    half = rotation * ROOTS
    return make_row_sampler(z @ half.T, z @ TARGET + noise), *make_independent_source(half, TARGET)[
        1:
    ]


def draw_signs(rng, shape):
    return rng.choice([-1.0, 1.0], shape)


ROOTS, TARGET = np.sqrt(VALUES[:D]), (np.sqrt(VALUES) * SIGNAL)[:D]
FEATURES = (np.sqrt(VALUES)[:, None] * draw_feature_matrix(3 * D, D, [0, 3 * D, 0])).T
DATASET = {"kind": "dataset", "data": np.c_[TABLE, LABELS], "target": -1}
SOURCES = {
    "diagonal": ({}, make_independent_source(np.diag(ROOTS), TARGET)),
    "dense": ({"basis": "random"}, make_independent_source(ROTATION * ROOTS, TARGET)),
    "random features": (
        {"embedding": {"kind": "random_features", "ratio": 3}},
        make_independent_source(FEATURES, np.sqrt(VALUES) * SIGNAL),
    ),
    "rademacher": (
        {"features": "rademacher"},
        make_independent_source(np.diag(ROOTS), TARGET, draw_signs),
    ),
    "dense rademacher": (
        {"features": "rademacher", "basis": "random"},
        make_independent_source(ROTATION * ROOTS, TARGET, draw_signs),
    ),
    "training set": ({"samples": 12}, make_training_source(np.eye(D))),
    "dense training set": ({"samples": 12, "basis": "random"}, make_training_source(ROTATION)),
    "columns": (
        {"spectrum": DATASET, "signal": "fitted", "features": "resample", "sigma": None},
        (
            make_row_sampler(TABLE, LABELS),
            TABLE.T @ TABLE / 40,
            np.linalg.lstsq(TABLE, LABELS)[0],
            0.0,
        ),
    ),
}


def run_literal_loop(rule, source, batch, *, clip=np.inf, decay=0.0, mix=1.0):
    draw_samples, covariance, best, error = source
    rng, w, mean, state = np.random.default_rng(1), np.zeros((TRIALS, D)), 0.0, {}
    for k in range(UPDATES):
        x, y = draw_samples(rng, (TRIALS, batch))
        g = np.einsum("tb,tbd->td", np.einsum("tbd,td->tb", x, w) - y, x) / batch
        g /= np.maximum(1, np.linalg.norm(g, axis=1, keepdims=True) / clip)
        w = rule(w, g, ETA, k, state) - ETA * decay * w
        mean += mix * (state.get("seen", w) - mean)
    u = mean - best
    return {"risk": np.sum(u @ covariance * u, 1) / 2 + error, "distance": np.sum(u * u, 1)}


def compute_min_p_value(expected, **keys):
    actual = simulate(trials=TRIALS, **{k: v for k, v in (KEYS | keys).items() if v is not None})
    # Sign descent moves on a lattice, whose ties must not be parted by rounding.
    return min(
        ks_2samp(actual[name][:, -1].round(5), expected[name].round(5)).pvalue for name in expected
    )


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "rule", ["adam", *(pytest.param(rule, marks=pytest.mark.long) for rule in list(RULES)[:3])]
)
@pytest.mark.long
def test_rule_matches_literal_loop(rule, source, batch):
    (actual, expected), (keys, draw_samples) = RULES[rule], SOURCES[source]
    assert (
        compute_min_p_value(
            run_literal_loop(expected, draw_samples, batch), optimizer=actual, batch=batch, **keys
        )
        > ALARM
    )


def test_law_comparison_detects_basis():
    expected = run_literal_loop(user_rules.apply_adam, SOURCES["dense"][1], 1)
    assert compute_min_p_value(expected, optimizer="adam", basis="eigen") < ALARM


@pytest.mark.long
@pytest.mark.parametrize(("source", "batch"), [("diagonal", 3), ("dense", 1), ("training set", 3)])
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_clipping_averages_and_weight_decay_wrap_any_rule(rule, source, batch):
    keys, draw_samples = SOURCES[source]
    expected = run_literal_loop(
        getattr(user_rules, f"apply_{rule}"), draw_samples, batch, clip=0.6, decay=0.5, mix=0.4
    )
    wrapped = {"clip": 0.6, "weight_decay": 0.5, "average": {"kind": "ema", "decay": 0.6}}
    assert compute_min_p_value(expected, optimizer=rule, batch=batch, **keys, **wrapped) > ALARM


OPTAX = {
    "adam": lambda eta: optax.adamw(eta, weight_decay=0.3),
    "lion": lambda eta: optax.lion(eta, weight_decay=0.3),
    "sign": lambda eta: optax.scale_by_sign(),
    "rmsprop": lambda eta: optax.scale_by_rms(0.99, 1e-8, eps_in_sqrt=False),
    "adagrad": lambda eta: optax.scale_by_rss(0.0, 1e-20),
}


@pytest.mark.parametrize("name", OPTAX)
def test_full_batch_updates_match_optax(name):
    """With clipping, a schedule and weight decay."""
    with enable_x64():

        def eta(k):  # Optax's own schedules are in single precision
            return ETA * min(int(k) / 4, (1 + np.cos(np.pi * max(int(k) - 4, 0) / 36)) / 2)

        steps = [optax.clip_by_global_norm(0.4), OPTAX[name](eta)]
        if name not in ("adam", "lion"):
            steps += [optax.add_decayed_weights(0.3), optax.scale_by_learning_rate(eta)]
        expected, w, risks = optax.chain(*steps), np.zeros(D), []
        state = expected.init(w)
        for _ in range(41):
            risks.append(VALUES[:D] @ (w - SIGNAL[:D]) ** 2 / 2)
            update, state = expected.update(VALUES[:D] * (w - SIGNAL[:D]), state, w)
            w = w + np.asarray(update)
    keys = {"stop": 40, "points": 41, "schedule": {"kind": "cosine", "warmup": 0.1}}
    actual = simulate("gd", **KEYS | keys, optimizer=name, clip=0.4, weight_decay=0.3)
    assert_allclose(actual["risk"][0], risks, 1e-6)


def test_adagrad_norm_with_a_full_batch():
    w, square = np.zeros(D), 0.5**2
    for _ in range(UPDATES):
        g = VALUES[:D] * (w - SIGNAL[:D])
        square += g @ g
        w -= ETA * g / np.sqrt(square)
    actual = simulate("gd", **KEYS, optimizer={"kind": "adagrad_norm", "initial": 0.5})
    assert actual["distance"][0, -1] == pytest.approx(np.sum((w - SIGNAL[:D]) ** 2))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("source", ["diagonal", "dense", "dense rademacher", "training set"])
def test_run_is_independent_of_grouping_and_slicing(source, batch, monkeypatch):
    keys = KEYS | SOURCES[source][0] | {"d": 70, "stop": 300, "batch": batch, "optimizer": "sign"}
    keys |= {"learning_rate": [0.001, 0.002, 0.003, 0.004, 0.005]}
    cells = Cells(make_sweep(**keys))
    together = compute.compute_trials(cells, np.arange(5), "sgd", range(7))["risk"]
    monkeypatch.setattr("sgdsweep.simulate.driver._SLICE_WORK", 1)
    alone = compute.compute_trials(cells, np.array([3]), "sgd", range(5, 6))["risk"]
    assert np.array_equal(alone[0, 0], together[3, 5]) and np.isfinite(alone).all()


@pytest.mark.parametrize("average", ["none", "tail"])
@pytest.mark.parametrize(("basis", "batch"), [("eigen", 1), ("random", 1), ("random", 3)])
@pytest.mark.long
def test_first_passages_match_curve(basis, batch, average):
    keys = {"stop": 60, "points": 61, "targets": [0.2], "optimizer": "adam", "batch": batch}
    actual = simulate(**KEYS | keys, basis=basis, average=average)
    assert (actual["risk"] <= 0.2).any(axis=1).all()
    assert np.array_equal(actual["steps_to_target"][:, 0], (actual["risk"] <= 0.2).argmax(axis=1))
