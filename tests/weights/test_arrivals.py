"""Weights arrive while forward runs, and none is read or written before it is there."""

import concurrent.futures
import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpfast import current_lane
from dpfast._torch import stream_uses
from dpfast.links import streams
from dpfast.weights import broadcast, buckets
from tests import vgpu
from tests.oracle import HOME, Function, assert_same_step, linear, mlp, pair, randn, wrap

pytestmark = pytest.mark.virtual


@pytest.fixture(autouse=True)
def _a_bucket_for_each_layer(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 160)
    torch._dynamo.utils.counters.clear()  # once anything is compiled, lanes wait for all their weights at once


def clipped(self, x):
    self.last.weight.data.clamp_(-0.1, 0.1)
    return self.last(x)


def pickled(self, x):
    current_lane()  # the watch cannot tell that what is unpickled is the lane's own
    return x @ pickle.loads(pickle.dumps(self.last._parameters))["weight"].detach()


READS = {
    "in order": lambda self, x: self.last(self.first(x)),
    "from another module": lambda self, x: F.linear(x, self.last.weight),
    "parameters()": lambda self, x: x * sum(parameter.sum() for parameter in self.parameters()),
    "state_dict()": lambda self, x: self.first(x) @ self.state_dict()["last.weight"],
    "a copy of the dict": lambda self, x: x @ {**self.last._parameters}["weight"],
    "an update from the dict": lambda self, x: x @ ({} | self.last._parameters)["weight"],
    "a copy of the module": pickled,
    "functional_call": lambda self, x: torch.func.functional_call(self.last, {"bias": x.new_zeros(4)}, x),
    "a closure": lambda self, x: self.closure(x),
    "a list": lambda self, x: x @ self.listed[0],
    "a buffer": lambda self, x: x * self.scale,
    "a write": clipped,
}


def three_steps(read, **options):
    modules = [Function(READS[read], first=linear(), middle=linear(), last=linear())]
    modules[0].register_buffer("scale", randn(4))
    model, bare = pair(modules[0], 3, **options)
    for module in (model.module, bare):
        weight = module.last.weight
        if read == "a closure":
            module.closure = lambda x, weight=weight: x @ weight
        module.listed = [weight] if read == "a list" else []
    for _ in range(3):
        for tensor in [*model.parameters(), *model.buffers(), *bare.parameters(), *bare.buffers()]:
            tensor.detach().mul_(1.5)
        assert_same_step(model, bare, randn(6, 4))
    assert bool(model.report().ran_once) == bool(options)


@pytest.mark.parametrize("read", READS)
def test_no_way_of_reading_a_weight_comes_too_early(backend, read):
    three_steps(read)


@pytest.mark.parametrize("read", READS)
def test_nor_in_a_call_that_runs_once(read):
    three_steps(read, whole_batch=True)


@pytest.mark.parametrize("read", READS)
@pytest.mark.usefixtures("python_lanes")
def test_without_its_wait_each_way_is_a_race(monkeypatch, read):
    monkeypatch.setattr(broadcast.WeightEvents, "wait_for", lambda *_: None)
    with vgpu.trace(expect_races=True) as trace:
        three_steps(read)
    assert trace.races


@contextlib.contextmanager
def switched(side, get, set_stream):
    own = get()
    set_stream(side)
    yield
    set_stream(own)


def by_event(side):
    """This asks for no stream."""
    event = torch.Event("cuda")
    event.record()
    event.wait(side)


# Each has the class of the side stream, how it comes to follow the lane's, and how it is made current.
FORKS = {
    "torch.cuda": (torch.cuda.Stream, lambda side: side.wait_stream(torch.cuda.current_stream()), torch.cuda.stream),
    "set_stream": (
        torch.cuda.Stream,
        by_event,
        lambda side: switched(side, lambda: streams.of(side.device), torch.cuda.set_stream),
    ),
    "with": (torch.cuda.Stream, by_event, lambda side: side),
    "no fork": (torch.cuda.Stream, lambda side: None, torch.cuda.stream),
    "accelerator": (
        lambda: torch.Stream("cuda"),
        by_event,
        lambda side: switched(side, lambda: streams.of(side.device), torch.accelerator.set_stream),
    ),
    "torch.Stream": (
        lambda: torch.Stream("cuda"),
        lambda side: side.wait_stream(torch.accelerator.current_stream()),
        lambda side: side,
    ),
    "default_stream": (
        lambda: torch.Stream("cuda"),
        lambda side: side.wait_stream(torch.cuda.default_stream()),
        lambda side: side,
    ),
    "unseen": (lambda: torch.Stream("cuda"), by_event, lambda side: side),
}


def on_a_side_stream(self, fork, when):
    """The stream is forked before any weight is read. The last one is then first read on the lane's own stream."""
    make, follow, enter = FORKS[fork]
    follow(side := make())
    weight = self.last.weight
    with enter(side):
        doubled = 2 * (weight if when == "before" else self.last.weight)
    side.synchronize()
    return doubled


def late_fork(fork, when, sent=True, run=lambda function, *args: function(*args), **options):
    def forward(self, x, forks):
        return x @ run(on_a_side_stream, self, fork, when) if forks else self.last(self.first(x))

    model, bare = pair(Function(forward, first=linear(), last=linear()), 2, **options)
    for forks in (False, False, False, True):
        for parameter in [*model.parameters(), *bare.parameters()]:
            (parameter.detach() if sent else parameter.data).mul_(0.9)  # through `.data`, the lane mends its own copy
        torch.cuda.synchronize(HOME)  # or a stream that never forks would race with that, on one device too
        with torch.no_grad():
            assert_same_step(model, bare, randn(4, 4), forks)


