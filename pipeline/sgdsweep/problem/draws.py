"""Generators for what is drawn outside the kernels, such as a training set or a rotation."""

import hashlib
import json
from typing import Any

import numpy as np

from sgdsweep.arrays import Floats


def create_generator(key: Any) -> np.random.RandomState:
    """Return a generator that depends only on `key`, which is any JSON value.

    Unlike those of `Generator`, the methods of `RandomState` are stable across NumPy versions.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).digest()
    return np.random.RandomState(np.random.SFC64(int.from_bytes(digest)))


def draw_orthonormal_columns(key: Any, row_count: int, column_count: int) -> Floats:
    """Return a uniformly random matrix with orthonormal columns, which depends only on `key`."""
    normals = create_generator(key).standard_normal((row_count, column_count))
    vectors, triangle = np.linalg.qr(normals)
    vectors *= np.sign(triangle.diagonal())
    return vectors
