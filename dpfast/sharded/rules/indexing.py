"""Ops that pick or place elements. Views need no rule, but the ops that autograd undoes them with do."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...devices import CPU
from ..geometry import bounds, resized
from ..table import Call, DeclinedError, Site, axes, named, require, rule
from ..tensor import placement, unwrap

aten = torch.ops.aten


def _axis(dim: Any, ndim: int) -> int:
    require(type(dim) is int)
    return axes(dim, ndim)[0]


def _aligned(call: Call, dim: Any) -> Tensor:
    """An op along `dim` on tensors that all have the input's axes and its rows."""
    source = call.input
    site = call.site(source)
    require(_axis(dim, source.ndim) != site.dim)
    require(all(t.ndim == source.ndim and t.shape[site.dim] == source.shape[site.dim] for t in call.tensors))
    return site.assemble(call.each(site, lambda _: site.dim), site.dim)


@rule(*named("gather scatter scatter_add"))
def gather(call: Call) -> Tensor:
    require(not call.kwargs.get("sparse_grad"))
    return _aligned(call, call.get(1, "dim"))


@rule(*named("take_along_dim"))
def take_along_dim(call: Call) -> Tensor:
    return _aligned(call, call.get(2, "dim"))


@rule(*named("index_select"))
def index_select(call: Call) -> Tensor:
    source, index = call.input, call.get(2, "index")
    site = call.site(source)
    require(_axis(call.get(1, "dim"), source.ndim) != site.dim and index is not source)
    return site.assemble(call.each(site, lambda tensor: site.dim if tensor is source else None), site.dim)


@rule(F.one_hot)
def one_hot(call: Call) -> Tensor:
    site = call.site(call.input)
    require(call.get(1, "num_classes", -1) != -1)  # or each shard would count the classes that it happens to hold
    return site.assemble(call.each(site, lambda _: site.dim), site.dim)


@rule(Tensor.__getitem__)
def getitem(call: Call) -> Tensor:
    """Indexing by tensors or lists that keeps the rows in order. Plain slices are views."""
    source, index = call.args
    parts = index if type(index) is tuple else (index,)
    picks = [part for part in parts if not (part is None or part is Ellipsis or type(part) in (int, slice))]
    require(picks and all(_is_list_of_ints(pick) or (isinstance(pick, Tensor) and pick.ndim) for pick in picks))
    site = call.site(source)
    require(site.dim == 0 and all(pick is not source for pick in picks))
    first, rows = parts[0], len(source)
    if len(picks) == 1 and type(first) is slice:  # x[:, columns]
        require(first.start is first.stop is first.step is None)
        return site.assemble(call.each(site, lambda tensor: 0 if tensor is source else None), 0)
    require(isinstance(first, Tensor))
    if len(picks) == 1:  # x[mask]
        require(first.dtype == torch.bool and first.shape == source.shape[: first.ndim])
        return site.assemble(call.each(site, lambda _: 0), 0)
    # x[torch.arange(len(x)), labels]. The host waits to see that it is a range, which costs far less than a join.
    require(
        len(parts) == 2 and all(isinstance(p, Tensor) and p.dtype == torch.long and p.shape == (rows,) for p in parts)
    )
    require(first.device in (source.device, CPU) and torch.equal(first, torch.arange(rows, device=first.device)))
    pieces = site.split([(source, 0), (parts[1], 0)])
    return site.assemble([x[torch.arange(len(x), device=x.device), labels] for x, labels in pieces], 0)


def _is_list_of_ints(value: Any) -> bool:
    return type(value) is list and all(type(item) is int for item in value)


@rule(torch.cat, torch.concat, torch.concatenate, aten.cat.default)
def cat(call: Call) -> Tensor:
    tensors, site, dim = _listed(call, new_axes=0)
    if dim == site.dim:
        return _put_back(tensors, site)
    require(all(tensor.shape[site.dim] == sum(site.where.sizes) for tensor in tensors))
    return site.assemble(call.each(site, lambda _: site.dim), site.dim)


@rule(torch.stack, aten.stack.default)
def stack(call: Call) -> Tensor:
    tensors, site, dim = _listed(call, new_axes=1)
    require(all(tensor.shape == tensors[0].shape for tensor in tensors))
    return site.assemble(call.each(site, lambda _: site.dim), site.dim + (dim <= site.dim))


