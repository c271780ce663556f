"""The few ops that need more than the table's layout.

The table describes ops that leave each shard its share of the rows. A sharded tensor's shards may have any sizes, so it
can also follow those that add or drop rows. Others here only compute in a better way. Each may raise `MixesRows`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _torch, rules
from ..links import move
from ..links.transfer import gather_many
from ..plan import apportion
from ..rules import Cut, MixesRows, Pool, require
from ..rules.layout import axes_of, axis_of
from . import means
from .execution import Operation, Site, Stage, device_asked, lay_out, memory_order, run, site_of, site_of_rows, wide
from .geometry import Placement, bounds, dense, resized
from .store import gathered_order
from .tensor import layout_of, placement, unwrap

aten = torch.ops.aten

# A tensor that grows by `cat` at each step, such as an epoch's predictions, soon passes these limits and stays plain.
_MOST_SHARDS = 64
_MOST_PLAIN_ROWS = 4  # for each sharded one


def _found(site: Site | None) -> Site:
    if site is None:
        raise MixesRows
    return site


def _cat(operation: Operation) -> Tensor:
    """On the axis of the rows: each operand's shards, one after another and where they are."""
    tensors, dim = rules.bind(*operation[:3]).values()
    site = site_of(tensors, operation.name)
    if site is None or any(own.ndim != tensors[0].ndim for own in tensors):
        return run(operation)
    if (dim := axis_of(dim, tensors[0].ndim)) != site.where.dim:
        return run(operation)
    places = [placement(tensor) for tensor in tensors]
    require(len({resized(tensor.shape, dim, 0) for tensor in tensors}) == 1 and all(map(Tensor.numel, tensors)))
    require(all(where is None or where.dim == dim for where in places))
    sharded_rows = sum(sum(where.sizes) for where in places if where is not None)
    require(sum(tensor.shape[dim] for tensor in tensors) <= (1 + _MOST_PLAIN_ROWS) * sharded_rows)
    cuts = [where or _like(site.where, tensor.shape[dim]) for tensor, where in zip(tensors, places, strict=True)]
    require(len(list(itertools.groupby(device for where in cuts for device in where.devices))) <= _MOST_SHARDS)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    pieces = [
        piece.to(dtype)
        for tensor, where in zip(tensors, cuts, strict=True)
        for (piece,) in site._replace(where=where).split([(tensor, site.cut)])
    ]
    groups = [list(group) for _, group in itertools.groupby(pieces, operator.attrgetter("device"))]
    shards = [group[0] if len(group) == 1 else torch.cat(group, dim) for group in groups]
    if operation.stage is not Stage.BELOW:  # the gradients of the user's slices of it are to be cut like it
        cut = Placement(dim, tuple(shard.shape[dim] for shard in shards), tuple(shard.device for shard in shards))
        site = site._replace(origin=site.origin._replace(placement=cut))
    return site.assemble(shards, site.cut, gathered_order(tensors))


def _like(where: Placement, rows: int) -> Placement:
    sizes = apportion(rows, where.sizes)
    return Placement(where.dim, tuple(filter(None, sizes)), tuple(itertools.compress(where.devices, sizes)))


def _stack(operation: Operation) -> Tensor:
    """Rows picked one by one, each on its own device, are not worth bringing to one of them."""
    require(len({placement(tensor) for tensor in operation.args[0]} - {None}) < 2)
    return run(operation)


def _index(operation: Operation) -> Tensor:
    """`x[mask]`."""
    source, (mask, *others) = operation.args
    site = site_of([source], operation.name)
    if site is None or site.cut.axis or others or mask.dtype != torch.bool:
        return run(operation)
    require(mask.ndim and mask.shape == source.shape[: mask.ndim])
    pieces = site.split([(source, site.cut), (mask.to(source.device) if mask.is_cpu else mask, site.cut)])
    return site.assemble([rows[picked] for rows, picked in pieces], site.cut)


