"""A place is where Python keeps values that can change: a dict, a list, a set, a deque, an array or a `Named`.

They are copied, compared and restored through the built-in classes, since a subclass may refuse a write or do more.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MISSING: Any = object()
MAX_MEMBERS = 4096  # of a container that is read member by member at each call
_BLOCK_BYTES = 1 << 20
_DICTS = (dict, collections.OrderedDict)
_BUILT_IN = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)
Moment = list[tuple[Any, Any]]  # some places, each with a copy of what it held


class Named:
    """Some variables, slots or cells. Each call reads hundreds, so iterating, which reads them anew, is done in C.

    `get(*address, MISSING)` reads the one at an address, and `put(*address, value)` writes or, for MISSING, deletes it.
    """

    __slots__ = ("__iter__", "addresses", "put")

    def __init__(self, addresses: dict[Any, tuple[Any, ...]], get: Callable[..., Any], put: Callable[..., Any]) -> None:
        self.addresses, self.put = addresses, put
        arguments = [(*address, MISSING) for address in addresses.values()]
        self.__iter__ = functools.partial(itertools.starmap, get, arguments)

    @classmethod
    def variables(cls, space: dict[str, Any], keys: Iterable[str]) -> Named:
        return cls({key: (space, key) for key in keys}, dict.get, _put_variable)

    @classmethod
    def class_attributes(cls, owner: type, keys: Iterable[str]) -> Named:
        members = vars(owner)
        put = functools.partial(_put_class_attribute, owner)
        return cls({key: (members, key) for key in keys}, types.MappingProxyType.get, put)

    @classmethod
    def slots(cls, owner: Any, keys: Iterable[str]) -> Named:
        kind: Any = type(owner)
        is_plain = kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, "__getattr__")
        return cls({key: (owner, key) for key in keys}, getattr if is_plain else read, _put_slot)

    @classmethod
    def cells(cls, function: types.FunctionType) -> Named:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return cls({key: (cell, "cell_contents") for key, cell in cells}, read, _put_slot)

    def items(self) -> Iterable[tuple[Any, Any]]:
        return zip(self.addresses, self, strict=True)


def read(owner: Any, key: str, default: Any = MISSING) -> Any:
    """An attribute, without asking the object's own `__getattribute__` or `__getattr__`."""
    try:
        return object.__getattribute__(owner, key)
    except Exception:  # noqa: BLE001 - an empty slot or cell, or whatever a getter in C raises
        return default


def base_of(mapping: Mapping[Any, Any]) -> Any:
    """The built-in class whose methods show what the mapping really holds."""
    if type(mapping) is types.MappingProxyType:
        return types.MappingProxyType
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


class _Bare:
    """A container of a subclass, as its built-in class reads it."""

    def __init__(self, container: Any, base: Any) -> None:
        self._container, self._base = container, base

    def __len__(self) -> int:
        return self._base.__len__(self._container)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return self._base.__iter__(self._container)  # type: ignore[no-any-return]

    def __reversed__(self) -> Iterator[Any]:
        return self._base.__reversed__(self._container)  # type: ignore[no-any-return]


def bare(container: Any) -> Any:
    """It has the same length and members, and runs no code of the container's own class."""
    cls = type(container)
    base = None if cls in _BUILT_IN else next((own for own in _BUILT_IN if issubclass(cls, own)), None)
    return container if base is None else _Bare(container, base)


def array_bytes(array: Any) -> Any:
    """All that decides what NumPy's array, or one of Python's, holds."""
    return (array.shape, array.dtype, array.tobytes()) if hasattr(array, "shape") else bytes(array)


