"""Sends the user's tensors to the lanes, with an event for each lane and shipment.

`Mirror.update` prepares a `PendingBroadcast`. A lane calls its `start`, and each then calls `WeightEvents.wait_for`
where it first needs a weight.

[Note: other streams] A lane waits for its weights on its own stream. A stream that forward forked earlier does not
inherit it, and may be handed the weight afterwards. So the overlap ends when any code asks for a stream or switches to
one, and when a weight is read on another: the lane's stream and the current one then wait for all the weights.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .. import _torch, forks
from .._torch import stream_uses
from ..links import Route, collectives, streams
from ..links.builder import Builder
from ..links.flat_layout import Tiling
from ..links.schedule import Schedule, Span


class Held(NamedTuple):
    """Bytes of a bucket's member that one lane has already."""

    member: int
    start: int
    stop: int
    lane: int


class Shipment(NamedTuple):
    """Members of one bucket, and the lanes that need them, as positions among the call's devices."""

    tiling: Tiling
    is_loose: bool
    members: tuple[int, ...]
    lanes: tuple[int, ...]
    held: tuple[Held, ...]  # in order. Those lanes send these bytes to the others


@collectives.Planned
def plan_broadcast(
    route: Route, devices: Sequence[torch.device], shipments: Sequence[Shipment]
) -> tuple[Builder, Schedule]:
    """The user's tensors are on `devices[0]`.

    For each shipment in turn, the schedule takes as buffers the members there and then each lane's `buffers`, and as
    events one for `devices[0]` and then one for each lane. After its event, a device may read and write the members:
    it has passed them on too.
    """
    builder = collectives.start(devices, route)
    for tiling, is_loose, members, lanes, held in shipments:
        sizes = [tiling.sizes[member] for member in members]
        whole = len(members) == len(tiling.sizes)
        # Part of a bucket, such as the running statistics of a few layers, closes up for the trip.
        offsets = (tiling if whole else Tiling([tiling.specs[member] for member in members])).offsets
        sides = [list(zip(offsets, (builder.buffer(devices[0], size) for size in sizes), strict=True))]
        for lane in lanes:
            places: list[Span]
            if is_loose:
                places = [builder.buffer(devices[lane], size) for size in tiling.sizes]
            else:
                flat = builder.buffer(devices[lane], tiling.nbytes)
                places = [flat.part(at, at + size) for at, size in zip(tiling.offsets, tiling.sizes, strict=True)]
            in_place = whole and not is_loose
            sides.append([(0, flat)] if in_place else list(zip(offsets, map(places.__getitem__, members), strict=True)))
        for start, stop, holder in _stretches(dict(zip(members, zip(offsets, sizes, strict=True), strict=True)), held):
            at = (0, *lanes).index(holder)
            collectives.broadcast(builder, sides[at], [*sides[at + 1 :], *sides[1:at]], start, stop)
        for lane, side in zip((0, *lanes), sides, strict=True):
            builder.signal(devices[lane], [span for _, span in side])
    return builder, builder.build()


def _stretches(places: Mapping[int, tuple[int, int]], held: Sequence[Held]) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the sender of each stretch of a shipment. `places` has each member's offset and size."""
    by_member = {member: list(own) for member, own in itertools.groupby(held, operator.attrgetter("member"))}
    parts = []
    for member, (offset, size) in places.items():
        done = 0
        for _, start, stop, lane in by_member.get(member, ()):
            parts += [(offset + done, offset + start, 0), (offset + start, offset + stop, lane)]
            done = stop
        parts.append((offset + done, offset + size, 0))
    for sender, run in itertools.groupby((part for part in parts if part[0] < part[1]), operator.itemgetter(2)):
        starts, stops, _ = zip(*run, strict=True)
        yield starts[0], stops[-1], sender


class PendingBroadcast:
    """A call's weights, ready to leave. One of the lanes starts it, so that the others can get to work meanwhile.

    The `buffers` leave first, and can be started alone. So a lane that is about to write to its running statistics
    does not wait for the host to queue the whole model.
    """

    def __init__(self, current: Collection[streams.Stream], buffers: PendingBroadcast | None = None) -> None:
        self.send: Callable[[], object] | None = None
        self.buffers = buffers
        self._streams = current  # the caller's. On another thread, or after Ctrl-C, others are current
        self._lock, self._has_tried = forks.lock(), False

    def start(self) -> None:
        """When it returns, on whichever thread, all copies have been queued. The extension needs no GIL for that."""
        if self.buffers is not None:
            self.buffers.start()
        with self._lock:
            if self.send is not None:
                for stream in self._streams if self._has_tried else ():
                    streams.follow_sides(stream)
                self._has_tried = True
                with streams.using(self._streams):
                    self.send()
                self.send = None  # not before: after a failure, the next lane must try again or fail too


class Timetable(NamedTuple):
    """When a lane's weights are usable. The events are on one stream, so each implies those before it."""

    slots: list[int]  # each weight's index in `events`, or -1 if the lane has it already
    events: list[streams.Event]
    handles: list[int]  # CUDA's, of `events`
    of_buffers: set[int]  # the slots that `PendingBroadcast.buffers` serves


class WeightEvents:
    """One lane's waits for its weights, in one call. Only streams wait, never the host."""

    def __init__(
        self, device: torch.device, stream: streams.Stream, timetable: Timetable, broadcast: PendingBroadcast
    ) -> None:
        self.slots, self.events, self.handles, self._of_buffers = timetable
        self.broadcast, self.stream, self._device = broadcast, stream, device
        self._passed = -1  # the last slot that the lane's stream has waited for
        self._handle: int | None = None  # of that stream, between `open` and `close`
        self._prepared: streams.Event = None
        self._covered = {self.stream}

    @property
    def pending(self) -> bool:
        return self._passed < len(self.events) - 1 and self.stream is not None

    def slot_of(self, position: int) -> int:
        return self.slots[position]

    def open(self, at_once: bool) -> None:
        """Before the user's Python runs on this lane. With `at_once`, it could read weights unseen."""
        if self.stream is not None and self._handle is None:
            # The lane's own stream has mended the copies that are not sent.
            self._handle, self._prepared = self.stream.cuda_stream, streams.mark(self.stream)
            at_once |= not stream_uses.listen(self)
        if at_once:
            self.wait_all()

    def close(self) -> None:
        """As the call ends."""
        self.wait_all()
        if self._handle is not None:
            self._handle = None
            stream_uses.stop_listening(self)

    def wait_for(self, position: int) -> None:
        """Call it for each read, on the thread that reads."""
        if self.slots[position] > self._passed:
            self._wait(self.slots[position])
        if self._handle is not None and _torch.raw_stream(self._device.index) != self._handle:
            self.on_stream_use()

    def wait_all(self) -> None:
        self._wait(len(self.events) - 1)

    def on_stream_use(self) -> None:
        """See [Note: other streams]. A capture begins with a switch.

        Only a first lane with followers runs before all weights have left, and it has waited for those that it writes.
        """
        has_left = self.broadcast.send is None
        if (has_left or self._passed >= 0) and not torch.cuda.is_current_stream_capturing():
            if has_left:
                self.wait_all()
            if (current := streams.of(self._device)) not in self._covered:
                for event in (self._prepared, *self.events[self._passed :][:1]):
                    streams.wait(current, event)
                self._covered.update([current] * has_left)

    def _wait(self, slot: int) -> None:
        if self.broadcast.send is not None:
            early = self.broadcast.buffers if slot in self._of_buffers else None
            (early or self.broadcast).start()
        if slot > self._passed:
            streams.wait(self.stream, self.events[slot])
            self._passed = slot
