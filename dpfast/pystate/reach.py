"""Walks from the module, and from the globals of the code that it has run, to all that this code can read.

A module, and an object that the code reaches by a name that it mentions, is *near*: all its attributes are guarded, and
it must be of a kind that the walk understands. An object behind another name, such as a trainer that the module points
back to, is *far*: only the attributes that the code mentions are guarded. Code that computes names may read any, so
what it had at hand is *open*, as are globals and closures: all that lies behind an open object is open, and near.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import importlib.util
import logging
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from .. import _torch, tree
from ..replicas import ModuleSnapshot
from . import kinds
from .deeds import deed_of, is_platform
from .guards import MISSING, Guards, Refusal
from .lookups import Lookups, lookups
from .trace import Trace

_MAX_GUARDS = 50_000  # beyond those of the modules' own attributes
_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
_HOOKS = (_torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS, _torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)
_OF_FUNCTIONS = ("__name__", "__qualname__", "__doc__", "__closure__", "__globals__", "__defaults__", "__kwdefaults__")
_NAMESPACES = (type, types.ModuleType)
_LOOKERS = (getattr, hasattr, vars, dir)
# What a far object has under a name that the code mentions is guarded like a near one, but need not be understood.
_FAR, _BEYOND, _NEAR, _OPEN = range(4)


class Reach:
    """One walk. `refusal` is set if the code reads something that cannot be guarded."""

    def __init__(self, snapshot: ModuleSnapshot, trace: Trace) -> None:
        self.guards = Guards()
        self.refusal: Refusal | None = None
        self.generators: dict[str, Callable[[], Any]] = {}  # their states count only while forward runs
        self._trace, self._modules = trace, set(snapshot.ids)
        self._top = _OPEN if trace.computes_names else _NEAR
        self._budget = _MAX_GUARDS + 4 * sum(map(len, snapshot.states))
        self._seen: dict[int, tuple[int, Any]] = {}
        self._entries: set[tuple[int, str]] = set()
        self._layouts: dict[type, kinds.Layout] = {}
        self._tables: set[int] = set()  # each module has several, and nobody gives them attributes
        self._weak: dict[int, Any] = {}  # a weak reference to each object that was found through one
        self._queue: collections.deque[tuple[Any, str, int]] = collections.deque()
        self._add(snapshot.root, "self", _NEAR)
        self._drain()  # first, so that messages name things by their path from the module
        for code, spaces in list(trace.globals.items()):
            for space in spaces.values():
                self._globals(code, space)
        for given in (*trace.classes, *(found for found in trace.searched if not issubclass(type(found), type))):
            self._add(given, given.__name__, self._top)
        if not trace.own_names.isdisjoint(("environ", "getenv", "expandvars")):
            self._add(os.environ, "os.environ", _NEAR)
        if logging.getLogger.__code__ in trace.globals:
            self._add([logging.root, logging.root.manager.loggerDict], "the loggers", _BEYOND)
        self._drain()
        kinds.guard_settings(self.guards, trace.getters)

    def _add(self, value: Any, name: str, level: int) -> None:
        if type(value) not in tree.ATOMS and value is not MISSING:
            level = max(level, _NEAR) if id(value) in self._modules else level
            if level == _NEAR and (type(value) in self._trace.searched or issubclass(type(value), _NAMESPACES)):
                level = self._top
            if level > self._seen.get(id(value), (-1,))[0]:
                self._seen[id(value)] = level, value
                self._queue.append((value, name, level))

    def _attribute(self, owner: Any, key: Any, value: Any, name: str, level: int) -> None:
        if type(value) in tree.ATOMS:
            return
        trace = self._trace
        if key in _TABLES or key in _HOOKS:
            self._tables.add(id(value))
            is_read = True
        elif key in _torch.MODULE_FIELDS and id(owner) in self._modules:
            is_read = key in trace.own_names
        elif key in trace.own_names or level == _OPEN:
            is_read = True
        else:  # The platform's own code mentions most common words, but reads large tables only of its own classes.
            is_read = key in trace.names and (self._length(value) <= kinds.MAX_MEMBERS or _is_collection(owner))
        if is_read or key not in _torch.MODULE_FIELDS:
            self._add(value, name, max(level, _BEYOND) if is_read else _FAR)

    def _drain(self) -> None:
        while self._queue:
            value, name, level = self._queue.popleft()
            if level < self._seen[id(value)][0]:  # it is in the queue again
                continue
            if self.guards.count < (self._budget if level else self._budget // 2) or id(value) in self._modules:
                self._visit(value, name, level)
            elif level:
                self._refuse(_too_large(name))

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal

    def _layout(self, value: Any) -> kinds.Layout:
        cls = type(value)
        return self._layouts.get(cls) or self._layouts.setdefault(cls, kinds.layout(cls))

    def _length(self, value: Any) -> int:
        return kinds.length(value, self._layout(value).is_array)

    def _visit(self, value: Any, name: str, level: int) -> None:
        cls = type(value)  # `isinstance` would ask a proxy for its `__class__`, and so run its code
        if id(value) in self._tables and issubclass(cls, dict):
            self._contents(value, name, level)
        elif issubclass(cls, type):
            self._class(value, max(level, _BEYOND))
        elif issubclass(cls, types.ModuleType):
            self._python_module(value, level)
            if level == _OPEN:
                self._all_variables(value)
        elif cls is types.FunctionType:
            self._function(value, level)
        elif kinds.is_opaque(cls) or kinds.is_numpys_function(value) or value is sys.modules:
            pass
        elif issubclass(cls, logging.Logger):
            self.guards.value(f"the level of {name}", kinds.levels, value)
            self._instance(value, name, _FAR, self._trace.own_names - {"_cache", "manager", "parent", "handlers"})
        elif kinds.is_sink(value):
            self.guards.found(f"{name}.closed", getattr, value, "closed")
        elif read := kinds.generator_reader(value):
            self.generators[name] = read
        elif self._length(value) > kinds.MAX_MEMBERS:
            self.guards.size(value, name)
            if level:
                self._refuse(_too_large(name))
        else:
            layout = self._layout(value)
            if level >= _NEAR and (not layout.is_understood or (layout.is_array and kinds.holds_objects(value))):
                self._refuse(_not_understood(value, name))
            self._contents(value, name, level)
            self._instance(value, name, level, self._trace.names)

    def _contents(self, value: Any, name: str, level: int) -> None:
        cls, guards = type(value), self.guards
        if issubclass(cls, dict):
            owner, _, key = name.rpartition(".")
            for inner, member, path in self._mapping(value, name, owner if key in _TABLES else None):
                self._add(inner, f"a key of {name}", level)
                self._add(member, path, level)
            if issubclass(cls, collections.defaultdict):
                self._callee(guards.found(f"{name}.default_factory", getattr, value, "default_factory"), name, level)
        elif issubclass(cls, kinds.SEQUENCES):
            members = list(tuple.__iter__(value) if issubclass(cls, tuple) else value)
            paths = [f"{name}[{index}]" for index in range(len(members))]
            if not issubclass(cls, (tuple, frozenset)):
                guards.size(value, name)
                guards.members(value, paths)
            for member, path in zip(members, paths, strict=True):
                self._add(member, path, level)
        elif issubclass(cls, Tensor):
            kinds.guard_tensor(guards, value, name)
            if "grad" in self._trace.own_names and level >= _NEAR and value.is_leaf:
                self._add(guards.found(f"{name}.grad", getattr, value, "grad"), f"{name}.grad", level)
        elif self._layout(value).is_array:
            guards.value(name, kinds.array_bytes, value)
        elif cls is contextvars.ContextVar:
            self._add(guards.found(name, contextvars.ContextVar.get, value, MISSING), name, level)
            self._add(_default(value), name, level)
        elif issubclass(cls, weakref.ref):
            guards.value(name, _is_alive, value)
            self._weak[id(weakref.ref.__call__(value))] = value
            self._add(weakref.ref.__call__(value), name, level)
        elif any(value is looker for looker in _LOOKERS):
            self._callee(value, name, level)
        else:
            for part in kinds.parts(value):
                self._callee(part, name, level)

    def _callee(self, value: Any, name: str, level: int) -> None:
        """Something that C code may call, which the trace does not see."""
        if level >= _NEAR and issubclass(type(value), types.BuiltinFunctionType):
            if any(value is looker for looker in _LOOKERS):
                self._refuse(_not_understood(value, name))
            elif deed := deed_of(value, None):
                self._refuse(deed.refusal(value.__name__))
        self._add(value, name, level)

    def _instance(self, value: Any, name: str, level: int, names: set[str]) -> None:
        """`names` are the attributes to guard if it is far."""
        cls, guards, weak = type(value), self.guards, self._weak.get(id(value))
        if kinds.is_mutable(cls):
            guards.found(f"the class of {name}", *((type, value) if weak is None else (_class_behind, weak)))
            self._add(cls, cls.__name__, level)
        for key in kinds.fields(value, self._layout(value).descriptors):
            if key in names or (level and kinds.is_mutable(cls)):
                member = guards.found(f"{name}.{key}", getattr, value, key, MISSING)
                self._attribute(value, key, member, f"{name}.{key}", level)
        if (attributes := kinds.attributes(value)) is None:
            return
        guards.found(name, *((vars, value) if weak is None else (_attributes_behind, weak)))
        if level:
            for key, member, path in self._mapping(attributes, name, name):
                self._attribute(value, key, member, path, level)
        else:
            guards.size(attributes, f"the set of attributes of {name}")
            for key in names.intersection(attributes):
                self._attribute(value, key, self._entry(attributes, key, f"{name}.{key}"), f"{name}.{key}", level)

    def _function(self, function: types.FunctionType, level: int) -> None:
        """The platform's functions do not change, but a decorator among them leads to the user's."""
        name, is_own = function.__name__, not is_platform(function.__globals__.get("__name__"))
        has_run, own_names = function.__code__ in self._trace.globals, self._trace.own_names
        if has_run:
            for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if kinds.is_filled(cell):
                    found = self.guards.found(key, getattr, cell, "cell_contents") if is_own else cell.cell_contents
                    self._add(found, key, self._top if is_own or callable(found) else _FAR)
        if is_own and (has_run or level):
            keys = own_names.intersection(_OF_FUNCTIONS)
            for key in keys.union(("__code__", "__defaults__", "__kwdefaults__") if has_run else ()):
                found = self.guards.found(f"{name}.{key}", getattr, function, key)
                self._add(found, f"{name}.{key}", self._top if has_run else level)
        if level and (is_own or not own_names.isdisjoint(vars(function))):
            for key, member, path in self._mapping(vars(function), name, name):
                if key in own_names or not key.startswith("__"):
                    self._attribute(function, key, member, path, level)

    def _class(self, cls: type, level: int) -> None:
        if not kinds.is_mutable(cls):
            return
        members, name, trace = vars(cls), cls.__name__, self._trace
        self._seen[id(members)] = level, members  # its id stands for it among the entries
        for base in (*self.guards.found(f"the bases of {name}", getattr, cls, "__bases__"), type(cls)):
            self._add(base, base.__name__, level)
        if is_platform(cls.__module__):
            self.guards.size(members, f"the set of attributes of {name}")
            for key in trace.names.intersection(members):
                self._platform_entry(members, key, f"{name}.{key}", key in trace.own_names and not key.startswith("_"))
            return
        for key in trace.own_names.intersection(("__name__", "__qualname__")):
            self.guards.found(f"{name}.{key}", getattr, cls, key)
        for key, member, path in self._mapping(members, name, name):
            if type(member) is types.FunctionType:
                is_read = member.__code__ in trace.globals or key in trace.own_names
            else:  # not such as a dataclass's own tables
                is_read = callable(member) or not key.startswith("__") or key in trace.own_names
            if is_read:  # Python calls the likes of `__getitem__` without their being mentioned
                self._attribute(cls, "__call__" if key.startswith("__") else key, member, path, level)

    def _python_module(self, module: types.ModuleType, level: int) -> None:
        """Any of the user's code may have been handed it."""
        members = vars(module)
        if (id(members), str(level)) not in self._entries:
            self._entries.add((id(members), str(level)))
            self._variables(module, self._trace.own_names, level, nested=False)
            if not is_platform(title := members.get("__name__")):
                self.guards.size(members, f"the set of variables of {title}")
                self._add(type(module), str(title), level)

    def _variables(self, module: types.ModuleType, names: Collection[str], level: int, nested: bool) -> None:
        """Guard these of its variables, and if `nested`, those of the modules among them."""
        members = vars(module)
        for key in members.keys() & names:
            self._variable(members, key, f"{members.get('__name__')}.{key}", level, names if nested else ())

    def _all_variables(self, module: types.ModuleType) -> None:
        """For code that computes their names. Most are code that it never runs, or private to the module."""
        members = vars(module)
        title = members.get("__name__")
        for key, member in () if is_platform(title) else list(members.items()):
            if not key.startswith("__"):
                self._entry(members, key, f"{title}.{key}")
                if not issubclass(type(member), types.ModuleType):
                    self._add(member, f"{title}.{key}", _FAR if callable(member) or key.startswith("_") else _OPEN)

    def _globals(self, code: types.CodeType, space: dict[str, Any]) -> None:
        found, platform = lookups(code), is_platform(space.get("__name__"))
        level = _FAR if platform else self._top
        modules = []
        for key in found.variables:
            self._variable(space, key, key if platform else f"the global {key}", level, found.names)
            if issubclass(type(space.get(key)), types.ModuleType):
                modules.append(space[key])
            elif key not in space and not platform:
                value = self._entry(vars(builtins), key, f"builtins.{key}")
                self._add(None if type(value) is types.BuiltinFunctionType else value, f"builtins.{key}", level)
        if platform:
            return
        package = space.get("__package__") or ""
        for name in found.imports:
            for up in range(package.count(".") + 2 if package else 1):
                if module := sys.modules.get(importlib.util.resolve_name("." * up + name, package)):
                    self._variables(module, found.names, level, nested=True)
                    self._add(module if found.computes else None, name, level)
                    modules.append(module)
        if "import_module" in found.names or {"sys", "modules"} <= found.names or space.get("modules") is sys.modules:
            self._any_python_module(found)
        if not found.variables.isdisjoint(("getattr", "hasattr")):  # it may ask for a variable that is yet to come
            for module in modules:
                for key in found.strings:
                    self._entry(vars(module), key, f"{vars(module).get('__name__')}.{key}")

    def _variable(self, space: dict[str, Any], key: str, name: str, level: int, names: Collection[str]) -> None:
        """A global. `names` are those that may follow it, as `relu` follows `F`."""
        value = space.get(key, MISSING)
        is_module = issubclass(type(value), types.ModuleType)
        if is_platform(space.get("__name__")):
            self._platform_entry(space, key, name, level >= _NEAR and not is_module and not key.startswith("__"))
        else:
            self._entry(space, key, name)
            if not is_module and key not in ("__spec__", "__loader__"):
                self._add(value, name.removeprefix("the global "), max(level, _BEYOND))
        if is_module and not is_platform(vars(value).get("__name__")):
            self._python_module(value, max(level, _BEYOND))
        if is_module and names:
            self._variables(value, [other for other in names if other != key], level, nested=True)

    def _platform_entry(self, space: Mapping[str, Any], key: str, name: str, is_named: bool) -> None:
        """Of the platform, only what a user may patch or set: its code, its plain values, and what the user names."""
        value = space.get(key)
        cls = type(value)
        if callable(value) or is_named or (value is not None and cls in tree.ATOMS):
            self._entry(space, key, name)
            if cls is types.FunctionType or (issubclass(cls, type) and not is_platform(value.__module__)):
                self._add(value, name, _BEYOND)
            elif not is_platform(cls.__module__) or (is_named and not callable(value)):
                self._add(value, name, self._top if is_named and not hasattr(cls, "__get__") else _BEYOND)

    def _any_python_module(self, found: Lookups) -> None:
        """For code that finds Python modules by name: the variables that it mentions, in whichever one has them."""
        names = {name for name in found.names - found.variables if not name.startswith("__")}
        for title in found.strings:
            self._entry(sys.modules, title, f"the module {title}")
        for title, module in list(sys.modules.items()):
            if not is_platform(title) and (members := kinds.attributes(module)):
                for key in members.keys() & names:
                    value, path = self._entry(members, key, f"{title}.{key}"), f"{title}.{key}"
                    if not issubclass(type(value), types.ModuleType):
                        self._add(value, path, _FAR if callable(value) else _BEYOND)

    def _entry(self, space: Mapping[str, Any], key: str, name: str) -> Any:
        if (id(space), key) in self._entries:
            return space.get(key, MISSING)
        self._entries.add((id(space), key))
        return self.guards.found(name, kinds.base_of(space).get, space, key, MISSING)

    def _mapping(self, mapping: Mapping[Any, Any], name: str, owner: str | None) -> list[tuple[Any, Any, str]]:
        """Guard every entry. They are named as attributes of `owner`, if there is one."""
        keys, values = kinds.base_of(mapping).keys(mapping), kinds.base_of(mapping).values(mapping)
        paths = [f"{owner}.{key}" if owner else f"{name}[{key if type(key) in tree.ATOMS else ...!r}]" for key in keys]
        self.guards.size(keys, f"the set of attributes of {owner}" if owner else name)
        self.guards.members(keys, paths)
        self.guards.members(values, paths)
        return list(zip(keys, values, paths, strict=True))


def _is_collection(value: Any) -> bool:
    """Such as a `UserDict`, whose members only the platform's code names."""
    return any(base.__module__ in ("collections", "weakref", "_weakrefset") for base in type(value).__mro__)


def _default(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return contextvars.Context().run(variable.get)
    except LookupError:
        return MISSING


# A guard must not keep alive what the program holds only weakly, or the program would never see it go.
def _is_alive(reference: Any) -> bool:
    return weakref.ref.__call__(reference) is not None


def _class_behind(reference: Any) -> type:
    return type(weakref.ref.__call__(reference))


def _attributes_behind(reference: Any) -> Any:
    return kinds.attributes(weakref.ref.__call__(reference))


def _too_large(name: str) -> Refusal:
    fix = "Keep what forward needs of it in an attribute of its own, or in a buffer."
    return Refusal(f"it reads {name}, which is too large to check for changes at each call", fix)


def _not_understood(value: Any, name: str) -> Refusal:
    if hasattr(type(value), "__next__"):
        return Refusal(f"it uses the iterator {name}, which a replay would not advance")
    fix = "Keep what forward needs of it in a plain attribute, or in a buffer."
    return Refusal(f"it uses {name}, whose class {type(value).__name__} hides its state from a check for changes", fix)
