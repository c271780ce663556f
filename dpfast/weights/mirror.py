"""Keeps each lane's weights equal to the user's, and sends only those that differ.

Version counters and optimizer steps can show that a weight changed, never that it did not: `p.data` writes leave no
trace. So all other weights are fingerprinted, on both sides. Nothing rests on what an earlier call remembered.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch, forks, kernels
from ..links import Route, issue, streams
from ..links.flat_layout import Spec
from ..plan import Lane
from ..thresholds import CHEAP_BYTES
from .broadcast import Held, PendingBroadcast, Shipment, WeightEvents, plan_broadcast
from .buckets import Bucket, BucketCopy, partition
from .staleness import Part, Side, Staleness

_mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()
_lock = forks.lock()  # for `_mirrors`, and each one's `stepped`


def all_mirrors() -> list[Mirror]:
    with _lock:
        return list(_mirrors)


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers leave version counters alone. Knowing of their steps saves the fingerprint's host sync."""

    def stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with _lock:
            if mirrors := all_mirrors():
                ids = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
                for mirror in mirrors:
                    mirror.stepped |= ids.intersection(mirror.ids)

    register_optimizer_step_post_hook(_torch.never_compiled(stepped))


class Mirror:
    """The lanes' copies of one module's tensors. `buckets` has each bucket with its members, as they are sent."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self.buckets: list[tuple[Bucket, list[int]]] = []
        self.ids: list[int] = []
        self.stepped: set[int] = set()
        self.doubts = Staleness([])
        self.peer_access = True  # as in the last call
        self._parameters: set[int] = set()
        self._trained: dict[int, int] = {}  # the bytes of each parameter that needs gradients
        self._trained_bytes = 0
        self._rest_is_cheap = False  # whether to send the buffers too when every parameter has changed
        self._stamps: list[tuple[int, int]] = []
        self._order: list[int] = []  # where each tensor is among the members of all buckets
        self._events: dict[tuple[int, int], streams.Event] = {}
        with _lock:
            _watch_optimizers()
            _mirrors.add(self)

    def arrange(self, specs: list[Spec], trains: Sequence[bool], lanes: int) -> None:
        """Lay out the buckets. `trains` is for the parameters, which come first. Buckets that keep their form stay."""
        old: dict[Any, list[Bucket]] = collections.defaultdict(list)
        for bucket, _ in reversed(self.buckets):
            old[(bucket.is_loose, *bucket.tiling.specs)].append(bucket)
        sizes, count = [spec.nbytes for spec in specs], len(trains)
        kinds: list[Hashable] = [(spec.dtype, own) for spec, own in zip(specs, trains, strict=False)]
        runs = partition(sizes, [*kinds, *[None] * (len(specs) - count)], lanes)
        runs.sort(key=lambda run: run[0] < count)  # nothing shows when forward first reads a buffer, so they go first
        self.buckets = []
        for run in runs:
            members, is_loose = [specs[index] for index in run], run[0] >= count
            same = old[(is_loose, *members)]
            self.buckets.append((same.pop() if same else Bucket(members, is_loose), run))
        members_in_order = [index for run in runs for index in run]
        self._order = sorted(range(len(specs)), key=members_in_order.__getitem__)
        self.specs, self._stamps, self.doubts = specs, [], Staleness(sizes)
        self._parameters = {index for index in range(count) if sizes[index]}
        self._trained = {index: sizes[index] for index in range(count) if trains[index]}
        self._trained_bytes = sum(self._trained.values())
        self._rest_is_cheap = sum(sizes[count:]) <= max(CHEAP_BYTES, sum(sizes[:count]) / 2)

    def update(self, tensors: list[Tensor], lanes: Sequence[Lane], route: Route) -> dict[int, WeightEvents]:
        """Prepare to make the lanes' copies equal to `tensors`, which are dense and have `specs`.

        Returns what each lane must wait for, by its index. The first lane waits until its tensors have been read.
        """
        self.peer_access = route.peer_access
        for lane in () if self._stamps else lanes:  # the host waits for the probes now, and not in some later call
            route.can_read(lane.device, tensors[0].device)
        changed = self._known_changes(tensors)
        known = [changed | self._not_worth_asking(lane) for lane in lanes]
        held = self.doubts.settle(tensors, self._sides(lanes, known), route)
        groups: dict[frozenset[int], list[Lane]] = collections.defaultdict(list)
        for lane, stale in zip(lanes, known, strict=True):
            if stale:
                groups[frozenset(stale)].append(lane)
        return self._ship(tensors, lanes, groups, held, route)

    def copies(self, lane: Lane) -> list[BucketCopy]:
        return [bucket.copies[lane.index] for bucket, _ in self.buckets]

    def values(self, lane: Lane) -> list[Any]:
        """The lane's copy of each tensor, or None where it has none."""
        views: list[Any] = []
        for bucket, indices in self.buckets:
            views += bucket.copies[lane.index].views if lane.index in bucket.copies else [None] * len(indices)
        return list(map(views.__getitem__, self._order))

    def held_bytes(self, lane: int) -> int:
        return sum(bucket.tiling.nbytes for bucket, _ in self.buckets if lane in bucket.copies)

    def drop(self, lane: int) -> None:
        for bucket, _ in self.buckets:
            bucket.copies.pop(lane, None)

    def _known_changes(self, tensors: list[Tensor]) -> set[int]:
        versions = _torch.versions(tensors)
        old, self._stamps = self._stamps, list(zip(map(Tensor.data_ptr, tensors), versions, strict=True))
        with _lock:
            stepped, self.stepped, self.ids = self.stepped, set(), list(map(id, tensors))
        if not old or (old == self._stamps and not stepped):
            return set()
        changed = {i for i, stamp in enumerate(self._stamps) if stamp != old[i] or self.ids[i] in stepped}
        if changed and 3 * sum(map(self._trained.__getitem__, self._trained.keys() - changed)) < self._trained_bytes:
            changed.update(self._trained)  # or skipping a few layers at random would take new schedules at each step
        if changed and self._rest_is_cheap and changed >= self._parameters:
            return set(range(len(tensors)))
        return changed

    def _not_worth_asking(self, lane: Lane) -> set[int]:
        """What the lane lacks. Where a fingerprint is slow, also what can be overwritten without a further copy."""
        stream, slow = streams.of(lane.device), not kernels.hashes_quickly(lane.device)
        stale = set()
        for bucket, indices in self.buckets:
            copy = bucket.copies.get(lane.index)
            if copy is not None:
                copy.move_to(stream)
            if copy is None or (slow and not copy.in_use):
                stale.update(indices)
        return stale

    def _sides(self, lanes: Sequence[Lane], stale: Sequence[set[int]]) -> list[Side]:
        """The lanes that may have something already. After an ordinary optimizer's step there are none."""
        return [
            Side(lane.index, self.values(lane), known, self._busy(lane))
            for lane, known in zip(lanes, stale, strict=True)
            if len(known) < len(self.specs) or lane.index in self.doubts.stepped
        ]

    def _busy(self, lane: Lane) -> set[int]:
        """The tensors that cannot be written where they are on the lane."""
        copies = ((bucket.copies.get(lane.index), indices) for bucket, indices in self.buckets)
        return {index for copy, indices in copies if copy is None or copy.in_use for index in indices}

    def _ship(
        self,
        tensors: list[Tensor],
        lanes: Sequence[Lane],
        groups: dict[frozenset[int], list[Lane]],
        held: dict[int, list[Part]],
        route: Route,
    ) -> dict[int, WeightEvents]:
        devices = {0: tensors[0].device} | {lane.index: lane.device for lane in lanes}
        seats = {index: seat for seat, index in enumerate(devices)}
        departure = PendingBroadcast(devices.values())
        arrivals = {index: WeightEvents(device, len(tensors), departure) for index, device in devices.items()}
        buffers: list[Tensor] = []
        shipments, events = [], []
        holders = collections.defaultdict(list)
        for holder, parts in held.items():
            for index, start, stop in parts:
                holders[index].append((start, stop, seats[holder]))
        for bucket, indices in self.buckets:
            for stale, group in groups.items():
                members = tuple(member for member, index in enumerate(indices) if index in stale)
                if not members:
                    continue
                sent = [indices[member] for member in members]
                buffers += map(tensors.__getitem__, sent)
                for lane in group:
                    buffers += bucket.writable(lane, keep=len(members) < len(indices)).buffers
                receivers = [lane.index for lane in group]
                ends = tuple(map(seats.__getitem__, receivers))
                had = [Held(m, *own) for m in members for own in holders[indices[m]] if own[2] in ends] if held else []
                shipments.append(Shipment(bucket.tiling, bucket.is_loose, members, ends, tuple(sorted(had))))
                for index in (0, *receivers):
                    events.append(self._event(index, devices[index], len(arrivals[index].events)))
                    arrivals[index].expect(sent, events[-1])
        if shipments:
            schedule = plan_broadcast(route, tuple(devices.values()), tuple(shipments))
            if schedule.steps:
                departure.send = functools.partial(issue, schedule, buffers, route, events)
        # Whatever happens to the call, the lanes' streams own these blocks again when it ends.
        route.defer(functools.partial(_close, list(arrivals.values()), buffers))
        for index, own in arrivals.items():
            own.open(self._mark_prepared(index, devices[index]) if index else None)
        if shipments and kernels.extension_for(devices[0]) is None:  # Python would contend with the lanes for the GIL
            departure()
        return arrivals

    def _event(self, lane: int, device: torch.device, slot: int) -> streams.Event:
        """Each call records these anew. All waits for them are queued before it ends."""
        if (lane, slot) not in self._events:
            self._events[lane, slot] = streams.mark(streams.side(device, "in"))
        return self._events[lane, slot]

    def _mark_prepared(self, lane: int, device: torch.device) -> streams.Event:
        """A lane's own stream mends the copies that are not sent."""
        if (event := self._event(lane, device, -1)) is not None:
            event.record(streams.of(device))
        return event


def _close(arrivals: Sequence[WeightEvents], _buffers: Sequence[Tensor]) -> None:
    """Holds the buffers until then: one may be a dense stand-in, or a tensor that forward has replaced."""
    for own in arrivals:
        own.close()
