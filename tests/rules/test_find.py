"""What `find` says of calls whose numbers cannot show it. The tensors have no values, so it reads none."""

import weakref

import pytest
import torch

from dpfast import rules
from dpfast.rules import Cut, Pool

aten = torch.ops.aten
FLASH = aten._scaled_dot_product_flash_attention.default
BAGS, ENCODER = aten._embedding_bag.default, aten._transformer_encoder_layer_fwd.default
END = 2**63 - 1


def table(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def cut(*shape, axis=0, outer=1, dtype=torch.float32):
    tensor = table(*shape, dtype=dtype)
    tensor.cut = Cut(axis, outer)
    return tensor


def find(rows, op, *args, **options):
    return rules.find(op, rules.bind(op, args, {}), lambda tensor: getattr(tensor, "cut", None), rows, **options)


def batch_norm_backward(input):
    statistics = [table(3)] * 5
    return aten.native_batch_norm_backward.default, cut(4, 3), input, *statistics, True, 1e-5, [True] * 3


def cudnn_rnn(input, batch_sizes):
    options = 3, 2, 0, 1, True, 0.0, True, False, batch_sizes, None
    return aten._cudnn_rnn.default, input, [table(6, 2)] * 2, 2, None, table(1, 4, 2), None, *options


PLACES = [table(4, dtype=torch.long), table(4, dtype=torch.long)]
NO_RULE = {
    "one row meets a longer table": (1, aten.add.Tensor, cut(1, 3), table(4, 3)),
    "one row is expanded": (1, aten.expand.default, cut(1, 3), [4, 3]),
    "one row is squeezed": (1, aten.squeeze.default, cut(1, 3)),
    "one row may lie on either axis": (1, aten.view.default, cut(1, 6), [1, 2, 3]),
    "one row is a block by chance": (1, aten.slice.Tensor, cut(3, 2, outer=3), 0, 0, 2),
    "one row is picked": (1, aten.index.Tensor, cut(1, 3), [table(1, dtype=torch.long)]),
    "either of two indices may count the rows": (4, aten.index_put.default, table(4, 4), PLACES, cut(4)),
    "a fixed slice covers the shard": (2, aten.slice.Tensor, cut(2, 3), 0, 0, 4),
    "a fixed chunk covers the shard": (2, aten.split.Tensor, cut(2, 3), 2),
    "rows are joined to a table": (2, aten.cat.default, [cut(2, 3), table(2, 3)]),
    "rows are written to one row": (4, aten.add_.Tensor, table(1, 3), cut(4, 3)),
    "a window reaches into the next row": (4, aten.as_strided.default, cut(4, 8), [4, 4, 4], [8, 2, 1]),
    "backward counts all rows' words": (4, aten.embedding.default, table(9, 3), cut(4, dtype=torch.long), -1, True),
    "forward had the whole batch's statistics": (4, *batch_norm_backward(table(4, 3))),
    "heads with rows share their keys": (4, FLASH, cut(1, 8, 5, 8, axis=1), table(1, 4, 5, 8), table(1, 4, 5, 8)),
    "a bag's backward counts all rows' words": (4, BAGS, table(9, 3), cut(8), table(4), True),
    "there is a last offset": (4, BAGS, table(9, 3), cut(8), table(4), False, 0, False, None, True),
    "targets are concatenated": (4, aten._ctc_loss.Tensor, cut(7, 4, 3, axis=1), cut(8), cut(4), cut(4)),
    "a batch is packed": (4, *cudnn_rnn(cut(8, 2), batch_sizes=[4, 4])),
    "a mask has no type": (4, ENCODER, cut(4, 4, 2), *[None] * 17, table(4, 4)),
    "a stride steps over rows": (2, aten.as_strided.default, cut(4, 8), [2, 8], [16, 1]),
    "new strides leave gaps": (4, aten.new_empty_strided.default, cut(4, 3), [4, 3], [1, 5]),
    "the length of the result is a value": (4, aten.bincount.default, cut(4, dtype=torch.long)),
    "there are no entries": (4, aten.sin.default, cut(0, 3)),
    "an axis is out of range": (4, aten._softmax.default, cut(4, 3), 3, False),
    "a shape does not fit": (4, aten.view.default, cut(4, 3), [0, -1]),
    "operands do not broadcast": (4, aten.add.Tensor, cut(4, 3), table(8, 3)),
    "a chunk is empty": (4, aten.split.Tensor, cut(4, 3), 0),
    "an argument is missing": (4, aten.index.Tensor, cut(4, 3), [None]),
    "an operand is sparse": (4, aten.mm.default, cut(4, 3), torch.eye(3).to_sparse()),
}


@pytest.mark.parametrize("name", NO_RULE)
def test_there_is_no_layout_if(name):
    assert find(*NO_RULE[name]) is None


def test_one_row_is_followed_where_nothing_is_guessed():
    assert find(1, aten.view.default, cut(1, 5, 3), [5, 3]).result(0, 2) == Cut(0)
    assert find(1, aten.add.Tensor, table(3), cut(1, 3)).operands == [None, Cut(0)]
    assert find(1, aten.slice.Tensor, cut(1, 3), 0, 0, END).result(0, 2) == Cut(0)


def test_batch_norms_backward_runs_on_shards_if_forward_did():
    layout = find(4, *batch_norm_backward(cut(4, 3)))
    assert [layout.result(position, 2) for position in range(3)] == [Cut(0), Pool.SUM, Pool.SUM]


def test_rows_are_added_into_a_table_only_for_a_caller_that_asks():
    call = 4, aten.index_add.default, table(9, 3), 0, cut(4, dtype=torch.long), cut(4, 3)
    assert find(*call) is None
    layout = find(*call, addends=True)
    assert (layout.operands, layout.addend, layout.result(0, 2)) == ([None, Cut(0), Cut(0)], 0, Pool.SUM)


def test_a_new_tensor_gets_rows_from_an_index_that_counts_them():
    numbers = table(4, dtype=torch.long)
    layout = find(4, aten.index_put_.default, table(4, 9), [numbers, cut(4, dtype=torch.long)], table())
    assert layout.numbers is numbers
    assert layout.operands == [Cut(0), Cut(0), Cut(0), None]


def test_a_layout_keeps_no_operand_alive():
    rows = cut(4, 3)
    layout, reference = find(4, aten.sin.default, rows), weakref.ref(rows)
    del rows
    assert reference() is None
    assert layout.result(0, 2) == Cut(0)
