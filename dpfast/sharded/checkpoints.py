"""Ops on the shards inside `torch.utils.checkpoint`.

A checkpoint recomputes when its first tensor is unpacked, with no lock. The shards' nodes run on a thread for each
device and would race to do it, so a node that comes before them all, the gate, unpacks first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..links import streams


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
