"""Which Python code forward runs, which names that code looks up, and whether it calls what a replay could not repeat.

A profile function sees each call. The names come from the code objects, and they only bound a walk: code that may
compute a name has all that it could reach guarded.
"""

from __future__ import annotations

import contextlib
import cProfile
import dis
import gc
import itertools
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import forks
from .allowlist import BY_CODE, acts_for_library, effect_of, is_library, is_platform, may_give_setting
from .guards import Refusal

# What these modules do, such as a first import, is no part of forward.
ASIDES = {"importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "dpfast.runners.graphs.recorder"}
_WATCH = "dpfast.watch"  # it runs inside forward, but a call that it passes on has been seen where it was made
_MAX_MEMBERS = 64
_LOADS = r"LOAD_\w+ (LOAD_ATTR )*"
_WITH_CONSTANT = re.compile(rf"{_LOADS}LOAD_CONST ((PRE)?CALL\w*:2|{_LOADS}(PRE)?CALL\w*:3) ")
# The ways to read an attribute by a value, each with the instructions that follow it where it reads only what the code
# mentions: `getattr(a.b, "c")`, `getattr(a.b, "c", d)`, `a.__dict__["c"]`, `c in a.__dict__` and `a.__dict__.update`.
_LOOKERS = {
    "getattr": _WITH_CONSTANT,
    "hasattr": _WITH_CONSTANT,
    "__dict__": re.compile("LOAD_CONST (BINARY|STORE)_|CONTAINS_OP|update "),
    **dict.fromkeys(("vars", "dir", "__getattribute__", "__getstate__", "attrgetter", "methodcaller")),
}

_changing = forks.lock()
_pauses: dict[object, bool] = {}  # each says whether the collector ran before the first of them


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause the cycle collector, which runs other people's finalizers in whichever thread sets it off."""
    token = object()
    try:
        with _changing:
            _pauses[token] = gc.isenabled() or any(_pauses.values())
            gc.disable()
        yield
    finally:
        with _changing:
            if _pauses.pop(token, False) and not _pauses:
                gc.enable()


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
        self.searched: set[Any] = set()  # the Python modules and classes of objects that code had as it computed names
        self.getters: set[Callable[[], Any]] = set()  # of torch's settings
        self.size = self.own_size = 0  # the first grows whenever any of these does, the other with the user's code
        self.own_runs = 0  # grows whenever the user's code has run, new or not

    @property
    def computes_names(self) -> bool:
        """Whether any code may read attributes that it does not mention."""
        return bool(self.searched)

    def add(self, method: str, classes: set[type]) -> None:
        if method not in self.names or not classes <= self.classes:
            self.names.add(method)
            self.classes |= classes
            self.size += 1

    @contextlib.contextmanager
    def following(self) -> Iterator[list[Refusal]]:
        """Follow this thread. The list gets what stands against a replay."""
        seen: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any], bool]] = {}
        at_hand: set[Any] = set()
        getters: set[Any] = set()
        objections: list[Refusal] = []

        aside: types.FrameType | None = None

        def see(frame: types.FrameType, event: str, function: Any) -> None:
            nonlocal aside
            if aside is not None:
                if event == "return" and frame is aside:
                    aside = None
            elif event == "call":
                code, space = frame.f_code, frame.f_globals
                if (known := seen.get((id(code), id(space)))) is None:
                    if (module := space.get("__name__")) in ASIDES:
                        aside = frame
                        return
                    known = seen[id(code), id(space)] = code, space, not is_library(module) and lookups(code).computes
                    if effect := BY_CODE.get(code):
                        objections.append(effect.refusal(code.co_name.replace("__init__", "logging")))
                if known[2] and not acts_for_library(frame):
                    at_hand.update(_searchable([*frame.f_locals.values(), *map(space.get, code.co_names)]))
            elif event == "c_call" and not objections and frame.f_globals.get("__package__") != _WATCH:
                if effect := effect_of(function, frame):
                    objections.append(effect.refusal(function.__name__))
                elif may_give_setting(function):
                    getters.add(function)

        previous = sys.getprofile()
        with paused():
            try:
                sys.setprofile(see)
                yield objections
            finally:
                sys.setprofile(previous if callable(previous) else None)
                if isinstance(previous, cProfile.Profile):
                    previous.enable()
        for code, space, _ in seen.values():
            self._learn(code, space)
        if not (at_hand <= self.searched and getters <= self.getters):
            self.searched |= at_hand
            self.getters |= getters
            self.size += 1

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Follow this thread, and then raise the first objection."""
        with self.following() as objections:
            yield
        if objections:
            raise objections.pop(0)

    def _learn(self, code: types.CodeType, space: dict[str, Any]) -> None:
        module = str(space.get("__name__"))
        self.own_runs += not is_platform(module)
        if id(space) in self.globals.get(code, ()) or module.partition(".")[0] == "dpfast":
            return
        self.globals.setdefault(code, {})[id(space)] = space
        names = lookups(code).names
        self.names |= names | {code.co_name}
        if not is_platform(module):
            self.own_names |= names
            self.own_size += 1
        self.size += 1


def _searchable(values: list[Any]) -> Iterator[Any]:
    """Never nothing. Python's own containers would stand for all of their kind, so their members stand for them."""
    yield object
    for value in values:
        if issubclass(type(value), types.ModuleType):
            yield object if is_platform(vars(value).get("__name__")) else value
        elif type(value) in (list, tuple, dict):
            members = itertools.islice(value.values() if type(value) is dict else value, _MAX_MEMBERS)
            yield from {*map(type, members)} - {list, tuple, dict}
        else:
            yield type(value)


class Lookups(NamedTuple):
    """The names that a piece of code looks up. It has only text, so that it keeps no code alive."""

    names: frozenset[str]  # all that it mentions: `getattr(self, "scale")` has its name as a constant
    strings: frozenset[str]  # its constants that could be names
    variables: frozenset[str]  # global or built in
    imports: frozenset[str]
    computes: bool  # whether it may read attributes that it does not mention


_known: weakref.WeakKeyDictionary[types.CodeType, Lookups] = weakref.WeakKeyDictionary()


def lookups(code: types.CodeType) -> Lookups:
    return _known.get(code) or _known.setdefault(code, _read(code))


def _read(code: types.CodeType) -> Lookups:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    strings = frozenset(_strings(code.co_consts))
    names = strings.union(code.co_names)
    computes = not strings.isdisjoint(_LOOKERS) or any(_computes(steps, index) for index in range(len(steps)))
    variables = frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    imports = frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")
    return Lookups(names, frozenset(filter(str.isidentifier, strings)), variables, imports, computes)


def _computes(steps: list[dis.Instruction], index: int) -> bool:
    step = steps[index]
    if step.opcode not in dis.hasname or step.argval not in _LOOKERS:
        return step.opname == "MATCH_CLASS"
    literal = _LOOKERS[step.argval]
    return literal is None or not literal.match("".join(map(_spelt, steps[index + 1 : index + 12])))


def _spelt(step: dis.Instruction) -> str:
    if step.opcode in dis.hasname and step.argval == "update":
        return "update "
    return f"{step.opname}:{step.arg} " if "CALL" in step.opname else f"{step.opname} "


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
            if "." in constant and " " not in constant:  # a path of attributes, as `get_submodule` and `format` take
                yield from re.findall(r"\w+", constant)
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)
