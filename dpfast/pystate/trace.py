"""Which Python code forward runs, and whether it calls something that a replay could not repeat."""

from __future__ import annotations

import contextlib
import cProfile
import dis
import functools
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import collector
from .refusal import Refusal

_PLATFORM = frozenset({"torch", "numpy", "dpfast", *sys.stdlib_module_names})
_DRAWS = "draws random numbers on the CPU", "Draw them on the GPU with torch, or pass them in as a tensor."
_HOOKS = "registers a hook on a tensor", "Use a torch.autograd.Function, or drop the option."
_SEEDS = "sets a random generator's state", "With torch.utils.checkpoint, pass preserve_rng_state=False if you can."
_OUTSIDE = "reaches outside the program", "Move that out of forward."
_CLOCK = "reads the clock", "Move that out of forward."

# Functions written in C, by the module or the class that they belong to, and then by their name alone.
_BY_OWNER = {
    "time": _CLOCK,
    "_random": _DRAWS,
    **dict.fromkeys(("posix", "nt", "io", "_io", "_socket", "_queue"), _OUTSIDE),
}
_BY_NAME = {
    "urandom": _DRAWS,
    **dict.fromkeys(("now", "utcnow", "today"), _CLOCK),
    **dict.fromkeys(("print", "input", "start_new_thread", "start_joinable_thread"), _OUTSIDE),
    **dict.fromkeys(("register_hook", "register_prehook", "retain_grad"), _HOOKS),
}
# What these modules do, such as a first import, is no part of forward.
_ASIDES = ("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "dpfast.runners.graphs.recorder")
_SETTERS = frozenset({"seed", "manual_seed", "set_state", "set_offset", "graphsafe_set_state"})
_BY_CODE = {
    Tensor.register_hook.__code__: _HOOKS,
    Tensor.register_post_accumulate_grad_hook.__code__: _HOOKS,
    logging.LogRecord.__init__.__code__: _OUTSIDE,
}


def is_platform(module: object) -> bool:
    """Whether a module's name is torch's, NumPy's or Python's own. Their inner data are none of the model's state."""
    return isinstance(module, str) and module.partition(".")[0] in _PLATFORM


def can_trace() -> bool:
    """False under a profiler that could not be put back."""
    present = sys.getprofile()
    return present is None or callable(present) or isinstance(present, cProfile.Profile)


class Trace:
    """The code that one wrapper's module has run so far, and the names that it mentions."""

    def __init__(self) -> None:
        self.globals: dict[types.CodeType, dict[int, dict[str, Any]]] = {}  # equal code may stand in several modules
        self.names = {"__call__"}
        self.own_names: set[str] = set()  # those of code that is not the platform's
        self.classes: set[type] = set()  # of the arguments
        self.size = self.own_size = 0  # the first grows whenever any of these does, the other with the user's code

    def add(self, method: str, classes: set[type]) -> None:
        if method not in self.names or not classes <= self.classes:
            self.names.add(method)
            self.classes |= classes
            self.size += 1

    @contextlib.contextmanager
    def following(self) -> Iterator[list[Refusal]]:
        """Follow this thread. The list gets what stands against a replay."""
        seen: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        objections: list[Refusal] = []

        aside: types.FrameType | None = None

        def see(frame: types.FrameType, event: str, function: Any) -> None:
            nonlocal aside
            if aside is not None:
                if event == "return" and frame is aside:
                    aside = None
            elif event == "call" and id(frame.f_code) not in seen:
                if frame.f_globals.get("__name__") in _ASIDES:
                    aside = frame
                else:
                    seen[id(frame.f_code)] = frame.f_code, frame.f_globals
                    if deed := _BY_CODE.get(frame.f_code):
                        objections.append(_objection(deed, frame.f_code.co_name.replace("__init__", "logging")))
            elif event == "c_call" and not objections and (deed := _deed(function)):
                objections.append(_objection(deed, function.__name__))

        previous = sys.getprofile()
        with collector.paused():
            try:
                sys.setprofile(see)
                yield objections
            finally:
                sys.setprofile(previous if callable(previous) else None)
                if isinstance(previous, cProfile.Profile):
                    previous.enable()
        for code, space in seen.values():
            self._learn(code, space)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Follow this thread, and then raise the first objection."""
        with self.following() as objections:
            yield
        if objections:
            raise objections.pop(0)

    def _learn(self, code: types.CodeType, space: dict[str, Any]) -> None:
        module = str(space.get("__name__"))
        if id(space) in self.globals.get(code, ()) or module.partition(".")[0] == "dpfast":
            return
        self.globals.setdefault(code, {})[id(space)] = space
        names = {*code.co_names, *_strings(code.co_consts)}  # `getattr(self, "scale")` has its name as a constant
        self.names |= names | {code.co_name}
        if not is_platform(module):
            self.own_names |= names
            self.own_size += 1
        self.size += 1


@functools.lru_cache(maxsize=4096)
def outer_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The global variables that a function uses, and the modules that it imports."""
    steps = list(dis.get_instructions(code))
    variables = frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    return variables, frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)


def _deed(function: Any) -> tuple[str, str] | None:
    name, owner = function.__name__, getattr(function, "__self__", None)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if type(owner) is types.ModuleType:
        return None if name == "fspath" else _BY_OWNER.get(owner.__name__)
    if name in _SETTERS and type(owner) is torch.Generator:
        return _SEEDS
    return _class_deed(type(owner))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _class_deed(cls: type) -> tuple[str, str] | None:
    return next((_BY_OWNER[base.__module__] for base in cls.__mro__ if base.__module__ in _BY_OWNER), None)


def _objection(deed: tuple[str, str], name: str) -> Refusal:
    return Refusal(f"it {deed[0]} with {name}(), which a replay would not do again", deed[1], deed[0])


def drawing(generator: str) -> Refusal:
    reason = f"it draws random numbers on the CPU from {generator}, which a replay would not do again"
    return Refusal(reason, _DRAWS[1], _DRAWS[0])
