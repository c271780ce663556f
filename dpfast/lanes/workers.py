"""Threads that last between calls. All wrappers share them, and they end with the last wrapper."""

from __future__ import annotations

import collections
import contextvars
import functools
import os
import queue
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable

import torch

from .. import forks

# In such a build, even with the GIL on, an object that another thread drops is freed only when its maker next runs.
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

_Message = tuple[Callable[[], None] | None, forks.Event] | None
_Inbox = queue.SimpleQueue[_Message]


class Pool:
    """The threads. Each keeps to one device, where torch gives it cuBLAS and cuDNN handles and plans of its own."""

    def __init__(self) -> None:
        self._lock = forks.lock()
        self._idle: dict[torch.device, list[_Inbox]] = collections.defaultdict(list)
        self._threads: list[tuple[threading.Thread, _Inbox]] = []
        weakref.finalize(self, _stop, self._threads)  # also at exit: a daemon thread inside an op would abort
        forks.in_child(self, Pool._forget_threads)

    def start(self, device: torch.device, task: Callable[[], None], done: forks.Event) -> None:
        """Run `task`, which must not raise, on an idle thread or a new one. So no task ever waits behind another."""
        with self._lock:
            idle = self._idle[device]
            if idle:
                inbox = idle.pop()
            else:
                inbox = _Inbox()
                thread = threading.Thread(target=_serve, args=(inbox, idle), name=f"dpfast {device}", daemon=True)
                self._threads.append((thread, inbox))
                contextvars.Context().run(thread.start)  # or it may inherit this call's context, and keep it alive
            inbox.put((task, done))

    def wake(self) -> None:
        """Let the idle threads free what they made and others have dropped, such as the last call's activations."""
        with self._lock:
            messages = [(inbox, forks.event()) for idle in self._idle.values() for inbox in tuple(idle)]
            for inbox, done in messages:
                inbox.put((None, done))
        for _, done in messages:
            done.wait(1)  # a finalizer that runs there may need a lock that the caller holds

    def _forget_threads(self) -> None:
        for _, inbox in self._threads:  # if forward forked on one, that is all the child has, and it ends with its lane
            inbox.put((functools.partial(os._exit, 0), forks.event()))
        self._idle.clear()
        self._threads.clear()


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    worked = time.monotonic()
    while (message := _receive(inbox, worked)) is not None:
        task, done = message
        if task is not None:
            task()
            del task, message  # the caller expects its tensors to be free once it has dropped them
            worked = time.monotonic()
            idle.append(inbox)
        done.set()


def _receive(inbox: _Inbox, worked: float) -> _Message:
    """Backward drops a lane's activations one by one, so a free thread looks up now and then, ever more rarely."""
    while True:
        try:
            return inbox.get(timeout=min(0.001 + (time.monotonic() - worked) / 32, 0.25) if FREE_THREADED else None)
        except queue.Empty:
            pass


def _stop(threads: list[tuple[threading.Thread, _Inbox]]) -> None:
    for _, inbox in threads:
        inbox.put(None)
    for thread, _ in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join()


_pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()
_sharing = forks.lock()


def shared_pool() -> Pool:
    with _sharing:
        return _pools.get("shared") or _pools.setdefault("shared", Pool())
