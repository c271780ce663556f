"""The attribute through which `nn.Module.compile` takes over a module's calls. Copies and pickles leave it out."""

from __future__ import annotations

from typing import Any

from torch import nn

REPLACEMENT = "_compiled_call_impl"  # on a release that lacks it, setting it has no effect


def call_unreplaced(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the call would have done: the module's hooks, and its forward."""
    return module._call_impl(*args, **kwargs)
