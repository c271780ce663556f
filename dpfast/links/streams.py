"""Streams and events. The CPU has neither: it is `None` here, so one scheduler serves both kinds of device."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from .. import _torch
from ..errors import free_frames

_F = TypeVar("_F", bound=Callable[..., Any])

Stream = torch.cuda.Stream | None
Event = torch.cuda.Event | None
# Besides the caller's stream: copies that arrive from pinned memory, copies that leave, the exchange's kernels,
# inputs from the host, the far end of torch's own copies between GPUs, and graph captures.
Role = Literal["current", "in", "out", "work", "upload", "landing", "capture"]

_device_index = operator.attrgetter("device_index")
_sides: dict[tuple[torch.device, str], torch.cuda.Stream] = {}


def of(device: torch.device) -> Stream:
    """The calling thread's current stream on `device`."""
    return _torch.current_stream(device.index) if _is_started_gpu(device) else None


@functools.cache
def _is_started_gpu(device: torch.device) -> bool:
    """Cached, since `device.type` costs more than asking for the stream."""
    if device.type == "cuda":
        torch.cuda.init()
    return device.type == "cuda"


def current(devices: Iterable[torch.device]) -> list[Stream]:
    return list(map(of, dict.fromkeys(devices)))


def side(device: torch.device, role: Role) -> Stream:
    """A device's stream for one job, shared by all wrappers. Those for traffic outrank the model's kernels.

    Torch deals out the 32 streams of each priority in turn, and programs ask for 0 or -1. Another thread that held the
    capture stream would have its work captured. Replayed kernels may keep that stream's priority.
    """
    stream = _sides.get((device, role))
    if stream is None and device.type == "cuda":
        stream = _sides.setdefault((device, role), torch.cuda.Stream(device, priority=-2 if role == "capture" else -3))
    return stream


def mark(stream: Stream, *, timed: bool = False) -> Event:
    if stream is None:
        return None
    event = torch.cuda.Event(enable_timing=timed)
    event.record(stream)
    return event


def wait(stream: Stream, event: Event) -> None:
    if stream is not None and event is not None:
        stream.wait_event(event)


def follow(stream: Stream, leader: Stream) -> None:
    """Order what `stream` does next after all that `leader` has been given."""
    if stream is not None and leader is not None and stream != leader:
        stream.wait_event(leader.record_event())


def fence(streams: Iterable[Stream]) -> None:
    """Order what each stream does next after all that any of them has been given."""
    first, *others = [*(stream for stream in streams if stream is not None), None]
    for other in others:
        follow(first, other)
    for other in others:
        follow(other, first)


def block_on(stream: Stream) -> None:
    if stream is not None:
        stream.record_event().synchronize()


def lend(tensor: Tensor, stream: Stream) -> None:
    """Tell the allocator that `stream` uses a block which another stream owns."""
    if stream is not None:
        tensor.record_stream(stream)


def follow_sides(stream: Stream) -> None:
    """Order what `stream` does next after all that its device's side streams have been given."""
    for (owner, _), other in list(_sides.items()):
        if stream is not None and owner == stream.device:
            follow(stream, other)


def recover(streams: Iterable[Stream], device: int) -> None:
    """After an interruption, which may strike between a copy and its wait, or while a side stream is current."""
    for stream in streams:
        if stream is not None:
            _torch.set_stream(stream)
            follow_sides(stream)
    _torch.restore_device(device)


def recovering(function: _F) -> _F:
    """However `function` is cut short, no copy is left unawaited, and the caller has its device, streams and modes."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() and _torch.splitting.fault is None else 0)
        own, grad = list(map(_torch.current_stream, gpus)), torch.is_grad_enabled()
        device = _torch.current_device() if gpus else -1
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if gpus:  # one that has no memory in use took no part, and must not get a context now
                recover([stream for stream in own if torch.cuda.memory_reserved(stream.device)], device)
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, Exception):
                free_frames(error)  # they hold scratch memory, and may hold an `inference_mode` that was never left
            torch.set_grad_enabled(grad)
            raise

    return call  # type: ignore[return-value]


class using:
    """Make each stream current on its device. The current device stays as it is."""

    __slots__ = ("_replaced", "_streams")

    def __init__(self, streams: Iterable[Stream]) -> None:
        self._streams = list(filter(None, streams))

    def __enter__(self) -> None:
        present = list(map(_torch.current_stream, map(_device_index, self._streams)))
        differ = list(map(operator.is_not, present, self._streams))
        self._replaced = list(itertools.compress(present, differ))
        if self._replaced:
            _torch.set_streams(itertools.compress(self._streams, differ))

    def __exit__(self, *_: object) -> None:
        if self._replaced:
            _torch.set_streams(self._replaced)
