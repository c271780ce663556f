"""Which thread runs which lane. The caller runs the first itself; lanes that share a device take turns.

The other threads last between calls. All wrappers share them, and they end with the last wrapper.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import os
import queue
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch, forks
from ..errors import free_frames
from ..plan import Lane
from .barrier import Abandoned, LaneBarrier
from .modes import Modes
from .workspaces import Start, Workspaces

# In such a build, even with the GIL on, an object that another thread drops is freed only when its maker next runs.
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

_Message = tuple[Callable[[], None] | None, forks.Event] | None
_Inbox = queue.SimpleQueue[_Message]


class ThreadPool:
    """The threads. Each keeps to one device, where torch gives it cuBLAS and cuDNN handles and plans of its own."""

    def __init__(self) -> None:
        self._lock = forks.lock()
        self._idle: dict[torch.device, list[_Inbox]] = collections.defaultdict(list)
        self._threads: list[tuple[threading.Thread, _Inbox]] = []
        weakref.finalize(self, _stop, self._threads)  # also at exit: a daemon thread inside an op would abort
        forks.in_child(self, ThreadPool._forget_threads)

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


_pools: weakref.WeakValueDictionary[str, ThreadPool] = weakref.WeakValueDictionary()
_sharing = forks.lock()


def shared_pool() -> ThreadPool:
    with _sharing:
        return _pools.get("shared") or _pools.setdefault("shared", ThreadPool())


class Job(NamedTuple):
    """What one lane is to run. A `shortcut` comes first, in none of the caller's modes. True ends the job."""

    lane: Lane
    run: Callable[[], Any]
    shortcut: Callable[[], bool] | None = None


class Failure(NamedTuple):
    """A lane's error, as it comes back from its thread."""

    lane: Lane
    error: BaseException


def turn_groups(lanes: Sequence[Lane], in_turn: bool) -> list[Hashable]:
    """Lanes on one device share its random generator, so their order must be fixed for a seed to repeat a run."""
    return [None if in_turn else lane.device for lane in lanes]


class LaneThreads:
    """Runs the jobs of one wrapper's calls."""

    def __init__(self) -> None:
        self._pool = shared_pool()
        self._workspaces = Workspaces()
        self._running: list[forks.Event] = []

    def run(self, jobs: Sequence[Job], modes: Modes, in_turn: bool, barrier: LaneBarrier | None) -> list[Any] | Failure:
        """Each job's result, or the first lane's failure. After Ctrl-C, the other lanes end in the background."""
        teams: dict[Hashable, list[int]] = {}
        for seat, group in enumerate(turn_groups([job.lane for job in jobs], in_turn)):
            teams.setdefault(seat if barrier else group, []).append(seat)
        own, *others = teams.values()
        outcomes: list[Any] = [None] * len(jobs)
        if others and jobs[0].lane.device.type == "cuda":
            _torch.load_linalg()
        devices = [job.lane.device for job in jobs]
        run = functools.partial(_work, jobs, outcomes=outcomes, barrier=barrier, modes=modes)
        tasks = [(devices[seats[0]], functools.partial(contextvars.copy_context().run, run, seats)) for seats in others]
        try:
            if kind := self._workspaces.lacking(devices, len(teams), modes):
                with contextlib.closing(Start(modes)) as start:
                    for device, task in tasks:
                        start.on_worker(device, task, functools.partial(self._start, device))
                    start.on_caller([devices[own[0]]] if others else [], list(dict.fromkeys(devices)))
                self._workspaces.served(kind)
            else:
                for device, task in tasks:
                    self._start(device, task)
            _work(jobs, own, outcomes, barrier, None)
            self.drain()
        except BaseException:
            if barrier:
                barrier.abandon()
            raise
        failure = next((outcome for outcome in outcomes if type(outcome) is Failure), None)
        if failure is None:
            return outcomes
        outcomes.clear()  # the error's frames refer to this list
        return failure

    def _start(self, device: torch.device, task: Callable[[], None]) -> None:
        done = forks.event()
        self._pool.start(device, task, done)
        self._running.append(done)

    def drain(self) -> None:
        """Wait for the lanes of this call, or of one that was interrupted."""
        while self._running:
            if self._running[-1].wait(0.1):  # on Windows, only a wait that ends lets Ctrl-C through
                self._running.pop()


def _work(
    jobs: Sequence[Job], seats: list[int], outcomes: list[Any], barrier: LaneBarrier | None, modes: Modes | None
) -> None:
    """`modes` is None on the caller's own thread, where Ctrl-C must not be kept waiting."""
    for seat in seats:
        lane, run, shortcut = jobs[seat]
        try:
            if shortcut is not None and shortcut():
                continue
            with modes.on_worker() if modes else contextlib.nullcontext(), _on_device(lane.device):
                if barrier:
                    barrier.enter(seat)
                outcomes[seat] = run()
        except Abandoned:
            return
        except BaseException as error:
            if barrier:
                barrier.abandon()
            if modes is None and not isinstance(error, Exception):
                raise
            # Here and now: a frame may hold a generator that undoes this thread's state as it closes, as
            # `checkpoint` does in torch 2.11, and the thread will serve later calls.
            free_frames(error)
            outcomes[seat] = Failure(lane, error)
            return
        if barrier:
            barrier.leave(seat)


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()
