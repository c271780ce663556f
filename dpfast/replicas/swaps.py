"""How a lane makes its own version of a container or a callable, from its copies of the modules and tensors."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import tree
from .containers import LaneContainer, entries, like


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