CASES = [(fork, when) for fork in FORKS for when in ("before", "after") if (fork, when) != ("unseen", "before")]


@pytest.mark.parametrize(("fork", "when"), CASES)
def test_a_stream_that_is_first_used_in_a_late_call(fork, when):
    late_fork(fork, when)


@pytest.mark.parametrize(("fork", "when"), CASES)
def test_without_its_wait_each_stream_is_in_a_race(monkeypatch, fork, when):
    monkeypatch.setattr(broadcast.WeightEvents, "on_stream_use", lambda _: None)
    with vgpu.trace(expect_races=True) as trace:
        late_fork(fork, when)
    assert trace.races


@pytest.mark.parametrize("options", [{"sent": False}, {"micro_batch": 1}, {"whole_batch": True}], ids=str)
def test_a_stream_that_never_forks_finds_the_weights_there_in_any_kind_of_call(options):
    late_fork("no fork", "before", **options)


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_tower_that_trains_on_a_side_stream(whole_batch):
    def forward(self, x):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        first = self.first(x)
        with torch.cuda.stream(side):
            last = self.last(x * 2)
        torch.cuda.current_stream().wait_stream(side)
        return first + last

    model, bare = pair(Function(forward, first=linear(), last=linear()), 3, whole_batch=whole_batch)
    for _ in range(3):
        assert_same_step(model, bare, randn(6, 4))


def test_a_stream_on_a_thread_that_forward_starts():
    def run(function, module, *args):
        def on_device():
            with torch.cuda.device(device):
                return function(module, *args)

        device = torch.cuda.current_device()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(on_device)).result()

    late_fork("torch.cuda", "before", run=run)


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": True}, {"graphs": True}], ids=str)
def test_dpfasts_own_streams_do_not_end_the_overlap(monkeypatch, backend, options):
    model, uses = wrap(mlp(norm=True), 2, **options), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        if step == 4:
            monkeypatch.setattr(broadcast.WeightEvents, "on_stream_use", uses.append)
        model(randn(4, 4)).sum().backward()
        optimizer.step()
    torch.cuda.current_stream()  # nobody listens between calls
    assert uses == []


def test_canary_stream_uses():
    class Listener:
        uses = 0

        def on_stream_use(self):
            self.uses += 1

    listener, own, side = Listener(), torch.cuda.current_stream(), torch.cuda.Stream()
    assert stream_uses.listen(listener)
    for use in (
        *(torch.cuda.current_stream, torch.cuda.default_stream, torch.accelerator.current_stream),
        *(lambda: torch.accelerator.set_stream(side), lambda: torch.cuda.set_stream(own)),
    ):
        before = listener.uses
        use()
        assert listener.uses > before
    before = listener.uses
    with side:
        assert listener.uses > before
    stream_uses.stop_listening(listener)


compiled_head = torch.compile(lambda module, x: module(x), backend="eager")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(linear(), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double().to(HOME)),
        lambda: Function(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4, batch_first=True).double().to(HOME)),
        lambda: Function(lambda self, x: compiled_head(self.last, x), first=linear(), last=linear()),
    ],
    ids=["attention", "rnn", "compiled function"],
)
def test_modules_that_reach_their_weights_in_ways_of_their_own(make):
    module = make()
    module.register_forward_hook(lambda *_: None)  # dynamo needs the lanes to take turns
    model, bare = pair(module, 3)
    for _ in range(4):
        for parameter in [*model.parameters(), *bare.parameters()]:
            parameter.detach().mul_(0.9)
        assert_same_step(model, bare, randn(6, 2, 4))


def test_a_function_that_is_first_compiled_in_a_late_call():
    late = torch.compile(lambda module, x: module(x).tanh(), backend="eager")
    model, bare = pair(Function(lambda self, x, call: call(self.last, x), first=linear(), last=linear()), 2)
    model.module.register_forward_hook(lambda *_: None)
    for call in [nn.Module.__call__] * 3 + [late] * 2:
        for parameter in [*model.parameters(), *bare.parameters()]:
            parameter.detach().mul_(0.9)
        assert_same_step(model, bare, randn(6, 4), call)


def test_a_function_that_was_compiled_unnoticed():
    head = torch.compile(lambda module, x: module(x).sin(), backend="eager")
    model, bare = pair(Function(lambda self, x: head(self.last, x), first=linear(), last=linear()), 2)
    model.module.register_forward_hook(lambda *_: None)
    for _ in range(4):
        for parameter in [*model.parameters(), *bare.parameters()]:
            parameter.detach().mul_(0.9)
        torch._dynamo.utils.counters.clear()
        assert_same_step(model, bare, randn(6, 4))


@pytest.mark.usefixtures("python_lanes")
def test_a_layer_starts_before_later_weights_have_arrived():
    """Reading the last weight behind the wrapper's back, after the first layer, is a race: nothing has waited yet."""

    def forward(self, x):
        return self.first(x) @ dict.__getitem__(self.last._parameters, "weight")

    model, x = pair(Function(forward, first=linear(), last=linear()), 2)[0], randn(4, 4)
    for _ in range(3):
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        with vgpu.trace(expect_races=True) as trace:
            model(x)
    assert trace.races
