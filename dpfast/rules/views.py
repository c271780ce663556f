"""Views, and other ops that move, add, drop or join axes."""

from __future__ import annotations

import math

from .layout import Call, Cut, Layout, axis_of, is_placeholder, require
from .table import rule

_TO_THE_END = 2**62  # an open slice ends at the largest integer


@rule("t transpose")
def transposed(c: Call) -> Layout:
    first, second = (axis_of(c.args.get(name, default), c.lead.ndim) for name, default in (("dim0", 0), ("dim1", -1)))
    return c.layout([c.axis], {first: second, second: first}.get(c.axis, c.axis))


@rule("permute")
def permuted(c: Call) -> Layout:
    return c.layout([c.axis], [axis_of(dim, c.lead.ndim) for dim in c.args["dims"]].index(c.axis))


@rule("unsqueeze stack select_backward")
def inserted(c: Call) -> Layout:
    axis = c.axis + (axis_of(c.args["dim"], c.lead.ndim + 1) <= c.axis)
    return c.all_on(c.axis, axis, scaled=[("input_sizes", axis)])


@rule("select unbind")
def selected(c: Call) -> Layout:
    dim = axis_of(c.args["dim"], c.lead.ndim)
    require(dim != c.axis)
    return c.layout([c.axis], c.axis - (dim < c.axis))


@rule("squeeze")
def squeezed(c: Call) -> Layout:
    dims = c.args.get("dim", range(c.lead.ndim))
    named = {axis_of(dim, c.lead.ndim) for dim in ([dims] if isinstance(dims, int) else dims)}
    gone = {axis for axis in named if c.lead.shape[axis] == 1}
    require(c.axis not in gone)
    return c.layout([c.axis], c.axis - sum(axis < c.axis for axis in gone))


@rule("expand")
def expanded(c: Call) -> Layout:
    axis = len(c.args["size"]) + c.back
    require(axis >= 0 and c.args["size"][axis] in (-1, c.length))
    return c.layout([c.axis], axis, scaled=[("size", axis)])


@rule("repeat")
def repeated(c: Call) -> Layout:
    axis = len(c.args["repeats"]) + c.back
    require(axis >= 0 and c.args["repeats"][axis] > 0)
    return c.layout([c.axis], Cut(axis, c.outer * c.args["repeats"][axis]))


