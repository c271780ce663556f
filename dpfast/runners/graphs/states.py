"""What is known about one state of the module, and about each form of call in it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ... import _torch
from ...pystate.guards import Refusal
from ...pystate.kinds import in_full
from ...pystate.reach import Reach
from ...pystate.trace import Trace
from ...replicas import ModuleSnapshot

MAX_FORMS = 64


@dataclasses.dataclass(eq=False)
class Case:
    """One form of call in one state. It may be captured once an eager call has shown that it leaves no trace."""

    is_clean: bool = False
    refusal: Refusal | None = None
    used: set[int] = dataclasses.field(default_factory=set)  # the outputs that got gradients in that call

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal


class State:
    """The module, the globals and torch's settings, as they were when this was made."""

    def __init__(self, snapshot: ModuleSnapshot, trace: Trace) -> None:
        self.cases: dict[Hashable, Case] = {}
        self.refusal: Refusal | None = None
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
        self.guards, self._extent = reach.guards, (trace.size, trace.own_size)
        self.refusal = _obstacle(snapshot) or reach.refusal
        self._generators: dict[str, Callable[[], Any]] = {
            "torch's generator": lambda: torch.default_generator.get_state().tolist(),
            **reach.generators,
        }
        if "numpy.random" in sys.modules:
            self._generators["NumPy's generator"] = lambda: in_full(sys.modules["numpy.random"].get_state(legacy=False))
        return has_grown

    def change(self, module: nn.Module) -> str | None:
        """The name of something that differs now, if anything does."""
        return self.guards.change() if module is self.snapshot.root else "the wrapped module"

    def generator_states(self) -> dict[str, Any]:
        return {name: read() for name, read in self._generators.items()}

    def case(self, form: Hashable) -> Case:
        case = self.cases[form] = self.cases.pop(form) if form in self.cases else Case()
        if len(self.cases) > MAX_FORMS:
            del self.cases[next(iter(self.cases))]
        return case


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
