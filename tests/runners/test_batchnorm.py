import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap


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


def test_a_backward_inside_forward_runs_once_if_it_passes_a_norm():
    def forward(self, x, through):
        hidden = self.norm(x.requires_grad_())
        return torch.autograd.grad(self.net(hidden).square().sum(), x if through else hidden, create_graph=True)[0]

    model, bare = pair(
        Function(forward, norm=nn.BatchNorm1d(4).to(HOME, torch.float64), net=mlp()), sync_batchnorm=True
    )
    for through in (False, True):
        assert_same_step(model, bare, randn(8, 4), through)
        assert bool(model.report().ran_once) == through
    assert_close(model.module.state_dict(), bare.state_dict(), **EXACT)


def adain(self, x):
    scale = self.net(x.mean(2)).flatten()
    zeros = torch.zeros_like(scale)
    return F.batch_norm(x.reshape(1, len(scale), -1), zeros, zeros + 1, scale, training=True).view_as(x)


UNREGISTERED = {
    "AdaIN": adain,
    "standardised weights": lambda self, x: F.batch_norm(self.net.weight[None], None, None, training=True)[0] @ x,
    "derived weights": lambda self, x: F.batch_norm(x, None, None, self.net.bias * 2, training=True),
    "only a bias": lambda self, x: F.batch_norm(x, None, None, None, self.net.bias, training=True),
    "rows as points": lambda self, x: F.batch_norm(self.net(x[..., 0]).T[None], None, None, training=True)[0].T,
    "a stateless layer": lambda self, x: self.norm(self.net(x.mT).mT.contiguous()),
}


@pytest.mark.parametrize("case", UNREGISTERED)
@pytest.mark.parametrize("rows", [8, 7, 4])
def test_a_norm_is_pooled_only_if_it_mixes_rows(case, rows):
    norm = nn.BatchNorm1d(4, affine=False, track_running_stats=False) if "layer" in case else None
    model, bare = pair(Function(UNREGISTERED[case], net=linear(), norm=norm), sync_batchnorm=True)
    assert_same_step(model, bare, randn(rows, 4, 3))


def test_a_lane_may_bring_no_values():
    def forward(self, x):
        hidden = self.net(x)
        kept = x[:, 0] > 0
        return hidden.index_put((kept,), self.norm(hidden[kept]))

    x = randn(8, 4).abs()
    x[2:4] *= -1
    module = Function(forward, net=linear(), norm=nn.BatchNorm1d(4).to(HOME, torch.float64))
    assert_same_step(*pair(module, sync_batchnorm=True), x)


@pytest.mark.cuda
def test_a_norm_on_a_stream_of_forwards_own():
    def forward(self, x):
        own, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(own)
        with torch.cuda.stream(side):
            output = self.norm(x * 2).sin()
        own.wait_stream(side)
        return output

    module = Function(forward, norm=nn.BatchNorm1d(4).to(HOME, torch.float64))
    with torch.no_grad():
        assert_same_step(*pair(module, sync_batchnorm=True), randn(8, 4))


@pytest.mark.virtual
def test_pooling_takes_no_more_memory_than_separate_norms():
    blocks = [layer for _ in range(4) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))]
    module, x, peaks = nn.Sequential(*blocks).to(HOME), torch.randn(8, 4, 64, 64), []
    for pooled in (False, True):
        model = wrap(module, sync_batchnorm=pooled)
        before = torch.cuda.memory_allocated(1)
        with vgpu.trace() as trace, torch.autocast("cuda"):
            model(x).sum().backward()
        peaks.append(trace.peak_bytes[1] - before)
    assert peaks[1] <= 1.05 * peaks[0]


def test_large_means_and_autocast():
    model, bare = pair(nn.BatchNorm1d(4).to(HOME), sync_batchnorm=True)
    x = (randn(16, 4) + 100).float()
    assert_close(model(x), bare.double()(x.double()).float(), rtol=0, atol=1e-4)
    with torch.autocast(HOME.type, torch.bfloat16):
        assert model(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("pooled", [False, True])
def test_one_value_a_channel_in_each_lane_gives_one_devices_result(pooled):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(3)).to(HOME, torch.float64)
    assert_same_step(*pair(module, 2, sync_batchnorm=pooled), randn(2, 3, 4, 4))


def test_on_replicas_one_value_a_channel_blames_the_split():
    with pytest.raises(ValueError, match=r"(?s)more than 1 value.*The split is the cause.*sync_batchnorm=True"):
        wrap(nn.BatchNorm1d(4).to(HOME, torch.float64), 2, legacy=True)(randn(2, 4))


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
def test_layers_out_of_reach_run_once_or_are_refused(reentrant):
    module = Function(
        lambda self, x: checkpoint(self.net, self.first(x), use_reentrant=reentrant), net=mlp(norm=True), first=linear()
    )
    assert_same_step(*pair(module, sync_batchnorm=True), randn(8, 4))
    with pytest.raises(RuntimeError, match="inside a checkpoint"):
        wrap(module, sync_batchnorm=True, legacy=True)(randn(8, 4))
    if hasattr(torch.jit, "script"):
        with pytest.raises(TypeError, match="TorchScript"):
            wrap(torch.jit.script(mlp(norm=True)), sync_batchnorm=True, legacy=True)(randn(8, 4))
        scripted = torch.jit.script(copy.deepcopy(bare := mlp(norm=True)))
        assert_same_step(wrap(scripted, sync_batchnorm=True), bare, randn(8, 4))
    model, bare = pair(mlp(norm=True), sync_batchnorm=True)
    x = randn(8, 4).requires_grad_()
    for net in (model, bare):
        checkpoint(net, x, use_reentrant=reentrant).sin().sum().backward()
    assert_close(model.module[0].weight.grad, bare[0].weight.grad, **EXACT)
