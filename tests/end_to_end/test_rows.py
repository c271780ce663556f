"""Inputs and outputs that are not one entry a row. Each is right with no option, and with the option that names it."""

import collections

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import dpfast
from tests import vgpu
from tests.oracle import EXACT, HOME, Function, assert_same_step, linear, pair, randn, why_once, wrap


def steps(module, *args, count=4, **options):
    """Two steps that equal one device's. The reason if they ran once."""
    model, bare = pair(module, count, **options)
    for _ in range(2):
        assert_same_step(model, bare, *args)
    return why_once(model)


def on_home(module):
    return module.to(HOME, torch.float64)


def embed(self, samples):
    rows = [[len(sample)] * 4 if isinstance(sample, str) else sample.tolist() for sample in samples]
    return self.net(torch.tensor(rows).to(self.net.weight))


@pytest.mark.parametrize(
    "samples",
    [
        np.arange(32.0).reshape(8, 4),
        ["a" * n for n in range(8)],
        list(np.eye(8, 4)),
        tuple("abcdefgh"),
        collections.deque("abcdefgh"),
    ],
)
def test_nothing_to_cut(samples):
    module = Function(embed, net=linear())
    assert steps(module, samples) == "no argument has a tensor to cut"
    assert not steps(module, samples, in_dims="items")


def test_a_mapping_of_arrays():
    module = Function(lambda self, batch: embed(self, batch["a"] + batch["b"]), net=linear())
    batch = {"a": np.eye(8, 4), "b": np.ones((8, 4))}
    assert steps(module, batch)
    assert not steps(module, batch, in_dims="items")


@pytest.mark.parametrize("argument", [3, "a prompt", (2, 4), None])
def test_a_forward_that_is_given_only_numbers_draws_samples_on_each_device(argument):
    assert len(wrap(Function(lambda self, _: self.net.weight[:2] + torch.rand(()), net=linear()))(argument)) == 8


class Encoder(nn.Module):
    def __init__(self, layer, transposes=False):
        super().__init__()
        self.embedding, self.layer, self.transposes = nn.Embedding(9, 4), layer, transposes

    def forward(self, tokens):
        x = self.embedding(tokens).transpose(0, int(self.transposes))
        y = self.layer(query=x, key=x, value=x) if isinstance(self.layer, nn.MultiheadAttention) else self.layer(x)
        return (y[0] if isinstance(y, tuple) else y).transpose(0, int(self.transposes))


LAYERS = {
    "encoder": lambda **options: nn.TransformerEncoderLayer(4, 2, 4, 0.0, **options),
    "attention": lambda **options: nn.MultiheadAttention(4, 2, **options),
    "gru": lambda **options: nn.GRU(4, 4, **options),
}


@pytest.mark.parametrize("shape", [(8, 6), (8, 2), (4, 8)])
def test_a_sequence_first_layer_of_torchs_own(shape):
    layer, x = on_home(LAYERS["encoder"]()), randn(*shape, 4)
    assert not steps(layer, x, count=2)
    assert not steps(layer, x, count=2, dim=1)
    assert not any(part._forward_pre_hooks for part in layer.modules())


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_cut_along_time_is_turned_to_the_rows(kind, batch_first):
    module, tokens = on_home(Encoder(LAYERS[kind](batch_first=batch_first))), torch.randint(9, (8, 8), device=HOME)
    assert not steps(module, tokens, dim=int(batch_first))


@pytest.mark.parametrize("shape", [(8, 2), (8, 8), (7, 2), (4, 1), (4, 4)])
def test_a_model_that_transposes_for_its_layer(shape):
    module = on_home(Encoder(LAYERS["attention"](), transposes=True))
    assert not steps(module, torch.randint(9, shape, device=HOME))


@pytest.mark.parametrize("rows", [1, 3, 8, 10])
@pytest.mark.parametrize("options", [{}, {"balance": [1, 0, 3, 2]}, {"micro_batch": 2}])
def test_a_mask_for_each_head_is_cut_at_that_multiple(rows, options):
    model, bare = pair(on_home(LAYERS["encoder"](batch_first=True)), **options)
    model(randn(8, 5, 4))
    assert_same_step(model, bare, randn(rows, 5, 4), randn(rows * 2, 5, 5))


