"""The classes that users have registered, and those of other libraries, which are looked up when first seen.

What dpfast knows about one class.
"""

from __future__ import annotations

import dataclasses
import importlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch


@dataclasses.dataclass(frozen=True)
class DataType:
    """The functions of `register_type`, and for a library's class, where its tensors are if not in its attributes."""

    rows: Callable[[Any], int] = len
    cut: Callable[[Any, slice], Any] | None = None
    join: Callable[[list[Any]], Any] | None = None
    by_members: bool = False  # each member has the batch on an axis, so it needs neither `cut` nor `join`
    members: Callable[[Any], Mapping[str, Any]] | None = None
    like: Callable[[Any, list[str], list[Any]], Any] | None = None  # a copy of the first, with these members


T = TypeVar("T")

_LIBRARIES = {"diffusers": ".diffusers", "torch_geometric": ".geometric"}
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
    for base in cls.__mro__:
        if module := _LIBRARIES.get(base.__module__.partition(".")[0]):
            return importlib.import_module(module, __package__).describe(cls)
    return None
