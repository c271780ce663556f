"""Pools the lanes' results on the first device. The small gradients of a backward pass wait, and travel together."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, kernels
from ..links import Route
from ..rules import Pool
from ..thresholds import ONE_BY_ONE_BYTES, POOL_BUCKET_BYTES
from .copies import sent
from .spread import Family, Lanes

_EXTREMES = {Pool.MAX: torch.maximum, Pool.MIN: torch.minimum}
_PATIENCE = 128  # nodes of the graph that may run before a weight gets its gradient


def pooled(parts: Sequence[Tensor], pool: Pool, home: torch.device, route: Route) -> Tensor:
    """It may overwrite the first part."""
    if parts[0].nbytes < ONE_BY_ONE_BYTES:
        terms = iter(sent(parts, [home] * len(parts), route))
    else:
        terms = (sent([part], [home], route)[0] for part in parts)
    first = next(terms)
    if pool in _EXTREMES:
        return functools.reduce(_EXTREMES[pool], terms, first)
    wide = torch.promote_types(first.dtype, torch.float32) if first.is_floating_point() else first.dtype
    return functools.reduce(Tensor.add_, terms, first.to(wide, copy=0 in first.stride())).to(first.dtype)


class Sums:
    """The sums of one call's backward that are yet to be taken. When any op needs one, all are.

    Autograd stores a weight's gradient as soon as it can, so the nodes that do so are moved back in its order.
    """

    def __init__(self, lanes: Lanes, route: Route) -> None:
        self._lanes, self._route = lanes, route
        self._waiting: list[weakref.ref[Family]] = []
        self._bytes = 0
        self._delayed: list[Any] = []
        self.may_wait = True  # not if the user's code runs in backward, since it may read any gradient

    def put_off(self) -> bool:
        """Whether the op under way may give sums that are not yet taken. Only torch's own nodes should meet those."""
        if not self.may_wait or torch.is_grad_enabled() or _torch.saved_tensor_hooks() is not None:
            return False  # a checkpoint may be running forward again
        if (found := _torch.next_accumulators()) is None or not _torch.stores_gradients():
            return False
        priority, nodes = found
        for node in nodes:
            _torch.set_priority(node, max(priority - _PATIENCE, _torch.LAST))
        self._delayed += nodes
        return True

    def add(self, family: Family) -> None:
        self._waiting.append(weakref.ref(family))
        self._bytes += family.parts[0].nbytes
        if self._bytes > POOL_BUCKET_BYTES:  # many may have been added into others since
            self._bytes = sum(own.parts[0].nbytes for own in self._families())
            if self._bytes > POOL_BUCKET_BYTES // 2:
                self.take()

    def take(self) -> None:
        groups = collections.defaultdict(list)
        for family in self._families():
            groups[family.form.dtype].append(family)
        self._waiting, self._bytes = [], 0
        with _torch.no_functions(), _torch.no_dispatch(), torch.no_grad():
            for dtype, families in groups.items():
                # Kernels are quickest on tensors that start at a multiple of 16 bytes.
                lengths = (own.parts[0].nbytes + -own.parts[0].nbytes % 16 for own in families)
                *offsets, end = itertools.accumulate(lengths, initial=0)
                flats = [torch.zeros(end, dtype=torch.uint8, device=device) for device in self._lanes.devices]
                for flat, parts in zip(flats, zip(*(own.parts for own in families), strict=True), strict=True):
                    kernels.pack(flat, parts, offsets)
                total = pooled([flat.view(dtype) for flat in flats], Pool.SUM, self._lanes.home, self._route)
                for family, offset in zip(families, offsets, strict=True):
                    family.whole, family.start, family.parts = total, offset // dtype.itemsize, ()

    def finish(self) -> None:
        """At the end of a pass. A weight's node may serve later graphs too."""
        while self._delayed:
            _torch.set_priority(self._delayed.pop(), _torch.ACCUMULATING)

    def _families(self) -> list[Family]:
        return [family for ref in self._waiting if (family := ref()) is not None]
