"""The one partition of a module's tensors into buckets, and each bucket's copy on a lane.

Weights are sent by it, gradients are summed by it, and `ShardedOptimizer` finds the lanes' copies through it.
"""

from __future__ import annotations

import collections
import operator
import weakref
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..links import streams
from ..links.flat_layout import Spec, Tiling, byte_spec, runs
from ..plan import Lane
from ..thresholds import BUCKET_BYTES, FIRST_BYTES

_data = operator.attrgetter("data")


def partition(sizes: Sequence[int], kinds: Sequence[Hashable], lanes: int) -> list[list[int]]:
    """Runs of tensors of one kind, in the order of their first members. A large tensor is a run of its own."""
    by_kind: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, kind in enumerate(kinds):
        by_kind[kind].append(index)
    scale = max(1, lanes // 4)  # the host pays for each bucket and lane, so eight lanes get larger ones
    first = min(FIRST_BYTES * scale, BUCKET_BYTES) * scale

    def grown(size: int) -> int:
        return min(4 * size, BUCKET_BYTES) * scale

    return sorted(run for indices in by_kind.values() for run in runs(indices, sizes.__getitem__, first, grown))


def aliases(weights: Iterable[Tensor], lane: Lane) -> tuple[Tensor, ...]:
    """New tensors over the same memory.

    The first lane's share the user's version counters, so that autograd notices a step that comes too early. The
    others use `.data`, which keeps the GIL: handing it to another lane for every weight costs more than the work.
    """
    return tuple(map(Tensor.detach if owns_weights(lane) else _data, weights))


def owns_weights(lane: Lane) -> bool:
    """The first lane runs on the user's own tensors, and every other on a copy."""
    return lane.index == 0


class BucketCopy:
    """A bucket's memory on one lane, with one tensor for each member.

    Each has a storage object of its own, as in the user's module: AOTAutograd refuses to write to inputs that share
    one, and `resize_` must not reach a neighbour. `flat` holds them all, unless the bucket is loose.
    """

    def __init__(self, bucket: Bucket, device: torch.device) -> None:
        tiling = bucket.tiling
        with torch.inference_mode(False):  # it outlasts the call, and the next one may train
            self.flat = byte_spec(0 if bucket.is_loose else tiling.nbytes).empty(device)
            whole = self.flat.untyped_storage()
            self.views = [
                spec.empty(device)
                if bucket.is_loose or not size
                else torch.empty(0, dtype=spec.dtype, device=device).set_(whole[at : at + size], 0, *spec[1:])
                for spec, at, size in zip(tiling.specs, tiling.offsets, tiling.sizes, strict=True)
            ]
        self.buffers = self.views if bucket.is_loose else [self.flat]  # the blocks, as the allocator knows them
        self.stream = streams.of(device)
        self._storages = [whole, *map(Tensor.untyped_storage, self.views)]
        self._idle_users = _torch.storage_users(*self._storages)

    @property
    def in_use(self) -> bool:
        """Whether anything else, such as a graph that awaits its backward, can read this memory."""
        return _torch.storage_users(*self._storages) > self._idle_users

    def move_to(self, stream: streams.Stream) -> None:
        """The caller may have changed streams since the last call."""
        if stream is not self.stream:
            streams.follow(stream, self.stream)
            for block in self.buffers:
                streams.lend(block, stream)
            self.stream = stream


class Bucket:
    """Tensors that travel together. Those of a loose one are allocated one by one, since forward may resize them."""

    def __init__(self, specs: Sequence[Spec], is_loose: bool) -> None:
        self.tiling, self.is_loose = Tiling(specs), is_loose
        self.copies: dict[int, BucketCopy] = {}
        self._retired: dict[int, weakref.WeakSet[BucketCopy]] = {}  # a captured graph keeps its copy, for its address

    def writable(self, lane: Lane, keep: bool) -> BucketCopy:
        """The lane's copy, or another if that one is in use. With `keep`, it has the old contents."""
        old = self.copies.get(lane.index)
        if old is not None and not old.in_use:
            return old
        retired = self._retired.setdefault(lane.index, weakref.WeakSet())
        new = next((copy for copy in retired if not copy.in_use), None) or BucketCopy(self, lane.device)
        new.move_to(streams.of(lane.device))
        retired.discard(new)
        if old is not None:
            retired.add(old)
            if keep:
                _torch.copy_each(new.buffers, old.buffers)
        self.copies[lane.index] = new
        return new
