"""Read a store's metadata: its attributes, its spec and its nodes (groups and arrays).

A node is *managed* if sgdsweep wrote it. Any other node is the user's, and is never deleted.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES, find_dim
from sgdsweep.grid.sweep import TOP_LEVEL_DEFAULTS
from sgdsweep.spec.base import to_list
from sgdsweep.spec.processes import Observable
from sgdsweep.store import files, legacy_formats, schema

# The subdirectory that holds a store's successor: while it is built, once it is complete, and
# once the old files are deleted.
NEW, READY, MOVING = ".sgdsweep-new", ".sgdsweep-ready", ".sgdsweep-moving"
RERUN = ".sgdsweep-longer"  # the successor, while the trials are simulated again to record more
LOCK = ".sgdsweep-lock"
Metadata = dict[str, Any]  # the content of a node's zarr.json
_COORDINATE_NAMES = schema.COORDINATES.keys() | {
    f"{key}_{field}" for key in AXES for kind in AXES[key].kinds for field in kind.model_fields
}


def resolve_store_path(given_path: str | PathLike[str]) -> Path:
    """Return the absolute path of a store, which need not exist. Raises InputError if unusable."""
    if "://" in str(given_path):
        raise InputError(f"{given_path} is a URL; give a path on this machine")
    try:
        path = Path(given_path).expanduser().resolve()
        path.stat()
    except FileNotFoundError:
        pass
    except (RuntimeError, OSError, ValueError) as error:  # no such user, or a loop of links
        raise InputError(f"cannot use the path {given_path}: {error}") from None
    return path


def read_node(directory: Path) -> Metadata:
    """Return the zarr.json in `directory`, or {} if it is missing or damaged."""
    try:
        return dict(json.loads((directory / "zarr.json").read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
        return {}
    except OSError as error:
        raise InputError(f"cannot read {directory}: {error.strerror}") from None


def read_store_attrs(path: Path, root: Metadata | None = None) -> dict[str, Any] | None:
    """Return the attributes of the store at `path`, or None if it is not an sgdsweep store."""
    attrs = dict((read_node(path) if root is None else root).get("attributes", {}))
    if "sgdsweep_format" in attrs:
        return {**legacy_formats.DEFAULT_ATTRS, **attrs}
    # xarray replaces the root's attributes when it adds a variable, and a power cut may empty them.
    backup = read_node(path / schema.BACKUP_GROUP).get("attributes", {}).get("root_attrs")
    return {**legacy_formats.DEFAULT_ATTRS, **json.loads(backup), **attrs} if backup else None


def is_being_replaced(path: Path) -> bool:
    """Return whether a swap has started and not finished."""
    return files.exists(path / READY) or files.exists(path / MOVING)


def require_store(path: Path, root: Metadata | None = None) -> dict[str, Any]:
    """Return the attributes of the store at `path`. Raises InputError if it cannot be read."""
    attrs = read_store_attrs(path, root)
    if is_being_replaced(path) or (attrs is None and (path / NEW).exists()):
        raise InputError(f"{path} is being rebuilt; if no run is going on, run its spec again")
    if attrs is None:
        reason = "is not an sgdsweep store" if path.exists() else "does not exist"
        raise InputError(f"{path} {reason}; give the path that `sgdsweep run` printed")
    if attrs["sgdsweep_format"] > schema.FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer sgdsweep; upgrade to read it")
    return attrs


def get_consolidated_nodes(root: Metadata) -> dict[str, Metadata]:
    """Return the metadata of each node that the root lists, by path."""
    return dict((root.get("consolidated_metadata") or {}).get("metadata", {}))


def is_coordinate(name: str, attrs: Mapping[str, Any]) -> bool:
    """Return whether the array with this name and these attributes is a managed coordinate."""
    # Only its description identifies the coordinate for a parameter of a user's function.
    expected = schema.get_parameter_attrs(*name.partition("_")[::2])["description"]
    return name in _COORDINATE_NAMES or attrs.get("description") == expected


def is_managed_node(node: str, metadata: Metadata) -> bool:
    """Return whether sgdsweep wrote the node with this path and metadata."""
    group, _, name = node.rpartition("/")
    if node in schema.GROUPS or node in schema.DECLARED_NODES:
        return True
    attrs = metadata.get("attributes", {})
    is_marked = attrs.get(schema.NAME_ATTR) == name
    return group in schema.GROUPS and (is_marked or is_coordinate(name, attrs))


def require_unused_names(observables: Iterable[Observable], coordinates: Iterable[str]) -> None:
    """Raise InputError if an array of a user's observable would get the name of another node."""
    used = {*coordinates, *_COORDINATE_NAMES, *schema.GROUPS, *schema.OBSERVABLE_COORDINATES}
    parts = (*schema.ROOT_PARTS, "bands")
    # Some file systems ignore case.
    used = set(map(str.lower, used.union(*map(schema.get_variables, parts))))
    for observable in (observable for observable in observables if observable.digest):
        variables = (v for part in parts for v in schema.get_variables(part, [observable]).values())
        for name in *(v.name for v in variables if v.observable), *observable.dims:
            if name.lower() in used or not name.isidentifier():
                raise InputError(
                    f"observables: {observable.name!r} needs the name {name!r}, which a store "
                    "reserves or cannot hold; rename the function"
                )
            used.add(name.lower())


