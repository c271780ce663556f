"""What one call of `coalesce` allocates and copies, worked out once for each set of shapes.

Small tensors that share a link are packed into one message. A large one is a message of its own, and is not copied at
either end if it is dense there.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..devices import CPU
from ..thresholds import COALESCED_BYTES, MOST_STAGED_BYTES, PINNED_BYTES
from . import streams
from .builder import Builder
from .collectives import chunks
from .flat_layout import Spec, Tiling, byte_spec, staging
from .issue import issue
from .route import Route
from .schedule import Region, Span
from .streams import Role

Metadata = tuple[tuple[Any, ...], ...]  # the devices, dtypes, shapes and strides of some tensors
Move = tuple[Region, Region | torch.device]  # a source, and where it goes: into a tensor, or to a new one


def _for_upload(allocate: Callable[[], Tensor], device: torch.device) -> Tensor:
    """The upload stream owns the block, so a batch can arrive while the last step still computes."""
    with streams.using([streams.side(device, "upload")]):
        tensor = allocate()
    streams.lend(tensor, streams.of(device))
    return tensor


class _Message(NamedTuple):
    """One copy over a link, and the copies within a device before and after it: (target, source) each."""

    packing: list[tuple[Region, Region]]
    outgoing: Span
    incoming: Span
    unpacking: list[tuple[Region, Region]]
    by_ring: bool = False  # `outgoing` is pageable memory


class CopyPlan:
    """Give it the tensors' metadata, `allocate` any targets, and `build` it. It can then `run` many times."""

    def __init__(self, route: Route, metadata: Metadata, pinned: Sequence[int]) -> None:
        self.builder = Builder(route.is_direct, PINNED_BYTES // 4)
        self.regions = [self._region(device, Spec(*spec)) for device, *spec in zip(*metadata, strict=True)]
        self._pinned = pinned
        self._allocations: list[Callable[[], Tensor]] = []
        self._results: list[tuple[int, Tiling | None, list[int]]] = []  # a buffer, how to cut it, and for which moves
        self._borrowed: set[torch.device] = set()  # devices that read the caller's pinned memory
        self._places: list[int] = []  # of each move's result, among all of them

    def allocate(self, device: torch.device, spec: Spec, *, pinned: bool = False, upload: bool = False) -> Region:
        new = functools.partial(torch.empty_strided, *spec[1:], dtype=spec.dtype, device=device)
        if pinned:
            new = functools.partial(staging, spec)
        self._allocations.append(functools.partial(_for_upload, new, device) if upload else new)
        self.regions.append(self._region(device, spec, upload))
        return self.regions[-1]

    def build(self, moves: Sequence[Move], ends_on: Role = "current") -> tuple[Builder, CopyPlan]:
        """Each device's stream of the role `ends_on` waits for the copies. Its current stream must in the end."""
        builder = self.builder
        groups: dict[tuple[torch.device, torch.device, bool, int], list[int]] = collections.defaultdict(list)
        for i, (source, target) in enumerate(moves):
            is_new = not isinstance(target, Region)
            ends = builder.device_of(source), builder.device_of(target) if isinstance(target, Region) else target
            alone = not 0 < source.spec.nbytes < COALESCED_BYTES
            groups[(*ends, is_new, i if alone else -1)].append(i)
        local: list[tuple[Region, Region]] = []
        messages = []
        uploads = (moves[i][0] for (origin, to, *_), own in groups.items() if origin == CPU != to for i in own)
        by_ring = sum(own.spec.nbytes for own in uploads if own.buffer not in self._pinned) > MOST_STAGED_BYTES
        for (origin, destination, is_new, _), members in groups.items():
            members.sort(key=lambda i: str(moves[i][0].spec.dtype))  # neighbours of one dtype are cut in one call
            sources = [moves[i][0] for i in members]
            targets: list[Region] = [moves[i][1] for i in members]  # type: ignore[misc]
            landing = None
            if is_new:
                targets, landing = self._new_targets(sources, members, origin, destination)
            if origin != destination and sources[0].spec.nbytes:
                messages.append(self._message(sources, targets, landing, by_ring))
            elif sources[0].spec.nbytes:
                local += zip(targets, sources, strict=True)
        places = {move: at for at, move in enumerate((i for *_, own in self._results for i in own), 1)}
        self._places = [places.get(move, 0) for move in range(len(moves))]
        self._schedule(local, messages, ends_on)
        self.devices = {builder.device_of(region) for region in self.regions}
        self.schedule = builder.build()
        del self.builder
        return builder, self

    def run(self, tensors: Sequence[Tensor], route: Route) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the allocations, in order, and for each move to a device the new tensor there."""
        made = [allocate() for allocate in self._allocations]
        buffers = [*tensors, *made]
        if self.schedule.steps:
            issue(self.schedule, buffers, route)
        for device in self._borrowed:  # the caller may refill its pinned memory as soon as it is back in control
            route.defer(streams.mark(streams.side(device, "upload")).synchronize)  # type: ignore[union-attr]
        results: list[Any] = [None]
        with _torch.no_view_tracking():  # a write to one piece must not seem to change its neighbours
            for buffer, tiling, _ in self._results:
                results += tiling.views(buffers[buffer]) if tiling else [buffers[buffer]]
        return made, list(map(results.__getitem__, self._places))

    def _region(self, device: torch.device, spec: Spec, upload: bool = False) -> Region:
        return Region(self.builder.buffer(device, spec.extent, "upload" if upload else "current").buffer, 0, spec)

    def _tiled(self, device: torch.device, specs: list[Spec], **how: bool) -> tuple[list[Region], Span, Tiling | None]:
        """New memory for dense tensors of these specs."""
        if len(specs) == 1:
            only = self.allocate(device, specs[0], **how)
            return [only], only.span, None
        tiling = Tiling(specs)
        flat = self.allocate(device, byte_spec(tiling.nbytes), **how)
        return [Region(flat.buffer, *slot) for slot in zip(tiling.offsets, specs, strict=True)], flat.span, tiling

    def _new_targets(
        self, sources: list[Region], members: list[int], origin: torch.device, destination: torch.device
    ) -> tuple[list[Region], Span | None]:
        """On a GPU, small results stay in the memory that their message landed in."""
        specs = [source.spec.dense() for source in sources]
        if destination == CPU:
            targets = [self.allocate(CPU, spec) for spec in specs]
            self._results += [(target.buffer, None, [i]) for target, i in zip(targets, members, strict=True)]
            return targets, None
        targets, span, tiling = self._tiled(destination, specs, upload=origin == CPU and bool(specs[0].nbytes))
        self._results.append((span.buffer, tiling, members))
        return targets, span

    def _message(self, sources: list[Region], targets: list[Region], landing: Span | None, by_ring: bool) -> _Message:
        origin, destination = self.builder.device_of(sources[0]), self.builder.device_of(targets[0])
        specs = [source.spec.dense() for source in sources]
        alone, large = len(sources) == 1, specs[0].nbytes >= COALESCED_BYTES
        in_place = origin != CPU or (large and sources[0].buffer in self._pinned)
        by_ring &= not in_place
        packing, outgoing = [], sources[0].span
        if alone and (in_place or by_ring) and sources[0].spec.is_dense:
            self._borrowed |= {destination} if origin == CPU and in_place else set()
        else:
            slots, outgoing, _ = self._tiled(origin, specs, pinned=origin == CPU and not by_ring)
            packing = list(zip(slots, sources, strict=True))
        if landing is not None:
            return _Message(packing, outgoing, landing, [], by_ring)
        # Small downloads are pinned, so that they all run at once. A large one would pin as much as it is large.
        if alone and targets[0].spec.lies_like(specs[0]) and (large or destination != CPU):
            return _Message(packing, outgoing, targets[0].span, [], by_ring)
        slots, incoming, _ = self._tiled(destination, specs, pinned=destination == CPU and not large)
        return _Message(packing, outgoing, incoming, list(zip(targets, slots, strict=True)), by_ring)

    def _schedule(self, local: list[tuple[Region, Region]], messages: list[_Message], ends_on: Role) -> None:
        builder = self.builder
        self._copy([*(pair for p in messages if builder.device_of(p.outgoing) != CPU for pair in p.packing), *local])
        ring = self._ring() if any(message.by_ring for message in messages) else iter(())
        for packing, outgoing, incoming, _, by_ring in messages:
            origin, destination = builder.device_of(outgoing), builder.device_of(incoming)
            if origin == CPU:  # each upload starts while the host stages the next
                self._copy(packing)
            whole = builder.is_direct(origin, destination) and not by_ring
            for bounds in [(0, outgoing.nbytes)] if whole else chunks(outgoing.nbytes, builder.chunk):
                piece = outgoing.part(*bounds)
                if by_ring:
                    slot = next(ring).part(0, piece.nbytes)
                    builder.pack(slot, [(0, piece)])
                    piece = slot
                builder.send([incoming.part(*bounds)], piece)
        downloads = [message.incoming for message in messages if builder.device_of(message.incoming) == CPU]
        builder.give_back(downloads)
        self._copy([pair for message in messages for pair in message.unpacking], ends_on)
        builder.give_back((r.span for r in self.regions if builder.device_of(r) != CPU), ends_on)

    def _ring(self) -> Iterator[Span]:
        """Slots of pinned memory, in turn. To fill one again, the host waits for the upload that has read it."""
        whole = self.allocate(CPU, byte_spec(PINNED_BYTES), pinned=True).span
        return itertools.cycle(whole.part(*bounds) for bounds in chunks(PINNED_BYTES, self.builder.chunk))

    def _copy(self, pairs: list[tuple[Region, Region]], role: Role = "current") -> None:
        """One launch for each device."""
        by_device: dict[torch.device, list[tuple[Region, Region]]] = collections.defaultdict(list)
        for pair in pairs:
            by_device[self.builder.device_of(pair[0])].append(pair)
        for device, own in by_device.items():
            flat = own[0][0].buffer
            if device == CPU and all(t.buffer == flat and t.spec.is_dense and t.spec.lies_like(s.spec) for t, s in own):
                self.builder.pack(self.regions[flat].span, [(t.start, s.span) for t, s in own])  # needs no views
            else:
                self.builder.copy([target for target, _ in own], [source for _, source in own], role)
