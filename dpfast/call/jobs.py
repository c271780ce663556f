"""One call's work inside the lanes: the runner's, timed and measured."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from .. import forks, plan
from ..inputs import Shard
from ..lanes import Job
from ..outputs import ShardOutput
from ..replicas import LaneWeights
from ..runners import EagerRunner
from .balance import Balance
from .record import Stopwatch, profiled

_PATIENCE = 0.5  # seconds


class LaneJobs:
    """One job and one stopwatch for each lane that runs."""

    def __init__(
        self, runner: EagerRunner, balance: Balance, weights: Sequence[LaneWeights], shards: Sequence[Shard]
    ) -> None:
        self.watches = [Stopwatch(own.lane) for own in weights]
        self.jobs = []
        relay = _Relay(len(weights)) if runner.task.orderly and runner.barrier is None else None
        for seat, (own, watch) in enumerate(zip(weights, self.watches, strict=True)):
            mine = [shard for shard in shards if shard.lane.index == own.lane.index]
            run = functools.partial(_run, runner, balance, own, mine, watch, not seat)
            self.jobs.append(Job(own.lane, functools.partial(relay.run, seat, run) if relay else run))


class _Relay:
    """Starts each lane when the one before it has ended, or after a while: the model may make its lanes meet."""

    def __init__(self, seats: int) -> None:
        self._ended = [forks.event() for _ in range(seats)]
        self._deadline = time.monotonic() + _PATIENCE

    def run(self, seat: int, run: functools.partial[list[ShardOutput]]) -> list[ShardOutput]:
        try:
            if seat:
                self._ended[seat - 1].wait(self._deadline - time.monotonic())
            return run()
        finally:
            self._ended[seat].set()


def _run(
    runner: EagerRunner, balance: Balance, weights: LaneWeights, shards: list[Shard], watch: Stopwatch, is_first: bool
) -> list[ShardOutput]:
    lane = weights.lane
    if is_first:
        weights.arrivals.depart()
    with plan.inside(lane), profiled(f"dpfast lane {lane.index}"), balance.measuring(lane), watch:
        results = runner.run(weights, shards)
    for replica in runner.replicas[lane.index]:
        replica.pass_on_constants()
    return results
