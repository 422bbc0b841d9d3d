"""The deterministic equivalent against its Laplace transforms, which need no eigenvalues."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import make_sweep, predict
from oracles import compute_equivalent_volterra
from sgdsweep import predict as predict_all
from sgdsweep import reduce
from sgdsweep.problem.equivalent import TABLE_ERROR

REFERENCE = json.loads(Path(__file__).with_name("reference_large_equivalent.json").read_text())
UPDATES = 10.0 ** np.arange(1, 14)
# The phases of Paquette et al.: α, β, and the exponents of the risk and of d that
# a direct solution gives for d from 10⁴ to 10⁹.
PHASES = {
    "Ia": (1.4, 0.25, 0.375, 0.417),
    "Ib": (0.8, 0.3, 0.198, 0.499),
    "Ic": (0.3, 0.9, 0.156, 0.549),
    "II": (2.4, 0.8, 0.750, 0.396),
    "III": (1.6, 1.3, 0.686, 0.501),
    "IVa": (0.8, 1, 0.402, 0.533),
    "IVb": (0.54, 1, 0.315, 0.616),
}


def make_power_law(alpha, beta, ratio=4, **more):
    return {
        "spectrum": {"kind": "power_law", "alpha": alpha} | more,
        "signal": {"kind": "power_law", "beta": beta},
        "embedding": {"kind": "equivalent", "ratio": ratio},
        "sigma": 0,
        "processes": ["sgd"],
        "trials": 0,
    }


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: f"{case['alpha']}-{case['d']}")
@pytest.mark.long
def test_volterra_curve_matches_reference_values(case):
    alpha, beta, d, eta, updates = map(case.get, ["alpha", "beta", "d", "learning_rate", "updates"])
    theory = predict(
        **make_power_law(alpha, beta), d=d, learning_rate=eta, clock="step", times=updates
    )
    assert_allclose(theory.volterra, case["volterra"], 0.005)
    transforms = compute_equivalent_volterra(alpha, beta, d, 4 * d, eta, 1, updates)
    assert_allclose(transforms, case["volterra"], 2e-4)


def compute_true_and_reported_errors(alpha, beta, d, ratio=4, batch=1, levels=4000):
    keys = make_power_law(alpha, beta, ratio, levels=levels) | {"d": d, "batch": batch}
    # Small steps, so that the Volterra curve and the exact mean have the same error.
    theory = predict(**keys, stability_fraction=0.05, clock="step", times=UPDATES)
    eta = theory.gamma.item() / d
    truth = compute_equivalent_volterra(alpha, beta, d, round(ratio * d), eta, batch, UPDATES)
    return np.abs(theory.volterra.values / truth - 1).max(), theory.binning_error.item()


@pytest.mark.parametrize("d", [1000, pytest.param(10**9, marks=pytest.mark.long)])
@pytest.mark.parametrize("phase", PHASES)
def test_error_is_small_in_every_phase(phase, d):
    assert compute_true_and_reported_errors(*PHASES[phase][:2], d)[0] < TABLE_ERROR


@pytest.mark.parametrize(
    "case", [*range(3), *(pytest.param(case, marks=pytest.mark.long) for case in range(3, 20))]
)
def test_reported_error_bounds_true_error(case):
    rng = np.random.default_rng(case)
    alpha, beta, d = rng.uniform(0.2, 4), rng.uniform(0, 2), round(10 ** rng.uniform(1, 9))
    ratio, batch, levels = (
        rng.choice(options) for options in ([1.2, 4, 50], [1, 64], [32, 256, 4000])
    )
    gap, claim = compute_true_and_reported_errors(alpha, beta, d, ratio, batch, levels)
    assert gap < claim < 1.5 * gap + 2 * TABLE_ERROR
    assert gap < 0.01 or levels < 4000 or d < 300


@pytest.mark.long
@pytest.mark.parametrize("phase", PHASES)
def test_frontier_exponents_match_each_phase(phase):
    alpha, beta, risk, size = PHASES[phase]
    sizes = {"start": 1e4, "stop": 1e9, "num": 16, "spacing": "log"}
    keys = make_power_law(alpha, beta, levels=256) | {"d": sizes, "stability_fraction": 0.5}
    stop = 1e19
    theory = predict_all(make_sweep(**keys, clock="flops", spacing="log", start=1e6, stop=stop))
    frontier = reduce.frontier(theory).squeeze()
    assert frontier.predicted_risk_exponent == pytest.approx(-risk, abs=0.012)
    assert frontier.predicted_d_exponent == pytest.approx(size, abs=0.012)
