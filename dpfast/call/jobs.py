"""One call's work inside the lanes: the runner's, timed and measured."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from .. import plan
from ..inputs import Shard
from ..lanes import Job
from ..outputs import ShardOutput
from ..replicas import LaneWeights
from ..runners import EagerRunner
from .balance import Balance
from .record import Stopwatch, profiled


class LaneJobs:
    """One job and one stopwatch for each lane that runs."""

    def __init__(
        self, runner: EagerRunner, balance: Balance, weights: Sequence[LaneWeights], shards: Sequence[Shard]
    ) -> None:
        self.watches = [Stopwatch(own.lane) for own in weights]
        self.jobs = []
        for seat, (own, watch) in enumerate(zip(weights, self.watches, strict=True)):
            mine = [shard for shard in shards if shard.lane.index == own.lane.index]
            self.jobs.append(Job(own.lane, functools.partial(_run, runner, balance, own, mine, watch, seat)))


def _run(
    runner: EagerRunner, balance: Balance, weights: LaneWeights, shards: list[Shard], watch: Stopwatch, seat: int
) -> list[ShardOutput]:
    lane = weights.lane
    turn = contextlib.nullcontext() if runner.barrier else runner.task.guard.turn(seat)  # a barrier has its own turns
    with contextlib.ExitStack() as stack:
        if not (is_early := runner.begins_early(lane)):
            stack.enter_context(turn)
        if not seat:
            weights.arrivals.depart()
        with plan.inside(lane), profiled(f"dpfast lane {lane.index}"), balance.measuring(lane), watch:
            if is_early:
                try:
                    runner.begin(weights, shards)
                finally:
                    stack.enter_context(turn)  # the next lane may wait for its end
            return runner.run(weights, shards)
