"""`torch.compile`, without importing it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .fallback import Feature
from .modules import CHILDREN

__all__ = [
    "call_as_caller_would", "compile_budget", "has_compiled", "is_compiled", "is_compiler_entry", "is_recording",
    "never_compiled", "uncompiled", "under_compiler",
]  # fmt: skip

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

_outer_compiler: contextvars.ContextVar[Any] = contextvars.ContextVar("dpfast compiler", default=None)


def _skip(code: types.CodeType) -> None:
    """Keep dynamo out of the frames of `code` itself."""
    frames = _C._dynamo.eval_frame  # usable without importing the compiler, which takes seconds
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    )


def _frames_can_be_skipped() -> bool:
    _skip((lambda: None).__code__)
    _C._dynamo.eval_frame.set_eval_frame(_C._dynamo.eval_frame.set_eval_frame(None))
    return True


compiling = Feature(
    "compiling",
    *(
        f"torch._C._dynamo.eval_frame.{name}"
        for name in ("set_eval_frame", "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    ),
    without="torch.compile(wrapper) leaves the lanes uncompiled: compile the module before you wrap it",
    probe=_frames_can_be_skipped,
)
# Looking these up imports the compiler, so they wait until the program has done that.
recompiling = Feature("recompiling", without="lanes wait for all their weights at once, and some may run uncompiled")


def never_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, which also remembers the compiler that it has turned off."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if compiling.fault is not None:
            torch.compiler.disable(compiling.works)()
            return torch.compiler.disable(function)(*args, **kwargs)
        compiler = _C._dynamo.eval_frame.set_eval_frame(None)
        token = _outer_compiler.set(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            _outer_compiler.reset(token)
            _C._dynamo.eval_frame.set_eval_frame(compiler)

    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    if compiling.fault is None:
        _skip(call.__code__)
    return functools.wraps(function)(call)  # type: ignore[return-value]


def under_compiler() -> bool:
    """In a `never_compiled` function: whether its caller runs under `torch.compile`."""
    return bool(_outer_compiler.get())


def call_as_caller_would(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a `never_compiled` function: call `function`, compiled if the caller is."""
    if not (compiler := _outer_compiler.get()):
        return function(*args, **kwargs)
    previous = _C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return _entry(function, args, kwargs)
    finally:
        _C._dynamo.eval_frame.set_eval_frame(previous)


def _entry(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo starts in no frame of torch's own, such as `nn.Sequential.forward`."""
    return function(*args, **kwargs)


def is_recording() -> bool:
    """Whether `torch.export` is running, or `torch.jit.trace` in a release that has it."""
    return torch.compiler.is_exporting() or getattr(torch.jit, "is_tracing", bool)()


def is_compiled(function: object) -> bool:
    marks = function.__dict__ if isinstance(function, types.FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def is_compiler_entry(module: str, function: str) -> bool:
    """Whether a frame of this module and function is the wrapper that `torch.compile` returns."""
    return module == "torch._dynamo.eval_frame" and function == "compile_wrapper"


def uncompiled(module: nn.Module) -> nn.Module:
    return vars(module)[CHILDREN].get("_orig_mod", module) if "dynamo_ctx" in vars(module) else module


@recompiling.uses("torch._dynamo.config.recompile_limit", "torch._dynamo.config.accumulated_recompile_limit")
def compile_budget(devices: int) -> contextlib.AbstractContextManager[Any]:
    """Dynamo compiles once for each device, and stops at a limit that was chosen for one."""
    if not recompiling.works():
        return contextlib.nullcontext()
    config: Any = torch._dynamo.config
    return config.patch(
        recompile_limit=config.recompile_limit * devices,
        accumulated_recompile_limit=config.accumulated_recompile_limit * devices,
    )


@recompiling.uses("torch._dynamo.utils.counters")
def has_compiled() -> bool:
    """Whether dynamo has seen any frame in this process. Answering True when in doubt only costs overlap."""
    if "torch._dynamo" not in sys.modules:
        return False
    return not recompiling.works() or bool(torch._dynamo.utils.counters.get("frames"))
