"""The part of the watch that sees each Python function start. It shows which state forward can reach."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from .. import _torch, forks, plan
from ..pystate.image import Image
from ..pystate.trace import is_platform
from .tags import Rows
from .vetted import Vetted, vetted
from .watched import Watched

_Action = Callable[[types.FrameType], Any]
# What these do, such as a first import, is no part of forward.
_ASIDES = ("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "logging")
_SEEDING = ("seed", "seed_all", "manual_seed", "manual_seed_all", "set_rng_state")
_FRESH = (random.Random.seed.__code__, random.SystemRandom.random.__code__, random.SystemRandom.getrandbits.__code__)
_CACHING = inspect.unwrap(parametrize.cached).__code__
_SPAWNS = (threading.Thread.start.__code__, ThreadPoolExecutor.submit.__code__)

_local = threading.local()
_shadowed: dict[tuple[int, str], int] = {}  # how many watches need a built-in replaced in a module's globals
_shadowing = forks.lock()
# A call that runs once follows the batch size too, and sets this to what marks a tensor's length.
len_marker: contextvars.ContextVar[Callable[[Tensor, int], int] | None] = contextvars.ContextVar("len", default=None)


def _len(value: Any, /) -> Any:
    """The built-in insists on a real int, so a module that calls it gets this one while the watch is on."""
    length = len(value)
    watched: Watched | None = getattr(_local, "watched", None)
    if watched is None:
        return mark(value, length) if isinstance(value, Tensor) and (mark := len_marker.get()) else length
    if not isinstance(value, Tensor) or not watched.is_following or watched.depth:
        return length
    with _torch.no_functions():
        tag = watched.tags.of(value)
    return watched.counts.of(length, tag.batch) if type(tag) is Rows and tag.cut.axis == 0 else length


def _print(*values: Any, **options: Any) -> None:
    """People print from forward to see each lane at work."""
    if (watched := getattr(_local, "watched", None)) is not None:
        watched.beyond_ops("prints")
    print(*values, **options)  # noqa: T201


_STAND_INS: dict[str, Any] = {"len": _len, "print": _print}


class Shadows:
    """Puts stand-ins for built-ins among some modules' globals, for as long as any thread needs them there."""

    def __init__(self) -> None:
        self._spaces: dict[tuple[int, str], dict[str, Any]] = {}

    def add(self, space: dict[str, Any], name: str) -> None:
        key = id(space), name
        with _shadowing:
            if key not in self._spaces and space.setdefault(name, _STAND_INS[name]) is _STAND_INS[name]:
                self._spaces[key] = space
                _shadowed[key] = _shadowed.get(key, 0) + 1

    def remove(self) -> None:
        with _shadowing:
            while self._spaces:
                key, space = self._spaces.popitem()
                _shadowed[key] -= 1
                if not _shadowed[key]:
                    del _shadowed[key]
                    space.pop(key[1], None)


def require_whole_batch(reason: str) -> None:
    """From dpfast's own code inside forward: replicas will not do. It does nothing unless the watch is on."""
    watched: Watched | None = getattr(_local, "watched", None)
    if watched is not None and not watched.is_exempt:
        watched.stop(reason)


def _trace(frame: types.FrameType, event: str, arg: Any) -> Any:
    """A function that lasts. Python only borrows the one that it is calling, and a bound method could be freed."""
    frames: Frames | None = getattr(_local, "frames", None)
    return None if frames is None else frames.enter(frame, event, arg)


