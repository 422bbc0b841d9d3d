"""`test_spectrum` and `preconditioner`, against literal computations on w itself."""

import pickle

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize, minimize_scalar

import sgdsweep
from helpers import make_sweep, predict, simulate
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.bases import RandomBasis
from sgdsweep.simulate.packing import draw_signals

# Twelve equal eigenvalues whose test eigenvalues differ, and a null space on which they do too.
VALUES = np.array([2.0, *[1.0] * 12, 0.3, 0.0, 0.0])
D, SIGMA, BATCH, STEPS = VALUES.size, 0.3, 2, np.array([0, 1, 5, 20, 40])
ATOMS = {"kind": "atoms", "values": [0.1, 0.5, 1.5, 3.0], "weights": [6, 7, 2, 1], "reverse": True}
TEST_VALUES = np.repeat(ATOMS["values"], ATOMS["weights"])
SIGNAL = np.array([0.9, *[0.3] * 12, -0.5, 0.4, -0.2])
KEYS = {
    "spectrum": {"kind": "array", "values": VALUES},
    "signal": {"kind": "array", "values": SIGNAL},
    "test_spectrum": ATOMS,
    "preconditioner": {"kind": "power", "power": 1.5, "damping": 0.1},
    "learning_rate": 0.05,
    "processes": "sgd",
    "observables": ["distance", "gradient_norm"],
    "clock": "step",
    "times": STEPS,
    "d": D,
    "sigma": SIGMA,
    "batch": BATCH,
}
FACTORS = (VALUES + 0.1) ** -1.5
IDENTITY = np.eye(D)
AVERAGE = {"kind": "ema", "decay": 0.8}


def get_observable_weights(values, test_values):
    return {
        "risk": test_values / 2,
        "source_risk": values / 2,
        "distance": np.ones(values.size),
        "gradient_norm": values**2,
    }


def run_recursion(values, factors, signal, etas, momentum=0.0, weight_decay=0.0, decay=0.0):
    """Return E (w̄ − w*)² as (update, coordinate), from the moments of (w, p, w̄, 1)."""
    moments, one = np.zeros((values.size, 4, 4)), np.ones(values.size)
    moments[:, 3, 3] = 1
    error, mean_error = (np.stack([one * a, 0 * one, one * b, -signal], 1) for a, b in np.eye(2))
    squares = [signal**2]
    for eta in etas:
        own = values * np.einsum("ia,iab,ib->i", error, moments, error)
        variance = factors**2 * values * (own.sum() + SIGMA**2 + own) / BATCH
        velocity = (factors * values)[:, None] * error + [weight_decay, momentum, 0, 0]
        w = np.eye(4)[0] - eta * velocity
        rows = [w, velocity, (1 - decay) * w + decay * np.eye(4)[2], 0 * w + np.eye(4)[3]]
        matrix, noise = np.stack(rows, 1), np.array([-eta, 1, -eta * (1 - decay), 0])
        moments = matrix @ moments @ matrix.swapaxes(1, 2)
        moments += variance[:, None, None] * np.outer(noise, noise)
        squares.append(np.einsum("ia,iab,ib->i", mean_error, moments, mean_error))
    return np.array(squares)


def assert_exact_means(predicted, squares, values, test_values):
    for name, weights in get_observable_weights(values, test_values).items():
        np.testing.assert_allclose(predicted[f"expected_{name}"], squares @ weights, rtol=1e-6)


