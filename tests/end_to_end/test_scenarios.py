"""Whole set-ups that nn.DataParallel's users struggle with."""

import copy
import gc
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dpfast
from tests import vgpu
from tests.call.test_balance import MIB, leave_free
from tests.end_to_end.test_models import resnet3d
from tests.oracle import EXACT, HOME, assert_same_step, between_gpus, grads, linear, pair, randn, wrap


@pytest.mark.virtual
def test_a_3d_resnet_on_three_chosen_gpus_touches_no_other():
    model = dpfast.FastDataParallel(resnet3d().cuda(), [0, 4, 5])
    with vgpu.trace() as trace:
        first, second = (model(torch.randn(3, 3, 4, 6, 6)) for _ in range(2))
        (first[0].sum() + F.mse_loss(first[1], second[1])).backward()
        assert model.report().rows == [1, 1, 1]
    assert {digit for key in trace.counters for digit in key if digit.isdigit()} == set("045")


def test_mmd_over_the_whole_batch_between_two_wrappers():
    cnn = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten()).to(HOME, torch.float64)
    (features, bare_features), (head, bare_head) = pair(cnn, outputs="sharded"), pair(linear(8, 3), outputs="sharded")
    source, target, labels = randn(7, 1, 4, 4), randn(7, 1, 4, 4), torch.randint(3, (7,), device=HOME)
    for embed, classify in ((features, head), (bare_features, bare_head)):
        a, b = embed(source), embed(target)
        mmd = sum(
            sign * (u[:, None] - v).square().sum(2).neg().exp().mean()
            for sign, u, v in ((1, a, a), (1, b, b), (-2, a, b))
        )
        (F.cross_entropy(classify(a), labels) + mmd).backward()
    assert_close((grads(features), grads(head)), (grads(bare_features), grads(bare_head)), **EXACT)
    assert all(features.report().phases[name] > 0 for name in ("forward", "loss and backward"))


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2).to(HOME, torch.float64)

    def forward(self, x):
        self.hidden = torch.zeros(1, x.shape[1], 2, dtype=x.dtype).cuda()
        output, self.hidden = self.gru(x, self.hidden)
        return output[-1]


@pytest.mark.cuda
def test_a_time_major_gru_that_returns_the_batch_first():
    x = randn(6, 8, 3)
    for options in ({}, {"dim": 1}, {"out_dims": 0}, {"dim": 1, "out_dims": 0}):
        model, bare = pair(TimeMajor(), 2, **options)
        assert_same_step(model, bare, x)
        assert_close(model.hidden, bare.hidden, **EXACT)


def cycle_gan():
    def network():
        return nn.Sequential(nn.Conv2d(1, 64, 1), nn.Tanh(), nn.Conv2d(64, 64, 1), nn.Tanh(), nn.Conv2d(64, 1, 1)).to(
            HOME
        )

    return [network() for _ in range(4)]


def cycle_step(networks, a, b):
    forth, back, judge_a, judge_b = networks
    fake_b, fake_a = forth(a), back(b)
    loss = F.l1_loss(back(fake_b), a) + F.l1_loss(forth(fake_a), b)
    (loss + judge_a(fake_a).sub(1).square().mean() + judge_b(fake_b).sub(1).square().mean()).backward()


@pytest.mark.virtual
def test_a_cycle_gan_at_batch_one_warns_once_and_shares_threads():
    gc.collect()
    networks = [wrap(network, 2, peer_access=False) for network in cycle_gan()]
    images = torch.randn(2, 2, 1, 4, 4, device=HOME)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cycle_step(networks, *images[:, :1])
    (warning,) = caught
    assert "cuda:1 is idle: the batch has 1" in str(warning.message)
    for _ in range(20):
        cycle_step([networks[0]] * 4, *images)
    threads, pinned = threading.active_count(), vgpu.pinned_bytes()
    with vgpu.trace() as trace:
        cycle_step(networks, *images)
    assert threading.active_count() == threads
    assert vgpu.pinned_bytes() < pinned + MIB / 4
    assert between_gpus(trace) == 0


@pytest.mark.virtual
def test_a_cycle_gan_trains_four_times_the_batch_in_micro_batches():
    modules = cycle_gan()
    bare, images = copy.deepcopy(modules), torch.randn(2, 8, 1, 96, 96, device=HOME)
    cycle_step(bare, *images)
    leave_free(70 * MIB, 70 * MIB)
    stock = [nn.DataParallel(module, [0, 1]) for module in modules]
    cycle_step(stock, *images[:, :2])
    with pytest.raises(torch.OutOfMemoryError):
        cycle_step(stock, *images[:, :3])
    gc.collect()
    for module in modules:
        module.zero_grad()
    cycle_step([wrap(module, 2, micro_batch=1, peer_access=False) for module in modules], *images)
    assert_close([grads(module) for module in modules], [grads(module) for module in bare])
