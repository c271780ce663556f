"""Torch calls that take sizes. The ops below see only numbers, so whether those follow the batch is settled here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import Cut, Pool
from .count import Count
from .stop import Doubt
from .tags import Numbers, Own, Partial, Rows, Tag
from .watched import Watched

_FACTORIES = frozenset({"zeros", "ones", "empty", "full", "rand", "randn", "randint", "normal", "new"})
_STRETCHES = frozenset({"expand", "broadcast_to", "repeat", "tile"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"})
_CUTS = frozenset({"__getitem__", "__setitem__", "narrow", "split", "split_with_sizes", "tensor_split"})
_LENIENT = frozenset({"gather", "scatter", "scatter_add", "scatter_reduce", "linalg_solve", "linalg_solve_ex"})
_BY_SIZES = frozenset({"as_strided", "vsplit", "unsafe_split", "sum_to_size", "new_empty_strided"})
_PRODUCTS = frozenset({"mul", "multiply", "rmul", "imul"})
_QUOTIENTS = frozenset({"div", "divide", "true_divide", "truediv", "idiv", "itruediv"})
_SCALED = {(Pool.SUM, -1): Pool.MEAN, (Pool.MEAN, 1): Pool.SUM}


@dataclasses.dataclass(slots=True)
class TorchCall:
    """A torch call as forward made it. `run` makes it with this lane's values in place of the `counts`."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    counts: list[Count]
    run: Callable[[], Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def sizes(self) -> Sequence[Any]:
        """The shape that it asks for, as one sequence or as several arguments."""
        given = [value for value in self.args if not isinstance(value, Tensor)]
        listed = (value for value in (*given, *self.kwargs.values()) if isinstance(value, (tuple, list)))
        return next(listed, given)


def follow(
    call: TorchCall,
    watched: Watched,
    tag_of: Callable[[Any], Tag],
    unfollowed: Callable[[Callable[[], Any]], Any],
    marked: Callable[..., Tensor],
) -> Any:
    """Make the call, with the tag that its sizes give the result, or stop."""
    name, counts = call.name, call.counts
    tag = tag_of(call.args[0]) if call.args else None
    if type(tag) is Own:
        return call.run()
    if name in ("expand_as", "broadcast_tensors"):
        return _broadcast(call, tag_of, marked)
    if type(tag) is Rows and (name == "_shape_as_tensor" or _crosses_rows(call, tag)):
        watched.stop(f"{name.strip('_')} depends on the batch size")
    if name.rstrip("_") == "squeeze" and type(tag) is Rows and _squeezes_a_lane(call, tag):
        watched.stop("squeeze would drop the axis of a lane's single row")
    if name in _RESHAPES and type(tag) is Rows:
        if (shape := _wanted_shape(call, tag_of, watched)) is not None:
            cut = _reshaped(call.args[0].shape, tag, shape)
            if cut is None or (tag.numbers and tag.numbers.column is not None):
                watched.stop(f"{name} mixes rows")
            return marked(unfollowed(call.run), dataclasses.replace(tag, cut=cut), is_view=True)
        return call.run()
    if name == "einsum" and any(type(own) is Rows and own.batch.rows == 1 for own in map(tag_of, _flat(call.args))):
        return marked(unfollowed(call.run), _einsum(call, tag_of) or watched.stop("einsum mixes rows"), is_view=True)
    if name in _CUTS and type(tag) is Rows:
        bounds = _bounds_on(call, tag.cut.axis)
        if len([own for own in bounds if type(own) is Count]) != len(counts) or not all(map(_is_edge, bounds)):
            is_step = len(bounds) == 1 and name == "__getitem__"
            watched.stop("a fixed number of rows is taken", Doubt.LOOP if is_step else None)
        return call.run()
    if _takes_fixed_rows(call, tag_of):
        watched.stop("a fixed number of rows is taken")
    if not counts:
        return call.run()
    count = counts[0]
    if len(counts) == 1 and _is_size(count):
        if name == "arange" and call.args[-1] is count and all(own == 0 for own in call.args[:-1]):
            numbers = Numbers(count.batch, count.values[0])
            return marked(call.run(), Rows(Cut(0), count.batch, numbers))
        axes = [at - len(call.sizes()) for at, size in enumerate(call.sizes()) if size is count]
        if axes and (name.removeprefix("new_") in _FACTORIES or (name in _STRETCHES and tag is None)):
            result = unfollowed(call.run)
            watched.draws += [None] * name.startswith(("rand", "normal"))
            is_view = name in ("expand", "broadcast_to")
            return marked(result, Rows(Cut(result.ndim + axes[0]), count.batch), is_view=is_view)
        if name in ("expand", "broadcast_to") and type(tag) is Rows and axes == [tag.cut.axis - call.args[0].ndim]:
            return call.run()
    if len(counts) == 1 and type(tag) is Partial and tag.is_exact:
        sign = 1 if name.strip("_") in _PRODUCTS else -1 if name.strip("_") in _QUOTIENTS else 0
        for (pool, power), scaled in _SCALED.items():
            if sign and pool is tag.pool and count.grows_as(power * sign):
                return marked(unfollowed(call.run), Partial(scaled, tag.is_loss))
    if name in ("tensor", "as_tensor") and len(counts) == 1 and _is_size(count):
        result = call.run()
        if result.numel() == 1:
            return marked(result, Partial(Pool.SUM, True))
    return watched.stop(f"{name.strip('_')} takes the batch size as a value")


def _crosses_rows(call: TorchCall, rows: Rows) -> bool:
    """With no `dim`, `cross` takes the first axis of length 3."""
    return call.name == "cross" and call.get(2, "dim") is None and 3 in rows.batch.sizes


def _squeezes_a_lane(call: TorchCall, rows: Rows) -> bool:
    """Whether another lane has a single row there, and the call applies to its axis."""
    tensor, axis, dims = call.args[0], rows.cut.axis, _flat([*call.args[1:], *call.kwargs.values()])
    has_single = rows.batch.source is None and tensor.shape[axis] == rows.batch.rows and 1 in rows.batch.sizes[1:-1]
    if not dims:  # one number for each row leaves a scalar there, with no other axis to take for the rows'
        return has_single and tensor.numel() > rows.batch.rows
    return has_single and any(dim % tensor.ndim == axis for dim in dims)


def _takes_fixed_rows(call: TorchCall, tag_of: Callable[[Any], Tag]) -> bool:
    """Where other ops would refuse the whole batch, these accept a fixed size that only by chance is the shard's."""
    name = call.name.removesuffix("_")
    if not (name in _LENIENT or name in _BY_SIZES) or not any(
        type(tag_of(own)) is Rows for own in (*call.args, *call.kwargs.values())
    ):
        return False
    if name.startswith("linalg_solve"):  # its shape says whether `B` is one matrix, or a vector for each row
        return tag_of(right := call.get(1, "B")) is None and right.shape == call.get(0, "A").shape[:-1]
    return name in _BY_SIZES or tag_of(call.get(2, "index")) is None


def _flat(values: Sequence[Any]) -> list[Any]:
    return [own for value in values for own in (value if isinstance(value, (list, tuple)) else [value])]


def _is_size(count: Count) -> bool:
    return type(count.values[0]) is int and count.values[0] % (count.batch.rows or 1) == 0 and count.grows_as(1)


def _is_edge(bound: Any) -> bool:
    """Whether a place on the axis of the rows means the same in a lane as on one device."""
    return _is_size(bound) if type(bound) is Count else bound is None or (type(bound) is int and bound == 0)


def _broadcast(call: TorchCall, tag_of: Callable[[Any], Tag], marked: Callable[..., Tensor]) -> Any:
    """A tensor that is stretched to the shape of one with rows has rows."""
    result = call.run()
    leads = [(own, tag) for own in call.args if type(tag := tag_of(own)) is Rows]
    for own in (result if isinstance(result, Sequence) else [result]) if leads else ():
        lead, tag = leads[0]
        axis = tag.cut.axis - lead.ndim + own.ndim
        if tag_of(own) is None and (own.stride(axis) == 0 or own.shape[axis] == 1):
            marked(own, Rows(Cut(axis, tag.cut.outer), tag.batch), is_view=True)
    return result


def _wanted_shape(call: TorchCall, tag_of: Callable[[Any], Tag], watched: Watched) -> list[Any] | None:
    """With counts where it follows the batch. None for a view in another dtype."""
    source = call.args[0]
    if call.name.endswith("_as"):
        return _shape(call.args[1], tag_of(call.args[1]), watched)
    if call.name == "flatten":
        shape = _shape(source, tag_of(source), watched)
        start, end = call.get(1, "start_dim", 0) % source.ndim, call.get(2, "end_dim", -1) % source.ndim + 1
        return [*shape[:start], math.prod(shape[start:end]), *shape[end:]]
    if call.name == "unflatten":
        shape, dim = _shape(source, tag_of(source), watched), call.get(1, "dim") % source.ndim
        return [*shape[:dim], *call.get(2, "sizes"), *shape[dim + 1 :]]
    sizes = call.sizes()
    return None if not sizes or isinstance(sizes[0], torch.dtype) else list(sizes)


def _shape(tensor: Tensor, tag: Tag, watched: Watched) -> list[Any]:
    shape: list[Any] = list(tensor.shape)
    if type(tag) is Rows:
        shape[tag.cut.axis] = watched.counts.of(shape[tag.cut.axis], tag.batch)
    return shape


def _reshaped(source: Sequence[int], rows: Rows, shape: list[Any]) -> Cut | None:
    """In row-major order a tensor is [before, rows, after]. The one size that follows the batch must span the rows."""
    axes = [at for at, size in enumerate(shape) if type(size) is Count]
    if not all(shape[at].batch is rows.batch and _is_size(shape[at]) for at in axes):
        return None
    own = [size.values[0] if type(size) is Count else int(size) for size in shape]
    axes = axes or [at for at, size in enumerate(own) if size == -1]
    return _spanning(source, rows, _resolved(source, own), axes[0]) if len(axes) == 1 else None


def view_of_one_row(source: Sequence[int], rows: Rows, shape: Sequence[int]) -> Cut | None:
    """For a view inside torch's own C++, where several axes could have a single row. It folds and unfolds batches."""
    shape = _resolved(source, shape)
    cuts = filter(None, (_spanning(source, rows, shape, axis) for axis in range(len(shape))))
    return min(cuts, key=lambda cut: (shape[cut.axis] // cut.outer, cut.outer), default=None)


def _resolved(source: Sequence[int], shape: Sequence[int]) -> list[int]:
    known = math.prod(size for size in shape if size != -1)
    return [math.prod(source) // max(known, 1) if size == -1 else size for size in shape]


def _spanning(source: Sequence[int], rows: Rows, shape: Sequence[int], axis: int) -> Cut | None:
    before, outside = math.prod(source[: rows.cut.axis]) * rows.cut.outer, math.prod(shape[:axis])
    if not before or not outside or before % outside or outside * shape[axis] % (before * (rows.batch.rows or 1)):
        return None
    return Cut(axis, before // outside)


def _einsum(call: TorchCall, tag_of: Callable[[Any], Tag]) -> Tag:
    """Its kernel drops axes of length 1, so only the equation shows where a single row goes. None if it is mixed."""
    equation, *operands = call.args
    operands = list(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    if not isinstance(equation, str) or "->" not in equation:
        return None
    inputs, output = equation.replace(" ", "").split("->")
    terms = [_labels(term, own.ndim) for term, own in zip(inputs.split(","), operands, strict=True)]
    tags = [tag_of(own) for own in operands]
    first = next(tag for tag in tags if type(tag) is Rows)
    label = terms[tags.index(first)][first.cut.axis]
    for term, own, tag in zip(terms, operands, tags, strict=True):
        wanted = Rows(Cut(term.index(label), first.cut.outer), first.batch) if term.count(label) == 1 else None
        if tag != wanted and (tag is not None or own.shape[term.index(label)] > 1):
            return None
    spread = max(sum(type(own) is int for own in term) for term in terms)
    labels = _labels(output, len(output.replace("...", "")) + spread * ("..." in output))
    if label not in labels:
        return Partial(Pool.SUM, not labels)
    return Rows(Cut(labels.index(label), first.cut.outer), first.batch)


def _labels(term: str, rank: int) -> list[Any]:
    """Letters, and for the axes of an ellipsis their places from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _bounds_on(call: TorchCall, axis: int) -> list[Any]:
    """The numbers that a slice or a split has for this axis. No op shows a slice that covers all of a shard."""
    rank = call.args[0].ndim
    if call.name == "narrow":
        return [call.get(2, "start"), call.get(3, "length")] if call.get(1, "dim") % rank == axis else []
    if not call.name.endswith("item__"):
        sizes = call.get(1, "split_size_or_sections")
        return list(sizes if isinstance(sizes, Sequence) else [sizes]) if call.get(2, "dim", 0) % rank == axis else []
    indices = [own for own in (call.args[1] if type(call.args[1]) is tuple else [call.args[1]]) if own is not None]
    spans = [
        own.ndim if isinstance(own, Tensor) and own.dtype is torch.bool else int(own is not ...) for own in indices
    ]
    at = 0
    for index, span in zip(indices, spans, strict=True):
        if at == axis and type(index) is slice:
            return [index.start, index.stop]
        if at == axis and type(index) in (int, Count):
            return [-1]  # one row, which is no edge
        at += rank - sum(spans) if index is ... else span
    return []
