"""Ops that treat each element alone, or work along some axes and leave the others alone."""

from __future__ import annotations

import math

from .layout import Call, Layout, Pool, axes_of, axis_of, require
from .table import POINTWISE, rule

SUM, MAX, MIN = Pool.SUM, Pool.MAX, Pool.MIN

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


_POOLS: dict[str, tuple[Pool, ...]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), (SUM,)),
    **dict.fromkeys(("amax", "any", "_is_any_true"), (MAX,)),
    **dict.fromkeys(("amin", "all", "_is_all_true"), (MIN,)),
    "mean": (Pool.MEAN,),
    "aminmax": (MIN, MAX),
}
_NORMS = {0: SUM, 1: SUM, math.inf: MAX, -math.inf: MIN}  # the other orders take a root of the sum


@rule(" ".join(_POOLS))
@rule("max min argmax argmin median nanmedian mode kthvalue prod var std var_mean std_mean logsumexp")
@rule("linalg_vector_norm norm")
def reduction(c: Call) -> Layout:
    dims = c.args.get("dim")
    require(len(c.operands) == 1)
    require(c.name not in ("any", "all") or dims not in ([], ()))  # for these two, no axis does not mean all
    axes = axes_of(dims, c.lead.ndim)
    if c.axis not in axes:
        return c.layout([c.axis], c.axis if c.args.get("keepdim") else c.axis - sum(axis < c.axis for axis in axes))
    if c.name in ("max", "min"):
        require(dims is None)  # or they also say where it is
        return c.layout([c.axis], MAX if c.name == "max" else MIN)
    if c.name == "linalg_vector_norm":
        require(c.args["ord"] in _NORMS)
        return c.layout([c.axis], _NORMS[c.args["ord"]])
    require(c.name in _POOLS)
    return c.layout([c.axis], *_POOLS[c.name])


@rule("histc")
def histogram(c: Call) -> Layout:
    require(c.args["min"] != c.args["max"])  # or the data sets the range
    return c.layout([c.axis], SUM)


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod logcumsumexp
    cummax cummin sort topk glu glu_backward slice_scatter flip roll rot90 _fft_r2c _fft_c2r _fft_c2c
""")
def along(c: Call) -> Layout:
    require(c.axis not in axes_of(c.args.get("dim", c.args.get("dims")), c.lead.ndim))
    return c.all_on(c.axis, c.axis)


@rule("linalg_cross")
def cross(c: Call) -> Layout:
    require(axis_of(c.args["dim"], c.lead.ndim) != c.axis)
    return c.layout([c.beside(tensor, c.back) for _, tensor in c.operands], c.back)


@rule("renorm")
def renorm(c: Call) -> Layout:
    """Its `dim` is the one axis that it leaves alone."""
    return c.layout([axis_of(c.args["dim"], c.lead.ndim)], c.axis)


_LAST_AXES = {
    **dict.fromkeys(("view_as_complex", "multinomial", "_sample_dirichlet"), 1),
    **dict.fromkeys(("tril", "triu"), 2),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), 3),
    "view_as_real": 0,
}


@rule(" ".join(_LAST_AXES))
def along_the_last(c: Call) -> Layout:
    require(-c.back > _LAST_AXES[c.name])
    return c.layout([c.axis], c.axis)


@rule("constant_pad_nd")
def padded(c: Call) -> Layout:
    at = 2 * (-c.back - 1)  # the pairs begin with the last axis
    require(not any(c.args["pad"][at : at + 2]))
    return c.layout([c.axis], c.axis)


@rule("searchsorted")
def searched(c: Call) -> Layout:
    if c.axis < c.args["sorted_sequence"].ndim - 1:  # each row has a sequence of its own
        return c.all_on(c.axis, c.axis)
    return c.layout({"self": c.axis}, c.axis)
