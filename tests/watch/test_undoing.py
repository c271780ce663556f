"""A try that is stopped leaves no trace, whatever ends it."""

import collections
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, randn, wrap
from tests.watch.trials import Box, build, compare, frozen, leaves, state_of, table


def busy(net, x, notes, end):
    """It writes to each kind of place, none with rows, and then calls `end`."""
    net.steps += 1
    net.ticks.add_(1)
    net.scale = net.scale * 2
    net.lin.weight.data.mul_(0.9)
    net.lin.bias.data = net.lin.bias.data + 1
    net.log["calls"].append(net.steps)
    net.helper.counts[0] += 1
    notes.calls += 1
    noise = torch.rand(5, device=x.device, dtype=x.dtype) + torch.rand(()).item()
    net.norm(net.lin.weight.T.detach())
    return end(net.lin(x) * net.scale + noise)


def make():
    helper, log = Box(counts=np.zeros(1)), collections.defaultdict(list)
    net = build(busy, steps=0, ticks=torch.tensor(0), scale=table(5), log=log, helper=helper, norm=nn.BatchNorm1d(5))
    net.records = records = []
    net.lin.register_forward_hook(lambda layer, args, output: records.append(output.shape[1]))
    return net


def everything(net, *args):
    """With the next number of each generator."""
    draws = {"torch": torch.rand(1), "gpu": torch.rand(1, device=HOME), "python": random.random()}
    return frozen(state_of(net) | leaves(args, "argument") | draws | {"numpy": np.random.rand()})


def seed():
    for own in (torch.manual_seed, random.seed, np.random.seed):
        own(1)


def after(call, is_wrapped, error=None):
    """What is left when `call(model, x, notes)` has returned, or raised this error."""
    net, x, notes = make(), table(8, 3).to(HOME), Box(calls=0)
    model = wrap(net) if is_wrapped else net
    seed()
    if error:
        with pytest.raises(error):
            call(model, x, notes)
    else:
        call(model, x, notes)
    return everything(net, x, notes)


def only_on_one_device(h):
    return h.view(8, 5)


ENDS = {
    "nothing": lambda h: h,
    "an op": lambda h: h.flip(0),
    "a doubt": lambda h: h * sum(range(h.size(0))),
    "the output": lambda h: h.amax(0),
    "draws on the host": lambda h: h * random.random() * np.random.rand(),
    "an error on replicas": only_on_one_device,
    "a later lane": lambda h: h.flip(0) if (h[:, 0] == h[:, 0].detach().new_tensor(np.inf)).any() else h,
}


@pytest.mark.parametrize("end", ENDS)
def test_each_write_is_made_once(end):
    def call(model, x, notes):
        x[-1, 0] = np.inf if end == "a later lane" else 0
        for _ in range(2):
            model(x, notes, ENDS[end])

    assert_close(after(call, True), after(call, False), **EXACT, equal_nan=True)


def test_a_forward_that_swallows_every_error_is_still_stopped():
    def swallow(h):
        try:
            return h.flip(0)
        except BaseException:  # noqa: BLE001
            return h

    compare(make, lambda _: (randn(8, 3), Box(calls=0), swallow))


def test_a_draw_by_row_is_undone():
    def forward(net, x):
        return F.dropout(net.lin(x)).flip(0)

    x, outputs = randn(8, 3), []
    for model in (wrap(build(forward)), wrap(build(forward), whole_batch=True)):
        seed()
        outputs.append([model(x), model(x)])
    assert_close(*outputs, **EXACT)


def fail(h):
    raise KeyError("the user's own")


@pytest.mark.parametrize("end", [fail, lambda h: fail(h.flip(0))], ids=["on replicas", "after a stop"])
def test_an_error_leaves_the_writes_of_one_run_or_of_none(end):
    left = after(lambda model, x, notes: model(x, notes, end), True, KeyError)
    runs = left["ticks"].item()
    assert runs <= 1
    wanted = after(lambda model, x, notes: model(x, notes, end) if runs else fail(x), False, KeyError)
    assert_close(left, wanted, **EXACT)


def interrupt(h):
    raise KeyboardInterrupt


def test_ctrl_c_under_the_watch_leaves_nothing_and_the_next_call_is_right():
    def call(model, x, notes):
        if hasattr(model, "report"):
            tracer = sys.gettrace()
            with pytest.raises(KeyboardInterrupt):
                model(x, notes, interrupt)
            assert sys.gettrace() is tracer
            assert "len" not in globals()
        model(x, notes, torch.tanh)

    assert_close(after(call, True), after(call, False), **EXACT)


def test_ctrl_c_after_a_stop_leaves_the_writes_of_one_run():
    def call(model, x, notes):
        model(x, notes, lambda h: interrupt(h.flip(0)))

    assert_close(after(call, True, KeyboardInterrupt), after(call, False, KeyboardInterrupt), **EXACT)
