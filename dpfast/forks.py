"""Locks and events that a forked child can use, although it has none of the parent's other threads.

Whatever one of those threads held at the fork, or had yet to signal, the child would wait for without end. So every
lock and event of the package is made here. The locks are Python's own, whose `with` is safe from Ctrl-C.
"""

from __future__ import annotations

import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_actions: dict[weakref.ref[Any], Callable[[Any], object]] = {}


def in_child(value: T, action: Callable[[T], object]) -> T:
    """While `value` lives, each forked child starts with `action(value)`. Actions run in the order they were given."""
    _actions[weakref.ref(value, _actions.pop)] = action  # the callback is no Python code, which could swallow Ctrl-C
    return value


def lock() -> threading.RLock:
    """A reentrant lock. In a child it is free, unless the thread that forked holds it."""
    return in_child(threading.RLock(), _free)


class Event:
    """It is set once. Ctrl-C inside a `threading.Event` can leave its lock held, and the next `set` then hangs."""

    def __init__(self) -> None:
        self._is_set, self._gate = False, threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._open()

    def wait(self, timeout: float = math.inf) -> bool:
        """The gate only makes it prompt: if Ctrl-C has left that shut, the flag still shows within a moment."""
        end = time.monotonic() + timeout
        while not self._is_set and (left := end - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 0.1)):
                self._open()  # for the next thread that waits
        return self._is_set

    def _open(self) -> None:
        try:  # noqa: SIM105 - each call comes through here several times
            self._gate.release()
        except RuntimeError:
            pass


def event() -> Event:
    """An event for another thread to set. In a child it is set."""
    return in_child(Event(), Event.set)


class cached_property(functools.cached_property[T]):
    """Before Python 3.12, each of these computes its values under a lock."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = lock()


def _free(held: Any) -> None:
    if held.acquire(blocking=False):
        held.release()
    else:
        held._at_fork_reinit()  # as `threading` and `logging` do with their own


def _start_child() -> None:
    for reference, action in _actions.copy().items():
        if (value := reference()) is not None:
            action(value)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
