"""A literal NumPy loop for two-layer networks, softmax and mixtures, which draws every sample."""

import math
from typing import NamedTuple

import numpy as np

_erf = np.frompyfunc(math.erf, 1, 1)
ACTIVATIONS = {
    "erf": (
        lambda r: _erf(r / 2**0.5).astype(float),
        lambda r: (2 / np.pi) ** 0.5 * np.exp(-(r**2) / 2),
    ),
    "relu": (lambda r: np.maximum(r, 0), lambda r: 1.0 * (r > 0)),
    "tanh": (np.tanh, lambda r: 1 - np.tanh(r) ** 2),
    "hermite2": (lambda r: (r**2 - 1) / 2**0.5, lambda r: 2**0.5 * r),
    "hermite3": (lambda r: (r**3 - 3 * r) / 6**0.5, lambda r: (3 * r**2 - 3) / 6**0.5),
}


class LiteralSetting(NamedTuple):
    """`activation` None is softmax. With `clusters`, the teacher's columns give the means."""

    eigenvalues: np.ndarray
    teacher: np.ndarray
    weights: np.ndarray
    activation: str | None = "erf"
    readout: np.ndarray | None = None
    teacher_readout: np.ndarray | None = None
    sigma: float = 0.0
    train_readout: bool = False
    unit_norm: bool = False
    weight_decay: float = 0.0
    momentum: float = 0.0
    clusters: tuple | None = None  # the combinations, the probabilities and the labels
    is_logistic: bool = False


def create_weights(d, teacher_width, width, overlap, seed=0):
    """Return an orthonormal teacher, and unit columns with `overlap` to the teacher's."""
    generator = np.random.default_rng(seed)
    basis = np.linalg.qr(generator.standard_normal((d, teacher_width + width)))[0]
    teacher = basis[:, :teacher_width]
    aligned = teacher[:, np.arange(width) % teacher_width]
    return teacher, overlap * aligned + (1 - overlap**2) ** 0.5 * basis[:, teacher_width:]


def _softmax(fields):
    exponentials = np.exp(fields - fields.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def draw_samples(setting, generator, shape):
    """Return features of shape `(*shape, d)`, and their labels."""
    x = generator.standard_normal((*shape, len(setting.teacher)), "f4") * setting.eigenvalues**0.5
    if setting.clusters:
        combinations, probabilities, labels = setting.clusters
        clusters = generator.choice(len(labels), shape, p=probabilities)
        return x + (combinations @ setting.teacher.T)[clusters], np.asarray(labels)[clusters]
    fields = x @ setting.teacher
    if setting.activation is None:
        return x, np.argmax(fields + generator.gumbel(size=fields.shape), -1)
    outputs = ACTIVATIONS[setting.activation][0](fields) @ setting.teacher_readout
    if setting.is_logistic:
        return x, 1.0 * (generator.random(shape) < 1 / (1 + np.exp(-outputs)))
    return x, outputs + setting.sigma * generator.standard_normal(shape)


def run_literal_loop(setting, step_sizes, batch_sizes, trial_count, seed=0):
    """Return the final weights `(trial, d, K)` and readouts `(trial, K)`."""
    generator = np.random.default_rng(seed)
    weights = np.repeat(setting.weights[None], trial_count, 0)
    width, velocity, readout_velocity = weights.shape[2], 0.0, 0.0
    readouts = np.ones((trial_count, width)) * (1 if setting.readout is None else setting.readout)
    for step_size, batch_size in zip(step_sizes, batch_sizes, strict=True):
        x, labels = draw_samples(setting, generator, (trial_count, batch_size))
        fields = x @ weights
        if setting.activation is None:
            slopes = _softmax(fields) - np.eye(width)[labels]
        else:
            function, derivative = ACTIVATIONS[setting.activation]
            units = function(fields)
            outputs = units @ readouts[..., None]
            outputs = 1 / (1 + np.exp(-outputs)) if setting.is_logistic else outputs
            residuals = outputs - labels[..., None]
            slopes = residuals * readouts[:, None] * derivative(fields)
            if setting.train_readout:
                gradient = np.mean(residuals * units, 1) + setting.weight_decay * readouts
                readout_velocity = setting.momentum * readout_velocity + gradient
                readouts = readouts - step_size * readout_velocity
        gradient = x.mT @ slopes / batch_size + setting.weight_decay * weights
        velocity = setting.momentum * velocity + gradient
        weights = weights - step_size * velocity
        if setting.unit_norm:
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return weights, readouts


def build_model(setting):
    """Return the product's model for `setting`, and its initial parameters."""
    from sgdsweep_jax import activations
    from sgdsweep_jax.mixture import Mixture
    from sgdsweep_jax.models import Regression, Softmax
    from sgdsweep_jax.problem import Parameters
    from sgdsweep_jax.two_layer import TwoLayer

    model, extra = Softmax(), None
    if setting.activation:
        activation = {
            "erf": activations.Erf(),
            "relu": activations.Relu(),
            "tanh": activations.Tanh(),
            "hermite2": activations.Hermite(2),
            "hermite3": activations.Hermite(3),
        }[setting.activation]
        readout, extra = (
            (None, setting.readout) if setting.train_readout else (setting.readout, None)
        )
        output = Regression(setting.sigma)
        model = TwoLayer(output, readout, setting.teacher_readout, activation, setting.unit_norm)
    if setting.clusters:
        combinations, probabilities, labels = map(np.asarray, setting.clusters)
        labels = labels[:, None] * 1.0 if setting.activation else labels
        model = Mixture(model, combinations, probabilities, labels)
    return model, Parameters(setting.weights, extra)


def create_setting(d, teacher_width, width, overlap=0.3, eigenvalues=None, **fields):
    """Return a `LiteralSetting` with the weights of `create_weights`, and readouts of 1."""
    eigenvalues = np.ones(d) if eigenvalues is None else eigenvalues
    readouts = {"readout": np.ones(width), "teacher_readout": np.ones(teacher_width)}
    teacher, weights = create_weights(d, teacher_width, width, overlap)
    return LiteralSetting(eigenvalues, teacher, weights)._replace(**readouts | fields)


XOR = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]]), np.full(4, 0.25), [1, 1, 0, 0]
THREE_CLASSES = 2 * np.eye(3), np.array([0.5, 0.3, 0.2]), [0, 1, 2]
