"""Runs an ATen operator beside the shards, as the table in `dpfast/rules/` lays it out.

Above autograd each shard records a graph of its own, so backward needs no rules, and nothing of the whole batch's size
is made for it. The same code serves the operators that arrive below autograd: writes, and those that backward calls.
Whatever cannot be done here raises `MixesRows`, and the operator then joins.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, rules
from ..links.transfer import gather_many
from ..rules import Cut, Layout, MixesRows, Pool, require
from ..rules.layout import axes_of
from ..thresholds import ALWAYS_SENT_BYTES
from .checkpoints import recomputed_first
from .geometry import Placement, StridedView, locate_blocks, resized
from .store import Origin
from .tensor import ShardedTensor, assemble, layout_of, placement, spread, unwrap

aten = torch.ops.aten

_EXTREMES = {Pool.MAX: torch.amax, Pool.MIN: torch.amin}
_MOST_LAYOUTS = 1024
_layouts: dict[Hashable, Layout] = {}


class Stage(enum.Enum):
    """Where on its way through torch an operator has been seen."""

    CALLED = "above autograd, from a torch function"
    STEP = "above autograd, as one of the steps of a composite operator"
    BELOW = "below autograd"


class Operation(NamedTuple):
    """An operator or a torch function, with its arguments. `name` is what the user has called."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    name: str
    stage: Stage = Stage.CALLED


class Site(NamedTuple):
    """The shards that an op runs beside: those of its leading operand, which is cut on `cut`."""

    where: Placement
    cut: Cut
    origin: Origin
    name: str

    def split(self, operands: Iterable[tuple[Any, Cut | None]]) -> list[tuple[Any, ...]]:
        """For each shard, a piece of each operand: its rows, or with no cut all of it."""
        listed = list(operands)
        moved = {(id(tensor), cut): (tensor, cut) for tensor, cut in listed if self._must_move(tensor)}
        forms = [_for_sending(tensor, cut) for tensor, cut in moved.values()]
        sent = spread([form[:2] for form in forms], self.where, self.origin.route, self.name)
        pieces = {
            key: [*map(undo, own)] if undo else own for key, own, (_, _, undo) in zip(moved, sent, forms, strict=True)
        }
        count = len(self.where.sizes)
        return list(zip(*[pieces.get((id(tensor), cut), [tensor] * count) for tensor, cut in listed], strict=True))

    def _must_move(self, tensor: Tensor | None) -> bool:
        if tensor is None or (tensor.ndim == 0 and tensor.is_cpu and type(tensor) is not ShardedTensor):
            return False
        # An operand on the wrong device is left for torch to refuse, as it would beside a plain tensor.
        require(tensor.device == self.origin.device and _torch.is_strided(tensor))
        require(type(tensor) in (Tensor, ShardedTensor) or not _torch.overrides_dispatch(type(tensor)))
        return True

    def assemble(self, parts: Sequence[Tensor], cut: Cut, order: Sequence[int] | None = None) -> Tensor:
        """One sharded tensor from each shard's result. `order` is that of its axes in memory."""
        axis, outer = cut
        if outer == 1:
            return assemble(parts, axis, self.origin, order)
        order = layout_of(parts[0]).order if order is None else order
        order = [own for at in order for own in ((at, at + 1) if at == axis else (at + (at > axis),))]
        whole = assemble([part.unflatten(axis, (outer, -1)) for part in parts], axis + 1, self.origin, order)
        return aten._unsafe_view(whole, resized(parts[0].shape, axis, outer * whole.shape[axis + 1]))

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """Small results of the shards, along a new first axis on the output device."""
        shape = parts[0].shape
        rows = parts if shape else [part.unsqueeze(0) for part in parts]
        (stack,) = gather_many([rows], [0], self.origin.device, self.origin.route)
        return recomputed_first(stack.unflatten(0, (len(parts), shape[0])) if shape else stack, self.where.devices)

    def total(self, parts: Sequence[Tensor], pool: Pool = Pool.SUM) -> Tensor:
        """The sum of the shards' sums, or the mean of their means."""
        dtype, sizes = parts[0].dtype, self.where.sizes
        wider = wide(dtype)
        if pool is Pool.SUM or len(set(sizes)) == 1:
            return (torch.sum if pool is Pool.SUM else torch.mean)(self.stack(parts), 0, dtype=wider).to(dtype)
        weighted = [part.to(wider) * size for part, size in zip(parts, sizes, strict=True)]
        return (self.stack(weighted).sum(0) / sum(sizes)).to(dtype)

    def extreme(self, parts: Sequence[Tensor], pool: Pool, shards: Sequence[Tensor], axes: Sequence[int]) -> Tensor:
        """The greatest or least of `parts`, which are those of `shards` along `axes`."""
        stack = self.stack(parts)
        if not stack.requires_grad:
            return _EXTREMES[pool](stack, 0)
        ties = []
        for shard, part in zip(shards, parts, strict=True):
            kept = [1 if axis in axes else size for axis, size in enumerate(shard.shape)]
            ties.append((shard == part.reshape(kept)).sum(tuple(axes)).reshape(part.shape))
        return _Extreme.apply(stack, self.stack(ties), pool)


