"""Calls that differ from the first ones, after those have been found sound."""

import contextvars
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.oracle import HOME, randn
from tests.watch.test_rows import InBackward
from tests.watch.trials import Box, build, compare, like_one_device, rows, setting, switched, table


@like_one_device(args=switched(False, True), calls=4, peak=torch.ones(5))
def test_a_write_from_the_third_call_on(net, x, calibrates):
    if calibrates:
        net.peak.data.copy_(net.lin(x).detach().abs().amax(0))
    return net.lin(x)


@like_one_device(calls=4, steps=0)
def test_mixing_after_a_warm_up(net, x):
    net.steps += 1
    return net.lin(x - x.mean(0) if net.steps > 2 else x)


@like_one_device(calls=4, steps=torch.tensor(0))
def test_mixing_after_a_warm_up_that_a_buffer_counts(net, x):
    net.steps += 1
    return net.lin(x - x.mean(0) if net.steps > 2 else x)


@like_one_device(calls=3, before=lambda net, call: net.config.update(centres=call == 2), config={})
def test_a_flag_in_a_dict(net, x):
    return net.lin(x - x.mean(0) if net.config["centres"] else x)


@like_one_device(calls=3, before=setting("records", True), records=False, found=[])
def test_a_flag_that_adds_no_torch_call(net, x):
    h = net.lin(x)
    if net.records:
        net.found.append(h)
    return h


@like_one_device(calls=3, before=setting("uses_batch", True), uses_batch=False, bank=table(4, 5))
def test_a_flag_that_only_chooses_a_tensor(net, x):
    h = net.lin(x)
    return h - (h if net.uses_batch else net.bank).mean(0)


@like_one_device(args=switched(0, 9), calls=3, bank=table(4, 5))
def test_a_number_that_only_chooses_a_tensor(net, x, epoch):
    h = net.lin(x)
    return h - (h if epoch > 5 else net.bank).mean(0)


@like_one_device(calls=3, before=setting("keeps_rows", True), keeps_rows=False, kept=[None])
def test_a_flag_that_only_chooses_what_is_kept(net, x):
    h, bias = net.lin(x).detach(), net.lin.bias.detach().clone()
    net.kept[0] = h if net.keeps_rows else bias
    return net.lin(x)


@like_one_device(calls=3, before=setting("axes", (0, 1)), axes=(1,))
def test_axes_that_change(net, x):
    return net.lin(x - x.mean(net.axes, keepdim=True))


@like_one_device(calls=3, before=setting("is_scaled", True), is_scaled=False)
def test_a_flag_that_brings_in_the_batch_size(net, x):
    count = x.size(0)
    return net.lin(x) / (count if net.is_scaled else 9)


@like_one_device(calls=3, before=setting("drop.p", 0.5), drop=nn.Dropout(0.0))
def test_dropout_on_the_weights_that_starts_later(net, x):
    return F.linear(x, net.drop(net.lin.weight))


@like_one_device(calls=3, before=setting("act", nn.Softmax(0)), act=nn.Softmax(1))
def test_a_layer_that_is_replaced(net, x):
    return net.act(net.lin(x))


@like_one_device(calls=4, before=lambda net, call: net.train(call % 2 == 1), code=torch.zeros(5))
def test_training_and_evaluation_in_turn(net, x):
    if net.training:
        net.code += net.lin(x).detach().mean(0)
    return net.lin(x) + net.code


@like_one_device(args=lambda call: (randn(8, 3) + 9 * (call == 2) * (torch.arange(8) == 7)[:, None].to(HOME),), calls=4)
def test_a_branch_that_the_last_row_takes_later(net, x):
    return net.lin(x / x.abs().max() if (x > 6).any() else x)


@like_one_device(args=lambda call: (randn(8, 3), torch.tensor(call)), calls=4)
def test_a_branch_on_a_number_in_a_tensor(net, x, step):
    return net.lin(x.roll(1, 0) if step >= 2 else x)


def hook_later(net, call):
    if call == 2:
        net.lin.register_forward_hook(lambda layer, args, output: output - output.mean(0))


@like_one_device(calls=3, before=hook_later)
def test_a_hook_that_is_added_later(net, x):
    return net.lin(x)


