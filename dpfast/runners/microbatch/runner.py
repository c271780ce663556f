"""Runs a lane's shards one after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from ... import _torch, plan, tree
from ...inputs import Shard
from ...lanes import Modes
from ...outputs import ShardOutput
from ...replicas import Replica
from ...watch import Journal, Unproven
from ...weights import LaneWeights
from ..eager import EagerRunner, Task
from .draws import Draws
from .past import Past
from .run import MicroBatch
from .tensors import LaneTensors


class MicroBatchRunner(EagerRunner):
    """Gives each shard a replica of its own. `habits` has the modes of earlier calls, and what `Draws` learnt."""

    def __init__(self, task: Task, modes: Modes, habits: set[Hashable]) -> None:
        super().__init__(task, modes)
        self._habits = habits
        self._past = Past(task) if modes.grad else None
        self._mode = task.method, task.snapshot.root.training
        self._has_rnn = bool(task.snapshot.special) or any(isinstance(m, nn.RNNBase) for m in task.snapshot.modules)

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        weights.arrivals.wait_all()
        task, device, tensors = self.task, weights.lane.device, weights.tensors()
        kept, borrowed = self.replicas[weights.lane.index], functools.cache(weights.storages)
        forward = functools.partial(_run_on_copies, task, self.in_turn, kept, borrowed)
        written, journal, outputs = self._written(), Journal(), []
        own = LaneTensors(task.snapshot, tensors, written) if self._past else None
        for shard in shards:
            journal.undo()  # one device would write once, so each shard starts from the same values
            journal.save((tensors[index] for index in written if shard is not shards[-1]), on_host=False)
            if self._past and own:
                draws = Draws(device, task.generators, self._habits, self._mode not in self._habits, self._has_rnn)
                outputs.append(MicroBatch(functools.partial(forward, shard), device, own, draws, self._past).run())
            else:
                outputs.append(forward(shard, tensors, True))
            if shard is shards[0] and task.guard.has_watched and not set(self._written()) <= set(written):
                raise Unproven(watch=False, is_proven=True)  # the old values have not been kept
        if own:
            own.close()
        return outputs

    def finish(self) -> None:
        if self._past:
            self._past.close()
            self._habits.add(self._mode)

    def _written(self) -> list[int]:
        """The positions of the tensors that forward is known to write. BatchNorm's are meant to move for each shard."""
        snapshot, guard = self.task.snapshot, self.task.guard
        if guard.is_exempt or guard.proof is None or not (ids := guard.proof.written | guard.proof.rebound):
            return []
        norms = (module for module in snapshot.modules if isinstance(module, _torch.BatchNorm))
        ids -= {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
        return [index for index, tensor in enumerate(snapshot.tensors) if id(tensor) in ids]


def _run_on_copies(
    task: Task,
    in_turn: bool,
    kept: list[Replica],
    borrowed: Callable[[], set[int]],
    shard: Shard,
    tensors: list[Tensor],
    is_first_run: bool,
) -> ShardOutput:
    """Forward may write to its inputs, and must find them unchanged when it runs again."""
    copies = tree.map_leaves(shard.values, _cloned, "The input")
    replica = Replica(task.snapshot, tensors, shard.lane, in_turn)
    try:
        with plan.inside(shard.lane):
            return task.run_on(replica, Shard(shard.lane, copies), borrowed)
    finally:
        kept.append(replica) if is_first_run else replica.release()


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
