"""The DataTree subclass that `sgdsweep.open` returns."""

from typing import Any

import xarray as xr


def drop_unused_dims(data: xr.Dataset) -> xr.Dataset:
    """Return `data` without the dimensions that none of its data variables has."""
    used = {dim for variable in data.data_vars.values() for dim in variable.dims}
    return data.drop_dims(set(data.dims) - used) if data.data_vars else data


class ResultTree(xr.DataTree):
    """A tree whose groups expose only the dimensions that their variables have.

    In a plain DataTree a group inherits all the root's dimensions, so that its data frame would
    repeat each row along them.
    """

    __slots__ = ()

    def to_dataset(self, inherit: Any = True) -> xr.Dataset:
        data = super().to_dataset(inherit)
        # xarray's own code asks for a node's own coordinates, and needs them all.
        return drop_unused_dims(data) if inherit and self.is_leaf else data

    @property
    def dataset(self) -> Any:
        return xr.DataTree(self.to_dataset()).dataset if self.is_leaf else super().dataset

    @dataset.setter
    def dataset(self, data: xr.Dataset | None) -> None:
        xr.DataTree.dataset.fset(self, data)  # type: ignore[attr-defined]

    ds = dataset

    @property
    def dims(self) -> Any:
        """The dimensions of `dataset`. With others, selecting from the whole tree would fail."""
        inherited = super().dims
        if not (self.is_leaf and self.data_vars):
            return inherited
        used = {dim for name in self.data_vars for dim in self.variables[name].dims}
        return {dim: size for dim, size in inherited.items() if dim in used}

    def to_dataframe(self, *arguments: Any, **options: Any) -> Any:
        return self.to_dataset().to_dataframe(*arguments, **options)
