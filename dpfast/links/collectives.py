"""The two patterns of the exchange, as steps of a schedule: one device to many, and the sum of many to one.

Both pass chunks along a chain, so every link carries the data once, and all the links work at the same time.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from .. import kernels
from ..devices import CPU
from ..thresholds import CHUNK_BYTES, LONE_BYTES, PINNED_BYTES
from .builder import Builder
from .route import Route, probe
from .schedule import Span

T = TypeVar("T")
Pieces = Sequence[tuple[int, Span]]  # the memory of a message on one device: spans in order, each with its offset


def start(devices: Sequence[torch.device], route: Route) -> Builder:
    """A builder for a chain of these devices.

    The last device starts one chunk a hop later than the first, so chunks should be small. But each costs the host
    some time at each hop: more so on a long chain, whose links are usually fast ones, and most of all from Python.
    """
    native = kernels.extension_for(devices[0]) is not None
    sizes = list(CHUNK_BYTES[native, len(devices) > 4])
    if not all(route.is_direct(*link) for link in itertools.pairwise(devices)):
        sizes = [min(size, PINNED_BYTES // (4 if native else 2)) for size in sizes]
    return Builder(route.is_direct, *sizes)


class Planned(Generic[T]):
    """Remembers what `plan(route, *key)` made. It returns its builder too, for the links whose probes it relies on."""

    def __init__(self, plan: Callable[..., tuple[Builder, T]], capacity: int = 32) -> None:
        self._plan = plan
        self._cells = functools.lru_cache(capacity)(lambda *_: [])

    def __call__(self, route: Route, *key: Hashable) -> T:
        cell: list[Any] = self._cells(route.peer_access, kernels.choice(), *key)
        if not cell or (route.peer_access and list(itertools.starmap(probe, cell[0])) != cell[1]):
            builder, made = self._plan(route, *key)
            probed = [link for link in builder.links if route.peer_access and link[0] != link[1] and CPU not in link]
            cell[:] = probed, list(itertools.starmap(probe, probed)), made
        return cell[2]


def chunks(nbytes: int, limit: int) -> Iterator[tuple[int, int]]:
    """The start and stop of equal chunks of at most `limit` bytes."""
    size = -(-nbytes // max(1, -(-nbytes // limit)))
    size += -size % 256
    return ((first, min(first + size, nbytes)) for first in range(0, nbytes, size or 1))


def _pipelined(builder: Builder, nbytes: int) -> Iterator[tuple[int, int]]:
    """A lone large weight is mostly an embedding. It travels first and last, when no work hides the wait."""
    return chunks(nbytes, builder.chunk if nbytes <= LONE_BYTES else builder.fine_chunk)


def broadcast(
    builder: Builder, source: Pieces, targets: Sequence[Pieces], start: int = 0, stop: int | None = None
) -> None:
    """Copy a message's bytes to each target. A chunk in one span is sent or lands in place; others are packed."""
    stop = source[-1][0] + source[-1][1].nbytes if stop is None else stop
    for low, high in _pipelined(builder, stop - start if targets else 0):
        bounds = start + low, start + high
        parts = _within(source, *bounds)
        if not parts:
            continue
        first, last = bounds[0] + parts[0][0], bounds[0] + parts[-1][0] + parts[-1][1].nbytes  # without the gaps
        held = parts[0][1]
        if len(parts) > 1:
            held = builder.slot(builder.device_of(held), last - first)
            builder.pack(held, _within(source, first, last))
        builder.send(_landings(builder, targets, first, last), held)


def _landings(builder: Builder, targets: Sequence[Pieces], first: int, last: int) -> Iterator[Span]:
    for target in targets:
        parts = _within(target, first, last)
        if len(parts) == 1:
            yield parts[0][1]
        else:
            slot = builder.slot(builder.device_of(parts[0][1]), last - first)
            yield slot
            builder.pack(slot, parts, unpack=True)


def _within(pieces: Pieces, first: int, last: int) -> list[tuple[int, Span]]:
    """What lies between two offsets, with offsets that count from the first."""
    parts = []
    for offset, span in pieces[max(0, bisect.bisect(pieces, (first,)) - 1) : bisect.bisect(pieces, (last,))]:
        low, high = max(first, offset), min(last, offset + span.nbytes)
        if low < high:
            parts.append((low - first, span.part(low - offset, high - offset)))
    return parts


def reduce(builder: Builder, terms: Sequence[Span], dtype: torch.dtype, out: Span, out_dtype: torch.dtype) -> None:
    """Add the terms in order, each on its own device, into `out`, which may be the last of them.

    Partial sums of 16-bit floats are float32, so the total is rounded once.
    """
    wide, home = torch.promote_types(dtype, torch.float32), builder.device_of(out)
    for bounds in _pipelined(builder, terms[0].nbytes // dtype.itemsize * wide.itemsize):
        first, last = (edge // wide.itemsize for edge in bounds)
        total, *others = ((term.part(first * dtype.itemsize, last * dtype.itemsize), dtype) for term in terms)
        result = out.part(first * out_dtype.itemsize, last * out_dtype.itemsize), out_dtype
        for own in others:
            device, arrived = builder.device_of(own[0]), total
            if builder.device_of(total[0]) != device:
                arrived = builder.slot(device, total[0].nbytes), total[1]
                builder.send([arrived[0]], *total)
            if own is others[-1] and device == home:
                total = result
            else:
                kind = out_dtype if own is others[-1] else wide
                reusable = arrived[0].buffer < 0 and arrived[1] == kind  # a slot, never a lane's own term
                total = arrived if reusable else (builder.slot(device, (last - first) * kind.itemsize), kind)
            builder.sum(total, [own, arrived])
        if total != result:
            builder.send([result[0]], *total)
