"""The ways in which forward could notice that its module is a replica, since other objects know the user's own."""

from __future__ import annotations

import types
import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import nn

from .walk import TABLES, ObjectKind, target_of

Members = Sequence[tuple[str, Any]]


class References:
    """What one walk finds. `names` are those that the code which has run mentions, and `entered` has that code."""

    def __init__(self, root: nn.Module | None, names: Container[str], entered: Container[types.CodeType]) -> None:
        self._names, self._entered = names, entered
        self._modules = set() if root is None else set(map(id, root.modules()))
        self._owned = self._modules.union(map(id, () if root is None else (*root.parameters(), *root.buffers())))
        self._keyed: list[tuple[str, str | None]] = []  # tables keyed by submodules or weights, and their attribute
        self._rosters: list[str] = []  # shared containers of submodules
        self._slots: list[tuple[str, str]] = []
        self._helpers: list[tuple[str, str, type]] = []  # other objects' attributes that lead to a submodule
        self._tables: set[int] = set()  # in which the submodules keep their members

    def note_container(self, keys: Iterable[Any], members: Iterable[Any], name: str, is_shared: bool) -> None:
        if not self._owned.isdisjoint(map(_identity, keys)):
            self._keyed.append((name, None if is_shared else name.partition("[")[0].rpartition(".")[2]))
        if is_shared and not self._modules.isdisjoint(map(_identity, members)):
            self._rosters.append(name)

    def note_object(self, value: Any, kind: ObjectKind, attributes: Any, members: Members, name: str) -> None:
        if id(value) in self._modules:
            self._slots += [(f"{name}.{key}", key) for key in kind.slots]
            self._tables.update(map(id, (attributes, *(own for key, own in members if key in TABLES))))
        elif not issubclass(kind.cls, nn.Module):
            leading = (key for key, own in members if _identity(own) in self._modules)
            self._helpers += [(f"{name}.{key}", key, kind.cls) for key in leading]

    def objection(self, written: Iterable[tuple[str, Any]], assigned: Sequence[str], has_hooks: bool) -> str | None:
        """Why replicas would differ. Forward has `written` to these shared places, and `assigned` in its replica."""
        for name, key in self._slots:
            if key in self._names:
                return f"{name} is a slot, which the lanes' copies would not have"
        for name, place in written:
            if id(place) in self._tables:
                return f"forward writes to {name} through another object, and a lane's copy would miss that"
        for name, key, cls in self._helpers if assigned else ():
            if any(code in self._entered and key in code.co_names for code in _methods(cls)):
                return f"forward writes to {assigned[0]}, and {name} would not show a lane's copy of it"
        tables = [name for name, attribute in self._keyed if attribute is None or attribute in self._names]
        for name in tables + (self._rosters if has_hooks else []):
            return f"{name} knows submodules or weights, and would not know the lanes' copies of them"
        return None


def _identity(value: Any) -> int:
    """The id of the object that it stands for."""
    return value if type(value) is int else id(target_of(value) if issubclass(type(value), weakref.ref) else value)


def _methods(cls: type) -> list[types.CodeType]:
    members = (own.fget if type(own) is property else own for base in cls.__mro__ for own in vars(base).values())
    return [own.__code__ for own in members if type(own) is types.FunctionType]
