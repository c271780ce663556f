"""Every place where forward could leave a trace in Python, so that its writes can be found and undone.

The walk starts at the module, and takes in the globals of each function as that function first runs. All attributes of
a module are followed. Those of any other object are followed once some code that has run mentions their name, which
keeps a trainer that the module points back to, with its loaders and loggers, out of the image.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Reversible
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, tree
from ..replicas.snapshot import HOOKS
from .allowlist import is_platform, is_users
from .places import MAX_MEMBERS, Moment, Named, array_bytes, bare, base_of, copied, copies, gains, go_back, may_differ
from .references import References
from .walk import TABLES, ObjectKind, Walk, attributes_of, default_of, generator_of

_MAX_ELEMENTS = 1 << 20  # of an array that is copied whenever the image is opened
# A watched call can afford more: larger arrays up to these bytes in all, and so many objects from large containers.
_WATCHED_BYTES, _WATCHED_OBJECTS = 1 << 30, 1 << 16
_LAST = 8  # members of a large container that each call reads
_SHADOWED = ("len", "print")  # the watch puts these into the globals for a while
# Their objects belong to the process and to its other threads, so a write to one must not be undone.
_PLUMBING = frozenset(
    "_io io logging threading _thread multiprocessing concurrent asyncio socket tqdm dpfast _pytest pluggy".split()  # noqa: SIM905
)
_CODE = (type, types.ModuleType, types.FunctionType)
# The levels. Each lane has its own of a module's attributes, and of the containers among them.
_SHARED, _OWN = range(2)
_TENSOR = object()  # stands for one
_chain = itertools.chain.from_iterable


class Write(NamedTuple):
    """One value that a place has gained."""

    place: int
    name: str
    value: Any

    @property
    def form(self) -> tuple[str, type]:
        """What stays the same when forward makes this write again."""
        return self.name, type(self.value)


class Image(Walk):
    """The places of one module. Of a container beyond `MAX_MEMBERS`, each call reads only the length and the end.

    What lies inside its members, and in a very large array, is taken in only while the watch shows which code runs.
    """

    def __init__(self) -> None:
        self._names = {"forward"}
        self._entered: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._saved: list[Any] | None = None
        self._context = contextvars.Context()  # as of `open`
        self._is_current = False
        self._tensor_ids: list[int] = []
        self._kept: list[Any] = []  # the members as of the last `token`
        self._tokens: list[Any] = []
        self._sizes: list[Any] = []
        self._token = 0
        self.flags = 0  # as of the last `token`
        self._walk(None)

    def token(self, root: nn.Module) -> int:
        """A hash of the state now. It costs a few loops in C while nothing has changed."""
        return hash((self._token_of_objects(root), *map(array_bytes, self._arrays)))

    def _token_of_objects(self, root: nn.Module) -> int:
        sizes, members = self._read()
        others, is_known = self._not_kept(members), root is self._root and sizes == self._sizes
        if is_known and list(map(id, others)) == self._tensor_ids:
            return self._token
        self._is_current = False
        if not (is_known and all(type(new) in tree.ATOMS or isinstance(new, Tensor) for new in others)):
            self._walk(root)
            sizes, members = self._read()
        # No tensor is kept, so that the user can free it. The others are, so that nothing else gets their ids.
        self._kept = [_TENSOR if issubclass(type(member), Tensor) else member for member in members]
        self._sizes, self._tensor_ids = sizes, list(map(id, self._not_kept(members)))
        self._tokens = list(map(_token, members))
        self._token = hash((*sizes, *self._tokens, *map(type, members)))  # or a tensor of 4 elements would pass for 4
        self.flags = flags_of(self._tokens)
        return self._token

    def _not_kept(self, members: list[Any]) -> list[Any]:
        """The tensors, and whatever has been replaced since the last `token`."""
        return list(itertools.compress(members, map(operator.is_not, members, self._kept)))

    def enter(self, code: types.CodeType, space: dict[str, Any]) -> None:
        """Take in what this code can reach, before it runs."""
        self._entered.add(code)
        names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
        if "getattr" in names and "getattr" not in self._names:  # it may take a name from a setting
            names.update(token for token in self._tokens if type(token) is str)
        self._mention(names)
        if space is not vars(os) and not names.isdisjoint(("environ", "getenv")):
            self.enter(os.getenv.__code__, vars(os))
        known = self._globals.setdefault(id(space), (space, set()))[1]
        if new := {name for name in code.co_names if name not in known}:
            known |= new
            self._namespace(space, new)
        self._drain()
        while self._large and self._saved is not None:
            self._take_in(*self._large.popleft())
            self._drain()

    def enter_forwards(self, modules: Collection[nn.Module]) -> None:
        """Where no watch shows the code that runs: take in that of these modules' forwards and hooks."""
        hooks = (hook for module in modules for key in HOOKS for hook in vars(module).get(key, {}).values())
        for given in (*hooks, *{type(module).forward for module in modules if not _is_scripted(type(module))}):
            for function in (given, getattr(given, "func", None), type(given).__call__):
                if isinstance(function, (types.FunctionType, types.MethodType)):
                    self.enter(function.__code__, function.__globals__)  # type: ignore[union-attr]

    def include(self, values: Iterable[Any], name: str) -> None:
        """Take in a call's arguments, until `close`."""
        self._follow_all(values, name, _SHARED)
        self._drain()

    def mentions(self, name: str) -> bool:
        return name in self._names

    def objection(self, writes: Iterable[Write], assigned: Iterable[Write], has_hooks: bool) -> str | None:
        """Why forward may notice that it runs on a replica, given its writes to these places and to that replica."""
        written = [(write.name, self._places[write.place]) for write in writes]
        return self._known.objection(written, [write.name for write in assigned], has_hooks)

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def open(self, is_current: bool = False) -> None:
        """Copy every place, and each one that is taken in later. `is_current` says that `token` has just been read."""
        self._saved = copies(self._places)
        self._is_current, self._context = is_current, contextvars.copy_context()
        for reference, name in self._references:
            self._reference(reference, name, _SHARED)
        self._drain()

    def close(self, forget: bool) -> None:
        """Drop the copies. With `forget`, drop the places too: they have objects of one call among them."""
        self._saved, self._context = None, contextvars.Context()
        if forget or self._has_targets or self._deep:
            self._walk(None)

    def writes(self) -> list[Write]:
        """What has changed since `open`."""
        found: list[Write] = []
        assert self._saved is not None
        sizes, members = self._read()
        is_same = sizes == self._sizes and list(map(id, self._not_kept(members))) == self._tensor_ids
        for at in self._unread if is_same and self._is_current else range(len(self._places)):
            place, old = self._places[at], self._saved[at]
            if may_differ(place, old):
                found += (Write(at, self._name(at, key), value) for key, value in gains(place, old))
        return [write for write in found if not isinstance(write.value, types.ModuleType)]  # a late import

    def changed(self) -> set[int]:
        """Cheap enough for the middle of a call: the small places that all threads share, and that differ now."""
        assert self._saved is not None
        return {at for at in self._common if gains(self._places[at], self._saved[at])}

    def untracked_write(self) -> str | None:
        """The name of a place that has been written to since `open`, and that only a watched call looks at."""
        names = (write.name for write in (self.writes() if self._deep else ()))
        return next((name for name in names if name.startswith(self._deep)), None)

    def undo(self, writes: Iterable[Write]) -> Callable[[], Any]:
        """Put these places back as they were at `open`. The result makes the writes again."""
        assert self._saved is not None
        places = dict.fromkeys(write.place for write in writes)
        return functools.partial(go_back, go_back([(self._places[at], self._saved[at]) for at in places]))

    def moment(self, at_open: bool = False) -> Moment:
        """Every place as it is now, or as it was at `open`. It outlasts `close`."""
        saved = self._saved if at_open else None
        return list(zip(self._places, saved or copies(self._places), strict=False))

    def inside(self, value: Any) -> list[Any]:
        """`value` and all that it holds, short of the objects that the image had before."""
        return [value] if type(value) is Tensor else _Contents(value, self._seen).found

    def _read(self) -> tuple[list[Any], list[Any]]:
        """The sizes and the members. Of attributes' names only the last is read, since that is where a new one goes."""
        last_names = map(next, map(reversed, self._attributes))
        return [len(self._places), *map(len, self._sized), *last_names], list(_chain(self._views))

    def _walk(self, root: nn.Module | None) -> None:
        super().__init__()
        self._root = root
        self._kept = []
        self._places: list[Any] = []
        self._titles: list[tuple[str, bool]] = []  # each place's name, and whether its keys are attributes
        self._sized: list[Collection[Any]] = []
        self._attributes: list[dict[str, Any]] = []  # the places whose keys are attributes, if they have any
        self._views: list[Iterable[Any]] = []
        self._unread: list[int] = []  # the places whose members `_read` leaves out
        self._common: list[int] = []  # those that no lane has its own of, less the large ones
        self._arrays: list[Any] = []  # those that are small enough to read at each call
        self._later: dict[str, list[tuple[Any, str, int]]] = {}  # attributes that no code has mentioned yet
        self._spaces: list[dict[str, Any]] = []  # the user's Python modules
        self._references: list[tuple[weakref.ref[Any], str]] = []
        self._large: collections.deque[tuple[Any, str]] = collections.deque()  # what is left to a watched call
        self._deep: tuple[str, ...] = ()  # how the names of the places start that have been taken in from those
        self._bytes, self._objects = _WATCHED_BYTES, _WATCHED_OBJECTS  # that may yet be taken in
        self._has_targets = False  # whether it holds something that it has reached only through a weak reference
        self.generators: list[Any] = []
        self.scripts: list[Any] = []  # TorchScript's modules and functions
        self.by_device: list[Any] = []  # dicts that have an entry for each of several devices
        self.streams: list[str] = []  # iterators and queues, whose use cannot be undone
        self._known = References(root, self._names, self._entered)
        if root is not None:
            self._follow(root, "self", _OWN)
            self._drain()  # first, so that things are named by their path from the module
            for space, names in self._globals.values():
                self._namespace(space, names)
            self._drain()

    def _mention(self, names: set[str]) -> None:
        new = names - self._names
        self._names |= new
        for name in new & self._later.keys():
            for attribute in self._later.pop(name):
                self._follow(*attribute)
        for space in self._spaces:
            self._namespace(space, new & space.keys())

    def _follow(self, value: Any, name: str, level: int) -> None:
        """No tensor is kept, so that the user can free it. Nothing is visited twice, whatever its level."""
        if type(value) not in tree.ATOMS and id(value) not in self._seen and not issubclass(type(value), Tensor):
            super()._follow(value, name, level)

    def _visit(self, value: Any, kind: ObjectKind, name: str, level: int) -> None:
        cls = kind.cls
        if _is_scripted(cls):
            self.scripts.append(value)
        if issubclass(cls, nn.Module) or kind.base in _CODE:
            super()._visit(value, kind, name, level)
        elif (generator := generator_of(value)) is not None:
            self.generators.append(generator)
        elif issubclass(cls, threading.local):  # a lane's thread would find other values
            self.streams += [name] * (not self._names.isdisjoint(vars(value)))
        elif kind.package in _PLUMBING or str(cls.__module__).startswith("torch._dynamo"):
            pass
        elif hasattr(cls, "__next__") or kind.package in ("queue", "_queue"):
            self.streams.append(name)
        elif kind.package != "numpy" or kind.is_array:
            super()._visit(value, kind, name, level)

    def _class(self, cls: type, bases: Iterable[type], level: int) -> None:
        self._follow_all(bases, "", _SHARED)
        if not is_platform(cls.__module__) and str(cls.__module__).partition(".")[0] not in _PLUMBING:
            members = {key: member for key, member in vars(cls).items() if not key.startswith("__")}
            data = [key for key, member in members.items() if key == "forward" or not hasattr(type(member), "__get__")]
            self._add_named(Named.class_attributes(cls, data), cls.__name__)
            for key, member in members.items():
                self._attribute(key, member, f"{cls.__name__}.{key}", _SHARED, follow=False)
            self._follow(vars(cls).get("__call__"), cls.__name__, _SHARED)

    def _python_module(self, module: types.ModuleType, level: int) -> None:
        if not is_platform(module.__name__):
            self._spaces.append(vars(module))
            self._namespace(vars(module), self._names & vars(module).keys())

    def _closure(self, function: types.FunctionType, cells: Named, level: int) -> None:
        """The platform's functions do not change, but a decorator among them leads to the user's."""
        is_own = is_users(function)
        if is_own and function.__code__.co_freevars != ("__class__",):  # that one is only for `super()`
            self._add_named(cells, "")
        for key, value in cells.items():
            if is_own or type(value) is types.FunctionType:
                self._follow(value, key, _SHARED)

    def _defaults(self, function: types.FunctionType, defaults: Named, level: int) -> None:
        if is_users(function):
            values, keywords = defaults
            name = f"a default of {function.__name__}"
            self._follow_all([*(values or ()), *(keywords or {}).values()], name, _SHARED)

    def _function_attributes(self, function: types.FunctionType, attributes: dict[str, Any], level: int) -> None:
        if is_users(function):
            super()._function_attributes(function, attributes, level)

    def _items(self, mapping: dict[Any, Any], name: str, level: int) -> None:
        self._add(mapping, name)
        if dict.__len__(mapping) <= MAX_MEMBERS:
            keys = list(dict.keys(mapping))
            if len(keys) > 1 and all(type(key) is torch.device for key in keys):
                self.by_device.append(mapping)
            self._contents(keys, list(dict.values(mapping)), name, level)
            self._follow_all(keys, f"a key of {name}", _SHARED)
        else:
            self._large.append((dict.values(mapping), name))

    def _members(self, container: Any, members: Iterable[Any], name: str, level: int) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self._add(container, name)
        if len(bare(container)) <= MAX_MEMBERS:
            members = list(members)
            self._contents(members if isinstance(container, (set, frozenset)) else [], members, name, level)
        else:
            self._large.append((bare(container), name))

    def _take_in(self, large: Any, name: str) -> None:
        """An array, or the last of the objects among a container's members."""
        if self._kind(large).is_array:
            if (size := large.nbytes if hasattr(large, "shape") else memoryview(large).nbytes) <= self._bytes:
                self._bytes, self._deep = self._bytes - size, (*self._deep, name)
                self._keep(large, name, False)
        elif self._objects and (kinds := {cls for cls in set(map(type, large)) - tree.ATOMS if cls is not Tensor}):
            members = collections.deque((own for own in list(large) if type(own) in kinds), self._objects)
            self._objects, self._deep = self._objects - len(members), (*self._deep, f"{name}[...]")
            self._follow_all(members, f"{name}[...]", _SHARED)

    def _contents(self, keys: list[Any], members: list[Any], name: str, level: int) -> None:
        self._known.note_container(keys, members, name, level != _OWN)
        self._follow_all(members, f"{name}[...]", level)

    def _array(self, array: Any, name: str, level: int) -> None:
        is_numpys = hasattr(array, "shape")
        place = sys.modules["numpy"].asarray(array) if is_numpys else array  # a subclass may show other bytes
        size = place.size if is_numpys else len(place)
        if is_numpys and not place.flags.writeable:
            return
        if size > _MAX_ELEMENTS:
            self._large.append((place, name))
        else:
            self._unread.append(len(self._places))
            self._arrays += [place] * (size <= MAX_MEMBERS)
            self._keep(place, name, False)

    def _context_variable(self, variable: contextvars.ContextVar[Any], name: str, level: int) -> None:
        """One that has been set cannot be unset, so its default stands for that."""
        default = default_of(variable)
        self._add_named(Named({name: (variable,)}, lambda own, _: own.get(default), contextvars.ContextVar.set), "")
        self._common.pop()  # each thread has its own value
        # What forward itself has put there by now is no shared state.
        self._follow(
            variable.get(default) if self._saved is None else self._context.get(variable, default), name, _SHARED
        )

    def _reference(self, reference: weakref.ref[Any], name: str, level: int) -> None:
        """Its target is in the image only from `open` to `close`, or the program would never see it go."""
        if self._saved is None:
            self._references.append((reference, name))
        else:
            count = len(self._seen)
            super()._reference(reference, name, _SHARED)
            self._has_targets |= len(self._seen) > count

    def _view(self, view: Any, parts: list[Any], name: str, level: int) -> None:
        """The dict behind it is no place: a view only reads it, and an `lru_cache`'s cannot be restored.

        But its values may be written to. A bounded cache shows its keys and results among `parts`, before that dict.
        """
        attributes = attributes_of(view)
        tables = [part for part in parts if issubclass(type(part), dict) and part is not attributes]
        table = tables[-1] if tables else {}
        if dict.__len__(table) <= MAX_MEMBERS:
            self._sized.append(bare(table))
            skipped = set(map(id, (table, attributes, *dict.keys(table))))
            self._follow_all((own for own in (*parts, *dict.values(table)) if id(own) not in skipped), name, _SHARED)

    def _parts(self, parts: list[Any], name: str, level: int) -> None:
        self._follow_all(parts, name, _SHARED)

    def _instance(self, value: Any, kind: ObjectKind, attributes: dict[str, Any] | None, name: str, level: int) -> None:
        cls, members = kind.cls, list(dict.items(attributes or {}))
        if attributes is not None and attributes is not value:  # a dict's entries may be its attributes
            self._add(attributes, name, attributes=True, is_common=not issubclass(cls, nn.Module))
        if kind.slots:
            self._add_named(slots := Named.slots(value, kind.slots), name)
            members += slots.items()
        self._follow(cls, name, _SHARED)
        self._known.note_object(value, kind, attributes, members, name)
        if issubclass(cls, nn.Module):
            self._module(members, name)
            return
        follow = is_platform(cls.__module__) and cls.__module__ not in ("types", "argparse")  # those are mere records
        for key, member in members:
            self._attribute(key, member, f"{name}.{key}", _SHARED, follow)

    def _module(self, members: list[tuple[str, Any]], name: str) -> None:
        for key, value in members:
            if key in TABLES or key in HOOKS:
                if isinstance(value, dict):  # TorchScript keeps its members in C++
                    self._add(
                        value, name if key in TABLES else f"{name}.{key}", attributes=key in TABLES, is_common=False
                    )
                    if value and key in HOOKS:  # a hook's handle refers to it weakly
                        self._seen.setdefault(id(value), (_OWN, value))
                    for own, member in value.items():
                        self._follow(member, f"{name}.{own}", _OWN)
            elif key not in _torch.MODULE_FIELDS and type(value) not in tree.ATOMS:
                follow = not (self._is_large(value) or hasattr(type(value), "__next__"))
                self._attribute(key, value, f"{name}.{key}", _OWN, follow)

    def _is_large(self, value: Any) -> bool:
        kind = self._kind(value)
        if kind.is_array:
            return (value.size if hasattr(value, "shape") else len(value)) > _MAX_ELEMENTS
        return kind.is_container and kind.base.__len__(value) > MAX_MEMBERS

    def _namespace(self, space: dict[str, Any], names: Collection[str]) -> None:
        variables = Named.variables(space, (key for key in names if not key.startswith("__") and key not in _SHADOWED))
        self._add_named(variables, "")
        for key, value in variables.items():
            self._follow(value, key, _SHARED)

    def _attribute(self, key: str, value: Any, name: str, level: int, follow: bool) -> None:
        if type(value) in tree.ATOMS or issubclass(type(value), Tensor):
            return
        if follow or key in self._names:
            self._follow(value, name, level)
        else:
            self._later.setdefault(key, []).append((value, name, level))

    def _add(self, container: Any, name: str, attributes: bool = False, is_common: bool = True) -> None:
        members, is_dict = bare(container), issubclass(type(container), dict)
        self._sized.append(members)
        if is_common and not name.startswith(self._deep) and len(members) <= MAX_MEMBERS:
            self._common.append(len(self._places))
        if len(members) > MAX_MEMBERS:
            self._unread.append(len(self._places))
            if not isinstance(container, set):
                self._views.append(_End(base_of(container).values(container) if is_dict else members))
        elif len(members) and is_dict:
            base = base_of(container)
            self._attributes.append(members) if attributes else self._views.append(base.keys(container))
            self._views.append(base.values(container))
        elif len(members):
            self._views.append(members)
        self._keep(container, name, attributes)

    def _add_named(self, named: Named, name: str) -> None:
        if named.addresses:
            self._views.append(named)
            self._common.append(len(self._places))
            self._keep(named, name, True)

    def _keep(self, place: Any, name: str, attributes: bool) -> None:
        self._places.append(place)
        self._titles.append((name, attributes))
        if self._saved is not None:
            self._saved.append(copied(place))

    def _name(self, place: int, key: Any) -> str:
        name, attributes = self._titles[place]
        return f"{name}.{key}".lstrip(".") if attributes and key is not None else name


