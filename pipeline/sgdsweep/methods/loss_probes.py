"""Properties of a loss that are found by evaluating it."""

import numpy as np

from sgdsweep.methods.losses import Loss
lazy from sgdsweep.methods.compiled_losses import LABEL, SLOPE, compile_loss, evaluate_loss

_PROBES = np.array([-2.3, -0.7, 0.7, 2.3])  # values of r*


def has_even_labels(loss: Loss) -> bool:
    """Return whether r* and −r* give the same labels, so that w* and −w* are equivalent."""
    labels = evaluate_loss(compile_loss(loss), LABEL, _PROBES, 0.0)
    return bool(np.allclose(labels, labels[::-1]))


def has_gradient_at_zero(loss: Loss) -> bool:
    """Return whether a noiseless sample can have a non-zero gradient at w = 0."""
    function = compile_loss(loss)
    return bool(
        evaluate_loss(function, SLOPE, 0.0, evaluate_loss(function, LABEL, _PROBES, 0.0)).any()
    )
