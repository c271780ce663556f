"""Keeps each lane's weights equal to the user's, and sends only those that differ.

Version counters and optimizer steps can show that a weight changed, never that it did not: `p.data` writes leave no
trace. So all other weights are fingerprinted, on both sides. Nothing rests on what an earlier call remembered.
"""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch, forks, kernels
from ..links import Route, issue, streams
from ..links.flat_layout import Spec
from ..plan import Lane
from ..thresholds import CHEAP_BYTES
from .broadcast import Held, PendingBroadcast, Shipment, Timetable, WeightEvents, plan_broadcast
from .buckets import Bucket, BucketCopy, partition
from .staleness import Part, Side, Staleness

logger = logging.getLogger("dpfast")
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


class _Stage(NamedTuple):
    """What one schedule sends."""

    shipments: list[Shipment]
    loads: list[tuple[Bucket, list[int], list[int]]]  # for each shipment: its tensors' positions, and its lanes
    events: list[streams.Event]


class _Plan(NamedTuple):
    """A broadcast without its memory. Most calls repeat the last one's."""

    key: tuple[dict[int, torch.device], dict[int, frozenset[int]], dict[int, list[Part]]]  # devices, stale and held
    stages: list[_Stage]  # of the buffers and of the parameters, as far as any are sent
    timetables: dict[int, Timetable]