def _for_sending(tensor: Tensor, cut: Cut | None) -> tuple[Tensor, int | None, Callable[[Tensor], Tensor] | None]:
    """A view to send in place of an operand, its axis of the rows, and what makes a piece of it one of the operand."""
    if cut is None:  # `linear` transposes its weight, whose gradients would each be copied on their way back
        return (tensor.t(), None, Tensor.t) if tensor.ndim == 2 and tensor.stride(1) > 1 else (tensor, None, None)
    axis, outer = cut
    if outer == 1:
        return tensor, axis, None
    return tensor.unflatten(axis, (outer, -1)), axis + 1, lambda piece: piece.flatten(axis, axis + 1)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to add up partial results in: a shard's sum can overflow float16 where the mean does not."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def site_of(candidates: Iterable[Any], name: str) -> Site | None:
    """The site of the first candidate that has a placement."""
    for tensor in candidates:
        if isinstance(tensor, ShardedTensor) and (where := placement(tensor)) is not None:
            return Site(where, Cut(where.dim), tensor._store.origin, name)
    return None


def site_of_rows(tensor: Tensor, name: str) -> Site | None:
    """The same for one tensor, which may also have its rows in blocks."""
    if (site := site_of([tensor], name)) or not isinstance(tensor, ShardedTensor) or tensor._store.memory is not None:
        return site
    store = tensor._store
    found = locate_blocks(store.layout, store.placement, layout_of(tensor))
    return found and Site(found[1], found[0], store.origin, name)


def lay_out(op: Any, named: Mapping[str, Any], leads: Iterable[Tensor], name: str) -> tuple[Site, Layout, Any]:
    """Ask the table with the rows of each of `leads` in turn. Also returns the one that it has taken."""
    for lead in leads:
        if (site := site_of_rows(lead, name)) and (layout := _find(op, named, lead, site.cut, sum(site.where.sizes))):
            return site, layout, lead
    raise MixesRows


def _find(op: Any, named: Mapping[str, Any], lead: Tensor, cut: Cut, rows: int) -> Layout | None:
    """The table's answer is remembered, since a loop asks the same at each step."""
    key = op, cut, rows, _described(named.values(), lead)
    if (layout := _layouts.get(key)) is None:
        layout = rules.find(op, named, lambda own: cut if own is lead else None, rows)
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        if layout is not None and layout.numbers is None:
            _layouts[key] = layout
    return layout


def _described(values: Iterable[Any], lead: Tensor) -> Hashable:
    """All that a rule can see of some arguments."""
    found: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            require(_torch.is_strided(value))
            found.append((value.shape, value.stride(), value.dtype, value is lead))
        else:
            found.append(_described(value, lead) if isinstance(value, (list, tuple)) else value)
    return tuple(found)


