"""BatchNorm over all rows, written in ops that run beside the shards. Only statistics cross the links."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

FORWARD = ("native_batch_norm", "cudnn_batch_norm")
BACKWARD = ("native_batch_norm_backward", "cudnn_batch_norm_backward")


def forward(name: str, named: dict[str, Any]) -> tuple[Tensor, ...]:
    given = named["input"]
    x, axes, shape, count = _prepared(given)
    mean = x.mean(axes)
    centred = x - mean.view(shape)
    variance = centred.square().mean(axes)
    scale = (variance + named.get("eps", named.get("epsilon"))).rsqrt()
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    for role, value in (("running_mean", mean), ("running_var", variance * (count / max(count - 1, 1)))):
        if named[role] is not None:
            named[role].lerp_(value.to(named[role].dtype), momentum)
    centred.mul_((scale if named["weight"] is None else scale * named["weight"]).view(shape))
    if named["bias"] is not None:
        centred.add_(named["bias"].view(shape))
    reserve = (mean.new_empty(0, dtype=torch.uint8),) if name == "cudnn_batch_norm" else ()
    return centred.to(given.dtype), mean, scale, *reserve


def backward(named: dict[str, Any]) -> tuple[Tensor | None, ...]:
    given, weight = named["input"], named["weight"]
    x, axes, shape, count = _prepared(given)
    grad = named.get("grad_out", named.get("grad_output")).to(x.dtype)
    scale = named.get("save_invstd", named.get("save_var"))
    normal = (x - named["save_mean"].view(shape)).mul_(scale.view(shape))
    bias_grad, weight_grad = grad.sum(axes), (grad * normal).sum(axes)
    normal.mul_((weight_grad / -count).view(shape)).sub_((bias_grad / count).view(shape)).add_(grad)
    normal.mul_((scale if weight is None else scale * weight).view(shape))
    dtype = x.dtype if weight is None else weight.dtype
    grads = normal.to(given.dtype), weight_grad.to(dtype), bias_grad.to(dtype)
    return tuple(
        own if wanted else None for own, wanted in zip(grads, named.get("output_mask", [True] * 3), strict=True)
    )


def _prepared(x: Tensor) -> tuple[Tensor, list[int], list[int], int]:
    """In float32 or wider, with the axes to pool, the shape of a statistic, and how many values go into it."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide, [0, *range(2, x.ndim)], [1, -1, *[1] * (x.ndim - 2)], x.numel() // x.shape[1]
