"""Convolutions, norms, pooling and the other layers whose leading axes are a batch."""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

SUM, OWN = Pool.SUM, Pool.OWN


@rule("convolution")
def convolution(c: Call) -> Layout:
    return c.layout({"input": 0}, 0)


@rule("convolution_backward")
def convolution_backward(c: Call) -> Layout:
    return c.layout({"grad_output": 0, "input": 0}, 0, SUM)


@rule("native_layer_norm _fused_rms_norm native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm(c: Call) -> Layout:
    require(c.axis < c.args["input"].ndim - len(c.args["normalized_shape"]))
    places = dict.fromkeys(("grad_out", "input", "mean", "rstd"), c.axis)
    return c.layout(places, c.axis, SUM if "grad_out" in c.args else c.axis)


@rule("native_group_norm native_group_norm_backward")
def group_norm(c: Call) -> Layout:
    places = dict.fromkeys(("grad_out", "input", "mean", "rstd"), 0)
    return c.layout(places, 0, SUM if "grad_out" in c.args else 0, scaled=(("N", None),))


@rule("native_batch_norm cudnn_batch_norm")
def batch_norm(c: Call) -> Layout:
    """By GPU, as in nn.DataParallel. InstanceNorm calls it too, with the rows folded into the channels."""
    if c.axis == 1 and c.args["running_mean"] is None:
        return c.layout({"input": 1, "weight": 0, "bias": 0}, 1, 0, 0, OWN)
    return c.layout({"input": 0}, 0, OWN)


@rule("native_batch_norm_backward cudnn_batch_norm_backward")
def batch_norm_backward(c: Call) -> Layout:
    return c.layout(dict.fromkeys(("grad_out", "grad_output", "input"), 0), 0, SUM)


_IMAGES = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d grid_sampler_3d
"""


@rule(_IMAGES + " ".join(f"{name}_backward" for name in _IMAGES.split()))
def images(c: Call) -> Layout:
    return c.layout([0] * len(c.operands), 0, scaled=(("input_size", 0),) * ("input_size" in c.args))


@rule("constant_pad_nd")
def padded(c: Call) -> Layout:
    require(-c.back > len(c.args["pad"]) // 2)
    return c.layout([c.axis], c.axis)


_LAST_AXES = {"pixel_shuffle": 3, "pixel_unshuffle": 3, "tril": 2, "triu": 2, "view_as_complex": 1, "view_as_real": 0}


@rule(" ".join(_LAST_AXES))
def on_last_axes(c: Call) -> Layout:
    require(-c.back > _LAST_AXES[c.name])
    return c.layout([c.axis], c.axis)
