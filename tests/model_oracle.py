"""A literal loop for every model, mixture and array optimizer, which follows the manual.

It draws each sample, and takes gradients by central differences of the loss.
"""

import numpy as np
import optax
from scipy import special

import sgdsweep
from helpers import make_sweep
from sgdsweep.grid.axes import AXES
from sgdsweep.grid.cells import Cells
from sgdsweep.problem.bases import RandomBasis

D, UPDATES, TRIALS, ETA = 4, 6, 1000, 0.15
ROTATION = RandomBasis().build_rotation(Cells(make_sweep(d=D)).get_problem(0), 0)
POWER_LAW, RANKS = {"kind": "power_law", "alpha": 1.5}, np.arange(1.0, D + 1)
SINGULAR = {"kind": "array", "values": [1.5, 0.5, 0.25, 0]}
ADAMW = sgdsweep.wrap_optax(optax.adamw, b1=0.5, weight_decay=0.2)
DEFAULTS = {"spectrum": POWER_LAW, "sigma": 0.1, "batch": 1, "weight_decay": 0, "momentum": 0}
DEFAULTS |= {"clip": np.inf, "signal_scale": 1, "observables": []}
ACTIVATIONS = {
    "erf": lambda r: special.erf(r / 2**0.5),
    "relu": lambda r: np.maximum(r, 0),
    "tanh": np.tanh,
    "hermite": lambda r: (r**2 - 1) / 2**0.5,
}


def get_table(keys, axis):
    """Return the value of `axis` as a table. A Python optimizer has its own name as the kind."""
    value = keys.get(axis, AXES[axis].default)
    if callable(value):
        return {"kind": "adamw" if value is ADAMW else value.__name__}
    return value if isinstance(value, dict) else {"kind": value}


def list_eigenvalues(spectrum):
    values = {"power_law": RANKS**-1.5, "spiked": [3.0, 1, 1, 1], "array": SINGULAR["values"]}
    return np.array(values[spectrum["kind"]])[:: -1 if spectrum.get("reverse") else 1]


