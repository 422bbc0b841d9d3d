"""Read a file with the library for its format."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow.parquet import ParquetDataset
lazy from sklearn.datasets import load_svmlight_file
lazy from sklearn.externals import _arff  # liac-arff; SciPy's reader drops surplus cells

from sgdsweep.problem.spectra import TableSpectrum
from sgdsweep.problem.tables.columns import Columns
from sgdsweep.problem.tables.remedies import Remedy, TableError
from sgdsweep.problem.tables.text import parse_text
from sgdsweep.spec.base import format_toml, suggest_option

MAX_BYTES = 2 * 10**9
_LIBSVM_LINE = re.compile(r"\s*([-+.\deE]+(\s+(qid|\d+):[-+.\deE]+)*)?\s*(#.*)?")


def parse_table(spec: TableSpectrum) -> Columns:
    """Read the file or in-memory table of `spec`. Raises ValueError or OSError."""
    if data := getattr(spec, "data", None):
        is_array = isinstance(data.table, np.ndarray)
        return _convert_array(data.table) if is_array else _convert_frame(data.table)
    path = spec.location
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    _check_size(sum(each.stat().st_size for each in (path, *path.rglob("*"))), "the file is")
    try:
        return _BINARY_READERS.get(suffix, _read_text)(spec)
    except ValueError, OSError:
        raise
    except Exception as error:  # each library has its own exceptions for a damaged file
        raise ValueError(f"it is not a readable {suffix} file ({error})") from None


def _check_size(byte_count: int, subject: str) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(f"{subject} over the limit of {MAX_BYTES / 1e9:g} GB")


def _convert_frame(frame: pd.DataFrame) -> Columns:
    """The index is dropped, and a column of vectors becomes several columns."""
    is_named = not isinstance(frame.columns, pd.RangeIndex)
    first_row = frame.iloc[0] if len(frame) and (frame.dtypes == "object").any() else ()
    if any(np.ndim(cell) == 1 for cell in first_row):
        frame = pd.concat([_expand_vectors(name, cells) for name, cells in frame.items()], axis=1)
    numbered = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1))
    return Columns(numbered, list(map(str, frame.columns)) if is_named else [])


def _expand_vectors(name: Any, cells: Any) -> Any:
    if np.ndim(cells.iloc[0]) != 1:
        return cells
    if len({np.shape(cell) for cell in cells}) > 1:
        raise ValueError(f"the vectors of column {name!r} differ in length")
    return pd.DataFrame(np.stack(cells), cells.index).rename(columns=lambda i: f"{name}[{i}]")


def _convert_array(array: Any) -> Columns:
    if array.dtype.kind not in "fiubc" or array.ndim not in (1, 2):
        raise ValueError(f"expected 1-D or 2-D numbers, not {array.ndim}-D {array.dtype}")
    # Every check reads one column at a time.
    return _convert_frame(pd.DataFrame(np.asfortranarray(array), copy=False))


def _select_table(key: str, choice: str | int | None, names: Iterable[str]) -> str:
    """Return the name of the sheet or array that the spec's `key` selects."""
    known = list(names)
    if choice is None and len(known) != 1:
        options = " or ".join(f"{key} = {format_toml(name)}" for name in known[:10])
        raise ValueError(f"it holds {len(known)} tables; choose one with {options}")
    if isinstance(choice, int) and -len(known) <= choice < len(known):
        return known[choice]
    if choice is not None and choice not in known:
        raise ValueError(f"it has no {key} {choice!r}; {suggest_option(choice, known)}")
    return str(choice or known[0])


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.match("__MACOSX|.*/$", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files; unpack the one with the table")
        return archive.open(names[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_OPENERS |= {".xz": lzma.open, ".zip": _open_zip}


def _read_text(spec: TableSpectrum) -> Columns:
    path, encoding, chunks = spec.location, spec.encoding or "utf-8", []
    try:
        with io.TextIOWrapper(_OPENERS.get(path.suffix.lower(), io.FileIO)(path), encoding) as file:
            while chunk := file.read(2**26):
                chunks.append(chunk)
                _check_size(file.buffer.tell(), "it unpacks to")
    except UnicodeError:
        raise TableError(
            f"it is not text in the encoding {encoding}, nor a .npy, .npz, Parquet or Excel file",
            *(Remedy("encoding", name, "reads it") for name in ("utf-16", "cp1252")),
        ) from None
    text = "".join(chunks).removeprefix("\ufeff")
    del chunks
    if re.search(r"(?im)^\s?@relation\b", text[: 2**20]):
        return _parse_arff(text)
    top = text[: 2**20].splitlines()[:200]
    has_pairs = any(":" in line.partition("#")[0] for line in top)
    if has_pairs and all(map(_LIBSVM_LINE.fullmatch, top[:-1])):
        return _parse_libsvm(text)
    return parse_text(text, spec)


def _parse_libsvm(text: str) -> Columns:
    """The label is column 0, and each feature is named by its index in the file."""
    features, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    _check_size(8 * math.prod(features.shape), "with its zeros it is")
    first = int(0 not in features.indices)
    frame = _convert_array(np.column_stack([labels, features[:, first:].toarray()])).frame
    return Columns(frame, ["label", *map(str, range(first, features.shape[1]))], is_sparse=True)


def _parse_arff(text: str) -> Columns:
    # The library refuses dates, ranges and padded labels, and truncates values of type integer.
    attribute = r"""(?im)^(\s?@attribute\s+(?:'.*?'|".*?"|\S+)\s+)"""
    text = re.sub(attribute + r"(?:integer|real|numeric)\b.*", r"\1numeric", text)
    text = re.sub(attribute + r"date\b.*", r"\1string", text)
    content = _arff.loads(re.sub(r"'(.*?)'", lambda match: f"'{match[1].strip()}'", text))
    types = {name: "category" for name, kind in content["attributes"] if isinstance(kind, list)}
    names = [name for name, _ in content["attributes"]]
    return _convert_frame(pd.DataFrame(content["data"], columns=names).astype(types))


def _read_npy(spec: TableSpectrum) -> Columns:
    with spec.location.open("rb") as file:
        return _convert_array(np.lib.format.read_array(file, allow_pickle=False))


def _read_npz(spec: TableSpectrum) -> Columns:
    """Join the main array of a .npz file with the arrays that `spec` names as columns."""
    arrays: Any
    with spec.location.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        _check_size(sum(entry.file_size for entry in arrays.zip.infolist()), "it unpacks to")
        selected = [name for name in arrays if name in spec.get_column_names()]
        others = [name for name in arrays if name not in selected]
        if spec.array or not selected or (spec.kind == "dataset" and others):
            selected.insert(0, _select_table("array", spec.array, others))
        frames = {name: _convert_array(arrays[name]).frame for name in selected}
    if len({len(frame) for frame in frames.values()}) > 1:
        raise ValueError(f"the arrays {' and '.join(frames)} differ in length")
    names = [key if f.shape[1] == 1 else f"{key}[{i}]" for key, f in frames.items() for i in f]
    return _convert_frame(pd.concat(frames.values(), axis=1).set_axis(names, axis=1))


def _read_parquet(spec: TableSpectrum) -> Columns:
    """A directory has the columns of all its files. pyarrow's default is those of the first."""
    dataset = ParquetDataset(spec.location)
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.fragments)]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    frame = pd.read_parquet(spec.location, schema=schema)
    stored = (schema.pandas_metadata or {}).get("columns", ())  # pyarrow restores only text ones
    names = {each["name"] for each in stored if each["pandas_type"] == "categorical"} & {*frame}
    return _convert_frame(frame.astype(dict.fromkeys(names, "category")))


def _read_excel(spec: TableSpectrum) -> Columns:
    """A sheet has titles and margins as a CSV file does, so it is parsed as text."""
    options: Any = {"header": None, "dtype": object, "engine": "calamine", "na_filter": False}
    sheets = pd.read_excel(spec.location, None, **options)
    names = (name for name in sheets if sheets[name].size or spec.sheet is not None)
    sheet = sheets[_select_table("sheet", spec.sheet, names)].replace(r"\s+", " ", regex=True)
    text = sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    return parse_text(text, spec.model_copy(update={"decimal": spec.decimal or "."}), "\t")


_BINARY_READERS = {".npy": _read_npy, ".npz": _read_npz}
_BINARY_READERS |= dict.fromkeys((".parquet", ".pq"), _read_parquet)
_BINARY_READERS |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_excel)
