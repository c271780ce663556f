"""A replay skips Python. It must notice all that Python would have read, and never skip what it would have done."""

import collections
import contextvars
import ctypes
import dataclasses
import functools
import itertools
import logging
import os
import random
import time
import tracemalloc
import types
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, pair, randn, wrap
from tests.replays import OnReplicas, one_warning, replays

pytestmark = pytest.mark.cuda
np = pytest.importorskip("numpy")
Space = types.SimpleNamespace

GAIN = 1.0
COUNT = 0
SETTINGS = types.ModuleType("settings")
VARIABLE = contextvars.ContextVar("gain", default=1.0)
OUTSIDE = Space()


@dataclasses.dataclass(slots=True)
class Slots:
    """Has no `__dict__`."""

    gain: float = 1.0


class Scaled(torch.autograd.Function):
    """Reads a global in backward only."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * OUTSIDE.slope


def tangled():
    """A module whose result depends on many kinds of state, and a function that sets each to a number."""
    enclosed = 1.0

    class Config:
        gain = 1.0

    class Base(nn.Module):
        gain = 1.0

        def method(self):
            return 1.0

    class Net(Base):
        def forward(self, x):
            gains = (
                *(self.gain, self.config.gain, self.slots.gain, self.deep.a.b.c.d.e.f.g, self.queue[0], self.method()),
                *(GAIN, SETTINGS.gain, VARIABLE.get(), float(os.environ.get("GAIN", "1")), enclosed, defaulted()),
                *(self.table["a"][0], max(self.members), self.array[1].item(), self.number.value, self.partial(1)),
                *(self.host.item(), getattr(self.weight, "gain", 1), getattr(self, f"gain{len(x.shape)}", 1)),
                *(defaulted.gain, torch.get_default_dtype().itemsize, 1 + torch.backends.cuda.math_sdp_enabled()),
            )
            y = Scaled.apply(self.child(x) * self.weight * self.buffer * self.attribute * OUTSIDE.tensor)
            return torch.nn.functional.softsign(y) * sum(gain / (i + 1) for i, gain in enumerate(gains))

    def defaulted(gain=1.0):
        return gain

    def set_enclosed(value):
        nonlocal enclosed
        enclosed = value

    def full(value):
        return torch.full((4,), value, dtype=torch.float64, device=HOME)

    net = Net()
    net.config, net.slots, net.queue, net.table = Config, Slots(), collections.deque([1.0]), {"a": [1.0]}
    net.deep = Space(a=Space(b=Space(c=Space(d=Space(e=Space(f=Space(g=1.0)))))))
    net.members, net.array, net.number, net.host = {1.0}, np.ones(2), ctypes.c_double(1), torch.tensor(1.0)
    net.partial, net.child, net.weight = functools.partial(round, ndigits=1), nn.LeakyReLU(), nn.Parameter(full(1))
    net.register_buffer("buffer", full(1))
    net.attribute, OUTSIDE.tensor, OUTSIDE.slope, SETTINGS.gain, defaulted.gain = full(1), full(1), 1.0, 1.0, 1.0
    setters = {
        "a base class's attribute": functools.partial(setattr, Base, "gain"),
        "an attribute that hides it": functools.partial(setattr, net, "gain"),
        "a class as configuration": functools.partial(setattr, Config, "gain"),
        "a method": lambda value: setattr(Base, "method", lambda self: value),
        "a slot": functools.partial(setattr, net.slots, "gain"),
        "a deep attribute": functools.partial(setattr, net.deep.a.b.c.d.e.f, "g"),
        "a deque": net.queue.appendleft,
        "a global": lambda value: globals().update(GAIN=value),
        "a Python module": functools.partial(setattr, SETTINGS, "gain"),
        "a context variable": VARIABLE.set,
        "the environment": lambda value: os.environ.update(GAIN=str(value)),
        "a closure": set_enclosed,
        "a default": lambda value: setattr(defaulted, "__defaults__", (value,)),
        "a function's attribute": functools.partial(setattr, defaulted, "gain"),
        "a list in a dict": functools.partial(net.table["a"].__setitem__, 0),
        "a set": net.members.add,
        "an array": net.array.fill,
        "a C object": functools.partial(setattr, net.number, "value"),
        "a partial": lambda value: net.partial.keywords.update(ndigits=-int(value)),
        "a CPU tensor": lambda value: net.host.data.fill_(value),
        "a weight's attribute": lambda value: setattr(net.weight, "gain", value),
        "a computed name": functools.partial(setattr, net, "gain2"),
        "a child's attribute": lambda value: setattr(net.child, "negative_slope", value),
        "a child": lambda value: setattr(net, "child", nn.ELU(value)),
        "a hook": lambda value: net.child.register_forward_hook(lambda _, __, y: y * value),
        "a weight's values": lambda value: net.weight.data.fill_(value),
        "a weight's memory": lambda value: setattr(net.weight, "data", full(value)),
        "a frozen weight": lambda value: net.weight.requires_grad_(not net.weight.requires_grad),
        "a buffer": lambda value: setattr(net, "buffer", full(value)),
        "a tensor attribute": lambda value: setattr(net, "attribute", full(value)),
        "a global tensor": lambda value: setattr(OUTSIDE, "tensor", full(value)),
        "a global tensor's memory": lambda value: setattr(OUTSIDE.tensor, "data", full(value)),
        "what backward reads": functools.partial(setattr, OUTSIDE, "slope"),
        "a function of torch": lambda value: setattr(torch.nn.functional, "softsign", lambda y: y * value),
        "the default dtype": lambda value: torch.set_default_dtype(torch.float64),
        "an attention backend": lambda value: torch.backends.cuda.enable_math_sdp(False),
    }
    return net, setters


def assert_follows(changes):
    """After each change, the given number of steps equal the bare module's. Returns how many were replayed."""
    net, setters = tangled()
    model, softsign = wrap(net, 1, graphs=True), torch.nn.functional.softsign
    try:
        for name, value, steps in [(None, None, 3), *changes]:
            if name:
                setters[name](value)
            for _ in range(steps):
                x, results = randn(3, 4).requires_grad_(), []
                for module in (model, net):
                    y = module(x)
                    results.append((y, torch.autograd.grad(y.sum(), [x, *[net.weight][: net.weight.requires_grad]])))
                assert_close(*results, **EXACT, msg=lambda text, name=name: f"after changing {name}: {text}")
    finally:
        globals().update(GAIN=1.0)
        VARIABLE.set(1.0)
        os.environ.pop("GAIN", None)
        torch.nn.functional.softsign = softsign
        torch.set_default_dtype(torch.float32)
        torch.backends.cuda.enable_math_sdp(True)
    return replays(model)