@settings(max_examples=20)
@given(st.integers(4, 13), st.integers(2, 4), st.booleans(), st.sampled_from(["chunk", "even", [0, 2, 1, 1]]))
def test_several_entries_a_row_stay_with_their_row(rows, count, first, balance):
    def forward(self, *pair):
        crops, labels = pair if first else reversed(pair)
        return self.net(crops).view(len(labels), count, 4).sum(1) * labels

    module, args = Function(forward, net=linear()), [randn(rows * count, 4), randn(rows, 4)][:: 1 if first else -1]
    model, bare = pair(module, balance=balance)
    assert_same_step(model, bare, *args)
    assert not steps(module, *args, balance=balance, in_dims=(0, 0))


@pytest.mark.parametrize("tags", [[0, 0, 0, 1, 2, 2, 3, 3], [2, 0, 1, 1, 0, 0, 2], [0, 3]])
def test_boxes_tagged_by_image(tags):
    boxes, images = torch.cat([torch.tensor(tags).to(HOME)[:, None], randn(len(tags), 4)], 1), randn(4, 4)
    assert steps(Function(lambda _, images, boxes: images[boxes[:, 0].long()] * boxes[:, 1:]), images, boxes)
    module = Function(lambda _, images, boxes: torch.cat([x * own for x, own in zip(images, boxes, strict=True)]))
    steps(module, images, [boxes[boxes[:, 0] == row, 1:] for row in range(4)], in_dims={1: "items"})


@pytest.mark.parametrize("make", [torch.tensor, tuple])
def test_joined_ctc_labels(make):
    def forward(self, x, labels, lengths):
        scores, steps = self.net(x).log_softmax(2).transpose(0, 1), [x.shape[1]] * len(x)
        return F.ctc_loss(scores, labels, steps, [int(n) for n in lengths], reduction="none")

    module, x, lengths = Function(forward, net=linear()), randn(4, 9, 4), [3, 1, 2, 2]
    labels = torch.randint(1, 4, (8,), device=HOME)
    assert_same_step(*pair(module), x, labels, make(lengths))
    padded = nn.utils.rnn.pad_sequence(labels.split(lengths), batch_first=True)
    assert_same_step(*pair(module), x, padded, torch.tensor(lengths))


@pytest.mark.parametrize("size", [12, 16])
def test_tables_beside_the_batch(size):
    module = Function(lambda _, x, tables: x + sum(table.mean(0) for table in tables))
    x, tables = randn(8, 4), [randn(size, 4) for _ in range(5)]
    assert steps(module, x, tables)
    assert not steps(module, x, tables, in_dims={1: None})


@pytest.mark.parametrize(("rows", "shape"), [(4, (6, 4)), (7, (6, 4)), (8, (6, 4)), (8, (5, 4)), (8, (1, 6, 4))])
@pytest.mark.parametrize("read", [lambda priors: priors, torch.exp])
def test_priors_come_back_once(rows, shape, read):
    module, x = Function(lambda self, x: (self.net(x), read(self.priors)), net=linear()), randn(rows, 4)
    module.register_buffer("priors", randn(*shape))
    assert not steps(module, x)
    assert not steps(module, x, out_dims={1: None})


@pytest.mark.parametrize(("rows", "lanes"), [(7, 4), (12, 4), (7, 2)])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 3}])
def test_sums_over_rows(rows, lanes, options):
    def forward(self, x):
        y = self.net(x)
        return {"rows": y, "sum": y.sum(0), "gram": y.T @ y}

    module, x = Function(forward, net=linear(4, 5)), randn(rows, 4)
    assert not steps(module, x, count=lanes, **options)
    assert not steps(module, x, count=lanes, out_dims={"sum": "sum", "gram": "sum"}, **options)


def test_a_sum_whose_length_is_a_multiple_of_the_rows():
    module, x = Function(lambda self, x: self.net(x).sum(0), net=linear()), randn(8, 4)
    assert not steps(module, x)


@pytest.mark.parametrize("layers", [1, 3, 4])
def test_an_rnns_last_state_has_its_batch_second(layers):
    module, x = (
        Function(lambda self, x: self.gru(x), gru=on_home(nn.GRU(3, 3, layers, batch_first=True))),
        randn(8, 5, 3),
    )
    assert not steps(module, x)


