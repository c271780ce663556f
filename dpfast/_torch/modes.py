"""Modes that see every torch function and every operator of a forward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .fallback import ONE_DEVICE, Feature
from .subclass import l1_loss_weight

_C: Any = torch._C
_L1_LOSS = torch.nn.functional.l1_loss

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

Feature(
    "observing",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._C.DisableTorchFunction",
    "torch._C.DispatchKeySet",
    "torch._C._current_autograd_node",
    "torch._C._disabled_torch_function_impl",
    without=ONE_DEVICE,
)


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


def is_accumulating() -> bool:
    """In a backward pass: whether the engine is storing a leaf's `.grad`."""
    return type(_C._current_autograd_node()).__name__ == "AccumulateGrad"


def ends_recomputation(error: BaseException) -> bool:
    """Whether it is how a checkpoint leaves a forward that has saved all that backward needs."""
    return type(error).__module__ == "torch.utils.checkpoint" and type(error).__name__ == "_StopRecomputationError"


def function_of(node: Any) -> Any:
    """The `autograd.Function` that a node in Python belongs to."""
    return node._forward_cls


def is_compiler_entry(module: str, function: str) -> bool:
    """Whether a frame of this module and function is the wrapper that `torch.compile` returns."""
    return module == "torch._dynamo.eval_frame" and function == "compile_wrapper"
