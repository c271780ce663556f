"""Ops that take places from a tensor.

The rows lie either on an axis that is not indexed, or in the index, which then reads from a table or adds to one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .layout import Call, Layout, Pool, axis_of, require
from .table import rule

SUM = Pool.SUM


@rule("embedding")
def embedding(c: Call) -> Layout:
    require(not c.args["scale_grad_by_freq"])  # its backward counts over the whole batch
    return c.layout({"indices": c.axis}, c.axis)


@rule("embedding_dense_backward")
def embedding_backward(c: Call) -> Layout:
    require(c.axis < c.args["indices"].ndim and not c.args["scale_grad_by_freq"])
    return c.all_on(c.axis, SUM)


@rule("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_per_sample_weights_backward")
def bags(c: Call) -> Layout:
    """Only bags of one size, which is what a matrix of indices becomes."""
    offsets = c.args["offsets"]
    require(c.role == "indices" and c.lead.ndim == c.outer == 1 and c.rows > 1)  # see [Note: Own results]
    require(c.cut_of(offsets) is None and c.length % len(offsets) == 0)
    require(not c.args.get("scale_grad_by_freq") and not c.args.get("include_last_offset"))
    require(len(c.args.get("grad", offsets)) == len(offsets))  # backward is not told of a last offset
    places = dict.fromkeys(("indices", "offsets", "per_sample_weights", "grad"), 0)
    result = SUM if c.name == "_embedding_bag_backward" else 0
    return c.layout(places, result, Pool.OWN, numbers=offsets, step=c.length // len(offsets))


@rule("take")
def taken(c: Call) -> Layout:
    return c.layout({"index": c.axis}, c.axis)


@rule("gather scatter scatter_add scatter_reduce")
def by_element(c: Call) -> Layout:
    """The index has the rank of the other operands, and a place on `dim` for each element."""
    require(all(tensor.ndim == c.lead.ndim for _, tensor in c.operands))
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis:
        return c.all_on(c.axis, c.axis)
    if c.name == "gather":
        return c.layout({"index": c.axis}, c.axis)
    require(c.name == "scatter_add" and c.args["index"].shape[c.axis] == c.args["src"].shape[c.axis])
    return c.layout({"index": c.axis, "src": c.axis}, SUM, addend=0)


@rule("index_select index_add index_copy index_fill index_reduce")
def by_slice(c: Call) -> Layout:
    """The index is a vector, with a place on `dim` for each slice."""
    dim = axis_of(c.args["dim"], c.args["self"].ndim)
    if c.role != "index" and c.axis != dim:
        return c.layout({"self": c.axis, "source": c.axis}, c.axis)
    require(c.args["index"].shape == (c.length,))
    if c.name == "index_select":
        return c.layout({"index": 0}, dim)
    require(c.name == "index_add")
    return c.layout({"index": 0, "source": dim}, SUM, addend=0)


@rule("index.Tensor _unsafe_index.Tensor index_put _unsafe_index_put _index_put_impl")
def indexed(c: Call) -> Layout:
    """`table[rows]`, `rows[:, columns]` and `rows[arange(B), places]`, read or written."""
    source, values = c.args["self"], c.args.get("values")
    indices, used = _by_axis(c.args["indices"])
    rank = max(1 if _is_mask(index) else index.ndim for index in indices.values())
    first = used[0] if used[-1] - used[0] < len(used) else 0  # where the axes of the indices land
    kept = [axis for axis in range(source.ndim) if axis not in used]
    # Each axis of what is read or written is an axis of the source, or one of the indices, counted from the end.
    picked = [*kept[:first], *range(-rank, 0), *kept[first:]]
    if c.role == "self" and c.axis in kept:
        axis = c.axis
    elif c.role == "values" and picked[c.back] >= 0:
        axis = picked[c.back]
    elif any(map(_is_mask, indices.values())):
        return _filled(c, indices, len(kept) - first)
    else:
        return _rows_in_indices(c, indices, picked)
    back = picked.index(axis) - len(picked)
    if values is None:
        return c.layout({"self": axis}, back)
    require(source.shape[axis] == c.length)
    return c.layout({"self": axis, "values": c.beside(values, back)}, axis)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _by_axis(given: list[Tensor | None]) -> tuple[dict[int, Tensor], list[int]]:
    """The indices by the first axis of the source that they index, and all indexed axes."""
    indices: dict[int, Tensor] = {}
    used: list[int] = []
    axis = 0
    for index in given:
        span = index.ndim if index is not None and _is_mask(index) else 1
        require(span)
        if index is not None:
            indices[axis] = index
            used += range(axis, axis + span)
        axis += span
    return indices, used


def _filled(c: Call, indices: dict[int, Tensor], later_axes: int) -> Layout:
    """`rows[mask] = value`, with the same value for each place that the mask picks."""
    require(len(indices) == 1 and "values" in c.args and c.role != "values")
    ((start, mask),) = indices.items()
    shape = c.args["values"].shape
    require(len(shape) <= later_axes or shape[-later_axes - 1] == 1)
    axis = c.axis if c.role == "self" else start + c.axis
    require(mask.shape[axis - start] == c.args["self"].shape[axis])
    return c.layout([axis, axis - start, None], axis)


def _rows_in_indices(c: Call, indices: dict[int, Tensor], picked: list[int]) -> Layout:
    source, values = c.args["self"], c.args.get("values")
    if c.role == "self":
        among_indices = indices[c.axis].shape.index(c.length) - indices[c.axis].ndim
    else:
        among_indices = picked[c.back] if c.role == "values" else c.back
    back = picked.index(among_indices) - len(picked)
    places = [c.beside(index, among_indices) for index in indices.values()]
    require(any(place is not None for place in places))
    places += [] if values is None else [c.beside(values, back)]
    if c.role != "self" and values is None:
        return c.layout([None, *places], back)
    if c.role != "self" and c.args["accumulate"]:
        return c.layout([None, *places], SUM, addend=0)
    # The source has rows too, so one index must send each row to itself.
    uncut = {axis: index for axis, index in indices.items() if c.cut_of(index) is None}
    counting = [axis for axis, index in uncut.items() if index.numel() == source.shape[axis] == c.length]
    require(c.role == "self" or len(counting) == 1)  # another axis may be as long as the rows by chance
    axis = c.axis if c.role == "self" else counting[0]
    numbers = indices[axis]
    require(axis in counting and c.outer == 1 and c.rows > 1)
    require(numbers.shape[among_indices] == c.length and sum(index is numbers for _, index in c.operands) == 1)
    return c.layout([axis, *places], back if values is None else axis, numbers=numbers)