class Mirror:
    """The lanes' copies of one module's tensors. `buckets` has each bucket with its members, as they are sent."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self.buckets: list[tuple[Bucket, list[int]]] = []
        self.ids: list[int] = []
        self.stepped: set[int] = set()
        self.staleness = Staleness([])
        self.peer_access = True  # as in the last call
        self._parameters: set[int] = set()
        self._trained: dict[int, int] = {}  # the bytes of each parameter that needs gradients
        self._trained_bytes = 0
        self._rest_is_cheap = False  # whether to send the buffers too when every parameter has changed
        self._stamps: list[tuple[int, int]] = []
        self._order: list[int] = []  # where each tensor is among the members of all buckets
        self._events: dict[tuple[int, int], streams.Event] = {}
        self._everything: frozenset[int] = frozenset()
        self._values: dict[int, tuple[list[Any], list[Any]]] = {}  # by lane: its copy of each bucket, and their views
        self._plan: _Plan | None = None  # of the last call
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
        self.specs, self._stamps, self.staleness = specs, [], Staleness(sizes)
        self._everything, self._values, self._plan = frozenset(range(len(specs))), {}, None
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
        devices = {0: tensors[0].device} | {lane.index: lane.device for lane in lanes}
        current = dict(zip(devices, map(streams.of, devices.values()), strict=True))
        lacking = [self._not_worth_asking(lane, current[lane.index]) for lane in lanes]
        known = [changed | more if more else changed for more in lacking]
        sides = self._sides(lanes, known)
        held = self.staleness.settle(tensors, sides, route) if sides else {}
        self.staleness.stepped = {}
        settled = {side.lane: frozenset(side.stale) for side in sides}
        stale = {lane.index: settled.get(lane.index, own) for lane, own in zip(lanes, known, strict=True)}
        if self._plan is None or self._plan.key != (devices, stale, held):
            self._plan = self._make_plan(devices, stale, held)
        return self._prepare(self._plan, tensors, lanes, current, route)

    def copies(self, lane: Lane) -> list[BucketCopy]:
        return [bucket.copies[lane.index] for bucket, _ in self.buckets]

    def values(self, lane: Lane) -> list[Any]:
        """The lane's copy of each tensor, or None where it has none."""
        copies = [bucket.copies.get(lane.index) for bucket, _ in self.buckets]
        if copies != self._values.get(lane.index, (None,))[0]:
            views: list[Any] = []
            for copy, (_, indices) in zip(copies, self.buckets, strict=True):
                views += [None] * len(indices) if copy is None else copy.views
            self._values[lane.index] = copies, list(map(views.__getitem__, self._order))
        return self._values[lane.index][1]

    def held_bytes(self, lane: int) -> int:
        return sum(bucket.tiling.nbytes for bucket, _ in self.buckets if lane in bucket.copies)

    def drop(self, lane: int) -> None:
        self._values.pop(lane, None)
        for bucket, _ in self.buckets:
            bucket.copies.pop(lane, None)

    def _known_changes(self, tensors: list[Tensor]) -> frozenset[int]:
        versions = _torch.versions(tensors)
        old, self._stamps = self._stamps, list(zip(map(Tensor.data_ptr, tensors), versions, strict=True))
        with _lock:
            stepped, self.stepped, self.ids = self.stepped, set(), list(map(id, tensors))
        if not old or (old == self._stamps and not stepped):
            return frozenset()
        signs = map(operator.or_, map(operator.ne, self._stamps, old), map(stepped.__contains__, self.ids))
        changed = set(itertools.compress(itertools.count(), signs))
        if changed and 3 * sum(map(self._trained.__getitem__, self._trained.keys() - changed)) < self._trained_bytes:
            changed.update(self._trained)  # or skipping a few layers at random would take new schedules at each step
        if changed and self._rest_is_cheap and changed >= self._parameters:
            return self._everything
        return frozenset(changed)

    def _not_worth_asking(self, lane: Lane, stream: streams.Stream) -> set[int]:
        """What the lane lacks. Where a fingerprint is slow, also what can be overwritten without a further copy."""
        stale, slow = set(), not kernels.hashes_quickly(lane.device)
        for bucket, indices in self.buckets:
            copy = bucket.copies.get(lane.index)
            if copy is not None and copy.stream is not stream:
                copy.move_to(stream)
            if copy is None or (slow and not copy.in_use):
                stale.update(indices)
        return stale

    def _sides(self, lanes: Sequence[Lane], stale: Sequence[frozenset[int]]) -> list[Side]:
        """The lanes that may have something already. After an ordinary optimizer's step there are none."""
        return [
            Side(lane.index, self.values(lane), set(known), self._busy(lane))
            for lane, known in zip(lanes, stale, strict=True)
            if len(known) < len(self.specs) or lane.index in self.staleness.stepped
        ]

    def _busy(self, lane: Lane) -> set[int]:
        """The tensors that cannot be written where they are on the lane."""
        copies = ((bucket.copies.get(lane.index), indices) for bucket, indices in self.buckets)
        return {index for copy, indices in copies if copy is None or copy.in_use for index in indices}

    def _make_plan(
        self, devices: dict[int, torch.device], stale: dict[int, frozenset[int]], held: dict[int, list[Part]]
    ) -> _Plan:
        seats = {index: seat for seat, index in enumerate(devices)}
        timetables = {index: Timetable([-1] * len(self.specs), [], [], set()) for index in devices}
        groups, holders = collections.defaultdict(list), collections.defaultdict(list)
        for lane, own in stale.items():
            groups[own].append(lane)
        for holder, parts in held.items():
            for index, start, stop in parts:
                holders[index].append((start, stop, seats[holder]))
        stages: dict[bool, _Stage] = {}
        for (bucket, indices), (own, receivers) in itertools.product(self.buckets, groups.items()):
            if not (members := tuple(member for member, index in enumerate(indices) if index in own)):
                continue
            sent, ends = [indices[member] for member in members], tuple(map(seats.__getitem__, receivers))
            had = [Held(m, *part) for m in members for part in holders[indices[m]] if part[2] in ends] if held else []
            shipments, loads, events = stages.setdefault(bucket.is_loose, _Stage([], [], []))
            shipments.append(Shipment(bucket.tiling, bucket.is_loose, members, ends, tuple(sorted(had))))
            loads.append((bucket, sent, receivers))
            for lane in (0, *receivers):
                slots, waits, handles, of_buffers = timetables[lane]
                of_buffers.update([len(waits)] * bucket.is_loose)
                for position in sent:
                    slots[position] = len(waits)
                waits.append(event := self._event(lane, devices[lane], len(waits)))
                events.append(event)
                handles += [] if event is None else [event.cuda_event]
        return _Plan((devices, stale, held), list(stages.values()), timetables)

    def _prepare(
        self,
        plan: _Plan,
        tensors: list[Tensor],
        lanes: Sequence[Lane],
        current: dict[int, streams.Stream],
        route: Route,
    ) -> dict[int, WeightEvents]:
        devices, by_index = plan.key[0], {lane.index: lane for lane in lanes}
        owners, held = dict.fromkeys(current.values()), []
        broadcast = PendingBroadcast(owners)
        for shipments, loads, events in plan.stages:
            buffers: list[Tensor] = []
            for bucket, sent, receivers in loads:
                buffers += map(tensors.__getitem__, sent)
                for lane in receivers:
                    buffers += bucket.writable(by_index[lane], keep=len(sent) < len(bucket.tiling.sizes)).buffers
            held.append(buffers)
            if (schedule := plan_broadcast(route, tuple(devices.values()), tuple(shipments))).steps:
                broadcast = PendingBroadcast(owners, broadcast) if broadcast.send else broadcast
                broadcast.send = functools.partial(issue, schedule, buffers, route, events)
        if broadcast.send and logger.isEnabledFor(logging.DEBUG):
            counts = {f"lane {lane}": len(own) for lane, own in plan.key[1].items()}
            logger.debug("Sending weights, of %d in all: %s", len(tensors), counts)
        arrivals = {at: WeightEvents(devices[at], current[at], own, broadcast) for at, own in plan.timetables.items()}
        # Whatever happens to the call, the lanes' streams own these blocks again when it ends.
        route.defer(functools.partial(_close, list(arrivals.values()), held))
        if broadcast.send and kernels.extension_for(devices[0]) is None:  # Python would contend with the lanes
            broadcast.start()
        return arrivals

    def _event(self, lane: int, device: torch.device, slot: int) -> streams.Event:
        """Each call records these anew. All waits for them are queued before it ends."""
        if (lane, slot) not in self._events:
            self._events[lane, slot] = streams.mark(streams.side(device, "in"))
        return self._events[lane, slot]


def _close(arrivals: Sequence[WeightEvents], _buffers: Sequence[list[Tensor]]) -> None:
    """Holds the buffers until then: one may be a dense stand-in, or a tensor that forward has replaced."""
    for own in arrivals:
        own.close()