def _listed(call: Call, new_axes: int) -> tuple[list[Tensor], Site, int]:
    tensors = list(call.get(0, "tensors"))
    site = call.site(*tensors)
    require(all(tensor.ndim == tensors[0].ndim for tensor in tensors))
    # Rows picked one by one, each on its own device, are not worth bringing to one of them.
    require(all(placement(tensor) in (None, site.where) for tensor in tensors) or not new_axes)
    return tensors, site, _axis(call.get(1, "dim", 0), tensors[0].ndim + new_axes)


def _put_back(tensors: list[Tensor], site: Site) -> Tensor:
    """Undo a split across the rows, as its backward does. Other lists would pile up ever more shards."""
    places = [placement(tensor) for tensor in tensors]
    require(all(where is not None and where.dim == site.dim for where in places))
    require(len({(tensor.dtype, resized(tensor.shape, site.dim, 0)) for tensor in tensors}) == 1)
    shards = [shard for tensor in tensors for shard in unwrap(tensor)]
    sizes = [shard.shape[site.dim] for shard in shards]
    groups = []
    for (start, stop), device in zip(_spans(site, sum(sizes)), site.origin.placement.devices, strict=True):
        groups.append([shard for shard, (a, b) in zip(shards, bounds(sizes), strict=True) if start <= a and b <= stop])
        require(all(shard.device == device for shard in groups[-1]))
    require(sum(map(len, groups)) == len(shards))
    return site.assemble([torch.cat(group, site.dim) for group in groups], site.dim)


def _spans(site: Site, rows: int) -> list[tuple[int, int]]:
    """Where the model's own output was cut, on an axis that has a whole multiple of its rows."""
    sizes = site.origin.placement.sizes
    require(sum(sizes) and rows % sum(sizes) == 0)
    return bounds([rows // sum(sizes) * size for size in sizes])


@rule(aten.slice_backward.default)
def slice_backward(call: Call) -> Tensor:
    grad, shape, dim, start, stop, step = call.args
    site, dim = call.site(grad), dim % len(shape)
    if dim == site.dim and grad.shape[dim] != shape[dim]:
        return _pad_rows(call, grad, shape, dim, range(shape[dim])[start:stop:step])
    window = (0, shape[dim], 1) if dim == site.dim else (start, stop, step)
    results = [call.func(g, resized(shape, site.dim, g.shape[site.dim]), dim, *window) for g in unwrap(grad)]
    return site.assemble(results, site.dim)


@rule(aten.select_backward.default)
def select_backward(call: Call) -> Tensor:
    grad, shape, dim, index = call.args
    site, dim = call.site(grad), dim % len(shape)
    if len(site.where.sizes) == 1:  # it may be one of the rows
        with contextlib.suppress(DeclinedError):
            return _pad_rows(call, grad.unsqueeze(dim), shape, dim, range(shape[dim])[index:][:1])
    rows = site.dim + (dim <= site.dim)
    results = [call.func(g, resized(shape, rows, g.shape[site.dim]), dim, index) for g in unwrap(grad)]
    return site.assemble(results, rows)


def _pad_rows(call: Call, grad: Tensor, shape: list[int], dim: int, rows: range) -> Tensor:
    """The gradient of a slice across the rows: each of the model's shards pads its own part with zeros."""
    site = call.site(grad)
    cut, spans = site.origin.placement, _spans(site, shape[dim])
    kept = [rows[len(range(rows.start, a, rows.step)) : len(range(rows.start, b, rows.step))] for a, b in spans]
    sizes = tuple(len(part) for part in kept if part)
    devices = tuple(device for part, device in zip(kept, cut.devices, strict=True) if part)
    require(site.where.devices == devices and (len(devices) == 1 or site.where[:2] == (dim, sizes)))
    shards, results = iter(unwrap(grad)), []
    for (start, stop), part, device in zip(spans, kept, cut.devices, strict=True):
        results.append(torch.zeros(resized(shape, dim, stop - start), dtype=grad.dtype, device=device))
        if part:
            aten.slice(results[-1], dim, part[0] - start, part[-1] - start + 1, part.step).copy_(next(shards))
    return site.assemble(results, dim)
