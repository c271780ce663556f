"""State that forward writes ends up as on one device."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, why_once, wrap
from tests.stateful import Around, Average, Codebook, Gain, Memory, Router, assert_same_training


class Clipped(nn.Embedding):
    def __init__(self):
        super().__init__(16, 4, max_norm=0.5, device=HOME, dtype=torch.float64)

    def forward(self, x):
        return x + super().forward((x[:, 0] * 100).long() % 16)


class Table(nn.Module):
    """Writes the weight of a plain layer that it holds, and tensors in a dict."""

    def __init__(self):
        super().__init__()
        self.table, self.totals = nn.Embedding(3, 4).to(HOME, torch.float64), {"sum": randn(4)}

    def forward(self, x):
        self.table.weight.data[0] = x.detach().amax(0)
        self.totals["sum"].add_(x.detach().sum(0))
        return x + (self.table.weight[0] + self.totals["sum"]).tanh()


class Queue(nn.Module):
    """The root writes its own buffer, in a method."""

    def __init__(self):
        super().__init__()
        self.net = linear()
        self.register_buffer("queue", randn(11, 4))

    @torch.no_grad()
    def enqueue(self, keys):
        self.queue[:] = torch.cat([keys, self.queue])[:11]

    def forward(self, x):
        keys = self.net(x)
        scores = keys @ self.queue.clone().T
        self.enqueue(keys)
        return scores + self.queue.sum()


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = 0
        self.register_buffer("total", randn(()))

    def forward(this, x):
        this.seen += len(x)
        this.total.add_(x.shape[0])
        return x


def peak(self, x):
    self.peak = max(self.peak, x.max().item())
    return x * self.peak


def histogram(self, x):
    self.sums = self.sums + x.detach().sum(0).cpu().numpy()
    return x + x.new_tensor(self.sums).tanh()


def losses(self, x):
    self.losses = types.SimpleNamespace(size=x.square().mean())
    return x


FROM_ROWS = {
    "the batch size": lambda: Around(Counts()),
    "a number": lambda: Around(Function(peak, peak=0.0)),
    "an array": lambda: Around(Function(histogram, sums=0)),
    "an object with a gradient": lambda: Around(Function(losses)),
    "buffers, through .data": lambda: Around(Codebook()),
    "a parameter": lambda: Around(Gain()),
    "an embedding's rows": lambda: Around(Clipped()),
    "an assigned buffer": lambda: Around(Average(registered=True)),
    "an attribute": lambda: nn.Sequential(linear(), Average(registered=False)),
    "rows": lambda: Around(Memory()),
    "a child's weight and a dict's tensor": lambda: Around(Table()),
    "a queue": Queue,
    "a loss": lambda: Around(Router()),
}


@pytest.mark.parametrize("kind", FROM_ROWS)
def test_state_that_depends_on_the_rows_is_one_devices_and_the_report_says_why(kind):
    model, bare = pair(FROM_ROWS[kind]())
    assert_same_training(model, bare, *[(10, 4)] * 3)
    assert why_once(model)


@pytest.mark.parametrize("options", [{"balance": [0, 1, 1, 1]}, {"micro_batch": 1}, {"balance": [3, 1, 2, 2]}])
def test_however_the_rows_are_cut(options):
    assert_same_training(*pair(Around(Codebook()), **options), (8, 4), (8, 4))


class Late(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.enabled = how, 0, False
        self.net = linear()
        self.register_buffer("peak", randn(()))

    def forward(self, x):
        if self.how == "after a warm-up":
            self.calls += 1
            self.enabled = self.calls > 5
        if self.enabled or (self.how == "in training" and self.training):
            if self.how == "assigned":
                self.peak = x.max()
            else:
                (self.peak if self.how == "in place" else self.peak.data).copy_(x.max())
        return self.net(x)


@pytest.mark.parametrize("how", ["in place", "assigned", "in training", "after a warm-up", "through .data"])
def test_a_write_that_begins_late(how):
    model, bare = pair(Late(how).eval(), 2)
    assert_same_training(model, bare, *[(8, 4)] * 5)
    assert not why_once(model)
    for net in (model, bare):
        net.train(how == "in training")
        net.enabled = True
    assert_same_training(model, bare, *[(8, 4)] * 3)


def test_a_flag_in_an_array_that_turns_on_late():
    model, bare = pair(Function(lambda self, x: x - x.mean(0) if self.flags[0] else x, flags=np.zeros(2)))
    for call in range(6):
        model.flags[0] = bare.flags[0] = call > 3
        assert_same_step(model, bare, randn(8, 4))


def test_dropout_of_a_weight_that_begins_late_is_one_draw_for_all_rows():
    model = wrap(Function(lambda self, x: x * nn.functional.dropout(self.gain, self.rate), gain=randn(64), rate=0.0))
    for call in range(6):
        model.rate = 0.5 * (call > 3)
        output = model(torch.ones(8, 64))
        assert_close(output, output[:1].expand(8, 64))
    assert (output == 0).any()


@pytest.mark.virtual
@pytest.mark.parametrize("make", [lambda: mlp(norm=True), lambda: Around(Codebook()), lambda: Around(Memory())])
def test_steady_steps_do_not_wait_for_the_devices(make):
    model, x = wrap(make()), randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(7):
        with vgpu.trace() as trace:
            model(x).sum().backward()
            optimizer.step()
        assert step < 4 or trace.total("host_syncs") == 0


class Agreed(nn.Module):
    """Writes only what does not depend on the rows, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.net, self.calls, self.length, self.wave = linear(), 0, 0, None
        self.teacher = nn.Parameter(randn(4), requires_grad=False)
        self.register_buffer("in_place", randn(()))
        self.register_buffer("assigned", randn(()))

    def forward(self, x):
        self.calls += 1
        self.in_place.add_(1)
        self.assigned = self.assigned + 1
        self.teacher.data = 0.5 * self.teacher.data + 0.5 * self.net.bias.data
        self.net.weight.data = self.net.weight.data.clamp(-0.3, 0.3)
        if x.shape[1] > self.length:
            self.length, self.wave = x.shape[1], torch.arange(x.shape[1], device=x.device).to(x).cos()[:, None]
        return self.net(x) * self.wave[: x.shape[1]] * self.calls + self.in_place + self.assigned + self.teacher