class Frames:
    """A trace function. It asks for no lines, and passes each event on to a debugger's or a coverage tool's."""

    def __init__(self, watched: Watched, image: Image, loosen: Callable[[], None]) -> None:
        self._watched, self._image, self._loosen = watched, image, loosen
        self._actions: dict[int, _Action | None] = {}  # by the code's id
        self._codes: list[types.CodeType] = []
        self._shadows = Shadows()
        self._previous: Any = None
        self._aside = 0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        previous, outer = sys.gettrace(), vars(_local).copy()
        self._previous = None if previous is _trace else previous
        try:
            _local.watched, _local.frames = self._watched, self
            # From Python 3.12, each change of the trace function makes all code be instrumented anew.
            self._watched.idle_tracer = _trace if previous is None and sys.version_info < (3, 12) else None
            sys.settrace(_trace)
            yield
        finally:
            self._watched.idle_tracer = None
            if sys.gettrace() in (_trace, None):  # or else forward has started a debugger
                sys.settrace(previous if previous is _trace else self._previous)
            _local.watched, _local.frames = outer.get("watched"), outer.get("frames")
            self._shadows.remove()

    def enter(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        theirs = None
        if self._previous is not None:
            previous, self._previous = self._previous, None  # if it raises, it is over, as in Python
            theirs, self._previous = previous(frame, event, arg), previous
            sys.settrace(_trace)  # coverage's puts itself back
        if self._watched.depth or self._aside:
            return theirs
        key = id(frame.f_code)
        action = self._actions[key] if key in self._actions else self._learn(frame)
        return (action(frame) if action else None) or theirs

    def _learn(self, frame: types.FrameType) -> _Action | None:
        code, space = frame.f_code, frame.f_globals
        module = str(space.get("__name__"))
        self._codes.append(code)
        action = self._actions[id(code)] = self._action(code, module)
        if _torch.is_compiler_entry(module, code.co_name):
            self._watched.is_distorted = True
        elif code is nn.TransformerEncoder.forward.__code__ and not torch.is_grad_enabled():
            self._watched.is_distorted = True  # a mode keeps it from its fast path, which gives other padding
        elif not is_platform(module):
            with self._unseen():
                self._image.enter(code, space)
            for name in _STAND_INS.keys() & code.co_names:
                self._shadows.add(space, name)
            if "current_lane" in code.co_names:
                self._watched.exempt()
            if self._image.streams and self._watched.is_following:
                self._watched.stop(f"forward can use {self._image.streams[0]}, which every lane would do again")
        return action

    def _action(self, code: types.CodeType, module: str) -> _Action | None:
        if module in _ASIDES:
            return self._set_aside
        if code in (plan.current_lane.__code__, threading.Barrier.wait.__code__):
            return self._exempt
        if code is threading.Condition.wait.__code__:
            return lambda _: self._loosen()  # it may be waiting for another lane
        if module in ("torch.random", "torch.cuda.random") and code.co_name in _SEEDING:
            return self._seed
        if code in _FRESH:
            return self._seed
        if code is forward_ad.enter_dual_level.__code__:
            return lambda _: self._alone("uses forward-mode AD, which has one level for all threads")
        if code is _CACHING:
            return lambda _: self._alone("caches parametrizations, in one table for all threads")
        if code in _SPAWNS:
            return self._spawn
        if module == "dpfast.call.pipeline":
            return lambda _: self._alone("calls another wrapper")
        return functools.partial(self._vet, own) if (own := vetted(code, module)) else None

    def _set_aside(self, frame: types.FrameType) -> Any:
        def leave(_: Any) -> None:
            self._aside -= 1
            self._watched.depth -= 1
            self._watched.paused -= 1

        self._aside += 1
        self._watched.depth += 1
        self._watched.paused += 1
        return _on_return(frame, leave)

    def _exempt(self, frame: types.FrameType) -> None:
        self._watched.exempt()
        if frame.f_code is not plan.current_lane.__code__:
            self._loosen()

    def _alone(self, deed: str) -> None:
        if not self._watched.is_exempt:
            self._watched.stop(f"forward {deed}")

    def _spawn(self, frame: types.FrameType) -> None:
        caller = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
        if self._watched.is_following and not (is_platform(caller) or caller.startswith("tqdm")):
            self._watched.stop("forward gives work to another thread")

    def _seed(self, frame: types.FrameType) -> None:
        """Every lane would then draw the same numbers. A checkpoint's recomputation only restores its own."""
        watched = self._watched
        if watched.base is None and frame.f_code.co_name == "set_rng_state":  # in a probe
            watched.has_restored = True
        elif watched.is_following and not (watched.is_alone or _torch.backward_id() != -1):
            watched.stop("forward seeds a generator")

    def _vet(self, rule: Vetted, frame: types.FrameType) -> Any:
        def leave(result: Any) -> None:
            self._watched.paused -= 1
            if result is not None:  # as it is after an error
                with self._unseen():
                    finish(result)

        with self._unseen():
            finish: Any = self._watched.is_following and rule(frame.f_locals, self._watched.tags)
        if not finish:
            return None
        self._watched.paused += 1
        return _on_return(frame, leave)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        with _torch.no_functions(), _torch.no_dispatch():
            yield


def _on_return(frame: types.FrameType, leave: Callable[[Any], None]) -> Callable[..., Any]:
    def trace(_: types.FrameType, event: str, arg: Any) -> None:
        if event == "return":
            leave(arg)

    frame.f_trace_lines = False
    return trace
