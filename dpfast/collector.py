"""Keeps a call's own short-lived objects from setting off the cycle collector.

A call makes thousands of them, and reference counts free them all. But each collection on the way promotes them, and
that brings on full collections, which cost more than the rest of the wrapper together.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_changing = threading.RLock()


@contextlib.contextmanager
def allowance(objects: int) -> Iterator[None]:
    """Let `objects` more be made before a collection. A forward that makes real garbage is still cleaned up after."""
    _add(objects)
    try:
        yield
    finally:
        _add(-objects)


def _add(objects: int) -> None:
    with _changing:
        young, *older = gc.get_threshold()
        if young and young + objects > 0:  # 0 means that the user has turned collection off
            gc.set_threshold(young + objects, *older)
