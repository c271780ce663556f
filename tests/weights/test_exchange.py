"""The memory that the exchange takes, and what a fault in the middle of one leaves behind."""

import contextlib
import copy
import gc
import inspect
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpfast
from dpfast.links import Route, collectives, issue
from dpfast.weights import buckets, reducer
from tests import vgpu
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap

MIB = 1 << 20


@pytest.fixture
def every_weight_is_large(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    monkeypatch.setattr(reducer, "LARGE_BYTES", 1)


@pytest.mark.virtual
@pytest.mark.parametrize("calls", [1, 3])
def test_one_large_weight_fills_no_gpu_more_than_under_data_parallel(backend, calls):
    def fullest(wrapper):
        gc.collect()
        base = [torch.cuda.memory_allocated(device) for device in range(4)]
        model = wrapper(nn.Sequential(nn.Embedding(4096, 256), nn.Linear(256, 8)).cuda(), [0, 1, 2, 3])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with vgpu.trace() as trace:
                sum(model(torch.randint(4096, (8, 4))).sum() for _ in range(calls)).backward()
                optimizer.step()
                optimizer.zero_grad()
        return max(peak - before for peak, before in zip(trace.peak_bytes, base, strict=False)), trace

    (theirs, _), (ours, trace) = fullest(nn.DataParallel), fullest(dpfast.FastDataParallel)
    assert ours <= theirs + MIB // 16
    assert 4 * MIB < trace.total("bytes 1>0") < 5 * MIB  # the calls' gradients add up on the lanes


@pytest.mark.usefixtures("every_weight_is_large")
@pytest.mark.parametrize("holder", ["a hook", "another weight", "a larger tensor", "a broadcast", "nothing"])
def test_a_gradient_that_travels_as_it_is_is_never_written_under_its_holder(backend, holder):
    seen = []

    def forward(self, x):
        first, second = self.first, self.second
        if holder == "a hook":
            first.register_hook(lambda grad: seen.append((grad, grad.clone())))
        weight = {
            "another weight": lambda: first + second,
            "a larger tensor": lambda: torch.cat([first, second], 1)[:, 2:6],
            "a broadcast": lambda: first.sum() * second,
        }.get(holder, lambda: first * second)()
        return x @ weight

    model, bare = pair(Function(forward, first=nn.Parameter(randn(4, 4)), second=nn.Parameter(randn(4, 4))), 3)
    x = randn(6, 4)
    for net in (model, bare):
        (net(x).sin().sum() + net(2 * x).cos().sum()).backward()
    assert_close(grads(model), grads(bare), **EXACT)
    assert all(torch.equal(*kept) for kept in seen)


@pytest.mark.parametrize("order", ["together", "one by one", "one is dropped", "other accumulators"])
def test_calls_that_await_one_backward(order):
    model, bare = pair(mlp())
    batches, results = [randn(rows, 4) for rows in (8, 2, 7)], []
    for net in (model, bare):
        losses = [net(x).square().sum() for x in batches[:2]]
        if order == "other accumulators":
            net.float().double()
        losses.append(net(batches[2]).square().sum())
        if order == "one by one":
            for loss in losses:
                loss.backward()
        elif order == "other accumulators":
            results.append(torch.autograd.grad(losses[2], list(net.parameters())))
        else:
            sum(losses[order == "one is dropped" :]).backward()
    assert_close(grads(model), grads(bare), **EXACT)
    assert_close(results[:1], results[1:], **EXACT)


def test_legacy_gives_unused_weights_zeros(every_weight_is_large):
    module = Function(lambda self, x: self.used(x), used=linear(), idle=linear())
    wrap(module, legacy=True)(x := randn(8, 4)).sum().backward()
    assert_close(module.used.weight.grad, x.sum(0).expand(4, 4))
    assert_close(module.idle.weight.grad, torch.zeros_like(module.idle.weight))


def test_resizing_a_buffer_leaves_its_neighbours_alone():
    def forward(self, x):
        self.grows.resize_(64).fill_(2)
        return x * self.after * self.grows[-1] + self.attribute

    module = Function(forward, attribute=randn(4))
    module.register_buffer("grows", randn(1))
    module.register_buffer("after", randn(4))
    model, bare = pair(module)
    for _ in range(2):
        assert_same_step(model, bare, randn(8, 4))


def test_a_compiled_module_may_write_to_buffers_and_weights():
    def forward(self, x):
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.3, 0.3)
            self.net[0].bias.clamp_(-0.3, 0.3)
        return self.net(x)

    module = Function(forward, net=mlp(norm=True))
    bare, model = copy.deepcopy(module), wrap(torch.compile(module, backend="aot_eager"), 2)
    x = randn(4, 4)
    for _ in range(2):
        output = model(x.repeat(2, 1))
        output.sin().sum().backward()
        assert_close(output, bare(x).repeat(2, 1), **EXACT)
    assert_close(module.state_dict(), bare.state_dict(), **EXACT)


@pytest.mark.virtual
@pytest.mark.parametrize("peer_access", [True, False])
@pytest.mark.parametrize("optimizer_is_sharded", [False, True])
def test_memory_is_flat_however_far_the_host_runs_ahead(peer_access, optimizer_is_sharded):
    layers = [nn.AdaptiveAvgPool2d((1, 512)), *(nn.Linear(512, 512) for _ in range(2))]
    model = wrap(nn.Sequential(*layers).to(HOME), 3, peer_access=peer_access)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    if optimizer_is_sharded:
        optimizer = dpfast.ShardedOptimizer(model.parameters(), torch.optim.SGD, devices=lanes(3), lr=1e-3)
    x = torch.randn(3, 256, 512)
    vgpu.set_host_ahead()

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x)[:, 0].sum().backward()
            optimizer.step()
        return [torch.cuda.memory_reserved(device) for device in lanes(3)], vgpu.pinned_bytes()

    early = run(5)
    assert run(15) == early


