"""Copies many tensors over many links at once, with the small ones of a link as one message.

The copies are ordered with the current streams of both sides. The host waits only for what ends on the CPU, for the
upload of a large tensor that is pinned already, and for room in the ring that very large uploads pass through.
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
from .copy_plan import CopyPlan, Metadata, Move
from .flat_layout import Spec, cat_format
from .route import Route
from .streams import Role

_device, _dtype, _shape = map(operator.attrgetter, ("device", "dtype", "shape"))
_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})

_Pieces = tuple[int | None, tuple[int, ...], tuple[torch.device, ...]]  # an axis or None, sizes and devices


class PendingMove:
    """A move that the current streams have not yet waited for. It holds the memory at both ends until they have."""

    def __init__(self, devices: Iterable[torch.device], destinations: set[torch.device], held: list[Tensor]) -> None:
        self._ends = {device: (streams.of(device), streams.mark(streams.side(device, "work"))) for device in devices}
        self._destinations, self._held = destinations, held

    def wait_for_results(self) -> None:
        """The results may be used."""
        for device in self._destinations & self._ends.keys():
            streams.wait(*self._ends.pop(device))

    def wait(self) -> None:
        """The sources may be written too."""
        while self._ends:
            streams.wait(*self._ends.popitem()[1])
        self._held = []


def move(sources: Sequence[Tensor], targets: Sequence[Tensor | torch.device], route: Route) -> list[Tensor]:
    """Copy each source into a tensor of its shape and dtype, or to a new tensor on a device."""
    if any(map(_is_lazy, targets)):
        arrived = move(sources, [target.device if isinstance(target, Tensor) else target for target in targets], route)
        for target, tensor in zip(targets, arrived, strict=True):  # torch knows how to write to such a view
            if isinstance(target, Tensor):
                target.data.copy_(tensor)
        return [target if isinstance(target, Tensor) else new for target, new in zip(targets, arrived, strict=True)]
    return _move(_moves, sources, targets, route, "current")[0]


def start_move(
    sources: Sequence[Tensor], targets: Sequence[Tensor | torch.device], route: Route
) -> tuple[list[Tensor], PendingMove]:
    """As `move`, but the current streams go on with their work. The caller must `wait` for it."""
    if any(map(_is_lazy, targets)):
        return move(sources, targets, route), PendingMove((), set(), [])
    results, plan, held = _move(_started_moves, sources, targets, route, "work")
    return results, PendingMove(plan.devices, {result.device for result in results}, held)


def _move(
    plans: Planned[CopyPlan], sources: Sequence[Tensor], targets: Sequence[Any], route: Route, ends_on: Role
) -> tuple[list[Tensor], CopyPlan, list[Tensor]]:
    """The results, and the plan with all the tensors that it uses."""
    given = [target if isinstance(target, Tensor) else None for target in targets]
    tensors, *key = _described([*sources, *(target for target in given if target is not None)])
    devices = tuple(
        target if tensor is None else None for target, tensor, _ in zip(targets, given, sources, strict=True)
    )
    plan = plans(route, *key, devices, ends_on)
    made, arrived = plan.run(tensors, route)
    return [new if own is None else own for own, new in zip(given, arrived, strict=True)], plan, [*tensors, *made]


def split(tensors: Sequence[Tensor], splits: tuple[_Pieces, ...], route: Route) -> list[Tensor]:
    """Each tensor's pieces in turn, as new tensors on their devices."""
    tensors, *key = _described(tensors)
    return _splits(route, *key, splits).run(tensors, route)[1]


def join(groups: Sequence[Sequence[Tensor]], dims: Sequence[int], device: torch.device, route: Route) -> list[Tensor]:
    """Each group's concatenation, as a new tensor of the dtype that its pieces share."""
    tensors, *key = _described(list(itertools.chain.from_iterable(groups)))
    plan = _joins(route, *key, tuple(map(len, groups)), tuple(dims), device)
    return plan.run(tensors, route)[0][: len(groups)]


def place(tensor: Tensor, device: torch.device, route: Route) -> Tensor:
    """A differentiable `.to(device)` for layouts that cannot be packed, such as sparse ones."""
    if tensor.device != device and CPU not in (tensor.device, device):
        direct = route.is_direct(tensor.device, device) and route.is_direct(device, tensor.device)
        tensor = tensor if direct else tensor.cpu()
    return tensor.to(device)


