"""One wrapper's captures, and the limit that keeps making them from costing more than they save.

A call is looked up twice: its state of the program by guards, and within that state by its `CacheKey`. A capture holds
a forward's activations, so few are kept, and none for long without use. Everywhere the least recently used goes first.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from ... import _torch
from ...findings import FindingLog
from ...pystate import Reach, Refusal, Trace
from ...replicas import ModuleSnapshot
from ...weights import LaneWeights
from ...weights.buckets import owns_weights
from .key import CacheKey
from .replay import Player

MAX_CAPTURES = 8  # of one lane
MAX_IDLE_CALLS = 256
_MAX_KEYS = 64
_MAX_STATES = 4  # such as training and evaluation, each with an adapter on and off

# The recapture limit, in replays: about so many save the time that a capture takes. Eager calls earn a little too, so
# no loss is final.
_CAPTURE_COST, _MAX_CREDIT, _EAGER_CREDIT = 24, 240, 0.1
_MAX_NEW_KEYS, _MAX_NEW_STATES = 16, 3  # in a row, before a warning
_MAX_CALLS_PER_WALK = 128
_KEY = "the form of its arguments"

_V = TypeVar("_V")


@dataclasses.dataclass(eq=False)
class CacheEntry:
    """One key in one state. It may be captured once an eager call has shown that it leaves no trace."""

    is_clean: bool = False
    refusal: Refusal | None = None
    used: set[int] = dataclasses.field(default_factory=set)  # the outputs that got gradients in that call

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal


class ProgramState:
    """The module, the globals and torch's settings, as they were when this was made."""

    def __init__(self, snapshot: ModuleSnapshot, trace: Trace) -> None:
        self.entries: dict[CacheKey, CacheEntry] = {}
        self.has_returned = False  # whether a later call has found it again
        self.snapshot = snapshot
        self._extent = (-1, -1)
        self.extend(snapshot, trace)

    def extend(self, snapshot: ModuleSnapshot, trace: Trace) -> bool:
        """While the state holds: guard what newly traced code can read too. Returns whether any was the user's."""
        if self._extent == (trace.size, trace.own_size):
            return False
        has_grown = self._extent[1] != trace.own_size
        reach = Reach(snapshot, trace)
        self.guards, self.generators, self._extent = reach.guards, reach.generators, (trace.size, trace.own_size)
        self.refusal = _obstacle(snapshot) or reach.refusal
        return has_grown

    def change(self, module: nn.Module) -> str | None:
        """The name of something that differs now, if anything does."""
        return self.guards.change() if module is self.snapshot.root else "the wrapped module"

    def entry(self, key: CacheKey) -> CacheEntry:
        return _use(self.entries, key, CacheEntry)


@dataclasses.dataclass(eq=False)
class _Captured:
    """One lane's capture, and what it was made for."""

    entry: CacheEntry
    layout: object
    player: Player
    nbytes: int
    last_call: int