@pytest.mark.virtual
def test_scratch_memory_that_is_outgrown_is_freed_though_a_sum_holds_it(backend):
    devices, route = tuple(lanes(2)), Route()
    terms = [torch.ones(MIB // 2, device=device) for device in devices]
    gc.collect()
    torch.cuda.empty_cache()
    held, before = [], torch.cuda.memory_allocated(devices[1])
    with vgpu.trace() as trace:
        for nbytes in (MIB, 2 * MIB):
            builder = collectives.start(devices, route)
            spans = [builder.buffer(device, nbytes) for device in devices]
            collectives.reduce(builder, spans, torch.float32, spans[1], torch.float32)
            builder.give_back(spans)
            held.append(issue(builder.build(), terms, route))
    assert trace.peak_bytes[1] - before == 2 * MIB
    assert terms[1].view(2, -1).mean(1).tolist() == [3, 2]


@pytest.mark.virtual
def test_pinned_memory_does_not_grow_with_the_model_and_a_pinned_batch_is_not_staged():
    def step(rows, x):
        table = nn.Parameter(torch.zeros(rows, 1024, device=HOME))
        model = wrap(Function(lambda self, x: x.sum(1) * self.table[0, 0], table=table), 2, peer_access=False)
        output = model(x)
        x.zero_()  # the race checker sees it if an upload may still be running
        output.sum().backward()
        return output

    step(1, torch.ones(2, 1))
    large = torch.ones(2, 9 * MIB).pin_memory()  # no cached block has the size of a half of it
    before = vgpu.pinned_bytes()
    assert step(10240, large).tolist() == [0, 0]
    assert vgpu.pinned_bytes() - before < MIB // 16


class CtrlC:
    """Strikes where Python looks for signals, as a function starts or a builtin returns, in the exchange's code."""

    FILES = tuple(str(Path(dpfast.__file__).parent / name) for name in ("links", "replicas", "weights", "stepping.py"))

    def __init__(self, chance):
        self.chance, self.chances = chance, 0

    def __call__(self, frame, event, builtin):
        code = frame.f_code
        if event not in ("call", "c_return") or not code.co_filename.startswith(self.FILES):
            return
        # Python drops an exception in a finalizer, and holds back a signal while it takes a lock.
        # A loan is settled by whichever thread ends the backward pass, so that would change the count from run to run.
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if code.co_flags & inspect.CO_GENERATOR or callers & {"settle", "__del__"}:
            return
        self.chances += getattr(builtin, "__name__", "") != "__enter__"
        if self.chances == self.chance:
            raise KeyboardInterrupt

    def __enter__(self):
        sys.setprofile(self)

    def __exit__(self, *_):
        sys.setprofile(None)


@pytest.mark.parametrize("devices", [lanes(3), ["cpu"] * 3], ids=["forward", "backward too"])
@pytest.mark.parametrize("peer_access", [True, False])
def test_ctrl_c_anywhere_in_an_exchange_is_raised_and_the_next_step_is_right(
    backend, monkeypatch, devices, peer_access
):
    """On GPUs, the calling thread's only part in backward is to start the sums."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 160)
    module, x = mlp().to(devices[0]), randn(6, 4).to(devices[0])
    model, bare = dpfast.FastDataParallel(module, devices, peer_access=peer_access), copy.deepcopy(module)

    def step(net, fault):
        net.zero_grad()
        for parameter in net.parameters():
            parameter.detach().neg_()
        with fault:
            net(x).sin().sum().backward()

    for _ in range(6):
        step(model, whole := CtrlC(-1))
    for chance in range(1, whole.chances * 9 // 10, whole.chances // 17):
        with pytest.raises(KeyboardInterrupt):
            step(model, CtrlC(chance))
        bare.load_state_dict(module.state_dict())
        for net in (model, bare):
            step(net, contextlib.nullcontext())
        assert_close(grads(model), grads(bare), **EXACT)


@pytest.mark.virtual
@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.without_rules("cublas")
def test_running_out_of_memory_in_an_exchange_is_raised_and_the_next_step_is_right(device):
    model, bare = pair(nn.Sequential(linear(4, 512), linear(512, 512), linear(512, 512)), 3)
    x, outcomes = randn(3, 4), set()
    bare(x).sum().backward()
    for spare in (0, 2, 4, 22, 24, 64):
        model.zero_grad()
        model.load_state_dict({f"module.{name}": value for name, value in bare.state_dict().items()})
        loss = model(x).sum()
        gc.collect()
        torch.cuda.empty_cache()
        sizes = [16 * vgpu.GIB] * torch.cuda.device_count()
        sizes[device] = torch.cuda.memory_reserved(device) + spare * MIB
        vgpu.set_memory(sizes)
        try:
            loss.backward()
            outcomes.add("fits")
        except torch.OutOfMemoryError:
            outcomes.add("raises")
            vgpu.reset()
            model.zero_grad()
            model(x).sum().backward()
        vgpu.reset()
        assert_close(grads(model), grads(bare), **EXACT)
    assert outcomes == {"fits", "raises"}
