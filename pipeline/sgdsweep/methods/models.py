"""The kinds of model: the shape of the weights, and the loss of their fields r = Wᵀx."""

from typing import Annotated, Any, ClassVar, Literal, Self, override

import numpy as np
from pydantic import Field, model_validator

from sgdsweep.arrays import Floats
from sgdsweep.methods.losses import Loss
from sgdsweep.problem.synthetic import SyntheticSpectrum, list_eigenvalues
from sgdsweep.spec.base import AcceptsWholeFloat, Choice, Lowercased
from sgdsweep.spec.processes import WeightShape
lazy from sgdsweep_jax import activations, two_layer
lazy from sgdsweep_jax import models as kernels

MAX_WIDTH = 4096
MAX_NETWORK_WIDTH, MAX_HERMITE_DEGREE = 512, 8
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), AcceptsWholeFloat]


class Model(Choice):
    """A student with weights W of shape `(d, K)`, and a teacher W* of shape `(d, M)`.

    Attributes:
        is_vector: Whether the weights are one vector, with no axis of units.
        takes_loss: Whether the grid's `loss` applies. Otherwise the model has its own.
        has_classes: Whether the labels are classes, whatever the loss. There is then no σ.
        takes_table_labels: Whether it can be trained on the targets of a table.
        has_stability_limit: Whether the linear optimizers have the limits of a weight vector.
        is_linear_regression: Whether a table's least-squares fit is its best weights.
        width_key: The field that gives K = M, unless `get_weight_shape` is overridden.

    Example:
        >>> MultiOutput(outputs=3).get_weight_shape(d=10, column_count=None)
        WeightShape(d=10, width=3, teacher_width=3)
    """

    is_vector: ClassVar[bool] = False
    takes_loss: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    takes_table_labels: ClassVar[bool] = True
    has_stability_limit: ClassVar[bool] = False
    is_linear_regression: ClassVar[bool] = True
    width_key: ClassVar[str] = "outputs"

    def is_classifier(self, loss: Loss) -> bool:
        """Return whether the labels are classes under the grid's `loss`."""
        return self.has_classes or loss.label_model.is_binary

    def get_weight_shape(self, d: int, column_count: int | None) -> WeightShape:
        """Return d, K and M.

        Args:
            d: The number of features, with the intercept if there is one.
            column_count: The M that the signal or the table gives, if it gives one.

        Raises:
            ValueError: If the model's parameters contradict `column_count`, or leave M open.
        """
        width = self._resolve_width(self.width_key, column_count)
        return WeightShape(d, width, width)

    def create_kernel_model(self, config: Any, sigma: float) -> Any:
        """Return the `sgdsweep_jax.interfaces.Model` for the `TrialConfig` `config`."""
        raise NotImplementedError

    def get_mixture_shape(self, d: int, mean_count: int, class_count: int) -> WeightShape:
        """Return d, K and M = `mean_count` on a mixture. Raises ValueError if it cannot take it."""
        if not self.takes_loss:
            raise ValueError('it cannot classify a mixture; use "softmax"')
        if class_count > 2:
            raise ValueError(f'the mixture has {class_count} classes; use "softmax"')
        return self.get_weight_shape(d, None)._replace(teacher_width=mean_count)

    def draw_extra(self, generator: np.random.RandomState) -> tuple[Floats | None, Floats | None]:
        """Return one trial's array of parameters beside W: as (array, None) if it is trained."""
        return None, None

    def _resolve_width(self, key: str, column_count: int | None, default: int | None = None) -> int:
        """Return the value of the parameter `key`, or else `column_count`, or else `default`."""
        given_width: int | None = getattr(self, key)
        if given_width and column_count and given_width != column_count:
            raise ValueError(
                f"{key} = {given_width}, but the data have {column_count}; remove {key}"
            )
        if not (width := given_width or column_count or default):
            raise ValueError(f'{key} is missing; write {{ kind = "{self.kind}", {key} = 10 }}')
        if width > MAX_WIDTH:
            raise ValueError(f"it has {width:,} {key}, over the limit of {MAX_WIDTH:,}")
        return width


class Vector(Model):
    """y = ⟨w*, x⟩ + σε, or the labels of the grid's `loss`."""

    kind = "vector"
    is_vector = takes_loss = has_stability_limit = True

    @override
    def get_weight_shape(self, d: int, column_count: int | None) -> WeightShape:
        if (column_count or 1) > 1:
            raise ValueError(
                f'the data have {column_count} outputs, and it has one; set model = "multi_output"'
            )
        return WeightShape(d, 1, 1)


