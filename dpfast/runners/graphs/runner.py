"""The runners of `graphs=True`: one just runs a call, one watches it, and one captures and replays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch, tree
from ...errors import free_frames
from ...inputs import Shard
from ...lanes import Modes
from ...outputs import ShardOutput
from ...pystate.deeds import drawing
from ...pystate.guards import Refusal, refusal_for, writing
from ...pystate.trace import Trace, can_trace
from ...replicas import ModuleSnapshot, Replica
from ...weights import LaneWeights
from ...weights.buckets import owns_weights
from ..eager import EagerRunner, Task
from .capture import Capture
from .forms import changed_argument, tensors_of
from .ledger import Ledger
from .replay import SECOND_DERIVATIVE, Player
from .shelf import Shelf
from .states import Case, State


@dataclasses.dataclass
class Workshop:
    """What a wrapper's runners share between calls."""

    trace: Trace
    ledger: Ledger
    shelves: dict[int, Shelf] = dataclasses.field(default_factory=dict)  # by lane
    calls: int = 0


class PlainRunner(EagerRunner):
    """`count` enters the call in the ledger, which a try that is undone must not be."""

    def __init__(self, task: Task, modes: Modes, count: Callable[[], None]) -> None:
        super().__init__(task, modes)
        self._count = count

    def finish(self) -> None:
        self._count()


class WatchRunner(EagerRunner):
    """Runs eagerly, to see which code runs and whether it does more than compute. The first call has no `state`."""

    def __init__(self, task: Task, modes: Modes, shop: Workshop, state: State | None, case: Case | None) -> None:
        super().__init__(task, modes)
        self.in_turn = True
        self._shop, self._state, self._case = shop, state, case
        self._objections: list[Refusal] = []

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        replica = self.replicate(weights)
        before = self._state.generator_states() if self._state else {}
        addresses = _addresses(replica)
        # The guard's own work, before and after forward, is none of what a replay skips.
        traced = functools.partial(self._traced, replica.function(self.task.method))
        vars(replica)["function"] = lambda _: traced
        try:
            result = self.task.run_on(replica, shards[0], weights.storages)
        finally:
            del vars(replica)["function"]
        self._objections += _rebound(self.task.snapshot, addresses, _addresses(replica))
        if self._state and self._case:
            after = self._state.generator_states()
            self._objections += [drawing(name) for name in before if before[name] != after[name]]
            result.output = _observed(result, self._case)
        return [result]

    def _traced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._shop.trace.following() as objections:
            output = function(*args, **kwargs)
        self._objections += objections
        return output

    def finish(self) -> None:
        state, case, snapshot = self._state, self._case, self.task.snapshot
        if state and case:
            if name := state.change(snapshot.root) or changed_argument(self.task.arguments):
                self._objections.append(writing(name))
            elif not state.extend(snapshot, self._shop.trace):  # else, what the new code writes has not been compared
                case.is_clean = True
            if self._objections:
                case.refuse(self._objections[0])
                if not (name and self._shop.ledger.excuses(name)):
                    return self._shop.ledger.refuse(self._objections[0])
        return self._shop.ledger.defer("it was watched before a capture")


