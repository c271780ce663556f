"""Whether a call is replayed, watched on the way to a capture, or simply run, and a runner for each of the three."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch, tree
from ..._torch import stream_uses
from ...errors import free_frames
from ...findings import FindingLog, listing
from ...inputs import Shard
from ...lanes import Modes
from ...lanes.randomness import RandomState
from ...outputs import ShardOutput, ancestors
from ...pystate.allowlist import drawing
from ...pystate.guards import Refusal, refusal_for, writing
from ...pystate.trace import can_trace
from ...replicas import ModuleSnapshot, Replica
from ...weights import LaneWeights
from ...weights.buckets import owns_weights
from ..eager import EagerRunner, Task
from .cache import CacheEntry, GraphCache, ProgramState
from .capture import Capture
from .key import argument_classes, cache_key, changed_argument, tensors_of
from .replay import SECOND_DERIVATIVE, Player

_GENERATORS: dict[Any, str] = {"torch": "torch's generator", "numpy": "NumPy's generator"}  # the trace sees Python's


class Graphs:
    """Chooses each call's runner for one wrapper, and has its counts for `report()`."""

    def __init__(self, findings: FindingLog) -> None:
        stream_uses.stay_wrapped()
        self._cache = GraphCache(findings)
        self._found: tuple[ProgramState | None, ...] = ()  # the answer that `snapshot` has found for this call

    @property
    def replayed(self) -> int:
        return self._cache.replayed

    @property
    def eager(self) -> dict[str, int]:
        """The other calls, by their reason."""
        return dict(self._cache.eager)

    def snapshot(self, module: nn.Module) -> ModuleSnapshot | None:
        """At the start of a call: an earlier snapshot that still holds, since nothing that it shows has changed."""
        state = self._cache.find_state(module)
        self._found = (state,)
        return state.snapshot if state and not state.refusal and not _torch.under_compiler() else None

    def runner(self, task: Task, modes: Modes) -> EagerRunner:
        cache = self._cache
        cache.expire()
        try:
            runner = self._choose(task, modes)
        except Refusal as error:
            runner = PlainRunner(task, modes, functools.partial(cache.count_refusal, refusal_for(error)))
        if type(runner) is not ReplayRunner:
            cache.make_room()
        return runner

    def _choose(self, task: Task, modes: Modes) -> EagerRunner:
        cache, found, self._found = self._cache, self._found, ()
        _check_call(task, modes)
        key = cache_key(task, modes, cache.trace.own_names)
        has_traced = bool(cache.trace.globals and cache.calls)
        if cache.is_new(key):
            cache.trace.add(task.method, argument_classes(task.arguments))
            if cache.has_many_new_keys:
                raise cache.too_often()
            if has_traced:  # a key that comes once is not worth a capture
                return PlainRunner(task, modes, lambda: cache.count_eager("its arguments had a new form"))
        if not has_traced:
            return WatchRunner(task, modes, cache, None, None)
        state = (found[0] if found else cache.find_state(task.snapshot.root)) or cache.add_state(task.snapshot)
        entry = state.entry(key)
        if refusal := state.refusal or entry.refusal:
            cache.drop(entry)
            raise refusal_for(refusal)
        if entry.is_clean:
            if task.guard.stand_down():
                return ReplayRunner(task, modes, cache, state, entry)
            return PlainRunner(task, modes, lambda: cache.count_eager("it had to be proven right on replicas"))
        if not cache.can_capture:
            raise cache.too_often()
        return WatchRunner(task, modes, cache, state, entry)


class PlainRunner(EagerRunner):
    """Runs eagerly. `count` is called only at the end, since a try that is undone must not be counted."""

    def __init__(self, task: Task, modes: Modes, count: Callable[[], None]) -> None:
        super().__init__(task, modes)
        self._count = count

    def finish(self) -> None:
        self._count()


