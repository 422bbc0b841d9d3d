"""The linear family of optimizers. With g the batch gradient and μ the weight decay, each is

    g ← g + μw,    p ← β_k·p + g,    w ← w − η_k·(a_k·g + b_k·p).

Simulation and theory both read these coefficients. adaptive.py has the other optimizers.
"""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from sgdsweep.methods.closures import Closure
from sgdsweep.spec.base import Choice, NonNegative, Positive

MAX_MOMENTUM = 1 - 1e-9
Momentum = Annotated[float, Field(ge=0, le=MAX_MOMENTUM)]


class Coefficients(NamedTuple):
    """The coefficients of an update. Each is a number, or an array over the updates."""

    beta: Any
    gap: Any  # 1 − β, which would lose precision if it were computed from β
    a: Any
    b: Any


class Optimizer(Choice):
    """The base class of optimizers. Users define theirs with the decorators of `rules.py`.

    Example:
        >>> Nesterov(momentum=0.5).compute_coefficients(k=0, momentum=0.0, d=10)
        Coefficients(beta=0.5, gap=0.5, a=1.0, b=0.5)
    """

    is_linear: ClassVar[bool] = True  # whether it has coefficients
    is_smooth: ClassVar[bool] = True  # whether they are known to be smooth in k

    @property
    def is_constant(self) -> bool:
        """Whether its coefficients are known to be the same at every update."""
        return False

    @property
    def accepts_weight_decay(self) -> bool:
        """Whether the grid's weight decay reaches the point that is observed."""
        return True

    @property
    def closure(self) -> Closure | None:
        """The mean-field closure of an optimizer outside the linear family, if it has one."""
        return None

    def compute_coefficients(self, k: Any, momentum: float, d: int) -> Coefficients:
        """Return the coefficients of a linear optimizer.

        Args:
            k: An update's index from 0, or an array of them.
            momentum: The grid's momentum, for an optimizer without its own.
            d: The dimension.
        """
        raise NotImplementedError


class HeavyBall(Optimizer):
    """Heavy-ball momentum, or plain SGD at β = 0. The step is η·p, and not η(1 − β)·p."""

    kind = "sgd"
    momentum: Momentum | None = None

    @property
    def is_constant(self) -> bool:
        return True

    def compute_coefficients(self, k: Any, momentum: float, d: int) -> Coefficients:
        beta = momentum if self.momentum is None else self.momentum
        return Coefficients(beta, 1 - beta, 0.0, 1.0)


class Nesterov(HeavyBall):
    """Nesterov momentum as in PyTorch and Optax, where w is the look-ahead point."""

    kind = "nesterov"

    def compute_coefficients(self, k: Any, momentum: float, d: int) -> Coefficients:
        heavy_ball = super().compute_coefficients(k, momentum, d)
        return heavy_ball._replace(a=1.0, b=heavy_ball.beta)


class Dana(Optimizer):
    """DANA, of Ferbach, Everett, Gidel, Paquette and Paquette (arXiv:2505.16098)."""

    kind = "dana"
    decay: Annotated[float, Field(ge=0, le=12)]
    strength: NonNegative = 0.2
    delta: Positive = 8.0
    d_exponent: Annotated[float, Field(ge=0, le=12)] = 0.0

    def compute_coefficients(self, k: Any, momentum: float, d: int) -> Coefficients:
        gap = self.delta / (self.delta + k)
        return Coefficients(
            1 - gap, gap, 1.0, self.strength * d**-self.d_exponent * (1.0 + k) ** -self.decay
        )


LINEAR_OPTIMIZERS = (HeavyBall, Nesterov, Dana)
