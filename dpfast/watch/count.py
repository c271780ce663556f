"""The batch size as forward sees it under the watch.

A `Count` has its value in each lane and on one device, so arithmetic on it is exact, and a comparison shows whether
they would all take the same branch. It is no real int, since `1.0 / n` and `range(n)` would never ask one. torch takes
it for a size, because it is a `SymInt`, and the watch puts the lane's own value in its place before any op runs.
"""

from __future__ import annotations

import functools
import math
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .tags import Batch

_ARITHMETIC = "add sub mul truediv floordiv mod pow"
_COMPARISONS = "eq ne lt le gt ge"


class Counts:
    """Makes one forward's counts. `doubt` hears of each use that cannot be followed."""

    def __init__(self, doubt: Callable[[str], None]) -> None:
        self.doubt: Callable[[str], None] | None = doubt
        self.has_met_number = False  # one has been compared with a number that may be a setting
        self.spelt: set[str] = set()  # text that differs from one device's: a count, or a tensor with rows
        self._made: weakref.WeakValueDictionary[int, Count] = weakref.WeakValueDictionary()

    def of(self, length: int, batch: Batch) -> Any:
        """The length of an axis that has the rows of `batch`."""
        each = length // batch.rows if batch.rows else 1
        return self.make([each * size for size in batch.sizes], batch)

    def make(self, values: Sequence[Any], batch: Batch) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        count = Count(values, batch, self)
        self._made[id(count)] = count
        return count

    def shows_in(self, value: Any) -> bool:
        """Whether it is a count, or text that may have been made from one or from the rows."""
        return type(value) is Count or (type(value) is str and any(text in value for text in self.spelt))

    def close(self) -> bool:
        """Whether any has outlived forward, as in an autograd Function's context. torch could not use it there."""
        self.doubt = None
        return bool(self._made)


class Count(torch.SymInt):
    """A number that depends on the rows of `batch`. `values[0]` is this lane's."""

    node: Any = types.SimpleNamespace(is_nested_int=bool)  # `broadcast_shapes` asks every `SymInt`

    def __init__(self, values: Sequence[Any], batch: Batch, counts: Counts) -> None:
        self.values, self.batch, self._counts = values, batch, counts

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.values[0])

    def grows_as(self, power: int) -> bool:
        """Whether it is in proportion to this power of the rows."""
        pairs = zip(self.values, self.batch.sizes, strict=True)
        first, *others = [value / size**power for value, size in pairs if size]
        return all(math.isclose(first, other, rel_tol=1e-12) for other in others)

    def _combined(self, function: Callable[[Any, Any], Any], other: Any) -> list[Any] | None:
        if type(other) is Count:
            if other.batch is not self.batch:
                self._doubt("Python compares the sizes of two batches")
                return [function(self.values[0], other.values[0])]
            others = other.values
        elif isinstance(other, torch.Tensor):
            return None
        else:
            others = [other] * len(self.values)
        values = [function(self.values[0], others[0])]
        if isinstance(values[0], (int, float)):
            try:
                return values + list(map(function, self.values[1:], others[1:]))
            except ArithmeticError:
                pass
        self._doubt("Python computes with the batch size")
        return values

    def _compute(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        values = self._combined(function, other)
        if values is None:
            return NotImplemented
        result = values[0] if len(values) == 1 else self._counts.make(values, self.batch)
        self._counts.has_met_number |= type(result) is not Count and type(other) is not Count  # as in `n // 100`
        return result

    def _compare(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        answers = self._combined(function, other)
        if answers is None:
            return NotImplemented
        self._counts.has_met_number |= type(other) in (int, float) and other > 1
        if len(answers) > 1 and len(set(answers)) > 1:
            self._doubt("a branch depends on the batch size")
        return answers[0]

    def _leave(self, function: Callable[..., Any], *more: Any) -> Any:
        results = [function(value, *more) for value in self.values]
        if len(set(results)) > 1:
            self._doubt("Python computes with the batch size")
        return results[0]

    def _doubt(self, reason: str) -> None:
        if self._counts.doubt is not None:
            self._counts.doubt(reason)

    def __neg__(self) -> Any:
        return self * -1

    def __hash__(self) -> int:
        raise TypeError("unhashable type: a batch size under dpfast's watch")  # a cache would hide its later uses

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        self._counts.spelt.add(text := format(self.values[0], spec))
        return text

    def __deepcopy__(self, memo: Any) -> Count:
        return self


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda own, other: function(other, own)


for _name in _ARITHMETIC.split():
    _function = getattr(operator, _name)
    setattr(Count, f"__{_name}__", functools.partialmethod(Count._compute, _function))
    setattr(Count, f"__r{_name}__", functools.partialmethod(Count._compute, _reflected(_function)))
for _name in _COMPARISONS.split():
    setattr(Count, f"__{_name}__", functools.partialmethod(Count._compare, getattr(operator, _name)))
for _function in (bool, int, float, abs, round, operator.index, math.floor, math.ceil, math.trunc):
    setattr(Count, f"__{_function.__name__}__", functools.partialmethod(Count._leave, _function))


def plain(value: Any, found: list[Count]) -> Any:
    """An argument with this lane's value in place of each count. Those are appended to `found`."""
    cls = type(value)
    if cls is Count:
        found.append(value)
        return value.values[0]
    before = len(found)
    if cls in (tuple, list, torch.Size):
        members = [plain(member, found) for member in value]
        return value if len(found) == before else cls(members)
    if cls is slice:
        ends = [plain(end, found) for end in (value.start, value.stop, value.step)]
        return value if len(found) == before else slice(*ends)
    return value
