"""Arguments that are no batch, or have it elsewhere, and outputs that are no rows."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.oracle import HOME, randn, wrap
from tests.watch.trials import Box, build, compare, integers, like_one_device, padded, rows, table

GRU = nn.GRU(3, 5)


@like_one_device(args=lambda _: (Box(x=randn(8, 3)),))
def test_a_batch_inside_an_object(net, batch):
    return net.lin(batch.x)


class Slotted:
    __slots__ = ("weights",)

    def __init__(self, weights):
        self.weights = weights


@like_one_device(args=lambda _: (randn(8, 3), Slotted(randn(8, 1))))
def test_rows_inside_an_object_beside_the_batch(net, x, extra):
    return net.lin(x) * extra.weights


@like_one_device(args=lambda call: (padded(call)[0], [6, 5, 5, 4, 4, 3, 2, 2]))
def test_a_list_with_a_length_for_each_row(net, x, lengths):
    return torch.stack([net.lin(row[:n]).mean(0) for row, n in zip(x, lengths, strict=False)])


@like_one_device(args=lambda _: (randn(8, 3), [0.5 * n for n in range(8)]))
def test_a_list_that_is_cut_to_the_batch_size(net, x, weights):
    return net.lin(x) * x.new_tensor(weights[: len(x)])[:, None]


@like_one_device(args=lambda _: (randn(4, 3), np.arange(4.0)))
def test_an_array_with_an_entry_for_each_single_row(net, x, weights):
    return net.lin(x) * torch.from_numpy(weights).to(x)[:, None]


@like_one_device(args=lambda _: ([randn(3, 2 + n, 3) for n in range(8)],))
def test_a_list_of_images(net, images):
    return net.lin(torch.stack([image.mean((0, 1)) for image in images]))


@pytest.mark.parametrize("entries", [4, 8, 11, 16])
@pytest.mark.parametrize("attends", [False, True])
def test_a_table_beside_the_batch(entries, attends):
    def forward(net, x, keys):
        scores = net.lin(x) @ keys.T
        return scores.softmax(1) @ keys if attends else scores

    compare(lambda: build(forward), lambda _: (randn(8, 3), randn(entries, 5)))


@like_one_device(args=lambda _: (randn(8, 8), randn(8)))
def test_a_scale_for_each_feature_when_there_are_as_many_as_rows(net, x, scale):
    return net.lin((x * scale)[:, :3])


@like_one_device(args=lambda _: (randn(8, 3), integers(0, 0, 0, 1, 2, 2, 3, 4, 5, 6, 7), randn(11, 3)))
def test_boxes_that_name_their_image(net, x, owners, boxes):
    return net.lin(x + (owners == torch.arange(len(x), device=x.device)[:, None]).to(x) @ boxes)


@like_one_device(args=lambda _: (randn(8, 3), torch.randint(8, (2, 12)).to(HOME)))
def test_a_graph_as_a_list_of_edges(net, x, edges):
    h = net.lin(x)
    return torch.zeros_like(h).index_add(0, edges[1], h[edges[0]])


@like_one_device(args=lambda _: (randn(8, 3), integers(1, 0, 1, 1, 0, 0, 1, 0)))
def test_rows_that_name_other_rows(net, x, partners):
    return net.lin(x) - net.lin(x)[partners]


@like_one_device(args=lambda _: (randn(8, 3), integers(0, 0, 0, 1, 1, 2, 2, 2)))
def test_nodes_pooled_by_graph(net, x, graphs):
    return x.new_zeros(3, 5).scatter_reduce(0, graphs[:, None].expand(-1, 5), net.lin(x), "mean", include_self=False)


def ring():
    return (torch.eye(6).roll(1, 0) + torch.eye(6)).double().to_sparse().to(HOME)


def convolve(graph, h):
    return torch.sparse.mm(graph, h.transpose(0, 1).reshape(6, -1)).view(6, len(h), 5).transpose(0, 1)


@like_one_device(args=lambda _: (randn(8, 6, 3), ring()))
def test_a_sparse_argument(net, x, graph):
    return convolve(graph, net.lin(x))


@like_one_device(args=rows(8, 6, 3), setup=lambda net: setattr(net, "graph", ring()))
def test_a_sparse_attribute(net, x):
    return convolve(net.graph, net.lin(x))


@pytest.mark.parametrize("steps", [3, 8, 32])
def test_a_recurrent_layer_with_time_first_stays_on_replicas(steps):
    assert not compare(lambda: build(lambda net, x: net.gru(x), gru=GRU), rows(steps, 8, 3)).ran_once


@like_one_device(args=lambda call: (randn(6, 8, 3), call > 0), gru=GRU)
def test_time_first_from_the_second_call(net, x, is_recurrent):
    return net.gru(x)[0] if is_recurrent else net.lin(x)


@like_one_device(args=rows(4, 8, 3), cell=nn.GRUCell(3, 5))
def test_a_loop_over_time_first(net, x):
    h = None
    for step in x:
        h = net.cell(step, h)
    return h


@like_one_device(args=rows(6, 8, 4), layer=nn.TransformerEncoderLayer(4, 2, 4, dropout=0))
def test_a_transformer_with_time_first(net, x):
    return net.layer(x)


@like_one_device(args=lambda _: (randn(8, 6, 3), randn(6, 8, 5)))
def test_memories_with_time_first(net, x, memory):
    h = net.lin(x).transpose(0, 1)
    return (h + memory.mean(0)).transpose(0, 1), h.detach()


@like_one_device(args=lambda _: (randn(8, 6, 3), randn(1, 8, 5)), gru=nn.GRU(3, 5, batch_first=True))
def test_a_first_state_with_its_rows_second(net, x, state):
    return net.gru(x, state)


def test_an_argument_that_carries_state_from_call_to_call():
    def forward(net, x, carry):
        carry += x
        return net.lin(carry.clone())

    carry = randn(8, 3)
    compare(lambda: build(forward), lambda call: (randn(8, 3), carry.zero_() if call == 0 else carry))


@like_one_device(args=lambda _: ({"x": randn(8, 3)}, []))
def test_containers_that_forward_fills(net, batch, found):
    batch["features"] = net.lin(batch.pop("x"))
    found.append(batch["features"].detach())
    return batch


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    score: torch.Tensor | None = None


@like_one_device(args=lambda _: (Sample(randn(8, 3)), Box(count=0)))
def test_objects_that_forward_fills(net, sample, tally):
    sample.score = net.lin(sample.x)
    tally.count += 1
    return sample.score


@like_one_device(args=lambda _: (randn(8, 3), np.zeros(1)))
def test_an_array_that_forward_adds_to(net, x, tally):
    tally += 1
    return net.lin(x)


@like_one_device(args=lambda _: (randn(8, 3),) * 2)
def test_a_write_to_a_tensor_that_is_passed_twice(net, a, b):
    a.mul_(2)
    return net.lin(b)


@pytest.mark.parametrize("start", [2, 3])
def test_a_write_to_one_of_two_views_of_a_tensor(start):
    def forward(net, inputs, targets):
        targets[:, 0] = 0
        return net.lin(inputs)

    net, tokens = build(forward), randn(8, 5)
    model, copied = wrap(net), tokens.clone()
    assert_close(model(tokens[:, :3], tokens[:, start:]), net(copied[:, :3], copied[:, start:]))
    assert_close(tokens, copied)
    assert ("shares memory" in str(model.report())) == (start == 2)


# Outputs


@like_one_device(False, priors=table(7, 4))
def test_outputs_that_are_the_same_in_every_lane(net, x):
    return net.lin(x), net.priors * 2, net.lin.bias[:2].exp(), {"task": "tagging", "finished": False}


@like_one_device(False)
def test_a_sum_over_the_rows_for_each_class(net, x):
    return net.lin(x).softmax(1).sum(0)


@like_one_device()
def test_a_mean_over_the_rows_for_each_class(net, x):
    return net.lin(x).softmax(1).mean(0)


@like_one_device(False, rows(8, 6, 3), gru=nn.GRU(3, 5, batch_first=True))
def test_the_last_state_of_a_recurrent_layer(net, x):
    return net.gru(x)[1]


@like_one_device(args=lambda call: (randn(8 >> call, 6, 3),))
def test_a_squeeze_in_a_short_batch(net, x):
    return net.lin(x.mean(1, keepdim=True).squeeze())


@like_one_device()
def test_a_count_as_a_python_number(net, x):
    return net.lin(x), int((x[:, 0] > 0).sum())


@like_one_device()
def test_a_list_with_a_tensor_for_each_row(net, x):
    return [row[:2] for row in net.lin(x)]


@like_one_device(False, rows(8, 6, 3))
def test_a_list_that_is_as_long_as_a_shard_by_chance(net, x):
    return net.lin(x), list(x.shape[1:])


@like_one_device(args=rows(8, 6, 3))
def test_a_shape(net, x):
    return net.lin(x), x.shape


@like_one_device()
def test_an_object_of_any_class(net, x):
    return Box(scores=net.lin(x), names=["row"] * len(x))


@like_one_device()
def test_an_array(net, x):
    return net.lin(x).detach().cpu().numpy()
