"""Weights arrive while forward runs. A lane waits for each bucket where a weight of it is first read.

The wait lies in a module's `_parameters`, not in a hook: attention and tied heads read other modules' weights.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .. import _torch
from .snapshot import ModuleSnapshot

_Gate = tuple[list[int], list[int]]  # the weights to wait for, and the modules that wait for them


class Awaitable(Protocol):
    """Weights that are on their way, by their position in `ModuleSnapshot.tensors`."""

    @property
    def slots(self) -> Sequence[int]:
        """For each weight, the number of its event. It is empty if each has one of its own."""

    def wait_for(self, position: int) -> None: ...

    def wait_all(self) -> None: ...


class _Gated(dict[str, Any]):
    """A module's `_parameters`, which waits before it gives any of them out."""

    __slots__ = ("arrivals", "positions")
    arrivals: Awaitable
    positions: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @_torch.never_compiled  # a function that is first compiled in a later call meets a gate, and breaks its graph here
    @functools.wraps(method)
    def wait_first(self: _Gated, *args: Any) -> Any:
        for position in self.positions:
            self.arrivals.wait_for(position)
        return method(self, *args)

    return wait_first


# With `__iter__` replaced, `dict(x)`, `{**x}` and `update(x)` take the slow way, through `__getitem__`.
for _name in "__getitem__ __iter__ __or__ __ror__ copy get items pop popitem setdefault values".split():  # noqa: SIM905
    setattr(_Gated, _name, _waiting(getattr(dict, _name)))


def await_weights(snapshot: ModuleSnapshot, states: Sequence[dict[str, Any]], arrivals: Awaitable) -> None:
    """Make a replica's modules wait as they read their parameters, and wait now for those read in other ways."""
    if (readers := _readers.get(snapshot)) is None:
        readers = _readers[snapshot] = _Readers(snapshot)
    if readers.are_unseen:
        arrivals.wait_all()
        return
    beforehand, gates = readers.gates(tuple(arrivals.slots) if arrivals.slots else None)
    for position in beforehand:
        arrivals.wait_for(position)
    for positions, modules in gates:
        for index in modules:
            gated = states[index][_torch.PARAMETERS] = _Gated(states[index][_torch.PARAMETERS])
            gated.arrivals, gated.positions = arrivals, positions


class _Readers:
    """Where a module's tensors are read. Compiled and scripted code takes parameters straight from the dict."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self.are_unseen = bool(snapshot.special) or snapshot.compiled
        places = {id(tensor): position for position, tensor in enumerate(snapshot.tensors)}
        others = range(snapshot.bounds.parameters, len(snapshot.tensors))
        self._elsewhere = [*others, *map(places.__getitem__, snapshot.binder.bound)]
        self._modules: list[_Gate] = [
            ([places[id(parameter)] for parameter in own.values() if parameter is not None], [index])
            for index, state in enumerate(snapshot.states)
            if (own := state[_torch.PARAMETERS])
        ]
        self._merged: dict[tuple[int, ...], tuple[list[int], list[_Gate]]] = {}

    def gates(self, slots: tuple[int, ...] | None) -> tuple[list[int], list[_Gate]]:
        """What to wait for beforehand, and a gate for each module. With `slots`, there is one for each event."""
        if slots is None:
            return self._elsewhere, self._modules
        if slots not in self._merged:
            modules: dict[int, list[int]] = collections.defaultdict(list)
            for positions, (index,) in self._modules:
                modules[max(map(slots.__getitem__, positions), default=-1)].append(index)
            last = [max(self._elsewhere, key=slots.__getitem__)] if self._elsewhere else []
            self._merged[slots] = last, [([slots.index(slot)], own) for slot, own in modules.items() if slot >= 0]
        return self._merged[slots]


_readers: weakref.WeakKeyDictionary[ModuleSnapshot, _Readers] = weakref.WeakKeyDictionary()  # a call's lanes share it
