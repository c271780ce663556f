"""Lists and dicts that hold tensors or modules. A lane gets a copy, and what it writes there reaches the original."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

from .. import tree

_MISSING = object()


def entries(container: Any) -> dict[Any, Any]:
    """A dict's entries by key, or a sequence's by position."""
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def like(container: Any, members: dict[Any, Any]) -> Any:
    """A container of the same type with these `entries`."""
    if not isinstance(container, dict):
        return getattr(container, "_make", type(container))(members.values())
    own = copy.copy(container)
    own.clear()
    own.update(members)
    return own


class LaneContainer:
    """One lane's copy of a list or a dict."""

    def __init__(self, original: Any, before: dict[Any, Any], members: dict[Any, Any]) -> None:
        """`before` has the original's entries as the call began, and `members` this lane's versions of them."""
        self._original, self._before = original, before
        self._start = members
        self.own = like(original, members)

    def has_changed(self) -> bool:
        now = entries(self.own)
        return len(now) != len(self._start) or bool(self._changes(now))

    def hand_back(self, original_of: Callable[[Any], Any]) -> None:
        """After all lanes, in their order. Where several have filled one entry, the first lane's value stays."""
        original, now, start = self._original, entries(self.own), self._start
        changes = self._changes(now)
        if not changes and len(now) == len(start):
            return
        known = set(map(id, start.values()))
        if isinstance(original, list) and (len(now) < len(start) or self._has_shifted(changes, known)):
            self._hand_back_reordered(list(now.values()), known, original_of)
            return
        present = entries(original)
        for key in start.keys() - now.keys():
            original.pop(key, None)
        for key, value in changes.items():
            if isinstance(original, list) and (key not in start or key not in present):
                original.append(original_of(value))
            elif present.get(key, _MISSING) is self._before.get(key, _MISSING):
                original[key] = original_of(value)

    def _changes(self, now: dict[Any, Any]) -> dict[Any, Any]:
        return {key: value for key, value in now.items() if value is not self._start.get(key, _MISSING)}

    def _has_shifted(self, changes: dict[Any, Any], known: set[int]) -> bool:
        moved = (value for key, value in changes.items() if key in self._start and type(value) not in tree.ATOMS)
        return not known.isdisjoint(map(id, moved))

    def _hand_back_reordered(self, now: list[Any], known: set[int], original_of: Callable[[Any], Any]) -> None:
        """A list that was popped, cleared or inserted into. The first lane to do so decides; others add their own."""
        original, before = self._original, self._before
        if len(original) == len(before) and all(map(operator.is_, original, before.values())):
            original[:] = map(original_of, now)
        else:
            original.extend(original_of(value) for value in now if id(value) not in known)
