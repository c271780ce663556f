"""Many tensors over many links at once. The copies are ordered with the current streams of both sides.

The host waits only for what ends on the CPU, for the upload of a large tensor that is pinned already, and for room in
the ring that very large uploads pass through.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices import CPU
from ..thresholds import COALESCED_BYTES
from . import streams
from .builder import Builder
from .collectives import Planned
from .copy_plan import Forms, Manifest, Trip
from .flat_layout import Spec
from .route import Route
from .streams import Role

_form_of = operator.attrgetter("device"), operator.attrgetter("dtype"), operator.attrgetter("shape"), Tensor.stride
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Split = tuple[int | None, tuple[int, ...], tuple[torch.device, ...]]  # an axis, or None for the whole; sizes; devices


class Underway:
    """A move that the current streams have not yet waited for. It holds the memory at both ends until they have."""

    def __init__(self, devices: Iterable[torch.device], destinations: set[torch.device], held: list[Tensor]) -> None:
        self._ends = {device: (streams.of(device), streams.mark(streams.side(device, "work"))) for device in devices}
        self._destinations, self._held = destinations, held

    def arrive(self) -> None:
        """The results may be used."""
        for device in self._destinations & self._ends.keys():
            streams.wait(*self._ends.pop(device))

    def finish(self) -> None:
        """The sources may be written too."""
        while self._ends:
            streams.wait(*self._ends.popitem()[1])
        self._held = []


def move(sources: Sequence[Tensor], targets: Sequence[Tensor | torch.device], route: Route) -> list[Tensor]:
    """Copy each source into a tensor of its shape and dtype, or to a new tensor on a device."""
    if any(isinstance(target, Tensor) and (target.is_conj() or target.is_neg()) for target in targets):
        arrived = move(sources, [target.device if isinstance(target, Tensor) else target for target in targets], route)
        for target, tensor in zip(targets, arrived, strict=True):  # torch knows how to write to such a view
            if isinstance(target, Tensor):
                target.data.copy_(tensor)
        return [target if isinstance(target, Tensor) else new for target, new in zip(targets, arrived, strict=True)]
    return _move(_moves, sources, targets, route, "current")[0]


def start_move(
    sources: Sequence[Tensor], targets: Sequence[Tensor | torch.device], route: Route
) -> tuple[list[Tensor], Underway]:
    """As `move`, but the current streams go on with their work. The caller must `finish` it."""
    if any(isinstance(target, Tensor) and (target.is_conj() or target.is_neg()) for target in targets):
        return move(sources, targets, route), Underway((), set(), [])
    results, manifest, held = _move(_started_moves, sources, targets, route, "work")
    return results, Underway(manifest.devices, {result.device for result in results}, held)


def _move(
    manifests: Planned[Manifest], sources: Sequence[Tensor], targets: Sequence[Any], route: Route, ends_on: Role
) -> tuple[list[Tensor], Manifest, list[Tensor]]:
    """The results, and the manifest with all the tensors that it uses."""
    given = [target if isinstance(target, Tensor) else None for target in targets]
    tensors = [*_resolved(sources), *(target for target in given if target is not None)]
    devices = tuple(
        target if tensor is None else None for target, tensor, _ in zip(targets, given, sources, strict=True)
    )
    manifest = manifests(route, *_describe(tensors), devices, ends_on)
    made, arrived = manifest.run(tensors, route)
    return [new if own is None else own for own, new in zip(given, arrived, strict=True)], manifest, tensors + made


def split(tensors: Sequence[Tensor], splits: tuple[Split, ...], route: Route) -> list[Tensor]:
    """Each tensor's pieces in turn, as new tensors on their devices."""
    tensors = _resolved(tensors)
    return _splits(route, *_describe(tensors), splits).run(tensors, route)[1]


def join(groups: Sequence[Sequence[Tensor]], dims: Sequence[int], device: torch.device, route: Route) -> list[Tensor]:
    """Each group's concatenation, as a new tensor of the dtype that its pieces share."""
    tensors = _resolved(list(itertools.chain.from_iterable(groups)))
    manifest = _joins(route, *_describe(tensors), tuple(map(len, groups)), tuple(dims), device)
    return manifest.run(tensors, route)[0][: len(groups)]