class WatchRunner(EagerRunner):
    """Runs eagerly, to see which code runs and whether it does more than compute. The first call has no `state`."""

    def __init__(
        self, task: Task, modes: Modes, cache: GraphCache, state: ProgramState | None, entry: CacheEntry | None
    ) -> None:
        if not can_trace():
            raise Refusal("a profiler follows Python's calls", "Run three steps before you start it.")
        super().__init__(task, modes)
        self.in_turn = True
        self._cache, self._state, self._entry = cache, state, entry
        self._objections: list[Refusal] = []

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        replica = self.replicate(weights)
        own = self._state.generators if self._state else {}
        random, addresses = RandomState(others=own), _addresses(replica)
        # The guard's own work, before and after forward, is none of what a replay skips.
        traced = functools.partial(self._traced, replica.function(self.task.method))
        vars(replica)["function"] = lambda _: traced
        try:
            result = self.task.run_on(replica, shards[0], weights.storages)
        finally:
            del vars(replica)["function"]
        self._objections += _rebound(self.task.snapshot, addresses, _addresses(replica))
        if self._state and self._entry:
            moved = random.moved()
            self._objections += [drawing(name) for key, name in (_GENERATORS | own).items() if key in moved]
            _observe(result, self._entry)
        return [result]

    def _traced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._cache.trace.following() as objections:
            output = function(*args, **kwargs)
        self._objections += objections
        return output

    def finish(self) -> None:
        cache, state, entry, snapshot = self._cache, self._state, self._entry, self.task.snapshot
        if state and entry:
            if name := state.change(snapshot.root) or changed_argument(self.task.arguments):
                self._objections.append(writing(name))
            elif not state.extend(snapshot, cache.trace):  # else, what the new code writes has not been compared
                entry.is_clean = True
            if self._objections:
                entry.refuse(self._objections[0])
                if not name or name in cache.written:
                    return cache.count_refusal(self._objections[0])
                cache.written.add(name)  # a first write needs no warning, since it may be a lane that fills a cache
        return cache.count_eager("it was watched before a capture")


class ReplayRunner(EagerRunner):
    """Replays each lane's capture, which it makes if there is none."""

    def __init__(self, task: Task, modes: Modes, cache: GraphCache, state: ProgramState, entry: CacheEntry) -> None:
        super().__init__(task, modes)
        self.in_turn = True
        self._cache, self._state, self._entry = cache, state, entry
        self._can_capture = cache.can_capture and can_trace()
        self._refusal: Refusal | None = None
        self._has_captured = False
        self._extra_ops: list[str] = []

    def run(self, weights: LaneWeights, shards: Sequence[Shard]) -> list[ShardOutput]:
        shard = shards[0]
        inputs = shard.values  # as a rule, each is a tensor of its own
        if not all(isinstance(value, Tensor) for value in inputs):
            inputs = tensors_of(_opened(shard))
        player = self._cache.find_capture(self._entry, weights) or self._capture(weights, _opened(shard))
        if player is None:
            return super().run(weights, shards)
        outputs = player.forward(weights, inputs)
        shared = self.task.shared_ids(shard) if player.capture.echoes else ()
        echoes = {id(outputs[out]) for out, given in player.capture.echoes if id(inputs[given]) in shared}
        output = tree.mapped(player.capture.tree, lambda leaf: outputs[leaf.index] if type(leaf) is tree.Slot else leaf)
        return [ShardOutput(shard.lane, output, [], echoes, frozenset, _by_ids(outputs, player.capture.ancestors))]

    def finish(self) -> None:
        if self._refusal is not None:
            self._cache.count_refusal(self._refusal)
            return
        self._cache.count_replay()
        if self._extra_ops:  # forward has asked whether it is being captured, and has then taken another way
            seen = f"With graphs=True, the module runs ops that an eager call does not: {listing(self._extra_ops)}."
            fix = "So a replay may be slower, and round or draw differently. Time the step without the option too."
            self._cache.findings.warn("graphs: other ops", seen, fix)

    def _capture(self, weights: LaneWeights, values: Any) -> Player | None:
        if not self._can_capture:
            self._refusal = self._cache.too_often()
        if self._refusal is None:
            if not self._has_captured:
                self._cache.count_capture()
                self._has_captured = True
            try:
                return self._cache.add_capture(self._entry, weights, functools.partial(self._make, weights, values))
            except Exception as error:  # noqa: BLE001 - if the module is at fault, the eager run raises it again
                self._refusal = refusal_for(error)
                self._entry.refuse(self._refusal)
                free_frames(error)
        return None

    def _make(self, weights: LaneWeights, values: Any) -> Player:
        state, snapshot = self._state, self.task.snapshot
        capture = Capture(self.task, weights, values, set(self._entry.used), self._cache.trace)
        if name := state.change(snapshot.root):  # backward's code, or code that runs only in a capture
            raise writing(name)
        state.extend(snapshot, self._cache.trace)
        if state.refusal:
            raise refusal_for(state.refusal)
        capture.hold_in(state.guards)
        self._extra_ops = self._extra_ops or capture.extra_ops
        parameters = weights.values[: snapshot.bounds.parameters] if owns_weights(weights.lane) else []
        return Player(capture, [i for i, own in enumerate(parameters) if not own.is_inference()], self._entry.refuse)


