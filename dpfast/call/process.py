"""What a call does to the whole process: to the cycle collector, to other threads' garbage, and at exit."""

from __future__ import annotations

import contextlib
import gc
import os
import weakref
from collections.abc import Iterator, Sequence

import torch

from .. import _torch, forks
from ..lanes import FREE_THREADED, shared_pool
from ..plan import active_lane

_lock = forks.lock()
_used: set[int] = set()  # GPUs that have had a lane with gradients on
_unvisited: set[int] = set()  # those whose autograd thread may hold garbage
_last_backward = -1


@contextlib.contextmanager
def around_call(devices: Sequence[torch.device], objects: int) -> Iterator[None]:
    """`objects` is how many the call is expected to make. Enter it before taking a lock that backward may need."""
    if FREE_THREADED:
        outermost = active_lane() is None and _torch.backward_id() == -1 and not _torch.in_transform()
        (_wake_all if _unvisited and outermost else shared_pool().wake)()  # a backward that fails wakes nobody
    if torch.is_grad_enabled():
        _expect_backward({device.index for device in devices if device.type == "cuda"})
    call = _Allowance()
    try:
        _collector.allow(call, 0 if os.environ.get("DPFAST_TUNE_GC") == "0" else objects)
        yield
    finally:
        _collector.allow(call, 0)
        if FREE_THREADED:
            shared_pool().wake()


class _Allowance:
    """Stands for a call under way. If Ctrl-C keeps it from taking its allowance back, that goes when it does."""


class _Collector:
    """Keeps the calls' own short-lived objects from setting off the cycle collector.

    Reference counts free them all. But each collection on the way promotes them, and that brings on full collections,
    which cost more than the rest of the wrapper together. A forward that makes real garbage is still cleaned up after.
    """

    def __init__(self) -> None:
        self._allowed: weakref.WeakKeyDictionary[_Allowance, int] = weakref.WeakKeyDictionary()
        self._users = self._ours = 0  # the first threshold as the user set it, and as we last did

    def allow(self, call: _Allowance, objects: int) -> None:
        with _lock:
            young, *older = gc.get_threshold()
            if young != self._ours:
                self._users = young
            if objects:
                self._allowed[call] = objects
            else:
                self._allowed.pop(call, None)
            self._ours = self._users and self._users + sum(self._allowed.values())  # 0 turns collection off
            gc.set_threshold(self._ours, *older)


_collector = _Collector()


def _expect_backward(indices: set[int]) -> None:
    with _lock:
        _torch.await_at_exit(indices)
        _used.update(indices)
        _unvisited.update(indices)


def free_after_backward() -> None:
    """In a backward pass. Free-threaded Python frees an object only when its maker runs, so wake all at the end."""
    global _last_backward
    if FREE_THREADED and _last_backward != _torch.backward_id():
        _last_backward = _torch.backward_id()
        _expect_backward(_used)  # another pass through the same call may have been first
        _torch.after_backward(lambda: _torch.after_backward(_wake_all))  # after the callbacks that drop gradients


def _wake_all() -> None:
    with _lock:
        indices = sorted(_unvisited)
        _unvisited.clear()
    for _ in range(2):  # what one thread frees may hold the last reference to what another made
        shared_pool().wake()
        if indices:
            _torch.visit_autograd_threads(indices)