def _slice_backward(operation: Operation) -> Tensor:
    grad, shape, dim, start, stop, step = operation.args
    site, dim = _found(site_of_rows(grad, operation.name)), dim % len(shape)
    if dim != site.cut.axis:
        return run(operation)
    if grad.shape[dim] == shape[dim]:
        return grad.clone()
    return _pad_rows(grad, shape, dim, range(shape[dim])[start:stop:step], operation.name)


def _select_backward(operation: Operation) -> Tensor:
    grad, shape, dim, index = operation.args
    if (where := placement(grad)) and len(where.sizes) == 1:  # it may be one of the rows
        with contextlib.suppress(MixesRows):
            rows = range(shape[dim])[index:][:1]
            return _pad_rows(grad.unsqueeze(dim), shape, dim % len(shape), rows, operation.name)
    return run(operation)


def _pad_rows(grad: Tensor, shape: Sequence[int], dim: int, rows: range, name: str) -> Tensor:
    """The gradient of a slice across the rows: each of the model's shards pads its own part with zeros."""
    site = _found(site_of([grad], name))
    cut = site.origin.placement
    require(sum(cut.sizes) and shape[dim] % sum(cut.sizes) == 0)
    spans = bounds(cut.on(dim, shape[dim]).sizes)
    kept = [rows[len(range(rows.start, a, rows.step)) : len(range(rows.start, b, rows.step))] for a, b in spans]
    sizes = tuple(len(part) for part in kept if part)
    devices = tuple(device for part, device in zip(kept, cut.devices, strict=True) if part)
    require(site.where.devices == devices and (len(devices) == 1 or site.where[:2] == (dim, sizes)))
    shards, results = iter(unwrap(grad)), []
    for (start, stop), part, device in zip(spans, kept, cut.devices, strict=True):
        results.append(torch.zeros(resized(shape, dim, stop - start), dtype=grad.dtype, device=device))
        if part:
            aten.slice(results[-1], dim, part[0] - start, part[-1] - start + 1, part.step).copy_(next(shards))
    return site.assemble(results, Cut(dim))


def _across_rows(operation: Operation, named: dict[str, Any]) -> tuple[Site, list[int]] | None:
    """The site and the axes of a reduction of floats that would add up the rows if it were a sum."""
    source, dims = named["self"], named.get("dim")
    site, layout, _ = lay_out(aten.sum.dim_IntList, {"self": source, "dim": dims}, [source], operation.name)
    dtype, axes = named["dtype"] or source.dtype, sorted(axes_of(dims, source.ndim))
    is_sound = (dtype.is_floating_point or dtype.is_complex) and len(dims or axes) == len(axes)
    return (site, axes) if is_sound and layout.results[0] is Pool.SUM else None


def _sum(operation: Operation) -> Tensor:
    """It adds up in float32 or wider. A mean is a sum too, since that one's gradient takes no memory."""
    named, name = rules.bind(*operation[:3]), rules.name_of(operation.op)
    if (found := _across_rows(operation, named)) is None:
        return run(operation)
    (site, axes), source = found, named["self"]
    dtype, add = named["dtype"] or source.dtype, torch.nansum if name == "nansum" else torch.sum
    # Torch rounds to the dtype that is asked for, and then adds.
    shards = [own if wide(dtype) == dtype else own.to(dtype) for (own,) in site.split([(source, site.cut)])]
    total = site.total([add(shard, axes, named.get("keepdim", False), dtype=wide(dtype)) for shard in shards])
    return (total / math.prod(source.shape[axis] for axis in axes) if name == "mean" else total).to(dtype)


def _norm(operation: Operation) -> Tensor:
    """Over the rows, most orders take a root of the sum."""
    named = rules.bind(*operation[:3])
    if (found := _across_rows(operation, named)) is None:
        return run(operation)
    (site, axes), (source, order, _, keepdim, asked) = found, named.values()
    require(source.is_floating_point() or source.is_complex())
    require(asked is None or asked == torch.promote_types(asked, source.dtype))
    dtype = (asked or source.dtype).to_real()
    shards = [(own.abs() if own.is_complex() else own).to(wide(dtype)) for (own,) in site.split([(source, site.cut)])]
    if order == 2:  # as a norm of norms, it would have no second derivative where a shard is all zeros
        squares = site.total([shard.square().sum(axes, keepdim) for shard in shards])
        return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt()).to(dtype)
    norms = [torch.linalg.vector_norm(shard, order, axes, keepdim) for shard in shards]
    if math.isinf(order):
        lengths = [shard.detach().abs() for shard in shards]
        return site.extreme(norms, Pool.MAX if order > 0 else Pool.MIN, lengths, axes).to(dtype)
    return torch.linalg.vector_norm(site.stack(norms), order or 1, 0).to(dtype)


