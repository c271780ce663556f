"""Matrix products, distances, and linear algebra on batches of matrices."""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

_FORMULAS = {
    **dict.fromkeys(("mm", "addmm", "_addmm_activation", "_int_mm"), "mk,kn,mn"),
    **dict.fromkeys(("bmm", "baddbmm"), "bmk,bkn,bmn"),
    **dict.fromkeys(("mv", "addmv"), "mk,k,m"),
    **dict.fromkeys(("dot", "vdot"), "k,k,"),
    "addbmm": "bmk,bkn,mn",
    "addr": "m,n,mn",
}


@rule(" ".join(_FORMULAS))
def product(c: Call) -> Layout:
    """Rows on an axis that the result lacks give a sum, which is how a weight gets its gradient."""
    *factors, output = _FORMULAS[c.name].split(",")
    added = [tensor for _, tensor in c.operands[:-2]]
    letter = [*[output] * len(added), *factors][c.position][c.back]
    places = [factor.index(letter) if letter in factor else None for factor in factors]
    for place, (_, tensor) in zip(places, c.operands[-2:], strict=True):
        require(place is None or tensor.shape[place] == c.length)
    if letter in output:
        back = output.index(letter) - len(output)
        return c.layout([*(c.beside(tensor, back) for tensor in added), *places], back)
    require(c.name != "_addmm_activation")
    return c.layout([*[None] * len(added), *places], Pool.SUM, addend=0 if added else None)


@rule("_trilinear")
def trilinear(c: Call) -> Layout:
    """`nn.Bilinear`: three operands get new axes, are multiplied, and are summed over some axes."""
    rank = c.args["i1"].ndim + len(c.args["expand1"])
    axes = [sorted({*range(rank)} - {dim % rank for dim in c.args[f"expand{n}"]}) for n in (1, 2, 3)]
    axis, summed = axes[c.position][c.axis], {dim % rank for dim in c.args["sumdim"]}
    places = [own.index(axis) if axis in own else None for own in axes]
    for place, (_, tensor) in zip(places, c.operands, strict=True):
        require(place is None or tensor.shape[place] == c.length)
    return c.layout(places, Pool.SUM if axis in summed else axis - sum(other < axis for other in summed))


@rule("_cdist_forward _euclidean_dist _cdist_backward")
def distances(c: Call) -> Layout:
    """Between the points p and r, which have the coordinates m. The backward is for the first points."""
    if c.back < -2:
        return c.layout([c.beside(tensor, c.back) for _, tensor in c.operands], c.back)
    letters = [{"x1": "pm", "x2": "rm"}.get(name, "pr") for name, _ in c.operands]
    letter, output = letters[c.position][c.back], "pm" if c.name == "_cdist_backward" else "pr"
    require(letter != "m")
    places = [own.index(letter) - 2 if letter in own else None for own in letters]
    return c.layout(places, output.index(letter) - 2 if letter in output else Pool.SUM)


# How many last axes of each operand and result make one matrix, vector or number. Those before them are a batch.
_RANKS = {
    "linalg_inv_ex": ((2,), (2, 0)),
    "linalg_cholesky_ex": ((2,), (2, 0)),
    "linalg_lu_factor_ex": ((2,), (2, 1, 0)),
    "linalg_lu": ((2,), (2,)),
    "linalg_qr": ((2,), (2,)),
    "linalg_pinv": ((2, 0, 0), (2,)),
    "cholesky_inverse": ((2,), (2,)),
    "_linalg_det": ((2,), (0, 2, 1)),
    "_linalg_slogdet": ((2,), (0, 0, 2, 1)),
    "_linalg_eigh": ((2,), (1, 2)),
    "_linalg_svd": ((2,), (2, 1, 2)),
    "_linalg_check_errors": ((0,), (0,)),
    "lu_unpack": ((2, 1), (2,)),
    "cholesky_solve": ((2, 2), (2,)),
    "linalg_lu_solve": ((2, 1, 2), (2,)),
}


@rule(" ".join(_RANKS))
def batched(c: Call) -> Layout:
    return _batched(c, *_RANKS[c.name])


@rule("linalg_solve_triangular")
def solve_triangular(c: Call) -> Layout:
    if c.role == "B" and c.back == (-1 if c.args["left"] else -2):  # each of these is a system of its own
        return c.layout({"B": c.back}, c.back)
    return _batched(c, (2, 2), (2,))


@rule("_linalg_solve_ex")
def solve(c: Call) -> Layout:
    """torch tells a batch of vectors from a matrix by its shape, so a shard must not look like the other."""
    matrix, right = c.args["A"], c.args["B"]
    rank = 1 if right.ndim == 1 or right.shape == matrix.shape[:-1] else 2
    require(rank == 1 or right.ndim != matrix.ndim - 1)
    layout = _batched(c, (2, rank), (rank, 2, 1, 0))
    require(layout.operands[0])  # the factors of a shared matrix have no rows
    return layout


def _batched(c: Call, operands: tuple[int, ...], results: tuple[int, ...]) -> Layout:
    back = c.back + operands[c.position]
    require(back < 0)
    places = [c.beside(tensor, back - rank) for (_, tensor), rank in zip(c.operands, operands, strict=False)]
    return c.layout(places, *(back - rank for rank in results))
