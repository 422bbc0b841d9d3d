"""The mean-field closures that an optimizer outside the linear family can declare.

A closure names the form of the optimizer's preconditioner, with its parameters.
`theory/mean_field` has the equations of each one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SecondMomentClosure:
    """Each coordinate of the gradient is divided by the root of its second moment."""

    beta1: float  # the decay of the first moment; 0 without momentum
    beta2: float  # the decay of the second moment; 1 for a plain sum of squares
    eps: float
    corrects_bias: bool


@dataclass(frozen=True)
class SignClosure:
    """The update is the sign of each coordinate of the gradient."""


@dataclass(frozen=True)
class NormClosure:
    """The whole gradient is divided by √(initial² + Σ‖g‖²)."""

    initial: float


type Closure = SecondMomentClosure | SignClosure | NormClosure
