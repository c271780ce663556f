"""Which rows go to which lane. Plain data and arithmetic: nothing here touches a GPU."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from . import forks


@dataclasses.dataclass(frozen=True)
class Lane:
    """One entry of `device_ids`, and the rows of the batch that it is working on."""

    index: int
    device: torch.device
    rows: slice

    @forks.cached_property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


@dataclasses.dataclass(frozen=True)
class Plan:
    """The cut of one call."""

    sizes: tuple[int, ...]  # rows for each entry of `device_ids`
    shares: tuple[float, ...]  # a `balance` that gives these sizes
    lanes: tuple[Lane, ...]  # those that run
    shards: tuple[Lane, ...]  # one for each run of forward: the lanes, or their micro-batches

    @property
    def rows(self) -> int:
        return sum(self.sizes)


_active: contextvars.ContextVar[Lane | None] = contextvars.ContextVar("dpfast lane", default=None)


def current_lane() -> Lane | None:
    """Inside `forward` or a module hook: the lane's `index`, its `device` and its `rows` of the batch. Else None.

    A forward that calls it was written for replicas, and keeps them whatever it does.
    """
    return _active.get()


def active_lane() -> Lane | None:
    """The same for dpfast's own use, which the watch does not take for a sign."""
    return _active.get()


@contextlib.contextmanager
def inside(lane: Lane) -> Iterator[None]:
    token = _active.set(lane)
    try:
        yield
    finally:
        _active.reset(token)


def make_plan(
    devices: Sequence[torch.device],
    rows: int,
    weights: Sequence[float] | None,
    costs: Sequence[float] | None = None,
    micro_batch: int | None = None,
    every_lane: bool = False,
) -> Plan:
    """Cut `rows` by `weights`, or as `torch.chunk` does if there are none. `every_lane` runs lanes without rows."""
    cut = _cut if costs is None else _cut.__wrapped__
    return cut(tuple(devices), rows, weights and tuple(weights), costs, micro_batch, every_lane)


@functools.lru_cache(maxsize=64)
def _cut(
    devices: Sequence[torch.device],
    rows: int,
    weights: Sequence[float] | None,
    costs: Sequence[float] | None,
    micro_batch: int | None,
    every_lane: bool,
) -> Plan:
    if weights is None and costs is None:
        sizes = chunk_sizes(rows, len(devices))
        weights = sizes if rows else [1] * len(devices)
    else:
        weights = weights or [1] * len(devices)
        sizes = cut_by_cost(costs, weights) if costs and any(costs) else apportion(rows, weights)
    stops = itertools.accumulate(sizes)
    lanes = [Lane(i, devices[i], slice(stop - sizes[i], stop)) for i, stop in enumerate(stops) if weights[i]]
    if not every_lane:
        lanes = [lane for lane in lanes if lane.size] or lanes[:1]  # an empty batch still has an output
    shards = lanes
    if micro_batch and rows:
        shards = [
            Lane(lane.index, lane.device, slice(start, min(start + micro_batch, lane.rows.stop)))
            for lane in lanes
            for start in range(lane.rows.start, lane.rows.stop, micro_batch)
        ]
    total = sum(weights)
    return Plan(sizes, tuple(weight / total for weight in weights), tuple(lanes), tuple(shards))


def chunk_sizes(rows: int, parts: int) -> tuple[int, ...]:
    """The sizes that `torch.chunk` gives, with zeros for the parts that it leaves out."""
    size = -(-rows // parts)
    return tuple(max(0, min(size, rows - part * size)) for part in range(parts))


def apportion(rows: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Whole rows in proportion to `weights`. The largest remainders get what is left, earlier lanes first."""
    total = sum(weights)
    # Rounded, so that weights give the same sizes at any scale, such as the one that `report()` shows.
    quotas = [round(rows * (weight / total), 9) for weight in weights]
    sizes = [int(quota) for quota in quotas]
    for lane in sorted(range(len(sizes)), key=lambda i: round(sizes[i] - quotas[i], 8))[: rows - sum(sizes)]:
        sizes[lane] += 1
    return tuple(sizes)


def cut_by_cost(costs: Sequence[float], weights: Sequence[float]) -> tuple[int, ...]:
    """The in-order cut whose heaviest lane, by cost over weight, is lightest."""
    totals = [0.0, *itertools.accumulate(costs)]

    def fill(limit: float) -> tuple[tuple[int, ...], float] | None:
        """Each lane takes all it can up to `limit`. If no row is left over: the sizes and the heaviest load."""
        sizes, start, heaviest = [], 0, 0.0
        for weight in weights:
            stop = start
            if weight:
                load = functools.partial(_load, totals[start], weight)
                stop = bisect.bisect_right(totals, limit, start, key=load) - 1
                heaviest = max(heaviest, load(totals[stop]))
            sizes.append(stop - start)
            start = stop
        return (tuple(sizes), heaviest) if start == len(costs) else None

    best, low = fill(math.inf), 0.0
    assert best is not None
    while best[1] and (lighter := fill(math.nextafter(best[1], 0))) is not None:
        middle = (low + lighter[1]) / 2
        halved = fill(middle)
        best, low = (halved, low) if halved else (lighter, middle)
    return best[0]


def _load(before: float, weight: float, total: float) -> float:
    return (total - before) / weight
