"""The layout of a sweep's store: which variables it has, and how they are cut into chunks."""

import json
import math
import platform
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import version
from typing import Any

from sgdsweep.arrays import Labelled
from sgdsweep.errors import InputError
from sgdsweep.grid.axes import AXES
from sgdsweep.grid.cells import Cells
from sgdsweep.reduce import REDUCTIONS
from sgdsweep.reduce.declaration import Reduction
from sgdsweep.simulate.generators.distributions import SAMPLER_VERSION
from sgdsweep.store import legacy_formats, schema
from sgdsweep.store.chunks import fit_chunk_shape
from sgdsweep.store.compatibility import has_same_times
from sgdsweep.store.coordinates import (
    DERIVED_COORDINATES,
    build_coordinates,
    build_observable_coordinates,
    get_grid_dims,
)
from sgdsweep.store.layout import StoreLayout
from sgdsweep.store.metadata import get_risk_name, parse_spec, require_unused_names
from sgdsweep.store.schema import VariableSchema
from sgdsweep.store.store import Store
from sgdsweep.version import get_fingerprint

CHUNK_BYTES = 24 * 2**20  # large enough for few files, small enough to read for one cell
REDUCTION_BYTES = 48 * 2**20  # that one task reduces across cells
_CHUNK_CELLS, _CHUNK_SPECTRA = 2000, 64
_LIBRARIES = ("numpy", "numba", "scipy", "xarray", "zarr", "distributed")
_CURRENT = {"sgdsweep_format": schema.FORMAT_VERSION, "complete": 0}


def build_sweep_layout(cells: Cells, old: Store | None = None) -> StoreLayout:
    """Return the layout of the sweep of `cells`. `old` is the existing store that it extends."""
    versions = {"sgdsweep": get_fingerprint(), "python": platform.python_version()}
    digests = {name: source.digest for name, source in cells.problems.sources.items()}
    attrs = _CURRENT | {
        "theory_version": schema.THEORY_VERSION,
        "sampler_version": SAMPLER_VERSION,
        # As JSON text, which any format that xarray writes can hold.
        "spec": json.dumps(cells.sweep.to_dict()),
        "inputs": json.dumps(digests),
        "observables": schema.encode_observables(
            cells.sweep.observable_definitions, cells.observable_sizes
        ),
        "versions": json.dumps(versions | {name: version(name) for name in _LIBRARIES}),
        "failed_trials": 0,
        "failures": "[]",
    }
    spec = parse_spec(str(attrs["spec"]))
    derived = {str(name): values for name, values in cells.parameters.variables.items()}
    derived |= cells.step_size_coordinates
    # Stored trials are simulated again for what they lack only if a reduction reads it.
    same = old and old.spec["targets"] == spec["targets"] and has_same_times(old.spec, spec)
    read = {
        name
        for each in REDUCTIONS.values()
        if not each.get_missing_requirement(spec)
        for name in each.inputs
    }
    return _build_layout(
        attrs,
        derived,
        set(legacy_formats.get_unrecorded_variables(old.arrays) if old and same else ()) - read,
    )


def build_stored_layout(store: Store) -> StoreLayout:
    """Return the layout of the trials and predictions of `store`, with the current reductions."""
    derived = {}
    for name in DERIVED_COORDINATES:
        if name in store.arrays and name not in store.spec["grid"]:
            if (values := store.read_coordinate(name)) is None:
                raise InputError(f"{store.path} has lost its {name}; running its spec repairs it")
            derived[name] = values
    attrs = store.attrs | _CURRENT
    attrs.pop("coordinates", None)
    kept = [*schema.ROOT_PARTS, *legacy_formats.get_frozen_groups(store.arrays)]
    nodes = (schema.get_node_path(p, name) for p in kept for name in schema.get_variables(p))
    return _build_layout(attrs, derived, {node for node in nodes if node not in store.arrays})


def _build_layout(
    attrs: dict[str, Any], derived: Mapping[str, Labelled], left_out: Collection[str]
) -> StoreLayout:
    spec = parse_spec(attrs["spec"])
    coords = build_coordinates(spec, derived)
    observables = list(map(schema.get_observables(attrs).__getitem__, spec["observables"]))
    require_unused_names(observables, coords)
    coords |= build_observable_coordinates(attrs)
    sizes = {name: coord.size for name, coord in coords.items() if coord.dims == (name,)}
    parts: dict[str, list[VariableSchema]] = {}
    for part in schema.PARTS:
        variables = list(schema.get_variables(part, observables).values())
        if part in REDUCTIONS:
            variables = _select_reduced_variables(REDUCTIONS[part], variables, spec, sizes)
        for variable in variables:
            # A dimension of length 0 would leave every table of the store without rows.
            is_empty = not all(sizes[dim] for dim in variable.extra)
            if not is_empty and schema.get_node_path(part, variable.name) not in left_out:
                long_name = variable.long_name.replace("excess risk", get_risk_name(attrs))
                parts.setdefault(part, []).append(variable._replace(long_name=long_name))
    return StoreLayout(attrs, coords, parts, _choose_chunk_shapes(parts, spec, sizes))


def _select_reduced_variables(
    reduction: Reduction, variables: list[VariableSchema], spec: Any, sizes: Mapping[str, int]
) -> list[VariableSchema]:
    if reduction.get_missing_requirement(spec):
        return []
    whole = reduction.get_reduced_dims(spec, sizes)
    return [
        variable._replace(without=tuple(dim for dim in variable.without if dim in whole))
        for variable in variables
        if (variable.predicted or spec["trials"]) and variable.across in ("", *whole)
    ]


def _choose_chunk_shapes(
    parts: Mapping[str, list[VariableSchema]], spec: Any, sizes: Mapping[str, int]
) -> dict[str, dict[str, int]]:
    dims = get_grid_dims(spec)

    def count_cell_bytes(variables: Iterable[VariableSchema]) -> int:
        return 1 + sum(8 * math.prod(sizes[dim] for dim in v.extra) for v in variables)

    # Chunks span the axes that share draws first, then d, which reductions often need whole.
    order = sorted(dims, key=lambda dim: (AXES[dim].shares_draws, dim == "d"))
    grid = {dim: sizes[dim] for dim in order}
    root = {variable.name: variable for part in schema.FLAGS for variable in parts.get(part, ())}
    cells = fit_chunk_shape(grid, min(_CHUNK_CELLS, CHUNK_BYTES // count_cell_bytes(root.values())))
    shapes = {"predictions": cells}
    if "trials" in parts:
        one_trial = math.prod(cells.values()) * count_cell_bytes(parts["trials"]) / sizes["trial"]
        shapes["trials"] = cells | fit_chunk_shape(
            {"trial": sizes["trial"]}, int(CHUNK_BYTES / one_trial)
        )
    for part, max_count in ("limits", _CHUNK_CELLS), ("spectra", _CHUNK_SPECTRA):
        shapes[part] = fit_chunk_shape(
            {dim: sizes[dim] for dim in parts[part][0].get_dims(dims) if dim in grid}, max_count
        )
    for part in parts.keys() & REDUCTIONS.keys():
        whole = REDUCTIONS[part].get_reduced_dims(spec, grid)
        # One that fits in the chunks of cells shares their task.
        shapes[part] = cells
        if any(cells[dim] < grid[dim] for dim in whole):
            read = count_cell_bytes(root[name] for name in REDUCTIONS[part].get_input_names(root))
            shapes[part] = fit_chunk_shape(grid, REDUCTION_BYTES // read, whole)
    return shapes
