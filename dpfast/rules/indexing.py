"""Ops that take places from a tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from .layout import Call, Layout, Pool, require
from .table import rule


@rule("embedding")
def embedding(c: Call) -> Layout:
    return c.layout({"indices": c.axis}, c.axis)


@rule("embedding_dense_backward")
def embedding_backward(c: Call) -> Layout:
    require(c.axis < c.args["indices"].ndim and not c.args["scale_grad_by_freq"])
    return c.layout([c.axis, c.axis], Pool.SUM)


@rule("index.Tensor index_put _index_put_impl")
def indexed(c: Call) -> Layout:
    """`table[rows]`, `rows[:, columns]` and `rows[arange(B), places]`, read or written."""
    source: Tensor = c.args["self"]
    indices = {axis: index for axis, index in enumerate(c.args["indices"]) if index is not None}
    used, values = list(indices), c.args.get("values")
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        require(values is not None and values.ndim == 0 and used == [0])
        return c.layout([c.axis, c.axis if indices[0].ndim > c.axis else None, None], c.axis)
    rank = max(index.ndim for index in indices.values())
    first = used[0] if used[-1] - used[0] < len(used) else 0  # where the indices' axes land
    kept = [axis for axis in range(source.ndim) if axis not in used]
    picked = [*kept[:first], *range(-rank, 0), *kept[first:]]  # an axis of the source, or of the indices from the end
    own, numbers = c.axis if c.role == "self" else None, None
    if own is not None and own in indices:
        numbers = indices[own]
        require(c.outer == 1 and c.cut_of(numbers) is None and numbers.numel() == c.length in numbers.shape)
        place = picked.index(numbers.shape.index(c.length) - numbers.ndim)
    elif c.role == "values":
        place = len(picked) + c.back
        own = picked[place] if picked[place] >= 0 else None
    else:
        place = picked.index(c.back if own is None else own)
    places = [
        picked[place] if index is numbers else c.beside(index, picked[place]) if picked[place] < 0 else None
        for index in indices.values()
    ]
    if values is None:
        return c.layout([own, *places], place, numbers=numbers)
    require(own is not None)
    return c.layout([own, *places, c.beside(values, place - len(picked))], own or 0, numbers=numbers)
