"""The first lane runs forward's Python, and the others follow its ops. A lane that cannot runs the Python itself.

That is always safe: the watch has shown that forward treats each row alone, and what a follower has written or drawn is
put back first. A path of ops is trusted only after a follower has matched a Python lane on it, bit for bit.

A follower needs no replica. Once forward is known to leave no write, the first lane too runs on the user's module. It
may still change that for a while, as `functional_call` does, so no other lane makes a replica until it has ended.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, forks, kernels, tree
from ..follow import Ending, Seat, Tape, binary
from ..inputs import Delivery, Shard
from ..lanes import Modes
from ..lanes.barrier import Abandoned
from ..outputs import ShardOutput
from ..plan import Lane
from ..replicas import Original, Replica
from ..thresholds import UNDONE_BYTES
from ..watch.guard import Level
from ..watch.proof import Proof
from ..watch.stop import Unproven
from ..weights import LaneWeights
from ..weights.broadcast import PendingBroadcast
from ..weights.buckets import owns_weights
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


class FollowingRunner(EagerRunner):
    """`has_followed` says whether any lane has done without Python."""

    opens_arrivals = False

    def __init__(self, task: Task, modes: Modes) -> None:
        super().__init__(task, modes)
        assert task.guard.proof is not None
        self._proof: Proof = task.guard.proof
        self._tape, self._leader = Tape(), task.plan.lanes[0]
        self._written = self._proof.written_places
        if self._proof.written_bytes > UNDONE_BYTES:
            self._proof.needs_python = "forward writes to large tensors of the module"
        seats = [lane.index for lane in task.plan.lanes[1:] if lane.size == self._leader.size]
        self._followers = [] if self._proof.needs_python else seats if self._proof.paths else seats[:1]
        self._given: dict[int, tuple[LaneWeights, Shard]] = {}  # to each follower
        self._ended: dict[int, tuple[int, list[Tensor]]] = {}  # its `Ending`, and its outputs
        self._led: list[Any] = []  # the first lane's output and caches
        self._leaves: list[Any] = []  # and those of their leaves that are on its GPU
        self._path = 0
        self._is_led = forks.event()
        self._is_tried = False

    @contextlib.contextmanager
    def serving(self, weights: Sequence[LaneWeights]) -> Iterator[None]:
        gradients = weights[0].gradients
        try:
            self._tape.open(self._written, list(self._proof.paths), gradients.inboxes, gradients.tokens)
            yield
        finally:
            self._tape.drop()
            self._is_led.set()

    def follower(self, weights: LaneWeights, shard: Shard) -> Callable[[], bool] | None:
        lane, arrivals = weights.lane, weights.arrivals
        if lane.index not in self._followers:
            return None
        self._given[lane.index] = weights, shard
        tensors = weights.values if _needs_no_python(weights) else weights.tensors()
        stream: Any = arrivals.stream
        waits = arrivals.slots if arrivals.handles else (), arrivals.handles
        seat = Seat(tensors, _inputs(shard), lane.device, stream.stream_id, *waits, weights.packed(stream))
        return functools.partial(self._follow, lane.index, arrivals.broadcast, seat)

    def followed(self, lane: Lane) -> list[ShardOutput]:
        """The first lane's output, with this lane's tensors and device."""
        (weights, shard), home = self._given[lane.index], self._leader.device
        own = dict(zip(map(id, self._leaves), self._ended.pop(lane.index)[1], strict=True))

        def leaf(value: Any) -> Any:
            return lane.device if type(value) is torch.device and value == home else own.get(id(value), value)

        done: dict[int, Any] = {}
        output, *caches = [tree.mapped(member, leaf, done) for member in self._led]
        self.has_followed = True
        return [ShardOutput(shard.lane, output, caches, self.task.shared_ids(shard), weights.storages)]

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        task, (shard,) = self.task, shards
        if weights.lane == self._leader:
            return [self._lead(weights, shard)]
        ending, outputs = self._ended.pop(weights.lane.index, (None, []))
        hashes = _hashes(outputs) if ending == Ending.UNTRIED else None
        outputs.clear()
        if ending is not None and self._is_led.wait() and not self._led:
            raise Abandoned  # the first lane has failed
        weights.arrivals.open(at_once=_torch.has_compiled())
        result = task.run_on(self.replicate(weights), shard, weights.storages)
        if ending == Ending.UNTRIED:
            self._judge(hashes, _hashes(_on_gpu([result.output, *result.caches])))
        return [result]

    def finish(self) -> None:
        proof = self._proof
        proof.misses = 0 if self.has_followed or self._is_tried else proof.misses + 1
        if proof.misses >= _MISSES:
            proof.rest = _REST

    def _follow(self, index: int, broadcast: PendingBroadcast, seat: Seat) -> bool:
        broadcast.start()
        self._ended[index] = self._tape.follow(seat)
        return self._ended[index][0] == Ending.TRUSTED

    def _lead(self, weights: LaneWeights, shard: Shard) -> ShardOutput:
        try:
            replica, packed = self._leading(weights)
            aliases = weights.values if type(replica) is Original and weights.values is not replica.tensors else ()
            given = replica.tensors, _inputs(shard), shard.lane.device, packed, aliases
            self.task.guard.on_start = functools.partial(self._tape.lead, *given)
            result = self.task.run_on(replica, shard, weights.storages)
            self._led = [result.output, *result.caches]
            self._leaves = _on_gpu(self._led)
            if not all(type(own) in (Tensor, torch.nn.Parameter) or _torch.users_class(own) for own in self._leaves):
                self._proof.needs_python = "forward returns a subclass of Tensor"
            else:
                self._path, fault = self._tape.finish(self._leaves)
                self._proof.needs_python = self._proof.needs_python or fault
                if "switches" in fault and not self._proof.switches:
                    self._proof.switches = True
                    if self.task.guard.can_undo:
                        raise Unproven  # so that the lanes take turns from this call on
        finally:
            self._tape.close()
            self.task.guard.on_start = None
            self._is_led.set()
        return result

    def _leading(self, weights: LaneWeights) -> tuple[Replica, Sequence[int]]:
        """The first lane's module, and the events for `Tape.lead`."""
        snapshot, proof, arrivals = self.task.snapshot, self._proof, weights.arrivals
        if not owns_weights(weights.lane):
            arrivals.open(at_once=_torch.has_compiled())
            return self.replicate(weights), ()
        # It has the user's own weights, and waits only so as not to write to one before that has been sent.
        if self._written:
            arrivals.open(at_once=False)
            arrivals.wait_for(max(self._written, key=arrivals.slot_of))
        all_follow = bool(proof.paths) and len(self._followers) == len(self.task.plan.lanes) - 1
        if all_follow and not proof.writes and not snapshot.has_subclasses and _needs_no_python(weights):
            return Original(snapshot, weights.lane), weights.packed(arrivals.stream)
        replica = Replica(snapshot, weights.tensors(), weights.lane)
        self.replicas[weights.lane.index].append(replica)
        return replica, ()

    def _judge(self, followed: Tensor | None, wanted: Tensor | None) -> None:
        """The host waits."""
        self._is_tried = True
        if followed is None or wanted is None or not torch.equal(followed, wanted):
            self._proof.needs_python = "a follower did not match Python bit for bit"
        elif len(self._proof.paths) < _MOST_PATHS:
            self._proof.paths.add(self._path)
        else:
            self._proof.needs_python = "forward keeps taking new paths"


def _needs_no_python(weights: LaneWeights) -> bool:
    """Whether the binary can make the lane's aliases of them."""
    return not weights.exotic and (bool(weights.gradients.inboxes) or not weights.reductions)


def _inputs(shard: Shard) -> list[Tensor]:
    return [value for value in shard.values if isinstance(value, Tensor)]


def _on_gpu(opened: Sequence[Any]) -> list[Any]:
    """The leaves that differ from lane to lane. A packed sequence is no tensor, and so is refused as a subclass."""
    seen: set[tree.Node] = set()
    leaves = (leaf for member in opened for _, leaf in tree.leaves(member, tree.Path(""), seen))
    return [leaf for leaf in leaves if isinstance(leaf, (Tensor, PackedSequence)) and leaf.is_cuda]


def _hashes(tensors: Sequence[Any]) -> Tensor | None:
    """None if they cannot be compared."""
    if not all(isinstance(own, Tensor) and _torch.is_strided(own) for own in tensors):
        return None
    plain = (_torch.without_class(own).detach().resolve_conj().resolve_neg() for own in tensors)
    return kernels.fingerprint([own if _torch.is_dense(own) else own.contiguous() for own in plain])
