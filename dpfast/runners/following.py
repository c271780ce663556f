"""The first lane runs forward's Python, and the others follow its ops. A lane that cannot runs the Python itself.

That is always safe: the watch has shown that forward treats each row alone, and what a follower has written or drawn is
put back first. A path of ops is trusted only after a follower has matched a Python lane on it, bit for bit.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, forks, kernels, tree
from ..follow import Ending, Tape, binary
from ..inputs import Delivery, Shard
from ..lanes import Modes
from ..lanes.barrier import Abandoned
from ..outputs import ShardOutput
from ..plan import Lane
from ..thresholds import UNDONE_BYTES
from ..watch.guard import Level
from ..watch.proof import Proof
from ..weights import LaneWeights
from .eager import EagerRunner, Task

_DELIVERIES = frozenset({Delivery.CUT, Delivery.CHUNK, Delivery.WHOLE, Delivery.PER_LANE, Delivery.DEVICE})
_MISSES, _REST = 3, 64  # after so many calls in a row that no lane has followed, so many do not try
_MOST_PATHS = 64


def obstacle(task: Task, runner: EagerRunner, balance: Any) -> str | None:
    """Why this call has no followers, or None if it can have some. Without a reason to give, it is empty."""
    proof, guard, (first, *others) = task.guard.proof, task.guard, task.plan.lanes
    if not others or first.device.type != "cuda":
        return ""
    if proof is None or guard.is_exempt:
        return "forward was written for replicas"
    if guard.level is Level.WATCH or guard.level is Level.STATE or not proof.watches:
        return ""
    if proof.needs_python:
        return proof.needs_python
    if runner.in_turn or task.snapshot.special or torch.is_anomaly_enabled():
        return "hooks, modes or compiled code see each lane's ops"
    if balance == "speed":
        return 'balance="speed" times each lane by itself'
    if any(leaf.delivery not in _DELIVERIES for leaf in task.arguments.leaves):
        return "an argument is cut on the host"
    if all(lane.size != first.size for lane in others):
        return "the shards are unequal"
    if proof.rest:
        proof.rest -= 1
        return "the lanes differ in what forward reads from their tensors"
    return binary.lack()


@dataclasses.dataclass
class _Followed:
    """What one lane has got by following."""

    tensors: list[Tensor]  # its weights
    outcome: Ending = Ending.UNFINISHED
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    hashes: Tensor | None = None  # in place of the outputs, if they are to be compared with Python's


class FollowingRunner(EagerRunner):
    """`has_followed` says whether any lane has done without Python."""

    def __init__(self, task: Task, modes: Modes) -> None:
        super().__init__(task, modes)
        assert task.guard.proof is not None
        self._proof: Proof = task.guard.proof
        self._tape, self._leader = Tape(), task.plan.lanes[0]
        tensors = task.snapshot.tensors
        self._written = [at for at, own in enumerate(tensors) if id(own) in self._proof.written]
        if sum(tensors[at].nbytes for at in self._written) > UNDONE_BYTES:
            self._proof.needs_python = "forward writes to large tensors of the module"
        seats = [lane.index for lane in task.plan.lanes[1:] if lane.size == self._leader.size]
        self._followers = [] if self._proof.needs_python else seats if self._proof.paths else seats[:1]
        self._trusted = list(self._proof.paths)
        self._followed: dict[int, _Followed] = {}
        self._led: list[Any] = []  # the first lane's output and caches
        self._path = 0
        self._is_led = forks.event()
        self._is_tried = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        try:
            self._tape.open()
            yield
        finally:
            self._tape.drop()
            self._is_led.set()

    def begins_early(self, lane: Lane) -> bool:
        return lane.index in self._followers

    def begin(self, weights: LaneWeights, shards: Sequence[Shard]) -> None:
        lane, arrivals = weights.lane, weights.arrivals
        followed = self._followed[lane.index] = _Followed(weights.tensors())
        arrivals.depart()
        generator = torch.cuda.default_generators[lane.device.index].graphsafe_get_state()
        offset, given = generator.get_offset(), _given(followed.tensors, shards[0])
        followed.outcome, outputs = self._tape.follow(
            given, lane.device, arrivals.slots, arrivals.handles(), self._written, self._trusted
        )
        if followed.outcome is Ending.TRUSTED:
            followed.outputs = outputs
            return
        generator.set_offset(offset)
        if followed.outcome is Ending.UNTRIED:
            followed.hashes = _hashes(outputs)

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        task, (shard,) = self.task, shards
        if weights.lane == self._leader:
            return [self._lead(weights, shard)]
        followed = self._followed.pop(weights.lane.index, None)
        if followed is not None and followed.outcome is Ending.UNFINISHED and self._is_led.wait() and not self._led:
            raise Abandoned  # the first lane has failed
        if followed is not None and followed.outcome is Ending.TRUSTED:
            self.has_followed = True
            output, *caches = self._twin(followed.outputs, shard)
            return [ShardOutput(shard.lane, output, caches, task.shared_ids(shard), weights.storages)]
        replica = self.replicate(weights, None if followed is None else followed.tensors)
        result = task.run_on(replica, shard, weights.storages)
        if followed is not None and followed.outcome is Ending.UNTRIED:
            self._judge(followed.hashes, _hashes(_on_gpu([result.output, *result.caches])))
        return [result]

    def finish(self) -> None:
        proof = self._proof
        proof.misses = 0 if self.has_followed or self._is_tried else proof.misses + 1
        if proof.misses >= _MISSES:
            proof.rest = _REST

    def _lead(self, weights: LaneWeights, shard: Shard) -> ShardOutput:
        replica = self.replicate(weights)
        try:
            self.task.guard.on_start = lambda: self._tape.lead(_given(replica.tensors, shard), shard.lane.device)
            result = self.task.run_on(replica, shard, weights.storages)
            self._led = [result.output, *result.caches]
            if any(type(leaf) not in (Tensor, torch.nn.Parameter) for leaf in _on_gpu(self._led)):
                self._proof.needs_python = "forward returns a subclass of Tensor"
            else:
                self._path, fault = self._tape.finish(_on_gpu(self._led))
                self._proof.needs_python = self._proof.needs_python or fault
        finally:
            self._tape.close()
            self.task.guard.on_start = None
            self._is_led.set()
        return result

    def _twin(self, outputs: list[Tensor], shard: Shard) -> list[Any]:
        """The first lane's output, with this lane's tensors and device."""
        own = dict(zip(map(id, _on_gpu(self._led)), outputs, strict=True))

        def leaf(value: Any) -> Any:
            is_device = type(value) is torch.device and value == self._leader.device
            return shard.lane.device if is_device else own.get(id(value), value)

        done: dict[int, Any] = {}
        return [tree.mapped(member, leaf, done) for member in self._led]

    def _judge(self, followed: Tensor | None, wanted: Tensor | None) -> None:
        """The host waits."""
        self._is_tried = self._is_led.wait()
        if followed is None or wanted is None or not torch.equal(followed, wanted):
            self._proof.needs_python = "a follower did not match Python bit for bit"
        elif len(self._proof.paths) < _MOST_PATHS:
            self._proof.paths.add(self._path)
        else:
            self._proof.needs_python = "forward keeps taking new paths"


def _given(weights: Sequence[Tensor], shard: Shard) -> list[Tensor]:
    return [*weights, *(value for value in shard.values if isinstance(value, Tensor))]


def _on_gpu(opened: Sequence[Any]) -> list[Any]:
    """The leaves that differ from lane to lane. A packed sequence is no tensor, and so is refused as a subclass."""
    seen: set[tree.Node] = set()
    leaves = (leaf for member in opened for _, leaf in tree.leaves(member, tree.Path(""), seen))
    return [leaf for leaf in leaves if getattr(leaf, "is_cuda", False) is True]


def _hashes(tensors: Sequence[Any]) -> Tensor | None:
    """None if they cannot be compared."""
    if not all(isinstance(own, Tensor) and _torch.is_strided(own) for own in tensors):
        return None
    plain = (own.detach().resolve_conj().resolve_neg() for own in tensors)
    return kernels.fingerprint([own if _torch.is_dense(own) else own.contiguous() for own in plain])
