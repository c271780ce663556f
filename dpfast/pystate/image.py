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
import random
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, tree
from ..lanes.randomness import is_generator
from .guards import MISSING
from .trace import is_platform

_LARGE = 4096  # members, beyond which a container's members are not followed, and only its length is read at each call
_SHADOWED = ("len", "print")  # the watch puts these into the globals for a while
_TABLES = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
_HOOKS = (_torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS, _torch.BACKWARD_PRE_HOOKS, _torch.BACKWARD_HOOKS)
# Their objects belong to the process and to its other threads, so a write to one must not be undone.
_PLUMBING = frozenset(
    "_io io logging threading _thread multiprocessing concurrent asyncio socket tqdm dpfast _pytest pluggy".split()  # noqa: SIM905
)
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_chain = itertools.chain.from_iterable
Moment = list[tuple[Any, Any]]  # some places, each with a copy of what it held


class _Named:
    """Some entries of a namespace, or some slots or cells, as a collection whose values are read anew each time."""

    def __init__(self, keys: Iterable[Any], read: Callable[[Any], Any], write: Callable[[Any, Any], None]) -> None:
        self.keys, self.read, self.write = tuple(keys), read, write

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, self.keys)

    def __len__(self) -> int:
        return len(self.keys)


class _Entries(_Named):
    """Of a namespace. Each call reads hundreds of these, so that takes no Python."""

    def __init__(self, keys: Iterable[str], space: Any, write: Callable[[Any, Any], None]) -> None:
        super().__init__(keys, lambda key: space.get(key, MISSING), write)
        self._get = space.get

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self.keys, itertools.repeat(MISSING))


class Write(NamedTuple):
    """One value that a place has gained."""

    place: int
    name: str
    value: Any

    @property
    def form(self) -> tuple[str, type]:
        """What stays the same when forward makes this write again."""
        return self.name, type(self.value)


