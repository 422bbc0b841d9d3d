"""The kinds of covariance spectrum. A new kind is one class here, and its entry at the end."""

import math
import os
import stat
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from sgdsweep.arrays import Floats, Ints
from sgdsweep.problem.laws import Law, build_atomic_law, build_graded_quadrature
from sgdsweep.spec.base import (
    MAX_ARRAY_LENGTH,
    AcceptsScalar,
    AcceptsWholeFloat,
    Choice,
    NonEmptyList,
    NonNegative,
    Positive,
    make_word_validator,
    to_list,
)

Column = str | int  # by its name, or by its index from 0
Count = Annotated[int, Field(ge=0, le=10**7)]
Mark = Annotated[str, Field(min_length=1, max_length=1)]
_READABLE_FILE_TYPES = stat.S_IFREG, stat.S_IFDIR  # a file, or a directory of Parquet files
PathText = Annotated[str, BeforeValidator(lambda p: str(p) if isinstance(p, Path) else p)]
ColumnList = Annotated[list[Column], AcceptsScalar]
_IN_MEMORY_PLACEHOLDER = "a table in memory"


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'{name!r} is no encoding of text; try "cp1252" or "utf-16"') from None
    return name


class Spectrum(Choice):
    """The eigenvalues of the covariance, for each dimension d.

    A subclass sets `kind`, declares the keys of the spec as fields, and defines
    `compute_eigenvalues`.

    Examples:
        >>> Ramp(high=2.0).compute_eigenvalues(4).tolist()
        [0.5, 1.0, 1.5, 2.0]
    """

    is_compact: ClassVar[bool] = False  # whether it has a few distinct values at any d
    normalize: bool = False
    levels: Annotated[int, Field(ge=2), AcceptsWholeFloat] | None = None

    def compute_eigenvalues(self, d: int) -> Floats:
        """Compute the eigenvalues.

        Args:
            d: The dimension.

        Returns:
            The `d` eigenvalues in any order or, if `is_compact`, the distinct ones.

        Raises:
            ValueError: If the spectrum does not exist at `d`.
        """
        raise NotImplementedError

    def get_multiplicities(self, d: int) -> Ints:
        """Return how often each value of `compute_eigenvalues(d)` occurs. They sum to `d`."""
        return np.ones(d, dtype=np.int64)

    def build_limiting_law(self) -> Law | None:
        """Return the distribution of the eigenvalues as d → ∞, or None if there is none."""
        return None


class Isotropic(Spectrum):
    kind = "isotropic"
    is_compact = True

    def compute_eigenvalues(self, d: int) -> Floats:
        return np.ones(1)

    def get_multiplicities(self, d: int) -> Ints:
        return np.array([d])

    def build_limiting_law(self) -> Law:
        return build_atomic_law(np.ones(1), np.ones(1))


class Ramp(Spectrum):
    kind = "ramp"
    low: NonNegative = 0.0
    high: Positive = 1.0

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low = {self.low} is above high = {self.high}; swap them")
        return self

    def compute_eigenvalues(self, d: int) -> Floats:
        return self.low + (self.high - self.low) * np.arange(1, d + 1) / d

    def build_limiting_law(self) -> Law:
        points, masses = build_graded_quadrature(54)
        nodes = self.low + (self.high - self.low) * points
        integral = np.inf if self.low else self.high / 2
        return Law(nodes, masses, self.low, integral, np.array([self.high]))


class PowerLaw(Spectrum):
    kind = "power_law"
    alpha: Annotated[float, Field(ge=0, le=12)]

    def compute_eigenvalues(self, d: int) -> Floats:
        return np.arange(1.0, d + 1) ** -self.alpha


