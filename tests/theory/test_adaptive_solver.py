"""Means without a closed form, against the literal recursion at every update."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

from helpers import make_sweep, predict
from oracles import compute_family_mean
from sgdsweep import InputError
from sgdsweep.grid.cells import Cells

REFERENCE = json.loads(Path(__file__).with_name("reference_methods.json").read_text())
POWER_LAW = {
    "spectrum": {"kind": "power_law", "alpha": 1.5},
    "signal": {"kind": "power_law", "beta": 0.25},
}
DANA = {"kind": "dana", "decay": 0.667}
NESTEROV = {"kind": "nesterov", "momentum": 0.9}
NARROW = {"spectrum": {"kind": "ramp", "low": 0.5}, "sigma": 0}


@pytest.mark.parametrize("case", REFERENCE)
def test_mean_matches_reference_values(case):
    theory = predict(**case["grid"], clock="step", stop=2000, points=2001, processes=["sgd"])
    assert_allclose(theory.expected_risk[case["step"]], case["expected_risk_sgd"], 1e-6)


def compute_literal_mean(keys, gamma, noisy):
    """The coefficients are the package's; the reference values and the trials' laws test those."""
    cells = Cells(
        make_sweep(
            **{k: v for k, v in keys.items() if k != "stability_fraction"} | {"gamma": gamma}
        )
    )
    (cell,), levels = cells.build_cells([0]), cells.get_problem(0).levels
    cell = cell._replace(eta=gamma / keys["d"])  # unrounded, which matters at the limit
    k = np.arange(float(cell.horizon))
    beta, _, a, b = cell.method.compute_coefficients(k)
    rule = [
        x + 0 * k for x in (cell.compute_step_sizes(k), beta, a, b, cell.compute_average_weights(k))
    ]
    batch = keys.get("batch", 1) if noisy else np.inf
    squares = levels.values * levels.signal
    return compute_family_mean(
        levels.values, squares, float(batch), 1.0, cell.sigma, cell.method.weight_decay, *rule
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"schedule": {"kind": "cosine", "warmup": 0.0317}},
        {"schedule": {"kind": "wsd", "decay": 0.1234, "final": 0.1}, "momentum": 0.9},
        {"schedule": {"kind": "step", "at": [0.3, 0.30001, 0.9]}, "average": "tail"},
        {
            "schedule": {"kind": "table", "values": [0, 1, 0.2, 0.9, 0.9, 0, 0.3]},
            "optimizer": NESTEROV,
        },
        {"schedule": {"kind": "exponential", "final": 1e-6}, "weight_decay": 1e-3},
        {
            "schedule": {"kind": "power", "exponent": 0.5},
            "average": {"kind": "tail", "fraction": 1},
        },
        {"optimizer": DANA, "stability_fraction": 0.2, "sigma": 0},
        {"optimizer": DANA, "stability_fraction": 0.2, "d": 1000, "stop": 20_000},
        {"optimizer": DANA, "stability_fraction": 0.2, "average": "tail", "weight_decay": 1e-4},
        {"momentum": 0.5, "stability_fraction": 1 - 1e-5},
        {"momentum": 0.5, "stability_fraction": 1 - 1e-4, "batch": 10**6, "sigma": 0},
        {
            "optimizer": NESTEROV,
            "stability_fraction": 1.002,
            "average": {"kind": "ema", "decay": 0.999},
        },
        {"momentum": 0.9995, "batch": 10**5, "sigma": 0},
        {"momentum": 0.99, "batch": 10**5, "sigma": 0, "spectrum": "ramp", "d": 1000, "stop": 4000},
        {"momentum_gap": 0.01, "schedule": "linear", "stability_fraction": 0.05},
        NARROW | {"momentum": 0.3, "stability_fraction": 0.006},
        NARROW | {"schedule": "cosine", "stability_fraction": 0.015},
    ],
    ids=json.dumps,
)
@pytest.mark.long
def test_mean_and_crossings_match_literal_recursion(keys):
    keys = POWER_LAW | {"d": 40, "stability_fraction": 0.5, "stop": 200_000, "clock": "step"} | keys
    targets = np.array([1e-25, 1e-3, 0.01, 0.05])
    theory = predict(**keys, points=4001, processes=["sgd", "gd"], targets=targets)
    for process in "sgd", "gd":
        predicted, risks = (
            theory.sel(process=process),
            compute_literal_mean(keys, theory.gamma.item(), process == "sgd"),
        )
        assert_allclose(predicted.expected_risk, risks[theory.step], 1e-6, 1e-230)
        for target, first, settled in zip(
            targets, predicted.expected_steps, predicted.expected_settled_steps, strict=True
        ):
            below, above = np.flatnonzero(risks <= target), np.flatnonzero(risks > target)
            assert first == pytest.approx(below[0] if below.size else np.inf, abs=1)
            assert settled == pytest.approx(np.inf if risks[-1] > target else above[-1] + 1, abs=1)
    if keys["spectrum"] == NARROW["spectrum"]:
        assert risks[-1] < 1e-30 * risks[0]


@pytest.mark.parametrize("keys", [{"gamma": 0.02, "sigma": 0}, {"gamma": 1.0}])
@pytest.mark.long
def test_volterra_curve_matches_matrix_exponentials(keys):
    d, updates, values = 4, 60_000, np.array([1, 0.5, 0.01, 1e-4])
    spectrum = {"kind": "atoms", "values": values if "sigma" not in keys else values**0.1}
    theory = predict(
        spectrum=spectrum, d=d, schedule="linear", stop=updates, clock="step", points=61, **keys
    )
    h = np.outer(
        1 - np.arange(updates) / updates, np.append(spectrum["values"], 0) * keys["gamma"] / d
    )
    state, risks = np.append(spectrum["values"] / d, theory.sigma**2), []
    for update in expm(h[..., None] ** 2 - 2 * h[..., None] * np.eye(5)):
        risks.append(state[:-1].sum() / 2)
        state = update @ state
    assert_allclose(theory.volterra[:-1], risks[::1000], 1e-6)


def test_trillion_updates_match_closed_form():
    keys = POWER_LAW | {
        "spectrum": {"kind": "power_law", "alpha": 2.5},
        "d": 50_000,
        "learning_rate": 0.2,
    }
    keys |= {"sigma": 0, "stop": 1e12, "clock": "step", "spacing": "log", "start": 1}
    plain = predict(**keys, observables=["distance", "gradient_norm"])
    flat = predict(
        **keys, observables=["distance", "gradient_norm"], schedule={"kind": "power", "exponent": 0}
    )
    for name in (
        "expected_risk",
        "expected_distance",
        "expected_gradient_norm",
        "volterra",
        "gradient_flow",
    ):
        assert_allclose(flat[name], plain[name], 1e-6)
    weak = predict(**keys, optimizer=DANA | {"strength": 0})
    assert_allclose(weak.expected_risk, plain.expected_risk, 1e-6)


@pytest.mark.parametrize("features", ["gaussian", "rademacher"])
@pytest.mark.parametrize("batch", [1, 300])
@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": NESTEROV},
        {"weight_decay": 0.3},
        {"momentum": 0.6, "weight_decay": 0.1, "average": {"kind": "ema", "decay": 0.9}},
    ],
)
def test_mean_reaches_floor_below_limit_and_diverges_above(keys, batch, features):
    keys = keys | {"d": 12, "batch": batch, "features": features, "clock": "step", "stop": 1e8}
    theory = predict(**keys, stability_fraction=[0.999, 1.001], processes=["sgd"])
    settled, growing = theory.expected_risk.isel(t=-1).values
    assert settled == pytest.approx(theory.exact_floor[0].item(), rel=1e-6)
    assert growing == theory.exact_floor[1] == np.inf
    assert theory.expected_unstable.values.tolist() == [False, True]


def test_exact_mean_decides_instability_for_varying_coefficients():
    keys = POWER_LAW | {"d": 200, "stop": 1e5, "clock": "step", "processes": ["sgd"]}
    dana = predict(**keys, optimizer=DANA | {"decay": [0, 0.667]}, stability_fraction=0.2)
    assert dana.expected_unstable.values.tolist() == [True, False]
    assert dana.gamma_max.isnull().all()
    assert (dana.gamma == 0.2 * predict(**keys).gamma_max).all()
    annealed = predict(**keys | {"stop": 20}, schedule="linear", stability_fraction=[1.2, 9])
    assert annealed.expected_unstable.values.tolist() == [False, True]


def test_momentum_gap_sets_momentum_and_invalid_values_raise():
    assert predict(d=[10, 100], momentum_gap=2).momentum.values.tolist() == [0.8, 0.98]
    for keys, message in (
        ({"momentum_gap": 17}, "between"),
        ({"momentum": 0.5, "optimizer": DANA}, "its own"),
    ):
        with pytest.raises(InputError, match=message):
            make_sweep(**keys)
