"""The arithmetic of one batch norm over several lanes.

It is one autograd node with an output for each lane. The engine runs it when all their gradients have come, so the
lanes need not meet in backward. Like torch's own batch norm, it saves only its inputs and their statistics.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..links import Route, streams
from ..links.flat_layout import Spec, staging
from ..links.transfer import Cut, gather_many, materialized, scatter_many

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_EPS = 1e-30  # torch's kernel answers 0, not infinity, for a constant channel with no eps


class NormCall(NamedTuple):
    """One lane's arguments to `batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float


def normalise(calls: Sequence[NormCall], route: Route) -> Sequence[Tensor]:
    """Each lane's output. The running statistics of all lanes move."""
    total = sum(_count(call.input) for call in calls)
    if total < 2:
        raise ValueError(f"Expected more than 1 value per channel when training, but the whole batch has {total}.")
    return _Pooled.apply(calls, route, *(t for call in calls for t in (call.input, call.weight, call.bias)))


class _Pooled(torch.autograd.Function):
    """Takes an input, a weight and a bias for each lane. Torch's fused kernels serve first derivatives on GPUs."""

    @staticmethod
    def forward(ctx: Any, calls: Sequence[NormCall], route: Route, *tensors: Any) -> Any:
        inputs, eps = tensors[::3], calls[0].eps
        ctx.route, ctx.eps, ctx.streams = route, eps, streams.current(x.device for x in inputs)
        ctx.fused = all(call.input.is_cuda and call.input.numel() and _has_kernel(call) for call in calls)
        outputs, statistics = (_fused if ctx.fused else _composite)(tensors, eps, route)
        for call, (mean, _, variance) in zip(calls, statistics, strict=True):
            # Through `.data`, as torch's own kernel leaves the version counters alone.
            if call.running_mean is not None:
                call.running_mean.data.lerp_(mean.to(call.running_mean.dtype), call.momentum)
            if call.running_var is not None:
                call.running_var.data.lerp_(variance.to(call.running_var.dtype), call.momentum)
        ctx.save_for_backward(*tensors, *statistics)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved, needed, grads = ctx.saved_tensors, ctx.needs_input_grad[2:], tuple(map(materialized, grads))
        tensors, statistics = saved[: len(needed)], saved[len(needed) :]
        with streams.using(ctx.streams):  # the engine gives a node one stream, but this one spans devices
            if ctx.fused and not torch.is_grad_enabled():
                return None, None, *_fused_backward(tensors, statistics, grads, needed, ctx.route)
            return None, None, *_composite_backward(tensors, ctx.eps, grads, needed, ctx.route)


def _fused(tensors: Sequence[Any], eps: float, route: Route) -> tuple[list[Tensor], Sequence[Tensor]]:
    inputs, floor = list(map(_dense, tensors[::3])), eps or _LEAST_EPS
    means, invstds = _stacked([torch.batch_norm_stats(x, floor) for x in inputs], route)
    statistics = _pooled(inputs, means, invstds.pow(-2).sub_(floor).clamp_(min=0), eps, route)
    lanes = zip(inputs, tensors[1::3], tensors[2::3], statistics, strict=True)
    return [torch.batch_norm_elemt(x, _dense(w), _dense(b), own[0], own[1], eps) for x, w, b, own in lanes], statistics


def _fused_backward(
    tensors: Sequence[Any], statistics: Sequence[Tensor], grads: Sequence[Tensor], needed: Sequence[bool], route: Route
) -> list[Tensor | None]:
    lanes = [
        (_dense(grad), _dense(x), own[0], own[1], _dense(weight))
        for grad, x, weight, own in zip(grads, tensors[::3], tensors[1::3], statistics, strict=True)
    ]
    results: list[Tensor | None] = [None] * len(tensors)
    sums = []
    for i, lane in enumerate(lanes):
        wanted = any(needed[::3]), *needed[3 * i + 1 : 3 * i + 3]
        *own, results[3 * i + 1], results[3 * i + 2] = torch.batch_norm_backward_reduce(*lane, *wanted)
        sums.append(own)
    if any(needed[::3]):
        totals = _to_each(torch.stack(_stacked(sums, route)).sum(1), grads, route)
        count = sum(map(_count, grads))
        for i, (lane, total) in enumerate(zip(lanes, totals, strict=True)):
            counts = torch.full((1,), count, dtype=torch.int32, device=total.device)
            weight = None if lane[4] is None else lane[4].to(total.dtype)  # this kernel alone takes no 16-bit one
            results[3 * i] = torch.batch_norm_backward_elemt(*lane[:4], weight, total[0], total[1], counts)
    return [result if wanted else None for result, wanted in zip(results, needed, strict=True)]


