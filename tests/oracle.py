"""What the wrapper is compared with, and small models to wrap."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree

import dpfast
from tests.machine import lanes

HOME = lanes(1)[0]
EXACT = {"rtol": 1e-10, "atol": 1e-10}


class Function(nn.Module):
    """A module whose forward is `function(self, ...)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class ShardByShard(nn.Module):
    """nn.DataParallel's arithmetic, for machines with too few GPUs to run it."""

    def __init__(self, module, count, dim):
        super().__init__()
        self.module, self.count, self.dim = module, count, dim

    def forward(self, x):
        first, *others = x.to(HOME).chunk(self.count, self.dim)
        buffers = [{name: buffer.clone() for name, buffer in self.module.named_buffers()} for _ in others]
        outputs = [self.module(first)]
        outputs += [torch.func.functional_call(self.module, own, (x,)) for own, x in zip(buffers, others, strict=True)]
        return _pytree.tree_map(lambda *pieces: torch.cat(pieces, self.dim), *outputs)


def stock(module, count, dim=0):
    devices = lanes(count)
    if len(set(devices)) == count and HOME.type == "cuda":
        return nn.DataParallel(module, devices, dim=dim)
    return ShardByShard(module, count, dim)


def randn(*shape, **options):
    return torch.randn(*shape, dtype=torch.float64, **options).to(HOME)


def linear(inputs=4, outputs=4, **options):
    return nn.Linear(inputs, outputs, dtype=torch.float64, device=HOME, **options)


def mlp(width=4, norm=False):
    middle = [nn.BatchNorm1d(width, dtype=torch.float64, device=HOME)] if norm else []
    return nn.Sequential(linear(width, width), *middle, nn.Tanh(), linear(width, width))


def wrap(module, count=4, **options):
    return dpfast.FastDataParallel(module, lanes(count), **options)


def pair(module, count=4, **options):
    """The wrapped module, and a bare copy."""
    bare = copy.deepcopy(module)
    return wrap(module, count, **options), bare


def tensors(output):
    return [leaf for leaf in _pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def loss_of(output):
    """Weights every element differently, so that rows in the wrong order change the gradients."""
    ends = [end for end in tensors(output) if end.requires_grad]
    return sum((end * torch.linspace(1, 2, end.numel()).view(end.shape).to(end)).sin().sum().to(HOME) for end in ends)


def grads(module):
    module = getattr(module, "module", module)
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_same_step(model, bare, *args, **kwargs):
    """One forward and backward give the same outputs and gradients."""
    outputs = []
    for module in (model, bare):
        module.zero_grad()
        outputs.append(module(*args, **kwargs))
        if any(end.requires_grad for end in tensors(outputs[-1])):
            loss_of(outputs[-1]).backward()
    assert_close(*map(tensors, outputs), **EXACT)
    assert_close(grads(model), grads(bare), **EXACT)
    return outputs[0]


def why_once(model):
    """The reasons for which its calls have run once, as one text. It is empty if all ran on replicas."""
    report = model.report()
    assert not [finding for finding in report.findings if "alone, since on spread tensors" in finding]
    return "; ".join(report.ran_once)


def between_gpus(trace):
    return sum(n for key, n in trace.counters.items() if key.startswith("bytes") and "host" not in key)
