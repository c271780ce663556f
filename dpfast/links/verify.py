"""Whether copies on other devices still equal their originals, found by fingerprints rather than by sending them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import collectives
from .builder import Builder
from .issue import issue
from .route import Route
from .schedule import Schedule, Span

Ranges = tuple[tuple[int, int], ...]
_HASH_BYTES = 8


class CopySet(NamedTuple):
    """Copies that should have their originals' bytes in `ranges`. All are dense, and each side is on one device.

    Sets that share their list of `originals` must share their `ranges`. Those originals are hashed once.
    """

    originals: Sequence[Tensor]
    copies: Sequence[Tensor]
    ranges: Ranges


class _SetLayout(NamedTuple):
    """A list of originals, and the devices of its copies."""

    home: torch.device
    ranges: Ranges
    holders: tuple[torch.device, ...]


class _Verification(NamedTuple):
    """The schedule's buffers are each layout's originals and copies, and then these tables of hashes."""

    schedule: Schedule
    tables: list[functools.partial[Tensor]]


def can_repair(sets: Sequence[CopySet], route: Route) -> bool:
    return all(route.can_read(copy_set.copies[0].device, copy_set.originals[0].device) for copy_set in sets)


def repair(sets: Sequence[CopySet], route: Route) -> None:
    """Bring the copies up to date, on the current streams. Each device finds what differs, so the host never waits.

    Ask `can_repair` first. Repairing is slower than a broadcast, and `route` cannot count its bytes.
    """
    _run(_grouped(sets), route, repairs=True)


def find_stale(sets: Sequence[CopySet], route: Route) -> list[list[int]]:
    """For each set, the positions of the copies that differ. The host waits once."""
    grouped = _grouped(sets)
    hashes = iter(_run(grouped, route, repairs=False)[0].tolist())
    wrong = {}
    for members in grouped:
        expected, *found = (list(itertools.islice(hashes, len(members[0].ranges))) for _ in range(len(members) + 1))
        for copy_set, own in zip(members, found, strict=True):
            wrong[id(copy_set)] = list(itertools.compress(itertools.count(), map(operator.ne, own, expected)))
    return [wrong[id(copy_set)] for copy_set in sets]


def _grouped(sets: Sequence[CopySet]) -> list[list[CopySet]]:
    grouped: dict[int, list[CopySet]] = {}
    for copy_set in sets:
        grouped.setdefault(id(copy_set.originals), []).append(copy_set)
    return list(grouped.values())


def _run(grouped: Sequence[Sequence[CopySet]], route: Route, repairs: bool) -> list[Tensor]:
    layouts, buffers = [], list[Tensor]()
    for members in grouped:
        originals, _, ranges = members[0]
        holders = tuple(copy_set.copies[0].device for copy_set in members)
        layouts.append(_SetLayout(originals[0].device, ranges, holders))
        buffers += originals
        for copy_set in members:
            buffers += copy_set.copies
    plan = _plan(route, tuple(layouts), repairs)
    tables = [allocate() for allocate in plan.tables]
    issue(plan.schedule, buffers + tables, route)
    return tables


@collectives.Planned
def _plan(route: Route, layouts: Sequence[_SetLayout], repairs: bool) -> tuple[Builder, _Verification]:
    """Unless it `repairs`, the first table collects the hashes of every side in turn."""
    builder = collectives.start([layouts[0].home], route)
    sides = [
        [[builder.buffer(device, stop).part(start, stop) for start, stop in ranges] for device in (home, *holders)]
        for home, ranges, holders in layouts
    ]
    tables: list[functools.partial[Tensor]] = []
    used = [span for own in sides for side in own for span in side]

    def table(device: torch.device, count: int) -> Span:
        tables.append(functools.partial(torch.empty, count, dtype=torch.int64, device=device))
        used.append(builder.buffer(device, count * _HASH_BYTES))
        return used[-1]

    def hashed(side: Sequence[Span]) -> Span:
        builder.fingerprint(hashes := table(builder.device_of(side[0]), len(side)), side)
        return hashes

    everything = None if repairs else table(layouts[0].home, len(used))
    hashes = [list(map(hashed, own)) for own in sides]
    if everything is None:
        for (originals, *others), (expected, *found) in zip(sides, hashes, strict=True):
            for copies, own in zip(others, found, strict=True):
                arrived = table(builder.device_of(own), len(copies))
                builder.send([arrived], expected)
                builder.refresh(copies, originals, own, arrived)
    else:
        for own in itertools.chain.from_iterable(hashes):
            builder.send([everything.part(0, own.nbytes)], own)
            everything = everything.part(own.nbytes, everything.nbytes)
    builder.give_back(used)
    return builder, _Verification(builder.build(), tables)
