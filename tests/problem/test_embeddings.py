import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.stats import ks_2samp

import sgdsweep
from helpers import ROOT, assert_stores_equal, make_sweep, predict, simulate
from sgdsweep.problem import embeddings
from sgdsweep.problem.random_features import draw_feature_matrix
from sgdsweep.runner.api import PreparedSweep
from sgdsweep.runner.planning.plan import make_plan

REFERENCE = json.loads((ROOT / "tests/theory/reference_equivalent.json").read_text())
LOG = {"clock": "step", "spacing": "log", "start": 1, "processes": ["sgd"]}


def make_power_law_keys(alpha, beta, **more):
    return {
        "spectrum": {"kind": "power_law", "alpha": alpha} | more,
        "signal": {"kind": "power_law", "beta": beta},
    }


@pytest.mark.parametrize("kind", ["random_features", "truncated"])
def test_trials_have_the_law_of_sgd_on_the_features(kind):
    d, size, trials, rng = 4, 12, 30_000, np.random.default_rng(0)
    ranks = np.arange(1.0, size + 1)
    matrix = (
        draw_feature_matrix(size, d, [0, size, 0]) if kind == "random_features" else np.eye(size, d)
    )
    w, velocity = np.zeros((2, trials, d))
    for _ in range(6):
        x = rng.normal(size=(trials, 2, size)) * ranks**-0.5
        errors = (
            np.einsum("tbd,td->tb", x @ matrix, w)
            - x @ ranks**-0.25
            - 0.3 * rng.normal(size=(trials, 2))
        )
        velocity = 0.4 * velocity + np.einsum("tb,tbd->td", errors, x @ matrix) / 2 + 0.1 * w
        w -= 0.2 * velocity
    literal = (w @ matrix.T - ranks**-0.25) ** 2 @ (1 / ranks) / 2
    keys = make_power_law_keys(1, 0.25) | {
        "embedding": {"kind": kind, "ratio": 3},
        "d": d,
        "batch": 2,
        "sigma": 0.3,
    }
    keys |= {
        "learning_rate": 0.2,
        "momentum": 0.4,
        "weight_decay": 0.1,
        "stop": 6,
        "clock": "step",
        "points": 2,
    }
    assert ks_2samp(simulate(trials=trials, **keys)["risk"][:, -1], literal).pvalue > 1e-4
    mean = predict(processes=["sgd"], **keys).expected_risk[-1]
    assert abs(mean - literal.mean()) < 4 * literal.std() / trials**0.5


@pytest.mark.parametrize("alpha", [1.5, 7])
def test_the_error_of_random_features_is_the_least_squares_residual(alpha):
    ranks, keys = (
        np.arange(1.0, 201),
        make_power_law_keys(alpha, 1) | {"embedding": "random_features", "d": 50},
    )
    features = ranks[:, None] ** (-alpha / 2) * draw_feature_matrix(200, 50, [0, 200, 0])
    basis = np.linalg.qr(features, mode="complete")[0]
    expected = np.sum((basis[:, 50:].T @ ranks ** (-alpha / 2 - 1)) ** 2) / 2
    assert predict(**keys).approximation_error == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("case", REFERENCE)
def test_equivalent_matches_reference_values(case):
    theory = predict(**case["grid"], **LOG, stop=1e8, points=6)
    assert theory.step[1:].values.tolist() == case["step"]
    assert_allclose(theory.volterra[1:], case["volterra_of_the_transforms"], 0.01)
    assert theory.approximation_error == pytest.approx(case["approximation_error"], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "keys",
    [make_power_law_keys(1.4, 0.25), {"spectrum": "isotropic"}, make_power_law_keys(0.6, 0.5)],
)
@pytest.mark.long
def test_the_equivalent_is_the_mean_over_matrices(keys):
    keys = keys | LOG | {"d": 200, "rule_fraction": 0.1, "sigma": 0, "stop": 1e6, "points": 8}
    equivalent = predict(embedding="equivalent", **keys)
    del keys["rule_fraction"]
    drawn = predict(
        embedding={"kind": "random_features", "draw": range(40)},
        gamma=equivalent.gamma.item(),
        **keys,
    )
    mean, error = (
        drawn.expected_risk.mean("embedding"),
        drawn.expected_risk.std("embedding") / 40**0.5,
    )
    assert (abs(equivalent.expected_risk - mean) < 4 * error + 0.02 * mean).all()


