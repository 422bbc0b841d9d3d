"""Every axis of the grid, declared once.

The spec, the cells, the store's coordinates, the sharing of draws, the manual's table and the
dashboard's selectors are all derived from these declarations.
"""

import enum
import math
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
from pydantic import Field

from sgdsweep.methods.adaptive import OPTIMIZERS
from sgdsweep.methods.averages import AVERAGES
from sgdsweep.methods.batch_schedules import BATCH_SCHEDULES
from sgdsweep.methods.losses import LOSSES
from sgdsweep.methods.models import MODELS
from sgdsweep.methods.optimizers import Momentum
from sgdsweep.methods.orders import ORDERS
from sgdsweep.methods.schedules import SCHEDULES
from sgdsweep.problem.bases import BASES
from sgdsweep.problem.embeddings import EMBEDDINGS
from sgdsweep.problem.features import FEATURES
from sgdsweep.problem.noises import NOISES
from sgdsweep.problem.preconditioners import PRECONDITIONERS
from sgdsweep.problem.shifts import SHIFTS
from sgdsweep.problem.signals import SIGNALS
from sgdsweep.problem.spectra import SPECTRA
from sgdsweep.problem.starts import STARTS
from sgdsweep.spec.base import AcceptsWholeFloat, Choice, NonNegative, Positive, round_significant

MAX_D = 10**9
MAX_BATCH = 10**12


class Effect(enum.Flag):
    """What a change of an axis's parameter may change."""

    DRAWS = enum.auto()  # the random numbers; without it, cells along the axis share them
    PROBLEM = enum.auto()  # the eigenvalues or the signal
    LIMIT = enum.auto()  # the stability limit
    HORIZON = enum.auto()  # whether the cell depends on the horizon, as a cosine schedule does


DRAWS, PROBLEM, LIMIT, HORIZON = Effect
NO_EFFECT = Effect(0)


class Axis(NamedTuple):
    """A key of the spec's [grid] table, which gives each cell the value of one parameter."""

    key: str
    long_name: str
    description: str
    effects: Effect
    value_type: Any = None  # the pydantic type of a numeric axis
    kinds: tuple[type[Choice], ...] = ()  # the classes of the values of any other axis
    default: Any = None  # also the value in a store that lacks the axis
    symbol: str = ""
    # Positive if the findings compare its values as methods. The lowest rank is compared first.
    comparison_rank: float = 0
    # For an alternative key to the parameter of the axis `replaces`:
    replaces: str = ""
    needs: tuple[str, ...] = ()  # other parameters, or one of REFERENCES
    resolve: Callable[..., Any] | None = None  # maps (values, *needs) to the parameter

    @property
    def parameter(self) -> str:
        """The name of the parameter that this axis sets."""
        return self.replaces or self.key

    @property
    def shares_draws(self) -> bool:
        return DRAWS not in self.effects

    @property
    def affects_problem(self) -> bool:
        return PROBLEM in self.effects

    @property
    def affects_stability_limit(self) -> bool:
        return LIMIT in self.effects

    @property
    def is_integer(self) -> bool:
        """Whether the parameter is an integer."""
        return int in get_args(AXES[self.parameter].value_type)

    @property
    def always_dimension(self) -> bool:
        """Whether it is a dimension even if it is given as a single value."""
        return self.parameter in ("spectrum", "d", "batch", "gamma")

    def alternative(
        self, key: str, long_name: str, description: str, value_type: Any, **fields: Any
    ) -> Axis:
        """Return another key for this axis's parameter. `fields` has its `needs` and `resolve`."""
        fields |= {"replaces": self.key, "comparison_rank": self.comparison_rank}
        return Axis(key, long_name, description, self.effects, value_type, **fields)


def _declare_kinds(
    key: str, kinds: tuple[type[Choice], ...], subject: str, effects: Effect, rank: float = 0
) -> Axis:
    """Return an axis whose values are `kinds`. The first of them is its default."""
    long_name = {"noise": "noise law", "init": "start"}.get(key, key.replace("_", " "))
    axis = Axis(key, long_name, f"The label of {subject}.", effects, kinds=kinds)
    return axis._replace(default=kinds[0].kind, comparison_rank=rank)


