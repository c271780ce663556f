"""The ops that torch picks only where it has cuDNN and flash attention, with the forms and demands of their kernels.

What a backward needs of its own forward, it reads from that one's reserve or seed, as the real kernels do.
"""

import contextlib
import functools

import torch

from tests import vgpu

from . import attention
from .flattening import flatten
from .overriding import dropout_factors, overriding

aten = torch.ops.aten
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # by cuDNN's numbers
_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def _require(is_met, message):
    if not is_met:
        raise RuntimeError(message)


def _batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    _require(x.is_contiguous() or x.movedim(1, -1).is_contiguous(), "cudnn_batch_norm: the input is not contiguous")
    y, *statistics = aten.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    reserve = x.new_empty(len(x) * training, dtype=torch.uint8)
    return y, *(own if training else weight.new_empty(0) for own in statistics), reserve


def _batch_norm_backward(x, grad, weight, running_mean, running_var, mean, invstd, eps, reserve):
    _require(len(reserve) in (0, len(x)), "cudnn_batch_norm_backward: this reserve is another batch's")
    return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, invstd, True, eps, [True] * 3)


def _block_of(weights):
    block = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    sizes = [weight.numel() for weight in weights]
    is_flat = len(block) == sum(sizes) and all(
        part.data_ptr() == weight.data_ptr() for part, weight in zip(block.split(sizes), weights, strict=True)
    )
    return block if is_flat else None


def _recurrent(mode, states, x, hidden, weights, biased, layers, p, train, both_ways, batch_first):
    """The composite. It looks up the dropout state of the input's device, which forward then writes to."""
    hx, cx = hidden if isinstance(hidden, list) else (hidden, None)
    if train and p and (vgpu._kernels.vgpu_was_reseeded(x.device.index) or x.device not in states):
        seed = torch.empty((), dtype=torch.int64, device=x.device).random_().item()
        states[x.device] = torch.full((), seed, device=x.device)
    options = mode, hx.shape[2], 0, layers, batch_first, p, train, both_ways, [], states.get(x.device)
    results = aten._cudnn_rnn(x, weights, 2 + 2 * biased, _block_of(weights), hx, cx, *options)
    return results[: 2 + (cx is not None)]


def _layers(x, block, states, *, like, mode, layers, p, both_ways, seed):
    """On the CPU, with time first. With a block, cuDNN reads only the shapes of the weights."""
    device, (x, block, seed, *states) = x.device, [own.cpu() for own in (x, block, seed, *states)]
    op, ways, finals = getattr(aten, _MODES[mode]).input, 1 + both_ways, []
    weights = [own.view_as(form) for own, form in zip(block.split([own.numel() for own in like]), like, strict=True)]
    count = len(weights) // layers
    for layer in range(layers):
        start = [state[layer * ways : (layer + 1) * ways] for state in states]
        x = x * dropout_factors(seed + layer, x, p) if layer and p else x
        arguments = start if len(start) > 1 else start[0], weights[layer * count : (layer + 1) * count]
        options = count == 4 * ways, 1, 0.0, True, both_ways, False
        x, *final = op(x, *arguments, *options)
        finals.append(final)
    return [own.to(device) for own in (x, *map(torch.cat, zip(*finals, strict=True)))]


def _states(hx, cx):
    states = [hx] if cx is None else [hx, cx]
    _require(all(state.is_contiguous() for state in states), "rnn: hx is not contiguous")
    return states


def _rnn(x, weights, _, block, hx, cx, mode, size, projection, layers, batch_first, p, train, both_ways, sizes, state):
    x, p = x.transpose(0, int(batch_first)), p * train
    block = torch.cat([weight.reshape(-1) for weight in weights]) if block is None else block
    seed = state.add_(layers) if p else x.new_zeros((), dtype=torch.int64)
    options = {"like": weights, "mode": mode, "layers": layers, "p": p, "both_ways": both_ways, "seed": seed}
    y, *finals = _layers(x, block, _states(hx, cx), **options)
    reserve = seed.repeat(x.shape[1] * train).view(torch.uint8)
    return y.contiguous().transpose(0, int(batch_first)), *[*finals, hx.new_empty(0)][:2], reserve, block


def _rnn_backward(x, weights, _, block, hx, cx, y, dy, dh, dc, mode, size, projection, layers, batch_first, p, *rest):
    train, both_ways, _, _, reserve, _ = rest
    x, y, states = x.transpose(0, int(batch_first)), y.transpose(0, int(batch_first)), _states(hx, cx)
    _require(train, "cudnn RNN backward can only be called in training mode")
    if not y.is_contiguous() or len(reserve) != 8 * x.shape[1]:  # it takes their addresses, and checks neither
        vgpu._runtime.vgpu_report(b"an RNN's backward reads an output or a reserve that is not laid out as it made it")
    seed = reserve.view(torch.int64)[0]
    options = {"like": weights, "mode": mode, "layers": layers, "p": p, "both_ways": both_ways, "seed": seed}
    with torch._C._ForceDispatchKeyGuard(*_KEYS), torch.enable_grad():  # a kernel runs below autograd
        given = [own.detach().requires_grad_() for own in (x, block, *states)]
        ends = _layers(*given[:2], given[2:], **options)
        grads = dy if dy is None else dy.transpose(0, int(batch_first)), dh, dc
        total = sum((end * grad).sum() for end, grad in zip(ends, grads, strict=False) if grad is not None)
        with torch.autograd.set_multithreading_enabled(False):
            dx, dw, *starts = torch.autograd.grad(total, given, materialize_grads=True)
    parts = zip(dw.split([weight.numel() for weight in weights]), weights, strict=True)
    return dx.transpose(0, int(batch_first)), *[*starts, None][:2], [part.view_as(weight) for part, weight in parts]


def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, sums, seed, _ = attention.forward(query, key, value, None, True, dropout_p, is_causal, scale=scale)
    state = torch.stack([seed, seed]).view(torch.uint64)
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out, sums, None, None, query.shape[2], key.shape[2], state, state.new_empty(()), query.new_empty(0)


def _flash_backward(grad, query, key, value, out, sums, *rest, scale=None):
    *_, dropout_p, is_causal, state, unused = rest
    saved = out, sums, state.view(torch.int64)[0], torch.empty_like(unused, device="cpu")
    return attention.backward(grad, query, key, value, None, *saved, dropout_p, [1, 1, 1, 0], is_causal, scale=scale)[
        :3
    ]


@contextlib.contextmanager
def picked():
    """In place of the rule "cudnn". Its RNNs take no packed sequences or projections, and no inference mode."""
    states = {}
    composites = {f"{name}.input": functools.partial(_recurrent, mode, states) for mode, name in enumerate(_MODES)}
    kernels = {
        "cudnn_batch_norm": _batch_norm,
        "cudnn_batch_norm_backward": _batch_norm_backward,
        "_cudnn_rnn_flatten_weight": flatten,
        "_cudnn_rnn": _rnn,
        "_cudnn_rnn_backward": _rnn_backward,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
    }
    with overriding("AutogradCUDA", composites), overriding("CUDA", kernels):
        torch.backends.cudnn.enabled = True
        torch.backends.cuda.enable_flash_sdp(True)
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = False
            torch.backends.cuda.enable_flash_sdp(False)