def place(tensor: Tensor, device: torch.device, route: Route) -> Tensor:
    """A differentiable `.to(device)` for layouts that parcels cannot hold, such as sparse ones."""
    if tensor.device != device and CPU not in (tensor.device, device):
        direct = route.is_direct(tensor.device, device) and route.is_direct(device, tensor.device)
        tensor = tensor if direct else tensor.cpu()
    return tensor.to(device)


def _resolved(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(map(Tensor.is_conj, tensors)) or any(map(Tensor.is_neg, tensors)):
        return [tensor.detach().resolve_conj().resolve_neg() for tensor in tensors]
    return tensors


def _describe(tensors: Sequence[Tensor]) -> tuple[Forms, tuple[int, ...]]:
    """All that a manifest depends on: the forms, and which tensors are large and pinned."""
    forms = tuple(tuple(map(getter, tensors)) for getter in _form_of)
    if CPU not in set(forms[0]) or not torch.cuda.is_initialized():
        return forms, ()
    return forms, tuple(
        i for i, own in enumerate(tensors) if own.nbytes >= COALESCED_BYTES and own.is_cpu and own.is_pinned()
    )


def _require_alike(source: Spec, target: Spec) -> None:
    if source[:2] != target[:2]:
        raise ValueError(
            f"Cannot copy {source.dtype} {list(source.shape)} into {target.dtype} {list(target.shape)}. "
            "Pass tensors of one shape and dtype."
        )


def _plan_move(
    route: Route, forms: Forms, pinned: Sequence[int], devices: Sequence[torch.device | None], ends_on: Role
) -> tuple[Builder, Manifest]:
    manifest = Manifest(route, forms, pinned)
    given = iter(manifest.regions[len(devices) :])
    trips: list[Trip] = []
    for source, device in zip(manifest.regions, devices, strict=False):
        trips.append((source, device or (target := next(given))))
        if device is None:
            _require_alike(source.spec, target.spec)
    return manifest.plan(trips, ends_on)


_moves = Planned(_plan_move, capacity=1024)  # one for each shape that a call which runs once pools
_started_moves = Planned(_plan_move, capacity=1024)  # two for each round of an optimizer's step


@Planned
def _splits(route: Route, forms: Forms, pinned: Sequence[int], splits: Sequence[Split]) -> tuple[Builder, Manifest]:
    manifest = Manifest(route, forms, pinned)
    trips: list[Trip] = []
    for whole, (dim, sizes, devices) in zip(manifest.regions, splits, strict=True):
        if dim is None:
            trips += [(whole, device) for device in devices]
            continue
        if sum(sizes) != whole.spec.shape[dim] or min(sizes) < 0:
            raise ValueError(f"Cannot cut {list(whole.spec.shape)} into {list(sizes)} on axis {dim}.")
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        pieces = (whole.narrow(dim % len(whole.spec.shape), *rows) for rows in zip(starts, sizes, strict=True))
        trips += zip(pieces, devices, strict=True)
    return manifest.plan(trips)


@Planned
def _joins(
    route: Route,
    forms: Forms,
    pinned: Sequence[int],
    counts: Sequence[int],
    dims: Sequence[int],
    device: torch.device,
) -> tuple[Builder, Manifest]:
    manifest = Manifest(route, forms, pinned)
    sources = iter(list(manifest.regions))
    trips: list[Trip] = []
    for count, dim in zip(counts, dims, strict=True):
        pieces = list(itertools.islice(sources, count))
        dim %= len(pieces[0].spec.shape)
        whole, start = manifest.allocate(device, _joined([piece.spec for piece in pieces], dim)), 0
        for piece in pieces:
            target = whole.narrow(dim, start, piece.spec.shape[dim])
            _require_alike(piece.spec, target.spec)
            trips.append((piece, target))
            start += piece.spec.shape[dim]
    return manifest.plan(trips)


def _joined(specs: Sequence[Spec], dim: int) -> Spec:
    """As `torch.cat` lays it out: channels_last if every piece is."""
    dtype, shape, _ = specs[0]
    shape = (*shape[:dim], sum(spec.shape[dim] for spec in specs), *shape[dim + 1 :])
    layout = torch.contiguous_format
    if last := _CHANNELS_LAST.get(len(shape)):
        pieces = [spec.empty(torch.device("meta")) for spec in specs if spec.nbytes]
        if all(p.is_contiguous(memory_format=last) for p in pieces) and not all(map(Tensor.is_contiguous, pieces)):
            layout = last
    return Spec(dtype, shape, torch.empty(shape, device="meta", memory_format=layout).stride())
