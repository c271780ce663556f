"""Classes that are no plain containers, and how each is cut into rows and joined again.

Users register their own. PyTorch Geometric's graphs and diffusers' distributions are recognised when they are first
seen, so neither library is imported for a program that does not use it.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_REBUILD = 'Change the graphs before they are batched, or pass the list of graphs with in_dims="items".'


@dataclasses.dataclass(frozen=True)
class DataType:
    """The functions of `register_type`, and for a library's class, where its tensors are if not in its attributes."""

    rows: Callable[[Any], int] = len
    cut: Callable[[Any, slice], Any] | None = None
    join: Callable[[list[Any]], Any] | None = None
    by_members: bool = False  # each member has the batch on an axis, so it needs neither `cut` nor `join`
    members: Callable[[Any], Mapping[str, Any]] | None = None
    like: Callable[[Any, list[str], list[Any]], Any] | None = None  # a copy of the first, with these members


_registered: weakref.WeakKeyDictionary[type, DataType] = weakref.WeakKeyDictionary()
_known: weakref.WeakKeyDictionary[type, DataType | None] = weakref.WeakKeyDictionary()


def register_type(
    cls: type[T],
    *,
    rows: Callable[[T], int] | None = None,
    cut: Callable[[T, slice], T] | None = None,
    join: Callable[[list[T]], T] | None = None,
) -> type[T]:
    """Let instances of `cls`, and of its subclasses, be a wrapper's arguments and outputs. It works as a decorator.

    With no functions, each attribute is cut and joined on its own, like a dataclass's fields. Give them for a class
    whose tensors do not have one entry a row. dpfast moves the tensors among its attributes between the devices.

    Args:
        rows: How many rows a value has. The default is `len`.
        cut: Takes a value and a slice of its rows, and returns a value with just those. Without it, a class that has
            `join` goes whole to each lane.
        join: Takes the lanes' values, in order and on the output device, and returns one value.
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {cls!r}.")
    if issubclass(cls, (torch.Tensor, torch.nn.Module)) or cls.__module__ == "builtins":
        raise TypeError(f"cls is {cls.__name__}, whose handling cannot be replaced. Register a class that holds it.")
    for name, function in (("rows", rows), ("cut", cut), ("join", join)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, not {function!r}.")
    if rows is not None and cut is None:
        raise TypeError("rows is only used to cut a value. Pass cut as well.")
    if cut is not None and rows is None and not hasattr(cls, "__len__"):
        raise TypeError(f"{cls.__name__} has no __len__, so its rows cannot be counted. Pass rows.")
    known = _of_library(cls) or DataType()
    _registered[cls] = DataType(rows or len, cut, join, cut is None and join is None, known.members, known.like)
    _known.clear()
    return cls


def datatype_of(value: Any) -> DataType | None:
    cls = value.__class__
    if cls not in _known:
        _known[cls] = next((_registered[base] for base in cls.__mro__ if base in _registered), None) or _of_library(cls)
    return _known[cls]


def _of_library(cls: type) -> DataType | None:
    libraries = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if "torch_geometric" in libraries and issubclass(cls, _geometric().data.BaseData):
        if issubclass(cls, _geometric().Batch):  # it has one row for each graph, and a single graph goes whole
            return DataType(lambda batch: batch.num_graphs, _cut_batch, _join_batches, members=_members, like=_like)
        return DataType(members=_members, like=_like)
    # The latent distributions of diffusers share no base class. Each keeps its tensors as attributes, batch first.
    if "diffusers" in libraries and any(base.__name__.endswith("Distribution") for base in cls.__mro__):
        return DataType(by_members=True)
    return None


def _geometric() -> Any:
    return importlib.import_module("torch_geometric.data")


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


def _cut_batch(batch: Any, rows: slice) -> Any:
    followed = _follow_batch(batch)
    return _geometric().Batch.from_data_list(batch[rows], followed) if rows.stop > rows.start else batch


def _join_batches(batches: list[Any]) -> Any:
    followed = [_follow_batch(batch) for batch in batches]
    graphs = [graph for batch in batches for graph in batch.to_data_list()]
    return _geometric().Batch.from_data_list(graphs, followed[0])


def _follow_batch(batch: Any) -> list[str]:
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
            sized = isinstance(value, torch.Tensor) and isinstance(bounds[key], torch.Tensor) and not value.is_sparse
            if sized and value.shape[batch.__cat_dim__(key, value, store) or 0] != bounds[key][-1]:
                raise ValueError(
                    f"{name} of a Batch has changed its length, so it cannot be split by graph. {_REBUILD}"
                )
        elif stem in bounds and ending in ("batch", "ptr"):
            followed.append(stem)
        elif key not in ("batch", "ptr", "num_nodes"):
            raise ValueError(f"{name} was added to a Batch, so it cannot be split by graph. {_REBUILD}")
    return followed
