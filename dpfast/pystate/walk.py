"""The one traversal of Python's objects, which looks into each without running any of its own code.

An object is its class, its attributes, its slots, and what its nearest base written in C holds. `Walk._visit` is the
table of how each kind is opened, and it hands every part to a method. A subclass is a policy: it overrides those
methods to note what it must, and to choose what is followed.
"""

from __future__ import annotations

import _thread
import array
import collections
import contextvars
import functools
import gc
import operator
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _torch, forks, tree
from ..lanes.randomness import is_generator
from .places import MISSING, Named, bare, read

TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
# Using one of these goes on to use its parts, which never change.
PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
# These show what they hold only to the cycle collector.
VIEWS: tuple[type, ...] = (types.MappingProxyType, operator.itemgetter, type(functools.cache(id)))
VIEWS += (type({}.keys()), type({}.values()), type({}.items()))
_MUTABLE_SEQUENCES = (list, set, collections.deque)
_CONTAINERS = (dict, *_MUTABLE_SEQUENCES, tuple, frozenset)
_BASES: tuple[type, ...] = (type, types.ModuleType, types.FunctionType, Tensor, contextvars.ContextVar, weakref.ref)
_BASES += (*_CONTAINERS, *PARTS, *VIEWS)
_IMMUTABLE_TYPE = 1 << 8


class ObjectKind:
    """What all objects of a class have. Each walk works it out anew, since classes change too."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.package = cls, str(cls.__module__).partition(".")[0]
        self.base: Any = next(filter(functools.partial(issubclass, cls), _BASES), object)
        self.is_container, self.is_mutable_sequence = self.base in _CONTAINERS, self.base in _MUTABLE_SEQUENCES
        self.is_array = issubclass(cls, (bytearray, array.array, getattr(sys.modules.get("numpy"), "ndarray", ())))
        spaces = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
        self.slots = [key for own in spaces for key, slot in own.items() if type(slot) is types.MemberDescriptorType]

    @forks.cached_property
    def fields(self) -> list[str]:
        """Its slots, and the attributes that C code keeps for it, which may be read-only or made anew at each read."""
        if self.is_array or self.base is Tensor:
            return self.slots
        kinds = (types.MemberDescriptorType, types.GetSetDescriptorType)
        members = (item for base in self.cls.__mro__ for item in vars(base).items())
        return [key for key, member in members if issubclass(type(member), kinds) and not key.endswith("__")]


class Walk:
    """Breadth first, so that each object is named by its shortest path. By default all is followed but namespaces.

    The meaning of a `level` is the policy's. An object is visited again when it is reached at a higher one.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}  # the objects are kept, so that no other gets their ids
        self._queue: collections.deque[tuple[Any, str, int]] = collections.deque()
        self._kinds: dict[type, ObjectKind] = {}

    def _follow(self, value: Any, name: str, level: int) -> None:
        if type(value) not in tree.ATOMS and value is not MISSING and level > self._seen.get(id(value), (-1,))[0]:
            self._seen[id(value)] = level, value
            self._queue.append((value, name, level))

    def _follow_all(self, values: Iterable[Any], name: str, level: int) -> None:
        for value in values:
            self._follow(value, name, level)

    def _drain(self) -> None:
        while self._queue:
            value, name, level = self._queue.popleft()
            if level == self._seen[id(value)][0]:  # or else it is in the queue again
                self._visit(value, self._kind(value), name, level)

    def _kind(self, value: Any) -> ObjectKind:
        cls = type(value)  # `isinstance` would ask a proxy for its `__class__`, and so run its code
        return self._kinds.get(cls) or self._kinds.setdefault(cls, ObjectKind(cls))

    def _visit(self, value: Any, kind: ObjectKind, name: str, level: int) -> None:
        base = kind.base
        if base is type:
            return self._class(value, (*value.__bases__, type(value)), level)
        if base is types.ModuleType:
            return self._python_module(value, level)
        if base is types.FunctionType:
            self._closure(value, Named.cells(value), level)
            self._defaults(value, Named.slots(value, ("__defaults__", "__kwdefaults__")), level)
            return self._function_attributes(value, vars(value), level)
        if base is dict:
            self._items(value, name, level)
        elif kind.is_container:
            self._members(value, bare(value), name, level)
        elif kind.is_array:
            self._array(value, name, level)
        elif base is Tensor:
            self._tensor(value, name, level)
        elif base is contextvars.ContextVar:
            self._context_variable(value, name, level)
        elif base is weakref.ref:
            self._reference(value, name, level)
        elif base in VIEWS:
            self._view(value, [part for part in gc.get_referents(value) if part is not kind.cls], name, level)
        elif base in PARTS and not (base is types.BuiltinMethodType and value.__module__):  # that has no object
            self._parts([getattr(value, key) for key in PARTS[base]], name, level)
        return self._instance(value, kind, attributes_of(value), name, level)

    def _class(self, cls: type, bases: Iterable[type], level: int) -> None:
        """`bases` has its metaclass too."""

    def _python_module(self, module: types.ModuleType, level: int) -> None:
        pass

    def _closure(self, function: types.FunctionType, cells: Named, level: int) -> None:
        self._follow_all(cells, function.__name__, level)

    def _defaults(self, function: types.FunctionType, defaults: Named, level: int) -> None:
        self._follow_all(defaults, f"a default of {function.__name__}", level)

    def _function_attributes(self, function: types.FunctionType, attributes: dict[str, Any], level: int) -> None:
        if attributes:
            self._instance(function, self._kind(function), attributes, function.__name__, level)

    def _items(self, mapping: dict[Any, Any], name: str, level: int) -> None:
        self._follow_all([*dict.keys(mapping), *dict.values(mapping)], f"{name}[...]", level)

    def _members(self, container: Any, members: Iterable[Any], name: str, level: int) -> None:
        self._follow_all(members, f"{name}[...]", level)

    def _array(self, array: Any, name: str, level: int) -> None:
        pass

    def _tensor(self, tensor: Tensor, name: str, level: int) -> None:
        pass

    def _context_variable(self, variable: contextvars.ContextVar[Any], name: str, level: int) -> None:
        pass

    def _reference(self, reference: weakref.ref[Any], name: str, level: int) -> None:
        self._follow(target_of(reference), name, level)

    def _view(self, view: Any, parts: list[Any], name: str, level: int) -> None:
        self._parts(parts, name, level)

    def _parts(self, parts: list[Any], name: str, level: int) -> None:
        self._follow_all(parts, name, level)

    def _instance(self, value: Any, kind: ObjectKind, attributes: dict[str, Any] | None, name: str, level: int) -> None:
        self._follow_all([*dict.values(attributes or {}), *Named.slots(value, kind.slots)], name, level)


def is_mutable(cls: type) -> bool:
    """False for the classes that are written in C."""
    return not cls.__flags__ & _IMMUTABLE_TYPE


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Of a `threading.local`, those that this thread sees."""
    if issubclass(type(value), _thread._local):
        return _thread._local.__getattribute__(value, "__dict__")
    found = read(value, "__dict__")
    return found if issubclass(type(found), dict) and found is read(value, "__dict__") else None


def generator_of(value: Any) -> Any:
    """If it is a source of random numbers: a generator that has its state. Or else None."""
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and issubclass(type(value), numpy.BitGenerator):
        return numpy.Generator(value)
    return value if is_generator(value) else None


def target_of(reference: Any) -> Any:
    """None once it is gone. A subclass such as `WeakMethod` would give something else."""
    return weakref.ref.__call__(reference)


def default_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING
