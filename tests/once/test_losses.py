"""In a call that runs once, a loss comes back in the form for which a loop from `nn.DataParallel` is right."""

import collections
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dpfast.once import engine
from tests.oracle import EXACT, Function, randn, wrap
from tests.watch.trials import Box, build, integers, offers

LABELS = 0, 3, 1, 4, 2, 0, 1, 3
HISTORY = []


def keeping(loss, **state):
    """Twins whose forward keeps its rows, and so runs once."""

    def forward(net, x, y):
        net.last = (h := net.lin(x)).detach()
        return loss(h.square().sum(1), h, y)

    return wrap(build(forward, **state)), build(forward, **state)


def pairs(twins, sizes=(8, 8, 8, 4)):
    for size in sizes:
        batch = randn(size, 3), integers(*LABELS[:size])
        yield twins[0](*batch), twins[1](*batch)
    assert sum(twins[0].report().ran_once.values()) == len(sizes)


def read_early(each, h, y):
    rows, width = h.shape
    total = h.view(rows, width).square().sum()
    total /= rows * width
    return total


def by_turns(each, h, y):
    total = each.sum()
    for factor in (0.5, 1 / len(h), 8):
        total = total * factor
    return total


MEANS = {
    "len": lambda each, h, y: each.sum() / len(h),
    "size": lambda each, h, y: each.sum() / h.size(0),
    "the labels' shape": lambda each, h, y: torch.div(each.sum(), y.shape[0]),
    "numel": lambda each, h, y: each.sum() / h.numel(),
    "float": lambda each, h, y: each.sum() / float(len(h)),
    "a multiple": lambda each, h, y: each.sum() / (2 * len(h)),
    "scaled first": lambda each, h, y: -0.5 * (each.sum() + h.sum()) / len(h),
    "the reciprocal": lambda each, h, y: 1 / len(h) * each.sum(),
    "read early": read_early,
    "one line with several factors": by_turns,
    "added to a mean": lambda each, h, y: each.sum() / len(h) + h.mean(),
    "a count that Python reads": lambda each, h, y: (each * (y > 0)).sum() / max((y > 0).sum().item(), 1),
    "a count with a guard": lambda each, h, y: (each * (y > 0)).sum() / ((y > 0).sum().item() + 1e-8),
    "two sizes": lambda each, h, y: (each.sum() + h.sum()) / (len(h) + h.numel()),
    "a count as a float": lambda each, h, y: (each * (y > 0)).sum() / float((y > 0).sum()),
    "soft labels": lambda each, h, y: F.cross_entropy(h, h.detach().softmax(1)),
    "batchmean": lambda each, h, y: F.kl_div(h.log_softmax(1), h.exp().softmax(1), reduction="batchmean"),
    "picked rows": lambda each, h, y: h[y > 0].exp().sum(1).mean(),
    "picked rows, counted": lambda each, h, y: (picked := each[y > 0]).sum() / len(picked),
    "picked labels": lambda each, h, y: F.cross_entropy(h[y > 0], y[y > 0]),
}
SUMS = {
    "a mean times the size": lambda each, h, y: each.mean() * len(h),
    "picked rows": lambda each, h, y: h[y > 0].sum(0).mean(),
    "there and back": lambda each, h, y: each.sum() / len(h) * h.size(0),
}
DOUBTS = {
    "a constant that equals the size": lambda each, h, y: h.view(len(h), -1).sum() / 8,
    "another axis": lambda each, h, y: each.sum() / h.size(1),
    "a square": lambda each, h, y: each.sum() / (len(h) * len(h)),
    "rows over the size": lambda each, h, y: (each / len(h)).sum(),
    "rows over a count": lambda each, h, y: (each * ((y > 0) / (y > 0).sum().double())).sum(),
}


@pytest.mark.parametrize("name", MEANS)
def test_each_entry_of_a_mean_is_one_devices_value(name):
    for losses, wanted in pairs(keeping(MEANS[name])):
        assert_close(losses, wanted.expand(4), **EXACT)


@pytest.mark.parametrize("name", SUMS)
def test_the_entries_of_a_sum_add_up_to_one_devices_value(name):
    for losses, wanted in pairs(keeping(SUMS[name])):
        assert_close(losses, wanted.expand(4) / 4, **EXACT)