def _composite(tensors: Sequence[Any], eps: float, route: Route) -> tuple[list[Tensor], Sequence[Tensor]]:
    """In ordinary ops, which run anywhere and can be differentiated again."""
    inputs = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors[::3]]
    moments = [
        torch.var_mean(x, [0, *range(2, x.ndim)], correction=0) if x.numel() else [x.new_zeros(x.shape[1])] * 2
        for x in inputs
    ]
    variances, means = _stacked(moments, route)
    statistics, outputs = _pooled(inputs, means, variances, eps, route), []
    for x, weight, bias, (mean, invstd, _) in zip(inputs, tensors[1::3], tensors[2::3], statistics, strict=True):
        shape = (-1, *[1] * (x.ndim - 2))
        output = (x - mean.view(shape)) * (invstd if weight is None else invstd * weight).view(shape)
        outputs.append((output if bias is None else output + bias.view(shape)).to(tensors[0].dtype))
    return outputs, statistics


def _composite_backward(
    tensors: Sequence[Any], eps: float, grads: Sequence[Tensor], needed: Sequence[bool], route: Route
) -> list[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        # Views, so that a tensor which two lanes share gets each one's gradient once, and its hooks stay silent.
        tensors = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        leaves = [tensor for tensor, wanted in zip(tensors, needed, strict=True) if wanted]
        pairs = [pair for pair in zip(_composite(tensors, eps, route)[0], grads, strict=True) if pair[0].requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        results = iter(torch.autograd.grad(outputs, leaves, seeds, create_graph=again))
    return [next(results) if wanted else None for wanted in needed]


def _pooled(inputs: Sequence[Tensor], means: Tensor, variances: Tensor, eps: float, route: Route) -> Sequence[Tensor]:
    """For each lane, the whole batch's mean, inverse standard deviation and unbiased variance, as three rows."""
    total = sum(map(_count, inputs))
    shares = torch.tensor([[_count(x) / total] for x in inputs], dtype=means.dtype, device="cpu")
    if means.is_cuda:
        shares = staging(Spec(shares.dtype, shares.shape, (1, 1))).copy_(shares).to(means.device, non_blocking=True)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return _to_each(torch.stack([mean, (variance + eps).rsqrt(), variance * (total / (total - 1))]), inputs, route)


def _stacked(pairs: Sequence[Sequence[Tensor]], route: Route) -> list[Tensor]:
    """From two vectors of each lane, two matrices on the first lane's device."""
    groups = [[vector.unsqueeze(0) for vector in group] for group in zip(*pairs, strict=True)]
    return gather_many(groups, [0, 0], pairs[0][0].device, route)


def _to_each(tensor: Tensor, lanes: Sequence[Tensor], route: Route) -> Sequence[Tensor]:
    return scatter_many([Cut(tensor, None)], [own.device for own in lanes], route)[0]


def _has_kernel(call: NormCall) -> bool:
    """The fused kernels trust their arguments' sizes, and find the type of the bias from the weight."""
    given = [tensor for tensor in (call.weight, call.bias) if tensor is not None]
    return all(t.numel() == call.input.shape[1] for t in given) and (call.weight is not None or call.bias is None)


def _count(input: Tensor) -> int:
    return input.numel() // input.shape[1]


def _dense(tensor: Any) -> Any:
    if tensor is None or tensor.is_contiguous(memory_format=_CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)):
        return tensor
    return tensor.contiguous()