@pytest.mark.long
def test_quadrature_of_a_long_power_law_matches_its_sum():
    keys = (
        make_power_law_keys(1.4, 0.25, levels=128)
        | LOG
        | {"embedding": "equivalent", "learning_rate": 0.1}
    )
    theory = predict(**keys, d=[500_000, 10**8], stop=1e9)
    ranks = np.arange(1.0, 2_000_001)
    kappa = brentq(lambda k: np.sum(1 / (1 + k * ranks**1.4)) - 500_000, 1e-12, 1, xtol=1e-25)
    error = np.sum(ranks**-1.9 * kappa / (ranks**-1.4 + kappa)) / 2
    assert np.log(theory.approximation_error[1] / error) / np.log(200) == pytest.approx(
        -0.9, abs=1e-3
    )
    assert theory.approximation_error[0] == pytest.approx(error, rel=1e-6, abs=0)


@pytest.mark.long
def test_each_matrix_is_decomposed_once_and_never_by_plan(run, tmp_path, monkeypatch, small_chunks):
    calls, original = [], embeddings.compute_random_feature_modes
    monkeypatch.setattr(
        embeddings,
        "compute_random_feature_modes",
        lambda *all: calls.append(all[2]) or original(*all),
    )
    keys = make_power_law_keys(1, [0, 0.5]) | {
        "embedding": "random_features",
        "d": [10, 20],
        "targets": [0.3],
    }
    small_chunks(3000)
    make_plan(PreparedSweep(make_sweep(stability_fraction=0.5, **keys), tmp_path / "a.zarr"), 2, 0)
    assert calls == []
    run(stability_fraction=0.5, **keys)
    assert sorted(calls) == [10, 20]
    grown = run(stability_fraction=[0.2, 0.5], **keys)
    run("fresh.zarr", stability_fraction=[0.2, 0.5], **keys)
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "fresh.zarr")
    assert_allclose((grown.gamma / grown.gamma_max).isel(stability_fraction=1), 0.5)
    assert grown["check/mean_p_value"].min() > 1e-4  # NaN if none was tested
    graph = sgdsweep.graph(make_sweep(**keys))
    trials = [task for key, task in graph.items() if key.startswith("trials")]
    assert all(any(key.startswith("problem") for key in task.dependencies) for task in trials)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"signal": "random"}, "needs a fixed signal"),
        ({"features": "rademacher"}, "needs Gaussian features"),
        ({"embedding": {"kind": "truncated", "ambient": 16}}, "above d = 16"),
        ({"embedding": {"kind": "truncated", "ambient": 99, "ratio": 2}}, "keep one"),
        ({"d": 10_000}, "V·d"),
        ({"d": 10**7, "embedding": "equivalent"}, "power law with levels"),
    ],
)
def test_invalid_embedding_combinations_are_refused(keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        make_sweep(**{"embedding": "random_features"} | keys)


@pytest.mark.parametrize(
    "spectrum", [{"kind": "power_law", "alpha": 12}, {"kind": "marchenko_pastur", "ratio": 5}]
)
def test_an_impossible_embedding_is_refused_before_any_task(spectrum, tmp_path):
    with pytest.raises(sgdsweep.InputError, match=r"20 decades|positive eigenvalues"):
        PreparedSweep(
            make_sweep(spectrum=spectrum, d=100, embedding="random_features"), tmp_path / "a.zarr"
        )
