"""What the watch knows of a tensor. One with no tag is the same in every lane, and on one device.

A tag says where its rows are, or that it is a sum, a mean or an extreme over one lane's rows. `combined` knows what can
be done to those, so that pooling still gives one device's.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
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
    is_tally: bool = dataclasses.field(default=False, compare=False)  # a sum of truths, so no lane's is negative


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
    is_measure: bool = False  # its values depend on a parameter or on a sum of fractions, so they count nothing
    is_blank: bool = False  # no op has written it
    recipe: int = dataclasses.field(default_factory=itertools.count().__next__)  # equal if the same ops made it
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

    def recipe(self, tensor: Tensor) -> int:
        """Tensors that share it are equal in any call, but for random draws. Others may be equal by chance."""
        return hash((self.memory(tensor).recipe, storage_of(tensor) is not None and _layout(tensor)))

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


_LINEAR = (Pool.SUM, Pool.MEAN)
_OPPOSITE = {Pool.MAX: Pool.MIN, Pool.MIN: Pool.MAX}
_COPIES = frozenset({"clone", "_to_copy", "_unsafe_view", "copy", "repeat"})
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean"), _LINEAR),
    **dict.fromkeys(("any", "amax", "max", "_is_any_true"), (Pool.MAX,)),
    **dict.fromkeys(("all", "amin", "min", "_is_all_true"), (Pool.MIN,)),
}
_RISING = frozenset({"gt", "ge", "greater", "greater_equal"})
_FALLING = frozenset({"lt", "le", "less", "less_equal", "neg", "logical_not", "bitwise_not"})
_PRODUCTS = frozenset({"mm", "bmm", "mv", "dot"})
_PICKS = frozenset({"index", "index_select", "gather"})
_SLOPES = frozenset(f"{name}_backward" for name in ("gelu", "hardtanh", "sigmoid", "silu", "tanh", "threshold"))
_FLOORS = frozenset({"clamp", "clamp_min", "maximum"})
_JOINING = {"logical_or": Pool.MAX, "bitwise_or": Pool.MAX, "logical_and": Pool.MIN, "bitwise_and": Pool.MIN}


def combined(
    name: str,
    is_view: bool,
    named: dict[str, Any],
    operands: Sequence[tuple[Tensor, Partial | None]],
    is_count: Callable[[Tensor], bool],
) -> Partial | None:
    """The result of an op whose operands are partial or the same in all lanes. None if no pooling would give it.

    `is_count` tells whether a sum may stand for a number of rows, as that of a mask does.
    """
    tags = [tag for _, tag in operands if tag is not None]
    first, pools = tags[0], {tag.pool for tag in tags}
    is_loss = all(tag.is_loss for tag in tags)
    if name == "_to_copy" and first.pool in _LINEAR and _rounds(operands[0][0].dtype, named["dtype"]):
        return None
    if is_view or name in _COPIES:
        return tags[-1]
    most = max(tensor.numel() for tensor, tag in operands if tag is not None)
    is_loss &= all(tensor.numel() <= most for tensor, _ in operands)  # times a table, it is a table
    if name == "div" and len(operands) == 2 and operands[1][1] is not None:
        (_, total), (count, _) = operands
        is_ratio = total and total.is_exact and pools == {Pool.SUM} and count.numel() == 1 and is_count(count)
        return Partial(Pool.MEAN, is_loss) if is_ratio and not named.get("rounding_mode") else None
    counts = pools == {Pool.SUM} and len(tags) == 1 and is_count(next(own for own, tag in operands if tag))
    is_small = all(abs(own) <= 1 for own in map(named.get, ("other", "min")) if isinstance(own, (int, float)))
    if counts and is_small and (name in _FLOORS or (name == "add" and not _adds_nothing(named, operands))):
        return Partial(Pool.SUM, is_loss, is_exact=False)
    if not all(tag.is_exact for tag in tags):
        return None
    if name in ("stack", "cat") and is_loss:
        return Partial(first.pool if len(pools) == 1 else Pool.OWN, True)
    if len(pools) > 1:
        return None
    if name in _REDUCTIONS:
        return Partial(first.pool, is_loss) if first.pool in _REDUCTIONS[name] and len(operands) == 1 else None
    if name in ("isnan", "isinf") and first.pool in _LINEAR:
        return Partial(Pool.MAX, is_loss)
    if first.pool in _LINEAR:
        return Partial(first.pool, is_loss) if _is_linear(name, named, operands, first.pool) else None
    if name in _JOINING:
        return first if _JOINING[name] is first.pool or len(tags) == 1 else None
    if operands[0][1] is None or len(tags) > 1 or first.pool is Pool.OWN:
        return None
    return first if name in _RISING else Partial(_OPPOSITE[first.pool], is_loss) if name in _FALLING else None


def _rounds(source: torch.dtype, target: torch.dtype | None) -> bool:
    return target is not None and not torch.can_cast(source, target)


def _is_linear(name: str, named: dict[str, Any], operands: Sequence[tuple[Tensor, Any]], pool: Pool) -> bool:
    if name in ("add", "sub", "rsub"):
        return pool is Pool.MEAN or _adds_nothing(named, operands)
    if name == "mul":
        return sum(tag is not None for _, tag in operands) == 1
    if pool is Pool.SUM and name in ("where", "cat", "stack"):  # of terms alone, on a condition that is none
        is_term = [tag is not None and not tag.is_loss for _, tag in operands]
        if (operands[0][1] is None and is_term == [False, True, True]) if name == "where" else all(is_term):
            return True
    if pool is Pool.SUM and [tag.is_loss for _, tag in operands if tag] == [False]:  # as a weight's gradient is
        is_first = operands[0][1] is not None
        if name in ("masked_fill", "index_put", "_index_put_impl", "where") and is_first == (name != "where"):
            filler = next(own for own in map(named.get, ("value", "values", "other")) if own is not None)
            filler = named["self"] if name == "where" and operands[-1][1] else filler
            return not (filler.any() if isinstance(filler, Tensor) else filler)
        if name in _PRODUCTS or ((name in _PICKS or name in _SLOPES) and is_first):
            return True
    return name == "neg" or (name == "div" and not named.get("rounding_mode"))


def _adds_nothing(named: dict[str, Any], operands: Sequence[tuple[Tensor, Any]]) -> bool:
    """Each lane would add the same term to its sum, which only zero can bear."""
    other = named.get("other", 0)
    terms = (tensor for tensor, tag in operands if tag is None)
    return (isinstance(other, Tensor) or other == 0) and not any(own.requires_grad or own.any() for own in terms)
