"""An op's arguments by name, and what it writes."""

import pytest
import torch

from dpfast import rules
from dpfast._torch.operators import schema_of

aten = torch.ops.aten


def test_canary_schemas():
    assert schema_of(aten.add_.Tensor) == ({"self": None, "other": None, "alpha": 1}, ("self",), False, "Tensor")
    assert schema_of(aten.max.dim_max)[1:] == (("max", "max_values"), True, "dim_max")
    assert schema_of(aten.t.default)[1:] == ((), False, "default")


def test_arguments_come_in_the_order_of_the_schema():
    x, index = torch.ones(2, 2), torch.tensor([0])
    named = rules.bind(aten.index_put_.default, (x,), {"values": x, "indices": [None, index]})
    assert list(named) == ["self", "indices", "values", "accumulate"]
    assert named["accumulate"] is False
    assert [name for name, _ in rules.operands(named)] == ["self", "indices", "values"]


def test_names_lose_only_the_underscore_of_an_in_place_form():
    ops = aten.add_.Tensor, aten._softmax.default, aten.__iand__.Tensor
    assert [rules.name_of(op) for op in ops] == ["add", "_softmax", "__iand__"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("op", [aten.native_batch_norm.default, aten.batch_norm.default, aten.instance_norm.default])
def test_hidden_writes_are_those_that_happen(op, training):
    args = torch.randn(4, 3, 2), None, None, torch.zeros(3), torch.ones(3), training, 0.1, 1e-5, False
    args = args[: len(schema_of(op).defaults)]
    named = rules.bind(op, args, {})
    before = {name: tensor.clone() for name, tensor in rules.operands(named)}
    op(*args)
    changed = tuple(name for name, tensor in rules.operands(named) if not torch.equal(tensor, before[name]))
    assert rules.hidden_writes(op, named) == changed
    assert rules.written(op) == ()


@pytest.mark.parametrize(("dropout", "hidden"), [(0.0, ()), (0.5, ("dropout_state",))])
def test_cudnns_rnn_advances_its_dropout_state(dropout, hidden):
    op = aten._cudnn_rnn.default
    named = rules.bind(op, (), {"dropout": dropout, "train": True, "dropout_state": torch.empty(8)})
    assert rules.hidden_writes(op, named) == hidden
