"""`TrialConfig`: the settings that engines and predictors read beside each `Cell`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import ndtr

from sgdsweep.arrays import Floats
from sgdsweep.methods.losses import SQUARED, Loss
from sgdsweep.methods.models import Model, Vector
from sgdsweep.methods.orders import Order, Replacement
from sgdsweep.problem.bases import Basis, NativeBasis
from sgdsweep.problem.embeddings import Embedding, NoEmbedding
from sgdsweep.problem.features import Features, Gaussian, Mixture
from sgdsweep.problem.noises import GaussianNoise, Noise
from sgdsweep.problem.preconditioners import NoPreconditioner, Preconditioner
from sgdsweep.problem.problem import Problem, TrainingData
from sgdsweep.problem.shifts import NoShift, Shift
from sgdsweep.problem.signals import FlatSignal, Signal
from sgdsweep.problem.starts import Start, ZeroStart
from sgdsweep.spec.processes import OBSERVABLES, PROCESSES, Observable, WeightShape
lazy from sgdsweep.methods.compiled_losses import LABEL, compile_loss, evaluate_loss
lazy from sgdsweep.methods.quadrature import LossQuadrature, create_quadrature

# The grid parameters that engines and predictors support unless they declare otherwise.
COMMON_PARAMETERS: frozenset[str] = frozenset(
    {
        *("spectrum", "d", "signal", "signal_scale", "sigma", "features", "embedding"),
        *("samples", "order", "basis", "loss", "noise", "init"),
        *("optimizer", "momentum", "weight_decay", "clip", "average"),
        *("gamma", "batch", "schedule", "batch_schedule", "horizon"),
    }
)


class TrialConfig(NamedTuple):
    """The settings that are common to cells that share their random draws.

    `Cells.get_config` fills each field from the grid parameter or the top-level key of the same
    name. What varies among such cells, such as the step size, is in `Cell`.
    """

    batch: int = 1
    features: Features = Gaussian()
    order: Order = Replacement()  # of a training set's rows
    basis: Basis = NativeBasis()
    embedding: Embedding = NoEmbedding()
    model: Model = Vector()
    weight_shape: WeightShape = WeightShape(1)
    signal: Signal = FlatSignal()
    loss: Loss = SQUARED
    noise: Noise = GaussianNoise()
    init: Start = ZeroStart()
    preconditioner: Preconditioner = NoPreconditioner()
    test_spectrum: Shift = NoShift()
    processes: Sequence[str] = ("sgd",)
    observables: Sequence[str] = ("risk",)  # "risk" is first
    observable_definitions: Mapping[str, Observable] = frozendict(OBSERVABLES)
    targets: Sequence[float] = ()  # in ascending order
    engine: str = "auto"
    device: str = "auto"
    tune: str = "final_risk"
    has_training_set: bool = False
    has_dense_covariance: bool = False  # in the coordinates of `basis`
    seed: int = 0
    draw_key: Any = None  # with the seed, the process and a trial's index, it determines the draws
    is_pilot: bool = False  # a pilot trial's last bits may depend on the other runs of its call

    def with_process(self, process: str) -> TrialConfig:
        """Return a copy with that single process, which is what an engine takes."""
        return self._replace(processes=(process,))

    def with_risk_only(self) -> TrialConfig:
        """Return a copy whose only observable is the risk."""
        return self._replace(observables=("risk",))

    def with_weights_only(self) -> TrialConfig:
        """Return a hashable config with only what decides the teacher and the initial weights."""
        return TrialConfig(
            init=self.init, seed=self.seed, model=self.model, weight_shape=self.weight_shape
        )

    @property
    def process(self) -> str:
        """The only entry of `processes`."""
        (process,) = self.processes
        return process

    def get_gradient_noise(self, process: str) -> tuple[float, float]:
        """Return the batch size and the κ in the recursion for the mean of `process`."""
        return PROCESSES[process].get_gradient_noise(self.batch, self.features.kappa)

    @property
    def has_normal_slopes(self) -> bool:
        """Whether a sample's ℓ′ is normal, so that a batch's sums have a law of their own."""
        return self.loss.is_squared and isinstance(self.noise, GaussianNoise)

    @property
    def noise_degrees(self) -> float | None:
        """The degrees of freedom of the label noise, or None if it is normal."""
        return None if isinstance(self.noise, GaussianNoise) else self.noise.degrees_of_freedom

    @property
    def custom_parameters(self) -> frozenset[str]:
        """What its kinds need in `supported_parameters`, beside the parameters of a `Cell`."""
        return self.init.custom_parameters | self.features.custom_parameters

    @property
    def has_class_labels(self) -> bool:
        """Whether the labels are classes, so that σ does not apply."""
        return self.model.is_classifier(self.loss) or isinstance(self.features, Mixture)

    @property
    def starts_at_zero(self) -> bool:
        return isinstance(self.init, ZeroStart)

    @property
    def has_equal_trials(self) -> bool:
        """Whether nothing in a trial is random, so that one trial serves for all."""
        is_random = PROCESSES[self.process].noisy or self.signal.kind == "random"
        return self.starts_at_zero and not is_random

    def create_quadrature(self, problem: Problem, sigma: float) -> LossQuadrature:
        """Return the quadrature that integrates the loss over samples, at label noise `sigma`."""
        judged = problem.population_problem
        scale = math.sqrt(2 * max(judged.initial_risk, judged.initial_test_risk))
        return create_quadrature(
            self.loss, self.noise, sigma, 2 * judged.approximation_error, scale
        )

    def compute_row_labels(self, problem: Problem) -> tuple[Floats, Floats]:
        """Return the prediction of the problem's w*, and the label, for each training row."""
        data = problem.data
        assert isinstance(data, TrainingData)
        values, fit = problem.expand_levels()
        loss = compile_loss(self.loss)
        labels = evaluate_loss(loss, LABEL, data.true_predictions, data.label_noise)
        if data.labels is not None:
            labels = data.labels
        elif loss.is_binary:
            labels = 1.0 * (ndtr(data.training_set.noise_scores) < labels)
        return data.training_set.rows @ (np.sqrt(values) * fit), labels

    @property
    def draws_slopes(self) -> bool:
        """Whether each sample's ℓ′ is drawn, as the batch's sums have no law of their own."""
        return PROCESSES[self.process].draws_samples and not self.has_normal_slopes

    @property
    def observes_signal(self) -> bool:
        """Whether an observable needs w* beside the error."""
        return not self.loss.is_squared or "overlap" in self.observables

    def get_recorded_targets(self, problem: Problem) -> list[float]:
        """Return the targets that the recorder can compare with ½|v|², in those terms."""
        targets = [target - problem.constant_risk for target in self.targets]
        return targets if self.loss.is_squared else []

    def get_unrecorded_targets(self) -> Sequence[float]:
        """Return the targets of another loss than the squared one, whose risk is not ½|v|²."""
        return [] if self.loss.is_squared else self.targets

    @property
    def takes_samples(self) -> bool:
        """Whether trials sum explicit samples, and do not draw the gradient by its law."""
        has_law = isinstance(self.features, Gaussian) and not self.has_training_set
        return PROCESSES[self.process].draws_samples and not has_law

    @property
    def stream_key(self) -> list[Any]:
        """The values that, with a trial's index, seed its random numbers."""
        key = [self.seed, self.process, self.draw_key]
        draws_features = self.takes_samples and not self.has_training_set
        return [*key, self.features.get_identity()] if draws_features else key