def test_a_padding_mask_beside_time_major_steps():
    layer, x, mask = on_home(LAYERS["encoder"]()), randn(8, 6, 4), torch.arange(8, device=HOME).expand(6, 8) > 5
    assert_same_step(*pair(layer), x, src_key_padding_mask=mask)
    assert_same_step(*pair(layer, dim=1, in_dims={"src_key_padding_mask": 0}), x, src_key_padding_mask=mask)


def test_sum_adds_up_counts_numbers_and_arrays():
    def forward(_, x):
        return x.bincount(minlength=5), x.sum(), len(x), np.ones(2) * len(x), F.one_hot(x, 5).sum(0).to_sparse()

    x = torch.randint(5, (7,), device=HOME)
    assert_close(wrap(Function(forward), out_dims="sum")(x), forward(None, x))
    with pytest.raises(ValueError, match='"sum" for output, but its shapes in the lanes differ'):
        wrap(Function(lambda _, x: x if dpfast.current_lane() else None), out_dims="sum")(x)


def test_counts_without_gradients():
    steps(Function(lambda _, x: x.bincount(minlength=5)), torch.arange(8, device=HOME) % 5, count=2)


LENGTHS = {
    "flattened tokens": lambda y: y.flatten(0, 1),
    "as many classes as a lane has rows": lambda y: y.flatten(0, 1)[:, :2],
    "the first tokens of the batch": lambda y: y.flatten(0, 1)[torch.arange(len(y) * 6) < 3],
    "positions": lambda y: torch.arange(6).repeat(len(y)),
    "zeros": lambda y: y.new_zeros(1, 3),
    "nothing found": lambda y: y[:0],
}


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("make", [randn, lambda *shape: randn(*shape).fill_(1)])
def test_outputs_of_another_length(kind, make):
    model, bare = pair(Function(lambda self, x: LENGTHS[kind](self.net(x)), net=linear()))
    for rows in (4, 8, 7):
        assert_same_step(model, bare, make(rows, 6, 4))


def test_a_loss_as_a_vector_has_one_entry_for_each_lane():
    x = randn(7, 4)
    assert_close(wrap(Function(lambda _, x: x.mean().view(1)))(x), torch.stack([part.mean() for part in x.chunk(4)]))


def test_time_major_steps_that_are_a_multiple_of_the_rows():
    module, x = Function(lambda _, x: x.transpose(0, 1)), randn(8, 6, 4)
    assert not steps(module, x)


@pytest.mark.virtual
def test_steady_calls_read_no_values():
    model, x = wrap(Function(lambda _, x: x.flatten())), randn(8, 4)
    model(x)
    with vgpu.trace() as trace:
        model(x)
    assert trace.total("copies", ">host") == 0


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("squeeze", [torch.squeeze, torch.Tensor.squeeze])
def test_squeeze_on_shards_of_one_row(width, squeeze):
    model, bare = pair(Function(lambda self, x: squeeze(self.net(x)), net=linear(4, width)))
    for rows in (8, 7, 4, 8):
        assert_same_step(model, bare, randn(rows, 4))


@pytest.mark.parametrize("options", [{}, {"balance": [2, 0, 1, 1]}, {"micro_batch": 2}])
def test_strings_in_and_arrays_out(options):
    def forward(self, texts):
        return embed(self, texts).detach().cpu().numpy(), np.array([text.upper() for text in texts])

    model, bare = pair(Function(forward, net=linear()), in_dims="items", **options)
    texts = ["ab" * n for n in range(7)]
    assert_close(model(texts)[0], bare(texts)[0], **EXACT)
    assert model(texts)[1].tolist() == [text.upper() for text in texts]


def test_arrays_that_are_not_rows():
    assert wrap(Function(lambda _, x: np.ones((len(x), len(x)))), 2)(randn(3)).tolist() == [[1] * 3] * 3
    assert wrap(Function(lambda _, x: np.arange(5.0)))(randn(8)).tolist() == [0, 1, 2, 3, 4]


def test_arrays_are_padded_as_tensors_are():
    module = Function(lambda _, x: np.ones((len(x), dpfast.current_lane().size)))
    with pytest.raises(ValueError, match="pad_value"):
        wrap(module, 2)(randn(3))
    assert wrap(module, 2, pad_value=-1)(randn(3)).tolist() == [[1, 1], [1, 1], [1, -1]]
