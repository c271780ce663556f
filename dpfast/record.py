"""The raw figures of one call. Keeping them costs a few clock reads; `report()` does the rest."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from .forward import profiled
from .links import Route
from .plan import Plan
from .timing import Stopwatch


class Record:
    plan: Plan

    def __init__(self, peer_access: bool) -> None:
        self.route = Route(peer_access)  # backward keeps counting on it
        self.phases: dict[str, float] = {}
        self.watches: Sequence[Stopwatch] = ()
        self.gathered_bytes = 0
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
        if self._closed_at:
            self.phases["loss and backward"] = now - self._closed_at
