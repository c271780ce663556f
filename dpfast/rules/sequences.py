"""Fused attention and recurrent layers."""

from __future__ import annotations

from .layout import Call, Layout, Pool
from .table import rule


@rule("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward")
def attention(c: Call) -> Layout:
    return c.layout([c.beside(tensor, -4) if name == "attn_mask" else 0 for name, tensor in c.operands], 0)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def cell(c: Call) -> Layout:
    return c.layout([0 if tensor.ndim > 1 else None for _, tensor in c.operands], 0)


@rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def cell_backward(c: Call) -> Layout:
    return c.layout([0] * len(c.operands), *[0] * (2 if "lstm" in c.name else 3), Pool.SUM)
