"""What cuDNN's RNNs do unlike torch's own.

Their dropout has a state of its own on each device. It is made anew, with a wait for the device, at the first use
after the device's generator was seeded or restored. And their backward is refused in eval mode.
"""

import dataclasses
import functools

import torch

from tests import vgpu

from .overriding import dropout_factors, overriding


@dataclasses.dataclass
class _DropoutState:
    counter: torch.Tensor
    last_use: torch.cuda.Event | None = None


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _dropout(states, x, p):
    if vgpu._kernels.vgpu_was_reseeded(x.device.index) or x.device not in states:
        seed = torch.empty((), dtype=torch.int64, device=x.device).random_().item()
        states[x.device] = _DropoutState(torch.full((), seed, device=x.device))
    state, stream = states[x.device], torch.cuda.current_stream(x.device)
    eager = not torch.cuda.is_current_stream_capturing()
    if eager and state.last_use is not None:
        stream.wait_event(state.last_use)
    factors = dropout_factors(state.counter.add_(1), x, p)
    state.last_use = stream.record_event() if eager else None
    return x * factors


def _run(op, states, x, *arguments):
    packed = op._overloadname == "data"
    sizes, (hidden, weights, biased, layers, p, train, both_ways, *layout) = arguments[:packed], arguments[packed:]
    # `op.decompose` prefers a decomposition in Python, whose LSTM gives states of the wrong rank on torch 2.8.
    composite = functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    if not train:
        return tuple(map(_NoBackward.apply, composite(x, *arguments)))
    if not p:
        return composite(x, *arguments)
    finals, count, ways = [], len(weights) // layers, 1 + both_ways
    for layer in range(layers):
        rows = slice(layer * ways, (layer + 1) * ways)
        start = [state[rows] for state in hidden] if isinstance(hidden, list) else hidden[rows]
        own = weights[layer * count : (layer + 1) * count]
        x = _dropout(states, x, p) if layer else x
        x, *final = composite(x, *sizes, start, own, biased, 1, 0.0, True, both_ways, *layout)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def cudnn():
    states = {}
    kernels = {
        f"{name}.{form}": functools.partial(_run, getattr(getattr(torch.ops.aten, name), form), states)
        for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")
        for form in ("input", "data")
    }
    return overriding("AutogradCUDA", kernels)
