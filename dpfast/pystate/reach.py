"""Guards all that the code which a module has run can read, starting from the module and from that code's globals.

A module, and an object that the code reaches by a name that it mentions, is *near*: all its attributes are guarded, and
it must be of a kind that the walk understands. An object behind another name, such as a trainer that the module points
back to, is *far*: only the attributes that the code mentions are guarded. Code that computes names may read any, so
what it had at hand is *open*, as are globals and closures: all that lies behind an open object is open, and near.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import functools
import importlib.util
import io
import logging
import os
import pickle
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from ..replicas import ModuleSnapshot
from ..replicas.snapshot import HOOKS
from .allowlist import effect_of, is_opaque, is_platform, is_understood, is_users
from .guards import Guards, Refusal, is_plain
from .places import MAX_MEMBERS, MISSING, Named, array_bytes, bare, base_of, read
from .trace import Lookups, Trace, lookups
from .walk import TABLES, ObjectKind, Walk, attributes_of, default_of, generator_of, is_mutable, target_of

_MAX_GUARDS = 50_000  # beyond those of the modules' own attributes
_OF_FUNCTIONS = ("__name__", "__qualname__", "__doc__", "__closure__", "__globals__", "__defaults__", "__kwdefaults__")
_OF_LOGGERS = {"_cache", "manager", "parent", "handlers"}  # they change as it is used, or `_levels` covers them
_NAMESPACES = (type, types.ModuleType)
_LOOKERS = (getattr, hasattr, vars, dir)
# What a far object has under a name that the code mentions is guarded like a near one, but need not be understood.
_FAR, _BEYOND, _NEAR, _OPEN = range(4)


class Reach(Walk):
    """One walk. `refusal` is set if the code reads something that cannot be guarded."""

    def __init__(self, snapshot: ModuleSnapshot, trace: Trace) -> None:
        super().__init__()
        self.guards = Guards()
        self.refusal: Refusal | None = None
        self.generators: dict[Any, str] = {}  # each with its name; their states count only while forward runs
        self._trace, self._modules = trace, set(snapshot.ids)
        self._top = _OPEN if trace.computes_names else _NEAR
        self._budget = _MAX_GUARDS + 4 * sum(map(len, snapshot.states))
        self._entries: set[tuple[int, str]] = set()
        self._understood = functools.cache(is_understood)
        self._tables: set[int] = set()  # each module has several, and nobody gives them attributes
        self._weak: dict[int, Any] = {}  # a weak reference to each object that was found through one
        self._follow(snapshot.root, "self", _NEAR)
        self._drain()  # first, so that messages name things by their path from the module
        for code, spaces in list(trace.globals.items()):
            for space in spaces.values():
                self._globals(code, space)
        for given in (*trace.classes, *(found for found in trace.searched if not issubclass(type(found), type))):
            self._follow(given, given.__name__, self._top)
        if not trace.own_names.isdisjoint(("environ", "getenv", "expandvars")):
            self._follow(os.environ, "os.environ", _NEAR)
        if logging.getLogger.__code__ in trace.globals:
            self._follow([logging.root, logging.root.manager.loggerDict], "the loggers", _BEYOND)
        self._drain()
        self.guards.settings(trace.getters)

    def _follow(self, value: Any, name: str, level: int) -> None:
        if type(value) not in tree.ATOMS and value is not MISSING:
            level = max(level, _NEAR) if id(value) in self._modules else level
            if level == _NEAR and (type(value) in self._trace.searched or issubclass(type(value), _NAMESPACES)):
                level = self._top
            super()._follow(value, name, level)

    def _attribute(self, owner: Any, key: Any, value: Any, name: str, level: int) -> None:
        if type(value) in tree.ATOMS:
            return
        trace = self._trace
        if key in TABLES or key in HOOKS:
            self._tables.add(id(value))
            is_read = True
        elif key in _torch.MODULE_FIELDS and id(owner) in self._modules:
            is_read = key in trace.own_names
        elif key in trace.own_names or level == _OPEN:
            is_read = True
        else:  # The platform's own code mentions most common words, but reads large tables only of its own classes.
            is_read = key in trace.names and (self._length(value) <= MAX_MEMBERS or _is_collection(owner))
        if is_read or key not in _torch.MODULE_FIELDS:
            self._follow(value, name, max(level, _BEYOND) if is_read else _FAR)

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal

    def _length(self, value: Any) -> int:
        """The members that a check would have to read."""
        kind = self._kind(value)
        if kind.base is Tensor:
            return value.numel() if is_plain(value) and value.is_cpu else 0
        if kind.is_array:
            return value.size if hasattr(value, "size") else len(value)
        return kind.base.__len__(value) if kind.is_container else 0

    def _visit(self, value: Any, kind: ObjectKind, name: str, level: int) -> None:
        if self.guards.count >= (self._budget if level else self._budget // 2) and id(value) not in self._modules:
            if level:
                self._refuse(_too_large(name))
        elif id(value) in self._tables and kind.base is dict:
            self._items(value, name, level)
        elif kind.base in _NAMESPACES or kind.base is types.FunctionType:
            super()._visit(value, kind, name, level)
        elif is_opaque(value) or value is sys.modules:
            pass
        elif issubclass(kind.cls, logging.Logger):
            self.guards.value(f"the level of {name}", _levels, value)
            super()._visit(value, kind, name, _FAR)
        elif issubclass(kind.cls, io.IOBase) and (read(value, "closed") is True or not value.readable()):
            self.guards.found(f"{name}.closed", getattr, value, "closed")  # the trace sees a write
        elif issubclass(kind.cls, torch.Generator) or (kind.package == "numpy" and generator_of(value)):
            self.generators[generator_of(value)] = name
        elif str(kind.cls.__module__).startswith("numpy.random"):  # a seed sequence, which counts its children
            if level:
                self.guards.value(name, pickle.dumps, value)
        elif self._length(value) > MAX_MEMBERS:
            self.guards.size(bare(value), name)
            if level:
                self._refuse(_too_large(name))
        else:
            if level >= _NEAR and (not self._understood(kind) or (kind.is_array and _holds_objects(value))):
                self._refuse(_not_understood(value, name))
            if any(value is looker for looker in _LOOKERS):
                self._callee(value, name, level)
            super()._visit(value, kind, name, level)

    def _items(self, mapping: dict[Any, Any], name: str, level: int) -> None:
        owner, _, key = name.rpartition(".")
        for inner, member, path in self._mapping(mapping, name, owner if key in TABLES else None):
            self._follow(inner, f"a key of {name}", level)
            self._follow(member, path, level)
        if isinstance(mapping, collections.defaultdict):
            self._callee(self.guards.found(f"{name}.default_factory", getattr, mapping, "default_factory"), name, level)

    def _members(self, container: Any, members: Iterable[Any], name: str, level: int) -> None:
        members = list(members)
        paths = [f"{name}[{index}]" for index in range(len(members))]
        if not isinstance(container, (tuple, frozenset)):
            self.guards.size(bare(container), name)
            self.guards.members(bare(container), paths)
        for member, path in zip(members, paths, strict=True):
            self._follow(member, path, level)

    def _array(self, array: Any, name: str, level: int) -> None:
        self.guards.value(name, array_bytes, array)

    def _tensor(self, tensor: Tensor, name: str, level: int) -> None:
        self.guards.tensor(name, tensor)
        if "grad" in self._trace.own_names and level >= _NEAR and tensor.is_leaf:
            self._follow(self.guards.found(f"{name}.grad", getattr, tensor, "grad"), f"{name}.grad", level)

    def _context_variable(self, variable: contextvars.ContextVar[Any], name: str, level: int) -> None:
        value = self.guards.found(name, contextvars.ContextVar.get, variable, MISSING)
        self._follow_all((value, default_of(variable)), name, level)

    def _reference(self, reference: weakref.ref[Any], name: str, level: int) -> None:
        self.guards.value(name, _is_alive, reference)
        self._weak[id(target_of(reference))] = reference
        super()._reference(reference, name, level)

    def _parts(self, parts: list[Any], name: str, level: int) -> None:
        for part in parts:
            self._callee(part, name, level)

    def _callee(self, value: Any, name: str, level: int) -> None:
        """Something that C code may call, which the trace does not see."""
        if level >= _NEAR and issubclass(type(value), types.BuiltinFunctionType):
            if any(value is looker for looker in _LOOKERS):
                self._refuse(_not_understood(value, name))
            elif effect := effect_of(value, None):
                self._refuse(effect.refusal(value.__name__))
        self._follow(value, name, level)

    def _instance(self, value: Any, kind: ObjectKind, attributes: dict[str, Any] | None, name: str, level: int) -> None:
        cls, guards, weak = kind.cls, self.guards, self._weak.get(id(value))
        # These attributes are guarded even if it is far.
        names = self._trace.own_names - _OF_LOGGERS if issubclass(cls, logging.Logger) else self._trace.names
        if is_mutable(cls):
            guards.found(f"the class of {name}", *((type, value) if weak is None else (_class_behind, weak)))
            self._follow(cls, cls.__name__, level)
        for key in kind.fields:
            if (key in names or (level and is_mutable(cls))) and _is_kept(value, key):
                member = guards.found(f"{name}.{key}", getattr, value, key, MISSING)
                self._attribute(value, key, member, f"{name}.{key}", level)
        if attributes is None:
            return
        guards.found(name, *((vars, value) if weak is None else (_attributes_behind, weak)))
        if level:
            for key, member, path in self._mapping(attributes, name, name):
                self._attribute(value, key, member, path, level)
        else:
            guards.size(attributes, f"the set of attributes of {name}")
            for key in names.intersection(attributes):
                self._attribute(value, key, self._entry(attributes, key, f"{name}.{key}"), f"{name}.{key}", level)

    def _closure(self, function: types.FunctionType, cells: Named, level: int) -> None:
        """The platform's functions do not change, but a decorator among them leads to the user's."""
        if function.__code__ in self._trace.globals:
            is_own = is_users(function)
            for key, value in cells.items():
                if is_own and value is not MISSING:
                    self.guards.found(key, getattr, *cells.addresses[key])
                self._follow(value, key, self._top if is_own or callable(value) else _FAR)

    def _defaults(self, function: types.FunctionType, defaults: Named, level: int) -> None:
        has_run = function.__code__ in self._trace.globals
        if is_users(function) and (has_run or level):
            keys = self._trace.own_names.intersection(_OF_FUNCTIONS)
            for key in keys.union(("__code__", *defaults.addresses) if has_run else ()):
                path = f"{function.__name__}.{key}"
                self._follow(self.guards.found(path, getattr, function, key), path, self._top if has_run else level)

    def _function_attributes(self, function: types.FunctionType, attributes: dict[str, Any], level: int) -> None:
        name, own_names = function.__name__, self._trace.own_names
        if level and (is_users(function) or not own_names.isdisjoint(attributes)):
            for key, member, path in self._mapping(attributes, name, name):
                if key in own_names or not key.startswith("__"):
                    self._attribute(function, key, member, path, level)

    def _class(self, cls: type, bases: Iterable[type], level: int) -> None:
        if not is_mutable(cls):
            return
        members, name, trace, level = vars(cls), cls.__name__, self._trace, max(level, _BEYOND)
        self._seen[id(members)] = level, members  # its id stands for it among the entries
        self.guards.found(f"the bases of {name}", getattr, cls, "__bases__")
        for base in bases:
            self._follow(base, base.__name__, level)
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
        self._mentioned_variables(module, level)
        if level == _OPEN:
            self._all_variables(module)

    def _mentioned_variables(self, module: types.ModuleType, level: int) -> None:
        """Any of the user's code may have been handed it."""
        members = vars(module)
        if (id(members), str(level)) not in self._entries:
            self._entries.add((id(members), str(level)))
            self._variables(module, self._trace.own_names, level, nested=False)
            if not is_platform(title := members.get("__name__")):
                self.guards.size(members, f"the set of variables of {title}")
                self._follow(type(module), str(title), level)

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
                    self._follow(member, f"{title}.{key}", _FAR if callable(member) or key.startswith("_") else _OPEN)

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
                self._follow(None if type(value) is types.BuiltinFunctionType else value, f"builtins.{key}", level)
        if platform:
            return
        package = space.get("__package__") or ""
        for name in found.imports:
            for up in range(package.count(".") + 2 if package else 1):
                if module := sys.modules.get(importlib.util.resolve_name("." * up + name, package)):
                    self._variables(module, found.names, level, nested=True)
                    self._follow(module if found.computes else None, name, level)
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
                self._follow(value, name.removeprefix("the global "), max(level, _BEYOND))
        if is_module and not is_platform(vars(value).get("__name__")):
            self._mentioned_variables(value, max(level, _BEYOND))
        if is_module and names:
            self._variables(value, [other for other in names if other != key], level, nested=True)

    def _platform_entry(self, space: Mapping[str, Any], key: str, name: str, is_named: bool) -> None:
        """Of the platform, only what a user may patch or set: its code, its plain values, and what the user names."""
        value = space.get(key)
        cls = type(value)
        if callable(value) or is_named or (value is not None and cls in tree.ATOMS):
            self._entry(space, key, name)
            if cls is types.FunctionType or (issubclass(cls, type) and not is_platform(value.__module__)):
                self._follow(value, name, _BEYOND)
            elif not is_platform(cls.__module__) or (is_named and not callable(value)):
                self._follow(value, name, self._top if is_named and not hasattr(cls, "__get__") else _BEYOND)

    def _any_python_module(self, found: Lookups) -> None:
        """For code that finds Python modules by name: the variables that it mentions, in whichever one has them."""
        names = {name for name in found.names - found.variables if not name.startswith("__")}
        for title in found.strings:
            self._entry(sys.modules, title, f"the module {title}")
        for title, module in list(sys.modules.items()):
            if not is_platform(title) and (members := attributes_of(module)):
                for key in members.keys() & names:
                    value, path = self._entry(members, key, f"{title}.{key}"), f"{title}.{key}"
                    if not issubclass(type(value), types.ModuleType):
                        self._follow(value, path, _FAR if callable(value) else _BEYOND)

    def _entry(self, space: Mapping[str, Any], key: str, name: str) -> Any:
        if (id(space), key) in self._entries:
            return space.get(key, MISSING)
        self._entries.add((id(space), key))
        return self.guards.found(name, base_of(space).get, space, key, MISSING)

    def _mapping(self, mapping: Mapping[Any, Any], name: str, owner: str | None) -> list[tuple[Any, Any, str]]:
        """Guard every entry. They are named as attributes of `owner`, if there is one."""
        keys, values = base_of(mapping).keys(mapping), base_of(mapping).values(mapping)
        paths = [f"{owner}.{key}" if owner else f"{name}[{key if type(key) in tree.ATOMS else ...!r}]" for key in keys]
        self.guards.size(keys, f"the set of attributes of {owner}" if owner else name)
        self.guards.members(keys, paths)
        self.guards.members(values, paths)
        return list(zip(keys, values, paths, strict=True))


