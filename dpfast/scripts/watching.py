"""What `run` and `check` share: they see each wrapper's calls, and speak on stderr. Stdout is the script's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .. import wrapper
from ..integrations.labelled import LaneModel
from ..plan import active_lane
from .stand_in import in_force, on_own_code

_pauses: list[None] = []


def watch(observer: Callable[..., None], undo: contextlib.ExitStack) -> None:
    """Before each call, `observer` gets the wrapper, the method and its options, the arguments and the keywords.

    Where a subclass splits by code of its own, the keyword `own_code` has the forward that does so.
    """

    def observe(model: Any, method: str, changes: Any, args: Any, kwargs: Any, **how: Any) -> None:
        if is_observed():
            observer(model, method, changes, args, kwargs, **how)

    for observers in (wrapper.observers, on_own_code):
        observers.append(observe)
        undo.callback(observers.remove, observe)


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


def users_module(model: wrapper.FastDataParallel[Any]) -> nn.Module:
    return model.module.model if isinstance(model.module, LaneModel) else model.module


def unused_options(classes: set[str]) -> list[str]:
    """A misspelt class would otherwise go unnoticed."""
    known = ", ".join(sorted(classes)) or "none"
    names = in_force[0].by_class.keys() - classes if in_force else ()
    return [f"The options for {name} were not used. The classes of the wrapped modules: {known}." for name in names]


def say(*lines: str) -> None:
    """Even if the script has redirected or closed its streams."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"{line}\n" for line in lines))
        sys.stderr.flush()
