"""Runs a schedule through torch: without the extension, on the CPU, and for copies from or to the host."""

from __future__ import annotations

import collections
import ctypes
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _torch, kernels
from ..devices import CPU
from . import streams
from .flats import Spec
from .steps import Copy, Hash, Pack, Record, Region, Schedule, Send, Span, Sum, Wait

_SERIAL_BYTES = 1 << 18  # below this, dispatching a CPU copy costs more than torch's threads save
_event_pools: dict[torch.device, list[torch.cuda.Event]] = collections.defaultdict(list)


class Interpreter:
    """One run of a schedule. The caller sees to it that no other is under way."""

    def __init__(
        self,
        schedule: Schedule,
        buffers: list[Tensor],
        queues: list[streams.Stream],
        events: Sequence[streams.Event],
        extension: ModuleType | None,
    ) -> None:
        self._extension = extension
        self._schedule, self._buffers, self._queues = schedule, buffers, queues
        self._events: list[Any] = [*events, *_own_events(schedule.own_events)]
        self._addresses: list[int] = []
        self._typed: dict[tuple[int, torch.dtype], Tensor] = {}
        self._views: dict[tuple[Span, torch.dtype], Tensor] = {}
        self._current: dict[int, torch.cuda.Stream] = {}
        self._callers: list[torch.cuda.Stream] = []

    def run(self) -> None:
        device = _torch.current_device() if any(self._queues) else None
        try:
            with _torch.inference_mode():  # which may write to any tensor
                for queue, action in self._schedule.steps:
                    _STEPS[type(action)](self, self._queues[queue], *action)
        finally:
            for stream in self._callers:
                _torch.set_stream(stream)
            if device is not None:
                _torch.restore_device(device)

    def _record(self, stream: streams.Stream, event: int) -> None:
        if stream is not None:
            self._events[event].record(stream)

    def _wait(self, stream: streams.Stream, event: int) -> None:
        if stream is not None:
            stream.wait_event(self._events[event])
        elif self._events[event] is not None:
            self._events[event].synchronize()

    def _send(self, stream: streams.Stream, target: Span, source: Span, dtype: torch.dtype) -> None:
        into, out_of = self._flat(target, dtype), self._flat(source, dtype)
        if out_of.is_cuda and into.is_cuda and into.device != out_of.device:
            # Between GPUs, torch also orders its copy with the target's current stream. That one has no other work.
            self._use(streams.side(into.device, "landing"))
        self._use(stream)
        into.copy_(out_of, non_blocking=True)

    def _copy(self, stream: streams.Stream, targets: Sequence[Region], sources: Sequence[Region]) -> None:
        self._use(stream)
        kernels.copy(list(map(self._view, targets)), list(map(self._view, sources)))

    def _pack(
        self, stream: streams.Stream, flat: Span, pieces: Sequence[Span], offsets: Sequence[int], unpack: bool
    ) -> None:
        if stream is None and flat.nbytes < _SERIAL_BYTES * len(pieces):
            self._pack_on_host(flat, pieces, offsets, unpack)
            return
        self._use(stream)
        tensors = [self._whole_or_bytes(piece) for piece in pieces]
        (kernels.unpack if unpack else kernels.pack)(self._flat(flat, torch.uint8), tensors, offsets, overlap=True)

    def _pack_on_host(self, flat: Span, pieces: Sequence[Span], offsets: Sequence[int], unpack: bool) -> None:
        self._addresses = self._addresses or list(map(Tensor.data_ptr, self._buffers))
        buffers, starts, stops = zip(*pieces, strict=True)
        slots = map((self._addresses[flat.buffer] + flat.start).__add__, offsets)
        places = map(operator.add, map(self._addresses.__getitem__, buffers), starts)
        sizes = map(operator.sub, stops, starts)
        ends = (places, slots) if unpack else (slots, places)
        if self._extension is not None:
            self._extension.copy_on_host(*map(list, ends), list(sizes))
        else:
            collections.deque(map(ctypes.memmove, *ends, sizes), maxlen=0)

    def _sum(self, stream: streams.Stream, out: tuple[Span, Any], terms: Sequence[tuple[Span, Any]]) -> None:
        self._use(stream)
        kernels.sum_into(self._flat(*out), [self._flat(*term) for term in terms], overlap=True)

    def _hash(self, stream: streams.Stream, out: Span, pieces: Sequence[Span]) -> None:
        self._use(stream)
        self._flat(out, torch.int64).copy_(kernels.fingerprint(list(map(self._whole_or_bytes, pieces))))

    def _use(self, stream: streams.Stream) -> None:
        if stream is not None:
            index = stream.device_index
            if index not in self._current:
                self._current[index] = _torch.current_stream(index)
                self._callers.append(self._current[index])
            if self._current[index] is not stream:
                self._current[index] = stream
                _torch.set_stream(stream)

    def _whole_or_bytes(self, span: Span) -> Tensor:
        buffer = self._buffers[span.buffer]
        return buffer if span.nbytes == buffer.nbytes and not span.start else self._flat(span, torch.uint8)

    def _flat(self, span: Span, dtype: torch.dtype) -> Tensor:
        view = self._views.get((span, dtype))
        if view is None:
            region = Region(span.buffer, span.start, Spec(dtype, (span.nbytes // dtype.itemsize,), (1,)))
            view = self._views[span, dtype] = self._view(region)
        return view

    def _view(self, region: Region) -> Tensor:
        index, start, (dtype, shape, strides) = region
        buffer = self._buffers[index]
        typed = self._typed.get((index, dtype))
        if typed is None:
            if buffer.dtype is dtype:
                typed = buffer.data  # with a version counter of its own
            else:
                typed = torch.empty(0, dtype=dtype, device=buffer.device).set_(buffer.untyped_storage())
            self._typed[index, dtype] = typed
        if not start and buffer.dtype is dtype and buffer.shape == shape and buffer.stride() == strides:
            return typed
        return typed.as_strided(shape, strides, (buffer.storage_offset() * buffer.itemsize + start) // dtype.itemsize)


_STEPS: dict[type, Any] = {
    Record: Interpreter._record,
    Wait: Interpreter._wait,
    Send: Interpreter._send,
    Copy: Interpreter._copy,
    Pack: Interpreter._pack,
    Sum: Interpreter._sum,
    Hash: Interpreter._hash,
}


def _own_events(devices: Sequence[torch.device]) -> list[torch.cuda.Event]:
    """A wait takes an event as it is at that moment, so all schedules share these."""
    taken: collections.Counter[torch.device] = collections.Counter()
    events = []
    for device in devices:
        assert device != CPU
        pool = _event_pools[device]
        if taken[device] == len(pool):
            pool.append(torch.cuda.Event())
        events.append(pool[taken[device]])
        taken[device] += 1
    return events