@pytest.mark.parametrize("balance", ["chunk", [0, 1, 1, 1]])
@pytest.mark.parametrize("training", [True, False])
def test_what_the_lanes_agree_on_lasts_as_on_one_device(balance, training):
    model, bare = pair(Agreed().train(training), balance=balance)
    assert_same_training(model, bare, *((7, length, 4) for length in (2, 3, 2, 5, 5, 3)))
    assert not why_once(model)


def test_legacy_loses_assignments_as_nn_data_parallel_does():
    model = wrap(Agreed(), legacy=True)
    model(randn(8, 2, 4))
    assert (model.calls, model.wave) == (0, None)


def test_a_cache_from_inference_mode_serves_training():
    model, bare = pair(Agreed())
    for net, mode in ((model, torch.inference_mode), (bare, torch.no_grad)):
        net.net.weight.requires_grad_(False)
        with mode():
            net(torch.ones(8, 3, 4).to(net.teacher))
    assert not model.wave.is_inference()
    assert_close(model.wave, bare.wave)


class Helped(nn.Module):
    """Its flag guards an object that holds a tensor on one device."""

    ready = False

    def forward(self, x):
        if not self.ready:
            self.helper, self.ready = types.SimpleNamespace(shift=torch.ones(4, device=x.device)), True
        return x + self.helper.shift


def test_a_flag_is_not_kept_without_what_it_guards():
    model, x = wrap(Helped()), randn(8, 4)
    for _ in range(3):
        assert_close(model(x), x + 1)


SET_UPS = {
    "a hook": lambda net: net[0].register_forward_hook(lambda _, __, y: y + 1),
    "a layer": lambda net: net.append(nn.Tanh()),
    "a class": lambda net: setattr(net[2], "__class__", nn.Sigmoid),
    "a mode": lambda net: net[1].eval(),
}


@pytest.mark.parametrize("kind", SET_UPS)
@pytest.mark.parametrize("after", [0, 3])
def test_what_a_flag_sets_up_in_another_module_holds_in_every_call(kind, after):
    def forward(self, x, wanted):
        if wanted and not self.ready:
            SET_UPS[kind](self.net)
            self.ready = True
        return self.net(x)

    net = nn.Sequential(linear(), nn.Dropout(1.0 if kind == "a mode" else 0.0), nn.Tanh())
    model, bare = pair(Function(forward, net=net, ready=False), 2)
    for call in range(after + 3):
        assert_same_step(model, bare, randn(4, 4), call >= after)