class Image:
    """The places of one module. A place is a dict, a list, a set, a deque, an array or a `_Named`."""

    def __init__(self) -> None:
        self._names = {"forward"}
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._saved: list[Any] | None = None
        self._is_current = False
        self._ids: list[int] = []
        self._tokens: list[Any] = []
        self._sizes: list[int] = []
        self._token = 0
        self.flags = 0  # as of the last `token`
        self._walk(None)

    def token(self, root: nn.Module) -> int:
        """A hash of the state now. It costs a few loops in C while nothing has changed."""
        return hash((self._token_of_objects(root), *(array.tobytes() for array in self._arrays)))

    def _token_of_objects(self, root: nn.Module) -> int:
        sizes, members = self._read()
        ids = list(map(id, members))
        if root is self._root and sizes == self._sizes and ids == self._ids:
            return self._token
        self._is_current = False
        tokens = list(map(_token, members))
        changed = itertools.compress(members, map(operator.ne, ids, self._ids))
        is_known = root is self._root and sizes == self._sizes
        if not (is_known and all(type(new) in tree.ATOMS or isinstance(new, Tensor) for new in changed)):
            self._walk(root)
            sizes, members = self._read()
            ids, tokens = list(map(id, members)), list(map(_token, members))
        # No tensor is kept, so that the user can free it. The constants are, so that no other gets their ids.
        self._sizes, self._ids, self._tokens = sizes, ids, tokens
        self._token = hash((*sizes, *tokens))
        self.flags = flags_of(tokens)
        return self._token

    def enter(self, code: types.CodeType, space: dict[str, Any]) -> None:
        """Take in what this code can reach, before it runs."""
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

    def include(self, values: Iterable[Any], name: str) -> None:
        """Take in a call's arguments, until `close`."""
        self._queue.extend((value, name, False) for value in values)
        self._drain()

    def mentions(self, name: str) -> bool:
        return name in self._names

    def tables(self) -> list[str]:
        """The containers in the code's reach that are keyed by the user's submodules or weights, or by their ids."""
        return [name for name, attribute in self._keyed if attribute is None or attribute in self._names]

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def open(self, is_current: bool = False) -> None:
        """Copy every place, and each one that is taken in later. `is_current` says that `token` has just been read."""
        self._saved = [place.copy() if type(place) is dict else _copied(place) for place in self._places]
        self._is_current = is_current

    def close(self, forget: bool) -> None:
        """Drop the copies. With `forget`, drop the places too: they have objects of one call among them."""
        self._saved = None
        if forget:
            self._walk(None)

    def writes(self) -> list[Write]:
        """What has changed since `open`. A place that has only lost something gains `MISSING`."""
        found: list[Write] = []
        assert self._saved is not None
        sizes, members = self._read()
        is_same = sizes == self._sizes and list(map(id, members)) == self._ids and self._is_current
        for at in self._unread if is_same else range(len(self._places)):
            place, old = self._places[at], self._saved[at]
            if (old or place) if type(old) is dict else True:
                found += (Write(at, self._name(at, key), value) for key, value in _gains(place, old))
        return [write for write in found if not isinstance(write.value, types.ModuleType)]  # a late import

    def undo(self, writes: Iterable[Write]) -> Callable[[], Any]:
        """Put these places back as they were at `open`. The result makes the writes again."""
        assert self._saved is not None
        places = dict.fromkeys(write.place for write in writes)
        return functools.partial(go_back, go_back([(self._places[at], self._saved[at]) for at in places]))

    def moment(self, at_open: bool = False) -> Moment:
        """Every place as it is now, or as it was at `open`. It outlasts `close`."""
        saved = self._saved if at_open else None
        return list(zip(self._places, saved or map(_copied, self._places), strict=False))

    def inside(self, value: Any) -> Iterator[Any]:
        """`value` and all that it holds, short of the objects that the image had before."""
        seen, stack = set(), [value]
        while stack:
            own = stack.pop()
            yield own
            if type(own) in tree.ATOMS and not isinstance(own, tuple):
                continue
            is_new = id(own) not in seen and id(own) not in self._seen
            if is_new and not issubclass(type(own), (Tensor, nn.Module, type, types.ModuleType)):
                seen.add(id(own))
                stack += _members(own)

    def _read(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._sized)), list(_chain(self._views))

    def _walk(self, root: nn.Module | None) -> None:
        self._root = root
        self._places: list[Any] = []
        self._titles: list[tuple[str, bool]] = []  # each place's name, and whether its keys are attributes
        self._sized: list[Collection[Any]] = []
        self._views: list[Iterable[Any]] = []
        self._unread: list[int] = []  # the places whose members `_read` leaves out
        self._arrays: list[Any] = []  # NumPy's, if small enough to read at each call
        self._seen: dict[int, Any] = {}
        self._later: dict[str, list[tuple[Any, str, bool]]] = {}  # attributes that no code has mentioned yet
        self._spaces: list[dict[str, Any]] = []  # the user's Python modules
        self._queue: collections.deque[tuple[Any, str, bool]] = collections.deque()
        self.generators: list[Any] = []
        self.scripts: list[Any] = []  # TorchScript's modules and functions
        self.by_device: list[Any] = []  # dicts that have an entry for each of several devices
        self.streams: list[str] = []  # iterators and queues, whose use cannot be undone
        self.rosters: list[str] = []  # shared containers of the user's submodules, which would not know their copies
        self._keyed: list[tuple[str, str | None]] = []  # those keyed by submodules or weights, and their attribute
        if root is not None:
            self._modules = set(map(id, root.modules()))
            self._members = self._modules.union(map(id, root.parameters()), map(id, root.buffers()))
            self._queue.append((root, "self", True))
            self._drain()  # first, so that things are named by their path from the module
            for space, names in self._globals.values():
                self._namespace(space, names)
            self._drain()

    def _mention(self, names: set[str]) -> None:
        new = names - self._names
        self._names |= new
        for name in new & self._later.keys():
            self._queue += self._later.pop(name)
        for space in self._spaces:
            self._namespace(space, new & space.keys())

    def _drain(self) -> None:
        while self._queue:
            value, name, is_own = self._queue.popleft()
            if type(value) not in tree.ATOMS and id(value) not in self._seen and not issubclass(type(value), Tensor):
                self._seen[id(value)] = value
                self._visit(value, name, is_own)

    def _visit(self, value: Any, name: str, is_own: bool) -> None:
        """`is_own` says that it is a module's attribute, or in a container that is. Each lane has its own of those."""
        cls = type(value)  # `isinstance` would ask a proxy for its `__class__`, and so run its code
        if issubclass(cls, _torch.ScriptModule) or cls.__name__ == "ScriptFunction":
            self.scripts.append(value)
        if issubclass(cls, nn.Module):
            self._module(value, name)
        elif issubclass(cls, type):
            self._class(value)
        elif issubclass(cls, types.ModuleType):
            if not is_platform(value.__name__):
                self._spaces.append(vars(value))
                self._namespace(vars(value), self._names & vars(value).keys())
        elif cls is types.FunctionType:
            self._function(value)
        elif issubclass(cls, random.Random) or is_generator(value):
            self.generators += [value] * is_generator(value)
        elif cls is contextvars.ContextVar:
            self._add(_Named([MISSING], value.get, lambda _, old: value.set(old)), name)
        elif issubclass(cls, threading.local):  # a lane's thread would find other values
            self.streams += [name] * (not self._names.isdisjoint(vars(value)))
        elif _package(cls) in _PLUMBING or str(cls.__module__).startswith("torch._dynamo"):
            pass
        elif hasattr(cls, "__next__") or _package(cls) in ("queue", "_queue"):
            self.streams.append(name)
        elif _package(cls) == "numpy":
            if cls.__name__ == "ndarray" and value.flags.writeable and value.size <= _LARGE**2 // 16:
                self._add(value, name)
        else:
            self._container(value, name, is_own)
            self._queue += ((getattr(value, key), name, False) for key in _PARTS.get(cls, ()))
            if cls is not collections.OrderedDict:
                self._instance(value, name)

    def _module(self, module: nn.Module, name: str) -> None:
        state = vars(module)
        self._add(state, name, attributes=True)
        self._queue.append((type(module), name, False))
        for key, value in state.items():
            if key in _TABLES or key in _HOOKS:
                if isinstance(value, dict):  # TorchScript keeps its members in C++
                    self._add(value, name if key in _TABLES else f"{name}.{key}", attributes=key in _TABLES)
                    self._queue += ((member, f"{name}.{own}", True) for own, member in value.items())
            elif key not in _torch.MODULE_FIELDS and type(value) not in tree.ATOMS:
                is_large = type(value) in (dict, list, set) and len(value) > _LARGE
                self._attribute(key, value, f"{name}.{key}", True, not (is_large or hasattr(type(value), "__next__")))

    def _container(self, value: Any, name: str, is_own: bool) -> None:
        if not issubclass(type(value), (dict, list, set, collections.deque, tuple, frozenset)):
            return
        if not issubclass(type(value), (tuple, frozenset)):
            self._add(value, name)
        if len(value) <= _LARGE:
            is_mapping = issubclass(type(value), dict)
            members = list(dict.values(value) if is_mapping else value)
            keys = list(value) if is_mapping or isinstance(value, (set, frozenset)) else []
            if is_mapping and len(keys) > 1 and all(type(key) is torch.device for key in keys):
                self.by_device.append(value)
            if not self._members.isdisjoint(key if type(key) is int else id(key) for key in keys):
                self._keyed.append((name, name.partition("[")[0].rpartition(".")[2] if is_own else None))
            if not (is_own or self._modules.isdisjoint(own if type(own) is int else id(own) for own in members)):
                self.rosters.append(name)
            self._queue += ((member, f"{name}[...]", is_own) for member in members)

    def _instance(self, value: Any, name: str) -> None:
        cls = type(value)
        attributes = dict(_attributes(value))
        if (own := _get(value, "__dict__")) is not MISSING and type(own) is dict:
            self._add(own, name, attributes=True)
        if slots := _slots(cls):
            self._add(_Named(slots, functools.partial(_get, value), functools.partial(_set, value)), name, True)
        self._queue.append((cls, name, False))
        follow = is_platform(cls.__module__) and cls.__module__ not in ("types", "argparse")  # those are mere records
        for key, member in attributes.items():
            self._attribute(key, member, f"{name}.{key}", False, follow)

    def _class(self, cls: type) -> None:
        self._queue += ((base, "", False) for base in cls.__bases__)
        if not is_platform(cls.__module__) and _package(cls) not in _PLUMBING:
            members = {key: member for key, member in vars(cls).items() if not key.startswith("__")}
            data = [key for key, member in members.items() if key == "forward" or not hasattr(type(member), "__get__")]
            if data:
                self._add(_Entries(data, vars(cls), _class_setter(cls)), cls.__name__, True)
            for key, member in members.items():
                self._attribute(key, member, f"{cls.__name__}.{key}", False, follow=False)
            self._queue.append((vars(cls).get("__call__"), cls.__name__, False))

    def _function(self, function: types.FunctionType) -> None:
        """The platform's functions do not change, but a decorator among them leads to the user's."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        values = {name: _get(cell, "cell_contents") for name, cell in cells.items()}
        if is_platform(function.__globals__.get("__name__")):
            self._queue += ((value, name, False) for name, value in values.items() if type(value) is types.FunctionType)
            return
        for name, cell in cells.items():
            self._add(_Named(["cell_contents"], functools.partial(_get, cell), functools.partial(_set, cell)), name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._queue += ((value, name, False) for name, value in values.items())
        self._queue += ((value, f"a default of {function.__name__}", False) for value in defaults)
        if vars(function):
            self._instance(function, function.__name__)

    def _namespace(self, space: dict[str, Any], names: Collection[str]) -> None:
        if names := [name for name in names if not name.startswith("__") and name not in _SHADOWED]:
            self._add(_Entries(names, space, functools.partial(_set_entry, space)), "", True)
            self._queue += ((space[name], name, False) for name in names if name in space)

    def _attribute(self, key: str, value: Any, name: str, is_own: bool, follow: bool) -> None:
        if follow or key in self._names:
            self._queue.append((value, name, is_own))
        elif type(value) not in tree.ATOMS and not issubclass(type(value), Tensor):
            self._later.setdefault(key, []).append((value, name, is_own))

    def _add(self, place: Any, name: str, attributes: bool = False) -> None:
        self._places.append(place)
        self._titles.append((name, attributes))
        if self._saved is not None:
            self._saved.append(_copied(place))
        is_array = _package(type(place)) == "numpy"
        if is_array or len(place) > _LARGE:
            self._unread.append(len(self._places) - 1)
        if not is_array:
            self._sized.append(place)
            if 0 < len(place) <= _LARGE:
                self._views.append(dict.values(place) if isinstance(place, dict) else place)
        elif place.size <= _LARGE:
            self._arrays.append(place)

    def _name(self, place: int, key: Any) -> str:
        name, attributes = self._titles[place]
        return f"{name}.{key}".lstrip(".") if attributes and key is not None else name


def go_back(moment: Moment) -> Moment:
    """Put back the places that have changed since. The result has those, as they were just now."""
    changed = [(place, old) for place, old in moment if (type(old) is not dict or old or place) and _gains(place, old)]
    now = [(place, _copied(place)) for place, _ in changed]
    for place, old in changed:
        _restore(place, old)
    return now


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


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _copied(place: Any) -> Any:
    if isinstance(place, dict):
        return dict(
            collections.OrderedDict.items(place) if isinstance(place, collections.OrderedDict) else dict.items(place)
        )
    return place.copy() if _package(type(place)) == "numpy" else list(place)


def _gains(place: Any, old: Any) -> list[tuple[Any, Any]]:
    """Each new value with its key, or with None if it has none. A new key counts as a value too."""
    if _package(type(place)) == "numpy":
        return [] if place.tobytes() == old.tobytes() else [(None, place)]
    now = _copied(place)
    if type(now) is dict:
        if len(now) == len(old) and all(map(operator.is_, now.values(), old.values())) and list(now) == list(old):
            return []
        new = [(key, value) for key, value in now.items() if old.get(key, MISSING) is not value]
        return [*new, *((None, key) for key, _ in new if type(key) is not str)] or [(None, MISSING)]
    if len(now) == len(old) and all(map(operator.is_, now, old)):
        return []
    if issubclass(type(place), _Named):
        return [(key, value) for key, value, was in zip(place.keys, now, old, strict=True) if value is not was]
    had = set(map(id, old))
    return [(None, value) for value in now if id(value) not in had] or [(None, MISSING)]


def _restore(place: Any, old: Any) -> None:
    """Through the built-in classes, since a subclass may refuse a write or do more."""
    if issubclass(type(place), _Named):
        for key, value in zip(place.keys, old, strict=True):
            if place.read(key) is not value:
                place.write(key, value)
    elif isinstance(place, dict):
        base: Any = collections.OrderedDict if isinstance(place, collections.OrderedDict) else dict
        kept = list(itertools.takewhile(lambda pair: pair[0] is pair[1], zip(base.keys(place), old, strict=False)))
        for key in list(base.keys(place))[len(kept) :]:
            base.__delitem__(place, key)
        for key, value in old.items():
            base.__setitem__(place, key, value)
    elif isinstance(place, list):
        list.__setitem__(place, slice(None), old)
    elif isinstance(place, (set, collections.deque)):
        place.clear()
        (place.update if isinstance(place, set) else place.extend)(old)
    else:
        place[...] = old


def _members(value: Any) -> Iterator[Any]:
    if issubclass(type(value), dict):
        yield from _chain(dict.items(value))
    elif issubclass(type(value), (list, tuple, set, frozenset, collections.deque)):
        yield from value
    elif type(value) is types.FunctionType:
        yield from (_get(cell, "cell_contents") for cell in value.__closure__ or ())
    yield from (getattr(value, key) for key in _PARTS.get(type(value), ()))
    if _package(type(value)) not in _PLUMBING:
        yield from (member for _, member in _attributes(value))


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    own = _get(value, "__dict__")
    yield from own.items() if type(own) is dict else ()
    yield from ((key, _get(value, key)) for key in _slots(type(value)))


def _slots(cls: type) -> list[str]:
    bases = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [key for base in bases for key, member in base.items() if type(member) is types.MemberDescriptorType]


def _get(owner: Any, key: str) -> Any:
    try:
        return object.__getattribute__(owner, key)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


def _set(owner: Any, key: str, value: Any) -> None:
    object.__delattr__(owner, key) if value is MISSING else object.__setattr__(owner, key, value)


def _set_entry(space: dict[str, Any], key: str, value: Any) -> None:
    space.__delitem__(key) if value is MISSING else space.__setitem__(key, value)


def _class_setter(cls: type) -> Callable[[str, Any], None]:
    return lambda key, value: type.__delattr__(cls, key) if value is MISSING else type.__setattr__(cls, key, value)
