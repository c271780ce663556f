"""Taking over a module's calls, and stepping out of the modes that they run under."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_C: Any = torch._C

# The attribute that `nn.Module.compile` sets. Copies and pickles leave it out. On a release that lacks it, it is inert.
REPLACEMENT = "_compiled_call_impl"


def call_unreplaced(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the call would have done: the module's hooks, and its forward."""
    return module._call_impl(*args, **kwargs)


def call_without_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Inside `pushed_modes`, on a thread that has one mode of each kind. After Ctrl-C, either may stay off."""
    functions, operators = _C._get_function_stack_at(0), _C._get_dispatch_stack_at(0)
    try:
        _C._pop_torch_function_stack()
        _C._pop_torch_dispatch_stack(None)
        return function(*args)
    finally:
        if not _C._len_torch_function_stack():
            _C._push_on_torch_function_stack(functions)
        if not _C._len_torch_dispatch_stack():
            _C._push_on_torch_dispatch_stack(operators)
