"""A member that forward assigns reaches the user's module, whichever of the module's tables it is in."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, pair, randn
from tests.watch.trials import build, like_one_device


@like_one_device(once=False, calls=4)
def test_a_first_buffer(net, x):
    net.register_buffer("calls", getattr(net, "calls", x.new_zeros(2)) + 1)
    return net.lin(x)


def forget_weight(net, call):
    net.lin._parameters.pop("weight", None)


@like_one_device(once=False, calls=4, before=forget_weight, raw=nn.Parameter(torch.ones(5, 3)))
def test_a_weight_that_is_put_into_the_table(net, x):
    net.lin._parameters["weight"] = net.raw.detach() * 2
    return net.lin(x)


@like_one_device(calls=3, other=nn.Linear(3, 5), current=nn.Identity())
def test_a_child_that_is_replaced_by_another(net, x):
    net.current = net.other if net.current is net.lin else net.lin
    return net.current(x)


def test_an_error_that_carries_a_result_has_the_whole_batchs():
    class Enough(Exception):
        pass

    def forward(net, x):
        raise Enough(net.lin(x))

    x, found = randn(8, 3), []
    for module in pair(build(forward)) * 2:
        with pytest.raises(Enough) as caught:
            module(x)
        found.append(caught.value.args[0] + 0)
    assert_close(found[::2], found[1::2], **EXACT)
