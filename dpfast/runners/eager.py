"""Runs the method on a replica, op by op. The other runners build on this one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from .. import forks, tree
from ..inputs import Arguments, Delivery, Shard
from ..lanes import LaneBarrier, Modes
from ..lanes.randomness import is_generator
from ..links import Route
from ..outputs import ShardOutput
from ..plan import Lane, Plan, active_lane
from ..replicas import ModuleSnapshot, Replica
from ..watch import Guard
from ..weights import LaneWeights


@dataclasses.dataclass(frozen=True)
class Task:
    """What a call asks of its lanes. A micro-batch keeps it until backward, so it holds no output."""

    snapshot: ModuleSnapshot
    method: str
    arguments: Arguments
    plan: Plan
    route: Route
    guard: Guard
    in_turn: bool = False  # each lane must run after the one before it, between its meetings too
    meets: bool = False

    def run_on(self, replica: Replica, shard: Shard, borrowed: Callable[[], Collection[int]]) -> ShardOutput:
        output, *caches = self.guard.run(replica, shard, self.arguments, self.method, self.meets)
        if self.snapshot.compiled and sum(other.device == shard.lane.device for other in self.plan.shards) > 1:
            # With mode="reduce-overhead", the next shard on this device would overwrite the output.
            given = set(map(id, shard.values))
            output = tree.mapped(output, lambda x: x.clone() if isinstance(x, Tensor) and id(x) not in given else x)
        return ShardOutput(shard.lane, output, caches, self.shared_ids(shard), borrowed)

    @forks.cached_property
    def generators(self) -> list[Any]:
        """The random generators among the arguments and the module's attributes, which all lanes share."""
        given = (value for _, value in (*self.arguments.opened, *self.arguments.passed))
        return [*filter(is_generator, given), *self.snapshot.binder.generators]

    def shared_ids(self, shard: Shard) -> set[int]:
        """Of the arguments that every lane got whole."""
        pairs = zip(self.arguments.leaves, shard.values, strict=True)
        return {id(value) for leaf, value in pairs if leaf.delivery in (Delivery.WHOLE, Delivery.HOST_WHOLE)}


class EagerRunner:
    """Serves one call. `run` is called once for each lane, on that lane's thread."""

    barrier: LaneBarrier | None = None
    has_followed = False
    opens_arrivals = True  # every lane may run the user's Python
    obstacle: str | None = None  # to following

    def __init__(self, task: Task, modes: Modes) -> None:
        self.task = task
        self.replicas: dict[int, list[Replica]] = {lane.index: [] for lane in task.plan.lanes}
        # Hooks pass values through objects that all lanes share, and dynamo is not thread-safe.
        self.in_turn = task.in_turn or modes.observed or task.snapshot.has_forward_hooks or task.snapshot.compiled
        self.in_turn |= bool(task.generators)  # so that their seeds repeat a run
        self.in_turn |= active_lane() is not None  # called from another wrapper's lane, which may hold a turn

    def serving(self, weights: Sequence[LaneWeights]) -> contextlib.AbstractContextManager[None]:
        """Around the lanes, on the caller's thread."""
        return contextlib.nullcontext()

    def follower(self, weights: LaneWeights, shard: Shard) -> Callable[[], bool] | None:
        """What a lane may try before its turn, in none of the caller's modes. After True, it need not `run`."""
        return None

    def followed(self, lane: Lane) -> list[ShardOutput]:
        """Once all have ended: the output of a lane that did not `run`."""
        raise NotImplementedError

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        return [self.task.run_on(self.replicate(weights), shards[0], weights.storages)]

    def replicate(self, weights: LaneWeights, tensors: list[Tensor] | None = None) -> Replica:
        arrivals = weights.arrivals if weights.arrivals.pending else None
        replica = Replica(self.task.snapshot, tensors or weights.tensors(), weights.lane, self.in_turn, arrivals)
        self.replicas[weights.lane.index].append(replica)
        weights.arrivals.broadcast.start()
        return replica

    def finish(self) -> None:
        """Called once every lane has run, and its writes have reached the user's module."""