@pytest.mark.parametrize(
    "method", [{}, {"momentum": 0.7}, {"weight_decay": 0.4}, {"momentum": 0.5, "decay": 0.8}]
)
def test_exact_mean_matches_literal_recursion(method):
    keys = {key: value for key, value in method.items() if key != "decay"}
    predicted = predict(**KEYS | keys | ({"average": AVERAGE} if "decay" in method else {}))
    squares = run_recursion(VALUES, FACTORS, SIGNAL, [0.05] * 3000, **method)
    assert_exact_means(predicted, squares[STEPS], VALUES, TEST_VALUES)
    assert predicted.expected_floor == pytest.approx(squares[-1] @ TEST_VALUES / 2, rel=1e-6)
    assert np.isnan(predicted.predicted_std).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("alpha", "power", "damping", "momentum", "schedule"),
    [
        (1.0, 0.0, 0.0, 0.0, "constant"),
        (0.0, 0.5, 0.0, 0.0, "constant"),  # one eigenvalue, with 600 test eigenvalues
        (1.5, 1.0, 0.0, 0.0, "constant"),  # every λP is 1
        (1.5, 1.0, 1e-13, 0.0, "constant"),  # they differ by little more than rounding
        (2.0, 2.0, 0.01, 0.0, "constant"),  # λP is not monotone
        (1.0, 0.5, 0.0, 0.0, "linear"),
        (1.0, 1.2, 0.0, 0.9, "constant"),
    ],
)
def test_quadrature_carries_the_weights(alpha, power, damping, momentum, schedule):
    ranks, steps = np.arange(1.0, 601), np.array([0, 3, 100, 1500])
    values, test_values, signal = ranks**-alpha, ranks[::-1] ** -2, ranks**-0.4
    factors = (values + damping) ** -power
    eta = (1 - momentum) / (factors @ values)
    keys = {
        "spectrum": {"kind": "power_law", "alpha": alpha},
        "signal": {"kind": "power_law", "beta": 0.4},
        "test_spectrum": {"kind": "power_law", "alpha": 2, "reverse": True},
        "preconditioner": {"kind": "power", "power": power, "damping": damping},
    }
    keys |= {"d": 600, "times": steps, "learning_rate": eta, "momentum": momentum}
    predicted = predict(**KEYS | keys, schedule=schedule)
    etas = eta * (1 - np.arange(1500) / 1500 * (schedule == "linear"))
    squares = run_recursion(values, factors, signal, etas, momentum)
    assert_exact_means(predicted, squares[steps], values, test_values)


def test_crossings_and_flow_refer_to_the_test_risk():
    risks = run_recursion(VALUES, FACTORS, SIGNAL, [0.05] * 40) @ TEST_VALUES / 2
    target = (risks[17] + risks[18]) / 2
    predicted = predict(**KEYS, targets=target)
    assert predicted.expected_steps == np.argmax(risks <= target) == 18
    flow = np.exp(-2 * 0.05 * np.outer(STEPS, VALUES * FACTORS)) * SIGNAL**2 @ TEST_VALUES / 2
    np.testing.assert_allclose(predicted.gradient_flow, flow, rtol=1e-9)
    late = predict(**KEYS | {"times": [0, 10**4]})
    assert late.volterra[-1] == pytest.approx(late.noise_floor.item(), rel=1e-9)


def test_stability_limit_is_that_of_the_literal_recursion():
    gamma_max = predict(**KEYS).gamma_max.item()
    curvatures = (VALUES * FACTORS)[VALUES > 0] * gamma_max / D
    matrix = (
        np.diag((1 - curvatures) ** 2 + curvatures**2 / BATCH) + curvatures[:, None] ** 2 / BATCH
    )
    assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(1, abs=1e-10)
    keys = {key: value for key, value in KEYS.items() if key != "learning_rate"}
    assert predict(**keys, stability_fraction=0.5).gamma == pytest.approx(gamma_max / 2)


@pytest.mark.long
def test_tuning_and_optimal_schedule_minimise_the_test_risk():
    def compute_final_risk(etas):
        return run_recursion(VALUES, FACTORS, SIGNAL, etas)[-1] @ TEST_VALUES / 2

    keys = {key: value for key, value in KEYS.items() if key != "learning_rate"}
    tuned = predict(**keys | {"times": [0, 12]}, tuned_fraction=1, schedule=["constant", "optimal"])
    constant, optimal = tuned.expected_risk[:, -1].values
    limit = tuned.gamma_max.item() / D
    best = minimize_scalar(lambda eta: compute_final_risk([eta] * 12), bounds=(0, limit))
    assert constant == pytest.approx(best.fun, rel=1e-4)
    free = minimize(compute_final_risk, [best.x] * 12, bounds=[(0, limit)] * 12)
    assert free.fun * (1 - 1e-6) <= optimal <= free.fun + 0.1 * (constant - free.fun)


def test_levels_stay_few_and_report_their_error():
    keys = {"test_spectrum": ATOMS, "preconditioner": "power", "processes": "sgd"}
    spectrum = {"kind": "atoms", "values": [1.0, 0.25]}
    cells = Cells(make_sweep(spectrum=spectrum, d=16 * 10**7, **keys))
    assert (cells.get_problem(0).levels.counts / 10**7).tolist() == [6, 2, 5, 2, 1]
    assert pickle.loads(pickle.dumps(cells)).sweep.axes == cells.sweep.axes

    keys |= {"test_spectrum": {"kind": "ramp", "reverse": True}, "d": 2000}
    keys |= {"preconditioner": {"kind": "power", "power": 0.5}}
    spectrum = {"kind": "power_law", "alpha": 1.0}
    binned_keys = keys | {"spectrum": spectrum | {"levels": 40}}
    assert Cells(make_sweep(**binned_keys)).get_problem(0).levels.values.size <= 80
    exact, binned = predict(spectrum=spectrum, **keys), predict(**binned_keys)
    gap = abs(binned.expected_risk / exact.expected_risk - 1).max().item()
    assert binned.binning_error == pytest.approx(gap, rel=1e-5)
    assert 0 < gap < 0.01


