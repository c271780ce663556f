import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import dpfast
from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, mlp, pair, randn, stock, why_once, wrap


class Add(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(randn(()))

    def forward(self, x, y=0, factor=1, mode="sum"):
        assert mode == "sum"
        return (x + y) * self.scale * factor


def test_a_one_row_tensor_goes_whole_and_its_gradient_is_summed():
    model, bare = pair(Add(), 8)
    x, y = randn(1024, 3, 2, 2), randn(1, 3, 2, 2).requires_grad_()
    assert len(assert_same_step(model, bare, x, y)) == 1024
    assert_close(*(torch.autograd.grad(net(x, y).square().sum(), y) for net in (model, bare)), **EXACT)


def test_a_table_without_a_batch_axis_goes_whole():
    model, bare = pair(Add(), 8)
    x, y = randn(1024, 3, 2, 2), randn(3, 2, 2)
    assert_same_step(model, bare, x, y)
    assert not why_once(model)
    with pytest.raises(ValueError, match=r'x has 1024 rows but y has 3.*in_dims=\{"y": None\}'):
        wrap(model.module, 8, in_dims=(0, 0))(x, y)
    for in_dims in ({"y": None}, (0, None)):
        assert_same_step(wrap(model.module, 8, in_dims=in_dims), bare, x, y)
        assert_same_step(wrap(model.module, 8, in_dims=in_dims), bare, y=y, x=x)


@pytest.mark.parametrize("rows", [0, 1, 5, 9])
@pytest.mark.parametrize("options", [{}, {"balance": "even"}, {"balance": [0, 1, 2, 0]}, {"micro_batch": 2}])
def test_small_batches_beside_keywords_scalars_and_one_row(rows, options):
    model, bare = pair(Add(), **options)
    assert_same_step(model, bare, randn(8, 3))
    assert_same_step(model, bare, randn(rows, 3), factor=2, mode="sum")
    assert_same_step(model, bare, randn(rows, 3), randn(1, 3), factor=randn(()))


@pytest.mark.parametrize("size", [20, 48])
@pytest.mark.parametrize("options", [{}, {"balance": "even"}, {"in_dims": {1: None}}])
def test_each_row_meets_all_of_a_table(size, options):
    model, bare = pair(Function(lambda _, images, table: images @ table.T), **options)
    assert_same_step(model, bare, randn(48, 3), randn(size, 3))
    assert not ("in_dims" in options and why_once(model))


@pytest.mark.parametrize("use", [lambda x, table: x / len(table), lambda x, table: sum(x * entry for entry in table)])
def test_a_table_with_as_many_entries_as_lanes(use):
    assert_same_step(*pair(Function(lambda _, x, table: use(x, table))), randn(12, 3), randn(4, 3))


def test_legacy_cuts_a_table_as_nn_data_parallel_does():
    images, table = randn(48, 3), randn(20, 3)
    expected = torch.cat([a @ b.T for a, b in zip(images.chunk(4), table.chunk(4), strict=True)])
    assert_close(wrap(Function(lambda _, images, table: images @ table.T), legacy=True)(images, table), expected)


def test_two_batches_of_unequal_sizes_are_each_cut():
    model, bare = pair(Function(lambda self, a, b: (self.net(a), self.net(b)), net=linear()))
    assert_same_step(model, bare, randn(48, 4), randn(20, 4))
    assert not why_once(model)


def test_the_trainers_column_gives_each_lane_one_row():
    model = wrap(Function(lambda _, x, num_items_in_batch: x / num_items_in_batch), balance="even")
    column = torch.arange(1.0, 5.0)[:, None]
    assert model(torch.ones(6, 1), column).flatten().reciprocal().tolist() == [1, 1, 2, 2, 3, 4]
    assert model(torch.ones(1, 1), num_items_in_batch=column).tolist() == [[1]]


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: torch.Tensor
    tag: str = "t"


class AttributeDict(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


CONTAINERS = {
    "dataclass": (Sample, lambda c: c.x),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda c: c["x"]),
    "BatchEncoding": (lambda x: pytest.importorskip("transformers").BatchEncoding({"x": x}), lambda c: c.x),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda c: c["x"] + len(c["absent"])),
    "namedtuple": (collections.namedtuple("Point", "x"), lambda c: c.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda c: c.x),
    "attribute dict": (lambda x: AttributeDict(x=x), lambda c: c.x),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda c: c["x"]),
    "deque": (lambda x: collections.deque([x]), lambda c: c[0]),
    "nested": (lambda x: {"a": [(x, None)]}, lambda c: c["a"][0][0]),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_are_split_and_joined_with_their_type(kind):
    make, read = CONTAINERS[kind]
    x = randn(4, 3)
    original = make(x)

    def forward(_, container):
        assert type(container) is type(original)
        return make(read(container) * 2)

    output = wrap(Function(forward), 2)(original)
    assert type(output) is type(original)
    assert_close(read(output), x * 2)
    assert_close(read(original), x)