def _is_collection(value: Any) -> bool:
    """Such as a `UserDict`, whose members only the platform's code names."""
    return any(base.__module__ in ("collections", "weakref", "_weakrefset") for base in type(value).__mro__)


def _is_kept(value: Any, key: str) -> bool:
    """Whether a field can be compared, which it cannot if each read makes a new object."""
    member = read(value, key)
    return type(member) in (int, float, str) or member is read(value, key)


def _holds_objects(array: Any) -> bool:
    """Whether its bytes are addresses."""
    return bool(getattr(getattr(array, "dtype", None), "hasobject", False))


def _levels(logger: logging.Logger) -> tuple[int, bool, int]:
    """All that decides whether it logs. The trace sees it do so."""
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


# A guard must not keep alive what the program holds only weakly, or the program would never see it go.
def _is_alive(reference: Any) -> bool:
    return target_of(reference) is not None


def _class_behind(reference: Any) -> type:
    return type(target_of(reference))


def _attributes_behind(reference: Any) -> Any:
    return attributes_of(target_of(reference))


def _too_large(name: str) -> Refusal:
    fix = "Keep what forward needs of it in an attribute of its own, or in a buffer."
    return Refusal(f"it reads {name}, which is too large to check for changes at each call", fix)


def _not_understood(value: Any, name: str) -> Refusal:
    if hasattr(type(value), "__next__"):
        return Refusal(f"it uses the iterator {name}, which a replay would not advance")
    fix = "Keep what forward needs of it in a plain attribute, or in a buffer."
    return Refusal(f"it uses {name}, whose class {type(value).__name__} hides its state from a check for changes", fix)
