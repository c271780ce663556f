"""Walks from the module, and from the globals of the code that it has run, to all that this code can read.

A module, and an object that the code reaches by a name that it mentions, is *near*: all its attributes are guarded,
since `getattr` may read any. An object behind another name, such as a trainer that the module points back to, is
*far*: only the attributes that the code mentions are guarded, and those are near again.
"""

from __future__ import annotations

import collections
import contextvars
import importlib.util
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
from .guards import MISSING, Guards
from .refusal import Refusal
from .trace import Trace, is_platform, outer_names

_MAX_GUARDS = 50_000  # beyond those of the modules' own attributes
_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
_HOOKS = (_torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS, _torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)


class Reach:
    """One walk, which fills `guards`. `roots` are further objects to start from, by name.

    `refusal` is set if the code reads something that cannot be guarded. The rest is walked all the same.
    """

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        trace: Trace,
        guards: Guards | None = None,
        roots: Mapping[str, Any] | None = None,
    ) -> None:
        self.guards = Guards() if guards is None else guards
        self.refusal: Refusal | None = None
        self.generators: dict[str, Callable[[], Any]] = {}  # their states count only while forward runs
        self._trace, self._modules = trace, set(snapshot.ids)
        self._budget = _MAX_GUARDS + 4 * sum(map(len, snapshot.states))
        self._seen: dict[int, tuple[bool, Any]] = {}
        self._entries: set[tuple[int, str]] = set()
        self._queue: collections.deque[tuple[Any, str, bool]] = collections.deque()
        self._add(snapshot.root, "self", True)
        self._drain()  # first, so that messages name things by their path from the module
        for name, root in (roots or {}).items():
            self._add(root, name, True)
        for code, spaces in trace.globals.items():
            for space in spaces.values():
                self._globals(code, space)
        for cls in trace.classes:
            self._add(cls, cls.__name__, True)
        if not trace.own_names.isdisjoint(("environ", "getenv")):
            self._add(os.environ, "os.environ", True)
        self._drain()
        for name, getter in _torch.backend_flags().items():
            self.guards.value(f"torch's setting {name}", kinds.called, getter)

    def _add(self, value: Any, name: str, near: bool) -> None:
        near = near or id(value) in self._modules
        seen = self._seen.get(id(value))
        if type(value) not in tree.ATOMS and value is not MISSING and (seen is None or near > seen[0]):
            self._seen[id(value)] = near, value
            self._queue.append((value, name, near))

    def _attribute(self, key: Any, value: Any, name: str) -> None:
        if key in _TABLES or key in _HOOKS:
            self._add(value, name, True)
        elif key not in _torch.MODULE_FIELDS:
            # The platform's own code mentions most common words, but reads no large table of the user's.
            common = key in self._trace.names and kinds.length(value) <= kinds.MAX_MEMBERS
            self._add(value, name, common or key in self._trace.own_names)

    def _drain(self) -> None:
        while self._queue:
            value, name, near = self._queue.popleft()
            if near or self.guards.count < self._budget // 2:
                self._visit(value, name, near)
            if self.guards.count > self._budget:
                self.refusal = _too_large(name)
                self._queue.clear()

    def _visit(self, value: Any, name: str, near: bool) -> None:
        cls = type(value)  # `isinstance` would ask a proxy for its `__class__`, and so run its code
        if kinds.is_opaque(cls):
            pass
        elif issubclass(cls, type):
            self._class(value)
        elif issubclass(cls, types.ModuleType):
            self._python_module(value, self._trace.own_names, nested=False)
        elif cls is types.FunctionType:
            self._function(value, near)
        elif near and hasattr(cls, "__next__"):
            self.refusal = Refusal(f"it uses the iterator {name}, which a replay would not advance")
        elif read := kinds.generator_reader(value):
            self.generators[name] = read
        elif kinds.length(value) > kinds.MAX_MEMBERS:
            self.guards.size(value, name)
            self.refusal = _too_large(name) if near else self.refusal
        else:
            self._contents(value, name, near)
            if cls is not collections.OrderedDict:  # each module has a dozen, and nobody gives them attributes
                self._instance(value, name, near)

    def _contents(self, value: Any, name: str, near: bool) -> None:
        cls, guards = type(value), self.guards
        if issubclass(cls, (dict, types.MappingProxyType)):
            owner, _, key = name.rpartition(".")
            for _, member, path in self._mapping(value, name, owner if key in _TABLES else None):
                self._add(member, path, near)
        elif issubclass(cls, kinds.SEQUENCES):
            paths = [f"{name}[{index}]" for index in range(len(value))]
            if not issubclass(cls, (tuple, frozenset)):
                guards.size(value, name)
                guards.members(value, paths)
            for member, path in zip(value, paths, strict=True):
                self._add(member, path, near)
        elif issubclass(cls, Tensor):
            kinds.guard_tensor(guards, value, name)
        elif kinds.is_array(cls):
            guards.value(name, kinds.array_bytes, value)
        elif cls is contextvars.ContextVar:
            self._add(guards.found(name, contextvars.ContextVar.get, value, MISSING), name, near)
        elif cls is weakref.ref:
            self._add(value(), name, near)
        for part in kinds.parts(value):
            self._add(part, name, near)

    def _instance(self, value: Any, name: str, near: bool) -> None:
        cls, names = type(value), self._trace.names
        if kinds.is_mutable(cls):
            self.guards.found(f"the class of {name}", type, value)
            self._add(cls, cls.__name__, True)
        for key in kinds.fields(value):
            if key in names or (near and kinds.is_mutable(cls)):
                self._add(self.guards.found(f"{name}.{key}", getattr, value, key, MISSING), f"{name}.{key}", True)
        if (attributes := kinds.attributes(value)) is None:
            return
        self.guards.found(name, vars, value)
        if near:
            for key, member, path in self._mapping(attributes, name, name):
                self._attribute(key, member, path)
        else:
            self.guards.size(attributes, f"the set of attributes of {name}")
            for key in names.intersection(attributes):
                self._attribute(key, self._entry(attributes, key, f"{name}.{key}"), f"{name}.{key}")

    def _function(self, function: types.FunctionType, near: bool) -> None:
        """The platform's functions do not change, but a decorator among them leads to the user's."""
        name, is_own = function.__name__, not is_platform(function.__globals__.get("__name__"))
        if function.__code__ in self._trace.globals:
            for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if kinds.is_filled(cell):
                    found = self.guards.found(key, getattr, cell, "cell_contents") if is_own else cell.cell_contents
                    self._add(found, key, is_own)
            for key in ("__code__", "__defaults__", "__kwdefaults__") if is_own else ():
                self._add(self.guards.found(f"{name}.{key}", getattr, function, key), f"{name}.{key}", True)
        if is_own and near:
            self.guards.size(vars(function), f"the set of attributes of {name}")
            for key in self._trace.own_names.intersection(vars(function)):
                self._add(self._entry(vars(function), key, f"{name}.{key}"), f"{name}.{key}", True)

    def _class(self, cls: type) -> None:
        if not kinds.is_mutable(cls):
            return
        members, name, trace = vars(cls), cls.__name__, self._trace
        self._seen[id(members)] = True, members  # its id stands for it among the entries
        for base in (*cls.__bases__, type(cls)):
            self._add(base, base.__name__, True)
        if is_platform(cls.__module__):
            for key in trace.names.intersection(members):
                if key in trace.own_names or callable(members[key]):
                    self._platform_entry(members, key, f"{name}.{key}")
            return
        for key, member, path in self._mapping(members, name, name):
            if type(member) is types.FunctionType:
                is_read = member.__code__ in trace.globals or key in trace.own_names
            else:
                is_read = callable(member) or not key.startswith("__")  # not such as a dataclass's own tables
            if is_read:
                self._attribute(key, member, path)

    def _python_module(self, module: types.ModuleType, names: Collection[str], nested: bool = True) -> None:
        """Guard these of its variables, and if `nested`, those of the modules among them."""
        members = vars(module)
        title = members.get("__name__")
        for key in members.keys() & names:
            if not key.startswith("__"):
                self._variable(members, key, f"{title}.{key}", is_platform(title), names if nested else ())
        if not is_platform(title) and (id(members), "") not in self._entries:
            self._entries.add((id(members), ""))
            self.guards.size(members, f"the set of variables of {title}")

    def _globals(self, code: types.CodeType, space: dict[str, Any]) -> None:
        variables, imports = outer_names(code)
        platform = is_platform(space.get("__name__"))
        for key in variables:
            self._variable(space, key, key if platform else f"the global {key}", platform, code.co_names)
        package = space.get("__package__") or ""
        for name in () if platform else imports:
            for level in range(package.count(".") + 2 if package else 1):
                if module := sys.modules.get(importlib.util.resolve_name("." * level + name, package)):
                    self._python_module(module, code.co_names)

    def _variable(self, space: dict[str, Any], key: str, name: str, platform: bool, names: Collection[str]) -> None:
        """A global. `names` are those that may follow it, as `relu` follows `F`."""
        value = space.get(key, MISSING)
        is_module = issubclass(type(value), types.ModuleType)
        if platform:
            self._platform_entry(space, key, name)
        else:
            self._entry(space, key, name)
            if not (is_module and is_platform(vars(value).get("__name__"))):
                self._add(value, name.removeprefix("the global "), True)
        if is_module and names:
            self._python_module(value, [other for other in names if other != key])

    def _platform_entry(self, space: Mapping[str, Any], key: str, name: str) -> None:
        """Of the platform, only what a user may patch or set: its code, and plain values that the user's code names."""
        value = space.get(key)
        if callable(value) or (value is not None and type(value) in tree.ATOMS and key in self._trace.own_names):
            self._entry(space, key, name)
            if type(value) is types.FunctionType or (isinstance(value, type) and not is_platform(value.__module__)):
                self._add(value, name, False)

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


def _too_large(name: str) -> Refusal:
    fix = "Keep what forward needs of it in an attribute of its own, or in a buffer."
    return Refusal(f"it reads {name}, which is too large to check for changes at each call", fix)
