"""How a lane makes its own version of a container or a callable, from its copies of the modules and tensors."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import tree

_MISSING = object()


def entries(container: Any) -> dict[Any, Any]:
    """A dict's entries by key, or a sequence's by position."""
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def like(container: Any, members: dict[Any, Any]) -> Any:
    """A container of the same type with these `entries`."""
    if not isinstance(container, dict):
        return getattr(container, "_make", type(container))(members.values())
    own = copy.copy(container)
    own.clear()
    own.update(members)
    return own


class LaneContainer:
    """One lane's copy of a list or a dict."""

    def __init__(self, original: Any, before: dict[Any, Any], members: dict[Any, Any]) -> None:
        """`before` has the original's entries as the call began, and `members` this lane's versions of them."""
        self._original, self._before = original, before
        self._start = members
        self.own = like(original, members)

    def has_changed(self) -> bool:
        now = entries(self.own)
        return len(now) != len(self._start) or bool(self._changes(now))

    def hand_back(self, original_of: Callable[[Any], Any]) -> None:
        """After all lanes, in their order. Where several have filled one entry, the first lane's value stays."""
        original, now, start = self._original, entries(self.own), self._start
        changes = self._changes(now)
        if not changes and len(now) == len(start):
            return
        known = set(map(id, start.values()))
        if isinstance(original, list) and (len(now) < len(start) or self._has_shifted(changes, known)):
            self._hand_back_reordered(list(now.values()), known, original_of)
            return
        present = entries(original)
        for key in start.keys() - now.keys():
            original.pop(key, None)
        for key, value in changes.items():
            if isinstance(original, list) and (key not in start or key not in present):
                original.append(original_of(value))
            elif present.get(key, _MISSING) is self._before.get(key, _MISSING):
                original[key] = original_of(value)

    def _changes(self, now: dict[Any, Any]) -> dict[Any, Any]:
        return {key: value for key, value in now.items() if value is not self._start.get(key, _MISSING)}

    def _has_shifted(self, changes: dict[Any, Any], known: set[int]) -> bool:
        moved = (value for key, value in changes.items() if key in self._start and type(value) not in tree.ATOMS)
        return not known.isdisjoint(map(id, moved))

    def _hand_back_reordered(self, now: list[Any], known: set[int], original_of: Callable[[Any], Any]) -> None:
        """A list that was popped, cleared or inserted into. The first lane to do so decides; others add their own."""
        original, before = self._original, self._before
        if len(original) == len(before) and all(map(operator.is_, original, before.values())):
            original[:] = map(original_of, now)
        else:
            original.extend(original_of(value) for value in now if id(value) not in known)


class Swap(dict[int, Any]):
    """One lane's copies, by the id of the original."""

    def __init__(self, device: torch.device, at_home: bool, in_turn: bool) -> None:
        super().__init__({id(None): None})
        self.device, self.at_home, self.in_turn = device, at_home, in_turn
        self.containers: list[LaneContainer] = []


Binding = Callable[[Swap], Any]


def _applied(values: Iterable[Any], bindings: Iterable[Binding | None], swap: Swap) -> list[Any]:
    return [binding(swap) if binding else value for value, binding in zip(values, bindings, strict=True)]


def once(key: int, binding: Binding, swap: Swap) -> Any:
    """Two names for one object stay so in the lane."""
    if key not in swap:
        swap[key] = binding(swap)
    return swap[key]


def lane_device(swap: Swap) -> torch.device:
    return swap.device


def own_container(container: Any, before: dict[Any, Any], bindings: list[Binding | None], swap: Swap) -> Any:
    return like(container, dict(zip(before, _applied(before.values(), bindings, swap), strict=True)))


def lane_container(
    container: Any, before: dict[Any, Any], bindings: list[Binding | None], refers: bool, swap: Swap
) -> Any:
    key = id(container)
    if key in swap:
        return swap[key]
    # One in which an earlier lane has just put its own tensors is scratch space, and a copy would hold older ones.
    if not refers and (swap.at_home or (swap.in_turn and _has_new_tensors(container, before))):
        return container
    members = dict(zip(before, _applied(before.values(), bindings, swap), strict=True))
    if isinstance(container, tuple):
        swap[key] = like(container, members)
    else:
        swap.containers.append(LaneContainer(container, before, members))
        swap[key] = swap.containers[-1].own
    return swap[key]


def _has_new_tensors(container: Any, before: dict[Any, Any]) -> bool:
    now = entries(container).items()
    return any(value is not before.get(key) and type(value) not in tree.ATOMS for key, value in now)


def lane_partial(original: functools.partial[Any], bindings: Sequence[Binding | None], swap: Swap) -> Any:
    function, *values = _applied((original.func, *original.args, *original.keywords.values()), bindings, swap)
    count = len(original.args)
    partial = functools.partial(function, *values[:count], **dict(zip(original.keywords, values[count:], strict=True)))
    vars(partial).update(vars(original))
    return partial


def lane_function(
    function: types.FunctionType, bindings: list[Binding | None], marks: dict[str, Binding | None], swap: Swap
) -> types.FunctionType:
    """`bindings` has one for each cell of the closure, then one for each default."""
    cells = function.__closure__ or ()
    closure = tuple(types.CellType(bind(swap)) if bind else cell for cell, bind in zip(cells, bindings, strict=False))
    defaults = tuple(_applied(function.__defaults__ or (), bindings[len(cells) :], swap))
    own = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults or None, closure)
    own.__kwdefaults__ = function.__kwdefaults__
    vars(own).update(zip(marks, _applied(vars(function).values(), marks.values(), swap), strict=True))
    return own