def test_a_hook_on_all_modules_that_is_added_later():
    handles = []

    def centre(layer, args, output):
        return output - output.mean(0) if type(layer) is nn.Linear else None

    def before(net, call):
        while handles:
            handles.pop().remove()
        if call == 2:
            handles.append(nn.modules.module.register_module_forward_hook(centre))

    try:
        compare(lambda: build(lambda net, x: net.lin(x)), rows(8, 3), 3, before)
    finally:
        before(None, 0)


# Each place in which a flag may be kept: how to set it, and how forward reads it.
MIXES = False
VARIABLE = contextvars.ContextVar("mixes")
PLACES = {
    "a global": (lambda net, on: globals().update(MIXES=on), lambda net: MIXES),
    "an array": (lambda net, on: net.array.fill(on), lambda net: net.array[0]),
    "a set": (lambda net, on: net.names.update(["mixes"] * on), lambda net: "mixes" in net.names),
    "a buffer's shape": (lambda net, on: setattr(net, "bank", net.bank.new_ones(int(on))), lambda net: len(net.bank)),
    "an attribute that is found by its name": (
        lambda net, on: setattr(net.config.train, "mixes", on),
        lambda net: getattr(net.config, net.phase).mixes,
    ),
    "the environment": (lambda net, on: os.environ.update(MIXES="1" * on), lambda net: os.environ["MIXES"]),
    "a context variable": (lambda net, on: VARIABLE.set(on), lambda net: VARIABLE.get()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_flag_in(place, monkeypatch):
    monkeypatch.setenv("MIXES", "")
    write, read = PLACES[place]
    state = {"array": np.zeros(1), "names": set(), "bank": table(0), "config": Box(train=Box()), "phase": "train"}

    def forward(net, x):
        return net.lin(x.flip(0) if read(net) else x)

    compare(lambda: build(forward, **state), rows(8, 3), 3, lambda net, call: write(net, call == 2))


def test_a_method_that_is_replaced_on_its_class():
    def make():
        class Layer(nn.Module):
            def forward(self, h):
                return h

        return build(lambda net, x: net.layer(net.lin(x)), layer=Layer())

    def before(net, call):
        if call == 2:
            type(net.layer).forward = lambda self, h: h.flip(0)

    compare(make, rows(8, 3), 3, before)


def unfreeze(net, call):
    net.lin.requires_grad_(call == 2)


@like_one_device(calls=3, before=unfreeze, head=nn.Linear(5, 2))
def test_a_hook_on_a_layer_that_is_unfrozen_later(net, x):
    if (h := net.lin(x)).requires_grad:
        h.register_hook(lambda grad: grad / grad.norm())
    return net.head(h)


@like_one_device(calls=3, before=unfreeze, head=nn.Linear(5, 2))
def test_a_function_on_a_layer_that_is_unfrozen_later(net, x):
    return net.head(InBackward.apply(net.lin(x), lambda grad: grad / grad.norm()))


# Sizes


@like_one_device(False, lambda call: (randn((12, 12, 6)[call], 8, 3),), 3, gru=nn.GRU(3, 5))
def test_a_language_models_short_last_batch(net, x):
    return net.gru(x)[0].reshape(-1, 5).log_softmax(1)


@like_one_device(calls=3, before=setting("samples", 10), samples=5)
def test_a_number_of_samples_that_changes(net, x):
    return net.lin(x).repeat(net.samples, 1)


@like_one_device(args=lambda call: (randn(8, (6, 6, 1)[call], 3),), calls=3)
def test_a_squeeze_that_later_drops_the_time(net, x):
    return net.lin(x).transpose(0, 1).squeeze()


@like_one_device(calls=3, before=setting("skipped", 1), skipped=0)
def test_rows_that_are_skipped_later(net, x):
    return net.lin(x)[net.skipped :]


@like_one_device(calls=3, before=setting("gain", 0.5), gain=0.0)
def test_the_batch_size_times_a_number_that_starts_at_zero(net, x):
    return net.lin(x) * (1 + len(x) * net.gain)


@like_one_device(calls=3, before=setting("limit", 6), limit=100)
def test_a_limit_on_the_batch_size_that_is_lowered(net, x):
    return net.lin(x).sin() if len(x) > net.limit else net.lin(x)
