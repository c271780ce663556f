"""The raw figures of one call. Keeping them costs a few clock reads; `report()` does the rest."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _torch
from ..links import Route, streams
from ..plan import Lane, Plan
from . import process


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if _torch.is_profiling() else contextlib.nullcontext()


class Stopwatch:
    """How long a lane's forward took on its device, read later and without waiting."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.host_seconds = 0.0
        self._stream = streams.of(lane.device)
        self._events: list[streams.Event] = []

    def __enter__(self) -> None:
        self._events.append(streams.mark(self._stream, timed=True))
        self.host_seconds = -time.perf_counter()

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


class CallRecord:
    """What one call and its backward did."""

    plan: Plan

    def __init__(self, peer_access: bool) -> None:
        self.route = Route(peer_access)  # backward keeps counting on it
        self.phases: dict[str, float] = {}
        self.watches: Sequence[Stopwatch] = ()
        self.gathered_bytes = 0
        self.lane_error: Exception | None = None  # what replicas have raised, while the call is tried in other ways
        self.has_followed = False
        self.obstacle: str | None = None  # to following
        self._closed_at = 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with profiled(f"dpfast {name}"):
            yield
        self.phases[name] = time.perf_counter() - start

    def close(self, plan: Plan, watches: Sequence[Stopwatch], gathered_bytes: int) -> None:
        self.plan, self.watches, self.gathered_bytes = plan, watches, gathered_bytes
        self._closed_at = time.perf_counter()

    def gradients_arrived(self, now: float) -> None:
        process.free_after_backward()
        if self._closed_at:
            self.phases["loss and backward"] = now - self._closed_at
