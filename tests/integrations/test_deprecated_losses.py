"""`size_average` and `reduce` overrule a loss's `reduction`, which then still says "mean"."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dpfast.integrations.labelled import call_labelled, wrap_labelled
from tests.machine import lanes
from tests.oracle import EXACT, HOME, Function, linear, randn


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    ("keywords", "runs_once"),
    [({"reduce": False}, False), ({"size_average": False}, False), ({"size_average": True}, True)],
)
def test_a_trainer_gets_one_devices_loss(keywords, runs_once):
    torch.manual_seed(0)
    net = Function(lambda net, x, labels: F.cross_entropy(net.layer(x), labels, **keywords), layer=linear())
    given = {"x": randn(8, 4), "labels": torch.tensor([0, -100, 1, 2, -100, 3, 3, 0], device=HOME)}
    wrapper = wrap_labelled(copy.deepcopy(net), (), {"device_ids": lanes(4)})
    assert_close(call_labelled(wrapper, (), given), net(**given), **EXACT)
    assert bool(wrapper.report().ran_once) == runs_once