KINDS = list(tangled()[1]) if torch.cuda.is_available() else [None]


@pytest.mark.parametrize("start", range(0, len(KINDS), 6))
def test_each_kind_of_change_is_captured_anew(start):
    names = KINDS[start : start + 6]
    assert assert_follows([(name, 2.0 + i, 3) for i, name in enumerate(names)]) > len(names)


@pytest.mark.filterwarnings("ignore:.*changes too often")
@settings(max_examples=10)
@example([("a global", value, 1) for value in (2.0, 3.0, 4.0, 5.0, 1.0)])
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from([1.0, 2.0, 3.0]), st.integers(0, 3)), max_size=8))
def test_random_changes_between_calls_never_give_a_stale_result(changes):
    assert assert_follows(changes) >= 1


def count(self, x):
    global COUNT
    COUNT += 1
    return COUNT


def rebind(self, x):
    self.mean.data = self.mean.data + 1
    return 1


def rebind_weight(self, x):
    self.net.bias.data = self.net.bias.data + 1
    return 1


def hooked(self, x):
    (self.net(x) * 1).register_hook(lambda grad: None)
    return 1


def log(self, x):
    logging.getLogger("tests.graphs").error("running")
    return 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: self.log.append(1) or len(self.log), "it changes self.log"),
        (lambda self, x: self.helper.__dict__.update(last=x) or 1, "self.helper"),
        (lambda self, x: self.host.add_(1).item(), "it changes self.host"),
        (count, "it changes the global COUNT"),
        (rebind, "it changes self.mean"),
        (rebind_weight, "it changes self.net.bias.data"),
        (hooked, "registers a hook on a tensor"),
        (lambda self, x: next(self.steps), "the iterator self.steps"),
        (lambda self, x: torch.rand(()).item(), "on the CPU from torch's generator"),
        (lambda self, x: np.random.rand(), "on the CPU from"),
        (lambda self, x: random.random(), "on the CPU with random()"),
        (lambda self, x: self.python.random(), "on the CPU with random()"),
        (lambda self, x: self.numpy.random(), "from self.numpy"),
        (lambda self, x: self.bits.random_raw() % 7, "from self.bits"),
        (lambda self, x: torch.rand((), generator=self.own).item(), "from self.own"),
        (lambda self, x: np.random.default_rng().random() * 0 + 1, "on the CPU with urandom()"),
        (lambda self, x: time.time() * 0 + 1, "reads the clock"),
        (lambda self, x: print(end="") or 1, "reaches outside the program with print()"),
        (log, "reaches outside the program"),
        (lambda self, x: len(self.vocabulary), "it reads self.vocabulary, which is too large"),
    ],
)
def test_what_a_replay_would_skip_runs_eagerly_and_says_so(body, reason):
    def make(build):
        global COUNT
        COUNT = 0
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        state = {"log": [], "helper": Space(), "host": torch.zeros(()), "steps": itertools.count()}
        state |= {"python": random.Random(0), "numpy": np.random.default_rng(0), "own": torch.Generator()}
        module = build(lambda self, x: self.net(x) * body(self, x) + self.mean, net=linear(), **state)
        module.register_buffer("mean", randn(4))
        module.vocabulary, module.bits = list(range(5000)), np.random.PCG64(0)
        return module

    x, bare = randn(4, 4), make(Function)
    expected = [bare(x) for _ in range(6)]
    with one_warning(reason):
        model = wrap(make(OnReplicas), 1, graphs=True)
        assert_close([model(x) for _ in range(6)], expected, **EXACT)
    assert replays(model) == 0
    with warnings.catch_warnings(record=True):  # some of these run once, which needs no warning
        warnings.simplefilter("always")
        model = wrap(make(Function), 1, graphs=True)
        assert_close([model(x) for _ in range(6)], expected, **EXACT)
    report = model.report()
    assert (report.replayed, sum((report.not_replayed | report.ran_once).values())) == (0, 6)