class LiteralModel:
    """The samples and the loss. Parameters are `(trial, d + 1, K)`, with the readouts last."""

    def __init__(self, keys, true_weights=None):
        self.keys, self.true_weights = DEFAULTS | keys, true_weights
        self.model, self.features = get_table(keys, "model"), get_table(keys, "features")
        self.loss = "softmax" if self.model["kind"] == "softmax" else keys.get("loss", "squared")

    def compute_outputs(self, weights, readouts, x, u):
        fields = x @ weights
        if self.model["kind"] == "two_layer":
            fields = ACTIVATIONS[self.model.get("activation", "erf")](fields) * readouts
            return fields.sum(-1, keepdims=True)
        return (fields * u).sum(-1, keepdims=True) if self.model["kind"] == "bilinear" else fields

    def compute_losses(self, outputs, labels):
        if self.loss == "softmax":
            return special.logsumexp(outputs, -1) - np.sum(outputs * labels, -1)
        if self.loss == "logistic":
            return np.sum(np.logaddexp(0, outputs) - outputs * labels, -1)
        delta = 1.0 if self.loss == "huber" else 1e9
        return special.huber(delta, outputs - labels).sum(-1)

    def compute_errors(self, outputs, labels):
        if self.loss == "softmax":
            return 1.0 * (outputs.argmax(-1) != labels.argmax(-1))
        return 1.0 * ((outputs > 0) != labels)[..., 0]

    def draw_samples(self, generator, eigenvalues, shape):
        """Return x, the second input u, the labels, and the teacher's loss on each sample."""
        z, width = generator.normal(size=(*shape, D)), self.true_weights.shape[1]
        x = (np.sign(z) if self.features["kind"] == "rademacher" else z) * eigenvalues**0.5
        ranks = np.arange(1.0, width + 1)
        u = generator.normal(size=(*shape, width)) * ranks**-0.75
        if self.features["kind"] == "mixture":
            offsets, labels = self._draw_clusters(generator, shape)
            return x + offsets, u, labels, 0.0
        readouts = ranks ** -self.model.get("teacher_decay", 0)
        outputs = self.compute_outputs(self.true_weights, readouts, x, u)
        if self.loss == "softmax":
            labels = np.eye(width)[np.argmax(outputs + generator.gumbel(size=outputs.shape), -1)]
        elif self.loss == "logistic":
            labels = generator.random(outputs.shape) < special.expit(outputs)
        else:
            degrees = get_table(self.keys, "noise").get("df", 1e9)
            noise = generator.standard_t(degrees, outputs.shape) * (1 - 2 / degrees) ** 0.5
            labels = outputs + self.keys["sigma"] * noise
        return x, u, labels, self.compute_losses(outputs, labels)

    def _draw_clusters(self, generator, shape):
        means, classes = self.true_weights.T, np.arange(self.true_weights.shape[1])
        if self.features.get("layout") != "orthogonal":
            means = np.array([sign * mean for mean in means for sign in (1, -1)])
            classes = np.repeat([1, 0], len(means) // 2)
        weights = np.array(self.features.get("weights", [1] * len(means)))
        clusters = generator.choice(len(means), shape, p=weights / weights.sum())
        labels = {"softmax": np.eye(classes.max() + 1), "logistic": [[0], [1]]}
        return means[clusters], np.array(labels.get(self.loss, [[-1], [1]]))[classes[clusters]]

    def score_samples(self, score, parameters, samples):
        x, u, labels = samples[:3]
        return score(self.compute_outputs(parameters[:, :-1], parameters[:, -1:], x, u), labels)

    def compute_gradient(self, parameters, samples):
        """Return the batch's loss, and its gradient in the parameters that are trained."""

        def compute_loss(point):
            return self.score_samples(self.compute_losses, point, samples).mean(-1)

        gradient, (row_count, width) = np.zeros_like(parameters), parameters.shape[1:]
        for index in np.ndindex(row_count - (not self.model.get("train_readout")), width):
            step = np.zeros((row_count, width))
            step[index] = 1e-6
            gradient[:, *index] = compute_loss(parameters + step) - compute_loss(parameters - step)
        return compute_loss(parameters)[:, None, None], gradient / 2e-6


def orthogonalize(matrices, is_exact):
    if is_exact:
        left, values, right = np.linalg.svd(matrices, full_matrices=False)
        return left * (values > 1e-6 * values[:, :1])[:, None] @ right
    matrices = matrices / np.linalg.norm(matrices, axis=(1, 2), keepdims=True)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (-4.775 * gram + 2.0315 * gram @ gram) @ matrices
    return matrices


def compute_direction(keys, w, g, loss, state, k):
    """Return what the step size multiplies, and update `state`."""
    optimizer, decay, (m, v) = get_table(keys, "optimizer"), keys["weight_decay"] * w, state
    match optimizer["kind"]:
        case "sgd" | "nesterov" as kind:
            beta = optimizer.get("momentum", keys["momentum"])
            state[0] = m = beta * m + g + decay
            return m if kind == "sgd" else g + decay + beta * m
        case "adam" | "adamw" as kind:
            beta, own_decay = (0.9, 0.0) if kind == "adam" else (0.5, 0.2)
            state[:] = m, v = beta * m + (1 - beta) * g, 0.999 * v + 0.001 * g * g
            root = np.sqrt(v / (1 - 0.999 ** (k + 1))) + 1e-8
            return m / (1 - beta ** (k + 1)) / root + own_decay * w + decay
        case "optax":
            state[1] = v = v + g * g
            return g / np.sqrt(0.1 + v + 1e-7) + decay
        case "muon":
            beta = optimizer.get("momentum", 0.95)
            state[0] = m = beta * m + (1 - beta) * g
            if optimizer.get("nesterov", True):
                m = beta * m / (1 - beta ** (k + 2)) + (1 - beta) * g / (1 - beta ** (k + 1))
            scale = max(1, w.shape[2] / w.shape[1]) ** 0.5
            return scale * orthogonalize(m, optimizer.get("exact")) + decay
    state[:] = m, v = 0.5 * m + g, v + loss
    return m / (np.linalg.norm(m, axis=2, keepdims=True) + 0.1) / (1 + 0.1 * v) + decay


def build_preconditioner(keys, covariance):
    table, (values, vectors) = get_table(keys, "preconditioner"), np.linalg.eigh(covariance)
    damped = values + table.get("damping", 0)
    factors = np.where(damped > 1e-12, damped, np.inf) ** -table.get("power", 0)
    return vectors * factors @ vectors.T


def run_literal_loop(model, parameters, draw_batch, covariance, decay_mask=1.0):
    """Return the parameters that are observed after the last update."""
    keys, d = model.keys, len(covariance)
    rotation, preconditioner = np.eye(d + 1), np.eye(d + 1)
    preconditioner[:d, :d] = build_preconditioner(keys, covariance)
    rotation[:d, :d] = ROTATION if keys.get("basis") == "random" else np.eye(d)
    rotation = rotation[: d + bool(model.model.get("train_readout"))]

    def project(point):
        norms = np.linalg.norm(point[:, :-1], axis=1, keepdims=True)
        is_scaled = model.model.get("unit_norm", False) & (np.arange(d + 1) < d)[:, None]
        return point / np.where(is_scaled, norms, 1.0)

    average = parameters = project(parameters)
    state, retained = [0.0, 0.0], get_table(keys, "average").get("decay", 0.0)
    keys = keys | {"weight_decay": keys["weight_decay"] * decay_mask}
    for k in range(UPDATES):
        factor = get_table(keys, "batch_schedule").get("factor", 1) if 2 * k >= UPDATES else 1
        loss, gradient = model.compute_gradient(parameters, draw_batch(keys["batch"] * factor))
        norms = np.linalg.norm(gradient, axis=(1, 2), keepdims=True)
        gradient = rotation @ preconditioner @ gradient / np.maximum(1, norms / keys["clip"])
        direction = compute_direction(keys, rotation @ parameters, gradient, loss, state, k)
        step_size = ETA * (1 - k / UPDATES if keys.get("schedule") == "linear" else 1)
        parameters = project(parameters - step_size * rotation.T @ direction)
        average = retained * average + (1 - retained) * parameters
    return average


def draw_start(model, width, generator):
    init, readout = get_table(model.keys, "init"), model.model.get("readout", 1.0)
    parameters = np.zeros((TRIALS, D + 1, width))
    parameters[:, -1] = generator.normal(size=(TRIALS, width)) if readout == "random" else readout
    parameters[:, :-1] = init.get("values", 0.0)
    if init["kind"] == "random":
        units = model.true_weights[:, np.arange(width) % model.true_weights.shape[1]]
        units, z = units / np.linalg.norm(units, axis=0), generator.normal(size=(TRIALS, D, width))
        z -= units * np.sum(units * z, axis=1, keepdims=True)
        z *= (1 - init["overlap"] ** 2) ** 0.5 / np.linalg.norm(z, axis=1, keepdims=True)
        parameters[:, :-1] = init.get("norm", 1.0) * (init["overlap"] * units + z)
    return parameters


def compute_exact_observables(model, w, values):
    """Return the observables of the weights `w` that need no integral."""
    w_star, h = model.true_weights, values[:, None]
    results = {"teacher_overlap": w.T @ (h * w_star), "student_overlap": w.T @ (h * w)}
    results["row_energy"] = np.sum(h * w * w, axis=1)
    if w.shape == w_star.shape:
        error, is_bilinear = w - w_star, model.model["kind"] == "bilinear"
        output_values = np.arange(1.0, w.shape[1] + 1) ** (-1.5 * is_bilinear)
        results["gradient_norm"] = np.sum((h * error * output_values) ** 2)
        results["distance"] = np.sum(error**2)
        results["singular_values"] = np.linalg.svdvals(error)
        results["overlap"] = np.sum(w * w_star) / np.linalg.norm(w) / np.linalg.norm(w_star)
    return results


def score_parameters(model, parameters, generator, sample_count):
    """Return each integral's values on fresh samples, with shape `(trial, sample)`."""
    shape, keys = (len(parameters), sample_count), model.keys
    source = model.draw_samples(generator, list_eigenvalues(keys["spectrum"]), shape)
    test = model.draw_samples(generator, list_eigenvalues(keys["test_spectrum"]), shape)
    scores = {
        name: model.score_samples(model.compute_losses, parameters, samples) - samples[3]
        for name, samples in (("risk", test), ("source_risk", source))
    }
    if "error_rate" in keys["observables"]:
        scores["error_rate"] = model.score_samples(model.compute_errors, parameters, test)
    return scores
