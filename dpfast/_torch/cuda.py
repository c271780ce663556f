"""Streams and devices. The public forms parse their device argument, which costs more than the call itself."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .fallback import SLOWER, private

_C: Any = torch._C


def _public_stream(index: int) -> torch.cuda.Stream:
    stream = torch.cuda.current_stream(index)
    return _stream(stream.stream_id, stream.device_index, stream.device_type)


@private("torch._C._cuda_getCurrentStream", otherwise=_public_stream, without=SLOWER)
def current_stream(index: int) -> torch.cuda.Stream:
    """The same object each time, so that `is` compares streams."""
    return _stream(*_C._cuda_getCurrentStream(index))


@functools.lru_cache(maxsize=1024)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


@private("torch._C._cuda_setStream", otherwise=torch.cuda.set_stream, without=SLOWER)
def set_stream(stream: torch.cuda.Stream) -> None:
    """Make `stream` current on its device, and that device current."""
    _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)


@private("torch._C._cuda_getDevice", otherwise=torch.cuda.current_device, without=SLOWER)
def current_device() -> int:
    return _C._cuda_getDevice()


@private(
    "torch._C._cuda_maybeExchangeDevice",
    otherwise=torch.cuda.set_device,
    without="the current GPU gets a CUDA context even if it has no lane",
)
def restore_device(index: int) -> None:
    """As `torch.cuda.set_device`, but never creates a context on a GPU that nobody has used."""
    _C._cuda_maybeExchangeDevice(index)


@private("torch._C._cuda_exchangeDevice", otherwise=torch.cuda.set_device, without=SLOWER)
def _use_device(index: int) -> None:
    _C._cuda_exchangeDevice(index)


def launch_on(index: int, function: Callable[..., None], arguments: tuple[object, ...], max_blocks: int) -> None:
    """Call `function(*arguments, stream, max_blocks)` with device `index` current, and its current stream's handle."""
    previous = current_device()
    try:
        _use_device(index)
        function(*arguments, raw_stream(index), max_blocks)
    finally:
        restore_device(previous)


@private(
    "torch._C._cuda_endAllocateToPool",
    "torch._C._cuda_releasePool",
    otherwise=lambda index, pool: None,
    without="a capture that fails may keep its memory",
)
def leave_pool(index: int, pool: Any) -> None:
    """End a failed capture's use of its memory pool. Until then, the allocator gives no cached block back."""
    with contextlib.suppress(RuntimeError):  # newer releases have done it already
        _C._cuda_endAllocateToPool(index, pool)
        _C._cuda_releasePool(index, pool)


@private(
    "torch._C._cuda_clearCublasWorkspaces",
    otherwise=lambda callback: None,
    without="threads may take their cuBLAS workspaces at once",
)
def after_clearing_workspaces(callback: Callable[[], None]) -> None:
    """From now on, call it whenever Python code has made torch free all of cuBLAS's workspaces."""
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


@private(
    "torch._C._cuda_getCurrentRawStream",
    otherwise=lambda index: torch.cuda.current_stream(index).cuda_stream,
    without=SLOWER,
)
def raw_stream(index: int) -> int:
    """The handle of a device's current stream."""
    return _C._cuda_getCurrentRawStream(index)
