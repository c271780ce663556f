"""torch's losses.

Two things are left to the caller. The backward of a mean divides by the shard's size, so it needs the shard's share as
a factor. And `nll_loss` averages by the targets' weights, so its `Pool.MEAN` is exact only if all count the same.
"""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

_POOLS = {1: Pool.MEAN, 2: Pool.SUM}  # by `reduction`, where 0 is none


@rule("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
""")
def elementwise_loss(c: Call) -> Layout:
    places = {name: c.beside(tensor, c.back) for name, tensor in c.operands}
    require(places["self"] is not None)  # a mean's backward divides by its size
    return c.layout(places, c.back if "grad_output" in c.args else _POOLS.get(c.args["reduction"], c.back))


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def likelihood(c: Call) -> Layout:
    """The classes lie on axis 1 of the scores, which the targets lack."""
    scores = c.axis + (c.role != "self" and c.axis > 0)
    require(scores != 1 and c.args["self"].ndim > 1)
    targets, pool = scores - (scores > 0), _POOLS.get(c.args["reduction"])
    places = {"self": scores, "target": targets, "grad_output": None if pool else targets}
    return c.layout(places, scores) if "grad_output" in c.args else c.layout(places, pool or targets, Pool.SUM)


@rule("multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward")
def margin(c: Call) -> Layout:
    require(c.args["self"].ndim == 2)
    pool = _POOLS.get(c.args["reduction"])
    places = {"self": 0, "target": 0, "is_target": 0, "grad_output": None if pool else 0}
    return c.layout(places, 0 if "grad_output" in c.args else pool or 0, 0)


_CTC = {"log_probs": 1, "targets": 0, "input_lengths": 0, "target_lengths": 0, "grad": 0, "neg_log_likelihood": 0}


@rule("_ctc_loss.Tensor _ctc_loss_backward.Tensor _use_cudnn_ctc_loss.Tensor _use_miopen_ctc_loss.Tensor")
def connectionist(c: Call) -> Layout:
    """Only with padded targets: where a row's begin in concatenated ones is a matter of values.

    cuDNN takes no others, so its op has no rule, and every shard's answer to whether to use it is no.
    """
    require(c.args["targets"].ndim == 2 and c.args["log_probs"].ndim == 3)
    if c.name == "_ctc_loss_backward":
        require(c.role == "neg_log_likelihood")  # see [Note: Own results]
        return c.layout(_CTC, 1)
    # The table of paths is as wide as the shard's longest target needs.
    return c.layout(_CTC, 0, Pool.OWN) if c.name == "_ctc_loss" else c.layout(_CTC, Pool.OWN)
