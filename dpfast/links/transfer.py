"""Differentiable scatter and gather. Each is the other's backward, so both can be differentiated again.

The copies of one call are made together. Each tensor then gets an autograd node of its own, so that an unused
output, or a second backward through another one, behaves as on one device. Rows of unequal length, which are those of a
`PackedSequence` and of outputs that need padding, are picked by index and then travel in the same way.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, kernels
from .. import devices as _devices
from ..devices import CPU, DeviceLike
from ..plan import Lane, chunk_sizes
from . import coalesce, streams
from .route import Route

_tensor, _dtype, _needs_grad = map(operator.attrgetter, ("tensor", "dtype", "requires_grad"))


class Split(NamedTuple):
    """A tensor and its rows for each device. With `dim=None`, each device gets all of it."""

    tensor: Tensor
    dim: int | None
    sizes: Sequence[int] = ()
    devices: Sequence[torch.device] | None = None  # in place of the call's devices


@_torch.never_compiled
def scatter(
    tensor: Tensor, devices: Sequence[DeviceLike], sizes: Sequence[int] | None = None, dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut `tensor` along `dim`, and copy one piece to each device.

    `sizes` has each device's rows, zeros allowed; the default is `torch.chunk`'s. The pieces are new tensors, ready
    on each device's current stream. The host waits only for a piece that goes from a GPU to the CPU, and for the
    upload of a large tensor that is pinned already, which may be refilled as soon as this returns.
    """
    _torch.splitting.require("dpfast.scatter")
    targets = _devices.parse_all(devices, "devices")
    dim = _checked_axis(tensor, dim, "tensor")
    rows = tensor.shape[dim]
    try:
        sizes = chunk_sizes(rows, len(targets)) if sizes is None else [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"sizes must be a list of integers, one for each device, not {sizes!r}.") from None
    if len(sizes) != len(targets) or min(sizes) < 0 or sum(sizes) != rows:
        raise ValueError(
            f"sizes is {list(sizes)}, but it needs one size of 0 or more for each of the {len(targets)} devices, "
            f"adding up to the {rows} rows on axis {dim}."
        )
    return scatter_many([Split(materialized(tensor), dim, sizes)], targets, Route())[0]


@_torch.never_compiled
def gather(tensors: Sequence[Tensor], device: DeviceLike, dim: int = 0) -> Tensor:
    """`torch.cat` of tensors from any devices, as a new tensor on `device`. 0-dim tensors are stacked.

    The result is ready on that device's current stream. The host does not wait, unless it is the CPU.
    """
    _torch.splitting.require("dpfast.gather")
    target = _devices.parse(device, "device")
    pieces = [] if isinstance(tensors, Tensor) else list(tensors)
    if not pieces:
        raise ValueError("tensors must be a list of at least one tensor.")
    if all(isinstance(piece, Tensor) and piece.ndim == 0 for piece in pieces):
        pieces = [piece.unsqueeze(0) for piece in pieces]
    axes = [_checked_axis(piece, dim, f"tensors[{i}]") for i, piece in enumerate(pieces)]
    for i, piece in enumerate(pieces):
        if other_axes(piece, axes[i]) != other_axes(pieces[0], axes[0]):
            raise ValueError(
                f"tensors[{i}] has shape {list(piece.shape)} but tensors[0] has {list(pieces[0].shape)}. "
                f"They may differ on axis {dim} only: pad them, or pass another dim."
            )
    return gather_many([[materialized(piece) for piece in pieces]], axes[:1], target, Route())[0]


def scatter_many(splits: Sequence[Split], devices: Sequence[torch.device], route: Route) -> list[tuple[Tensor, ...]]:
    """For each split, one new piece on each device."""
    common, tensors = tuple(devices), list(map(_tensor, splits))
    pieces = [(dim, tuple(sizes), tuple(own) if own else common) for _, dim, sizes, own in splits]
    if _has_batched(tensors):
        return [_split_by_torch(tensor, *how, route) for tensor, how in zip(tensors, pieces, strict=True)]
    moved = iter(coalesce.split(tensors, tuple(pieces), route))
    results = [tuple(itertools.islice(moved, len(ends))) for _, _, ends in pieces]
    if torch.is_grad_enabled() and any(map(_needs_grad, tensors)):
        for i, (tensor, dim, *_) in enumerate(splits):
            if tensor.requires_grad:
                results[i] = _DeviceScatter.apply(results[i], dim, route, tensor)
    return results


