"""Models with a weight matrix, against literal loops, and through the runner."""

import numpy as np
import pytest
from scipy import special, stats

import sgdsweep
from helpers import ROOT, assert_stores_equal, make_sweep, simulate
from sgdsweep import InputError

DIGITS = {"kind": "dataset", "path": str(ROOT / "data/digits.csv"), "target": -1}
MULTI_OUTPUT, SOFTMAX = {"kind": "multi_output", "outputs": 3}, {"kind": "softmax", "classes": 3}
D, EIGENVALUES = 8, np.arange(8, 0, -1) / 8
TEACHER = np.random.default_rng(0).standard_normal((D, 3))


def simulate_literal_muon(kind, batch_size, update_count, trial_count, learning_rate, sigma):
    """Return each trial's final ‖W − W*‖² under the polar factor, with momentum 0.5."""
    generator = np.random.default_rng(1)
    weights, momentum = np.zeros((2, trial_count, *TEACHER.shape))
    for _ in range(update_count):
        samples = np.sqrt(EIGENVALUES) * generator.standard_normal((trial_count, batch_size, D))
        fields, teacher_fields = samples @ weights, samples @ TEACHER
        noise = generator.standard_normal((2, *fields.shape))
        if kind == "softmax":
            labels = np.argmax(teacher_fields + generator.gumbel(size=fields.shape), axis=-1)
            slopes = special.softmax(fields, axis=-1) - np.eye(3)[labels]
        elif kind == "bilinear":
            inputs = noise[1] / np.arange(1, 4)
            outputs = np.sum((fields - teacher_fields) * inputs, -1, keepdims=True)
            slopes = (outputs - sigma * noise[0, ..., :1]) * inputs
        else:
            slopes = fields - teacher_fields - sigma * noise[0]
        momentum = 0.5 * momentum + samples.mT @ slopes
        left, values, right = np.linalg.svd(momentum, full_matrices=False)
        weights = weights - learning_rate * (left * (values > 1e-9)[:, None]) @ right
    return np.sum((weights - TEACHER) ** 2, axis=(1, 2))


@pytest.mark.long
@pytest.mark.parametrize(("kind", "batch"), [("multi_output", 9), ("softmax", 2), ("bilinear", 3)])
def test_muon_trials_match_literal_loop(kind, batch):
    model, keys = {"kind": kind}, {} if kind == "softmax" else {"sigma": 0.5}
    if kind == "bilinear":
        model["output_spectrum"] = {"kind": "power_law", "alpha": 2}
    muon = {"kind": "muon", "momentum": 0.5, "nesterov": False, "exact": True}
    keys |= {"signal": {"kind": "array", "values": TEACHER}, "clock": "step", "times": [20]}
    keys |= {"d": D, "batch": batch, "learning_rate": 0.2, "observables": ["distance"]}
    distances = simulate(trials=600, model=model, optimizer=muon, **keys)["distance"][:, -1]
    expected = simulate_literal_muon(kind, batch, 20, 2000, 0.2, 0.5)
    assert stats.ks_2samp(distances, expected).pvalue > 1e-3


@pytest.mark.long
@pytest.mark.parametrize("d", [3, 8])
def test_flat_teacher_is_orthonormal_and_noiseless_run_converges(d):
    model, keys = {"kind": "multi_output", "outputs": 5}, {"spectrum": "isotropic", "sigma": 0}
    keys |= {"d": d, "batch": 16, "learning_rate": 0.5, "stop": 40, "basis": "random"}
    risks = simulate(model=model, optimizer="adagrad_norm", trials=2, **keys)["risk"]
    np.testing.assert_allclose(risks[:, 0], 5 / 2)
    assert (risks[:, -1] < 1e-20 if d == 8 else risks[:, -1] < 1e-3).all()


@pytest.mark.long
def test_full_batches_on_several_targets_match_least_squares():
    generator = np.random.default_rng(2)
    features, test_features = generator.standard_normal((2, 40, 4)) * [1, 2, 3, 1] + 5
    table, test_table = (
        np.hstack([x, x[:, :2] @ [[1, 2], [0, 1]] + generator.standard_normal((40, 2))])
        for x in (features, test_features)
    )
    spectrum = {"kind": "dataset", "data": table, "test_data": test_table, "target": [4, 5]}
    keys = {"signal": "fitted", "samples": "all", "order": "reshuffle", "batch": 40, "stop": 200}
    curves = simulate(model="multi_output", spectrum=spectrum, d="all", gamma=0.3, **keys)
    design, test_design = (np.insert(x, 0, 1, axis=1) for x in (features, test_features))
    fit = np.linalg.lstsq(design, table[:, 4:])[0]
    for name, x, y in ("train_loss", design, table), ("risk", test_design, test_table):
        np.testing.assert_allclose(curves[name][:, -1], np.sum((x @ fit - y[:, 4:]) ** 2) / 80)


