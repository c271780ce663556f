"""A capture's backward passes: one for each set of outputs that a loss uses, and each state that backward finds.

A program may set a flag around `backward()`, so the state that held for forward says nothing of it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...pystate import Guards, Reach, Refusal, Trace
from ...pystate.guards import writing
from ...pystate.kinds import guard_settings
from ...pystate.trace import can_trace
from ...replicas import ModuleSnapshot
from .recorder import capture_stream
from .segments import Gradients

MAX_STATES = 4  # for one set of outputs
_RESTLESS = Refusal(
    "what its backward reads changes too often for a capture to pay",
    "Keep a value that changes in a buffer, and write it in place.",
)


@dataclasses.dataclass
class Backward:
    """One captured pass. `seeds` take the gradients of the outputs. Without `guards`, it serves one replay only."""

    seeds: list[Tensor]
    segments: list[tuple[torch.cuda.CUDAGraph, list[Gradients]]]
    guards: Guards | None = None


Used = tuple[int, ...]
Record = Callable[[Used, contextlib.AbstractContextManager[object]], Backward]


class Backwards:
    """`runs_python` is whether backward runs the user's code. If not, it reads only torch's settings."""

    def __init__(self, device: torch.device, snapshot: ModuleSnapshot, trace: Trace, runs_python: bool) -> None:
        self._device, self._snapshot, self._trace, self._runs_python = device, snapshot, trace, runs_python
        self._passes: dict[Used, list[Backward]] = collections.defaultdict(list)

    def add(self, used: Used, backward: Backward) -> None:
        self._passes[used].append(backward)

    def hold_in(self, state: Guards) -> None:
        """Those added so far were captured in this state, which still holds."""
        for passes in self._passes.values():
            passes[0].guards = state if self._runs_python else _settings()

    def get(self, used: Used, record: Record, refuse: Callable[[Refusal], None]) -> Backward:
        """The pass for the present state, which is captured if there is none. `refuse` hears what bars later calls."""
        passes = self._passes[used]
        for backward in reversed(passes):
            if backward.guards is not None and backward.guards.change() is None:
                return backward
        with capture_stream(self._device):
            if self._runs_python:
                backward = self._watched(used, record, refuse)
            else:
                backward = record(used, _without_autotuning())
                backward.guards = _settings()
        passes.append(backward)
        if len(passes) > MAX_STATES:
            refuse(_RESTLESS)
        return backward

    def _watched(self, used: Used, record: Record, refuse: Callable[[Refusal], None]) -> Backward:
        """Capturing runs the code once, so one replay is right whatever that code does."""
        trace = self._trace
        if not can_trace():
            return record(used, _without_autotuning())
        reach, known = Reach(self._snapshot, trace), trace.size
        objections: list[Refusal] = []
        backward = record(used, _following(trace, objections))
        if name := reach.guards.change():
            objections.append(writing(name))
        if refusal := next(iter(objections), reach.refusal):
            refuse(refusal)
        elif trace.size == known:  # else, what the new code reads and writes has not been compared
            backward.guards = reach.guards
        return backward


def _settings() -> Guards:
    guards = Guards()
    guard_settings(guards)
    return guards


@contextlib.contextmanager
def _following(trace: Trace, objections: list[Refusal]) -> Iterator[None]:
    with _without_autotuning(), trace.following() as found:
        yield
    objections += found


@contextlib.contextmanager
def _without_autotuning() -> Iterator[None]:
    """cuDNN keeps its plans by thread, and cannot time new ones inside a capture."""
    tunes = torch.backends.cudnn.benchmark
    try:
        torch.backends.cudnn.benchmark = False
        yield
    finally:
        torch.backends.cudnn.benchmark = tunes
