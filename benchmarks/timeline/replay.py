"""Replay a recorded step several times over on a machine and a host, and time it. Nothing here reads a clock."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .entries import MAIN, Entry, Step, Stream
from .hosts import Host
from .machines import Machine
from .world import Process, Signal, World

STEPS = 4  # the first fills the queues, and the last has no successor to compete with


class Span(NamedTuple):
    """When an entry kept a thread or a stream busy."""

    track: str
    entry: Entry
    start: float
    end: float


class Replay:
    """`seconds` is the time of a step in the steady state. With `trace`, `spans` has what ran when."""

    def __init__(self, step: Step, machine: Machine, host: Host, trace: bool = False) -> None:
        self.spans: list[Span] = []
        self._step, self._machine, self._host, self._trace = step, machine, host, trace
        self._world = World()
        self._gil_free = 0.0
        awaited = {entry.event for entry in step if entry.kind in ("wait", "sync")}
        self._records = {e.event: at for at, e in enumerate(step) if e.kind == "record" and e.event in awaited}
        threads, streams, self._after = self._arrange()
        # For each repeat, by position in the step.
        self._issued = [collections.defaultdict[int, Signal](Signal) for _ in range(STEPS)]
        self._done = [collections.defaultdict[int, Signal](Signal) for _ in range(STEPS)]
        self._last = [positions[-1] for positions in streams.values()]
        self._costs = functools.cache(lambda at: machine.cost(step[at]))
        for name in sorted(threads):
            self._world.resume(self._thread(threads[name]))
        for stream in sorted(streams, key=str):
            self._world.resume(self._stream(streams[stream]))
        self._world.run()
        ends = [max(done[at].time for at in self._last) for done in self._done]
        if ends[-1] == math.inf:
            raise RuntimeError("The replay is stuck: an entry waits for one that never runs.")
        self.window = ends[0], ends[-2]  # the steady steps
        self.seconds = (ends[-2] - ends[0]) / (STEPS - 2)

    def _arrange(self) -> tuple[dict[str, list[int]], dict[Stream, list[int]], dict[int, list[int]]]:
        """Each thread's entries, each stream's, and the entries of other threads that an entry is issued after."""
        threads: dict[str, list[int]] = collections.defaultdict(list)
        streams: dict[Stream, list[int]] = collections.defaultdict(list)
        after: dict[int, list[int]] = {}
        # A follower that is awake may see a batch before it is told of it. Here it never does.
        fork, signals = 0, {e.event: at for at, e in enumerate(self._step) if e.kind == "signal" and e.event < 0}
        for at, entry in enumerate(self._step):
            fork = at if entry.kind == "fork" else fork
            earlier = [fork] if threads[entry.thread][-1:] < [fork] else []
            if entry.kind == "join":
                earlier += [positions[-1] for positions in threads.values() if positions]
            if entry.kind == "signal":
                signals[entry.event] = at
            if entry.kind == "await" and entry.event in signals:
                earlier.append(signals[entry.event])
            if entry.kind in ("wait", "sync") and entry.event in self._records and not entry.lag:
                earlier.append(self._records[entry.event])
            if entry.kind in ("kernel", "copy", "ring", "wait") or (
                entry.kind == "record" and entry.event in self._records
            ):
                earlier += streams[entry.stream][-1:]
                streams[entry.stream].append(at)
            after[at] = [other for other in earlier if self._step[other].thread != entry.thread]
            threads[entry.thread].append(at)
        return threads, streams, after

    def _thread(self, positions: list[int]) -> Process:
        world, step = self._world, self._step
        costs = [self._host.cost(step[at]) for at in positions]
        for repeat in range(STEPS):
            issued = self._issued[repeat]
            if repeat > 1 and step[positions[0]].thread == MAIN:  # launch queues keep the host from running far ahead
                yield from (self._done[repeat - 2][at] for at in self._last)
            for at, (python, native, handover) in zip(positions, costs, strict=True):
                entry = step[at]
                for other in self._after[at]:
                    yield issued[other]
                start = world.now
                if python and self._host.gil:  # first come, first served
                    self._gil_free = (self._gil_free + handover if self._gil_free > start else start) + python
                    python = self._gil_free - start
                if python or native:
                    yield python + native
                world.fire(issued[at])
                if entry.kind == "sync":
                    yield from self._awaited(entry, repeat)
                if self._trace and world.now > start:
                    self.spans.append(Span(entry.thread, entry, start, world.now))

    def _stream(self, positions: list[int]) -> Process:
        world = self._world
        for repeat, (issued, done) in enumerate(zip(self._issued, self._done, strict=True)):
            for at in positions:
                entry = self._step[at]
                yield issued[at]
                if entry.kind == "wait":
                    yield from self._awaited(entry, repeat)
                elif entry.kind != "record":
                    start = world.now
                    yield world.occupy(*self._costs(at))
                    if self._trace:
                        self.spans.append(Span("GPU {} stream {}".format(*entry.stream), entry, start, world.now))
                if entry.kind == "record" or at == positions[-1]:
                    world.fire(done[at])

    def _awaited(self, entry: Entry, repeat: int) -> Iterator[Signal]:
        if entry.event in self._records and repeat >= entry.lag:  # else it is from before the first step
            yield self._done[repeat - entry.lag][self._records[entry.event]]


def chrome_trace(spans: list[Span]) -> list[dict[str, Any]]:
    """Events for ui.perfetto.dev or chrome://tracing."""
    tracks = {name: number for number, name in enumerate(sorted({span.track for span in spans}), 1)}
    names = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": name}} for name, n in tracks.items()
    ]
    return names + [
        {"ph": "X", "name": f"{entry.tag} {entry.name or entry.kind}".strip(), "pid": 1, "tid": tracks[track]}
        | {"ts": start * 1e6, "dur": (end - start) * 1e6, "args": {"bytes": entry.nbytes or entry.work.nbytes}}
        for track, entry, start, end in spans
    ]
