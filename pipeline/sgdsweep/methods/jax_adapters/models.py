"""Convert a cell's model and loss to their form in `sgdsweep_jax`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.config import TrialConfig
from sgdsweep.methods.jax_adapters.functions import translate_function
from sgdsweep.methods.losses import Loss
from sgdsweep.methods.models import TwoLayer
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.features import Mixture
from sgdsweep.problem.noises import Noise
from sgdsweep.spec.base import round_significant
from sgdsweep_jax import mixture
from sgdsweep_jax.dynamics import TrialValues
from sgdsweep_jax.interfaces import Model
from sgdsweep_jax.models import Regression
from sgdsweep_jax.problem import Parameters
from sgdsweep_jax.scalar_loss import ScalarLoss
lazy from sgdsweep.methods.quadrature import compute_means, create_quadrature


def create_kernel_model(config: TrialConfig, sigma: float, approximation_error: float = 0) -> Model:
    """Return the model of `config`, with label noise `sigma`.

    The part of the label that an embedding cannot express has the variance 2·`approximation_error`.
    """
    model, features = config.model, config.features
    if model.is_vector:
        result = create_vector_model(config, sigma, approximation_error)
    elif isinstance(model, TwoLayer):
        output = create_vector_model(config, sigma)
        if config.loss.is_squared:  # whose risk has a closed form under any noise
            output = Regression(sigma, 1, config.noise_degrees)
        result = model.create_network(output, config.weight_shape.teacher_width)
    else:
        result = model.create_kernel_model(config, sigma)
    if not isinstance(features, Mixture):
        return result
    labels: Any = features.labels
    if not model.has_classes:  # a loss of real labels gets ±1
        labels = np.where(labels, 1.0, 0.0 if config.loss.label_model.is_binary else -1.0)[:, None]
    return mixture.Mixture(result, features.combinations, features.probabilities, labels)


def draw_trial_values(config: TrialConfig, teacher: Floats, trial_index: int) -> TrialValues:
    """Return a trial's `teacher` and initial parameters, in the eigenbasis."""
    generator = create_generator([config.seed, "init", len(teacher), trial_index])
    weights = config.init.draw_matrix(generator, teacher, config.weight_shape.width)
    # The readouts have draws of their own, so that a trial has the same ones at every d.
    extra, fixed_extra = config.model.draw_extra(
        create_generator([config.seed, "readout", trial_index])
    )
    return TrialValues(teacher, Parameters(weights, extra), fixed_extra)


def create_vector_model(config: TrialConfig, sigma: float, approximation_error: float = 0) -> Model:
    """Return the model of one field under the loss and the noise of `config`."""
    loss, hidden_variance = config.loss, 2 * approximation_error
    if loss.is_squared and (config.noise_degrees is None or config.process != "sgd"):
        return Regression(math.sqrt(sigma**2 + hidden_variance))
    return ScalarLoss(
        sigma,
        *translate_loss(loss),
        loss.label_model.is_binary,
        None if loss.is_squared else _PopulationMean(loss, config.noise, hidden_variance),
        math.sqrt(hidden_variance) or None,
        config.noise_degrees,
    )


@functools.lru_cache(maxsize=256)
def translate_loss(loss: Loss) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the `loss_function` and the `label_function` of a `ScalarLoss`."""
    defined, label_model = loss.function, loss.label_model

    def compute_loss(r: Any, y: Any) -> Any:
        inputs = {"r": r, "y": y, "residual": r - y}
        arguments = {name: inputs[name] for name in defined.signature.inputs}
        results = translate_function(defined.code)(**arguments, **defined.parameters)
        return tuple(result + 0 * r for result in results)

    def compute_labels(r_star: Any, noise: Any) -> Any:
        inputs = {"r_star": r_star, "noise": noise} | defined.parameters
        return translate_function(label_model.code)(
            *(inputs[name] for name in label_model.arguments)
        )

    return compute_loss, compute_labels


@dataclasses.dataclass(frozen=True)
class _PopulationMean:
    """The `integrate` of a `ScalarLoss`. It is the quadrature that the Numba engine uses."""

    loss: Loss
    noise: Noise
    hidden_variance: float

    def __call__(self, name: str, moments: Floats) -> Floats:
        values = np.empty(len(moments))
        for index, (sigma, *sums) in enumerate(moments):
            scale = round_significant(math.sqrt(sums[2] + self.hidden_variance))
            shared = _get_quadrature(self.loss, self.noise, sigma, self.hidden_variance, scale)
            quadrature = shared._replace(buffer=np.empty_like(shared.buffer))  # for this thread
            values[index] = compute_means(quadrature, name, *np.array(sums)[:, None])[0]
        return values


@functools.lru_cache(maxsize=256)
def _get_quadrature(*arguments: Any) -> Any:
    return create_quadrature(*arguments)