def run_literal_loop(trial_count, rows=None, labels=None, rotation=IDENTITY, **method):
    """Return w̄ − w* in the eigenbasis as (trial, time, coordinate). Without `rows`, x is fresh."""
    random = np.random.default_rng(0)
    w = p = average = second = np.zeros((trial_count, D))
    errors, decay = [average - SIGNAL], 0.8 * ("average" in method)
    for k in range(1, STEPS[-1] + 1):
        if rows is None:
            x = random.standard_normal((trial_count, BATCH, D)) * np.sqrt(VALUES)
            y = x @ SIGNAL + SIGMA * random.standard_normal((trial_count, BATCH))
        else:
            indices = random.integers(len(rows), size=(trial_count, BATCH))
            x, y = rows[indices], labels[indices]
        residuals = np.einsum("tbi,ti->tb", x, w) - y
        slopes = residuals.clip(-0.5, 0.5) if "loss" in method else residuals
        g = np.einsum("tb,tbi->ti", slopes, x) / BATCH
        g *= np.minimum(1, method.get("clip", np.inf) / np.linalg.norm(g, axis=1, keepdims=True))
        g, weight_decay = g * FACTORS, method.get("weight_decay", 0.0)
        if method.get("optimizer") == ADAM:
            g = g @ rotation.T
            p, second = 0.9 * p + 0.1 * g, 0.999 * second + 0.001 * g**2
            direction = p / (1 - 0.9**k) / (np.sqrt(second / (1 - 0.999**k)) + ADAM["eps"])
            w = w - 0.05 * (direction @ rotation + weight_decay * w)
        elif method.get("optimizer") == "adagrad_norm":
            second = second + np.sum(g**2, axis=1, keepdims=True)
            w = w - 0.05 * g / np.sqrt(1 + second)
        else:
            p = method.get("momentum", 0.0) * p + g + weight_decay * w
            w = w - 0.05 * p
        average = decay * average + (1 - decay) * w
        errors.append(average - SIGNAL)
    return np.stack(errors, 1)[:, STEPS]


def assert_same_law(trials, errors):
    for name, weights in get_observable_weights(VALUES, TEST_VALUES).items():
        if name in trials:
            expected = errors**2 @ weights
            np.testing.assert_allclose(trials[name][:, 0], expected[0, 0], rtol=1e-9)
            assert stats.ks_2samp(trials[name][:, 2:], expected[:, 2:]).pvalue.min() > 1e-4, name


def assert_means_agree(trials, predicted):
    for name in "risk", "source_risk", "distance":
        errors = trials[name].mean(axis=0) - predicted[f"expected_{name}"].values
        assert (abs(errors) < 4 * stats.sem(trials[name]) + 1e-12).all()


ADAM = {"kind": "adam", "eps": 1.0}  # a large eps, so that the preconditioner does not cancel


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "method"),
    [
        ("numba", {}),
        ("numba", {"momentum": 0.6}),
        ("numba", {"momentum": 0.5, "weight_decay": 0.4, "average": AVERAGE}),
        ("numba", {"clip": 1.0}),
        ("numba", {"clip": 1.0, "momentum": 0.5, "weight_decay": 0.4}),
        ("numba", {"optimizer": ADAM, "weight_decay": 0.4, "average": AVERAGE}),
        ("numba", {"optimizer": "adagrad_norm", "clip": 2.0}),
        ("jax", {"clip": 1.0, "momentum": 0.5, "weight_decay": 0.4, "average": AVERAGE}),
        ("auto", {"optimizer": ADAM, "basis": "random"}),
    ],
)
def test_trials_match_literal_loop(engine, method):
    trials = simulate(**KEYS | method, engine=engine, trials=1000)
    problem = Cells(make_sweep(**KEYS)).get_problem(0)
    rotation = RandomBasis().build_rotation(problem, 0) if "basis" in method else IDENTITY
    assert_same_law(trials, run_literal_loop(4000, rotation=rotation, **method))


