"""How long a lane's forward took on its device, read later and without waiting."""

from __future__ import annotations

import time

from . import streams
from .plan import Lane


class Stopwatch:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.host_seconds = 0.0
        self._stream = streams.of(lane.device)
        self._events: list[streams.Event] = []

    def start(self) -> None:
        """Entering does this, unless it has been done."""
        if not self._events:
            self._events.append(streams.mark(self._stream, timed=True))
            self.host_seconds = -time.perf_counter()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.host_seconds += time.perf_counter()
        self._events.append(streams.mark(self._stream, timed=True))

    @property
    def is_ready(self) -> bool:
        return self._events[1] is None or self._events[1].query()

    def seconds(self) -> float:
        """Waits for the device, unless `is_ready`."""
        start, end = self._events
        if start is None or end is None:
            return self.host_seconds
        if not end.query():
            end.synchronize()
        return start.elapsed_time(end) / 1000