def run(operation: Operation) -> Any:
    op, args, kwargs, name, stage = operation
    named = rules.bind(op, args, kwargs)
    operands, written = rules.operands(named), rules.written(op)
    tensors = [tensor for _, tensor in operands]
    require((not written or (written == ("self",) and stage is Stage.BELOW)) and _gives_one_devices_result(op, named))
    largest = sorted(tensors, key=Tensor.numel, reverse=True)
    site, layout, lead = lay_out(op, named, tensors[:1] if written else largest, name)
    require(layout.is_exact and _can_run_at(site, op, named))
    # What a shard keeps for its own backward is dropped, so only a composite may have asked for it.
    places = layout.results[: _torch.count_results(op)]
    require(Pool.OWN not in places or stage is Stage.STEP)
    given = dict(zip(named, args, strict=False), **kwargs)
    pieces: Sequence[Sequence[Any]]
    if len(tensors) == 1 and site.cut.outer == 1 and not written:
        pieces = list(zip(unwrap(lead)))
    else:
        # A product over the rows can be larger than they are, and each shard would make one.
        require(Pool.SUM not in places or len(tensors) == 1 or "reduction" in named)
        require(_is_worth_sending(op, given, tensors, layout, lead))
        pieces = _pieces(site, layout, operands, bool(written))
    if written:
        return _write(op, given, site, layout, lead, pieces)
    try:
        results = _on_shards(op, given, site, layout, pieces)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError):
        raise MixesRows from None  # so that torch's error quotes the whole tensors
    order = _order(op, named, site, largest)

    def joined(at: int, parts: Sequence[Any]) -> Any:
        first = parts[0]
        if not isinstance(first, Tensor):
            return first
        place = layout.result(at, first.ndim)
        if isinstance(place, Cut):
            return site.assemble(parts, place, order if order and len(order) == first.ndim else None)
        if place is Pool.OWN:
            require(stage is Stage.STEP or not first.numel())
            return None if first.numel() else first.new_empty(first.shape, device=site.origin.device)
        if place in _EXTREMES:
            axes = sorted(axes_of(named.get("dim"), lead.ndim))
            return site.extreme(parts, place, [shard[0] for shard in pieces], axes)
        return site.total(parts, place)

    if isinstance(results[0], (tuple, list)):
        return type(results[0])([joined(at, parts) for at, parts in enumerate(zip(*results, strict=True))])
    return joined(0, results)


def device_asked(named: Mapping[str, Any], default: torch.device) -> torch.device:
    """Where an operator that makes a tensor is to put it."""
    require(named.get("layout") in (None, torch.strided) and not named.get("pin_memory"))
    device = named.get("device") or default
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def _gives_one_devices_result(op: Any, named: Mapping[str, Any]) -> bool:
    """Not so with each shard's own random numbers, with running statistics, or with a sparse gradient to add up."""
    return not (
        rules.is_random(op, named) or rules.hidden_writes(op, named) or named.get("sparse") or named.get("sparse_grad")
    )


def _can_run_at(site: Site, op: Any, named: Mapping[str, Any]) -> bool:
    """Torch picks some operators by the output device, which may be of another kind than the shards'."""
    home, lane = site.origin.device, site.where.devices[0]
    stays = "device" not in named or device_asked(named, home) == home
    return stays and (lane.type == home.type or _torch.has_kernel(op, lane))


