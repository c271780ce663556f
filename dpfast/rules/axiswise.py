"""Ops that work along some axes, and leave the others alone."""

from __future__ import annotations

from .layout import Call, Layout, Pool, axes_of, axis_of, require
from .table import rule

_POOLS = {"sum": Pool.SUM, "nansum": Pool.SUM, "mean": Pool.MEAN, "amax": Pool.MAX, "any": Pool.MAX}
_POOLS |= {"amin": Pool.MIN, "all": Pool.MIN}


@rule("""
    sum nansum mean amax amin any all max.default min.default max.dim min.dim argmax argmin prod var std var_mean
    std_mean logsumexp linalg_vector_norm
""")
def reduction(c: Call) -> Layout:
    axes = axes_of(c.args.get("dim"), c.lead.ndim)
    if c.axis not in axes:
        return c.layout([c.axis], c.axis if c.args.get("keepdim") else c.axis - sum(axis < c.axis for axis in axes))
    pools = _POOLS if "dim" in c.args else _POOLS | {"max": Pool.MAX, "min": Pool.MIN}
    require(c.name in pools)
    return c.layout([c.axis], pools[c.name])


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod sort topk glu
    glu_backward gather scatter scatter_add
""")
def along(c: Call) -> Layout:
    require(axis_of(c.args["dim"], c.lead.ndim) != c.axis)
    require(all(tensor.shape[c.axis] == c.length for _, tensor in c.operands))
    return c.layout([c.axis] * len(c.operands), c.axis)
