"""Attributes that point back at the module or its device, and how each lane gets a version that points at its own.

A binding takes a lane's `swap`, which maps the id of each module and tensor to that lane's copy.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch, sharded, tree
from ..lanes.randomness import is_generator
from . import swaps
from .swaps import Binding, entries

_MAX_DEPTH = 4
_LARGE = 1000  # members, from which it pays to remember that a container holds nothing to bind
_CONTAINERS = (list, tuple, dict, collections.OrderedDict, collections.defaultdict)
_CALLABLES = (types.MethodType, functools.partial, types.FunctionType)

Inert = dict[int, tuple[Any, int]]  # large containers that all lanes can share, and their lengths, by id


class Binder:
    """Finds what must differ between the lanes in one snapshot's attributes."""

    def __init__(self, modules: Iterable[int], tensors: Iterable[int], home: torch.device, inert: Inert) -> None:
        """`inert` is the last call's."""
        self._modules, self._registered, self._home, self._was_inert = set(modules), set(tensors), home, inert
        self._attributes: set[int] = set()
        self._copied: dict[int, Binding] = {}  # containers of plain tensors
        self._read: dict[tuple[int, int], tuple[Binding | None, bool, Any]] = {}
        self._references = 0  # counts what was found that even a lane on the home device must replace
        self._members = 0  # counts what was read in containers
        self.inert: Inert = {}
        self.originals: dict[int, Any] = {}  # the containers and callables that a lane may get its own version of
        self.tensors: list[Tensor] = []  # plain attributes that the lanes need
        self.bound: set[int] = set()  # parameters and buffers that an attribute or a closure holds too
        self.captured: dict[int, set[Any]] = {}  # by module: the names in the user's closures over it
        self.generators: list[Any] = []
        self.ignored = set(tree.ATOMS)  # classes whose objects all lanes share
        self.cyclic = False
        self.compiled = False

    def bind(self, value: Any, depth: int = 0) -> Binding | None:
        """How to make a lane's version of `value`, or None if all lanes can share it."""
        cls = type(value)
        if cls in self.ignored or depth > _MAX_DEPTH:
            return None
        if cls in _CONTAINERS or (isinstance(value, tuple) and hasattr(cls, "_fields")):
            return self._shared_container(value, depth)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if is_generator(value):
            self.generators.append(value)
            return None
        if cls is torch.device:
            return swaps.lane_device if value == self._home else None
        if cls not in _CALLABLES and not isinstance(value, nn.Module):
            self.ignored.add(cls)
        return self._callable(value, depth)

    def bind_own(self, container: Any) -> Binding | None:
        """For a list or dict in which torch keeps a module's hooks or weights. Writes to it stay in the lane."""
        before = entries(container)
        bindings = [self.bind(member, 1) for member in before.values()]
        return functools.partial(swaps.own_container, container, before, bindings) if any(bindings) else None

    def _tensor(self, tensor: Tensor) -> Binding | None:
        key = id(tensor)
        if key in self._registered:
            self._references += 1
            self.bound.add(key)
        elif key not in self._attributes:
            if tensor.device != self._home or tensor.is_nested or _hides_data(tensor):
                return None
            self._attributes.add(key)
            self.tensors.append(tensor)
        return operator.itemgetter(key)

    def _shared_container(self, container: Any, depth: int) -> Binding | None:
        """One that many modules hold is read once."""
        key = id(container), depth
        if key not in self._read:
            references = self._references
            self._read[key] = self._container(container, depth), self._references > references, container
        self._references += self._read[key][1]
        return self._read[key][0]

    def _container(self, container: Any, depth: int) -> Binding | None:
        """A vocabulary is not read at each call: of a large container with nothing to bind, only new members are.

        If an old member is replaced by a tensor or a module, the lanes share that, as in `nn.DataParallel`. It is
        then either on the lane's device or refused by torch, so no value can be stale.
        """
        key, counted = id(container), self._members
        members = container.values() if isinstance(container, dict) else container
        known = self.inert.get(key) or self._was_inert.get(key)
        if known and known[1] <= len(members):
            new = list(itertools.islice(reversed(members), len(members) - known[1]))
            if not self._bindings(new, depth):
                self.inert[key] = container, len(members)
                return None
        references, generators = self._references, len(self.generators)
        bindings = self._bindings(list(members), depth)
        if not bindings:
            if self._members - counted >= _LARGE and len(self.generators) == generators:
                self.inert[key], self._members = (container, len(members)), counted
            return None
        refers = self._references > references
        self.originals[key] = container
        binding = functools.partial(swaps.lane_container, container, entries(container), bindings, refers)
        if not refers:
            self._copied[key] = binding
        return binding

    def _bindings(self, members: list[Any], depth: int) -> list[Binding | None]:
        """One for each member of a container, or none at all if the lanes share it."""
        self._members += len(members)
        if tree.ATOMS.issuperset(map(type, members)):
            return []
        strays = (isinstance(member, Tensor) and member.is_cuda and member.device != self._home for member in members)
        if any(strays) and not any(map(self._is_member, members)):
            return []  # the lanes fill it, each on its own device
        bindings = [self.bind(member, depth + 1) for member in members]
        return bindings if any(bindings) else []

    def _callable(self, value: Any, depth: int) -> Binding | None:
        """Modules, and the callables that lead to them."""
        cls = type(value)
        if id(value) in self._modules:
            self._references += 1
            self.cyclic = True
            return operator.itemgetter(id(value))
        if depth > _MAX_DEPTH:
            return None
        binding: Binding | None
        if cls is types.MethodType:
            owner = self._callable(value.__self__, depth + 1)
            binding = owner and (lambda swap: types.MethodType(value.__func__, owner(swap)))
        elif cls is functools.partial:
            binding = self._partial(value, depth + 1)
        else:
            binding = self._function(value, depth + 1) if cls is types.FunctionType else None
        if binding is None:
            return None
        self.originals[id(value)] = value
        return functools.partial(swaps.once, id(value), binding)

    def _partial(self, partial: functools.partial[Any], depth: int) -> Binding | None:
        bindings = [self.bind(value, depth) for value in (*partial.args, *partial.keywords.values())]
        callee = self._callable(partial.func, depth)
        return functools.partial(swaps.lane_partial, partial, [callee, *bindings]) if callee or any(bindings) else None

    def _function(self, function: types.FunctionType, depth: int) -> Binding | None:
        self.compiled |= _torch.is_compiled(function)
        code, defaults = function.__code__, function.__defaults__ or ()
        values = (*map(contents, function.__closure__ or ()), *defaults)
        bindings = [self._variable(value, depth) for value in values]
        if not any(bindings):
            return None
        if _is_users(function):
            words = [word for word in (*code.co_names, *code.co_consts, *values) if type(word) is str]
            for key in self._modules.intersection(map(id, values)):
                self.captured.setdefault(key, set()).update(words)
        marks = {name: self._callable(value, depth) for name, value in vars(function).items()}
        return functools.partial(swaps.lane_function, function, bindings, marks)

    def _variable(self, value: Any, depth: int) -> Binding | None:
        """Lists and plain tensors that a closure captures belong to its author, who expects to see them change.

        Only where one is an attribute too, and so copied, must the closure see the same copy.
        """
        if not self._is_member(value):
            return self._copied.get(id(value)) or self._callable(value, depth)
        return self.bind(value)

    def _is_member(self, value: Any) -> bool:
        return id(value) in self._modules or id(value) in self._registered


def _hides_data(tensor: Tensor) -> bool:
    return _torch.overrides_dispatch(type(tensor)) and not sharded.settle(tensor)


def _is_users(function: Any) -> bool:
    return type(function) is types.FunctionType and not (function.__module__ or "").startswith("torch.")


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def suspects(state: dict[str, Any], known: set[int]) -> list[str]:
    """Attributes that hold a module or a GPU tensor where no binding reaches."""

    def hides(value: Any, depth: int) -> bool:
        if isinstance(value, (Tensor, nn.Module)):
            return depth > 0 if id(value) in known else not isinstance(value, Tensor) or value.is_cuda
        if isinstance(value, (type, types.ModuleType)) or depth > 2:
            return False
        if isinstance(value, (dict, list, tuple, set)):
            members = value.values() if isinstance(value, dict) else value
            return any(hides(member, depth + 1) for member in members if depth or id(member) not in known)
        cells = [contents(cell) for cell in getattr(value, "__closure__", None) or ()]
        members = [*getattr(value, "__dict__", {}).values(), *(cell for cell in cells if id(cell) not in known)]
        return any(hides(member, depth + 1) for member in members)

    return [name for name, value in state.items() if name not in _torch.MODULE_FIELDS and hides(value, 0)]
