"""A table of eigenvalues, perhaps with a signal, or a covariance matrix."""

import re
from collections.abc import Sequence

import numpy as np

from sgdsweep.arrays import Floats
from sgdsweep.problem.components import check_nonnegative
from sgdsweep.problem.spectra import FileSpectrum
from sgdsweep.problem.tables.columns import Columns
from sgdsweep.spec.base import format_toml

_SYMMETRY_TOLERANCE = 1e-5  # relative to the largest entry


def extract_eigenvalues(table: Columns, spec: FileSpectrum) -> tuple[Floats, str]:
    """Return the eigenvalues in the order of `table`, and a description. Raises ValueError.

    They have shape `(count, 1)`, or `(count, 2)` with a signal.
    """
    every = range(table.count)
    if table.count > 2 and spec.column is None and table.row_count > table.count:
        table.check_end_rows(list(every))
    named = [i for i, name in enumerate(table.names) if re.match("eig|lam|λ", name, re.I)]
    has_keys = spec.column is not None or spec.signal_column is not None
    if not has_keys and (len(named) != 1 or table.count == table.row_count > 2):
        if table.row_count == 1 and table.count > 2:
            values = _stack_columns(table, every).T
            check_nonnegative(values[:, 0], values)
            return values, "one row of eigenvalues"
        if table.row_count == table.count > 1 and not any(map(table.is_categorical, every)):
            matrix = _stack_columns(table, every)
            if np.abs(matrix - matrix.T).max() <= _SYMMETRY_TOLERANCE * np.abs(matrix).max():
                values = np.linalg.eigvalsh(matrix).astype(float)
                check_nonnegative(values, matrix)
                return values.clip(0.0)[:, None], f"a covariance of {table.count:,} features"
    columns = _select_columns(table, spec, named)
    values = _stack_columns(table, columns)
    check_nonnegative(values[:, 0], values[:, 0], table.row_numbers)
    keys = ", a signal in column ".join(repr(table.get_key(column)) for column in columns)
    return values, f"{table.row_count:,} eigenvalues in column {keys}"


def _stack_columns(table: Columns, columns: Sequence[int]) -> Floats:
    for column in columns:
        table.check_numbers(column)
    for column in columns:
        for row in np.flatnonzero(np.isnan(table.get_values(column)))[:1]:
            raise ValueError(f"{table.locate_cell(row, column)} is empty or marked as missing")
    return np.column_stack([table.get_values(column) for column in columns])


def _select_columns(table: Columns, spec: FileSpectrum, named: list[int]) -> list[int]:
    """Return the column of eigenvalues, followed by that of the signal if there is one."""
    key = spec.signal_column
    signal = [] if key is None else [table.find_index("signal_column", key)]
    if spec.column is not None:
        return [table.find_index("column", spec.column), *signal]
    others = [column for column in range(table.count) if column not in signal]
    may_count = table.count > 1 and spec.location.suffix.lower() not in (".npy", ".npz")
    counters = [column for column in others if may_count and table.is_row_counter(column)]
    numeric = [c for c in others if c not in counters and not table.is_categorical(c)]
    if len(named) == 1:  # the only other column, if it is numeric, is the signal
        return [*named, *(signal or [c for c in numeric if c != named[0] and table.count == 2])]
    if len(others) == 1 or (table.count == 2 and 0 in numeric and not signal):
        return [*others, *signal]
    options = " or ".join(f"column = {format_toml(key)}" for key in table.get_keys(numeric[:6]))
    fault = "column 1 counts the rows" if 0 in counters else f"it has {table.count} columns"
    raise ValueError(f'{fault}; name the eigenvalues with {options}, or use kind = "dataset"')
