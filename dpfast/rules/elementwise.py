"""Ops whose every element depends only on the same element of their operands."""

from __future__ import annotations

from .layout import Call, Layout, axis_of, require
from .table import POINTWISE, rule

# torch's tag is missing from these, in some releases or in all.
_COPIES = "_to_copy clone copy fill zero alias detach lift_fresh lift_fresh_copy _conj _conj_physical _neg_view"
_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_ARITHMETIC = """
    masked_fill where.self rsub floor_divide complex polar __lshift__ __rshift__ __ilshift__ __irshift__
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
"""
_ACTIVATIONS = """
    hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward leaky_relu
    leaky_relu_backward elu elu_backward celu gelu mish mish_backward softplus softplus_backward hardshrink_backward
    softshrink_backward _prelu_kernel _prelu_kernel_backward log_sigmoid_forward log_sigmoid_backward
    rrelu_with_noise rrelu_with_noise_backward
"""
_RANDOM = """
    native_dropout native_dropout_backward bernoulli uniform normal exponential cauchy log_normal geometric random
    poisson binomial _standard_gamma _standard_gamma_grad _dirichlet_grad
"""


@rule(f"{POINTWISE} {_COPIES} {_LIKE} {_ARITHMETIC} {_ACTIVATIONS} {_RANDOM}")
def broadcast(c: Call) -> Layout:
    places = [c.beside(tensor, c.back) for _, tensor in c.operands]
    require(c.name != "copy" or places[0] is not None)  # its result has the shape of `self`
    return c.layout(places, c.back)


@rule("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor")
def looked_up(c: Call) -> Layout:
    """Each element of the first operand meets all of the second."""
    return c.layout({"elements": c.axis, "self": c.axis}, c.axis)


@rule("fake_quantize_per_channel_affine_cachemask")
def quantized_by_channel(c: Call) -> Layout:
    require(axis_of(c.args["axis"], c.lead.ndim) != c.axis)
    return c.layout({"self": c.axis}, c.axis)
