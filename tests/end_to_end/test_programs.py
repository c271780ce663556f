"""Whole training programs, with options, optimizers, changes and faults drawn at random, against the bare model."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from dpfast import kernels
from dpfast.links import streams
from dpfast.weights import buckets, reducer
from tests.machine import lanes
from tests.oracle import grads

CLOSE = {"rtol": 1e-8, "atol": 1e-8, "check_device": False}
GPUS = lanes(4)
OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}),
    (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3, "fused": True}),
    (torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-2, "foreach": True}),
]
LOSSES = [
    lambda out, tokens: F.cross_entropy(out["logits"][:, :-1].reshape(-1, 7), tokens[:, 1:].reshape(-1)),
    lambda out, _: (out["features"] @ out["features"].T).tanh().mean(),
    lambda out, _: out["logits"][:1].square().mean() + out["features"][-1].sum(),
    lambda out, _: out["logits"].clone().mul_(0.5).logsumexp(-1).mean() + out["penalty"],
]


class PlannedError(Exception):
    pass


def fail(*_):
    raise PlannedError


class Net(nn.Module):
    def __init__(self, tied, reentrant, batch_norm):
        super().__init__()
        self.table, self.inlet, self.block = nn.Embedding(7, 6), nn.Linear(4, 6), nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(3) if batch_norm else nn.LayerNorm(6)
        self.head, self.unused = nn.Linear(6, 7), nn.Linear(2, 2)
        if tied:
            self.head.weight = self.table.weight
        self.register_buffer("shift", torch.randn(6))
        self.config, self.reentrant, self.fault = {"gain": 1.0}, reentrant, None

    def body(self, hidden):
        return hidden + self.block(self.block(hidden).tanh())

    def forward(self, x, tokens, shared):
        hidden = self.norm(self.inlet(x) + self.table(tokens) + self.shift + shared)
        if self.fault is not None and dpfast.current_lane().index == self.fault[1]:
            fail() if self.fault[0] == "forward" else hidden.register_hook(fail)
        plain = self.reentrant is None or not hidden.requires_grad
        hidden = self.body(hidden) if plain else checkpoint(self.body, hidden, use_reentrant=self.reentrant)
        logits = self.head(hidden) * self.config["gain"]
        return {"logits": logits, "features": hidden[:, 0], "penalty": hidden.square().mean()}


class Program:
    """Does everything twice: with the wrapper, and with a bare twin."""

    def __init__(self, random):
        self.random, choice = random, random.choice
        devices = [GPUS[i] for i in choice([[0, 1, 2, 3], [2, 0, 1], [0, 0, 1], [1, 3], [1, 0, 1, 0]])]
        self.home, self.lanes = devices[0], len(devices)
        self.mode = choice([{}, {}, {}, {"micro_batch": 2}, {"sync_batchnorm": True}, {"graphs": True}])
        self.reentrant = choice([None, None, False, True])
        self.net = Net(choice([True, False]), self.reentrant, "sync_batchnorm" in self.mode).to(
            self.home, torch.float64
        )
        self.bare = copy.deepcopy(self.net)
        self.model = dpfast.FastDataParallel(
            self.net,
            devices,
            choice([None, GPUS[3], "cpu"]),
            balance=choice(["chunk", "even", [0, *range(1, len(devices))]]),
            outputs=choice(["sharded", "gathered"]),
            peer_access=choice([True, False]),
            scalars="row_mean",
            in_dims={"shared": None},
            **self.mode,
        )
        cls, options = choice(OPTIMIZERS)
        owners = choice([None, devices, GPUS[::-2], ["cpu"]])
        own = dpfast.ShardedOptimizer(self.net.parameters(), cls, devices=owners, **options) if owners else None
        self.optimizers = own or cls(self.net.parameters(), **options), cls(self.bare.parameters(), **options)
        self.rows = [random.randint(1, 11) for _ in range(2)]

    def batch(self, rows):
        return torch.randn(rows, 3, 4).double(), torch.randint(7, (rows, 3)), torch.randn(6).double()

    def call(self):
        """Each side's output and input, and the tokens."""
        x, tokens, shared = self.batch(self.random.choice(self.rows))
        place = self.random.choice(["cpu", self.home, GPUS[3]])
        sides = []
        for net, device in ((self.model, place), (self.bare, self.home)):
            own = x.to(device, copy=True).requires_grad_(torch.is_grad_enabled())
            sides.append((net(own, tokens.to(device), shared.to(self.home)), own))
        if self.random.random() < 0.5:  # which joins sharded outputs
            assert_close(sides[0][0], sides[1][0], **CLOSE)
        return *sides, tokens

    def train(self):
        to_none, how = self.random.random() < 0.7, self.random.choice(["sum", "one by one", "twice", "second order"])
        if how == "second order" and (self.reentrant or "graphs" in self.mode):
            how = "sum"
        calls = [(self.call(), self.random.choice(LOSSES)) for _ in range(self.random.choice([1, 1, 2, 3]))]
        for side, (net, optimizer) in enumerate(zip((self.net, self.bare), self.optimizers, strict=True)):
            optimizer.zero_grad(to_none)
            outputs = [(call[side][0], call[2], loss) for call, loss in calls]
            losses = [loss(out, tokens.to(out["logits"].device)).to(self.home) for out, tokens, loss in outputs]
            if how == "twice":
                sum(losses).backward(retain_graph=True)
            if how == "second order":
                trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
                slopes = torch.autograd.grad(sum(losses), trained, create_graph=True, allow_unused=True)
                losses += [0.01 * slope.square().sum() for slope in slopes if slope is not None and slope.requires_grad]
            for loss in losses[::-1] if how == "one by one" else [sum(losses)]:
                loss.backward()
        assert_close(grads(self.net), grads(self.bare), **CLOSE)
        assert_close(*([call[side][1].grad for call, _ in calls] for side in (0, 1)), **CLOSE)
        for net, optimizer in zip((self.net, self.bare), self.optimizers, strict=True):
            nn.utils.clip_grad_norm_(net.parameters(), 2.0)
            if to_none:
                net.block.bias.data.mul_(0.9)  # behind the back of an owner that holds a copy
            optimizer.step()

    def evaluate(self):
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            ours, theirs, _ = self.call()
            assert_close(ours[0], theirs[0], **CLOSE)

    def change(self):
        kind, value = self.random.randrange(6), self.random.random() + 0.5
        for net in (self.net, self.bare):
            if kind == 0:
                net.config["gain"] = value
            elif kind == 1:
                net.shift = net.shift * value
            elif kind == 2:
                net.inlet.weight.data.mul_(value)
            elif kind == 3:
                net.head.bias.data = net.head.bias.data * value
            elif kind == 4:
                net.block.requires_grad_(value > 1)
            else:
                net.train(value > 1)

    def go_wrong(self):
        self.net.fault = self.random.choice(["forward", "backward"]), self.random.randrange(1, self.lanes)
        with pytest.raises(PlannedError):
            self.model(*self.batch(24))["logits"].sum().backward()
        self.net.fault = None
        for device in GPUS if self.home.type == "cuda" else ():  # autograd joins no streams after an error
            torch.cuda.synchronize(device)
        self.net.zero_grad(), self.bare.zero_grad()
        self.bare.load_state_dict(self.net.state_dict())

    def reload(self):
        self.optimizers[0].load_state_dict(copy.deepcopy(self.optimizers[0].state_dict()))

    def run(self):
        for _ in range(8):
            act = self.random.choice([self.train] * 4 + [self.evaluate, self.change, self.go_wrong, self.reload])
            self.random.choice([self.here] * 4 + [self.on_a_stream, self.on_a_thread])(act)
            assert_close(self.net.state_dict(), self.bare.state_dict(), **CLOSE)

    def here(self, act):
        act()

    def on_a_stream(self, act):
        side = torch.cuda.Stream(self.home) if self.home.type == "cuda" else None
        streams.follow(side, streams.of(self.home))
        with streams.using([side]):
            act()
        if side is not None:
            torch.cuda.synchronize(self.home)

    def on_a_thread(self, act):
        errors = []

        def run():
            try:
                act()
            except BaseException as error:  # noqa: BLE001 - raised below
                errors.append(error)

        (thread := threading.Thread(target=run)).start()
        thread.join()
        if errors:
            raise errors[0]


@pytest.mark.filterwarnings("ignore::dpfast.DpfastWarning", "ignore:The AccumulateGrad node's stream")
@settings(max_examples=20)
@given(st.randoms(use_true_random=True), st.sampled_from([1, 400, 32 << 20]), st.booleans())
def test_training_programs_equal_the_bare_model(random, bucket_bytes, plain_torch):
    torch.manual_seed(random.randrange(1 << 30))
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", bucket_bytes),
        mock.patch.object(reducer, "LARGE_BYTES", 200),
        kernels.use("torch") if plain_torch else contextlib.nullcontext(),
    ):
        Program(random).run()
