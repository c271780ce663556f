"""torch's losses. Turning a shard's mean into its share of the whole, in backward, is the caller's job."""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

_POOLS = {1: Pool.MEAN, 2: Pool.SUM}  # by `reduction`, where 0 is none


@rule("""
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward
""")
def elementwise_loss(c: Call) -> Layout:
    pool = None if "grad_output" in c.args else _POOLS.get(c.args["reduction"])
    return c.layout([c.beside(tensor, c.back) for _, tensor in c.operands], pool or c.back)


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def likelihood(c: Call) -> Layout:
    require(c.axis == 0 and c.args["self"].ndim > 1)
    pool = _POOLS.get(c.args["reduction"])
    places = {"self": 0, "target": 0, "grad_output": None if pool else 0}
    return c.layout(places, 0) if "grad_output" in c.args else c.layout(places, pool or 0, Pool.SUM)
