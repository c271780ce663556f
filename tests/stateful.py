"""Small modules whose forward writes state, and how to compare that state with one device's."""

import torch
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, assert_same_step, linear, randn


class Codebook(nn.Module):
    """Averages its buffers in place, and through `.data`, which leaves no trace in their version counters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", randn(5, 4))
        self.register_buffer("counts", randn(5).abs())

    def forward(self, x):
        nearest = (x.detach()[:, None] - self.codes).square().sum(2).argmin(1)
        if self.training:
            chosen = nn.functional.one_hot(nearest, 5).to(x.dtype)
            self.counts.data.lerp_(chosen.T @ x.detach().norm(dim=1), 0.1)
            self.codes.data.lerp_(chosen.T @ x.detach(), 0.1)
        return x + (self.codes[nearest] - x).detach()


class Gain(nn.Module):
    """Sets a parameter from the first batch's spread."""

    def __init__(self):
        super().__init__()
        self.gain, self.ready = nn.Parameter(randn(4)), False

    def forward(self, x):
        if not self.ready:
            self.gain.data.copy_(1 / x.detach().std(0))
            self.ready = True
        return x * self.gain


class Average(nn.Module):
    """Assigns its running mean anew, as a buffer or as a plain attribute."""

    def __init__(self, registered):
        super().__init__()
        self.register_buffer("running_mean", randn(4)) if registered else setattr(self, "running_mean", None)

    def forward(self, x):
        old = 0 if self.running_mean is None else self.running_mean
        self.running_mean = 0.9 * old + 0.1 * x.detach().mean(0)
        return x - self.running_mean


class Memory(nn.Module):
    """Carries each row's state from call to call."""

    def __init__(self):
        super().__init__()
        self.hidden = None

    def forward(self, x):
        x = x if self.hidden is None else x + self.hidden
        self.hidden = x.detach().tanh()
        return x


class Router(nn.Module):
    """Leaves a balancing loss for the training loop."""

    def __init__(self):
        super().__init__()
        self.gate, self.aux = linear(), None

    def forward(self, x):
        shares = self.gate(x).softmax(1)
        self.aux = shares.mean(0).square().sum()
        return x * shares


class Around(nn.Module):
    """A layer on each side of `part`."""

    def __init__(self, part):
        super().__init__()
        self.before, self.part, self.after = linear(), part, linear()

    def forward(self, x):
        return self.after(self.part(self.before(x)))


def state_of(module):
    """Its weights, its buffers, and its attributes that are tensors or numbers."""
    attributes = {
        f"{path}.{name}": value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, (torch.Tensor, int, float))
    }
    return module.state_dict() | attributes


def assert_same_training(model, bare, *shapes):
    """Steps on batches of these shapes give the same outputs, gradients and state."""
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.05) for net in (model, bare)]
    for shape in shapes:
        assert_same_step(model, bare, randn(*shape) if isinstance(shape, tuple) else shape.to(HOME))
        for optimizer in optimizers:
            optimizer.step()
        assert_close(state_of(model.module), state_of(bare), **EXACT)
