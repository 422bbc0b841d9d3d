"""Two-layer networks and mixtures: their risks, and the law of their trials on each path."""

import jax
import numpy as np
import pytest

from network_oracle import (
    ACTIVATIONS,
    THREE_CLASSES,
    XOR,
    build_model,
    create_setting,
    draw_samples,
    run_literal_loop,
)
from sgdsweep_jax import observables
from sgdsweep_jax.driver import Cell, Stage, Trial, run_trials
from sgdsweep_jax.dynamics import CellValues, TrialValues, WeightDynamics
from sgdsweep_jax.gram import GramDynamics, create_gram_source, plan_layout, reduce_trial
from sgdsweep_jax.interfaces import UpdateInputs
from sgdsweep_jax.laws import FieldLaw
from sgdsweep_jax.optimizers import LinearOptimizer
from sgdsweep_jax.problem import Problem
from sgdsweep_jax.sources import FreshSamples

pytestmark = pytest.mark.long


@jax.jit
def _compute_risk(model, problem, parameters):
    return model.compute_risk(problem, parameters)


def compute_risk(setting):
    model, parameters = build_model(setting)
    with jax.enable_x64():
        return float(
            _compute_risk(model, Problem(setting.eigenvalues, setting.teacher), parameters)
        )


def integrate_plane_risk(setting):
    """Return the risk at d = 2 by a product rule in polar coordinates."""
    function = ACTIVATIONS[setting.activation][0]
    angles = np.linspace(0, 2 * np.pi, 20_000 if setting.activation == "relu" else 200, False)
    nodes, weights = np.polynomial.legendre.leggauss(80)
    radii = 5.5 * (nodes + 1)
    x = radii[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    gaps = function(x @ setting.weights) @ setting.readout
    gaps -= function(x @ setting.teacher) @ setting.teacher_readout
    return 5.5 * (weights * radii * np.exp(-(radii**2) / 2)) @ np.mean(gaps**2, 1) / 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_risk_matches_quadrature_at_every_distance_from_the_teacher(activation):
    teacher = np.array([[1.0, 0.3], [0.2, -0.8]])
    offsets = np.array([[0.7, -0.4, 0.5], [0.2, 0.9, -0.6]])
    # The units are permuted, and one teacher unit is shared by two of the student's.
    readout, columns = np.array([-0.5, 0.25, 0.75]), teacher[:, [1, 0, 0]]
    base = create_setting(5, 2, 3, activation=activation)._replace(
        eigenvalues=np.ones(2), teacher=teacher, teacher_readout=np.array([1, -0.5])
    )
    for distance in 1, 1e-2, 3e-4, 1e-4, 1e-6, 1e-10:
        setting = base._replace(
            weights=columns + distance * offsets, readout=readout + distance * offsets[0]
        )
        tolerance = 3e-4 if activation == "relu" else 2e-5
        expected = integrate_plane_risk(setting)
        assert compute_risk(setting) == pytest.approx(expected, rel=tolerance, abs=0)


@pytest.mark.parametrize(
    ("activation", "scale", "readout"), [("erf", -1, -1), ("hermite2", -1, 1), ("relu", 4, 0.25)]
)
def test_small_risk_keeps_its_digits_under_a_symmetry(activation, scale, readout):
    setting = create_setting(6, 2, 2, overlap=0.0, activation=activation)
    setting = setting._replace(weights=setting.teacher + 1e-9 * setting.weights)
    mirrored = setting._replace(weights=scale * setting.weights, readout=readout * setting.readout)
    assert 1e-19 < compute_risk(setting) < 1e-17
    assert compute_risk(mirrored) == pytest.approx(compute_risk(setting), rel=1e-4, abs=0)


def test_mixture_risk_matches_samples():
    eigenvalues = np.linspace(0.2, 2, 8)
    setting = create_setting(8, 3, 3, 0.6, eigenvalues, activation=None, clusters=THREE_CLASSES)
    x, labels = draw_samples(setting, np.random.default_rng(0), (1_000_000,))
    fields = x @ setting.weights
    losses = np.log(np.exp(fields).sum(1)) - fields[np.arange(len(x)), labels]
    assert compute_risk(setting) == pytest.approx(losses.mean(), abs=4 * losses.std() / 1000)


def run_path(path, setting, step_size, batch_sizes, trial_count):
    """Return the final overlaps, with shape `(trial, K, M + K)`."""
    (d, teacher_width), width = setting.teacher.shape, setting.weights.shape[1]
    model, parameters = build_model(setting)
    trial, problem = TrialValues(setting.teacher, parameters), Problem(setting.eigenvalues)
    names = (
        ("teacher", observables.compute_teacher_overlap),
        ("student", observables.compute_student_overlap),
    )
    layout = plan_layout(teacher_width, width, 2 if setting.momentum else 1, max(batch_sizes))
    if path == "gram":
        trial = reduce_trial(trial, layout.row_count)
        problem = Problem(np.full(layout.row_count, setting.eigenvalues[0]))
    stages = []
    for start in np.flatnonzero(np.diff(batch_sizes, prepend=0)).tolist():
        source = {
            "gram": create_gram_source(d, layout, width, batch_sizes[start]),
            "law": FieldLaw(teacher_width + width, batch_sizes[start]),
            "samples": FreshSamples(batch_sizes[start]),
        }[path]
        if path == "gram":
            stages.append(Stage(start, GramDynamics(problem, source, names, layout=layout)))
        else:
            stages.append(Stage(start, WeightDynamics(problem, source, names)))
    cell = Cell(
        CellValues(model, LinearOptimizer(bool(setting.momentum)), setting.weight_decay),
        lambda k: UpdateInputs(k, step_size, 1.0, (setting.momentum, 0.0, 1.0)),
        np.array([3, len(batch_sizes)]),
    )
    trials = [Trial(np.array([7, index], np.uint32), trial) for index in range(trial_count)]
    curves = run_trials(stages, [cell], trials).curves
    return np.concatenate([curves["teacher"], curves["student"]], -1)[0, :, -1]


def _make_singular(setting):
    """Repeat a teacher column, and start the student at the teacher and at 0."""
    teacher = setting.teacher[:, [0, 0]]
    return setting._replace(teacher=teacher, weights=teacher * [1, 0])


RAMP = np.linspace(0.1, 1.5, 12)
LAW_CASES = {
    "gram, K > M": ("gram", create_setting(250, 2, 3, sigma=0.3), 0.03, [1] * 29),
    "gram, singular": ("gram", _make_singular(create_setting(40, 2, 2, sigma=0.3)), 0.1, [1] * 29),
    "gram, d = K + M": ("gram", create_setting(4, 2, 2, sigma=0.3), 0.4, [1] * 29),
    "gram, K < M, momentum and a ramp": (
        "gram",
        create_setting(
            14, 3, 2, 0.3, np.full(14, 0.6), activation="relu", momentum=0.6, train_readout=True
        ),
        0.08,
        [1] * 6 + [5] * 11,
    ),
    "gram, mixture": (
        "gram",
        create_setting(30, 2, 3, activation="tanh", clusters=XOR, weight_decay=0.2, unit_norm=True),
        0.1,
        [2] * 15,
    ),
    "samples": (
        "samples",
        create_setting(12, 2, 3, 0.3, RAMP, activation="hermite2"),
        0.01,
        [2] * 9,
    ),
    "law, singular": (
        "law",
        _make_singular(create_setting(12, 2, 2, 0.3, RAMP, sigma=0.5)),
        1.0,
        [9] * 8,
    ),
    "law, mixture": (
        "law",
        create_setting(12, 3, 3, 0.3, RAMP, activation=None, clusters=THREE_CLASSES),
        0.8,
        [9] * 8,
    ),
}


@pytest.mark.parametrize("case", LAW_CASES)
def test_overlaps_have_the_law_of_a_literal_loop(case):
    path, setting, step_size, batch_sizes = LAW_CASES[case]
    trial_count = 1024
    actual = run_path(path, setting, step_size, batch_sizes, trial_count)
    weights, _ = run_literal_loop(setting, [step_size] * len(batch_sizes), batch_sizes, trial_count)
    teachers = np.broadcast_to(setting.teacher, (trial_count, *setting.teacher.shape))
    expected = (setting.eigenvalues * weights.mT) @ np.concatenate([teachers, weights], -1)
    # The Kolmogorov–Smirnov statistic of each entry exceeds this bound with probability 1e-4.
    order = np.argsort(np.concatenate([actual, expected]), axis=0)
    distances = np.abs(np.cumsum(np.where(order < trial_count, 1, -1), axis=0)).max(axis=0)
    is_random = expected.std(axis=0) > 1e-12  # unlike the norms under `unit_norm`
    assert distances[is_random].max() < np.sqrt(np.log(2e4) * trial_count)
