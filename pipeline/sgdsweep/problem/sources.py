"""Spectra from a file or an array. The driver reads each once, and sends workers the numbers."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from sgdsweep.arrays import Floats, Ints
from sgdsweep.errors import InputError
from sgdsweep.problem.components import (
    check_nonnegative,
    compute_principal_components,
    find_varying_columns,
)
from sgdsweep.problem.draws import create_generator
from sgdsweep.problem.spectra import ArraySpectrum, Dataset, FileSpectrum, InputSpectrum
lazy from sgdsweep.problem.tables.eigenvalues import extract_eigenvalues
lazy from sgdsweep.problem.tables.reader import read_table
lazy from sgdsweep.problem.tables.samples import SampleTable, extract_samples

DEFAULT_TEST_FRACTION = 0.2
MAX_CLASSES = 1000
UNEVENLY_SCALED = "-unevenly-scaled"  # digest suffix of a table that takes the Jacobi SVD
_HASH_BLOCK_BYTES = 2**20


class Rows(NamedTuple):
    """Rows of a dataset, centred and whitened with the statistics of its training rows."""

    features: Floats  # (row_count, component_count), along the principal components
    targets: Floats | None  # (row_count,), or (row_count, target_count) for a list of targets
    class_indices: Ints | None  # (row_count,), if the target has classes


@dataclass(frozen=True)
class InputData:
    """The numbers of one spectrum. Two instances are equal if their digests are.

    If rows are held out, every other field describes the remaining rows, in a random order.
    """

    digest: str
    description: str = field(compare=False)  # of what was read, for the user
    eigenvalues: Floats = field(compare=False)  # largest first
    signal: Floats | None = field(compare=False, default=None)  # given, or fitted to the targets
    order: Ints | None = field(compare=False, default=None)  # sorts an array spectrum's values
    target_variance: float = field(compare=False, default=0.0)
    class_count: int = field(compare=False, default=0)
    class_names: tuple[str, ...] = field(compare=False, default=())  # of over two text classes
    vectors: Floats | None = field(compare=False, default=None)  # principal components, as columns
    rows: Rows | None = field(compare=False, default=None)
    held_out: Rows | None = field(compare=False, default=None)
    resplit: Callable[[int], InputData] | None = field(compare=False, default=None)  # by a seed

    def sort_rows(self, values: Floats) -> Floats:
        """Sort `values` as the eigenvalues were, if an array spectrum has the same length."""
        is_paired = self.order is not None and self.order.size == len(values)
        return values[self.order] if is_paired else values


class SourceSize(NamedTuple):
    d: int
    samples: int  # the rows of a dataset that are not held out


def load_source(
    spectrum: InputSpectrum, *, keep_rows: bool, seed: int | None = None, keep_table: bool = False
) -> InputData:
    """Read `spectrum`, and decompose it if it is a dataset. Raises InputError.

    With a `seed`, rows of a dataset are held out. `keep_table` allows further splits.
    """
    with _convert_errors(spectrum):
        if isinstance(spectrum, ArraySpectrum):
            values = np.array(spectrum.values)
            check_nonnegative(values, values)
            source = _sort_eigenvalues(values[:, None], f"{values.size:,} eigenvalues")
            return replace(source, order=np.argsort(-values, kind="stable"))
        if isinstance(spectrum, FileSpectrum):
            with threadpool_limits(1):  # so that the last bits do not depend on the core count
                return _sort_eigenvalues(*read_table(spectrum, extract_eigenvalues))
        assert isinstance(spectrum, Dataset)
        table = read_table(spectrum, extract_samples)
        if seed is None:
            return _decompose_table(table._replace(test=None), spectrum.standardize, keep_rows)
        split = functools.partial(_split_table, table, spectrum)
        return replace(split(seed), resplit=split if keep_table else None)


def measure_source(spectrum: InputSpectrum) -> SourceSize:
    """Return the size that `load_source` would give, without decomposing a dataset."""
    if not isinstance(spectrum, Dataset):
        return SourceSize(load_source(spectrum, keep_rows=False).eigenvalues.size, 0)
    with _convert_errors(spectrum):
        table = read_table(spectrum, extract_samples)
    row_count, column_count = table.features.shape
    return SourceSize(column_count, row_count - round(_get_test_fraction(spectrum) * row_count))


@contextlib.contextmanager
def _convert_errors(spectrum: InputSpectrum) -> Iterator[None]:
    """Turn a ValueError or an OSError into an InputError that names the source of `spectrum`."""
    try:
        yield
    except (ValueError, OSError) as error:
        location = getattr(spectrum, "path", None) and getattr(spectrum, "location", None)
        raise InputError(f"{location or f'spectrum {spectrum.label!r}'}: {error}") from None


def split_indices(row_count: int, fraction: float, seed: int) -> tuple[Ints, Ints]:
    """Return the training rows, in a random order, and the `fraction` that is held out."""
    order = create_generator(["split", seed]).permutation(row_count)
    count = round(fraction * row_count)
    if fraction and not 1 <= count <= row_count - 2:
        raise ValueError(
            f"test = {fraction:g} holds out {count:,} of {row_count:,} rows; change it"
        )
    return order[count:], np.sort(order[:count])


def _get_test_fraction(spectrum: Dataset) -> float:
    return 0 if spectrum.test_spec else spectrum.test or DEFAULT_TEST_FRACTION


def _split_table(table: SampleTable, spectrum: Dataset, seed: int) -> InputData:
    def select_rows(rows: Ints) -> SampleTable:
        targets = None if table.targets is None else table.targets[rows]
        return table._replace(features=table.features[rows], targets=targets)

    training, held_out = split_indices(len(table.features), _get_test_fraction(spectrum), seed)
    split = select_rows(training)._replace(test=table.test or select_rows(held_out))
    return _decompose_table(split, spectrum.standardize, keep_rows=True)


def _compute_digest(*arrays: Floats | None) -> str:
    """Hash the numbers and not the file, so that saving it again changes no result."""
    digest = hashlib.sha256()
    for array in (array for array in arrays if array is not None):
        digest.update(repr(array.shape).encode())
        for block in np.array_split(array, 1 + array.nbytes // _HASH_BLOCK_BYTES):
            digest.update(np.ascontiguousarray(block + 0.0).data)  # which turns −0 into 0
    return digest.hexdigest()


def _sort_eigenvalues(columns: Floats, description: str) -> InputData:
    columns = columns[np.argsort(-columns[:, 0], kind="stable")]
    signal = columns[:, 1].copy() if columns.shape[1] == 2 else None
    return InputData(_compute_digest(columns), description, np.maximum(columns[:, 0], 0.0), signal)


def _find_classes(table: SampleTable) -> Floats:
    """Return the sorted values of a target that has two values or few integers; else none."""
    if table.targets is None or table.targets.ndim > 1:
        return np.empty(0)
    values = np.union1d(table.targets, (table.test or table).targets)  # type: ignore[arg-type]
    is_label = values.size == 2 or (2 < values.size <= MAX_CLASSES and not (values % 1).any())
    return values if is_label else np.empty(0)


def _decompose_table(table: SampleTable, standardize: bool, keep_rows: bool) -> InputData:
    features, targets, test = table.features, table.targets, table.test
    test_features = test.features if test else features[:0]
    if standardize:
        varies = find_varying_columns(features)
        mean, deviation = features.mean(axis=0), np.where(varies, features.std(axis=0), 1.0)
        features, test_features = (
            (x - mean) * varies / deviation for x in (features, test_features)
        )
    digest = _compute_digest(features, targets, *((test_features, test.targets) if test else ()))
    classes, description = _find_classes(table), table.description
    if test:
        description += f"; {len(features):,} rows to train on and {len(test_features):,} held out"

    def centre_targets(values: Floats | None) -> Floats | None:
        if values is None or targets is None or table.class_names:
            return None
        return np.asarray(values - targets.mean(axis=0))

    def whiten_rows(rows: Floats, values: Floats | None) -> Rows:
        whitened = (rows - features.mean(axis=0)) @ components.whitening
        indices = classes.searchsorted(values) if values is not None and classes.size else None
        return Rows(whitened, centre_targets(values), indices)

    centred_targets = centre_targets(targets)
    with threadpool_limits(1):  # so that the last bits do not depend on the core count
        components = compute_principal_components(features, centred_targets)
        return InputData(
            digest + UNEVENLY_SCALED * components.is_unevenly_scaled,
            description,
            components.eigenvalues,
            components.signal,
            target_variance=0.0 if centred_targets is None else float(np.mean(centred_targets**2)),
            class_count=classes.size,
            class_names=tuple(table.class_names),
            vectors=components.vectors if keep_rows else None,
            rows=whiten_rows(features, targets) if keep_rows else None,
            held_out=whiten_rows(test_features, test.targets) if test else None,
        )


def add_intercept(source: InputData, d: int, *, normalize: bool) -> tuple[InputData, int]:
    """Return the top `d` components of a split table with a constant feature, and its index.

    The constant is a principal component too, with eigenvalue 1, because the others are centred.
    """
    assert source.held_out and source.rows and source.vectors is not None
    values, column_count = source.eigenvalues[:d], len(source.vectors)
    values = values / values.mean() if normalize else values
    index, padded = int(np.sum(values > 1)), np.pad(source.vectors, [(0, 1), (0, 0)])

    def insert_constant(rows: Rows) -> Rows:
        return rows._replace(features=np.insert(rows.features[:, :d], index, 1.0, axis=1))

    extended = replace(
        source,
        eigenvalues=np.insert(values, index, 1.0),
        signal=np.zeros(d + 1),  # errors are measured from w = 0
        vectors=np.insert(padded, index, np.eye(1, column_count + 1, column_count)[0], axis=1),
        rows=insert_constant(source.rows),
        held_out=insert_constant(source.held_out),
    )
    return extended, index
