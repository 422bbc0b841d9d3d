"""Write a store's structure: its metadata and its coordinates.

Zarr would take longer to create them than a small sweep takes to run (see docs/performance.md).
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgdsweep.store import files
from sgdsweep.store.array import ChunkedArray, build_metadata
from sgdsweep.store.layout import ChunkShapes, StoreLayout
from sgdsweep.store.metadata import Metadata, is_managed_node
from sgdsweep.store.schema import BACKUP_GROUP, get_node_path


def write_structure(
    path: Path, layout: StoreLayout, chunks: ChunkShapes, old_nodes: Mapping[str, Metadata]
) -> None:
    """Write the files of `layout` that are missing or differ. Variables start as fill values.

    `old_nodes` is the metadata of the store that this replaces or repairs, by path. The user's
    attributes in it are kept, and the user's arrays stay in the consolidated metadata.
    """
    nodes: dict[str, Metadata] = {}
    contents: dict[Path, bytes] = {}

    def merge_attrs(node: str, attrs: Mapping[Any, Any]) -> dict[str, Any]:
        return {**old_nodes.get(node, {}).get("attributes", {}), **attrs}

    def add_array(node: str, dims: Any, dtype: str, attrs: Mapping[Any, Any]) -> ChunkedArray:
        sizes = {dim: layout.sizes[dim] for dim in dims}
        nodes[node] = build_metadata(sizes, chunks[node], dtype, merge_attrs(node, attrs))
        return ChunkedArray(path / node, nodes[node])

    for group, coords in layout.get_group_coordinates().items():
        attrs = {"coordinates": " ".join(name for name in coords if name not in layout.sizes)}
        if not group:
            attrs = root_attrs = attrs | layout.attrs
        elif group == BACKUP_GROUP:
            attrs["root_attrs"] = json.dumps(root_attrs)
        attrs = merge_attrs(group, attrs)
        nodes[group] = {"attributes": attrs, "zarr_format": 3, "node_type": "group"}
        for name, coord in coords.items():
            dtype = "string" if coord.dtype == object else coord.dtype.name
            array = add_array(get_node_path(group, name), coord.dims, dtype, coord.attrs)
            contents[array.get_chunk_file({})] = b"".join(array.encode({}, coord.values))
    for part, variables in layout.parts.items():
        for variable in variables:
            node, dims = get_node_path(part, variable.name), variable.get_dims(layout.grid_dims)
            add_array(node, dims, variable.dtype, variable.attrs)
    root = nodes.pop("")
    user_nodes = {node: meta for node, meta in old_nodes.items() if not is_managed_node(node, meta)}
    nodes[""] = root | _consolidate(nodes | user_nodes)  # so the root is written last
    contents |= {path / n / "zarr.json": json.dumps(meta).encode() for n, meta in nodes.items()}
    for file, content in contents.items():
        if not file.parent.is_dir():
            files.modify(file.parent, Path.mkdir, parents=True)
            file.write_bytes(content)
        elif not file.exists() or file.read_bytes() != content:
            files.write(file, content)


def _consolidate(nodes: Mapping[str, Metadata]) -> Metadata:
    """Return the entry of a group's zarr.json that lists `nodes`, in the order that Zarr uses."""
    listed: dict[str, Metadata] = {}
    for node in sorted(nodes, key=lambda node: (node.count("/"), node.casefold())):
        if "/" not in node or node.rpartition("/")[0] in listed:  # a user's group may be gone
            listed[node] = nodes[node] | ({} if "shape" in nodes[node] else _consolidate({}))
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": listed}
    }
