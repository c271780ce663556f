"""`whole_batch`: forward runs once, and in the named parts BatchNorm and losses see all rows too."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dpfast
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, assert_same_step, grads, linear, mlp, pair, randn, why_once, wrap
from tests.replicas.test_replicas import TORCHSCRIPT
from tests.stateful import Around, Average, Codebook, Gain, Memory, Router, assert_same_training

pytestmark = pytest.mark.filterwarnings("ignore:.* idle. the batch has")


@settings(max_examples=12)
@given(
    balance=st.lists(st.integers(0, 3), min_size=2, max_size=4).filter(any),
    rows=st.lists(st.sampled_from([2, 3, 6, 7, 9]), min_size=2, max_size=3),
)
def test_state_equals_one_devices_however_the_rows_are_cut(balance, rows):
    torch.manual_seed(0)
    module = nn.Sequential(Around(Gain()), Around(Codebook()), Around(Average(registered=True)))
    model, bare = pair(module, len(balance), balance=balance, whole_batch=[Gain, "1.part", "2.part.forward"])
    assert_same_training(model, bare, *((count, 4) for count in rows))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = linear(), linear(), nn.Parameter(randn(()))

    def loss(self, left, right):
        scores = left @ right.T * self.scale
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), scores.diag()

    def forward(self, x):
        loss, matches = self.loss(self.left(x), right=self.right(x))
        return {"loss": loss, "matches": matches.tanh()}


@pytest.mark.parametrize("name", ["loss", "forward", Contrastive])
@pytest.mark.parametrize("scalars", ["stack", "sum"])
def test_a_loss_that_mixes_rows_is_returned_once(name, scalars):
    assert_same_training(*pair(Contrastive(), whole_batch=name, scalars=scalars), (8, 4), (7, 4), (1, 4))


def test_a_whole_result_may_be_changed_in_place():
    def forward(self, x):
        loss = self.total(x)
        loss += x.sum()
        return loss

    x = randn(4)
    model = wrap(Function(forward, total=Function(lambda _, x: x.sum())), whole_batch="total")
    assert_close(model(x).mean(), 2 * x.sum())


def test_what_a_part_assigns_lasts_with_its_gradient():
    model, bare = pair(Around(Router()), whole_batch="part")
    for _ in range(3):
        x = randn(7, 4)
        for net in (model, bare):
            net.zero_grad()
            (net(x).square().sum() + net.part.aux).backward()
        assert_close(grads(model), grads(bare), **EXACT)


class Reader(nn.Module):
    """Assigns what its part reads, and reads what its part writes. It calls the part twice."""

    def __init__(self):
        super().__init__()
        self.net, self.codebook, self.memory, self.offset = linear(), Codebook(), Memory(), None

    def centre(self, x):
        return x - (x + self.offset).mean(0)

    def forward(self, x):
        self.offset = self.net(x)
        x = self.codebook(self.codebook(self.centre(x))) * self.codebook.counts.sum()
        return self.memory(x) + self.memory.hidden


@pytest.mark.parametrize("balance", ["chunk", [0, 2, 1, 1]])
def test_reads_in_the_same_call_see_each_write(balance):
    model, bare = pair(Reader(), balance=balance, whole_batch=["centre", "codebook", "memory"])
    assert_same_training(model, bare, *[(7, 4)] * 3)


def test_a_submodules_other_methods_and_a_lists_members_see_all_rows():
    class Tally(nn.Module):
        total = 0

        def add(self, x):
            self.total += len(x)

        def read(self):
            return self.total

    def forward(self, x):
        self.tallies[0].add(x)
        return x * self.tallies[0].read()

    model, x = wrap(Function(forward, tallies=nn.ModuleList([Tally()])), whole_batch="tallies"), randn(7)
    assert_close([model(x), model(x)], [x * 7, x * 14])


def test_a_stored_method_of_a_part():
    def make():
        torch.manual_seed(0)
        part = Codebook()
        return Function(lambda self, x: self.step(self.net(x)), net=linear(), part=part, step=part.forward)

    assert_same_training(wrap(make(), whole_batch="part"), make(), (7, 4))


def test_inside_another_wrapper_it_sees_the_outer_batch():
    norm, x = mlp(norm=True), randn(8, 4)
    expected = copy.deepcopy(norm)(x)
    assert_close(wrap(nn.Sequential(wrap(norm, 2, whole_batch="1")), 2)(x), expected, **EXACT)


def test_true_names_all_of_forward():
    model, bare = pair(Function(lambda self, x: self.net(x).square().mean(), net=mlp(norm=True)), whole_batch=True)
    assert_same_training(model, bare, (7, 4), (8, 4))
    assert why_once(model) == "whole_batch asks for it"


def test_batchnorm_outside_the_part_keeps_each_lanes_statistics():
    module, x = nn.Sequential(mlp(norm=True), nn.Tanh()), randn(8, 4)
    expected = torch.cat([module(part) for part in x.chunk(4)])
    assert_close(wrap(module, whole_batch="1")(x), expected, **EXACT)


def test_it_runs_on_the_users_module_with_its_hooks_once():
    model, seen = wrap(Around(nn.Tanh()), whole_batch="part"), []
    model.part.register_forward_hook(lambda own, _, y: seen.append((own, len(y), y.device, dpfast.current_lane().rows)))
    model(randn(7, 4))
    assert seen == [(model.part, 7, HOME, slice(0, 7))]


def centred(_, x, *others, **__):
    return x - x.mean(0) + sum(other.sum() for other in others)


ARGUMENTS = {
    "several entries a row": lambda self, x: self.part(x.reshape(-1, 2)).view(-1, 4),
    "behind an axis of one": lambda self, x: self.swap(x.view(1, -1, 2)).view(-1, 4),
    "a selection": lambda self, x: x.masked_scatter(x > 0, self.part(x[x > 0])),
    "its own weight": lambda self, x: self.part(x, self.net.weight),
    "a scaled weight": lambda self, x: x @ self.part(self.net.weight * 2),
    "a table that all lanes make": lambda self, x: self.part(x, torch.arange(3, device=x.device)),
    "labels that are alike in all lanes": lambda self, x: self.part(x, torch.ones_like(x[:, 0])),
    "constants": lambda self, x: self.part(x, name="a", device=x.device, rows=len(x), layer=self.net),
    "on the CPU": lambda self, x: self.part(x.cpu()).to(x.device),
    "one of them twice": lambda self, x: self.part(x, x),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
@pytest.mark.parametrize("rows", [16, 7])
def test_arguments_are_joined_only_where_they_hold_rows(kind, rows):
    parts = {"part": Function(centred), "swap": Function(lambda _, x: x - x.mean(1))}
    model, bare = pair(Function(ARGUMENTS[kind], net=linear(), **parts), whole_batch=list(parts))
    assert_same_step(model, bare, randn(rows, 4).requires_grad_())


def test_an_argument_that_every_lane_got_whole_is_not_joined():
    module = Function(lambda self, x, table: self.part(x, table), part=Function(centred))
    assert_same_step(*pair(module, whole_batch="part", in_dims=(0, None)), randn(8, 4), randn(2, 4))


def test_a_part_that_writes_its_argument():
    def forward(self, x):
        hidden = self.net(x)
        self.part(hidden)
        return hidden

    module = Function(forward, net=linear(), part=Function(lambda _, x: x.sub_(x.mean(0))))
    assert_same_step(*pair(module, whole_batch="part"), randn(7, 4))


def test_lists_with_one_entry_a_row_are_joined():
    seen = []
    module = Function(lambda self, x, names: self.part(x, names), part=Function(lambda _, x, n: seen.append(n) or x))
    for rows in (8, 7):
        wrap(module, whole_batch="part", in_dims=(0, "items"))(randn(rows), list("abcdefgh"[:rows]))
        assert seen.pop() == list("abcdefgh"[:rows])


@pytest.mark.parametrize("packed", [False, True])
def test_a_recurrent_part(packed):
    def forward(self, x):
        if not packed:
            output, last = self.gru(x.transpose(0, 1))
            return output.transpose(0, 1), last[0]
        lengths = (x[:, 0, 0] > 0).long().cpu() + 2
        output, last = self.gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(output, batch_first=True, total_length=3)[0], last[0]

    module = Function(forward, gru=nn.GRU(4, 2).to(HOME, torch.float64))
    assert_same_step(*pair(module, whole_batch="gru"), randn(7, 3, 4))


@pytest.mark.parametrize("scalars", ["stack", "row_mean"])
def test_a_mean_that_a_part_is_given_is_the_whole_batchs(scalars):
    module = Function(lambda self, x: x * self.part(x.mean()), part=nn.Tanh())
    assert_same_step(*pair(module, whole_batch="part", scalars=scalars), randn(7, 4).requires_grad_())


def test_with_sync_batchnorm_inside_and_outside_the_part():
    module = nn.Sequential(mlp(norm=True), Around(nn.Sequential(mlp(norm=True), Codebook())), mlp(norm=True))
    assert_same_training(*pair(module, whole_batch="1.part", sync_batchnorm=True), (7, 4), (8, 4))


def test_under_autocast():
    kinds = []
    model, bare = pair(Around(Router()).float(), whole_batch="part")
    model.part.gate.register_forward_hook(lambda _, __, y: kinds.append(y.dtype))
    x = randn(7, 4).float()
    with torch.autocast(HOME.type, torch.bfloat16):
        assert_close((model(x), model.part.aux), (bare(x), bare.part.aux))
    assert kinds == [torch.bfloat16]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, bare = pair(Around(Codebook()), whole_batch="part")
    x = randn(7, 4)
    with mode():
        assert_close(model(x), bare(x), **EXACT)
    assert_same_training(model, bare, (7, 4))


@TORCHSCRIPT
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_runs_whole_but_cannot_be_entered():
    bare = Around(mlp(norm=True))
    module = copy.deepcopy(bare)
    module.part = torch.jit.script(module.part)
    assert_same_step(wrap(module, whole_batch="part"), bare, randn(7, 4))
    assert_close(module.state_dict(), bare.state_dict(), **EXACT)
    with pytest.raises(ValueError, match="inside TorchScript"):
        wrap(module, whole_batch="part.1")


@pytest.mark.parametrize(
    ("entry", "message"),
    [("prat", "'prat'.*Did you mean 'part'"), ("part.codes", "no submodule or method"), ("", "''"), (Gain, "Gain")],
)
def test_an_unknown_name_is_refused_at_construction(entry, message):
    with pytest.raises(ValueError, match=f"whole_batch has.*{message}"):
        wrap(Around(Codebook()), whole_batch=[entry])


FAILURES = {
    "division by zero": lambda self, x: self.a(x) * (1 / 0),
    "cannot be multiplied": lambda self, x: self.a(x[:, :3]),
}


@pytest.mark.parametrize("message", FAILURES)
def test_an_error_reaches_the_caller_and_the_next_call_works(message):
    model, bare = pair(Function(FAILURES[message], a=linear()), whole_batch="a")
    with pytest.raises((RuntimeError, ZeroDivisionError), match=message):
        model(randn(8, 4).requires_grad_())
    model.function = bare.function = lambda self, x: self.a(x)
    assert_same_step(model, bare, randn(8, 4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_part_inside_a_checkpoint(reentrant):
    module = Function(lambda self, x: checkpoint(self.part, x, use_reentrant=reentrant), part=mlp(norm=True))
    assert_same_step(*pair(module, whole_batch="part"), randn(8, 4).requires_grad_())


def test_a_checkpoint_inside_the_part_or_beside_it():
    def forward(self, x):
        return self.part(checkpoint(self.net, x, use_reentrant=False))

    part = Function(lambda self, x: checkpoint(self.net, x - x.mean(0), use_reentrant=False), net=mlp())
    assert_same_step(*pair(Function(forward, net=mlp(), part=part), whole_batch="part"), randn(7, 4))


def test_a_pickled_wrapper_keeps_the_option():
    model, bare = pair(Around(Codebook()), whole_batch=Codebook)
    assert_same_training(pickle.loads(pickle.dumps(model)), bare, (7, 4))


@pytest.mark.cuda
def test_calls_hold_no_memory_without_the_collector():
    model, sizes = wrap(Around(Codebook()), whole_batch="part"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gc.collect()
    gc.disable()
    try:
        for _ in range(7):
            model(randn(8, 4)).sum().backward()
            optimizer.step()
            sizes.append([torch.cuda.memory_allocated(device) for device in lanes(2)])
    finally:
        gc.enable()
    assert all(last <= early for last, early in zip(sizes[-1], sizes[2], strict=True))