def _copy(operation: Operation) -> Tensor:
    """Every cast, `.cpu()` and `.to()`. Rows that are bound for another device go straight there."""
    (source,), options = operation.args, operation.kwargs
    if (device := device_asked(options, source.device)) == source.device:
        return run(operation)
    site, dtype = _found(site_of([source], operation.name)), options.get("dtype") or source.dtype
    require(device.type in ("cpu", "cuda") and operation.stage is Stage.BELOW)
    layout = dense(source.shape, memory_order(source, options.get("memory_format")))
    result = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)
    shards = [shard.to(dtype) for shard in unwrap(source)]
    move(shards, result.split_with_sizes(site.where.sizes, site.where.dim), site.origin.route)
    return result


def _new(operation: Operation) -> Tensor:
    """A composite fills it with its rows. The user's may be as long as those by chance, and is to be plain."""
    require(operation.stage is Stage.STEP)
    return run(operation)


def _conjugate(operation: Operation) -> Tensor:
    """The view would need a join, and a composite can do with a copy."""
    require(operation.stage is Stage.STEP)
    return run(operation._replace(op=aten._conj_physical.default))


def _frames(operation: Operation) -> Tensor:
    """Those of `stft` overlap, and autograd would add up their gradients in a plain tensor. It can do with a copy."""
    source, *others = operation.args
    require(operation.stage is Stage.STEP and not operation.name.endswith("_") and source.is_contiguous())
    return run(operation._replace(args=(source.clone(memory_format=torch.contiguous_format), *others)))


def _type_as(operation: Operation) -> Tensor:
    """A target that is cast to be like an output goes where the output is, one shard at a time."""
    require(len(operation.args) == 2 and not operation.kwargs)
    source, model = operation.args
    site = _found(site_of([model], operation.name))
    require(type(source) is Tensor and _torch.is_strided(source) and _torch.is_dense(source))
    require(source.shape == model.shape and source.device == model.device and source.dtype != model.dtype)
    dim, sizes, devices = site.where
    parts = zip(source.split_with_sizes(sizes, dim), devices, strict=True)
    shards = [gather_many([[part.to(model.dtype)]], [dim], device, site.origin.route)[0] for part, device in parts]
    return site.assemble(shards, site.cut, layout_of(source).order)


def _one_hot(operation: Operation) -> Tensor:
    """For a subclass torch compares with a range, and so would pass over a label that is no class."""
    func, args, options, name, _ = operation
    site = _found(site_of(args[:1], name))
    require(options.get("num_classes", args[1] if len(args) > 1 else -1) != -1)  # or each shard would count its own
    return site.assemble([func(shard, *args[1:], **options) for shard in unwrap(args[0])], site.cut)


OPERATORS: dict[Any, Callable[[Operation], Any]] = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.index.Tensor: _index,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.linalg_vector_norm.default: _norm,
    aten._to_copy.default: _copy,
    **dict.fromkeys(_torch.aten_operators("sum.default sum.dim_IntList nansum.default mean.default mean.dim"), _sum),
    aten._conj.default: _conjugate,
    aten.as_strided.default: _frames,
    **dict.fromkeys(
        _torch.aten_operators("new_empty.default new_zeros.default new_ones.default new_full.default"), _new
    ),
}
FUNCTIONS: dict[Any, Callable[[Operation], Any]] = {
    **dict.fromkeys(means.BY_CLASS, means.class_loss),
    **dict.fromkeys(means.BY_ELEMENT, means.elementwise_loss),
    **dict.fromkeys((Tensor.type_as, Tensor.to), _type_as),
    F.one_hot: _one_hot,
}
