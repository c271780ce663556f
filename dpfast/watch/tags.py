"""What the watch knows of a tensor. One with no tag is the same in every lane, and on one device."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from .. import _torch
from ..rules import Cut, Pool


@dataclasses.dataclass(eq=False)
class Batch:
    """Rows that are cut among the lanes: the call's own, another argument's, or those that a mask has picked."""

    sizes: tuple[int, ...]  # in the watched shard, in the others, and last on one device
    is_ordered: bool = True  # whether the lanes' rows, end to end, are one device's
    source: Batch | None = None  # the rows that these were picked from

    @property
    def rows(self) -> int:
        return self.sizes[0]

    def picked(self, rows: int, is_ordered: bool) -> Batch:
        """The other lanes may pick any number, so their sizes stand for none, few and many."""
        return Batch((rows, 0, 1, rows + (1 << 40)), is_ordered and self.is_ordered, self)


class Numbers(NamedTuple):
    """The values are places on an axis of `batch` with this `length`, counted from the lane's first row."""

    batch: Batch
    length: int
    column: int | None = None  # of a table such as `nonzero` gives, whose other columns are ordinary values


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each lane has its rows of one device's tensor."""

    cut: Cut
    batch: Batch
    numbers: Numbers | None = None


@dataclasses.dataclass(frozen=True)
class Partial:
    """One device's tensor is the lanes' tensors, pooled."""

    pool: Pool
    is_loss: bool  # it has been a single number
    is_exact: bool = True  # or else a count with a floor under it, fit only to divide by


@dataclasses.dataclass(frozen=True)
class Own:
    """From arguments that the user has cut by item. With `item`, from that one alone."""

    item: int | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    """From an argument with as many entries as there are lanes, of which the lane got one."""


@dataclasses.dataclass(frozen=True)
class Tainted:
    """It differs from one device's, which matters only if it is used."""

    reason: str


Tag = Rows | Partial | Own | Entry | Tainted | None


@dataclasses.dataclass(slots=True)
class Memory:
    """One storage."""

    tag: Tag = None
    span: tuple[int, int] | None = None  # the length and the stride of the axis that has the rows
    views: dict[Any, Tag] = dataclasses.field(default_factory=dict)  # by their layout
    is_learnt: bool = False  # its values depend on a parameter
    is_blank: bool = False  # no op has written it
    parts: list[tuple[range, Memory]] = dataclasses.field(default_factory=list)  # bytes that count as a storage


class Tags:
    """Tags go by the tensor, and else by its memory: autograd makes new tensors, and a write reaches every view."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()

    def memory(self, tensor: Tensor) -> Memory:
        if (storage := storage_of(tensor)) is None:
            return Memory()
        if (memory := self._memories.get(storage)) is None:
            memory = self._memories[storage] = Memory()
        if memory.parts:
            start = tensor.storage_offset() * tensor.itemsize
            return next((part for span, part in memory.parts if start in span), memory)
        return memory

    def set_apart(self, tensor: Tensor) -> None:
        """Arguments travel together in one block, but a tag on one says nothing of the others."""
        if (storage := storage_of(tensor)) is not None and tensor.numel():
            start = tensor.storage_offset()
            last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            span = range(start * tensor.itemsize, (last + 1) * tensor.itemsize)
            self._memories.setdefault(storage, Memory()).parts.append((span, Memory()))

    def of(self, tensor: Tensor) -> Tag:
        if (known := self._tensors.get(id(tensor))) is not None:
            return known[1]
        memory = self.memory(tensor)
        if memory.views and (tag := memory.views.get(_layout(tensor))) is not None:
            return tag
        if type(memory.tag) is not Rows:
            return memory.tag
        spans = list(zip(tensor.shape, tensor.stride(), strict=True))
        if memory.span not in spans:
            return Tainted("rows are written to a tensor that has no axis for them")
        return dataclasses.replace(memory.tag, cut=Cut(spans.index(memory.span), memory.tag.cut.outer))

    def mark(self, tensor: Tensor, tag: Tag, *, is_view: bool = False) -> None:
        if tag is None:
            return
        key, memory = id(tensor), self.memory(tensor)
        # The callback is no Python code, which could swallow Ctrl-C. `pop` takes the reference as its default.
        self._tensors[key] = weakref.ref(tensor, functools.partial(self._tensors.pop, key)), tag
        if storage_of(tensor) is not None:
            memory.views[_layout(tensor)] = tag
            if not is_view:
                memory.tag = tag
                memory.span = (tensor.shape[tag.cut.axis], tensor.stride(tag.cut.axis)) if type(tag) is Rows else None

    def clear(self) -> None:
        self._tensors.clear()
        self._memories.clear()


def storage_of(tensor: Tensor) -> Any:
    """None for a sparse tensor, and for one that `torch.func` has wrapped."""
    try:
        return tensor.untyped_storage() if _torch.is_strided(tensor) else None
    except NotImplementedError:
        return None


def _layout(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
