"""Threads that last between calls. All wrappers share them, and they end with the last wrapper."""

from __future__ import annotations

import collections
import os
import queue
import threading
import weakref
from collections.abc import Callable

import torch

_Inbox = queue.SimpleQueue["tuple[Callable[[], None], threading.Event] | None"]


class Pool:
    def __init__(self) -> None:
        # A thread keeps to one device, because torch gives each thread its own cuBLAS and cuDNN handles there.
        self._idle: dict[torch.device, list[_Inbox]] = collections.defaultdict(list)
        self._threads: list[tuple[threading.Thread, _Inbox]] = []
        weakref.finalize(self, _stop, self._threads)  # also at exit: a daemon thread inside an op would abort

    def start(self, device: torch.device, task: Callable[[], None], done: threading.Event) -> None:
        """Run `task`, which must not raise, on an idle thread or a new one. So no task ever waits behind another."""
        idle = self._idle[device]
        try:
            inbox = idle.pop()
        except IndexError:
            inbox = _Inbox()
            thread = threading.Thread(target=_serve, args=(inbox, idle), name=f"dpfast {device}", daemon=True)
            self._threads.append((thread, inbox))
            thread.start()
        inbox.put((task, done))

    def _forget_threads(self) -> None:
        self._idle.clear()
        self._threads.clear()


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while (message := inbox.get()) is not None:
        task, done = message
        task()
        del task, message  # the caller expects its tensors to be free once it has dropped them
        idle.append(inbox)
        done.set()


def _stop(threads: list[tuple[threading.Thread, _Inbox]]) -> None:
    for _, inbox in threads:
        inbox.put(None)
    for thread, _ in threads:
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join()


_pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    return _pools.get("shared") or _pools.setdefault("shared", Pool())


def _after_fork() -> None:
    for pool in _pools.values():
        pool._forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