def test_a_write_that_the_caller_undoes_is_never_skipped():
    module = Function(lambda self, x: self.log.append(1) or x + 1, log=[])
    model = wrap(module, 1, graphs=True)
    with one_warning("it changes self.log"):
        for _ in range(5):
            model(randn(2, 4))
            assert module.log.pop() == 1


def test_filling_an_argument_is_never_skipped():
    model = wrap(Function(lambda self, x, notes: notes.append(1) or x + 1), 1, graphs=True)
    with one_warning("it changes args[1]"):
        for _ in range(5):
            model(randn(2, 4), notes := [])
            assert notes == [1]


def test_a_gradient_for_a_tensor_outside_the_module_is_never_lost():
    gain = randn(4).requires_grad_()
    model = wrap(Function(lambda self, x: x * gain), 1, graphs=True)
    with one_warning("needs a gradient"):
        for _ in range(4):
            model(torch.ones(2, 4, dtype=torch.float64)).sum().backward()
    assert gain.grad.tolist() == [8] * 4


def test_writes_on_the_gpu_happen_once_a_call():
    def forward(self, x):
        self.key.data.add_(1)
        self.total += 1
        outside.add_(1)
        return x * self.key

    outside = torch.zeros((), device=HOME)
    module = OnReplicas(forward, key=nn.Parameter(torch.zeros((), device=HOME), requires_grad=False))
    module.register_buffer("total", torch.zeros((), device=HOME))
    model = wrap(module, 1, graphs=True)
    assert [model(torch.ones(1)).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert (module.total.item(), outside.item(), replays(model)) == (5, 5, 3)


def test_an_outside_tensor_is_not_taken_for_a_freed_one_of_the_run():
    def forward(self, x):
        for index in range(20):
            sum([x + 1 for _ in range(8)])
            outside()[index].add_(1)
        return x + 1

    outside = functools.cache(lambda: [torch.zeros((), device=HOME) for _ in range(20)])  # which hides them
    model = wrap(OnReplicas(forward), 1, graphs=True)
    for _ in range(3):
        model(torch.ones(1))
    assert (torch.stack(outside()).tolist(), replays(model)) == ([3] * 20, 1)


def test_a_cache_that_each_lane_fills_is_no_obstacle():
    def forward(self, x):
        if x.device not in cache:
            cache[x.device] = torch.arange(4).to(x.device)
        return self.net(x) + cache[x.device]

    cache = {}
    model, bare = pair(Function(forward, net=linear()), 2, graphs=True)
    for _ in range(4):  # the first call keeps only the first lane's entry
        assert_same_step(model, bare, randn(4, 4))
    assert replays(model) == 1


def test_a_change_each_epoch_costs_one_eager_call():
    module = linear()
    model, x = wrap(module, 1, graphs=True), randn(2, 4)
    with torch.no_grad():
        for module.epoch in range(12):
            for _ in range(26):
                model(x)
    assert replays(model) == 12 * 25 - 1


def test_a_change_at_each_call_runs_eagerly_with_one_warning_until_it_stops():
    module = Function(lambda self, x: x * self.rate)
    model = wrap(module, 1, graphs=True)
    with one_warning("self.rate changes too often"):
        for module.rate in range(10):
            assert model(torch.ones(1)).item() == module.rate
        for _ in range(10):
            model(torch.ones(1))
    assert replays(model) > 0


def test_going_back_to_an_earlier_state_needs_no_new_capture():
    model, bare = pair(nn.Sequential(linear(), nn.Dropout(1.0)), 1, graphs=True)
    for training in [True, False] * 5:
        model.train(training), bare.train(training)
        assert_same_step(model, bare, randn(4, 4))
    assert model.report().not_replayed.keys() == {"it was watched before a capture"}
    assert replays(model) >= 6


def test_what_forward_never_names_may_change_and_costs_nothing():
    module = linear()
    module.trainer = Space(iteration=0, history=[])
    module.vocabulary = {str(index): index for index in range(200_000)}
    model, x = wrap(module, 1, graphs=True), randn(2, 4)
    for _ in range(3):
        model(x).sum().backward()
        module.trainer.iteration += 1
        module.trainer.history.append(0)
    tracemalloc.start()
    try:
        model(x).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert replays(model) == 2
    assert peak < 200_000


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (lambda net: net.register_full_backward_hook(lambda *_: None), "has backward hooks"),
        (lambda net: nn.modules.module.register_module_forward_hook(lambda *_: None), "global module hooks"),
    ],
)
def test_hooks_that_cannot_be_watched_run_eagerly(prepare, reason):
    model, bare = pair(OnReplicas(lambda self, x: self.net(x), net=linear()), 2, graphs=True)
    with prepare(model.module), one_warning(reason):
        for _ in range(3):
            assert_same_step(model, bare, randn(4, 4).requires_grad_())


def test_a_warning_in_forward_is_no_obstacle():
    model = wrap(Function(lambda self, x: warnings.warn("old", stacklevel=1) or x + 1), 1, graphs=True)
    with pytest.warns(UserWarning, match="old"):  # noqa: PT031
        for _ in range(3):
            model(randn(2, 4))
    assert replays(model) == 1
