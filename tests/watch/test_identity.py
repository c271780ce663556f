"""A replica is another object than the user's module, which other objects may know."""

import weakref

import pytest
from torch import nn

from tests.oracle import HOME
from tests.watch.trials import Box, build, compare, like_one_device, rows


class Schedule:
    def __init__(self, net):
        self.net = net

    def rate(self):
        return 1 / (1 + self.net.step)

    def advance(self):
        self.net.step += 1


def scheduled(net):
    net.schedule = Schedule(net)


@like_one_device("self.schedule.net would not show", calls=3, setup=scheduled, step=0)
def test_a_helper_reads_what_forward_has_set(net, x):
    net.step += 1
    return net.lin(x) * net.schedule.rate()


@like_one_device("through another object", calls=3, setup=scheduled, step=0)
def test_forward_reads_what_a_helper_has_set(net, x):
    net.schedule.advance()
    return net.lin(x) * net.step


@like_one_device(False, calls=3, setup=scheduled, step=2)
def test_a_helper_that_only_reads_keeps_replicas(net, x):
    return net.lin(x) * net.schedule.rate()


@like_one_device(False, calls=3, setup=scheduled, step=0)
def test_a_counter_beside_a_helper_that_is_not_used_keeps_replicas(net, x):
    net.step += 1
    return net.lin(x) * net.step * bool(net.schedule.net)


@pytest.mark.parametrize("table", [weakref.WeakKeyDictionary, weakref.WeakSet])
def test_a_weak_table_of_layers(table):
    known = Box(layers=table())

    def make():
        net = build(lambda net, x: net.lin(x) * (1 + (net.lin in known.layers)))
        known.layers.update({net.lin: None})
        return net

    (reason,) = compare(make, rows(8, 3)).ran_once
    assert "knows submodules or weights" in reason


@pytest.mark.parametrize("uses_it", [False, True])
def test_a_slot(uses_it):
    class Slotted(nn.Linear):
        __slots__ = ("turns",)

    class Counting(Slotted):
        def forward(self, x):
            self.turns = getattr(self, "turns", 0) + 1
            return super().forward(x) * self.turns

    def make():
        layer = (Counting if uses_it else Slotted)(3, 5).double().to(HOME)
        layer.load_state_dict(build(None).lin.state_dict())
        return layer

    assert bool(compare(make, rows(8, 3), 3).ran_once) == uses_it


@like_one_device("sets an attribute of a weight", calls=3, setup=lambda net: setattr(net.lin.weight, "uses", 0))
def test_a_counter_on_a_weight(net, x):
    net.lin.weight.uses += 1
    return net.lin(x) * net.lin.weight.uses