@pytest.mark.long
@pytest.mark.parametrize("method", [{"momentum": 0.5, "average": AVERAGE}, {"optimizer": ADAM}])
def test_snapshots_give_the_risk_that_the_kernel_sums(method):
    """`overlap` makes the evaluator take every observable from copies of the error."""
    trials = simulate(**KEYS | method | {"observables": ["overlap"]}, trials=1000)
    assert_same_law(trials, run_literal_loop(4000, **method))


@pytest.mark.long
def test_shift_in_a_dense_basis_matches_literal_loop(monkeypatch):
    keys = KEYS | {"optimizer": ADAM, "basis": "random", "preconditioner": "none"}
    rotation = RandomBasis().build_rotation(Cells(make_sweep(**KEYS)).get_problem(0), 0)
    monkeypatch.setitem(globals(), "FACTORS", 1.0)
    errors = run_literal_loop(4000, rotation=rotation, optimizer=ADAM)
    assert_same_law(simulate(**keys, engine="numba", trials=1000), errors)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["numba", "jax"])
def test_risk_of_another_loss_is_taken_on_the_test_distribution(engine):
    keys = KEYS | {"loss": {"kind": "huber", "delta": 0.5}, "observables": "distance"}
    trials = simulate(**keys, engine=engine, trials=500)
    errors, points = (
        run_literal_loop(500, loss="huber"),
        stats.norm.ppf((np.arange(4000) + 0.5) / 4000),
    )

    def compute_mean_loss(variances):
        residuals = abs(np.sqrt(variances + SIGMA**2)[..., None] * points)
        return np.where(residuals < 0.5, residuals**2 / 2, 0.5 * residuals - 0.125).mean(axis=-1)

    for name, values in ("risk", TEST_VALUES), ("source_risk", VALUES):
        expected = compute_mean_loss(errors**2 @ values) - compute_mean_loss(np.zeros(1))
        np.testing.assert_allclose(trials[name][:, 0], expected[0, 0], rtol=1e-3)
        assert stats.ks_2samp(trials[name][:, 2:], expected[:, 2:]).pvalue.min() > 1e-4


@pytest.mark.long
@pytest.mark.parametrize(("engine", "samples"), [("numba", 9), ("numba", 40), ("jax", 9)])
def test_training_set_matches_literal_loop(engine, samples):
    keys = KEYS | {"samples": samples, "weight_decay": 0.2, "processes": ["sgd", "gd"]}
    data = Cells(make_sweep(**keys | {"preconditioner": "none"})).get_problem(0).data
    factor = data.training_set.eigenvalues[:, None] * data.training_set.mixing.T
    rows = np.pad(data.rows @ factor / np.sqrt(VALUES[:-2]), [(0, 0), (0, 2)])  # the samples x
    labels = rows @ SIGNAL + data.label_noise
    errors = run_literal_loop(4000, rows, labels, weight_decay=0.2)
    assert_same_law(simulate(**keys, engine=engine, trials=1000), errors)
    iterates = [np.zeros(D)]
    for _ in range(STEPS[-1]):
        w = iterates[-1]
        iterates.append(w - 0.05 * (FACTORS * ((rows @ w - labels) @ rows) / samples + 0.2 * w))
    squares = (np.array(iterates)[STEPS] - SIGNAL) ** 2
    assert_exact_means(predict(**keys).sel(process="gd"), squares, VALUES, TEST_VALUES)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["numba", "jax"])
def test_random_signal_has_its_own_risk_in_the_null_space(engine):
    keys = KEYS | {"signal": "random", "engine": engine, "trials": 5, "times": np.arange(41)}
    signals = draw_signals(Cells(make_sweep(**keys)).get_problem(0), 0, range(5))
    decays = (1 - 0.05 * VALUES * FACTORS) ** (2 * np.arange(41)[:, None])
    expected = (signals[:, None] ** 2 * decays) @ TEST_VALUES / 2
    target = np.median(expected[:, 15]) * 1.001
    trials = simulate("gd", **keys | {"processes": "gd"}, targets=target)
    np.testing.assert_allclose(trials["risk"], expected, rtol=1e-9)
    is_reached = expected <= target
    passages = np.where(is_reached.any(axis=1), is_reached.argmax(axis=1), np.inf)
    np.testing.assert_array_equal(trials["steps_to_target"][:, 0], passages)


