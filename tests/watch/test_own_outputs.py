"""Outputs that are more than their values."""

import pytest
import torch
from torch.testing import assert_close

from tests.oracle import EXACT, randn, why_once, wrap
from tests.watch.trials import build


@pytest.mark.parametrize("rows", [1, 8])
def test_a_leaf_by_which_the_caller_differentiates(rows):
    def forward(net, x):
        points = x.clone().requires_grad_()
        return net.lin(points).sin(), points

    net, x, results = build(forward), randn(rows, 3), []
    for model in (net, wrapped := wrap(net)):
        y, points = model(x)
        (slope,) = torch.autograd.grad(y.sum(), points, create_graph=True)
        slope.square().sum().backward()
        results.append([slope.cpu(), points.grad])
    assert_close(*results, **EXACT)
    assert "is a leaf" in why_once(wrapped)


def test_an_attribute_of_an_output():
    def forward(net, x):
        y = net.lin(x)
        y.unit = "metres"
        return y

    net, x = build(forward), randn(8, 3)
    y = (model := wrap(net))(x)
    assert_close(y.cpu(), net(x).cpu(), **EXACT)
    assert y.unit == "metres"
    assert "has attributes" in why_once(model)
