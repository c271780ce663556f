"""`sync_batchnorm=True`: batch normalisation over the rows of all lanes.

A torch function mode finds each call of it, and the lanes meet there. The arithmetic is one autograd node with an
output for each lane. The engine runs that when all their gradients have come, so the lanes need not meet in backward.
Like torch's own batch norm, it saves only its inputs and their statistics.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..inputs import Shard
from ..lanes import LaneBarrier, Modes, turn_groups
from ..links import Route, streams
from ..links.flat_layout import Spec, staging
from ..links.transfer import Split, gather_many, materialized, scatter_many
from ..outputs import ShardOutput
from ..plan import Lane, active_lane
from ..replicas import ModuleSnapshot
from ..weights import LaneWeights
from .eager import EagerRunner, Task

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_EPS = 1e-30  # torch's kernel answers 0, not infinity, for a constant channel with no eps


class _NormCall(NamedTuple):
    """One lane's arguments to `batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float


class _Offer(NamedTuple):
    """What a lane brings to a meeting."""

    lane: Lane
    layer: int | None  # the place of its running mean, weight or bias among the snapshot's tensors
    call: _NormCall


class BatchNormRunner(EagerRunner):
    """Runs each lane with its `batch_norm` calls taken over, and the barrier at which they meet."""

    barrier: LaneBarrier

    def __init__(self, task: Task, modes: Modes) -> None:
        super().__init__(task, modes)
        _refuse_scripted(task.snapshot)
        self.barrier = LaneBarrier(turn_groups(task.plan.lanes, self.in_turn))

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        replica = self.replicate(weights)
        with _BatchNormMode(self.task, self.barrier, weights.lane, replica.tensors):
            return [self.task.run_on(replica, shards[0], weights.storages)]


def _refuse_scripted(snapshot: ModuleSnapshot) -> None:
    for index in snapshot.special:
        if "BatchNorm" in getattr(snapshot.modules[index], "original_name", "") and snapshot.modules[index].training:
            name = snapshot.attribute(index, "forward")
            raise TypeError(f"sync_batchnorm cannot reach {name}, which is TorchScript. Wrap the unscripted module.")


