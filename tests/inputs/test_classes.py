"""The lanes see an argument's class: that of a tensor, and that of a container with a finalizer."""

import dataclasses
import gc

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.testing import assert_close

import dpfast
from tests.oracle import EXACT, HOME, Function, grads, linear, loss_of, pair, randn, why_once, wrap

WAYS = [{}, {"outputs": "sharded"}, {"micro_batch": 1}, {"whole_batch": True}]


class Label(Tensor):
    """Every op hands the class on."""


class Logarithm(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return func(plain(args[0]).exp(), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)


class Scaled(Tensor):
    def values_(self):
        return plain(self) * self._scale


class Touchy(Tensor):
    """It has no ops but forward's, as a class that keeps notes on each row may not."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.cat, Tensor.reshape, Tensor.split, Tensor.__getitem__) or "dpfast" in str(func):
            raise ValueError(f"Touchy has no {func}")
        return super().__torch_function__(func, types, args, kwargs)


def plain(tensor):
    return tensor.as_subclass(Tensor)


def of_class(cls, **attributes):
    x = randn(8, 4).as_subclass(cls)
    vars(x).update(attributes)
    return x


CASES = {
    "a test of the class": (
        lambda net, x: net.lin(x * 2 if isinstance(x, Label) else x),
        lambda call: of_class(Label if call % 4 else Tensor),
    ),
    "a test of a result's class": (lambda net, x: net.lin(x) * (1 + (type(-x) is Label)), lambda _: of_class(Label)),
    "an op of its own": (lambda net, x: net.lin(x), lambda call: of_class(Label if call % 4 == 3 else Logarithm)),
    "a method": (lambda net, x: net.lin(x.values_()), lambda call: of_class(Scaled, _scale=1.0 + call)),
    "few ops": (lambda net, x: net.lin(x), lambda _: of_class(Touchy)),
}


def compare(forward, make, **options):
    model, bare = pair(Function(forward, lin=linear()), **options)
    for call in range(6):
        x, seen = make(call), []
        for module in (model, bare):
            module.zero_grad()
            y = plain(module(x))
            loss_of(y).backward()
            seen.append([y, grads(module)])
        assert_close(*seen, **EXACT)
    return model


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_tensors_class_acts_as_on_one_device(case, options):
    assert bool(why_once(compare(*CASES[case], **options))) == ("whole_batch" in options)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["a test of the class", "an op of its own", "few ops"])
def test_with_graphs(case):
    assert compare(*CASES[case], graphs=True).report().replayed


@pytest.mark.cuda
def test_the_lanes_still_follow():
    lack = dpfast.follow.binary.lack(wait=True)
    assert compare(*CASES["few ops"]).report().followed or lack


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("cls", [Label, type("Slotted", (Tensor,), {"__slots__": ("note",)})])
def test_a_batch_on_the_host(cls, count):
    model = wrap(Function(lambda _, x: x * (1 + isinstance(x, cls))), count)
    assert_close(plain(model(torch.ones(8, 4).as_subclass(cls))), torch.full((8, 4), 2.0, device=HOME))


def test_legacy_drops_the_class():
    model, x = wrap(Function(lambda _, x: x * (1 + isinstance(x, Label))), legacy=True), of_class(Label)
    assert_close(model(x), plain(x))


def test_a_mask_is_flipped_with_its_image():
    v2, kinds = (pytest.importorskip(f"torchvision.{name}") for name in ("transforms.v2", "tv_tensors"))
    model, image, mask = wrap(v2.RandomHorizontalFlip(1.0)), randn(8, 3, 2, 4), randn(8, 1, 2, 4)
    for _ in range(4):
        flipped = model(kinds.Image(image), kinds.Mask(mask))
        assert_close(list(map(plain, flipped)), [image.flip(3), mask.flip(3)])
    assert not why_once(model)


def test_features_get_the_gradient_of_logits():
    seen, x = [], of_class(Label)
    for module in pair(Function(lambda net, x: (hidden := net.lin(x), hidden.sin()), lin=linear())):
        features, logits = module(x)
        seen += map(plain, torch.autograd.grad(logits.sum(), features))
    assert_close(*seen, **EXACT)


def test_a_change_in_place_reaches_the_caller():
    model, x = wrap(Function(lambda _, x: x.unsqueeze_(1) * 2)), of_class(Label)
    assert_close(plain(model(x)), plain(x) * 2)
    assert x.shape == (8, 1, 4)


def test_the_report_says_that_running_once_does_not_spread_it():
    model = compare(lambda net, x: net.lin(x - x.mean(0)), lambda _: of_class(Label))
    assert [own for own in model.report().findings if "args[0] is a Label, so a call that runs once" in own]


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("is_mapping", [False, True])
def test_only_the_callers_own_container_is_finalized(is_mapping, options):
    freed = []

    class Owner:
        def __del__(self):
            freed.append(id(self))

    @dataclasses.dataclass
    class Record(Owner):
        x: Tensor

    x = randn(8, 4)
    batch = type("Table", (Owner, dict), {})(x=x) if is_mapping else Record(x)
    model, key = wrap(Function(lambda _, batch: (batch["x"] if is_mapping else batch.x) * 2), **options), id(batch)
    assert_close(model(batch), x * 2)
    gc.collect()
    assert not freed
    del batch, model
    gc.collect()
    assert freed == [key]
