"""Python's state as each micro-batch found it. A recomputation reads that, and its own writes are lost."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ... import _torch, forks
from ...inputs import numbers_of
from ...pystate.image import Image, Moment, go_back
from ..eager import Task

_HOOKS = (_torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS)
_locks: weakref.WeakKeyDictionary[Image, Any] = weakref.WeakKeyDictionary()  # one for each wrapper


class Past:
    """One call's. With a proof all its shards start from one state, and without one each goes on from the last."""

    def __init__(self, task: Task) -> None:
        self._guard, self._image = task.guard, task.guard.image
        self._lock = _locks.setdefault(self._image, forks.lock())
        self._start: Moment | None = None
        self._objects: list[Any] = []
        if not task.guard.can_undo:
            if task.guard.is_exempt:
                self._look(task)
            self._start = self._image.moment()

    def _look(self, task: Task) -> None:
        """No guard has brought the image up to date, and under `legacy` no watch has shown it any code."""
        snapshot, image = task.snapshot, self._image
        image.token(snapshot.root)
        if task.guard.proof is None:
            hooks = (hook for at in snapshot.hooked for name in _HOOKS for hook in snapshot.states[at][name].values())
            for given in (*hooks, *{type(module).forward for module in snapshot.modules}):
                for function in (given, getattr(given, "func", None), type(given).__call__):
                    if isinstance(function, (types.FunctionType, types.MethodType)):
                        image.enter(function.__code__, function.__globals__)  # type: ignore[union-attr]
        self._objects = numbers_of(task.arguments)[1]
        image.include(self._objects, "an argument")

    def before_shard(self) -> Callable[[], Moment]:
        """Call the result after the shard: the watch may take in further places while it runs."""
        if self._guard.is_exempt and self._start is not None:
            moment = self._image.moment()
            return lambda: moment
        return self._at_start

    def _at_start(self) -> Moment:
        if self._start is None:
            self._start = self._image.moment(at_open=True)
        return self._start

    def close(self) -> None:
        """After the call."""
        self._start = None
        if self._objects:
            self._objects = []
            self._image.close(forget=True)

    @contextlib.contextmanager
    def revisiting(self, moment: Moment) -> Iterator[bool]:
        """Around a recomputation. It says whether other lanes may have written to the state while the shard ran.

        The state is the user's own, so recomputations take turns unless it is as it was, and forward only reads it.
        """
        proof, is_exempt = self._guard.proof, self._guard.is_exempt
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._lock)
            later = go_back(moment)
            if later or is_exempt or (proof is not None and proof.writes):
                stack.callback(go_back, later)
                stack.callback(go_back, moment)
            else:
                stack.close()
            yield is_exempt and bool(later)
