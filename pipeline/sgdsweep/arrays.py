"""Type aliases for arrays, and subsampling of indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import xarray as xr

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Words = NDArray[np.uint64]
type Labelled = xr.Variable[Any, Any]  # an array with named dimensions


def subsample_indices(count: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices from 0 to `count - 1`, with both ends."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)
