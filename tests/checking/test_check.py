"""`dpfast.check`: it passes what is right, says what differs in the rest, and offers only options that work."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast._torch import constant_noise
from tests import vgpu
from tests.machine import lanes
from tests.oracle import HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap


def verdict(module, *args):
    """The module is right by default, and wrong as nn.DataParallel splits it."""
    assert (right := dpfast.check(wrap(module), *args)).ok, right
    wrong = dpfast.check(wrap(module, legacy=True), *args)
    assert (wrong.ok, wrong.options) == (False, {"legacy": False})
    return wrong.findings[0]


def test_check_passes_and_leaves_everything_as_it_was():
    def forward(self, x, generator):
        self.calls += random.randint(1, 2)
        self.history.append(len(x))
        return self.net(x.mul_(2)) + torch.rand(len(x), 1, generator=generator).to(x)

    module = Function(forward, net=nn.Sequential(mlp(norm=True), nn.Dropout()), calls=0, history=[])
    model, x, generator = wrap(module, sync_batchnorm=True), randn(7, 4), torch.Generator()
    module(x, generator).sum().backward()

    def state():
        generators = [torch.cuda.get_rng_state(device) for device in lanes(4) if device.type == "cuda"]
        generators += [torch.get_rng_state(), generator.get_state(), random.getstate()[1]]
        return copy.deepcopy((module.state_dict(), grads(model), x, generators, module.calls, module.history))

    before = state()
    result = dpfast.check(model, x, generator)
    assert result.ok, result
    assert "Dropout was turned off" in str(result)
    assert not dpfast.check(wrap(module, legacy=True), x, generator).ok
    assert_close(state(), before, rtol=0, atol=0)
    assert not any(part._forward_hooks or part._forward_pre_hooks_with_kwargs for part in module.modules())


@pytest.mark.parametrize(
    ("forward", "given", "fix"),
    [
        (lambda self, x: self.net(x), {}, "sync_batchnorm=True"),
        (lambda self, x: self.net(x), {"micro_batch": 2}, "sync_batchnorm=True, micro_batch=None"),
        (lambda self, x: self.net(x - x.mean(0)), {"legacy": True}, "legacy=False, sync_batchnorm=True"),
        (lambda self, x: x - x.mean(0) * bool(dpfast.current_lane() or 1), {}, "whole_batch=True"),
    ],
)
def test_each_option_that_is_offered_works(forward, given, fix):
    module, x = Function(forward, net=mlp(norm="sync" in fix)), randn(16, 4)
    result = dpfast.check(wrap(module, **given), x)
    assert (result.ok, result.findings[0].fix, result.options) == (False, f"Pass {fix}.", eval(f"dict({fix})"))
    assert_same_step(*pair(module, **given | result.options), x)


def test_the_line_that_mixes_rows_is_named():
    def forward(self, x):
        return x - x.mean(0)

    assert f"test_check.py:{forward.__code__.co_firstlineno + 1}" in verdict(Function(forward), randn(8, 4)).seen


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: x + (self.net(x).sum() - self.net(x).sum().detach()), "The gradient of net.weight differs"),
        (lambda self, x: self.net(torch.cat([x, x.sin()])), "output differs"),
        (lambda self, x: self.net(x).mean(0), "output has shape [16], but on one device it has shape [4]"),
        (lambda self, x: (x, str(x.max().item())), "output[1]"),
        (lambda self, x: x.view(8, 4), "It raises RuntimeError at test_check.py"),
    ],
)
def test_what_differs_is_named(forward, words):
    assert words in verdict(Function(forward, net=linear()), randn(8, 4))


def test_a_module_that_never_repeats_itself_is_not_blamed_on_the_split():
    runs = itertools.count()  # whose state nothing can put back
    result = dpfast.check(wrap(Function(lambda self, x: x + next(runs))), randn(8, 4))
    assert (result.ok, result.options) == (False, {})
    assert "Two runs on one device differ too" in result.findings[0]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x).square().mean(),
        lambda self, x: self.net(x).square().sum().view(1),
        lambda self, x: {"y": self.net(x), "rows": len(x), "name": "net", "loss": x.mean().item()},
        lambda self, x: self.net(x) + torch.randn_like(x) * torch.randint(9, (len(x), 1), device=x.device),
        lambda self, x: checkpoint(lambda x: F.dropout(self.net(x)), x, use_reentrant=False),
        lambda self, x: F.scaled_dot_product_attention(*[self.net(x).view(-1, 1, 2, 2)] * 3, dropout_p=0.5),
        lambda self, x: torch.distributions.Normal(self.net(x), 1).rsample() + x.softmax(1).multinomial(1),
        lambda self, x: self.net(x) * (random.random() if self.training else 1),
    ],
)
def test_sound_modules_pass_in_float32(forward):
    result = dpfast.check(wrap(Function(forward, net=linear().float())), torch.randn(8, 4))
    assert result.ok, result


def test_one_extreme_for_each_lane_passes():
    assert dpfast.check(wrap(Function(lambda self, x: self.net(x).max(), net=linear()), legacy=True), randn(8, 4)).ok


def test_canary_constant_noise():
    x = torch.ones(3, device=HOME)
    with constant_noise():
        draws = [torch.rand_like(x), x.clone().uniform_(2, 4), torch.normal(x, 4), torch.randint_like(x, 2, 8)]
        draws += [torch.bernoulli(x / 9), F.dropout(x, 0.9).sign(), torch.randn(3)]
    assert [draw.tolist() for draw in draws] == [[value] * 3 for value in (0.5, 3, 3, 5, 1, 1, 0.5)]


def test_only_a_wrapper_is_checked():
    with pytest.raises(TypeError, match="model must be a FastDataParallel"):
        dpfast.check(linear(), randn(8, 4))


class Average(nn.Module):
    """Its output is right in any lane, and its state is not."""

    def __init__(self, decay=0.999):
        super().__init__()
        self.decay = decay
        self.register_buffer("mean", randn(4))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(F.dropout(x.detach()).mean(0), 1 - self.decay)
        return x


def test_a_slow_average_is_judged_by_its_update():
    assert "After the call, 1.mean differs" in verdict(nn.Sequential(linear(), Average()).float(), randn(8, 4).float())


def test_weights_that_forward_writes_are_compared():
    module = nn.Embedding(8, 4, max_norm=0.5).to(HOME)
    assert "After the call, 0.weight differs" in verdict(nn.Sequential(module), torch.arange(8))


@pytest.mark.parametrize("hold", [list, tuple, lambda tensors: {"a.b": tensors[0]}])
def test_tensors_in_containers_are_state_and_stay_as_they_were(hold):
    def forward(self, x):
        next(iter(self.sums.values() if isinstance(self.sums, dict) else self.sums)).lerp_(x.mean(0), 0.5)
        self.seen["rows"].append(len(x))
        return x

    total = randn(4).zero_()
    module = Function(forward, sums=hold([total]), seen={"rows": []})
    assert "After the call, sums[0] differs" in verdict(module, randn(8, 4))
    assert (total.tolist(), module.seen) == ([0] * 4, {"rows": []})
    module(randn(8, 4))
    assert total.all()


def test_a_sum_that_is_assigned_anew_as_a_metric_does():
    class Metric(nn.Module):
        def forward(self, x):
            before, self.total = self.total, self.total + x.sum()
            return x * before

    module = nn.Sequential(Metric())
    module[0].total = randn(())
    assert "In a second call" in verdict(module, randn(8, 4))


def test_a_count_that_only_nn_data_parallel_loses():
    def forward(self, x):
        self.steps += 1
        return x * self.steps

    assert "In a second call" in verdict(Function(forward, steps=0), randn(8, 4))


def test_batchnorm_under_bfloat16_and_inference_mode():
    with torch.autocast(HOME.type, torch.bfloat16), torch.inference_mode():
        x = torch.randn(8, 4)
        with torch.inference_mode(False):
            module = mlp(norm=True).float()
        assert dpfast.check(wrap(module), x).options == {"sync_batchnorm": True}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript():
    assert dpfast.check(wrap(nn.Sequential(torch.jit.script(mlp()))), randn(8, 4)).ok
    assert dpfast.check(wrap(torch.jit.script(mlp())), randn(8, 4)).ok


def test_a_loss_that_is_left_in_an_attribute():
    def forward(self, x):
        self.aux = self.net(x).mean()
        return x

    assert "After the call, aux" in verdict(Function(forward, net=linear()), randn(8, 4))


def test_an_attribute_counts_if_a_second_call_reads_it():
    def forward(self, x, carries):
        self.last = self.net(x) + (self.last.detach() if carries and hasattr(self, "last") else 0)
        return self.last

    module = Function(forward, net=linear())
    assert dpfast.check(wrap(module, legacy=True), randn(8, 4), False).ok
    assert "second call" in verdict(module, randn(8, 4), True)


@pytest.mark.virtual
def test_an_rnn_in_eval_mode():
    vgpu.enforce("cudnn")
    assert dpfast.check(wrap(nn.LSTM(3, 2, 2, dropout=0.5).to(HOME, torch.float64).eval()), randn(5, 7, 3)).ok