def _is_lazy(target: Tensor | torch.device) -> bool:
    return isinstance(target, Tensor) and (target.is_conj() or target.is_neg())


def _described(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Metadata, tuple[int, ...]]:
    """The tensors with their values in memory, and what a plan depends on: metadata, and the large pinned ones.

    A call may carry hundreds, so they are read with `map`, which runs no Python for each.
    """
    devices, dtypes = tuple(map(_device, tensors)), tuple(map(_dtype, tensors))
    if any(map(Tensor.is_neg, tensors)) or (not _COMPLEX.isdisjoint(dtypes) and any(map(Tensor.is_conj, tensors))):
        tensors = [tensor.detach().resolve_conj().resolve_neg() for tensor in tensors]
    metadata = devices, dtypes, tuple(map(_shape, tensors)), tuple(map(Tensor.stride, tensors))
    if CPU not in devices or not torch.cuda.is_initialized():
        return tensors, metadata, ()
    pinned = [i for i, own in enumerate(tensors) if own.nbytes >= COALESCED_BYTES and own.is_cpu and own.is_pinned()]
    return tensors, metadata, tuple(pinned)


def _require_alike(source: Spec, target: Spec) -> None:
    if source[:2] != target[:2]:
        raise ValueError(
            f"Cannot copy {source.dtype} {list(source.shape)} into {target.dtype} {list(target.shape)}. "
            "Pass tensors of one shape and dtype."
        )


def _plan_move(
    route: Route, metadata: Metadata, pinned: Sequence[int], devices: Sequence[torch.device | None], ends_on: Role
) -> tuple[Builder, CopyPlan]:
    plan = CopyPlan(route, metadata, pinned)
    given = iter(plan.regions[len(devices) :])
    moves: list[Move] = []
    for source, device in zip(plan.regions, devices, strict=False):
        moves.append((source, device or (target := next(given))))
        if device is None:
            _require_alike(source.spec, target.spec)
    return plan.build(moves, ends_on)


def _plan_split(
    route: Route, metadata: Metadata, pinned: Sequence[int], splits: Sequence[_Pieces]
) -> tuple[Builder, CopyPlan]:
    plan = CopyPlan(route, metadata, pinned)
    moves: list[Move] = []
    for whole, (dim, sizes, devices) in zip(plan.regions, splits, strict=True):
        if dim is None:
            moves += [(whole, device) for device in devices]
            continue
        if sum(sizes) != whole.spec.shape[dim] or min(sizes) < 0:
            raise ValueError(f"Cannot cut {list(whole.spec.shape)} into {list(sizes)} on axis {dim}.")
        starts = list(itertools.accumulate(sizes, initial=0))[:-1]
        pieces = (whole.narrow(dim % len(whole.spec.shape), *rows) for rows in zip(starts, sizes, strict=True))
        moves += zip(pieces, devices, strict=True)
    return plan.build(moves)


def _plan_join(
    route: Route,
    metadata: Metadata,
    pinned: Sequence[int],
    counts: Sequence[int],
    dims: Sequence[int],
    device: torch.device,
) -> tuple[Builder, CopyPlan]:
    plan = CopyPlan(route, metadata, pinned)
    sources = iter(list(plan.regions))
    moves: list[Move] = []
    for count, dim in zip(counts, dims, strict=True):
        pieces = list(itertools.islice(sources, count))
        dim %= len(pieces[0].spec.shape)
        whole, start = plan.allocate(device, _joined([piece.spec for piece in pieces], dim)), 0
        for piece in pieces:
            target = whole.narrow(dim, start, piece.spec.shape[dim])
            _require_alike(piece.spec, target.spec)
            moves.append((piece, target))
            start += piece.spec.shape[dim]
    return plan.build(moves)


def _joined(specs: Sequence[Spec], dim: int) -> Spec:
    dtype, shape, _ = specs[0]
    shape = (*shape[:dim], sum(spec.shape[dim] for spec in specs), *shape[dim + 1 :])
    layout = cat_format([spec.empty(torch.device("meta")) for spec in specs])
    return Spec(dtype, shape, torch.empty(shape, device="meta", memory_format=layout).stride())


# A plan takes several times as long to make as to run.
_moves = Planned(_plan_move, capacity=1024)  # one for each shape that a call which runs once pools
_started_moves = Planned(_plan_move, capacity=1024)  # two for each round of an optimizer's step
_splits = Planned(_plan_split, capacity=512)  # one for each length that batches are padded to
_joins = Planned(_plan_join, capacity=512)
