"""Pauses the cycle collector, which runs other people's finalizers and callbacks in whichever thread sets it off."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from .. import forks

_changing = forks.lock()
_pauses: dict[object, bool] = {}  # each says whether the collector ran before the first of them


@contextlib.contextmanager
def paused() -> Iterator[None]:
    token = object()
    try:
        with _changing:
            _pauses[token] = gc.isenabled() or any(_pauses.values())
            gc.disable()
        yield
    finally:
        with _changing:
            if _pauses.pop(token, False) and not _pauses:
                gc.enable()
