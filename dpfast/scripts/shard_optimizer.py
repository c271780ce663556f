"""`shard_optimizer=True`: the program's own torch optimizer, with its state spread over a wrapper's devices.

The optimizer keeps its class, its groups and its hooks. A `ShardedOptimizer` on the same groups and the same `state`
does its steps, saves and loads. Without that twin the optimizer is still right, since the state joins whatever is read.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .. import _torch
from ..devices import CPU
from ..errors import warn
from ..optimizer import ELEMENTWISE, ShardedOptimizer
from ..wrapper import FastDataParallel
from . import stand_in
from .options import Settings
from .rebinding import replace
from .usage import observe_calls, subscribe, users_module


class _Choice(NamedTuple):
    twin: ShardedOptimizer | str  # or the reason that there is none
    basis: tuple[int, int]  # how many groups and wrapped modules there were


class _Lent(collections.defaultdict[Any, Any]):
    """An optimizer's `state` while its twin has the real one."""


class OptimizerSharding:
    """In force until `undo` is closed."""

    def __init__(self, settings: Settings, undo: contextlib.ExitStack) -> None:
        self._settings = settings
        self._lanes: weakref.WeakKeyDictionary[nn.Module, tuple[torch.device, ...]] = weakref.WeakKeyDictionary()
        self._choices: weakref.WeakKeyDictionary[Optimizer, _Choice] = weakref.WeakKeyDictionary()
        self._told: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._modules = 0
        subscribe(stand_in.on_made, self._meet, undo)
        observe_calls(self._meet, undo)  # for the wrappers that trainers make, and those from a pickle
        for cls in ELEMENTWISE:
            if "step" in vars(cls):
                replace(cls, "step", self._stepping(cls.step), undo)
        for name, method in (("state_dict", _save), ("load_state_dict", _load), ("__getstate__", _pickle)):
            replace(Optimizer, name, self._through_twin(getattr(Optimizer, name), method), undo)
        undo.enter_context(register_optimizer_step_post_hook(_torch.never_compiled(self._tell)))

    def _meet(self, model: FastDataParallel[Any], *_: Any, **__: Any) -> None:
        if (module := users_module(model)) not in self._lanes and self._settings.shards_optimizer(module):
            self._lanes[module] = model._current_options().devices
            self._modules += 1

    def _twin(self, optimizer: Optimizer) -> ShardedOptimizer | str:
        if type(optimizer) not in ELEMENTWISE:
            return "only torch's own classes that update each element on its own can be stepped in slices"
        basis = len(optimizer.param_groups), self._modules
        choice = self._choices.get(optimizer)
        if choice is None or choice.basis != basis:
            choice = self._choices[optimizer] = _Choice(self._choose(optimizer), basis)
        return choice.twin

    def _choose(self, optimizer: Optimizer) -> ShardedOptimizer | str:
        groups = optimizer.param_groups
        params = {id(param) for group in groups for param in group["params"]}
        holders = (
            lanes for module, lanes in self._lanes.items() if not params.isdisjoint(map(id, module.parameters()))
        )
        if len(devices := max(holders, key=len, default=())) < 2:
            return "its parameters are in no wrapper that has this option and several devices"
        if any(group.get("capturable") for group in groups):
            return "it is capturable, and a CUDA graph cannot capture a step on several devices"
        cls = type(optimizer)
        defaults = {key: value for key, value in optimizer.defaults.items() if key in inspect.signature(cls).parameters}
        try:
            twin = ShardedOptimizer([torch.zeros(1, device=CPU)], cls, devices=devices, **defaults)
            for group in groups:  # it refuses what it cannot step
                twin.add_param_group({"params": group["params"], "differentiable": group.get("differentiable")})
        except (TypeError, ValueError) as error:
            return str(error).partition(". ")[0]
        return twin

    def _tell(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._told and not isinstance(optimizer, ShardedOptimizer):
            self._told.add(optimizer)
            if isinstance(reason := self._twin(optimizer), str):
                warn(f"shard_optimizer leaves this {type(optimizer).__name__} as it is: {reason}.")

    def _stepping(self, step: Any) -> Any:
        """torch runs the step hooks around the result, and nothing else should."""
        real = step.__wrapped__ if getattr(step, "hooked", False) else step
        hooked: Any = Optimizer.profile_hook_step(self._through_twin(real, _step))
        hooked.hooked, hooked.__wrapped__ = True, real  # so a ShardedOptimizer's own slices take the plain step
        return hooked

    def _through_twin(self, real: Callable[..., Any], method: Callable[..., Any]) -> Any:
        @functools.wraps(real)
        def either(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if isinstance(twin := self._twin(optimizer), str):
                return real(optimizer, *args, **kwargs)
            return method(real, optimizer, twin, *args, **kwargs)

        return _torch.never_compiled(either)


@contextlib.contextmanager
def _lent(optimizer: Optimizer, twin: ShardedOptimizer) -> Iterator[None]:
    """The twin spreads no dict that another holds, so the optimizer lets go of its own meanwhile."""
    if isinstance(optimizer.state, _Lent):  # a signal handler saves in the middle of a step
        yield
        return
    twin.param_groups, twin.state = optimizer.param_groups, optimizer.state
    try:
        optimizer.state = _Lent(dict)
        yield
    finally:
        optimizer.state = twin.state


def _step(_: Any, optimizer: Optimizer, twin: ShardedOptimizer, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    # GradScaler leaves it to a fused optimizer to skip a step, and to unscale the gradients.
    if getattr(optimizer, "found_inf", None):
        return loss
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        factor = float(scale)
        for param in {param: None for group in optimizer.param_groups for param in group["params"]}:
            if param.grad is not None:
                param.grad.detach().div_(factor)
    with _lent(optimizer, twin):
        type(twin).step.__wrapped__(twin)  # type: ignore[attr-defined] # the hooks have run for the optimizer itself
    return loss


def _save(real: Any, optimizer: Optimizer, twin: ShardedOptimizer) -> dict[str, Any]:
    """Between the program's own hooks, the twin has the state."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as loan:

        def fill(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            with loan:
                return saved | {"state": twin.state_dict()["state"]}

        hooks.enter_context(
            optimizer.register_state_dict_pre_hook(lambda _: loan.enter_context(_lent(optimizer, twin)))
        )
        hooks.enter_context(optimizer.register_state_dict_post_hook(fill, prepend=True))
        return real(optimizer)


def _load(real: Any, optimizer: Optimizer, twin: ShardedOptimizer, state_dict: dict[str, Any]) -> None:
    """torch loads the groups. It would put all of the state on the parameters' device."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as loan:

        def withhold(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            loan.enter_context(_lent(optimizer, twin))
            twin.load_state_dict(given)
            return given | {"state": {}}

        hooks.enter_context(optimizer.register_load_state_dict_pre_hook(withhold))
        hooks.enter_context(optimizer.register_load_state_dict_post_hook(lambda _: loan.close(), prepend=True))
        real(optimizer, state_dict)


def _pickle(real: Any, optimizer: Optimizer, twin: ShardedOptimizer) -> dict[str, Any]:
    """The state is joined, so that the pickle opens without dpfast."""
    state = twin.state if isinstance(optimizer.state, _Lent) else optimizer.state
    return real(optimizer) | {"state": collections.defaultdict(dict, state)}