def _round_fraction_of_d(fraction: Any, d: Any) -> Any:
    """Return max(1, round(fraction × d)). The first rounding makes 0.35 × 10 an exact tie."""
    return np.maximum(1, (fraction * d).round(6).round())


def _convert_learning_rate(learning_rate: Any, d: Any) -> Any:
    gamma = learning_rate * d
    return gamma.copy(data=np.vectorize(round_significant)(gamma.values))


_Size = Annotated[int, Field(ge=1, le=MAX_D), AcceptsWholeFloat]
_BATCH = Axis(
    "batch",
    "batch size B",
    "The samples whose gradients one update averages.",
    DRAWS | LIMIT,
    Annotated[int, Field(ge=1, le=MAX_BATCH), AcceptsWholeFloat],
    default=1,
    symbol="B",
)
_SAMPLES = Axis(
    "samples",
    "training samples n",
    "The size of a fixed training set; without it, every sample is fresh.",
    DRAWS | PROBLEM | LIMIT,
    _Size,
    symbol="n",
)
_MOMENTUM = Axis(
    "momentum",
    "momentum β",
    "The share of the velocity that an update keeps.",
    LIMIT,
    Momentum,
    default=0.0,
    symbol="β",
    comparison_rank=7,
)
_SIGMA = Axis(
    "sigma",
    "label noise σ",
    "The standard deviation of the label noise.",
    NO_EFFECT,
    NonNegative,
    default=0.1,
    symbol="σ",
)
_GAMMA = Axis(
    "gamma",
    "step size γ",
    "The step size, scaled so that the learning rate is γ/d.",
    NO_EFFECT,
    Positive,
    symbol="γ",
)


def _declare_fraction(key: str, long_name: str, reference: str, formula: str) -> Axis:
    """Return a key that gives γ as a fraction of `reference`, which is one of REFERENCES."""
    fields: Any = {"needs": (reference,), "resolve": np.multiply}
    return _GAMMA.alternative(key, long_name, f"γ = value × {formula}.", Positive, **fields)


