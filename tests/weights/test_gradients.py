import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast.weights import buckets
from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap


@pytest.mark.parametrize("options", [{}, {"outputs": "sharded"}, {"micro_batch": 1}, {"peer_access": False}])
def test_autograd_grad_and_a_gradient_penalty(options):
    model, bare = pair(mlp(), **options)
    x, results = randn(7, 4).requires_grad_(), []
    for net in (model, bare):
        first = torch.autograd.grad(net(x).square().sum(), list(net.parameters()), create_graph=True)
        assert all(parameter.grad is None for parameter in net.parameters())
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (slope.norm(dim=1).sub(1).square().mean() + sum(grad.square().sum() for grad in first)).backward()
        results.append((first, slope, grads(net)))
    assert_close(*results, **EXACT)


def test_accumulation_and_a_retained_graph():
    model, bare = pair(mlp())
    x = randn(7, 4)
    for net in (model, bare):
        loss = net(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward(inputs=[next(net.parameters())])
        net(-x).sum().backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_tied_weights_and_a_shared_layer():
    shared = linear()
    module = nn.Sequential(shared, nn.Tanh(), linear(), shared)
    module[2].weight = shared.weight
    assert_same_step(*pair(module), randn(7, 4))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("peer_access", [True, False])
def test_sparse_gradients(tied, peer_access):
    def forward(self, tokens):
        return self.table(tokens) @ self.table.weight.T if tied else self.table(tokens)

    table = nn.Embedding(9, 4, sparse=True).to(HOME, torch.float64)
    model, bare = pair(Function(forward, table=table), peer_access=peer_access)
    tokens = torch.randint(9, (7, 2), device=HOME)
    for net in (model, bare):
        net(tokens).square().sum().backward()
    assert table.weight.grad.is_sparse == bare.table.weight.grad.is_sparse != tied
    assert_close(table.weight.grad.to_dense(), bare.table.weight.grad.to_dense(), **EXACT)


def test_an_unused_head_keeps_no_gradient_and_its_hooks_are_not_called():
    module = Function(lambda self, x: (self.used(x), self.ignored(x)), used=linear(), ignored=linear(), idle=linear())
    model, calls = wrap(module), []
    for name, parameter in module.named_parameters():
        if "weight" in name:
            parameter.register_hook(lambda grad, name=name: calls.append(name) or grad * 2)
    before = module.idle.bias.clone()
    x = randn(8, 4)
    model(x)[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=1, weight_decay=0.5).step()
    assert calls == ["used.weight"]
    assert [name for name, grad in grads(model).items() if grad is not None] == ["used.weight", "used.bias"]
    assert_close(module.used.weight.grad, 2 * x.sum(0).expand(4, 4))
    assert torch.equal(module.idle.bias, before)


def test_lanes_may_use_different_weights():
    module = Function(lambda self, x: torch.stack([self.experts[int(row[0])](row) for row in x]))
    module.experts = nn.ModuleList(linear() for _ in range(4))
    x = randn(8, 4)
    x[:, 0] = torch.tensor([0, 0, 1, 2, 2, 2, 1, 2])
    assert_same_step(*pair(module), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_gradients_are_summed_wide(dtype, backend):
    model = wrap(nn.Linear(1, 1, bias=False).to(HOME, dtype), 8)
    large = 2 / torch.finfo(dtype).eps  # adding 1 to this is lost in `dtype`
    model(torch.tensor([0, 1, 1, 1, 1, 1, 1, large], dtype=dtype)[:, None]).sum().backward()
    assert model.module.weight.grad.item() == large + 6


class Checkpointed(nn.Module):
    def __init__(self, reentrant, width=4):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(linear(width, width) for _ in range(16)), reentrant
        self.block = self.run_block

    def run_block(self, index, x):
        return self.layers[index](x).tanh()

    def forward(self, x):
        for index in range(16):
            x = checkpoint(self.block, index, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside(reentrant):
    model, bare = pair(Checkpointed(reentrant))
    for _ in range(2):
        assert_same_step(model, bare, randn(7, 4).requires_grad_())


@pytest.mark.virtual
def test_reentrant_checkpoints_send_each_gradient_once():
    model = wrap(Checkpointed(True, 32))
    loss = model(randn(4, 32).requires_grad_()).sum()
    with vgpu.trace() as trace:
        loss.backward()
    once = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert once <= trace.total("bytes") < 1.1 * once


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_a_checkpoint_around_the_wrapper_replays_dropout(reentrant, outputs):
    model = wrap(nn.Sequential(linear(), nn.Dropout()), outputs=outputs)
    x, masks = randn(16, 4).requires_grad_(), []
    for _ in range(2):
        model.zero_grad()
        output = checkpoint(lambda x: model(x).square(), x, use_reentrant=reentrant)
        output.sum().backward()
        masks.append(output != 0)
        layer = model.module[0]
        expected = torch.autograd.grad((layer(x) * 2 * masks[-1]).square().sum(), layer.weight)[0]
        assert_close(layer.weight.grad, expected, **EXACT)
    assert not torch.equal(*masks)


@pytest.mark.virtual
def test_gradients_leave_while_backward_is_still_running(monkeypatch):
    """Every lane stops before its first layer's backward, until the later buckets have crossed the last link."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 20)
    side, sent = 512, []

    def wait_for_buckets(_):
        deadline = time.monotonic() + 20
        while trace.update().total("bytes 1>0") < 2 * side * side * 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        sent.append(trace.total("bytes 1>0") // (side * side * 4))

    def forward(self, x):
        hidden = self.net[0](x)
        if dpfast.current_lane().index and watching:
            hidden.register_hook(wait_for_buckets)
        return self.net[1:](hidden)

    model = wrap(
        Function(forward, net=nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(3))).to(HOME)), 2
    )
    for watching in (False, False, True):  # noqa: B007 - sequence numbers grow by thread, so not the first step
        loss = model(torch.randn(2, side)).sum()
        with vgpu.trace() as trace:
            loss.backward()
    assert sent == [2]


@pytest.mark.cuda
def test_grad_scaler_and_clipping():
    model, bare = pair(mlp().float())
    x = randn(8, 4).float()
    for net in (model, bare):
        optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler()
        for factor in (1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(net(x).square().sum() * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert_close(model.module.state_dict(), bare.state_dict())


def test_functional_call_reaches_the_lanes():
    model, bare = pair(mlp())
    x, results = randn(7, 4), []
    for net in (model, bare):
        outer = nn.Sequential(net)  # torch refuses an nn.DataParallel at the top
        fast = {name: parameter * 2 for name, parameter in outer.named_parameters()}
        torch.func.functional_call(outer, fast, (x,)).square().sum().backward()
        results.append(grads(net))
    assert_close(*results, **EXACT)
    with pytest.raises(RuntimeError, match=r"torch.func transforms"):
        torch.func.grad(lambda x: model(x).sum())(x)
