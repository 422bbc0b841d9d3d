"""Find a store's cells by the labels that people type, in a URL or after `--set`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.errors import InputError
from sgdsweep.spec.base import suggest_option, to_list


def parse_settings(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return key and value `pairs` as a dict, with a list for a key that is repeated."""
    settings: dict[str, list[str]] = {}
    for key, value in pairs:
        settings.setdefault(key, []).append(value)
    return {key: values if len(values) > 1 else values[0] for key, values in settings.items()}


def get_coordinate(tree: xr.DataTree, name: str) -> Any:
    """Return the coordinate `name` of the first group that has it."""
    return next(node.coords.variables[name] for node in tree.subtree if name in node.coords)


def list_kinds(spec: Mapping[str, Any], key: str) -> set[str]:
    """Return the kinds on the axis `key` of a store's `spec`, whatever their labels."""
    return {entry["kind"] for entry in to_list(spec["grid"].get(key, []))}


def format_label(value: Any) -> str:
    """Return a coordinate's value as a URL gives it."""
    return value if isinstance(value, str) else f"{value:.12g}"


def list_labels(tree: xr.DataTree, dim: str) -> list[str]:
    return [format_label(value) for value in get_coordinate(tree, dim).values.ravel().tolist()]


def find_index(tree: xr.DataTree, dim: str, value: Any) -> int:
    """Return the index of `value` along `dim`, or raise an InputError that names the nearest."""
    if isinstance(value, list):
        raise InputError(f"give one value of {dim} here, not {len(value)}")
    labels, values = list_labels(tree, dim), get_coordinate(tree, dim).values.ravel()
    label, nearest = str(value), None
    if values.dtype.kind in "if":
        with contextlib.suppress(ValueError):
            label = format_label(float(value))
            nearest = None if label in labels else labels[np.abs(values - float(value)).argmin()]
    if label not in labels:
        remedy = f"the nearest is {nearest}" if nearest else suggest_option(label, labels)
        raise InputError(f"{dim} = {value} is not in the store; {remedy:.200}")
    return labels.index(label)


def select_labels(tree: xr.DataTree, settings: Mapping[str, Any]) -> xr.DataTree:
    """Return `tree` with only the values of `settings` along their dimensions."""
    dims = {str(dim) for node in tree.subtree for dim in node.dims if dim in node.coords}
    for key in settings.keys() - dims:
        hint = suggest_option(key, dims)
        raise InputError(f"--set {key}: the store has no such dimension; {hint}")
    indices = {
        dim: sorted({find_index(tree, dim, value) for value in to_list(values)})
        for dim, values in settings.items()
    }
    return tree.isel(indices, missing_dims="ignore") if indices else tree
