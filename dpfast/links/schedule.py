"""A schedule is plain data: steps on streams, over buffers and events that are named by their place in a table."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from ..devices import CPU
from .flat_layout import Spec
from .streams import Role

Link = tuple[torch.device, torch.device]


class Queue(NamedTuple):
    """A stream by its job. The host is one too: to wait there is to block, and its own work needs no event."""

    device: torch.device
    role: Role


HOST = Queue(CPU, "current")


class Span(NamedTuple):
    """Bytes of a buffer, counted from its first element."""

    buffer: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> Span:
        return Span(self.buffer, self.start + start, self.start + stop)


class Region(NamedTuple):
    """A tensor inside a buffer."""

    buffer: int
    start: int
    spec: Spec

    @property
    def span(self) -> Span:
        return Span(self.buffer, self.start, self.start + self.spec.extent)

    def narrow(self, dim: int, start: int, size: int) -> Region:
        dtype, shape, strides = self.spec
        spec = Spec(dtype, (*shape[:dim], size, *shape[dim + 1 :]), strides)
        return Region(self.buffer, self.start + start * strides[dim] * dtype.itemsize, spec)


class Record(NamedTuple):
    """Record an event."""

    event: int


class Wait(NamedTuple):
    """Wait for an event."""

    event: int


class Send(NamedTuple):
    """Copy one run of bytes by a copy engine. `dtype` is how torch should see them, where torch does it."""

    target: Span
    source: Span
    dtype: torch.dtype


class Copy(NamedTuple):
    """`kernels.copy`."""

    targets: tuple[Region, ...]
    sources: tuple[Region, ...]


class Pack(NamedTuple):
    """`kernels.pack`, or `kernels.unpack`."""

    flat: Span
    pieces: tuple[Span, ...]
    offsets: tuple[int, ...]
    unpack: bool


class Sum(NamedTuple):
    """`kernels.sum_into`. Each span comes with its dtype."""

    out: tuple[Span, torch.dtype]
    terms: tuple[tuple[Span, torch.dtype], ...]


class Fingerprint(NamedTuple):
    """`kernels.fingerprint`."""

    out: Span
    pieces: tuple[Span, ...]


class Refresh(NamedTuple):
    """`kernels.refresh`, which only the extension has."""

    targets: tuple[Span, ...]
    sources: tuple[Span, ...]
    target_hashes: Span
    source_hashes: Span


Action = Record | Wait | Send | Copy | Pack | Sum | Fingerprint | Refresh


class Ring(NamedTuple):
    """Scratch memory that chunks pass through in turn: on `device`, or pinned for the copies that leave it."""

    device: torch.device
    pinned: bool


@dataclasses.dataclass
class Schedule:
    """What `issue` runs. The table of buffers has the caller's, and then the rings, which count from its end."""

    queues: list[Queue]
    steps: list[tuple[int, Action]]  # each with its index in `queues`
    buffers: int
    rings: list[tuple[Ring, int]]  # each with its bytes, in the table's order
    given_events: int
    own_events: list[torch.device]
    traffic: dict[Link, int]
    needs_torch: bool  # it touches host memory that torch's allocator must hear of, or runs on the host
    compiled: Any = dataclasses.field(default=None, init=False)  # what `issue` keeps from one time to the next
