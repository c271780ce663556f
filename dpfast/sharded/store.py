"""The values behind a sharded tensor and all its views: shards at first, one block of memory after a join.

A shard is never written to: a write replaces it with a copy. So every view sees the write, while autograd, `cat` and
the model itself may go on sharing the old shard.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch, forks
from ..links import Route, move, streams
from ..links.flat_layout import cat_format
from .geometry import Placement, StridedView, bounds, dense, locate, resized

_MOST_SMALL_WRITES = 64  # each copies a whole shard, so a loop over tokens is better served by a join


class Origin(NamedTuple):
    """What a model's output hands down to every tensor that is derived from it, gradients included."""

    device: torch.device
    route: Route
    on_join: Callable[[str, int], None] | None
    placement: Placement


class Store:
    """One tensor's values. Its methods take the view that is wanted."""

    def __init__(self, shards: Sequence[Tensor], placement: Placement, layout: StridedView, origin: Origin) -> None:
        self.placement, self.layout, self.origin, self.dtype = placement, layout, origin, shards[0].dtype
        self._whole: Tensor | None = None
        self._keeps_shards = False
        self._writes_left = _MOST_SMALL_WRITES
        self._shards = list(shards)
        self._streams = [streams.of(device) for device in placement.devices]
        self._home = streams.of(origin.device)
        self._copies: dict[StridedView, Tensor] = {}
        self._arrival: streams.Event = None
        self.lock = forks.lock()  # lanes and autograd's threads may reach one tensor together

    @property
    def memory(self) -> torch.UntypedStorage | None:
        """None until the join."""
        return None if self._whole is None else self._whole.untyped_storage()

    def note_checkpoint(self) -> None:
        """What a checkpoint reads keeps its shards: a recomputation that found none would save other tensors."""
        if _torch.saved_tensor_hooks() is not None:
            with self.lock:
                self._keeps_shards = True

    def place(self, view: StridedView) -> Placement | None:
        """A view's placement. None once joined, and for a view that mixes the rows."""
        if self.memory is not None or 0 in view.shape:
            return None
        return self.find(view)

    def find(self, view: StridedView) -> Placement | None:
        """The placement that a view has, or had before the join."""
        if view == self.layout:
            return self.placement
        found = locate(self.layout, self.placement, view)
        return None if found is None else found.placement

    def shards(self, view: StridedView) -> list[Tensor]:
        """The shards of a view that has a placement, ready on the current streams."""
        with self.lock:
            if self.memory is not None:  # another thread joined since the caller looked
                return self._scattered(view)
            if view == self.layout:
                return [self._ready(i) for i in range(len(self._shards))]
            found = locate(self.layout, self.placement, view)
            assert found is not None
            return [self._window(i, layout) for i, layout in found.layouts]

    def copy(self, view: StridedView, op: str) -> Tensor | None:
        """A small view's values on the output device, for reading only. None where joining it all is as good."""
        with self.lock:
            if self.memory is not None:
                return None
            rows = view if view.shape else StridedView((1,), (1,), view.offset)
            copied = view.numel + sum(layout.numel for layout in self._copies)
            small = not view.numel or (2 * copied <= self.layout.numel and self.place(rows) is not None)
            key = rows if small or rows in self._copies else self.layout
            if key == self.layout and not self._keeps_shards:
                return None
            if key not in self._copies:
                self._copies[key] = self._collect(key, op)
            values = self._arrived(self._copies[key])
            return values.as_strided(*view) if key == self.layout else values.view(view.shape)

    def join(self, op: str) -> torch.UntypedStorage:
        """Bring the shards together on the output device, once, and let them go."""
        with self.lock:
            if self._whole is None:
                whole = self._copies.get(self.layout)
                self._whole = self._collect(self.layout, op) if whole is None else whole
                self._shards, self._copies = [], {}
        return self._arrived(self._whole).untyped_storage()

    def rewrite(self, view: StridedView, write: Callable[[Sequence[Tensor]], None]) -> bool:
        """Let `write` change a view's shards: all of them or, if it raises, none. False if that needs a join."""
        with self.lock:
            if self.memory is not None or not self._writes_left:
                return False
            found = None if view == self.layout else locate(self.layout, self.placement, view)
            touched = range(len(self._shards)) if found is None else [i for i, _ in found.layouts]
            with _torch.like_inference(self._shards[0]):
                fresh = {i: conformed(self._ready(i), self.layout.order) for i in touched}
                write(list(fresh.values()) if found is None else [fresh[i].as_strided(*at) for i, at in found.layouts])
            shards = [fresh.get(i, shard) for i, shard in enumerate(self._shards)]
            owners = [streams.of(fresh[i].device) if i in fresh else old for i, old in enumerate(self._streams)]
            self._writes_left -= 2 * view.numel < self.layout.numel
            self._shards, self._streams, self._copies = shards, owners, {}
            return True

    def reinterpreted(self, dtype: torch.dtype) -> Store | None:
        """The same bytes as complex numbers, or as their two parts. None if a number would lie in two rows."""
        with self.lock:
            inner = self.layout.strides[self.placement.dim]
            if self.memory is not None or not self.layout.numel or inner * self.dtype.itemsize % dtype.itemsize:
                return None
            outer = self.layout.numel // (inner * sum(self.placement.sizes))
            blocks = [dense((outer, rows, inner), range(3)) for rows in self.placement.sizes]
            shards = [self._window(i, block) for i, block in enumerate(blocks)]
            shards = [(shard.clone() if shard.storage_offset() % 2 else shard).view(dtype) for shard in shards]
            self._writes_left = 0
            return _Reinterpreted(self, shards)

    def _arrived(self, collected: Tensor) -> Tensor:
        """Another stream of the user's waited for the model, but knows nothing of a block that came later."""
        stream = streams.of(self.origin.device)
        if stream != self._home:
            streams.wait(stream, self._arrival)
            streams.lend(collected, stream)
        return collected

    def _collect(self, view: StridedView, op: str) -> Tensor:
        layout = view if view == self.layout else dense(view.shape, view.order)
        # On the stream that made the output: the block then has the owner that a plain output's would have.
        with streams.using([self._home]), torch.no_grad(), _torch.no_transforms():
            whole = torch.empty_strided(layout.shape, layout.strides, dtype=self.dtype, device=self.origin.device)
            if (where := self.place(view)) is not None:
                move(self.shards(view), whole.split_with_sizes(where.sizes, where.dim), self.origin.route)
            self._arrival = streams.mark(self._home)
        if self.origin.on_join is not None and view.numel:
            self.origin.on_join(op, whole.nbytes)
        return whole

    def _scattered(self, view: StridedView) -> list[Tensor]:
        where = self.find(view)
        assert where is not None
        whole = torch.empty(0, dtype=self.dtype, device=self.origin.device)
        whole.set_(self.join("shards"), view.offset, view.shape, view.strides)  # type: ignore[call-overload]
        return move(whole.split_with_sizes(where.sizes, where.dim), where.devices, self.origin.route)

    def _ready(self, i: int) -> Tensor:
        shard, stream = self._shards[i], streams.of(self.placement.devices[i])
        if stream != self._streams[i]:
            streams.follow(stream, self._streams[i])
            streams.lend(shard, stream)
        return shard

    def _window(self, i: int, window: StridedView) -> Tensor:
        shard = self._ready(i)
        if not conforms(shard, self.layout.order):  # the gradient of a sum, say, is one value expanded
            with _torch.like_inference(shard):
                shard = self._shards[i] = conformed(shard, self.layout.order)
            self._streams[i] = streams.of(shard.device)
        return shard.as_strided(window.shape, window.strides, shard.storage_offset() + window.offset)


