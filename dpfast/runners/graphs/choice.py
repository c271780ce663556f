"""Whether a call is replayed, watched on the way to a capture, or simply run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable

import torch
from torch import nn

from ... import _torch
from ...findings import FindingLog
from ...lanes import Modes
from ...pystate.guards import Refusal, refusal_for
from ...pystate.trace import Trace, can_trace
from ...replicas import ModuleSnapshot
from ..eager import EagerRunner, Task
from .forms import argument_classes, call_form
from .ledger import Ledger
from .runner import PlainRunner, ReplayRunner, WatchRunner, Workshop
from .states import MAX_FORMS, State

_MAX_STATES = 4  # such as training and evaluation, each with an adapter on and off
_MAX_MISSES = 3  # new states in a row, before a warning and ever longer rests
_MAX_REST = 128
_MAX_NEW_FORMS = 16  # in a row, before a warning
_SHAPES = "the form of its arguments"


class Graphs:
    """One wrapper's captures, and its counts for `report()`."""

    def __init__(self, findings: FindingLog) -> None:
        self._shop = Workshop(Trace(), Ledger(findings))
        self._states: list[State] = []  # most recently used first
        self._forms: dict[Hashable, int] = {}  # those seen lately, each with the call in which it first came
        self._misses = self._rest = self._new_forms = 0
        self._last_change = _SHAPES
        self._recalled: tuple[State | None, ...] = ()  # the answer that `snapshot` has found for this call

    @property
    def replayed(self) -> int:
        return self._shop.ledger.replayed

    @property
    def eager(self) -> dict[str, int]:
        """The other calls, by their reason."""
        return dict(self._shop.ledger.eager)

    def snapshot(self, module: nn.Module) -> ModuleSnapshot | None:
        """At the start of a call: an earlier snapshot that still holds, since nothing that it shows has changed."""
        state = self._recall(module)
        self._recalled = (state,)
        return state.snapshot if state and not state.refusal and not _torch.under_compiler() else None

    def runner(self, task: Task, modes: Modes) -> EagerRunner:
        shop = self._shop
        shop.calls += 1
        for shelf in shop.shelves.values():
            shelf.expire(shop.calls)
        try:
            runner = self._choose(task, modes)
        except Refusal as error:
            runner = PlainRunner(task, modes, functools.partial(shop.ledger.refuse, refusal_for(error)))
        if type(runner) is not ReplayRunner:
            for shelf in shop.shelves.values():
                shelf.make_room()
        return runner

    def _choose(self, task: Task, modes: Modes) -> EagerRunner:
        shop, recalled, self._recalled = self._shop, self._recalled, ()
        _check_call(task, modes)
        form = call_form(task, modes, shop.trace.own_names)
        has_traced = bool(shop.trace.globals and shop.ledger.calls)
        if self._is_new(form):
            self._last_change = _SHAPES
            shop.trace.add(task.method, argument_classes(task.arguments))
            if self._new_forms > _MAX_NEW_FORMS:
                raise _restless(_SHAPES)
            if has_traced:  # a form that comes once is not worth a capture
                return PlainRunner(task, modes, lambda: shop.ledger.defer("its arguments had a new form"))
        if not has_traced:
            _check_tracing()
            return WatchRunner(task, modes, shop, None, None)
        state = (recalled[0] if recalled else self._recall(task.snapshot.root)) or self._new_state(task)
        case = state.case(form)
        if refusal := state.refusal or case.refusal:
            for shelf in shop.shelves.values():
                shelf.drop(lambda other: other is case)
            raise refusal_for(refusal)
        poor = _restless(self._last_change)
        if case.is_clean:
            if not task.guard.stand_down():
                return PlainRunner(task, modes, lambda: shop.ledger.defer("it had to be proven right on replicas"))
            return ReplayRunner(task, modes, shop, state, case, poor)
        if not shop.ledger.can_capture:
            raise poor
        _check_tracing()
        return WatchRunner(task, modes, shop, state, case)

    def _is_new(self, form: Hashable) -> bool:
        """A try that has been undone does not count."""
        calls = self._shop.ledger.calls
        first = self._forms[form] = self._forms.pop(form, calls)
        if len(self._forms) > MAX_FORMS:
            del self._forms[next(iter(self._forms))]
        self._new_forms = self._new_forms + 1 if first == calls else 0
        return first == calls

    def _recall(self, module: nn.Module) -> State | None:
        """The known state that the module is in, if any. Else `_last_change` names a difference."""
        states = self._states
        changes: list[tuple[bool, str]] = []
        for state in states:
            if (change := state.change(module)) is None:
                states.insert(0, states.pop(len(changes)))
                if not state.has_returned:
                    state.has_returned, self._misses, self._rest = True, 0, 0
                return state
            changes.append((state.has_returned, change))
        # A state that never came back differs in what keeps changing. Others may differ in `training` too.
        self._last_change = min(changes, key=operator.itemgetter(0), default=(True, _SHAPES))[1]
        return None

    def _new_state(self, task: Task) -> State:
        states = self._states
        if self._rest:
            self._rest -= 1
            raise _restless(self._last_change)
        if len(states) == _MAX_STATES:
            dead = min(reversed(states), key=operator.attrgetter("has_returned"))
            states.remove(dead)
            for shelf in self._shop.shelves.values():
                shelf.drop(list(dead.cases.values()).__contains__)
        states.insert(0, State(task.snapshot, self._shop.trace))
        self._misses += 1
        if self._misses > _MAX_MISSES:
            self._rest = min(_MAX_REST, 2 ** min(self._misses - _MAX_MISSES - 1, 16))
            raise _restless(self._last_change)
        return states[0]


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
    if task.arguments.caches:
        raise Refusal("it updates a key-value cache")
    if _torch.has_global_hooks():
        raise Refusal("there are global module hooks, which a replay would skip")
    if not _torch.auditing.works():
        raise Refusal(f"torch {torch.__version__} lacks what a capture needs", "Upgrade dpfast.")


def _check_tracing() -> None:
    if not can_trace():
        raise Refusal("a profiler follows Python's calls", "Run three steps before you start it.")


def _restless(name: str) -> Refusal:
    fix = "Keep a value that changes in a buffer, and write it in place, or pass it as a tensor."
    if name == _SHAPES:
        fix = "Pad batches to a few shapes, and pass numbers that change as tensors."
    return Refusal(f"{name} changes too often for a capture to pay", fix, name)
