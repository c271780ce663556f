"""Memory-efficient attention, which CUDA picks for float32. It recomputes its dropout mask from a saved seed.

The real seed is saved on the host, or on the device during a capture, and backward looks for it by whether backward
itself is being captured. So the two passes must both be captured, or neither.
"""

import contextlib
import math

import torch

from tests import vgpu

from .overriding import dropout_factors, overriding


def _weights(query, key, bias, is_causal, scale):
    for size, stride in () if bias is None else zip(bias.shape[:3], bias.stride(), strict=False):
        if size > 1 and stride * bias.itemsize % 16:  # torch pads a mask's rows before it calls the kernel
            raise RuntimeError(f"attn_bias is not correctly aligned: its strides are {bias.stride()}")
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1).nan_to_num(0.0)


def forward(query, key, value, bias, keeps_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    weights = _weights(query, key, bias, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)
    seed = torch.zeros((), dtype=torch.int64, device=query.device)
    if dropout_p:
        weights = weights * dropout_factors(seed.random_(), weights, dropout_p)
    offset = torch.empty_like(seed, device=query.device if torch.cuda.is_current_stream_capturing() else "cpu")
    return (weights @ value.float()).to(query.dtype), weights.new_zeros(weights.shape[:-1]), seed, offset


def backward(grad, query, key, value, bias, out, sums, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None):
    if dropout_p and offset.is_cuda != torch.cuda.is_current_stream_capturing():
        vgpu._runtime.vgpu_report(b"attention's backward follows a bad pointer, as only one of its passes is captured")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, grad = _weights(query, key, bias, is_causal, scale), grad.float()
    factors = dropout_factors(seed, weights, dropout_p) if dropout_p else 1
    d_weights = grad @ value.float().mT * factors
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    grads = d_scores @ key.float() * scale, d_scores.mT @ query.float() * scale, (weights * factors).mT @ grad, d_scores
    return tuple(g.to(query.dtype) if needed else None for g, needed in zip(grads, wanted, strict=True))


@contextlib.contextmanager
def efficient():
    name = "_scaled_dot_product_efficient_attention"
    with overriding("CUDA", {name: forward, f"{name}_backward": backward}):
        torch.backends.cuda.enable_mem_efficient_sdp(True)
        yield
        torch.backends.cuda.enable_mem_efficient_sdp(False)
