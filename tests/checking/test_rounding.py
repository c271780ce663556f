"""A GPU's rounding depends on the batch size and the thread, and is no fault of the split."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dpfast
from tests.oracle import HOME, Function, grads, pair, wrap

pytestmark = pytest.mark.cuda


def convolutions(norm=lambda: nn.GroupNorm(2, 8), depth=20):
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), norm(), nn.ReLU()) for _ in range(depth))
    return nn.Sequential(*blocks).to(HOME)


def images(rows=4):
    return torch.randn(rows, 8, 12, 12, device=HOME)


def only_float32(self, x):
    assert x.dtype is torch.float32
    return self.net(x)


def settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    names = ["fp32_precision"] if hasattr(cudnn, "conv") else ["allow_tf32"]
    return torch.get_default_dtype(), [
        getattr(own, n) for own in (getattr(cudnn, "conv", cudnn), matmul) for n in names
    ]


SOUND = {
    "plain": lambda self, x: self.net(x),
    "casts": lambda self, x: self.net(self.net[0](x.float()).to(torch.float32)),
    "new tensors": lambda self, x: self.net(F.conv2d(x, torch.eye(8, device=x.device)[..., None, None])),
    "only float32": only_float32,
}


@pytest.mark.parametrize("forward", SOUND.values(), ids=SOUND)
def test_check_passes_a_sound_cnn(forward):
    model, before = wrap(Function(forward, net=convolutions()), 2), settings()
    verdict = dpfast.check(model, images())
    assert verdict.ok, verdict
    assert settings() == before
    assert {p.dtype for p in model.parameters()} == {torch.float32}


@pytest.mark.virtual
def test_rounding_alone_moves_that_cnns_gradients_by_over_a_hundredth():
    (model, bare), x, mix = pair(convolutions(), 2), images(), images()
    torch.autograd.backward([model(x), bare(x)], [mix, mix])
    pairs = zip(grads(model).values(), grads(bare).values(), strict=True)
    assert max((ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs) > 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_finds_that_sync_batchnorm_is_enough(dtype):
    net, x = convolutions(lambda: nn.BatchNorm2d(8), 8).to(dtype), images().to(dtype)
    assert dpfast.check(wrap(net, 2), x).options == {"sync_batchnorm": True}
    assert dpfast.check(wrap(net, 2, sync_batchnorm=True), x).ok


def test_check_sees_a_fault_that_is_smaller_than_the_rounding():
    module = Function(lambda self, x: (y := self.net(x)) - 0.01 * y.mean(0), net=convolutions())
    verdict = dpfast.check(wrap(module, 2, legacy=True), images())
    assert not verdict.ok
    assert "output differs" in str(verdict)
    assert "test_rounding.py:" in str(verdict)


def test_check_fails_an_overflow_that_float64_does_not_have():
    module = Function(lambda self, x: x.sum())
    x = torch.tensor([6e4, 6e4, -6e4, -6e4], dtype=torch.float16, device=HOME)
    assert not dpfast.check(wrap(module, 2, scalars="sum"), x).ok


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_sync_batchnorm_in_16_bits(dtype, layout):
    model, bare = pair(nn.BatchNorm2d(8).to(HOME, dtype), 2, sync_batchnorm=True)
    x, mix, results = images().to(dtype, memory_format=layout), images().to(dtype, memory_format=layout), []
    for module, own in ((model, dtype), (bare.double(), torch.float64)):
        leaf = x.to(own, copy=True).requires_grad_()
        module(leaf).backward(mix.to(own))
        results.append([leaf.grad, *grads(module).values()])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype is dtype
        assert (ours - theirs).norm() < torch.finfo(dtype).eps * theirs.norm()


@pytest.fixture
def _tuning_beside_a_thread(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield


@pytest.mark.usefixtures("_tuning_beside_a_thread")
@pytest.mark.parametrize(
    "noise", [lambda y: F.dropout(y, 0.5), lambda y: y * (1 + random.random() / 50)], ids=["dropout", "slight"]
)
def test_micro_batch_replays_its_draws_although_each_thread_has_plans_of_its_own(noise):
    def forward(self, x):
        return noise(self.net(x)) * self.scale

    scale = nn.Parameter(torch.ones((), device=HOME))
    model = wrap(Function(forward, net=convolutions(), scale=scale), 2, micro_batch=1)
    output = model(images())
    output.sum().backward()
    assert_close(scale.grad, output.sum(), rtol=5e-4, atol=0)
