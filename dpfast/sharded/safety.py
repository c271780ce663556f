"""An op on the shards spans devices, as no plain op does. Ctrl-C and `torch.utils.checkpoint` must not notice.

The op switches devices, streams and modes, which an interrupt would leave switched.

A checkpoint recomputes when its first tensor is unpacked, with no lock. The shards' nodes run on a thread for each
device and would race to do it, so a node that comes before them all, the gate, unpacks first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from ..links import streams

_F = TypeVar("_F", bound=Callable[..., Any])


def interruptible(function: _F) -> _F:
    """After a KeyboardInterrupt in `function`, the caller has its own device, streams and grad mode again."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        own, grad = list(map(_torch.current_stream, range(count))), torch.is_grad_enabled()
        device = _torch.current_device() if count else -1
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            torch.set_grad_enabled(grad)
            if count:  # a GPU that has no memory in use took no part, and must not get a context now
                streams.recover([stream for stream in own if torch.cuda.memory_reserved(stream.device)], device)
            raise

    return call  # type: ignore[return-value]


def save_gate(ctx: Any) -> None:
    """Save something through a checkpoint's hooks, for `open_gate`."""
    ctx.gated = _torch.saved_tensor_hooks() is not None
    if ctx.gated:
        ctx.save_for_backward(torch.empty(0, device="cpu"))


def open_gate(ctx: Any) -> None:
    if ctx.gated:  # asking also forbids a second backward, even of a node that saved nothing
        _ = ctx.saved_tensors


def recomputed_first(tensor: Tensor, devices: Sequence[torch.device]) -> Tensor:
    """Put a gate behind a value that was gathered from work on `devices`."""
    return _Gate.apply(tensor, devices) if tensor.requires_grad and _torch.saved_tensor_hooks() is not None else tensor


class _Gate(torch.autograd.Function):
    """An identity that is only a gate."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, devices: Sequence[torch.device]) -> Tensor:
        ctx.streams = streams.current([tensor.device, *devices])
        save_gate(ctx)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with streams.using(ctx.streams):
            open_gate(ctx)
        return grad, None
