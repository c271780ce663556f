"""Which runner serves a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from ..findings import FindingLog
from ..lanes import Modes
from ..options import Options
from . import following
from .batchnorm import BatchNormRunner
from .eager import EagerRunner, Task
from .graphs import Graphs
from .microbatch import MicroBatchRunner


class Runners:
    """Makes each call's runner, and keeps what runners need between calls."""

    def __init__(self, options: Options, findings: FindingLog) -> None:
        self._learnt: set[Hashable] = set()  # what micro-batches have learnt of forward's random draws
        self.graphs = Graphs(findings) if options.graphs else None

    def choose(self, task: Task, modes: Modes, options: Options) -> EagerRunner:
        if self.graphs:
            runner = self.graphs.runner(task, modes)
            task.guard.arm()
            return runner
        if options.sync_batchnorm and len(task.plan.lanes) > 1:
            # No lane can end before the others have begun, so the first is ahead only by taking turns.
            task = dataclasses.replace(task, in_turn=task.guard.can_undo, meets=True)
            return BatchNormRunner(task, modes)
        if options.micro_batch:
            return MicroBatchRunner(task, modes, self._learnt)
        eager = EagerRunner(task, modes)
        eager.obstacle = following.obstacle(task, eager, options.balance)
        return following.FollowingRunner(task, modes) if eager.obstacle is None else eager
