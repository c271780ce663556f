"""Classes of the user's own, as arguments and outputs."""

import pytest
import torch
from torch.testing import assert_close

from dpfast import register_type
from tests.oracle import EXACT, Function, assert_same_step, grads, linear, pair, randn, why_once, wrap


def test_a_class_with_one_entry_a_row_needs_no_functions():
    class Padded:
        __slots__ = ("masks", "side", "values")

        def __init__(self, values, masks, side="left"):
            self.values, self.masks, self.side = values, masks, side

    class Special(Padded):
        pass

    model, bare = pair(Function(lambda self, x: type(x)(self.net(x.values), x.masks, x.side), net=linear()))
    x = Special(randn(7, 4), [randn(7) > 0])
    assert_close(model(x).values, bare(x).values, **EXACT)
    assert why_once(model)
    model = wrap(model.module)
    assert register_type(Padded) is Padded
    got = model(x)
    assert (type(got), got.side, model.report().rows) == (Special, "left", [2, 2, 2, 1])
    assert_close((got.values, got.masks), (bare(x).values, x.masks), **EXACT)


class Ragged:
    def __init__(self, values, lengths):
        self.values, self.lengths = values, lengths

    def cut(self, rows):
        return Ragged(torch.cat(self.values.split(self.lengths)[rows]), self.lengths[rows])


register_type(
    Ragged,
    rows=lambda ragged: len(ragged.lengths),
    cut=Ragged.cut,
    join=lambda parts: Ragged(torch.cat([part.values for part in parts]), [n for part in parts for n in part.lengths]),
)


@pytest.mark.parametrize("options", [{}, {"balance": [0, 2, 1, 1]}, {"micro_batch": 1}, {"count": 1}])
def test_a_class_is_cut_and_joined_by_its_own_functions(options):
    def forward(self, ragged, scales):
        parts = zip(self.net(ragged.values).split(ragged.lengths), scales, strict=True)
        return Ragged(torch.cat([part.cumsum(0) * scale for part, scale in parts]), ragged.lengths)

    model, bare = pair(Function(forward, net=linear()), **options)
    values, scales, lengths = randn(11, 4).requires_grad_(), randn(7), [2, 0, 3, 1, 1, 2, 2]
    results = []
    for net in (model, bare):
        output, values.grad = net(Ragged(values, lengths), scales), None
        output.values.square().sum().backward()
        results.append((output.values, output.lengths, values.grad, grads(net)))
    assert_close(*results, **EXACT)


def test_a_class_without_a_cut_goes_whole_and_one_without_a_join_runs_once():
    class Table:
        def __init__(self, values):
            self.values = values

    table, x = Table(randn(8, 4)), randn(8, 4)
    register_type(Table, join=lambda parts: parts[0])
    assert_same_step(*pair(Function(lambda _, x, table: x @ table.values.T)), x, table)
    register_type(Table, rows=lambda table: len(table.values), cut=lambda table, rows: Table(table.values[rows]))
    assert_close(wrap(Function(lambda _, table: Table(table.values * 2)))(table).values, table.values * 2)
    with pytest.raises(TypeError, match="output is a Table, and dpfast has no way to join"):
        wrap(Function(lambda _, table: table), legacy=True)(table)


@pytest.mark.parametrize(
    ("cls", "functions", "message"),
    [
        (Ragged(None, None), {}, "must be a class"),
        (torch.nn.Parameter, {}, "cannot be replaced"),
        (list, {}, "cannot be replaced"),
        (Ragged, {"join": 1}, "join must be a function"),
        (Ragged, {"rows": len}, "Pass cut"),
        (Ragged, {"cut": Ragged.cut}, "Pass rows"),
    ],
)
def test_bad_registrations_are_refused(cls, functions, message):
    with pytest.raises(TypeError, match=message):
        register_type(cls, **functions)
