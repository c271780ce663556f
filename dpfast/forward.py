"""One call's work inside the lanes: make the replica, and run the method on each shard."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch, plan, tree
from .balance import Balance, held_bytes
from .batchnorm import WholeBatchNorm
from .graphs import Graphs
from .inputs import Arguments, Shard, Way
from .lanes import Job, Meeting
from .links import Route
from .microbatch import MicroBatches
from .outputs import Result
from .replicas import LaneWeights, Layout, Replica
from .timing import Stopwatch


@dataclasses.dataclass
class Forward:
    layout: Layout
    method: str
    arguments: Arguments
    route: Route
    balance: Balance
    in_turn: bool
    recompute: bool = False
    meeting: Meeting | None = None
    graphs: Graphs | None = None
    replicas: dict[int, list[Replica]] = dataclasses.field(default_factory=dict)
    watches: list[Stopwatch] = dataclasses.field(default_factory=list)

    def jobs(self, weights: Sequence[LaneWeights], shards: Sequence[Shard]) -> list[Job]:
        jobs = []
        for seat, own in enumerate(weights):
            self.replicas[own.lane.index] = []
            self.watches.append(Stopwatch(own.lane))
            mine = [shard for shard in shards if shard.lane.index == own.lane.index]
            tensors = None
            if not own.lane.index and not self.graphs:  # these let go of the GIL, so do them before others want it
                self.watches[seat].start()
                tensors = own.tensors()
            jobs.append(Job(own.lane, functools.partial(self._run_lane, seat, own, tensors, mine)))
        return jobs

    def _run_lane(
        self, seat: int, weights: LaneWeights, tensors: list[Tensor] | None, shards: list[Shard]
    ) -> list[Result]:
        lane = weights.lane
        before = held_bytes(lane.device, "allocated") if self.balance.measures_memory else 0
        with plan.inside(lane), profiled(f"dpfast lane {lane.index}"), self.watches[seat]:
            results = self._replay(weights, shards[0]) or self._run_eagerly(
                seat, weights, tensors or weights.tensors(), shards
            )
        if self.balance.measures_memory:
            self.balance.observe_memory(lane, held_bytes(lane.device, "allocated") - before)
        return results

    def _run_eagerly(self, seat: int, weights: LaneWeights, tensors: list[Tensor], shards: list[Shard]) -> list[Result]:
        lane = weights.lane
        call = _Call(self.layout, self.method, self.arguments, self.in_turn, functools.cache(weights.storages))
        replicas = self.replicas[lane.index]
        if self.recompute:
            batches = MicroBatches(self.layout, tensors)
            return [batches.run(shard.lane, functools.partial(call.on_copies, shard, replicas)) for shard in shards]
        replicas.append(Replica(self.layout, tensors, lane, self.in_turn))
        pooling = self.meeting and WholeBatchNorm(self.meeting, seat, lane, self.layout, tensors, self.route)
        with pooling or contextlib.nullcontext():
            return [call.on(replicas[0], shards[0])]

    def _replay(self, weights: LaneWeights, shard: Shard) -> list[Result] | None:
        if self.graphs is None:
            return None
        args, kwargs, _ = self.arguments.build(shard.values)
        replay = self.graphs.find(self.layout, self.method, weights, args, kwargs)
        return None if replay is None else [Result(shard.lane, replay(), [], _shared(self.arguments, shard), frozenset)]


@dataclasses.dataclass(frozen=True)
class _Call:
    """What a run of the method needs. A micro-batch keeps it until backward, so it holds no output."""

    layout: Layout
    method: str
    arguments: Arguments
    in_turn: bool
    borrowed: Any

    def on(self, replica: Replica, shard: Shard) -> Result:
        args, kwargs, caches = self.arguments.build(shard.values)
        output, *caches = tree.opened([replica.call(self.method, args, kwargs), *caches], "The output").children
        return Result(shard.lane, output, caches, _shared(self.arguments, shard), self.borrowed)

    def on_copies(self, shard: Shard, replicas: list[Replica], tensors: list[Tensor], again: bool) -> Result:
        """Forward may write to its inputs, and must find them unchanged when it runs again."""
        copies = tree.build(tree.mapped(tree.opened(shard.values, "The input"), _cloned), ())
        replica = Replica(self.layout, tensors, shard.lane, self.in_turn)
        try:
            with plan.inside(shard.lane):
                return self.on(replica, Shard(shard.lane, copies))
        finally:
            replica.release() if again else replicas.append(replica)


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if _torch.is_profiling() else contextlib.nullcontext()


def _shared(arguments: Arguments, shard: Shard) -> set[int]:
    pairs = zip(arguments.leaves, shard.values, strict=True)
    return {id(value) for leaf, value in pairs if leaf.way in (Way.WHOLE, Way.HOST_WHOLE)}


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
