"""What ordinary models keep: their replicas, the form of their losses, and a cost that does not grow."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast.watch import guard
from tests.oracle import EXACT, Function, randn, wrap
from tests.watch.trials import build, compare, labelled


def test_pytorchs_tutorial_prints_each_shards_shape(capsys):
    def forward(net, x):
        output = net.lin(x)
        print("\tIn Model: input size", x.size(), "output size", output.size())
        return output

    model = wrap(build(forward))
    for count, shards in ((30, [8, 8, 8, 6]), (30, [8, 8, 8, 6]), (10, [3, 3, 3, 1])):
        model(randn(count, 3))
        lines = [f"In Model: input size torch.Size([{n}, 3]) output size torch.Size([{n}, 5])" for n in shards]
        printed = capsys.readouterr().out
        assert {line.strip() for line in printed.splitlines() if line.count("In Model") == 1} <= set(lines)
        assert printed.count("In Model") == 4  # threads may mix their lines
        assert all(printed.count(f"Size([{n}, 3])") == shards.count(n) for n in shards)


@pytest.mark.parametrize("mixes", [False, True])
def test_the_losses_sum_over_the_number_of_gpus_keeps_its_value(mixes):
    def forward(net, x, labels):
        return F.cross_entropy(net.lin(x - x.mean(0) if mixes else x), labels)

    def reduce(losses):
        assert losses.shape == (4,)
        return losses.sum() / 4

    assert bool(compare(lambda: build(forward), labelled, reduce=reduce).ran_once) == mixes


@pytest.fixture
def watches(monkeypatch):
    made, real = [], guard.Watch
    monkeypatch.setattr(guard, "Watch", lambda *given: made.append(1) or real(*given))
    return made


def test_variable_lengths_are_not_watched_for_ever(watches):
    def forward(net, x):
        h = net.lin(x) + torch.arange(x.size(1), device=x.device)[:, None]
        return sum(h[:, step] for step in range(x.size(1))) / x.size(1)

    assert not compare(lambda: build(forward), lambda call: (randn(8, 6 + call, 3),), calls=8).ran_once
    assert len(watches) == 1


def test_a_number_that_changes_at_each_step_is_not_watched_for_ever(watches):
    def forward(net, x, step):
        return net.lin(x) / net.temperature + step

    def cool(net, call):
        net.temperature = 0.9**call

    assert not compare(lambda: build(forward), lambda call: (randn(8, 3), 10 + call), calls=8, before=cool).ran_once
    assert len(watches) == 1


def test_a_model_that_sets_itself_up_from_the_batch_goes_back_to_replicas():
    def forward(net, x):
        if net.scale is None:
            net.scale = x.std().item()
        return net.lin(x / net.scale)

    assert sum(compare(lambda: build(forward, scale=None), lambda _: (randn(8, 3),), calls=5).ran_once.values()) <= 2


def work_of(model):
    """The functions that a steady call runs in the caller's thread."""
    x, count = randn(8, 1).cpu(), 0

    def tally(frame, event, arg):
        nonlocal count
        count += event.endswith("call")

    for _ in range(2):
        model(x)
    sys.setprofile(tally)
    try:
        output = model(x)
    finally:
        sys.setprofile(None)
    assert_close(output, x, **EXACT)
    return count


class Observer(nn.Identity):
    pass


def test_the_work_for_whole_batch_grows_as_the_parts_do():
    def work(count):
        net = nn.Sequential(*(nn.Sequential(Observer(), nn.Identity()) for _ in range(count)))
        return work_of(dpfast.FastDataParallel(net, ["cpu"] * 2, whole_batch=[Observer]))

    assert work(200) <= 10 * work(20)


class Peers(list):
    """Each member that is read costs a call, also in a loop in C."""

    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("cls", [list, Peers])
def test_the_work_for_a_list_that_all_modules_share_grows_as_they_do(cls):
    def work(count):
        layers = nn.ModuleList(nn.Identity() for _ in range(count))
        peers = cls(layers)
        for layer in layers:
            layer.peers = peers
        return work_of(dpfast.FastDataParallel(Function(lambda net, x: net.layers[0](x), layers=layers), ["cpu"] * 2))

    assert work(200) <= 10 * work(20)
