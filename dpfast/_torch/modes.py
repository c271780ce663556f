"""Modes that see every torch function and every operator of a forward, and the stacks that they stand on."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .fallback import splitting
from .subclass import l1_loss_weight

__all__ = [
    "FunctionMode", "constant_noise", "no_functions", "operator_mode", "plain_functions", "pushed_modes", "run_kernel",
    "torch_modes",
]  # fmt: skip

_C: Any = torch._C
_L1_LOSS = torch.nn.functional.l1_loss

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

splitting.need(
    "observing",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._C.DisableTorchFunction",
    "torch._C.DispatchKeySet",
    "torch._C._disabled_torch_function_impl",
)
splitting.need(
    "mode_stacks",
    *(
        f"torch._C.{name.format(kind)}"
        for kind in ("function", "dispatch")
        for name in ("_get_{}_stack_at", "_len_torch_{}_stack", "_push_on_torch_{}_stack", "_pop_torch_{}_stack")
    ),
    probe=lambda: torch_modes(),
)


def torch_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    return (
        [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())],
        [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())],
    )


@contextlib.contextmanager
def pushed_modes(functions: Sequence[Any], dispatches: Sequence[Any]) -> Iterator[None]:
    """Put another thread's modes on this one, without running their `__enter__` a second time."""
    # Ctrl-C may come after any push, so the stacks themselves say how much to pop.
    below, under = _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()
    try:
        for mode in functions:
            _C._push_on_torch_function_stack(mode)
        for mode in dispatches:
            _C._push_on_torch_dispatch_stack(mode)
        yield
    finally:
        for mode in reversed(dispatches[: max(0, _C._len_torch_dispatch_stack() - under)]):
            _C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        for _ in functions[: max(0, _C._len_torch_function_stack() - below)]:
            _C._pop_torch_function_stack()


class FunctionMode(TorchFunctionMode):
    """Hands each torch function to `handler`, with its arguments and keywords."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is _L1_LOSS and "weight" not in (kwargs or ()):
            kwargs = {**(kwargs or {}), "weight": l1_loss_weight()}
        return self._handler(func, args, kwargs or {})


def operator_mode(handler: Handler) -> Any:
    """The same for each operator, below autograd and autocast."""
    mode = _operator_mode_class()()
    mode.handler = handler
    return mode


@functools.cache
def _operator_mode_class() -> Any:
    class OperatorMode(torch.utils._python_dispatch.TorchDispatchMode):
        handler: Handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first op would import the compiler, which takes seconds

        def __torch_dispatch__(self, op: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
            return self.handler(op, args, kwargs or {})

    return OperatorMode


def no_functions() -> Any:
    """Turns off `__torch_function__`, for modes and subclasses alike."""
    return _C.DisableTorchFunction()


def plain_functions() -> Any:
    """The `__torch_function__` of a subclass that works below autograd only."""
    return getattr(_C, "_disabled_torch_function_impl", None)


def run_kernel(op: Any, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call an operator's kernel directly, so that a mode sees the operators that it calls in turn."""
    key = _C.DispatchKey.CUDA if device.type == "cuda" else _C.DispatchKey.CPU
    return op.redispatch(_C.DispatchKeySet(key), *args, **kwargs)


_MAX_DRAWS = 100_000  # a loop that draws until it gets another value must end
# By op: the value that stands for a draw, from the op's arguments by name.
_CONSTANTS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda _: 1,
    "rand": lambda _: 0.5,
    "randn": lambda _: 0.5,
    "exponential": lambda _: 1.0,
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"]) // 2,
    "randperm": lambda given: torch.arange(given["n"] - 1, -1, -1, device="cpu"),
    "_standard_gamma": lambda given: given["self"],
    "multinomial": lambda given: given["self"].topk(1 if given.get("replacement") else given["num_samples"]).indices,
}


def constant_noise() -> contextlib.AbstractContextManager[Any]:
    """Inside, dropout drops nothing and torch's common distributions give one value. It reaches backward too.

    So two runs agree, however their rows are cut. Each op still runs, and what it drew is then overwritten.
    """
    draws = itertools.count()

    def handle(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        stem = name.removesuffix("_").removesuffix("_like")
        if stem not in _CONSTANTS and name != "native_dropout" and "attention" not in name:
            return op(*args, **kwargs)
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {"p": 0.0} if name == "native_dropout" else {"dropout_p": 0.0}
        result = op(*(given[own] for own in names[: len(args)]), **{own: given[own] for own in kwargs})
        if stem in _CONSTANTS and next(draws) < _MAX_DRAWS:
            value = _CONSTANTS[stem](given)
            result.copy_(value) if isinstance(value, torch.Tensor) else result.fill_(value)
        return result

    return operator_mode(handle) if splitting.works() else contextlib.nullcontext()
