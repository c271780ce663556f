"""Layers whose backward needs what forward saved, or that only a GPU runs, with stand-ins for the missing kernels.

A stand-in follows the op's schema and torch's source. Autograd still supplies the real call of the backward op.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

aten = torch.ops.aten


class Case(NamedTuple):
    """`make(rows)` gives the arguments of `function`, of which the first have rows on `axes`."""

    entries: str  # of the table, which this case must reach
    function: Callable
    make: Callable
    axes: tuple = (0,)
    by_shard: bool = False  # the reference is the function on each shard
    on: str = "cpu"  # or "gpu" for kernels that virtual GPUs have, or "both" to try fake CUDA tensors too
    outer: int = 2


def tensors(*shapes):
    """Each None stands for the rows."""
    return lambda rows: [torch.randn([n or rows for n in shape]) for shape in shapes]


def cudnn_rnn(input, weight, hx, cx, num_layers, batch_first, bidirectional, **_):
    """Two kinds of cell, in plain ops. The reserve holds the input, and backward reads it from there."""
    steps, last = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        outputs = []
        for way in range(1 + bidirectional):
            at = layer * (1 + bidirectional) + way
            state, seen = hx[at] if cx is None else (hx[at], cx[at]), []
            for step in steps.flip(0) if way else steps:
                state = (torch.gru_cell if cx is None else torch.lstm_cell)(step, state, *weight[4 * at : 4 * at + 4])
                seen.append(state if cx is None else state[0])
            outputs.append(torch.stack(seen[::-1] if way else seen))
            last.append([state] if cx is None else state)
        steps = torch.cat(outputs, 2)
    hy, cy = [*map(torch.stack, zip(*last, strict=True)), input.new_empty(0)][:2]
    flat = torch.cat([tensor.flatten() for tensor in weight])
    return steps.transpose(0, 1).clone() if batch_first else steps, hy, cy, input.flatten().clone(), flat


def cudnn_rnn_backward(input, weight, hx, cx, reserve, grad_output, grad_hy, grad_cy, **options):
    count = 2 if cx is None else 3

    def forward(input, states, weight):
        return cudnn_rnn(input, weight, *[*states, None][:2], **options)[:count]

    with torch._C._ForceDispatchKeyGuard(*KEYS):  # a mode's kernel runs below autograd
        _, backward = torch.func.vjp(forward, reserve.view(input.shape), [hx, cx][: count - 1], weight)
        grad_input, states, weights = backward((grad_output, grad_hy, grad_cy)[:count])
    return grad_input, *[*states, None][:2], weights


def flash(query, key, value, attn_bias=None, **_):
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=attn_bias)
    seed, offset = torch.tensor(len(query)), torch.tensor(0)
    return out, sums, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)


def flash_backward(grad_out, query, key, value, out, logsumexp, philox_seed, attn_bias=None, **_):
    assert philox_seed == len(query)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad_out, query, key, value, out, logsumexp, 0.0, False, attn_mask=attn_bias)


def cudnn_batch_norm(input, weight, bias, running_mean, running_var, training, epsilon, **_):
    results = aten.native_batch_norm(input, weight, bias, running_mean, running_var, training, 0.1, epsilon)
    return *results, input.new_empty(len(input), dtype=torch.uint8)


def cudnn_batch_norm_backward(input, grad_output, weight, save_mean, save_var, epsilon, reserveSpace, **_):
    assert len(reserveSpace) == len(input)
    saved = None, None, save_mean, save_var
    return aten.native_batch_norm_backward(grad_output, input, weight, *saved, True, epsilon, [True] * 3)


def affine_grid_backward(grad, N, C, H, W):
    base = aten.affine_grid_generator(torch.eye(2, 3).expand(N, 2, 3), [N, C, H, W], True)
    return torch.einsum("nhwi,nhwj->nij", grad, F.pad(base, (0, 1), value=1))


KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
KERNELS = {
    "_cudnn_rnn": cudnn_rnn,
    "_cudnn_rnn_backward": cudnn_rnn_backward,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_cudnn_attention": flash,
    "_scaled_dot_product_cudnn_attention_backward": flash_backward,
    "cudnn_batch_norm": cudnn_batch_norm,
    "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "cudnn_affine_grid_generator": lambda theta, N, C, H, W: aten.affine_grid_generator(theta, [N, C, H, W], True),
    "cudnn_affine_grid_generator_backward": affine_grid_backward,
    "cudnn_grid_sampler": lambda self, grid: aten.grid_sampler_2d(self, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda self, grid, grad_output: aten.grid_sampler_2d_backward(
        grad_output, self, grid, 0, 0, True, [True, True]
    ),
}


def module_case(entries, module, *shapes, call=lambda run, *inputs: run(*inputs), **details):
    names = [name for name, _ in module.named_parameters()]

    def function(*given):
        weights = dict(zip(names, given[len(shapes) :], strict=True))
        return call(
            lambda *args, **kwargs: torch.func.functional_call(module, weights, args, kwargs), *given[: len(shapes)]
        )

    return Case(entries, function, tensors(*shapes, *(weight.shape for weight in module.parameters())), **details)


def recurrent(is_lstm, batch_first):
    """Two layers in both directions, with 2 features."""
    weights = [weight.shape for weight in (nn.LSTM if is_lstm else nn.GRU)(2, 2, 2, bidirectional=True).parameters()]

    def function(input, hx, cx, *weight):
        options = 2 if is_lstm else 3, 2, 0, 2, batch_first, 0.0, True, True, [], None
        return aten._cudnn_rnn(input, weight, 4, None, hx, cx if is_lstm else None, *options)[: 2 + is_lstm]

    make = tensors((None, 3, 2) if batch_first else (3, None, 2), (4, None, 2), (4, None, 2), *weights)
    return Case("_cudnn_rnn _cudnn_rnn_backward", function, make, (1 - batch_first, 1, 1), on="both")


def attention(kernel, axis, call, **details):
    name, shape = f"_scaled_dot_product_{kernel}_attention", (None, 2, 8, 8) if axis == 0 else (2, None, 8, 8)

    def function(query, key, value, bias):
        return call(getattr(aten, name), query, key, value, bias)[0]

    make = tensors(shape, shape, shape, (1, 1, 8, 8))
    return Case(f"{name}.default {name}_backward", function, make, (axis,) * 3, **details)


def normalised(entries, call, axis=0, **details):
    def function(input, weight, bias):
        return call(input, weight, bias, input.new_zeros(3), input.new_ones(3))[0]

    make = tensors((None, 3, 2) if axis == 0 else (2, 3, None), (3,), (3,))
    return Case(entries, function, make, (axis,), by_shard=True, **details)


def transcripts(rows):
    lengths = torch.arange(rows) % 3 + 1
    return [torch.randn(7, rows, 4).log_softmax(2), torch.randint(1, 4, (rows, 3)), lengths + 4, lengths]


def bags(rows):
    return [torch.randint(5, (rows, 3)), torch.randn(rows, 3), torch.randn(5, 4)]


def inferred(run, *args, **kwargs):
    with torch.no_grad():
        return run(*args, **kwargs)


def padding(x):
    return (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)


def self_attention(kind, x, *weights):
    mask = {0: torch.ones(3, 3).triu(1).bool(), 1: padding(x), 2: padding(x)[:, None, None].expand(-1, 2, 3, -1)}[kind]
    return inferred(aten._native_multi_head_attention, x, x, x, 4, 2, *weights, mask, True, False, kind)


CASES = {
    "cuDNN's LSTM": recurrent(True, False),
    "cuDNN's GRU, batch first": recurrent(False, True),
    "oneDNN's LSTM": module_case(
        "mkldnn_rnn_layer mkldnn_rnn_layer_backward",
        nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True),
        (None, 3, 2),
    ),
    "LSTM cell": module_case(
        "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl", nn.LSTMCell(2, 3), (None, 2), on="gpu"
    ),
    "GRU cell": module_case(
        "_thnn_fused_gru_cell _thnn_fused_gru_cell_backward", nn.GRUCell(2, 3), (None, 2), on="gpu"
    ),
    "RMSNorm": module_case(
        "_fused_rms_norm _fused_rms_norm_backward", nn.RMSNorm(3), (2, None, 3), axes=(1,), on="gpu"
    ),
    "flash attention": attention("flash", 0, lambda op, q, k, v, _: op(q, k, v), on="both"),
    "flash attention, with rows in the heads": attention("flash", 1, lambda op, q, k, v, _: op(q, k, v), on="both"),
    "cuDNN's attention": attention("cudnn", 0, lambda op, q, k, v, b: op(q, k, v, b.detach(), True), on="both"),
    "efficient attention, with dropout and a bias that learns": attention(
        "efficient", 0, lambda op, q, k, v, b: op(q, k, v, b.expand(q.shape), True, 0.5), by_shard=True, on="gpu"
    ),
    "BatchNorm": normalised(
        "native_batch_norm native_batch_norm_backward", lambda *a: aten.native_batch_norm(*a, True, 0.1, 1e-5), axis=2
    ),
    "cuDNN's BatchNorm": normalised(
        "cudnn_batch_norm cudnn_batch_norm_backward", lambda *a: aten.cudnn_batch_norm(*a, True, 0.1, 1e-5), on="both"
    ),
    "BatchNorm with an update": normalised(
        "_batch_norm_with_update batch_norm_backward", lambda *a: aten._batch_norm_with_update(*a, 0.1, 1e-5)
    ),
    "BatchNorm with no update": normalised(
        "_batch_norm_no_update", lambda *a: aten._batch_norm_no_update(*a, 0.1, 1e-5)
    ),
    "cuDNN's spatial transformer": Case(
        " ".join(name for name in KERNELS if "grid" in name),
        lambda x, theta: aten.cudnn_grid_sampler(x, aten.cudnn_affine_grid_generator(theta, len(x), 2, 3, 3)),
        tensors((None, 2, 3, 3), (None, 2, 3)),
        (0, 0),
    ),
    "CTC": Case("_ctc_loss.Tensor _ctc_loss_backward.Tensor", F.ctc_loss, transcripts, (1, 0, 0, 0)),
    "CTC on a GPU": Case(
        "_use_cudnn_ctc_loss.Tensor _use_miopen_ctc_loss.Tensor", F.ctc_loss, transcripts, (1, 0, 0, 0), on="gpu"
    ),
    "weighted bags": Case(
        "_embedding_bag _embedding_bag_backward _embedding_bag_per_sample_weights_backward",
        lambda indices, weights, table: F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights),
        bags,
        (0, 0),
        outer=1,
    ),
    **{
        f"bags by {mode}": Case(
            "_embedding_bag _embedding_bag_backward _embedding_bag_forward_only",
            lambda indices, _, table, mode=mode: [
                F.embedding_bag(indices, t, mode=mode) for t in (table, table.detach())
            ],
            bags,
            outer=1,
        )
        for mode in ("mean", "max")
    },
    **{
        f"fast attention with a mask of type {kind}": Case(
            "_native_multi_head_attention",
            functools.partial(self_attention, kind),
            tensors((None, 3, 4), (12, 4), (12,), (4, 4), (4,)),
        )
        for kind in range(3)
    },
    "fast encoder layer": module_case(
        "_transformer_encoder_layer_fwd",
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        (None, 3, 4),
        call=lambda run, x: inferred(run, x, src_key_padding_mask=padding(x)),
    ),
}
ENTRIES = {entry for case in CASES.values() for entry in case.entries.split()}
