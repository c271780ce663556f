"""The copies of the user's weights that lanes hold between calls, lent to whoever wants to work on them there."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..links import Route, streams
from ..links.verify import CopySet, can_repair, find_stale, repair
from .mirror import all_mirrors
from .staleness import Part


class _Holding(NamedTuple):
    """A lane's copy of a parameter, and where to note the parts that are updated on it."""

    copy: Tensor
    position: int
    stepped: set[Part]


def borrow(wanted: Sequence[tuple[Tensor, Tensor, torch.device]], route: Route) -> list[Tensor | None]:
    """For each parameter, dense part of it and device: that part of a lane's copy, current on its stream, or None.

    It may be written. If the parameter then gets the same values, the wrapper's next call does not send them there.
    """
    holdings = _idle_copies([param for param, _, _ in wanted])
    lent: list[Tensor | None] = [None] * len(wanted)
    links = collections.defaultdict(list)
    for number, (param, part, device) in enumerate(wanted):
        if (holding := holdings.get((id(param), device))) is not None:
            skipped, own = 0, holding.copy
            if part is not param:
                skipped = int(part.storage_offset() - param.storage_offset())
                own = own.as_strided(part.shape, part.stride(), skipped)
            start = skipped * part.itemsize
            links[part.device, device].append((number, part, own.data, holding, start, part.nbytes))
    sets = []
    for members in links.values():
        _, parts, copies, _, _, sizes = zip(*members, strict=True)
        sets.append(CopySet(parts, copies, tuple((0, size) for size in sizes)))
    for members, wrong in zip(links.values(), _make_current(sets, route), strict=True):
        for at, (number, _, own, holding, start, size) in enumerate(members):
            if at not in wrong:
                lent[number] = own
                holding.stepped.add(Part(holding.position, start, start + size))
    return lent


def forbids_peers(params: Sequence[Tensor]) -> bool:
    """Whether a wrapper has sent any of these with `peer_access=False`."""
    return any(not mirror.peer_access and not set(map(id, params)).isdisjoint(mirror.ids) for mirror in all_mirrors())


def _idle_copies(params: Sequence[Tensor]) -> dict[tuple[int, torch.device], _Holding]:
    """By a parameter's id and a device: a copy of its form that no graph holds, ready on the current stream."""
    forms = {id(param): (param.dtype, param.shape, param.stride()) for param in params}
    found: dict[tuple[int, torch.device], _Holding] = {}
    for mirror in all_mirrors():
        keys = mirror.ids
        for bucket, indices in mirror.buckets if len(keys) == len(mirror.specs) else ():
            members = [(at, i) for at, i in enumerate(indices) if forms.get(keys[i]) == mirror.specs[i]]
            for lane, copy in bucket.copies.items() if members else ():
                device = copy.flat.device
                if kernels.hashes_quickly(device) and not copy.in_use:
                    copy.move_to(streams.of(device))
                    stepped = mirror.staleness.stepped.setdefault(lane, set())
                    found.update(((keys[i], device), _Holding(copy.views[at], i, stepped)) for at, i in members)
    return found


def _make_current(sets: Sequence[CopySet], route: Route) -> list[set[int]]:
    """For each set, the copies that stay stale. There are none where the devices can mend them."""
    if sets and not can_repair(sets, route):
        return list(map(set, find_stale(sets, route)))
    if sets:
        repair(sets, route)
    return [set() for _ in sets]
