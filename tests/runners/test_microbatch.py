import contextlib
import functools
import gc
import itertools
import queue
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast import _torch
from dpfast.lanes import FREE_THREADED
from tests import vgpu
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, wrap
from tests.replays import OnReplicas


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("outputs", ["gathered", "sharded"])
def test_one_loss_over_all_rows(count, outputs):
    module = Function(lambda self, x, shift: self.net(x * 2 + shift), net=mlp())
    model, bare = pair(module, count, micro_batch=2, outputs=outputs)
    x, shift, results = randn(11, 4).requires_grad_(), randn(1, 4).requires_grad_(), []
    for net in (model, bare):
        output = net(x * 1, shift)
        results.append(torch.autograd.grad((output @ output.T).logsumexp(1).sum(), [x, shift, *net.parameters()]))
    assert_close(*results, **EXACT)
    assert not model.report().ran_once


@pytest.mark.parametrize("where", ["device", "cpu", "python", "numpy"])
def test_random_numbers_replay(where):
    def forward(self, x):
        if where in ("python", "numpy"):
            return self.net(x).tanh() * (random if where == "python" else np.random).random()
        return self.net(x).tanh() * torch.rand(x.shape, device=x.device if where == "device" else "cpu").to(x)

    model, x = wrap(OnReplicas(forward, net=linear()), micro_batch=2), randn(15, 4)
    output = model(x)
    state = torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)
    hidden = model.module.net(x).tanh()
    expected = torch.autograd.grad((hidden * (output / hidden).detach()).sum(), model.module.net.weight)
    assert_close(model.module.net.weight.grad, expected[0], **EXACT)


def test_statistics_move_once_for_each_micro_batch():
    module = nn.Sequential(linear(), *mlp(norm=True))
    model, bare = pair(module, 1, micro_batch=3)
    x = randn(9, 4)
    output = model(x)
    model.eval()  # the recomputation must not notice
    output.sin().sum().backward()
    torch.cat([bare(part) for part in x.split(3)]).sin().sum().backward()
    assert module[2].num_batches_tracked == 3
    assert_close(module.state_dict(), bare.state_dict(), **EXACT)
    assert_close(grads(model), grads(bare), **EXACT)


CALLS = 0


def count_in_a_global(self):
    global CALLS
    CALLS += 1
    return CALLS


def assign(self):
    self.calls += 1
    return self.calls


def rebind(self):
    self.net.bias.data = self.net.bias.data + 1
    self.total.data = self.total.data + 1
    return self.total.clone()


def average(self):
    with torch.no_grad():
        self.teacher.weight.lerp_(self.net.weight, 0.5)
    return self.teacher.weight.sum()


WRITES = {
    "buffer": lambda self: self.total.add_(1).clone(),
    "weight": lambda self: self.net.weight.data.mul_(0.9).sum(),
    "rebound": rebind,
    "teacher": average,
    "spectral norm": lambda self: self.spectral.weight.sum(),
    "attribute": assign,
    "list": lambda self: self.log.append(0) or len(self.log),
    "global": count_in_a_global,
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("write", WRITES)
def test_what_forward_writes_is_written_once_a_call(write, count):
    global CALLS
    layers = {"net": linear(), "teacher": linear().requires_grad_(False)}
    layers["spectral"] = nn.utils.parametrizations.spectral_norm(linear(), n_power_iterations=1)
    module = Function(lambda self, x: (WRITES[write](self) * self.net(x)).sin(), calls=0, log=[], **layers)
    module.register_buffer("total", randn(()))
    (model, bare), batches, results = pair(module, count, micro_batch=2), randn(4, 6, 4), []
    for net, own in ((model, module), (bare, bare)):
        CALLS = 0
        outputs = [net(x) for x in batches[:2]]
        sum(outputs).sum().backward()
        with torch.no_grad():
            outputs += [net(x) for x in batches[2:]]
        results.append((outputs, grads(own), own.state_dict(), own.calls, len(own.log), CALLS))
    assert_close(*results, **EXACT)
    assert not model.report().ran_once


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x - x.mean(0)),
        lambda self, x: self.net(x) + self.total.add_(x.sum()),
        lambda self, x: self.net(x.mul_(2)),
    ],
)
def test_a_forward_that_needs_all_rows_does_without_micro_batches_and_says_so(forward, count):
    module = Function(forward, net=linear())
    module.register_buffer("total", randn(()))
    (model, bare), x = pair(module, count, micro_batch=2), randn(8, 4)
    results = [(net(own), own, list(net.buffers())) for net, own in ((model, x.clone()), (bare, x))]
    assert_close(*results, **EXACT)
    assert "did without micro_batch" in repr(model.report())


@pytest.mark.parametrize("where", [HOME.type, "cpu"])
def test_a_branch_and_a_draw_for_the_whole_batch_hold_in_the_recomputation(where):
    def forward(self, x):
        return F.dropout(x * torch.rand((), device=where).to(x.device) * (2 if (x > 1).any() else 3))

    model, x = scaled(forward, build=Function), torch.ones(6, 8, dtype=torch.float64, device=HOME)
    x[4, 0] = 2
    for _ in range(2):
        assert_linear_in_the_scale(model, x)
    assert len((model(x) / x).unique()) == 2