def list_managed_nodes(path: Path) -> list[str]:
    """Return the paths of the managed nodes whose directories exist, except for the root."""
    directories = (directory for group in schema.GROUPS for directory in (path / group).glob("*/"))
    nodes = (directory.relative_to(path).as_posix() for directory in directories)
    return [n for n in nodes if is_managed_node(n, {}) or is_managed_node(n, read_node(path / n))]


def is_chunk(name: str) -> bool:
    """Return whether `name` is the name of a chunk file."""
    return bool(re.fullmatch(r"c(\.\d+)*", name)) or legacy_formats.is_partial_chunk(name)


def get_spec(data: Any) -> dict[str, Any]:
    """Return the resolved spec of a store or of a selection of its root; {} if it has none."""
    return parse_spec(data.attrs["spec"]) if "spec" in data.attrs else {}


@functools.lru_cache(maxsize=8)
def parse_spec(text: str) -> dict[str, Any]:
    """Parse a stored spec, with defaults for the keys of later releases. The result is shared."""
    spec: dict[str, Any] = TOP_LEVEL_DEFAULTS | json.loads(text)
    for key, axis in spec["grid"].items():
        kinds = {kind.kind for kind in AXES[key].kinds} if key in AXES else None
        if kinds is None or (
            kinds and any(entry["kind"] not in kinds for entry in _get_built_in_entries(axis))
        ):
            raise InputError(f"the store's {key} is from a newer sgdsweep; upgrade to read it")
    legacy_formats.add_intercept_decay(spec["grid"])
    grid, given_parameters = {}, {AXES[key].parameter for key in spec["grid"]}
    for key, axis in AXES.items():
        if key in spec["grid"]:
            grid[key] = spec["grid"][key]
        # σ has no default here, since it may be fitted.
        elif key not in given_parameters and key != "sigma" and axis.default is not None:
            grid[key] = {"kind": axis.default, "name": axis.default} if axis.kinds else axis.default
        for entry in _get_built_in_entries(grid[key]) if key in grid and axis.kinds else ():
            (kind,) = (kind for kind in axis.kinds if kind.kind == entry["kind"])
            for name, field in kind.model_fields.items():
                if not field.is_required() and field.default is not None:
                    entry.setdefault(name, field.default)
    return spec | {"grid": grid}


def _get_built_in_entries(axis: Any) -> list[Any]:
    """Return the entries of an axis of kinds, except for users' functions."""
    return [entry for entry in to_list(axis) if "digest" not in entry]


def get_horizon_dependent_labels(spec: Mapping[str, Any], key: str) -> list[str]:
    """Return the labels along `key`, one of HORIZON_AXES, that stretch with the horizon."""
    stretching = {kind.kind for kind in AXES[key].kinds if getattr(kind, "stretches", False)}
    entries = to_list(spec["grid"][key])
    return [each["name"] for each in entries if each["kind"] in stretching or each.get("warmup")]


def get_labels(axis: Any) -> list[Any]:
    """Return the labels, or the numbers, of an axis of a resolved spec."""
    return [value["name"] if isinstance(value, dict) else value for value in to_list(axis)]


def get_risk_name(attrs: Mapping[Any, Any]) -> str:
    """Return what `risk` means in the store with these attributes."""
    grid = parse_spec(attrs["spec"])["grid"]
    is_mixture = [law["kind"] == "mixture" for law in to_list(grid.get("features", []))]
    if any(is_mixture):
        return "loss" if all(is_mixture) else "excess risk or loss"
    is_table = [spectrum["kind"] == "dataset" for spectrum in to_list(grid["spectrum"])]
    if not any(is_table) or not find_dim("samples", grid):
        return "excess risk"
    if not legacy_formats.has_held_out_risk(attrs):
        return "excess risk, training rows included"
    return "held-out loss" if all(is_table) else "excess risk or held-out loss"