class _End:
    """The last members of a sequence, where a history changes even if its length is bounded."""

    def __init__(self, members: Reversible[Any]) -> None:
        self._members = members

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(reversed(self._members), _LAST)


class _Contents(Walk):
    """All that one value holds. It enters no tensor or module, and none of the `known` objects."""

    def __init__(self, value: Any, known: Collection[int]) -> None:
        super().__init__()
        self.found: list[Any] = []
        self._known = known
        self._follow(value, "", 0)
        self._drain()

    def _follow(self, value: Any, name: str, level: int) -> None:
        self.found += [value, *value] if type(value) is torch.Size else [value]
        if id(value) not in self._known and not issubclass(type(value), (Tensor, nn.Module)):
            super()._follow(value, "", level)

    def _instance(self, value: Any, kind: ObjectKind, attributes: dict[str, Any] | None, name: str, level: int) -> None:
        if kind.package not in _PLUMBING:
            super()._instance(value, kind, attributes, name, level)


def flags_of(values: Iterable[Any]) -> int:
    """A hash of which of these values are false or zero. Further numbers at the end, as in a log, leave it as it is."""
    return hash(tuple(at for at, value in enumerate(values) if type(value) in (bool, int, float) and not value))


def _token(value: Any) -> Any:
    cls = type(value)
    if cls is int and value == -1:  # which hashes as -2 does
        return "-1"
    return value if cls in tree.ATOMS else _numel(value) if issubclass(cls, Tensor) else id(value)


def _numel(tensor: Tensor) -> int:
    with _torch.no_functions():
        return tensor.numel()


def _is_scripted(cls: type) -> bool:
    return issubclass(cls, _torch.ScriptModule) or cls.__name__ == "ScriptFunction"