def gather_many(
    groups: Sequence[Sequence[Tensor]], dims: Sequence[int], device: torch.device, route: Route
) -> list[Tensor]:
    """For each group, its concatenation on `device`."""
    pieces = list(itertools.chain.from_iterable(groups))
    if len(set(map(_dtype, pieces))) > 1:
        groups = [_promoted(group) for group in groups]
    if _has_batched(pieces):
        moved = ([coalesce.place(piece, device, route) for piece in group] for group in groups)
        return list(map(torch.cat, moved, dims))
    results = coalesce.join(groups, dims, device, route)
    if torch.is_grad_enabled() and any(map(_needs_grad, pieces)):
        for i, (group, dim) in enumerate(zip(groups, dims, strict=True)):
            if any(map(_needs_grad, group)):
                results[i] = _DeviceGather.apply((results[i],), dim, route, *group)
    return results


def _has_batched(tensors: Sequence[Tensor]) -> bool:
    """The gradients of `is_grads_batched=True` have no address, so torch must copy them."""
    return _torch.backward_id() != -1 and any(map(_torch.is_batched, tensors))


def _split_by_torch(
    tensor: Tensor, dim: int | None, sizes: Sequence[int], devices: Sequence[torch.device], route: Route
) -> tuple[Tensor, ...]:
    pieces = [tensor] * len(devices) if dim is None else tensor.split(list(sizes), dim)
    return tuple(coalesce.place(piece, device, route) for piece, device in zip(pieces, devices, strict=True))


def other_axes(tensor: Tensor, dim: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], *tensor.shape[dim + 1 :])


