"""Fused attention and recurrent layers."""

from __future__ import annotations

from .layout import Call, Layout, Pool, require
from .table import rule

SUM, OWN = Pool.SUM, Pool.OWN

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
