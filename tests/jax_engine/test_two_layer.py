"""Two-layer networks and mixtures, from the spec to the store."""

import numpy as np
import pytest
from scipy import special, stats

import sgdsweep
from helpers import ROOT, make_sweep, predict, simulate
from network_oracle import XOR, LiteralSetting, create_weights, draw_samples, run_literal_loop
from sgdsweep import InputError
from sgdsweep.store.schema import PREDICTIONS

DIGITS = {"kind": "dataset", "path": str(ROOT / "data/digits.csv"), "target": -1}
ALIGNED = {"kind": "random", "overlap": 0.3}
XOR_FEATURES = {"kind": "mixture", "layout": "xor"}
OVERLAPS = ["teacher_overlap", "student_overlap"]


def make_network(width=2, **keys):
    return {"kind": "two_layer", "width": width} | keys


def get_kind(data):
    return list(PREDICTIONS)[data.prediction.item()]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "two_layer"}, "width"),
        ({"model": make_network(activation="hermite")}, "needs a degree"),
        ({"model": make_network(degree=2)}, "needs a degree"),
        ({"model": make_network(readout=0)}, "nothing moves"),
        ({"model": make_network()}, "do not specialise"),
        ({"model": make_network(activation="relu"), "init": "zero"}, "nothing moves"),
        ({"model": make_network(unit_norm=True), "init": "zero"}, "unit norm"),
        (
            {"model": make_network(1), "signal": "fitted", "spectrum": DIGITS},
            "needs a training set",
        ),
        (
            {"model": make_network(1), "samples": 100, "spectrum": DIGITS, "signal": "flat"},
            "needs its labels",
        ),
        ({"features": XOR_FEATURES | {"weights": [1, 2]}}, "needs 4 values"),
        ({"features": XOR_FEATURES | {"classes": 3}}, "orthogonal"),
        ({"features": "mixture", "sigma": 0.5}, "remove sigma"),
        ({"features": "mixture", "processes": ["gd"]}, "no process but sgd"),
        ({"features": "mixture", "stability_fraction": 0.5}, "no stability limit"),
        ({"features": "mixture", "observables": ["distance"]}, "no teacher"),
        ({"features": "mixture", "model": make_network(1, teacher_decay=1)}, "no teacher"),
        ({"features": "mixture", "model": "bilinear"}, "cannot classify"),
        ({"features": {"kind": "mixture", "layout": "orthogonal", "classes": 3}}, "3 classes"),
        ({"features": "mixture", "model": {"kind": "softmax", "classes": 3}}, "the data have 2"),
    ],
)
def test_meaningless_spec_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        predict(**keys)


@pytest.mark.long
def test_distance_needs_equal_widths():
    with pytest.raises(InputError, match="teacher_width = width"):
        predict(model=make_network(teacher_width=1), init="random", observables=["distance"])


