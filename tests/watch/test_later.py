"""A number that changes in a later call, with no change to the torch functions that forward calls."""

import torch
import torch.nn.functional as F

from tests.oracle import randn
from tests.watch.trials import like_one_device, switched


@like_one_device("a fixed number of rows", switched(None, 3), 3)
def test_the_end_of_a_slice(net, x, end):
    return net.lin(x)[:end]


@like_one_device("mixes rows", switched(1, 3), 3)
def test_the_step_of_a_slice(net, x, step):
    return net.lin(x)[::step, :2]


@like_one_device("batch size", switched(1, -2), 3)
def test_the_length_of_a_shape(net, x, start):
    return F.layer_norm(x * net.lin.bias[0], x.shape[start:])


@like_one_device("a branch depends", lambda call: (randn(8, 20 if call < 2 else 5, 3),), 3)
def test_a_length_that_is_compared_with_the_batch_size(net, x):
    return net.lin(x) * (2 if x.shape[0] > x.shape[1] else 1)


@like_one_device(False, lambda call: (randn(8, 3), 1 + call // 2), 6, **{name: torch.zeros(5) for name in "abc"})
def test_a_write_that_moves_on_to_another_buffer(net, x, turn):
    getattr(net, "abc"[turn % 3]).add_(1)
    return net.lin(x) + net.a + net.b + net.c
