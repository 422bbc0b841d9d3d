"""What a run prints first."""

import numpy as np
import pytest

import sgdsweep
from helpers import run_cli
from sgdsweep.reduce._comparison import compute_p_value
from sgdsweep.reduce.phases import classify_phase

FRONTIER = {
    "spectrum": {"kind": "power_law", "alpha": 1.4},
    "signal": {"kind": "power_law", "beta": 0.25},
    "embedding": "equivalent",
    "d": [100, 200, 400, 800, 1600, 3200, 6400],
    "stability_fraction": 0.5,
    "sigma": 0,
    "clock": "flops",
    "spacing": "log",
    "start": 1e4,
    "stop": 1e11,
    "points": 57,
    "trials": 0,
    "processes": "sgd",
}


@pytest.mark.parametrize(
    ("alpha", "beta", "phase", "risk", "d"),
    [
        (1.4, 0.25, "Ia", 0.375, 0.417),
        (0.8, 0.3, "Ib", 0.2, 0.5),
        (0.3, 0.9, "Ic", 0.168, 0.561),
        (2.4, 0.8, "II", 0.75, 0.4),
        (1.6, 1.3, "III", 0.6875, 0.5),
        (0.8, 1, "IVa", 0.4, 0.5),
        (0.54, 1, "IVb", 0.298, 0.613),
    ],
)
def test_phase_formulas_match_published_values(alpha, beta, phase, risk, d):
    name, *exponents = classify_phase(alpha, beta)
    assert name == phase
    assert exponents == pytest.approx([-risk, d], abs=6e-4)


@pytest.mark.long
def test_a_frontier_leads_with_its_exponents_and_its_phase(run):
    result = sgdsweep.findings(run(**FRONTIER))
    (answer,) = result.answers
    assert {"Ia", "-0.375", "0.417"} <= set(answer.rows[0].texts.values())
    assert "k^x" not in str(result)
    noisy = run("noisy.zarr", **FRONTIER | {"sigma": 0.1})
    assert noisy["frontier/asymptotic_risk_exponent"].isnull().all()


@pytest.mark.long
def test_a_frontier_names_the_optimizer_with_the_least_risk_at_its_best_d(run):
    tree = run(**FRONTIER | {"momentum": [0, 0.5]})
    min_risks = tree.expected_risk.sel(process="sgd").isel(t=-1).min("d").squeeze().values
    (row,) = sgdsweep.findings(tree).answers[1].rows
    assert float(row.texts["least"]) == pytest.approx(min_risks.min(), rel=0.005)
    assert list(row.texts.values())[1 + min_risks.argmin()] == "best"


@pytest.mark.long
def test_the_time_to_stop_says_if_it_is_for_one_training_set(run):
    for fresh in False, True:
        tree = run(f"{fresh}.zarr", samples=20, processes="sgd", fresh_problems=fresh)
        assert ("one training set" in str(sgdsweep.findings(tree))) != fresh


def test_fit_window_sets_the_range_of_a_fit(run):
    keys = {"spectrum": {"kind": "power_law", "alpha": 2}, "d": 1000, "sigma": 0, "gamma": 100}
    keys |= {"clock": "step", "spacing": "log", "stop": 1e5, "points": 51, "trials": 0}
    tree = run(fit_window=[100, 10_000], processes="sgd", **keys)
    curve = tree.expected_risk.squeeze().sel(t=slice(100, 10_000))
    slope = np.polyfit(np.log(curve.t), np.log(curve), 1)[0]
    assert tree["scaling/predicted_exponent"].item() == pytest.approx(slope, abs=1e-3)


def test_comparison_names_winner_with_ratio_and_interval(run):
    tree = run(schedule=["constant", "linear"], sigma=1, stop=20, trials=16, processes="sgd")
    constant, linear = tree.expected_risk.isel(t=-1).squeeze().values
    answer = sgdsweep.findings(tree).answers[0]
    assert answer.rows[0].texts["linear"] == "best"
    ratio, interval, exact = answer.rows[0].texts["constant"].split("\n")
    means = tree.risk.isel(t=-1).mean("trial").squeeze().values
    assert ratio == f"{means[0] / means[1]:.3g}×" and exact == f"exact {constant / linear:.3g}×"
    stored = tree["comparison"].dataset.sel(schedule="constant").squeeze()
    assert interval == f"{stored.risk_ratio_low:.3g}–{stored.risk_ratio_high:.3g}"
    assert "Each difference is significant" in str(answer)


def test_paired_test_has_nominal_false_positive_rate():
    draws = np.random.default_rng(0).lognormal(size=(2000, 2, 16))
    p_values = compute_p_value(draws, draws[:, ::-1]).min(axis=-1)
    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.015)


@pytest.mark.long
def test_table_command_filters_by_set(full_store, tmp_path):
    run_cli(
        "table", full_store, "--set", "d=32", "--set", "gamma=1.0", "--out", "a.csv", cwd=tmp_path
    )
    rows = (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()[1:]
    assert len(rows) == len(sgdsweep.table(full_store).query("d == 32 and gamma == 1"))
    assert "the nearest is 32" in run_cli("table", full_store, "--set", "d=33", cwd=tmp_path).stderr


def test_unstable_step_sizes_give_the_limit_table(run):
    tree = run(spectrum="isotropic", gamma=[0.5, 1, 4, 8], stop=100, processes="sgd")
    (row,) = sgdsweep.findings(tree).answers[0].rows
    assert list(row.texts.values()) == ["2", f"{2 * 16 / 18:.4g}", "4"]
