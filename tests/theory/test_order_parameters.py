"""The order-parameter solver, against published values and literal loops."""

import jax
import numpy as np
import pytest

from network_oracle import THREE_CLASSES, XOR, build_model, create_setting, run_literal_loop
from sgdsweep.theory.order_parameters.chebyshev import Evaluation, Recursion, solve_recursion
from sgdsweep.theory.order_parameters.curves import group_rows, solve_order_parameters
from sgdsweep.theory.order_parameters.stability import compute_solution_limit
from sgdsweep_jax import observables
from sgdsweep_jax.dynamics import TrialValues
from sgdsweep_jax.order_parameters import build_start
from sgdsweep_jax.problem import Parameters, Problem

OVERLAPS = {
    "teacher": observables.compute_teacher_overlap,
    "student": observables.compute_student_overlap,
}


def test_stiff_recursion_matches_plain_iteration():
    rates, call_count = np.geomspace(1e-5, 0.9, 30), 0

    def evaluate(state, coefficients):
        nonlocal call_count
        call_count += 1
        increment = coefficients[0] * rates * (0.1 * np.tanh(state.mean()) - state)
        return Evaluation(increment, np.full(state.size, state.mean()), state.mean())

    def compute_coefficients(updates):
        return np.where(updates < 30_000, 1 - updates / 40_000, 0.05)[:, None]

    recursion, updates = (
        Recursion(evaluate, compute_coefficients, [30_000]),
        [1, 2, 50, 3000, 50_000],
    )
    actual = {k: value for k, _, value in solve_recursion(recursion, np.ones(30), updates)}
    assert call_count < 5000
    state = np.ones(30)
    for update, coefficients in enumerate(compute_coefficients(np.arange(50_000.0)), 1):
        state = state + evaluate(state, coefficients).increment
        if update in updates:
            assert actual[update] == pytest.approx(state.mean(), rel=1e-3 if update > 2 else 1e-14)


def create_start(setting, d=None, bins_per_decade=16):
    """`d` overrides the count of a single level."""
    model, parameters = build_model(setting)
    groups = group_rows(setting.eigenvalues, bins_per_decade)
    start = build_start(
        model, setting.eigenvalues, groups, TrialValues(setting.teacher, parameters)
    )
    counts = np.array([d], float) if d else start.spectrum.counts
    return start._replace(spectrum=start.spectrum._replace(counts=counts))


def solve_setting(setting, updates, step_size, batch_size=1, d=None, bins_per_decade=16, **options):
    """`step_size` and `batch_size` may be functions of k."""
    start = create_start(setting, d, bins_per_decade)

    def compute_coefficients(k):
        values = [each(k) if callable(each) else each for each in (step_size, batch_size)]
        return np.stack(np.broadcast_arrays(k, *values, setting.weight_decay)[1:], 1)

    curves = solve_order_parameters([start], compute_coefficients, updates, **options)
    return curves.risks[np.searchsorted(curves.updates, updates)], curves.observables


@pytest.mark.long
@pytest.mark.parametrize(
    ("activation", "width", "expected"),
    [("erf", 2, 0.0116108), ("erf", 3, 0.0202966), ("erf", 4, 0.0283773), ("relu", 2, 0.073613)],
)
def test_plateau_matches_published_risk(activation, width, expected):
    setting, d, gamma = create_setting(10, width, width, 0.0, activation=activation), 10**4, 1e-6
    if activation == "erf":  # its units become equal, but only like a power of the time
        setting = setting._replace(weights=setting.weights[:, [0] * width])
    risks, _ = solve_setting(setting, [int(100 * d / gamma)], gamma / d, d=d)
    assert risks[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("width", "limit"), [(2, 2.30683), (3, 1.62067), (4, 1.24939)])
def test_solution_loses_stability_at_published_step_size(width, limit):
    setting, d = create_setting(10, width, width, 1 - 1e-10), 10**6
    for factor in 1 - 1e-3, 1 + 1e-3:
        risks, _ = solve_setting(setting, [200 * d, 400 * d], factor * limit / d, d=d)
        assert (risks[1] > risks[0]) == (factor > 1)
    assert d * compute_limit(setting, 1, d) == pytest.approx(limit, rel=2e-5)


def compute_limit(setting, batch_size, d=None):
    with jax.enable_x64():
        return compute_solution_limit(
            create_start(setting._replace(weights=setting.teacher), d), batch_size
        )


@pytest.mark.long
@pytest.mark.parametrize("batch_size", [8, 10**6])
def test_limit_on_a_spectrum_separates_converging_curves(batch_size):
    setting = create_setting(40, 2, 2, 1 - 1e-10, np.repeat([2, 0.5, 0.2, 0], 10))
    limit = compute_limit(setting, batch_size)
    for factor in 0.99, 1.01:
        risks, _ = solve_setting(setting, [150, 300], factor * limit, batch_size)
        assert (risks[1] > risks[0]) == (factor > 1)


