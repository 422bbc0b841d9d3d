"""`sgdsweep table`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgdsweep.cli.terminal import print_lines
from sgdsweep.grid.axes import AXES
from sgdsweep.results.labels import select_labels
from sgdsweep.results.tables import table, write_table
from sgdsweep.results.text import format_number
from sgdsweep.store import reading
from sgdsweep.store.schema import COORDINATES


def show_table(store: Path, name: str, out: Path | None, settings: Mapping[str, Any]) -> None:
    """Print the table `name` for the cells that `settings` select, or write it to `out`."""
    frame = table(select_labels(reading.open(store), settings), name)
    if out:
        write_table(frame, out)
        print_lines(f"Wrote {len(frame):,} rows to {out}")
        return
    if frame.empty:
        print_lines("The table has no rows.")
        return
    # A parameter that is constant is printed once, above the table.
    constant_columns = [
        key for key in frame if _is_parameter(key) and frame[key].nunique(dropna=False) == 1
    ]
    used = {key: frame[key].iloc[0] for key in constant_columns if frame[key].iloc[0] != "none"}
    print_lines(", ".join(f"{key} = {format_number(value, 12)}" for key, value in used.items()))
    text = frame.drop(columns=constant_columns).map(
        lambda value: format_number(value) if isinstance(value, str) else value
    )
    print(text.to_string(index=False, float_format="{:.6g}".format))


def _is_parameter(column: str) -> bool:
    axis = AXES.get(column.partition("_")[0])
    return column in COORDINATES or bool(axis and axis.kinds and column != "signal_weight")