class MultiOutput(Model):
    """y = W*ᵀx + σε, under the loss ½‖Wᵀx − y‖²."""

    kind = "multi_output"
    has_stability_limit = True
    outputs: Width | None = None

    @override
    def create_kernel_model(self, config: Any, sigma: float) -> Any:
        return kernels.Regression(sigma, config.weight_shape.width, config.noise_degrees)


class Softmax(Model):
    """y ~ softmax(W*ᵀx), under the cross-entropy."""

    kind = "softmax"
    has_classes, is_linear_regression = True, False
    width_key = "classes"
    classes: Annotated[Width, Field(ge=2)] | None = None

    @override
    def get_mixture_shape(self, d: int, mean_count: int, class_count: int) -> WeightShape:
        return self.get_weight_shape(d, class_count)._replace(teacher_width=mean_count)

    @override
    def create_kernel_model(self, config: Any, sigma: float) -> Any:
        return kernels.Softmax()


class Bilinear(Model):
    """y = xᵀW*u + σε, under the loss ½(xᵀWu − y)², where u is normal with `output_spectrum`."""

    kind = "bilinear"
    takes_table_labels = False
    outputs: Width | None = None
    output_spectrum: SyntheticSpectrum = "isotropic"

    @override
    def get_weight_shape(self, d: int, column_count: int | None) -> WeightShape:
        width = self._resolve_width("outputs", column_count, d)
        return WeightShape(d, width, width)

    def get_output_eigenvalues(self, width: int) -> Floats:
        """Return the variances μ of u, largest first, with shape `(width,)`."""
        return list_eigenvalues(self.output_spectrum, width)

    @override
    def create_kernel_model(self, config: Any, sigma: float) -> Any:
        eigenvalues = self.get_output_eigenvalues(config.weight_shape.width)
        return kernels.Bilinear(sigma, eigenvalues, config.noise_degrees)


class TwoLayer(Model):
    """y = Σ a*_m·g(W*_m·x) + σε, under the grid's `loss` of Σ a_k·g(W_k·x)."""

    kind = "two_layer"
    takes_loss, is_linear_regression = True, False
    width: Annotated[Width, Field(le=MAX_NETWORK_WIDTH)]
    teacher_width: Annotated[Width, Field(le=MAX_NETWORK_WIDTH)] | None = None
    activation: Annotated[Literal["erf", "relu", "tanh", "hermite"], Lowercased] = "erf"
    degree: Annotated[int, Field(ge=1, le=MAX_HERMITE_DEGREE), AcceptsWholeFloat] | None = None
    readout: Annotated[float | Literal["random"], Lowercased] = 1.0
    teacher_decay: Annotated[float, Field(ge=0, le=12)] = 0.0
    train_readout: bool = False
    unit_norm: bool = False

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if (self.activation == "hermite") != (self.degree is not None):
            raise ValueError('activation "hermite" needs a degree, and no other activation has one')
        if self.readout == 0 and not self.train_readout:
            raise ValueError("with readout = 0 nothing moves; change it, or set train_readout")
        return self

    @property
    def has_gradient_at_zero(self) -> bool:
        """Whether an update moves the weights from W = 0, which needs g′(0) and a readout."""
        is_even = self.degree is not None and self.degree % 2 == 0
        return bool(self.readout) and self.activation != "relu" and not is_even

    @override
    def get_weight_shape(self, d: int, column_count: int | None) -> WeightShape:
        teacher_width = self._resolve_width("teacher_width", column_count, self.width)
        return WeightShape(d, self.width, teacher_width)

    @override
    def draw_extra(self, generator: np.random.RandomState) -> tuple[Floats | None, Floats | None]:
        if self.readout == "random":
            readout = generator.standard_normal(self.width)
            return (readout, None) if self.train_readout else (None, readout)
        return np.full(self.width, self.readout) if self.train_readout else None, None

    def get_teacher_readout(self, teacher_width: int) -> Floats:
        """Return a*, with shape `(teacher_width,)`."""
        return np.arange(1.0, teacher_width + 1) ** -self.teacher_decay

    def create_network(self, output: Any, teacher_width: int) -> Any:
        """Return the kernels' network, whose one output has the loss of the model `output`."""
        is_extra = self.train_readout or self.readout == "random"
        activation_class = getattr(activations, self.activation.capitalize())
        activation = activation_class(self.degree) if self.degree else activation_class()
        readout = None if is_extra else np.full(self.width, self.readout)
        teacher_readout = self.get_teacher_readout(teacher_width)
        return two_layer.TwoLayer(output, readout, teacher_readout, activation, self.unit_norm)


MODELS: tuple[type[Model], ...] = (Vector, MultiOutput, Softmax, Bilinear, TwoLayer)
