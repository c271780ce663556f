"""The names that a piece of code looks up, and whether it has others that only running it would tell."""

from __future__ import annotations

import dis
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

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


class Lookups(NamedTuple):
    """Only text, so that it keeps no code alive."""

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
