"""Random combinations of all the axes. Each has tests of its own, but their products have none."""

import random
import re

import numpy as np
import pytest

from helpers import assert_stores_equal, make_sweep, simulate
from sgdsweep import InputError, predict
from sgdsweep.grid.axes import AXES
from sgdsweep.spec.processes import PROCESSES

CASES, TRIALS, D, UPDATES = 40, 1000, 24, 192
# Standard errors. Of 1,300 normal scores, one goes beyond it less than once in 1,000 seeds.
MAX_STANDARD_ERRORS = 5.0
POWER_LAW = {"kind": "power_law", "alpha": 1.2}
TABLE = np.random.default_rng(0).normal(size=(300, 101)) / np.arange(1, 102) ** 0.5
# The ways to give each parameter. The first is the plainest, and goes with anything.
CHOICES = {
    "spectrum": [
        "ramp",
        "isotropic",
        POWER_LAW,
        POWER_LAW | {"levels": 4},
        {"kind": "marchenko_pastur", "ratio": 1.5},
        {"kind": "atoms", "values": [1, 0.2, 0]},
        {"kind": "spiked", "values": [3, 2]},
        {"kind": "array", "values": np.linspace(0.1, 1, 100)},
        *[{"kind": "dataset", "data": TABLE, "target": 3}] * 4,  # which other choices need
    ],
    "batch": [1, 3, 16, ("batch_fraction", 0.25)],
    "features": ["gaussian", "rademacher", {"kind": "student_t", "df": 12}, "resample"],
    "signal": ["flat", "random", {"kind": "power_law", "beta": 0.6}, np.cos(range(100)), "fitted"],
    "embedding": ["none", "truncated", "random_features", "equivalent"],
    "samples": [None, 15, ("sample_ratio", 3)],
    "order": ["replacement", "reshuffle"],
    "momentum": [0, 0.5, ("momentum_gap", 9)],
    "optimizer": [
        "sgd",
        {"kind": "sgd", "momentum": 0.6},
        {"kind": "nesterov", "momentum": 0.7},
        {"kind": "dana", "decay": 0.7},
    ],
    "weight_decay": [0.0, 0.05],
    "average": ["none", "tail", {"kind": "ema", "decay": 0.9}],
    "horizon": [None, 0.6],  # of the last time
    "schedule": [
        "constant",
        "linear",
        {"kind": "cosine", "warmup": 0.1},
        "wsd",
        {"kind": "step", "at": [0.5]},
        {"kind": "exponential", "final": 0.1},
        {"kind": "power", "exponent": 0.5, "scale": 10},
        {"kind": "table", "values": [0.2, 1, 0.5]},
    ],
    "batch_schedule": [
        "constant",
        {"kind": "step", "at": [0.5]},
        {"kind": "table", "values": [2, 1]},
    ],
    "basis": ["native", "eigen", "random"],
    "clip": [np.inf],  # any other has no exact mean,
    "loss": ["squared"],  # and neither has any other loss
    "noise": ["gaussian", {"kind": "student_t", "df": 12}],
    "signal_scale": [1, 2],
    "init": ["zero"],  # test_literal_loop.py and test_model_combinations.py have the others
    "sigma": [None, 0.05, 0.5],
    # Well below the limit, where a mean of trials is near normal.
    "gamma": [
        0.05,
        ("learning_rate", 0.002),
        ("stability_fraction", 0.15),
        ("rule_fraction", 0.02),
        ("tuned_fraction", 0.3),
    ],
    "clock": ["step", "epoch", "sample", "flops", "flow", "pass"],
    "targets": [None, 0.1],
    "model": ["vector"],  # test_model_combinations.py has the others
    "preconditioner": ["none", "none", {"kind": "power", "power": 0.3, "damping": 0.1}],
    "test_spectrum": ["same", "same", {"kind": "ramp", "low": 0.5, "reverse": True}],
}
# The last time of each clock, which makes some hundred updates.
STOPS = {"step": UPDATES, "epoch": 8, "sample": 3 * UPDATES, "flops": 3 * D * UPDATES}
STOPS |= {"flow": 0.5, "pass": 10}
# How a message may name a parameter, besides by its keys and its kinds.
OTHER_NAMES = {"samples": "training set|training on"}


