"""Numbers that know with which power of the batch size they grow.

The watch's `Count` follows more, but is no real int, and a forward that runs once has no second try. These are, so
they can only lose their mark: in `int(n)`, `n + 1` or `1.0 / n`, which never ask them.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import tree
from ..pystate.allowlist import is_platform
from ..pystate.places import MAX_MEMBERS
from ..pystate.walk import attributes_of


class Marks:
    """Makes one forward's numbers. After `close`, they compute as plain ones."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, int]] | None = {}

    def make(self, value: Any, power: int) -> Any:
        if not power or self._made is None or type(value) not in _CLASSES:
            return value
        number = _CLASSES[type(value)](value)
        number.marks = self
        return self.exact(number, power)

    def exact(self, number: Any, power: int) -> Any:
        """Mark the very object. `float(x)` must give a real float, and no two of those are one object."""
        if self._made is not None:
            self._made[id(number)] = number, power
        return number

    def power_of(self, value: Any) -> int:
        return (self._made or {}).get(id(value), (None, 0))[1]

    def close(self, holders: Sequence[Any]) -> None:
        """`torch.load` takes only plain numbers, so those that forward has left in these holders become such."""
        numbers = [object(), *(own for own, _ in (self._made or {}).values() if isinstance(own, _Marked))]
        self._made = None
        unused, *counts = map(sys.getrefcount, numbers)
        for holder in holders if max(counts, default=unused) > unused else ():
            unmarked(holder, depth=4)


class _Marked:
    marks: Marks

    def _compute(self, function: Callable[[Any, Any], Any], sign: int, is_right: bool, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        first, second = (other, self) if is_right else (self, other)
        power = self.marks.power_of(first) + sign * self.marks.power_of(second)
        return self.marks.make(function(unmarked(first), unmarked(second)), power)

    def __add__(self, other: Any) -> Any:
        """As in `n + 1e-8`, which guards a division."""
        if not isinstance(other, (int, float)):
            return NotImplemented
        power = self.marks.power_of(self)
        is_kept = abs(other) < 1 or self.marks.power_of(other) == power
        return self.marks.make(unmarked(self) + unmarked(other), power if is_kept else 0)

    def __float__(self) -> float:
        return self.marks.exact(unmarked(self) * 1.0, self.marks.power_of(self))  # type: ignore[no-any-return]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Beside a subclass of `int`, NumPy would widen an array's dtype."""
        return getattr(ufunc, method)(*map(unmarked, inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(value := unmarked(self)), (value,)


for _name, _sign in (("mul", 1), ("truediv", -1)):
    for _side in ("", "r"):
        _method = functools.partialmethod(_Marked._compute, getattr(operator, _name), _sign, bool(_side))
        setattr(_Marked, f"__{_side}{_name}__", _method)

_CLASSES = {cls: type(cls.__name__, (_Marked, cls), {}) for cls in (int, float)}
_CONTAINERS = (list, dict, tuple, torch.Size, collections.deque, collections.defaultdict, collections.OrderedDict)
_LEAVES = tree.ATOMS - {torch.Size}


def unmarked(value: Any, depth: int = 1) -> Any:
    """With plain numbers, also in Python's own containers and the user's objects. All but tuples change in place."""
    cls = type(value)
    if issubclass(cls, _Marked):
        return value.real
    if depth and cls in _CONTAINERS and len(value) <= MAX_MEMBERS:
        is_dict = issubclass(cls, dict)
        if _LEAVES.issuperset(map(type, value.values() if is_dict else value)):
            return value
        members = list(value.items() if is_dict else enumerate(value))
        changed = {key: new for key, old in members if (new := unmarked(old, depth - 1)) is not old}
        if changed and isinstance(value, tuple):
            return cls([changed.get(at, old) for at, old in members])
        for key, new in changed.items():
            value[key] = new
    elif depth and _is_record(cls):
        unmarked(attributes_of(value), depth - 1)
    return value


def _is_record(cls: type) -> bool:
    is_users = not (issubclass(cls, (type, types.ModuleType, nn.Module, Tensor)) or is_platform(str(cls.__module__)))
    return is_users or cls is types.SimpleNamespace


def users_globals(modules: Sequence[nn.Module]) -> list[dict[str, Any]]:
    """Those of the program's own files, and of the libraries that these modules' classes come from."""
    classes = set(map(type, modules))
    packages = {str(cls.__module__).partition(".")[0] for cls in classes}
    loaded = (vars(module) for module in sys.modules.copy().values() if type(module) is types.ModuleType)
    forwards = (getattr(vars(base).get("forward"), "__globals__", {}) for cls in classes for base in cls.__mro__)
    return [
        space
        for space in (*loaded, *forwards)
        if type(name := space.get("__name__")) is str
        and not is_platform(name)
        and (name.partition(".")[0] in packages or "-packages" not in str(space.get("__file__")))
    ]
