"""Puts a schedule's steps on their streams: in one call of the extension, or else one by one through torch."""

from __future__ import annotations

import functools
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
from . import streams
from .builder import PINNED_BYTES
from .flats import byte_spec, staging
from .interpreter import Interpreter
from .route import Route
from .steps import Copy, Hash, Mend, Pack, Queue, Record, Ring, Schedule, Send, Sum, Wait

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
        rings = [_pinned(ring.device) if ring.pinned else _on_device(ring, size) for ring, size in schedule.rings]
        try:
            if compiled.native is None:
                Interpreter(schedule, [*buffers, *rings], queues, events, compiled.extension).run()
            else:
                compiled.issue([*buffers, *rings], queues, events)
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


def _on_device(ring: Ring, nbytes: int) -> Tensor:
    """Between exchanges the block rests in the "in" stream's cache, so it takes no room from the model's peak."""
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
    """A schedule's side streams, and the extension's form of it. Schedules are planned anew for another backend."""

    def __init__(self, schedule: Schedule) -> None:
        self.sides = [None if role == "current" else streams.side(device, role) for device, role in schedule.queues]
        self.currents = [(i, queue.device) for i, queue in enumerate(schedule.queues) if queue.role == "current"]
        self.extension = _extension_for(schedule.queues)
        self.native: Any = None if schedule.needs_torch or not self.extension else _compile(schedule, self.extension)
        self._device = schedule.queues[0].device.index

    def issue(self, buffers: Sequence[Tensor], queues: Sequence[Any], events: Sequence[Any]) -> None:
        tables = (
            list(map(Tensor.data_ptr, buffers)),
            list(map(_stream_handle, queues)),
            list(map(_event_handle, events)),
        )
        previous = _torch.current_device()
        try:
            # The extension goes back to the device that it finds, which would make a context on one that has none.
            torch.cuda.set_device(self._device)
            self.native.issue(*tables)
        finally:
            _torch.restore_device(previous)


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
                forms = [region.spec.dtype.itemsize for region in targets], [region.spec.shape for region in targets]
                strides = ([region.spec.strides for region in side] for side in (targets, sources))
                native.copy(queue, *places, *forms, *strides, blocks)
            case Pack(flat, pieces, offsets, unpack):
                lengths = [piece.nbytes for piece in pieces]
                native.pack(queue, at(flat), flat.nbytes, list(map(at, pieces)), lengths, offsets, unpack, blocks)
            case Sum((out, dtype), terms):
                sources, codes = zip(*((at(span), SCALARS[kind]) for span, kind in terms), strict=True)
                native.sum(queue, at(out), SCALARS[dtype], sources, codes, out.nbytes // dtype.itemsize, blocks)
            case Hash(out, pieces):
                native.fingerprint(queue, at(out), list(map(at, pieces)), [piece.nbytes for piece in pieces], blocks)
            case Mend(copies, originals, found, expected):
                places, lengths = (list(map(at, side)) for side in (copies, originals)), [c.nbytes for c in copies]
                native.refresh(queue, *places, lengths, at(found), at(expected), blocks)
    return native
