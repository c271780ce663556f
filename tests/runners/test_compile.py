import copy
import ctypes

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import dpfast
from tests.oracle import HOME, Function, assert_same_step, mlp, randn, wrap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x).sin()


@pytest.mark.parametrize("how", ["inside", "outside", "in place", "child", "method", "sequential"])
def test_every_lane_runs_compiled_and_nothing_recompiles(how):
    torch._dynamo.reset()
    compiles, runs = ctypes.c_int(), ctypes.c_int()  # a list would keep only the first lane's entries

    def backend(graph, inputs):
        compiles.value += 1
        compiled = aot_eager(graph, inputs)
        return lambda *args: setattr(runs, "value", runs.value + 1) or compiled(*args)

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
    watched = 2 if how == "outside" else 1  # steps in which the first lane may run under the watch, uncompiled
    for step in range(watched + 2):
        before, runs.value = compiles.value, 0
        x, outputs = randn(2 * count, 4), []
        for net in (model, bare):
            net.zero_grad()
            outputs.append(net(x))
            outputs[-1].square().sum().backward()
            torch.optim.SGD(net.parameters(), lr=0.01).step()
        torch.testing.assert_close(*outputs)
        with torch.no_grad():
            torch.testing.assert_close(model(x), bare(x))
        assert runs.value == 2 * count if step >= watched else runs.value >= 2 * (count - 1)
        assert step < 2 * watched - 1 or compiles.value == before


def test_a_compiled_function_that_calls_the_wrapper():
    torch._dynamo.reset()
    model, bare = wrap(Net(), 2, outputs="sharded"), Net()
    bare.load_state_dict(model.module.state_dict())
    outer = nn.Sequential(nn.Tanh(), model, nn.Tanh())
    x = randn(6, 4)
    torch.testing.assert_close(torch.compile(outer, backend="aot_eager")(x), bare(x.tanh()).tanh())
    assert_same_step(model, bare, x)


def test_a_compiled_module_that_mixes_rows_does_without_the_compiler_and_says_so():
    torch._dynamo.reset()
    bare = Function(lambda self, x: self.net(x - x.mean(0)), net=mlp())
    model = wrap(torch.compile(copy.deepcopy(bare), backend="aot_eager"), 2)
    for x in randn(2, 6, 4):
        torch.testing.assert_close(model(x), bare(x))
    assert "did without torch.compile" in repr(model.report())


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}])
def test_shards_on_one_gpu_keep_their_outputs_under_the_compilers_cuda_graphs(options):
    """The backend has the graphs of mode="reduce-overhead", and needs no Inductor kernel."""
    torch._dynamo.reset()
    bare = Net()
    model = dpfast.FastDataParallel(torch.compile(bare, backend="cudagraphs"), [HOME, HOME], **options)
    with torch.no_grad():
        for x in randn(3, 8, 4):
            torch.testing.assert_close(model(x), bare(x))
    torch._dynamo.reset()
