"""Puts a schedule's steps on their streams.

The extension does that in one call, without the GIL. The interpreter does it step by step through torch: where there is
no extension, on the CPU, and for copies from or to the host, which torch's allocator must hear of.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _torch, forks, kernels
from ..devices import CPU
from ..kernels.shared import SCALARS, block_budget
from ..thresholds import PINNED_BYTES, SERIAL_BYTES
from . import streams
from .flat_layout import byte_spec, staging
from .route import Route
from .schedule import Copy, Fingerprint, Pack, Queue, Record, Refresh, Region, Ring, Schedule, Send, Span, Sum, Wait

_stream_handle, _event_handle = operator.attrgetter("cuda_stream"), operator.attrgetter("cuda_event")
_one_at_a_time = forks.lock()  # schedules share rings and events, so the steps of two must not interleave
_scratch: weakref.WeakValueDictionary[torch.device, Tensor] = weakref.WeakValueDictionary()


def issue(
    schedule: Schedule, buffers: Sequence[Tensor], route: Route, events: Sequence[streams.Event] = ()
) -> list[Tensor]:
    """Queue every step, and return the scratch memory. While that is held, later schedules need not allocate it.

    Each of `events` must have been recorded once, which is when torch creates it.
    """
    if schedule.compiled is None:
        schedule.compiled = _Compiled(schedule)
    compiled: _Compiled = schedule.compiled
    queues = list(compiled.sides)
    for position, device in compiled.currents:
        queues[position] = streams.of(device)
    with _one_at_a_time:
        rings = list(itertools.starmap(_ring_memory, schedule.rings))
        try:
            if compiled.native is None:
                Interpreter(schedule, [*buffers, *rings], queues, events, compiled.extension).run()
            else:
                addresses = list(map(Tensor.data_ptr, (*buffers, *rings)))
                handles = list(map(_stream_handle, queues)), list(map(_event_handle, events))
                # The extension goes back to the device that it finds, which would make a context on one that has none.
                _torch.launch_on(compiled.device_index, compiled.native.issue, addresses, *handles)
        except BaseException:
            streams.fence(queues)  # the steps that were queued will run, and the buffers' owners must wait for them
            raise
    route.count(schedule.traffic)
    return rings


def _extension_for(queues: Sequence[Queue]) -> ModuleType | None:
    """A build may hold code for one GPU of a machine and not for another."""
    found = set(map(kernels.extension_for, {device for device, _ in queues} - {CPU}))
    return None if None in found else next(iter(found), None)


@functools.cache
def _pinned(device: torch.device) -> Tensor:
    """Never freed: torch's allocator does not hear of the extension's copies, and would hand it out too soon."""
    with _torch.inference_mode(False):
        return staging(byte_spec(PINNED_BYTES))


def _ring_memory(ring: Ring, nbytes: int) -> Tensor:
    """Between exchanges a GPU's block rests in the "in" stream's cache, so it takes no room from the model's peak."""
    if ring.pinned:
        return _pinned(ring.device)
    tensor = _scratch.get(ring.device)
    if tensor is not None and tensor.nbytes >= nbytes:
        return tensor
    if tensor is not None:  # its holder only spares later schedules an allocation, and would keep it beside the new one
        del _scratch[ring.device]
        tensor.untyped_storage().resize_(0)
    with streams.using([streams.side(ring.device, "in")]):
        tensor = _scratch[ring.device] = byte_spec(nbytes).empty(ring.device)
    return tensor


class _Compiled:
    """A schedule's side streams, and the extension's version of it. Schedules are planned anew for another backend."""

    def __init__(self, schedule: Schedule) -> None:
        self.sides = [None if role == "current" else streams.side(device, role) for device, role in schedule.queues]
        self.currents = [(i, queue.device) for i, queue in enumerate(schedule.queues) if queue.role == "current"]
        self.extension = _extension_for(schedule.queues)
        self.native: Any = None if schedule.needs_torch or not self.extension else _compile(schedule, self.extension)
        self.device_index = schedule.queues[0].device.index


def _compile(schedule: Schedule, extension: ModuleType) -> Any:
    count = schedule.buffers + len(schedule.rings)
    devices = [queue.device.index for queue in schedule.queues]
    native = extension.Schedule(count, devices, schedule.given_events, [d.index for d in schedule.own_events])

    def at(place: Any) -> tuple[int, int]:
        return place.buffer % count, place.start

    for queue, action in schedule.steps:
        blocks = block_budget(overlap=schedule.queues[queue].role != "current")
        match action:
            case Record(event):
                native.record(queue, event)
            case Wait(event):
                native.wait(queue, event)
            case Send(target, source):
                native.send(queue, at(target), at(source), source.nbytes)
            case Copy(targets, sources):
                places = ([at(region) for region in side] for side in (targets, sources))
                sizes = [region.spec.dtype.itemsize for region in targets], [region.spec.shape for region in targets]
                strides = ([region.spec.strides for region in side] for side in (targets, sources))
                native.copy(queue, *places, *sizes, *strides, blocks)
            case Pack(flat, pieces, offsets, unpack):
                lengths = [piece.nbytes for piece in pieces]
                native.pack(queue, at(flat), flat.nbytes, list(map(at, pieces)), lengths, offsets, unpack, blocks)
            case Sum((out, dtype), terms):
                sources, codes = zip(*((at(span), SCALARS[kind]) for span, kind in terms), strict=True)
                native.sum(queue, at(out), SCALARS[dtype], sources, codes, out.nbytes // dtype.itemsize, blocks)
            case Fingerprint(out, pieces):
                native.fingerprint(queue, at(out), list(map(at, pieces)), [piece.nbytes for piece in pieces], blocks)
            case Refresh(copies, originals, found, expected):
                places, lengths = (list(map(at, side)) for side in (copies, originals)), [c.nbytes for c in copies]
                native.refresh(queue, *places, lengths, at(found), at(expected), blocks)
    return native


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
        self._events: list[Any] = [*events, *_own_events(*schedule.own_events)]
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
        if stream is None and flat.nbytes < SERIAL_BYTES * len(pieces):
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

    def _fingerprint(self, stream: streams.Stream, out: Span, pieces: Sequence[Span]) -> None:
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
            buffer, start, stop = span
            spec = dtype, ((stop - start) // dtype.itemsize,), (1,)
            view = self._views[span, dtype] = self._view((buffer, start, spec))
        return view

    def _view(self, region: tuple[int, int, tuple[Any, ...]]) -> Tensor:
        """It takes a `Region`, or the plain tuple, which is quicker to make."""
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
    Fingerprint: Interpreter._fingerprint,
}


@functools.lru_cache(maxsize=256)
def _own_events(*devices: torch.device) -> list[torch.cuda.Event]:
    """One for each entry. A wait takes an event as it is at that moment, so all schedules share these."""
    return [_shared_event(device, devices[:at].count(device)) for at, device in enumerate(devices)]


@functools.cache
def _shared_event(device: torch.device, number: int) -> torch.cuda.Event:
    return torch.cuda.Event()
