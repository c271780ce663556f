"""Followers equal Python lanes bit for bit, and a lane that cannot follow runs the Python."""

import contextlib
import copy
import ctypes
import gc
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast.follow import Ending, Tape
from dpfast.runners.following import FollowingRunner
from dpfast.watch import guard
from dpfast.weights.reducer import Reduction
from tests import vgpu
from tests.machine import lanes
from tests.oracle import HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, tensors, wrap

pytestmark = pytest.mark.cuda


def history(module, batches, monkeypatch, follow, mode=torch.enable_grad, **options):
    """All that a run shows: outputs, gradients, state, and where each generator stands."""
    monkeypatch.setenv("DPFAST_FOLLOW", str(int(follow)))
    model, found = wrap(copy.deepcopy(module), **options), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        with mode():
            outputs = tensors(model(*batch))
        if ends := [end.float().square().mean() for end in outputs if end.requires_grad]:
            sum(ends).backward()
            optimizer.step()
        states = [torch.cuda.get_rng_state(device) for device in lanes(4)]
        found.append((outputs, copy.deepcopy((grads(model), model.state_dict())), states, torch.get_rng_state()))
    return found, model.report()


def assert_bit_for_bit(module, batches, monkeypatch, **options):
    (followed, report), (wanted, without) = (history(module, batches, monkeypatch, on, **options) for on in (1, 0))
    assert_close(followed, wanted, rtol=0, atol=0)
    assert (without.followed, report.ran_once) == (0, {})
    return report


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens) + torch.arange(tokens.shape[1], device=tokens.device)[:, None].sin()
        logits = self.head(self.layer(hidden, src_key_padding_mask=tokens == 0))
        return {"logits": logits, "loss": F.cross_entropy(logits.transpose(1, 2), tokens)}


def autocast():
    return torch.autocast("cuda", torch.bfloat16)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, autocast])
def test_with_dropout_and_changing_lengths(mode, monkeypatch):
    batches = [(torch.randint(1, 9, (8, length)),) for length in (6, 7, 9, 6, 11, 8)]
    assert assert_bit_for_bit(Encoder().to(HOME), batches, monkeypatch, mode=mode).followed == 4


@pytest.mark.parametrize("options", [{}, {"balance": [0, 1, 1, 1]}, {"peer_access": False}, {"outputs": "sharded"}])
def test_with_state_that_each_call_writes(options, monkeypatch):
    module = nn.Sequential(mlp(norm=True), nn.utils.parametrizations.spectral_norm(linear()), nn.ReLU(inplace=True))
    assert assert_bit_for_bit(module, [(randn(12, 4),) for _ in range(5)], monkeypatch, **options).followed == 3


def test_a_lane_with_fewer_rows_runs_python_beside_the_followers(monkeypatch):
    module = nn.Sequential(mlp(), nn.Dropout())
    assert assert_bit_for_bit(module, [(randn(11, 4),) for _ in range(4)], monkeypatch).followed == 2


def without_gradients(net, h):
    with torch.no_grad():
        scale = h.abs().amax(1, keepdim=True)
    return h / (scale + 1)


def in_half(net, h):
    with torch.autocast("cuda", torch.float16):
        return net.lin(h).float()