@pytest.mark.parametrize("balance", ["chunk", [0, 1, 1, 1]])
def test_set_up_behind_a_shared_flag_reaches_the_module(balance):
    def forward(self, x):
        if not self.config.ready:
            self.config.ready = True
            self.table.fill_(1)
        return x * self.table

    x = randn(8, 4)
    for _ in range(5):
        module = Function(forward, config=types.SimpleNamespace(ready=False))
        module.register_buffer("table", torch.zeros_like(x[0]))
        model = wrap(module, balance=balance)
        assert torch.equal(model(x), x)
        assert torch.equal(model(x), x)


def test_a_layer_that_forward_creates_lasts():
    class Grows(nn.Module):
        def forward(self, x):
            if not hasattr(self, "head"):
                self.head = nn.Linear(4, 4).to(x)
            return self.head(x)

    model, x = wrap(Grows()), randn(8, 4)
    assert_close(model(x), model.module.head(x))
    assert_close(model(x), model.module.head(x))
    assert list(model.report().ran_once.values()) == [1]


class Scratch(nn.Module):
    """Keeps its steps' results on attributes, where the caller may read them."""

    def __init__(self):
        super().__init__()
        self.router, self.attention = Router(), None

    def prepare(self, x):
        self.rows, self.mask = len(x), x > 0

    def forward(self, x):
        self.prepare(x)
        self.attention = (self.router(x) * self.mask).view(self.rows, 4).softmax(1)
        return self.attention * 2, self.router.aux.expand(self.rows)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_what_forward_leaves_on_attributes_has_all_rows(mode):
    model, bare = pair(Scratch())
    with mode():
        assert_same_training(model, bare, (8, 4), (7, 4), (8, 4))
    assert (model.rows, len(model.attention)) == (8, 8)


def test_a_result_left_for_the_caller():
    class Logs(nn.Module):
        accuracy = None

        def forward(self, x):
            self.accuracy = (x > 0).double().mean()
            return x

    model, x = wrap(Logs()), randn(8, 16)
    model(x)
    assert_close(model.accuracy, (x > 0).double().mean(), **EXACT)


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", randn(4))
        self.register_buffer("running_var", randn(4).abs())

    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=True)


@pytest.mark.parametrize("balance", ["chunk", [0, 1, 1, 1]])
@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(4), OwnNorm])
def test_batchnorms_running_statistics_are_the_first_lanes(make, balance):
    model, bare = pair(make().to(HOME, torch.float64), balance=balance)
    for _ in range(3):
        x = randn(12, 4, 3)
        model(x), bare(x[: 3 if balance == "chunk" else 4])
    assert_close(model.module.state_dict(), bare.state_dict(), **EXACT)


def test_instance_norms_running_statistics_are_one_devices():
    module = nn.InstanceNorm1d(4, affine=True, track_running_stats=True).to(HOME, torch.float64)
    assert_same_training(*pair(module), *[(12, 4, 3)] * 3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_reparametrised_layers_stay_on_replicas(norm):
    model = wrap(nn.Sequential(*(norm(linear()) for _ in range(20))), 2)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            model(randn(4, 4))
    assert not why_once(model)


def test_the_names_of_many_writes_cost_few_walks(monkeypatch):
    walks, named_modules = [], nn.Module.named_modules
    model = wrap(nn.Sequential(*(Memory() for _ in range(30))), 2)
    monkeypatch.setattr(nn.Sequential, "named_modules", lambda *a, **k: walks.append(1) or named_modules(*a, **k))
    model(randn(4, 4))
    assert len(walks) < 30
    assert "0.hidden" in why_once(model)


def test_a_forward_that_takes_a_length_keeps_its_proof():
    model = wrap(Function(lambda _, x: x * torch.ones(len(x), 1, device=x.device)))
    for length in range(6, 20):
        model(randn(8, length))
    (proof,) = model._pipeline._proofs._by_kind.values()
    assert proof.watches == 1
