"""`is_grads_batched=True` sends backward gradients that have no address, on each way that a call can take."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dpfast import _torch
from tests.oracle import EXACT, randn, wrap
from tests.watch.trials import build, offers

FORWARDS = {
    "on replicas": lambda net, x: net.head(net.lin(x).tanh()),
    "once": lambda net, x: net.head(((h := net.lin(x)) - h.mean(0)).tanh()).softmax(1),
}
LOSSES = [lambda y: y, lambda y: y.sin().sum(1), lambda y: F.mse_loss(y, y.detach().exp()), lambda y: y.sum(0)]


def slopes(model, x, loss, **options):
    output = loss(model(x := x.clone().requires_grad_()))
    torch.manual_seed(0)
    inputs = [x, *model.parameters()]
    return torch.autograd.grad(output, inputs, randn(3, *output.shape), is_grads_batched=True, **options)


@pytest.mark.parametrize("options", [{}, {"outputs": "sharded"}, {"peer_access": False, "balance": [3, 1, 2, 1]}])
@pytest.mark.parametrize("way", FORWARDS)
def test_batched_gradients_are_one_devices(way, options):
    net, bare = (build(FORWARDS[way], head=nn.Linear(5, 2)) for _ in range(2))
    model = wrap(net, **options)
    for loss in LOSSES:  # the later calls have followers
        x = randn(8, 3)
        found = slopes(model, x, loss)
        assert_close(found, slopes(bare, x, loss), **EXACT)
        assert {type(own) for own in found} == {torch.Tensor}
    assert bool(model.report().ran_once) == (way == "once")


@pytest.mark.parametrize("way", FORWARDS)
def test_a_vectorized_jacobian_and_hessian(way):
    net, bare = (build(FORWARDS[way], head=nn.Linear(5, 2)) for _ in range(2))
    x, results = randn(4, 3), []
    with offers():
        for model in (wrap(net), bare):
            jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
            hessian = torch.autograd.functional.hessian(lambda x, model=model: model(x).sin().sum(), x, vectorize=True)
            results.append((jacobian, hessian))
    assert_close(*results, **EXACT)


def test_a_weight_whose_gradient_travels_as_it_is():
    net, bare = (build(FORWARDS["on replicas"], head=nn.Linear(5, 1 << 18, bias=False)) for _ in range(2))
    x = randn(4, 3)
    assert_close(*(slopes(own, x, lambda y: y.mean(1)) for own in (wrap(net, 2), bare)), **EXACT)


def test_canary_is_batched():
    seen, x = [], torch.ones(2, requires_grad=True)
    (y := x * 2).register_hook(lambda grad: seen.append(_torch.is_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [True, False]
