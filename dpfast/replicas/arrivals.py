"""Weights arrive while forward runs. A lane waits for each bucket where a weight of it is first read.

The wait lies in a module's `_parameters`, not in a hook: attention and tied heads read other modules' weights.

[Note: other streams] That wait is on the lane's stream. A stream that forward forked earlier does not inherit it, and
may be handed the weight afterwards. So the overlap ends when any code asks for a stream or switches to one, and when a
weight is read on another: the lane's stream and the current one then wait for all the weights.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from .. import _torch, forks
from .._torch import stream_uses
from ..links import streams
from .snapshot import ModuleSnapshot

_Gate = tuple[list[int], list[int]]  # the weights to wait for, and the modules that wait for them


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

    def __init__(self, device: torch.device, count: int, depart: Departure | None = None) -> None:
        self.depart = depart or Departure(())
        self.events: list[streams.Event] = []  # on one stream, so each implies those before it
        self._device, self._stream = device, streams.of(device)
        self.slots = [-1] * count  # each weight's index in `events`, or -1 if the lane had it already
        self._passed = -1  # the last slot that the lane's stream has waited for
        self._handle: int | None = None  # of that stream, between `open` and `close`
        self._prepared: streams.Event = None
        self._covered = {self._stream}

    def expect(self, positions: Sequence[int], event: streams.Event) -> None:
        """These weights are usable after `event`, which is the last so far."""
        for position in positions:
            self.slots[position] = len(self.events)
        self.events.append(event)

    @property
    def pending(self) -> bool:
        return self._passed < len(self.events) - 1 and self._stream is not None

    def handles(self) -> list[int]:
        """CUDA's, of `events`."""
        return [event.cuda_event for event in self.events if event is not None]

    def slot_of(self, position: int) -> int:
        return self.slots[position]

    def open(self, prepared: streams.Event) -> None:
        """Before forward. `prepared` follows what the lane's own stream has done to the weights."""
        if self._stream is not None:
            self._handle, self._prepared = self._stream.cuda_stream, prepared
            if not stream_uses.listen(self):
                self.wait_all()

    def close(self) -> None:
        """As the call ends."""
        self.wait_all()
        self._handle = None
        stream_uses.stop_listening(self)

    def wait_for(self, position: int) -> None:
        """Call it for each read, on the thread that reads."""
        if self.slots[position] > self._passed:
            self._wait(self.slots[position])
        if self._handle is not None and _torch.raw_stream(self._device.index) != self._handle:
            self.on_stream_use()

    def rehearse(self, _: Callable[[], None]) -> None:
        self.wait_all()

    def wait_all(self) -> None:
        self._wait(len(self.events) - 1)

    def on_stream_use(self) -> None:
        """See [Note: other streams]. No forward runs before the weights leave, and a capture begins with a switch."""
        if self.depart.send is None and not torch.cuda.is_current_stream_capturing():
            self.wait_all()
            if (current := streams.of(self._device)) not in self._covered:
                for event in (self._prepared, *self.events[-1:]):
                    streams.wait(current, event)
                self._covered.add(current)

    def _wait(self, slot: int) -> None:
        self.depart()
        if slot > self._passed:
            streams.wait(self._stream, self.events[slot])
            self._passed = slot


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
    beforehand, gates = readers.gates(tuple(arrivals.slots) if isinstance(arrivals, Arrivals) else None)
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
