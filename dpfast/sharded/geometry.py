"""Where a view's elements lie in the shards. Plain arithmetic, with no tensors.

A sharded tensor has the strides that it would have if it were joined. Any view of it is then a shape, strides and an
offset, and one function tells whether that view keeps the rows apart, whichever ops made it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..rules import Cut


class Placement(NamedTuple):
    """The axis that is cut, and each shard's rows and device. Empty shards are left out."""

    dim: int
    sizes: tuple[int, ...]
    devices: tuple[torch.device, ...]

    def on(self, dim: int, length: int) -> Placement:
        """The same rows on another axis, whose length is a whole multiple of them."""
        rows = sum(self.sizes)
        sizes = self.sizes if length == rows else tuple(size * length // rows for size in self.sizes)
        return Placement(dim, sizes, self.devices)


class StridedView(NamedTuple):
    """Where a tensor's elements lie in its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, outermost in memory first."""
        return _order(self.shape, self.strides)


class Windows(NamedTuple):
    """A view's placement, and for each of its shards, which shard of the base it lies in and where."""

    placement: Placement
    layouts: tuple[tuple[int, StridedView], ...]


@functools.lru_cache(maxsize=1024)
def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def dense(shape: Sequence[int], order: Sequence[int]) -> StridedView:
    strides, run = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = run
        run *= max(shape[axis], 1)
    return StridedView(tuple(shape), tuple(strides))


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def bounds(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


@functools.lru_cache(maxsize=1024)
def locate(base: StridedView, placement: Placement, view: StridedView) -> Windows | None:
    """Find `view` in the shards of the dense `base`. None if no cut along one axis gives each shard its own part."""
    if not view.numel or not view.shape:
        return None
    # In memory the base is [outer, rows, inner], and shard i is [outer, sizes[i], inner].
    inner = base.strides[placement.dim]
    period = inner * base.shape[placement.dim]
    outer, first = divmod(view.offset, period)
    steps = {axis: stride for axis, stride in enumerate(view.strides) if view.shape[axis] > 1 and stride % period}
    last = first + sum((view.shape[axis] - 1) * stride for axis, stride in steps.items())
    if last >= period:
        return None
    spans = [(start * inner, stop * inner) for start, stop in bounds(placement.sizes)]

    def window(shard: int, shape: tuple[int, ...], at: int) -> tuple[int, StridedView]:
        start, stop = spans[shard]
        strides = tuple(s if s % period else s // period * (stop - start) for s in view.strides)
        return shard, StridedView(shape, strides, outer * (stop - start) + at - start)

    for shard, (start, stop) in enumerate(spans):
        if start <= first and last < stop:  # all in one shard: any axis would do, so prefer the base's own
            dim = view.strides.index(inner) if inner in view.strides else min(placement.dim, len(view.shape) - 1)
            alone = Placement(dim, (view.shape[dim],), (placement.devices[shard],))
            return Windows(alone, (window(shard, view.shape, first),))

    dim = max(steps, key=steps.__getitem__)
    step, rows = steps[dim], view.shape[dim]
    reach = last - first - (rows - 1) * step  # from a row's first element to its last
    layouts = []
    for shard, (start, stop) in enumerate(spans):
        begin, end = (min(rows, max(0, -((first - edge) // step))) for edge in (start, stop))
        if begin < end:
            if first + (end - 1) * step + reach >= stop:
                return None
            layouts.append(window(shard, resized(view.shape, dim, end - begin), first + begin * step))
    sizes = tuple(layout.shape[dim] for _, layout in layouts)
    return Windows(Placement(dim, sizes, tuple(placement.devices[shard] for shard, _ in layouts)), tuple(layouts))


def locate_blocks(base: StridedView, placement: Placement, view: StridedView) -> tuple[Cut, Placement] | None:
    """Find a view that has all the rows several times over on one axis, as `view(T * B)` of `[T, B]` does.

    The placement is that of the view with this axis unflattened. Its shards can be flattened again with no copy.
    """
    inner = base.strides[placement.dim]
    period = inner * base.shape[placement.dim]
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if size * stride > period > 0 and size * stride % period == inner % stride == 0:
            shape = *view.shape[:axis], size * stride // period, period // stride, *view.shape[axis + 1 :]
            strides = *view.strides[:axis], period, *view.strides[axis:]
            found = locate(base, placement, StridedView(shape, strides, view.offset))
            if found is not None and found.placement.dim == axis + 1:
                return Cut(axis, shape[axis]), found.placement
    return None
