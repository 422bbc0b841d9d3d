import tracemalloc

import numpy as np
import pytest

from helpers import predict, simulate
from sgdsweep.simulate import driver, trials

OBSERVABLES = ["risk", "distance", "gradient_norm"]


@pytest.mark.parametrize("process", ["sgd", "homogenized", "diffusion", "gd"])
@pytest.mark.parametrize(
    "keys",
    [
        {"d": 21, "batch": 2, "signal": "random"},
        {"spectrum": {"kind": "spiked", "values": [4, 0]}, "d": 30, "gamma": 0.7},
        {
            "spectrum": {"kind": "power_law", "alpha": 1, "levels": 12},
            "d": 150,
            "gamma": 9,
            "stop": 1,
        },
        {"d": 9, "batch": 3, "momentum": 0.6, "schedule": {"kind": "linear", "warmup": 0.2}},
        {"spectrum": "isotropic", "momentum": 0.5, "gamma": 0.3, "horizon": 1},
        {"d": 6, "features": "rademacher", "batch": 2, "momentum": 0.3, "schedule": "cosine"},
        {"d": 6, "features": {"kind": "student_t", "df": 12}, "gamma": 0.5},
        {"spectrum": "isotropic", "gamma": 0.3, "optimizer": {"kind": "dana", "decay": 0.5}}
        | {"average": "tail", "weight_decay": 0.1, "horizon": 1.5},
    ],
)
@pytest.mark.long
def test_trial_means_match_the_exact_mean(process, keys):
    """Within 4.5 standard errors at 30 points: a false-alarm rate of 2e-4."""
    keys = keys | {"observables": OBSERVABLES, "processes": [process], "trials": 10_000}
    actual, theory = simulate(process, **keys), predict(**keys)
    for name in OBSERVABLES:
        error = actual[name].std(axis=0) / 100 + 1e-10 * actual[name].mean(axis=0)
        assert (np.abs(actual[name].mean(axis=0) - theory[f"expected_{name}"]) < 4.5 * error).all()


@pytest.mark.parametrize("average", ["none", {"kind": "ema", "decay": 0.8}])
def test_first_passage_is_exact_to_the_update(average):
    keys = {
        "average": average,
        "targets": [1e-9, 0.02, 0.1, 5],
        "stop": 200,
        "clock": "step",
        "trials": 20,
    }
    below = simulate(points=201, **keys)["risk"][..., None] <= keys["targets"]
    expected = np.where(below.any(axis=1), below.argmax(axis=1), np.inf)
    assert np.array_equal(simulate(points=2, **keys)["steps_to_target"], expected)
    assert np.isfinite(expected).mean() == 0.75


def test_a_diverged_trial_is_infinite_and_costs_nothing_more():
    # These are 10¹⁴ updates, so the test ends only if the trials do.
    risk = simulate(gamma=30, stop=1e14, clock="step", spacing="log", start=1, points=60)["risk"]
    diverged = np.isinf(risk)
    assert diverged[:, -1].all()
    assert (np.diff(diverged.astype(int)) >= 0).all()
    assert (risk[~diverged] <= 1e12 * (risk[0, 0] + 0.01)).all()


@pytest.mark.parametrize("keys", [{}, {"momentum": 0.3}, {"spectrum": "ramp", "d": 3}])
def test_a_noiseless_run_keeps_its_precision_and_ends_at_zero(keys):
    keys = {"spectrum": "isotropic", "d": 8, "gamma": 0.5} | keys
    risk = simulate(sigma=0, stop=1e5, clock="step", spacing="log", points=60, **keys)["risk"]
    assert ((risk > 0) & (risk < 1e-100)).any(axis=1).all()
    assert (risk[:, -1] == 0).all()


@pytest.mark.parametrize(
    "keys", [{"schedule": "cosine"}, {"features": "rademacher", "batch": 3}, {"signal": "random"}]
)
def test_results_do_not_depend_on_how_work_is_sliced(monkeypatch, keys):
    whole = simulate(stop=30, **keys)["risk"]
    monkeypatch.setattr(driver, "_SLICE_WORK", 1)
    monkeypatch.setattr(trials, "_STATE_VALUES", 1)
    assert np.array_equal(simulate(stop=30, **keys)["risk"], whole)


def test_which_draws_are_shared():
    def simulate_risks(process="sgd", **keys):
        risk = simulate(process, **{"spectrum": "isotropic", "d": 50, "trials": 400} | keys)["risk"]
        return risk[:, 1]

    base = simulate_risks()
    for shared in {"gamma": 0.9}, {"sigma": 0.2}, {"schedule": "linear"}:
        assert np.corrcoef(base, simulate_risks(**shared))[0, 1] > 0.95
    for apart in (
        {"seed": 1},
        {"d": 51},
        {"batch": 2},
        {"process": "diffusion"},
        {"spectrum": "ramp"},
    ):
        assert abs(np.corrcoef(base, simulate_risks(**apart))[0, 1]) < 0.2
    assert np.array_equal(base, simulate_risks(spectrum={"kind": "isotropic", "name": "other"}))
    starts = [
        simulate(p, signal="random", batch=b)["risk"][:, 0] for p, b in (("sgd", 1), ("gd", 7))
    ]
    assert np.array_equal(*starts)


def test_other_methods_share_the_draws_of_plain_sgd():
    plain = simulate(d=40)["risk"]
    for keys in {"weight_decay": 1e-13}, {"average": {"kind": "ema", "decay": 0}}:
        assert np.allclose(simulate(d=40, **keys)["risk"], plain, 1e-10)


def test_memory_does_not_grow_with_the_updates():
    peaks = []
    for stop in 10, 4e5, 4e6:  # the first compiles
        tracemalloc.start()
        simulate(spectrum="isotropic", schedule="linear", trials=1, stop=stop, clock="step")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
