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


class Claim(NamedTuple):
    """That each copy has its original's bytes from a start to a stop. All are dense, and each side is on one device.

    Claims that share their list of `originals` must share their `ranges`. Those originals are hashed once.
    """

    originals: Sequence[Tensor]
    copies: Sequence[Tensor]
    ranges: Ranges


class _Form(NamedTuple):
    """A list of originals, and the devices of its copies."""

    home: torch.device
    ranges: Ranges
    holders: tuple[torch.device, ...]


class _Plan(NamedTuple):
    """The schedule's buffers are each form's originals and copies, and then these tables of hashes."""

    schedule: Schedule
    tables: list[functools.partial[Tensor]]


def can_repair(claims: Sequence[Claim], route: Route) -> bool:
    return all(route.can_read(claim.copies[0].device, claim.originals[0].device) for claim in claims)


def repair(claims: Sequence[Claim], route: Route) -> None:
    """Make the claims true, on the current streams. Each device mends what differs by itself, so the host never waits.

    Ask `can_enforce` first. Mending is slower than a broadcast, and `route` cannot count its bytes.
    """
    _run(_grouped(claims), route, mends=True)


def find_stale(claims: Sequence[Claim], route: Route) -> list[list[int]]:
    """For each claim, the positions of the copies that differ. The host waits once."""
    groups = _grouped(claims)
    hashes = iter(_run(groups, route, mends=False)[0].tolist())
    wrong = {}
    for group in groups:
        expected, *found = (list(itertools.islice(hashes, len(group[0].ranges))) for _ in range(len(group) + 1))
        for claim, own in zip(group, found, strict=True):
            wrong[id(claim)] = list(itertools.compress(itertools.count(), map(operator.ne, own, expected)))
    return [wrong[id(claim)] for claim in claims]


def _grouped(claims: Sequence[Claim]) -> list[list[Claim]]:
    groups: dict[int, list[Claim]] = {}
    for claim in claims:
        groups.setdefault(id(claim.originals), []).append(claim)
    return list(groups.values())


def _run(groups: Sequence[Sequence[Claim]], route: Route, mends: bool) -> list[Tensor]:
    forms, buffers = [], list[Tensor]()
    for group in groups:
        originals, _, ranges = group[0]
        forms.append(_Form(originals[0].device, ranges, tuple(claim.copies[0].device for claim in group)))
        buffers += originals
        for claim in group:
            buffers += claim.copies
    plan = _plan(route, tuple(forms), mends)
    tables = [allocate() for allocate in plan.tables]
    issue(plan.schedule, buffers + tables, route)
    return tables


@collectives.Planned
def _plan(route: Route, forms: Sequence[_Form], mends: bool) -> tuple[Builder, _Plan]:
    """Unless it `mends`, the first table collects the hashes of every side in turn."""
    builder = collectives.start([forms[0].home], route)
    sides = [
        [[builder.buffer(device, stop).part(start, stop) for start, stop in ranges] for device in (home, *holders)]
        for home, ranges, holders in forms
    ]
    tables: list[functools.partial[Tensor]] = []
    used = [span for own in sides for side in own for span in side]

    def table(device: torch.device, count: int) -> Span:
        tables.append(functools.partial(torch.empty, count, dtype=torch.int64, device=device))
        used.append(builder.buffer(device, count * _HASH_BYTES))
        return used[-1]

    def hashed(side: Sequence[Span]) -> Span:
        builder.hash(hashes := table(builder.device_of(side[0]), len(side)), side)
        return hashes

    everything = None if mends else table(forms[0].home, len(used))
    hashes = [list(map(hashed, own)) for own in sides]
    if everything is None:
        for (originals, *others), (expected, *found) in zip(sides, hashes, strict=True):
            for copies, own in zip(others, found, strict=True):
                arrived = table(builder.device_of(own), len(copies))
                builder.send([arrived], expected)
                builder.mend(copies, originals, own, arrived)
    else:
        for own in itertools.chain.from_iterable(hashes):
            builder.send([everything.part(0, own.nbytes)], own)
            everything = everything.part(own.nbytes, everything.nbytes)
    builder.give_back(used)
    return builder, _Plan(builder.build(), tables)