class MarchenkoPastur(Spectrum):
    """In the angle θ of λ = (1 − √r)² + 4√r sin²(θ/2), the density is (2/π) sin²θ / λ."""

    kind = "marchenko_pastur"
    ratio: Annotated[float, Field(ge=1e-6, le=1e6)]

    def _compute_eigenvalue(self, angle: Floats) -> Floats:
        root = math.sqrt(self.ratio)
        sine: Floats = np.sin(angle / 2)
        return (1 - root) ** 2 + 4 * root * sine**2

    def _compute_density(self, angle: Floats) -> Floats:
        density: Floats = 2 / np.pi * np.sin(angle) ** 2 / self._compute_eigenvalue(angle)
        return density

    def _compute_cdf(self, angle: Floats) -> Floats:
        r, root = self.ratio, math.sqrt(self.ratio)
        turn = np.arctan2((1 + root) * np.sin(angle / 2), abs(1 - root) * np.cos(angle / 2))
        mass: Floats = root * np.sin(angle) + (1 + r) * angle / 2 - abs(1 - r) * turn
        return mass / (np.pi * r)

    def compute_eigenvalues(self, d: int) -> Floats:
        masses = (np.arange(d) + 0.5) / d - max(0.0, 1 - 1 / self.ratio)
        masses = masses[masses > 1e-12]
        table = np.pi * np.sin(np.linspace(0, np.pi / 2, 2048)) ** 2
        angle = np.interp(masses, self._compute_cdf(table), table)
        for _ in range(3):  # Newton's method, from six correct digits
            angle -= (self._compute_cdf(angle) - masses) / self._compute_density(angle)
        return np.append(np.zeros(d - angle.size), self._compute_eigenvalue(angle))

    def build_limiting_law(self) -> Law:
        points, weights = build_graded_quadrature(27)
        angle, root = np.pi * points, math.sqrt(self.ratio)
        edge = (1 - root) ** 2
        return Law(
            np.append(self._compute_eigenvalue(angle), 0.0),
            np.append(np.pi * weights * self._compute_density(angle), max(0.0, 1 - 1 / self.ratio)),
            edge,
            1 + edge / root,
            np.array([(1 + root) ** 2]),
        )


class Atoms(Spectrum):
    kind = "atoms"
    is_compact = True
    values: NonEmptyList[NonNegative]
    weights: Annotated[list[Positive], AcceptsScalar] | None = None

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.values):
            raise ValueError("values and weights differ in length; give one weight for each value")
        if not any(self.values):
            raise ValueError("all values are zero; give a positive one")
        return self

    def _get_masses(self) -> Floats:
        weights = np.array(self.weights or [1.0] * len(self.values))
        masses: Floats = weights / weights.sum()
        return masses

    def compute_eigenvalues(self, d: int) -> Floats:
        return np.array(self.values)

    def get_multiplicities(self, d: int) -> Ints:
        shares = np.round(self._get_masses() * d, 6)
        counts: Ints = shares.astype(np.int64)
        counts[np.argsort(counts - shares, kind="stable")[: d - counts.sum()]] += 1
        return counts

    def build_limiting_law(self) -> Law:
        return build_atomic_law(np.array(self.values), self._get_masses())


class Spiked(Spectrum):
    kind = "spiked"
    is_compact = True
    values: NonEmptyList[NonNegative]

    def compute_eigenvalues(self, d: int) -> Floats:
        return np.append(self.values, 1.0)

    def get_multiplicities(self, d: int) -> Ints:
        if d < len(self.values):
            raise ValueError(f"{len(self.values)} spikes do not fit in d = {d}; raise d")
        return np.array([1] * len(self.values) + [d - len(self.values)])

    def build_limiting_law(self) -> Law:
        above = sorted((value for value in self.values if value > 1), reverse=True)
        return build_atomic_law(np.ones(1), np.ones(1))._replace(leading=np.append(above, 1.0))


class InputSpectrum(Spectrum):
    """A spectrum from a file or an array, which is identified by the digest of its numbers."""

    def get_identity(self) -> dict[str, Any]:
        """`intercept_decay` is left out too, so that both of its values get the same draws."""
        ignored = {*READING_KEYS, "values", "intercept_decay"}
        return {key: value for key, value in super().get_identity().items() if key not in ignored}


class ArraySpectrum(InputSpectrum):
    kind = "array"
    accepts_bare_array = True
    values: Annotated[NonEmptyList[float], Field(max_length=MAX_ARRAY_LENGTH)]


