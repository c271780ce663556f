import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from tests.wrapper.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).sin()


LAYERS = {
    "plain": lambda: nn.BatchNorm2d(3),
    "no affine": lambda: nn.BatchNorm2d(3, affine=False),
    "cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "untracked": lambda: nn.BatchNorm2d(3, track_running_stats=False),
    "subclass": lambda: WithActivation(3),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(3),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shared", [False, True])
def test_shards_of_five_two_and_one_equal_one_device(layer, shared):
    module = nn.Sequential(
        nn.Conv2d(2, 3, 1), LAYERS[layer](), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3)
    )
    model, bare = pair(module.to(HOME, torch.float64), 3, balance=[5, 2, 1], sync_batchnorm=True)
    if shared:
        model.device_ids = model.device_ids[:1] * 3
    for training in (True, True, False):
        assert_same_step(model.train(training), bare.train(training), randn(8, 2, 3, 3))
        assert_close(module.state_dict(), bare.state_dict(), **EXACT)
    assert model.report().rows == [5, 2, 1]


def test_a_gradient_penalty_through_the_statistics():
    model, bare = pair(mlp(norm=True), sync_batchnorm=True)
    x = randn(7, 4).requires_grad_()
    for net in (model, bare):
        torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()
    assert_close(model.module[0].weight.grad, bare[0].weight.grad, **EXACT)


def test_large_means_and_autocast():
    model, bare = pair(nn.BatchNorm1d(4).to(HOME), sync_batchnorm=True)
    x = (randn(16, 4) + 100).float()
    assert_close(model(x), bare.double()(x.double()).float(), rtol=0, atol=1e-4)
    with torch.autocast(HOME.type, torch.bfloat16):
        assert model(x.bfloat16()).dtype == torch.bfloat16


def test_one_value_a_channel_blames_the_split():
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3)).to(HOME, torch.float64)
    with pytest.raises(ValueError, match=r"(?s)more than 1 value.*The split is the cause.*sync_batchnorm=True"):
        wrap(module, 2)(randn(2, 3, 4, 4))
    assert_same_step(*pair(module, 2, sync_batchnorm=True), randn(2, 3, 4, 4))


@pytest.mark.parametrize("lane", [0, 2])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "broken"), ("skip", "skipped"), ("other", r"b\.running_mean"), ("extra", "skipped")],
)
def test_a_lane_that_fails_or_strays_gives_an_error(lane, fault, message):
    def forward(self, x):
        if self.fault and dpfast.current_lane().index == lane:
            if self.fault == "raise":
                raise RuntimeError("broken")
            return {"skip": lambda x: x, "other": self.b, "extra": lambda x: self.b(self.a(x))}[self.fault](x)
        return self.a(x)

    module = Function(forward, a=nn.BatchNorm1d(4), b=nn.BatchNorm1d(4), fault=fault).to(HOME, torch.float64)
    model, bare = pair(module, 3, sync_batchnorm=True)
    with pytest.raises(RuntimeError, match=message):
        model(randn(6, 4))
    module.fault = bare.fault = None
    assert_same_step(model, bare, randn(6, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_out_of_reach_are_refused(reentrant):
    module = Function(
        lambda self, x: checkpoint(self.net, self.first(x), use_reentrant=reentrant), net=mlp(norm=True), first=linear()
    )
    with pytest.raises(RuntimeError, match="inside a checkpoint"):
        wrap(module, sync_batchnorm=True)(randn(8, 4))
    with pytest.raises(TypeError, match="TorchScript"):
        wrap(torch.jit.script(mlp(norm=True)), sync_batchnorm=True)(randn(8, 4))
    model, bare = pair(mlp(norm=True), sync_batchnorm=True)
    x = randn(8, 4).requires_grad_()
    for net in (model, bare):
        checkpoint(net, x, use_reentrant=reentrant).sin().sum().backward()
    assert_close(model.module[0].weight.grad, bare[0].weight.grad, **EXACT)
