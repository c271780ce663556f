"""Walks the shards' outputs together, and joins their containers, arrays and Python values."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, tree
from ..datatypes import datatype_of
from ..tree import DEFAULT, Kind, Node, Path
from .tensors import Join, TensorJoiner, mismatch, require_one_shape


def join_arrays(arrays: list[Any], path: Path, rule: Any, tensors: TensorJoiner) -> Any:
    import numpy as np

    if isinstance(rule, (Mapping, tuple, list)):
        raise ValueError(f"out_dims has {rule!r} for {path}, which is one array. Give one axis.")
    if any(array.ndim != arrays[0].ndim for array in arrays):
        raise mismatch(path, [list(array.shape) for array in arrays])
    if rule == "sum":
        require_one_shape(arrays, path)
        return np.sum(arrays, axis=0)
    dim = tensors.axis(arrays[0].shape, path, rule)
    longest = np.max([array.shape for array in arrays], axis=0)
    gaps = [[(0, 0 if axis == dim else gap) for axis, gap in enumerate(longest - array.shape)] for array in arrays]
    if np.any(gaps):
        if tensors.options.pad_value is None:
            raise ValueError(
                f"{path} has shapes {[list(array.shape) for array in arrays]} in the lanes, which differ beyond "
                f"axis {dim}. To pad them to the longest, pass pad_value=0."
            )
        fill = tensors.options.pad_value
        arrays = [np.pad(array, gap, constant_values=fill) for array, gap in zip(arrays, gaps, strict=True)]
    return np.concatenate(arrays, dim)


class OutputJoiner:
    """Joins one call's output. `has_items` says that an argument was a list of samples.

    `is_whole` says that one shard had all rows, in a forward that was not written for replicas.
    """

    def __init__(
        self, tensors: TensorJoiner, packed_inputs: Sequence[PackedSequence], has_items: bool, is_whole: bool
    ) -> None:
        self._is_whole = is_whole and not has_items
        self._tensors, self._options = tensors, tensors.options
        self._packed_inputs, self._has_items = packed_inputs, has_items
        self._seen: dict[tuple[int, ...], Any] = {}  # what stands twice in the output is joined once

    def join(self, caches: Sequence[Any] = ()) -> Any:
        """The joined output. The caller's key-value `caches` are updated in place, as the bare model does."""
        for i, cache in enumerate(caches):
            node = self._join([result.caches[i] for result in self._tensors.results], Path("the cache"), DEFAULT)
            node.rebuild = _updating(cache, node.rebuild)
            self._seen[i,] = node
        rule = DEFAULT if self._options.out_dims is None else self._options.out_dims
        output = self._join([result.output for result in self._tensors.results], Path("output"), rule)
        values = self._tensors.gather()
        built: dict[Node, Any] = {}
        for i in range(len(caches)):
            tree.build(self._seen[i,], values, built)
        return tree.build(output, values, built)

    def _join(self, values: list[Any], path: Path, rule: Any, owner: Node | None = None) -> Any:
        """`owner` is the cache or distribution that these values are attributes of."""
        if rule is None:
            return tree.mapped(values[0], self._tensors.moved)
        if type(values[0]) in tree.ATOMS:
            return self._join_others(values, path, rule, owner)
        key = (id(rule), *map(id, values))
        if key not in self._seen:
            kinds = {type(value.source if type(value) is Node else value) for value in values}
            if all(isinstance(value, Tensor) for value in values):
                self._seen[key] = self._tensors.join(values, path, rule, owner)
            elif len(kinds) > 1:
                raise mismatch(path, sorted(kind.__name__ for kind in kinds))
            elif type(values[0]) is Node:
                self._seen[key] = self._join_nodes(values, path, rule, owner)
            elif isinstance(values[0], PackedSequence):
                self._seen[key] = self._tensors.join_packed(values, self._packed_inputs)
            else:
                return self._join_others(values, path, rule, owner)
        return self._seen[key]

    def _join_nodes(self, nodes: list[Node], path: Path, rule: Any, owner: Node | None) -> Node:
        first = nodes[0]
        if first.kind is Kind.CUSTOM:
            return self._join_custom(nodes, path)
        if first.kind is Kind.SEQUENCE and (
            rule == "items" or (rule is DEFAULT and not owner and self._are_items(nodes))
        ):
            return first.holding([tree.mapped(child, self._tensors.moved) for node in nodes for child in node.children])
        if any(set(node.keys) != set(first.keys) for node in nodes):
            raise mismatch(
                path, [list(node.keys) if first.kind is not Kind.SEQUENCE else len(node.keys) for node in nodes]
            )
        if first.kind in (Kind.CACHE, Kind.DISTRIBUTION):
            owner, rule = first, 0 if first.kind is Kind.CACHE else rule
        members = [dict(zip(node.keys, node.children, strict=True)) for node in nodes]
        children = []
        for key, below in zip(first.keys, tree.rules_below(rule, first, path, "out_dims"), strict=True):
            values = [member[key] for member in members]
            if first.kind is Kind.DISTRIBUTION and key == _torch.BATCH_SHAPE:
                children.append(self._batch_shape(values, path, self._options.dim if below is DEFAULT else below))
            elif first.kind is Kind.OBJECT and below is DEFAULT and _is_setting(values):
                children.append(values[0])
            else:
                children.append(self._join(values, first.path(path, key), below, owner))
        return first.holding(children)

    def _join_custom(self, nodes: list[Node], path: Path) -> Node:
        """A node whose children are the lanes' values, and which is rebuilt by their class's own `join`."""
        source = nodes[0].source
        join = getattr(datatype_of(source), "join", None)
        if join is None:
            raise TypeError(
                f"{path} is a {type(source).__name__}, and dpfast has no way to join those. Return its tensors, or "
                f"give dpfast.register_type a join function. For the first lane's, pass {path.entry(None, 'out_dims')}."
            )
        moved = [tree.mapped(node, self._tensors.moved) for node in nodes]
        return Node(source, Kind.SEQUENCE, range(len(nodes)), moved, join)

    def _are_items(self, nodes: list[Node]) -> bool:
        """A list with one entry a row, unless it may as well be a fixed list of batched tensors."""
        if self._tensors.layout is not None and self._tensors.layout.is_complete:
            return False  # the watch would have stopped at a loop over the rows
        if type(nodes[0].source) is not list or [len(node.children) for node in nodes] != self._tensors.rows:
            return False
        leaves = (leaf for _, leaf in tree.leaves(nodes[0], Path("")))
        return (
            self._has_items or len(set(self._tensors.rows)) > 1 or not any(isinstance(leaf, Tensor) for leaf in leaves)
        )

    def _join_others(self, values: list[Any], path: Path, rule: Any, owner: Node | None) -> Any:
        first = values[0]
        if any(type(value) is Node or isinstance(value, Tensor) for value in values):
            raise mismatch(path, [type(getattr(value, "source", value)).__name__ for value in values])
        if type(first) not in tree.ATOMS and any(tensor.ndim for tensor in tree.hidden_tensors(first)):
            raise TypeError(
                f"{path} is a {type(first).__name__} that holds tensors, and dpfast cannot see how to join it. Return "
                "the tensors, or register its class with dpfast.register_type or torch's register_pytree_node."
            )
        if owner is not None:
            return self._options.output_device if isinstance(first, torch.device) else first
        if all(value is None for value in values):
            return None
        join = self._tensors.join_of(path, rule, owner)
        if join is Join.FIRST or self._is_whole:
            return first
        rule = "sum" if join is Join.SUM else rule
        if (numpy := sys.modules.get("numpy")) and isinstance(first, numpy.ndarray) and first.ndim:
            return join_arrays(values, path, rule, self._tensors)
        if rule == "sum" and all(isinstance(value, numbers.Number) for value in values):
            return sum(values)
        if self._options.scalars != "stack" and all(_is_number(value) for value in values):
            return sum(value * weight for value, weight in zip(values, self._tensors.scalar_weights(), strict=True))
        return values

    def _batch_shape(self, shapes: list[torch.Size], path: Path, dim: Any) -> torch.Size:
        if not isinstance(dim, int) or not 0 <= dim < len(shapes[0]):
            raise ValueError(
                f"{path} is a distribution with batch shape {list(shapes[0])}, which has no axis {dim} to join on. "
                f"Pass {path.entry(None, 'out_dims')} if it is the same in every lane."
            )
        return torch.Size([*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def _is_setting(values: list[Any]) -> bool:
    """Whether every lane has the same constant."""
    plain = type(values[0]) in tree.ATOMS
    return all(
        value is values[0] or (plain and type(value) is type(values[0]) and value == values[0]) for value in values
    )


def _updating(cache: Any, rebuild: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    def update(children: list[Any]) -> Any:
        vars(cache).update(vars(rebuild(children)))
        return cache

    return update
