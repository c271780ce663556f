"""Layers whose leading axes are a batch: convolutions, norms, pooling, attention, recurrent layers and losses."""

from __future__ import annotations

import re

from .layout import Call, Layout, Pool, require
from .table import rule

SUM, OWN = Pool.SUM, Pool.OWN


@rule("convolution convolution_backward")
def convolution(c: Call) -> Layout:
    forward = c.name == "convolution"
    if c.axis == 0 and c.role in ("input", "grad_output"):
        return c.layout({"input": 0, "grad_output": 0}, 0, SUM)
    # Rows with filters of their own, as in StyleGAN, are folded into the groups.
    require(c.args["groups"] % (c.rows * c.outer) == 0 and (c.rows > 1 or not forward))
    places = {"input": 1, "grad_output": 1, "weight": 0, "bias": 0}
    return c.layout(places, 1, 0, scaled=[("groups", None), ("bias_sizes", 0)])


@rule("native_layer_norm _fused_rms_norm native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm(c: Call) -> Layout:
    require(c.axis < c.args["input"].ndim - len(c.args["normalized_shape"]))
    places = dict.fromkeys(("grad_out", "input", "mean", "rstd"), c.axis)
    return c.layout(places, c.axis, SUM if "grad_out" in c.args else c.axis)


@rule("native_group_norm native_group_norm_backward")
def group_norm(c: Call) -> Layout:
    places = dict.fromkeys(("grad_out", "input", "mean", "rstd"), 0)
    return c.layout(places, 0, SUM if "grad_out" in c.args else 0, scaled=[("N", None)])


_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var")


@rule("""
    native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update native_batch_norm_backward cudnn_batch_norm_backward
    batch_norm_backward
""")
def batch_norm(c: Call) -> Layout:
    """With the statistics of each shard, as in nn.DataParallel."""
    require(c.role == "input")  # see [Note: Own results]
    backward = c.name.endswith("backward")
    places = dict.fromkeys(("input", "grad_out", "grad_output"), c.axis)
    is_training = c.args.get("training", c.args.get("train", c.args.get("update", "_no_" not in c.name)))
    if c.axis != 1:
        return c.layout(places, c.axis, SUM if backward else OWN, is_exact=not is_training)
    # InstanceNorm folds the rows into the channels, and averages its running statistics over them afterwards.
    require(c.args.get("running_mean") is None or c.args.get("training", c.args.get("train")) is False)
    places |= dict.fromkeys(_BY_CHANNEL, 0)
    return c.layout(places, 1, 0, 0, OWN)


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


_POOLING = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
"""
_RESIZING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_PADDING = "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"


@rule(_with_backward(_POOLING + _RESIZING + _PADDING) + " max_unpool2d max_unpool3d")
def by_plane(c: Call) -> Layout:
    """These treat each channel of each image alone. The digit in the name counts a channel's axes."""
    require(-c.back > int(re.findall(r"(\d)d", c.name)[0]))
    return c.all_on(c.axis, c.axis, scaled=[("input_size", c.axis)])


@rule(_with_backward("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler cudnn_affine_grid_generator"))
@rule("affine_grid_generator channel_shuffle")
def by_image(c: Call) -> Layout:
    return c.all_on(0, 0, scaled=[("N", None), ("size", 0)])


_BATCHED_RANKS = {"im2col": 4, "col2im": 3, "fractional_max_pool2d": 4, "fractional_max_pool3d": 5}


@rule(" ".join(_BATCHED_RANKS) + " fractional_max_pool2d_backward fractional_max_pool3d_backward")
def by_image_if_batched(c: Call) -> Layout:
    require(c.args["self"].ndim == _BATCHED_RANKS[c.name.removesuffix("_backward")])
    return c.all_on(0, 0)


_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")


@rule(" ".join(f"_scaled_dot_product_{kernel}{end}" for kernel in _KERNELS for end in (".default", "_backward")))
def attention(c: Call) -> Layout:
    """On [batch, heads, tokens, features]. The rows may lie in either of the first two."""
    backward = "out" in c.args
    require(not backward or c.role == "out")  # see [Note: Own results]
    axis, mask = c.back + 4, c.args.get("attn_mask", c.args.get("attn_bias"))
    require(axis in (0, 1) and not c.args.get("return_debug_mask"))
    require(all(c.args[name].ndim == 4 and c.args[name].shape[axis] == c.length for name in ("query", "key", "value")))
    masked = None if mask is None else c.beside(mask, c.back)
    places: dict[str, int | None] = {"attn_mask": masked, "attn_bias": masked}
    places |= dict.fromkeys(("query", "key", "value", "out", "logsumexp", "grad_out", "grad_out_"), axis)
    if backward:
        require(mask is None or c.length > 1)  # or a mask of one row cannot be told from a shared one
        return c.layout(places, axis, axis, axis, SUM if masked is None else masked)
    return c.layout(places, axis, axis, OWN)


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def attention_layer(c: Call) -> Layout:
    """The layers' fast paths for inference. A mask of type 0 is [tokens, tokens], and any other begins with rows."""
    mask, kind = c.args["mask"], c.args["mask_type"]
    shared = mask is None or (mask.ndim == 2 and kind == 0)
    require(shared or ((mask.ndim == 4 or (mask.ndim == 2 and kind == 1)) and mask.shape[0] == c.length))
    require(c.args.get("src", c.args.get("query", c.lead)).ndim == 3)
    return c.layout({"query": 0, "key": 0, "value": 0, "src": 0, "mask": None if shared else 0}, 0)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def cell(c: Call) -> Layout:
    return c.layout(dict.fromkeys(("input_gates", "hidden_gates", "cx", "hx"), 0), 0)


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(c: Call) -> Layout:
    return c.all_on(0, 0, 0, SUM)


@rule("_thnn_fused_gru_cell_backward")
def gru_cell_backward(c: Call) -> Layout:
    return c.all_on(0, 0, 0, 0, SUM)


@rule("_cudnn_rnn _cudnn_rnn_backward")
def cudnn_rnn(c: Call) -> Layout:
    """The states are [layers, batch, features]. Forward also returns a reserve, and the weights in one block."""
    require(not c.args["batch_sizes"])  # a packed batch has no axis of rows
    require(not (c.args["train"] and c.args["dropout"]))  # with copies of one state, all shards would draw the same
    axis = 0 if c.args["batch_first"] else 1
    places = dict.fromkeys(("input", "output", "grad_output"), axis)
    places |= dict.fromkeys(("hx", "cx", "grad_hy", "grad_cy"), 1)
    if c.name == "_cudnn_rnn":
        return c.layout(places, axis, 1, 1, OWN)
    require(c.role == "output")  # see [Note: Own results]
    return c.layout(places, axis, 1, 1, SUM)


@rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def mkldnn_rnn(c: Call) -> Layout:
    """One layer in one direction. Its input is [steps, batch, features], whatever `batch_first` says."""
    require(not c.args["batch_sizes"])
    places = dict.fromkeys(("input", "output", "grad_output"), 1)
    places |= dict.fromkeys(("hx_", "cx_", "cx_tmp", "hy_", "cy_", "grad_hy", "grad_cy"), -2)
    if c.name == "mkldnn_rnn_layer":
        return c.layout(places, 1, -2, -2, OWN)
    require(c.role == "output")  # see [Note: Own results]
    return c.layout(places, 1, SUM, SUM, SUM, SUM, -2)


# Two things are left to the caller. The backward of a mean divides by the shard's size, so it needs the shard's share
# as a factor. And `nll_loss` averages by the targets' weights, so its `Pool.MEAN` is exact only if all count the same.
_POOLS = {1: Pool.MEAN, 2: SUM}  # by `reduction`, where 0 is none


@rule("""
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
""")
def elementwise_loss(c: Call) -> Layout:
    places = {name: c.beside(tensor, c.back) for name, tensor in c.operands}
    require(places["self"] is not None)  # a mean's backward divides by its size
    if "grad_output" in c.args:
        return c.layout(places, c.back, is_exact=c.args["reduction"] != 1)
    return c.layout(places, _POOLS.get(c.args["reduction"], c.back))


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def likelihood(c: Call) -> Layout:
    """The classes lie on axis 1 of the scores, which the targets lack."""
    scores = c.axis + (c.role != "self" and c.axis > 0)
    require(scores != 1 and c.args["self"].ndim > 1)
    targets, pool = scores - (scores > 0), _POOLS.get(c.args["reduction"])
    places = {"self": scores, "target": targets, "grad_output": None if pool else targets}
    if "grad_output" in c.args:
        return c.layout(places, scores)
    return c.layout(places, pool or targets, SUM, is_exact=pool is not Pool.MEAN)


@rule("multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward")
def margin(c: Call) -> Layout:
    require(c.args["self"].ndim == 2)
    pool = _POOLS.get(c.args["reduction"])
    places = {"self": 0, "target": 0, "is_target": 0, "grad_output": None if pool else 0}
    if "grad_output" in c.args:
        return c.layout(places, 0, is_exact=pool is not Pool.MEAN)
    return c.layout(places, pool or 0, 0)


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
    return c.layout(_CTC, 0, OWN) if c.name == "_ctc_loss" else c.layout(_CTC, OWN)
