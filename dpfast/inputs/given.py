"""The arguments that one run of forward is given, in containers of its own, and what it then writes to those."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, MutableSequence, Sequence
from typing import Any

from .. import tree
from ..tree import Kind, Node
from .arguments import Arguments


class Given:
    """`values` has one for each leaf. With `own_caches`, forward gets the caller's key-value caches themselves."""

    def __init__(self, arguments: Arguments, values: Sequence[Any], tracked: bool, own_caches: bool = False) -> None:
        self._built: dict[Node, Any] = {cache: cache.source for cache in arguments.caches} if own_caches else {}
        self._arguments = arguments
        self.args, self.kwargs, self.caches = arguments.build(values, self._built)
        self._before = {node: _members(own) for node, own in self._built.items()} if tracked else {}

    def changed(self, caches: bool = True) -> list[Node]:
        """The containers in which forward has set, added or removed a member."""
        skipped = () if caches else {node for cache in self._arguments.caches for node in tree.nodes(cache)}
        return [
            node
            for node, before in self._before.items()
            if node not in skipped and self._built[node] is not node.source and _differ(before, self._built[node])
        ]

    def write_back(self, original_of: Callable[[Any], Any]) -> None:
        """Make the same changes to the caller's containers."""
        sources = {id(own): node.source for node, own in self._built.items()}
        for node in self.changed():
            before, target = self._before[node], node.source
            now = _members(self._built[node])
            new = {key: sources[id(own)] if id(own) in sources else original_of(own) for key, own in now.items()}
            if isinstance(target, MutableSequence):
                target[:] = new.values()
                continue
            is_mapping = node.kind is Kind.MAPPING and isinstance(target, MutableMapping)
            for key in before.keys() - now.keys():
                target.__delitem__(key) if is_mapping else delattr(target, key)
            for key in now:
                if key not in before or now[key] is not before[key]:
                    target.__setitem__(key, new[key]) if is_mapping else setattr(target, key, new[key])


def _members(container: Any) -> dict[Any, Any]:
    node = tree.node_of(container)
    return {} if node is None else dict(zip(node.keys, node.children, strict=True))


def _differ(before: dict[Any, Any], container: Any) -> bool:
    node = tree.node_of(container)
    if node is None or node.kind in (Kind.DISTRIBUTION, Kind.CUSTOM):  # their members are made anew at each reading
        return False
    pairs = zip(node.keys, node.children, strict=True)
    return len(node.keys) != len(before) or any(key not in before or before[key] is not own for key, own in pairs)