@pytest.mark.long
def test_random_start_and_resampled_rows_agree_with_their_predictions():
    keys = KEYS | {"spectrum": "ramp", "init": {"kind": "random", "norm": 2.0, "overlap": 0.3}}
    assert_means_agree(simulate(**keys, trials=4000), predict(**keys))
    # On a table's rows, a preconditioner has the limit of a table that was scaled by hand.
    table = np.random.default_rng(0).standard_t(5, (200, 4)) * [3, 2, 1, 0.5]
    table -= table.mean(axis=0)
    values, vectors = np.linalg.eigh(table.T @ table / 200)
    keys = {"d": 4, "features": "resample", "processes": "sgd"}
    scaled = predict(spectrum={"kind": "dataset", "data": table @ vectors / values**0.75}, **keys)
    keys["preconditioner"] = {"kind": "power", "power": 1.5}
    limit = predict(spectrum={"kind": "dataset", "data": table}, **keys).gamma_max
    assert limit == pytest.approx(scaled.gamma_max.item(), rel=1e-6)


@pytest.mark.long
def test_linear_optimizer_on_explicit_samples_matches_its_exact_mean():
    keys = KEYS | {"features": "rademacher", "momentum": 0.5, "weight_decay": 0.4}
    predicted = predict(**keys)
    for observables in ["distance"], ["distance", "overlap"]:  # sums, and then snapshots
        trials = simulate(**keys | {"observables": observables}, trials=4000)
        assert_means_agree(trials, predicted)


@pytest.mark.long
def test_multi_output_keeps_its_exact_mean():
    teacher = np.random.default_rng(0).standard_normal((D, 2)) / 2
    keys = KEYS | {"model": {"kind": "multi_output", "outputs": 2}, "momentum": 0.5}
    keys["signal"] = {"kind": "array", "values": teacher}
    squares = sum(run_recursion(VALUES, FACTORS, column, [0.05] * 40, 0.5) for column in teacher.T)
    predicted = predict(**keys)
    assert_exact_means(predicted, squares[STEPS], VALUES, TEST_VALUES)
    assert_means_agree(simulate(**keys, trials=1000), predicted)


@pytest.mark.long
def test_network_has_the_risk_of_its_weights_on_test_samples():
    random = np.random.default_rng(0)
    teacher, start = random.standard_normal((2, D, 2)) / 3
    keys = KEYS | {"model": {"kind": "two_layer", "width": 2, "activation": "relu"}}
    keys |= {"signal": {"kind": "array", "values": teacher}, "observables": "weights"}
    trials = simulate(**keys, init={"kind": "array", "values": start}, trials=1)
    normals, weights = random.standard_normal((200_000, D)), trials["weights"][0, -1]
    for name, values in ("risk", TEST_VALUES), ("source_risk", VALUES):
        x = normals * np.sqrt(values)
        losses = ((x @ weights).clip(0) - (x @ teacher).clip(0)).sum(axis=1) ** 2 / 2
        assert trials[name][0, -1] == pytest.approx(losses.mean(), abs=4 * stats.sem(losses))


@pytest.mark.parametrize("axis", ["test_spectrum", "preconditioner"])
def test_mean_field_is_withheld(axis):
    predicted = predict(optimizer="adam", processes="sgd", **{axis: KEYS[axis]})
    assert np.isnan(predicted.predicted_risk).all()
    assert (
        predicted.prediction.flag_meanings.split()[predicted.prediction.item()]
        == "none_unknown_parameter"
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"test_spectrum": "ramp", "embedding": "truncated"}, "'ramp' cannot go with embedding"),
        ({"test_spectrum": "ramp", "spectrum": "isotropic", "d": 10**8}, "'ramp' allows d up to"),
        ({"test_spectrum": {"kind": "ramp", "levels": 4}}, "levels of grid.spectrum"),
        ({"test_spectrum": {"kind": "dataset"}}, "unknown kind 'dataset'"),
        ({"test_spectrum": {"kind": "atoms", "values": [1e60]}}, "test_spectrum .* at d = 16"),
        ({"observables": "source_risk"}, "without a test_spectrum"),
        (
            {"preconditioner": {"kind": "power", "power": 4}, "spectrum": [1.0, 1e-30], "d": 2},
            "moves the eigenvalues out",
        ),
        (
            {"preconditioner": "power", "optimizer": "adam", "basis": "random", "engine": "numba"},
            "needs a diagonal covariance",
        ),
    ],
)
def test_unusable_combination_is_refused_by_name(run, keys, message):
    with pytest.raises(sgdsweep.InputError, match=message):
        run(**keys)
