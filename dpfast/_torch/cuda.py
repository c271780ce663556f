"""Streams and devices. The public forms parse their device argument, which costs more than the call itself."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .fallback import splitting

__all__ = [
    "after_clearing_workspaces", "current_device", "current_stream", "launch_on", "load_linalg", "raw_stream",
    "restore_device", "set_stream", "set_streams",
]  # fmt: skip

_C: Any = torch._C
# These are torch's own, from before `stream_uses` wraps them to hear of the calls that others make.
_get_stream: Any = getattr(_C, "_cuda_getCurrentStream", None)
_set_stream: Any = getattr(_C, "_cuda_setStream", None)


@splitting.uses("torch._C._cuda_getCurrentStream")
def current_stream(index: int) -> torch.cuda.Stream:
    """The same object each time, so that `is` compares streams."""
    return _stream(*_get_stream(index))


@functools.lru_cache(maxsize=1024)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


@splitting.uses("torch._C._cuda_getCurrentRawStream")
def raw_stream(index: int) -> int:
    """The handle of a device's current stream."""
    return _C._cuda_getCurrentRawStream(index)


@splitting.uses("torch._C._cuda_setStream")
def set_stream(stream: torch.cuda.Stream) -> None:
    """Make `stream` current on its device, and that device current."""
    _set_stream(stream.stream_id, stream.device_index, stream.device_type)


def set_streams(streams: Iterable[torch.cuda.Stream]) -> None:
    """Make each stream current on its device. The current device stays as it is."""
    device = _C._cuda_getDevice()
    for stream in streams:
        _set_stream(stream.stream_id, stream.device_index, stream.device_type)
    _C._cuda_maybeExchangeDevice(device)


@splitting.uses("torch._C._cuda_getDevice")
def current_device() -> int:
    return _C._cuda_getDevice()


@splitting.uses("torch._C._cuda_maybeExchangeDevice")
def restore_device(index: int) -> None:
    """As `torch.cuda.set_device`, but never creates a context on a GPU that nobody has used."""
    _C._cuda_maybeExchangeDevice(index)


@splitting.uses("torch._C._cuda_exchangeDevice")
def launch_on(index: int, function: Callable[..., None], *arguments: object) -> None:
    """Call `function` with device `index` current."""
    previous = _C._cuda_getDevice()
    try:
        _C._cuda_exchangeDevice(index)
        function(*arguments)
    finally:
        _C._cuda_maybeExchangeDevice(previous)


def after_clearing_workspaces(callback: Callable[[], None]) -> None:
    """From now on, call it whenever Python code has made torch free all of cuBLAS's workspaces. For torch < 2.10."""
    clear = _C._cuda_clearCublasWorkspaces

    def clear_and_tell() -> None:
        clear()
        callback()

    _C._cuda_clearCublasWorkspaces = clear_and_tell


@functools.cache
def load_linalg() -> None:
    """Load the library that torch would load at the first `linalg` call: that loader fails in two threads at once."""
    path = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda_linalg.so")
    with contextlib.suppress(OSError):  # absent where it is linked in, as on Windows
        torch.ops.load_library(path)
