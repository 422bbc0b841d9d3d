"""Frozen dataclasses that are JAX pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declare a hashable field that is part of the compiled program, such as a shape."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True)
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are traced, except those of `static_field`.

    A new value of a traced field reuses the compiled program.
    """
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