class _BatchNormMode(TorchFunctionMode):
    """Takes over `batch_norm` in one lane, which covers subclasses and functional calls as well as the layers."""

    def __init__(self, task: Task, barrier: LaneBarrier, lane: Lane, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._meet = functools.partial(
            barrier.meet, task.plan.lanes.index(lane), combine=functools.partial(_pool, task)
        )
        self._lane, self._tensors, self._stream = lane, tensors, streams.of(lane.device)
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._training = torch.is_grad_enabled()
        self._pooled: list[Any] = []  # the autograd nodes of this lane's norms so far

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self._batch_norm(*args, **(kwargs or {}))
        if func is torch.batch_norm and len(args) == 9:
            return self._batch_norm(args[0], *args[3:5], *args[1:3], *args[5:8])
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            with contextlib.ExitStack() as stack:
                for node in self._pooled:
                    stack.enter_context(node.register_prehook(_refuse_inner_backward))
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    @_torch.never_compiled
    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        layer = next((self._places[id(t)] for t in (running_mean, weight, bias) if id(t) in self._places), None)
        # Outside any lane, a part of the module is running on the whole batch already.
        if training and active_lane() is not None and not (layer is None and self._is_weight(input)):
            self._refuse_checkpoint()
            call = _NormCall(input, running_mean, running_var, weight, bias, momentum, eps)
            if (output := self._together(_Offer(self._lane, layer, call))) is not None:
                return output
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    def _together(self, offer: _Offer) -> Tensor | None:
        own = streams.of(self._lane.device)  # forward may have chosen another stream than the call's
        streams.follow(self._stream, own)
        with streams.using([self._stream]):
            output: Tensor | None = self._meet(offer)
        streams.follow(own, self._stream)
        if output is not None and own != self._stream:
            streams.lend(output, own)
        if output is not None and output.grad_fn is not None:
            self._pooled.append(output.grad_fn)
        return output

    def _is_weight(self, input: Tensor) -> bool:
        """Weight standardisation is often written as a batch norm, and is the same in all lanes."""
        strided = (tensor for tensor in self._tensors if tensor.layout is torch.strided)
        return len(input) == 1 and input.data_ptr() in map(Tensor.data_ptr, strided)

    def _refuse_checkpoint(self) -> None:
        if self._training and _torch.is_checkpointing():
            raise RuntimeError(
                "sync_batchnorm cannot serve a BatchNorm inside a checkpoint: it is recomputed in backward, where "
                "lanes do not meet. Move the layer out of the checkpoint, or checkpoint the whole wrapper."
            )


def _refuse_inner_backward(_: Any) -> None:
    raise RuntimeError(
        "forward differentiates through a BatchNorm, and under sync_batchnorm one lane's backward would miss the "
        "other lanes' terms. Call autograd.grad on the wrapper's output instead, or put that layer in eval mode."
    )


def _pool(task: Task, offers: list[Any]) -> Sequence[Tensor | None]:
    """Each lane's output, or None for each if the call does not mix rows. All lanes' running statistics move."""
    present = [offer for offer in offers if isinstance(offer, _Offer)]
    if len(present) == len(offers) and _is_per_sample(task.snapshot, present):
        return [None] * len(offers)
    if len(present) < len(offers) or len({(offer.layer, offer.call.input.shape[1]) for offer in present}) > 1:
        places = [
            f"lane {offer.lane.index} is at "
            + ("a layer" if offer.layer is None else task.snapshot.name_of(task.snapshot.tensors[offer.layer]))
            for offer in present
        ]
        raise RuntimeError(
            f"sync_batchnorm needs every lane to run the same BatchNorm layers in order, but {', '.join(places)}"
            f"{', and the others have skipped it' if len(present) < len(offers) else ''}. "
            "Take the same branch in all lanes, or put that layer in eval mode."
        )
    calls = [offer.call for offer in offers]
    total = sum(_count(call.input) for call in calls)
    if total < 2:
        raise ValueError(f"Expected more than 1 value per channel when training, but the whole batch has {total}.")
    return _Pooled.apply(calls, task.route, *(t for call in calls for t in (call.input, call.weight, call.bias)))


def _is_per_sample(snapshot: ModuleSnapshot, offers: list[_Offer]) -> bool:
    """Whether the rows are folded into the channels, as AdaIN does. Such a call uses no layer's own tensors."""
    for lane, layer, call in offers:
        folded = len(call.input) == 1 and call.input.is_contiguous() and call.input.shape[1] % max(lane.size, 1) == 0
        if layer is not None or not folded:
            return False
    bare = (m for m in snapshot.modules if isinstance(m, _LAYERS) and not m.affine and not m.track_running_stats)
    if any(all(offer.call.input.shape[1] == module.num_features for offer in offers) for module in bare):
        return False
    if all(offer.lane.size < 2 for offer in offers):
        raise RuntimeError(
            "With one row in each lane, sync_batchnorm cannot tell whether a call of batch_norm that uses no layer's "
            "tensors is meant for the batch or for each sample. Use nn.BatchNorm for the first and F.instance_norm "
            "for the second, or give a lane two rows."
        )
    return True


class _Pooled(torch.autograd.Function):
    """Takes an input, a weight and a bias for each lane. Torch's fused kernels serve first derivatives on GPUs."""

    @staticmethod
    def forward(ctx: Any, calls: Sequence[_NormCall], route: Route, *tensors: Any) -> Any:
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
    return scatter_many([Split(tensor, None)], [own.device for own in lanes], route)[0]


def _has_kernel(call: _NormCall) -> bool:
    """The fused kernels trust their arguments' sizes, and find the type of the bias from the weight."""
    given = [tensor for tensor in (call.weight, call.bias) if tensor is not None]
    return all(t.numel() == call.input.shape[1] for t in given) and (call.weight is not None or call.bias is None)


def _count(input: Tensor) -> int:
    return input.numel() // input.shape[1]


def _dense(tensor: Any) -> Any:
    if tensor is None or tensor.is_contiguous(memory_format=_CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)):
        return tensor
    return tensor.contiguous()
