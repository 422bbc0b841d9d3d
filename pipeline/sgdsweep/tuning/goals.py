"""What tuning minimises, for predictions and pilot trials alike. The spec's `tune` names it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdsweep.methods.config import TrialConfig

_MIN_RISK = 1e-300
MIN_SCORE = math.log(_MIN_RISK)  # that of a risk that has underflowed


def get_goal_targets(config: TrialConfig) -> Sequence[float]:
    """Return the one target whose updates are minimised, or no target for a final risk."""
    return config.targets[:1] if config.tune == "steps" else ()


def is_goal_a_mean(config: TrialConfig) -> bool:
    """Return whether the goal concerns the mean risk, which is all that predictors give."""
    return config.tune != "final_median"


def score_final_state(risk: Any, settled_steps: Any, targets: Sequence[float], horizon: Any) -> Any:
    """Return the logarithm of `risk` or, given a target, of the updates needed to stay at it.

    `settled_steps` has the shape of `risk`, and a last axis over `targets`.
    """
    log_risk = np.log(risk + _MIN_RISK)
    if not targets:
        return log_risk
    # A run that does not reach the target ranks after all that do, by how far above it ends.
    miss = np.maximum(0.0, log_risk - np.log(targets[0]))
    return np.log1p(np.minimum(settled_steps[..., 0], horizon)) + miss
