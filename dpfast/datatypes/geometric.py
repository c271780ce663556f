"""PyTorch Geometric's graphs. A `Batch` has one row for each graph, and a single graph goes whole."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch_geometric.data import Batch  # type: ignore[import-untyped]
from torch_geometric.data.data import BaseData  # type: ignore[import-untyped]

from .registry import DataType

_REBUILD = 'Change the graphs before they are batched, or pass the list of graphs with in_dims="items".'


def describe(cls: type) -> DataType | None:
    if issubclass(cls, Batch):
        return DataType(lambda batch: batch.num_graphs, _cut, _join, members=_members, like=_like)
    return DataType(members=_members, like=_like) if issubclass(cls, BaseData) else None


def _places(graph: Any) -> Iterator[tuple[str, Any, str]]:
    """Each attribute's name, its store and its key there. A heterogeneous graph has a store for each type."""
    for store in graph.stores:
        for key in store:
            yield key if store._key is None else f"{store._key}.{key}", store, key


def _members(graph: Any) -> dict[str, Any]:
    return {name: store[key] for name, store, key in _places(graph)}


def _like(template: Any, names: list[str], values: list[Any]) -> Any:
    graph, members = copy.copy(template), dict(zip(names, values, strict=True))
    for name, store, key in list(_places(graph)):
        store[key] = members[name]
    return graph


def _cut(batch: Any, rows: slice) -> Any:
    followed = _followed(batch)
    return Batch.from_data_list(batch[rows], followed) if rows.stop > rows.start else batch


def _join(batches: list[Any]) -> Any:
    followed = [_followed(batch) for batch in batches]
    return Batch.from_data_list([graph for batch in batches for graph in batch.to_data_list()], followed[0])


def _followed(batch: Any) -> list[str]:
    """The `follow_batch` that it was made with, once it is sure that its record of each graph's extent still holds.

    PyG takes a batch apart by that record alone, and would drop what was added or resized since.
    """
    if not hasattr(batch, "_slice_dict"):
        raise ValueError("A Batch that was put together by hand has no record of its graphs. Use Batch.from_data_list.")
    followed = []
    for name, store, key in _places(batch):
        bounds = batch._slice_dict if store._key is None else batch._slice_dict.get(store._key, {})
        value, (stem, _, ending) = store[key], key.rpartition("_")
        if key in bounds:
            sized = isinstance(value, Tensor) and isinstance(bounds[key], Tensor) and not value.is_sparse
            if sized and value.shape[batch.__cat_dim__(key, value, store) or 0] != bounds[key][-1]:
                raise ValueError(
                    f"{name} of a Batch has changed its length, so it cannot be split by graph. {_REBUILD}"
                )
        elif stem in bounds and ending in ("batch", "ptr"):
            followed.append(stem)
        elif key not in ("batch", "ptr", "num_nodes"):
            raise ValueError(f"{name} was added to a Batch, so it cannot be split by graph. {_REBUILD}")
    return followed
