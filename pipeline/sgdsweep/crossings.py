"""When a sampled curve reaches a target. Curves run along the last axis; the others broadcast."""

import numpy as np

from sgdsweep.arrays import Floats, Ints


def find_crossing_indices(curves: Floats, targets: Floats | float) -> tuple[Ints, Ints]:
    """Return the first index at or below each target, and the index from which the curve stays so.

    Where there is none, the index is the curve's length. NaN counts as above every target.

    >>> first, settled = find_crossing_indices(np.array([4, 1, 3, 1, 1]), np.array([2, 0]))
    >>> first.tolist(), settled.tolist()
    ([1, 5], [3, 5])
    """
    is_below = curves <= np.expand_dims(targets, -1)
    first = np.logical_and.accumulate(~is_below, axis=-1).sum(axis=-1)
    final_run = np.logical_and.accumulate(is_below[..., ::-1], axis=-1).sum(axis=-1)
    return first, is_below.shape[-1] - final_run


def interpolate_crossing(
    curves: Floats, steps: Floats | Ints, targets: Floats | float, indices: Ints
) -> Floats:
    """Return the update at which a curve reaches its target, between `indices` − 1 and `indices`.

    `steps` holds the update count of each sample, and the curve's logarithm is taken as linear
    between them. The result is +inf where the index is the curve's length.
    """
    length = curves.shape[-1]
    ends = (indices[..., None] + np.array([-1, 0])).clip(0, length - 1)

    def take_ends(array: Floats | Ints) -> Floats:
        values = np.take_along_axis(np.broadcast_to(array, (*indices.shape, length)), ends, -1)
        return np.moveaxis(values.astype(np.float64), -1, 0)

    (start, stop), (above, below) = take_ends(steps), take_ends(curves)
    with np.errstate(all="ignore"):
        share = np.nan_to_num(np.log(above / targets) / np.log(above / below), nan=1.0)
    updates = np.clip(np.ceil(start + share.clip(0, 1) * (stop - start)), start + 1, stop)
    return np.where(indices == length, np.inf, updates)
