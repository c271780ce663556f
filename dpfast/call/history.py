"""What a wrapper's calls did, one by one and over a whole run.

Keeping it costs a few clock reads and bounded memory, and never waits for a device. `report()` does the rest.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch, forks
from ..findings import FindingLog
from ..links import Route, streams
from ..options import Options
from ..plan import Lane, Plan
from . import process


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if _torch.is_profiling() else contextlib.nullcontext()


class Stopwatch:
    """How long a lane's forward took on its device, read later and without waiting."""

    def __init__(self, lane: Lane, stream: streams.Stream = None) -> None:
        self.lane = lane
        self.host_seconds = 0.0
        self._stream = stream or streams.of(lane.device)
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
        self.has_failed = False  # replicas have raised an error, and the call is to be tried in other ways
        self.has_followed = False
        self.was_watched = False
        self.obstacle: str | None = None  # to following
        self._closed_at = 0.0

    @property
    def way(self) -> str:
        """How it ran on replicas, for the log."""
        if self.was_watched or self.has_followed:
            return "watched" if self.was_watched else "followed"
        return f"on replicas, since {self.obstacle}" if self.obstacle else "on replicas"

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


_KEPT = 16  # calls of each kind
_BACKWARD_COST = 2  # in forward passes


class Figures(NamedTuple):
    """One call's. `phases` and `traffic` go on changing until its backward has ended."""

    plan: Plan
    watches: Sequence[Stopwatch]
    phases: Mapping[str, float]
    traffic: Mapping[tuple[torch.device, torch.device], int]
    gathered_bytes: int


@dataclasses.dataclass
class CallKind:
    """Calls that agree in whether they record gradients, and within a factor of 2 in their rows."""

    recent: collections.deque[Figures] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=_KEPT))
    calls: int = 0
    work: int = 0
    normalises: bool = False  # BatchNorm takes statistics from the rows


class History:
    """It holds no module and no tensor, so it may outlive its wrapper."""

    def __init__(self, options: Options, findings: FindingLog) -> None:
        self.findings = findings
        self._lock = forks.lock()
        self.restart(options)

    def restart(self, options: Options) -> None:
        """Forget the calls so far, since other options are now in force."""
        with self._lock:
            self.options = dataclasses.replace(options, cost=None)  # a function may lead to the module
            self.last: Figures | None = None
            self.calls = self.replayed = self.followed = 0
            self.not_followed: dict[str, int] = {}
            self.row_range = (0, 0)
            self.not_replayed: dict[str, int] = {}
            self.ran_once: dict[str, int] = {}
            self.joined: Collection[str] = ()
            self._kinds: dict[tuple[bool, int], CallKind] = collections.defaultdict(CallKind)

    def add(
        self, record: CallRecord, module: nn.Module, graphs: Any, ran_once: str | None, joined: Collection[str]
    ) -> None:
        """Note a call that has just ended. `graphs` is what counts the replayed calls, or None.

        `ran_once` is the reason if it did, and `joined` has the ops that such calls, or their backward, have joined.
        """
        rows, trains = record.plan.rows, torch.is_grad_enabled()
        with self._lock:
            self.last = Figures(record.plan, record.watches, record.phases, record.route.traffic, record.gathered_bytes)
            low, high = self.row_range if self.calls else (rows, rows)
            self.calls, self.row_range = self.calls + 1, (min(low, rows), max(high, rows))
            self.joined = joined
            if ran_once is not None:
                self.ran_once[ran_once] = self.ran_once.get(ran_once, 0) + 1
            self.followed += record.has_followed
            if record.obstacle:
                self.not_followed[record.obstacle] = self.not_followed.get(record.obstacle, 0) + 1
            if graphs is not None:
                self.replayed, self.not_replayed = graphs.replayed, dict(graphs.eager)
            kind = self._kinds[trains, rows.bit_length()]
            kind.recent.append(self.last)
            kind.calls += 1
            kind.work += rows * (1 + trains * _BACKWARD_COST)
            if kind.calls.bit_count() == 1:  # ever more rarely, since it walks the module
                kind.normalises = any(isinstance(m, _torch.BatchNorm) and m.training for m in module.modules())

    def typical(self) -> tuple[CallKind, list[Figures]]:
        """The kind of call that did the most work, and those of its recent calls that have its commonest split."""
        with self._lock:
            kind = max(self._kinds.values(), key=lambda kind: kind.work)
            splits = collections.Counter(call.plan.sizes for call in reversed(kind.recent))
            usual = max(splits, key=lambda sizes: (splits[sizes], sum(sizes)))
            return kind, [call for call in kind.recent if call.plan.sizes == usual]
