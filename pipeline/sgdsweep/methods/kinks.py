"""Locate the points at which a loss is not smooth, so that a quadrature can split there."""

import functools
from collections.abc import Callable

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.methods.compiled_losses import (
    LABEL,
    SLOPE,
    VALUE,
    compile_loss,
    evaluate_loss_unchecked,
)
from sgdsweep.methods.losses import Loss

_CENTRES = np.linspace(-10, 10, 1001)  # of overlapping intervals in asinh(x), so |x| < 11,000
_ZOOM_POINTS = np.linspace(-1, 1, 17)
_ZOOM_COUNT = 8  # each shrinks the intervals by 4, which leaves a grid spacing of about 1e-7
_MIN_SLOPE_CHANGE = 1e-3  # relative to the function's size; a smaller kink counts as smooth
_MAX_KINKS = 16
_LABELS = (0.37, 1.91)  # two arbitrary values of a continuous label


@functools.lru_cache(maxsize=64)
def find_kinks(loss: Loss) -> Floats:
    """Return the values of r or r* at which the loss or its labels are not smooth.

    With continuous labels, only those that do not move with the label are returned. For a loss of
    the residual, they are values of the residual. The built-in losses need none: their only kinks
    in r are at 0, and Huber's slope is continuous.
    """
    if loss.function.is_built_in:
        return np.empty(0)
    function = functools.partial(evaluate_loss_unchecked, compile_loss(loss))
    if depends_only_on_residual(loss):
        return _locate_kinks(lambda r: function(SLOPE, r, 0.0))
    is_binary = loss.label_model.is_binary
    first, second = (
        _locate_kinks(functools.partial(function, SLOPE, second=y))
        for y in ((0.0, 1.0) if is_binary else _LABELS)
    )
    is_shared = np.isclose(first[:, None], second, atol=1e-6).any(axis=1)
    of_slope = [first, second] if is_binary else [first[is_shared]]
    kinks = np.concatenate([*of_slope, _locate_kinks(lambda r: function(LABEL, r, 0.0))])
    return _merge_duplicates(kinks[np.abs(kinks) > 1e-6])


@functools.lru_cache(maxsize=64)
def depends_only_on_residual(loss: Loss) -> bool:
    """Return whether y = r* + noise and the loss is a function of r − y, however it is written."""
    if loss.function.is_residual_loss or not loss.label_model.is_additive:
        return loss.function.is_residual_loss
    r, y = np.meshgrid(np.sinh(_CENTRES[::8]), np.sinh(_CENTRES[3::16]))
    shifted, direct = (
        evaluate_loss_unchecked(compile_loss(loss), VALUE, *at) for at in [(r - y, 0), (r, y)]
    )
    return bool(np.allclose(shifted, direct, rtol=1e-9, atol=1e-14))


def _locate_kinks(function: Callable[[Floats], Floats]) -> Floats:
    """Return where `function` or its derivative jumps, by zooming in on its second differences."""
    centres, radius = _CENTRES, _CENTRES[1] - _CENTRES[0]
    rows = np.arange(centres.size)
    with np.errstate(all="ignore"):
        for zoom in range(2 * _ZOOM_COUNT):
            points = centres[:, None] + radius * _ZOOM_POINTS
            values = function(np.sinh(points))
            differences = np.nan_to_num(np.abs(np.diff(values, 2)), posinf=0)
            largest = differences.argmax(axis=1)
            centres, radius = points[rows, largest + 1], radius / 4
            if zoom == _ZOOM_COUNT:  # further zooms only refine the position of a jump
                size = 1 + np.abs(values).max(axis=1)
                slope_changes = differences.max(axis=1) / (radius / 2 * np.cosh(centres))
                is_kink = slope_changes > _MIN_SLOPE_CHANGE * size
    kinks = _merge_duplicates(np.sinh(centres[is_kink]))
    return kinks if kinks.size <= _MAX_KINKS else np.empty(0)


def _merge_duplicates(points: Floats) -> Floats:
    points = np.sort(points)
    return np.extract(np.diff(points, prepend=-np.inf) > 1e-6 * (1 + np.abs(points)), points)