@pytest.mark.long
@pytest.mark.parametrize("is_mixture", [False, True])
def test_trials_and_their_risk_match_literal_loop(is_mixture):
    """The first case runs on a few rows, and the second on all of a ramp's."""
    d, update_count, trial_count = 60, 40, 400
    teacher, weights = create_weights(d, 2, 3, 0.3)
    eigenvalues = np.arange(d, 0, -1) / d if is_mixture else np.ones(d)
    setting = LiteralSetting(
        *(eigenvalues, 2 * teacher, weights, "tanh", np.full(3, 0.5), np.array([1, 0.25])),
        train_readout=True,
        weight_decay=0.1,
        momentum=0.5,
        clusters=(XOR[0], np.array([0.4, 0.3, 0.2, 0.1]), XOR[2]) if is_mixture else None,
        is_logistic=True,
    )
    model = make_network(3, activation="tanh", readout=0.5, train_readout=True)
    keys = {"spectrum": "isotropic", "model": model | {"teacher_decay": 2}}
    if is_mixture:
        keys = {"model": model, "features": XOR_FEATURES | {"weights": [4, 3, 2, 1]}}
    keys |= {"signal": teacher.tolist(), "signal_scale": 2, "init": weights.tolist()}
    keys |= {"d": d, "learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.1, "batch": 2}
    keys |= {"loss": "logistic", "clock": "step", "times": [0, update_count]}
    actual = simulate(trials=trial_count, observables=[*OVERLAPS, "error_rate"], **keys)
    finals, _ = run_literal_loop(setting, [0.1] * update_count, [2] * update_count, trial_count)
    for name, other in zip(OVERLAPS, (2 * teacher, finals), strict=True):
        expected = (eigenvalues * finals.mT) @ other
        assert stats.ks_2samp(actual[name][:, -1], expected).pvalue.min() > 1e-4

    x, labels = draw_samples(setting, np.random.default_rng(1), (200_000,))
    outputs = np.tanh(x @ weights) @ setting.readout
    losses = np.logaddexp(0, outputs) - labels * outputs
    if not is_mixture:
        best = np.tanh(x @ setting.teacher) @ setting.teacher_readout
        losses -= np.logaddexp(0, best) - labels * best
    for name, values in ("risk", losses), ("error_rate", (outputs > 0) != labels):
        assert actual[name][0, 0] == pytest.approx(values.mean(), abs=4 * stats.sem(values))


@pytest.mark.long
def test_huber_risk_matches_samples_under_heavy_noise():
    teacher, weights = create_weights(6, 1, 2, 0.3)
    keys = {"signal": teacher.tolist(), "init": (0.3 * weights + 0.3 * teacher).tolist(), "d": 6}
    keys |= {"loss": "huber", "noise": {"kind": "student_t", "df": 3}, "sigma": 1.0}
    risk = simulate(trials=1, spectrum="isotropic", model=make_network(), **keys)["risk"][0, 0]
    generator = np.random.default_rng(0)
    x, noise = generator.standard_normal((10**6, 6)), generator.standard_t(3, 10**6) / 3**0.5
    gaps = special.erf(x @ keys["init"] / 2**0.5).sum(1) - special.erf(x @ teacher[:, 0] / 2**0.5)
    losses = (special.huber(1, gaps + noise) + special.huber(1, gaps - noise)) / 2
    assert risk == pytest.approx(np.mean(losses - special.huber(1, noise)), rel=0.01)


@pytest.mark.long
def test_noiseless_network_reaches_1e_20_at_the_predicted_rate():
    keys = {"spectrum": "isotropic", "d": 500, "model": make_network(), "sigma": 0, "init": ALIGNED}
    keys |= {"times": [0, 300, 800]}
    risks, predicted = simulate(**keys)["risk"], predict(**keys).predicted_risk.values
    assert risks[:, -1].max() < 1e-20
    assert predicted[1] < 1e-10
    assert np.log(predicted[1]) == pytest.approx(np.log(risks[:, 1].mean()), rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {
            "model": make_network(),
            "init": ALIGNED,
            "gamma": 0.8,
            "stop": 60,
            "spectrum": "isotropic",
        },
        {"features": "mixture", "loss": "logistic", "weight_decay": 0.1, "init": "random"},
        {
            "model": {"kind": "softmax", "classes": 3},
            "spectrum": "isotropic",
            "schedule": "cosine",
            "batch_schedule": {"kind": "step", "at": [0.5]},
            "stop": 6,
        },
    ],
)
def test_prediction_is_within_3_percent_at_d_1000(keys):
    keys = keys | {"d": 1000, "observables": OVERLAPS}
    trials, predicted = simulate(trials=48, **keys), sgdsweep.predict(make_sweep(**keys))
    assert get_kind(predicted) == "order_parameters"
    assert predicted.predicted_risk.values.ravel() == pytest.approx(
        trials["risk"].mean(0), rel=0.03
    )
    for name in OVERLAPS:
        expected = trials[name].mean(0).ravel()
        assert predicted[f"predicted_{name}"].values.ravel() == pytest.approx(expected, abs=0.03)


@pytest.mark.long
def test_prediction_says_what_it_is():
    keys = {"spectrum": "isotropic", "d": 1000, "model": make_network(), "init": ALIGNED}
    assert predict(**keys).solution_gamma_max == pytest.approx(2.30683, rel=1e-2)
    assert np.isnan(predict(**keys, weight_decay=0.1).solution_gamma_max)
    for kind, changes in [
        ("random_escape", {"init": "random"}),
        ("random_escape", {"d": 100}),
        ("none_plain_sgd_only", {"momentum": 0.9}),
        ("none_plain_sgd_only", {"optimizer": "adam"}),
        ("none_not_gaussian", {"samples": 50}),
        ("none_too_wide", {"model": make_network(65, teacher_decay=1)}),
    ]:
        predicted = predict(**keys | changes)
        assert get_kind(predicted) == kind
        assert np.isnan(predicted.predicted_risk).all() == kind.startswith("none")
    mixture = predict(features="mixture", momentum=0.5)
    assert np.isnan([mixture.gamma_max, mixture.gamma_rule, *mixture.expected_risk]).all()