def _is_worth_sending(op: Any, given: dict[str, Any], tensors: Sequence[Tensor], layout: Layout, lead: Any) -> bool:
    """Of the operands that each shard takes whole, such as weights. They are sent at each use, so none goes stale."""
    shared = [tensor for tensor, cut in zip(tensors, layout.operands, strict=True) if cut is None]
    if not shared or rules.is_elementwise(op):
        return True
    if any(isinstance(tensor, ShardedTensor) and tensor._store is lead._store for tensor in shared):
        return False  # as in `x @ x.T`, where the rows would be joined only to be sent back
    size = sum(tensor.nbytes for tensor in shared)
    if size <= max(ALWAYS_SENT_BYTES, sum(tensor.nbytes for tensor in tensors) - size):
        return True
    # They must be smaller than the rows that go in, or than those that come out.
    empty = (torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors)
    try:
        results = op(**dict(zip(given, rules.filled(given.values(), empty), strict=True)))
    except (RuntimeError, IndexError, ValueError):
        return False
    return size <= sum(result.nbytes for _, result in rules.operands({"": results}))


def _write(op: Any, given: dict[str, Any], site: Site, layout: Layout, target: Any, pieces: Sequence[Any]) -> Tensor:
    """Autograd records a write as it does on a plain tensor, and only the values are ours."""
    view, _, undo = _for_sending(target, site.cut)

    def write(windows: Sequence[Tensor]) -> None:
        windows = [*map(undo, windows)] if undo else windows
        _on_shards(op, given, site, layout, [(own, *rest[1:]) for own, rest in zip(windows, pieces, strict=True)])

    require(all(stride or size == 1 for size, stride in zip(target.shape, target.stride(), strict=True)))
    require(target._store.rewrite(layout_of(view), write))
    return target


def _pieces(site: Site, layout: Layout, operands: Sequence[tuple[str, Tensor]], writes: bool) -> list[Any]:
    """Each shard's operands, with None for one that is to be written."""
    require(layout.numbers is None or rules.counts_up(layout.numbers, layout.step))
    sent: list[Any] = [
        own.to(site.origin.device) if role == "indices" and own.is_cpu else own for role, own in operands
    ]
    pieces = site.split(zip([None, *sent[1:]] if writes else sent, layout.operands, strict=True))
    if layout.numbers is None:
        return pieces
    counts = [tensor is layout.numbers for _, tensor in operands]
    return [[own - own.min() if it else own for own, it in zip(shard, counts, strict=True)] for shard in pieces]


def _on_shards(
    op: Any, given: dict[str, Any], site: Site, layout: Layout, pieces: Iterable[Iterable[Any]]
) -> list[Any]:
    results, rows = [], sum(site.where.sizes)
    for size, device, tensors in zip(site.where.sizes, site.where.devices, pieces, strict=True):
        own = layout.arguments(given, size, rows) if layout.scaled else given
        own = dict(zip(own, rules.filled(own.values(), iter(tensors)), strict=True))
        results.append(op(**own | {"device": device} if own.get("device") else own))
    return results


def _order(op: Any, named: Mapping[str, Any], site: Site, largest: Sequence[Tensor]) -> Sequence[int] | None:
    """Of the result's axes in memory, where the shards may not show it: one row could lie anywhere among the others."""
    if op is aten.new_empty_strided.default:
        return StridedView(tuple(named["size"]), tuple(named["stride"])).order
    if (len(largest) > 1 and max(site.where.sizes) > 1) or not rules.is_elementwise(op):
        return None
    return memory_order(largest[0], named.get("memory_format"))


def memory_order(source: Tensor, memory_format: torch.memory_format | None) -> Sequence[int]:
    """That of the axes of a copy of `source`."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        require(source.ndim == (4 if memory_format == torch.channels_last else 5))
        return [0, *range(2, source.ndim), 1]
    if memory_format == torch.contiguous_format or source.is_contiguous() or 0 in source.stride():
        return range(source.ndim)
    return layout_of(source).order


class _Extreme(torch.autograd.Function):
    """The extreme of the shards' extremes. All elements that tie for it get an equal part of its gradient."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, ties: Tensor, pool: Pool) -> Tensor:
        result = _EXTREMES[pool](stack, 0)
        winners = (ties * (stack == result)).to(wide(stack.dtype))
        ctx.save_for_backward(winners / winners.sum(0))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (grad * ctx.saved_tensors[0]).to(grad.dtype), None, None
