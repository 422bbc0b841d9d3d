"""Reductions of real runs, the shipped sweeps among them."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.stats import ttest_1samp

from sgdsweep import reduce


@pytest.mark.long
def test_band_width_scales_as_inverse_sqrt_d(shipped):
    assert_allclose(shipped("volterra")["concentration"].band_width_exponent, -0.5, atol=0.05)


@pytest.mark.long
def test_isotropic_band_width_scales_as_inverse_sqrt_d(run):
    tree = run(
        spectrum="isotropic", d=[100, 1000, 10_000, 100_000], gamma=1, trials=40, stop=8, points=101
    )
    assert_allclose(tree["concentration"].band_width_exponent, -0.5, atol=0.05)


@pytest.mark.long
def test_saturation_curve_matches_prediction(shipped):
    result = shipped("saturation")["saturation"].dataset.squeeze()
    for batch, steps in {4: 4230, 64: 265, 512: 34, 8192: 26}.items():
        assert result.steps.sel(batch=batch) == pytest.approx(steps, rel=0.05, abs=1)
    assert result.gd_steps[-1] == 26
    assert result.batch_critical_predicted == pytest.approx(770, rel=0.02)


@pytest.mark.long
def test_power_law_exponent_matches_prediction(shipped):
    result = shipped("power_law")["scaling"].dataset.sel(d=10**6).squeeze()
    assert result.predicted_exponent == pytest.approx(-2 / 3, abs=0.005)
    assert result.exponent_low < -2 / 3 < result.exponent_high < result.exponent_low + 0.1


def test_floors_and_rates_match_predictions(run):
    keys = {"spectrum": "isotropic", "d": 2000, "trials": 32, "points": 101, "processes": ["sgd"]}
    tree = run(gamma=[0.01, 1.0, 2.2, 4], sigma=[0, 0.1], stop=30, **keys)
    result, root = tree["stability"].dataset.squeeze(), tree.dataset.squeeze()
    assert result.unstable.sel(sigma=0).values.tolist() == [False, False, True, True]
    assert result.diverged.sel(sigma=0).values.tolist() == [0, 0, 0, 1]
    settled = {"gamma": 1.0, "sigma": 0.1}
    assert result.floor_measured.sel(settled) == pytest.approx(
        root.exact_floor.sel(settled).item(), rel=0.02
    )
    assert result.floor_measured.notnull().sum() == 1
    assert_allclose(result.decay_rate_fit.sel(gamma=[1, 2.2], sigma=0), [1, -0.44], rtol=0.05)
    assert result.decay_rate_fit.sel(gamma=0.01).isnull().all()  # too short to show it


def passes_check(result):
    chances = result.mean_p_value
    return chances.min() * chances.count() > 1e-3


@pytest.mark.long
def test_check_passes_with_heavy_tails_and_many_cells(run):
    tree = run(
        trials=16,
        processes=["sgd", "homogenized", "diffusion", "gd"],
        spectrum=["isotropic", {"kind": "power_law", "alpha": 2}],
        d=[2, 7, 40],
        batch=[1, 64],
        stability_fraction=[0.01, 0.3, 0.7, 0.99, 1.2],
        sigma=[0, 0.1],
        momentum=[0, 0.8],
        features=["gaussian", "rademacher", {"kind": "student_t", "df": 3e1}],
        stop=400,
        clock="step",
        spacing="log",
        start=1,
        points=30,
    )
    result = tree["check"]
    assert passes_check(result)
    assert result.mean_p_value.count() > 1500
    beyond = result.mean_p_value.sel(stability_fraction=1.2)
    assert beyond.sel(process="sgd").isnull().all()
    assert beyond.sel(process="gd", batch=1, d=40, spectrum="isotropic").notnull().all()


def test_p_value_has_bonferroni_correction():
    risk = 1 + 0.1 * np.random.default_rng(0).normal(size=(20, 7))
    data = xr.Dataset({"risk": (("trial", "t"), risk), "step": ("t", 10 * np.arange(1, 8))})
    data = data.assign(expected_risk=1.05 + 0 * data.step, predicted_std=0.01 + 0 * data.step)
    result = reduce.check(data.assign(last_update=70, batch=1, expected_unstable=False))
    assert result.mean_p_value == pytest.approx(7 * ttest_1samp(risk, 1.05).pvalue.min())


def test_check_detects_injected_errors(run):
    data = run(trials=64, d=200, gamma=[1.0, 1.05], processes=["sgd"], stop=4).to_dataset().load()
    assert passes_check(reduce.check(data))
    wrong_step = data.assign(risk=data.risk.roll(gamma=1))
    assert not passes_check(reduce.check(wrong_step))
    assert not passes_check(
        reduce.check(data.assign(risk=data.risk + 0.1**2 / 2))
    )  # the loss, not the risk
    assert not passes_check(reduce.check(data.assign(risk=data.risk.where(data.trial > 0, np.inf))))


def test_each_process_has_its_own_limit(run):
    tree = run(d=200, gamma=20, processes=["sgd", "homogenized", "gd"], stop=2).dataset.squeeze()
    values = np.arange(1, 201) / 200

    def compute_feedback_excess(gamma, kappa):
        h = gamma / 200 * values
        return np.sum(h / (2 - (1 + kappa) * h)) - 1

    expected = [brentq(compute_feedback_excess, 1, 10, kappa, xtol=1e-13) for kappa in (1, 0)]
    assert_allclose(tree.process_gamma_max, [*expected, 400], 1e-9)
    assert reduce.stability(tree).unstable.values.tolist() == [True, True, False]
    assert reduce.check(tree).mean_p_value.notnull().values.tolist() == [False, False, True]


@pytest.mark.long
def test_the_measured_and_the_predicted_knee_agree_on_noisy_trials(run):
    keys = {
        "spectrum": {"kind": "power_law", "alpha": 2},
        "signal": {"kind": "power_law", "beta": 0.5},
    }
    keys |= {"d": 100, "sigma": 0.3, "batch": [1, 4, 16, 64, 256, 1024], "targets": [3e-3]}
    keys |= {"stability_fraction": np.geomspace(4e-3, 0.9, 8), "clock": "step", "stop": 6000}
    coarse, fine = (
        run(f"{points}.zarr", trials=200, processes=["sgd"], points=points, **keys)["saturation"]
        for points in (2, 50)
    )
    assert (
        coarse.batch_critical_fit_low
        < coarse.batch_critical_predicted
        < coarse.batch_critical_fit_high
    )
    assert coarse.batch_critical_fit == pytest.approx(
        coarse.batch_critical_predicted.item(), rel=0.2
    )
    for name, values in coarse.data_vars.items():
        assert values.variable.equals(fine[name].variable), name


def test_oscillating_risk_does_not_count_as_settled(run):
    keys = {"spectrum": "isotropic", "d": 100, "batch": [10**3, 10**4, 10**5], "sigma": 0}
    keys |= {"momentum": 0.9, "learning_rate": 0.1, "clock": "step", "stop": 200, "points": 201}
    tree = run(targets=[1e-2], processes=["sgd", "gd"], **keys)
    result = tree["saturation"].dataset.sel(batch=10**5).squeeze()
    mean = tree.risk.sel(batch=10**5).mean("trial").squeeze()
    settled = (mean.t.where(mean > 1e-2).max("t") + 1).values
    assert result.steps.values.tolist() == [5, 5]
    assert result.settled_steps.values.tolist() == settled.tolist() == [32, 32]
    assert result.predicted_settled_steps.values.tolist() == [32, 32]


def test_no_power_is_fitted_to_an_exponential_or_a_divergence(run):
    keys = {"spectrum": "isotropic", "d": 100, "sigma": 0, "stop": 200, "spacing": "log"}
    result = run(gamma=[1, 2.2], processes=["sgd"], points=41, **keys)["scaling"].dataset.squeeze()
    for name in "exponent", "predicted_exponent":
        assert result[name].isnull().all()
        reasons = result[f"{name}_reason"]
        assert [reasons.flag_meanings.split()[i] for i in reasons.values] == [
            "not_a_power_law",
            "diverged",
        ]


def split_into_sweeps(data, size):
    """Each `size` trials as a sweep of their own, along a new dimension."""
    trials = data.drop_vars("trial").coarsen(trial=size).construct(trial=("sweep", "trial"))
    return trials.assign_attrs(data.attrs)


def test_a_floor_has_an_interval_only_where_it_covers(run):
    keys = {"spectrum": {"kind": "power_law", "alpha": 2}, "d": 10, "stop": 400, "points": 21}
    tree = run(stability_fraction=[0.2, 0.95], processes=["sgd"], trials=4000, **keys)
    result = reduce.stability(split_into_sweeps(tree.to_dataset().load(), 20)).squeeze()
    covered = (result.floor_measured_low < result.floor_predicted) & (
        result.floor_predicted < result.floor_measured_high
    )
    assert 0.91 < covered.sel(stability_fraction=0.2).mean() < 0.99
    assert result.floor_measured_low.sel(stability_fraction=0.95).isnull().all()


@pytest.mark.long
def test_updates_to_a_target_have_an_interval_only_where_it_covers(run):
    """Near the limit of a large batch, the tails are heavy on the way and light at the end."""
    keys = {"spectrum": {"kind": "power_law", "alpha": 2}, "d": 30, "batch": [16, 32, 64]}
    keys |= {"signal": {"kind": "power_law", "beta": 0.5}, "sigma": 0, "stop": 30, "points": 2}
    tree = run(stability_fraction=[0.5, 0.95], processes=["sgd"], trials=1600, targets=0.02, **keys)
    result = (
        reduce.saturation(split_into_sweeps(tree.to_dataset().load(), 8)).sel(batch=64).squeeze()
    )
    low, high, true = (
        result.settled_steps_low,
        result.settled_steps_high,
        result.predicted_settled_steps,
    )
    assert ((low <= true) & (true <= high)).sel(stability_fraction=0.5).mean() > 0.93
    assert low.sel(stability_fraction=0.95).isnull().all()


@pytest.mark.long
def test_check_has_no_false_alarms_under_momentum(run):
    keys = {"spectrum": "isotropic", "d": 8, "momentum": 0.5, "sigma": 0, "stop": 200, "points": 5}
    data = run(stability_fraction=0.9, trials=8000, **keys).to_dataset().load()
    assert (
        reduce.check(split_into_sweeps(data, 40)).mean_p_value.isnull().all()
    )  # too skewed to test


@pytest.mark.long
def test_check_skips_only_the_first_updates(run):
    keys = {"spectrum": {"kind": "power_law", "alpha": 1.6}, "d": 64, "sigma": 0, "points": 16}
    keys |= {"signal": {"kind": "power_law", "beta": 0.2}, "processes": ["sgd"]}
    keys |= {"optimizer": {"kind": "dana", "decay": 0.625}, "stability_fraction": 0.3}
    data = run(trials=24_000, clock="step", stop=300, spacing="log", start=1, **keys)
    data = data.to_dataset().load()
    assert not (reduce.check(split_into_sweeps(data, 8)).mean_p_value < 1e-3).any()
    assert reduce.check(split_into_sweeps(data, 48)).mean_p_value.notnull().mean() > 0.9


@pytest.mark.long
def test_reductions_of_many_targets_or_trials_take_little_memory(run):
    keys = {"spectrum": "isotropic", "processes": ["sgd"], "points": 2, "clock": "step"}
    wide = run(
        targets=np.geomspace(0.01, 0.4, 100),
        batch=range(1, 11),
        gamma=np.arange(1, 21) / 20,
        **keys,
    )
    deep = run("deep.zarr", trials=100_000, d=[2, 4, 8], **keys)
    for reduction, tree in (reduce.saturation, wide), (reduce.concentration, deep):
        data = tree.to_dataset().load()
        tracemalloc.start()
        reduction(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5 * data.nbytes + 50e6