def test_in_dims_reaches_inside_containers_and_gives_each_argument_an_axis():
    module = Function(lambda _, batch, steps: batch["x"] @ batch["table"] + steps.sum(0))
    model, bare = pair(module, in_dims=({"table": None}, 1))
    assert_same_step(model, bare, {"x": randn(7, 3), "table": randn(3, 2)}, randn(5, 7, 2))


@pytest.mark.parametrize("make", [list, tuple, np.array])
@pytest.mark.parametrize("in_dims", [None, (0, "items")])
def test_a_list_as_long_as_the_batch(make, in_dims):
    module = Function(lambda _, x, lengths: torch.stack([row[:n].sum() for row, n in zip(x, lengths, strict=False)]))
    assert_same_step(*pair(module, 2, in_dims=in_dims), randn(5, 4), make([1, 4, 2, 3, 2]))


def test_an_opaque_object_of_tensors():
    class Batch:
        def __init__(self):
            self.y = randn(4)

    assert_same_step(*pair(Function(lambda _, x, batch: x * batch.y), 2), randn(4), Batch())


@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}])
def test_lists_of_samples(options):
    def forward(self, images, targets):
        pairs = zip(images, targets, strict=True)
        return [
            {"score": self.net(image.mean((1, 2))) * target["boxes"].sum(), "name": target["name"]}
            for image, target in pairs
        ]

    module = Function(forward, net=linear(3))
    images = [randn(3, 2 + i, 4) for i in range(4)]
    targets = [{"boxes": randn(3, 4), "name": str(i)} for i in range(4)]
    assert_same_step(*pair(module, 3), images, targets)
    targets[1]["boxes"] = randn(0, 4)
    output = assert_same_step(*pair(module, 2, in_dims=("items", "items"), **options), images, targets)
    assert [entry["name"] for entry in output] == list("0123")


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2, batch_first=True).to(HOME, torch.float64)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)


@pytest.mark.cuda
def test_lengths_stay_on_the_host_and_outputs_are_padded():
    x, lengths = randn(5, 6, 3), torch.tensor([2, 3, 6, 1, 1])
    assert_same_step(*pair(Packing(), 3), x, lengths)
    assert_same_step(*pair(Packing(), 3, in_dims={"lengths": "host"}), x, lengths)
    assert_same_step(*pair(Packing(), 3, in_dims={"lengths": "host"}, pad_value=0), x, lengths)
    assert_same_step(*pair(Packing(), 1, in_dims={"lengths": "host"}), x, lengths)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), min_size=3, max_size=8), st.booleans(), st.sampled_from([None, 2]))
def test_packed_sequences_are_split_by_sequence(lengths, ordered, micro_batch):
    lengths = sorted(lengths, reverse=True) if ordered else lengths
    sequences = [randn(length, 3).requires_grad_() for length in lengths]
    state = randn(2, len(lengths), 2), randn(2, len(lengths), 2)
    model, bare = pair(nn.LSTM(3, 2, bidirectional=True).to(HOME, torch.float64), 3, micro_batch=micro_batch)
    packed = rnn.pack_sequence(sequences, enforce_sorted=ordered)
    packed = rnn.PackedSequence(packed.data.detach().requires_grad_(), *packed[1:])
    assert_same_step(model, bare, packed, state)
    assert_close(*(torch.autograd.grad(net(packed)[0].data.square().sum(), packed.data) for net in (model, bare)))


