import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.wrapper.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_one_loss_over_all_rows(count, outputs):
    module = Function(lambda self, x, shift: self.net(x.mul_(2) + shift), net=mlp())
    model, bare = pair(module, count, micro_batch=2, outputs=outputs)
    x, shift, results = randn(11, 4).requires_grad_(), randn(1, 4).requires_grad_(), []
    for net in (model, bare):
        output = net(x * 1, shift)
        results.append(torch.autograd.grad((output @ output.T).logsumexp(1).sum(), [x, shift, *net.parameters()]))
    assert_close(*results, **EXACT)


@pytest.mark.parametrize("where", ["device", "cpu", "python", "numpy"])
def test_random_numbers_replay(where):
    def forward(self, x):
        if where in ("python", "numpy"):
            return self.net(x).tanh() * (random if where == "python" else np.random).random()
        return self.net(x).tanh() * torch.rand(x.shape, device=x.device if where == "device" else "cpu").to(x)

    model, x = wrap(Function(forward, net=linear()), micro_batch=2), randn(15, 4)
    output = model(x)
    state = torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)
    hidden = model.module.net(x).tanh()
    expected = torch.autograd.grad((hidden * (output / hidden).detach()).sum(), model.module.net.weight)
    assert_close(model.module.net.weight.grad, expected[0], **EXACT)


def test_statistics_move_once_for_each_micro_batch():
    module = nn.Sequential(nn.utils.parametrizations.spectral_norm(linear()), *mlp(norm=True))
    model, bare = pair(module, 1, micro_batch=3)
    x = randn(9, 4)
    output = model(x)
    model.eval()  # the recomputation must not notice
    output.sin().sum().backward()
    torch.cat([bare(part) for part in x.split(3)]).sin().sum().backward()
    assert module[2].num_batches_tracked == 3
    assert_close(module.state_dict(), bare.state_dict(), **EXACT)
    assert_close(grads(model), grads(bare), **EXACT)


def test_autocast_holds_in_the_recomputation():
    model, bare = pair(mlp().float(), 2, micro_batch=2)
    x = randn(8, 4).float().requires_grad_()
    with torch.autocast(HOME.type, torch.bfloat16):
        outputs = model(x), bare(x)
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def test_inference_and_a_step_that_comes_too_early():
    model, bare = pair(mlp(), micro_batch=1)
    with torch.inference_mode():
        assert_same_step(model, bare, randn(9, 4))
    loss = model(randn(8, 4)).sum()
    with torch.no_grad():
        model.module[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