class ReplayRunner(EagerRunner):
    """Replays each lane's capture, which it makes if there is none. `poor` is the reason if that would not pay."""

    def __init__(self, task: Task, modes: Modes, shop: Workshop, state: State, case: Case, poor: Refusal) -> None:
        super().__init__(task, modes)
        self.in_turn = True
        self._shop, self._state, self._case = shop, state, case
        self._poor = None if shop.ledger.can_capture and can_trace() else poor
        self._refusal: Refusal | None = None
        self._has_captured = False
        self._extra_ops: list[str] = []

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        shard, lane = shards[0], weights.lane
        inputs = shard.values  # as a rule, each is a tensor of its own
        if not all(isinstance(value, Tensor) for value in inputs):
            inputs = tensors_of(_opened(shard))
        shelf = self._shop.shelves.get(lane.index) or self._shop.shelves.setdefault(lane.index, Shelf(lane.device))
        player = shelf.take(self._case, weights, self._shop.calls) or self._capture(shelf, weights, _opened(shard))
        if player is None:
            return super().run(weights, shards)
        outputs = player.forward(weights, inputs)
        shared = self.task.shared_ids(shard) if player.capture.echoes else ()
        echoes = {id(outputs[out]) for out, given in player.capture.echoes if id(inputs[given]) in shared}
        output = tree.mapped(player.capture.tree, lambda leaf: outputs[leaf.index] if type(leaf) is tree.Slot else leaf)
        return [ShardOutput(shard.lane, output, [], echoes, frozenset)]

    def finish(self) -> None:
        if self._refusal is None:
            self._shop.ledger.replay()
            if self._extra_ops:
                self._shop.ledger.differ(self._extra_ops)
        else:
            self._shop.ledger.refuse(self._refusal)

    def _capture(self, shelf: Shelf, weights: LaneWeights, values: Any) -> Player | None:
        self._refusal = self._refusal or self._poor
        if self._refusal is None:
            if not self._has_captured:
                self._shop.ledger.captured()
                self._has_captured = True
            try:
                return shelf.add(self._case, weights, self._shop.calls, functools.partial(self._make, weights, values))
            except Exception as error:  # noqa: BLE001 - if the module is at fault, the eager run raises it again
                self._refusal = refusal_for(error)
                self._case.refuse(self._refusal)
                free_frames(error)
        return None

    def _make(self, weights: LaneWeights, values: Any) -> Player:
        state, snapshot = self._state, self.task.snapshot
        capture = Capture(self.task, weights, values, set(self._case.used), self._shop.trace)
        if name := state.change(snapshot.root):  # backward's code, or code that runs only in a capture
            raise writing(name)
        state.extend(snapshot, self._shop.trace)
        if state.refusal:
            raise refusal_for(state.refusal)
        capture.backwards.hold_in(state.guards)
        self._extra_ops = self._extra_ops or capture.extra_ops
        parameters = weights.values[: snapshot.bounds.parameters] if owns_weights(weights.lane) else []
        return Player(capture, [i for i, own in enumerate(parameters) if not own.is_inference()], self._case.refuse)


def _opened(shard: Shard) -> Any:
    return tree.opened(list(shard.values), "The input")


def _addresses(replica: Replica) -> list[int]:
    return [tensor.data_ptr() if _torch.is_strided(tensor) else 0 for tensor in replica.tensors]


def _rebound(snapshot: ModuleSnapshot, before: list[int], after: list[int]) -> list[Refusal]:
    """`weight.data = ...` on a lane's alias. An RNN that flattens its weights only moves them."""
    moved = [tensor for tensor, old, new in zip(snapshot.tensors, before, after, strict=True) if old != new]
    rnns = [module for module in snapshot.modules if isinstance(module, nn.RNNBase)] if moved else []
    flattened = {id(weight) for rnn in rnns for weight in rnn.parameters()}
    rebound = [tensor for tensor in moved if id(tensor) not in flattened]
    return [writing(f"self.{snapshot.name_of(tensor)}.data") for tensor in rebound[:1]]


def _observed(result: ShardOutput, case: Case) -> Any:
    """The output, with views that tell `case` which of its tensors the loss uses."""

    def note(index: int, grad: Tensor | None) -> None:
        if grad is not None:
            case.used.add(index)
        if torch.is_grad_enabled():
            case.refuse(SECOND_DERIVATIVE)

    views = {}
    for index, tensor in enumerate(tensors_of(result.output)):
        if (
            tensor.requires_grad
            and torch.is_grad_enabled()
            and tensor.layout is torch.strided
            and id(tensor) not in result.shared
        ):
            views[id(tensor)] = tensor.view_as(tensor)
            views[id(tensor)].register_hook(functools.partial(note, index))
    return tree.mapped(result.output, lambda leaf: views.get(id(leaf), leaf))
