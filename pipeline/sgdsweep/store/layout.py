"""The structure of a store: its attributes, coordinates, variables and chunk shapes."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from sgdsweep.arrays import Labelled
from sgdsweep.store.chunks import Region, get_region_shape
from sgdsweep.store.coordinates import get_grid_dims
from sgdsweep.store.metadata import parse_spec
from sgdsweep.store.schema import ROOT_PARTS, VariableSchema, get_group, get_node_path

ChunkShapes = dict[str, tuple[int, ...]]  # by the path of each array


@dataclass(frozen=True)
class StoreLayout:
    """What a sweep's store will contain. It is known before anything is written."""

    attrs: dict[str, Any]
    coords: dict[str, Labelled]
    parts: dict[str, list[VariableSchema]]
    chunk_shapes: dict[str, dict[str, int]]  # by part, for the dimensions that its chunks divide

    @property
    def spec(self) -> dict[str, Any]:
        return parse_spec(self.attrs["spec"])

    @property
    def grid_dims(self) -> tuple[str, ...]:
        return get_grid_dims(self.spec)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: coord.size for name, coord in self.coords.items() if coord.dims == (name,)}

    @functools.cached_property
    def root_variables(self) -> dict[str, VariableSchema]:
        return {v.name: v for part in ROOT_PARTS for v in self.parts.get(part, ())}

    def get_dims(self, name: str) -> tuple[str, ...]:
        """Return the dimensions of the root's variable `name`."""
        return self.root_variables[name].get_dims(self.grid_dims)

    def allocate(self, names: Iterable[str], region: Region) -> dict[str, Any]:
        """Return an array of fill values over `region` for each of the root's variables `names`."""
        shapes = {name: get_region_shape(region, self.get_dims(name), self.sizes) for name in names}
        return {name: np.full(shapes[name], self.root_variables[name].fill) for name in shapes}

    def build_dataset(self, values: Mapping[str, Any], region: Region) -> xr.Dataset:
        """Return the root's variables with `values` over `region`, and their coordinates."""
        variables = {n: (self.get_dims(n), values[n], self.root_variables[n].attrs) for n in values}
        coords = self.get_coordinates({dim for name in values for dim in self.get_dims(name)})
        return xr.Dataset(
            variables,
            {name: coord.isel(region, missing_dims="ignore") for name, coord in coords.items()},
            {key: self.attrs[key] for key in ("spec", "observables", "versions", "theory_version")},
        )

    def replace_coordinates(self, **values: Any) -> StoreLayout:
        """Return a copy in which the named coordinates have other values."""
        changed = {name: self.coords[name].copy(data=data) for name, data in values.items()}
        return replace(self, coords=self.coords | changed)

    def get_group_coordinates(self) -> dict[str, dict[str, Labelled]]:
        """Return, for each group, the coordinates whose dimensions its variables have."""
        dims = {"": {"knot"}}  # no variable has it, but the root stores the optimal schedules
        for part, variables in self.parts.items():
            for variable in variables:
                dims.setdefault(get_group(part), set()).update(variable.get_dims(self.grid_dims))
        return {group: self.get_coordinates(group_dims) for group, group_dims in dims.items()}

    def get_coordinates(self, dims: Collection[Any]) -> dict[str, Labelled]:
        """Return the coordinates whose dimensions are all in `dims`."""
        return {name: coord for name, coord in self.coords.items() if set(coord.dims) <= set(dims)}

    def iter_arrays(self) -> Iterator[tuple[str, str, tuple[str, ...]]]:
        """Yield the path, part and dimensions of each array. A coordinate's part is ""."""
        for group, coords in self.get_group_coordinates().items():
            for name, coord in coords.items():
                yield get_node_path(group, name), "", tuple(map(str, coord.dims))
        for part, variables in self.parts.items():
            for variable in variables:
                yield get_node_path(part, variable.name), part, variable.get_dims(self.grid_dims)

    def choose_chunk_shapes(self, history: Mapping[str, Collection[int]]) -> ChunkShapes:
        """Return a chunk shape for each array whose element count is not in its `history`.

        A reader with outdated metadata then fails, and cannot mistake one cell for another.
        """
        sizes, shapes = self.sizes, {}
        for node, part, dims in self.iter_arrays():
            chunk = {dim: self.chunk_shapes.get(part, {}).get(dim, sizes[dim]) for dim in dims}
            whole_dims = [dim for dim in dims if chunk[dim] >= sizes[dim]]
            while dims and math.prod(chunk.values()) in history.get(node, ()):
                if not whole_dims:
                    last_dim = [dim for dim in dims if dim in self.grid_dims][-1]
                    return self._widen_chunks(last_dim).choose_chunk_shapes(history)
                chunk[max(whole_dims, key=sizes.__getitem__)] += 1  # padding beyond the array
            shapes[node] = tuple(chunk.values())
        return shapes

    def _widen_chunks(self, dim: str) -> StoreLayout:
        """Lengthen the chunks of every part along `dim`, so that equal regions stay equal."""
        widened = {
            part: shape | {dim: min(shape[dim] + 1, self.sizes[dim])}
            for part, shape in self.chunk_shapes.items()
            if dim in shape
        }
        return replace(self, chunk_shapes=self.chunk_shapes | widened)