def _are_equal(array: Any, old: Any) -> bool:
    """Bit for bit. A large one is compared in blocks, which needs little memory."""
    if getattr(array, "nbytes", 0) <= _BLOCK_BYTES or array.shape != old.shape or not array.ndim:
        return bool(array_bytes(array) == array_bytes(old))
    rows = max(1, len(array) * _BLOCK_BYTES // array.nbytes)
    blocks = (slice(start, start + rows) for start in range(0, len(array), rows))
    return all(array_bytes(array[block]) == array_bytes(old[block]) for block in blocks)


def copied(place: Any) -> Any:
    """A dict for a dict, an array for an array, and otherwise a list."""
    if type(place) is Named:
        return list(place)
    if issubclass(type(place), dict):
        return dict(base_of(place).items(place))
    return list(bare(place)) if issubclass(type(place), (list, set, collections.deque)) else copy.copy(place)


def copies(places: Iterable[Any]) -> list[Any]:
    """The same for thousands. Most are plain dicts or a module's empty tables, and those take no call."""
    empty: dict[Any, Any] = {}
    return [
        empty if type(place) in _DICTS and not place else place.copy() if type(place) is dict else copied(place)
        for place in places
    ]


def gains(place: Any, old: Any) -> list[tuple[Any, Any]]:
    """Each value that is new since `old` was copied, with its key, or with None if it has none.

    A new key counts as a value too, and a place that has only lost something gains MISSING.
    """
    if type(place) is Named:  # most places are, and a watched call asks this of each at many lines
        if all(map(operator.is_, place, old)):
            return []
        return [(key, value) for key, value, was in zip(place.addresses, place, old, strict=True) if value is not was]
    if type(old) not in (dict, list):
        return [] if _are_equal(place, old) else [(None, place)]
    now = copied(place)
    if type(now) is dict:
        if len(now) == len(old) and all(map(operator.is_, now.values(), old.values())) and list(now) == list(old):
            return []
        new = [(key, value) for key, value in now.items() if old.get(key, MISSING) is not value]
        return [*new, *((None, key) for key, _ in new if type(key) is not str)] or [(None, MISSING)]
    if len(now) == len(old) and all(map(operator.is_, now, old)):
        return []
    had = set(map(id, old))
    return [(None, value) for value in now if id(value) not in had] or [(None, MISSING)]


def may_differ(place: Any, old: Any) -> bool:
    """False for a module's empty tables, which are most of the places."""
    return type(place) not in _DICTS or bool(old or place)


def go_back(moment: Moment) -> Moment:
    """Put back the places that have changed since. The result has those, as they were just now."""
    changed = [(place, old) for place, old in moment if may_differ(place, old) and gains(place, old)]
    now = [(place, copied(place)) for place, _ in changed]
    for place, old in changed:
        _restore(place, old)
    return now


def _restore(place: Any, old: Any) -> None:
    if type(place) is Named:
        for address, value, was in zip(place.addresses.values(), place, old, strict=True):
            if value is not was:
                place.put(*address, was)
    elif isinstance(place, dict):
        base = base_of(place)
        kept = list(itertools.takewhile(lambda pair: pair[0] is pair[1], zip(base.keys(place), old, strict=False)))
        for key in list(base.keys(place))[len(kept) :]:
            base.__delitem__(place, key)
        for key, value in old.items():
            base.__setitem__(place, key, value)
    elif isinstance(place, list):
        list.__setitem__(place, slice(None), old)
    elif isinstance(place, set):
        set.__init__(place, old)
    elif isinstance(place, collections.deque):
        collections.deque.__init__(place, old, place.maxlen)
    else:
        place[... if hasattr(place, "shape") else slice(None)] = old


def _put_variable(space: dict[str, Any], key: str, value: Any) -> None:
    space.__delitem__(key) if value is MISSING else space.__setitem__(key, value)


def _put_class_attribute(cls: type, _: Any, key: str, value: Any) -> None:
    type.__delattr__(cls, key) if value is MISSING else type.__setattr__(cls, key, value)


def _put_slot(owner: Any, key: str, value: Any) -> None:
    object.__delattr__(owner, key) if value is MISSING else object.__setattr__(owner, key, value)
