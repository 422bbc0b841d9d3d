"""Other losses, noises and starts: against literal loops, outside quadratures and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import sgdsweep
from helpers import make_sweep, predict, simulate
from sgdsweep import InputError
from sgdsweep.grid.cells import Cells
from sgdsweep.methods import quadrature
from sgdsweep.problem.bases import RandomBasis
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.random_features import draw_feature_matrix
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.runner.planning.advice import iter_warnings
from sgdsweep.runner.tasks import compute
from sgdsweep.simulate import driver
from sgdsweep.store.schema import PREDICTIONS
from sgdsweep.tuning.pilots import PilotTrials

D, UPDATES, TRIALS, ETA, SIGMA, SCALE = 6, 6, 10_000, 0.1, 0.4, 1.5
KEYS = {"d": D, "learning_rate": ETA, "clock": "step", "stop": UPDATES, "points": 2}
KEYS |= {"signal_scale": SCALE, "processes": ["sgd"], "observables": ["distance", "overlap"]}
HEAVY = {"kind": "student_t", "df": 3}


def make_link_loss(name):
    return {"kind": "single_index", "link": name}


@sgdsweep.loss(chance=lambda r_star, flip: flip + (1 - 2 * flip) * (r_star > 0))
def perceptron(r, y, flip=0.1):
    sign = 2 * y - 1
    return max(1 - sign * r, 0.0), -sign * (sign * r < 1)


def with_normal_noise(r, rng):
    return r + SIGMA * rng.standard_normal(r.shape)


# Its keys, its labels of r*, and its slope of r and y.
LOSSES = {
    "logistic": (
        {"loss": "logistic"},
        lambda r, rng: rng.random(r.shape) < special.expit(r),
        lambda r, y: special.expit(r) - y,
    ),
    "huber": (
        {"loss": {"kind": "huber", "delta": 0.5}, "sigma": SIGMA, "noise": HEAVY},
        lambda r, rng: r + SIGMA * rng.standard_t(3, r.shape) / 3**0.5,
        lambda r, y: np.clip(r - y, -0.5, 0.5),
    ),
    "tanh": (
        {"loss": make_link_loss("tanh"), "sigma": SIGMA},
        lambda r, rng: with_normal_noise(np.tanh(r), rng),
        lambda r, y: (np.tanh(r) - y) / np.cosh(r) ** 2,
    ),
    "abs": (
        {"loss": make_link_loss("abs"), "sigma": SIGMA, "init": {"kind": "random", "norm": 0.7}},
        lambda r, rng: with_normal_noise(abs(r), rng),
        lambda r, y: r - y * np.sign(r),
    ),
    "heavy tails": (
        {"sigma": SIGMA, "noise": HEAVY},
        lambda r, rng: r + SIGMA * rng.standard_t(3, r.shape) / 3**0.5,
        lambda r, y: r - y,
    ),
    "own": (
        {"loss": perceptron(flip=0.2)},
        lambda r, rng: (r > 0) ^ (rng.random(r.shape) < 0.2),
        lambda r, y: -(2 * y - 1.0) * ((2 * y - 1.0) * r < 1),
    ),
}
RAMP, FLAT = np.arange(D, 0, -1) / D, np.full(D, D**-0.5)
ROTATION = RandomBasis().build_rotation(Cells(make_sweep(d=D)).get_problem(0), 0)
AMBIENT = np.arange(3 * D, 0, -1) / (3 * D)
FEATURES = (np.sqrt(AMBIENT)[:, None] * draw_feature_matrix(3 * D, D, [0, 3 * D, 0])).T
# Its keys; x = half @ z, and r* = target·z.
SETTINGS = {
    "diagonal": ({}, np.diag(RAMP**0.5), RAMP**0.5 * FLAT),
    "one level": ({"spectrum": "isotropic", "momentum": 0.5}, np.eye(D), FLAT),
    "clipped": ({"clip": 0.6}, np.diag(RAMP**0.5), RAMP**0.5 * FLAT),
    "dense": ({"basis": "random", "optimizer": "adagrad"}, ROTATION * RAMP**0.5, RAMP**0.5 * FLAT),
    "features": (
        {"embedding": {"kind": "random_features", "ratio": 3}},
        FEATURES,
        (AMBIENT / 3 / D) ** 0.5,
    ),
}


def run_literal_loop(keys, half, draw_samples, slope, rng):
    w = np.zeros((TRIALS, D))
    if "init" in keys:
        w = rng.standard_normal(w.shape)
        w *= 0.7 / np.linalg.norm(w, axis=1, keepdims=True)
    state = 0
    for _ in range(UPDATES):
        z, y = draw_samples((TRIALS, keys["batch"]))
        x = z @ half.T
        g = np.mean(slope(np.einsum("tbi,ti->tb", x, w), y)[..., None] * x, axis=1)
        g /= np.maximum(1, np.linalg.norm(g, axis=1, keepdims=True) / keys.get("clip", np.inf))
        if "optimizer" in keys:
            state = state + g * g
            w -= ETA * g / (np.sqrt(state) + 1e-10)
        else:
            state = keys.get("momentum", 0) * state + g
            w -= ETA * state
    return w


def assert_same_law(keys, w, best):
    actual = simulate(trials=TRIALS, **keys)
    cosines = w @ best / np.linalg.norm(w, axis=1) / np.linalg.norm(best)
    for name, values in ("distance", np.sum((w - best) ** 2, axis=1)), ("overlap", cosines):
        assert stats.ks_2samp(actual[name][:, -1].round(5), values.round(5)).pvalue > 1e-5, name


@pytest.mark.long
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("loss", LOSSES)
def test_trials_match_literal_loop(loss, setting, batch):
    (of_loss, labels, slope), (more, half, target) = LOSSES[loss], SETTINGS[setting]
    keys, rng = KEYS | of_loss | more | {"batch": batch}, np.random.default_rng(0)

    def draw_samples(shape):
        z = rng.standard_normal((*shape, target.size))
        return z, labels(z @ target * SCALE, rng)

    best = np.linalg.lstsq(half.T, SCALE * target)[0]
    assert_same_law(keys, run_literal_loop(keys, half, draw_samples, slope, rng), best)


@pytest.mark.long
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("more", [{}, {"optimizer": "adagrad"}], ids=str)
def test_training_set_trials_match_literal_loop(batch, more):
    key, rng = [0, {"kind": "ramp"}, None, D], np.random.default_rng(0)
    z = create_generator(["samples", key]).standard_normal((12, D))
    y = abs(z @ (RAMP**0.5 * FLAT) * SCALE) + SIGMA * create_generator(
        ["labels", key]
    ).standard_normal(12)
    of_loss, _, slope = LOSSES["abs"]
    keys = KEYS | of_loss | more | {"batch": batch, "samples": 12}

    def draw_samples(shape):
        picks = rng.integers(12, size=shape)
        return z[picks], y[picks]

    w = run_literal_loop(keys, np.diag(RAMP**0.5), draw_samples, slope, rng)
    assert_same_law(keys, w, SCALE * FLAT)
    losses = np.mean((abs(w @ (z * RAMP**0.5).T) - y) ** 2, axis=1) / 2
    assert (
        stats.ks_2samp(simulate(trials=TRIALS, **keys)["train_loss"][:, -1], losses).pvalue > 1e-5
    )


def compute_mean(keys, s, a, b, name="risk"):
    at = Cells(make_sweep(**keys)).get_parameters(0)
    rule = quadrature.create_quadrature(at["loss"], at["noise"], at["sigma"], 0.0, s)
    return quadrature.compute_means(rule, name, np.array([a * a + b * b]), a * s, s * s).item()


def integrate_normal(function, reach=10):
    cuts = [-reach, -1, -0.1, 0, 0.1, 1, reach]
    weighted = lambda x: function(x) * stats.norm.pdf(x)  # noqa: E731
    return integrate.quad(weighted, -reach, reach, points=cuts, epsabs=0, limit=500)[0]


@pytest.mark.parametrize("s", [0.3, 1, 30])
@pytest.mark.parametrize(("a", "b"), [(-1, 0), (-0.9, 0.2), (0.5, 2), (0.05, 0.02)])
def test_logistic_risk_matches_adaptive_quadrature(s, a, b):
    a, b = a * s, b * s
    size = np.hypot(s + a, b)
    pull = integrate_normal(lambda x: x * special.expit(s * x))
    softplus = [integrate_normal(lambda x, r=r: np.logaddexp(0, r * x)) for r in (size, s)]
    exact = softplus[0] - softplus[1] - a * pull
    assert_allclose(compute_mean({"loss": "logistic"}, s, a, b), exact, 1e-4)
    wrong = integrate_normal(
        lambda x: special.expit(s * x) * special.ndtr(-(s + a) * x / (b + 1e-99))
    )
    assert_allclose(compute_mean({"loss": "logistic"}, s, a, b, "error_rate"), 2 * wrong, 1e-4)


@pytest.mark.parametrize("s", [1, 30])
def test_tiny_risks_keep_relative_precision(s):
    a, b, start = 1e-6, 2e-6, {"init": "random"}
    fisher = integrate_normal(
        lambda x: special.expit(s * x) * special.expit(-s * x) * (a * a * x * x + b * b)
    )
    assert_allclose(compute_mean({"loss": "logistic"}, s, a, b), fisher / 2, 1e-4)
    assert_allclose(
        compute_mean({"loss": make_link_loss("square")} | start, s, a, b),
        2 * s * s * (3 * a * a + b * b),
        1e-4,
    )
    assert_allclose(
        compute_mean({"loss": make_link_loss("relu")} | start, s, a, b), (a * a + b * b) / 4, 1e-4
    )
    inside = 2 * stats.t(3).cdf(3**0.5) - 1
    huber = {"loss": "huber", "noise": HEAVY, "sigma": 1}
    assert_allclose(compute_mean(huber, s, a, b), inside * (a * a + b * b) / 2, 1e-3)


def test_the_huber_risk_and_that_of_abs_have_their_closed_forms():
    def huber(size):
        return integrate_normal(lambda x: special.huber(1, size * x))

    assert_allclose(
        compute_mean({"loss": "huber", "sigma": 0.6}, 1, 0, 0.8), huber(1) - huber(0.6), 1e-4
    )
    angle, size = np.arctan2(0.7, 0.4), np.hypot(0.4, 0.7)
    product = 2 / np.pi * size * (np.sin(angle) + (np.pi / 2 - angle) * np.cos(angle))
    actual = compute_mean({"loss": make_link_loss("abs"), "init": "random"}, 1, -0.6, 0.7)
    assert_allclose(actual, (size**2 + 1) / 2 - product, 1e-5)


LONG = {"d": 1000, "stop": 20, "points": 6, "processes": ["sgd"]}
TILTED = {"init": {"kind": "random", "overlap": 0.4}}


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"loss": "logistic", "gamma": 2, "signal_scale": 3},
        {"loss": "logistic", "gamma": 1, "momentum": 0.7, "batch": 4, "average": "tail"},
        {"loss": "huber", "noise": HEAVY, "sigma": 1, "gamma": 0.7, "schedule": "cosine"},
        {"loss": make_link_loss("tanh"), "gamma": 1, "weight_decay": 0.05},
        {"loss": make_link_loss("square"), "gamma": 0.1, **TILTED},
        {"loss": make_link_loss("relu"), "gamma": 1, **TILTED},
        {"weight_decay": 0.1, **TILTED},
    ],
    ids=str,
)
def test_the_mean_field_is_within_three_percent(keys):
    trials = simulate(trials=200, **LONG | keys)["risk"]
    assert_allclose(predict(**LONG | keys).predicted_risk, trials.mean(axis=0), 0.03)


@pytest.mark.parametrize("more", [{}, TILTED, {"init": "random", "signal": "random"}], ids=str)
@pytest.mark.parametrize("spectrum", ["ramp", {"kind": "atoms", "values": [1, 0.3]}], ids=str)
@pytest.mark.long
def test_the_exact_mean_holds_for_heavy_tails_and_any_start(spectrum, more):
    keys = {
        "spectrum": spectrum,
        "noise": HEAVY | {"df": 9},
        "sigma": 0.5,
        "signal_scale": 2,
    } | more
    keys |= {"processes": ["sgd"], "momentum": 0.5, "gamma": 0.3, "average": "tail"}
    trials, theory = simulate(trials=4000, **keys)["risk"], predict(**keys)
    error = trials.std(axis=0) / 4000**0.5 + 1e-9
    assert (abs(trials.mean(axis=0) - theory.expected_risk) < 4.5 * error).all()
    assert theory.predicted_std.isnull().all()


@pytest.mark.parametrize("more", [{}, {"optimizer": "adam", "basis": "random"}], ids=str)
@pytest.mark.parametrize(
    "loss", [{"loss": "logistic"}, {"loss": make_link_loss("abs"), "init": "random"}], ids=str
)
@pytest.mark.long
def test_first_passages_match_curve(loss, more, monkeypatch):
    keys = loss | more | {"clock": "step", "stop": 600, "points": 601, "gamma": 0.3, "trials": 16}
    targets, whole = [0.02, 0.04], simulate(**keys)["risk"]
    monkeypatch.setattr(driver, "_SLICE_WORK", 1)
    actual = simulate(targets=targets, **keys)
    assert_allclose(actual["risk"], whole, 1e-12)  # BLAS rounds a row by its place
    below = whole[:, None] <= np.array(targets)[:, None]
    assert below.any(axis=-1).sum() > 8
    assert_array_equal(actual["steps_to_target"], np.where(below.any(-1), below.argmax(-1), np.inf))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"loss": make_link_loss("square")}, "init"),
        ({"loss": "logistic", "sigma": 1}, "sigma"),
        ({"loss": "huber", "processes": ["gd"]}, "processes"),
        ({"loss": "huber", "stability_fraction": 0.5}, "tuned_fraction"),
        ({"noise": HEAVY, "features": "rademacher", "engine": "numba"}, "Gaussian"),
        ({"loss": "huber", "features": "rademacher"}, "integral over Gaussian features"),
        ({"model": {"kind": "softmax", "classes": 2}, "features": HEAVY}, "Gaussian features"),
        ({"observables": ["error_rate"]}, "logistic"),
        ({"init": "random", "samples": 4}, "init"),
    ],
)
def test_invalid_combination_is_refused_by_name(keys, named):
    with pytest.raises(InputError, match=named):
        predict(**keys)


def test_a_random_escape_has_no_curve():
    theory = predict(loss=make_link_loss("square"), init="random", gamma=0.1)
    assert list(PREDICTIONS)[theory.prediction.item()] == "none_random_escape"
    assert theory.predicted_risk.isnull().all()


@pytest.mark.long
def test_user_loss_is_stored_tuned_and_reduced(run):
    keys = {
        "d": [16, 32, 64],
        "tuned_fraction": 1,
        "targets": [0.05],
        "observables": ["error_rate"],
    }
    tree = run("own.zarr", loss=["logistic", perceptron], stop=10, **keys)
    assert np.isfinite(tree["bands/error_rate_median"]).all()
    assert np.isfinite(tree["concentration/band_width_exponent"].sel(loss="logistic")).all()
    assert tree["expected_risk"].isnull().all()
    assert tree["gamma_max"].isnull().all()
    assert "perceptron" in sgdsweep.findings(tree).methods


@pytest.mark.long
def test_pilots_look_for_a_target_once_however_many_tasks_a_cell_has(monkeypatch):
    calls, settled = [], PilotTrials.estimate_settled_steps
    monkeypatch.setattr(
        PilotTrials,
        "estimate_settled_steps",
        lambda *arguments: calls.append(1) or settled(*arguments),
    )
    cells = Cells(make_sweep(optimizer="lion", gamma=0.1, targets=[0.1], processes=["sgd"]))
    for trial in range(3):
        compute.compute_trials(cells, np.array([0]), "sgd", range(trial, trial + 1))
    assert calls == [1]


@pytest.mark.parametrize(
    "keys",
    [{"loss": "logistic"}, {"loss": make_link_loss("tanh")}, {"loss": "huber", "noise": HEAVY}],
    ids=str,
)
def test_finer_quadratures_give_the_same_risk(keys, monkeypatch):
    points = [(1, -0.5, 0.3), (30, -3, 10), (0.3, 1e-4, 1e-4)]
    usual = [compute_mean(keys, *point) for point in points]
    monkeypatch.setattr(quadrature, "FINENESS", 3.0)
    finer = [compute_mean(keys, *point) for point in points]
    assert usual != finer
    assert_allclose(usual, finer, 1e-3 if "noise" in keys else 1e-4)


@pytest.mark.long
def test_predictions_for_a_random_signal_follow_its_scale():
    keys = {"signal": "random", "sigma": 0, "signal_scale": [1, 3], "processes": ["sgd"]}
    one, three = predict(**keys).predicted_std.values.reshape(2, -1)
    assert_allclose(three, 9 * one)
    dense = predict(**keys, optimizer="sign", basis="random", gamma=0.1)
    one, three = dense.predicted_risk.values.reshape(2, -1)[:, 0]
    assert_allclose(three, 9 * one)


def test_a_random_start_has_a_binning_error_too():
    keys = {"spectrum": {"kind": "power_law", "alpha": 1.5, "levels": 4}, "d": 200, "stop": 50}
    binned = predict(**keys, init="random")
    true = predict(**keys | {"spectrum": {"kind": "power_law", "alpha": 1.5}}, init="random")
    gaps = abs(binned.expected_risk.values / true.expected_risk.values - 1)
    assert gaps.max() > 0.01
    assert_allclose(binned.binning_error.item(), gaps.max(), 0.05)


@pytest.mark.parametrize(
    "keys", [{"loss": "huber", "sigma": 3, "targets": [0.01]}, {"init": "random", "targets": [0.3]}]
)
def test_advice_on_targets_knows_the_loss_and_the_start(keys, tmp_path):
    plain = {key: value for key, value in keys.items() if key not in ("loss", "init")}
    assert list(iter_warnings(PreparedSweep(make_sweep(**plain), tmp_path)))
    assert not list(iter_warnings(PreparedSweep(make_sweep(**keys), tmp_path)))


def test_a_store_is_refused_an_observable_that_changes_its_draws(run):
    run(spectrum="isotropic")
    with pytest.raises(InputError, match="gains 'overlap'"):
        run(spectrum="isotropic", observables=["overlap"])
