"""Each shard's part of the arguments, on its device. All plain tensors of a call move together.

Each run of forward gets containers of its own, so what it writes to them can be seen, and passed on to the caller's.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, sharded, tree
from ..datatypes import datatype_of
from ..links import Route, place, transfer
from ..links.transfer import Split, gather_many, materialized, scatter_many
from ..plan import Lane, Plan, chunk_sizes
from ..thresholds import COALESCED_BYTES
from ..tree import Kind, Node, Slot
from .arguments import Arguments, Delivery, Leaf, set_on

_ABSENT = object()


@dataclasses.dataclass(frozen=True, slots=True)
class Shard:
    """The arguments of one run of forward."""

    lane: Lane
    values: list[Any]  # one for each leaf of the arguments


def scatter_arguments(arguments: Arguments, plan: Plan, route: Route, may_view: bool = False) -> list[Shard]:
    """With `may_view`, the first shard may get views of the caller's tensors, which forward must not write to."""
    columns = scatter_leaves(arguments.leaves, plan, route, may_view and not arguments.caches)
    return [Shard(lane, [column[i] for column in columns]) for i, lane in enumerate(plan.shards)]


def scatter_leaves(leaves: Sequence[Leaf], plan: Plan, route: Route, may_view: bool = False) -> list[list[Any]]:
    """For each leaf, its value in each shard."""
    post = _CutCollector(plan, route, may_view)
    columns = [post.column(leaf) for leaf in leaves]
    pieces = [piece for cut in scatter_many(post.cuts, post.devices, route) for piece in cut]
    return [[tree.build(value, pieces) for value in column] for column in columns]


def on_device(leaf: Leaf, device: torch.device, route: Route) -> Any:
    """All of a leaf, for one device. What is there already is passed as it is."""

    def moved(value: Any) -> Any:
        return _placed(value, device, route) if isinstance(value, (Tensor, PackedSequence)) else value

    return tree.map_leaves(leaf.value, _same if leaf.in_dim == "host" else moved)


def to_device(arguments: Arguments, device: torch.device, route: Route) -> tuple[list[Any], dict[str, Any]]:
    """The whole arguments for one device."""
    values = [on_device(leaf, device, route) for leaf in arguments.leaves]
    args, kwargs, caches = arguments.build(values)
    for node, cache in zip(arguments.caches, caches, strict=True):  # forward must update the caller's own cache
        vars(node.source).update(vars(cache))
        cache.__dict__ = vars(node.source)
    return args, kwargs


def items_of(leaf: Leaf, rows: slice) -> Any:
    """Some rows of a list, an array or a registered class, opened."""
    value = leaf.value
    if type(value) is not Node:
        return value[rows]
    if value.kind is not Kind.CUSTOM:
        return value.holding(value.children[rows])
    datatype: Any = datatype_of(value.source)
    return tree.opened(datatype.cut(value.source, rows), leaf.path.text)


class _CutCollector:
    """Collects the cuts of one call. A column has one value for each shard, with slots for pieces yet to come."""

    def __init__(self, plan: Plan, route: Route, may_view: bool) -> None:
        self.plan, self.route, self._may_view = plan, route, may_view and len(plan.shards) > 1
        self.devices = [shard.device for shard in plan.shards]
        self.cuts: list[Split] = []
        self._pieces = 0

    def column(self, leaf: Leaf) -> Sequence[Any]:
        shards, value = self.plan.shards, leaf.value
        match leaf.delivery:
            case Delivery.CUT:
                return self._cut(value, leaf.axis, leaf.per_row)
            case Delivery.CHUNK:
                return self._send(
                    value, leaf.axis, chunk_sizes(leaf.size, len(self.plan.sizes))[: len(shards)], self.devices
                )
            case Delivery.WHOLE:
                return self._by_lane(self._whole(value, [lane.device for lane in self.plan.lanes]))
            case Delivery.PER_LANE:
                rows = [(value[lane.index % len(value), None], lane.device) for lane in self.plan.lanes]
                return self._by_lane([self._whole(row, [device])[0] for row, device in rows])
            case Delivery.HOST:
                sizes = [shard.size * leaf.per_row for shard in shards]
                return [piece.clone() for piece in value.cpu().split(sizes, leaf.axis)]
            case Delivery.HOST_WHOLE:
                return [value.cpu()] * len(shards)
            case Delivery.ITEMS:
                return [self._items(leaf, shard) for shard in shards]
            case Delivery.PACKED:
                return transfer.split_packed(value, shards, self.route)
            case Delivery.DEVICE:
                return self.devices

    def _send(self, tensor: Tensor, dim: int | None, sizes: Sequence[int], devices: list[torch.device]) -> list[Slot]:
        self.cuts.append(Split(materialized(sharded.plain(tensor)), dim, sizes, devices))
        self._pieces += len(devices)
        return [Slot(index) for index in range(self._pieces - len(devices), self._pieces)]

    def _whole(self, value: Any, devices: list[torch.device]) -> Sequence[Any]:
        if isinstance(value, PackedSequence) or not _torch.is_strided(value):
            return [_placed(value, device, self.route) for device in devices]
        return self._send(value, None, (), devices)

    def _by_lane(self, values: Sequence[Any]) -> list[Any]:
        """A lane's micro-batches share one copy."""
        by_index = {lane.index: value for lane, value in zip(self.plan.lanes, values, strict=True)}
        return [by_index[shard.index] for shard in self.plan.shards]

    def _items(self, leaf: Leaf, shard: Lane) -> Any:
        def sent(value: Any) -> Any:
            return self._whole(value, [shard.device])[0] if isinstance(value, (Tensor, PackedSequence)) else value

        return tree.mapped(items_of(leaf, shard.rows), sent)

    def _cut(self, tensor: Tensor, axis: int, per_row: int) -> Sequence[Any]:
        """The rows of another wrapper's output go from where they are, which is mostly the right device already."""
        placement = sharded.placement(tensor)
        sizes = [shard.size * per_row for shard in self.plan.shards]
        if placement is None or placement.dim != axis or not self.plan.rows:
            if self._may_view and axis == 0 and _starts_like_a_copy(tensor, self.devices[0]):
                first, rest = tensor.split([sizes[0], sum(sizes[1:])])
                return [first, *self._send(rest, 0, sizes[1:], self.devices[1:])]
            return self._send(tensor, axis, sizes, self.devices)
        groups = zip(sharded.regrouped(sharded.unwrap(tensor), axis, sizes), self.devices, strict=True)
        return [gather_many([parts], [axis], device, self.route)[0] for parts, device in groups]