@pytest.mark.long
def test_fixed_random_readout_differs_between_trials_and_is_not_decayed():
    keys = {"spectrum": "isotropic", "d": 1, "signal": [[1.0]], "init": [[1.0]], "sigma": 0}
    model = make_network(1, activation="hermite", degree=1, readout="random", unit_norm=True)
    risks = simulate(trials=200, model=model, gamma=1e-3, weight_decay=50, **keys)["risk"]
    assert risks[:, -1] == pytest.approx(risks[:, 0])  # which is ½(a − 1)²
    assert stats.kstest(2 * risks[:, 0], stats.ncx2(1, 1).cdf).pvalue > 1e-3


@pytest.mark.long
def test_network_overfits_a_training_set_of_a_mixture():
    model = make_network(8, activation="relu", readout="random", train_readout=True)
    keys = {"features": XOR_FEATURES, "loss": "logistic", "init": "random", "d": 30, "samples": 20}
    values = simulate(model=model, observables=["train_loss"], stop=100, **keys)
    assert values["train_loss"][:, -1].max() < 0.05
    assert values["risk"][:, -1].min() > 0.5


@pytest.mark.long
def test_network_beats_a_linear_classifier_on_the_digits():
    keys = {"spectrum": DIGITS | {"positive": [1, 3, 5, 7, 9], "standardize": True}, "d": 40}
    keys |= {"signal": "fitted", "loss": "logistic", "samples": "all", "init": "random"}
    keys |= {"optimizer": "adam", "learning_rate": 0.01, "stop": 200, "schedule": "linear"}
    keys |= {"observables": ["error_rate"], "engine": "jax"}
    model = make_network(16, activation="relu", readout="random", train_readout=True)
    errors = [
        simulate(model=each, **keys)["error_rate"][:, -1].mean() for each in (model, "vector")
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.long
def test_single_index_erf_is_a_network_of_one_unit():
    keys = {"spectrum": "isotropic", "d": 2000, "stop": 4}
    expected = predict(loss={"kind": "single_index", "link": "erf"}, **keys).predicted_risk
    assert predict(model=make_network(1), **keys).predicted_risk.values == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.long
def test_vector_with_momentum_on_a_few_rows_has_the_exact_mean():
    keys = {
        "spectrum": "isotropic",
        "d": 60,
        "momentum": 0.9,
        "gamma": 0.1,
        "sigma": 0.5,
        "stop": 3,
    }
    keys |= {"average": {"kind": "ema", "decay": 0.5}, "processes": ["sgd"]}
    risks = simulate(trials=200, engine="jax", **keys)["risk"][:, 1:]
    errors = risks.mean(0) - predict(**keys).expected_risk.values[1:]
    assert (np.abs(errors) < 4 * stats.sem(risks)).all()


@pytest.mark.long
def test_predicted_overlaps_of_a_narrower_network_are_padded():
    keys = {"spectrum": "isotropic", "d": 1000, "init": ALIGNED, "observables": OVERLAPS}
    overlaps = predict(model=make_network([1, 2]), **keys).predicted_teacher_overlap.isel(t=0)
    expected = [[[0.3, np.nan], [np.nan, np.nan]], [[0.3, 0], [0, 0.3]]]
    assert overlaps.values == pytest.approx(np.array(expected), nan_ok=True, abs=1e-12)


@pytest.mark.long
def test_network_is_tuned_and_saturates_with_the_batch_size(run):
    keys = {
        "model": make_network(),
        "init": ALIGNED,
        "spectrum": "isotropic",
        "d": 40,
        "sigma": 0.3,
    }
    keys |= {"clock": "step", "stop": 3000, "points": 31, "targets": [0.01], "trials": 16}
    tree = run(**keys, batch=[1, 2, 4], tuned_fraction=[0.3, 1, 3])
    final = tree["risk"].isel(t=slice(-3, None)).mean(["trial", "t"]).squeeze()
    assert (final.idxmin("tuned_fraction") == 1).all()
    steps, predicted = (
        tree[f"saturation/{name}"].sel(tuned_fraction=1).squeeze()
        for name in ("settled_steps", "predicted_settled_steps")
    )
    assert (steps.diff("batch") < 0).all()
    np.testing.assert_allclose(steps, predicted, rtol=0.25)
