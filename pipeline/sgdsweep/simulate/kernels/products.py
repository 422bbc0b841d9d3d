"""Products of many vectors with one matrix, in single precision.

BLAS may round a vector's product differently beside other vectors, and sign descent would amplify
that. Here each sum has one order, so a trial does not depend on what runs beside it.
"""

from typing import NamedTuple

import numpy as np

from sgdsweep.arrays import Floats, Ints, Singles
from sgdsweep.jit import helper, routine, unsigned
from sgdsweep.simd import (
    LANES,
    WIDE,
    allocate_aligned_float32,
    fma,
    load,
    load_wide,
    store,
    to_float32,
)

_COLUMNS = 2 * WIDE  # of a panel: one wide vector of float32
_VECTORS_PER_PASS = 4  # vectors that share each pass over a panel


class Panels(NamedTuple):
    """A matrix as strips of _COLUMNS columns, each without its leading and trailing zero rows."""

    values: Singles  # (row of a panel, column)
    starts: Ints  # the first row of each panel in `values`, and then the total
    first_rows: Ints  # the row of the matrix at which each panel starts


def pack_panels(matrix: Floats) -> Panels:
    strips, first_rows = [], []
    for column in range(0, matrix.shape[1], _COLUMNS):
        strip = matrix[:, column : column + _COLUMNS]
        used = np.flatnonzero(strip.any(axis=1))
        first, last = (used[0], used[-1] + 1) if used.size else (0, 0)
        strips.append(strip[first:last])
        first_rows.append(first)
    starts = np.cumsum([0, *map(len, strips)])
    values = allocate_aligned_float32(max(1, starts[-1]), _COLUMNS)
    for start, strip in zip(starts, strips, strict=False):
        values[start : start + len(strip), : strip.shape[1]] = strip
    return Panels(values, starts, np.array(first_rows, np.int64))


class Product(NamedTuple):
    """A matrix, with buffers for `outputs = inputs @ matrix`."""

    matrix: Panels
    inputs: Singles
    outputs: Singles


def create_product(matrix: Panels, count: int, length: int) -> Product:
    """Allocate zeros for `count` vectors of up to `length`, with the padding that is needed."""
    shape = count + -count % _VECTORS_PER_PASS, length + -length % _COLUMNS
    return Product(matrix, allocate_aligned_float32(*shape), allocate_aligned_float32(*shape))


@helper
def set_input(product: Product, row: int, values: Floats, offset: int, length: int) -> None:
    """Round `values[offset : offset + length]` to float32, as the input `row`."""
    for i in range(0, length, LANES):
        store(product.inputs[row], i, to_float32(load(values, offset + i)))


@helper
def compute_product(product: Product, count: int) -> None:
    multiply_panels(product.inputs, count, product.matrix, product.outputs)


@routine
def multiply_panels(vectors: Singles, count: int, panels: Panels, out: Singles) -> None:
    """Set `out = vectors @ panels` for the first `count` rows."""
    for panel in range(panels.first_rows.size):
        start, column = panels.starts[panel], panel * _COLUMNS
        for row in range(0, count, _VECTORS_PER_PASS):
            x0, x1, x2, x3 = vectors[row], vectors[row + 1], vectors[row + 2], vectors[row + 3]
            s0 = s1 = s2 = s3 = load_wide(panels.values, 0) * 0.0
            for i in range(panels.starts[panel + 1] - start):
                entries = load_wide(panels.values, (start + i) * _COLUMNS)
                j = unsigned(panels.first_rows[panel] + i)
                s0, s1 = fma(x0[j], entries, s0), fma(x1[j], entries, s1)
                s2, s3 = fma(x2[j], entries, s2), fma(x3[j], entries, s3)
            store(out[row], column, s0)
            store(out[row + 1], column, s1)
            store(out[row + 2], column, s2)
            store(out[row + 3], column, s3)