STEPS = [
    lambda net, h: net.lin(h).tanh(),
    lambda net, h: F.dropout(h, 0.3),
    lambda net, h: h + torch.randn_like(h),
    lambda net, h: h * torch.rand(len(h), 1, device=h.device),
    lambda net, h: torch.cat(h.chunk(2, 1)[::-1], 1),
    lambda net, h: h[:, torch.tensor([3, 1, 0, 2])],
    lambda net, h: h * torch.tensor([1.0, 2, 3, 4], device=h.device),
    lambda net, h: (h * 1).mul_(0.5).add_(net.lin.bias),
    lambda net, h: h.t().contiguous().t().sort(1).values,
    lambda net, h: h + net.count.add_(1).clone(),
    lambda net, h: h * net.count.item(),
    lambda net, h: h - 1 if (h > 0.5).any() else h,
    lambda net, h: net.norm(h),
    without_gradients,
    in_half,
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6), st.integers(2, 4))
def test_generated_programs(monkeypatch, steps, count):
    def forward(net, h):
        h = net.lin(h)
        for step in steps:
            h = step(net, h)
        return h

    torch.manual_seed(0)
    module = Function(forward, lin=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    module.register_buffer("count", torch.ones(()))
    batches = [(torch.randn(2 * count, 4),) for _ in range(5)]
    report = assert_bit_for_bit(module.to(HOME), batches, monkeypatch, count=count)
    assert report.followed or STEPS[11] in steps


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, grad):
        return -grad


def doubled_by_address(x):
    """As a Triton kernel does it: no op reads `x` or writes the result."""
    x, result = x.detach().contiguous(), torch.zeros_like(x)
    torch.cuda.synchronize(x.device)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result * 2


def hooked(h):
    h.register_hook(lambda grad: grad * 3)
    return h


def with_other_attention(h):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[h[:, None, :, None]] * 3)[:, 0, :, 0]


BEYOND_OPS = {
    "an autograd Function": Reverse.apply,
    "uses data_ptr": lambda h: h + doubled_by_address(h),
    "uses data": lambda h: h + h.data,
    "prints": lambda h: print(h.device) or h,
    "has a checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
    "changes one of torch's switches": with_other_attention,
    "moves a tensor off its GPU": lambda h: h.cpu().sin().to(h.device),
    "puts a hook on a tensor": hooked,
}


@pytest.mark.virtual
@pytest.mark.parametrize("start", [1, 100])
@pytest.mark.parametrize("reason", BEYOND_OPS)
def test_what_ops_do_not_show_is_right_from_the_call_at_which_it_begins(reason, start):
    def forward(self, x, call):
        return BEYOND_OPS[reason](self.net(x)) if call >= start else self.net(x)

    model, bare = pair(Function(forward, net=linear()), 2)
    for call in (*range(1, start, 25), *range(start, start + 4)):
        assert_same_step(model, bare, randn(4, 4), call)
    report = model.report()
    assert reason in str([*report.not_followed, *report.ran_once])
    assert report.followed == (2 if start > 1 else 0)


@pytest.mark.virtual
@pytest.mark.parametrize("waits", [True, False])
def test_a_follower_waits_for_each_weight(waits, monkeypatch):
    model, x = wrap(mlp(), 2), randn(4, 4)
    for _ in range(3):
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        model(x)
    if not waits:
        follow = Tape.follow
        monkeypatch.setattr(Tape, "follow", lambda self, seat: follow(self, seat._replace(arrivals=())))
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with vgpu.trace(expect_races=True) as trace:
        model(x)
    assert (bool(trace.races), model.report().followed) == (not waits, 2)


def test_the_first_lane_runs_on_the_users_module_as_one_device_would():
    def forward(self, x):
        weight = self.net.weight
        same = weight.contiguous() is weight and weight.to(x.dtype) is weight
        return F.linear(x, torch.cat([weight, weight])) * (2 if same else 3)

    model, bare = pair(Function(forward, net=linear()))
    for _ in range(6):
        assert_same_step(model, bare, randn(8, 4))
    assert model.report().followed == 4


