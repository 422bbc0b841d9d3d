"""A store as tidy tables."""

import math
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.results.fits import tabulate_fits
from sgdsweep.results.text import escape_formula
from sgdsweep.spec.base import suggest_option
from sgdsweep.store import schema
from sgdsweep.store.metadata import get_spec
from sgdsweep.store.reading import StoreLike, ensure_tree

MAX_VALUES = 5 * 10**8
# The columns of each observable. A name without braces appears once, among those of the risk.
_CURVE_COLUMNS = (
    *("{}_median", "{}_median_low", "{}_median_high", "{}_quantile", "{}_mean", "expected_{}"),
    *("volterra", "predicted_risk", "prediction", "{}_std", "predicted_std"),
)


def table(store: StoreLike | xr.Dataset, name: str = "final") -> pd.DataFrame:
    """Return a table with a column for each axis, and each measured value beside its prediction.

    Args:
        store: A path, an opened store or a selection of one, or what `predict` returned.
        name: "final" for the last time, "curves" for all times, "fits", or the name of a group.
            An observable's name gives its curves, with a row for each element if it is an array.

    Returns:
        A DataFrame with a row for each cell and process, and for each time if it has times.

    Raises:
        InputError: If the store has no such table, or it would hold over `MAX_VALUES` values.

    >>> import sgdsweep
    >>> grid = {"spectrum": "isotropic", "d": [8, 16], "gamma": 1}
    >>> sweep = sgdsweep.Sweep(trials=0, processes=["sgd"], grid=grid, time={"stop": 2})
    >>> table(sgdsweep.predict(sweep))[["d", "step"]].values.tolist()
    [[8, 16], [16, 32]]
    """
    tree = xr.DataTree(store) if isinstance(store, xr.Dataset) else ensure_tree(store)
    stored = [str(key).removeprefix("expected_") for key in tree.data_vars]
    observables = {x: each for x, each in schema.get_observables(tree.attrs).items() if x in stored}
    if name in ("final", "curves", *observables):
        scalars = [x for x, each in observables.items() if not each.dims]
        data = _collect_curves(tree, [name] if name in observables else scalars)
        return _make_frame(data.isel(t=-1) if name == "final" and "t" in data.dims else data)
    if name == "fits":
        fits = tabulate_fits(tree)
        cells = pd.DataFrame(fits.cell.tolist(), index=fits.index)  # empty along a fitted axis
        return pd.concat([fits[["group", "variable"]], cells, fits.loc[:, "measured":]], axis=1)
    order = schema.get_variables(name) if name in schema.PARTS else ()
    if name in tree.children:
        # An array observable would repeat every other row for each element; it has its own table.
        array_dims = [dim for each in observables.values() for dim in each.dims]
        return _make_frame(tree[name].to_dataset().drop_dims(array_dims, errors="ignore"), order)
    if name not in REDUCTIONS:
        known = ["final", "curves", "fits", *tree.children, *observables]
        raise InputError(f"there is no table {name!r}; {suggest_option(name, known)}")
    if requirement := REDUCTIONS[name].get_missing_requirement(get_spec(tree)):
        raise InputError(f"the table {name!r} needs a sweep with {requirement}")
    return _make_frame(REDUCTIONS[name](tree), order)


def _collect_curves(tree: xr.DataTree, observables: list[str]) -> xr.Dataset:
    """Return the bands of `observables` beside their predictions."""
    data = tree.to_dataset()
    if "bands" in tree.children:
        bands = tree["bands"].variables
        data = data.assign({name: bands[name] for name in (*tree["bands"].data_vars, "q")})
    names = ["step", *(column.format(name) for name in observables for column in _CURVE_COLUMNS)]
    names = [n for n in names if "risk" in observables or n not in _CURVE_COLUMNS]
    return data[[name for name in dict.fromkeys(names) if name in data]]


def _make_frame(data: xr.Dataset, order: Iterable[str] = ()) -> pd.DataFrame:
    """Flatten `data`, with the variables named in `order` first and codes as their names."""
    columns: dict[str, Labelled] = {}
    for name in dict.fromkeys([*(n for n in order if n in data), *map(str, data.data_vars)]):
        values = data[name].variable
        if "q" in values.dims:  # as columns; as rows, they would repeat every other value
            columns |= {f"{name}_{q:g}": values.isel(q=i) for i, q in enumerate(data["q"].values)}
        else:
            columns[name] = values
    data = xr.Dataset(columns, data.drop_dims("q", errors="ignore").coords)
    dims = [dim for dim in dict.fromkeys([*AXES, "process", *data.dims]) if dim in data.dims]
    if (row_count := math.prod(data.sizes.values())) * len(data.variables) > MAX_VALUES:
        hint = "pass a selection, as table(tree.sel(d=64))"
        raise InputError(f"the table would have {row_count:,} rows; {hint}")
    frame = (
        data.to_dataframe(dims) if dims else data.expand_dims("row").to_dataframe()
    ).reset_index()
    for name in columns:
        if meanings := data[name].attrs.get("flag_meanings"):
            words = ["" if word == "fitted" else word for word in meanings.split()]
            frame[name] = frame[name].map(dict(enumerate(words)) | {-1: "unfinished"})
    others = sorted(str(name) for name in data.coords if name not in dims)
    return frame[[*(dim for dim in dims if dim in data.coords), *others, *columns]]


def encode_csv(frame: pd.DataFrame) -> bytes:
    """Return `frame` as CSV, with a byte-order mark so that Excel reads γ."""
    texts = frame.select_dtypes(["object", "str"]).map(escape_formula)
    return str(frame.assign(**texts).to_csv(index=False)).encode("utf-8-sig")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as CSV or Parquet, by the suffix of `path`."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise InputError(f"{path}: the name has to end in .csv or .parquet")
    write_file(path, encode_csv(frame) if suffix == ".csv" else frame.to_parquet(index=False))


def write_file(path: Path, content: bytes) -> None:
    """Write `content`, creating the directory. Raises InputError if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
