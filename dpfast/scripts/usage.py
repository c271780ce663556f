"""Which modules a script has wrapped, and whether their work goes through the wrappers.

A script may drop its wrapper, or call the module past it, and then only the first GPU works. That shows when a module
has gradients at an optimizer's step, but its wrapper has had too few calls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch, wrapper
from ..call.diagnosis import diagnose
from ..call.history import History
from ..errors import INTERNAL
from ..integrations.labelled import LaneModel
from ..plan import active_lane
from ..wrapper import FastDataParallel
from . import stand_in
from .options import class_name

_WATCHED_STEPS = 10  # of each optimizer
_pauses: list[None] = []


def subscribe(observers: list[Any], observer: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    observers.append(observer)
    undo.callback(observers.remove, observer)


def observe_calls(observer: Callable[..., None], undo: contextlib.ExitStack) -> None:
    """Before each call, `observer` gets the wrapper, the method and its options, the arguments and the keywords.

    Where a subclass splits by code of its own, the keyword `own_code` has the forward that does so.
    """

    def observe(model: Any, method: str, changes: Any, args: Any, kwargs: Any, **how: Any) -> None:
        if is_observed():
            observer(model, method, changes, args, kwargs, **how)

    subscribe(wrapper.observers, observe, undo)
    subscribe(stand_in.on_own_code, observe, undo)


def is_observed() -> bool:
    """Whether a call that is made here is the script's own, and not one inside another wrapper."""
    return not _pauses and active_lane() is None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """In every thread, since `nn.DataParallel` starts its own."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def users_module(model: FastDataParallel[Any]) -> nn.Module:
    return model.module.model if isinstance(model.module, LaneModel) else model.module


def unused_options(classes: set[str]) -> list[str]:
    """A misspelt class would otherwise go unnoticed."""
    known = ", ".join(sorted(classes)) or "none"
    names = stand_in.in_force[0].by_class.keys() - classes if stand_in.in_force else ()
    return [f"The options for {name} were not used. The classes of the wrapped modules: {known}." for name in names]


@dataclasses.dataclass(eq=False)
class WrappedModule:
    """One wrapped module. It keeps nothing alive: the script may free one model to make room for the next."""

    cls: str
    module: weakref.ref[nn.Module]
    line: str  # that made its last wrapper
    wrapper: weakref.ref[nn.Module] | None = None
    was_dropped: bool = False
    is_inner: bool = False  # it runs in the lanes of another wrapper
    calls: int = 0
    training_calls: int = 0
    trained_steps: int = 0  # optimizer steps at which it had gradients
    own_code: str = ""  # the subclass whose own steps do the split
    history: History | None = None
    wrappers: int = 0  # that were called: `data_parallel` makes one for each call

    @property
    def is_waiting(self) -> bool:
        """Whether its first call may be yet to come."""
        return not self.calls and not self.is_inner and self.wrapper is not None and self.wrapper() is not None

    def fault(self) -> str | None:
        """Why the wrapper does not get the module's work."""
        made = f"The wrapper that {self.line} made"
        bypass = "Call the wrapper itself: model.module(x), and methods such as model.module.loss(x), run on one GPU."
        if self.is_inner:
            return None
        if self.was_dropped and not self.calls:
            return f"{made} was dropped before any call. Keep it, as in model = nn.DataParallel(model), and call that."
        if not self.calls:
            return f"{made} was never called. {bypass}"
        if 2 * self.training_calls < self.trained_steps:
            return f"{made} is bypassed in training: the module gets its gradients without it. {bypass}"
        return None


class Usage:
    """`steps` is the most that one optimizer has begun, up to a few."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.entries: list[WrappedModule] = []
        self.steps = 0
        self._by_module: weakref.WeakKeyDictionary[nn.Module, WrappedModule] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Any, list[set[WrappedModule]]] = weakref.WeakKeyDictionary()
        subscribe(stand_in.on_made, self._made, undo)
        observe_calls(self._called, undo)
        undo.enter_context(register_optimizer_step_pre_hook(_torch.never_compiled(self._before_step)))

    def of(self, model: FastDataParallel[Any]) -> WrappedModule:
        module = users_module(model)
        if module not in self._by_module:
            self.entries.append(WrappedModule(class_name(module), weakref.ref(module), _users_line(model)))
            self._by_module[module] = self.entries[-1]
        return self._by_module[module]

    def diagnose(self, error: BaseException) -> None:
        """If it is out of memory. A wrapper may be gone by now, and its history is all that the diagnosis reads."""
        diagnose(error, [types.SimpleNamespace(_history=entry.history) for entry in self.entries if entry.history])

    def _made(self, model: FastDataParallel[Any]) -> None:
        entry = self.of(model)
        entry.line, entry.was_dropped = _users_line(model), False
        entry.wrapper = weakref.ref(model, functools.partial(_freed, entry))

    def _called(self, model: FastDataParallel[Any], *_: Any, own_code: Any = None) -> None:
        entry = self.of(model)
        if not entry.calls:
            for inner in model.module.modules():
                if isinstance(inner, FastDataParallel):
                    self.of(inner).is_inner = True
        entry.calls += 1
        entry.training_calls += torch.is_grad_enabled()
        if own_code is not None:
            entry.own_code = type(model).__name__
        elif model._history is not entry.history:
            entry.history, entry.wrappers = model._history, entry.wrappers + 1

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        steps = self._steps.setdefault(optimizer, [])
        if len(steps) == _WATCHED_STEPS:
            return
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        weights = {entry: stepped & set(map(id, module.parameters())) for entry, module in self._alive()}
        steps.append(set())
        self.steps = max(self.steps, len(steps))
        # Weights that two modules share may have got their gradients through the other's wrapper.
        busy = [entry for entry in weights if 2 * entry.training_calls >= len(steps)]
        for entry, own in weights.items():
            if own.difference(*(weights[other] for other in busy if other is not entry)):
                steps[-1].add(entry)
                entry.trained_steps = max(entry.trained_steps, sum(entry in step for step in steps))
            if entry.wrapper is not None and entry.wrapper() is None:
                entry.was_dropped = True

    def _alive(self) -> Iterator[tuple[WrappedModule, nn.Module]]:
        return ((entry, module) for entry in self.entries if (module := entry.module()) is not None)


def _freed(entry: WrappedModule, _: Any) -> None:
    """A wrapper that goes at the very line that made it was never assigned."""
    entry.was_dropped = _users_line(None) == entry.line


def _users_line(model: Any) -> str:
    """The innermost line that is neither torch's, nor ours, nor in the constructor of a subclass."""
    constructors = {getattr(vars(cls).get("__init__"), "__code__", None) for cls in type(model).__mro__}
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(INTERNAL) or frame.f_code in constructors):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
