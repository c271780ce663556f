"""PyTorch Geometric's batches are split by graph."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, SAGEConv, global_add_pool

from dpfast import check
from tests.oracle import EXACT, HOME, Function, assert_same_step, pair, randn, wrap


def graphs(count):
    sizes = [2 + i * i % 5 for i in range(count)]
    edges = [torch.randint(n, (2, 2 * n), device=HOME) for n in sizes]
    return [Data(randn(n, 3), own, y=randn(1), name=str(n)) for n, own in zip(sizes, edges, strict=True)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(3, 2).to(HOME, torch.float64)

    def forward(self, data, scale=1):
        data = Batch.from_data_list(data) if isinstance(data, list) else data
        nodes = self.conv(data.x, data.edge_index)
        return nodes, global_add_pool(nodes, data.batch)[:, 0] * data.y * scale


@pytest.mark.parametrize("options", [{}, {"balance": [1, 0, 3, 1]}, {"micro_batch": 1}, {"count": 1}])
def test_a_batch_is_split_by_graph(options):
    model, bare = pair(Net(), **options)
    assert_same_step(model, bare, Batch.from_data_list(graphs(7)), randn(7))
    assert options or model.report().rows == [2, 2, 2, 1]
    assert model.report().ran_once == {}


def test_check_passes_a_batch():
    assert check(wrap(Net()), Batch.from_data_list(graphs(7))).ok


def test_a_list_of_graphs_runs_once_unless_items_cuts_it():
    assert_same_step(*pair(Net()), graphs(8))
    assert_same_step(*pair(Net()), graphs(8), randn(8))
    model, bare = pair(Net(), in_dims={"data": "items"})
    assert_same_step(model, bare, graphs(8))
    assert model.report().ran_once == {}


def test_one_graph_goes_whole_beside_a_batch_of_its_nodes():
    module = Function(lambda self, data, nodes: self.conv(data.x, data.edge_index)[nodes], conv=Net().conv)
    assert_same_step(*pair(module), graphs(3)[2], torch.randint(6, (6,), device=HOME))


def test_a_batch_comes_back_as_a_batch():
    def forward(self, data):
        data = data.clone()
        data.x = self.conv(data.x, data.edge_index)
        return data

    model, bare = pair(Function(forward, conv=Net().conv))
    batch = Batch.from_data_list(graphs(7), follow_batch=["x"])
    got, wanted = model(batch).to_dict(), bare(batch).to_dict()
    assert got.pop("name") == wanted.pop("name")
    assert_close(got, wanted, **EXACT)
    assert got["x"].requires_grad


def test_heterogeneous_graphs():
    def forward(self, data):
        nodes = self.conv((data["a"].x, data["b"].x), data["a", "to", "b"].edge_index)
        return global_add_pool(nodes, data["b"].batch)

    edges = {("a", "to", "b"): {"edge_index": torch.tensor([[0, 1], [1, 1]], device=HOME)}}
    samples = [HeteroData({"a": {"x": randn(2 + i, 3)}, "b": {"x": randn(2, 3)}, **edges}) for i in range(5)]
    module = Function(forward, conv=SAGEConv(3, 2).to(HOME, torch.float64))
    assert_same_step(*pair(module, 3), Batch.from_data_list(samples))


@pytest.mark.parametrize("name", ["pos", "x"])
def test_a_batch_that_was_changed_cannot_be_cut_and_runs_once(name):
    batch = Batch.from_data_list(graphs(4))
    batch[name] = randn(40, 3)
    model, bare = pair(Function(lambda self, data: (self.conv(data.x, data.edge_index), data[name]), conv=Net().conv))
    assert_same_step(model, bare, batch)
    assert model.report().ran_once