@pytest.mark.parametrize("name", DOUBTS)
def test_a_loss_that_may_be_either_is_one_number(name):
    for loss, wanted in pairs(keeping(DOUBTS[name])):
        assert_close(loss, wanted, **EXACT)


def test_picked_rows_that_a_layer_has_cut_again(monkeypatch):
    def loss(each, h, y):
        picked = h.repeat(1, 3).view(-1, 3, 5)[y > 0].flatten(0, 1)
        return (picked @ torch.ones(5, 2).to(h)).sin().sum() / len(picked)

    monkeypatch.setattr(engine, "RECUT_BYTES", 1)
    for losses, wanted in pairs(keeping(loss)):
        assert_close(losses, wanted.expand(4), **EXACT)


def test_a_branch_that_is_first_taken_later_is_learnt_in_the_next_call():
    def forward(net, x):
        net.last = (h := net.lin(x)).detach()
        return h.sum() / len(h) if net.is_warm else h.mean()

    model, shapes = wrap(build(forward, is_warm=False)), []
    for model.module.is_warm in (False, True, True, True):
        shapes.append(model(randn(8, 3)).shape)
    assert shapes == [(4,), (), (4,), (4,)]


def test_the_sizes_that_forward_keeps_and_returns_are_plain():
    def forward(net, x, notes):
        net.rows, notes["rows"] = len(x), x.size(0)
        net.log.append({"shape": x.shape, "positive": (x > 0).sum().item(), "share": 1 / x.shape[0]})
        return net.lin(x), len(x), x.shape

    model, notes, file = wrap(build(forward, log=[])), {}, io.BytesIO()
    _, *sizes = model(x := randn(8, 3), notes)
    torch.save([model.rows, model.log, notes, sizes], file)
    file.seek(0)
    log = [{"shape": (8, 3), "positive": int((x > 0).sum()), "share": 0.125}]
    assert torch.load(file, weights_only=True) == [8, log, {"rows": 8}, [8, (8, 3)]]
    assert "len" not in globals()


def test_the_sizes_that_forward_leaves_in_an_object_or_a_global_are_plain(monkeypatch):
    def forward(net, x):
        net.meter.rows = len(x)
        net.meter.recent.append(x.shape[0])
        HISTORY.append(x.shape)
        return net.lin(x)

    monkeypatch.setitem(globals(), "HISTORY", history := [])
    model = wrap(build(forward, meter=Box(recent=collections.deque())))
    model(randn(8, 3))
    meter = model.module.meter
    assert [(type(own), own) for own in (meter.rows, *meter.recent, history[0][0])] == [(int, 8)] * 3


@pytest.mark.filterwarnings("ignore:size_average and reduce args")
def test_a_sum_by_the_deprecated_argument_is_not_taken_for_a_mean():
    def loss(each, h, y):
        return F.cross_entropy(h.new_tensor(h.tolist()), h.new_tensor(y.tolist()).long(), size_average=False)

    for losses, wanted in pairs(keeping(loss)):
        assert_close(losses.sum(), wanted, **EXACT)


def test_numpy_takes_the_size_for_a_plain_number():
    def forward(net, x):
        net.last, weights = x, np.ones(3, np.float32)
        net.dtypes = [(weights / len(x)).dtype, (1 / len(x) * weights).dtype, np.divide(weights, len(x)).dtype]
        return net.lin(x)

    (model := wrap(build(forward)))(randn(8, 3))
    assert model.dtypes == [np.float32] * 3


@pytest.mark.cuda
def test_a_child_that_calls_len_still_runs_on_replicas():
    def forward(net, x):
        net.last = (h := net.lin(x)).detach()
        return net.child(h).sum() / len(h)

    child = Function(lambda own, h: own.lin(h).view(len(h), -1), lin=nn.Linear(5, 5), gain=nn.Parameter(randn(1)))
    model, bare = (build(forward, child=child) for _ in range(2))
    model, x = wrap(model), randn(8, 3)
    with offers() as ran:
        assert_close([model(x), model(x)], [bare(x).expand(4)] * 2, **EXACT)
    assert ran.count(3) == 2
