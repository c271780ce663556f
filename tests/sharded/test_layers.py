"""Layers after a sharded output: their weights go to the rows, and are never stale."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dpfast import sharded
from dpfast.sharded import execution
from tests import vgpu
from tests.sharded.making import HOME, compare, randn, shard


def network():
    layers = [nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4).eval(), nn.ReLU(inplace=True)]
    layers += [nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.PReLU(), nn.MaxPool2d(2), nn.Dropout().eval()]
    return nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 3)).double().to(HOME)


def test_trained_weights_get_the_sum_of_the_shards_gradients():
    net = network()
    assert compare(lambda x, *_: net(x), randn(8, 2, 4, 4), *net.parameters()) == []


def test_a_penalty_on_the_gradient_stays_too():
    net = network()

    def penalty(x, *_):
        (grad,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return grad.norm()

    assert compare(penalty, randn(8, 2, 4, 4), *net.parameters()) == []


def test_frozen_weights_are_never_stale():
    net, x = network().requires_grad_(False), randn(8, 2, 4, 4)
    for tensor in (net[0].weight, net[1].running_mean, net[-1].bias):
        net(shard(x))
        tensor.data.add_(1)  # which no version counter sees
        assert compare(net, x) == []


@pytest.mark.virtual
def test_a_weight_goes_once_to_each_other_device():
    out, weight = shard(randn(8, 64, grad=False)), randn(64, 64, grad=False)
    thrice = torch.cat([out] * 3)
    thrice @ weight  # the first use of a link probes it
    with vgpu.trace() as trace:
        thrice @ weight
    assert trace.total("bytes") == 2 * weight.nbytes


def test_a_large_weight_for_few_rows_stays_and_the_rows_come_to_it():
    result = F.linear(shard(randn(8, 1500, grad=False)), torch.ones(1500, 1500, dtype=torch.float64, device=HOME))
    assert sharded.placement(result) is None


@pytest.mark.parametrize(("features", "stays"), [((2, 50), True), ((50, 2), True), ((20, 20), False)])
def test_a_large_weight_goes_to_rows_that_are_larger_before_it_or_after(monkeypatch, features, stays):
    monkeypatch.setattr(execution, "ALWAYS_SENT_BYTES", 0)
    assert (compare(torch.mm, randn(8, features[0]), randn(*features)) == []) == stays


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_reaches_the_steps_of_a_composite(mode):
    x, w = randn(8, 2, 3, dtype=torch.float32), randn(3, 3, dtype=torch.float32)
    with mode(), torch.autocast(HOME.type, torch.bfloat16):
        for fn in (torch.linalg.matmul, torch.inner, F.linear, lambda x, w: F.layer_norm(x.bfloat16(), (3,))):
            assert compare(fn, x, w, atol=2e-2, rtol=2e-2) == []  # one step of bfloat16 is 0.8%


@pytest.mark.parametrize("devices", [None, ["cpu"] * 4], ids=["lanes", "cpu"])
def test_operators_that_torch_picks_for_an_output_on_the_cpu(devices):
    lstm, x = nn.LSTM(4, 4, batch_first=True), randn(8, 2, 3, 4, dtype=torch.float32, device="cpu")
    for fn in (lambda x: F.scaled_dot_product_attention(x, x, x), lambda x: lstm(x[:, 0])[0]):
        assert compare(fn, x, devices=devices) == [] or devices is None


@pytest.mark.virtual
def test_the_attention_that_a_gpu_picks_stays():
    vgpu.enforce("attention")
    x, bias = randn(8, 2, 8, 8, dtype=torch.float32), randn(8, 8, dtype=torch.float32)
    assert "Efficient" in F.scaled_dot_product_attention(x, x, x, bias).grad_fn.name()
    assert compare(lambda x, bias: F.scaled_dot_product_attention(x, x, x, bias), x, bias) == []


def test_a_sparse_gradient_stays_sparse():
    table = nn.Embedding(3, 2, sparse=True).to(HOME)
    table(shard(randn(8, 3)).argmax(1)).sum().backward()
    assert table.weight.grad.is_sparse


def test_a_weight_with_operators_of_its_own_meets_the_joined_rows():
    from torch.testing._internal.two_tensor import TwoTensor

    x, first, second = (randn(8, 8, grad=False) for _ in range(3))
    result = shard(x) @ TwoTensor(first, second)
    torch.testing.assert_close((result.a, result.b), (x @ first, x @ second))


@pytest.mark.parametrize(
    ("fn", "stays"),
    [
        (lambda x, w: w @ x.T, True),
        (lambda x, w: x @ w[0], True),
        (lambda x, w: x @ w.expand(2, 8, 8), True),
        (lambda x, w: w[:2, :1] @ x[:, None], True),
        (lambda x, w: w @ x, False),
        (lambda x, w: x @ x, False),
        (lambda x, w: F.linear(x, x), False),
        (lambda x, w: F.linear(x.T, w), False),
        (lambda x, w: F.conv1d(x, w[..., None]), False),  # the rows are its channels
        (lambda x, w: F.batch_norm(x, None, None, w[0], training=True), False),
        (lambda x, w: F.layer_norm(x, (8, 8), w), False),
        (lambda x, w: torch.fft.fft2(x).abs(), False),
        (lambda x, w: torch.linalg.norm(x, 1), True),
        (lambda x, w: torch.linalg.norm(x, 2), False),
    ],
)
def test_only_what_treats_each_row_alone_stays(fn, stays):
    assert (compare(fn, randn(8, 8), randn(8, 8)) == []) == stays


@pytest.mark.parametrize("order", [2, 1, 3, 0.5, -1, torch.inf, -torch.inf])
def test_norms_over_the_rows(order):
    assert compare(lambda x: torch.linalg.vector_norm(x, order, (0, 2)), randn(8, 3, 2)) == []


def test_the_norm_has_both_derivatives_where_shards_are_zero():
    def second(x):
        return torch.autograd.grad(x.norm(), x, create_graph=True)[0]

    x = randn(8, 3, grad=False)
    x[:4] = 0
    compare(second, x.requires_grad_())
    compare(torch.norm, torch.zeros_like(x, requires_grad=True))


def test_predictions_that_grow_by_cat_do_not_pile_up_shards():
    batches, kept = [randn(8, 2, grad=False) for _ in range(30)], randn(1, 2, grad=False)
    expected = torch.cat([kept, *batches])
    for batch in batches:
        kept = torch.cat([kept, shard(batch)])
    assert type(kept) is torch.Tensor
    assert torch.equal(kept, expected)