def _check_call(task: Task, modes: Modes) -> None:
    if task.snapshot.home.type != "cuda":
        raise Refusal("its lanes are on the CPU")
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        # There, a capture's memory exists only once the graph has run, and freeing it sooner ends the process.
        fix = "Take `backend` out of PYTORCH_CUDA_ALLOC_CONF, or drop the option."
        raise Refusal(f"torch's allocator is {allocator}, and a capture needs the native one", fix)
    if task.snapshot.compiled:
        raise Refusal("it is compiled by torch.compile")
    if modes.observed or modes.checkpointed:
        raise Refusal("it is called under a checkpoint, saved-tensor hooks or a torch mode")
    if task.guard.proof is not None and task.guard.proof.meetings:
        fix = "Compute with masks in place of the branch, and draw for each row."
        raise Refusal("its lanes must agree on a branch that depends on the batch, or on one random draw", fix)
    if task.guard.proof is not None and task.guard.proof.changes_arguments:
        raise Refusal("it changes an argument in place, as requires_grad_() does", "Do that before the call.")
    if task.guard.keeps_graph:
        raise Refusal("it turns gradients on under no_grad", "Call it with gradients on.")
    if task.arguments.caches:
        raise Refusal("it updates a key-value cache")
    if _torch.has_global_hooks():
        raise Refusal("there are global module hooks, which a replay would skip")
    if not _torch.auditing.works():
        raise Refusal(f"torch {torch.__version__} lacks what a capture needs", "Upgrade dpfast.")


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


def _by_ids(tensors: Sequence[Tensor], found: list[list[int]]) -> dict[int, list[int]]:
    return {id(own): [id(tensors[at]) for at in earlier] for own, earlier in zip(tensors, found, strict=True)}


def _observe(result: ShardOutput, entry: CacheEntry) -> None:
    """Give the output views that tell `entry` which of its tensors the loss uses."""

    def note(index: int, grad: Tensor | None) -> None:
        if grad is not None:
            entry.used.add(index)
        if torch.is_grad_enabled():
            entry.refuse(SECOND_DERIVATIVE)

    views, tensors = {}, tensors_of(result.output)
    for index, tensor in enumerate(tensors):
        if (
            tensor.requires_grad
            and torch.is_grad_enabled()
            and tensor.layout is torch.strided
            and id(tensor) not in result.shared
        ):
            views[id(tensor)] = tensor.view_as(tensor)
            views[id(tensor)].register_hook(functools.partial(note, index))
    result.output = tree.mapped(result.output, lambda leaf: views.get(id(leaf), leaf))
    result.hidden = _by_ids([views.get(id(own), own) for own in tensors], ancestors(tensors))
