"""The cache key of a call: all that a capture takes for granted about its arguments and its modes."""

from __future__ import annotations

import collections
import enum
from collections.abc import Hashable, Set
from typing import Any, NamedTuple

from torch import Tensor

from ... import _torch, tree
from ...inputs import Arguments, Delivery
from ...lanes import Modes
from ...pystate.guards import Refusal, is_constant
from ..eager import Task


class CacheKey(NamedTuple):
    """What the manual calls the form of a call."""

    method: str
    sizes: Hashable  # of the lanes' shards
    modes: Hashable
    cuts: Hashable  # how each tensor reaches the lanes
    values: Hashable  # the tensors' shapes, dtypes and strides, and the other arguments


def cache_key(task: Task, modes: Modes, names: Set[str]) -> CacheKey:
    """`names` are those that the user's code mentions."""
    arguments = task.arguments
    for leaf in arguments.of(Delivery.HOST, Delivery.HOST_WHOLE):
        raise Refusal(f"the argument {leaf.path} stays on the CPU")
    cuts = tuple((leaf.delivery, leaf.axis) for leaf in arguments.leaves)
    places: dict[int, int] = {}
    values = tuple((path.text, _key_of(value, path.text, places, names)) for path, value in arguments.opened)
    return CacheKey(task.method, task.plan.sizes, (modes.grad, modes.inference, modes.autocasts), cuts, values)


def changed_argument(arguments: Arguments) -> str | None:
    """After forward: a container among the arguments that no longer has the members that it came with."""
    for path, value in arguments.opened:
        for node in tree.nodes(value):
            now = tree.opened(node.source, path.text)
            if list(now.keys) != list(node.keys) or _members(now) != _members(node):
                return path.text
    return None


def argument_classes(arguments: Arguments) -> set[type]:
    """Those of its containers, and of the members of enums, which may have attributes."""
    nodes = [node for _, value in arguments.opened for node in tree.nodes(value)]
    leaves = [*(value for _, value in arguments.opened), *(child for node in nodes for child in node.children)]
    return {type(node.source) for node in nodes} | {type(leaf) for leaf in leaves if isinstance(leaf, enum.Enum)}


def tensors_of(opened: Any) -> list[Tensor]:
    """Each once, in a fixed order."""
    found: list[Tensor] = []
    tree.mapped(opened, lambda leaf: isinstance(leaf, Tensor) and found.append(leaf))  # type: ignore[func-returns-value]
    return found


def _key_of(value: Any, name: str, places: dict[int, int], names: Set[str]) -> Hashable:
    if isinstance(value, Tensor) and _torch.is_strided(value):
        if value.__dict__ and not names.isdisjoint(value.__dict__):
            raise _has_attribute(name, min(names & value.__dict__.keys()))
        place = places.setdefault(id(value), len(places))  # attention tests `query is key`
        return place, _torch.users_class(value), value.dtype, value.shape, value.stride(), value.requires_grad
    if type(value) is tree.Node:
        attributes = tree.attributes_of(value.source)
        for key in names & attributes.keys():
            is_table = key == "data" and isinstance(value.source, (collections.UserDict, collections.UserList))
            if not (is_table or is_constant(attributes[key]) or id(attributes[key]) in _members(value)):
                raise _has_attribute(name, key)
        extras = [item for item in attributes.items() if is_constant(item)]
        children = [_key_of(child, name, places, names) for child in value.children]
        return type(value.source), repr((value.keys, extras)), *children  # type: ignore[arg-type]
    if is_constant(value):
        return type(value), repr(value)  # type: ignore[return-value]
    raise Refusal(
        f"the argument {name} has a {type(value).__name__}, which is neither a dense tensor nor a constant",
        "Pass tensors, numbers and strings, or drop the option.",
    )


def _has_attribute(name: str, key: str) -> Refusal:
    return Refusal(f"the argument {name} carries the attribute {key}", "Pass that as an argument of its own.")


def _members(node: tree.Node) -> list[Any]:
    sources = (child.source if type(child) is tree.Node else child for child in node.children)
    return [repr(source) if is_constant(source) else id(source) for source in sources]
