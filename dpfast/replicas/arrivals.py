"""Weights arrive while forward runs. A lane waits for each bucket where a weight of it is first read.

The wait lies in a module's `_parameters`, not in a hook: attention and tied heads read other modules' weights.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from .. import _torch, forks
from ..links import streams
from .snapshot import ModuleSnapshot

_STREAM_NAMES = frozenset({"Stream", "set_stream", "wait_event", "wait_stream"})
_Gate = tuple[list[int], list[int]]  # the weights to wait for, and the modules that may then read theirs


class Awaitable(Protocol):
    """Weights that are on their way, by their position in `ModuleSnapshot.tensors`."""

    def wait_for(self, position: int) -> None: ...

    def wait_all(self) -> None: ...


class Departure:
    """Sends a call's weights when it is first called. That is left to the lanes, none of which starts forward before.

    The extension needs no GIL for it, so while one lane sends, the others make their replicas.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.send: Callable[[], object] | None = None
        self._streams = streams.current(devices)  # after Ctrl-C, others may be current
        self._lock, self._has_tried = forks.lock(), False

    def __call__(self) -> None:
        with self._lock:
            if self.send is not None:
                for stream in self._streams if self._has_tried else ():
                    streams.follow_sides(stream)
                self._has_tried = True
                with streams.using(self._streams):
                    self.send()
                self.send = None  # not before: after a failure, the next lane must try again or fail too


class Arrivals:
    """The events after which one lane may use its weights. Only streams wait for them, never the host."""

    def __init__(self, device: torch.device, count: int, depart: Callable[[], None] = lambda: None) -> None:
        self.depart = depart
        self.events: list[streams.Event] = []  # on one stream, so each implies those before it
        self._device, self._stream = device, streams.of(device)
        self.slots = [-1] * count  # each weight's index in `events`, or -1 if the lane had it already
        self.on_other_stream: Callable[[], None] | None = None  # while set, no gate opens, so every read is seen
        self._passed: dict[streams.Stream, int] = {self._stream: -1}
        self._complete = True

    def expect(self, positions: Sequence[int], event: streams.Event) -> None:
        """These weights are usable after `event`, which is the last so far."""
        for position in positions:
            self.slots[position] = len(self.events)
        self.events.append(event)
        self._complete = event is None

    @property
    def pending(self) -> bool:
        return not self._complete

    def slot_of(self, position: int) -> int:
        return self.slots[position]

    def wait_for(self, position: int) -> None:
        """On the lane's stream, and on the one that forward has made current, if that is another."""
        if not self._complete and (slot := self.slots[position]) >= 0:
            self._wait(self._stream, slot)
            if (current := _torch.current_stream(self._device.index)) is not self._stream:
                self._wait(current, slot)
                if self.on_other_stream is not None:
                    self.on_other_stream()

    def rehearse(self, on_other_stream: Callable[[], None]) -> None:
        """Wait for everything now, and then only report whether forward reads a weight on a stream of its own."""
        if not self._complete:
            self._wait(self._stream, len(self.events) - 1)
            self.on_other_stream = on_other_stream

    def wait_all(self) -> None:
        """On the lane's stream. Any other that the lane goes on to use starts by waiting for that one."""
        self.depart()
        if not self._complete:
            self._wait(self._stream, len(self.events) - 1)
            self._complete = True

    def _wait(self, stream: streams.Stream, slot: int) -> None:
        if slot > self._passed.get(stream, -1):
            self.depart()
            streams.wait(stream, self.events[slot])
            self._passed[stream] = slot


class _Open(dict[str, Any]):
    """A module's `_parameters`, with all of a dict's speed."""

    __slots__ = ("__weakref__", "gate")
    gate: tuple[Callable[[int], None], list[int], list[weakref.ref[_Open]]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class _Shut(_Open):
    """Waits before it gives any parameter out. It then opens, with all the others behind the same gate."""

    __slots__ = ()


@_torch.never_compiled  # a function that is first compiled in a later call meets a gate, and breaks its graph there
def _pass_gate(parameters: _Open) -> None:
    wait_for, positions, members = parameters.gate
    for position in positions:
        wait_for(position)
    for reference in members:
        if (member := reference()) is not None:
            member.__class__ = _Open


def _waiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wait_first(self: _Open, *args: Any) -> Any:
        _pass_gate(self)
        return method(self, *args)

    return wait_first


# With `__iter__` replaced, `dict(x)`, `{**x}` and `update(x)` take the slow way, through `__getitem__`.
for _name in "__getitem__ __iter__ __or__ __ror__ copy get items pop popitem setdefault values".split():  # noqa: SIM905
    setattr(_Shut, _name, _waiting(getattr(dict, _name)))


def await_weights(snapshot: ModuleSnapshot, states: Sequence[dict[str, Any]], arrivals: Awaitable) -> None:
    """Make a replica's modules wait as they read their parameters, and wait now for those read in other ways."""
    if (readers := _readers.get(snapshot)) is None:
        readers = _readers[snapshot] = _Readers(snapshot)
    if readers.are_unseen:
        arrivals.wait_all()
        return
    slots, rehearsing = None, False
    if isinstance(arrivals, Arrivals):
        slots, rehearsing = tuple(arrivals.slots), arrivals.on_other_stream is not None
    beforehand, gates = readers.gates(slots)
    for position in beforehand:
        arrivals.wait_for(position)
    for positions, modules in gates:
        members: list[weakref.ref[_Open]] = []  # weak, or a gate that is never passed would hold the weights
        gate = arrivals.wait_for, positions, members
        for index in modules:
            member = states[index][_torch.PARAMETERS] = _Shut(states[index][_torch.PARAMETERS])
            member.gate = gate
            if not rehearsing:
                members.append(weakref.ref(member))


class _Readers:
    """Where a module's tensors are read.

    Compiled and scripted code takes parameters straight from the dict. A module with streams of its own may have
    forked one before the read, and use the weight there afterwards.
    """

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        forks = any(map(_uses_streams, set(map(type, snapshot.modules))))
        self.are_unseen = bool(snapshot.special) or snapshot.compiled or forks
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


@functools.lru_cache(maxsize=4096)
def _uses_streams(cls: type) -> bool:
    functions = (value for base in cls.__mro__ for value in vars(base).values() if type(value) is types.FunctionType)
    return any(not _STREAM_NAMES.isdisjoint(function.__code__.co_names) for function in functions)
