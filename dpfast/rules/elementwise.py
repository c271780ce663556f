"""Ops whose every element depends only on the same element of their operands."""

from __future__ import annotations

from .layout import Call, Layout, require
from .table import POINTWISE, rule


@rule(POINTWISE)
@rule("""
    _to_copy copy fill zero alias detach lift_fresh lift_fresh_copy clone _conj _conj_physical _neg_view masked_fill
    where.self rsub floor_divide complex polar empty_like zeros_like ones_like full_like
    __and__ __or__ __xor__ __lshift__ __rshift__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__
    hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward leaky_relu
    leaky_relu_backward elu elu_backward celu gelu mish mish_backward softplus softplus_backward _prelu_kernel
    _prelu_kernel_backward log_sigmoid_forward log_sigmoid_backward
    rand_like randn_like randint_like native_dropout native_dropout_backward bernoulli uniform normal exponential
""")
def broadcast(c: Call) -> Layout:
    places = [c.beside(tensor, c.back) for _, tensor in c.operands]
    if c.name in ("copy", "fill"):  # the result has the shape of `self`
        require(c.args["self"].ndim >= -c.back)
        places[0] = c.back
    return c.layout(places, c.back)
