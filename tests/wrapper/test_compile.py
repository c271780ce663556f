import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from tests.wrapper.oracle import assert_same_step, mlp, randn, wrap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x).sin()


@pytest.mark.parametrize("how", ["inside", "outside", "in place", "child", "method", "sequential"])
def test_every_lane_runs_compiled_and_nothing_recompiles(how):
    torch._dynamo.reset()
    compiles, runs = [], []

    def backend(graph, inputs):
        compiles.append(graph)
        compiled = aot_eager(graph, inputs)
        return lambda *args: runs.append(graph) or compiled(*args)

    count = 8 if how == "inside" else 3
    module = mlp() if how == "sequential" else Net()
    bare = copy.deepcopy(module)
    if how == "in place":
        module.compile(backend=backend)
    elif how == "child":
        module.net = torch.compile(module.net, backend=backend)
    elif how == "method":
        module.forward = torch.compile(module.forward, backend=backend)
    model = wrap(torch.compile(module, backend=backend) if how in ("inside", "sequential") else module, count)
    model = torch.compile(model, backend=backend) if how == "outside" else model
    for step in range(3):
        before = len(compiles)
        runs.clear()
        x, outputs = randn(2 * count, 4), []
        for net in (model, bare):
            net.zero_grad()
            outputs.append(net(x))
            outputs[-1].square().sum().backward()
            torch.optim.SGD(net.parameters(), lr=0.01).step()
        torch.testing.assert_close(*outputs)
        with torch.no_grad():
            torch.testing.assert_close(model(x), bare(x))
        assert len(runs) == 2 * count
        assert step == 0 or len(compiles) == before


def test_a_compiled_function_that_calls_the_wrapper():
    torch._dynamo.reset()
    model, bare = wrap(Net(), 2, outputs="sharded"), Net()
    bare.load_state_dict(model.module.state_dict())
    outer = nn.Sequential(nn.Tanh(), model, nn.Tanh())
    x = randn(6, 4)
    torch.testing.assert_close(torch.compile(outer, backend="aot_eager")(x), bare(x.tanh()).tanh())
    assert_same_step(model, bare, x)
