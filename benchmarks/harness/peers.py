"""The ways to run a workload that are compared. All of them use one training loop."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dpfast
from benchmarks.harness.workloads import Workload

ONE_DEVICE, SHARDS, THEIRS, DDP = "one device", "shard by shard", "nn.DataParallel", "DDP"
OURS, GRAPHS, SHARDED = "dpfast", "dpfast, graphs=True", "dpfast, ShardedOptimizer"
_SAMPLED = 4096  # entries of each gradient that are compared


class Outcome(NamedTuple):
    """What peers must agree on, on the CPU. In inference, `gradients` is empty."""

    losses: Tensor  # of each row, token or pixel
    gradients: Tensor


class Peer:
    """Its own copy of the model and the batch, both on `device`, as a usual training script has them."""

    def __init__(self, workload: Workload, device: torch.device, wrap: Callable[[nn.Module], nn.Module]) -> None:
        self.workload = workload
        self.x, self.y = workload.x.to(device), workload.y.to(device)
        self.module = copy.deepcopy(workload.model).to(device)
        self.model = wrap(self.module)
        self.trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        self.optimizer = workload.optimizer(self.trained, lr=workload.learning_rate)

    def scores(self) -> Tensor:
        return self.workload.scores(self.model(self.x))

    def loss(self) -> Tensor:
        first, *others = (self.workload.criterion(self.scores(), self.y) for _ in range(self.workload.calls))
        return sum(others, first)

    def step(self) -> Tensor:
        """A training step: zero_grad, forward, loss, backward and the optimizer's step."""
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def predict(self) -> Tensor:
        """An inference call. It ends with plain predictions on the first device, wherever the scores were."""
        predictions = self.scores().argmax(1)
        return predictions.full() if isinstance(predictions, dpfast.ShardedTensor) else predictions

    def work(self, training: bool) -> Callable[[], Tensor]:
        self.model.train(training)
        return self.step if training else self.predict

    def rewind(self) -> None:
        """Go back to the workload's weights and buffers."""
        self.module.load_state_dict(self.workload.model.state_dict())

    def outcome(self, training: bool) -> Outcome:
        """One call from the workload's own weights. After some steps, this also catches stale replicas and graphs."""
        self.rewind()
        self.model.train(training)
        self.optimizer.zero_grad()
        with torch.set_grad_enabled(training):
            losses = F.cross_entropy(self.scores(), self.y, reduction="none")
        gradients = torch.empty(0)
        if training:
            losses.mean().backward()
            whole = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.trained]
            gradients = torch.cat([grad.flatten()[:: -(-grad.numel() // _SAMPLED)] for grad in whole])
        return Outcome(losses.detach().cpu().flatten(), gradients.cpu())


class _ShardByShard(Peer):
    """The reference: the bare model on each shard in turn. BatchNorm keeps the first shard's running statistics."""

    def __init__(self, workload: Workload, lanes: Sequence[torch.device]) -> None:
        super().__init__(workload, lanes[0], _bare)
        self._shards = self.x.chunk(len(lanes))

    def scores(self) -> Tensor:
        outputs = [self.module(self._shards[0])]
        for shard in self._shards[1:]:
            scratch = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
            outputs.append(torch.func.functional_call(self.module, scratch, (shard,)))
        return torch.cat([self.workload.scores(output) for output in outputs])


def make(name: str, workload: Workload, lanes: Sequence[torch.device]) -> Peer:
    if name == SHARDS:
        return _ShardByShard(workload, lanes)
    if name == SHARDED:
        sharded = functools.partial(dpfast.ShardedOptimizer, optimizer_class=workload.optimizer, devices=lanes)
        return make(OURS, dataclasses.replace(workload, optimizer=sharded), lanes)
    if name == OURS and lanes[0].type == "cuda" and hasattr(dpfast, "follow"):  # overhead.py runs a version without
        dpfast.follow.binary.lack(wait=True)  # or followers would begin in the middle of the timing
    wrappers: dict[str, Callable[[nn.Module], nn.Module]] = {
        ONE_DEVICE: _bare,
        THEIRS: lambda module: nn.DataParallel(module, lanes),
        OURS: lambda module: dpfast.FastDataParallel(module, lanes),
        GRAPHS: lambda module: dpfast.FastDataParallel(module, lanes, graphs=True),
    }
    return Peer(workload, lanes[0], wrappers[name])


def detours(model: nn.Module, runs_once: bool = False) -> list[str]:
    """How dpfast's calls left the way that a figure is meant to show: replicas, or one run beside the shards."""
    if not isinstance(model, dpfast.FastDataParallel):
        return []
    report = model.report()
    if not runs_once:
        return [f"{count} of {report.calls} calls ran once, since {why}" for why, count in report.ran_once.items()]
    on_replicas = report.calls - sum(report.ran_once.values())
    alone = [finding.seen for finding in report.findings if " alone, since " in finding.seen]
    return [f"{on_replicas} of {report.calls} calls ran on replicas"] if on_replicas else alone


def shard(workload: Workload, index: int, count: int) -> Workload:
    return dataclasses.replace(workload, x=workload.x.chunk(count)[index], y=workload.y.chunk(count)[index])


def bare_copies(workload: Workload, lanes: Sequence[torch.device]) -> list[Peer]:
    """One unwrapped model on each lane, with its shard there already. They exchange nothing."""
    return [Peer(shard(workload, index, len(lanes)), device, _bare) for index, device in enumerate(lanes)]


def difference(outcome: Outcome, reference: Outcome) -> float:
    """The larger relative L2 error, of the losses or the gradients. Infinite if a shape differs or a value is NaN."""
    errors = []
    for ours, right in zip(outcome, reference, strict=True):
        if ours.shape != right.shape:
            return math.inf
        if right.numel():
            # Over the spread, not the size: a model with random weights gives every row nearly the same loss.
            errors.append(float((ours - right).norm() / (right - right.mean()).norm()))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _bare(module: nn.Module) -> nn.Module:
    return module