class _Reinterpreted(Store):
    """Another store's bytes in another dtype. A write to either joins both, into one block of memory."""

    def __init__(self, source: Store, shards: Sequence[Tensor]) -> None:
        layout = dense(resized(shards[0].shape, 1, sum(source.placement.sizes)), range(3))
        super().__init__(shards, source.placement._replace(dim=1), layout, source.origin)
        self._source, self.lock, self._writes_left = source, source.lock, 0

    @property
    def memory(self) -> torch.UntypedStorage | None:
        return self._source.memory

    def note_checkpoint(self) -> None:
        super().note_checkpoint()
        self._source.note_checkpoint()

    def join(self, op: str) -> torch.UntypedStorage:
        with self.lock:
            memory = self._source.join(op)
            self._shards, self._copies = [], {}
            return memory


class _NoShards(Store):
    """Stands behind every tensor that has had its own memory from the start, as a store that was joined long ago."""

    def __init__(self) -> None:
        self.placement, self.lock, self._nothing = Placement(0, (), ()), forks.lock(), torch.UntypedStorage()

    @property
    def memory(self) -> torch.UntypedStorage:
        return self._nothing

    def join(self, op: str) -> torch.UntypedStorage:
        return self._nothing


NO_SHARDS = _NoShards()


def gathered_order(pieces: Sequence[Tensor]) -> Sequence[int]:
    """The order of axes in memory that concatenating would give, so that `.view` works on the same tensors."""
    order = range(pieces[0].ndim)
    return order if cat_format(pieces) is torch.contiguous_format else [0, *order[2:], 1]


def conforms(shard: Tensor, order: Sequence[int]) -> bool:
    return (shard if list(order) == sorted(order) else shard.permute(tuple(order))).is_contiguous()


def conformed(shard: Tensor, order: Sequence[int]) -> Tensor:
    layout = dense(shard.shape, order)
    return shard.new_empty_strided(layout.shape, layout.strides).copy_(shard)


def compact(tensor: Tensor) -> Tensor:
    """Undo an `expand`, so that one value is not sent a million times."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if 0 not in tensor.stride() or not tensor.numel() or is_tracked or _torch.is_batched(tensor):
        return tensor
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def regrouped(shards: Sequence[Tensor], dim: int, sizes: Sequence[int]) -> list[list[Tensor]]:
    """For each of other cuts, the parts of the shards that hold its rows, as views."""
    groups: list[list[Tensor]] = [[] for _ in sizes]
    for shard, (start, stop) in zip(shards, bounds([shard.shape[dim] for shard in shards]), strict=True):
        counts = [max(0, min(stop, last) - max(start, first)) for first, last in bounds(sizes)]
        parts = [shard] if stop - start in counts else shard.split_with_sizes([*filter(None, counts)], dim)
        for group, part in zip(itertools.compress(groups, counts), parts, strict=False):
            group.append(part)
    return groups