class TableSpectrum(InputSpectrum):
    """The keys that locate and parse a table. The manual describes each."""

    unlabelled_keys = frozenset(
        {"data", "test_data", "encoding", "header", "keep", "skip_rows", "skip_footer"}
        | {"separator", "decimal", "thousands", "comment", "keep_ends", "intercept_decay"}
    )
    path: PathText | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    header: bool | None = None
    skip_rows: Count | list[Count] | None = None  # a line count, or line indices from 0
    skip_footer: Count | None = None
    keep_ends: bool | None = None  # whether a first or last row may be an outlier
    separator: Mark | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Mark | None = None
    comment: Annotated[str, Field(min_length=1)] | None = None
    sheet: Column | None = None
    array: str | None = None
    _directory: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="after")
    def _check_exists(self, info: ValidationInfo) -> Self:
        self._directory = (info.context or {}).get("directory", self._directory)
        if (self.path is None) == (getattr(self, "data", None) is None):
            raise ValueError("give a path" + " or data, and not both" * hasattr(self, "data"))
        try:
            mode = stat.S_IFREG if self.path is None else self.location.stat().st_mode
        except FileNotFoundError, NotADirectoryError:
            mode = 0
        except OSError as error:
            raise ValueError(f"cannot read {self.location}: {error.strerror}") from None
        if stat.S_IFMT(mode) not in _READABLE_FILE_TYPES:
            raise ValueError(f"no file at {self.location}; paths are relative to the spec")
        return self

    @property
    def location(self) -> Path:
        return self._directory / os.path.expanduser(self.path or "")  # noqa: PTH111, as Path's may raise

    @property
    def skipped_indices(self) -> list[int]:
        rows = self.skip_rows or 0
        return rows if isinstance(rows, list) else list(range(rows))

    def get_column_names(self) -> list[str]:
        """Return the column names that the header must contain."""
        keys = (getattr(self, key, None) for key in ("target", "column", "signal_column"))
        return [name for each in keys for name in to_list(each) if isinstance(name, str)]

    def to_table(self) -> dict[str, Any]:
        """Make the path absolute, so that it holds in any working directory."""
        if self.path:
            return super().to_table() | {"path": str(self.location.resolve())}
        return super().to_table() | {"data": _IN_MEMORY_PLACEHOLDER}


class FileSpectrum(TableSpectrum):
    kind = "file"
    column: Column | None = None
    signal_column: Column | None = None


class InMemoryTable:
    """Holds a DataFrame or an array. A pickle leaves it out, as workers get `InputData`."""

    def __init__(self, table: Any = None) -> None:
        self.table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemoryTable, ()


def _wrap_table(table: Any) -> InMemoryTable:
    if not (isinstance(table, np.ndarray) or hasattr(table, "set_axis")) or table.ndim != 2:
        raise ValueError("it has to be a DataFrame or a 2-D array; a store does not keep it")
    return InMemoryTable(table)


def _unwrap_single_column(columns: Any) -> Any:
    if columns == []:
        raise ValueError("the list is empty; give at least one column")
    return columns[0] if isinstance(columns, list) and len(columns) == 1 else columns


class Dataset(TableSpectrum):
    kind = "dataset"
    data: Annotated[Any, BeforeValidator(_wrap_table), Field(exclude=True)] = None
    target: Annotated[Column | list[Column] | None, AfterValidator(_unwrap_single_column)] = None
    columns: ColumnList | None = None
    drop: ColumnList | None = None
    keep: ColumnList | None = None
    one_hot: ColumnList | None = None
    missing: Annotated[str, make_word_validator(("drop",))] | None = None
    standardize: bool = False
    intercept_decay: bool = False
    positive: NonEmptyList[str | int | float | bool] | None = None
    # What is held out if there is a training set: a fraction of the rows, or a second table.
    test: Annotated[float, Field(gt=0, lt=1)] | None = None
    test_path: PathText | None = None
    test_data: Annotated[Any, BeforeValidator(_wrap_table), Field(exclude=True)] = None

    @property
    def test_spec(self) -> Dataset | None:
        """The same keys with the location of the test table, if there is one."""
        if not self.test_path and not self.test_data:
            return None
        return self.model_copy(update={"path": self.test_path, "data": self.test_data})

    def to_table(self) -> dict[str, Any]:
        second = self.test_spec and TableSpectrum.to_table(self.test_spec)
        locations = {
            f"test_{key}": second[key] for key in ("path", "data") if second and key in second
        }
        return super().to_table() | locations

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if self.columns and self.drop:
            raise ValueError("columns and drop are both given; keep one")
        if sum(map(bool, (self.test, self.test_path, self.test_data))) > 1:
            raise ValueError("give only one of test, test_path and test_data")
        return self


_RESULT_KEYS = {*Spectrum.model_fields, "target", "intercept_decay"}
READING_KEYS = {*FileSpectrum.model_fields, *Dataset.model_fields} - _RESULT_KEYS
SYNTHETIC_SPECTRA = (Isotropic, Ramp, PowerLaw, MarchenkoPastur, Atoms, Spiked)
SPECTRA = (*SYNTHETIC_SPECTRA, ArraySpectrum, FileSpectrum, Dataset)
