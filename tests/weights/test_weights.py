"""Weights stay on the lanes, yet are never stale."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast import kernels
from dpfast.links import streams
from dpfast.weights.staleness import TRUSTED_CALLS
from tests import vgpu
from tests.machine import lanes
from tests.oracle import (
    EXACT,
    HOME,
    Function,
    assert_same_step,
    between_gpus,
    grads,
    linear,
    mlp,
    pair,
    randn,
    stock,
    wrap,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = linear(), linear(), 1.0
        self.register_buffer("offset", randn(4))

    def forward(self, x):
        hidden = self.first(x.to(self.offset.dtype)).tanh() * self.gain + self.offset
        return self.second(hidden if self.training else -hidden)


INDEX = st.integers(0, 3)
OPTIMIZERS = [{"foreach": True}, {"fused": True}, {"foreach": False}]


class Staleness(RuleBasedStateMachine):
    """Each change is made to the wrapped module and to a bare twin, in any order, with calls in between."""

    options = {}

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.bare = pair(Net(), 3, **self.options)
        self.twins, self.hooks = (self.model.module, self.bare), []
        self.call(6, True)

    def parameters(self, index):
        return [list(twin.parameters())[index] for twin in self.twins]

    @rule(rows=st.sampled_from([1, 6, 6, 7]), train=st.booleans())
    def call(self, rows, train):
        for _ in range(3 if self.options else 1):  # graphs replay from the third call
            with torch.set_grad_enabled(train):
                assert_same_step(self.model, self.bare, randn(rows, 4))

    @rule(kind=st.sampled_from(OPTIMIZERS))
    def step(self, kind):
        for twin in self.twins:
            torch.optim.SGD(twin.parameters(), lr=0.01, **kind).step()

    @rule(owners=st.sampled_from([2, 3, 4]))
    def step_on_the_lanes(self, owners):
        with mock.patch("dpfast.optimizer.LEAST_PART_BYTES", 8):  # so that these small weights are cut
            dpfast.ShardedOptimizer(self.model.parameters(), torch.optim.SGD, devices=lanes(owners), lr=0.01).step()
        torch.optim.SGD(self.bare.parameters(), lr=0.01).step()

    @rule(index=INDEX, how=st.sampled_from(["add", "negate", "swap"]))
    def write_data(self, index, how):
        for parameter in self.parameters(index):
            data = parameter.data
            data.copy_({"add": data + 0.1, "negate": -data, "swap": data.flip(0)}[how])

    @rule(index=INDEX)
    def assign_data(self, index):
        for parameter in self.parameters(index):
            parameter.data = parameter.data.t() if parameter.ndim == 2 else parameter.data * 0.9
            if parameter.grad is not None:  # fused optimizers want it to lie as the weight does
                parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)

    @rule(assign=st.booleans())
    def load(self, assign):
        state = Net().state_dict()
        for twin in self.twins:
            twin.load_state_dict(copy.deepcopy(state), assign=assign)

    @rule()
    def halve(self):
        x = randn(6, 4)
        assert_close(self.model.half()(x), self.bare.half()(x))
        self.model.zero_grad(), self.bare.zero_grad()
        self.model.double(), self.bare.double()

    @rule(index=INDEX)
    def flip_requires_grad(self, index):
        for parameter in self.parameters(index):
            parameter.requires_grad_(not parameter.requires_grad)

    @rule(training=st.booleans(), gain=st.sampled_from([0.5, 1.0]))
    def set_attributes(self, training, gain):
        for twin in self.twins:
            twin.train(training).gain = gain
            twin.offset.data.mul_(gain)

    @rule()
    def swap_layer(self):
        self.bare.second = linear()
        self.model.module.second = copy.deepcopy(self.bare.second)

    @rule()
    def toggle_hook(self):
        if self.hooks:
            self.hooks.pop().remove(), self.hooks.pop().remove()
        else:
            self.hooks = [twin.first.register_forward_hook(lambda _, __, output: output * 2) for twin in self.twins]

    @rule(in_place=st.booleans())
    def consult_teacher(self, in_place):
        x, losses = randn(6, 4), []
        for net in (self.model, self.bare):
            net.zero_grad()
            student = net(x)
            kept = [parameter.data.clone() if in_place else parameter.data for parameter in net.parameters()]
            for parameter in net.parameters():
                parameter.data = parameter.data.mul_(0.5) if in_place else parameter.data * 0.5
            with torch.no_grad():
                teacher = net(x)
            for parameter, data in zip(net.parameters(), kept, strict=True):
                parameter.data = parameter.data.copy_(data) if in_place else data
            losses.append((student - teacher).square().sum())
            if student.requires_grad:
                losses[-1].backward()
        assert_close(*losses, **EXACT)
        assert_close(grads(self.model), grads(self.bare), **EXACT)

    def teardown(self):
        self.call(6, True)


class StalenessWithGraphs(Staleness):
    options = {"graphs": True}


TestStaleness = Staleness.TestCase
TestStaleness.settings = settings(max_examples=30, stateful_step_count=20)
TestStalenessWithGraphs = pytest.mark.filterwarnings("ignore:graphs=True is set")(StalenessWithGraphs.TestCase)
TestStalenessWithGraphs = pytest.mark.long(TestStalenessWithGraphs)
TestStalenessWithGraphs.settings = settings(max_examples=12, stateful_step_count=15)


@pytest.mark.filterwarnings("ignore:The lanes write different")
def test_a_lane_that_writes_to_its_own_weights_gets_the_users_again():
    def forward(self, x):
        output = self.net(x)
        if dpfast.current_lane().index:
            self.net.bias.data.add_(1)
        return output

    model, x = wrap(Function(forward, net=linear())), randn(8, 4)
    for _ in range(2):
        assert_close(model(x), model.module.net(x), **EXACT)


def test_a_weight_that_forward_rebinds_after_use_gives_one_devices_gradients():
    def forward(self, x):
        output = self.net(x)
        self.net.weight.data = self.net.weight.data * 0.5
        return output

    model, bare = pair(Function(forward, net=linear()))
    for _ in range(3):
        x = randn(8, 4).requires_grad_()
        assert_close(*(torch.autograd.grad(net(x).sum(), x) for net in (model, bare)), **EXACT)
    assert_close(model.module.state_dict(), bare.state_dict(), **EXACT)


def test_an_attribute_that_is_set_to_the_batch_size_gets_the_whole_batchs():
    def forward(self, x):
        self.batch_size = x.size(0)
        return self.net(x).view(self.batch_size, 2, 2)

    model, bare = pair(Function(forward, net=linear(), batch_size=8))
    for rows in (8, 8, 5):
        assert_same_step(model, bare, randn(rows, 4))
        assert model.module.batch_size == rows


def test_zero_grad_in_forward_acts_as_on_one_device_or_gets_torchs_warning():
    module = Function(lambda self, x: self.zero_grad() or self.net(x), net=linear())
    model, bare = pair(module)
    for x in randn(3, 8, 4):
        for net in (model, bare):
            net(x).sum().backward()
        assert_close(grads(model), grads(bare), **EXACT)
    with pytest.warns(UserWarning) as caught:  # noqa: PT030 - torch also warns of each `.grad` that it reads
        wrap(module, legacy=True)(x)
    assert any("Calling .zero_grad() from a module created with" in str(warning.message) for warning in caught)


def test_a_waiting_graph_keeps_the_weights_of_its_forward():
    model, bare = pair(mlp())
    x = randn(8, 4)
    first = model(x)
    for parameter in model.parameters():
        parameter.data = parameter.data * 3
    model(x)
    first.sum().backward()
    bare(x).sum().backward()
    assert_close(grads(model), grads(bare), **EXACT)


def test_odd_weights_are_copied_faithfully():
    conv = nn.Conv2d(4, 4, 2).to(HOME, torch.float64, memory_format=torch.channels_last)
    odd = {"gaps": randn(8)[::2], "empty": randn(0), "complex": torch.randn(4, dtype=torch.complex128, device=HOME)}

    def forward(self, x):
        scale = self.gaps * (self.complex.conj() * 1j).real * self.mask * self.wide[0] + self.empty.sum()
        return self.conv(x).mean((2, 3)) * scale + self.gaps.sgn()

    module = Function(forward, conv=conv, **{name: nn.Parameter(value) for name, value in odd.items()})
    module.register_buffer("mask", torch.tensor([True, False, True, True], device=HOME))
    module.register_buffer("wide", randn(4).expand(3, 4))
    model, bare = pair(module)
    for _ in range(2):
        assert_same_step(model, bare, randn(7, 4, 3, 3))
        module.gaps.data.add_(1), bare.gaps.data.add_(1)


def test_running_statistics_come_from_the_first_lane_with_rows():
    model, bare = pair(mlp(norm=True), 3, balance=[0, 1, 1])
    for _ in range(2):
        x = randn(8, 4)
        model(x), stock(bare, 2)(x)
    assert_close(model.module.state_dict(), bare.state_dict(), **EXACT)


@pytest.mark.cuda
def test_the_caller_may_change_streams_between_calls():
    model, bare = pair(mlp(), 3)
    devices = list(dict.fromkeys(lanes(3)))
    for step in range(4):
        own = [torch.cuda.Stream(device) for device in devices]
        torch.cuda.synchronize(HOME)
        with streams.using(own):
            assert_same_step(model, bare, randn(7, 4))
            for parameter in [*model.parameters(), *bare.parameters()] if step % 2 else ():
                parameter.detach().mul_(0.9)
    for device in devices:
        torch.cuda.synchronize(device)


def wide_net():
    return nn.Sequential(linear(64, 64), nn.BatchNorm1d(64).to(HOME, torch.float64), linear(64, 2))


WEIGHT_BYTES = 64 * 64 * 8


@pytest.mark.virtual
@pytest.mark.usefixtures("python_lanes")
def test_unchanged_weights_cross_no_link():
    model, x = wrap(wide_net(), peer_access=False), torch.randn(8, 64, dtype=torch.float64)

    def sent(function):
        with vgpu.trace() as trace:
            result = function()
        return trace.total("bytes host>1") - x.nbytes // 4, trace.total("host_syncs"), result

    model(x).sum().backward()
    model.eval()(x)
    assert sent(lambda: model(x))[:2] == (0, 1)
    model.train()
    for kind in OPTIMIZERS:
        torch.optim.AdamW(model.parameters(), **kind).step()
        everything, syncs, first = sent(lambda: model(x))
        assert everything > WEIGHT_BYTES
        assert syncs == 0
        statistics, syncs, second = sent(lambda: model(x))
        assert (statistics, syncs) == (2 * 64 * 8 + 8, 1)  # BatchNorm's means, variances and counter
        (first + second).sum().backward()
    for frozen_by_flag in (False, True):
        model.module[0].requires_grad_(not frozen_by_flag)
        torch.optim.SGD(model.module[2].parameters(), lr=0.1).step()
        assert 2 * 64 * 8 < sent(lambda: model(x))[0] < WEIGHT_BYTES / 8


@pytest.mark.virtual
@pytest.mark.parametrize(("skipped", "sent", "syncs"), [(1, 8, 0), (2, 8, 0), (3, 5, 1)])
@pytest.mark.usefixtures("python_lanes")
def test_a_few_layers_that_a_step_skipped_are_sent_without_asking(skipped, sent, syncs):
    model, x = wrap(nn.Sequential(*(linear(64, 64, bias=False) for _ in range(8))), 2), randn(2, 64)
    model(x).sum().backward()
    torch.optim.SGD(model.module[skipped:].parameters(), lr=0.1).step()
    with vgpu.trace() as trace:
        output = model(x)
    assert_close(output, model.module(x), **EXACT)
    assert (trace.total("bytes 0>1") // WEIGHT_BYTES, trace.total("host_syncs")) == (sent, syncs)


def traced_inference(model, x):
    with torch.no_grad():
        with vgpu.trace() as trace:
            output = model(x)
        assert_close(output, model.module(x), **EXACT)
    return trace


@pytest.mark.virtual
@pytest.mark.usefixtures("python_lanes")
def test_with_peer_access_the_gpus_find_and_mend_stale_weights_and_the_host_seldom_waits():
    vgpu.set_host_ahead()
    model, x = wrap(wide_net().eval()), randn(8, 64)
    traced_inference(model, x)
    waits = []
    for call in range(2 * (TRUSTED_CALLS + 1)):
        if changes := call % 3 == 0:
            model.module[0].weight.data.neg_()
        trace = traced_inference(model, x)
        waits.append(trace.total("host_syncs"))
        assert trace.total("bytes", ">1") // WEIGHT_BYTES == changes
    assert waits == [1, *[0] * TRUSTED_CALLS] * 2


@pytest.mark.virtual
def test_large_weights_that_keep_changing_unseen_are_broadcast():
    model, x = wrap(linear(512, 512, bias=False)), randn(4, 512)
    weight = model.module.weight
    out_of_the_first = []
    for call in range(TRUSTED_CALLS + 6):
        if call > 1:
            weight.data.neg_()
        out_of_the_first.append(traced_inference(model, x).total("bytes 0>") // weight.nbytes)
    assert out_of_the_first == [1, 0, *[3] * TRUSTED_CALLS, 1, 1, 1, 1]


@pytest.mark.virtual
@pytest.mark.parametrize("meddling", [None, "data", "version", "frozen", "frozen and data"])
@pytest.mark.parametrize("peer_access", [True, False])
def test_a_lane_is_not_sent_the_weights_that_it_has_stepped(meddling, peer_access):
    model, bare = pair(nn.Sequential(linear(64, 64), linear(64, 192), linear(192, 64)), peer_access=peer_access)
    for net in (model.module, bare):
        net[0].bias.requires_grad_("frozen" not in str(meddling))
    sharded = dpfast.ShardedOptimizer(model.parameters(), torch.optim.SGD, devices=lanes(4), lr=1e-3)
    optimizers, x = (sharded, torch.optim.SGD(bare.parameters(), lr=1e-3)), randn(4, 64)
    for _ in range(5):
        assert_same_step(model, bare, x)
        for net, optimizer in zip((model.module, bare), optimizers, strict=True):
            optimizer.step()
            with torch.no_grad():
                for weight in net.parameters() if meddling not in (None, "frozen") else ():
                    (weight if meddling == "version" else weight.data).clamp_(-0.05, 0.05)
    with vgpu.trace() as trace:
        output = model(x)
    assert_close(output, bare(x), **EXACT)
    received = [trace.total("bytes", f">{lane}") / sum(p.nbytes for p in bare.parameters()) for lane in (1, 2, 3)]
    # Without peer access the host would have to wait to know, which pays only if it waits anyway.
    skips = meddling == "frozen" or (peer_access and meddling is None)
    assert received == pytest.approx([0.75 if skips else 1] * 3, abs=0.03)
    assert trace.total("host_syncs") == (not peer_access and "frozen" in str(meddling))


@pytest.mark.virtual
@pytest.mark.usefixtures("python_lanes")
def test_plain_torch_sends_weights_rather_than_hash_them_unless_a_graph_holds_the_copy():
    model, x = wrap(linear(64, 64, bias=False)), torch.randn(8, 64, dtype=torch.float64, requires_grad=True)
    with kernels.use("torch"):
        model(x).sum().backward()
        with vgpu.trace() as sending:
            waiting = model(x)
        with vgpu.trace() as hashing:
            model(x)
    assert [(trace.total("bytes 0>1"), trace.total("host_syncs")) for trace in (sending, hashing)] == [
        (WEIGHT_BYTES, 0),
        (0, 1),
    ]
    waiting.sum().backward()


@pytest.mark.virtual
def test_the_first_gpus_link_carries_the_model_once_each_way():
    model = wrap(linear(64, 64, bias=False))
    for _ in range(2):
        with vgpu.trace() as trace:
            model(torch.randn(4, 64, dtype=torch.float64)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert between_gpus(trace) == 6 * (WEIGHT_BYTES + 64 * 8)
    assert trace.total("bytes 0>") == WEIGHT_BYTES + 3 * 64 * 8
