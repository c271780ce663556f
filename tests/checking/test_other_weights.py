"""`check` leaves the gradients of weights that are no part of the module as they were."""

import torch

import dpfast
from tests.oracle import Function, linear, randn, wrap


def test_layers_in_a_list_among_the_arguments_and_in_a_closure():
    torch.manual_seed(0)
    listed, given, enclosed = linear(), linear(), linear()
    network = Function(lambda net, x, layer: enclosed(layer(net.layers[0](net.own(x)))), own=linear(), layers=[listed])
    gradient = given.weight.grad = torch.ones_like(given.weight)
    assert dpfast.check(wrap(network), randn(8, 4), given).ok
    assert listed.weight.grad is None
    assert enclosed.weight.grad is None
    assert given.weight.grad is gradient
    assert gradient.eq(1).all()
