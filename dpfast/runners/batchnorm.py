"""Batch normalisation over the rows of all lanes: finds each call of it, and has the lanes meet there."""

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
from ..links import streams
from ..outputs import ShardOutput
from ..plan import Lane, active_lane
from ..replicas import ModuleSnapshot
from ..weights import LaneWeights
from .eager import EagerRunner, Task
from .pooling import NormCall, normalise

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _Offer(NamedTuple):
    """What a lane brings to a meeting."""

    lane: Lane
    layer: int | None  # the place of its running mean, weight or bias among the snapshot's tensors
    call: NormCall


class BatchNormRunner(EagerRunner):
    """Runs each lane with its `batch_norm` calls taken over, and the barrier at which they meet."""

    barrier: LaneBarrier

    def __init__(self, task: Task, modes: Modes) -> None:
        super().__init__(task, modes)
        _refuse_scripted(task.snapshot)
        self.barrier = LaneBarrier(turn_groups(task.plan.lanes, self.in_turn))

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        replica = self.replicate(weights)
        with WholeBatchNorm(self.task, self.barrier, weights.lane, replica.tensors):
            return [self.task.run_on(replica, shards[0], weights.storages)]


def _refuse_scripted(snapshot: ModuleSnapshot) -> None:
    for index in snapshot.special:
        if "BatchNorm" in getattr(snapshot.modules[index], "original_name", "") and snapshot.modules[index].training:
            name = snapshot.attribute(index, "forward")
            raise TypeError(f"sync_batchnorm cannot reach {name}, which is TorchScript. Wrap the unscripted module.")


class WholeBatchNorm(TorchFunctionMode):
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
            call = NormCall(input, running_mean, running_var, weight, bias, momentum, eps)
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
    """Each lane's output, or None for each if the call does not mix rows."""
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
    return normalise([offer.call for offer in offers], task.route)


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
