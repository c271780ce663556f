"""A replayed backward gives the gradients of the state that holds when it runs."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dpfast.weights import buckets
from dpfast.weights.reducer import Reduction
from tests.oracle import EXACT, HOME, Function, grads, linear, pair, randn, wrap
from tests.replays import one_warning, replays, strict

pytestmark = pytest.mark.cuda
FLAGS = types.SimpleNamespace(value=1.0)


@pytest.fixture(autouse=True)
def _as_real_gpus():
    strict("cublas", "dead graphs")


@contextlib.contextmanager
def flag(value):
    FLAGS.value = value
    try:
        yield
    finally:
        FLAGS.value = 1.0


def through(backward):
    """A layer, and then a Function whose backward is `backward(flags, grad)`. The flags come through its context."""

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.flags = FLAGS
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx.flags, grad)

    return Function(lambda self, x: self.last(Step.apply(self.first(x))), first=linear(), last=linear())


def assert_same_gradients(module, values, forward=1.0, lanes=2):
    """Each step sets the flag to one of `values` around its backward. Returns how many were replayed."""
    model, bare = pair(module, lanes, graphs=True)
    for value in values:
        x = randn(4, 4)
        for net in (model, bare):
            net.zero_grad()
            with flag(forward):
                loss = net(x).sin().sum()
            with flag(value):
                loss.backward()
        assert_close(grads(model), grads(bare), **EXACT)
    return replays(model)


def captures_in_backward(model, contexts):
    """For each step, whether its backward, run in that context, made a capture. Every step from the third replays."""
    found = []
    for context in contexts:
        loss = model(randn(4, 4)).sum()
        with context, mock.patch("torch.cuda.CUDAGraph", wraps=torch.cuda.CUDAGraph) as made:
            loss.backward()
        found.append(made.called)
    assert replays(model) == len(found) - 2
    return found


def test_a_flag_around_backward_chooses_among_captures():
    module = through(lambda flags, grad: grad * flags.value)
    assert assert_same_gradients(module, [-1.0, -1.0, -1.0, 1.0, 2.0, -1.0, 2.0]) == 5


def test_a_state_that_backward_has_met_needs_no_new_capture():
    model, _ = pair(through(lambda flags, grad: grad * flags.value), 1, graphs=True)
    assert captures_in_backward(model, [flag(-1.0) for _ in range(8)]) == [False, False, True, *[False] * 5]


def test_a_weight_that_gets_no_gradient_in_forwards_state_gets_one_in_backwards():
    module = through(lambda flags, grad: grad if flags.value else None)
    for parameter in module.parameters():  # each is then a group of its own
        parameter.register_hook(lambda grad: grad)
    assert assert_same_gradients(module, [1.0] * 4, forward=0.0) == 2


def test_a_checkpoint_recomputes_in_backwards_state():
    def forward(self, x):
        return checkpoint(lambda x: (self.net(x) * FLAGS.value).sin(), x, use_reentrant=False, preserve_rng_state=False)

    assert assert_same_gradients(Function(forward, net=linear()), [1.0, 1.0, 1.0, 3.0], lanes=1) == 2


def test_a_flag_that_keeps_changing_ends_in_eager_calls():
    with one_warning("what its backward reads changes too often"):
        assert assert_same_gradients(through(lambda flags, grad: grad * flags.value), map(float, range(2, 11))) == 4


def test_a_backward_that_cannot_be_captured_in_its_state_runs_eagerly():
    module = through(lambda flags, grad: grad if flags.value == 1 else grad * (2 + 0 * grad.sum().item()))
    with one_warning("item() waits for the GPU"):
        assert assert_same_gradients(module, [1.0, 1.0, 1.0, 2.0, 2.0]) == 2


def test_what_backward_writes_in_its_state_is_written_once():
    log = []
    module = through(lambda flags, grad: grad if flags.value == 1 else log.append(1) or grad)
    model, _ = pair(module, 1, graphs=True)
    with one_warning("it changes log"):
        for value in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0):
            loss = model(randn(4, 4)).sum()
            with flag(value):
                loss.backward()
            assert log == [1] * (value == 2)
            log.clear()
    assert replays(model) == 2


def test_a_setting_of_torch_around_backward_gets_a_capture_of_its_own():
    model, _ = pair(nn.Sequential(linear(), nn.Tanh()), 1, graphs=True)
    contexts = [contextlib.nullcontext()] * 4 + [sdpa_kernel(SDPBackend.FLASH_ATTENTION) for _ in range(2)]
    assert captures_in_backward(model, contexts) == [False] * 4 + [True, False]


def test_attention_with_dropout_follows_a_flag_around_backward():
    strict("attention")
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.2, batch_first=True, device=HOME)
    step = through(lambda flags, grad: grad * flags.value)
    step.first, step.last = layer, nn.Identity()
    model, slopes = wrap(step, 1, graphs=True), []
    for value in (1.0, 1.0, 1.0, -2.0):
        torch.manual_seed(0)
        loss = model(torch.randn(2, 8, 16))[..., 0].sum()
        with flag(value):
            slopes.append(torch.autograd.grad(loss, layer.linear1.weight)[0] / value)
    assert_close(slopes, slopes[:1] * 4)
    assert replays(model) == 2


def test_the_sums_start_in_the_order_in_which_their_gradients_come(monkeypatch):
    """A replay is one node, so all are ready at once. In another order, each would queue behind the first layer's."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 160)
    model, started, start = wrap(nn.Sequential(*(linear() for _ in range(7))), 2, graphs=True), [], Reduction.start
    monkeypatch.setattr(Reduction, "start", lambda self: started.append(self.group.indices[0]) or start(self))
    for _ in range(4):
        started.clear()
        model(randn(4, 4)).sum().backward()
    assert (started, model.report().replayed) == ([12, 10, 8, 6, 4, 2, 0], 2)