# In the order of the dimensions. Those that share draws come last, so that they share chunks.
_DECLARED = [
    _declare_kinds(
        "spectrum", SPECTRA, "the covariance spectrum", DRAWS | PROBLEM | LIMIT
    )._replace(default=None),
    Axis("d", "dimension d", "The number of features.", DRAWS | PROBLEM | LIMIT, _Size),
    _BATCH,
    _BATCH.alternative(
        "batch_fraction",
        "batch fraction B/d",
        "B = max(1, round(value × d)).",
        Annotated[float, Field(gt=0, le=1000)],
        needs=("d",),
        resolve=_round_fraction_of_d,
    ),
    _declare_kinds(
        "batch_schedule", BATCH_SCHEDULES, "the schedule of the batch size", DRAWS | HORIZON, rank=1
    ),
    _declare_kinds("features", FEATURES, "the feature law that sgd draws from", DRAWS | LIMIT),
    _declare_kinds("model", MODELS, "the model", DRAWS | LIMIT),
    _declare_kinds("signal", SIGNALS, "the signal w*", DRAWS | PROBLEM),
    Axis(
        "signal_scale",
        "signal scale",
        "A factor on w*.",
        DRAWS,
        Annotated[float, Field(ge=1e-6, le=1e6)],
        default=1.0,
    ),
    _declare_kinds("loss", LOSSES, "the loss", DRAWS | LIMIT, rank=6),
    _declare_kinds("noise", NOISES, "the law of the label noise", DRAWS),
    _declare_kinds("init", STARTS, "the start", DRAWS),
    _declare_kinds(
        "embedding", EMBEDDINGS, "how the model's d features see the data", DRAWS | PROBLEM | LIMIT
    ),
    _SAMPLES,
    _SAMPLES.alternative(
        "sample_ratio",
        "sample ratio n/d",
        "n = max(1, round(value × d)).",
        Annotated[float, Field(gt=0, le=MAX_D)],
        needs=("d",),
        resolve=_round_fraction_of_d,
    ),
    _declare_kinds(
        "order", ORDERS, "the order in which sgd takes a training set's rows", DRAWS, rank=9
    ),
    _declare_kinds("basis", BASES, "the coordinates that the optimizer sees", DRAWS),
    _declare_kinds(
        "test_spectrum", SHIFTS, "the spectrum on which the risk is taken", DRAWS | PROBLEM
    ),
    _declare_kinds(
        "preconditioner",
        PRECONDITIONERS,
        "the matrix that multiplies the gradient before the optimizer",
        DRAWS | PROBLEM | LIMIT,
        rank=2.5,
    ),
    _MOMENTUM,
    _MOMENTUM.alternative(
        "momentum_gap",
        "momentum gap d(1 − β)",
        "β = 1 − value/d.",
        Positive,
        needs=("d",),
        resolve=lambda gap, d: 1 - gap / d,
    ),
    _declare_kinds("optimizer", OPTIMIZERS, "the optimizer", LIMIT, rank=3),
    Axis(
        "weight_decay",
        "weight decay μ",
        "A linear optimizer adds μ·w to the gradient. Any other subtracts η·μ·w from w, as AdamW "
        "does.",
        LIMIT,
        NonNegative,
        default=0.0,
        symbol="μ",
        comparison_rank=8,
    ),
    Axis(
        "clip",
        "clipping norm",
        "The largest norm of the batch gradient, which is scaled down to it before the optimizer.",
        NO_EFFECT,
        Annotated[float, Field(ge=1e-100, allow_inf_nan=True)],
        default=math.inf,
        comparison_rank=4,
    ),
    _declare_kinds(
        "average", AVERAGES, "the average of the iterates that is observed", HORIZON, rank=5
    ),
    Axis(
        "horizon",
        "horizon",
        "When the schedule ends and updates stop, in the clock's unit; by default the last time.",
        NO_EFFECT,
        Positive,
    ),
    _declare_kinds("schedule", SCHEDULES, "the step-size schedule", HORIZON, rank=2),
    _SIGMA,
    _GAMMA,
    _GAMMA.alternative(
        "learning_rate",
        "learning rate η",
        "The factor on the averaged gradient: γ = value × d.",
        Positive,
        symbol="η",
        needs=("d",),
        resolve=_convert_learning_rate,
    ),
    _declare_fraction(
        "stability_fraction",
        "γ / exact limit",
        "gamma_max",
        "gamma_max, the exact limit of sgd at a constant step",
    ),
    _declare_fraction("rule_fraction", "γ / rule", "gamma_rule", "min(2B/λ̄, 2d/λ_max)"),
    _declare_fraction(
        "tuned_fraction", "γ / best γ", "gamma_best", "the best γ of the cell, as `tune` defines it"
    ),
]
AXES: dict[str, Axis] = {axis.key: axis for axis in _DECLARED}
PARAMETERS: frozenset[str] = frozenset(axis.parameter for axis in _DECLARED)

# The parameters that the findings compare as methods, in order.
METHOD_PARAMETERS = tuple(
    axis.key
    for axis in sorted(_DECLARED, key=lambda axis: axis.comparison_rank)
    if axis.comparison_rank and not axis.replaces
)
HORIZON_AXES = tuple(axis.key for axis in _DECLARED if HORIZON in axis.effects)

# Step sizes that only the theory can compute, each with a predicate for the axes that it varies on.
REFERENCES: dict[str, Callable[[Axis], bool]] = {
    "gamma_max": lambda axis: LIMIT in axis.effects,
    "gamma_rule": lambda axis: (PROBLEM | LIMIT) in axis.effects or axis.parameter == "batch",
    "gamma_best": lambda axis: axis.parameter != "gamma",
}


def get_keys(parameter: str) -> list[str]:
    """Return the keys of [grid] that can set `parameter`."""
    return [axis.key for axis in AXES.values() if axis.parameter == parameter]


def find_dim(parameter: str, dims: Collection[Any]) -> str | None:
    """Return the element of `dims` that sets `parameter`, or None."""
    return next((key for key in get_keys(parameter) if key in dims), None)


def get_symbol(key: str) -> str:
    """Return the symbol of the axis `key`, or `key` itself if it has none."""
    return AXES[key].symbol or key if key in AXES else key
