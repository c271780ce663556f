"""What the host pays to issue a step. Torch's and the driver's costs are assumed, and Python's are measured."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from .entries import Entry
from .machines import GB, MICRO

# Seconds for each thing: with the GIL if Python issued it, and without.
CALL = 3 * MICRO, 2 * MICRO
LAUNCH = 5 * MICRO, 10 * MICRO  # more, for a call that starts a kernel, a copy or a graph
LIBRARY = 0.0, 15 * MICRO  # more again, for cuBLAS and cuDNN
TENSOR = 0.0, 0.3 * MICRO  # each operand, which matters for foreach ops and packs
GRAPH_NODE = 0.0, 0.2 * MICRO  # each kernel or copy in a replayed graph
EVENT = 1.5 * MICRO, 1.5 * MICRO
NODE = 0.0, 3 * MICRO
FUNCTION = 20 * MICRO, 0.0
TAPE = 0.0, 7 * MICRO  # for the first lane to write a call down. It is inside the call, where the stopwatch is paused
WAKE = 0.0, 30 * MICRO  # and to wake the followers, for each batch of calls
HANDOVER = 3 * MICRO  # each time that a waiting thread is woken to take the GIL
HOST_COPY_BANDWIDTH = 20 * GB


class Cost(NamedTuple):
    """Seconds of the host."""

    python: float  # with the GIL
    native: float  # without it
    handover: float  # added if another thread holds it


@dataclasses.dataclass(frozen=True)
class Host:
    """A CPU with a core for each thread."""

    slowness: float = 1.0  # 0 is infinitely fast
    gil: bool = True
    python_slowness: float | None = None  # of the measured code, where that differs from `slowness`

    def cost(self, entry: Entry) -> Cost:
        effort, issued = entry.effort, not entry.free
        launches = issued and entry.kind in ("kernel", "copy", "ring", "replay")
        counts = (
            (CALL, effort.calls),
            (TAPE, effort.taped),
            (WAKE, effort.wakes),
            (NODE, effort.nodes),
            (FUNCTION, effort.functions),
            # A call may launch several kernels, as under autocast, and only the first has Python before it.
            (LAUNCH if effort.calls or entry.kind == "replay" else (0.0, LAUNCH[1]), launches),
            (LIBRARY, launches and bool(entry.work.unit)),
            (GRAPH_NODE if entry.kind == "replay" else TENSOR, launches * entry.count),
            (EVENT, issued and entry.kind in ("record", "wait", "sync")),
        )
        python, native = (self.slowness * sum(cost[side] * count for cost, count in counts) for side in (0, 1))
        native += self.slowness * effort.copied_bytes / HOST_COPY_BANDWIDTH
        measured = effort.measured * (self.slowness if self.python_slowness is None else self.python_slowness)
        handover = self.slowness * HANDOVER * (effort.calls + effort.native_calls)
        if entry.python:  # the assumed costs stand for typical Python, so a measured time replaces them if it is longer
            return Cost(max(measured, python), native, handover)
        return Cost(0.0, native + measured, handover)


HOSTS = {"real": Host(), "no-gil": Host(gil=False), "infinite": Host(0.0), "fast": Host(0.5), "slow": Host(2.0)}
