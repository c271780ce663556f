"""How torch's losses average, so that the losses of several shards can be added up to the whole batch's.

The commonest losses run on each shard as one function. That costs the host less than their operators would one by one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..rules import require
from .execution import Operation, lay_out, wide

aten = torch.ops.aten

BY_CLASS = (F.cross_entropy, F.nll_loss)
BY_ELEMENT = (
    F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss, F.soft_margin_loss,
    F.binary_cross_entropy, F.binary_cross_entropy_with_logits,
)  # fmt: skip


def denominator(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | int:
    """What a loss divides its sum by under "mean" or "batchmean", from what `__torch_function__` is given."""
    source, target, weight = args[0], args[1], kwargs.get("weight")
    if func is F.ctc_loss or kwargs["reduction"] == "batchmean":
        return len(args[3] if func is F.ctc_loss else source)
    if func in BY_ELEMENT:
        by_weight = weight is not None and func in (F.mse_loss, F.l1_loss)
        return weight.sum() if by_weight else torch.broadcast_shapes(source.shape, target.shape).numel()  # type: ignore[union-attr]
    if target.is_floating_point():
        return source.numel() // source.shape[source.ndim > 1]
    labels = target.long()
    counted = labels != kwargs["ignore_index"]
    if weight is None:
        return counted.sum()
    return torch.where(counted, weight.detach()[labels * counted], 0).sum(dtype=wide(weight.dtype))


def elementwise_loss(operation: Operation) -> Tensor:
    """Only the sum or mean over two tensors of one shape."""
    func, (source, target), options, name, _ = operation
    require(_is_pooled(operation) and source.shape == target.shape)
    require(options.get("weight") is None and options.get("pos_weight") is None)
    named = {"self": source, "target": target, "reduction": 1 if options["reduction"] == "mean" else 2}
    site, layout, _ = lay_out(aten.mse_loss.default, named, (source, target), name)
    pieces = site.split(zip((source, target), layout.operands, strict=True))
    pool: Any = layout.results[0]
    return site.total([func(*own, **options) for own in pieces], pool)


def class_loss(operation: Operation) -> Tensor:
    """With labels, whose mean is over those that are not ignored."""
    func, (source, target), options, name, _ = operation
    reduction, weight = options["reduction"], options["weight"]
    require(_is_pooled(operation) and target.shape == (*source.shape[:1], *source.shape[2:]))
    named = {"self": source, "target": target, "reduction": 0}
    site, layout, _ = lay_out(aten.nll_loss_forward.default, named, [source], name)
    partials = []
    for scores, labels, weights in site.split(zip((source, target, weight), (*layout.operands, None), strict=True)):
        # One loss for each row is small, and can be added up in a wider dtype than the kernel's own sum has.
        losses = func(scores, labels, **options | {"weight": weights, "reduction": "none"})
        partial: list[Any] = [losses.sum(dtype=wide(losses.dtype))]
        if reduction == "mean":
            partial.append(denominator(func, (scores, labels), options | {"weight": weights}))
        partials.append(torch.stack(partial))
    sums = site.stack(partials).sum(0)
    return (sums[0] / sums[1].detach() if reduction == "mean" else sums[0]).to(losses.dtype)


def _is_pooled(operation: Operation) -> bool:
    """Whether it is a sum or a mean over two tensors, and not in the deprecated spelling."""
    (source, target), options = operation.args, operation.kwargs
    is_current = options.get("size_average") is None and options.get("reduce") is None
    are_tensors = isinstance(source, Tensor) and isinstance(target, Tensor)
    return is_current and are_tensors and options["reduction"] in ("sum", "mean")