def _starts_like_a_copy(tensor: Tensor, device: torch.device) -> bool:
    """Whether a large tensor's first rows have the device, strides and offset that their copy would have."""
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.device != device or not _torch.is_strided(tensor):
        return False
    if tensor.nbytes < COALESCED_BYTES or tensor.storage_offset() or _torch.is_lazy_value(tensor):
        return False
    return _torch.is_dense(tensor) and tensor.stride(0) * len(tensor) == tensor.numel()


def _placed(value: Tensor | PackedSequence, device: torch.device, route: Route) -> Any:
    if isinstance(value, Tensor):
        return place(sharded.plain(value), device, route)
    data, batch_sizes, *orders = value
    orders = [order if order is None else place(order, device, route) for order in orders]
    return PackedSequence(place(data, device, route), batch_sizes, *orders)


def _same(value: Any) -> Any:
    return value


class Given:
    """`values` has one for each leaf. Forward gets the containers that are `kept` as the caller's own."""

    def __init__(self, arguments: Arguments, values: Sequence[Any], tracked: bool, kept: Iterable[Node] = ()) -> None:
        self._built: dict[Node, Any] = {node: node.source for node in kept}
        self._arguments = arguments
        self.args, self.kwargs, self.caches = arguments.build(values, self._built)
        for leaf, own in zip(arguments.leaves, values, strict=True) if tracked else ():
            if isinstance(own, Tensor):  # it is a container of its attributes
                self._built[Node(leaf.value, Kind.RECORD, (), [], _same)] = own
        built = self._built.items() if tracked else ()
        # The members of the other kinds are made anew at each reading.
        self._before = {node: _members(own) for node, own in built if node.kind not in (Kind.DISTRIBUTION, Kind.CUSTOM)}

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

        def restored(value: Any) -> Any:
            return sources[id(value)] if id(value) in sources else original_of(value)

        for node in self.changed():
            before, now, target = self._before[node], _members(self._built[node]), node.source
            keys = [key for key in before | now if before.get(key, _ABSENT) is not now.get(key, _ABSENT)]
            if not isinstance(target, MutableMapping) and _Item in map(type, keys):
                _replace_items(target, self._built[node], restored)
            for key in keys:
                if type(key) is not _Item:
                    setattr(target, key, restored(now[key])) if key in now else delattr(target, key)
                elif isinstance(target, MutableMapping):
                    target.__setitem__(key.key, restored(now[key])) if key in now else target.__delitem__(key.key)


class _Item(NamedTuple):
    """The key of a member that is no attribute."""

    key: Any


def _replace_items(target: Any, changed: Any, restored: Callable[[Any], Any]) -> None:
    if isinstance(target, MutableSequence):
        items = list(map(restored, changed))
        target.clear()
        target.extend(items)
    else:  # a registered pytree, which has them somewhere among its attributes
        for name, value in tree.attributes_of(changed).items():
            object.__setattr__(target, name, tree.map_leaves(value, restored))


def _members(container: Any) -> dict[Any, Any]:
    if isinstance(container, Tensor):
        return set_on(container)
    if (node := tree.node_of(container)) is None:
        return {}
    members = zip(node.keys, node.children, strict=True)
    if node.kind not in (Kind.SEQUENCE, Kind.MAPPING) and not isinstance(container, tuple):
        return dict(members)
    items = container.items() if isinstance(container, MutableMapping) else members
    return {_Item(key): own for key, own in items} | node.extras()


def _differ(before: dict[Any, Any], container: Any) -> bool:
    now = _members(container)
    return len(now) != len(before) or any(key not in before or before[key] is not own for key, own in now.items())
