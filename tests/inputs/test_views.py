"""The first lane reads its rows in place where a batch is on its device already, and nothing can tell."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests import vgpu
from tests.oracle import EXACT, Function, assert_same_step, linear, pair, randn, wrap

ROWS = 1 << 14


@pytest.mark.virtual
def test_a_known_call_needs_no_memory_for_the_first_rows():
    model, x = wrap(nn.AdaptiveMaxPool1d(1), 2), randn(8, 1, ROWS)
    for _ in range(4):
        before = torch.cuda.memory_allocated(0)
        with vgpu.trace() as trace:
            assert torch.equal(model(x), x.amax(2, keepdim=True))
    assert trace.peak_bytes[0] - before < x.nbytes / 8
    assert not model.report().ran_once


def test_the_step_is_the_bare_modules_and_so_is_a_write_before_backward():
    model, bare = pair(linear(), 2)
    for _ in range(4):
        assert_same_step(model, bare, randn(ROWS, 4))
    loss = model(x := randn(ROWS, 4)).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_sharded_output_does_not_keep_the_callers_rows():
    model = wrap(nn.Flatten(), 2, outputs="sharded")
    for _ in range(4):
        wanted = (x := randn(ROWS, 2, 2)).flatten(1).clone()
        output = model(x)
        x.zero_()
        assert torch.equal(output.full(), wanted)


def test_a_forward_that_writes_to_its_argument_does_so_once():
    model = wrap(Function(lambda self, x: x.mul_(2) + 1), 2)
    for _ in range(4):
        wanted = (x := randn(ROWS, 4)) * 2
        assert_close((model(x), x), (wanted + 1, wanted), **EXACT)