class GraphCache:
    """While a call runs, each lane's thread touches only that lane's captures."""

    def __init__(self, findings: FindingLog) -> None:
        self.trace, self.findings = Trace(), findings
        self.calls = self.replayed = 0  # a try that has been undone does not count
        self.eager: collections.Counter[str] = collections.Counter()  # the other calls, by their reason
        self.written: set[str] = set()  # what watched calls have written to
        self._keys: dict[CacheKey, int] = {}  # those seen lately, each with the call in which it first came
        self._states: list[ProgramState] = []  # most recently used first
        self._captures: dict[int, list[_Captured]] = collections.defaultdict(list)  # by lane
        self._credit: float = _MAX_CREDIT
        self._new_keys = self._new_states = 0  # in a row
        self._last_change = _KEY

    def is_new(self, key: CacheKey) -> bool:
        if _use(self._keys, key, lambda: self.calls) != self.calls:
            self._new_keys = 0
            return False
        self._new_keys += 1
        self._last_change = _KEY
        return True

    @property
    def has_many_new_keys(self) -> bool:
        return self._new_keys > _MAX_NEW_KEYS

    def find_state(self, module: nn.Module) -> ProgramState | None:
        """The known state that the module is in, if any."""
        changes: list[tuple[bool, str]] = []
        for state in self._states:
            if (change := state.change(module)) is None:
                self._states.insert(0, self._states.pop(len(changes)))
                if not state.has_returned:
                    state.has_returned, self._new_states = True, 0
                return state
            changes.append((state.has_returned, change))
        # A state that never came back differs in what keeps changing. Others may differ in `training` too.
        self._last_change = min(changes, key=operator.itemgetter(0), default=(True, _KEY))[1]
        return None

    def add_state(self, snapshot: ModuleSnapshot) -> ProgramState:
        """Each takes a walk. So while none comes back, they are added ever more seldom."""
        misses = self._new_states = self._new_states + 1
        if misses <= _MAX_NEW_STATES or misses.bit_count() == 1 or not misses % _MAX_CALLS_PER_WALK:
            if len(self._states) == _MAX_STATES:
                dead = min(reversed(self._states), key=operator.attrgetter("has_returned"))
                self._states.remove(dead)
                self.drop(*dead.entries.values())
            self._states.insert(0, ProgramState(snapshot, self.trace))
        if misses > _MAX_NEW_STATES:
            raise self.too_often()
        return self._states[0]

    def find_capture(self, entry: CacheEntry, weights: LaneWeights) -> Player | None:
        captures, layout = self._captures[weights.lane.index], _layout(weights)
        for captured in reversed(captures):
            if captured.entry is entry and captured.layout == layout and captured.player.is_ready:
                captured.last_call = self.calls
                captures.remove(captured)
                captures.append(captured)
                return captured.player
        return None

    def add_capture(self, entry: CacheEntry, weights: LaneWeights, make: Callable[[], Player]) -> Player:
        captures, device = self._captures[weights.lane.index], weights.lane.device
        del captures[: max(0, len(captures) + 1 - MAX_CAPTURES)]
        _make_room(captures)
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(device)
        player = make()
        nbytes = torch.cuda.memory_reserved(device) - before
        captures.append(_Captured(entry, _layout(weights), player, nbytes, self.calls))
        return player

    def drop(self, *entries: CacheEntry) -> None:
        for captures in self._captures.values():
            captures[:] = [captured for captured in captures if captured.entry not in entries]

    def expire(self) -> None:
        for captures in self._captures.values():
            if captures and captures[0].last_call < self.calls - MAX_IDLE_CALLS:
                del captures[0]

    def make_room(self) -> None:
        for captures in self._captures.values():
            _make_room(captures)

    @property
    def can_capture(self) -> bool:
        return self._credit >= _CAPTURE_COST

    def too_often(self) -> Refusal:
        """For a call that the recapture limit keeps eager."""
        name = self._last_change
        fix = "Keep a value that changes in a buffer, and write it in place, or pass it as a tensor."
        if name == _KEY:
            fix = "Pad batches to a few shapes, and pass numbers that change as tensors."
        return Refusal(f"{name} changes too often for a capture to pay", fix, name)

    def count_capture(self) -> None:
        self._credit -= _CAPTURE_COST

    def count_replay(self) -> None:
        self.calls += 1
        self.replayed += 1
        self._credit = min(_MAX_CREDIT, self._credit + 1)

    def count_eager(self, reason: str) -> None:
        """A call that is part of the normal way to a capture, and so gives no warning."""
        self.calls += 1
        self.eager[reason] += 1
        self._credit = min(_MAX_CREDIT, self._credit + _EAGER_CREDIT)

    def count_refusal(self, refusal: Refusal) -> None:
        self.count_eager(refusal.reason)
        seen = f"graphs=True is set, but the module runs eagerly because {refusal.reason}."
        self.findings.warn(f"graphs: {refusal.cause}", seen, f"Results are the same. {refusal.fix}")


def _use(table: dict[CacheKey, _V], key: CacheKey, make: Callable[[], _V]) -> _V:
    """A key's value, which is made if it has none. The keys stand in the order of their last use."""
    value = table[key] = make() if (known := table.pop(key, None)) is None else known
    if len(table) > _MAX_KEYS:
        del table[next(iter(table))]
    return value


def _make_room(captures: list[_Captured]) -> None:
    """Before a run that needs memory of its own: drop a lane's captures until there is as much as the largest holds."""
    if captures:
        device, sizes = captures[0].player.capture.device, [captured.nbytes for captured in captures]
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + max(0, cached - sum(sizes))
        while captures and free < max(sizes):
            free += captures.pop(0).nbytes


def _layout(weights: LaneWeights) -> object:
    """Where the weights lie, which the state guards for the user's own, and how their gradients are grouped."""
    addresses = None if owns_weights(weights.lane) else list(map(Tensor.data_ptr, weights.values))
    return addresses, [reduction.group.indices for reduction, _ in weights.reductions]


def _obstacle(snapshot: ModuleSnapshot) -> Refusal | None:
    if not all(map(_torch.is_strided, snapshot.tensors)):
        return Refusal("it has sparse weights or buffers")
    if any(map(_torch.is_lazy_value, snapshot.tensors)):
        return Refusal("it has weights or buffers with a pending conjugate", "Call resolve_conj() on them.")
    if any(isinstance(module, _torch.ScriptModule) for module in snapshot.modules):
        return Refusal("it has TorchScript modules, whose attributes cannot be checked for changes")
    for index in snapshot.hooked:
        if snapshot.states[index][_torch.BACKWARD_HOOKS] or snapshot.states[index][_torch.BACKWARD_PRE_HOOKS]:
            return Refusal(f"{snapshot.attribute(index, 'forward')} has backward hooks, which a replay would skip")
    return None
