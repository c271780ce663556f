"""Views, and other ops that move, add, drop or join axes."""

from __future__ import annotations

import math

from .layout import Call, Cut, Layout, axis_of, require
from .table import rule


@rule("t transpose")
def transposed(c: Call) -> Layout:
    first, second = (axis_of(c.args.get(name, default), c.lead.ndim) for name, default in (("dim0", 0), ("dim1", -1)))
    return c.layout([c.axis], {first: second, second: first}.get(c.axis, c.axis))


@rule("permute")
def permuted(c: Call) -> Layout:
    return c.layout([c.axis], [axis_of(dim, c.lead.ndim) for dim in c.args["dims"]].index(c.axis))


@rule("unsqueeze stack select_backward")
def inserted(c: Call) -> Layout:
    require(all(tensor.shape == c.lead.shape for _, tensor in c.operands))
    axis = c.axis + (axis_of(c.args["dim"], c.lead.ndim + 1) <= c.axis)
    return c.layout([c.axis] * len(c.operands), axis, scaled=(("input_sizes", axis),) * ("input_sizes" in c.args))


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
    return c.layout([c.axis], axis, scaled=(("size", axis),))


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
    return c.layout([c.axis], fits[0], scaled=(("size", fits[0].axis),))


@rule("as_strided")
def restrided(c: Call) -> Layout:
    """Pooling to 1 x 1 gives a channels-last result new strides, on the axes where they mean nothing."""
    require(tuple(c.args["size"]) == c.lead.shape and c.args["storage_offset"] is None and c.length > 1)
    require(all(n == 1 or a == b for n, a, b in zip(c.lead.shape, c.lead.stride(), c.args["stride"], strict=True)))
    require(c.axis == 0 and c.lead.is_contiguous())
    return c.layout([0], 0, scaled=(("size", 0),))


@rule("cat")
def concatenated(c: Call) -> Layout:
    parts = [tensor if tensor.shape != (0,) else None for _, tensor in c.operands]  # torch skips an empty vector
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis:
        require(all(part is None or part.shape[c.axis] == c.length for part in parts))
        return c.layout([None if part is None else c.axis for part in parts], c.axis)
    block = c.length // c.outer
    cuts = [None if part is None else Cut(c.axis, part.shape[c.axis] // block) for part in parts]
    require(all(part is None or c.cut_of(part) == cut for part, cut in zip(parts, cuts, strict=True)))
    require(all(part is None or part.shape[c.axis] % block == 0 for part in parts))
    return c.layout(cuts, Cut(c.axis, sum(cut.outer for cut in cuts if cut)))


@rule("slice split split_with_sizes unsafe_split unsafe_split_with_sizes")
def pieces(c: Call) -> Layout:
    """On the axis of the rows these may take whole blocks, which undoes `cat([a, b])`."""
    if axis_of(c.args["dim"], c.lead.ndim) != c.axis:
        return c.layout([c.axis], c.axis)
    block = c.length // c.outer
    scaled: list[tuple[str, int | None]]
    if c.name == "slice":
        start, stop, step = slice(c.args["start"], c.args["end"], c.args["step"]).indices(c.length)
        require(step == 1 and start % block == 0)
        sizes, scaled = [stop - start], [(name, None) for name in ("start", "end") if c.args[name] is not None]
    elif "split_size" in c.args:
        size = c.args["split_size"]
        sizes, scaled = [min(size, c.length - start) for start in range(0, c.length, size)], [("split_size", None)]
    else:
        sizes = c.args["split_sizes"]
        scaled = [("split_sizes", position) for position in range(len(sizes))]
    require(all(size > 0 and size % block == 0 for size in sizes))
    return c.layout([c.axis], *(Cut(c.axis, size // block) for size in sizes), scaled=tuple(scaled))


@rule("unfold")
def unfolded(c: Call) -> Layout:
    require(axis_of(c.args["dimension"], c.lead.ndim) != c.axis)
    return c.layout([c.axis], c.axis)


@rule("slice_backward unfold_backward")
def widened(c: Call) -> Layout:
    rank = len(c.args["input_sizes"])
    require(c.axis < rank and axis_of(c.args["dim"], rank) != c.axis)
    return c.layout([c.axis], c.axis, scaled=(("input_sizes", c.axis),))


@rule("new_zeros new_ones new_full new_empty")
def made_like(c: Call) -> Layout:
    """`x.new_zeros(size)` reads no values. It has rows if it is as long as x on their axis, which may be chance."""
    size = tuple(c.args["size"])
    require(len(size) == c.lead.ndim and size[: c.axis + 1] == c.lead.shape[: c.axis + 1])
    return c.layout([c.axis], c.axis, scaled=(("size", c.axis),))