class _DeviceScatter(torch.autograd.Function):
    """Ties pieces that have been copied already to their tensor."""

    @staticmethod
    def forward(ctx: Any, pieces: tuple[Tensor, ...], dim: int | None, route: Route, tensor: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.dim, ctx.route, ctx.device = dim, route, tensor.device
        ctx.shapes = [piece.shape for piece in pieces]
        # The engine gives a node one stream, but this one spans devices.
        ctx.streams = streams.current([tensor.device, *(piece.device for piece in pieces)])
        _await_at_exit(ctx.streams)
        return pieces

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        defined = [grad for grad in grads if grad is not None]
        if not defined:
            return None, None, None, None
        with streams.using(ctx.streams):
            if ctx.dim is None:
                (stack,) = gather_many(
                    [[materialized(grad).unsqueeze(0) for grad in defined]], [0], ctx.device, ctx.route
                )
                return None, None, None, stack.sum(0)
            pieces = [
                torch.zeros(shape, dtype=defined[0].dtype, device=ctx.device) if grad is None else materialized(grad)
                for grad, shape in zip(grads, ctx.shapes, strict=True)
            ]
            return None, None, None, gather_many([pieces], [ctx.dim], ctx.device, ctx.route)[0]


class _DeviceGather(torch.autograd.Function):
    """Ties a result that has been joined already to its pieces."""

    @staticmethod
    def forward(ctx: Any, result: tuple[Tensor], dim: int, route: Route, *pieces: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dim, ctx.route = dim, route
        ctx.sizes, ctx.devices = [piece.shape[dim] for piece in pieces], [piece.device for piece in pieces]
        ctx.streams = streams.current([result[0].device, *ctx.devices])
        _await_at_exit(ctx.streams)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * (3 + len(ctx.sizes))
        with streams.using(ctx.streams):
            (pieces,) = scatter_many([Split(materialized(grad), ctx.dim, ctx.sizes)], ctx.devices, ctx.route)
        return None, None, None, *pieces


def _await_at_exit(used: Sequence[streams.Stream]) -> None:
    _torch.await_at_exit(stream.device_index for stream in used if stream is not None)


def materialized(tensor: Tensor) -> Tensor:
    """A tensor whose own memory holds its values, which kernels need. A gradient may be sparse, or a subclass."""
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    if type(tensor) is not Tensor and _torch.overrides_dispatch(type(tensor)):
        if not hasattr(tensor, "full"):
            raise TypeError(f"dpfast cannot copy a {type(tensor).__name__}. Pass a plain tensor.")
        return tensor.full()
    return tensor.clone() if _torch.is_lazy_value(tensor) else tensor


def _checked_axis(tensor: Tensor, dim: int, argument: str) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{argument} must be a tensor, not a {type(tensor).__name__}.")
    if not _torch.is_strided(tensor) or tensor.is_meta:
        raise TypeError(f"{argument} is sparse, quantized, nested or on the meta device. Pass a dense tensor.")
    if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"dim is {dim!r}, but {argument} has shape {list(tensor.shape)}. Pass one of its axes.")
    return dim % tensor.ndim


def _promoted(pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    dtypes = set(map(_dtype, pieces))
    if len(dtypes) == 1:
        return pieces
    dtype = functools.reduce(torch.promote_types, dtypes)
    return [piece.to(dtype) for piece in pieces]


def count(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])


def split_packed(packed: PackedSequence, shards: Sequence[Lane], route: Route) -> list[PackedSequence]:
    """Each shard's sequences, taken in the order that they had before packing."""
    ranks = _ranks(packed)
    orders = [ranks[shard.rows].argsort() for shard in shards]
    layouts = [_rows(packed.batch_sizes, ranks[shard.rows][order]) for shard, order in zip(shards, orders, strict=True)]
    (index,) = coalesce.move([torch.cat([rows for rows, _ in layouts])], [packed.data.device], route)
    splits = [Split(kernels.take_rows(packed.data, index), 0, [len(rows) for rows, _ in layouts])]
    if packed.sorted_indices is not None:
        sizes = [shard.size for shard in shards]
        inverses = [order.argsort() for order in orders]
        splits += [Split(torch.cat(orders), 0, sizes), Split(torch.cat(inverses), 0, sizes)]
    pieces = zip(*scatter_many(splits, [shard.device for shard in shards], route), strict=True)
    return [PackedSequence(data, steps, *rest) for (data, *rest), (_, steps) in zip(pieces, layouts, strict=True)]


def join_packed(
    pieces: Sequence[PackedSequence], inputs: Sequence[PackedSequence], device: torch.device, route: Route
) -> PackedSequence:
    """Pack all shards' sequences. Ties keep the order of an input of the same lengths, so that `.data` lines up."""
    local_ranks = [_ranks(piece) for piece in pieces]
    lengths = torch.cat([_lengths(piece, ranks) for piece, ranks in zip(pieces, local_ranks, strict=True)])
    unsorted = any(piece.sorted_indices is not None for piece in pieces) or bool((lengths.diff() > 0).any())
    for packed in inputs:
        if torch.equal(_lengths(packed, ranks := _ranks(packed)), lengths):
            break
    else:
        ranks = torch.sort(lengths, descending=True, stable=not unsorted).indices.argsort()
    batch_sizes = (lengths > torch.arange(int(lengths.max()), device=CPU)[:, None]).sum(1)
    shares = ranks.split([count(piece) for piece in pieces])
    rows = [_rows(batch_sizes, share[local.argsort()])[0] for share, local in zip(shares, local_ranks, strict=True)]
    index, *orders = coalesce.move([torch.cat(rows), ranks.argsort(), ranks], [device] * 3, route)
    (data,) = gather_many([[piece.data for piece in pieces]], [0], device, route)
    return PackedSequence(kernels.place_rows(data, index, len(index)), batch_sizes, *(orders if unsorted else ()))


def join_padded(pieces: Sequence[Tensor], dim: int, value: float, device: torch.device, route: Route) -> Tensor:
    """Concatenate on `dim`, with each other axis filled up at its end to the longest. No padding crosses a link."""
    shape = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    lead = 1 + max(axis for axis, size in enumerate(shape) if any(piece.shape[axis] != size for piece in pieces))
    lead = max(lead, dim + 1)
    grid = torch.arange(math.prod(shape[:lead]), device=device).view(shape[:lead])
    blocks = grid.split([piece.shape[dim] for piece in pieces], dim)
    index = torch.cat(
        [block[tuple(map(slice, p.shape[:lead]))].flatten() for block, p in zip(blocks, pieces, strict=True)]
    )
    (rows,) = gather_many([[piece.flatten(0, lead - 1) for piece in pieces]], [0], device, route)
    return kernels.place_rows(rows, index, grid.numel(), value).view(shape)


def _ranks(packed: PackedSequence) -> Tensor:
    """Each sequence's place among them all, longest first."""
    unsorted = packed.unsorted_indices
    return torch.arange(count(packed), device=CPU) if unsorted is None else unsorted.cpu()


def _lengths(packed: PackedSequence, ranks: Tensor) -> Tensor:
    return (packed.batch_sizes > ranks[:, None]).sum(1)


def _rows(batch_sizes: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `.data` that hold these sequences, step by step, and how many each step has."""
    alive = ranks < batch_sizes[:, None]
    starts = batch_sizes.cumsum(0) - batch_sizes
    steps = alive.sum(1)
    return (starts[:, None] + ranks)[alive], steps[steps > 0]