CHANGES = {
    "a new weight": lambda net: setattr(net.net[0], "weight", nn.Parameter(net.net[0].weight.detach() * 2)),
    "a new layer": lambda net: net.net.__setitem__(1, nn.Sigmoid()),
    "a further layer": lambda net: net.net.append(copy.deepcopy(net.net[0])),
    "a frozen weight": lambda net: net.net[0].bias.requires_grad_(False),
    "a tensor for a number": lambda net: setattr(net, "scale", torch.full((4,), 3.0, device=HOME)),
    "another tensor": lambda net: setattr(net, "shift", net.shift + 1),
    "a list's member": lambda net: net.listed.__setitem__(0, net.listed[0] * 2),
    "a hook": lambda net: net.net[0].register_forward_pre_hook(lambda _, args: args[0] * 2),
    "eval": lambda net: net.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_settled_call_sees_each_change_to_the_module(change):
    def forward(self, x):
        return self.net(x) * self.scale * (1 + self.training) + self.shift + self.listed[0]

    model, bare = pair(Function(forward, net=nn.Sequential(linear(), nn.Tanh())))
    for net in (model.module, bare):
        net.scale, net.shift, net.listed = 4, torch.ones(4, device=HOME), [torch.ones(4, device=HOME)]
    for call in range(10):
        for net in (model.module, bare) if call == 6 else ():
            CHANGES[change](net)
        assert_same_step(model, bare, randn(8, 4))
    assert (model.report().followed >= 4, model.report().ran_once) == (True, {})


def averaging(self, x):
    with torch.no_grad():
        self.mean.lerp_(self.net.bias, 0.5)
        self.listed[0].add_(1)
    return self.net(x) * (self.mean + self.listed[0])


def rebinding(self, x):
    self.net.weight.data = self.net.weight.data * 0.5
    return self.net(x)


@pytest.mark.parametrize("options", [{}, {"balance": [0, 1, 1, 1]}])
@pytest.mark.parametrize("forward", [averaging, rebinding])
def test_forward_writes_to_tensors_that_have_been_replaced(forward, options):
    module, old = Function(forward, net=linear(), listed=[randn(4)]), []
    module.register_buffer("mean", randn(4))
    model, bare = pair(module, **options)
    for call in range(8):
        for net in (model.module, bare) if call == 5 else ():
            old += [*net.parameters(), net.mean, *net.listed]  # so that no id comes again
            net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
            net.listed[0] = net.listed[0].clone()
        assert_same_step(model, bare, randn(12, 4))
    assert (model.report().followed, model.report().ran_once) == (6 if forward is averaging else 0, {})


@pytest.mark.parametrize("changed", ["the batch's strides", "a buffer's strides"])
def test_a_write_to_a_copy_becomes_one_to_the_tensor_itself(changed):
    def forward(self, x):
        return self.net(x.contiguous().mul_(2)) @ self.table.contiguous().add_(1).clone()

    module = Function(forward, net=linear())
    module.register_buffer("table", randn(4, 4).t())
    model, bare = pair(module)
    for call in range(8):
        for net in (model.module, bare) if call == 5 and "buffer" in changed else ():
            net.table = net.table.contiguous()
        x = randn(8, 3, 4) if call >= 5 and "batch" in changed else randn(8, 4, 3).mT
        twin = x.clone()
        assert_close((model(x), x, model.module.table), (bare(twin), twin, bare.table))
    assert model.report().followed >= 3


@pytest.mark.parametrize("change", [lambda own: own.t_(), lambda own: own.set_(own * 0.9)], ids=["t_", "set_"])
def test_a_change_to_a_weights_strides_or_memory_lasts(change):
    def forward(self, x):
        with torch.no_grad():
            change(self.net.weight)
        return self.net(x)

    model, bare = pair(Function(forward, net=linear()))
    for _ in range(3):
        assert_same_step(model, bare, randn(8, 4))


@pytest.mark.parametrize("since", [0, 5])
@pytest.mark.parametrize("start", [3, 4], ids=["overlapping", "side by side"])
def test_a_write_reaches_the_modules_other_view_of_that_memory(start, since):
    def forward(self, x):
        self.counts.add_(1)
        return self.net(x) * self.scale.clone()

    model, bare = pair(Function(forward, net=linear(), counts=randn(4), scale=randn(4)))
    for call in range(8):
        for net in (model.module, bare) if call == since else ():
            memory = torch.ones(8, device=HOME)
            net.counts, net.scale = memory[:4], memory[start : start + 4]
        assert_same_step(model, bare, randn(8, 4))
    assert bool(model.report().ran_once) == (start == 3)


def test_a_settled_call_sees_a_new_dtype():
    def forward(self, x):
        return self.net(x - x.mean(0) if self.table.dtype == torch.float32 else x)

    model, bare = pair(Function(forward, net=linear(), table=randn(4)))
    for call in range(7):
        for net in (model.module, bare) if call == 5 else ():
            net.table = net.table.float()
        assert_same_step(model, bare, randn(8, 4))
    assert model.report().followed == 3


class Centred(nn.Tanh):
    def forward(self, x):
        return x - x.mean(0)


def test_a_settled_call_sees_a_layers_new_class():
    model, bare = pair(mlp())
    for call in range(8):
        for net in (model.module, bare) if call == 6 else ():
            net[1].__class__ = Centred
        assert_same_step(model, bare, randn(8, 4))
    assert model.report().followed == 4


@pytest.mark.parametrize("rows", [11, 12], ids=["a lane has fewer rows", "the followers give up"])
def test_no_replica_copies_what_the_first_lane_changes_for_a_while(rows, monkeypatch):
    def forward(self, x):
        student = self.net(x)
        self.net.eval()
        teacher = self.net(x)
        if self is model.module:
            time.sleep(0.05)
        self.net.train()
        return student + teacher

    def late(*args):
        time.sleep(0.01)
        return replicate(*args)

    net = Function(lambda self, x: self.net(x) * (1 + self.training), net=linear())
    model, bare = pair(Function(forward, net=net))
    for _ in range(5):
        assert_same_step(model, bare, randn(rows, 4))
    replicate = FollowingRunner.replicate
    monkeypatch.setattr(FollowingRunner, "replicate", late)
    monkeypatch.setattr(Tape, "follow", lambda *_: (Ending.DIFFERS, []))
    assert_same_step(model, bare, randn(rows, 4))
    assert (model.report().followed, model.report().ran_once) == (3, {})


def test_a_parameter_is_one_in_every_lane_and_call():
    def forward(self, x):
        return self.net(x) * sum(isinstance(own, nn.Parameter) for own in (self.net.weight, self.net.bias))

    module = Function(forward, net=linear())
    module.net.bias.requires_grad_(False)
    model, bare = pair(module)
    for _ in range(5):
        assert_same_step(model, bare, randn(11, 4))
    assert (model.report().followed, model.report().ran_once) == (3, {})


def test_a_write_that_begins_with_a_new_length_is_kept_once():
    def forward(self, x):
        if x.shape[1] > 5:
            self.long_calls += 1
        return self.net(x)

    model, bare = pair(Function(forward, net=linear()))
    model.module.long_calls = bare.long_calls = 0
    for length in (2, 3, 4, 5, 6, 7, 7, 3):
        assert_same_step(model, bare, randn(8, length, 4))
        assert model.module.long_calls == bare.long_calls


@pytest.mark.parametrize("large", [False, True])
def test_calls_before_one_backward_add_up_as_with_python_lanes(large, monkeypatch):
    width, found = 512 if large else 4, []
    module, x = Function(lambda self, x: self.net(x), net=linear(width, width), unused=linear()), randn(8, width)
    for follow in "10":
        monkeypatch.setenv("DPFAST_FOLLOW", follow)
        model = wrap(copy.deepcopy(module))
        for _ in range(2):
            sum(model(x * scale).sin().sum() for scale in (1, 2, 3)).backward()
        found.append(grads(model))
    assert_close(*found, rtol=0, atol=0)


def test_backward_takes_the_gil_on_no_other_lanes_thread():
    model, callers = wrap(mlp()), set()
    for _ in range(3):
        loss = model(randn(8, 4)).sum()
    start = Reduction.start
    with (
        mock.patch.object(Reduction, "start", lambda self: callers.add(threading.current_thread()) or start(self)),
        mock.patch.object(Reduction, "deposit", side_effect=AssertionError),
    ):
        loss.backward()
    assert callers == {threading.current_thread()}


@pytest.mark.virtual
def test_the_python_of_a_steady_forward_hardly_grows_with_the_lanes():
    """Each further lane costs a fixed number of Python calls, whatever the size of the model."""

    def calls(layers, count):
        model, x, seen = wrap(nn.Sequential(*(linear() for _ in range(layers))), count), randn(8, 4), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(7):
            with python_calls(seen) if step == 6 else contextlib.nullcontext():
                output = model(x)
            output.sum().backward()
            optimizer.step()
        return len(seen)

    assert calls(40, 4) - calls(40, 2) <= calls(4, 4) - calls(4, 2) + 20


@contextlib.contextmanager
def python_calls(seen):
    sys.setprofile(lambda _, event, __: seen.append(event) if event == "call" else None)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_print_shows_every_lane_in_every_call(capsys):
    model = wrap(Function(lambda _, x: print(x.device) or x * 2))
    for _ in range(4):
        model(randn(8, 4))
    assert capsys.readouterr().out.count("cuda") == 16


@pytest.mark.virtual
def test_a_kernel_that_nothing_announces_is_found_by_the_trial():
    def forward(self, x):
        hidden = self.net(x).detach()
        with torch._C.DisableTorchFunction():  # as C++ would
            address = hidden.data_ptr()
        torch.cuda.synchronize(x.device)
        ctypes.memset(address, 0, hidden.element_size())
        return hidden

    model = wrap(Function(forward, net=linear()))
    for _ in range(4):
        assert model(randn(4, 4))[:, 0].tolist() == [0] * 4
    assert list(model.report().not_followed) == ["a follower did not match Python bit for bit"]


def test_a_number_that_differs_between_the_lanes(monkeypatch):
    def forward(self, x):
        noisy = F.dropout(self.net(x))
        return noisy.masked_fill(x > 5, 0) if (x > 5).any() else noisy

    batches = [(randn(8, 4),) for _ in range(9)]
    for (x,), row in zip(batches[4:], (7, 0, 3, 2, 7), strict=True):
        x[row] = 9
    net = nn.utils.parametrizations.spectral_norm(linear())
    assert assert_bit_for_bit(Function(forward, net=net), batches, monkeypatch).followed >= 2


def test_lanes_that_always_differ_stop_trying():
    model, bare = pair(Function(lambda self, x: self.net(x[x[:, 0] > 0]), net=linear()), 2)
    for _ in range(8):
        x = randn(4, 4)
        x[:, 0] = torch.tensor([1, 1, 1, -1])
        assert_same_step(model, bare, x)
    assert model.report().not_followed == {"the lanes differ in what forward reads from their tensors": 4}


def test_a_new_path_is_tried_before_it_is_trusted():
    model, bare = pair(Function(lambda self, x, call: self.net(x).sin() if call >= 100 else self.net(x), net=linear()))
    followed = []
    for call in (1, 2, 3, 99, 100, 101, 102, 3):
        assert_same_step(model, bare, randn(8, 4), call)
        followed.append(model.report().followed)
    assert followed == [0, 0, 1, 2, 2, 2, 3, 4]


@pytest.mark.virtual
@pytest.mark.without_rules("asserts")
@pytest.mark.parametrize("lane", [0, 2])
def test_an_ops_error_in_any_lane_reaches_the_caller(lane):
    model, bare = pair(nn.Sequential(nn.Embedding(5, 4).to(HOME, torch.float64), linear()))
    good = torch.arange(4, device=HOME)
    for _ in range(3):
        assert_same_step(model, bare, good)
    with pytest.raises(IndexError, match=f"(?s)out of range.*lane {lane}"):
        model(torch.where(good == lane, 9, good))
    assert_same_step(model, bare, good)
    assert model.report().followed == 2


@pytest.mark.virtual
@pytest.mark.without_rules("cublas")
@pytest.mark.parametrize("lane", [0, 2])
def test_running_out_of_memory_in_any_lane_reaches_the_caller(lane):
    model, bare = pair(Function(lambda self, x: self.net(x).repeat(1, 100_000).tanh().mean(1), net=linear()))
    for _ in range(3):
        assert_same_step(model, bare, randn(32, 4))
    torch.cuda.empty_cache()
    vgpu.set_memory([torch.cuda.memory_reserved(at) + (32 << 20 if at == lane else 1 << 30) for at in range(8)])
    with pytest.raises(torch.OutOfMemoryError, match=f"lane {lane} on cuda:{lane}"):
        model(randn(32, 4))
    vgpu.set_memory([1 << 34] * 8)
    assert_same_step(model, bare, randn(32, 4))
    assert model.report().followed == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_first_lanes_python_may_stop_at_any_op(error):
    def forward(self, x):
        hidden = self.net(x)
        if signal.getsignal(signal.SIGTERM) is signal.SIG_IGN:  # which no guard sees
            raise error
        return hidden.sin()

    model, bare = pair(Function(forward, net=nn.Sequential(*(mlp(norm=False) for _ in range(8)))))
    for _ in range(3):
        assert_same_step(model, bare, randn(8, 4))
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with pytest.raises(error):
            model(randn(8, 4))
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert_same_step(model, bare, randn(8, 4))
    assert model.report().followed == 2


@pytest.mark.without_rules("cublas")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_no_peak_of_memory_grows(mode, monkeypatch):
    module, x, peaks = nn.Sequential(*(mlp(64) for _ in range(8))), randn(4096, 64), []
    for follow in "10":
        monkeypatch.setenv("DPFAST_FOLLOW", follow)
        model = wrap(module)
        gc.collect()
        for device in lanes(4):
            torch.cuda.reset_peak_memory_stats(device)
        with mode():
            for _ in range(4):
                model(x)
        peaks.append([torch.cuda.max_memory_allocated(device) for device in lanes(4)])
        assert model.report().followed == 2 * int(follow)
        del model
    assert all(followed <= python + 1024 for followed, python in zip(*peaks, strict=True))


@pytest.mark.virtual
@pytest.mark.parametrize("start", [0, 100])
def test_a_product_for_which_forward_turns_tf32_off_is_exact_in_every_lane(start, request):
    matmul = torch.backends.cuda.matmul

    def forward(self, x, call):
        before, matmul.allow_tf32 = matmul.allow_tf32, call < start
        try:
            return x @ self.one
        finally:
            matmul.allow_tf32 = before

    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = True
    model, x = wrap(Function(forward, one=torch.ones(1, 1, device=HOME))), torch.full((8, 1), 1 + 2**-12, device=HOME)
    for call in (*range(1, start, 25), *range(start, start + 4)):
        output = model(x, call)
        assert (output.unique().tolist(), matmul.allow_tf32) == ([1 if call < start else 1 + 2**-12], True)
    assert "changes one of torch's switches" in str(model.report().not_followed)


def test_a_forward_that_puts_shared_state_back_is_followed(monkeypatch):
    shared, watches, real = {"scale": 1}, [], guard.Watch

    def forward(self, x):
        shared["scale"] *= 2
        try:
            return self.layer(x) * shared["scale"]
        finally:
            shared["scale"] //= 2

    monkeypatch.setattr(guard, "Watch", lambda *given: watches.append(1) or real(*given))
    model, bare = pair(Function(forward, layer=linear()))
    for _ in range(6):
        assert_same_step(model, bare, randn(8, 4))
    assert (model.report().followed, len(watches)) == (4, 1)
