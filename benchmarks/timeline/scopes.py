"""Mark in a recording whose code each thread is running: the wrapper's own, its C++, or the model's.

A profile hook does this from the names of modules, so both wrappers are treated alike.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

from dpfast import forks
from tests.vgpu import recording


class Scope(NamedTuple):
    """`owner` is "python" or "native" for a wrapper's code, and "" for what would also run without one."""

    tag: str
    owner: str = ""


MODEL = Scope("model")
# The ways back from a wrapper into code that would also run without it.
_EXITS = {("torch.nn.modules.module", "_wrapped_call_impl"), ("torch.autograd.graph", "_engine_run_backward")}
# These run other threads, and wait for them.
_FORKS = {
    ("dpfast.lanes.parallel_apply", "run"),
    ("torch.nn.parallel.parallel_apply", "parallel_apply"),
    ("torch.autograd.graph", "_engine_run_backward"),
}
_SET, _WAIT = forks.Event.set.__code__, forks.Event.wait.__code__
_SERVANTS = ("tree", "kernels", "_torch", "links", "follow")  # these parts of dpfast take their caller's tag
_BINARIES = ("dpfast._C", "torch._ops.dpfast_tape")
_TORCH_NATIVES = ("_broadcast", "_scatter", "_gather", "_nccl")  # what torch.nn.parallel.comm calls in torch._C


@functools.cache
def _scope_of(module: str, function: str, caller: Scope) -> Scope:
    package, *parts = module.split(".")
    if package == "dpfast" and parts:
        return caller if parts[0] in _SERVANTS and caller.owner else Scope(".".join(parts[:2]), "python")
    if module.startswith("torch.nn.parallel."):
        return caller if parts[2] in ("comm", "_functions") and caller.owner else Scope(parts[2], "python")
    if module.startswith("torch.optim."):
        return Scope("torch.optim")
    return MODEL if (module, function) in _EXITS else caller


def _is_native(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    return module in _BINARIES or (module == "torch._C" and function.__name__.startswith(_TORCH_NATIVES))


@contextlib.contextmanager
def _visible_methods() -> Iterator[None]:
    """A profile hook does not hear of a call to a pybind11 method, but it does of a call to the function inside."""

    def plain(function: Any) -> Any:
        return lambda *args, **kwargs: function(*args, **kwargs)

    members = vars(sys.modules["dpfast._C"]).values() if "dpfast._C" in sys.modules else ()
    with contextlib.ExitStack() as stack:
        for owner in (member for member in members if isinstance(member, type)):
            for name, method in list(vars(owner).items()):
                if hasattr(method, "__func__") and not name.startswith("_") and not isinstance(method, staticmethod):
                    stack.enter_context(mock.patch.object(owner, name, plain(method.__func__)))
        yield


def _name(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__") or "", frame.f_code.co_name


def _stack_of(frame: FrameType | None) -> list[Scope]:
    if frame is None:
        return [MODEL]
    stack = _stack_of(frame.f_back)
    return [*stack, _scope_of(*_name(frame), stack[-1])]


class Marker:
    """Make it before the wrapper starts its threads: a thread can be given a profile hook only as it begins."""

    def __init__(self) -> None:
        self._stacks: dict[threading.Thread, list[Scope]] | None = None
        self._done = False
        threading.setprofile(self._hook)

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Add the lines `scope`, `fork`, `join`, `signal` and `await` in one block. After it, all run at full speed."""
        with _visible_methods():
            self._stacks = {}
            sys.setprofile(self._hook)
            try:
                yield
            finally:
                sys.setprofile(None)
                threading.setprofile(None)  # type: ignore[arg-type]
                self._stacks, self._done = None, True

    def _hook(self, frame: FrameType, event: str, argument: Any) -> None:
        if (stacks := self._stacks) is None:
            if self._done:
                sys.setprofile(None)
            return
        if (stack := stacks.get(thread := threading.current_thread())) is None:
            stack = stacks[thread] = _stack_of(frame.f_back if event == "call" else frame)
            recording.note("scope", *stack[-1])
        before = stack[-1]
        if event == "call":
            stack.append(_scope_of(*(name := _name(frame)), before))
            if name in _FORKS:
                recording.note("fork")
            elif frame.f_code is _SET:
                recording.note("signal", id(frame.f_locals["self"]))
        elif event == "return":
            stack.pop()
            if _name(frame) in _FORKS:
                recording.note("join")
            elif frame.f_code is _WAIT and argument:
                recording.note("await", id(frame.f_locals["self"]))
        elif before.owner == "native":
            stack.pop()
        elif event == "c_call" and _is_native(argument):
            stack.append(Scope(before.tag, "native"))
        if stack[-1] != before:
            recording.note("scope", *stack[-1])