class Centred(torch.autograd.Function):
    """Only its backward mixes rows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] - ctx.saved_tensors[0].mean(0))


class Squared(Centred):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [Centred, Squared])
def test_the_backward_of_a_function_is_watched_too(function):
    model, bare = pair(Function(lambda self, x: function.apply(self.net(x)), net=linear()), 2, micro_batch=2)
    assert_same_step(model, bare, randn(8, 4))
    assert bool(model.report().ran_once) == (function is Centred)


def test_autocast_holds_in_the_recomputation():
    model, bare = pair(mlp().float(), 2, micro_batch=2)
    x = randn(8, 4).float().requires_grad_()
    with torch.autocast(HOME.type, torch.bfloat16):
        outputs = model(x), bare(x)
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def test_inference_and_a_step_that_comes_too_early():
    model, bare = pair(mlp(), micro_batch=1)
    with torch.inference_mode():
        assert_same_step(model, bare, randn(9, 4))
    loss = model(randn(8, 4)).sum()
    with torch.no_grad():
        model.module[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assert_linear_in_the_scale(model, *args):
    """For an output that is proportional to `scale`, which is 1: its gradient is the output's own sum."""
    model.zero_grad()
    output = model(*args)
    output.sum().backward()
    assert_close(model.module.scale.grad, output.sum(), **EXACT)
    assert not model.report().ran_once


def scaled(forward, count=2, build=OnReplicas, legacy=False, **attributes):
    """Forward gives the factor of each row. By default it asks for its lane, so that no proof is needed."""
    scale = nn.Parameter(torch.ones((), dtype=torch.float64, device=HOME))
    module = build(lambda self, x, *args: forward(self, x, *args) * self.scale, scale=scale, **attributes)
    return wrap(module, count, micro_batch=1, legacy=legacy)