@pytest.mark.long
def test_full_batches_on_digits_match_literal_softmax_descent():
    table = np.loadtxt(DIGITS["path"], delimiter=",", skiprows=1)
    parts = table[:300], table[300:600]
    spectrum = {"kind": "dataset", "data": parts[0], "test_data": parts[1], "target": -1}
    keys = {"signal": "fitted", "samples": "all", "order": "reshuffle", "batch": 300}
    keys |= {"clock": "step", "times": [0, 30], "observables": ["error_rate"], "trials": 1}
    curves = simulate(model="softmax", spectrum=spectrum, d="all", learning_rate=0.02, **keys)
    (x, y), (test_x, test_y) = (
        (np.insert(part[:, :-1] - parts[0][:, :-1].mean(0), 0, 1, axis=1), part[:, -1].astype(int))
        for part in parts
    )
    weights = np.zeros((65, 10))
    for _ in range(30):
        weights -= 0.02 * x.T @ (special.softmax(x @ weights, axis=1) - np.eye(10)[y]) / 300
    logs = special.log_softmax(test_x @ weights, axis=1)
    expected = [np.log(10), -logs[np.arange(300), test_y].mean()]
    np.testing.assert_allclose(curves["risk"][0], expected, rtol=1e-8)
    np.testing.assert_allclose(curves["error_rate"][0], [0.9, np.mean(logs.argmax(1) != test_y)])


@pytest.mark.long
def test_synthetic_training_set_is_interpolated_and_has_its_noise():
    keys = {"model": MULTI_OUTPUT, "d": 200, "samples": 50, "batch": 10, "spectrum": "isotropic"}
    curves = simulate(**keys, sigma=3.0, gamma=5, stop=10, trials=1)
    assert curves["train_loss"][0, 0] == pytest.approx(3 * (1 + 9) / 2, rel=0.35)  # 3 deviations
    assert curves["train_loss"][0, -1] < 1e-9 < curves["risk"][0, -1]


@pytest.mark.long
def test_grown_store_equals_fresh_store(run, tmp_path):
    keys = {"model": MULTI_OUTPUT, "optimizer": "muon", "batch": 4, "targets": [0.3], "points": 5}
    run(trials=3, gamma=[0.5], **keys)
    for name in "a.zarr", "b.zarr":
        tree = run(name, trials=11, gamma=[0.25, 0.5, 1.0], **keys)
    assert np.isfinite(tree.steps_to_target).any()
    assert_stores_equal(tmp_path / "a.zarr", tmp_path / "b.zarr")


@pytest.mark.long
def test_tuning_with_fresh_problems_finds_best_step_size(run):
    keys = {"model": SOFTMAX, "optimizer": "adam", "fresh_problems": True, "points": 2, "stop": 8}
    risks = run(tuned_fraction=[0.2, 1, 5], signal_scale=3, **keys).risk.squeeze()
    assert np.unique(risks[0, :, 0]).size == 8  # each trial has its own teacher
    assert risks.mean("trial")[:, -1].argmin("tuned_fraction") == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "multi_output"}, "outputs is missing"),
        ({"model": MULTI_OUTPUT, "engine": "numba"}, "does not implement grid.model"),
        ({"engine": "jacks"}, "use one of auto, numba, jax"),
        ({"optimizer": "muon", "engine": "numba"}, "whole arrays"),
        ({"model": MULTI_OUTPUT, "processes": ["gd"]}, "no process but sgd"),
        ({"model": MULTI_OUTPUT, "loss": "huber"}, "has its own loss"),
        ({"model": MULTI_OUTPUT, "embedding": "truncated"}, "embedding 'truncated'"),
        ({"model": MULTI_OUTPUT, "observables": ["error_rate"]}, "error_rate"),
        ({"model": SOFTMAX, "sigma": 0.5}, "remove sigma"),
        ({"model": SOFTMAX, "stability_fraction": 0.5}, "no stability limit"),
        ({"model": SOFTMAX, "signal": {"kind": "array", "values": np.ones((16, 2))}}, "have 2"),
        ({"signal": {"kind": "array", "values": np.ones((16, 2))}}, 'set model = "multi_output"'),
        ({"model": SOFTMAX, "init": {"kind": "array", "values": np.ones((16, 2))}}, "16 × 3"),
        ({"model": SOFTMAX, "spectrum": DIGITS, "signal": "fitted"}, "needs a training set"),
        ({"model": SOFTMAX, "spectrum": DIGITS, "signal": "fitted", "samples": 9}, "have 10"),
        ({"model": "bilinear", "spectrum": DIGITS, "signal": "fitted", "samples": 9}, "bilinear"),
        ({"model": "bilinear", "d": 5000}, "4,096"),
        ({"model": "bilinear", "batch": 10**8}, "lower the batch size"),
        ({"engine": "jax", "clock": "step", "stop": 3e9}, "at most 2,147,483,646 updates"),
    ],
)
def test_unsupported_sweep_is_refused_before_writing(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sgdsweep.run(make_sweep(**keys), tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_array_observables_describe_recorded_weights(run):
    names = ["weights", "teacher_overlap", "student_overlap", "singular_values"]
    keys = {"signal": TEACHER, "init": TEACHER[::-1], "basis": "random", "optimizer": "sign"}
    tree = run(model="multi_output", d=D, observables=names, points=3, trials=2, **keys)
    weights, *arrays = (tree[name].squeeze().values for name in names)
    np.testing.assert_allclose(weights[0, 0], TEACHER[::-1])
    np.testing.assert_allclose(arrays[0], weights.mT * EIGENVALUES @ TEACHER)
    np.testing.assert_allclose(arrays[1], weights.mT * EIGENVALUES @ weights)
    np.testing.assert_allclose(arrays[2], np.linalg.svdvals(weights - TEACHER))