@pytest.mark.long
def test_noiseless_risk_keeps_its_rate_below_1e_13():
    setting, d = create_setting(10, 2, 2, 0.5), 10**5
    risks, _ = solve_setting(setting, [epochs * d for epochs in (200, 250, 300, 350)], 1 / d, d=d)
    assert risks[-1] < 1e-13
    rates = np.diff(np.log(risks))
    assert rates == pytest.approx(rates[-1], rel=1e-2)


def test_bins_keep_few_levels_and_the_null_space_exact():
    assert sorted(map(len, group_rows(np.array([1, 1.001, 1, 0, 0, 1])))) == [1, 2, 3]
    eigenvalues = np.append(np.arange(1, 10_001.0) ** -1.5, [0, 0])
    groups = group_rows(eigenvalues)
    assert len(groups) < 100
    assert sorted(np.concatenate(groups)) == list(range(10_002))
    assert all(eigenvalues[rows].max() <= 1.16 * eigenvalues[rows].min() for rows in groups)


RAMP = np.arange(1000, 0, -1) / 500
LITERAL_CASES = {
    "erf": (create_setting(1000, 2, 2, sigma=0.1), 0.8e-3, 1, 4000),
    "relu, trained readout, K > M": (
        create_setting(
            1000, 2, 3, 0.3, RAMP, activation="relu", train_readout=True, weight_decay=0.1
        ),
        lambda k: 2e-3 * (1 - k / 1500),
        lambda k: np.where(k < 500, 2, 4),
        1000,
    ),
    "hermite, unit norm": (
        create_setting(1000, 2, 2, activation="hermite2", unit_norm=True, sigma=0.5),
        6e-4,
        4,
        2000,
    ),
    "tanh, large batch": (create_setting(1000, 3, 2, 0.3, RAMP, activation="tanh"), 0.5, 400, 10),
    "softmax": (create_setting(1000, 3, 3, 0.0, RAMP, activation=None), 4e-3, 4, 1000),
    "softmax on a mixture": (
        create_setting(1000, 3, 3, 0.0, RAMP, activation=None, clusters=THREE_CLASSES),
        4e-3,
        2,
        1000,
    ),
    "relu on XOR": (
        create_setting(1000, 2, 4, activation="relu", clusters=XOR, train_readout=True),
        1e-3,
        2,
        2000,
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("case", LITERAL_CASES)
def test_curves_match_literal_loop_at_d_1000(case):
    setting, step_size, batch_size, update_count = LITERAL_CASES[case]
    indices = np.arange(update_count)
    schedules = [
        np.broadcast_to(each(indices) if callable(each) else each, update_count)
        for each in (step_size, batch_size)
    ]
    weights, readouts = run_literal_loop(setting, *schedules, trial_count=16)
    model, _ = build_model(setting)
    problem = Problem(setting.eigenvalues, setting.teacher)
    with jax.enable_x64():
        compute_risks = jax.jit(jax.vmap(lambda each: model.compute_risk(problem, each)))
        expected = np.asarray(
            compute_risks(Parameters(weights, readouts if setting.train_readout else None))
        )
    risks, overlaps = solve_setting(
        setting, [0, update_count], step_size, batch_size, kinks=[500], observables=OVERLAPS
    )
    assert risks[1] < 0.7 * risks[0]
    assert risks[1] == pytest.approx(expected.mean(), rel=0.03)
    whitened = setting.eigenvalues * weights.mT
    for name, other in ("teacher", setting.teacher), ("student", weights):
        assert overlaps[name][0, 1] == pytest.approx(np.mean(whitened @ other, 0), abs=0.03)


@pytest.mark.long
def test_finer_bins_and_steps_change_the_curve_little():
    setting = create_setting(1000, 2, 2, 0.3, np.arange(1, 1001.0) ** -1, sigma=0.01)
    updates = [100, 3000, 100_000]
    coarse, _ = solve_setting(setting, updates, 0.1)
    fine, _ = solve_setting(setting, updates, 0.1, bins_per_decade=80, tolerance=2e-4)
    assert coarse == pytest.approx(fine, rel=5e-3)


@pytest.mark.long
def test_diverged_curve_is_infinite():
    setting = create_setting(10, 2, 2, activation="relu")
    risks, overlaps = solve_setting(
        setting, [0, 10**6, 2 * 10**6], 8e-3, d=1000, observables=OVERLAPS
    )
    assert np.isfinite(risks).tolist() == [True, False, False]
    assert np.isinf(overlaps["student"][0, 1:]).all()
