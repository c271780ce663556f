"""Convolutions, norms, pooling and the other layers whose leading axes are a batch."""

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
    if c.axis != 1:
        return c.layout(places, c.axis, SUM if backward else OWN)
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