def split_choice(parameter, choice):
    return choice if isinstance(choice, tuple) else (parameter, choice)


def build_keys(picks):
    """From the index of each parameter's choice."""
    keys = {"d": D, "points": 5, "processes": list(PROCESSES), "observables": ["distance"]}
    for parameter, index in picks.items():
        key, value = split_choice(parameter, CHOICES[parameter][index])
        keys |= {} if value is None else {key: value}
    keys["stop"] = STOPS[keys["clock"]]
    return keys | ({"horizon": keys["horizon"] * keys["stop"]} if "horizon" in keys else {})


def is_named(parameter, message):
    keys = [key for key, axis in AXES.items() if axis.parameter == parameter]
    return re.search("|".join([parameter, *keys, OTHER_NAMES.get(parameter, parameter)]), message)


def draw_combination(case):
    """Whatever is refused has to be named. One such parameter is made plain, until all fit."""
    generator = random.Random(case)
    picks = {parameter: generator.randrange(len(choices)) for parameter, choices in CHOICES.items()}
    while True:
        try:
            return picks, predict(make_sweep(**build_keys(picks), seed=case)).squeeze()
        except InputError as error:
            named = [key for key, index in picks.items() if index and is_named(key, str(error))]
            assert named, (str(error), build_keys(picks))
            picks[generator.choice(named)] = 0


def test_every_axis_is_among_the_choices():
    covered_keys = {
        split_choice(name, choice)[0] for name, choices in CHOICES.items() for choice in choices
    }
    assert AXES.keys() - covered_keys == {"d"}


@pytest.mark.parametrize("case", range(CASES))
@pytest.mark.long
def test_trials_agree_with_the_exact_mean_or_the_combination_is_refused_by_name(case):
    picks, theory = draw_combination(case)
    # The γ that was found, so that each process does not tune it again.
    keys = build_keys(picks | {"gamma": 0}) | {"gamma": theory.gamma.item(), "seed": case}
    # On real rows, there is no exact mean of a process with noise along the error.
    inexact = (
        ["sgd", "diffusion"] if picks["samples"] else ["sgd"] * (keys["features"] == "resample")
    )
    for process in PROCESSES:
        trials = simulate(process, trials=20 if process in inexact else TRIALS, **keys)
        for name in "risk", "distance":
            assert np.isfinite(trials[name]).all(), (process, name, keys)
            if process not in inexact:
                exact = theory[f"expected_{name}"].sel(process=process).values
                error = trials[name].std(axis=0, ddof=1) / np.sqrt(TRIALS)
                assert (error < 0.05 * exact).all(), keys  # or the comparison would say little
                gap = abs(trials[name].mean(axis=0) - exact)
                assert (gap <= MAX_STANDARD_ERRORS * error + 1e-6 * exact).all(), (
                    process,
                    name,
                    keys,
                )


@pytest.mark.parametrize("case", range(4))
@pytest.mark.long
def test_a_grown_store_is_the_fresh_one(run, tmp_path, case):
    picks, generator = draw_combination(case)[0], random.Random(case)
    small, large = build_keys(picks) | {"trials": 3}, build_keys(picks) | {"trials": 9}
    for parameter in generator.sample(sorted(CHOICES.keys() & AXES.keys()), 5):
        other = build_keys(picks | {parameter: generator.randrange(len(CHOICES[parameter]))})
        for key in (key for key in small.keys() & other.keys() if is_named(parameter, key)):
            # A new kind comes first, so that the stored cells have to move. Numbers are sorted.
            wider = large | {key: [other[key], small[key]]}
            try:
                predict(make_sweep(**wider))
            except InputError:
                continue
            large = wider
    run("grown.zarr", **small)
    assert np.isfinite(run("grown.zarr", **large)["risk"]).all()
    run("fresh.zarr", **large)
    assert_stores_equal(tmp_path / "grown.zarr", tmp_path / "fresh.zarr")
