"""A sharded output that is kept on a module serves as a plain tensor would."""

import copy

import pytest
import torch
from torch import nn

from tests.oracle import Function, wrap
from tests.sharded.making import randn, shard, weighted_sum


def holding(values):
    parameter = nn.Parameter(randn(1, grad=False))
    parameter.data = values
    return parameter


WAYS = {
    "buffer": lambda module, bank: module.register_buffer("bank", bank.detach()),
    "buffer with a graph": lambda module, bank: module.register_buffer("bank", bank),
    "part of an output": lambda module, bank: module.register_buffer("bank", bank.detach()[2:].mT.mT),
    "parameter": lambda module, bank: setattr(module, "bank", nn.Parameter(bank.detach())),
    "a parameter's data": lambda module, bank: setattr(module, "bank", holding(bank)),
    "attribute": lambda module, bank: setattr(module, "bank", bank),
}


@pytest.mark.parametrize("keep", WAYS.values(), ids=WAYS)
def test_an_output_as_state(keep):
    source, x, outcomes = randn(8, 4), randn(7, 4), []
    for make, prepare in ((torch.clone, lambda module: module), (shard, wrap)):
        module = Function(lambda self, x: x @ self.bank.T)
        keep(module, make(source))
        model = prepare(module)
        model(x)
        module.bank.data.mul_(2)
        output = model(x)
        leaves = [x, source, *module.parameters()]
        grads = torch.autograd.grad(weighted_sum(output), leaves, allow_unused=True)
        saved = copy.deepcopy(module.state_dict())
        assert all(type(tensor) is torch.Tensor for tensor in saved.values())
        outcomes.append((output, grads, saved))
    torch.testing.assert_close(outcomes[1], outcomes[0])
