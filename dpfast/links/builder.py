"""Builds a schedule from what each step reads and writes. The events between the steps follow from that.

Every buffer belongs to a stream: the schedule's first use of it waits for that stream, and `give_back` makes that
stream wait for the last. So the allocator may reuse the block at once, and nothing needs `record_stream`.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from ..devices import CPU
from ..thresholds import PINNED_BYTES
from .schedule import (
    HOST,
    Action,
    Copy,
    Fingerprint,
    Link,
    Pack,
    Queue,
    Record,
    Refresh,
    Region,
    Ring,
    Schedule,
    Send,
    Span,
    Sum,
    Wait,
)
from .streams import Role

_SLOTS = 4  # chunks in a ring: one arrives, one is added to, one leaves, and one is lost where the ring wraps


@dataclasses.dataclass(eq=False)
class _QueuedStep:
    """An action, or only a point in a queue. `seen` has the last step of each queue that is known to precede it."""

    queue: Hashable
    position: int
    seen: dict[Hashable, int]
    action: Action | None = None
    waits: Sequence[_QueuedStep] = ()
    event: int | None = None
    last_waiter: int = -1


_Use = tuple[int, int, bool, _QueuedStep]  # the start and stop of the bytes, and whether the step writes them


def queue_of(device: torch.device, role: Role) -> Queue:
    return HOST if device == CPU else Queue(device, role)


class Builder:
    """Steps are added in an order in which they could run one by one."""

    def __init__(
        self, is_direct: Callable[[torch.device, torch.device], bool], chunk: int, fine_chunk: int = 0
    ) -> None:
        self.chunk, self.fine_chunk, self._is_direct = chunk, fine_chunk or chunk, is_direct
        self.links: set[Link] = set()
        self._buffers = self._given_events = 0
        self._owners: dict[int, Queue] = {}
        self._uses: dict[int, list[_Use]] = {}
        self._starts: dict[Queue, _QueuedStep] = {}
        self._last: dict[Queue, _QueuedStep] = {}
        self._steps: list[_QueuedStep] = []
        self._rings: dict[Ring, list[int]] = {}  # its buffer, where the next chunk goes, and its size so far
        self._traffic: collections.Counter[Link] = collections.Counter()

    def is_direct(self, source: torch.device, target: torch.device) -> bool:
        self.links.add((source, target))
        return self._is_direct(source, target)

    def device_of(self, place: Span | Region) -> torch.device:
        return self._owners[place.buffer].device

    def buffer(self, device: torch.device, nbytes: int, role: Role = "current", *, after_event: bool = False) -> Span:
        """The caller's next buffer. With `after_event`, it is ready at the caller's next event, whatever its stream."""
        span = Span(self._buffers, 0, nbytes)
        self._buffers += 1
        self._declare(span.buffer, queue_of(device, role))
        if after_event:
            event = self._next_given()
            if device != CPU:
                self._uses[span.buffer] = [(0, nbytes, True, _QueuedStep(event, 0, {event: 0}, event=event))]
        return span

    def slot(self, device: torch.device, nbytes: int, *, pinned: bool = False) -> Span:
        """Scratch memory of at most a chunk, which lasts until two more slots of its ring have been taken."""
        ring = Ring(device, pinned)
        if ring not in self._rings:
            self._rings[ring] = [~len(self._rings), 0, 0]
            self._declare(self._rings[ring][0], queue_of(device, "out" if pinned else "in"))
        state = self._rings[ring]
        start = state[1] if state[1] + nbytes <= (PINNED_BYTES if pinned else _SLOTS * self.chunk) else 0
        state[1] = start + nbytes + -nbytes % 256
        state[2] = max(state[1:])
        return Span(state[0], start, start + nbytes)

    def send(self, targets: Iterable[Span], source: Span, dtype: torch.dtype = torch.uint8) -> None:
        """Copy a chunk to each target in turn. Peers pass it along, and the others share one copy in pinned memory.

        The next target is asked for only once the last has been written.
        """
        staged = None
        for target in targets:
            origin, destination = self.device_of(source), self.device_of(target)
            if origin == CPU:
                self._add(queue_of(destination, "upload"), Send(target, source, dtype), [source], [target])
            elif self.is_direct(origin, destination):  # the sender's engine: writes cross PCIe faster than reads
                self._add(queue_of(origin, "out"), Send(target, source, dtype), [source], [target])
            else:
                if staged is None:
                    staged = self.slot(origin, source.nbytes, pinned=True)
                    self._add(queue_of(origin, "out"), Send(staged, source, dtype), [source], [staged])
                self._add(queue_of(destination, "in"), Send(target, staged, dtype), [staged], [target])
            self._traffic[origin, destination] += source.nbytes
            source = target

    def copy(self, targets: Sequence[Region], sources: Sequence[Region], role: Role) -> None:
        """All are on one device."""
        spans = ([region.span for region in side] for side in (sources, targets))
        self._add(queue_of(self.device_of(targets[0]), role), Copy(tuple(targets), tuple(sources)), *spans)

    def pack(self, flat: Span, pieces: Sequence[tuple[int, Span]], *, unpack: bool = False) -> None:
        offsets, spans = zip(*pieces, strict=True)
        reads, writes = ([flat], spans) if unpack else (spans, [flat])
        self._add(queue_of(self.device_of(flat), "work"), Pack(flat, spans, offsets, unpack), reads, writes)

    def sum(self, out: tuple[Span, torch.dtype], terms: Sequence[tuple[Span, torch.dtype]]) -> None:
        queue = queue_of(self.device_of(out[0]), "work")
        self._add(queue, Sum(out, tuple(terms)), [span for span, _ in terms], [out[0]])

    def fingerprint(self, out: Span, pieces: Sequence[Span]) -> None:
        self._add(queue_of(self.device_of(out), "current"), Fingerprint(out, tuple(pieces)), pieces, [out])

    def refresh(self, targets: Sequence[Span], sources: Sequence[Span], *hashes: Span) -> None:
        """`hashes` are the targets' and the sources'. The sources alone may be on another device."""
        queue = queue_of(self.device_of(targets[0]), "current")
        self._add(queue, Refresh(tuple(targets), tuple(sources), *hashes), [*sources, *hashes], targets)

    def signal(self, device: torch.device, spans: Iterable[Span]) -> None:
        """Record the caller's next event once all steps so far have finished with `spans`."""
        self._follow(queue_of(device, "in"), self._conflicts([], spans)).event = self._next_given()

    def give_back(self, spans: Iterable[Span], role: Role | None = None) -> None:
        """Make each buffer's stream, or its device's stream of another role, wait for all steps so far that use it."""
        by_queue: dict[Queue, list[Span]] = collections.defaultdict(list)
        for span in spans:
            owner = self._owners[span.buffer]
            by_queue[queue_of(owner.device, role or owner.role)].append(span)
        for queue, own in by_queue.items():
            self._follow(queue, self._conflicts([], own))

    def build(self) -> Schedule:
        self.give_back(Span(buffer, 0, size) for buffer, _, size in self._rings.values())
        queues: dict[Hashable, int] = {}
        steps: list[tuple[int, Action]] = []
        own_events: list[torch.device] = []
        idle: dict[torch.device, list[int]] = collections.defaultdict(list)
        for step in (*self._starts.values(), *self._steps):
            actions: list[Action] = []
            for earlier in step.waits:
                assert earlier.event is not None
                actions.append(Wait(earlier.event))
                if earlier.last_waiter == step.position and earlier.event >= self._given_events:
                    idle[own_events[earlier.event - self._given_events]].append(earlier.event)
            actions += [step.action] if step.action else []
            device = step.queue.device  # type: ignore[attr-defined]
            if step.event is None and step.last_waiter >= 0:
                if not idle[device]:
                    idle[device].append(self._given_events + len(own_events))
                    own_events.append(device)
                step.event = idle[device].pop()
            actions += [Record(step.event)] if step.event is not None else []
            steps += [(queues.setdefault(step.queue, len(queues)), action) for action in actions]
        rings = [(ring, size) for ring, (_, _, size) in reversed(self._rings.items())]
        on_host = any(owner == HOST for owner in self._owners.values())
        used: list[Queue] = list(queues)  # type: ignore[arg-type]
        return Schedule(used, steps, self._buffers, rings, self._given_events, own_events, dict(self._traffic), on_host)

    def _next_given(self) -> int:
        self._given_events += 1
        return self._given_events - 1

    def _declare(self, buffer: int, owner: Queue) -> None:
        self._owners[buffer] = owner
        self._uses[buffer] = [(0, 1 << 62, True, self._start(owner))]

    def _start(self, queue: Queue) -> _QueuedStep:
        """All that the queue was given before this schedule."""
        if queue not in self._starts:
            self._starts[queue] = self._last[queue] = _QueuedStep(queue, 0, {queue: 0})
        return self._starts[queue]

    def _conflicts(self, reads: Iterable[Span], writes: Iterable[Span]) -> set[_QueuedStep]:
        return {
            step
            for spans, writing in ((reads, False), (writes, True))
            for span in spans
            for start, stop, wrote, step in self._uses[span.buffer]
            if (writing or wrote) and start < span.stop and span.start < stop
        }

    def _add(self, queue: Queue, action: Action, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        step = self._follow(queue, self._conflicts(reads, writes))
        step.action = action
        for span in writes:  # whoever meets this write comes after the uses that it covers
            uses = self._uses[span.buffer]
            uses[:] = [use for use in uses if use[0] < span.start or span.stop < use[1]]
        for spans, writing in ((reads, False), (writes, True)):
            for span in spans:
                self._uses[span.buffer].append((span.start, span.stop, writing, step))

    def _follow(self, queue: Queue, earlier: Iterable[_QueuedStep]) -> _QueuedStep:
        """A new step that comes after all of `earlier`. It waits only for those that nothing else orders it behind."""
        self._start(queue)
        seen, waits = dict(self._last[queue].seen), []
        for other in sorted(earlier, key=lambda step: (-step.position, str(step.queue))):
            if other.queue != HOST and seen.get(other.queue, -1) < other.position:
                waits.append(other)
                seen.update((key, position) for key, position in other.seen.items() if position > seen.get(key, -1))
        if queue == HOST and len(waits) > 1:  # one stream waits for them all, so that the host blocks once
            waits = [self._follow(waits[0].queue, waits)]  # type: ignore[arg-type]
        step = _QueuedStep(queue, len(self._steps) + 1, seen, waits=waits)
        seen[queue] = step.position
        for other in waits:
            other.last_waiter = step.position
        self._steps.append(step)
        self._last[queue] = step
        return step