@pytest.mark.parametrize("cls", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_bare_rnn_needs_no_options(cls, batch_first):
    model, bare = pair(cls(3, 2, num_layers=2, batch_first=batch_first).to(HOME, torch.float64))
    x, state = randn(7, 5, 3) if batch_first else randn(5, 7, 3), randn(2, 7, 2)
    assert_same_step(model, bare, x)
    assert_same_step(model, bare, x, hx=(state, state) if cls is nn.LSTM else state)
    assert_same_step(model, bare, randn(5, 3))  # one sequence, with no batch axis


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_forward_may_write_to_its_input_in_any_mode(mode):
    model = wrap(nn.Sequential(nn.ReLU(inplace=True), linear()))
    with mode():
        x = randn(8, 4)
        assert_close(model(x), model.module(x.clone()))
    model(randn(8, 4)).sum().backward()  # buckets made in inference mode can train
    assert model.module[1].bias.grad.tolist() == [8] * 4


def test_one_tensor_passed_twice_stays_one():
    assert wrap(Function(lambda _, a, b: a is b), 2)(*[randn(4)] * 2) is True


def test_calls_without_a_batch():
    model = wrap(Function(lambda self, n=1: self.net(torch.ones(n, 4).to(self.net.weight)), net=linear()), 3)
    assert len(model()) == 1
    assert len(model(2)) == 6  # as nn.DataParallel: every device runs


def test_loops_and_deep_nests_are_refused_at_once():
    model = wrap(Function(lambda _, x, y: x))
    loop = {"x": randn(4)}
    loop["self"] = [loop]
    with pytest.raises(ValueError, match=r"args\[1\] contains itself"):
        model(randn(4), loop)
    deep = wide = [randn(4)]
    for _ in range(30):
        wide = [wide, wide]  # a billion paths, but thirty lists
    assert len(model(randn(4), wide)) == 4
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(ValueError, match="more than 32 levels"):
        model(randn(4), deep)


@pytest.mark.virtual
def test_cpu_inputs_skip_the_first_gpu():
    model = wrap(Function(lambda _, x: None))
    with vgpu.trace() as trace:
        model(torch.ones(8, 100))
    assert {key: n for key, n in trace.counters.items() if "bytes" in key} == {f"bytes host>{i}": 800 for i in range(4)}


@pytest.mark.parametrize("balance", ["chunk", [3, 0, 1, 1]])
def test_a_sharded_output_feeds_the_next_wrapper(balance):
    first, bare_first = pair(mlp(), outputs="sharded")
    second, bare_second = pair(nn.Sequential(nn.ReLU(inplace=True), linear()), balance=balance)
    x = randn(11, 4)
    between = first(x)
    second(between).square().sum().backward()
    assert dpfast.sharded.placement(between) is not None
    bare_second(bare_first(x)).square().sum().backward()
    assert_close(first.module[0].weight.grad, bare_first[0].weight.grad, **EXACT)


@pytest.mark.virtual
def test_a_discriminator_takes_a_generators_images_where_they_are():
    generator = wrap(Function(lambda self, z: self.net(z).repeat(1, 40_000), net=linear()))
    discriminator = wrap(Function(lambda self, images: self.net(images[:, :4]), net=linear()))
    for _ in range(2):
        with vgpu.trace() as trace:
            discriminator(generator(randn(8, 4))).sum().backward()
    assert trace.total("bytes") < 10_000


def test_the_default_cut_is_nn_data_parallels():
    module = nn.BatchNorm1d(1).to(HOME, torch.float64)
    for rows in range(4, 14):
        x = randn(rows, 1, 2)
        assert_close(wrap(module)(x), stock(module, 4)(x))
