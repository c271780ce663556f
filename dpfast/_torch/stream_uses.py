"""Tells when code outside dpfast asks for a stream or switches to one. Torch has no hook for that.

All its Python functions for streams end in a few private ones, which are wrapped while there is a listener.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .. import forks
from .compiler import never_compiled
from .fallback import Feature

_PACKAGE = __name__.partition(".")[0] + "."
_listening = Feature(
    "stream_uses",
    *(f"torch._C._cuda_{name}" for name in ("getCurrentStream", "getDefaultStream", "setStream")),
    *(f"torch._C._accelerator_{name}" for name in ("getStream", "setStream")),
    "torch.cuda.Stream.__enter__",
    without="lanes wait for all their weights at once",
)


class Listener(Protocol):
    def on_stream_use(self) -> None:
        """Called after the use, on its thread, which may be any."""


_listeners: set[weakref.ref[Listener]] = set()
_wrapping = forks.lock()
_stays_wrapped = False
_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}  # by owner and name: what the owner had itself, and its wrapper


def listen(listener: Listener) -> bool:
    """Until `stop_listening`, or until it is freed. Returns False on a release where that cannot be done."""
    if not _listening.works():
        return False
    with _wrapping:
        if not _listeners:
            _wrap_all()
        _listeners.add(weakref.ref(listener, _listeners.discard))
    return True


def stop_listening(listener: Listener) -> None:
    """The last one leaves torch as it was."""
    with _wrapping:
        _listeners.discard(weakref.ref(listener))
        for (owner, name), (own, telling) in () if _listeners or _stays_wrapped else _replaced.items():
            if vars(owner).get(name) is telling:
                delattr(owner, name) if own is None else setattr(owner, name, own)


def stay_wrapped() -> None:
    """From now on. The guards of CUDA graphs would take each new wrapping for a change to what forward reads."""
    global _stays_wrapped
    if _listening.works():
        with _wrapping:
            _stays_wrapped = True
            _wrap_all()


@functools.cache
def _places() -> list[tuple[Any, str]]:
    return [(pkgutil.resolve_name(path), name) for path, _, name in (api.rpartition(".") for api in _listening.apis)]


def _wrap_all() -> None:
    for owner, name in _places():
        if (function := getattr(owner, name)) not in _replaced.get((owner, name), ())[1:]:
            _replaced[owner, name] = vars(owner).get(name), _telling(function)
            setattr(owner, name, _telling(function))


@functools.cache
def _telling(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _listeners and not _is_ours(sys._getframe().f_back):
            _tell()
        return result

    return call


def _is_ours(frame: types.FrameType | None) -> bool:
    """Whether dpfast made the call, directly or through `torch.cuda`."""
    while frame is not None:
        if not (module := frame.f_globals.get("__name__") or "").startswith("torch.cuda"):
            return module.startswith(_PACKAGE)
        frame = frame.f_back
    return False


@never_compiled
def _tell() -> None:
    for reference in _listeners.copy():
        if (listener := reference()) is not None:
            listener.on_stream_use()
