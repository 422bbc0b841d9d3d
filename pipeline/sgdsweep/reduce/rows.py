"""The layer between labelled selections and the NumPy code that reduces them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.grid.axes import AXES
from sgdsweep.reduce.bootstrap import REPLICATE_COUNT
from sgdsweep.store.schema import DECLARED_NODES

_BLOCK_SIZE = 2**20  # values, so that a function's temporary arrays stay small


class Rows:
    """A block of rows. Each variable is an attribute, which is read when it is first used."""

    def __init__(self, read_variable: Callable[[str], Any], block: slice) -> None:
        self._read_variable, self._block = read_variable, block

    def __getattr__(self, name: str) -> Any:
        # NumPy's order of summation follows the memory layout, which a selection changes.
        values = np.ascontiguousarray(self._read_variable(name)[self._block])
        return vars(self).setdefault(name, values)


def map_rows(
    function: Callable[[Rows], Mapping[str, Any]],
    data: xr.Dataset,
    core_dims: Sequence[str],
    *,
    like: str = "risk",
    output_dims: Sequence[str] = (),
    values_per_cell: int = REPLICATE_COUNT,
    **derived: xr.DataArray,
) -> dict[str, Labelled]:
    """Call `function` on the variables of `data` as plain arrays, a block of rows at a time.

    Unlike `xarray.apply_ufunc`, this bounds the memory and collects the results by name.

    Args:
        function: Takes the `Rows`, and returns arrays by name. Each array has the row axis first.
        data: The variables and coordinates.
        core_dims: The dimensions after the row axis. A variable is broadcast along those of the
            grid, and has each other one, such as `t`, only if it does in a store or in `data`.
        like: The variable over whose other dimensions the rows run.
        output_dims: A result has the first few of these. The default is `core_dims`.
        values_per_cell: How many temporary values `function` makes for each cell.
        **derived: Variables to add to those of `data`, or to replace them.

    Returns:
        The results by name, with the row axis unfolded.

    >>> data = xr.Dataset({"risk": (("d", "t"), [[3.0, 1.0], [2.0, 4.0]])})
    >>> map_rows(lambda rows: {"lowest": rows.risk.min(axis=-1)}, data, ["t"])["lowest"].values
    array([1., 2.])
    """
    variables = dict(data.variables) | {name: array.variable for name, array in derived.items()}
    first = variables[like]
    row_sizes = {dim: size for dim, size in first.sizes.items() if dim not in core_dims}
    row_count = math.prod(row_sizes.values())

    @functools.cache
    def read_variable(name: str) -> Any:
        variable, declared = variables[name], DECLARED_NODES.get(name)
        dims = {*AXES, *variable.dims, *(declared.extra if declared else ())}
        sizes = {d: variable.sizes.get(d, first.sizes.get(d, 1)) for d in core_dims if d in dims}
        return variable.set_dims(row_sizes | sizes).values.reshape(row_count, *sizes.values())

    cell_count = math.prod(first.sizes.get(dim, 1) for dim in core_dims if dim in AXES)
    length = max(1, _BLOCK_SIZE // (first.size // row_count + cell_count * values_per_cell))
    with np.errstate(all="ignore"):  # +inf and NaN are values here
        starts = range(0, row_count, length)
        blocks = [function(Rows(read_variable, slice(start, start + length))) for start in starts]
    results = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    return {
        name: xr.Variable(
            (*row_sizes, *(output_dims or core_dims)[: values.ndim - 1]),
            values.reshape((*row_sizes.values(), *values.shape[1:])),
        )
        for name, values in results.items()
    }