@rule("view.default _unsafe_view")
def reshaped(c: Call) -> Layout:
    """In row-major order a tensor is [before, rows, after], whatever its shape. Find the axis that spans the rows."""
    known = math.prod(size for size in c.args["size"] if size != -1)
    shape = [c.lead.numel() // known if size == -1 else size for size in c.args["size"]]
    require(math.prod(shape) == c.lead.numel() > 0)
    before, run = math.prod(c.lead.shape[: c.axis]) * c.outer, 1
    fits = []
    for axis, size in enumerate(shape):
        if before % run == 0 and run * size % (before * c.rows) == 0:
            fits.append(Cut(axis, before // run))
        run *= size
    require(len(fits) == 1)  # one row can lie on either side of a border between axes
    return c.layout([c.axis], fits[0], scaled=[("size", fits[0].axis)])


@rule("view.dtype")
def reinterpreted(c: Call) -> Layout:
    require(c.back < -1 or c.args["dtype"].itemsize == c.lead.dtype.itemsize)
    return c.layout([c.axis], c.axis)


@rule("as_strided")
def restrided(c: Call) -> Layout:
    """New strides that stay within each row, as for the frames of `stft`, or after pooling to 1 x 1."""
    size, strides, row = c.args["size"], c.args["stride"], c.lead.numel() // c.length
    require(c.axis == 0 and c.lead.is_contiguous() and c.args["storage_offset"] is None)
    require(size[0] == c.length and strides[0] == row)
    require(sum((n - 1) * stride for n, stride in zip(size[1:], strides[1:], strict=True)) < row)
    return c.layout([0], 0, scaled=[("size", 0)])


@rule("cat")
def concatenated(c: Call) -> Layout:
    parts = [tensor for _, tensor in c.operands if not is_placeholder(tensor)]
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis:
        require(all(part.shape[c.axis] == c.length for part in parts))
        return c.layout([c.axis] * len(c.operands), c.axis)
    block = c.length // c.outer
    require(all(c.cut_of(part) == (c.axis, part.shape[c.axis] / block) for part in parts))
    blocks = sum(part.shape[c.axis] for part in parts) // block
    return c.layout([c.cut_of(tensor) for _, tensor in c.operands], Cut(c.axis, blocks))


@rule("slice slice_backward")
def sliced(c: Call) -> Layout:
    """On the axis of the rows it may take some whole blocks, which undoes `cat([a, b])`."""
    shape, start, end = c.args.get("input_sizes", c.lead.shape), c.args["start"], c.args["end"]
    scaled = [("input_sizes", c.axis)]
    is_all = not start and (end is None or end >= _TO_THE_END) and c.args["step"] == 1
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis or is_all:
        return c.layout([c.axis], c.axis, scaled=scaled)
    block, length = c.length // c.outer, shape[c.axis]
    first, last, step = slice(start, end, c.args["step"]).indices(length)
    # A fixed number of rows, as in `x[:4]`, can cover all of a shard, and one row is a whole block by chance.
    require(step == 1 and 0 < last - first < length and c.rows > 1)
    require(length % block == 0 and all(n is None or n >= _TO_THE_END or n % block == 0 for n in (start, end)))
    blocks = (length if "input_sizes" in c.args else last - first) // block
    return c.layout([c.axis], Cut(c.axis, blocks), scaled=[*scaled, ("start", None), ("end", None)])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def pieces(c: Call) -> Layout:
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis:
        return c.layout([c.axis], c.axis)
    block, size = c.length // c.outer, c.args.get("split_size")
    sizes = c.args["split_sizes"] if size is None else [min(size, c.length - at) for at in range(0, c.length, size)]
    require(len(sizes) > 1 and c.rows > 1 and all(n > 0 and n % block == 0 for n in sizes))  # as for a slice
    scaled = [("split_size", None), *(("split_sizes", position) for position in range(len(sizes)))]
    return c.layout([c.axis], *(Cut(c.axis, n // block) for n in sizes), scaled=scaled)


@rule("select_scatter")
def put_back(c: Call) -> Layout:
    dim = axis_of(c.args["dim"], c.args["self"].ndim)
    axis = c.axis + (c.role == "src" and dim <= c.axis)
    require(axis != dim)
    return c.layout([axis, axis - (dim < axis)], axis)


@rule("unfold unfold_backward")
def unfolded(c: Call) -> Layout:
    rank = len(c.args.get("input_sizes", c.lead.shape))
    require(c.axis < rank and axis_of(c.args.get("dim", c.args.get("dimension", 0)), rank) != c.axis)
    return c.layout([c.axis], c.axis, scaled=[("input_sizes", c.axis)])


@rule("diagonal")
def diagonal(c: Call) -> Layout:
    return c.layout([c.axis], _beside_diagonal(c, c.lead.ndim).index(c.axis))


@rule("diag_embed diagonal_backward")
def from_diagonal(c: Call) -> Layout:
    axis = _beside_diagonal(c, c.lead.ndim + 1)[c.axis]
    return c.layout([c.axis], axis, scaled=[("input_sizes", axis)])


@rule("diagonal_scatter")
def onto_diagonal(c: Call) -> Layout:
    others = _beside_diagonal(c, c.args["self"].ndim)
    axis = c.axis if c.role == "self" else others[c.axis]
    return c.layout([axis, others.index(axis)], axis)


def _beside_diagonal(c: Call, rank: int) -> list[int]:
    """The axes that are not the matrix's. They come first in the diagonal."""
    return sorted({*range(rank)} - {axis_of(c.args[name], rank) for name in ("dim1", "dim2")})


@rule("new_zeros new_ones new_full new_empty")
def made_like(c: Call) -> Layout:
    """`x.new_zeros(size)` reads no values, so any cut is right. Being as long as x on the axis may be chance."""
    size = tuple(c.args["size"])
    require(c.rows > 1 and size[c.axis] == c.length)
    require(len(size) == c.lead.ndim or size[: c.axis] == c.lead.shape[: c.axis])
    return c.layout([c.axis], c.axis, scaled=[("size", c.axis)])


@rule("new_empty_strided")
def made_with_strides(c: Call) -> Layout:
    """The strides that step over all the rows shrink with them."""
    size, strides = tuple(c.args["size"]), c.args["stride"]
    require(size == c.lead.shape and c.length > 1 and c.lead.numel())
    order = sorted((axis for axis, n in enumerate(size) if n > 1), key=strides.__getitem__)
    require(all(strides[axis] == math.prod(size[inner] for inner in order[:at]) for at, axis in enumerate(order)))
    around = order[order.index(c.axis) + 1 :]
    return c.layout([c.axis], c.axis, scaled=[("size", c.axis), *(("stride", axis) for axis in around)])