@contextlib.contextmanager
def another_thread(work=lambda: None):
    """Yields a function that has the thread do its work once."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda: pool.submit(work).result()


DRAWS = {
    "device": lambda: torch.rand((), dtype=torch.float64, device=HOME.type).item(),
    "cpu": lambda: torch.rand((), dtype=torch.float64).item(),
    "python": random.random,
    "numpy": np.random.random,
}


@pytest.mark.parametrize("where", DRAWS)
def test_another_threads_generator_is_never_rewound(where):
    drawn = queue.SimpleQueue()  # what a recomputation adds to a list is taken back
    dropout = where != "device" and HOME.type == "cuda"
    with another_thread(lambda: drawn.put(DRAWS[where]())) as load:
        model = scaled(lambda self, x: load() or F.dropout(x, 0.5, dropout))
        for _ in range(2):
            assert_linear_in_the_scale(model, randn(4, 8))
    numbers = [drawn.get() for _ in range(drawn.qsize())]
    assert len(set(numbers)) == len(numbers) >= 16


@pytest.mark.parametrize("where", DRAWS)
def test_forwards_own_draws_replay_beside_an_idle_thread(where):
    model = scaled(lambda self, x: x * DRAWS[where]())
    with another_thread():
        for _ in range(2):
            assert_linear_in_the_scale(model, randn(4, 8))


def test_draws_that_another_thread_has_come_between_are_refused():
    runs = itertools.count()
    with another_thread(random.random) as load:
        model = scaled(lambda self, x: x * ((next(runs) or load()) * 0 + random.random()), 1)
        with pytest.raises(RuntimeError, match="give any other thread a generator of its own"):
            model(randn(2, 8)).sum().backward()


@pytest.mark.parametrize("make", [torch.Generator, random.Random, np.random.default_rng])
def test_a_generator_of_the_users_own_replays(make):
    def forward(self, x, generator):
        return x * (generator.random() if hasattr(generator, "random") else torch.rand((), generator=generator))

    assert_linear_in_the_scale(scaled(forward), randn(4, 8), make())


@pytest.mark.virtual
def test_rnn_dropout_replays():
    vgpu.enforce("cudnn")
    model = scaled(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 8, 2, dropout=0.5).to(HOME, torch.float64))
    for _ in range(2):
        assert_linear_in_the_scale(model, randn(4, 4))


@pytest.mark.skipif(len(set(lanes(2))) < 2, reason="needs 2 GPUs")
def test_lanes_run_at_once_when_forward_draws_nothing_on_the_host():
    meet = [int]
    model = scaled(lambda self, x: F.dropout(x * (meet[0]() * 0 + 1)))
    model(randn(4, 8))
    meet[0] = threading.Barrier(2, timeout=10).wait
    assert model(randn(4, 8)).shape == (4, 8)


def test_a_backward_inside_forward_runs_it_no_further_time():
    calls = itertools.count()

    def forward(self, x):
        next(calls)
        energy = F.dropout(x.requires_grad_() * self.scale)
        return energy, torch.autograd.grad(energy.sum(), x, create_graph=True)[0]

    model = wrap(OnReplicas(forward, scale=nn.Parameter(torch.ones(16, device=HOME))), 2, micro_batch=1)
    energy, force = model(torch.ones(4, 16))
    assert torch.equal(energy, force)
    assert next(calls) == 4
    force.sum().backward()
    assert_close(model.module.scale.grad, force.sum(0))


@pytest.mark.parametrize("size", [4, 1 << 17])
def test_a_buffer_written_through_data_is_seen_as_it_was(size):
    def forward(self, x):
        factor = self.codes[0].clone()
        self.codes.data.mul_(2)
        return x * factor

    model = scaled(forward)
    model.module.register_buffer("codes", torch.ones(size, device=HOME))
    assert_linear_in_the_scale(model, randn(4, 2))
    assert model.module.codes[0] == 4


def test_a_weight_that_forward_writes_is_right_or_refused():
    def model_that(write):
        return scaled(lambda self, x: (write(self.net.weight.data), self.net(x))[1], 1, net=linear())

    assert_linear_in_the_scale(model_that(lambda weight: weight.clamp_(-0.1, 0.1)), randn(4, 4))
    model = model_that(lambda weight: weight.mul_(2))
    output = model(randn(4, 4))
    before = model.module.net.weight.clone()
    with pytest.raises(RuntimeError, match="writes to a parameter"):
        output.sum().backward()
    assert torch.equal(model.module.net.weight, before)


class Meter:
    def __init__(self, history):
        self.count, self.history = 0, history


@pytest.mark.parametrize("length", [0, 2000])
def test_objects_are_read_as_they_were_and_written_once(length):
    def forward(self, x, out):
        self.meter.count += 1
        self.meter.history.append(0)
        out["calls"] = out.get("calls", 0) + 1
        return x * self.meter.count * len(self.history) * self.settings["inner"].heat

    history, inner, out = [0] * length, types.SimpleNamespace(heat=2.0), {}
    model = scaled(forward, 1, meter=Meter(history), history=history, settings={"inner": inner})
    output = model(randn(3, 2), out)
    inner.heat = 5.0
    output.sum().backward()
    assert_close(model.module.scale.grad, output.sum(), **EXACT)
    assert (model.module.meter.count, len(history) - length, out, inner.heat) == (3, 3, {"calls": 3}, 5.0)


SEEN = []


class Collector:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, module, args, output):
        self.seen.append(output)


HOOKS = {
    "closure": lambda seen: lambda module, args, output: seen.append(output),
    "default": lambda seen: lambda module, args, output, seen=seen: seen.append(output),
    "global": lambda seen: lambda module, args, output: SEEN.append(output),
    "partial": lambda seen: functools.partial(lambda seen, module, args, output: seen.append(output), seen),
    "object": Collector,
    "method": lambda seen: Collector(seen).__call__,
}


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_collects_each_micro_batch_once(kind, legacy):
    model = scaled(lambda self, x: self.net(x), legacy=legacy, net=linear())
    model.module.net.register_forward_hook(HOOKS[kind](SEEN))
    assert_linear_in_the_scale(model, randn(4, 4))
    count = len(SEEN)
    SEEN.clear()
    assert count == 4


def test_a_hook_may_fill_a_dict_that_forward_reads():
    features, net = {}, linear()
    net.register_forward_hook(lambda module, args, output: features.update(last=output))
    model = scaled(lambda self, x: (self.net(x), self.features["last"])[1], 1, net=net, features=features)
    assert_linear_in_the_scale(model, randn(3, 4))


def test_a_forward_that_takes_another_path_or_overwrites_an_activation_is_refused():
    runs = itertools.count(1)
    with pytest.raises(RuntimeError, match="did not do the same"):
        scaled(lambda self, x: x[:, : next(runs)], 1)(randn(1, 4)).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaled(lambda self, x: self.net(x).sigmoid().add_(1), net=linear())(randn(2, 4)).sum().backward()


def test_two_backward_passes_an_inner_checkpoint_and_an_inner_wrapper():
    def forward(self, x):
        return checkpoint(
            lambda x: F.dropout(self.net(x)), inner(x.repeat(2, 1)).sum(0, keepdim=True), use_reentrant=False
        )

    inner, model = wrap(nn.Dropout(), 2), scaled(forward, 1, net=linear())
    output = model(randn(4, 4))
    for keep in (True, False):
        assert_close(torch.autograd.grad(output.sum(), model.module.scale, retain_graph=keep)[0], output.sum(), **EXACT)


@pytest.mark.virtual
def test_memory_is_one_micro_batchs_and_is_freed_without_the_collector():
    model = scaled(lambda self, x: self.net(x).repeat(1, vgpu.MIB // 32).tanh().mean(1), 1, Function, net=linear())
    x = randn(8, 4)
    model(x).sum().backward()
    with vgpu.trace() as one_row:
        model.module(x[:1]).sum().backward(retain_graph=True)
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        with vgpu.trace() as trace:
            model(x).sum().backward(retain_graph=True)
        if FREE_THREADED:  # only autograd's thread can free what it has left in the graph that was retained
            _torch.visit_autograd_threads([HOME.index])
        assert trace.peak_bytes[0] < one_row.peak_bytes[0] + vgpu.MIB // 2
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
