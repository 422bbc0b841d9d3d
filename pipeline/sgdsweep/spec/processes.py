"""The processes that can be simulated, and the observables that are recorded of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Process(NamedTuple):
    """What simulation and theory need to know of the noise in a process's gradient."""

    name: str
    long_name: str
    description: str
    noisy: bool = True
    draws_samples: bool = False  # then the law of the features matters, and a batch's size varies
    kappa: float = 0.0  # the extra noise along the error, for Gaussian features

    def get_gradient_noise(self, batch: int, kappa_of_features: float) -> tuple[float, float]:
        """The batch size and the κ in the recursion of its exact mean."""
        return batch if self.noisy else math.inf, (
            kappa_of_features if self.draws_samples else self.kappa
        )


PROCESSES = {
    process.name: process
    for process in (
        Process("sgd", "SGD", "the update above", draws_samples=True, kappa=1.0),
        Process(
            "homogenized",
            "homogenized SGD",
            "dX = −γ∇L dt + γ√(2L·H/(Bd)) dW, by Euler–Maruyama with step 1/d",
        ),
        Process(
            "diffusion",
            "the moment-matched diffusion",
            "the same with SGD's true covariance, in which 2L·H becomes 2L·H + ∇L∇Lᵀ",
            kappa=1.0,
        ),
        Process("gd", "gradient descent", "full-batch gradient descent", noisy=False),
    )
}


DEVICE_NAMES = ("auto", "cpu", "gpu")


class WeightShape(NamedTuple):
    """The weights have shape `(d, width)`, and the teacher `(d, teacher_width)`."""

    d: int
    width: int = 1
    teacher_width: int = 1


# The size of each dimension that a built-in observable may have.
OBSERVABLE_DIMS: dict[str, Callable[[WeightShape], int]] = {
    "feature": lambda shape: shape.d,
    "unit": lambda shape: shape.width,
    "other_unit": lambda shape: shape.width,
    "teacher_unit": lambda shape: shape.teacher_width,
    "singular_index": lambda shape: min(shape.d, shape.width),
}


@dataclass(frozen=True)
class Observable:
    """A number or an array that trials record at each time.

    If `factor` is not 0, it is factor · Σ λᵢ^power · vᵢ², for the whitened error
    v = √λ ∘ (w − w*).
    """

    name: str
    long_name: str
    formula: str
    factor: float = 0.0
    power: int = 0
    dims: tuple[str, ...] = ()  # of its value at one time; keys of OBSERVABLE_DIMS if built in
    # A user's observable has a function, with its digest and source, and the shape of its value.
    function: Any = None
    digest: str = ""
    source: str = ""
    get_shape: Callable[[WeightShape, bool], Sequence[int]] | None = None

    @property
    def is_basic(self) -> bool:
        """Whether it is built in and has one number at each time."""
        return not (self.dims or self.digest)

    def get_sizes(self, shape: WeightShape, is_vector: bool = False) -> dict[str, int]:
        """Return the size of each of its dimensions, for weights of that `shape`.

        With `is_vector`, a user's function gets the weights without their axis of columns.
        """
        if self.get_shape:
            sizes = self.get_shape(shape, is_vector)
            return {f"{self.name}_{axis}": int(size) for axis, size in enumerate(sizes)}
        return {dim: OBSERVABLE_DIMS[dim](shape) for dim in self.dims}


# Results hold them in this order. The risk is first, as targets and divergence refer to it.
OBSERVABLES = {
    observable.name: observable
    for observable in (
        Observable(
            "risk",
            "excess risk",
            "the mean loss less that of w*; if squared, ½ uᵀHu for u = w − w*",
            0.5,
            0,
        ),
        Observable(
            "source_risk", "source risk", "the excess risk on the training distribution", 0.5, 0
        ),
        Observable("gradient_norm", "squared gradient norm", "uᵀH²u, for u = w − w*", 1.0, 1),
        Observable("distance", "squared distance", "‖w − w*‖²", 1.0, -1),
        Observable("train_loss", "training loss", "the mean loss on the training set", 0.5, 0),
        Observable("overlap", "overlap", "the cosine of w and w*; 0 at w = 0"),
        Observable(
            "error_rate", "error rate", "the chance that the predicted class misses the label"
        ),
        Observable("teacher_overlap", "teacher overlap", "WᵀHW*", dims=("unit", "teacher_unit")),
        Observable("student_overlap", "student overlap", "WᵀHW", dims=("unit", "other_unit")),
        Observable(
            "singular_values",
            "singular value",
            "the singular values of W − W*, largest first",
            dims=("singular_index",),
        ),
        Observable("weights", "weight", "W itself, in the eigenbasis", dims=("feature", "unit")),
    )
}
