"""A deleted model is freed, with its classes, and ten times the modules cost about ten times the work."""

import collections
import dataclasses
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import dpfast
from tests.machine import lanes
from tests.oracle import HOME, linear, randn, wrap


def users_things(mixes):
    """A module, a batch, and their classes. Each class refers to the module, as one made in a function may."""

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        owner = staticmethod(lambda: net)

    @dataclasses.dataclass(slots=True)
    class Slotted:
        y: torch.Tensor
        owner = staticmethod(lambda: net)

    class Pair(collections.namedtuple("Pair", "first second")):
        owner = staticmethod(lambda: net)

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x * 2)
        owner = staticmethod(lambda: net)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = parametrizations.weight_norm(linear()), parametrizations.orthogonal(linear())
            self.last.register_forward_hook(lambda _, __, y: y * len(net.first.bias))

        def forward(self, batch):
            y = self.last(Double.apply(self.first(batch.x)))
            y = y - y.mean(0) if mixes else y
            return Pair(y, Slotted(y))

    net = Net()
    return net, Batch(randn(6, 4)), [Batch, Slotted, Pair, Double, Net, type(net.first)]


def train(net, batch, make=lambda params: torch.optim.SGD(params, 0.1), **options):
    model = wrap(net, 3, **options)
    optimizer = make(model.parameters())
    for _ in range(3):
        model(batch).first.square().sum().backward()
        optimizer.step()


def fail(net, batch):
    with pytest.raises(RuntimeError):
        wrap(net, 3)(type(batch)(randn(6, 5)))


USES = {
    "default": train,
    "legacy": lambda *given: train(*given, legacy=True),
    "whole_batch": lambda *given: train(*given, whole_batch=["last"]),
    "micro_batch": lambda *given: train(*given, micro_batch=1),
    "graphs": lambda *given: train(*given, graphs=HOME.type == "cuda"),
    "sharded": lambda *given: train(
        *given, lambda params: dpfast.ShardedOptimizer(params, torch.optim.Adam, devices=lanes(3)), outputs="sharded"
    ),
    "check": lambda net, batch: dpfast.check(wrap(net, 3), batch),
    "an error": fail,
}


@pytest.mark.filterwarnings("ignore::dpfast.DpfastWarning")
@pytest.mark.parametrize(
    ("use", "mixes"), [*((use, False) for use in USES), ("default", True), ("sharded", True), ("check", True)]
)
def test_a_deleted_model_is_freed_with_its_classes(use, mixes):
    other = wrap(linear(), 3)  # so that the lanes' threads live on
    other(randn(3, 4))
    net, batch, classes = users_things(mixes)
    USES[use](net, batch)
    things = [net, *classes, *(parameter.untyped_storage() for parameter in net.parameters())]
    references = list(map(weakref.ref, things))
    del net, batch, classes, things
    for _ in range(3):  # a class's entry in a weak dictionary goes in one pass, and what that held in the next
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        return x


class Counting(Layer):
    def forward(self, x):
        self.calls += 1
        return x


def sharing(container):
    def make(count):
        layers = [Layer() for _ in range(count)]
        shared = container(layers)
        for layer in layers:
            layer.shared = shared
        return layers

    return make


MODELS = {
    "a list of the layers": (sharing(list), {}),
    "a dict of the layers": (sharing(lambda layers: dict(enumerate(layers))), {}),
    "a list of numbers": (sharing(lambda layers: list(range(len(layers)))), {}),
    "counters": (lambda count: [Counting() for _ in range(count)], {}),
    "whole parts": (lambda count: [Layer() for _ in range(count)], {"whole_batch": [Layer]}),
}


@pytest.mark.parametrize(("make", "options"), MODELS.values(), ids=MODELS)
def test_ten_times_the_modules_make_about_ten_times_the_calls(make, options):
    def calls(count):
        """CPU lanes all run on this thread."""
        model, events = dpfast.FastDataParallel(nn.Sequential(*make(count)), ["cpu"] * 2, **options), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            for _ in range(3):
                model(torch.ones(4, 1))
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(200) < 11 * calls(20)
