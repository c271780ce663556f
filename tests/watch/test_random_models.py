"""Models that are put together at random equal one device, with default options."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.oracle import HOME, Function, randn
from tests.watch.trials import Box, build, compare, offers, table

# Each takes the module and a tensor of [rows, 4, 5], and gives one of that shape.
BY_ROW = {
    "layer": lambda net, h: net.mix(h).tanh(),
    "norm": lambda net, h: F.layer_norm(h, [5]),
    "attention": lambda net, h: (h @ h.mT).softmax(-1) @ h,
    "folded": lambda net, h: h.reshape(-1, 5).cumsum(1).view(h.size(0), 4, -1),
    "time first": lambda net, h: h.transpose(0, 1).reshape(-1, 5).sin().view(4, -1, 5).transpose(0, 1),
    "halves": lambda net, h: torch.cat(h.chunk(2, 1)[::-1], 1),
    "two views": lambda net, h: torch.mul(*torch.cat([h, h.cos()]).split(len(h))),
    "in place": lambda net, h: h.clone().index_fill_(1, h.new_ones(1).long(), 0.5).relu_(),
    "zeros": lambda net, h: torch.cat([h.new_zeros(len(h), 1, 5), h[:, 1:]], 1),
    "picked": lambda net, h: h.masked_scatter(h > 0, h[h > 0].sin()),
    "own column": lambda net, h: h + h[torch.arange(len(h)), h[:, :, 0].argmax(1)][:, None],
    "squeezed": lambda net, h: h + h.mean(1, keepdim=True).squeeze().view(-1, 1, 5),
    "recurrent": lambda net, h: net.gru(h)[0],
    "checkpoint": lambda net, h: checkpoint(lambda own: net.mix(own).sin(), h, use_reentrant=False),
}
MIXING = {
    "centred": lambda net, h: h - h.mean(0),
    "scaled": lambda net, h: h / (1 + h.var(0, correction=0)),
    "largest": lambda net, h: h - h.detach().max(),
    "rolled": lambda net, h: h + h.roll(1, 0),
    "shuffled": lambda net, h: h[torch.randperm(len(h))],
    "first row": lambda net, h: h * h[0].cos(),
    "pairs": lambda net, h: (h.flatten(1) @ h.flatten(1).T).softmax(1).mm(h.flatten(1)).view_as(h),
    "regrouped": lambda net, h: h.reshape(4, -1, 5).softmax(0).view_as(h),
    "batch size": lambda net, h: h * h.size(0) ** -0.5,
    "host": lambda net, h: h + h.detach().median().item(),
    "any": lambda net, h: h.sin() if (h > 1.2).any() else h.cos(),
    "one draw": lambda net, h: h + torch.rand(5).to(h) + random.random(),
}


def effect(function):
    return lambda net, h: [function(net, h.detach()), h + net.code.clone() + net.steps + len(net.log)][1]


EFFECTS = {
    "counter": effect(lambda net, h: setattr(net, "steps", net.steps + 1)),
    "rows counted": effect(lambda net, h: setattr(net, "steps", net.steps + len(h))),
    "decay": effect(lambda net, h: net.code.mul_(0.9)),
    "average": effect(lambda net, h: net.code.lerp_(h.mean((0, 1)), 0.5)),
    "assigned": effect(lambda net, h: setattr(net, "code", h.amax((0, 1)))),
    "rebound": effect(lambda net, h: setattr(net.code, "data", net.code + 1)),
    "noted": effect(lambda net, h: net.log.append("call")),
    "kept": effect(lambda net, h: net.log.append(h)),
    "on a helper": effect(lambda net, h: setattr(net.helper, "last", h.sum())),
}
PARTS = BY_ROW | MIXING | EFFECTS
# Each says whether the call's number has reached `start`, from where a program might keep it.
CLOCKS = {
    "always": lambda net, call, start: True,
    "argument": lambda net, call, start: call >= start,
    "attribute": lambda net, call, start: net.epoch >= start,
    "dict": lambda net, call, start: net.config["epoch"] >= start,
    "buffer": lambda net, call, start: bool(net.clock >= start),
}
ENDS = {
    "rows": lambda h: h,
    "rows second": lambda h: {"states": h.transpose(0, 1), "name": "states"},
    "sums": lambda h: (h[:, 0], h.sum(0)),
    "extreme": lambda h: h.logsumexp((0, 1, 2)),
}
STATE = {"code": table(5), "clock": torch.tensor(0), "steps": 0, "log": [], "helper": Box(), "config": {}}

names = st.one_of(*(st.sampled_from(list(kind)) for kind in (BY_ROW, BY_ROW, MIXING, EFFECTS)))
blocks = st.lists(st.tuples(names, st.sampled_from(list(CLOCKS)), st.integers(0, 3)), min_size=1, max_size=5)
batches = st.one_of(st.integers(1, 12).map(lambda n: [n] * 4), st.lists(st.integers(1, 12), min_size=4, max_size=4))
models = given(blocks, st.sampled_from(list(ENDS)), batches, st.sampled_from([4, 3, 2, 1]))


def advance(net, call):
    net.epoch = net.config["epoch"] = call
    net.clock.fill_(call)


def check(blocks, end, batches, lanes):
    def forward(net, x, call):
        h = net.lin(x)
        for name, clock, start in blocks:
            if CLOCKS[clock](net, call, start):
                h = PARTS[name](net, h)
        return ENDS[end](h)

    def make():
        return build(forward, mix=nn.Linear(5, 5), gru=nn.GRU(5, 5, batch_first=True), **STATE)

    report = compare(make, lambda call: (randn(batches[call], 4, 3), call), len(batches), advance, lanes=lanes)
    if end == "rows" and {name for name, _, _ in blocks} <= BY_ROW.keys() - {"picked"} and min(batches) >= 2 * lanes:
        assert not report.ran_once or 1 in report.rows


def check_nested(groups, end, batches, lanes):
    """Each block is a module with state of its own. A group is an `nn.Sequential`, or a module that calls its own."""

    def block(name, clock, start):
        def forward(net, h):
            return PARTS[name](net, h) if CLOCKS[clock](net, net.epoch, start) else net.mix(h)

        return build(forward, mix=nn.Linear(5, 5), gru=nn.GRU(5, 5, batch_first=True), **STATE)

    def residual(net, h):
        return functools.reduce(lambda own, layer: own + layer(own), net.blocks, h)

    def group(is_sequence, blocks):
        layers = nn.Sequential(*itertools.starmap(block, blocks))
        return layers if is_sequence else Function(residual, blocks=layers)

    def forward(net, x):
        h = net.lin(x)
        return ENDS[end](net.body(h - h.mean(0)))

    def before(net, call):
        for module in net.modules():
            if hasattr(module, "clock"):
                advance(module, call)

    def make():
        return build(forward, body=nn.Sequential(*itertools.starmap(group, groups)))

    with offers() as ran:
        compare(make, lambda call: (randn(batches[call], 4, 3),), len(batches), before, lanes=lanes)
    assert ran or max(batches) == 1 or HOME.type != "cuda"


nested_models = given(
    st.lists(st.tuples(st.booleans(), blocks.map(lambda own: own[:3])), min_size=1, max_size=2),
    st.sampled_from(list(ENDS)),
    batches,
    st.sampled_from([4, 3, 2]),
)
pytestmark = pytest.mark.filterwarnings("ignore:.* idle. the batch has")


@settings(max_examples=16)
@models
def test_a_random_model_equals_one_device(blocks, end, batches, lanes):
    check(blocks, end, batches, lanes)


@settings(max_examples=5)
@nested_models
def test_a_random_model_with_clean_subtrees_equals_one_device(groups, end, batches, lanes):
    check_nested(groups, end, batches, lanes)


@pytest.mark.long
@settings(max_examples=50)
@nested_models
def test_many_random_models_with_clean_subtrees_equal_one_device(groups, end, batches, lanes):
    check_nested(groups, end, batches, lanes)


@pytest.mark.long
@settings(max_examples=150)
@models
def test_many_random_models_equal_one_device(blocks, end, batches, lanes):
    check(blocks, end, batches, lanes)
